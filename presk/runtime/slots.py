"""Several sequences of one cached step, each in a slot of its state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from presk.numerics.buffers import Buffer
from presk.runtime.arena import aligned_zeros, padded
from presk.runtime.artifact import Artifact
from presk.runtime.calls import Call, Recycler
from presk.runtime.executable import Arrays, Executable
from presk.support import step
from presk.support.dims import Dim

_SLOT, _POSITION = Dim.of(step.SEQUENCES), Dim.of(step.CAPACITY)


def _sized(dims: Mapping[str, int], count: int, capacity: int) -> dict[str, int]:
    return {**dims, step.SEQUENCES: count, step.CAPACITY: padded(capacity, step.PAST_STEP)}


def state_bytes(artifact: Artifact, dims: Mapping[str, int], count: int, capacity: int) -> int:
    """What `count` full slots take. State costs memory only where it has been written."""
    dims = _sized(dims, count, capacity)
    return sum(buffer.size(dims) for buffer in artifact.with_role("state"))


class Slots:
    """For one Python thread at a time."""

    def __init__(
        self,
        executable: Executable,
        fixed: Arrays,
        dims: Mapping[str, int],
        count: int,
        capacity: int,
    ) -> None:
        self._dims = _sized(dims, count, capacity)
        self._buffers = executable.artifact.with_role("state")
        self._state = {
            b.name: aligned_zeros(b.size(self._dims), sparse=True) for b in self._buffers
        }
        self._inputs = {buffer.name for buffer in executable.artifact.with_role("input")}
        self._bound = executable.bind({**fixed, **self._state})
        bound = dict(executable.artifact.dims)[step.PAST]
        self._longest = (
            self._dims[step.CAPACITY] if bound is None else int(bound.evaluate(self._dims))
        )
        self.can_rewind = all(_POSITION in buffer.shape for buffer in self._buffers)
        """Whether a slot also holds the state of each prefix. A ring or a scan does not."""
        self._recycler, self._call = Recycler(), lru_cache(maxsize=64)(self._prepare)

    def run(
        self,
        inputs: Arrays,
        slots: Sequence[int],
        positions: Sequence[int],
        picks: Sequence[int],
    ) -> list[np.ndarray]:
        """The results at the rows `picks`. A slot's rows come in the order of their positions."""
        past = min(padded(max(positions) + 1, step.PAST_STEP), self._longest)
        tables = {step.SLOTS: slots, step.POSITIONS: positions, step.PICKS: picks}
        arguments = {**inputs, **{name: np.array(rows, np.int32) for name, rows in tables.items()}}
        arguments = {name: value for name, value in arguments.items() if name in self._inputs}
        call = self._call(tuple(arguments), len(slots), len(picks), past)
        return call.run(list(arguments.values()))[0]

    def _prepare(self, names: tuple[str, ...], rows: int, picked: int, past: int) -> Call:
        dims = {**self._dims, step.ROWS: rows, step.PICKED: picked, step.PAST: past}
        return Call(self._bound, {}, names, dims, self._recycler)

    def copy(self, source: int, target: int, length: int) -> None:
        """Gives `target` the first `length` positions of `source`: all, unless it `can_rewind`."""
        for buffer in self._buffers:
            shape = (*buffer.stored_shape(self._dims), -1)
            state = self._state[buffer.name].reshape(shape)
            state[_part(buffer, target, length)] = state[_part(buffer, source, length)]


def _part(buffer: Buffer, slot: int, length: int) -> tuple[slice, ...]:
    layout, part = buffer.layout, []
    for axis in layout.axes(len(buffer.shape)):
        panel = layout.panel if layout.panel and axis == layout.blocked else 1
        if buffer.shape[axis] == _SLOT:
            assert panel == 1
            part.append(slice(slot, slot + 1))
        else:
            part.append(slice(-(-length // panel) if buffer.shape[axis] == _POSITION else None))
    return tuple(part)
