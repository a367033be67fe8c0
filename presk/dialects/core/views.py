"""Ops that move elements and compute nothing."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from xdsl.irdl import irdl_op_definition, prop_def
from xdsl.utils.exceptions import VerifyException

from presk.dialects.core.base import TensorOp, Typing, distinct, without
from presk.dialects.core.index_form import Index, Piece
from presk.dialects.core.meaning import Evaluation
from presk.dialects.syntax import DimAttr
from presk.numerics.reals import Array
from presk.support.dims import ONE, ZERO, Dim

if TYPE_CHECKING:
    from presk.dialects.core.terms import Pullback, Term


@irdl_op_definition
class BroadcastOp(TensorOp):
    """Permutes axes, repeats along new ones, and reads the diagonal of a repeated label."""

    name = "core.broadcast"
    TYPING: ClassVar = Typing(("any",), "any", produces=None)

    def meaning(self, at: Evaluation) -> Array:
        return at.operand(0)

    def adjoint(self, back: Pullback, operand: int) -> Term:
        return back.ct

    def index_form(self) -> tuple[Piece, ...]:
        return self.everywhere(self.read(0))


@irdl_op_definition
class SliceOp(TensorOp):
    """A run of an axis from `start`; with no new label, the one position `start`."""

    name = "core.slice"
    start = prop_def(DimAttr)
    TYPING: ClassVar = Typing(("any",), "any", consumes=1, produces=None)
    PARAMETERS: ClassVar = {"start": DimAttr}

    def verify_shapes(self) -> None:
        if len(self.labels.produced) > 1:
            raise VerifyException("a slice has at most one new axis")

    def undefined_at(self, dims: Mapping[str, int]) -> str | None:
        start, length = self.start.data.evaluate(dims), self.extents[self.labels.consumed]
        size = length.evaluate(dims)
        if 0 <= start <= size - self._width.evaluate(dims):
            return None
        what = "a slice from" if self.labels.produced else "the index"
        written = start - size if start < 0 else start
        cause = f"{length} = {size}" if length.terms else size
        return f"{what} {written} is out of range for an axis of length {cause}"

    @property
    def _width(self) -> Dim:
        return self.extents.get(self.labels.produced, ONE)

    def meaning(self, at: Evaluation) -> Array:
        labels, start = self.labels, at.size(self.start.data)
        offsets = sum(at.coordinates(labels.produced, labels.result))
        return at.operand(0, **{labels.consumed: start + offsets})

    def adjoint(self, back: Pullback, operand: int) -> Term:
        whole, start = self.labels.consumed, self.start.data
        part = self.labels.produced or back.label(ONE)
        padded = back.ct.spread(distinct(self.labels.operands[0]).replace(whole, part))
        for gap, first in ((start, True), (self.extents[whole] - start - self._width, False)):
            if gap != ZERO:
                zeros = back.constant(0, padded.labels.replace(part, back.label(gap)))
                joined = back.label(back.axes[part].length + gap)
                parts = [zeros, padded] if first else [padded, zeros]
                padded, part = back.op(ConcatOp, parts, padded.labels.replace(part, joined)), joined
        return padded.relabelled(part, whole)

    def index_form(self) -> tuple[Piece, ...]:
        index = sum(self.at(self.labels.produced), Index()) + self.start.data
        return self.everywhere(self.read(0, **{self.labels.consumed: index}))


@irdl_op_definition
class ConcatOp(TensorOp):
    """The first operand, then the second: `"ai,aj->ak"`."""

    name = "core.concat"
    TYPING: ClassVar = Typing(("any", "any"), "any", consumes=2, produces=1)

    def verify_shapes(self) -> None:
        first, second, both = (self.extents[x] for x in self.labels.consumed + self.labels.produced)
        if first + second != both:
            raise VerifyException(f"{first} and {second} do not add up to {both}")

    def meaning(self, at: Evaluation) -> Array:
        result, joined = self.labels.result, self.labels.produced
        parts = [
            at.operand(n, result.replace(joined, x)) for n, x in enumerate(self.labels.consumed)
        ]
        return np.concatenate(parts, result.index(joined))

    def adjoint(self, back: Pullback, operand: int) -> Term:
        parts = self.labels.consumed
        labels = self.labels.result.replace(self.labels.produced, parts[operand])
        return back.op(SliceOp, [back.ct], labels, start=self.extents[parts[0]] * operand)

    def index_form(self) -> tuple[Piece, ...]:
        labels, pieces, start = self.labels, [], ZERO
        for operand, part in enumerate(labels.consumed):
            write = self.at(labels.result, **{labels.produced: self.at(part)[0] + start})
            domain = self.domain(labels.result.replace(labels.produced, part))
            pieces.append(Piece(domain, write, self.read(operand)))
            start += self.extents[part]
        return tuple(pieces)


@irdl_op_definition
class ReshapeOp(TensorOp):
    """Splits one axis into several, or merges several into one, row-major: `"am->ahd"`."""

    name = "core.reshape"
    TYPING: ClassVar = Typing(("any",), "any", consumes=None, produces=None)

    def verify_shapes(self) -> None:
        sides = self.labels.consumed, self.labels.produced
        if 1 not in map(len, sides):
            raise VerifyException("a reshape splits one axis or merges into one")
        try:
            old, new = (reduce(Dim.__mul__, (self.extents[x] for x in s), ONE) for s in sides)
        except ArithmeticError as error:
            raise VerifyException(str(error)) from None
        if old != new:
            raise VerifyException(f"{old} elements cannot become {new}")

    def meaning(self, at: Evaluation) -> Array:
        passive = without(self.labels.result, self.labels.produced)
        return at.arranged(at.rows(0, passive), passive + self.labels.produced)

    def adjoint(self, back: Pullback, operand: int) -> Term:
        return back.op(ReshapeOp, [back.ct], distinct(self.labels.operands[0]))

    def _flattened(self, labels: str) -> Index:
        index = Index()
        for label, part in zip(labels, self.at(labels)):
            index = index * self.extents[label] + part
        return index

    def index_form(self) -> tuple[Piece, ...]:
        # Looping over the finer axes, on whichever side they are, keeps every index affine.
        result, old, new = self.labels.result, self.labels.consumed, self.labels.produced
        if len(old) == 1:
            return self.everywhere(self.read(0, **{old: self._flattened(new)}))
        write = self.at(result, **{new: self._flattened(old)})
        return (Piece(self.domain(result.replace(new, old)), write, self.read(0)),)
