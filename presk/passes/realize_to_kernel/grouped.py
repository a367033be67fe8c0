"""The memory of grouped weights, which is reached by bytes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from xdsl.ir import SSAValue

from presk.dialects.kernel.instructions import GatherOp, LoadOp, StoreOp
from presk.dialects.kernel.types import Value
from presk.numerics.cpus import Cpu
from presk.numerics.grouped import (
    BLOCK,
    ENTRY_BYTES,
    Field,
    Grouping,
    fields,
)
from presk.numerics.layouts import ROW_MAJOR
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.conversions import widened
from presk.passes.realize_to_kernel.emitter import Emitter, lanes_of
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.places import Coordinate, Lanes, Place


def load(emit: Emitter, pointer: SSAValue, offset: Int, format: str, lanes: int = 1) -> Number:
    pointer, displacement = emit.address(pointer, offset)
    return emit.number(emit.pure(LoadOp, (displacement,), [pointer], Value(format, lanes), True))


def store(emit: Emitter, pointer: SSAValue, offset: Int, value: Number) -> None:
    pointer, displacement = emit.address(pointer, offset)
    emit.effect(StoreOp.make((displacement,), [pointer, value.handle], None))


def directory_strides(
    emit: Emitter, lengths: Sequence[Int], how: Grouping, panel: int
) -> list[Int]:
    """The bytes from one entry to the next along each axis; along the columns, for a panel."""
    strides, stride = [NOUGHT] * len(lengths), Int.of(ENTRY_BYTES)
    for axis in (axis for axis in reversed(range(len(lengths))) if axis != how.over):
        strides[axis], is_cut = stride, axis == how.columns(len(lengths))
        stride *= emit.covering(lengths[axis], panel) if is_cut else lengths[axis]
    return strides


class GroupedPlace(Place):
    """To any reader but an integer product it is a tensor of `f32`: each code times its scale."""

    def __init__(
        self,
        emit: Emitter,
        pointer: SSAValue,
        lengths: Sequence[Int],
        how: Grouping,
        panel: int,
        cpu: Cpu,
    ) -> None:
        super().__init__(emit, pointer, "f32", lengths, ROW_MAJOR)
        self.how, self.panel, self._cpu = how, panel, cpu
        self.columns = how.columns(len(lengths))
        self.entries = directory_strides(emit, lengths, how, panel)

    @property
    def is_strided(self) -> bool:
        return False

    def _fetch(self, offsets: Number, format: str) -> Number:
        emit, lanes = self.emit, lanes_of(offsets)
        if lanes == 1:
            return load(emit, self.pointer, emit.integer(offsets), format)
        inputs = [self.pointer, offsets.handle]
        return emit.number(emit.pure(GatherOp, (0,), inputs, Value(format, lanes), True))

    def load(self, at: Sequence[Coordinate], lanes: Lanes | None) -> Number:
        emit, how, panel = self.emit, self.how, self.panel
        indices = [coordinate.spread(emit, lanes, "i64") for coordinate in at]
        k, column = indices[how.over], indices[self.columns] & panel - 1
        indices[self.columns] >>= panel.bit_length() - 1
        terms = [i * emit.numeric(s) for i, s in zip(indices, self.entries) if s != 0]
        entry = sum(terms[1:], terms[0])
        start = entry + self._fetch(entry, "i32").convert("i64") * ENTRY_BYTES
        bits = emit.literal(how.widths[0], "i64")
        if how.widths[1:]:
            bits = self._fetch(entry + 4, "i32").convert("i64")
        group = start + (k >> how.group.bit_length() - 1) * (bits * (how.group // 8) + 2) * panel
        scale = self._fetch(group + column * 2, "i16").bitcast("f16")
        block = group + 2 * panel + ((k & how.group - 1) >> 5) * bits * (4 * panel)
        code = self._code(block + column * 4, k & BLOCK - 1, bits)
        return code.convert("f32") * widened(scale, "f16", self._cpu)

    def _code(self, words: Number, k: Number, bits: Number) -> Number:
        """Which step holds it is known only at run time, so the fields are tables of nibbles."""
        unit, widths = self.how.activations, self.how.widths
        step, place = k >> (BLOCK // unit).bit_length() - 1, (k & BLOCK // unit - 1) * unit

        def looked_up(part: int, item: int) -> Number:
            tables = [
                sum(f[part][item] << 4 * n for n, f in enumerate(fields(b, unit)) if f[part:])
                for b in widths
            ]
            table = bits.like(tables[0])
            for width, other in zip(widths[1:], tables[1:]):
                table = bits.equals(width).select(bits.like(other), table)
            return (table >> step * 4) & 15

        def field(part: int) -> Number:
            word, shift, width, position = (looked_up(part, n) for n in range(len(Field._fields)))
            found = self._fetch(words + word * (4 * self.panel), "i32").convert("i64")
            return (found >> place + shift & (bits.like(1) << width) - 1) << position

        parts = max(len(each) for width in widths for each in fields(width, unit))
        raised = reduce(Number.__or__, map(field, range(parts)))
        return (raised - (bits.like(1) << bits - 1)).convert("i32")
