"""Short sums and maxima whose rows lie side by side in memory, as those of a pooling do.

A lane is a row of its own, and the terms are combined just as `reductions` would combine them.
"""

from __future__ import annotations

import itertools
import math

from presk.analysis.nests import SHORT_ROW, lane_axis
from presk.dialects.core.index_form import Piece
from presk.numerics.machine import Number
from presk.numerics.pipeline import Pipeline
from presk.passes.realize_to_kernel.integers import Int
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.reductions import LANES, MONOIDS

_KINDS = ("sum", "max", "greatest")


def has_short_rows(piece: Piece, pipeline: Pipeline) -> bool:
    reduction, last = piece.reduction, piece.write[-1].variable if piece.write else None
    if reduction is None or reduction.kind not in _KINDS or reduction.support or not last:
        return False
    lengths = [length.constant or 0 for length in reduction.over.values()]
    return (
        pipeline.is_plain
        and 0 < math.prod(lengths) <= SHORT_ROW
        and any(lane_axis(read.indices, last) == len(read.indices) - 1 for read in piece.reads())
    )


def reduce_lanes(point: Point, piece: Piece) -> Number:
    assert piece.reduction is not None
    over, monoid = piece.reduction.over, MONOIDS[piece.reduction.kind]
    unit, parts = point.around.emit.literal(monoid.unit, point.around.format), dict[int, Number]()
    for n, places in enumerate(itertools.product(*(range(int(x.offset)) for x in over.values()))):
        term = point.moved(dict(zip(over, map(Int.of, places)))).value(piece.value)
        parts[n % LANES] = monoid.combine(parts.get(n % LANES, unit), term)
    half = LANES
    while half := half // 2:
        for n in range(half, len(parts)):
            parts[n - half] = monoid.combine(parts[n - half], parts.pop(n))
    return parts[0]
