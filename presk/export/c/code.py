"""Where an export's kernels and host functions go: into C files, or into an object file."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from importlib.resources import files

from xdsl.dialects.builtin import ModuleOp

from presk.export.folder import Content
from presk.numerics.cpus import CPUS
from presk.runtime.cpu import missing_features
from presk.targets.c import Printer, runtime_file
from presk.targets.c.names import comment, identifier

_SUFFIXES = "_in _out _greedy _weights _inputs _results _served _is_exact _ARENA _ARENA_FOR"


class Code(ABC):
    linkage: str
    """What precedes the definition of a public name."""

    def __init__(self, chip: str | None) -> None:
        self.chip = chip
        """What to compile for; None leaves the choice as `presk run` makes it."""
        self.name = ""
        self._hosts = 0

    @property
    def native_chip(self) -> str | None:
        """Every level has the same bits, so this machine's can stand in for one that it lacks."""
        return None if self.chip in CPUS and missing_features(CPUS[self.chip]) else self.chip

    def begin(self, entry: str) -> None:
        """The public names are `presk_NAME…` and `PRESK_NAME…`, and must not be the runtime's."""
        runtime = files("presk.targets.c").joinpath("runtime").iterdir()
        text = "".join(file.read_text("utf-8") for file in runtime if file.is_file())
        taken = set(re.findall(r"presk_(\w+)\b(?!\.[ch]\b)", text.lower()))
        self.name = identifier(entry)
        if any((self.name + end).lower() in taken for end in ("", *_SUFFIXES.split())):
            self.name += "_"

    def host(self, module: ModuleOp) -> tuple[str, str]:
        """The name of a `psk_host` that runs the module, and the C that must precede its use."""
        self._hosts += 1
        symbol = f"psk_{self.name}_host{self._hosts if self._hosts > 1 else ''}"
        return symbol, self._host(module, symbol)

    @abstractmethod
    def _host(self, module: ModuleOp, symbol: str) -> str: ...

    @abstractmethod
    def files(self, title: str, types: str, publics: list[str], body: str) -> dict[str, Content]:
        """`publics` declare what `body` defines."""

    def _header(self, title: str, types: str, rest: str) -> str:
        guard = f"PSK_{self.name.upper()}_MODEL_H"
        return f"{comment(title)}\n#ifndef {guard}\n#define {guard}\n\n{types}\n{rest}\n#endif\n"

    def _exactness(self, test: str) -> str:
        return f"{self.linkage}int presk_{self.name}_is_exact(void) {{ return {test}; }}\n"


class CCode(Code):
    linkage = ""

    def begin(self, entry: str) -> None:
        super().begin(entry)
        self._printer = Printer(f"psk_{self.name}")

    def _host(self, module: ModuleOp, symbol: str) -> str:
        return self._printer.host(module, f"static void {symbol}")

    def files(self, title: str, types: str, publics: list[str], body: str) -> dict[str, Content]:
        printer, is_exact = self._printer, f"int presk_{self.name}_is_exact(void);"
        declared = [*publics, f"/* 0 if this build would change the bits. */\n{is_exact}"]
        brace = "#ifdef __cplusplus\n{}\n#endif\n".format
        rest = "\n".join([brace('extern "C" {'), *(f"{each}\n" for each in declared), brace("}")])
        source = [
            f'{comment(title)}\n#include "model.h"\n\n#include "presk_prelude.h"\n',
            printer.declarations(),
            self._exactness(f"!{printer.probe}()"),
            body,
        ]
        headers = ("presk_prelude.h", "presk_vector.h", "presk_cpu.h")
        return {
            "model.h": self._header(title, types, rest),
            "model.c": "\n".join(source),
            "kernels.c": f"{comment(title)}\n{printer.kernels()}",
            **{name: runtime_file(name) for name in headers},
        }


class LlvmCode(Code):
    """The header defines the entry, so that a program needs to link only `model.o`."""

    linkage = "PSK_LOCAL "

    def __init__(self, chip: str | None, triple: str | None, cpu: str | None) -> None:
        from presk.targets.llvm.objects import ObjectFile

        self._object = ObjectFile(triple, cpu, chip)
        super().__init__(self._object.chip)

    def _host(self, module: ModuleOp, symbol: str) -> str:
        self._object.add(module, symbol)
        return f"psk_host {symbol}; /* in model.o */\n"

    def files(self, title: str, types: str, publics: list[str], body: str) -> dict[str, Content]:
        rest = f'#include <math.h>\n\n#include "presk_team.h"\n\n{self._exactness("1")}\n{body}'
        text, code = self._object.finish()
        return {"model.h": self._header(title, types, rest), "model.ll": text, "model.o": code}
