"""Ops that move elements and compute nothing."""

from __future__ import annotations

from functools import reduce
from typing import ClassVar

from xdsl.irdl import irdl_op_definition, prop_def
from xdsl.utils.exceptions import VerifyException

from presk.dialects.core.base import TensorOp, Typing
from presk.dialects.core.index_form import Index, Piece
from presk.dialects.syntax import DimAttr
from presk.support.dims import ONE, ZERO, Dim


@irdl_op_definition
class BroadcastOp(TensorOp):
    """Permutes axes, repeats along new ones, and reads the diagonal of a repeated label."""

    name = "core.broadcast"
    TYPING: ClassVar = Typing(("any",), "any", produces=None)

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
