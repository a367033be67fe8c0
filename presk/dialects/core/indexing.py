"""Ops that make indices, or read and write where indices say."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np
from xdsl.ir import Block
from xdsl.irdl import irdl_op_definition, prop_def
from xdsl.utils.exceptions import VerifyException

from presk.dialects.core.base import TensorOp, Typing, distinct, without
from presk.dialects.core.index_form import Call, Index, Piece, Position, Reduction
from presk.dialects.core.meaning import Evaluation
from presk.dialects.core.structure import FoldOp
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import DimAttr
from presk.numerics.reals import Array
from presk.support.dims import Dim

if TYPE_CHECKING:
    from presk.dialects.core.terms import Pullback, Term


def verify_bound(bound: Dim, length: Dim) -> None:
    if bound != length:
        raise VerifyException(f"indices below {bound} do not address an axis of {length}")


@irdl_op_definition
class PositionsOp(TensorOp):
    """0, 1, 2, … along the one axis."""

    name = "core.positions"
    TYPING: ClassVar = Typing((), "idx", produces=1)

    def verify_shapes(self) -> None:
        verify_bound(self.tensor.bound, self.tensor.lengths[0])

    def meaning(self, at: Evaluation) -> Array:
        return np.arange(at.size(self.tensor.bound))

    def index_form(self) -> tuple[Piece, ...]:
        return self.everywhere(Position(self.at(self.labels.result)[0]))


@irdl_op_definition
class ShiftOp(TensorOp):
    """Each index plus `by`, clamped into the result's bound."""

    name = "core.shift"
    by = prop_def(DimAttr)
    TYPING: ClassVar = Typing(("idx",), "idx")
    PARAMETERS: ClassVar = {"by": DimAttr}

    def meaning(self, at: Evaluation) -> Array:
        by, last = at.size(self.by.data), at.size(self.tensor.bound) - 1
        if last >= 2**63:
            raise at.failure("these indices go past the limit of 2^63")
        return np.clip(at.operand(0) + by, 0, last)

    def index_form(self) -> tuple[Piece, ...]:
        shifted = Position(Index.of(self.read(0)) + self.by.data)
        by, room = self.by.data, self.tensor.bound - tensor_of(self.operands[0]).bound
        if by == room and (by.constant or 0) > 0:
            return self.everywhere(shifted)
        return self.everywhere(Call("clamp", (shifted, Position(Index((), self.tensor.bound)))))


@irdl_op_definition
class WrapOp(TensorOp):
    """Each index modulo the result's bound: its place in a ring."""

    name = "core.wrap"
    TYPING: ClassVar = Typing(("idx",), "idx")

    def verify_shapes(self) -> None:
        if not self.tensor.bound.constant:
            raise VerifyException("a ring has a constant length")

    def meaning(self, at: Evaluation) -> Array:
        return at.operand(0) % at.size(self.tensor.bound)

    def index_form(self) -> tuple[Piece, ...]:
        return self.everywhere(Call("wrap", (self.read(0), Position(Index((), self.tensor.bound)))))


@irdl_op_definition
class BlockRangeOp(TensorOp):
    """Along the new axis, the indices from the multiple of `block` at or before each one."""

    name = "core.block_range"
    block = prop_def(DimAttr)
    TYPING: ClassVar = Typing(("idx",), "idx", produces=1)
    PARAMETERS: ClassVar = {"block": DimAttr}

    def verify_shapes(self) -> None:
        least = tensor_of(self.operands[0]).bound + self.extents[self.labels.produced]
        if not self.block.data.constant or self.tensor.bound != least:
            raise VerifyException(f"the blocks have a constant length, and the bound is {least}")

    def meaning(self, at: Evaluation) -> Array:
        (offsets,) = at.coordinates(self.labels.produced, self.labels.result)
        return at.operand(0) - at.operand(0) % at.size(self.block.data) + offsets

    def index_form(self) -> tuple[Piece, ...]:
        number = Call("quotient", (self.read(0), Position(Index((), self.block.data))))
        (offset,) = self.at(self.labels.produced)
        return self.everywhere(Position(Index.of(number) * self.block.data + offset))


