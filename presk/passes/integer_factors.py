"""Finds the contractions with grouped weights, and quantizes their other factors."""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.ir import SSAValue

from presk.analysis.formats import VIEWS
from presk.analysis.forms import compose
from presk.dialects.core.base import Subscripts, SubscriptsAttr
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.index_form import Call, Position, Read, variables
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import FunctionOp
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import QuantizeOp, RoundOp, Storage, argument_behind, pipeline_of
from presk.dialects.syntax import site_of, span_of
from presk.numerics.formats import F32
from presk.numerics.grouped import Grouping
from presk.numerics.pipeline import Pipeline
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


def quantize_factors(function: FunctionOp, storage: Mapping[SSAValue, Storage]) -> None:
    """Readers of one value share its quantizer, if their groups and bits are the same."""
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
        source, labels = op.operands[1 - side], op.labels.operands[1 - side]
        (summed,) = op.domain(op.labels.consumed)
        axis, own = labels.index(summed), labels_of(tensor_of(source))
        key = source, axis, to = source, axis, f"int{how.activations}/g{how.group}"
        if (key, op.parent) not in made:
            subscripts = Subscripts((own,), own.replace(own[axis], "") + own[axis])
            made[key, op.parent] = Builder.replacing(op).op(QuantizeOp, [source], subscripts, to=to)
        rounded = op.operands[side]
        op.operands[side], op.operands[1 - side] = _unrounded(rounded), made[key, op.parent]
        operands = list(op.labels.operands)
        operands[1 - side] = labels.replace(summed, "") + summed
        op.subscripts = SubscriptsAttr(Subscripts(tuple(operands), op.labels.result))
        while isinstance(unused := rounded.owner, RoundOp) and not rounded.first_use:
            rounded = unused.operands[0]
            unused.detach()
            unused.erase()
