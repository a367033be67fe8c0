"""Reads and parses a file and all that it imports."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from presk.frontend import syntax as ast
from presk.frontend.parser import parse
from presk.frontend.program import File
from presk.frontend.report import Fault, Report
from presk.support.diagnostics import PreskError, UsageError
from presk.support.source import Source, read_source
from presk.support.wording import did_you_mean

MAX_IMPORT_DEPTH = 100
STDLIB = os.path.join(os.path.dirname(__file__), "stdlib")


def open_source(path: str) -> Source:
    try:
        return Source(path, read_source(path))
    except OSError as failure:
        raise UsageError(f"cannot read `{path}`: {failure.strerror}") from None


def load(path: str, text: str | None, report: Report) -> list[File]:
    """Each file after its imports. A syntax error in any of them ends the run."""
    loader = _Loader(report)
    loader.add(open_source(path) if text is None else Source(path, text.encode()))
    report.end_phase()
    for fault in loader.faults:
        report.add(fault)
    return list(loader.loaded.values())


@dataclass
class _Loader:
    report: Report
    loaded: dict[str, File] = field(default_factory=dict)
    loading: dict[str, str] = field(default_factory=dict)
    """The chain of importers: from canonical path to the path as shown."""
    faults: list[Fault] = field(default_factory=list)

    def add(self, source: Source) -> File:
        file = File(source, parse(source, self.report))
        canonical = os.path.realpath(source.path)
        self.loading[canonical] = source.path
        for declaration in file.declarations:
            if isinstance(declaration, ast.Import):
                try:
                    imported = self._import(file, declaration.path)
                    file.imports.setdefault(declaration.name.text, imported)
                except Fault as fault:
                    self.faults.append(fault)
                    file.dropped.add(declaration.name.text)
        del self.loading[canonical]
        self.loaded[canonical] = file
        return file

    def _import(self, importer: File, written: ast.Literal) -> File:
        def refusal(reason: str, help: str | None = None) -> Fault:
            message = f"cannot import {written.at.text}: {reason}"
            return Fault("E1002", message, written.at, help=help)

        path = os.path.join(os.path.dirname(importer.path), written.text)
        if not os.path.isfile(path) and written.text.startswith("std/"):
            names = [f"std/{name.removesuffix('.psk')}" for name in sorted(os.listdir(STDLIB))]
            if (name := written.text.removesuffix(".psk")) not in names:
                raise refusal("the standard library has no such file", did_you_mean(name, names))
            path = os.path.join(STDLIB, f"{name.removeprefix('std/')}.psk")
        if not os.path.isfile(path):
            help = 'add ".psk" to the path' if os.path.isfile(f"{path}.psk") else None
            raise refusal(f"there is no file {path!r}", help)
        canonical = os.path.realpath(path)
        if canonical in self.loaded:
            return self.loaded[canonical]
        if canonical in self.loading:
            chain = list(self.loading.values())[list(self.loading).index(canonical) :]
            raise refusal(f"the imports form a cycle, {' -> '.join([*chain, chain[0]])}")
        if len(self.loading) > MAX_IMPORT_DEPTH:
            raise refusal(f"imports are nested more than {MAX_IMPORT_DEPTH} deep")
        try:
            source = Source(path, read_source(path))
        except OSError as failure:
            raise refusal(failure.strerror or "it is unreadable") from None
        except PreskError as failure:
            raise refusal(str(failure).partition("] ")[2]) from None
        return self.add(source)
