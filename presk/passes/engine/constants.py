"""Gathers what depends only on parameters and positions into a Core function of its own."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from fractions import Fraction

import numpy as np
from xdsl.ir import Block, SSAValue

from presk.dialects.core.base import Subscripts, TensorOp
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.elementwise import ConstantOp
from presk.dialects.core.structure import Argument, FunctionOp, Interface, YieldOp
from presk.dialects.core.types import SCALAR, Axis, Tensor, tensor_of
from presk.dialects.core.views import BroadcastOp, SliceOp
from presk.interp.floats import ConstantFolder
from presk.passes.core.liveness import remove_unused
from presk.support import step
from presk.support.dims import Dim

ROWS = Dim.of(step.ROWS)


class Constants:
    """Equal ops are made once. `$rows` runs over the positions, and every other length is fixed."""

    def __init__(self, dims: Mapping[str, int], context: int) -> None:
        self.context, self._block = context, Block()
        self._dims: dict[str, Dim | int] = {**dims, step.PICKED: ROWS, step.SEQUENCES: 1}
        self._dims |= dict.fromkeys((step.PAST, step.CAPACITY), context)
        self._arguments: dict[SSAValue, Argument] = {}
        self._made: dict[Hashable, SSAValue] = {}
        self._of_weights: set[SSAValue] = set()
        self._results: dict[SSAValue, int] = {}
        rows = Tensor("idx", (Axis("row", ROWS),), Dim.of(context))
        self.positions = self._argument(Argument(step.POSITIONS), rows)

    def parameter(self, name: str, tensor: Tensor) -> SSAValue:
        if name not in self._made:
            self._made[name] = self._argument(Argument(name, "parameter"), tensor)
            self._of_weights.add(self._made[name])
        return self._made[name]

    def name_of(self, parameter: SSAValue) -> str:
        return self._arguments[parameter].name

    def _argument(self, argument: Argument, tensor: Tensor) -> SSAValue:
        value = self._block.insert_arg(tensor.substitute(self._dims).type, len(self._block.args))
        self._arguments[value] = argument
        return value

    def copy(self, op: TensorOp, operands: Sequence[SSAValue]) -> SSAValue:
        made = op.rebuilt(operands, dims=self._dims)
        made.attributes = {key: made.attributes[key] for key in {"origin"} & made.attributes.keys()}
        return self._shared(Builder(self._block).insert(made).result)

    def number(self, value: Fraction | float) -> SSAValue:
        build = Builder(self._block)
        return self._shared(build.op(ConstantOp, [], "->", SCALAR, value=Fraction(value)))

    def negated(self, value: SSAValue) -> SSAValue:
        return self._shared(Builder(self._block).map("neg", value))

    def slice(self, value: SSAValue, axis: int, index: int) -> SSAValue:
        labels = labels_of(tensor_of(value))
        subscripts = Subscripts((labels,), labels.replace(labels[axis], ""))
        build = Builder(self._block)
        return self._shared(build.op(SliceOp, [value], subscripts, start=Dim.of(index)))

    def arranged(self, value: SSAValue, labels: str, order: str) -> SSAValue:
        if labels == order:
            return value
        subscripts = Subscripts((labels,), order)
        return self._shared(Builder(self._block).op(BroadcastOp, [value], subscripts))

    def _shared(self, value: SSAValue) -> SSAValue:
        op = value.owner
        assert isinstance(op, TensorOp)
        key = op.name, tuple(op.operands), tuple(sorted(op.properties.items())), op.tensor
        if self._made.setdefault(key, value) is not value:
            self._block.erase_op(op)
        elif self._of_weights.intersection(op.operands):
            self._of_weights.add(value)
        return self._made[key]

    def reads_weights(self, value: SSAValue) -> bool:
        return value in self._of_weights

    def is_static(self, value: SSAValue) -> bool:
        """Whether its value is known now, and the same at every position."""
        return not self.reads_weights(value) and not by_position(value)

    def evaluate(self, value: SSAValue, positions: Sequence[int] = (0,)) -> np.ndarray:
        """Of one that reads no weights."""
        return ConstantFolder(lambda *_: np.array(positions), {step.ROWS: len(positions)})(value)

    def numbered(self, value: SSAValue) -> int:
        """Its place among the function's results, where positions are the first axis."""
        labels, lengths = labels_of(tensor_of(value)), tensor_of(value).lengths
        if by_position(value):
            row = labels[lengths.index(ROWS)]
            value = self.arranged(value, labels, row + labels.replace(row, ""))
        return self._results.setdefault(value, len(self._results))

    def function(self) -> FunctionOp:
        self._block.add_op(YieldOp(*self._results))
        remove_unused(self._block)
        for unused in [value for value in self._block.args[1:] if not value.first_use]:
            del self._arguments[unused]
            self._block.erase_arg(unused)
        interface = Interface(tuple(self._arguments.values()), ((step.ROWS, None),))
        return FunctionOp("constants", interface, self._block)


def by_position(value: SSAValue) -> bool:
    return ROWS in tensor_of(value).lengths


def shape_of(value: SSAValue) -> tuple[int, ...]:
    """At one position."""
    return tuple(int(length.evaluate({step.ROWS: 1})) for length in tensor_of(value).lengths)
