"""Reductions other than contractions.

In the standard order element i of a row goes to lane i mod 16, and the lanes fold pairwise,
whatever the machine's own vectors are. A sum of a whole tensor adds up such sums of blocks. In
every other order a sum takes its terms one by one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from presk.analysis.forms import support_bounds
from presk.analysis.nests import runs_along
from presk.dialects.core.index_form import Index, Piece, Reduction, variables
from presk.numerics import elementary
from presk.numerics.layouts import ROW_MAJOR, STORAGE_BYTES
from presk.numerics.machine import Number
from presk.numerics.pipeline import BLOCK, STANDARD
from presk.numerics.scalars import SCALARS
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import (
    Range,
    count_of,
    each_element,
    each_point,
    each_vector,
    whole_ranges,
)
from presk.passes.realize_to_kernel.places import Place
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.sums import Sums

LANES = 16
_FLAT = "#"


@dataclass(frozen=True)
class _Monoid:
    unit: float
    combine: Callable[[Number, Number], Number]


MONOIDS = {
    "sum": _Monoid(0, Number.__add__),
    "max": _Monoid(-math.inf, lambda best, x: (best < x).select(x, best)),
    "greatest": _Monoid(-math.inf, SCALARS["max"].recipe),
    "any": _Monoid(0, Number.__or__),
}


def reduce_row(point: Point, piece: Piece) -> Number:
    assert piece.reduction is not None
    if piece.reduction.kind in MONOIDS:
        return _fold(point, piece, piece.reduction)
    return (_argmax if piece.reduction.kind == "argmax" else _draw)(point, piece, piece.reduction)


def _fold(point: Point, piece: Piece, reduction: Reduction) -> Number:
    emit, monoid = point.around.emit, MONOIDS[reduction.kind]
    unit = emit.literal(monoid.unit, "i1" if reduction.kind == "any" else point.around.format)
    variable, count, term = _row(point, piece, reduction, unit)
    sums, is_sum = Sums(emit, point.around.pipeline), reduction.kind == "sum"
    start, combine = (sums.zero(), sums.add) if is_sum else (unit, monoid.combine)
    if is_sum and point.around.pipeline.order != STANDARD:

        def add(n: Int, total: Number) -> list[Number]:
            return [sums.add(total, sums.term(term(point.moved({variable: n}))))]

        return sums.real(emit.loop(count, add, [start])[0])

    def step(at: Point, total: Number) -> list[Number]:
        assert at.lanes is not None
        value = term(at)
        for live in at.lanes.mask(emit):
            value = emit.number(live).select(value, unit)
        return [combine(total, sums.term(value) if is_sum else value)]

    def fold(span: Range) -> Number:
        (total,) = each_vector(point, variable, span, LANES, step, [emit.spread(start, LANES)])
        return emit.halved(total, combine)

    if not is_sum:
        return fold(Range(NOUGHT, count))
    if piece.write and not reduction.in_blocks:
        return sums.real(fold(Range(NOUGHT, count)))

    def block(n: Int, total: Number) -> list[Number]:
        return [sums.add(total, fold(Range(n * BLOCK, emit.least(count - n * BLOCK, BLOCK))))]

    return sums.real(emit.loop(emit.covering(count, BLOCK), block, [start])[0])


def _row(
    point: Point, piece: Piece, reduction: Reduction, unit: Number
) -> tuple[str, Int, Callable[[Point], Number]]:
    """The terms as one row: its variable, its length, and the term at a point of it."""
    emit, ranges = point.around.emit, whole_ranges(point, reduction.over)

    def term(at: Point) -> Number:
        value = at.value(piece.value)
        return (
            value if reduction.support is None else at.value(reduction.support).select(value, unit)
        )

    if not ranges:
        return _FLAT, Int.of(1), term
    if len(ranges) == 1:
        ((variable, span),) = ranges.items()
        start, end, is_exact = support_bounds(reduction.support, variable)
        if end is None:
            return variable, span.count, term
        kept = emit.most(emit.least(point.coordinate(end).first, span.count), 0)
        return (
            variable,
            kept,
            (lambda at: at.value(piece.value)) if is_exact and not start else term,
        )

    # Several axes count as one, row-major. Laying the terms out makes that a plain row.
    format = "i8" if unit.format == "i1" else unit.format
    terms = point.around.scratch(format, list(reduction.over.values()), ROW_MAJOR)
    write, count = [Index.of(v) for v in ranges], count_of(ranges)
    each_element(point, ranges, terms, write, LANES, lambda at: at.write(terms, write, term(at)))
    flat = Place(emit, terms.pointer, format, [count], ROW_MAJOR)

    def laid_out(at: Point) -> Number:
        with emit.fence():
            value = flat.load(at.coordinates([Index.of(_FLAT)]), at.lanes)
        return value > 0 if format == "i8" else value

    return _FLAT, count, laid_out


def _place_in_row(at: Point, reduction: Reduction) -> Number:
    return at.around.emit.numeric(sum((at.at[v] for v in reduction.over), NOUGHT), "i32")


def _argmax(point: Point, piece: Piece, reduction: Reduction) -> Number:
    """No order changes it. So a vector is one register, and its places are as wide as its reals."""
    emit, format = point.around.emit, point.around.format
    ranges, is_long = whole_ranges(point, reduction.over), _is_long_and_contiguous(piece, reduction)
    width = point.around.cpu.vector_bytes // STORAGE_BYTES[format] if is_long else 1

    def step(at: Point, best: Number, place: Number, here: Number) -> list[Number]:
        wins = best <= (value := at.value(piece.value))
        if reduction.support is not None:
            wins &= at.value(reduction.support)
        for live in at.live:
            wins &= emit.number(live)
        return [wins.select(value, best), wins.select(here, place), here + width]

    lowest, integer = emit.literal(-math.inf, format, width), f"i{format[1:]}" if is_long else "i32"
    start = [lowest, emit.literal(0, integer, width), emit.counting(width, integer)]
    if not is_long:
        return each_point(point, ranges, step, start)[1]
    ((variable, span),) = ranges.items()
    best, place, _ = each_vector(point, variable, span, width, step, start)
    is_best = best.equals(emit.halved(best, MONOIDS["max"].combine))
    return emit.halved(is_best.select(place, 0).convert("i32"), lambda a, b: a.apply("max", b))


def _is_long_and_contiguous(piece: Piece, reduction: Reduction) -> bool:
    return any(
        (length.constant or 2 * LANES) >= 2 * LANES
        and all(runs_along(read, variable) for read in piece.reads() if variable in variables(read))
        for variable, length in reduction.over.items()
    )


def _draw(point: Point, piece: Piece, reduction: Reduction) -> Number:
    """In binary64 and in order: the first index whose running probability passes the seed."""
    assert reduction.seed is not None
    emit, ranges = point.around.emit, whole_ranges(point, reduction.over)
    zero, uniform = emit.literal(0, "f64"), point.value(reduction.seed)

    def logit(at: Point) -> Number:
        return at.value(piece.value).convert("f64")

    larger = MONOIDS["max"].combine
    (top,) = each_point(point, ranges, lambda at, m: [larger(m, logit(at))], [zero.like(-math.inf)])

    def weight(at: Point) -> Number:
        return elementary.exp(logit(at) - top)

    (total,) = each_point(point, ranges, lambda at, z: [z + weight(at)], [zero])

    def step(at: Point, running: Number, chosen: Number) -> list[Number]:
        return [
            running + weight(at) / total,
            (uniform < running).select(chosen, _place_in_row(at, reduction)),
        ]

    return each_point(point, ranges, step, [zero, emit.literal(0, "i32")])[1]
