"""A map whose `where` chooses alike for a whole row: each choice gets a loop of its own."""

from __future__ import annotations

from functools import partial

from presk.dialects.core.index_form import Call, Expr, Piece, Read, variables
from presk.passes.realize_to_kernel.loops import Ranges, each_element, each_point
from presk.passes.realize_to_kernel.places import Place
from presk.passes.realize_to_kernel.points import Point

_LONG_ROW, _DEPTH = 32, 2


def chooses_by_rows(piece: Piece) -> bool:
    along = piece.write[-1].variable if piece.write else None
    if along is None or (piece.domain[along].constant or _LONG_ROW) < _LONG_ROW:
        return False
    return piece.reduction is None and bool(_choice(piece.value, along))


def _choice(value: Expr, along: str) -> tuple[Expr, ...]:
    if not isinstance(value, Call) or value.function != "where":
        return ()
    return () if along in variables(value.arguments[0]) else value.arguments


def choose_by_rows(point: Point, piece: Piece, ranges: Ranges, target: Place, width: int) -> None:
    emit, along = point.around.emit, piece.write[-1].variable or ""

    def is_there(value: Expr) -> bool:
        if not isinstance(value, Read) or value.indices != piece.write:
            return False
        return point.around.place(value.source).pointer is target.pointer

    def row(value: Expr, depth: int, at: Point) -> None:
        if depth < _DEPTH and (choice := _choice(value, along)):
            holds = at.value(choice[0])
            for truth, chosen in zip((holds, holds ^ 1), choice[1:]):
                emit.when(emit.integer(truth), partial(row, chosen, depth + 1, at))
        elif not is_there(value):

            def element(here: Point) -> None:
                here.write(target, piece.write, here.value(value))

            each_element(at, {along: ranges[along]}, target, piece.write, width, element)

    outer = {variable: span for variable, span in ranges.items() if variable != along}
    each_point(point, outer, partial(row, piece.value, 0))
