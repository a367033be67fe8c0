"""A product of a few rows with a matrix that is not packed, which is then not worth copying.

The matrix is read once, several of its rows at a time, and the chains wait in the first cache.
"""

from __future__ import annotations

from collections.abc import Callable

from presk.analysis.nests import FEW_ROWS, Product
from presk.numerics.layouts import ROW_MAJOR, STORAGE_BYTES
from presk.numerics.pipeline import CHAIN
from presk.passes.realize_to_kernel.integers import Int
from presk.passes.realize_to_kernel.loops import Range, Ranges, count_of, each_vector, point_at
from presk.passes.realize_to_kernel.places import SLACK, Coordinate, Lanes, Place
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.products.lookahead import prefetch
from presk.support.dims import Dim

_TERMS = 4
"""That one pass over the chains adds."""
_AHEAD = 8


class FewRows:
    """Writes whole vectors, so `target` is padded scratch."""

    def __init__(
        self, product: Product, columns: Range, most: Dim, width: int, target: Place
    ) -> None:
        self._product, self._columns, self._most = product, columns, most
        self._whole, self._target = Lanes(product.lanes, width), target

    def lower_or(self, point: Point, rows: Ranges, otherwise: Callable[[], None]) -> None:
        """Which of the two runs may be known only at run time."""
        emit, count = point.around.emit, count_of(rows)
        if not (self._product.streams(point.around.pipeline) and self._product.may_have_few_rows()):
            otherwise()
            return
        emit.when(emit.least(count, Int.of(FEW_ROWS + 1) - count), lambda: self._lower(point, rows))
        emit.when(count - FEW_ROWS, otherwise)

    def _lower(self, point: Point, rows: Ranges) -> None:
        emit, product, columns, whole = point.around.emit, self._product, self._columns, self._whole
        ((summed, extent),) = product.reduction.over.items()
        count, length, format = count_of(rows), emit.dim(extent), point.around.format
        spare = -(-SLACK // ((self._most.constant or SLACK) * STORAGE_BYTES[format]))
        shape = [Dim.of((count.constant or FEW_ROWS) + spare), self._most + whole.width]
        chains, zero = point.around.scratch(format, shape, ROW_MAJOR), emit.literal(0, format)

        def each_place(visit: Callable[[Point, list[Coordinate]], None]) -> None:
            def row(n: Int) -> None:
                def vector(at: Point) -> None:
                    column = at.at[whole.variable] - columns.start
                    visit(at, [Coordinate(n), Coordinate(column, Int.of(1))])

                each_vector(point_at(point, rows, n), whole.variable, columns, whole.width, vector)

            with emit.fence():
                emit.loop(count, row)

        def start(at: Point, place: list[Coordinate]) -> None:
            chains.store(place, zero, whole)
            self._target.store(at.coordinates(product.piece.write), zero, whole)

        def add_terms(first: Int, terms: int) -> None:
            def add(at: Point, place: list[Coordinate]) -> None:
                total = chains.load(place, whole)
                for term in (at.moved({summed: first + n}) for n in range(terms)):
                    total = term.value(product.left).fma(term.value(product.right), total)
                chains.store(place, total, whole)
                # Short pieces of long rows are no stream that the CPU would follow.
                for n in range(terms):
                    prefetch(at.moved({summed: first + n}), product.right, {summed: _AHEAD})

            each_place(add)

        def end_chain(at: Point, place: list[Coordinate]) -> None:
            result = at.coordinates(product.piece.write)
            total = self._target.load(result, whole) + chains.load(place, whole)
            self._target.store(result, total, whole)
            chains.store(place, zero, whole)

        def chain(number: Int) -> None:
            first = number * CHAIN
            terms = (
                Int.of(CHAIN) if length.is_multiple(CHAIN) else emit.least(length - first, CHAIN)
            )
            passes = emit.quotient(terms, _TERMS)
            emit.loop(passes, lambda n: add_terms(first + n * _TERMS, _TERMS))
            rest = terms - passes * _TERMS
            emit.loop(rest, lambda n: add_terms(first + passes * _TERMS + n, 1))
            each_place(end_chain)

        each_place(start)
        emit.loop(emit.covering(length, CHAIN), chain)
