"""Builds the C of many Kernel programs in one run of a compiler, and calls it in this process."""

from __future__ import annotations

import ctypes
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from guard_pages import GuardedExecutable
from xdsl.dialects.builtin import ModuleOp

from presk.dialects.kernel.program import artifact_fields
from presk.runtime.artifact import Artifact
from presk.targets import c

_ALWAYS = "-std=c11 -ffp-contract=off -Wall -Wextra -Werror -shared -fPIC -pipe"
_CALL = (
    "void call{0}(const psk_word *table, int workers) {{ psk_call(host{0}, table, workers); }}\n"
)


class CExecutable(GuardedExecutable):
    def __init__(self, module: ModuleOp, function: Any) -> None:
        super().__init__(Artifact(b"", *artifact_fields(module)))
        self._function = function

    def _load(self) -> None:
        pass

    def call(self, table: int) -> None:
        self._function(ctypes.c_void_p(table), self.threads)


def build(modules: Sequence[ModuleOp], compiler: str) -> list[CExecutable]:
    printer = c.Printer("fuzz")
    hosts = [
        printer.host(module, f"static void host{n}") + _CALL.format(n)
        for n, module in enumerate(modules)
    ]
    headers = Path(c.__file__).with_name("runtime")
    with TemporaryDirectory() as folder:
        Path(folder, "all.c").write_text("\n".join([printer.kernels(), *hosts]), "utf-8")
        command = [*shlex.split(f"{compiler} {_ALWAYS}"), f"-I{headers}", "all.c", "-o", "all.so"]
        done = subprocess.run([*command, "-lm"], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:3000]
        library = ctypes.CDLL(f"{folder}/all.so")
    return [CExecutable(module, library[f"call{n}"]) for n, module in enumerate(modules)]
