"""Loads an object file into this process."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

LLVM_LOCK = threading.Lock()

_ENTRIES = ("presk_run", "presk_work", "presk_fill")
_numbers = itertools.count()


@cache
def target_machine() -> Any:
    """For this machine's architecture. Each function names the instructions that it may use."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(opt=2, reloc="pic", codemodel="small")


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
    with LLVM_LOCK:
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
