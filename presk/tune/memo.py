"""What solves of one subject share, whatever their budgets: samples, statistics, references."""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import chain

import numpy as np

from presk.runtime.cache import DiskCache, key_of
from presk.support.memory import machine_memory

_KIND = "calibration"
_MEMORY_BYTES = 1700 << 20
_SHARE_OF_MEMORY = 4
_SHARE_OF_CACHE = 4
"""A solve may fill one part in so many, and so evicts little else."""
_ALIGNMENT = 64


class Memo:
    """Lists of arrays. One that finds no room is forgotten, and its owner computes it again."""

    def __init__(self, identity: object = None) -> None:
        """With an `identity`, which is all that fixes the arrays, they go to the disk cache."""
        self._identity, self._held = identity, dict[str, list[np.ndarray]]()
        self._disk = None if identity is None else DiskCache()
        self._disk_room = 0 if self._disk is None else self._disk.limit // _SHARE_OF_CACHE
        self._memory_room = min(_MEMORY_BYTES, machine_memory() // _SHARE_OF_MEMORY)

    def get(self, *name: object) -> list[np.ndarray] | None:
        """The arrays may not be written to."""
        if (key := key_of(self._identity, name)) in self._held or self._disk is None:
            return self._held.get(key)
        if (stored := self._disk.read(_KIND, key)) is None:
            return None
        offset, arrays = int.from_bytes(stored[:8], "little"), []
        for dtype, shape in json.loads(bytes(stored[8:offset])):
            arrays.append(array := np.ndarray(shape, dtype, stored, offset))
            offset += array.nbytes + -array.nbytes % _ALIGNMENT
        return arrays

    def put(self, arrays: Sequence[np.ndarray], *name: object) -> None:
        key, size = key_of(self._identity, name), sum(array.nbytes for array in arrays)
        if size <= self._disk_room and self._write(key, arrays):
            self._disk_room -= size
        elif size <= self._memory_room:
            self._held[key] = [array if array.base is None else array.copy() for array in arrays]
            self._memory_room -= size

    def _write(self, key: str, arrays: Sequence[np.ndarray]) -> bool:
        if self._disk is None:
            return False
        header = json.dumps([(array.dtype.str, array.shape) for array in arrays]).encode()
        header += b" " * (-(8 + len(header)) % _ALIGNMENT)
        size = 8 + len(header) + sum(a.nbytes + -a.nbytes % _ALIGNMENT for a in arrays)
        body = (
            piece
            for array in arrays
            for piece in (np.ravel(array).view(np.uint8), bytes(-array.nbytes % _ALIGNMENT))
        )
        head = (8 + len(header)).to_bytes(8, "little") + header
        return self._disk.write(_KIND, key, size, chain([head], body))
