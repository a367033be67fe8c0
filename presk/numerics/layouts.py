"""How a tensor lies in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

STORAGE_BYTES = {"f64": 8, "f32": 4, "bf16": 2, "f16": 2, "i32": 4, "i8": 1}


@dataclass(frozen=True)
class Layout:
    """Axes in the order `order`, outermost first; the empty order is row-major.

    With a `panel`, axis `blocked` is cut into panels of that width and padded with zeros: the
    panel's number stands at the axis's place in `order`, the place within it comes last of all.
    """

    order: tuple[int, ...] = ()
    blocked: int = 0
    panel: int = 0

    def axes(self, rank: int) -> tuple[int, ...]:
        return self.order or tuple(range(rank))

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the row-major array that holds a tensor of `shape`."""
        lengths = list(shape)
        if self.panel:
            lengths[self.blocked] = -(-lengths[self.blocked] // self.panel)
        stored = tuple(lengths[axis] for axis in self.axes(len(shape)))
        return (*stored, self.panel) if self.panel else stored

    def stacked(self) -> Layout:
        """The same layout under one more leading axis."""
        if self == ROW_MAJOR:
            return self
        return Layout((0, *(axis + 1 for axis in self.order)), self.blocked + 1, self.panel)

    def has_layers(self, depth: int = 1) -> bool:
        """Whether so many leading axes are outermost and whole."""
        is_cut = self.panel and self.blocked < depth
        return not is_cut and self.axes(depth)[:depth] == tuple(range(depth))

    def layer(self) -> Layout:
        """The layout of one index of the leading axis."""
        if self == ROW_MAJOR:
            return self
        assert self.has_layers(), self
        return Layout(tuple(axis - 1 for axis in self.order[1:]), self.blocked - 1, self.panel)


ROW_MAJOR = Layout()
