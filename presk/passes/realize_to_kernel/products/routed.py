"""A contraction whose rows each look up their own matrix, as the tokens of a mixture of experts do.

The rows of a tile that look up the same matrix are listed, and meet its panels together.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from presk.numerics.layouts import ROW_MAJOR
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import Range, count_of, each_point
from presk.passes.realize_to_kernel.places import Coordinate, Place
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.products.tiled import TiledProduct

_LISTED = "#listed"
_NO_KEY = 2**31 - 1


class _ListedPoint(Point):
    """Moving it to a place in the list moves it to the row that is listed there."""

    def __init__(self, point: Point, row: Callable[[Int], dict[str, Int]]) -> None:
        super().__init__(point.around, {**point.at, **row(NOUGHT)}, point.lanes)
        self._row = row

    def moved(self, at: Mapping[str, Int]) -> Point:
        return super().moved(self._row(at[_LISTED]) if _LISTED in at else at)


class RoutedProduct(TiledProduct):
    def _runs(self, point: Point) -> None:
        emit, (key,) = self._emit, self._product.keys
        rows = {v: self._ranges[v] for v in self._product.rows}
        whole = [self._product.piece.domain[v] for v in rows]
        total = count_of(rows)
        rooms = (point.around.scratch("i32", whole, ROW_MAJOR) for _ in rows)
        listed = [Place(emit, room.pointer, "i32", [total], ROW_MAJOR) for room in rooms]

        def row(n: Int) -> dict[str, Int]:
            places = (each.load([Coordinate(n)], None) for each in listed)
            return dict(zip(rows, map(emit.integer, places)))

        def matrix(current: Number) -> Sequence[Number]:
            """Takes the rows with the key `current`, and finds the next greater key."""

            def note(at: Point, count: Number, following: Number) -> list[Number]:
                """Each row is written at the end of the list, and stays there if it belongs."""
                for variable, each in zip(rows, listed):
                    each.store(
                        [Coordinate(emit.integer(count))], emit.numeric(at.at[variable], "i32")
                    )
                own = at.value(key)
                later = (current < own).select(own.apply("min", following), following)
                return [own.equals(current).select(count + 1, count), later]

            start = [emit.literal(0, "i64"), emit.literal(_NO_KEY, "i32")]
            found, following = each_point(point, rows, note, start)
            count = emit.integer(found)
            ranges = {_LISTED: Range(NOUGHT, count)}
            emit.when(count, lambda: self._matrix(_ListedPoint(point, row), ranges))
            return [following]

        def turn(_: Int, current: Number) -> Sequence[Number]:
            return emit.when(emit.integer(current < _NO_KEY), matrix, [current])

        emit.loop(total + 1, turn, [emit.literal(-1, "i32")])
