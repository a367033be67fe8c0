"""Dot products of rows that meet only each other, as in `ein[seq](x * x)`, or one vector.

A chain takes its terms one by one, so a lane must be a row of its own. Squares of rows by terms are
therefore read along the rows and transposed. Several chains run side by side, to hide the latency.
"""

from __future__ import annotations

from collections.abc import Sequence

from presk.analysis.blocking import square_side
from presk.dialects.core.index_form import Call, Expr, Piece, variables
from presk.numerics.layouts import STORAGE_BYTES
from presk.numerics.machine import Number
from presk.numerics.pipeline import CHAIN
from presk.passes.realize_to_kernel.integers import Int
from presk.passes.realize_to_kernel.places import Lanes
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.transposes import transposed

ROWS = 8
_SIDE_BY_SIDE = 2


def dot_rows(point: Point, piece: Piece) -> Number:
    """For a piece that `dots_rows`, at a point whose lanes are rows."""
    assert piece.reduction is not None and point.lanes is not None
    assert isinstance(piece.value, Call)
    emit, rows, factors = point.around.emit, point.lanes, piece.value.arguments
    ((summed, extent),), format = piece.reduction.over.items(), point.around.format
    side, length = min(rows.width, square_side(STORAGE_BYTES[format])), emit.dim(extent)
    last = rows.width - 1 if rows.live is None else rows.live - 1
    places = [point.at[rows.variable] + emit.least(Int.of(n), last) for n in range(rows.width)]
    zero = emit.literal(0, format, rows.width)

    def terms(factor: Expr, first: Int, count: int) -> Sequence[Number]:
        if count == 1 or rows.variable not in variables(factor):
            return [point.moved({summed: first + n}).value(factor) for n in range(count)]
        each_row = (point.moved({rows.variable: row}) for row in places)
        read = [row.along(Lanes(summed, side), first).value(factor) for row in each_row]
        low, *high = (transposed(emit, read[n : n + side]) for n in range(0, rows.width, side))
        return [emit.shuffle(range(rows.width), *x) for x in zip(low, *high)] if high else low

    def add(total: Number, first: Int, count: int) -> Number:
        read = {factor: terms(factor, first, count) for factor in dict.fromkeys(factors)}
        for left, right in zip(*(read[factor] for factor in factors)):
            total = left.fma(right, total)
        return total

    def add_chains(total: Number, first: Int, chains: int, size: Int) -> list[Number]:
        def advance(ahead: Int, count: int, sums: Sequence[Number]) -> list[Number]:
            return [add(each, first + ahead + n * CHAIN, count) for n, each in enumerate(sums)]

        whole = emit.quotient(size, side)
        sums = emit.loop(whole, lambda n, *s: advance(n * side, side, s), [zero] * chains)
        sums = emit.loop(size - whole * side, lambda n, *s: advance(whole * side + n, 1, s), sums)
        return [sum(sums, total)]

    def add_pass(n: Int, total: Number) -> list[Number]:
        return add_chains(total, n * (_SIDE_BY_SIDE * CHAIN), _SIDE_BY_SIDE, Int.of(CHAIN))

    def add_last(n: Int, total: Number) -> list[Number]:
        first = done + n * CHAIN
        return add_chains(total, first, 1, emit.least(length - first, CHAIN))

    passes = emit.quotient(length, _SIDE_BY_SIDE * CHAIN)
    done, totals = passes * (_SIDE_BY_SIDE * CHAIN), emit.loop(passes, add_pass, [zero])
    return emit.loop(emit.covering(length - done, CHAIN), add_last, totals)[0]
