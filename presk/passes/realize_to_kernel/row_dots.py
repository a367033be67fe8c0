"""Dot products of rows that meet only each other, as a norm's `ein[seq](x * x)` is.

A chain takes its terms one by one, so a lane must be a row of its own. Squares of rows by terms are
therefore read along the rows and transposed. Several chains run side by side, to hide the latency.
"""

from __future__ import annotations

from collections.abc import Sequence

from presk.dialects.core.index_form import Call, Expr, Piece, variables
from presk.numerics.machine import Number
from presk.numerics.pipeline import CHAIN
from presk.passes.realize_to_kernel.integers import Int
from presk.passes.realize_to_kernel.places import Lanes
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.transposes import transposed

_SIDE_BY_SIDE = 2


def dot_rows(point: Point, piece: Piece) -> Number:
    """For a piece that `dots_rows`, at a point whose lanes are rows."""
    assert piece.reduction is not None and point.lanes is not None
    assert isinstance(piece.value, Call)
    emit, rows, factors = point.around.emit, point.lanes, piece.value.arguments
    ((summed, length),), side = piece.reduction.over.items(), rows.width
    last = side - 1 if rows.live is None else rows.live - 1
    places = [point.at[rows.variable] + emit.least(Int.of(n), last) for n in range(side)]
    zero = emit.literal(0, point.around.format, side)

    def terms(factor: Expr, first: Int, count: int) -> Sequence[Number]:
        if rows.variable not in variables(factor):
            return [point.moved({summed: first + n}).value(factor) for n in range(count)]
        along = Lanes(summed, side, None if count == side else Int.of(count))
        at = ({**point.at, rows.variable: row, summed: first} for row in places)
        return transposed(emit, [Point(point.around, x, along).value(factor) for x in at])[:count]

    def square(total: Number, first: Int, count: int) -> Number:
        read = {factor: terms(factor, first, count) for factor in dict.fromkeys(factors)}
        for left, right in zip(*(read[factor] for factor in factors)):
            total = emit.spread(left, side).fma(emit.spread(right, side), total)
        return total

    def add_chains(total: Number, first: Int, chains: int, size: int) -> Number:
        def squares(ahead: Int, count: int, sums: Sequence[Number]) -> list[Number]:
            return [square(each, first + ahead + n * CHAIN, count) for n, each in enumerate(sums)]

        whole, rest = divmod(size, side)
        sums = emit.loop(Int.of(whole), lambda n, *s: squares(n * side, side, s), [zero] * chains)
        for each in squares(Int.of(whole * side), rest, sums) if rest else sums:
            total += each
        return total

    def add_pass(n: Int, total: Number) -> list[Number]:
        return [add_chains(total, n * (_SIDE_BY_SIDE * CHAIN), _SIDE_BY_SIDE, CHAIN)]

    whole, rest = divmod(int(length.offset), CHAIN)
    passes, odd = divmod(whole, _SIDE_BY_SIDE)
    (total,) = emit.loop(Int.of(passes), add_pass, [zero])
    if odd:
        total = add_chains(total, Int.of((whole - odd) * CHAIN), odd, CHAIN)
    return add_chains(total, Int.of(whole * CHAIN), 1, rest) if rest else total
