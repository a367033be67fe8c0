"""Lowers one nest, for one tile, by the kind of its index form."""

from __future__ import annotations

from functools import partial

from presk.analysis.nests import dots_rows, sums_columns
from presk.dialects.core.index_form import Index, Piece
from presk.dialects.core.types import Tensor
from presk.numerics.layouts import STORAGE_BYTES
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.columns import reduce_columns
from presk.passes.realize_to_kernel.contraction import contract_at
from presk.passes.realize_to_kernel.conversions import widened
from presk.passes.realize_to_kernel.integers import NOUGHT
from presk.passes.realize_to_kernel.loops import Range, Ranges, each_element, each_point
from presk.passes.realize_to_kernel.masks import draw_mask, is_mask
from presk.passes.realize_to_kernel.places import Place
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.reductions import reduce_row, whole_ranges
from presk.passes.realize_to_kernel.row_dots import dot_rows
from presk.passes.realize_to_kernel.short_rows import has_short_rows, reduce_lanes
from presk.passes.realize_to_kernel.sums import Sums

_SQUARE_BYTES = 32
"""Of a row of a square that is transposed in registers."""


def lower_piece(
    point: Point, piece: Piece, ranges: Ranges, result: Tensor, target: Place, width: int
) -> None:
    kind = piece.reduction and piece.reduction.kind
    if kind == "scatter":
        _scatter(point, piece, ranges, result, target, width)
    elif kind == "running":
        each_element(point, ranges, target, piece.write, width, partial(_running, piece, target))
    elif is_mask(piece):
        draw_mask(point, piece, ranges, target, width)
    elif dots_rows(piece, point.around.pipeline):

        def dot(at: Point) -> None:
            at.write(target, piece.write, (dot_rows if at.lanes else contract_at)(at, piece))

        side = min(width, _SQUARE_BYTES // STORAGE_BYTES[point.around.format])
        each_element(point, ranges, target, piece.write, side, dot)
    elif kind in (None, "contract"):

        def element(at: Point) -> None:
            at.write(target, piece.write, contract_at(at, piece) if kind else at.exact(piece.value))

        each_element(
            point, ranges, target, piece.write, 1 if result.kind == "key" else width, element
        )
    elif has_short_rows(piece, point.around.pipeline):

        def row(at: Point) -> None:
            at.write(target, piece.write, reduce_lanes(at, piece))

        each_element(point, ranges, target, piece.write, width, row)
    elif sums_columns(piece, point.around.pipeline) and _lies_in_rows(target):
        reduce_columns(point, piece, ranges, target, width)
    else:
        each_point(point, ranges, lambda at: at.write(target, piece.write, reduce_row(at, piece)))


def _lies_in_rows(target: Place) -> bool:
    return not target.layout.panel and target.contiguous_axis() == len(target.lengths) - 1


def lower_check(point: Point, piece: Piece, flag: Place) -> None:
    """The flag stays set, since a loop may come here again."""
    failed = reduce_row(point, piece)
    point.around.emit.when(point.around.emit.integer(failed), lambda: flag.store([], failed))


def _running(piece: Piece, target: Place, point: Point) -> None:
    assert piece.reduction is not None
    sums = Sums(point.around.emit, point.around.pipeline, point.live)

    def add(at: Point, total: Number) -> list[Number]:
        total = sums.add(total, sums.term(at.value(piece.value)))
        at.write(target, piece.write, sums.real(total))
        return [total]

    zero = sums.zero(point.lanes.width if point.lanes else 1)
    each_point(point, whole_ranges(point, piece.reduction), add, [zero])


def _scatter(
    point: Point, piece: Piece, ranges: Ranges, result: Tensor, target: Place, width: int
) -> None:
    assert piece.reduction is not None
    emit = point.around.emit
    every, cleared = list(piece.write), dict(ranges)
    for axis, index in enumerate(piece.write):
        if index.variable not in piece.domain:
            every[axis] = Index.of(f"#{axis}")
            cleared[f"#{axis}"] = Range(NOUGHT, emit.dim(result.lengths[axis]))
    zero = emit.literal(0, point.around.format)
    each_element(point, cleared, target, every, width, lambda at: at.write(target, every, zero))

    def add(at: Point) -> None:
        with emit.fence():
            before: Number = target.load(at.coordinates(piece.write), at.lanes)
        sums = Sums(emit, at.around.pipeline, at.live)
        before = sums.term(widened(before, target.format, at.around.cpu))
        at.write(target, piece.write, sums.real(sums.add(before, sums.term(at.value(piece.value)))))

    def source(at: Point) -> None:
        each_element(at, ranges, target, piece.write, width, add)

    each_point(point, whole_ranges(point, piece.reduction), source)
