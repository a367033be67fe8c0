"""Index forms composed across ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xdsl.ir import SSAValue

from presk.dialects.core.base import TensorOp
from presk.dialects.core.index_form import (
    Call,
    Expr,
    Index,
    Piece,
    Position,
    Read,
    Substitution,
    inline,
    variables,
)
from presk.dialects.core.types import tensor_of
from presk.support.dims import ONE, Dim


def pointwise_form(op: TensorOp) -> Piece | None:
    """The op's one piece, if a reader can compute its elements in place of reading them."""
    pieces = op.index_form()
    return pieces[0] if len(pieces) == 1 and pieces[0].is_pointwise else None


def compose(op: TensorOp, see_through: Callable[[TensorOp], bool]) -> tuple[Piece, ...]:
    """The form of `op`, with the pointwise producers that `see_through` accepts inlined."""
    resolved: dict[Read, Expr] = {}

    def resolve(read: Read) -> Expr:
        if read not in resolved:
            producer = read.source.owner
            wanted = isinstance(producer, TensorOp) and see_through(producer)
            piece = pointwise_form(producer) if isinstance(producer, TensorOp) and wanted else None
            resolved[read] = read if piece is None else inline(piece, read, resolve)
        return resolved[read]

    return tuple(Substitution({}, resolve).piece(piece) for piece in op.index_form())


def is_structural(value: SSAValue) -> bool:
    """Indices and masks: what decides where an op reads, rather than what it computes."""
    return tensor_of(value).kind in ("idx", "mask")


class Bounds(NamedTuple):
    """A support holds only from `start` to below `end`; if it `is_exact`, everywhere there."""

    start: Index | None
    end: Index | None
    is_exact: bool


def _conjuncts(mask: Expr) -> list[Expr]:
    if isinstance(mask, Call) and mask.function == "and":
        return [part for each in mask.arguments for part in _conjuncts(each)]
    return [mask]


def support_bounds(support: Expr | None, variable: str) -> Bounds:
    """Neither bound depends on `variable`."""
    starts, ends, own = list[Index](), list[Index](), Index.of(variable)
    parts = [] if support is None else _conjuncts(support)
    for part in parts:
        if isinstance(part, Call) and part.function in ("le", "lt"):
            left, right = map(Index.of, part.arguments)
            slack = right + left * -ONE + Dim.of(-(part.function == "lt"))
            for found, bound in ((starts, own + slack * -ONE), (ends, own + slack + ONE)):
                if variable not in variables(Position(bound)):
                    found.append(bound)
    is_exact = len(parts) == bool(starts) + bool(ends)
    return Bounds(next(iter(starts), None), next(iter(ends), None), is_exact)


def unwrapped(index: Index) -> Index:
    """What a ring's index is before it wraps around; any other index as it is."""
    match index.terms:
        case ((Call("wrap", (inner, _)), coefficient),) if coefficient == ONE:
            return Index.of(inner) + index.offset
    return index
