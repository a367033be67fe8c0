from typing import Any, ClassVar

from xdsl.irdl import irdl_op_definition

from presk.plugin import Call, Evaluation, Op, Piece, Pullback, Reduction, Term


@irdl_op_definition
class DistanceOp(Op):
    """The squared distance from each row of the first operand to each row of the second."""

    name = "example.distance"
    BUILTIN: ClassVar = "distance"
    SHAPES: ClassVar = "...k,nk->...n"

    def meaning(self, at: Evaluation) -> Any:
        gaps = at.reals.sub(at.rows(0), at.rows(1))
        return at.total(at.reals.mul(gaps, gaps))

    def adjoint(self, back: Pullback, operand: int) -> Term:
        own, other = back.operands[operand], back.operands[1 - operand]
        return 2 * back.ct * (own - other)

    def index_form(self) -> tuple[Piece, ...]:
        gap = Call("sub", (self.read(0), self.read(1)))
        total = Reduction("sum", self.domain(self.labels.consumed))
        return self.everywhere(Call("mul", (gap, gap)), total)
