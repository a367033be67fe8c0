"""A contraction of tensors that lie in any order, with any number of axes of any length.

Its rows, its columns and its terms are each flattened. A block of terms of each factor is copied
into a matrix, by vectors, by transposed squares or by elements, as the factor lies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from presk.analysis.blocking import SQUARE, copy_kind, factor_order, length_of
from presk.analysis.nests import Product, lane_axis
from presk.dialects.core.index_form import Expr, Read
from presk.dialects.realize import Schedule
from presk.numerics.layouts import ROW_MAJOR, STORAGE_BYTES
from presk.numerics.machine import Number
from presk.numerics.pipeline import CHAIN
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import Range, Ranges, each_point, each_vector
from presk.passes.realize_to_kernel.places import Coordinate, Lanes, Place
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.transposes import transposed
from presk.support.dims import Dim

_UNROLL = 4
_LINE = 64


class _Matrix:
    """Scratch. A row takes an odd number of cache lines, so that a column uses every set."""

    def __init__(self, point: Point, rows: int, columns: int) -> None:
        around = point.around
        line = _LINE // STORAGE_BYTES[around.format]
        self.stride = (-(-columns // line) | 1) * line
        self.place = around.scratch(around.format, [Dim.of(rows), Dim.of(self.stride)], ROW_MAJOR)

    def load(self, row: Int, column: Int, width: int) -> Number:
        at = [Coordinate(row), Coordinate(column, Int.of(1))]
        return self.place.load(at, Lanes("", width) if width > 1 else None)

    def store(self, row: Int, column: Int, value: Number, width: int) -> None:
        at = [Coordinate(row), Coordinate(column, Int.of(1))]
        self.place.store(at, value, Lanes("", width) if width > 1 else None)


class _Flat:
    """Several ranges as one, row-major."""

    def __init__(self, ranges: Ranges, axes: Sequence[str], most: Mapping[str, int]) -> None:
        self.ranges = {v: ranges[v] for v in axes}
        self.moving = {v: span for v, span in self.ranges.items() if span.count != 1}
        self.count = Int.product(span.count for span in self.moving.values())
        self.most = math.prod(most.get(v, 0) for v in axes)

    def at(self, point: Point, flat: Int) -> Point:
        places = point.around.emit.unflatten(flat, [span.count for span in self.moving.values()])
        offsets = dict(zip(self.moving, places))
        return point.moved({v: r.start + offsets.get(v, NOUGHT) for v, r in self.ranges.items()})

    def strides(self, unit: int) -> dict[str, Int]:
        found, stride = {}, Int.of(unit)
        for axis, span in reversed(self.ranges.items()):
            found[axis], stride = stride, stride * span.count
        return found


class CopiedProduct:
    def __init__(
        self,
        point: Point,
        product: Product,
        schedule: Schedule,
        ranges: Ranges,
        most: Mapping[str, Dim],
    ) -> None:
        """`most` has the greatest count of each of the `ranges`, which is a constant."""
        self._point, self._product, self._schedule, self._ranges = point, product, schedule, ranges
        self._emit = emit = point.around.emit
        self._lengths = {v: length_of(n) for v, n in product.piece.extents.items()}
        sizes = {v: n.constant or 0 for v, n in most.items()}
        batch = [v for v in ranges if v not in schedule.down + schedule.across]
        self._batch, self._rows, self._columns = (
            _Flat(ranges, axes, sizes) for axes in (batch, schedule.down, schedule.across)
        )
        summed = {v: Range(NOUGHT, emit.dim(n)) for v, n in product.reduction.over.items()}
        self._terms = _Flat(summed, list(summed), {})
        self._tall, self._wide = schedule.rows, schedule.sweep * schedule.width
        # Odd, so that the matrices of a batch start in different sets of the cache.
        self._height = (self._rows.most + -self._rows.most % self._tall) | 1
        width = self._columns.most + -self._columns.most % self._wide
        depth = min(self._terms.count.constant or schedule.depth, schedule.depth) + SQUARE
        spare = max(schedule.width, SQUARE)
        self._totals = _Matrix(point, self._batch.most * self._height, width)
        self._right, self._left = _Matrix(point, depth, width + spare), None
        if schedule.copies_left:
            self._left = _Matrix(point, depth, self._height + spare)
        # Without FMA instructions each term is a call.
        self._unroll = _UNROLL if point.around.cpu.features else 1

        self._direct: Place | None = None

    def lower(self, written: Sequence[str | None], only: Place | None) -> Place:
        """The result's tile, whose axes have the variables `written`.

        If the result is needed `only` in that place, whole register tiles may go straight there.
        """
        is_one_chain = (self._terms.count.constant or CHAIN + 1) <= CHAIN
        if only and is_one_chain and not only.layout.panel and written[-1] == self._schedule.across:
            self._direct = only if only.contiguous_axis() == len(written) - 1 else None
        self._emit.loop(self._batch.count, self._matrix)
        memory, item = self._totals.place, STORAGE_BYTES[self._totals.place.format]
        row = self._totals.stride * item
        strides = self._batch.strides(self._height * row)
        strides |= self._rows.strides(row) | self._columns.strides(item)
        spans = [self._ranges[v] if v else Range(NOUGHT, Int.of(1)) for v in written]
        counts, origin = [span.count for span in spans], [span.start for span in spans]
        tile = Place(self._emit, memory.pointer, memory.format, counts, ROW_MAJOR, origin)
        tile.strides = [strides[v] if v else NOUGHT for v in written]
        return tile

    def write_out(self, tile: Read, kept: Place) -> None:
        """In ever narrower vectors, since a masked store is slow."""
        emit, write, ranges = self._emit, self._product.piece.write, self._ranges
        ordered = {v: ranges[v] for v in (index.variable for index in write) if v and v in ranges}
        axis = None if kept.layout.panel else kept.contiguous_axis()
        moving = [v for v in ranges if axis is not None and lane_axis(write, v) == axis]

        def copy(at: Point) -> None:
            at.write(kept, write, at.value(tile))

        if not moving:
            each_point(self._point, {**ordered, **ranges}, copy)
            return
        last, done = moving[0], NOUGHT
        if self._direct is not None:
            done = emit.quotient(ranges[last].count, self._wide) * self._wide

        def row(point: Point) -> None:
            start, rest = ranges[last].start + done, ranges[last].count - done
            for width in (SQUARE, SQUARE // 2, 1):
                whole, lanes = emit.quotient(rest, width), Lanes(last, width) if width > 1 else None

                def one(n: Int, start: Int = start, lanes: Lanes | None = lanes) -> None:
                    at = start + n * (lanes.width if lanes else 1)
                    copy(Point(point.around, {**point.at, last: at}, lanes))

                emit.loop(whole, one)
                start, rest = start + whole * width, rest - whole * width

        each_point(self._point, {v: r for v, r in {**ordered, **ranges}.items() if v != last}, row)

    def _matrix(self, number: Int) -> None:
        emit, product, length = self._emit, self._product, self._terms.count
        point, depth = self._batch.at(self._point, number), self._schedule.depth
        blocks = emit.covering(self._rows.count, self._tall)
        panels = emit.covering(self._columns.count, self._wide)

        def one_depth(n: Int) -> None:
            is_whole = length.constant and length.is_multiple(depth)
            terms = Range(
                n * depth, Int.of(depth) if is_whole else emit.least(length - n * depth, depth)
            )
            if (length.constant or depth + 1) <= depth:
                terms = Range(NOUGHT, length)
            with emit.fence():
                self._copy(point, product.right, self._columns, self._wide, terms, self._right)
                if self._left is not None:
                    self._copy(point, product.left, self._rows, self._tall, terms, self._left)

            def tile(block: Int, panel: Int) -> None:
                self._tile(point, number * self._height, block * self._tall, panel, terms)

            with emit.fence():
                if self._schedule.columns_first:
                    emit.loop(panels, lambda j: emit.loop(blocks, lambda i: tile(i, j)))
                else:
                    emit.loop(blocks, lambda i: emit.loop(panels, lambda j: tile(i, j)))

        emit.loop(emit.most(emit.covering(length, depth), 1), one_depth)

    # Copying

    def _copy(
        self, point: Point, factor: Expr, flat: _Flat, step: int, terms: Range, into: _Matrix
    ) -> None:
        """Fills `into` up to a multiple of `step`."""
        emit, order = self._emit, factor_order(factor, self._lengths)
        kind = copy_kind(order, tuple(flat.ranges), tuple(self._terms.moving), self._lengths)
        padded = emit.covering(flat.count, step) * step
        if kind == "copy" and flat.ranges:
            self._copy_vectors(point, factor, flat, padded, step, terms, into)
            return
        side = min(SQUARE, 1 << (flat.most - 1).bit_length() if step == 1 else SQUARE)

        def strip(number: Int) -> None:
            first = number * side
            own = [flat.at(point, emit.least(first + n, flat.count - 1)) for n in range(side)]

            def values(at: Point) -> list[Number]:
                return [at.moved({v: x.at[v] for v in flat.ranges}).value(factor) for x in own]

            def run(at: Point, last: str, along: Range, shift: Int) -> None:
                def square(at: Point) -> None:
                    for n, vector in enumerate(transposed(emit, values(at))):
                        into.store(at.at[last] + shift + n, first, vector, side)

                def elements(at: Point) -> None:
                    for n, value in enumerate(values(at)):
                        into.store(at.at[last] + shift, first + n, value, 1)

                if kind == "transpose" and side == SQUARE:
                    each_vector(at, last, along, side, square)
                else:
                    each_point(at, {last: along}, elements)

            self._each_run(point, terms, run)

        emit.loop(emit.covering(padded, side), strip)

    def _each_run(
        self, point: Point, terms: Range, visit: Callable[[Point, str, Range, Int], None]
    ) -> None:
        """Along the last summed axis. `visit` also gets what turns its index into a row."""
        emit, (*others, last) = self._emit, self._terms.moving or [""]
        point = self._terms.at(point, NOUGHT)
        if not others:
            visit(point, last, terms, NOUGHT - terms.start)
            return
        length, outer = self._terms.ranges[last].count, _Flat(self._terms.ranges, others, {})
        divisor, end = emit.most(length, 1), terms.start + terms.count
        first = emit.quotient(terms.start, divisor)

        def run(n: Int) -> None:
            base, along = (first + n) * length, Range(NOUGHT, length)
            if terms.count != self._terms.count:
                start = emit.most(terms.start - base, 0)
                along = Range(start, emit.least(end - base, length) - start)
            visit(outer.at(point, first + n), last, along, base - terms.start)

        emit.loop(emit.quotient(end + divisor - 1, divisor) - first, run)

    def _copy_vectors(
        self,
        point: Point,
        factor: Expr,
        flat: _Flat,
        padded: Int,
        step: int,
        terms: Range,
        into: _Matrix,
    ) -> None:
        """Each store is whole, and the next overwrites what was too much."""
        emit, (*others, last) = self._emit, flat.ranges
        outer, along = _Flat(flat.ranges, others, {}), flat.ranges[last]
        width = max(self._schedule.width, SQUARE)
        zero = emit.literal(0, point.around.format, width)

        def term(n: Int) -> None:
            here = self._terms.at(point, terms.start + n)
            for start in range(0, step * (padded != flat.count), width):
                into.store(n, padded - step + start, zero, width)

            def run(number: Int) -> None:
                shift = number * along.count - along.start

                def vector(at: Point) -> None:
                    into.store(n, at.at[last] + shift, at.value(factor), width)

                each_vector(outer.at(here, number), last, along, width, vector)

            emit.loop(outer.count, run)

        emit.loop(terms.count, term)

    # Register tiles

    def _tile(self, point: Point, base: Int, row: Int, panel: Int, terms: Range) -> None:
        emit, width, count = self._emit, self._schedule.width, self._rows.count
        columns = [panel * self._wide + n for n in range(0, self._wide, width)]
        rows = [row + n for n in range(self._tall)]
        within = rows if count.is_multiple(self._tall) else [emit.least(n, count - 1) for n in rows]
        points = [self._rows.at(point, flat) for flat in within] if self._left is None else []
        zeros = [emit.literal(0, point.around.format, width)] * (len(rows) * len(columns))

        def left(n: int, k: Int) -> Number:
            if self._left is not None:
                return self._left.load(k, rows[n], 1)
            return self._terms.at(points[n], terms.start + k).value(self._product.left)

        def add(k: Int, sums: Sequence[Number]) -> list[Number]:
            rights, before = [self._right.load(k, each, width) for each in columns], iter(sums)
            lefts = (left(n, k) for n in range(len(rows)))
            return [each.fma(right, next(before)) for each in lefts for right in rights]

        def chain(number: Int) -> None:
            first = number * CHAIN
            length = terms.count if is_one else emit.least(terms.count - first, CHAIN)
            rounds = emit.quotient(length, self._unroll)

            def one_round(n: Int, *sums: Number) -> Sequence[Number]:
                for offset in range(self._unroll):
                    sums = tuple(add(first + n * self._unroll + offset, sums))
                return sums

            sums, done = emit.loop(rounds, one_round, zeros), rounds * self._unroll
            sums = emit.loop(length - done, lambda n, *own: add(first + done + n, own), sums)
            places = [(base + row, column) for row in rows for column in columns]

            def add_to(totals: Sequence[Number]) -> None:
                for place, total, own in zip(places, totals, sums):
                    self._totals.store(*place, total + own, width)

            def go_on() -> None:
                with emit.fence():
                    add_to([self._totals.load(*place, width) for place in places])

            def write_row(n: int) -> None:
                assert self._direct is not None
                at, lanes = self._rows.at(point, rows[n]), Lanes(self._schedule.across, width)
                for column, own in zip(columns, sums[n * len(columns) :]):
                    place = {**at.at, lanes.variable: self._ranges[lanes.variable].start + column}
                    here = Point(at.around, place, lanes)
                    here.write(self._direct, self._product.piece.write, zeros[0] + own)

            def write_rows() -> None:
                for n, flat in enumerate(rows):
                    is_sure = n == 0 or count.is_multiple(self._tall)
                    emit.when(Int.of(1) if is_sure else count - flat, partial(write_row, n))

            if self._direct is not None:
                missing = (panel + 1) * self._wide - self._columns.count
                emit.when(Int.of(1) - missing, write_rows)
                emit.when(missing, lambda: add_to(zeros))
                return
            emit.when(Int.of(1) - terms.start - first, lambda: add_to(zeros))
            emit.when(terms.start + first, go_on)

        is_one = min(terms.count.constant or CHAIN + 1, self._schedule.depth) <= CHAIN
        emit.loop(Int.of(1) if is_one else emit.most(emit.covering(terms.count, CHAIN), 1), chain)
