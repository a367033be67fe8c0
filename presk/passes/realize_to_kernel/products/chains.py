"""The terms of a register tile, added in the order that the nest states.

Each result is the running sum of chains of terms. A lane is a result of its own, so no tile shape
changes a bit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce

from presk.analysis.forms import Bounds, support_bounds
from presk.dialects.core.index_form import Call, Expr, Index, Piece, Position, Read, variables
from presk.numerics.cpus import Cpu
from presk.numerics.formats import Affine
from presk.numerics.machine import Number
from presk.numerics.pipeline import CHAIN, STANDARD
from presk.passes.realize_to_kernel.conversions import held
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import (
    whole_ranges,
)
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.products.panel_fetches import Round
from presk.passes.realize_to_kernel.sums import Sums
from presk.support.diagnostics import error

Step = Callable[[dict[str, Int]], Iterable[tuple[Number, Number]]]
"""The two factors of each running sum, at the given summed indices. Those that are made only when
they are taken need a register for less long."""


def sum_chains(
    piece: Piece,
    rows: Sequence[Point],
    width: int,
    per_row: int,
    step: Step,
    unroll: int,
    each_round: Round | None = None,
    kept: tuple[Int, Int] | None = None,
) -> Sequence[Number]:
    """The results of a register tile, column by column."""
    reduction = piece.reduction
    assert reduction is not None
    emit, ranges = rows[0].around.emit, whole_ranges(rows[0], reduction.over)
    lengths = [span.count for span in ranges.values()]
    always, end = kept or _kept(piece, rows, Int.product(lengths))
    start = None if kept else _bounds(piece, rows).start
    earliest, latest = (NOUGHT, NOUGHT) if start is None else _spread(rows, start, end)
    pipeline = rows[0].around.pipeline
    arithmetic, order = Sums(emit, pipeline, rows[0].live), pipeline.order
    zeros = [arithmetic.zero(width)] * (len(rows) * per_row)
    is_chain_level, is_round_level = (
        order == STANDARD and len(lengths) > 1 and lengths[-1].is_multiple(n)
        for n in (CHAIN, unroll)
    )

    def add(k: Int, sums: Sequence[Number], masked: bool, ahead: Int = NOUGHT) -> list[Number]:
        """The term `ahead` of `k` along the last summed axis."""
        places = emit.unflatten(k, lengths)
        at = dict(zip(ranges, [*places[:-1], *(last + ahead for last in places[-1:])]))
        factors, support = step(at), reduction.support if masked else None
        if support is not None and pipeline.is_emulated:
            keeps = rows[0].moved(at).value(support)
            factors = [(keeps.select(left, 0), keeps.select(right, 0)) for left, right in factors]
        added = [arithmetic.add_product(total, *pair) for pair, total in zip(factors, sums)]
        if support is None:
            return added
        kept = [row.moved(at).value(support) for row in rows]
        return [kept[n % len(rows)].select(*pair) for n, pair in enumerate(zip(added, sums))]

    def chain(first: Int, stride: Int, count: Int, sure: Int, done: Int) -> Sequence[Number]:
        """Of `count` terms, all rows keep `sure`. `done` rounds have come before."""
        rounds = NOUGHT if always == 0 else emit.quotient(sure, unroll)

        def unrolled(n: Int, *sums: Number) -> Sequence[Number]:
            if each_round is not None:
                each_round(done + n)
            for offset in range(unroll):
                ahead = (n * unroll + offset) * stride
                # Terms that differ only in their last index share the divisions for the others.
                shared = ahead if is_chain_level else Int.of(offset * is_round_level)
                sums = tuple(add(first + ahead - shared, sums, False, shared))
            return sums

        sums, taken = emit.loop(rounds, unrolled, zeros), rounds * unroll
        return emit.loop(
            count - taken, lambda n, *s: add(first + (taken + n) * stride, s, True), sums
        )

    def run(number: Int, *totals: Number) -> list[Number]:
        number += skipped
        first = number * size
        count = Int.of(size) if end.is_multiple(size) else emit.least(end - first, size)
        sure = count if always == end else emit.most(emit.least(always - first, count), 0)
        if start is not None:  # a chain in which some row starts is masked throughout
            sure = emit.least(sure, emit.most(first - latest + 1, 0) * size)
        sums = chain(first, Int.of(1), count, sure, number * (size // unroll))
        return list(map(arithmetic.add, totals, sums))

    def interleaved(number: Int, *totals: Number) -> list[Number]:
        count, sure = (
            emit.quotient(emit.most(limit - number, 0) + partials - 1, partials)
            for limit in (end, always)
        )
        return list(map(arithmetic.add, totals, chain(number, partials, count, sure, NOUGHT)))

    if order.kind == "interleaved":
        length = Int.product(lengths)
        divides = Int.of(1) - emit.least(length - emit.quotient(length, order.size) * order.size, 1)
        partials = divides * (order.size - 1) + 1
        totals = emit.loop(emit.least(partials, end), interleaved, zeros)
    elif size := CHAIN if order == STANDARD else order.size * (order.kind == "chunked"):
        skipped = emit.quotient(earliest, size)
        totals = emit.loop(emit.covering(end, size) - skipped, run, zeros)
    else:
        totals = chain(NOUGHT, Int.of(1), end, always, NOUGHT)
    return list(map(arithmetic.real, totals))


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

    if not (codes := point.around.pipeline.codes):
        return sum_chains(piece, [point], point.lanes.width if point.lanes else 1, 1, step, 1)[0]
    left, right = map(partial(_scale, point, piece), value.arguments, codes)
    (total,) = sum_chains(piece, [point], point.lanes.width if point.lanes else 1, 1, step, 1)
    return total.convert("f64") * (left * right)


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
