"""What a `.psk.d` file says of itself, checked against its length before anything is allocated."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

from presk.io.pskd.formats import DESCRIPTOR, descriptor, from_descriptor
from presk.io.pskd.types import Leaf, Params, SampleType, leaves_of, parse_type
from presk.numerics.formats import BF16, F32, F64, Float
from presk.support.diagnostics import error
from presk.support.files import PathName, open_data

MAGIC = b"PSKD"
MAX_TYPE_BYTES = 1 << 20
MAX_LEAVES = 1 << 20
MAX_EMPTY_ROWS = 1 << 24
"""Rows without elements take no bytes, so the file's length does not limit their number."""

_NUMBERED = (F64, F32, BF16)
_DESCRIBED = 3


@dataclass(frozen=True)
class Header:
    path: str
    version: int
    text: str
    type: SampleType
    count: int
    listed: tuple[Float, ...] | None
    """One format per leaf; version 1 lists none."""
    offset: int
    data_bytes: int

    def formats(self, leaves: Sequence[Leaf]) -> tuple[Float, ...]:
        """The format of each of `leaves`, which are the type's own or those of a program's tree."""
        if self.listed is None:
            return (F64,) * len(leaves)
        if len(self.listed) != len(leaves):
            message = f"{self.path} lists {len(self.listed)} encodings for {len(leaves)} leaves"
            raise error("E9005", message)
        for leaf, listed in zip(leaves, self.listed):
            if leaf.kind != "real" and listed != F64:
                raise error("E9005", f"{self.path} gives `{leaf}` the encoding {listed}")
        return self.listed

    def sample_bytes(self, leaves: Sequence[Leaf]) -> int:
        return sum(leaf.size * width(leaf, f) for leaf, f in zip(leaves, self.formats(leaves)))

    def check_length(self, leaves: Sequence[Leaf]) -> None:
        needed = self.count * self.sample_bytes(leaves)
        sizes = f"{self.data_bytes:,} bytes of data, and {self.count:,} × `{self.text[:80]}`"
        if self.data_bytes < needed:
            raise error("E9003", f"{self.path} is cut short: it has {sizes} take {needed:,}")
        if self.data_bytes > needed and isinstance(self.type, Params):
            raise error("E9005", f"{self.path} is too long: it has {sizes} take {needed:,}")
        rows = sum(math.prod(n or 1 for n in leaf.shape) for leaf in leaves if not leaf.size)
        if self.count * (rows if leaves else 1) > max(MAX_EMPTY_ROWS, needed):
            message = f"{self.path} claims more empty rows than the limit of {MAX_EMPTY_ROWS:,}"
            raise error("E9003", message)


def width(leaf: Leaf, stored_as: Float) -> int:
    return stored_as.width if leaf.kind == "real" else leaf.index_bytes


def read_header(path: PathName) -> Header:
    """Raises E9001 to E9005 unless the file is as long as its header says."""
    with open_data(path) as file:
        header = _Reader(os.fspath(path), file).header()
    if not isinstance(header.type, Params):
        header.check_length(leaves_of(header.type))
    return header


def header_bytes(text: str, count: int, formats: Sequence[Float]) -> bytes:
    """In the lowest version that can hold `formats`."""
    numbers = [_NUMBERED.index(f) if f in _NUMBERED else _DESCRIBED for f in formats]
    version = 3 if _DESCRIBED in numbers else 2 if any(numbers) else 1
    spelled = text.encode()
    parts = [MAGIC, struct.pack("<HI", version, len(spelled)), spelled, struct.pack("<Q", count)]
    if version > 1:
        parts.append(struct.pack("<I", len(formats)))
        for number, listed in zip(numbers, formats):
            parts.append(bytes([number]) + (descriptor(listed) if number == _DESCRIBED else b""))
    return b"".join(parts)


class _Reader:
    def __init__(self, path: str, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size = os.fstat(file.fileno()).st_size

    def header(self) -> Header:
        if (magic := self._file.read(len(MAGIC))) != MAGIC:
            if magic and MAGIC.startswith(magic):
                raise error("E9003", f"{self._path} is cut short: it ends in its header")
            message = f"{self._path} is not a .psk.d file: it does not start with `PSKD`"
            raise error("E9002", message)
        if (version := self._number(2)) not in (1, 2, 3):
            message = f"{self._path} has version {version}; presk reads versions 1 to 3"
            raise error("E9002", message)
        try:
            text = self._file.read(self._length("bytes in its type", MAX_TYPE_BYTES)).decode()
        except UnicodeDecodeError:
            raise error("E9002", f"the type in {self._path} is not UTF-8") from None
        count, listed = self._number(8), None
        if version > 1:
            listed = tuple(self._format(version) for _ in range(self._length("leaves", MAX_LEAVES)))
        offset = self._file.tell()
        sample = parse_type(text, f"{self._path}: ")
        return Header(self._path, version, text, sample, count, listed, offset, self._size - offset)

    def _format(self, version: int) -> Float:
        if (number := self._number(1)) < len(_NUMBERED):
            return _NUMBERED[number]
        if number != _DESCRIBED or version < 3:
            raise error("E9002", f"{self._path}: version {version} has no encoding {number}")
        try:
            return from_descriptor(self._bytes(DESCRIPTOR.size))
        except ValueError as fault:
            raise error("E9002", f"{self._path} describes a bad number format: {fault}") from None

    def _length(self, what: str, limit: int) -> int:
        length = self._number(4)
        claim = f"it claims {length:,} {what}"
        if length > self._size - self._file.tell():
            raise error(
                "E9003", f"{self._path} is cut short: {claim}, and has {self._size:,} bytes"
            )
        if length > limit:
            raise error("E9002", f"{self._path}: {claim}, over the limit of {limit:,}")
        return length

    def _number(self, size: int) -> int:
        return int.from_bytes(self._bytes(size), "little")

    def _bytes(self, size: int) -> bytes:
        if len(data := self._file.read(size)) < size:
            raise error("E9003", f"{self._path} is cut short: it ends in its header")
        return data
