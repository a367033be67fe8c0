"""Ops that combine the elements along their consumed axes.

An optional last operand, a mask, is the *support*: only the terms where it holds take part, so
whatever stands behind it, a NaN included, cannot reach the result.
"""

from __future__ import annotations

from typing import ClassVar

from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, prop_def, traits_def
from xdsl.utils.exceptions import VerifyException

from presk.dialects.core.base import TensorOp, Typing
from presk.dialects.core.index_form import Call, Expr, Literal, Piece, Reduction
from presk.dialects.core.indexing import verify_bound
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import TextAttr


class ReductionOp(TensorOp):
    REDUCER: ClassVar[str]
    TYPING: ClassVar = Typing(("real", "mask?"), "real", consumes=None)

    @property
    def support(self) -> SSAValue | None:
        given = self.TYPING.operands[len(self.operands) - 1] == "mask?"
        return self.operands[-1] if given else None

    def term(self) -> Expr:
        return self.read(0)

    def index_form(self) -> tuple[Piece, ...]:
        support = None if self.support is None else self.read(len(self.operands) - 1)
        over = self.domain(self.labels.consumed)
        return self.everywhere(self.term(), Reduction(self.REDUCER, over, support))


@irdl_op_definition
class SumOp(ReductionOp):
    name = "core.sum"
    REDUCER: ClassVar = "sum"


@irdl_op_definition
class MaximumOp(ReductionOp):
    """The largest element; −∞ of none."""

    name = "core.maximum"
    REDUCER: ClassVar = "max"


@irdl_op_definition
class AnyOp(ReductionOp):
    name = "core.any"
    REDUCER: ClassVar = "any"
    TYPING: ClassVar = Typing(("mask",), "mask", consumes=None)


@irdl_op_definition
class ArgmaxOp(ReductionOp):
    """The index of the last maximum."""

    name = "core.argmax"
    REDUCER: ClassVar = "argmax"
    TYPING: ClassVar = Typing(("real",), "idx", consumes=1)

    def verify_shapes(self) -> None:
        verify_bound(self.tensor.bound, self.extents[self.labels.consumed])


@irdl_op_definition
class ContractOp(ReductionOp):
    """The sum of products over the consumed axes, which both factors have: every `·` and `ein`."""

    name = "core.contract"
    REDUCER: ClassVar = "contract"
    TYPING: ClassVar = Typing(("real", "real", "mask?"), "real", consumes=None)

    def verify_shapes(self) -> None:
        for label in self.labels.consumed:
            if any(label not in labels for labels in self.labels.operands[:2]):
                raise VerifyException(f'both factors must have the summed label "{label}"')

    def term(self) -> Expr:
        return Call("mul", (self.read(0), self.read(1)))


@irdl_op_definition
class CheckOp(TensorOp):
    """Fails the run with `message` (E7001) unless the mask holds everywhere."""

    name = "core.check"
    message = prop_def(TextAttr)
    TYPING: ClassVar = Typing(("mask",), "mask", consumes=None)
    PARAMETERS: ClassVar = {"message": TextAttr}
    traits = traits_def()

    def verify_shapes(self) -> None:
        if self.tensor.rank:
            raise VerifyException("a check gives one truth value: whether it failed")

    def index_form(self) -> tuple[Piece, ...]:
        failed = Call("where", (self.read(0), Literal(False), Literal(True)))
        return self.everywhere(failed, Reduction("any", self.domain(self.labels.consumed)))


@irdl_op_definition
class MeanOp(TensorOp):
    name = "core.mean"
    TYPING: ClassVar = Typing(("real",), "real", consumes=None)


@irdl_op_definition
class SoftmaxOp(TensorOp):
    """Along the consumed axis, which the result has under a new label: `"abs,bs->abt"`.

    Exactly 0 outside the optional mask. A row with nothing kept is the error E7001.
    """

    name = "core.softmax"
    TYPING: ClassVar = Typing(("real", "mask?"), "real", consumes=1, produces=1)

    def verify_shapes(self) -> None:
        labels = self.labels
        if labels.result.replace(labels.produced, labels.consumed) != labels.operands[0]:
            raise VerifyException("a softmax keeps the order of its axes")
        if self.extents[labels.consumed] != self.extents[labels.produced]:
            raise VerifyException("a softmax keeps the length of its axis")


@irdl_op_definition
class CrossEntropyOp(TensorOp):
    """−log softmax(z)[t] along the consumed axis: `"bv,b->b"`."""

    name = "core.cross_entropy"
    TYPING: ClassVar = Typing(("real", "idx"), "real", consumes=1)

    def verify_shapes(self) -> None:
        verify_bound(tensor_of(self.operands[1]).bound, self.extents[self.labels.consumed])
