"""Turns a function into one that shows what its matrices multiply, and how much their outputs
matter."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from presk.analysis.formats import is_real
from presk.analysis.matrices import Matrix
from presk.dialects.core.base import TensorOp, fresh_labels
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.reductions import SoftmaxOp, SumOp
from presk.dialects.core.structure import Argument, FoldOp, FunctionOp, only_function, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import origin_of
from presk.passes.core.differentiate.activity import active_values
from presk.passes.core.differentiate.sweep import Sweep
from presk.passes.core.rewrite import add_argument
from presk.passes.core.support import CarrySupportPass
from presk.tune.precision.values import restacked

SIGNS, NUDGE = "$signs", "$nudge"
"""The new inputs: random ±1 in the shape of the result, and zeros, each with a number."""


def make_probe(module: ModuleOp, groups: Sequence[Sequence[Matrix]], logits: bool) -> None:
    """The function comes to return each group's input, then for each matrix the cotangents of its
    product and of its lookups. Those in a fold are stacked.

    The cotangent of the result is random, with the curvature of the loss as its covariance: of the
    KL divergence for `logits`, else of half the squared error.
    """
    function = only_function(module)
    block, nudges = function.block, list[SSAValue]()
    for matrix in (matrix for group in groups for matrix in group):
        for op in (matrix.product, *matrix.lookups):
            _nudge(function, op, matrix.fold, f"{NUDGE}{len(nudges)}")
            nudges.append(block.args[-1])
    end = block.last_op
    assert end is not None
    end.operands = [next(filter(is_real, yielded(block)))] * (1 + len(groups))
    _return_inputs(block, groups)
    CarrySupportPass().apply(Context(), module)
    forward, build = list(block.ops)[:-1], Builder(block, origin_of(function), end)
    result, active = end.operands[0], active_values(block, nudges)
    signs = add_argument(function, Argument(SIGNS), tensor_of(result))
    sweep = Sweep(build, active, recompute=False)
    sweep.add(result, softmax_noise(build, result, signs) if logits else signs)
    sweep.run(forward)
    cotangents = [sweep.take(nudge) for nudge in nudges]
    end.operands = [*end.operands[1:], *cotangents]


def _nudge(function: FunctionOp, op: TensorOp, fold: FoldOp | None, name: str) -> None:
    """Adds an argument to the result of `op`, whose gradient is then that result's."""
    assert op.next_op is not None
    uses, nudge = list(op.result.uses), add_argument(function, Argument(name), op.tensor, fold)
    nudged = Builder.replacing(op.next_op).map("add", op.result, nudge)
    for use in uses:
        use.operation.operands[use.index] = nudged


def _return_inputs(block: Block, groups: Sequence[Sequence[Matrix]]) -> None:
    end = block.last_op
    assert end is not None
    folds: dict[FoldOp, dict[int, SSAValue]] = {}
    for place, (first, *_) in enumerate(groups, 1):
        if first.fold is None:
            end.operands[place] = first.input[0]
        else:
            folds.setdefault(first.fold, {})[place] = first.input[0]
    for fold, inputs in folds.items():
        for place, stack in zip(inputs, restacked(fold, results=list(inputs.values()))):
            end.operands[place] = stack


def softmax_noise(build: Builder, logits: SSAValue, signs: SSAValue) -> SSAValue:
    """√p·z − p·Σ √p·z, whose covariance is diag(p) − p pᵀ."""
    labels = labels_of(tensor_of(logits))
    rows, classes = labels[:-1], next(fresh_labels(labels))
    p = build.op(SoftmaxOp, [logits], f"{labels}->{rows}{classes}", tensor_of(logits))
    noise = build.map("mul", build.map("sqrt", p), signs)
    total = build.op(SumOp, [noise], f"{labels}->{rows}")
    return build.map(
        "sub", noise, build.map("mul", p, total, subscripts=f"{labels},{rows}->{labels}")
    )
