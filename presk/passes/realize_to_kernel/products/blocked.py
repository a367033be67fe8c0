"""A contraction of two tensors that are not packed, as all of a training step's are.

It takes one chain of terms at a time: that much of the right factor is copied into panels, which
stay in a core's own cache while all rows of the tile pass them. The running sums wait in `target`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from presk.analysis.forms import support_bounds
from presk.analysis.nests import runs_along
from presk.numerics.layouts import ROW_MAJOR, Layout
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import (
    Range,
    count_of,
    each_point,
    each_vector,
    point_at,
    whole_ranges,
)
from presk.passes.realize_to_kernel.places import Coordinate, Lanes, Place
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.products.chains import unrolling
from presk.passes.realize_to_kernel.products.few_rows import FewRows
from presk.passes.realize_to_kernel.products.lookahead import Lookahead
from presk.passes.realize_to_kernel.products.task import Task
from presk.passes.realize_to_kernel.transposes import transposed
from presk.support.dims import Dim

_SQUARE = 8
"""The side of a square that is transposed in registers."""
_PADDING = 2
"""Terms between panels, so that equal terms do not fall in one set of the cache."""


@dataclass(frozen=True)
class _Terms:
    """Some row keeps the terms of a chain from `first` to `end`; all keep `sure` of them."""

    first: Int
    end: Int
    sure: Int
    sure_last: bool = False


class _Panels:
    """Scratch for one chain of a factor: by panel, then term, then lane."""

    def __init__(self, point: Point, lanes: Dim, depth: int, width: int) -> None:
        around, terms = point.around, depth + -depth % _SQUARE + _PADDING
        memory = around.scratch(around.format, [lanes, Dim.of(terms)], Layout((0, 1), 0, width))
        lengths = [
            around.emit.covering(around.emit.dim(lanes), width),
            *map(Int.of, (terms, width)),
        ]
        self.place = Place(around.emit, memory.pointer, around.format, lengths, ROW_MAJOR)

    def _at(self, panel: Int, term: Int, lane: Int) -> list[Coordinate]:
        return [Coordinate(panel), Coordinate(term), Coordinate(lane, Int.of(1))]

    def load(self, panel: Int, term: Int, lane: Int, width: int) -> Number:
        return self.place.load(self._at(panel, term, lane), Lanes("", width) if width > 1 else None)

    def store(self, panel: Int, term: Int, lane: Int, value: Number, width: int) -> None:
        self.place.store(self._at(panel, term, lane), value, Lanes("", width))


class BlockedProduct:
    """Writes whole panels and may write a row twice, so `target` is padded scratch."""

    def __init__(self, task: Task) -> None:
        point, product, schedule, ranges, most, target = task
        self._point, self._product, self._ranges, self._target = point, product, ranges, target
        self._emit = emit = target.emit
        self._width, self._tall, self._depth = schedule.width, schedule.rows, schedule.depth
        self._summed = whole_ranges(point, product.reduction.over)
        self._length = count_of(self._summed)
        self._columns, self._rows = ranges[product.lanes], {v: ranges[v] for v in product.rows}
        self._count = count_of(self._rows)
        self._panels = emit.covering(self._columns.count, self._width)
        self._blocks = emit.covering(self._count, self._tall)
        self._unroll = unrolling(point.around.cpu)
        depth = min(self._length.constant or self._depth, self._depth)
        rows, columns = math.prod(most[v].constant or 0 for v in product.rows), most[product.lanes]
        blocks, panels = -(-rows // self._tall), -(-(columns.constant or 0) // self._width)
        self._right, self._left = _Panels(point, columns, depth, self._width), None
        self._few = FewRows(product, self._columns, columns, self._width, target)
        self._block_width = wide = 1 << (self._tall - 1).bit_length()
        if product.has_columns_for_rows:
            lanes = Dim.of(blocks * wide) if blocks else most[product.rows[0]] * 2 + wide
            self._left = _Panels(point, lanes, depth, wide)
        looks_ahead = blocks and panels and not product.reduction.support
        self._ahead = Lookahead(product, schedule, blocks, panels) if looks_ahead else None

    def lower(self) -> None:
        def matrix(point: Point) -> None:
            self._few.lower_or(point, self._rows, lambda: self._matrix(point))

        each_point(self._point, {v: self._ranges[v] for v in self._product.batch}, matrix)

    def _term(self, point: Point, k: Int) -> Point:
        return point_at(point, self._summed, k)

    def _row(self, point: Point, flat: Int) -> Point:
        return point_at(point, self._rows, flat)

    def _block(self, number: Int) -> list[Int]:
        """Its rows. Past the last row it repeats that one."""
        rows = [number * self._tall + n for n in range(self._tall)]
        if self._count.is_multiple(self._tall):
            return rows
        return [rows[0], *(self._emit.least(row, self._count - 1) for row in rows[1:])]

    def _terms(self, first: Point, last: Point, start: Int, count: Int) -> _Terms:
        """Of the chain of `count` terms from `start`, for the rows from `first` to `last`."""
        emit, support = self._emit, self._product.reduction.support
        if support is None:
            return _Terms(NOUGHT, count, count)
        first_kept, end, _ = support_bounds(support, *self._summed)
        bound = end or first_kept
        assert bound is not None
        one, other = (
            emit.most(emit.least(row.coordinate(bound).first - start, count), 0)
            for row in (first, last)
        )
        low, high = emit.least(one, other), emit.most(one, other)
        if end is not None:
            return _Terms(NOUGHT, high, low)
        return _Terms(low, count, count - high, sure_last=True)

    def _matrix(self, point: Point) -> None:
        emit, length, depth = self._emit, self._length, self._depth

        def chain(number: Int) -> None:
            start = number * depth
            is_whole = length.is_multiple(depth) and length.constant
            count = Int.of(depth) if is_whole else emit.least(length - start, depth)
            first, last = (self._row(point, flat) for flat in (NOUGHT, self._count - 1))
            terms = self._terms(first, last, start, count)
            needed = Range(terms.first, terms.end - terms.first)
            with emit.fence():
                self._stage_right(point, start, needed)
                if self._left is not None:
                    self._stage_left(point, self._left, start, needed)
            with emit.fence():
                emit.loop(self._blocks, lambda n: self._pass(point, n, number, count))

        emit.loop(emit.most(emit.covering(length, depth), 1), chain)

    # Copying into panels

    def _stage_right(self, point: Point, start: Int, terms: Range) -> None:
        emit, product, width = self._emit, self._product, self._width
        last, *others = reversed(self._summed or [""])
        if not others and terms.start == 0 and runs_along(product.right, last):
            self._stage_transposed(point, last, Range(start, terms.count))
            return

        def term(n: Int) -> None:
            def copy(at: Point) -> None:
                panel = emit.quotient(at.at[product.lanes] - self._columns.start, width)
                self._right.store(panel, terms.start + n, NOUGHT, at.value(product.right), width)

            here = self._term(point, start + terms.start + n)
            each_vector(here, product.lanes, self._columns, width, copy)

        emit.loop(terms.count, term)

    def _stage_transposed(self, point: Point, variable: str, terms: Range) -> None:
        emit, product, columns = self._emit, self._product, self._columns
        side = min(_SQUARE, self._width)

        def strip(number: Int) -> None:
            panel = emit.quotient(number, self._width // side)
            lane, own = number * side - panel * self._width, []
            for column in (number * side + n for n in range(side)):
                is_within = columns.count.is_multiple(self._width)
                own.append(column if is_within else emit.least(column, columns.count - 1))

            def square(at: Point) -> None:
                sources = (at.moved({product.lanes: columns.start + column}) for column in own)
                vectors = transposed(emit, [each.value(product.right) for each in sources])
                for n, vector in enumerate(vectors):
                    self._right.store(panel, at.at[variable] - terms.start + n, lane, vector, side)

            each_vector(point, variable, terms, side, square)

        emit.loop(self._panels * (self._width // side), strip)

    def _stage_left(self, point: Point, staged: _Panels, start: Int, terms: Range) -> None:
        emit, width, ((variable, rows),) = self._emit, self._block_width, self._rows.items()
        whole = emit.quotient(emit.most(rows.count + (self._tall - width), 0), self._tall)

        def term(n: Int) -> None:
            here = self._term(point, start + terms.start + n)

            def copy(block: Int, live: Int | None = None) -> None:
                at = here.along(Lanes(variable, width, live), rows.start + block * self._tall)
                staged.store(block, terms.start + n, NOUGHT, at.value(self._product.left), width)

            emit.loop(whole, copy)
            rest = rows.count - whole * self._tall
            emit.loop(self._blocks - whole, lambda n: copy(whole + n, rest - n * self._tall))

        emit.loop(terms.count, term)

    # Register tiles

    def _pass(self, point: Point, block: Int, chain: Int, count: Int) -> None:
        """A block of rows meets each panel."""
        emit, product, width = self._emit, self._product, self._width
        rows, start = [self._row(point, flat) for flat in self._block(block)], chain * self._depth
        terms = self._terms(rows[0], rows[-1], start, count)
        rounds = emit.quotient(terms.sure, self._unroll)
        lanes = [flat - block * self._tall for flat in self._block(block)]

        def lefts(k: Int) -> list[Number]:
            if self._left is None:
                return [self._term(row, start + k).value(product.left) for row in rows]
            return [self._left.load(block, k, lane, 1) for lane in lanes]

        def tile(panel: Int) -> None:
            def add(k: Int, sums: Sequence[Number]) -> list[Number]:
                right = self._right.load(panel, k, NOUGHT, width)
                return [left.fma(right, total) for left, total in zip(lefts(k), sums)]

            def add_kept(k: Int, sums: Sequence[Number]) -> list[Number]:
                if (support := product.reduction.support) is None:
                    return add(k, sums)
                kept = (self._term(row, start + k).value(support) for row in rows)
                return [keeps.select(*pair) for keeps, *pair in zip(kept, add(k, sums), sums)]

            def unrolled(first: Int, sums: Sequence[Number]) -> Sequence[Number]:
                def one_round(n: Int, *own: Number) -> Sequence[Number]:
                    for offset in range(self._unroll):
                        own = tuple(add(first + n * self._unroll + offset, own))
                    return own

                return emit.loop(rounds, one_round, sums)

            def one_by_one(first: Int, end: Int, sums: Sequence[Number]) -> Sequence[Number]:
                return emit.loop(end - first, lambda n, *own: add_kept(first + n, own), sums)

            self._fetch(point, block, panel, start)
            sums = [emit.literal(0, point.around.format, width)] * len(rows)
            # What fills no round goes with the masked terms, at the start or at the end.
            if not terms.sure_last:
                sums = one_by_one(rounds * self._unroll, terms.end, unrolled(NOUGHT, sums))
            else:
                head = terms.end - rounds * self._unroll
                sums = unrolled(head, one_by_one(terms.first, head, sums))
            self._add_to_totals(rows, panel, chain, sums)

        emit.loop(self._panels, tile)

    def _add_to_totals(
        self, rows: Sequence[Point], panel: Int, chain: Int, sums: Sequence[Number]
    ) -> None:
        emit, write, target = self._emit, self._product.piece.write, self._target
        column = self._columns.start + panel * self._width
        places = [row.along(Lanes(self._product.lanes, self._width), column) for row in rows]
        totals = [emit.literal(0, target.format, self._width)] * len(rows)
        if chain != 0:
            with emit.fence():
                before = [target.load(at.coordinates(write), at.lanes) for at in places]
            totals = [(emit.numeric(chain) > 0).select(*pair) for pair in zip(before, totals)]
        for at, total, own in zip(places, totals, sums):
            at.write(target, write, total + own)

    def _fetch(self, point: Point, block: Int, panel: Int, start: Int) -> None:
        emit, depth = self._emit, self._depth
        if self._ahead is None:
            return
        if self._left is None:
            rows = (self._row(point, (block + 1) * self._tall + n) for n in range(self._tall))
            terms = min(self._length.constant or depth, depth)
            self._ahead.rows([self._term(row, start) for row in rows], panel, terms)
        elif (self._length.constant or math.inf) > depth:
            following = emit.least(start + depth, emit.most(self._length - depth, 0))
            column = point.moved({self._product.lanes: self._columns.start + panel * self._width})
            corner = self._term(self._row(column, block * self._tall), following)
            self._ahead.chain(corner, block, panel)
