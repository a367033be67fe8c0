"""Writes only the slices in which a nest differs from the tensor whose memory it takes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from presk.analysis.overwriting import Patch
from presk.dialects.core.index_form import Index, Piece
from presk.numerics.layouts import ROW_MAJOR
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import Range, Ranges, each_element, whole_ranges
from presk.passes.realize_to_kernel.places import Place
from presk.passes.realize_to_kernel.points import Point
from presk.support.dims import ONE


def write_patches(
    point: Point, piece: Piece, patches: Sequence[Patch], target: Place, width: int, wait: bool
) -> None:
    """With `wait` all slices are computed before any is written, as a swap of two rows needs."""
    emit = point.around.emit
    whole = whole_ranges(point, piece.domain)

    def compute(place: Place, at: Point) -> None:
        at.write(place, piece.write, at.exact(piece.value))

    def copy(place: Place, at: Point) -> None:
        coordinates = at.coordinates(piece.write)
        target.store(coordinates, place.load(coordinates, at.lanes), at.lanes)

    def slices() -> None:
        waiting = list[tuple[Ranges, Place]]()
        for variable, index in patches:
            # The piece holds everywhere, so any slice will do for an index that is out of range.
            start = emit.least(point.coordinate(Index.of(index)).first, whole[variable].count - 1)
            start = emit.most(start, 0)
            ranges, place = whole | {variable: Range(start, Int.of(1))}, target
            if wait:
                axes = [each.variable for each in piece.write]
                shape = [piece.domain[v] if v and v != variable else ONE for v in axes]
                room = point.around.scratch(target.format, shape, ROW_MAJOR)
                origin = [start if v == variable else NOUGHT for v in axes]
                place = Place(emit, room.pointer, room.format, room.lengths, ROW_MAJOR, origin)
                waiting.append((ranges, place))
            each_element(point, ranges, place, piece.write, width, partial(compute, place))
        with emit.fence():
            for ranges, place in waiting:
                each_element(point, ranges, target, piece.write, width, partial(copy, place))

    emit.when(Int.product(whole[variable].count for variable in dict(patches)), slices)
