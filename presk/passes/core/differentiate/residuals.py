"""Brings the values of a fold's body to the body of its sweep: stacked, or computed again."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue

from presk.dialects.core.builder import Builder
from presk.dialects.core.structure import FoldOp, YieldOp, yielded
from presk.dialects.core.views import ReshapeOp
from presk.passes.core.rewriting import captured


def supply_residuals(fold: FoldOp, sweep: Block, recompute: bool) -> list[SSAValue]:
    """Makes `sweep` read nothing of the body of `fold`, which may be replaced.

    `sweep` gains an argument for each of the returned stacks.
    """
    ops = list(fold.block.ops)[:-1]
    invariant = set(_invariant(ops, fold.block.args))
    _repeat([op for op in ops if recompute or op in invariant or _is_split(op)], sweep)
    read = dict.fromkeys(value for op in sweep.ops for value in captured(op))
    residuals = [value for value in read if _block_of(value) is fold.block]
    _substitute(sweep, {v: sweep.insert_arg(v.type, len(sweep.args)) for v in residuals})
    stacks = dict[SSAValue, SSAValue](zip(fold.layers, fold.stacked))
    new = [value for value in residuals if value not in stacks]
    stacks.update(zip(new, _restack(fold, new)))
    # An inner fold may have stacked its residuals for a copy that `sweep` now has.
    for op in ops:
        if isinstance(op, FoldOp):
            _restack(op, [])
    return [stacks[value] for value in residuals]


def _is_split(op: Operation) -> bool:
    """Its operand is stored anyway, so a stack of the result would be a copy."""
    return isinstance(op, ReshapeOp) and len(op.labels.consumed) == 1


def _block_of(value: SSAValue) -> Block | None:
    return value.owner if isinstance(value.owner, Block) else value.owner.parent


def _invariant(ops: Sequence[Operation], arguments: Sequence[SSAValue]) -> list[Operation]:
    """The ops that are the same in every layer, as masks are. They are never worth a stack."""
    varying, invariant = set(arguments), []
    for op in ops:
        if varying.isdisjoint(captured(op)):
            invariant.append(op)
        else:
            varying.update(op.results)
    return invariant


def _repeat(ops: Sequence[Operation], sweep: Block) -> None:
    """Starts `sweep` with copies of those of `ops` that it needs."""
    needed, wanted = [], {value for op in sweep.ops for value in captured(op)}
    for op in reversed(ops):
        if not wanted.isdisjoint(op.results):
            needed.append(op)
            wanted.update(captured(op))
    build, copies = Builder(sweep, before=sweep.first_op), {}
    for op in reversed(needed):
        build.insert(op.clone(copies))
    _substitute(sweep, copies)


def _substitute(block: Block, values: dict[SSAValue, SSAValue]) -> None:
    for op in block.walk():
        if any(operand in values for operand in op.operands):
            op.operands = [values.get(operand, operand) for operand in op.operands]


def _restack(fold: FoldOp, values: Sequence[SSAValue]) -> Sequence[SSAValue]:
    """Replaces `fold` by one that also stacks `values`, and nothing that goes unread."""
    carried, body = fold.carried.data, fold.block
    kept = [n for n, result in enumerate(fold.results) if n < carried or result.first_use]
    yields = yielded(body)
    assert body.last_op is not None and fold.parent is not None
    body.erase_op(body.last_op)
    body.add_op(YieldOp(*(yields[n] for n in kept), *values))
    body, reverse = fold.body.detach_block(0), fold.reverse is not None
    new = FoldOp(fold.count.data, fold.initial, fold.stacked, body, reverse=reverse)
    new.attributes.update(fold.attributes)
    Builder.replacing(fold).insert(new)
    for n, result in zip(kept, new.results):
        result.name_hint = fold.results[n].name_hint
        fold.results[n].replace_all_uses_with(result)
    fold.parent.erase_op(fold)
    return new.results[len(kept) :]
