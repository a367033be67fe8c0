"""Moves the factors of a copied product into matrices, and its results out of one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from presk.analysis.blocking import LINE, LONG_RUN, square_side
from presk.dialects.core.index_form import Expr, Index
from presk.numerics.layouts import ROW_MAJOR, STORAGE_BYTES
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import Range, Ranges, each_point, each_vector
from presk.passes.realize_to_kernel.places import SLACK, Coordinate, Lanes, Place
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.products.flat import (
    Flat,
    each_piece,
    factor_strides,
    strides_in,
)
from presk.passes.realize_to_kernel.transposes import transposed
from presk.support.dims import Dim

_SPARE_ROWS = 4
"""As `SLACK`, for a core that goes down a column."""


class Matrix:
    """Scratch. A long row takes an odd number of cache lines, so that a column uses every set."""

    def __init__(self, point: Point, rows: int, columns: int, is_read_whole: bool = False) -> None:
        around = point.around
        line = LINE // (item := STORAGE_BYTES[around.format])
        self.stride = columns if is_read_whole else (-(-columns // line) | 1) * line
        spare = max(-(-SLACK // item // self.stride), _SPARE_ROWS)
        shape = [Dim.of(rows + spare), Dim.of(self.stride)]
        self.place = around.scratch(around.format, shape, ROW_MAJOR)

    def load(self, row: Int, column: Int, width: int) -> Number:
        at = [Coordinate(row), Coordinate(column, Int.of(1))]
        return self.place.load(at, Lanes("", width) if width > 1 else None)

    def store(self, row: Int, column: Int, value: Number, width: int) -> None:
        at = [Coordinate(row), Coordinate(column, Int.of(1))]
        self.place.store(at, value, Lanes("", width) if width > 1 else None)


def _along(point: Point, variable: str, width: int) -> Point:
    return Point(point.around, point.at, Lanes(variable, width) if width > 1 else None)


def _live_rows(point: Point, side: int) -> list[tuple[int, Int]]:
    """The rows of a square to store, in order, and where: those in excess are overwritten."""
    live = point.lanes.live if point.lanes else None
    if live is None or live.constant is not None:
        return [(n, Int.of(n)) for n in range(side if live is None else min(live.offset, side))]
    return [(n, point.around.emit.least(live - 1, n)) for n in reversed(range(side))]


class Copy:
    """Some terms of a factor, for all of a task's rows or columns, padded to a multiple of `step`.

    `kind` is from `presk.analysis.blocking.Geometry.copy_kind`.
    """

    def __init__(
        self,
        point: Point,
        factor: Expr,
        kind: str,
        inner: str,
        flats: tuple[Flat, Flat, Flat],
        depth: int,
        step: int,
        lanes: int,
    ) -> None:
        """`flats` are the batch, the terms, and the rows or columns. `inner` lies innermost."""
        self._emit, self._factor, self._kind, self._inner = point.around.emit, factor, kind, inner
        self._strides, (self._batch, self._terms, flat) = factor_strides(point, factor), flats
        self._flat, self._step = flat.joined(self._strides), step
        self._side = square_side(STORAGE_BYTES[point.around.format])
        self._width = max(lanes, self._side)
        self.takes_batch = kind == "turn" and inner in self._batch.ranges
        """Whether it copies all matrices of the task at once."""
        self._depth, width = depth | 1, flat.most + -flat.most % step
        width += -width % self._side
        if kind == "along":
            self._matrix = Matrix(point, width, depth + self._width)
        else:
            rows = self._depth * (self._batch.most if self.takes_batch else 1) + self._side
            self._matrix = Matrix(point, rows, width, flat.most <= step)

    def load(self, number: Int, term: Int, place: Int, width: int) -> Number:
        """Of the matrix `number` of the batch."""
        if self._kind == "along":
            return self._matrix.load(place, term, width)
        return self._matrix.load(number * (self._depth * self.takes_batch) + term, place, width)

    def fill(self, point: Point, terms: Range) -> None:
        padded = self._emit.covering(self._flat.count, self._step) * self._step
        if self._kind == "along":
            self._rows(point, terms, padded)
        elif self._kind == "copy":
            self._vectors(point, terms, padded)
        else:
            strips = self._emit.covering(padded, self._side)
            self._emit.loop(strips, lambda n: self._strip(point, terms, n * self._side))

    def _each_run(
        self, point: Point, terms: Range, visit: Callable[[Point, str, Range, Int], None]
    ) -> None:
        """Along the last summed axis. `visit` also gets what turns its index into a term."""
        emit, summed = self._emit, self._terms.joined(self._strides)
        last, outer = summed.last, summed.outer
        if not outer.moving:
            visit(summed.at(point, NOUGHT), last, terms, NOUGHT - terms.start)
            return
        length, end = summed.ranges[last].count, terms.start + terms.count
        first, whole = emit.quotient(terms.start, length), Range(NOUGHT, length)
        runs = emit.quotient(end + length - 1, length) - first

        def run(number: Int, along: Range) -> None:
            visit(outer.at(point, number), last, along, number * length - terms.start)

        def clipped(n: Int) -> None:
            start = emit.most(terms.start - (base := (first + n) * length), 0)
            run(first + n, Range(start, emit.least(end - base, length) - start))

        if terms.count == summed.count:
            emit.loop(outer.count, lambda n: run(n, whole))
        elif length.constant and length.constant < LONG_RUN:
            # Only the first and the last run can be cut short.
            clipped(NOUGHT)
            emit.loop(emit.most(runs - 2, 0), lambda n: run(first + n + 1, whole))
            emit.when(runs - 1, lambda: clipped(runs - 1))
        else:
            emit.loop(runs, clipped)

    def _each_term(self, point: Point, terms: Range, visit: Callable[[Point, Int], None]) -> None:
        """`visit` also gets the term's number. Only a division by a constant is cheap."""
        emit, summed = self._emit, self._terms.joined(self._strides)

        def run(here: Point, last: str, along: Range, shift: Int) -> None:
            each_point(here, {last: along}, lambda at: visit(at, at.at[last] + shift))

        if all(span.count.constant for span in list(summed.moving.values())[1:]):
            emit.loop(terms.count, lambda n: visit(summed.at(point, terms.start + n), n))
        else:
            self._each_run(point, terms, run)

    def _rows(self, point: Point, terms: Range, padded: Int) -> None:
        """Each store is whole, and the next overwrites what was too much."""

        def run(here: Point, last: str, along: Range, shift: Int) -> None:
            def row(n: Int) -> None:
                def vector(at: Point) -> None:
                    self._matrix.store(n, at.at[last] + shift, at.value(self._factor), self._width)

                each_vector(self._flat.at(here, n), last, along, self._width, vector)

            self._emit.loop(self._flat.count, row)

        def clear(row: Int) -> None:
            def vector(n: Int) -> None:
                self._matrix.store(self._flat.count + row, n * self._width, zero, self._width)

            self._emit.loop(self._emit.covering(terms.count, self._width), vector)

        zero = self._emit.literal(0, point.around.format, self._width)
        self._each_run(point, terms, run)
        self._emit.loop(padded - self._flat.count, clear)

    def _vectors(self, point: Point, terms: Range, padded: Int) -> None:
        """Each store is whole, and the next overwrites what was too much."""
        emit, flat, width, into = self._emit, self._flat, self._width, self._matrix
        last, steps = flat.last, flat.strides(1)
        zero = emit.literal(0, point.around.format, width)

        def term(here: Point, n: Int) -> None:
            for start in range(0, self._step * (padded != flat.count), width):
                into.store(n, padded - self._step + start, zero, width)

            def vector(at: Point) -> None:
                offsets = ((at.at[v] - span.start) * steps[v] for v, span in flat.ranges.items())
                into.store(n, sum(offsets, NOUGHT), at.value(self._factor), width)

            def run(at: Point) -> None:
                each_vector(at, last, flat.ranges[last], width, vector)

            each_point(here, flat.outer.ranges, run)

        self._each_term(point, terms, term)

    def _strip(self, point: Point, terms: Range, first: Int) -> None:
        """As many rows or columns as a square has. Past the last it repeats that one."""
        emit, flat, side, into = self._emit, self._flat, self._side, self._matrix
        is_whole = flat.count.is_multiple(math.lcm(side, self._step))
        places = (first + n for n in range(side))
        own = [flat.indices(emit, n if is_whole else emit.least(n, flat.count - 1)) for n in places]

        def values(at: Point) -> list[Number]:
            return [at.moved(each).value(self._factor) for each in own]

        def squares(here: Point, last: str, along: Range, shift: Int) -> None:
            def square(at: Point) -> None:
                for n, vector in enumerate(transposed(emit, values(at))):
                    into.store(at.at[last] + shift + n, first, vector, side)

            each_vector(here, last, along, side, square)

        def elements(at: Point, n: Int) -> None:
            for lane, value in enumerate(values(at)):
                into.store(n, first + lane, value, 1)

        if self._kind == "transpose":
            self._each_run(point, terms, squares)
        elif self._kind == "turn":
            self._turn(point, terms, first, values)
        else:
            self._each_term(point, terms, elements)

    def _turn(
        self, point: Point, terms: Range, first: Int, values: Callable[[Point], list[Number]]
    ) -> None:
        """Squares along an axis of the batch, or along a summed axis if all terms are copied."""
        emit, inner, side = self._emit, self._inner, self._side
        flat = self._batch if self.takes_batch else self._terms
        steps = flat.strides(self._depth if self.takes_batch else 1)

        def run(here: Point, term: Int = NOUGHT) -> None:
            def square(at: Point) -> None:
                offsets = ((at.at[v] - span.start) * steps[v] for v, span in flat.ranges.items())
                row, vectors = sum(offsets, term), transposed(emit, values(at))
                for n, place in _live_rows(at, side):
                    self._matrix.store(row + place * steps[inner], first, vectors[n], side)

            each_vector(here, inner, flat.ranges[inner], side, square)

        others = {v: span for v, span in flat.ranges.items() if v != inner}
        each_point(
            point,
            others,
            partial(self._each_term, terms=terms, visit=run) if self.takes_batch else run,
        )


