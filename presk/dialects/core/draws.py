"""Ops that draw from a key. The key that they read has rank 0."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def
from xdsl.utils.exceptions import VerifyException

from presk.dialects.core.base import TensorOp, Typing
from presk.dialects.core.index_form import Call, Expr, Index, Piece, Position, Reduction
from presk.dialects.core.indexing import verify_bound
from presk.dialects.core.meaning import Evaluation
from presk.dialects.syntax import DimAttr, TextAttr
from presk.numerics.reals import Array
from presk.support import keys
from presk.support.dims import ZERO, Dim

if TYPE_CHECKING:
    from presk.dialects.core.terms import Pullback

BAD_RATE = "a dropout rate must be at least 0 and below 1"


def _verify_key(op: TensorOp) -> None:
    if op.labels.operands[0]:
        raise VerifyException(f"{op.name} takes one key")


def _place(op: TensorOp, label: str) -> tuple[Dim, Dim]:
    """Where the result starts along an axis of the tensor that is drawn, and that one's length."""
    if isinstance(op, DropoutMaskOp) and op.along and op.first and op.of and op.along.data == label:
        return op.first.data, op.of.data
    return ZERO, op.extents[label]


def _uniforms(op: TensorOp, at: Evaluation) -> Array:
    labels = op.labels.result
    places = [tuple(map(at.size, _place(op, label))) for label in labels]
    shape = tuple(length for _, length in places)
    part = tuple(slice(first, first + n) for (first, _), n in zip(places, at.shape(labels)))
    return keys.uniforms(at.operands[0].item(), math.prod(shape)).reshape(shape)[(*part, ...)]


def _uniform(op: TensorOp) -> Expr:
    """The draw of each element of the result: of the key, an index, then lengths and indices."""
    labels = op.labels.result
    place: list[Expr] = []
    for label, index in zip(labels, op.at(labels)):
        first, length = _place(op, label)
        place += [Position(Index((), length)), Position(index + first)]
    return Call("uniform", (op.read(0), *place[1:]))


@irdl_op_definition
class SplitKeyOp(TensorOp):
    """`split(key, part)`."""

    name = "core.split_key"
    part = prop_def(DimAttr)
    TYPING: ClassVar = Typing(("key",), "key")
    PARAMETERS: ClassVar = {"part": DimAttr}

    def verify_shapes(self) -> None:
        _verify_key(self)

    def meaning(self, at: Evaluation) -> Array:
        return keys.split(at.operands[0].item(), at.size(self.part.data))

    def index_form(self) -> tuple[Piece, ...]:
        part = Position(Index((), self.part.data))
        return self.everywhere(Call("split_key", (self.read(0), part)))


@irdl_op_definition
class DropoutMaskOp(TensorOp):
    """Of a key and a scalar rate r: row-major, `1/(1 − r)` if `uniform() < 1 − r`, else 0.

    It may be a part of a larger mask: `along` a label, from the index `first` `of` a length.
    """

    name = "core.dropout_mask"
    along = opt_prop_def(TextAttr)
    first = opt_prop_def(DimAttr)
    of = opt_prop_def(DimAttr)
    PARAMETERS: ClassVar = {"along": TextAttr, "first": DimAttr, "of": DimAttr}
    OPTIONAL: ClassVar = tuple(PARAMETERS)
    TYPING: ClassVar = Typing(("key", "real"), "real", produces=None)

    def verify_shapes(self) -> None:
        if any(self.labels.operands):
            raise VerifyException("a dropout mask takes one key and one rate")

    def meaning(self, at: Evaluation) -> Array:
        rate = at.reals.binary64(at.operands[1].item())
        if not 0 <= rate < 1:
            raise at.failure(f"{BAD_RATE}, not {rate}")
        return at.reals.numbers(np.where(_uniforms(self, at) < 1 - rate, 1 / (1 - rate), 0.0))

    def adjoint(self, back: Pullback, operand: int) -> None:
        """The language gives the rate no derivative."""

    def index_form(self) -> tuple[Piece, ...]:
        return self.everywhere(Call("dropout", (_uniform(self), self.read(1))))


@irdl_op_definition
class SampleOp(TensorOp):
    """A draw from the softmax of each row, one uniform a row in row-major order: `",bv->b"`."""

    name = "core.sample"
    TYPING: ClassVar = Typing(("key", "real"), "idx", consumes=1)
    NEEDS_AN_ELEMENT: ClassVar = "`sample`"

    def verify_shapes(self) -> None:
        _verify_key(self)
        verify_bound(self.tensor.bound, self.extents[self.labels.consumed])

    def meaning(self, at: Evaluation) -> Array:
        r = at.reals
        powers, _, totals = at.exponentials(at.rows(1))
        shares = r.add.accumulate(r.div(powers, totals), -1)[..., :-1]
        passed = r.lt(r.numbers(_uniforms(self, at)[..., None]), shares)
        return np.count_nonzero(~passed, -1)

    def index_form(self) -> tuple[Piece, ...]:
        draw = Reduction("draw", self.domain(self.labels.consumed), seed=_uniform(self))
        return self.everywhere(self.read(1), draw)
