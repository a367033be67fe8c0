"""Builds Core ops in a block, working out their result types and giving each an origin."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeVar

from xdsl.ir import Block, Operation, SSAValue

from presk.dialects.core.base import LABELS, Subscripts, TensorOp
from presk.dialects.core.elementwise import ConstantOp, MapOp
from presk.dialects.core.types import PREFIX, SCALAR, Axis, Tensor, tensor_of
from presk.dialects.syntax import origin_of
from presk.numerics.scalars import SCALARS
from presk.support.spans import Origin, Span

OpT = TypeVar("OpT", bound=Operation)


def labels_of(tensor: Tensor) -> str:
    """The default labels of a shape: `abc`, or `.ab` if it is open."""
    if tensor.axes[:1] == (PREFIX,):
        return "." + LABELS[: tensor.rank - 1]
    return LABELS[: tensor.rank]


def result_axes(
    inputs: Sequence[SSAValue], subscripts: Subscripts, new: Mapping[str, Axis] | None = None
) -> tuple[Axis, ...]:
    """Each label of the result takes its axis from `new`, else from the first operand naming it."""
    axes = dict(new or {})
    for labels, value in zip(subscripts.operands, inputs):
        for label, axis in zip(labels, tensor_of(value).axes):
            if label not in axes or (axes[label].name is None and label not in (new or ())):
                axes[label] = axis
    return tuple(axes[label] for label in subscripts.result)


@dataclass(frozen=True)
class Builder:
    """Appends to `block`, or inserts before the op `before` in it."""

    block: Block
    origin: Origin | None = None
    before: Operation | None = None

    @staticmethod
    def replacing(op: Operation) -> Builder:
        """For ops that stand in for `op`: they go before it and inherit its origin."""
        assert op.parent is not None
        return Builder(op.parent, origin_of(op), op)

    @property
    def span(self) -> Span | None:
        return self.origin and self.origin.span

    def at(self, origin: Origin | None) -> Builder:
        return replace(self, origin=origin)

    def by(self, rule: str) -> Builder:
        """For ops that `presk explain` should show as made by this rule."""
        return self.at(self.origin and replace(self.origin, rule=rule))

    def insert(self, op: OpT) -> OpT:
        if self.before is None:
            self.block.add_op(op)
        else:
            self.block.insert_op_before(op, self.before)
        return op

    def op(
        self,
        kind: type[TensorOp],
        inputs: Sequence[SSAValue],
        subscripts: Subscripts | str,
        result: Tensor | None = None,
        new: Mapping[str, Axis] | None = None,
        **parameters: object,
    ) -> SSAValue:
        """Any tensor op. Without `result`, `new` gives the axes of the produced labels.

        An op that makes indices needs `result`, for their bound.
        """
        if isinstance(subscripts, str):
            subscripts = Subscripts.parse(subscripts)
        if result is None:
            made = kind.TYPING.result
            element = tensor_of(inputs[0]) if made == "any" else Tensor(made)
            result = element.with_axes(result_axes(inputs, subscripts, new))
        return self.insert(kind(inputs, subscripts, result, self.origin, **parameters)).result

    def constant(self, value: Fraction | int | float, like: Tensor = SCALAR) -> SSAValue:
        """`value`, exactly, in every element of a tensor with the axes of `like`."""
        subscripts = Subscripts((), labels_of(like))
        return self.op(ConstantOp, [], subscripts, Tensor("real", like.axes), value=Fraction(value))

    def map(
        self,
        function: str,
        *inputs: SSAValue,
        subscripts: Subscripts | str | None = None,
        result: Tensor | None = None,
    ) -> SSAValue:
        """A row of the scalar table. Without `subscripts`, operands have one shape or rank 0."""
        tensors = [tensor_of(value) for value in inputs]
        if subscripts is None:
            labels = tuple(map(labels_of, tensors))
            subscripts = Subscripts(labels, max(labels, key=len))
        elif isinstance(subscripts, str):
            subscripts = Subscripts.parse(subscripts)
        if result is None:
            kind = SCALARS[function].result
            element = tensors[-1] if kind == "any" else Tensor(kind)
            result = element.with_axes(result_axes(inputs, subscripts))
        return self.op(MapOp, inputs, subscripts, result, function=function)