class Results:
    """A task's results on their way from `tile`, where `columns` are neighbours, to `target`."""

    def __init__(
        self,
        ranges: Ranges,
        most: Mapping[str, int],
        columns: Flat,
        write: Sequence[Index],
        tile: Place,
        target: Place,
    ) -> None:
        self._most = most
        self._columns, self._write, self._tile, self._target = columns, write, tile, target
        self._emit, self._side = tile.emit, square_side(STORAGE_BYTES[tile.format])
        self.strides = strides_in(target, write)
        order = (write[axis].variable for axis in target.layout.axes(len(write)))
        self._ranges = {**{v: ranges[v] for v in order if v and v in ranges}, **ranges}
        self._run = self._neighbours()

    def _neighbours(self) -> list[str]:
        """The axes along which the target's elements follow one another, outermost first."""
        found, stride = list[str](), Int.of(STORAGE_BYTES[self._target.format])
        for axis, span in reversed(self._ranges.items()):
            if span.count != 1:
                if self.strides.get(axis) != stride:
                    break
                found, stride = [axis, *found], stride * span.count
        return found

    @property
    def line_up(self) -> bool:
        """Whether all columns are neighbours in the target too."""
        moving = list(self._columns.moving)
        return bool(moving) and self._run[-len(moving) :] == moving

    def store(self, point: Point, variable: str, value: Number, width: int) -> None:
        _along(point, variable, width).write(self._target, self._write, value)

    def _load(self, point: Point, variable: str, width: int) -> Number:
        at = _along(point, variable, width)
        return self._tile.load(at.coordinates(self._write), at.lanes)

    def _without(self, *flats: Flat) -> Mapping[str, Range]:
        return {v: r for v, r in self._ranges.items() if not any(v in x.ranges for x in flats)}

    def move(self, point: Point, done: Int) -> None:
        """All but the first `done` columns, which must then `line_up`."""
        last = self._columns.last
        if self._run[-1:] == [last]:
            self._vectors(point, done)
        elif self._run and self._columns.moving:
            self._squares(point)
        else:
            each_point(point, self._ranges, lambda at: self.store(at, "", self._load(at, "", 1), 1))

    def _vectors(self, point: Point, done: Int) -> None:
        columns = self._columns.joined(self.strides)
        last, along = columns.last, columns.ranges[columns.last]

        def row(here: Point) -> None:
            def piece(start: Int, width: int) -> None:
                at = here.moved({last: along.start + done + start})
                self.store(at, last, self._load(at, last, width), width)

            each_piece(self._emit, along.count - done, self._side, piece)

        outer = {v: columns.ranges.get(v, span) for v, span in self._ranges.items() if v != last}
        each_point(point, outer, row)

    def _long(self, axes: Sequence[str]) -> Flat:
        """As few of the last of them as fill vectors well: each further one costs divisions."""
        for first in reversed(range(len(axes))):
            flat = Flat(self._ranges, axes[first:], self._most)
            if flat.most >= LONG_RUN or not flat.most % self._side or not first:
                return flat
        return Flat(self._ranges, ())

    def _squares(self, point: Point) -> None:
        emit, last = self._emit, self._columns.last
        down = self._long(self._run[self._run.index(last) + 1 if last in self._run else 0 :])
        moving = list(self._columns.moving)
        taken = [n for n, v in enumerate(moving) if v in down.ranges]
        across = self._long(moving[max(taken, default=-1) + 1 :])
        side = min(self._side, 1 << down.most.bit_length() - 1)
        few = across.count.constant if (across.count.constant or side) < side else None
        side = side if few else min(side, 1 << across.most.bit_length() - 1)

        def square(here: Point, row: Int, height: int, column: Int, width: int) -> None:
            def at(n: int, m: int) -> Point:
                return across.at(down.at(here, row + n), column + m)

            if height != side or (width != side and not few):
                for each in (at(n, m) for n in range(height) for m in range(width)):
                    self.store(each, "", self._load(each, "", 1), 1)
                return
            vectors = transposed(emit, [self._load(at(n, 0), last, side) for n in range(side)])
            for m in range(width):
                self.store(at(0, m), down.last, vectors[m], side)

        def rows(visit: Callable[[Int, int], None]) -> None:
            each_piece(emit, down.count, side, visit)

        def columns(visit: Callable[[Int, int], None]) -> None:
            if few:
                visit(NOUGHT, few)
            else:
                each_piece(emit, across.count, side, visit)

        def matrix(here: Point) -> None:
            # The loop that needs divisions goes outside.
            if len(down.moving) > len(across.moving):
                rows(lambda n, h: columns(lambda m, w: square(here, n, h, m, w)))
            else:
                columns(lambda m, w: rows(lambda n, h: square(here, n, h, m, w)))

        each_point(point, self._without(down, across), matrix)
