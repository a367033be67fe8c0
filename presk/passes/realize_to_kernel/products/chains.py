"""The terms of a register tile, added in the order that the nest states.

Each result is the running sum of chains of terms. A lane is a result of its own, so no tile shape
changes a bit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from presk.analysis.forms import Bounds, support_bounds
from presk.dialects.core.index_form import Call, Expr, Index, Piece, Position, Read, variables
from presk.numerics.cpus import Cpu
from presk.numerics.formats import Affine
from presk.numerics.machine import Number
from presk.numerics.pipeline import CHAIN, STANDARD
from presk.passes.realize_to_kernel.conversions import held
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import (
    count_of,
    whole_ranges,
)
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.products.panel_fetches import Round
from presk.passes.realize_to_kernel.sums import Sums
from presk.support.diagnostics import error

Step = Callable[[dict[str, Int]], Iterable[tuple[Number, Number]]]
"""The two factors of each running sum, at the given summed indices. Those that are made only when
they are taken need a register for less long."""


class Terms(NamedTuple):
    step: Step
    unroll: int = 1
    each_round: Round | None = None


class Chains:
    """The sums of a register tile: `per_row` vectors of `width` for each of `rows`.

    A caller that knows may say in `kept` up to where all rows keep the terms, and past where none.
    """

    def __init__(
        self,
        piece: Piece,
        rows: Sequence[Point],
        width: int,
        per_row: int,
        kept: tuple[Int, Int] | None = None,
    ) -> None:
        assert piece.reduction is not None
        self._rows, self._support = rows, piece.reduction.support
        self._emit, self._pipeline = rows[0].around.emit, rows[0].around.pipeline
        self._ranges = whole_ranges(rows[0], piece.reduction.over)
        self._lengths, length = [x.count for x in self._ranges.values()], count_of(self._ranges)
        self._always, self._end = kept or _kept(piece, rows, length)
        start = None if kept else _bounds(piece, rows).start
        self._starts = None if start is None else _spread(rows, start, self._end)
        self._sums = Sums(self._emit, self._pipeline, rows[0].live)
        self._zeros = [self._sums.zero(width)] * (len(rows) * per_row)

    def results(self, terms: Terms) -> list[Number]:
        """Column by column."""
        order = self._pipeline.order
        if order.kind == "interleaved":
            totals = self._interleaved(terms, order.size)
        elif size := CHAIN if order == STANDARD else order.size * (order.kind == "chunked"):
            totals = self._in_turn(terms, size)
        else:
            totals = self._chain(terms, NOUGHT, Int.of(1), self._end, self._always)
        return list(map(self._sums.real, totals))

    def _in_turn(self, terms: Terms, size: int) -> Sequence[Number]:
        emit, always, end = self._emit, self._always, self._end
        skipped = emit.quotient(self._starts[0], size) if self._starts else NOUGHT

        def add(number: Int, *totals: Number) -> list[Number]:
            number += skipped
            first = number * size
            count = Int.of(size) if end.is_multiple(size) else emit.least(end - first, size)
            sure = count if always == end else emit.most(emit.least(always - first, count), 0)
            if self._starts:  # a chain in which some row starts is masked throughout
                sure = emit.least(sure, emit.most(first - self._starts[1] + 1, 0) * size)
            done = number * (size // terms.unroll)
            sums = self._chain(terms, first, Int.of(1), count, sure, done)
            return list(map(self._sums.add, totals, sums))

        return emit.loop(emit.covering(end, size) - skipped, add, self._zeros)

    def _interleaved(self, terms: Terms, size: int) -> Sequence[Number]:
        emit, length = self._emit, count_of(self._ranges)
        divides = Int.of(1) - emit.least(length - emit.quotient(length, size) * size, 1)
        partials = divides * (size - 1) + 1

        def add(number: Int, *totals: Number) -> list[Number]:
            count, sure = (
                emit.quotient(emit.most(limit - number, 0) + partials - 1, partials)
                for limit in (self._end, self._always)
            )
            sums = self._chain(terms, number, partials, count, sure)
            return list(map(self._sums.add, totals, sums))

        return emit.loop(emit.least(partials, self._end), add, self._zeros)

    def _chain(
        self, terms: Terms, first: Int, stride: Int, count: Int, sure: Int, done: Int = NOUGHT
    ) -> Sequence[Number]:
        """Of `count` terms, all rows keep `sure`. `done` rounds have come before."""
        emit, (step, unroll, each_round) = self._emit, terms
        rounds = NOUGHT if self._always == 0 else emit.quotient(sure, unroll)
        is_nested = self._pipeline.order == STANDARD and len(self._lengths) > 1
        is_chain_level, is_round_level = (
            is_nested and self._lengths[-1].is_multiple(n) for n in (CHAIN, unroll)
        )

        def unrolled(n: Int, *sums: Number) -> Sequence[Number]:
            if each_round is not None:
                each_round(done + n)
            for offset in range(unroll):
                ahead = (n * unroll + offset) * stride
                # Terms that differ only in their last index share the divisions for the others.
                shared = ahead if is_chain_level else Int.of(offset * is_round_level)
                sums = tuple(self._add(step, self._at(first + ahead - shared, shared), sums, None))
            return sums

        def masked(n: Int, *sums: Number) -> Sequence[Number]:
            at = self._at(first + (rounds * unroll + n) * stride)
            return self._add(step, at, sums, self._support)

        return emit.loop(count - rounds * unroll, masked, emit.loop(rounds, unrolled, self._zeros))

    def _at(self, term: Int, ahead: Int = NOUGHT) -> dict[str, Int]:
        """The indices of the one that is `ahead` of `term` along the last summed axis."""
        places = self._emit.unflatten(term, self._lengths)
        return dict(zip(self._ranges, [*places[:-1], *(last + ahead for last in places[-1:])]))

    def _add(
        self, step: Step, at: dict[str, Int], sums: Sequence[Number], support: Expr | None
    ) -> list[Number]:
        rows, factors = self._rows, step(at)
        if support is not None and self._pipeline.is_emulated:
            keeps = rows[0].moved(at).value(support)
            factors = [(keeps.select(left, 0), keeps.select(right, 0)) for left, right in factors]
        added = [self._sums.add_product(total, *pair) for pair, total in zip(factors, sums)]
        if support is None:
            return added
        kept = [row.moved(at).value(support) for row in rows]
        return [kept[n % len(rows)].select(*pair) for n, pair in enumerate(zip(added, sums))]


def _bounds(piece: Piece, rows: Sequence[Point]) -> Bounds:
    """Those of the support that are the same in all lanes."""
    reduction, lanes = piece.reduction, rows[0].lanes
    assert reduction is not None
    if len(reduction.over) == 1:
        bounds = support_bounds(reduction.support, *reduction.over)
        used = (v for index in bounds[:2] if index for v in variables(Position(index)))
        if lanes is None or lanes.variable not in used:
            return bounds
    return Bounds(None, None, reduction.support is None)


def _spread(rows: Sequence[Point], index: Index, length: Int) -> tuple[Int, Int]:
    """The least and the greatest value of `index` in the rows, from 0 to `length`."""
    emit, values = rows[0].around.emit, [row.coordinate(index).first for row in rows]
    least, most = reduce(emit.least, values), reduce(emit.most, values)
    return emit.most(emit.least(least, length), 0), emit.most(emit.least(most, length), 0)


def _kept(piece: Piece, rows: Sequence[Point], length: Int) -> tuple[Int, Int]:
    """Up to where all rows keep the terms past their starts, and past where none keeps any."""
    start, end, is_exact = _bounds(piece, rows)
    always, last = (length, length) if end is None else _spread(rows, end, length)
    by_chains = rows[0].around.pipeline.order == STANDARD
    return always if is_exact and (start is None or by_chains) else NOUGHT, last


def contract_at(point: Point, piece: Piece) -> Number:
    """Without a register tile: for factors that share all their free variables."""
    value = piece.value
    assert isinstance(value, Call)

    def step(at: dict[str, Int]) -> list[tuple[Number, Number]]:
        here = point.moved(at)
        left, right = (
            map(partial(_code, here), value.arguments, codes)
            if codes
            else map(here.value, value.arguments)
        )
        return [(left, right)]

    codes, width = point.around.pipeline.codes, point.lanes.width if point.lanes else 1
    scales = list(map(partial(_scale, point, piece), value.arguments, codes))
    (total,) = Chains(piece, [point], width, 1).results(Terms(step))
    return total.convert("f64") * (scales[0] * scales[1]) if codes else total


def _code(point: Point, factor: Expr, format: Affine | None) -> Number:
    """Less its zero. An affine value is stored as a real, from which its code comes back."""
    if format is not None:
        return held(point.exact(factor), replace(format, quotient="f64"), point.live) - format.zero
    assert isinstance(factor, Read)
    place = point.around.place(factor.source)
    return place.load(point.coordinates(factor.indices), point.lanes).convert("i64")


def _scale(point: Point, piece: Piece, factor: Expr, format: Affine | None) -> Number:
    if format is not None:
        return point.around.emit.literal(format.scale, "f64")
    assert piece.reduction is not None
    if isinstance(factor, Read) and (scales := point.around.place(factor.source).scales):
        own = (Position(i) for i, length in zip(factor.indices, scales.lengths) if length != 1)
        if all(variables(index).isdisjoint(piece.reduction.over) for index in own):
            return point.scale(factor).convert("f64")
    message = "an integer product needs weights that are not merged, and have one scale in a sum"
    raise error("E7001", message, help="quantize them `over` the axis that is summed")


def unrolling(cpu: Cpu) -> int:
    """The terms of one round of a register tile. Without FMA instructions each is a call."""
    return 4 if cpu.features else 1
