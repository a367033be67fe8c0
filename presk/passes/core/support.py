"""Tells sums and contractions which of their terms a mask has made zero."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from presk.analysis.forms import is_structural
from presk.dialects.core.base import Subscripts, TensorOp
from presk.dialects.core.builder import Builder
from presk.dialects.core.elementwise import ConstantOp, MapOp
from presk.dialects.core.reductions import ContractOp, SoftmaxOp, SumOp
from presk.dialects.core.views import BroadcastOp, ReshapeOp, SliceOp
from presk.numerics.scalars import SCALARS
from presk.passes.core.rewriting import replace

# These are zero where both operands are.
_ZERO_TOGETHER = ("add", "sub", "max", "min")


@dataclass(frozen=True)
class _Support:
    """A value is 0 wherever `mask` is false; `axes` are the value's for each axis of the mask."""

    mask: SSAValue
    axes: tuple[int, ...]


def _keeps_zeros(op: TensorOp) -> tuple[int, ...]:
    if isinstance(op, MapOp):
        return SCALARS[op.function.data].zeros
    if isinstance(op, ContractOp):
        return (0, 1)
    return (0,) if isinstance(op, BroadcastOp | ReshapeOp | SliceOp | SumOp) else ()


def _own_support(op: TensorOp) -> _Support | None:
    labels = op.labels
    if isinstance(op, SoftmaxOp) and len(op.operands) == 2:
        return _Support(op.operands[1], tuple(map(labels.operands[0].index, labels.operands[1])))
    if isinstance(op, MapOp) and op.function.data == "where":
        otherwise = op.operands[2].owner
        if isinstance(otherwise, ConstantOp) and otherwise.value.data == 0:
            return _Support(op.operands[0], tuple(map(labels.result.index, labels.operands[0])))
    return None


def _common_support(op: TensorOp, supports: dict[SSAValue, _Support]) -> _Support | None:
    if not isinstance(op, MapOp) or op.function.data not in _ZERO_TOGETHER:
        return None
    first, second = (
        support
        and _Support(support.mask, tuple(op.labels.result.index(own[n]) for n in support.axes))
        for support, own in zip(map(supports.get, op.operands), op.labels.operands)
    )
    if first and second and first.axes == second.axes and _are_equal(first.mask, second.mask):
        return first
    return None


def _are_equal(first: SSAValue, second: SSAValue) -> bool:
    """Equal ops are not shared yet, so a mask of positions may have been made twice."""
    one, other = first.owner, second.owner
    if first is second or not isinstance(one, TensorOp) or not isinstance(other, TensorOp):
        return first is second
    return (
        is_structural(first)
        and (one.name, one.properties, first.type) == (other.name, other.properties, second.type)
        and len(one.operands) == len(other.operands)
        and all(map(_are_equal, one.operands, other.operands))
    )


def _visit(op: TensorOp, supports: dict[SSAValue, _Support]) -> None:
    if own := _own_support(op) or _common_support(op, supports):
        supports[op.result] = own
        return
    labels = op.labels
    for operand in _keeps_zeros(op):
        if (support := supports.get(op.operands[operand])) is None:
            continue
        mask_labels = "".join(labels.operands[operand][axis] for axis in support.axes)
        if all(label in labels.result for label in mask_labels):
            supports[op.result] = _Support(
                support.mask, tuple(map(labels.result.index, mask_labels))
            )
        elif isinstance(op, SumOp | ContractOp) and op.support is None:
            subscripts = Subscripts((*labels.operands, mask_labels), labels.result)
            bounded = op.rebuilt([*op.operands, support.mask], subscripts)
            replace(op, Builder.replacing(op).insert(bounded).results)
            return


@dataclass(frozen=True)
class CarrySupportPass(ModulePass):
    """Core to Core: a sum or contraction over a masked value takes that mask as its support.

    Exact over ℝ, and changes no finite result. It keeps a NaN behind a mask from leaking, and
    bounds the domain on which causality is proved.
    """

    name = "core-carry-support"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        supports: dict[SSAValue, _Support] = {}
        for tensor_op in list(op.walk()):
            if isinstance(tensor_op, TensorOp):
                _visit(tensor_op, supports)
