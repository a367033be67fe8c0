"""A dropout's mask, with all eight draws of each block of the key's stream put to use."""

from __future__ import annotations

from presk.dialects.core.index_form import Call, Expr, Piece, Position
from presk.numerics import draws
from presk.numerics.draws import BLOCK_DRAWS
from presk.numerics.layouts import ROW_MAJOR
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import Ranges, each_element, each_point
from presk.passes.realize_to_kernel.places import Coordinate, Lanes, Place
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.transposes import transposed

_DRAWS = BLOCK_DRAWS**2
"""Of one round: a lane is a block."""


def _parts(piece: Piece) -> tuple[Expr, list[Position], Expr] | None:
    """Of a mask: its key; an index, then pairs of a length and an index; its rate."""
    match piece.value:
        case Call("dropout", (Call("uniform", (key, *places)), rate)):
            return key, [each for each in places if isinstance(each, Position)], rate
    return None


def is_mask(piece: Piece) -> bool:
    """Whether the piece is a mask whose rows are runs of the stream."""
    if (parts := _parts(piece)) is None or not parts[1]:
        return False
    last = parts[1][-1].index.variable
    return last is not None and piece.write[-1].variable == last


def draw_mask(point: Point, piece: Piece, ranges: Ranges, target: Place, width: int) -> None:
    """A row need not start a block, so its blocks are drawn into scratch first."""
    parts, emit, (*outer, variable) = _parts(piece), point.around.emit, ranges
    assert parts is not None
    key, along, (share, scale) = point.value(parts[0]), ranges[variable], point.dropout(parts[2])
    length = piece.domain[variable] + (BLOCK_DRAWS + _DRAWS)
    drawn, one = point.around.scratch(point.around.format, [length], ROW_MAJOR), Int.of(1)

    def draw(row: Point) -> None:
        start, place = row.moved({variable: along.start}), NOUGHT
        places = [start.coordinate(each.index).first for each in parts[1]]
        for size, index in zip([NOUGHT, *places[1::2]], places[::2]):
            place = place * size + index
        first = emit.quotient(place, BLOCK_DRAWS)
        skipped = place - first * BLOCK_DRAWS

        def blocks(number: Int) -> None:
            counters = emit.counting(BLOCK_DRAWS, "i64") + emit.numeric(
                first + number * BLOCK_DRAWS
            )
            kept = [each.select(scale, 0) for each in draws.are_below(key, counters, share)]
            for n, vector in enumerate(transposed(emit, kept)):
                at = Coordinate(number * _DRAWS + n * BLOCK_DRAWS, one)
                drawn.store([at], vector, Lanes(variable, BLOCK_DRAWS))

        def copy(at: Point) -> None:
            source = Coordinate(at.at[variable] - along.start + skipped, one)
            at.write(target, piece.write, drawn.load([source], at.lanes))

        emit.loop(emit.covering(skipped + along.count, _DRAWS), blocks)
        with emit.fence():
            each_element(row, {variable: along}, target, piece.write, width, copy)

    each_point(point, {v: ranges[v] for v in outer}, draw)
