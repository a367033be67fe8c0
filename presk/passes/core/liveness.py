"""Removes the ops, and the parts of folds, that neither a result nor a check depends on."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.ir import Block, BlockArgument, Operation, OpResult, SSAValue

from presk.dialects.core.reductions import CheckOp
from presk.dialects.core.structure import FoldOp, yielded


def remove_unused(block: Block) -> None:
    failing = (op for op in block.walk() if not isinstance(op, FoldOp) and can_fail(op))
    pending = [*yielded(block), *(result for op in failing for result in op.results)]
    live: set[SSAValue] = set()
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            if value.owner is not block:
                pending += _sources(value)
    _sweep(block, live)


def can_fail(op: Operation) -> bool:
    return any(isinstance(inner, CheckOp) for inner in op.walk())


def _sources(value: SSAValue) -> Iterator[SSAValue]:
    assert isinstance(value, BlockArgument | OpResult)
    op, n = value.owner.parent_op() if isinstance(value.owner, Block) else value.owner, value.index
    assert op is not None
    if not isinstance(op, FoldOp):
        yield from op.operands
        yield from (result for region in op.regions for result in yielded(region.block))
    elif n < op.carried.data:
        yield from (op.operands[n], op.carries[n], op.results[n], yielded(op.block)[n])
    else:
        yield op.operands[n] if isinstance(value, BlockArgument) else yielded(op.block)[n]


def _sweep(block: Block, live: set[SSAValue]) -> None:
    for op in reversed(list(block.ops)[:-1]):
        if live.isdisjoint(op.results) and not can_fail(op):
            block.erase_op(op)
        elif isinstance(op, FoldOp):
            _narrow(op, live)
        else:
            for region in op.regions:
                _sweep(region.block, live)


def _narrow(fold: FoldOp, live: set[SSAValue]) -> None:
    body, parent, end = fold.block, fold.parent, fold.block.last_op
    assert parent is not None and end is not None
    end.operands = [value for value, result in zip(end.operands, fold.results) if result in live]
    _sweep(body, live)
    if live.issuperset((*body.args, *fold.results)):
        return
    initial = [value for value, carry in zip(fold.initial, fold.carries) if carry in live]
    stacked = [value for value, layer in zip(fold.stacked, fold.layers) if layer in live]
    for argument in [argument for argument in body.args if argument not in live]:
        body.erase_arg(argument)
    reverse = fold.reverse is not None
    narrow = FoldOp(fold.count.data, initial, stacked, fold.body.detach_block(0), reverse=reverse)
    narrow.attributes.update(fold.attributes)
    parent.insert_op_before(narrow, fold)
    for old, new in zip((result for result in fold.results if result in live), narrow.results):
        new.name_hint = old.name_hint
        old.replace_all_uses_with(new)
    parent.erase_op(fold)
