"""Where a tensor lies, and the loads and stores that reach its elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from presk.dialects.kernel.instructions import GatherOp, LoadOp, PrefetchOp, StoreOp
from presk.dialects.kernel.types import Value
from presk.numerics.layouts import STORAGE_BYTES, Layout
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.emitter import Emitter, lanes_of
from presk.passes.realize_to_kernel.integers import NOUGHT, Int

SLACK = 4096
"""Bytes after a worker's scratch. A core fetches past the end, and would take another's lines."""


@dataclass(frozen=True)
class Lanes:
    """A vector's lanes run along `variable`. With `live`, only that many of them exist."""

    variable: str
    width: int
    live: Int | None = None

    def mask(self, emit: Emitter) -> list[SSAValue]:
        if self.live is None:
            return []
        return [(emit.counting(self.width, "i32") < emit.numeric(self.live, "i32")).handle]

    def steps(self, emit: Emitter, format: str) -> Number:
        """0, 1, 2, …; a lane that does not exist repeats the last that does."""
        steps = emit.counting(self.width, format)
        return (
            steps if self.live is None else steps.apply("min", emit.numeric(self.live - 1, format))
        )


@dataclass(frozen=True)
class Coordinate:
    """An index in each lane: `first`, plus `step` for each lane, plus the vector `irregular`."""

    first: Int
    step: Int = NOUGHT
    irregular: Number | None = None

    @property
    def varies(self) -> bool:
        return self.step != 0 or self.irregular is not None

    def spread(self, emit: Emitter, lanes: Lanes | None, format: str) -> Number:
        total = emit.numeric(self.first, format)
        if lanes is not None and self.step != 0:
            steps = lanes.steps(emit, format)
            total += steps if self.step == 1 else steps * emit.numeric(self.step, format)
        return total if self.irregular is None else total + self.irregular.convert(format)


class Place:
    """A tensor, or with `origin` the tile of it that starts there."""

    def __init__(
        self,
        emit: Emitter,
        pointer: SSAValue,
        format: str,
        lengths: Sequence[Int],
        layout: Layout,
        origin: Sequence[Int] = (),
        scales: Place | None = None,
    ) -> None:
        self.emit, self.pointer, self.format, self.layout = emit, pointer, format, layout
        self._origin, self._item = origin, STORAGE_BYTES[format]
        self._loaded = "i16" if format == "bf16" else format
        self.strides, self.size = strides_of(emit, lengths, layout, self._item)
        self.lengths, self.scales = lengths, scales

    @property
    def is_strided(self) -> bool:
        """Whether an element is found by its strides alone, so that an index may pass its axis."""
        return not self.layout.panel and self.scales is None

    def contiguous_axis(self) -> int | None:
        if self.layout.panel:
            return self.layout.blocked
        axes = reversed(self.layout.axes(len(self.strides)))
        moving = [axis for axis in axes if self.strides[axis] == self._item]
        return moving[-1] if moving else None

    def _local(self, indices: Sequence[Int]) -> list[Int]:
        return [i - o for i, o in zip(indices, self._origin)] if self._origin else list(indices)

    def offset(self, indices: Sequence[Int]) -> Int:
        """In bytes."""
        total = NOUGHT
        for axis, index in enumerate(self._local(indices)):
            if (panel := self.layout.panel) and axis == self.layout.blocked:
                number = self.emit.quotient(index, panel)
                total += (index - number * panel) * self._item
                index = number
            total += index * self.strides[axis]
        return total

    def is_contiguous(self, at: Sequence[Coordinate], width: int) -> bool:
        moving = [axis for axis, coordinate in enumerate(at) if coordinate.varies]
        if len(moving) != 1 or at[axis := moving[0]].step != 1 or at[axis].irregular is not None:
            return False
        if (panel := self.layout.panel) and axis == self.layout.blocked:
            first = self._local([coordinate.first for coordinate in at])[axis]
            return panel % width == 0 and first.is_multiple(width)
        return self.strides[axis] == self._item

    def address(self, at: Sequence[Coordinate]) -> tuple[SSAValue, int]:
        return self.address_of(self.offset([coordinate.first for coordinate in at]))

    def address_of(self, offset: Int) -> tuple[SSAValue, int]:
        return self.emit.address(self.pointer, offset)

    def prefetch(self, offset: Int) -> None:
        """The byte need not exist."""
        pointer, displacement = self.address_of(offset)
        self.emit.effect(PrefetchOp.make((displacement,), [pointer], None))

    def load(self, at: Sequence[Coordinate], lanes: Lanes | None) -> Number:
        """As stored; a `bf16` comes as its bits. What no lane changes comes as a scalar."""
        if lanes is None or not any(coordinate.varies for coordinate in at):
            kind, width, others = LoadOp, 1, []
            pointer, displacement = self.address(at)
        elif self.is_contiguous(at, lanes.width):
            kind, width, others = LoadOp, lanes.width, lanes.mask(self.emit)
            pointer, displacement = self.address(at)
        else:
            kind, width = GatherOp, lanes.width
            shared, offsets = self._scattered(at, lanes)
            (pointer, displacement), others = self.address(shared), [offsets.handle]
        result = Value(self._loaded, width)
        return self.emit.number(
            self.emit.pure(kind, (displacement,), [pointer, *others], result, True)
        )

    def _scattered(self, at: Sequence[Coordinate], lanes: Lanes) -> tuple[list[Coordinate], Number]:
        """A place, and each lane's offset from it."""
        emit, panel, shared, parts = self.emit, self.layout.panel, list(at), list[Number]()
        for axis, coordinate in enumerate(at):
            if not coordinate.varies:
                continue
            stride = emit.numeric(self.strides[axis])
            if panel and axis == self.layout.blocked:
                start = self._origin[axis] if self._origin else NOUGHT
                index = coordinate.spread(emit, lanes, "i64") - emit.numeric(start)
                parts.append(
                    (index >> panel.bit_length() - 1) * stride + (index & panel - 1) * self._item
                )
                shared[axis] = Coordinate(start)
            elif coordinate.irregular is None:
                step = coordinate.step * self.strides[axis]
                if lanes.live is None and step.constant:
                    parts.append(emit.counting(lanes.width, "i64", step.constant))
                else:
                    parts.append(lanes.steps(emit, "i64") * emit.numeric(step))
            else:
                moved = Coordinate(NOUGHT, coordinate.step, coordinate.irregular)
                parts.append(moved.spread(emit, lanes, "i64") * stride)
        return shared, sum(parts[1:], parts[0])

    def store(self, at: Sequence[Coordinate], value: Number, lanes: Lanes | None = None) -> None:
        """A vector goes to consecutive elements. An `i16` is the bits of a narrow float."""
        if lanes is not None:
            assert self.is_contiguous(at, lanes.width)
            value = self.emit.spread(value, lanes.width)
        pointer, displacement = self.address(at)
        mask = lanes.mask(self.emit) if lanes is not None and lanes_of(value) > 1 else []
        stored = (value if value.format == "i16" else value.convert(self.format)).handle
        self.emit.effect(StoreOp.make((displacement,), [pointer, stored, *mask], None))


