"""Sliding windows and padding. A convolution is a contraction that reads a window."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from xdsl.irdl import irdl_op_definition, prop_def
from xdsl.utils.exceptions import VerifyException

from presk.dialects.core.base import TensorOp, Typing, distinct
from presk.dialects.core.index_form import Call, Index, Literal, Piece, Position
from presk.dialects.core.indexing import ScatterOp
from presk.dialects.core.meaning import Evaluation
from presk.dialects.core.views import SliceOp
from presk.dialects.syntax import DimAttr
from presk.numerics.reals import Array
from presk.support.dims import ZERO, Dim

if TYPE_CHECKING:
    from presk.dialects.core.terms import Pullback, Term


@irdl_op_definition
class WindowOp(TensorOp):
    """`"ah->aok"`: element k of window o is element `o·stride + k·dilation` of the axis."""

    name = "core.window"
    stride = prop_def(DimAttr)
    dilation = prop_def(DimAttr)
    TYPING: ClassVar = Typing(("any",), "any", consumes=1, produces=2)
    PARAMETERS: ClassVar = {"stride": DimAttr, "dilation": DimAttr}

    def verify_shapes(self) -> None:
        for step in (self.stride.data, self.dilation.data):
            if step.constant is not None and step.constant < 1:
                raise VerifyException(f"a window cannot step by {step}")

    def undefined_at(self, dims: Mapping[str, int]) -> str | None:
        count, size, length = (
            self.extents[x].evaluate(dims) for x in self.labels.produced + self.labels.consumed
        )
        stride, dilation = self.stride.data.evaluate(dims), self.dilation.data.evaluate(dims)
        if count and size and (count - 1) * stride + (size - 1) * dilation >= length:
            return f"{count} windows of {size} do not fit an axis of length {length}"
        return None

    def meaning(self, at: Evaluation) -> Array:
        window, element = at.coordinates(self.labels.produced, self.labels.result)
        # A step past the axis is never taken, and may not fit an index.
        axis, steps = self.labels.consumed, (self.stride.data, self.dilation.data)
        stride, dilation = (min(at.size(step), at.count(axis)) for step in steps)
        return at.operand(0, **{axis: window * stride + element * dilation})

    def adjoint(self, back: Pullback, operand: int) -> Term:
        steps = {"stride": self.stride.data, "dilation": self.dilation.data}
        places = back.op(
            WindowOp, [back.positions(self.labels.consumed)], self.labels.produced, **steps
        )
        return back.op(ScatterOp, [back.ct, places], distinct(self.labels.operands[0]))

    def index_form(self) -> tuple[Piece, ...]:
        window, element = self.at(self.labels.produced)
        place = window * self.stride.data + element * self.dilation.data
        return self.everywhere(self.read(0, **{self.labels.consumed: place}))


@irdl_op_definition
class PadOp(TensorOp):
    """`"ah->ag"`: `before` zeros, the operand, and zeros to the end of the new axis."""

    name = "core.pad"
    before = prop_def(DimAttr)
    TYPING: ClassVar = Typing(("real",), "real", consumes=1, produces=1)
    PARAMETERS: ClassVar = {"before": DimAttr}

    @property
    def length(self) -> Dim:
        return self.extents[self.labels.consumed]

    @property
    def after(self) -> Dim:
        return self.extents[self.labels.produced] - self.length - self.before.data

    def verify_shapes(self) -> None:
        for margin in (self.before.data, self.after):
            if margin.constant is not None and margin.constant < 0:
                raise VerifyException(f"an axis cannot be padded by {margin}")

    def meaning(self, at: Evaluation) -> Array:
        result, padded = self.labels.result, self.labels.produced
        inner = at.operand(0, result.replace(padded, self.labels.consumed))
        whole = np.full(at.shape(result), at.reals.number(0), object)
        start = at.size(self.before.data)
        kept = slice(start, start + at.size(self.length))
        whole[tuple(kept if label == padded else slice(None) for label in result)] = inner
        return whole

    def adjoint(self, back: Pullback, operand: int) -> Term:
        labels = self.labels.result.replace(self.labels.produced, self.labels.consumed)
        return back.op(SliceOp, [back.ct], labels, start=self.before.data)

    def index_form(self) -> tuple[Piece, ...]:
        """It reads the nearest element. Where there may be none, `core-decompose` steps in."""
        place = Position(self.at(self.labels.produced)[0] + -self.before.data)
        if self.before.data == self.after == ZERO:
            return self.everywhere(self.read(0, **{self.labels.consumed: place.index}))
        nearest = Call("clamp", (place, Position(Index((), self.length))))
        element = self.read(0, **{self.labels.consumed: Index.of(nearest)})
        inside = Call("eq", (place, nearest))
        return self.everywhere(Call("where", (inside, element, Literal(Fraction(0)))))
