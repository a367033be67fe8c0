"""Machine code and signatures through the disk cache. A hit imports nothing of the compiler.

The key holds the program's path and text, the options, the CPU, and the compiler's own source.
The files that the program imports are listed in the entry, and compared when it is read. So are the
plug-ins, if the compilation used any.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Callable, Collection
from dataclasses import astuple, dataclass, fields, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from presk.driver.compilation import Compilation, tell_summary
from presk.driver.options import OWN_CHIPS, Options, reference_chip
from presk.runtime.artifact import Artifact
from presk.runtime.cache import DiskCache, key_of
from presk.support import plugins
from presk.support.diagnostics import Diagnostic, Label, NotCausalError, PreskError, UsageError
from presk.support.signature import Signature
from presk.support.source import MAX_SOURCE_BYTES
from presk.support.spans import Span


@dataclass(frozen=True)
class Described:
    signature: Signature
    warnings: tuple[Diagnostic, ...]


@dataclass(frozen=True)
class Built:
    artifact: Artifact
    warnings: tuple[Diagnostic, ...]
    compiled: bool
    """False if it came from the disk cache."""
    seconds: float

    @cached_property
    def signature(self) -> Signature:
        return Signature.from_json(self.artifact.signature)


def describe(path: str | os.PathLike[str], options: Options) -> Described:
    return Builder(path).describe(options)


def build(path: str | os.PathLike[str], options: Options) -> Built:
    return Builder(path).build(options)


@dataclass(frozen=True)
class _Record:
    """What one compilation gave: `payload`, or the `refusal` to cache a function."""

    sources: dict[str, str]
    warnings: tuple[Diagnostic, ...]
    refusal: tuple[Diagnostic, ...]
    payload: bytes
    plugins: dict[str, Any] | None
    summary: str

    def is_current(self, sources: dict[str, str] | None) -> bool:
        """Whether it was made from `sources`; with none, from the files as they are now."""
        if self.sources != (sources or {path: _file_digest(path) for path in self.sources}):
            return False
        return self.plugins is None or plugins.is_current(self.plugins)

    def to_bytes(self) -> bytes:
        diagnostics = [[astuple(d) for d in some] for some in (self.warnings, self.refusal)]
        header = json.dumps([self.sources, self.plugins, self.summary, *diagnostics])
        return header.encode() + b"\n" + self.payload

    @staticmethod
    def from_bytes(data: bytes) -> _Record:
        header, _, payload = data.partition(b"\n")
        sources, used, summary, *diagnostics = json.loads(header)
        warnings, refusal = (tuple(map(_diagnostic, some)) for some in diagnostics)
        return _Record(sources, warnings, refusal, payload, used, summary)


class Builder:
    """Builds one program under several options, reading and checking it at most once.

    Every build is of the program as it first was, whatever becomes of its file.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self._absolute, self._text = os.path.abspath(path), _file_text(self.path)
        self._identity = self.path, os.path.realpath(path), self._text
        self._sources: dict[str, str] | None = None
        self._checked: Compilation | None = None
        self._plugins = plugins.files_key()

    @property
    def digests(self) -> list[str]:
        """Of the program's files, once an entry has been described."""
        return sorted((self._sources or {}).values())

    def describe(self, options: Options) -> Described:
        """The entry's signature, for which no back end runs."""

        def signature(compilation: Compilation) -> bytes:
            return json.dumps(compilation.signature.to_json()).encode()

        record, _ = self._record("facts", options, None, signature)
        return Described(Signature.from_json(json.loads(record.payload)), record.warnings)

    def fact(self, options: Options, find: Callable[[Compilation], Any]) -> Any:
        """What the function `find` makes of the compilation, as JSON has it."""
        name = f"{find.__module__}.{find.__qualname__}"
        record, _ = self._record("facts", options, name, lambda c: json.dumps(find(c)).encode())
        return json.loads(record.payload)

    def reference(self, options: Options) -> Options:
        """What stands for the program over ℝ: on a CPU, and with no inserted pass.

        But a pass stays if an op of a plug-in has no machine code without it.
        """
        options = replace(options, chip=reference_chip(options.chip))

        def without(dropped: Collection[str]) -> Options:
            return replace(options, inserted=tuple(x for x in options.inserted if x not in dropped))

        if not options.insertions or self.fact(without(options.insertions), _lowers):
            return without(options.insertions)
        dropped: list[str] = []
        for text in options.insertions:
            dropped += [text] * self.fact(without([*dropped, text]), _lowers)
        return without(dropped)

    def build(self, options: Options) -> Built:
        from presk.runtime.cpu import resolve_cpu

        started, cpu = time.perf_counter(), resolve_cpu(options.chip).key
        record, compiled = self._record("code", options, cpu, lambda c: c.artifact.to_bytes())
        if record.refusal:
            raise NotCausalError(record.refusal)
        artifact = Artifact.from_bytes(record.payload)
        return Built(artifact, record.warnings, compiled, time.perf_counter() - started)

    def _record(
        self, kind: str, options: Options, cpu: str | None, make: Callable[[Compilation], bytes]
    ) -> tuple[_Record, bool]:
        disk, text = DiskCache(), self._text
        key = key_of(compiler_digest(), self._identity, options, cpu, plugins.files_key())
        if text and (stored := disk.read(kind, key)) is not None:
            record = _Record.from_bytes(bytes(stored))
            if record.is_current(self._sources):
                self._sources = record.sources
                tell_summary(record.summary)
                return record, False
        compilation = self._compilation(options)
        try:
            payload, refusal = make(compilation), ()
        except NotCausalError as failure:
            payload, refusal = b"", failure.diagnostics
        program = compilation.program
        is_foreign = options.chip not in OWN_CHIPS
        uses = is_foreign or program.calls_plugins or options.insertions or plugins.files_key()
        used = plugins.fingerprint() if uses else None
        sources, summary = self._sources or {}, compilation.summary
        record = _Record(sources, compilation.warnings, refusal, payload, used, summary)
        # Nothing says when a chip that was registered by hand has changed.
        if text and (not is_foreign or plugins.owner("chips", options.chip)):
            data = record.to_bytes()
            disk.write(kind, key, len(data), [data])
        return record, True

    def _compilation(self, options: Options) -> Compilation:
        if self._checked is None or self._plugins != plugins.files_key():
            self._checked, self._plugins = self._check(options), plugins.files_key()
        # A copy, so that the later stages are freed when it is done.
        return self._checked.with_options(
            **{f.name: getattr(options, f.name) for f in fields(options)}
        )

    def _check(self, options: Options) -> Compilation:
        has_moved = os.path.abspath(self.path) != self._absolute
        checked = Compilation(self._absolute if has_moved else self.path, options, self._text)
        sources = {os.path.abspath(p): _digest(data) for p, data in checked.program.sources.items()}
        if self._sources not in (None, sources):
            raise UsageError(f"a file that {self.path} imports has changed; load it again")
        self._sources = sources
        return checked


def _lowers(compilation: Compilation) -> bool:
    try:
        return not compilation.program.calls_plugins or compilation.realize is not None
    except PreskError:
        return False


def _diagnostic(data: list[Any]) -> Diagnostic:
    code, message, labels, notes, help = data
    labelled = tuple(Label(Span(*span), text) for span, text in labels)
    return Diagnostic(code, message, labelled, tuple(notes), help)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _file_digest(path: str) -> str | None:
    return None if (text := _file_text(path)) is None else _digest(text.encode())


def _file_text(path: str) -> str | None:
    """None for a pipe, which can be read only once, and for what the front end will refuse."""
    try:
        if os.path.isfile(path) and os.path.getsize(path) <= MAX_SOURCE_BYTES:
            return Path(path).read_bytes().decode()
    except (OSError, UnicodeError):
        pass
    return None


@cache
def compiler_digest() -> str:
    import llvmlite

    digest = hashlib.sha256(llvmlite.__version__.encode())
    for folder, folders, files in os.walk(Path(__file__).parents[1]):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for name in sorted(files):
            with open(os.path.join(folder, name), "rb") as file:
                digest.update(name.encode() + b"\0" + file.read())
    return digest.hexdigest()
