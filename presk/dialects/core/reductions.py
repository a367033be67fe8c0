"""Ops that combine the elements along their consumed axes.

An optional last operand, a mask, is the *support*: only the terms where it holds take part, so
whatever stands behind it, a NaN included, cannot reach the result.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, opt_prop_def, prop_def, traits_def
from xdsl.utils.exceptions import VerifyException

from presk.dialects.core.base import TensorOp, Typing, distinct, without
from presk.dialects.core.index_form import Call, Expr, Literal, Piece, Reduction
from presk.dialects.core.indexing import verify_bound
from presk.dialects.core.meaning import Evaluation
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import DimAttr, TextAttr
from presk.numerics.pipeline import BLOCK
from presk.numerics.reals import Array

if TYPE_CHECKING:
    from presk.dialects.core.terms import Pullback, Term


class ReductionOp(TensorOp):
    REDUCER: ClassVar[str]
    TYPING: ClassVar = Typing(("real", "mask?"), "real", consumes=None)

    @property
    def support(self) -> SSAValue | None:
        given = self.TYPING.operands[len(self.operands) - 1] == "mask?"
        return self.operands[-1] if given else None

    def kept(self, at: Evaluation) -> Array:
        """Which terms of each row take part."""
        return True if self.support is None else at.rows(len(self.operands) - 1)

    def support_in(self, back: Pullback) -> Term | None:
        return None if self.support is None else back.operands[-1]

    def term(self) -> Expr:
        return self.read(0)

    def index_form(self) -> tuple[Piece, ...]:
        support = None if self.support is None else self.read(len(self.operands) - 1)
        over = self.domain(self.labels.consumed)
        return self.everywhere(self.term(), Reduction(self.REDUCER, over, support))


@irdl_op_definition
class SumOp(ReductionOp):
    """The sum over the consumed axes. With a mask, only of the terms that it keeps.

    With `block`, each row is added in the order of a whole tensor, by blocks of so many terms.
    """

    name = "core.sum"
    block = opt_prop_def(DimAttr)
    REDUCER: ClassVar = "sum"
    PARAMETERS: ClassVar = {"block": DimAttr}
    OPTIONAL: ClassVar = ("block",)

    def verify_shapes(self) -> None:
        if self.block is not None and self.block.data.constant != BLOCK:
            raise VerifyException(f"a block has {BLOCK} terms")

    def meaning(self, at: Evaluation) -> Array:
        return at.total(at.rows(0), self.kept(at))

    def adjoint(self, back: Pullback, operand: int) -> Term:
        return back.ct.within(self.support_in(back))

    def index_form(self) -> tuple[Piece, ...]:
        (piece,) = pieces = super().index_form()
        if "block" not in self.properties or piece.reduction is None:
            return pieces
        return (replace(piece, reduction=replace(piece.reduction, in_blocks=True)),)


class ExtremeOp(ReductionOp):
    def adjoint(self, back: Pullback, operand: int) -> Term:
        """Equal maxima share the cotangent."""
        support = self.support_in(back)
        winners = back.operands[0].call("eq", back.result).real()
        ties = back.op(SumOp, [winners, support], self.labels.result)
        return (winners * (back.ct / ties)).within(support)


@irdl_op_definition
class GreatestOp(ExtremeOp):
    """The largest element; −∞ of none, and NaN if one is."""

    name = "core.greatest"
    REDUCER: ClassVar = "greatest"

    def meaning(self, at: Evaluation) -> Array:
        r = at.reals
        return r.max.reduce(at.rows(0), -1, where=self.kept(at), initial=r.number(-math.inf))


@irdl_op_definition
class MaximumOp(ExtremeOp):
    """The largest element; −∞ of none. As in `argmax`, a NaN never wins."""

    name = "core.maximum"
    REDUCER: ClassVar = "max"

    def meaning(self, at: Evaluation) -> Array:
        r, rows = at.reals, at.rows(0)
        kept = self.kept(at) & r.eq(rows, rows)
        return r.max.reduce(rows, -1, where=kept, initial=r.number(-math.inf))


@irdl_op_definition
class AnyOp(ReductionOp):
    """Whether a mask holds anywhere along the consumed axes."""

    name = "core.any"
    REDUCER: ClassVar = "any"
    TYPING: ClassVar = Typing(("mask",), "mask", consumes=None)

    def meaning(self, at: Evaluation) -> Array:
        return at.rows(0).any(-1)


@irdl_op_definition
class ArgmaxOp(ReductionOp):
    """The index of the last maximum."""

    name = "core.argmax"
    REDUCER: ClassVar = "argmax"
    TYPING: ClassVar = Typing(("real", "mask?"), "idx", consumes=1)
    NEEDS_AN_ELEMENT: ClassVar = "`argmax`"

    def verify_shapes(self) -> None:
        verify_bound(self.tensor.bound, self.extents[self.labels.consumed])

    def meaning(self, at: Evaluation) -> Array:
        return at.reals.argmax(np.where(self.kept(at), at.rows(0), at.reals.number(math.nan)))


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

    def meaning(self, at: Evaluation) -> Array:
        factors, mask = self.labels.operands[:2], "".join(self.labels.operands[2:])
        if at.reals.can_multiply(*at.operands[:2]) and not all(without(mask, x) for x in factors):
            return self._as_matrices(at)
        kept, left = self.kept(at), at.rows(0)
        products = np.empty(left.shape, object)
        at.reals.mul(left, at.rows(1), out=products, where=kept)
        return at.total(products, kept)

    def _as_matrices(self, at: Evaluation) -> Array:
        (left, right, *mask), result = self.labels.operands, self.labels.result
        rows, columns, summed = without(result, right), without(result, left), self.labels.consumed
        batch = without(result, rows + columns)

        def matrices(n: int, *groups: str) -> Array:
            factor = at.operand(n, labels := "".join(groups))
            if mask and not without(mask[0], labels):
                factor = np.where(at.operand(2, labels), factor, at.reals.number(0))
            return factor.reshape(*map(at.count, groups))

        pairs = zip(matrices(0, batch, rows, summed), matrices(1, batch, summed, columns))
        products = np.array([at.reals.matmul(*pair) for pair in pairs], object)
        return at.arranged(products, batch + rows + columns)

    def adjoint(self, back: Pullback, operand: int) -> Term:
        own = back.operands[operand]
        other = back.operands[1 - operand]
        support = self.support_in(back)
        mask_labels = "" if support is None else support.labels
        summed = without(other.labels, own.labels)
        if not summed:
            return (back.ct * other).within(support)
        labels = without(distinct(own.labels + self.labels.result), summed)
        if without(mask_labels, summed) == mask_labels:
            return back.op(ContractOp, [back.ct, other], labels).within(support)
        return back.op(ContractOp, [back.ct, other, support], labels)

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

    def meaning(self, at: Evaluation) -> Array:
        if not at.operands[0].all():
            raise at.failure(self.message.data)
        return False

    def index_form(self) -> tuple[Piece, ...]:
        failed = Call("where", (self.read(0), Literal(False), Literal(True)))
        return self.everywhere(failed, Reduction("any", self.domain(self.labels.consumed)))


@irdl_op_definition
class MeanOp(TensorOp):
    """The mean over the consumed axes, which must not be empty."""

    name = "core.mean"
    TYPING: ClassVar = Typing(("real",), "real", consumes=None)
    NEEDS_AN_ELEMENT: ClassVar = "`mean`"

    def meaning(self, at: Evaluation) -> Array:
        return at.reals.div(at.total(at.rows(0)), at.reals.number(at.count(self.labels.consumed)))

    def adjoint(self, back: Pullback, operand: int) -> Term:
        return back.ct / back.count(self.labels.consumed)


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

    def meaning(self, at: Evaluation) -> Array:
        passive = without(self.labels.result, self.labels.produced)
        rows = at.rows(0, passive)
        kept = at.rows(1, passive) if len(self.operands) == 2 else np.ones(rows.shape, bool)
        if rows.size and not kept.any(-1).all():
            raise at.failure("a softmax row is fully masked")
        weights, _, totals = at.exponentials(rows, kept)
        at.reals.div(weights, totals, out=weights, where=kept)
        return at.arranged(weights, passive + self.labels.produced)

    def adjoint(self, back: Pullback, operand: int) -> Term:
        old, new = self.labels.consumed, self.labels.produced
        support = back.operands[1] if len(self.operands) == 2 else None
        y, ct = back.result.relabelled(new, old), back.ct.relabelled(new, old)
        mean = back.op(SumOp, [ct * y, support], without(y.labels, old))
        return (y * (ct - mean)).within(support)


@irdl_op_definition
class CrossEntropyOp(TensorOp):
    """−log softmax(z)[t] along the consumed axis: `"bv,b->b"`."""

    name = "core.cross_entropy"
    TYPING: ClassVar = Typing(("real", "idx"), "real", consumes=1)
    NEEDS_AN_ELEMENT: ClassVar = "`cross_entropy`"

    def verify_shapes(self) -> None:
        verify_bound(tensor_of(self.operands[1]).bound, self.extents[self.labels.consumed])

    def meaning(self, at: Evaluation) -> Array:
        _, top, totals = at.exponentials(at.rows(0))
        chosen = at.operand(0, **{self.labels.consumed: at.operand(1)})
        return at.reals.sub(at.reals.log(totals[..., 0]), at.reals.sub(chosen, top[..., 0]))

    def adjoint(self, back: Pullback, operand: int) -> Term:
        (logits, targets), classes = back.operands, self.labels.consumed
        one_hot = back.positions(classes).call("eq", targets).real()
        return back.ct * (logits.softmax(classes) - one_hot)