class NibblePlace(Place):
    """Signed codes of four bits, an even one in the low half of its byte.

    Strides and offsets count codes. A layer of a stack may begin within a byte, so the tensor
    lies `start` codes past the pointer.
    """

    def __init__(
        self,
        emit: Emitter,
        pointer: SSAValue,
        lengths: Sequence[Int],
        layout: Layout,
        start: Int,
        scales: Place | None,
    ) -> None:
        super().__init__(emit, pointer, "i8", lengths, layout, scales=scales)
        self._start = start

    def offset(self, indices: Sequence[Int]) -> Int:
        return self._start + super().offset(indices)

    def address_of(self, offset: Int) -> tuple[SSAValue, int]:
        return super().address_of(self.emit.quotient(offset, 2))

    def load(self, at: Sequence[Coordinate], lanes: Lanes | None) -> Number:
        emit, first = self.emit, self.offset([coordinate.first for coordinate in at])
        if lanes is None or not any(coordinate.varies for coordinate in at):
            words, place = super().load(at, None), emit.numeric(first, "i32") & 1
        elif self._fills_words(at, lanes) and first.is_multiple(2):
            # As bytes, since a row need not begin at a multiple of four.
            (pointer, displacement), kind = self.address_of(first), Value("i8", lanes.width // 2)
            loaded = emit.number(emit.pure(LoadOp, (displacement,), [pointer], kind, True))
            loaded = emit.reinterpret(loaded, "i32", lanes.width // 8)
            words = emit.shuffle([lane // 8 for lane in range(lanes.width)], loaded)
            place = emit.counting(lanes.width, "i32") & 7
        else:
            shared, offsets = self._scattered(at, lanes)
            offsets += emit.numeric(self.offset([coordinate.first for coordinate in shared]))
            inputs, kind = [self.pointer, (offsets >> 1).handle], Value("i8", lanes.width)
            words = emit.number(emit.pure(GatherOp, (0,), inputs, kind, True))
            place = offsets.convert("i32") & 1
        return (words.convert("i32") << 28 - (place << 2)).apply("sar", 28)

    def _fills_words(self, at: Sequence[Coordinate], lanes: Lanes) -> bool:
        return lanes.live is None and lanes.width % 8 == 0 and self.is_contiguous(at, lanes.width)


def strides_of(
    emit: Emitter, lengths: Sequence[Int], layout: Layout, item: int
) -> tuple[list[Int], Int]:
    """The bytes from one index of each axis (or one panel) to the next, and the whole size."""
    strides, stride = [NOUGHT] * len(lengths), Int.of(item * (layout.panel or 1))
    for axis in reversed(layout.axes(len(lengths))):
        strides[axis] = stride
        blocked = layout.panel and axis == layout.blocked
        stride *= emit.covering(lengths[axis], layout.panel) if blocked else lengths[axis]
    return strides, stride
