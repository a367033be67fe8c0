"""Lowers one nest, for one tile, by the kind of its index form."""

from __future__ import annotations

from functools import partial

from presk.analysis.nests import dots_rows, sums_columns
from presk.dialects.core.index_form import Index, Piece
from presk.dialects.core.types import Tensor
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.choices import choose_by_rows, chooses_by_rows
from presk.passes.realize_to_kernel.columns import reduce_columns
from presk.passes.realize_to_kernel.conversions import widened
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import (
    Range,
    Ranges,
    each_element,
    each_point,
    whole_ranges,
)
from presk.passes.realize_to_kernel.masks import draw_mask, is_mask
from presk.passes.realize_to_kernel.places import Place
from presk.passes.realize_to_kernel.points import Point
from presk.passes.realize_to_kernel.products.chains import contract_at
from presk.passes.realize_to_kernel.products.row_dots import ROWS, dot_rows
from presk.passes.realize_to_kernel.reductions import reduce_row
from presk.passes.realize_to_kernel.short_rows import has_short_rows, reduce_lanes
from presk.passes.realize_to_kernel.sums import Sums

_ROWS_IN_TURN = 4


def lower_piece(
    point: Point, piece: Piece, ranges: Ranges, result: Tensor, target: Place, width: int
) -> None:
    kind = piece.reduction and piece.reduction.kind
    if kind == "scatter":
        _scatter(point, piece, ranges, result, target, width)
    elif kind == "running":
        _running_sums(point, piece, ranges, target, width)
    elif is_mask(piece):
        draw_mask(point, piece, ranges, target, width)
    elif dots_rows(piece, point.around.pipeline):

        def dot(at: Point) -> None:
            at.write(target, piece.write, (dot_rows if at.lanes else contract_at)(at, piece))

        each_element(point, ranges, target, piece.write, min(width, ROWS), dot)
    elif result.kind == "real" and not point.around.pipeline.is_emulated and chooses_by_rows(piece):
        choose_by_rows(point, piece, ranges, target, width)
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


def _running_sums(point: Point, piece: Piece, ranges: Ranges, target: Place, width: int) -> None:
    """Where the sums run along rows, a few rows take turns, since each sum waits for the last."""
    emit, run = point.around.emit, partial(_running, piece, target)
    if not ranges or piece.write[-1].variable in ranges:
        each_element(point, ranges, target, piece.write, width, run)
        return
    *outer, (variable, span) = ranges.items()
    turns = emit.quotient(span.count, _ROWS_IN_TURN)
    rest = Range(span.start + turns * _ROWS_IN_TURN, span.count - turns * _ROWS_IN_TURN)

    def rows(at: Point) -> None:
        def together(n: Int) -> None:
            first = span.start + n * _ROWS_IN_TURN
            run(*(at.moved({variable: first + row}) for row in range(_ROWS_IN_TURN)))

        emit.loop(turns, together)
        each_point(at, {variable: rest}, run)

    each_point(point, dict(outer), rows)


def _running(piece: Piece, target: Place, *rows: Point) -> None:
    assert piece.reduction is not None
    point, over = rows[0], piece.reduction.over
    sums = Sums(point.around.emit, point.around.pipeline, point.live)

    def add(at: Point, *totals: Number) -> list[Number]:
        points = [row.moved({variable: at.at[variable] for variable in over}) for row in rows]
        terms = [sums.term(each.value(piece.value)) for each in points]
        added = list(map(sums.add, totals, terms))
        for each, total in zip(points, added):
            each.write(target, piece.write, sums.real(total))
        return added

    zero = sums.zero(point.lanes.width if point.lanes else 1)
    each_point(point, whole_ranges(point, piece.reduction.over), add, [zero] * len(rows))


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

    each_point(point, whole_ranges(point, piece.reduction.over), source)
