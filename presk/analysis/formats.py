"""Which format holds each real value of a function, and how each op computes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from presk.dialects.core.base import TensorOp
from presk.dialects.core.index_form import Literal, Read
from presk.dialects.core.indexing import RememberOp
from presk.dialects.core.reductions import CheckOp
from presk.dialects.core.structure import FoldOp, YieldOp, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.core.views import BroadcastOp, ReshapeOp, SliceOp
from presk.dialects.core.windows import WindowOp
from presk.dialects.realize import RoundOp, pipeline_of
from presk.numerics.formats import F32, F64, Format, holds, join
from presk.numerics.pipeline import Pipeline

VIEWS = (BroadcastOp, ReshapeOp, SliceOp, WindowOp)

SUMS = ("sum", "contract", "scatter", "running")


def is_real(value: SSAValue) -> bool:
    return tensor_of(value).kind == "real"


def moves(op: TensorOp) -> bool:
    """Whether each element of the result is an element of an operand."""
    return all(p.reduction is None and isinstance(p.value, Read) for p in op.index_form())


def computes(op: TensorOp) -> bool:
    """Whether the format that it computes in matters to the op."""
    if isinstance(op, RoundOp | CheckOp) or not any(map(is_real, (*op.operands, op.result))):
        return False
    return not moves(op) and not isinstance(op.index_form()[0].value, Literal)


def reduction_kind(op: TensorOp) -> str | None:
    reduction = op.index_form()[0].reduction
    return reduction and reduction.kind


def behind_views(value: SSAValue) -> SSAValue:
    """The tensor of which `value` is a view or a layer."""
    while True:
        if isinstance(op := value.owner, VIEWS):
            value = op.operands[0]
        elif isinstance(value, BlockArgument) and isinstance(fold := op.parent_op(), FoldOp):
            if value.index < len(fold.initial):
                return value
            value = fold.operands[value.index]
        else:
            return value


class Formats:
    """An op that states no pipeline computes in `arith`, or wider if an operand is."""

    def __init__(self, block: Block, arguments: Mapping[SSAValue, Format], arith: Format) -> None:
        self.of: dict[SSAValue, Format] = dict(arguments)
        self.pipelines: dict[Operation, Pipeline] = {}
        """Of the ops that compute."""
        self._arith = arith
        self._block(block)

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, FoldOp):
                self._fold(op)
            elif isinstance(op, TensorOp):
                self.of[op.result] = self._result(op)

    def _result(self, op: TensorOp) -> Format:
        if isinstance(op, RoundOp):
            return op.format
        if isinstance(op, RememberOp):
            return self.of[op.operands[1]]
        given = [self.of[value] for value in op.operands if is_real(value)]
        if given and moves(op):
            return reduce(join, given)
        widest = self._arith if all(holds(F32, format) for format in given) else F64
        pipeline = pipeline_of(op) or Pipeline.of(widest)
        if computes(op):
            self.pipelines[op] = pipeline
        if reduction_kind(op) in SUMS:
            return F64 if pipeline.codes else pipeline.accum
        return F32 if pipeline.arith == F32 else F64

    def _fold(self, fold: FoldOp) -> None:
        """A carried value takes a format that holds it in every layer."""
        formats, following = [self.of[value] for value in fold.operands], None
        carried = len(fold.initial)
        while following != formats:
            formats = following or formats
            self.of.update(zip(fold.block.args, formats))
            self._block(fold.block)
            results = [self.of[value] for value in yielded(fold.block)]
            following = [*map(join, formats[:carried], results), *formats[carried:]]
            self.of.update(zip(fold.results, (*following[:carried], *results[carried:])))


def drop_exact_rounds(block: Block, arguments: Mapping[SSAValue, Format], arith: Format) -> None:
    """Removes each rounding that can change nothing. A result keeps its stated format."""
    rounds = [op for op in block.walk() if isinstance(op, RoundOp)]
    formats = Formats(block, arguments, arith).of if rounds else {}
    for op in rounds:
        (operand,) = op.operands
        is_result = any(isinstance(use.operation, YieldOp) for use in op.result.uses)
        if op.format == formats[operand] or (holds(op.format, formats[operand]) and not is_result):
            operand.name_hint = operand.name_hint or op.result.name_hint
            op.result.replace_all_uses_with(operand)
            op.detach()
            op.erase()
