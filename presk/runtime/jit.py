"""Loads an object file into this process."""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm

_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child forked in the middle of another thread's compilation would wait for it for ever.
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )

_ENTRIES = ("presk_run", "presk_work", "presk_fill")
_numbers = itertools.count()


@cache
def target_machine() -> Any:
    """For this machine's architecture. Each function names the instructions that it may use."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(opt=2, reloc="pic", codemodel="small")


@contextmanager
def parsed(*texts: str) -> Iterator[Any]:
    """One module of all the IR `texts`. No other thread compiles until the block ends."""
    # A context frees its modules. The garbage collector may take it first, and free them twice.
    with _LOCK, llvm.create_context() as context, ExitStack() as modules:
        whole, *others = (modules.enter_context(llvm.parse_assembly(t, context)) for t in texts)
        for other in others:
            whole.link_in(other)
        yield whole


@cache
def _linker() -> Any:
    target_machine()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def load_object(code: bytes, names: Iterable[str]) -> Any:
    """Maps each of `names` to its address, for as long as the result lives."""
    # From the process come `sched_yield`, and `fma` where the CPU has no instruction for it.
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in names:
        builder.export_symbol(name)
    with _LOCK:
        return builder.link(_linker(), f"presk{next(_numbers)}")


class Library:
    """The code stays loaded as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        self._loaded = load_object(code, _ENTRIES)
        pointer, integer = ctypes.c_void_p, ctypes.c_int64
        self.run = ctypes.CFUNCTYPE(None, pointer, pointer)(self._loaded["presk_run"])
        self.work = ctypes.CFUNCTYPE(None, pointer, integer)(self._loaded["presk_work"])
        # It reads Python's objects, so it keeps the interpreter's lock.
        self.fill = ctypes.PYFUNCTYPE(integer, pointer, pointer, integer)(
            self._loaded["presk_fill"]
        )
