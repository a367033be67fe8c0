"""Quantizes rows of activations in groups, for the integer product."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from xdsl.ir import SSAValue

from presk.dialects.core.index_form import Call, Piece
from presk.dialects.kernel.instructions import DotOp
from presk.dialects.kernel.types import Value
from presk.dialects.realize import QuantizeOp
from presk.numerics.grouped import (
    HEADER_BYTES,
    LEAST_MAGNITUDE,
    Quantized,
)
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.emitter import Emitter, lanes_of
from presk.passes.realize_to_kernel.grouped import store
from presk.passes.realize_to_kernel.integers import Int
from presk.passes.realize_to_kernel.loops import Ranges, each_point
from presk.passes.realize_to_kernel.places import Lanes, Place
from presk.passes.realize_to_kernel.points import Point

_ROUNDER = 3 * 2.0**22
"""A sum of this size is a whole number, and its low bits are that of the other term."""


def _larger(one: Number, other: Number) -> Number:
    return one.apply("max", other)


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
        sums = emit.halved(sums, Number.__add__, 2 * count)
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
        points = [row.along(lanes, first + n) for n in range(0, group, width)]
        values = [emit.spread(at.value(operand).convert("f32"), width) for at in points]
        for stride in op.strides:
            values = _butterflies(emit, values, stride)
        # As integers, magnitudes keep their order, and a NaN is the largest.
        sizes = [value.bitcast("i32") & 0x7FFFFFFF for value in values]
        largest = emit.halved(reduce(_larger, sizes), _larger).bitcast("f32")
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
        store(emit, target.pointer, offset + 4, 0 - emit.halved(total, Number.__add__))
        for n, each in enumerate(narrow):
            store(
                emit, target.pointer, offset + HEADER_BYTES + n * lanes_of(each) * bits // 8, each
            )

    rows = {other: span for other, span in ranges.items() if other != variable}
    groups = emit.quotient(along.count, group)
    each_point(point, rows, lambda row: emit.loop(groups, lambda n: one_group(row, n)))
