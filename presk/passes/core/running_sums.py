"""Makes one op of a fold that only adds up its layers, so that no turn needs a launch."""

from __future__ import annotations

from xdsl.ir import Block

from presk.dialects.core.base import fresh_labels
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.elementwise import ConstantOp, MapOp
from presk.dialects.core.running import RunningSumOp
from presk.dialects.core.structure import FoldOp, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.core.views import BroadcastOp
from presk.passes.core.rewriting import replace
from presk.support.dims import ONE


def _only_adds(fold: FoldOp) -> bool:
    add, zero = fold.block.first_op, fold.initial[0].owner if fold.initial else None
    return (
        isinstance(zero, ConstantOp)
        and zero.value.data == 0
        and isinstance(add, MapOp)
        and add.function.data == "add"
        and len(fold.block.ops) == len(fold.block.args) == 2
        and len(fold.initial) == 1
        and set(add.operands) == set(fold.block.args)
        and add.labels.operands == (add.labels.result,) * 2
        and yielded(fold.block) == (add.result,) * 2
        and fold.results[0].first_use is None
    )


def join_running_sums(block: Block) -> None:
    """Changes no bit where sums are plain. A transposition of the result becomes part of the op."""
    for fold in [op for op in block.walk() if isinstance(op, FoldOp) and _only_adds(op)]:
        sums, use = fold.results[1], fold.results[1].get_unique_use()
        labels = result = labels_of(tensor_of(sums))
        turned = use and use.operation
        if isinstance(turned, BroadcastOp) and sorted(turned.labels.result) == sorted(
            turned.labels.operands[0]
        ):
            sums, (labels,), result = turned.result, turned.labels.operands, turned.labels.result
        subscripts = f"{labels}->{result.replace(labels[0], next(fresh_labels(labels)))}"
        build, step = Builder.replacing(fold), ONE if fold.reverse is None else -ONE
        joined = build.op(RunningSumOp, fold.stacked, subscripts, tensor_of(sums), step=step)
        zero = fold.initial[0]
        if isinstance(turned, BroadcastOp) and sums is turned.result:
            replace(turned, [joined])
        replace(fold, [zero, joined])
        if zero.first_use is None and isinstance(zero.owner, ConstantOp):
            zero.owner.detach()
