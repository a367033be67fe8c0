"""Index forms composed across ops."""

from __future__ import annotations

from collections.abc import Callable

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
from presk.support.dims import ONE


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


def support_end(support: Expr | None, variable: str) -> Index | None:
    """`end`, if the support is exactly `variable < end`, with `end` free of `variable`."""
    if not isinstance(support, Call) or support.function != "le":
        return None
    left, right = support.arguments
    if not isinstance(left, Position):
        return None
    end = Index.of(right) + left.index * -ONE + Index.of(variable) + ONE
    return None if variable in variables(Position(end)) else end
