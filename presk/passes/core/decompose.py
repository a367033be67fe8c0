"""Takes composite ops apart into ops that have index forms."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from presk.analysis.forms import compose, is_structural
from presk.dialects.core.base import Subscripts, TensorOp, fresh_labels
from presk.dialects.core.builder import Builder, labels_of, result_axes
from presk.dialects.core.draws import BAD_RATE, DropoutMaskOp
from presk.dialects.core.elementwise import ConstantOp, LengthOp
from presk.dialects.core.index_form import Domain
from presk.dialects.core.indexing import GatherOp, PositionsOp
from presk.dialects.core.ranking import TopKOp
from presk.dialects.core.reductions import (
    AnyOp,
    ArgmaxOp,
    CheckOp,
    CrossEntropyOp,
    MaximumOp,
    MeanOp,
    SoftmaxOp,
    SumOp,
)
from presk.dialects.core.structure import FoldOp, YieldOp
from presk.dialects.core.types import SCALAR, Axis, Tensor, tensor_of
from presk.dialects.core.views import BroadcastOp, ConcatOp
from presk.dialects.core.windows import PadOp
from presk.dialects.syntax import within_of
from presk.passes.core.rewriting import as_one_nest, replace
from presk.support.dims import ZERO


def _mean(op: TensorOp, build: Builder) -> SSAValue:
    lengths = [build.op(LengthOp, [], "->", SCALAR, of=op.extents[x]) for x in op.labels.consumed]
    count = reduce(lambda a, b: build.map("mul", a, b), lengths) if lengths else build.constant(1)
    return build.map("div", build.op(SumOp, op.operands, op.labels), count, result=op.tensor)


def _exponentials(
    build: Builder, operands: list[SSAValue], rows: Subscripts
) -> tuple[SSAValue, SSAValue, SSAValue]:
    """`x` less each row's maximum, its exponential, and the row's sum of those."""
    x, mask, whole = operands[0], operands[1:], rows.operands[0]
    top = build.op(MaximumOp, operands, rows)
    shifted = build.map("sub", x, top, subscripts=Subscripts((whole, rows.result), whole))
    powers = build.map("exp", shifted)
    return shifted, powers, build.op(SumOp, [powers, *mask], rows)


def _softmax(op: TensorOp, build: Builder) -> SSAValue:
    whole, axis = op.labels.operands[0], op.labels.consumed
    rows = Subscripts(op.labels.operands, whole.replace(axis, ""))
    _, powers, total = _exponentials(build, list(op.operands), rows)
    by_row = Subscripts((whole, rows.result), whole)
    weights = build.map("div", powers, total, subscripts=by_row, result=op.tensor)
    if len(op.operands) == 1:
        return weights
    mask, mask_labels = op.operands[1], op.labels.operands[1]
    _check_rows(build, mask, Subscripts((mask_labels,), mask_labels.replace(axis, "")), op)
    choice = Subscripts((mask_labels, whole, ""), whole)
    return build.map("where", mask, weights, build.constant(0), subscripts=choice, result=op.tensor)


def _check_rows(build: Builder, mask: SSAValue, rows: Subscripts, softmax: TensorOp) -> None:
    """Fails the run on a row with nothing kept, unless isl proves that there is none.

    An empty tensor has no rows, although its mask may have.
    """
    from presk.analysis.polyhedra import Conditions

    if ZERO in softmax.tensor.lengths:
        return
    kept = build.op(AnyOp, [mask], rows)
    assert isinstance(kept.owner, AnyOp)
    (piece,) = compose(kept.owner, lambda producer: is_structural(producer.result))
    over: Domain = piece.reduction.over if piece.reduction else {}
    conditions = Conditions()
    if not conditions.always_has(piece.domain, over, conditions.mask(piece.value, unknown=False)):
        own = tensor_of(kept)
        others = {axis.length: axis for axis in softmax.tensor.axes if axis.length.terms}
        if further := [axis for length, axis in others.items() if length not in own.lengths]:
            whole = own.with_axes([*own.axes, *further])
            kept = build.op(BroadcastOp, [kept], f"{labels_of(own)}->{labels_of(whole)}", whole)
        everywhere = Subscripts((labels_of(tensor_of(kept)),), "")
        build.op(CheckOp, [kept], everywhere, message="a softmax row is fully masked")


def _cross_entropy(op: TensorOp, build: Builder) -> SSAValue:
    rows = Subscripts(op.labels.operands[:1], op.labels.result)
    shifted, _, total = _exponentials(build, [op.operands[0]], rows)
    chosen = build.op(GatherOp, [shifted, op.operands[1]], op.labels)
    return build.map("sub", build.map("log", total), chosen, result=op.tensor)


def _top_k(op: TensorOp, build: Builder) -> SSAValue:
    """A round for each rank takes the arg-max of what is left."""
    (x,), (whole,), axis = op.operands, op.labels.operands, op.labels.consumed
    rows, length = whole.replace(axis, ""), op.extents[axis]
    nothing = build.constant(0, Tensor("real", (Axis(None, ZERO),)))
    lowest = build.op(MaximumOp, [nothing], "a->")  # no constant holds −∞
    x = build.map("where", build.map("eq", x, x), x, lowest, result=tensor_of(x))
    places = build.op(PositionsOp, [], "->a", Tensor("idx", (Axis(None, length),), length))
    mask, ends = Tensor("mask", tensor_of(x).axes), (build.constant(0), build.constant(1))
    everything = build.map("lt", *ends, subscripts=f",->{whole}", result=mask)
    inside = Builder(Block(arg_types=[mask.type]), build.origin)
    left = inside.block.args[0]
    index = op.tensor.with_axes(result_axes([x], Subscripts((whole,), rows)))
    best = inside.op(ArgmaxOp, [x, left], f"{whole},{whole}->{rows}", index)
    taken = inside.map("eq", places, best, subscripts=f"{axis},{rows}->{whole}", result=mask)
    inside.insert(YieldOp(inside.map("and", left, inside.map("not", taken)), best))
    count, ranks = op.extents[op.labels.produced], op.labels.produced
    stack = build.insert(FoldOp(count, [everything], [], inside.block, build.origin)).results[1]
    return build.op(BroadcastOp, [stack], f"{ranks}{rows}->{op.labels.result}", op.tensor)


def _check_rate(rate: SSAValue, build: Builder) -> None:
    if isinstance(rate.owner, ConstantOp) and 0 <= rate.owner.value.data < 1:
        return
    for holds in (
        build.map("le", build.constant(0), rate),
        build.map("lt", rate, build.constant(1)),
    ):
        build.op(CheckOp, [holds], "->", message=BAD_RATE)


def _pad(op: PadOp, build: Builder) -> SSAValue:
    """As concatenations: they read nothing of an empty axis, and a cached step follows them."""
    own, new = op.labels.consumed, op.labels.produced
    result, value = op.labels.result, op.operands[0]
    labels, length = op.labels.operands[0], op.length
    gap = next(fresh_labels(op.labels.labels))
    for margin, is_first in ((op.before.data, True), (op.after, False)):
        if margin != ZERO:
            axis = op.tensor.axes[result.index(new)]
            shape = [
                Axis(axis.name, margin) if x == new else a for x, a in zip(result, op.tensor.axes)
            ]
            zeros = build.constant(0, op.tensor.with_axes(shape))
            parts = [(zeros, result.replace(new, gap)), (value, labels)][:: 1 if is_first else -1]
            values, operands = zip(*parts)
            length += margin
            axes = {new: Axis(axis.name, length)}
            value = build.op(ConcatOp, values, Subscripts(operands, result), new=axes)
            labels = result.replace(new, own)
    return build.op(
        BroadcastOp, [value], Subscripts((labels,), result.replace(new, own)), op.tensor
    )


_PARTS = {MeanOp: _mean, SoftmaxOp: _softmax, CrossEntropyOp: _cross_entropy, TopKOp: _top_k}


@dataclass(frozen=True)
class DecomposePass(ModulePass):
    """Core to Core: means, softmaxes and cross-entropies become sums, maxima and maps, and
    a `top_k` a fold of arg-maxes.

    Exact over ℝ. It fixes where they round: a softmax subtracts its whole row's maximum.
    What an op demands of its values becomes a `core.check`.
    """

    name = "core-decompose"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for composite in list(op.walk()):
            if isinstance(composite, TensorOp) and (parts := _PARTS.get(type(composite))):
                build = Builder.replacing(composite)
                result = as_one_nest(build, partial(parts, composite, build), within_of(composite))
                replace(composite, [result])
            elif isinstance(composite, PadOp) and not composite.length.constant:
                replace(composite, [_pad(composite, Builder.replacing(composite))])
            elif isinstance(composite, DropoutMaskOp):
                _check_rate(composite.operands[1], Builder.replacing(composite))
