"""Files of tensors as they lie on disk: no tensor is read until it is used."""

from __future__ import annotations

import json
import mmap
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from presk.numerics.storage import FLOATS
from presk.support.diagnostics import error
from presk.support.files import PathName, open_data
from presk.support.memory import require_memory

STORED_FLOATS = {format.upper(): dtype for format, dtype in FLOATS.items()}
"""By their names in a safetensors header."""
HELD_BYTES = 256 << 20
"""What is read anyway is kept, up to this size, so that its file may then be overwritten."""
_FIELDS = ("dtype", "shape", "data_offsets")


class Place(NamedTuple):
    offset: int
    dtype: str
    shape: tuple[int, ...]


class MappedFile:
    """The file must not be empty."""

    def __init__(self, path: PathName) -> None:
        self.path = path
        with open_data(path) as file:
            self._opened = os.fstat(file.fileno())
            try:
                self.bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except OSError:  # `ulimit -v` counts a mapping too
                require_memory(self._opened.st_size, f"mapping {path}")
                raise

    def array(self, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> np.ndarray:
        return np.ndarray(shape, dtype, self.bytes, offset)

    def tensors(self) -> Iterator[tuple[str, Place]]:
        """Of a safetensors file that the library has checked."""
        start = 8 + int.from_bytes(self.bytes[:8], "little")
        for name, tensor in json.loads(self.bytes[8:start]).items():
            if name != "__metadata__":
                # The library takes a list of the fields too.
                fields = tensor if isinstance(tensor, list) else map(tensor.get, _FIELDS)
                dtype, shape, (offset, _) = fields
                yield name, Place(start + offset, dtype, tuple(shape))

    def require_unchanged(self) -> None:
        """Reading past the end of a file that has shrunk would kill the process."""
        try:
            then, now = self._opened, os.stat(self.path)
        except OSError:
            return  # a file that has lost its name stays as it was
        is_same = (then.st_size, then.st_mtime_ns) == (now.st_size, now.st_mtime_ns)
        if os.path.samestat(then, now) and not is_same:
            raise error("E9003", f"{self.path} was overwritten while it was read")

    def release(self) -> None:
        """Gives back the pages that were read, so that they do not count as this process's."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.bytes.madvise(mmap.MADV_DONTNEED)
