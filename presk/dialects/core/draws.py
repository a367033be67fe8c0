"""Ops that draw from a key. A key tensor has rank 0."""

from __future__ import annotations

from typing import ClassVar

from xdsl.irdl import irdl_op_definition, prop_def

from presk.dialects.core.base import TensorOp, Typing
from presk.dialects.core.index_form import Call, Expr, Index, Piece, Position, Reduction
from presk.dialects.core.indexing import verify_bound
from presk.dialects.syntax import DimAttr


def _uniform(op: TensorOp) -> Expr:
    """The draw of each element of the result: of the key, an index, then lengths and indices."""
    labels = "".join(x for x in op.labels.result if x not in op.labels.operands[0])
    place: list[Expr] = []
    for label, index in zip(labels, op.at(labels)):
        place += [Position(Index((), op.extents[label])), Position(index)]
    return Call("uniform", (op.read(0), *place[1:]))


@irdl_op_definition
class SplitKeyOp(TensorOp):
    """`split(key, part)`."""

    name = "core.split_key"
    part = prop_def(DimAttr)
    TYPING: ClassVar = Typing(("key",), "key")
    PARAMETERS: ClassVar = {"part": DimAttr}

    def index_form(self) -> tuple[Piece, ...]:
        part = Position(Index((), self.part.data))
        return self.everywhere(Call("split_key", (self.read(0), part)))


@irdl_op_definition
class DropoutMaskOp(TensorOp):
    """Of a key and a scalar rate r: row-major, `1/(1 − r)` if `uniform() < 1 − r`, else 0."""

    name = "core.dropout_mask"
    TYPING: ClassVar = Typing(("key", "real"), "real", produces=None)

    def index_form(self) -> tuple[Piece, ...]:
        return self.everywhere(Call("dropout", (_uniform(self), self.read(1))))


@irdl_op_definition
class SampleOp(TensorOp):
    """A draw from the softmax of each row, one uniform a row in row-major order: `",bv->b"`."""

    name = "core.sample"
    TYPING: ClassVar = Typing(("key", "real"), "idx", consumes=1)

    def verify_shapes(self) -> None:
        verify_bound(self.tensor.bound, self.extents[self.labels.consumed])

    def index_form(self) -> tuple[Piece, ...]:
        draw = Reduction("draw", self.domain(self.labels.consumed), seed=_uniform(self))
        return self.everywhere(self.read(1), draw)
