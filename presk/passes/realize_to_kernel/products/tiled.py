"""Register tiles of rows by panels, each of which takes all of its terms at once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from presk.analysis.nests import lane_axis, read_behind
from presk.dialects.core.index_form import Index, Read, variables
from presk.numerics.layouts import Layout
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import (
    Range,
    Ranges,
    count_of,
    each_element,
    each_point,
    each_vector,
    point_at,
    whole_ranges,
)
from presk.passes.realize_to_kernel.places import Lanes, Place
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.products.chains import Chains, Terms, unrolling
from presk.passes.realize_to_kernel.products.few_rows import FewRows
from presk.passes.realize_to_kernel.products.panel_fetches import PanelFetches, Round
from presk.passes.realize_to_kernel.products.task import Task

_BAND_BYTES = 160 << 10
"""Of panels that stay in a core's own cache, beside the next band and the rows."""
_BLOCKS_PER_PANEL = 4


class TiledProduct:
    """Writes whole panels and may write a row twice, so `target` is padded scratch."""

    def __init__(self, task: Task) -> None:
        self._point, product, schedule, ranges, most, target = task
        self._product, self._schedule, self._ranges = product, schedule, ranges
        self._columns, self._target, self._emit = most[product.lanes], target, target.emit
        self._panels = self._emit.covering(ranges[product.lanes].count, schedule.width)
        self._lanes = Lanes(product.lanes, schedule.width)
        self._kept: tuple[Int, Int] | None = None
        self._staged: Place | None = None
        self._unroll = unrolling(self._point.around.cpu)

    def lower(self) -> None:
        point = self._point
        if not self._is_packed(point):
            lengths = [self._columns, *self._product.reduction.over.values()]
            layout = Layout(tuple(range(len(lengths))), 0, self._schedule.width)
            self._staged = point.around.scratch(point.around.format, lengths, layout)
        each_point(point, {v: self._ranges[v] for v in self._product.batch}, self._runs)

    def _is_packed(self, point: Point) -> bool:
        right = read_behind(self._product.right)
        lanes, panel = self._product.lanes, self._schedule.width
        if not isinstance(right, Read) or not self._ranges[lanes].start.is_multiple(panel):
            return False
        layout = point.around.place(right.source).layout
        return layout.panel == panel and lane_axis(right.indices, lanes, panel) == layout.blocked

    def _runs(self, point: Point) -> None:
        """Rows that look up the same panels, as those of one sequence do, are taken together."""
        emit, variable = self._emit, self._product.runs
        rows = {v: self._ranges[v] for v in self._product.rows}
        if variable is None:
            self._matrix(point, rows)
            return
        span = rows[variable]

        def row(n: Int, first: Number) -> Sequence[Number]:
            following = emit.least(n + 1, span.count - 1)
            here, there = (point.moved({variable: span.start + each}) for each in (n, following))
            goes_on = emit.numeric(n + 1) < emit.numeric(span.count)
            for key in self._product.keys:
                goes_on &= here.value(key).equals(there.value(key))

            def run(_: Number) -> list[Number]:
                start = emit.integer(first)
                self._matrix(here, {**rows, variable: Range(span.start + start, n + 1 - start)})
                return [emit.numeric(n + 1)]

            return emit.when(emit.integer(goes_on ^ 1), run, [first])

        emit.loop(span.count, row, [emit.literal(0, "i64")])

    def _staged_indices(self) -> list[Index]:
        return [
            Index.of(variable) for variable in (self._product.lanes, *self._product.reduction.over)
        ]

    def _stage(self, point: Point, staged: Place) -> None:
        """Copies the right factor's share of this tile into panels."""
        lanes, write = self._product.lanes, self._staged_indices()
        columns = self._ranges[lanes]

        def copy(at: Point) -> None:
            source = at.moved({lanes: at.at[lanes] + columns.start})
            at.write(staged, write, source.value(self._product.right))

        right, summed = self._product.right, whole_ranges(point, self._product.reduction.over)
        local, width = Range(NOUGHT, columns.count), min(self._lanes.width, 16)
        if isinstance(right, Read) and lane_axis(right.indices, lanes) != len(right.indices) - 1:
            # It is transposed: finish with one vector's rows of the source while they are near.
            each_vector(point, lanes, local, width, lambda at: each_point(at, summed, copy))
        else:
            each_element(point, {**summed, lanes: local}, staged, write, width, copy)

    def _shared_support(self, point: Point) -> tuple[Int, Int] | None:
        """What `Chains` keeps of a support that is the same in all rows, as a padding mask is."""
        reduction, emit = self._product.reduction, self._emit
        support = reduction.support
        if (
            support is None
            or len(reduction.over) != 1
            or variables(support) & {*self._product.rows}
        ):
            return None
        (variable,) = reduction.over

        def scan(at: Point, always: Number, end: Number) -> list[Number]:
            kept, here = at.value(support), emit.numeric(at.at[variable])
            unbroken = kept & always.equals(here)
            return [unbroken.select(here + 1, always), kept.select(here + 1, end)]

        zeros = [emit.literal(0, "i64")] * 2
        always, end = each_point(point, whole_ranges(point, reduction.over), scan, zeros)
        return emit.integer(always), emit.integer(end)

    def _matrix(self, point: Point, rows: Ranges) -> None:
        if self._staged is None:
            self._register_tiles(point, rows)
            return
        columns, width = self._ranges[self._lanes.variable], self._lanes.width
        few = FewRows(self._product, columns, self._columns, width, self._target)
        few.lower_or(point, rows, lambda: self._register_tiles(point, rows))

    def _register_tiles(self, point: Point, rows: Ranges) -> None:
        emit, tall, sweep = self._emit, self._schedule.rows, self._schedule.sweep
        if self._staged is not None:
            self._stage(point, self._staged)
        self._kept = self._shared_support(point)
        count = count_of(rows)
        # A short, broad tile takes the last few rows. Three rows are worth their spills only where
        # they are often all there is: a group of heads, in decoding.
        short = tall // 2 if self._product.runs else tall // 4 * 2
        blocks = emit.quotient(count + (tall - short - 1), tall)

        def block(first: Int, height: int) -> list[Point]:
            """Past the last row it repeats that one."""
            places = (emit.least(first + n, count - 1) if n else first for n in range(height))
            return [point_at(point, rows, place) for place in places]

        with emit.fence():
            self._tall_tiles(point, blocks, lambda n: block(n * tall, tall))
            several = emit.least(count - blocks * tall, count - 1)
            breadth = tall // short
            emit.when(
                several, lambda: self._broad_tiles(point, block(blocks * tall, short), breadth)
            )
            single = emit.least(count, Int.of(2) - count)
            emit.when(single, lambda: self._broad_tiles(point, block(NOUGHT, 1), sweep))

    def _tall_tiles(self, point: Point, blocks: Int, block: Callable[[Int], list[Point]]) -> None:
        """All blocks of rows meet one band of panels, and then the next."""
        emit, product, band = self._emit, self._product, self._panels
        # Only weights come from memory one panel after another.
        packed = None if product.runs or product.reduction.support else self._fetches(point)
        if packed is not None:
            fitting = emit.quotient(Int.of(_BAND_BYTES), packed.panel_bytes)
            # Few blocks cannot hide the wait for a wide first band.
            worthwhile = emit.least(fitting, emit.quotient(blocks, _BLOCKS_PER_PANEL))
            band = emit.most(emit.least(worthwhile, self._panels), 1)

        def one_band(number: Int) -> None:
            first = number * band
            panels = emit.least(self._panels - first, band)

            def one_block(n: Int) -> None:
                rows = block(n)

                def tile(panel: Int) -> None:
                    progress = n * panels + panel
                    ahead = packed and packed.next_band(first + panels, progress, blocks, panels)
                    self._tile(point, rows, [(first + panel) * self._lanes.width], ahead)

                emit.loop(panels, tile)

            emit.loop(blocks, one_block)

        emit.loop(
            Int.of(1) if packed is None else emit.quotient(self._panels + band - 1, band), one_band
        )

    def _broad_tiles(self, point: Point, rows: list[Point], breadth: int) -> None:
        """A few rows against all panels. Past the last panel a tile repeats that one."""
        emit, fetches = self._emit, self._fetches(point)
        breadth = min(breadth, self._panels.constant or breadth)

        def tile(number: Int) -> None:
            panels = [number * breadth + n for n in range(breadth)]
            if not self._panels.is_multiple(breadth):
                panels[1:] = [emit.least(each, self._panels - 1) for each in panels[1:]]
            columns = [each * self._lanes.width for each in panels]
            self._tile(point, rows, columns, fetches and fetches.beyond(panels))

        emit.loop(emit.covering(self._panels, breadth), tile)

    def _fetches(self, point: Point) -> PanelFetches | None:
        """None unless the right factor is packed."""
        if self._staged is not None or (right := read_behind(self._product.right)) is None:
            return None
        corner = point.moved({self._lanes.variable: self._ranges[self._lanes.variable].start})
        return PanelFetches(corner, self._product, right, self._unroll)

    def _tile(
        self, point: Point, rows: list[Point], columns: list[Int], each_round: Round | None
    ) -> None:
        product, lanes, paired = self._product, self._lanes, self._paired(point)
        if paired is None and len(columns) > 1:
            # A vector at a time, since a broad tile's sums leave no registers for a whole panel.
            lanes = Lanes(lanes.variable, lanes.width // 2)
            columns = [column + half for column in columns for half in (0, lanes.width)]
        width = lanes.width

        def panel(at: Point, column: Int) -> Number:
            if self._staged is not None:
                local = at.along(lanes, column)
                return self._staged.load(local.coordinates(self._staged_indices()), lanes)
            if paired is None:
                return self._along(at, column, lanes).value(product.right)
            assert isinstance(product.right, Read)
            coordinates = self._along(at, column, lanes).coordinates(product.right.indices)
            words = self._emit.reinterpret(paired.load(coordinates, lanes), "i32", width // 2)
            even, odd = (words << 16).bitcast("f32"), (words & 0xFFFF0000).bitcast("f32")
            return self._emit.shuffle(range(width), even, odd)

        def step(at: dict[str, Int]) -> Iterator[tuple[Number, Number]]:
            left = cache(lambda row: rows[row].moved(at).value(product.left))
            for column in columns:
                right = panel(point.moved(at), column)
                yield from ((left(row), right) for row in range(len(rows)))

        chains = Chains(product.piece, rows, width, len(columns), self._kept)
        sums = chains.results(Terms(step, self._unroll, each_round))
        for total, (column, row) in zip(sums, itertools.product(columns, rows)):
            if paired is not None:
                order = [n // 2 + n % 2 * width // 2 for n in range(width)]
                total = self._emit.shuffle(order, total)
            self._along(row, column, lanes).write(self._target, product.piece.write, total)

    def _paired(self, point: Point) -> Place | None:
        """Packed `bf16`, which widens in one instruction a vector: even columns first, then odd."""
        if self._staged is not None or point.around.format != "f32":
            return None
        if not isinstance(self._product.right, Read):
            return None
        place = point.around.place(self._product.right.source)
        return place if place.format == "bf16" else None

    def _along(self, point: Point, column: Int, lanes: Lanes) -> Point:
        """With lanes from a column of this tile."""
        return point.along(lanes, self._ranges[lanes.variable].start + column)
