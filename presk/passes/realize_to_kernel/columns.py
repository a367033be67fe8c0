"""Sums and maxima down the columns of a tensor, as the gradient of a bias is.

A vector holds neighbouring columns, and memory is read row by row. Row i joins the partial result
i mod 16, so the terms are combined just as `reductions` would combine them.
"""

from __future__ import annotations

from presk.dialects.core.index_form import Piece, walk
from presk.numerics.layouts import ROW_MAJOR, STORAGE_BYTES
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import (
    Range,
    Ranges,
    count_of,
    each_point,
    each_vector,
    point_at,
    whole_ranges,
)
from presk.passes.realize_to_kernel.places import SLACK, Coordinate, Lanes, Place
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.reductions import LANES, MONOIDS
from presk.support.dims import Dim

_COLUMNS = 512
"""Taken at once: their partial results stay near."""
_TOGETHER, _CHEAP = 4, 4
"""Rows that join a partial result in one pass, if a term has so few nodes."""


def reduce_columns(point: Point, piece: Piece, ranges: Ranges, target: Place, width: int) -> None:
    reduction, variable, emit = piece.reduction, piece.write[-1].variable, point.around.emit
    assert reduction is not None and variable is not None
    monoid, format, whole = MONOIDS[reduction.kind], point.around.format, Lanes("", width)
    spare = -(-SLACK // (_COLUMNS * STORAGE_BYTES[format]))
    shape = [Dim.of(LANES + spare), Dim.of(_COLUMNS + width)]
    partials = point.around.scratch(format, shape, ROW_MAJOR)
    rows, along = whole_ranges(point, reduction.over), ranges[variable]
    is_cheap = len(list(walk(piece.value))) <= _CHEAP
    blocks = emit.quotient(count_of(rows), LANES * _TOGETHER) if is_cheap else NOUGHT

    def band(outer: Point, columns: Range) -> None:
        def place(at: Point, lane: Int) -> list[Coordinate]:
            return [Coordinate(lane), Coordinate(at.at[variable] - columns.start, Int.of(1))]

        def partial(at: Point, lane: Int) -> Number:
            with emit.fence():
                return partials.load(place(at, lane), whole)

        def clear(at: Point) -> None:
            unit = emit.literal(monoid.unit, format)
            emit.loop(Int.of(LANES), lambda lane: partials.store(place(at, lane), unit, whole))

        def add_rows(lane: Int, numbers: list[Int]) -> None:
            def add(at: Point) -> None:
                total = partial(at, lane)
                for number in numbers:
                    total = monoid.combine(total, point_at(at, rows, number).value(piece.value))
                partials.store(place(at, lane), total, whole)

            each_vector(outer, variable, columns, width, add)

        def add_block(n: Int) -> None:
            firsts = [(n * _TOGETHER + turn) * LANES for turn in range(_TOGETHER)]
            emit.loop(Int.of(LANES), lambda lane: add_rows(lane, [lane + at for at in firsts]))

        def add_last(n: Int) -> None:
            add_rows(n - emit.quotient(n, LANES) * LANES, [blocks * (LANES * _TOGETHER) + n])

        def fold(at: Point) -> None:
            parts = [partial(at, Int.of(lane)) for lane in range(LANES)]
            while half := len(parts) // 2:
                parts = list(map(monoid.combine, parts[:half], parts[half:]))
            at.write(target, piece.write, parts[0])

        each_vector(outer, variable, columns, width, clear)
        emit.loop(blocks, add_block)
        emit.loop(count_of(rows) - blocks * (LANES * _TOGETHER), add_last)
        each_vector(outer, variable, columns, width, fold)

    def bands(outer: Point) -> None:
        def one(n: Int) -> None:
            count = emit.least(along.count - n * _COLUMNS, _COLUMNS)
            band(outer, Range(along.start + n * _COLUMNS, count))

        emit.loop(emit.covering(along.count, _COLUMNS), one)

    each_point(point, {v: span for v, span in ranges.items() if v != variable}, bands)
