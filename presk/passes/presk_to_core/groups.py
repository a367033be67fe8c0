"""Finds the values of one function's body that are not stored, and so not rounded on storing.

Walking backwards, an elementwise binding that nothing has claimed is the root of a group. The
parts of one binding, such as the products of `x^4`, are not stored either.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from xdsl.ir import Block, Operation, SSAValue, Use

from presk.dialects.core.base import TensorOp
from presk.dialects.core.elementwise import MapOp
from presk.dialects.core.structure import YieldOp
from presk.dialects.presk.expressions import DropoutOp
from presk.dialects.syntax import set_within, site_of

MAX_NODES = 64
"""Of a group's expression, as a tree."""


def interior_ops(block: Block, training: bool = False) -> dict[Operation, str]:
    """The site of its nest's root, for each op that is not one."""
    ops = [op for op in block.ops if isinstance(op, TensorOp) and site_of(op)]
    parts = Counter(map(site_of, ops))
    within: dict[Operation, str] = {}
    roots: dict[Operation, TensorOp] = {}
    copies: dict[Operation, int] = {}
    nodes: dict[Operation, int] = {}
    for op in reversed(ops):
        site, readers = site_of(op), [use.operation for use in _uses(op.result, training)]
        if parts[site] > 1:
            if readers and all(site_of(r) == site and r.parent is block for r in readers):
                within[op] = site
        elif isinstance(op, MapOp) and op.tensor.kind == "real":
            reads, root = len(op.operands) * _visits(op), next(map(roots.get, readers), None)
            if root is not None and all(roots.get(reader) is root for reader in readers):
                count = sum(copies[reader] * _visits(reader) for reader in readers)
                if op.tensor == root.tensor and nodes[root] + count * reads <= MAX_NODES:
                    roots[op], copies[op], within[op] = root, count, site_of(root)
                    nodes[root] += count * reads
                    continue
            roots[op], copies[op], nodes[op] = op, 1, 1 + reads
    return within


def mark_interior_ops(block: Block, results: Sequence[SSAValue]) -> None:
    """Of a block that is still being built, and will yield `results`."""
    block.add_op(end := YieldOp(*results))
    for op, site in interior_ops(block).items():
        set_within(op, site)
    block.erase_op(end)


def _visits(op: Operation) -> int:
    return 2 if isinstance(op, MapOp) and op.function.data in ("max", "min") else 1


def _uses(value: SSAValue, training: bool) -> Iterator[Use]:
    """Outside training a dropout is absent."""
    for use in value.uses:
        if isinstance(op := use.operation, DropoutOp) and not training and use.index == 2:
            yield from _uses(op.results[0], training)
        else:
            yield use