@irdl_op_definition
class GatherOp(TensorOp):
    """Reads a table's consumed axis at the given indices: `"vd,bt->btd"`, `"bv,b->b"`."""

    name = "core.gather"
    TYPING: ClassVar = Typing(("any", "idx"), "any", consumes=1)
    NEEDS_AN_ELEMENT: ClassVar = "`embed` or `gather`"

    def verify_shapes(self) -> None:
        verify_bound(tensor_of(self.operands[1]).bound, self.extents[self.labels.consumed])

    def meaning(self, at: Evaluation) -> Array:
        return at.operand(0, **{self.labels.consumed: at.operand(1)})

    def adjoint(self, back: Pullback, operand: int) -> Term:
        return back.op(ScatterOp, [back.ct, back.operands[1]], distinct(self.labels.operands[0]))

    def index_form(self) -> tuple[Piece, ...]:
        return self.everywhere(self.read(0, **{self.labels.consumed: Index.of(self.read(1))}))


@irdl_op_definition
class ScatterOp(TensorOp):
    """Adds values, in order, into zeros at the given indices of a new axis: `"btd,bt->vd"`."""

    name = "core.scatter"
    TYPING: ClassVar = Typing(("real", "idx"), "real", consumes=None, produces=1)

    def verify_shapes(self) -> None:
        verify_bound(tensor_of(self.operands[1]).bound, self.extents[self.labels.produced])

    def meaning(self, at: Evaluation) -> Array:
        labels = self.labels
        sources = without(labels.labels, labels.produced)
        places = at.coordinates(labels.result, sources, **{labels.produced: at.operand(1, sources)})
        totals = np.full(at.shape(labels.result), at.reals.number(0), object)
        at.reals.add.at(totals, places, at.operand(0, sources))
        return totals

    def adjoint(self, back: Pullback, operand: int) -> Term:
        sources = without(self.labels.labels, self.labels.produced)
        return back.op(GatherOp, [back.ct, back.operands[1]], sources)

    def index_form(self) -> tuple[Piece, ...]:
        labels = self.labels
        write = self.at(labels.result, **{labels.produced: Index.of(self.read(1))})
        domain = self.domain(labels.result.replace(labels.produced, ""))
        scatter = Reduction("scatter", self.domain(labels.consumed))
        return (Piece(domain, write, self.read(0), scatter),)


@irdl_op_definition
class RememberOp(TensorOp):
    """The state with each row's values at that row's slot and position: `"spd,rd,r,r->spd"`.

    The update happens in place. So the old state has no other reader; or it is a fold's carried
    value, and the same turn reads only other elements of it.
    """

    name = "core.remember"
    TYPING: ClassVar = Typing(("any", "any", "idx", "idx"), "any", consumes=None)

    def verify_shapes(self) -> None:
        for indices, length in zip(self.operands[2:], self.tensor.lengths):
            verify_bound(tensor_of(indices).bound, length)
        old = self.operands[0]
        fold = old.owner.parent_op() if isinstance(old.owner, Block) else None
        if not old.has_one_use() and not (isinstance(fold, FoldOp) and old in fold.carries):
            raise VerifyException("the old state must have no other reader")

    def meaning(self, at: Evaluation) -> Array:
        result, rows = self.labels.result, self.labels.operands[1]
        places = {result[0]: at.operand(2, rows), result[1]: at.operand(3, rows)}
        state = np.array(at.operand(0))
        state[(*at.coordinates(result, rows, **places), ...)] = at.operands[1]
        return state

    def index_form(self) -> tuple[Piece, ...]:
        slot, position = self.labels.result[:2]
        places = {slot: Index.of(self.read(2)), position: Index.of(self.read(3))}
        write = self.at(self.labels.result, **places)
        return (Piece(self.domain(self.labels.operands[1]), write, self.read(1)),)
