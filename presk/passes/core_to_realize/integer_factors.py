"""Finds the contractions with grouped weights, and quantizes their other factors."""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.ir import SSAValue

from presk.analysis.formats import VIEWS
from presk.analysis.forms import compose
from presk.dialects.core.base import Subscripts, SubscriptsAttr, TensorOp
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.index_form import Call, Position, Read, variables
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import FunctionOp
from presk.dialects.core.types import tensor_of
from presk.dialects.core.views import ReshapeOp
from presk.dialects.realize import QuantizeOp, RoundOp, Storage, argument_behind, pipeline_of
from presk.dialects.syntax import site_of, span_of
from presk.numerics.formats import F32
from presk.numerics.grouped import Grouping
from presk.numerics.pipeline import Pipeline
from presk.numerics.rewrites import ROTATION
from presk.support.diagnostics import error


def check_groupings(function: FunctionOp, storage: Mapping[SSAValue, Storage]) -> None:
    for value, argument in function.arguments.items():
        if (how := Grouping.parse(storage[value].values)) is None:
            continue
        lengths = [length.constant for length in tensor_of(value).lengths]
        if None in lengths:
            message = f"`{argument.name}` cannot be quantized in groups: its shape is not fixed"
            raise error("E7001", message)
        how.check(argument.name, [length or 0 for length in lengths])
    for op in function.walk():
        for layer in (value for region in op.regions for value in region.block.args):
            behind = argument_behind(layer)
            how = behind and Grouping.parse(storage[behind[0]].values)
            if behind and how and min(how.over, how.columns(tensor_of(behind[0]).rank)) < behind[1]:
                name = function.arguments[behind[0]].name
                message = f"`{name}` cannot be quantized in groups: each layer must be a matrix"
                raise error("E7001", message, help="`over` names one of that matrix's axes")


def _unrounded(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, RoundOp):
        value = value.owner.operands[0]
    return value


def _grouping(op: ContractOp, side: int, storage: Mapping[SSAValue, Storage]) -> Grouping | None:
    """That of the factor `side`, if the op sums exactly its grouped axis for whole columns."""
    weights = _unrounded(op.operands[side])
    trial = op.rebuilt([weights if n == side else value for n, value in enumerate(op.operands)])
    (piece,) = compose(trial, lambda each: isinstance(each, VIEWS))
    trial.erase()
    assert isinstance(piece.value, Call) and piece.reduction is not None
    read, summed = piece.value.arguments[side], piece.reduction.over
    behind = argument_behind(read.source) if isinstance(read, Read) else None
    how = behind and Grouping.parse(storage[behind[0]].values)
    if not isinstance(read, Read) or not behind or not how or piece.reduction.support:
        return None
    over, columns = (
        axis - behind[1] for axis in (how.over, how.columns(len(read.indices) + behind[1]))
    )
    k, n = read.indices[over].variable, read.indices[columns].variable
    lengths, other = tensor_of(read.source).lengths, op.labels.operands[1 - side]
    rest = [index for axis, index in enumerate(read.indices) if axis not in (over, columns)]
    fits = (
        summed == {k: lengths[over]}
        and piece.domain.get(n or "") == lengths[columns]
        and all(variables(Position(index)).isdisjoint((k, n)) for index in rest)
        and other.count(k or "") == 1
        and (n or "") not in other
    )
    return how if fits else None


def _unrotated(
    value: SSAValue, axis: int, function: FunctionOp, group: int
) -> tuple[SSAValue, int]:
    """What a rewrite's rotation along `axis` was given, and its blocks, if those fit a group."""
    if not isinstance(merge := value.owner, ReshapeOp):
        return value, 1
    if not isinstance(turn := merge.operands[0].owner, ContractOp):
        return value, 1
    if not isinstance(split := turn.operands[0].owner, ReshapeOp):
        return value, 1
    argument, (blocks, square, *_) = function.arguments.get(turn.operands[1]), turn.labels.operands
    if argument is None or not argument.name.endswith(ROTATION):
        return value, 1
    source, size = split.operands[0], int(tensor_of(turn.operands[1]).lengths[0].offset)
    is_in_place = (
        blocks.replace(square[0], square[1]) == turn.labels.result
        and blocks.index(square[0]) == axis + 1
        and tensor_of(source).lengths == tensor_of(value).lengths
        and split.labels.result.replace(split.labels.produced, split.labels.consumed)
        == split.labels.operands[0]
        and merge.labels.operands[0].replace(merge.labels.consumed, merge.labels.produced)
        == merge.labels.result
    )
    is_single = (pipeline_of(turn) or Pipeline.of(F32)) == Pipeline.of(F32)
    return (source, size) if is_in_place and is_single and size <= group else (value, 1)


def _erase_unused(value: SSAValue, kept: SSAValue) -> None:
    """Goes back by first operands, as far as `kept`."""
    while value is not kept and isinstance(op := value.owner, TensorOp) and not value.first_use:
        value = op.operands[0]
        op.detach()
        op.erase()


def quantize_factors(function: FunctionOp, storage: Mapping[SSAValue, Storage]) -> None:
    """Readers of one value share its quantizer, if their groups and bits are the same.

    The quantizer takes over a rewrite's rotation of that value.
    """
    if not any(Grouping.parse(each.values) for each in storage.values()):
        return
    check_groupings(function, storage)
    made: dict[tuple, SSAValue] = {}
    for op in [op for op in function.walk() if isinstance(op, ContractOp)]:
        found = ((side, how) for side in (1, 0) if (how := _grouping(op, side, storage)))
        side, how = next(found, (0, None))
        if how is None:
            continue
        if (pipeline_of(op) or Pipeline.of(F32)) != Pipeline.of(F32):
            message = (
                f"`{site_of(op)}` multiplies grouped weights, which are scaled and added in f32"
            )
            raise error("E7001", message, span_of(op), help="give it no other format to compute in")
        factor, labels = op.operands[1 - side], op.labels.operands[1 - side]
        (summed,) = op.domain(op.labels.consumed)
        axis, own = labels.index(summed), labels_of(tensor_of(factor))
        source, block = _unrotated(factor, axis, function, how.group)
        to = f"int{how.activations}/g{how.group}" + f"/h{block}" * (block > 1)
        key = source, axis, to
        if (key, op.parent) not in made:
            subscripts = Subscripts((own,), own.replace(own[axis], "") + own[axis])
            made[key, op.parent] = Builder.replacing(op).op(QuantizeOp, [source], subscripts, to=to)
        rounded = op.operands[side]
        op.operands[side], op.operands[1 - side] = _unrounded(rounded), made[key, op.parent]
        operands = list(op.labels.operands)
        operands[1 - side] = labels.replace(summed, "") + summed
        op.subscripts = SubscriptsAttr(Subscripts(tuple(operands), op.labels.result))
        _erase_unused(rounded, op.operands[side])
        _erase_unused(factor, source)
