"""Calls that are prepared once for their shapes, so that each costs a few microseconds."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof, c_char
from functools import partial
from itertools import starmap
from operator import call
from typing import Any

import numpy as np

from presk.numerics.buffers import SUSPECT
from presk.runtime.arena import LINE
from presk.runtime.executable import DTYPES, Arrays, Bound, CheckFailed, checked

_RECYCLED_FROM, _RECYCLED_IN_ALL = 16 << 10, 128 << 20
"""Bytes of one result, and of all results of a call."""
_FIRST_ITEM = tuple.__basicsize__
_INDEX, _FEW = np.dtype(np.int32), 32

_Array = tuple[int, tuple[int, ...], np.dtype]
"""Its slot of the table, its shape and its type."""


def _references_when_unused() -> int:
    """As `take` counts them: the tuple's, `block` and, before Python 3.14, the argument."""
    known = [(np.empty(0), 0)]
    for block, _ in known:
        # A debugger may add one.
        return min(sys.getrefcount(block), 3)
    return 0


_UNUSED = _references_when_unused()


class Recycler:
    """Memory for an entry's large results. What nobody refers to any more is used again.

    Fresh memory costs a page fault every 4 KiB, and NumPy's vectors would straddle cache lines.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, list[tuple[np.ndarray, int]]] = {}

    def take(self, number: int, shape: tuple[int, ...], dtype: np.dtype, size: int) -> np.ndarray:
        known = self._blocks.get(number, ())
        for block, start in known:
            if sys.getrefcount(block) == _UNUSED and len(block) == size + LINE:
                return np.ndarray(shape, dtype, block, start)
        block = np.empty(size + LINE, np.uint8)
        start = -block.ctypes.data % LINE
        # Two, since in `y = f(x)` the last result lives through the call.
        self._blocks[number] = [(block, start), *known[:1]]
        return np.ndarray(shape, dtype, block, start)


def _are_few_below(given: Any, bound: int) -> bool:
    """A step's weights push NumPy's code out of every cache, so Python compares a few sooner."""
    if type(given) is not np.ndarray or given.dtype is not _INDEX or given.size > _FEW:
        return False
    if given.size == 1:
        return 0 <= given.item() < bound
    return all(0 <= index < bound for index in given.ravel().tolist())


class _Frame:
    """What one run needs for itself. `wanted` is laid out for `presk_fill`."""

    def __init__(self, table: np.ndarray, arrays: Sequence[_Array], checks: Sequence[int]) -> None:
        self.table, self.flags = table.copy(), bytearray(len(checks))
        for place, slot in enumerate(checks):
            self.table[slot] = addressof(c_char.from_buffer(self.flags)) + place
        words, first = [id(np.ndarray), object.__basicsize__], self.table.ctypes.data
        for slot, shape, dtype in arrays:
            words += first + slot * table.itemsize, id(dtype), len(shape), *shape
        self._words = np.array(words, np.uint64)
        self.wanted = self._words.ctypes.data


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
        convert: Callable[[int, Any], Any] = lambda _, given: given,
    ) -> None:
        """`convert` first gets each argument that is not as machine code wants it, by number."""
        self._convert = convert
        self._executable = executable = bound.executable
        self._plan = plan = executable.plan(dims)
        self._table, self._alive = bound.filled(fixed, plan, set(names))
        buffers, first = executable.artifact.buffers, len(plan.dims)
        self._table[:first] = list(plan.dims.values())
        places = {b.name: n for n, b in enumerate(buffers) if b.role in ("input", "parameter")}
        inputs = [places[name] for name in names]
        results = [n for n, buffer in enumerate(buffers) if buffer.role == "result"]
        self._arrays = [
            (first + n, plan.shapes[n], np.dtype(DTYPES.get(buffers[n].format, np.uint8)))
            for n in inputs + results
        ]
        self._inputs = [(buffers[n], plan.shapes[n]) for n in inputs]
        self._indices = [
            (n, int(buffer.bound.evaluate(plan.dims)))
            for n, (buffer, _) in enumerate(self._inputs)
            if buffer.kind == "idx"
        ]
        recycles = sum(plan.sizes[n] for n in results) <= _RECYCLED_IN_ALL
        self._makers = [
            partial(recycler.take, n, shape, dtype, plan.sizes[n])
            if recycles and plan.sizes[n] >= _RECYCLED_FROM
            else partial(np.empty, shape, dtype)
            for n, (_, shape, dtype) in zip(results, self._arrays[len(inputs) :])
        ]
        self._checks = {first + n: b for n, b in enumerate(buffers) if b.role == "check"}
        self._clear, self._idle = bytes(len(self._checks)), list[_Frame]()
        self._is_unwatched = all(check.name != SUSPECT for check in self._checks.values())

    def _checked(self, number: int, given: Any) -> np.ndarray:
        buffer, shape = self._inputs[number]
        return checked(
            self._executable, buffer, self._convert(number, given), shape, self._plan.dims
        )

    def run(self, arrays: Sequence[Any]) -> tuple[list[np.ndarray], bool]:
        """The results, and whether they may hold an `inf` or a `nan`."""
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = _Frame(self._table, self._arrays, list(self._checks))
        for n, bound in self._indices:
            if not _are_few_below(arrays[n], bound):
                arrays = (*arrays[:n], self._checked(n, arrays[n]), *arrays[n + 1 :])
        results, fill = list(map(call, self._makers)), self._executable.fill
        alive = (*arrays, *results)
        if len(alive) != len(self._arrays):
            raise TypeError(f"expected {len(self._inputs)} arrays")
        if fill is None or not fill(frame.wanted, id(alive) + _FIRST_ITEM, len(alive)):
            alive = (*starmap(self._checked, enumerate(arrays)), *results)
            for (slot, _, _), array in zip(self._arrays, alive):
                frame.table[slot] = array.ctypes.data
        self._executable.execute(self._plan, frame.table)
        if frame.flags == self._clear:
            self._idle.append(frame)
            return results, self._is_unwatched
        checks = zip(self._checks.values(), frame.flags)
        if failed := [check for check, flag in checks if flag and check.name != SUSPECT]:
            raise CheckFailed(failed)
        return results, True
