"""Text files, as editors on any system save them."""

from __future__ import annotations

import codecs
import io
import os
import re
from collections.abc import Iterator

from presk.support.diagnostics import PreskError, UsageError, error
from presk.support.files import PathName, open_data
from presk.support.memory import machine_memory, require_memory

BOM = "\ufeff"

_WIDE_MARKS = (
    *((codecs.BOM_UTF32_LE, "utf-32-le"), (codecs.BOM_UTF32_BE, "utf-32-be")),
    *((codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")),
)
_MEMORY_PER_BYTE = 16
_LAST_WORD_END = re.compile(r"(?s).*\w(?= \w)")


def read_text(path: PathName, keep_bom: bool = False) -> str:
    """UTF-8, or the UTF-16 or UTF-32 that a byte-order mark announces. Line ends are kept."""
    data, size = _read_bytes(path, machine_memory() // _MEMORY_PER_BYTE)
    require_memory(_MEMORY_PER_BYTE * size, f"reading {os.fspath(path)}")
    return _decoded(path, data, keep_bom)


def read_limited_text(path: PathName, limit: int, what: str = "such a file") -> str:
    """The same, of at most `limit` bytes. Every failure is a `UsageError`."""
    data, size = _read_bytes(path, limit)
    if size > limit:
        raise UsageError(f"{os.fspath(path)} is over the limit of {limit >> 20} MiB for {what}")
    try:
        return _decoded(path, data)
    except PreskError as failure:
        raise UsageError(failure.diagnostics[0].message) from None


def _read_bytes(path: PathName, limit: int) -> tuple[bytes, int]:
    """With the file's size. Past `limit` nothing more is read: a pipe may have no end."""
    try:
        with open(path, "rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > limit:
                return b"", size
            data = file.read(size + 1)
            data += file.read(limit + 1 - len(data)) if len(data) > size else b""
    except OSError as failure:
        raise UsageError(f"cannot read {os.fspath(path)}: {failure.strerror}") from None
    return data, len(data)


def _decoded(path: PathName, data: bytes, keep_bom: bool = False) -> str:
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as failure:
        line = data[: failure.start].decode(encoding).count("\n") + 1
        raise _undecodable(f"{os.fspath(path)}:{line}", failure, encoding) from None
    return text if keep_bom else text.removeprefix(BOM)


def read_pieces(path: PathName, characters: int) -> Iterator[str]:
    """A text of any size, with every line end as LF and no byte-order mark."""
    with open_data(path) as data:
        encoding, lines = _encoding_of(data.peek(4)), 0
        file = io.TextIOWrapper(data, encoding)
        try:
            piece = file.read(characters).removeprefix(BOM)
            while piece:
                yield piece
                lines, piece = lines + piece.count("\n"), file.read(characters)
        except UnicodeDecodeError as failure:
            place = f"{os.fspath(path)}, at or after line {lines + 1}"
            raise _undecodable(place, failure, encoding) from None


def cut_between_words(pieces: Iterator[str]) -> Iterator[str]:
    """There a cut changes no token."""
    held = next(pieces, "")
    for piece in pieces:
        cut = found.end() if (found := _LAST_WORD_END.match(held)) else len(held)
        yield held[:cut]
        held = held[cut:] + piece
    yield held


def _encoding_of(start: bytes) -> str:
    return next((name for mark, name in _WIDE_MARKS if start.startswith(mark)), "utf-8")


def _undecodable(place: str, failure: UnicodeDecodeError, encoding: str) -> PreskError:
    message = f"{place}: byte {failure.object[failure.start]:#04x} is not valid"
    return error("E9004", f"{message} {encoding.upper()}; save the file as UTF-8")


def lines_of(text: str) -> list[str]:
    """Lines end at LF, CRLF or CR."""
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
