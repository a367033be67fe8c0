"""Files of weights as they lie on disk: no tensor is read until it is used."""

from __future__ import annotations

import json
import mmap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from presk.numerics.storage import FLOATS
from presk.support.files import PathName, open_data

STORED_FLOATS = {format.upper(): dtype for format, dtype in FLOATS.items()}
"""By their names in a safetensors header."""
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
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def array(self, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> np.ndarray:
        return np.ndarray(shape, dtype, self._mapping, offset)

    def tensors(self) -> Iterator[tuple[str, Place]]:
        """Of a safetensors file that the library has checked."""
        start = 8 + int.from_bytes(self._mapping[:8], "little")
        for name, tensor in json.loads(self._mapping[8:start]).items():
            if name != "__metadata__":
                # The library takes a list of the fields too.
                fields = tensor if isinstance(tensor, list) else map(tensor.get, _FIELDS)
                dtype, shape, (offset, _) = fields
                yield name, Place(start + offset, dtype, tuple(shape))

    def release(self) -> None:
        """Gives back the pages that were read, so that they do not count as this process's."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)
