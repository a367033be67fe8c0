"""A contraction of tensors that lie in any order, with any number of axes of any length.

Its rows, its columns and its terms are each flattened. A block of terms of each factor is copied
into a matrix, by vectors, by transposed squares or by elements, as the factor lies.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from presk.analysis.blocking import Geometry
from presk.dialects.core.index_form import Expr
from presk.numerics.layouts import ROW_MAJOR, STORAGE_BYTES
from presk.numerics.machine import Number
from presk.numerics.pipeline import CHAIN
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import Range, Ranges, whole_ranges
from presk.passes.realize_to_kernel.places import SLACK, Coordinate, Place
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.products.chains import unrolling
from presk.passes.realize_to_kernel.products.copies import Copy, Matrix, Results
from presk.passes.realize_to_kernel.products.flat import Flat, factor_strides
from presk.passes.realize_to_kernel.products.lookahead import prefetch
from presk.passes.realize_to_kernel.products.task import Task
from presk.support.dims import Dim

_AHEAD = 21
"""Rows: past the register tile, and a line more."""


class _InPlace:
    """The left factor, where it lies. If its terms do not lie evenly, a table lists them."""

    def __init__(self, point: Point, factor: Expr, rows: Flat, terms: Flat, depth: int) -> None:
        strides = factor_strides(point, factor)
        self._emit, self._factor = point.around.emit, factor
        self._rows, self._terms = rows.joined(strides), terms.joined(strides)
        self._table: Place | None = None
        moving = self._terms.moving
        steps = {v: strides.get(v, NOUGHT).constant or 0 for v in moving}
        if len(moving) < 2 or (unit := min(steps.values())) <= 0:
            return
        self._steps = {v: step // unit for v, step in steps.items()}
        reach = sum(n * (moving[v].count.constant or math.inf) for v, n in self._steps.items())
        if reach < 1 << 31 and not any(step % unit for step in steps.values()):
            self._table = point.around.scratch("i32", [Dim.of(depth + SLACK // 4)], ROW_MAJOR)

    def fill(self, terms: Range) -> None:
        emit, table = self._emit, self._table
        if table is None:
            return

        def enter(n: Int) -> None:
            at = self._terms.indices(emit, terms.start + n)
            offset = sum((at[v] * step for v, step in self._steps.items()), NOUGHT)
            table.store([Coordinate(n)], emit.numeric(offset, "i32"))

        emit.loop(terms.count, enter)

    def load(self, point: Point, terms: Range, term: Int, row: Int) -> Number:
        return self._at(point, terms, term, row).value(self._factor)

    def fetch_ahead(self, point: Point, terms: Range, term: Int, row: Int) -> None:
        later = self._emit.least(row + _AHEAD, self._rows.count - 1)
        prefetch(self._at(point, terms, term, later), self._factor, {})

    def _at(self, point: Point, terms: Range, term: Int, row: Int) -> Point:
        at = self._rows.at(point, row)
        if self._table is None:
            return self._terms.at(at, terms.start + term)
        offset = self._emit.integer(self._table.load([Coordinate(term)], None))
        finest = min(self._steps, key=self._steps.__getitem__)
        return self._terms.at(at, NOUGHT).moved({finest: offset})


class CopiedProduct:
    def __init__(self, task: Task, shape: Geometry) -> None:
        point, product, schedule, ranges, most, target = task
        self._point, self._schedule, self._emit = point, schedule, point.around.emit
        sizes = {v: n.constant or 0 for v, n in most.items()}
        shape = replace(shape, rows=tuple(schedule.down), columns=tuple(schedule.across))
        batch = [v for v in ranges if v not in schedule.down + schedule.across]
        self._batch, self._rows, self._columns = (
            Flat(ranges, axes, sizes) for axes in (batch, schedule.down, schedule.across)
        )
        summed = whole_ranges(point, product.reduction.over)
        self._terms = Flat(summed, list(summed))
        self._tall, self._wide = schedule.rows, schedule.sweep * schedule.width
        depth = min(self._terms.count.constant or schedule.depth, schedule.depth)

        def copy(factor: Expr, is_left: bool, flat: Flat, step: int) -> Copy:
            kind = shape.copy_kind(is_left, sizes, schedule.depth)
            inner = "".join((shape.left if is_left else shape.right)[-1:])
            flats = self._batch, self._terms, flat
            return Copy(point, factor, kind, inner, flats, depth, step, schedule.width)

        self._right = copy(product.right, False, self._columns, self._wide)
        self._left = (
            copy(product.left, True, self._rows, self._tall)
            if schedule.copies_left
            else _InPlace(point, product.left, self._rows, self._terms, depth)
        )
        self._fetches = shape.fetches_ahead and self._rows.most > self._tall
        # Odd, so that the matrices of a batch start in different sets of the cache.
        self._height = (self._rows.most + -self._rows.most % self._tall) | 1
        width = self._columns.most + -self._columns.most % self._wide
        self._totals = Matrix(point, self._batch.most * self._height, width, width == self._wide)
        write = product.piece.write
        tile = self._as_tile([index.variable for index in write], ranges)
        self._results = Results(ranges, sizes, self._columns, write, tile, target)
        self._is_direct = self._results.line_up and self._columns.most >= self._wide
        self._unroll = unrolling(point.around.cpu)

    def _as_tile(self, written: Sequence[str | None], ranges: Ranges) -> Place:
        """The running sums, with the axes of the result."""
        memory, item = self._totals.place, STORAGE_BYTES[self._totals.place.format]
        row = self._totals.stride * item
        strides = self._batch.strides(self._height * row)
        strides |= self._rows.strides(row) | self._columns.strides(item)
        spans = [ranges.get(v or "", Range(NOUGHT, Int.of(1))) for v in written]
        counts, origin = [span.count for span in spans], [span.start for span in spans]
        tile = Place(self._emit, memory.pointer, memory.format, counts, ROW_MAJOR, origin)
        tile.strides = [strides.get(v or "", NOUGHT) for v in written]
        return tile

    def lower(self) -> None:
        emit, length, depth = self._emit, self._terms.count, self._schedule.depth
        copies = [each for each in (self._right, self._left) if isinstance(each, Copy)]
        together = [each for each in copies if each.takes_batch]

        def matrix(number: Int, terms: Range) -> None:
            point = self._batch.at(self._point, number)
            with emit.fence():
                for each in (each for each in copies if not each.takes_batch):
                    each.fill(point, terms)
            with emit.fence():
                self._tiles(point, number, terms)

        def one_depth(n: Int, number: Int | None = None) -> None:
            is_whole = length.constant and length.is_multiple(depth)
            count = Int.of(depth) if is_whole else emit.least(length - n * depth, depth)
            terms = Range(n * depth, count)
            with emit.fence():
                for each in together:
                    each.fill(self._point, terms)
                if isinstance(self._left, _InPlace):
                    self._left.fill(terms)
            if number is None:
                emit.loop(self._batch.count, lambda number: matrix(number, terms))
            else:
                matrix(number, terms)

        depths = emit.most(emit.covering(length, depth), 1)
        if together or depths == 1:
            emit.loop(depths, one_depth)
        else:
            emit.loop(self._batch.count, lambda b: emit.loop(depths, lambda n: one_depth(n, b)))
        done = emit.quotient(self._columns.count, self._wide) * self._wide
        with emit.fence():
            if not self._is_direct:
                self._results.move(self._point, NOUGHT)
            elif done != self._columns.count:
                emit.when(self._columns.count - done, lambda: self._results.move(self._point, done))

    def _tiles(self, point: Point, number: Int, terms: Range) -> None:
        emit = self._emit
        blocks = emit.covering(self._rows.count, self._tall)
        panels = emit.covering(self._columns.count, self._wide)

        def tile(block: Int, panel: Int) -> None:
            self._tile(point, number, block * self._tall, panel * self._wide, terms)

        if self._schedule.columns_first:
            emit.loop(panels, lambda j: emit.loop(blocks, lambda i: tile(i, j)))
        else:
            emit.loop(blocks, lambda i: emit.loop(panels, lambda j: tile(i, j)))

    def _tile(self, point: Point, number: Int, row: Int, column: Int, terms: Range) -> None:
        emit, width, count = self._emit, self._schedule.width, self._rows.count
        columns = [column + n for n in range(0, self._wide, width)]
        rows = [row + n for n in range(self._tall)]
        if not count.is_multiple(self._tall):
            rows = [row, *(emit.least(n, count - 1) for n in rows[1:])]
        zeros = [emit.literal(0, point.around.format, width)] * (len(rows) * len(columns))

        def left(n: int, k: Int) -> Number:
            if isinstance(self._left, _InPlace):
                return self._left.load(point, terms, k, rows[n])
            return self._left.load(number, k, row + n, 1)

        def add(k: Int, sums: Sequence[Number]) -> list[Number]:
            if self._fetches and isinstance(self._left, _InPlace):
                self._left.fetch_ahead(point, terms, k, row)
            rights, before = [self._right.load(number, k, x, width) for x in columns], iter(sums)
            lefts = (left(n, k) for n in range(len(rows)))
            return [each.fma(right, next(before)) for each in lefts for right in rights]

        def chain(first: Int) -> None:
            length = terms.count if is_one else emit.least(terms.count - first, CHAIN)
            if terms.count.constant and terms.count.is_multiple(CHAIN):
                length = Int.of(CHAIN)
            rounds = emit.quotient(length, self._unroll)

            def one_round(n: Int, *sums: Number) -> Sequence[Number]:
                for offset in range(self._unroll):
                    sums = tuple(add(first + n * self._unroll + offset, sums))
                return sums

            sums, done = emit.loop(rounds, one_round, zeros), first + rounds * self._unroll
            if (rest := length - rounds * self._unroll).constant is None:
                sums = emit.loop(rest, lambda n, *own: add(done + n, own), sums)
            for n in range(rest.constant or 0):
                sums = add(done + n, sums)
            self._finish(point, number, row, column, terms.start + first, sums)

        is_one = min(terms.count.constant or CHAIN + 1, self._schedule.depth) <= CHAIN
        chains = Int.of(1) if is_one else emit.most(emit.covering(terms.count, CHAIN), 1)
        emit.loop(chains, lambda n: chain(n * CHAIN))

    def _finish(
        self, point: Point, number: Int, row: Int, column: Int, first: Int, sums: Sequence[Number]
    ) -> None:
        """Adds the chain that began at `first` to the totals. The last may go to the target."""
        emit, width, count = self._emit, self._schedule.width, self._rows.count
        offsets = [(n, m) for n in range(self._tall) for m in range(0, self._wide, width)]
        places = [(number * self._height + row + n, column + m) for n, m in offsets]
        zero = emit.literal(0, point.around.format, width)

        def go_on(*own: Number) -> list[Number]:
            return [self._totals.load(*place, width) + x for place, x in zip(places, own)]

        # A chain that underflows may be −0, which no running sum is.
        sums = emit.when(first, go_on, [zero + each for each in sums])

        def keep() -> None:
            for place, each in zip(places, sums):
                self._totals.store(*place, each, width)

        def write_row(n: int) -> None:
            strides = self._results.strides
            at = self._rows.joined(strides).at(point, row + n)
            columns = self._columns.joined(strides)
            for (own, m), each in zip(offsets, sums):
                if own == n:
                    self._results.store(columns.at(at, column + m), columns.last, each, width)

        def write() -> None:
            for n in range(self._tall):
                is_sure = n == 0 or count.is_multiple(self._tall)
                emit.when(Int.of(1) if is_sure else count - row - n, partial(write_row, n))

        if not self._is_direct:
            keep()
            return
        lacking = column + self._wide - self._columns.count
        lacking = NOUGHT if self._columns.count.is_multiple(self._wide) else lacking
        if (ahead := self._terms.count - first - CHAIN).constant is None or ahead.offset > 0:
            lacking = emit.most(lacking, ahead)
        emit.when(Int.of(1) - lacking, write)
        emit.when(lacking, keep)
