"""Gives a fused group one form, however its source was spelled. Changes no bit."""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from presk.dialects.core.base import Subscripts, SubscriptsAttr, TensorOp
from presk.dialects.core.builder import Builder
from presk.dialects.core.elementwise import MapOp
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import GroupOp, NestOp
from presk.passes.core.rewriting import replace


def tidy(group: GroupOp) -> None:
    """Acts on the tensors that only the group reads."""
    for nest in group.nests:
        if nest.result in yielded(group.block) or not isinstance(nest.root, MapOp | ContractOp):
            continue
        if _is_cheaper_than_a_store(nest):
            _compute_in_readers(nest)
        else:
            _lay_rows_last(nest)


def _readers(nest: NestOp) -> list[NestOp]:
    owners = (use.operation.parent_op() for use in nest.result.uses)
    return list(dict.fromkeys(owner for owner in owners if isinstance(owner, NestOp)))


def _is_cheaper_than_a_store(nest: NestOp) -> bool:
    """One operation of a stored row and one number, as in centring it or scaling it."""
    root = nest.root
    if not isinstance(root, MapOp) or root.function.data not in ("add", "sub", "mul", "div"):
        return False
    whole, shift = sorted(root.operands, key=lambda value: -tensor_of(value).rank)
    within_a_row = set(root.domain(root.labels.result)) - set(nest.schedule.data.tiled)
    readers = _readers(nest)
    return (
        whole.owner not in list(nest.block.ops)
        and bool(within_a_row)
        and within_a_row.isdisjoint(root.labels.operands[list(root.operands).index(shift)])
        and len(readers) <= 2
        and all(reader.pipeline.data.arith == nest.pipeline.data.arith for reader in readers)
        and not any(isinstance(reader.root, ContractOp) for reader in readers)
    )


def _compute_in_readers(nest: NestOp) -> None:
    for reader in _readers(nest):
        first, copies = next(iter(reader.block.ops)), dict[SSAValue, SSAValue]()
        for op in nest.block.ops:
            if isinstance(op, TensorOp):
                copy = op.rebuilt([copies.get(value, value) for value in op.operands])
                reader.block.insert_op_before(copy, first)
                copies[op.result] = copy.result
        for use in list(nest.result.uses):
            if use.operation.parent is reader.block:
                use.operation.operands[use.index] = copies[nest.root.result]
    nest.detach()
    nest.erase()


def _lay_rows_last(nest: NestOp) -> None:
    """The axes that tiles cut come first, so that each row of a tile is contiguous."""
    root, tiled = nest.root, nest.schedule.data.tiled
    labels = root.labels.result
    order = sorted(range(len(labels)), key=lambda axis: labels[axis] not in tiled)

    def arranged(own: str) -> str:
        return "".join(own[axis] for axis in order)

    def reading(op: TensorOp) -> Subscripts:
        pairs = zip(op.operands, op.labels.operands)
        operands = (arranged(own) if value is nest.result else own for value, own in pairs)
        return Subscripts(tuple(operands), op.labels.result)

    users = (use.operation for use in nest.result.uses)
    readers = {op: reading(op) for op in users if isinstance(op, TensorOp)}
    # The order of the axes that an op consumes is part of its meaning.
    if order == sorted(order) or any(op.labels.consumed != s.consumed for op, s in readers.items()):
        return
    tensor = root.tensor.with_axes(tuple(root.tensor.axes[axis] for axis in order))
    turned = root.rebuilt(root.operands, Subscripts(root.labels.operands, arranged(labels)), tensor)
    replace(root, Builder.replacing(root).insert(turned).results)
    Rewriter.replace_value_with_new_type(nest.result, tensor.type)
    for op, subscripts in readers.items():
        op.subscripts = SubscriptsAttr(subscripts)
