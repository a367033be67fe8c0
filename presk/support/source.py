"""Source text, and the way from a character offset to a span."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from functools import cached_property
from itertools import accumulate
from typing import IO, NamedTuple

from presk.support.diagnostics import UsageError, error
from presk.support.spans import Span

MAX_SOURCE_BYTES = 4 << 20
MAX_IR_BYTES = 256 << 20
BOM = b"\xef\xbb\xbf"


def read_source(path: str) -> bytes:
    """The file's bytes, or just enough of them to show that it is over the limit."""
    with open(path, "rb") as file:
        return file.read(MAX_SOURCE_BYTES + 1)


def check_size(path: str, data: bytes) -> None:
    if len(data) > MAX_SOURCE_BYTES:
        limit = MAX_SOURCE_BYTES >> 20
        raise error("E0010", f"`{path}` is larger than {limit} MiB, the limit for a source")


def read_ir(stream: IO[bytes], name: str) -> bytes:
    if len(data := stream.read(MAX_IR_BYTES + 1)) > MAX_IR_BYTES:
        raise UsageError(f"{name} is over the limit of {MAX_IR_BYTES >> 20} MiB for IR text")
    return data


class Source:
    """A decoded file. Offsets count the characters of `text`, which has no byte-order mark."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.data = path, data
        self._skipped = len(BOM) if data.startswith(BOM) else 0
        check_size(path, data)
        try:
            self.text = data[self._skipped :].decode()
        except UnicodeDecodeError as failure:
            start = self._skipped + failure.start
            self.text = data[self._skipped : start].decode()
            at = self.span(len(self.text), len(self.text))
            raise error(
                "E0002",
                f"the byte 0x{data[start]:02X} is not valid UTF-8",
                Span(path, start, start + 1, at.line, at.col),
                "not UTF-8",
                help="save the file as UTF-8",
            ) from None

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    @cached_property
    def _wide(self) -> tuple[list[int], list[int]]:
        """Where the non-ASCII characters are, and how many extra bytes come before each."""
        offsets = [match.start() for match in re.finditer(r"[^\x00-\x7f]", self.text)]
        extra = (len(self.text[offset].encode()) - 1 for offset in offsets)
        return offsets, list(accumulate(extra, initial=self._skipped))

    def _byte(self, offset: int) -> int:
        offsets, extra = self._wide
        return offset + extra[bisect_left(offsets, offset)]

    def span(self, start: int, end: int) -> Span:
        line = bisect_right(self._line_starts, start)
        col = start - self._line_starts[line - 1] + 1
        return Span(self.path, self._byte(start), self._byte(end), line, col)


class Place(NamedTuple):
    """A run of characters; cheap to make, and turned into a `Span` only when it is shown."""

    source: Source
    start: int
    end: int

    @property
    def span(self) -> Span:
        return self.source.span(self.start, self.end)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def to(self, last: Place) -> Place:
        return Place(self.source, self.start, last.end)
