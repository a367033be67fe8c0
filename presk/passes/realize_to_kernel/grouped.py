"""The memory of an integer product's factors: grouped weights, and quantized activations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from xdsl.ir import SSAValue

from presk.dialects.core.index_form import Call, Piece
from presk.dialects.kernel.instructions import DotOp, GatherOp, LoadOp, StoreOp
from presk.dialects.kernel.types import Value
from presk.dialects.realize import QuantizeOp
from presk.numerics.cpus import Cpu
from presk.numerics.grouped import (
    BLOCK,
    ENTRY_BYTES,
    HEADER_BYTES,
    LEAST_MAGNITUDE,
    Field,
    Grouping,
    Quantized,
    fields,
)
from presk.numerics.layouts import ROW_MAJOR
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.conversions import widened
from presk.passes.realize_to_kernel.emitter import Emitter, lanes_of
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import Ranges, each_point
from presk.passes.realize_to_kernel.places import Coordinate, Lanes, Place
from presk.passes.realize_to_kernel.points import Point

_ROUNDER = 3 * 2.0**22
"""A sum of this size is a whole number, and its low bits are that of the other term."""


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


def _across(emit: Emitter, vector: Number, operation: str, lanes: int = 1) -> Number:
    """Of integers, so the order does not matter."""
    while (half := lanes_of(vector) // 2) >= lanes:
        low, high = (emit.shuffle(range(n, n + half), vector) for n in (0, half))
        vector = low.apply(operation, high)
    return vector


def _butterflies(emit: Emitter, values: Sequence[Number], stride: int) -> list[Number]:
    """Two elements that lie `stride` apart become their sum and their difference."""
    if apart := stride // (width := lanes_of(values[0])):
        return [
            values[n ^ apart] - x if n & apart else x + values[n ^ apart]
            for n, x in enumerate(values)
        ]
    signs = emit.counting(width, "i32") >> stride.bit_length() - 1 << 31
    partners = [lane ^ stride for lane in range(width)]
    return [emit.shuffle(partners, x) + (x.bitcast("i32") ^ signs).bitcast("f32") for x in values]


def _store_starts(
    emit: Emitter, pointer: SSAValue, offset: Int, how: Quantized, codes: Sequence[Number]
) -> Number:
    """Returns lanes that add up to the codes."""
    ones, made = emit.constant(1, "i8", lanes_of(codes[0])), Value("i16", lanes_of(codes[0]) // 2)
    pairs = (emit.number(emit.pure(DotOp, ("bytes",), [ones, x.handle], made)) for x in codes)
    sums = reduce(Number.__add__, pairs)
    for bits, count in how.chains.items():
        sums = _across(emit, sums, "add", 2 * count)
        store(emit, pointer, offset + how.starts(bits), sums * -(1 << bits - 1))
    return sums.convert("i32")


def quantize_rows(
    point: Point, op: QuantizeOp, piece: Piece, ranges: Ranges, target: Place
) -> None:
    """`target` is by group and then by row, and has the bytes of a header and of the codes."""
    emit, group, bits = point.around.emit, op.group, op.bits
    variable, top, width = op.labels.result[-1], 2 ** (op.bits - 1) - 1, 16
    along = ranges[variable]
    assert isinstance(piece.value, Call) and along.start.is_multiple(group)
    (operand,), how = piece.value.arguments, Quantized(bits, group, point.around.cpu.sums_quads)

    def one_group(row: Point, number: Int) -> None:
        first, lanes = along.start + number * group, Lanes(variable, width)
        points = [
            Point(row.around, {**row.at, variable: first + n}, lanes)
            for n in range(0, group, width)
        ]
        values = [emit.spread(at.value(operand).convert("f32"), width) for at in points]
        for stride in op.strides:
            values = _butterflies(emit, values, stride)
        # As integers, magnitudes keep their order, and a NaN is the largest.
        sizes = [value.bitcast("i32") & 0x7FFFFFFF for value in values]
        largest = _across(emit, reduce(lambda a, b: a.apply("max", b), sizes), "max").bitcast("f32")
        factor = top / (largest < LEAST_MAGNITUDE).select(LEAST_MAGNITUDE, largest)
        rounded = [(value * factor + _ROUNDER).bitcast("i32") for value in values]
        # A NaN's low bits could be any, and its scale hides them.
        codes = [(each << 32 - bits).apply("sar", 32 - bits) for each in rounded]
        place = [each.first for each in row.coordinates(piece.write[:-1])]
        offset = target.offset([emit.quotient(first, group), *place])
        store(emit, target.pointer, offset, largest / top)
        narrow = [each.convert(f"i{bits}") for each in codes]
        if how.chains:
            narrow = [
                emit.shuffle(range(2 * width), *narrow[n : n + 2]) for n in range(0, len(codes), 2)
            ]
            total = _store_starts(emit, target.pointer, offset, how, narrow)
        else:
            total = reduce(Number.__add__, codes)
        store(emit, target.pointer, offset + 4, 0 - _across(emit, total, "add"))
        for n, each in enumerate(narrow):
            store(
                emit, target.pointer, offset + HEADER_BYTES + n * lanes_of(each) * bits // 8, each
            )

    rows = {other: span for other, span in ranges.items() if other != variable}
    groups = emit.quotient(along.count, group)
    each_point(point, rows, lambda row: emit.loop(groups, lambda n: one_group(row, n)))
