"""What a nest is to a chip."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import BlockArgument, SSAValue

from presk.analysis.nests import Nest, factor_sources
from presk.dialects.core.index_form import Read
from presk.dialects.core.structure import Argument, FunctionOp
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import QuantizeOp, argument_behind, quantizer_of, updated
from presk.dialects.syntax import TextAttr
from presk.numerics.formats import Integer
from presk.numerics.realization import Realization

QUANTIZES = "quantizes"
"""Marks the last op of a quantizer's nests, with its format."""
_WEIGHTS = "weights"
"""On a realized function, the numbers of its weights, unless those are its packed arguments."""

_TOP_WEIGHT = 127
_REDUCTIONS = {
    "contract": "linear",
    "max": "maximum",
    "greatest": "maximum",
    "draw": "sample",
    "running": "sum",
}


def _role(value: SSAValue) -> str | None:
    if (behind := argument_behind(value)) is None:
        return None
    function = behind[0].owner.parent_op()
    assert isinstance(function, FunctionOp)
    return function.arguments[behind[0]].role


def is_weights(value: SSAValue) -> bool:
    return _role(value) == "parameter"


def mark_weights(function: FunctionOp, written: Sequence[Argument], how: Realization) -> None:
    """Once its roles say what is packed. `written` are its arguments as Core had them."""
    own = [a.role == "parameter" or how.at_rest(a.name) or how.is_folded(a.name) for a in written]
    if list(map(bool, own)) != [a.role == "parameter" for a in function.arguments.values()]:
        function.attributes[_WEIGHTS] = TextAttr(" ".join(str(n) for n, x in enumerate(own) if x))


def is_activation(value: SSAValue) -> bool:
    """By the program and its realization, and not by whether the caller packs an argument."""
    if (behind := argument_behind(value)) is None:
        return True
    argument, function = behind[0], behind[0].owner.parent_op()
    assert isinstance(argument, BlockArgument) and isinstance(function, FunctionOp)
    if isinstance(listed := function.attributes.get(_WEIGHTS), TextAttr):
        return str(argument.index) not in listed.data.split()
    return not is_weights(value)


def projects(nest: Nest) -> bool:
    """Whether it multiplies a batch of computed rows by a given matrix, as in training."""
    given = [source for source in factor_sources(nest) if _role(source) == "input"]
    return len(given) == 1 and tensor_of(given[0]).rank == 2 < tensor_of(nest.op.result).rank


def reads_weights(nest: Nest) -> bool:
    return any(map(is_weights, factor_sources(nest)))


def op_name(nest: Nest) -> str:
    """By what the whole nest does, whichever Core op comes last in it."""
    if QUANTIZES in nest.op.root.attributes or isinstance(nest.op.root, QuantizeOp):
        return "act_quant"
    if nest.kind != "map":
        return _REDUCTIONS.get(nest.kind, nest.kind)
    values = [piece.value for piece in nest.pieces]
    if updated(nest.op.result) is not None:
        return "kv_write"
    if not all(isinstance(value, Read) for value in values):
        return "map"
    indices = (index for read in nest.reads for index in read.indices)
    return "gather" if any(not isinstance(t, str) for i in indices for t, _ in i.terms) else "copy"


def integer_sum_bits(nest: Nest) -> int | None:
    """The bits that its integer sum needs at most: 0 without one, None if nothing bounds it."""
    pipeline, reduction = nest.op.pipeline.data, nest.reduction
    if quantizer := next(filter(None, map(quantizer_of, factor_sources(nest))), None):
        return (quantizer.group * 2**8 * 2 ** (quantizer.bits - 1)).bit_length()
    if reduction is None or not isinstance(pipeline.accum, Integer):
        return 0
    lengths = [length.constant for length in reduction.over.values()]
    if not pipeline.codes or None in lengths:
        return None
    sizes = (
        max(each.zero - each.codes.low, each.codes.high - each.zero) if each else _TOP_WEIGHT
        for each in pipeline.codes
    )
    largest = math.prod(length or 0 for length in lengths) * math.prod(sizes)
    return largest.bit_length() + 1 + pipeline.accum.fraction
