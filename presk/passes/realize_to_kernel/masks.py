"""A dropout's mask, with all eight draws of each block of the key's stream put to use."""

from __future__ import annotations

from functools import partial

from presk.dialects.core.index_form import Call, Piece, Position
from presk.numerics import draws
from presk.numerics.draws import BLOCK_DRAWS
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import Ranges, each_point
from presk.passes.realize_to_kernel.places import Lanes, Place
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.transposes import transposed

_DRAWS = BLOCK_DRAWS**2
"""Of one round: a lane is a block."""


def _positions(piece: Piece) -> list[Position]:
    """Those of a mask's draw: an index, then pairs of a length and an index."""
    match piece.value:
        case Call("dropout", (Call("uniform", (_, *places)), _)):
            return [each for each in places if isinstance(each, Position)]
    return []


def has_whole_blocks(piece: Piece, ranges: Ranges, target: Place) -> bool:
    """Whether the piece is a mask, and each of its rows in the tile starts and ends a block."""
    if not (places := _positions(piece)) or (last := places[-1].index.variable) is None:
        return False
    lengths = [target.emit.dim(place.index.offset) for place in places[-2:-1]]
    return (
        piece.write[-1].variable == last
        and target.contiguous_axis() == len(piece.write) - 1
        and all(n.is_multiple(BLOCK_DRAWS) for n in (*lengths, *vars(ranges[last]).values()))
    )


def draw_mask(point: Point, piece: Piece, ranges: Ranges, target: Place) -> None:
    assert isinstance(piece.value, Call)
    uniform, rate = piece.value.arguments
    assert isinstance(uniform, Call)
    emit, (*outer, variable) = point.around.emit, ranges
    key, along = point.value(uniform.arguments[0]), ranges[variable]
    share, scale = point.dropout(rate)

    def draw(row: Point, number: Int) -> None:
        first, place = along.start + number * _DRAWS, NOUGHT
        places = [row.moved({variable: first}).coordinate(p.index).first for p in _positions(piece)]
        for length, index in zip([NOUGHT, *places[1::2]], places[::2]):
            place = place * length + index
        counters = emit.numeric(emit.quotient(place, BLOCK_DRAWS))
        kept = draws.are_below(key, counters + emit.counting(BLOCK_DRAWS, "i64"), share)
        for n, vector in enumerate(transposed(emit, [each.select(scale, 0) for each in kept])):
            where = {**row.at, variable: first + n * BLOCK_DRAWS}
            at = Point(row.around, where, Lanes(variable, BLOCK_DRAWS))
            left = along.count - number * _DRAWS - n * BLOCK_DRAWS
            exists = Int.of(1) if along.count.is_multiple(_DRAWS) else left
            emit.when(exists, partial(at.write, target, piece.write, vector))

    def rounds(row: Point) -> None:
        emit.loop(emit.covering(along.count, _DRAWS), partial(draw, row))

    each_point(point, {v: ranges[v] for v in outer}, rounds)
