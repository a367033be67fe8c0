"""Removes work that changes nothing."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from presk.dialects.core.base import Subscripts, TensorOp, fresh_labels
from presk.dialects.core.builder import Builder
from presk.dialects.core.structure import FoldOp, functions, yielded
from presk.dialects.core.views import BroadcastOp, ReshapeOp
from presk.dialects.realize import pipeline_of
from presk.passes.core.liveness import can_fail, remove_unused
from presk.passes.core.rewriting import captured, replace


def _is_merge(op: object) -> bool:
    return isinstance(op, ReshapeOp) and len(op.labels.produced) == 1


def _merge_of_merge(op: TensorOp) -> TensorOp | None:
    """One merge in place of two, where the second takes the first's new axis further."""
    inner = op.operands[0].owner if _is_merge(op) else None
    if not isinstance(inner, ReshapeOp) or not _is_merge(inner):
        return None
    names = dict(zip(inner.labels.result, op.labels.operands[0]))
    merged = names[inner.labels.produced]
    names.update(zip(inner.labels.consumed, fresh_labels(op.labels.labels)))
    subscripts = Subscripts(
        ("".join(names[x] for x in inner.labels.operands[0]),), op.labels.result
    )
    order = op.labels.consumed.replace(merged, "".join(names[x] for x in inner.labels.consumed))
    if merged not in op.labels.consumed or subscripts.consumed != order:
        return None
    return op.rebuilt(inner.operands, subscripts)


def _simpler(op: TensorOp) -> SSAValue | None:
    if isinstance(op, BroadcastOp) and op.labels.operands[0] == op.labels.result:
        return op.operands[0]
    merged = _merge_of_merge(op)
    return merged and Builder.replacing(op).insert(merged).result


def _share(block: Block, known: ChainMap[Hashable, SSAValue]) -> None:
    """Keeps the first of equal ops, whatever their origins."""
    for op in list(block.ops):
        if isinstance(op, TensorOp):
            properties = tuple(sorted(op.properties.items()))
            key = (op.name, tuple(op.operands), properties, op.tensor, pipeline_of(op))
            if (value := known.get(key) or _simpler(op)) is not None:
                replace(op, [value])
            known[key] = value or op.result
        for region in op.regions:
            _share(region.block, known.new_child())


def _skip(fold: FoldOp) -> None:
    """A fold over no layers leaves its carried values as they are."""
    for result, initial in zip(fold.results, fold.initial):
        result.replace_all_uses_with(initial)


def _hoist(fold: FoldOp) -> None:
    """Moves out what is the same in every layer."""
    assert fold.parent is not None
    for carry, following, initial, result in zip(
        fold.carries, yielded(fold.block), fold.initial, fold.results
    ):
        if following is carry:
            carry.replace_all_uses_with(initial)
            result.replace_all_uses_with(initial)
    varying: set[SSAValue] = set(fold.block.args)
    for op in list(fold.block.ops)[:-1]:
        # A fold of a run-time length may not run at all, and then checks nothing.
        if varying.intersection(captured(op)) or (fold.length.terms and can_fail(op)):
            varying.update(op.results)
        else:
            op.detach()
            fold.parent.insert_op_before(op, fold)


@dataclass(frozen=True)
class SimplifyPass(ModulePass):
    """Core to Core: shares equal ops, moves invariants out of folds, and drops what is unused.

    Changes no bit.
    """

    name = "core-simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            folds = [fold for fold in function.walk() if isinstance(fold, FoldOp)]
            for fold in reversed(folds):
                if fold.count.data:
                    _hoist(fold)
                else:
                    _skip(fold)
            _share(function.block, ChainMap())
            remove_unused(function.block)
