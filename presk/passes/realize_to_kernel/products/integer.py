"""The contraction of quantized activations with grouped weights.

The codes of a group are multiplied and summed exactly. Each result is the fused running sum, in
increasing k, of those sums times the product of their two scales. A lane is a result of its own,
so neither a tile's shape nor the choice of instructions changes a bit.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce

from presk.analysis.blocking import LINE
from presk.dialects.core.index_form import Read
from presk.dialects.kernel.instructions import DotOp
from presk.dialects.kernel.types import Value
from presk.numerics.grouped import ENTRY_BYTES, HEADER_BYTES, Quantized, fields
from presk.numerics.layouts import ROW_MAJOR
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.conversions import widened
from presk.passes.realize_to_kernel.grouped import GroupedPlace, load, store
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import Range, each_point
from presk.passes.realize_to_kernel.places import Lanes
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.products.task import Task
from presk.support.dims import Dim

_BAND = 144
"""Rows that meet each group of weights once it is unpacked."""
_AHEAD = 576
"""Bytes between the weights in use and those asked for."""
_ROWS_AHEAD = 2048
"""Likewise for the activations of many rows, which outgrow a core's own cache."""


class IntegerProduct:
    """Writes whole panels, so `target` is padded scratch."""

    def __init__(self, task: Task) -> None:
        point, product, schedule, ranges, _, target = task
        left, right, around = product.left, product.right, point.around
        assert isinstance(left, Read) and isinstance(right, Read)
        weights = around.place(right.source)
        assert isinstance(weights, GroupedPlace) and weights.panel == schedule.width
        self._point, self._product, self._ranges, self._target = point, product, ranges, target
        self._left, self._right, self._codes = left, right, around.place(left.source)
        self._weights, self._how = weights, weights.how
        self._emit, self._cpu = around.emit, around.cpu
        self._panel, self._vector, self._tall = schedule.width, schedule.width // 2, schedule.rows
        self._groups = self._emit.quotient(weights.lengths[self._how.over], self._how.group)
        self._quantized = Quantized(self._how.activations, self._how.group, self._cpu.sums_quads)
        self._sweep = schedule.sweep
        shape = [Dim.of(max(_BAND + self._tall, self._sweep)), Dim.of(self._panel)]
        self._totals = around.scratch("f32", shape, ROW_MAJOR)
        # The innermost variable of the rows makes a run of them, and the others are batches.
        self._row = next((v for v in reversed(product.rows) if v != product.runs), "#")

    def lower(self) -> None:
        product, emit, ranges = self._product, self._emit, self._ranges
        rows, columns = ranges.get(self._row, Range(NOUGHT, Int.of(1))), ranges[product.lanes]
        outer = {v: span for v, span in ranges.items() if v not in (self._row, product.lanes)}
        first = {product.lanes: columns.start, self._row: rows.start}
        first |= dict.fromkeys(product.reduction.over, NOUGHT)
        panels = emit.covering(columns.count, self._panel)

        def sweep(point: Point, number: Int) -> None:
            done = number * self._sweep
            self._one_row(self._beside(point, done), emit.least(panels - done, self._sweep))

        def band(point: Point, number: Int) -> None:
            start = point.moved({self._row: rows.start + number * _BAND})
            count = emit.least(rows.count - number * _BAND, _BAND)

            def panel(n: Int) -> None:
                here = self._beside(start, n)
                self._by_width(here, partial(self._many_rows, here, count))

            emit.loop(panels, panel)

        def matrix(point: Point) -> None:
            sweeps, bands = emit.covering(panels, self._sweep), emit.covering(rows.count, _BAND)
            single = emit.least(rows.count, Int.of(2) - rows.count)
            emit.when(single, lambda: emit.loop(sweeps, partial(sweep, point)))
            emit.when(rows.count - 1, lambda: emit.loop(bands, partial(band, point)))

        each_point(self._point.moved(first), outer, matrix)

    def _beside(self, point: Point, panels: Int) -> Point:
        variable = self._product.lanes
        return point.moved({variable: point.at[variable] + panels * self._panel})

    def _entry(self, point: Point) -> Int:
        weights = self._weights
        indices = [each.first for each in point.coordinates(self._right.indices)]
        indices[weights.columns] = self._emit.quotient(indices[weights.columns], self._panel)
        return sum(map(Int.__mul__, indices, weights.entries), NOUGHT)

    def _by_width(self, point: Point, body: Callable[[Int, int], None]) -> None:
        """Runs `body` on the start and the bits that the directory gives a panel."""
        emit, pointer, widths = self._emit, self._weights.pointer, self._how.widths
        entry = self._entry(point)
        start = entry + emit.integer(load(emit, pointer, entry, "i32")) * ENTRY_BYTES
        for bits in widths:
            found = emit.integer(load(emit, pointer, entry + 4, "i32").equals(bits))
            emit.when(found if widths[1:] else Int.of(1), partial(body, start, bits))

    def _one_row(self, point: Point, panels: Int) -> None:
        """The panels take turns, since memory is read fastest in several streams."""
        emit = self._emit

        def add(group: Int, n: Int, start: Int, bits: int) -> None:
            at = self._reach(start, group, bits)
            self._update(n, self._add_group([point], group, at, bits, self._kept(n, 1)))

        def group(number: Int) -> None:
            emit.loop(
                panels, lambda n: self._by_width(self._beside(point, n), partial(add, number, n))
            )

        self._weights.prefetch(self._entry(point) + LINE)
        self._clear(panels)
        emit.loop(self._groups, group)
        emit.loop(panels, lambda n: self._write(self._beside(point, n), self._kept(n, 1)))

    def _kept(self, first: Int, count: int) -> list[Number]:
        """The totals of some rows or panels, which lie in memory: two vectors for each."""
        places = ((first * 2 + n) * (4 * self._vector) for n in range(2 * count))
        with (emit := self._emit).fence():
            return [load(emit, self._totals.pointer, at, "f32", self._vector) for at in places]

    def _update(self, first: Int, totals: Sequence[Number]) -> None:
        for n, total in enumerate(totals):
            store(self._emit, self._totals.pointer, (first * 2 + n) * (4 * self._vector), total)

    def _clear(self, count: Int) -> None:
        zeros = [self._emit.literal(0, "f32", self._vector)] * 2
        self._emit.loop(count, lambda n: self._update(n, zeros))

    def _many_rows(self, point: Point, count: Int, start: Int, bits: int) -> None:
        """A group of weights is unpacked once, and the rows pass it.

        Past the last row a block repeats that one, into totals that nothing reads.
        """
        emit, tall = self._emit, self._tall
        blocks = emit.covering(count, tall)

        def row(n: Int) -> Point:
            return point.moved({self._row: point.at[self._row] + n})

        def group(number: Int) -> None:
            at = self._reach(start, number, bits)

            def block(n: Int) -> None:
                first = n * tall
                rows = [row(emit.least(first + i, count - 1) if i else first) for i in range(tall)]
                header = self._header(rows[0], number)
                for line in range(0, tall * self._quantized.size, LINE):
                    self._codes.prefetch(header + (_ROWS_AHEAD + line))
                self._update(
                    first, self._add_group(rows, number, at, bits, self._kept(first, tall))
                )

            emit.loop(blocks, block)

        self._clear(blocks * tall)
        emit.loop(self._groups, group)
        emit.loop(count, lambda n: self._write(row(n), self._kept(n, 1)))

    def _write(self, point: Point, totals: Sequence[Number]) -> None:
        lanes = Lanes(self._product.lanes, self._vector)
        for n, total in enumerate(totals):
            at = point.along(lanes, point.at[lanes.variable] + n * self._vector)
            at.write(self._target, self._product.piece.write, total)

    def _reach(self, start: Int, group: Int, bits: int) -> Int:
        """Where a group of a panel lies. It asks for as many bytes further on."""
        size = self._panel * self._how.group_bytes(bits)
        for line in range(0, size, LINE):
            self._weights.prefetch(start + group * size + (_AHEAD + line))
        return start + group * size

    def _header(self, row: Point, group: Int) -> Int:
        places = row.coordinates(self._left.indices[:-1])
        return self._codes.offset([group, *(each.first for each in places)])

    def _add_group(
        self, rows: Sequence[Point], number: Int, at: Int, bits: int, totals: Sequence[Number]
    ) -> list[Number]:
        """`at` is the group's place among the weights. There are two totals for each row."""
        emit, vector = self._emit, self._vector
        headers = [self._header(row, number) for row in rows]
        halves = [load(emit, self._weights.pointer, at + 2 * n, "f16", vector) for n in (0, vector)]
        columns = [widened(each, "f16", self._cpu) for each in halves]
        sums = self._sums(headers, at + 2 * self._panel, bits)
        scales = [load(emit, self._codes.pointer, header, "f32") for header in headers]
        return [
            exact.convert("f32").fma(column * row, total)
            for exact, (row, column), total in zip(sums, itertools.product(scales, columns), totals)
        ]

    def _sums(self, headers: Sequence[Int], at: Int, bits: int) -> list[Number]:
        """Raised codes are unsigned, as the instructions need, and the header takes that back."""
        emit, unit, vector = self._emit, self._how.activations, self._vector
        form, depth = self._instructions(bits)

        def repeated(offset: Int) -> Number:
            return emit.spread(load(emit, self._codes.pointer, offset, "i32"), vector)

        def units(words: Number) -> Number:
            return emit.reinterpret(words, f"i{unit}", vector * 32 // unit)

        def pairs(step: int) -> list[tuple[Number, Number]]:
            block = at + step // unit * bits * 4 * self._panel
            codes = [self._unpacked(block + 4 * n, step % unit, bits) for n in (0, vector)]
            signs = -0x7F7F7F80 if form == "signed_bytes" else 0
            weights = [units(each ^ signs if signs else each) for each in codes]
            rows = [units(repeated(header + HEADER_BYTES + 4 * step)) for header in headers]
            return [(weight, row) for row in rows for weight in weights]

        def chained(chain: Sequence[int], parts: Sequence[Number] = ()) -> list[Number]:
            for step in chain:
                dots = [self._dot(form, *pair) for pair in pairs(step)]
                parts = list(map(Number.__add__, parts, dots)) or dots
            return [x if form == "words" else self._dot("words", x, ones) for x in parts]

        def started(number: int) -> list[Number]:
            words = [repeated(header + how.starts(bits) + 4 * number) for header in headers]
            return [emit.reinterpret(word, "i16", 2 * vector) for word in words for _ in range(2)]

        how = self._quantized
        steps, ones = range(how.steps), emit.literal(1, "i16", 2 * vector)
        count = how.chains.get(bits, 0)
        sums: list[Number] = [
            emit.literal(0, "i32", vector)
            if form == "signed_bytes" or count
            else repeated(h + 4) << bits - 1
            for h in headers
            for _ in range(2)
        ]
        for first in range(count) or steps[::depth]:
            if form == "quads":
                sums = [self._dot(form, *pair, total) for pair, total in zip(pairs(first), sums)]
                continue
            chain = steps[first::count] if count else steps[first : first + depth]
            parts = chained(chain, started(first) if count else ())
            sums = [part if emit.known(s) == 0 else s + part for s, part in zip(sums, parts)]
        return sums

    def _instructions(self, bits: int) -> tuple[str, int]:
        """A form of `kernel.dot` that cannot saturate, and how many of its results fit its type."""
        if self._how.activations == 16:
            return "words", 1
        if self._cpu.sums_quads:
            return "quads", 1
        depth = (2**15 - 1) // (2 * (2**bits - 1) * 127)
        return ("bytes", depth) if depth else ("signed_bytes", 1)

    def _unpacked(self, block: Int, step: int, bits: int) -> Number:
        """The raised codes of a step, one in each unit of each column's word."""
        emit, unit = self._emit, self._how.activations
        each_unit, parts = sum(1 << n for n in range(0, 32, unit)), list[Number]()
        for word, shift, width, position in fields(bits, unit)[step]:
            place = block + word * 4 * self._panel
            words = load(emit, self._weights.pointer, place, "i32", self._vector)
            if shift != position:
                words = words >> shift - position if shift > position else words << position - shift
            mask = ((1 << width) - 1 << position) * each_unit
            parts.append(words if width == unit else words & mask)
        return reduce(Number.__or__, parts)

    def _dot(self, form: str, *operands: Number) -> Number:
        result = Value("i16", 2 * self._vector) if "bytes" in form else Value("i32", self._vector)
        inputs = [each.handle for each in operands]
        return self._emit.number(self._emit.pure(DotOp, (form,), inputs, result))
