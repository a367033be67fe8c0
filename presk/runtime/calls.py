"""Calls that are prepared once for their shapes, so that each costs a few microseconds."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from ctypes import addressof, c_char
from typing import Any

import numpy as np

from presk.numerics.buffers import SUSPECT
from presk.runtime.arena import LINE
from presk.runtime.executable import DTYPES, Arrays, Bound, CheckFailed, checked

_RECYCLED_FROM, _RECYCLED_IN_ALL = 16 << 10, 128 << 20
"""Bytes of one result, and of all results of a call."""
_first_byte = c_char.from_buffer


class Recycler:
    """Memory for an entry's large results. What nobody refers to any more is used again.

    Fresh memory costs a page fault every 4 KiB, and NumPy's vectors would straddle cache lines.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, list[tuple[np.ndarray, int, int]]] = {}

    def take(self, slot: int, shape: tuple[int, ...], dtype: Any, size: int) -> tuple[Any, int]:
        """An array, and its address."""
        known = self._blocks.get(slot, ())
        for block, start, address in known:
            # The references are the tuple's, `block` and the argument.
            if sys.getrefcount(block) == 3 and len(block) == size + LINE:
                return np.ndarray(shape, dtype, block, start), address
        block = np.empty(size + LINE, np.uint8)
        start = -(base := addressof(_first_byte(block))) % LINE
        # Two, since in `y = f(x)` the last result lives through the call.
        self._blocks[slot] = [(block, start, base + start), *known[:1]]
        return np.ndarray(shape, dtype, block, start), base + start


class Call:
    """Runs at one binding of the dimensions, of which only the arguments `names` change.

    It may be used from several threads at once.
    """

    def __init__(
        self,
        bound: Bound,
        fixed: Arrays,
        names: Sequence[str],
        dims: Mapping[str, int],
        recycler: Recycler,
    ) -> None:
        self._executable = executable = bound.executable
        self._plan = plan = executable.plan(dims)
        self._table, self._alive = bound.filled(fixed, plan, names)
        self._take, self._idle = recycler.take, list[tuple[np.ndarray, memoryview, bytearray]]()
        buffers, first = executable.artifact.buffers, len(plan.dims)
        self._table[:first] = list(plan.dims.values())
        places = {b.name: n for n, b in enumerate(buffers) if b.role in ("input", "parameter")}
        self._inputs = []
        for n in (places[name] for name in names):
            is_plain = buffers[n].role == "input" and buffers[n].kind in ("real", "mask")
            dtype = np.dtype(DTYPES[buffers[n].format]) if is_plain else None
            self._inputs.append((first + n, plan.shapes[n], dtype, buffers[n]))
        results = [n for n, buffer in enumerate(buffers) if buffer.role == "result"]
        least = _RECYCLED_FROM if sum(plan.sizes[n] for n in results) <= _RECYCLED_IN_ALL else 1e99
        self._results = [
            (first + n, plan.shapes[n], np.dtype(DTYPES[buffers[n].format]), size, size >= least)
            for n, size in ((n, plan.sizes[n]) for n in results)
        ]
        self._checks = {first + n: b for n, b in enumerate(buffers) if b.role == "check"}
        self._clear = bytes(len(self._checks))
        self._is_unwatched = all(check.name != SUSPECT for check in self._checks.values())

    def _new_table(self) -> tuple[np.ndarray, memoryview, bytearray]:
        table, flags = self._table.copy(), bytearray(self._clear)
        for place, slot in enumerate(self._checks):
            table[slot] = addressof(_first_byte(flags)) + place
        return table, table.data, flags

    def run(self, arrays: Sequence[Any]) -> tuple[list[np.ndarray], bool]:
        """The results, and whether they may hold an `inf` or a `nan`."""
        try:
            table, slots, flags = own = self._idle.pop()
        except IndexError:
            table, slots, flags = own = self._new_table()
        alive, results = [], []
        for array, (slot, shape, dtype, buffer) in zip(arrays, self._inputs):
            if type(array) is np.ndarray and array.dtype is dtype and array.shape == shape:
                try:
                    slots[slot] = address = addressof(_first_byte(array))
                    if not address % array.itemsize:
                        continue
                except (TypeError, ValueError):  # it is strided, read-only or empty
                    pass
            alive.append(array := checked(self._executable, buffer, array, shape, self._plan.dims))
            slots[slot] = _address(array)
        for slot, shape, dtype, size, is_recycled in self._results:
            if is_recycled:
                result, slots[slot] = self._take(slot, shape, dtype, size)
            else:
                result = np.empty(shape, dtype)
                slots[slot] = addressof(_first_byte(result)) if size else 0
            results.append(result)
        self._executable.execute(self._plan, table)
        if flags == self._clear:
            self._idle.append(own)
            return results, self._is_unwatched
        checks = zip(self._checks.values(), flags)
        if failed := [check for check, flag in checks if flag and check.name != SUSPECT]:
            raise CheckFailed(failed)
        return results, True


def _address(array: np.ndarray) -> int:
    try:
        return addressof(_first_byte(array))
    except (TypeError, ValueError):
        return array.ctypes.data
