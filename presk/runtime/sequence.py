"""One sequence of a cached step: its state, and how far it has come."""

from __future__ import annotations

import threading
from collections.abc import Mapping

import numpy as np

from presk.runtime.arena import aligned_zeros, padded
from presk.runtime.calls import Call, Recycler
from presk.runtime.executable import Arrays, CheckFailed, Executable
from presk.support import step
from presk.support.diagnostics import PreskError, error
from presk.support.dims import Dim
from presk.support.memory import require_memory
from presk.support.step import PIECE

_RESERVED = 8192
"""The first capacity. State costs memory only where it has been written."""
_ENDLESS = 1 << 30
"""The capacity of state that does not grow. A position is an `i32`."""


class Sequence:
    """`fixed` has the arguments without a time axis, `dims` any dimensions but the step's own."""

    def __init__(
        self,
        executable: Executable,
        fixed: Arrays,
        window: int | None = None,
        dims: Mapping[str, int] | None = None,
    ) -> None:
        self._bound, self._artifact = executable.bind(fixed), executable.artifact
        self._dims = {**(dims or {}), step.SEQUENCES: 1}
        inputs = self._artifact.with_role("input")
        self._timed = {b.name for b in inputs if Dim.of(step.ROWS) in b.shape[:1]}
        self._spare = executable.spare
        self._lock = threading.Lock()
        self._single: tuple[range, Call] | None = None
        """The run of one row, and the positions that it serves."""
        self._row, self._recycler = (np.zeros((1, 1), np.int32), np.zeros(1, np.int32)), Recycler()
        """That run's index and position."""
        self.length = 0
        bound = dict(self._artifact.dims)[step.PAST]
        limits = [] if bound is None else [int(bound.evaluate(self._dims))]
        self._longest_past = min(limits, default=None)
        states = self._artifact.with_role("state")
        grows = [Dim.of(step.CAPACITY) in buffer.shape for buffer in states]
        self._overwrites, self._is_spoiled = not all(grows), False
        limits += [] if window is None else [window]
        limits += [] if any(grows) else [_ENDLESS]
        self.limit = min(limits) if limits else None
        self._fed: list[dict[str, np.ndarray]] = []
        """The inputs so far, as long as the state may have to be made again at a larger size."""
        first = _RESERVED if any(grows) else _ENDLESS
        self._allocate(min(first, self.limit or first))

    def __del__(self) -> None:
        """The next sequence takes over pages that are already mapped. It reads only its own."""
        if hasattr(self, "_state"):
            self._spare["state"] = self._state

    def _allocate(self, capacity: int) -> None:
        self._capacity = self._dims[step.CAPACITY] = padded(capacity, step.PAST_STEP)
        states = self._artifact.with_role("state")
        sizes = {buffer.name: buffer.size(self._dims) for buffer in states}
        spare = self._spare.pop("state", {})
        if {name: len(array) for name, array in spare.items()} != sizes:
            spare = {name: aligned_zeros(size, sparse=True) for name, size in sizes.items()}
        self._state, self._single = spare, None
        growing = (sizes[b.name] for b in states if Dim.of(step.CAPACITY) in b.shape)
        self._position_bytes = sum(growing) // self._capacity

    def feed(self, inputs: Arrays, every: bool = False) -> list[np.ndarray]:
        """Results have time as their first axis: the last position, or all.

        So have `inputs`, but for those without a time axis, on which the state must not depend.
        """
        arrays = {name: np.array(value) for name, value in inputs.items() if name in self._timed}
        others = {name: value for name, value in inputs.items() if name not in self._timed}
        count = min(map(len, arrays.values()), default=0)
        if count == 0:
            raise error("E7001", "there is nothing to feed")
        with self._lock:
            if self._is_spoiled:
                raise error("E7001", "a failed feed has overwritten this sequence: start a new one")
            end = self.length + count
            if self.limit is not None and end > self.limit:
                raise error("E7001", f"{end} positions do not fit in the context of {self.limit}")
            require_memory(end * self._position_bytes, f"the cache of {end} positions")
            if end > self._capacity:
                self._grow(end, others)
            try:
                results = self._advance(arrays, others, self.length, count, every)
            except BaseException as failure:
                was_refused = isinstance(failure, PreskError) and not isinstance(
                    failure, CheckFailed
                )
                self._is_spoiled = self._overwrites and not (was_refused and count <= PIECE)
                raise
            if self.limit is None or self._capacity < self.limit:
                self._fed.append(arrays)
            self.length = end
            return results

    def feed_index(self, name: str, index: int) -> list[np.ndarray]:
        """`feed` for one position, whose only input is an index: quicker, and the same."""
        with self._lock:
            if self._single is not None and self.length in self._single[0]:
                row = self._row
                row[0][0, 0], row[1][0] = index, self.length
                results, _ = self._single[1].run(row)
                if self.limit is None or self._capacity < self.limit:
                    self._fed.append({name: row[0].copy()})
                self.length += 1
                return results
        results = self.feed({name: np.array([[index]], np.int32)})
        if self._overwrites:  # only `feed` notes that a failure has spoiled such state
            return results
        with self._lock:
            past = self._past(self.length)
            fixed = dict.fromkeys((step.SLOTS, step.PICKS), np.zeros(1, np.int32)) | self._state
            dims = {**self._dims, step.ROWS: 1, step.PICKED: 1, step.PAST: past}
            if served := range(self.length, min(past, self.limit or past)):
                call = Call(self._bound, fixed, (name, step.POSITIONS), dims, self._recycler)
                self._single = served, call
        return results

    def _past(self, end: int) -> int:
        return min(padded(end, step.PAST_STEP), self._longest_past or self._capacity)

    def _grow(self, end: int, others: Arrays) -> None:
        """Runs the past again, which gives the same bits and needs no second copy of the state."""
        before = self._capacity, self._state
        try:
            self._allocate(min(8 * end, self.limit or 8 * end))
            if self._fed:
                past = {
                    name: np.concatenate([fed[name] for fed in self._fed]) for name in self._fed[0]
                }
                self._advance(past, others, 0, self.length, every=False)
        except BaseException:
            self._capacity, self._state = before
            self._dims[step.CAPACITY] = self._capacity
            raise

    def _advance(
        self, inputs: Arrays, others: Arrays, start: int, count: int, every: bool
    ) -> list[np.ndarray]:
        pieces = []
        for first in range(0, count, PIECE):
            rows = min(PIECE, count - first)
            picked = rows if every else int(first + rows == count)
            past = self._past(start + first + rows)
            arguments = {name: array[first : first + rows] for name, array in inputs.items()}
            arguments[step.SLOTS] = np.zeros(rows, np.int32)
            arguments[step.POSITIONS] = np.arange(
                start + first, start + first + rows, dtype=np.int32
            )
            arguments[step.PICKS] = np.arange(rows - picked, rows, dtype=np.int32)
            dims = {**self._dims, step.ROWS: rows, step.PICKED: picked, step.PAST: past}
            pieces.append(self._bound.run({**others, **arguments, **self._state}, dims))
        return pieces[0] if len(pieces) == 1 else [np.concatenate(parts) for parts in zip(*pieces)]
