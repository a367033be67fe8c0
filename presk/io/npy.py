"""NumPy's `.npy` and `.npz` files. What is not compressed is mapped, and no pickle is loaded."""

from __future__ import annotations

import math
import struct
import tokenize
import warnings
import zipfile
import zlib
from typing import IO, Any, NamedTuple

import numpy as np

from presk.io.mapped import MappedFile
from presk.support.diagnostics import error
from presk.support.memory import require_memory

_READ_BYTES = 1 << 16
_MAX_HEADER = 10_000
"""NumPy's own limit, which it checks only after reading the header."""
_MEMBER = struct.Struct("<26xHH")
"""What starts a member of a zip file. It ends in the lengths of the two fields that follow."""


class _Header(NamedTuple):
    place: str
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    length: int

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def require_data(self, found: int) -> None:
        if found < self.data_bytes:
            message = f"{self.place} is cut short: it has {found:,} bytes of data"
            taken = f"the shape {list(self.shape)} takes {self.data_bytes:,}"
            raise error("E9003", f"{message}, and {taken}")

    def array(self, buffer: Any, offset: int = 0) -> np.ndarray:
        try:
            order = "F" if self.fortran_order else "C"
            return np.ndarray(self.shape, self.dtype, buffer, offset, order=order)
        except (ValueError, TypeError) as failure:
            message = f"{self.place} has the impossible shape {list(self.shape)}"
            raise error("E9002", f"{message}: {failure}") from None


def map_npy(file: IO[bytes], size: int, path: str) -> tuple[np.ndarray, MappedFile]:
    header, mapped = _header(file, size, path), MappedFile(path)
    return header.array(mapped.bytes, header.length), mapped


def map_npz(file: IO[bytes], path: str) -> tuple[dict[str, np.ndarray], MappedFile]:
    if file.read(2) != b"PK":
        raise error("E9002", f"{path} is not a .npz file")
    arrays, mapped, headers = {}, MappedFile(path), {}
    try:
        with zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                with archive.open(info) as member:
                    headers[info] = _header(member, info.file_size, f"`{info.filename}` in {path}")
            compressed = {info for info in headers if info.compress_type != zipfile.ZIP_STORED}
            needed = sum(headers[info].data_bytes for info in compressed)
            require_memory(needed, f"decompressing {path}")
            for info, header in headers.items():
                with archive.open(info) as member:
                    data = _data(member, header, keeps=info in compressed)
                if info in compressed:
                    array = header.array(data)
                else:
                    fields = sum(_MEMBER.unpack_from(mapped.bytes, info.header_offset))
                    start = info.header_offset + _MEMBER.size + fields
                    array = header.array(mapped.bytes, start + header.length)
                arrays[info.filename.removesuffix(".npy")] = array
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as failure:
        raise error("E9003", f"{path} is cut short or damaged: {failure}") from None
    return arrays, mapped


def _data(member: IO[bytes], header: _Header, keeps: bool) -> bytearray:
    """Reads it all in any case: only that checks its checksum, and the size that it claims."""
    data, found = bytearray(), 0
    member.read(header.length)
    while piece := member.read(min(header.data_bytes - found, _READ_BYTES)):
        data += piece * keeps
        found += len(piece)
    header.require_data(found)
    return data


def _header(file: IO[bytes], size: int, place: str) -> _Header:
    start = file.read(12)
    if not start or not start.startswith(np.lib.format.MAGIC_PREFIX[: len(start)]):
        raise error("E9002", f"{place} is not a .npy file")
    old = start[6:7] == b"\x01"
    length = int.from_bytes(start[8 : 10 if old else 12], "little")
    if len(start) < 12 or length + 10 > size:
        raise error("E9003", f"{place} is cut short: it ends in its header")
    if start[6] not in (1, 2, 3):
        raise error("E9002", f"{place} has the unknown .npy version {start[6]}")
    if length > _MAX_HEADER:
        raise error("E9002", f"{place} has a bad header: it is over {_MAX_HEADER:,} bytes")
    file.seek(8)
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, fortran_order, dtype = read(file)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as failure:
        raise error("E9002", f"{place} has a bad header: {str(failure)[:100]}") from None
    if any(length < 0 for length in shape):
        raise error("E9002", f"{place} has the impossible shape {list(shape)}")
    if dtype.kind not in "fiub":
        held = "Python objects, which need a pickle" if dtype.hasobject else f"elements of {dtype}"
        raise error("E9002", f"{place} holds {held}; save floats, integers or booleans")
    header = _Header(place, shape, fortran_order, dtype, file.tell())
    header.require_data(size - header.length)
    return header
