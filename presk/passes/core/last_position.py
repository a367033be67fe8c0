"""Computes a product only at the position that is read of it, as a token needs the last logits."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import OpResult, SSAValue
from xdsl.passes import ModulePass

from presk.dialects.core.base import TensorOp, fresh_labels
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.elementwise import MapOp
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import FunctionOp, functions
from presk.dialects.core.types import Axis, Tensor, tensor_of
from presk.dialects.core.views import SliceOp
from presk.dialects.syntax import origin_of
from presk.passes.core.rewriting import replace
from presk.support.dims import ONE, ZERO, Dim


def _one_long(tensor: Tensor, axis: int) -> Tensor:
    axes = list(tensor.axes)
    axes[axis] = Axis(axes[axis].name, ONE)
    return tensor.with_axes(axes)


def _sliced(build: Builder, value: SSAValue, axis: int, start: Dim) -> SSAValue:
    labels = labels_of(tensor_of(value))
    kept = labels.replace(labels[axis], next(fresh_labels(labels)))
    result = _one_long(tensor_of(value), axis)
    return build.op(SliceOp, [value], f"{labels}->{kept}", result, start=start)


def _reading(op: TensorOp, axis: int) -> list[int]:
    """For each operand, its axis that is `axis` of the result, or -1."""
    return [labels.find(op.labels.result[axis]) for labels in op.labels.operands]


def _can_narrow(value: SSAValue, axis: int) -> bool:
    """Whether it is made by a product, and then by maps, all of which nothing else reads."""
    if not isinstance(op := value.owner, MapOp | ContractOp) or not value.has_one_use():
        return False
    if any(labels.count(op.labels.result[axis]) > 1 for labels in op.labels.operands):
        return False
    timed = [(x, at) for x, at in zip(op.operands, _reading(op, axis)) if at >= 0]
    if isinstance(op, ContractOp):
        # An argument may be packed, and is then read whole.
        return len(timed) == 1 and len(op.operands) == 2 and isinstance(timed[0][0], OpResult)
    return len(timed) == 1 and _can_narrow(*timed[0])


def _narrow(value: SSAValue, axis: int, start: Dim) -> SSAValue:
    op = value.owner
    assert isinstance(op, TensorOp)
    build, operands = Builder.replacing(op), list(op.operands)
    n, at = max(enumerate(_reading(op, axis)), key=lambda pair: pair[1])
    is_map = isinstance(op, MapOp)
    operands[n] = (
        _narrow(operands[n], at, start) if is_map else _sliced(build, operands[n], at, start)
    )
    narrowed = build.insert(op.rebuilt(operands, result=_one_long(op.tensor, axis))).result
    replace(op, [narrowed])
    return narrowed


def _keep_last(function: FunctionOp, axis: int) -> None:
    end = function.block.last_op
    assert end is not None
    result = end.operands[0]
    build = Builder(function.block, origin_of(function), end)
    end.operands[0] = _sliced(build, result, axis, tensor_of(result).lengths[axis] - ONE)


@dataclass(frozen=True)
class LastPositionPass(ModulePass):
    """Core to Core: a slice of one position moves before the product that it is taken from.

    With `axis`, the first result is first cut to its last position on that axis. Changes no bit.
    """

    name = "core-last-position"
    axis: int | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            if self.axis is not None:
                _keep_last(function, self.axis)
            for each in [each for each in function.block.ops if isinstance(each, SliceOp)]:
                labels, whole = each.labels, each.operands[0]
                axis = labels.operands[0].index(labels.consumed)
                is_one = each.extents.get(labels.produced, ONE) == ONE
                if is_one and tensor_of(whole).lengths[axis].terms and _can_narrow(whole, axis):
                    narrowed = _narrow(whole, axis, each.start.data)
                    first = Builder.replacing(each).op(
                        SliceOp, [narrowed], labels, each.tensor, start=ZERO
                    )
                    replace(each, [first])
