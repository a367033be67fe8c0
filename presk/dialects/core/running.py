"""Running sums."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np
from xdsl.irdl import irdl_op_definition, prop_def
from xdsl.utils.exceptions import VerifyException

from presk.dialects.core.base import TensorOp, Typing, without
from presk.dialects.core.index_form import Piece, Reduction
from presk.dialects.core.meaning import Evaluation
from presk.dialects.syntax import DimAttr
from presk.numerics.reals import Array
from presk.support.dims import ONE, ZERO

if TYPE_CHECKING:
    from presk.dialects.core.terms import Pullback, Term


@irdl_op_definition
class RunningSumOp(TensorOp):
    """Each partial sum along the consumed axis, in order: `"bt->bs"`. A `step` of −1 goes back."""

    name = "core.running_sum"
    step = prop_def(DimAttr)
    TYPING: ClassVar = Typing(("real",), "real", consumes=1, produces=1)
    PARAMETERS: ClassVar = {"step": DimAttr}

    def verify_shapes(self) -> None:
        old, new = (self.extents[x] for x in self.labels.consumed + self.labels.produced)
        if old != new or self.step.data not in (ONE, -ONE):
            raise VerifyException("a running sum keeps the length of its axis, and steps by ±1")

    def meaning(self, at: Evaluation) -> Array:
        passive, step = without(self.labels.result, self.labels.produced), at.size(self.step.data)
        rows = np.array(at.rows(0, passive)[..., ::step], object)
        sums = at.reals.add.accumulate(rows, -1)[..., ::step]
        return at.arranged(sums, passive + self.labels.produced)

    def adjoint(self, back: Pullback, operand: int) -> Term:
        return back.op(RunningSumOp, [back.ct], self.labels.operands[0], step=-self.step.data)

    def index_form(self) -> tuple[Piece, ...]:
        old, new, result = self.labels.consumed, self.labels.produced, self.labels.result
        first = ZERO if self.step.data == ONE else self.extents[old] - 1
        place = self.at(old)[0] * self.step.data + first
        write, term = self.at(result, **{new: place}), self.read(0, **{old: place})
        running = Reduction("running", self.domain(old))
        return (Piece(self.domain(without(result, new)), write, term, running),)
