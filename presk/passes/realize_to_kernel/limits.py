"""Finds where a tile can stop early, because no support in its group reaches further."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

from xdsl.ir import SSAValue

from presk.analysis.forms import support_bounds
from presk.analysis.nests import Nest
from presk.dialects.core.index_form import (
    Call,
    Expr,
    Index,
    Piece,
    Position,
    Read,
    Substitution,
    variables,
    walk,
)
from presk.dialects.realize import QuantizeOp

Limits = dict[str, Index]
"""For variables of a nest, an end past which nothing is needed; in the variables of `tile_axis`."""


def tile_axis(number: int) -> str:
    return f"#{number}"


def _tile_end(nest: Nest, mask: Expr | None, variable: str) -> Index | None:
    end, tiled = support_bounds(mask, variable).end, nest.op.schedule.data.tiled
    if end is None or not variables(Position(end)) <= set(tiled):
        return None
    return Substitution({v: Index.of(tile_axis(n)) for n, v in enumerate(tiled)}).index(end)


def _own_limits(nest: Nest) -> Limits:
    reduction = nest.reduction
    if reduction is None or len(reduction.over) != 1:
        return {}
    (variable,) = reduction.over
    end = _tile_end(nest, reduction.support, variable)
    return {} if end is None else {variable: end}


@dataclass(frozen=True)
class Rest:
    """What a nest writes past its limit along `variable`, where its mask is known to be false."""

    variable: str
    end: Index
    piece: Piece


def _rest(nest: Nest) -> Rest | None:
    piece, variable = nest.pieces[0], nest.written[-1] if nest.written else None
    if nest.kind != "map" or len(nest.pieces) > 1 or isinstance(nest.op.root, QuantizeOp):
        return None
    if variable is None or variable in nest.op.schedule.data.tiled:
        return None
    masks = (
        x.arguments[0] for x in walk(piece.value) if isinstance(x, Call) and x.function == "where"
    )
    for mask in masks:
        if (end := _tile_end(nest, mask, variable)) and not _reads({variable: end}):
            return Rest(variable, end, replace(piece, value=_where_not(mask, piece.value)))
    return None


def _where_not(mask: Expr, value: Expr) -> Expr:
    @cache
    def chosen(expr: Expr) -> Expr:
        if not isinstance(expr, Call):
            return expr
        if expr.function == "where" and expr.arguments[0] == mask:
            return chosen(expr.arguments[2])
        return Call(expr.function, tuple(map(chosen, expr.arguments)))

    return chosen(value)


def find_limits(
    nests: Sequence[Nest], outputs: Collection[SSAValue]
) -> tuple[dict[Nest, Limits], dict[Nest, Rest]]:
    """An axis of a tensor that stays in the group is limited if all its readers agree on how.

    One that is needed whole may still be cheap past its own mask, as attention's weights are.
    """
    made = {nest.op.result for nest in nests}
    limits, rests = dict[Nest, Limits](), dict[Nest, Rest]()

    def limit(reader: Nest, read: Read, axis: int) -> Index | None:
        variable = read.indices[axis].variable or ""
        if (rest := rests.get(reader)) and rest.variable == variable and read in rest.piece.reads():
            return None
        return limits[reader].get(variable)

    for nest in reversed(nests):
        own, result = _own_limits(nest), nest.op.result
        limits[nest] = {} if any(read.source in made for read in _reads(own)) else own
        stays = result not in outputs and nest.kind != "scatter"
        for axis, variable in enumerate(nest.written if stays else ()):
            wanted = {limit(r, read, axis) for r in limits for read in r.reads_of(result)}
            end = wanted.pop() if len(wanted) == 1 else None
            if variable and end is not None and variable not in nest.op.schedule.data.tiled:
                limits[nest][variable] = end
        if not limits[nest] and (rest := _rest(nest)):
            limits[nest], rests[nest] = {rest.variable: rest.end}, rest
    return limits, rests


def _reads(limits: Limits) -> list[Read]:
    nodes = walk(*map(Position, limits.values()))
    return [node for node in nodes if isinstance(node, Read)]
