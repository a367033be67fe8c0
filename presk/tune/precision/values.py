"""Names the real values of a Core function, counts them, and brings them out as results."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from xdsl.ir import Block, SSAValue

from presk.analysis.formats import VIEWS, is_real
from presk.dialects.core.base import TensorOp
from presk.dialects.core.builder import Builder
from presk.dialects.core.elementwise import ConstantOp, LengthOp
from presk.dialects.core.structure import FoldOp, FunctionOp, YieldOp, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import site_of, within_of
from presk.passes.core.rewriting import replace

Dims = Mapping[str, int]
CONSTANTS = (ConstantOp, LengthOp)


def executed(block: Block, dims: Dims | None, times: int = 1) -> Iterator[tuple[TensorOp, int]]:
    """Each op that a run reaches, and how often. Without `dims` a fold's body counts once."""
    for op in block.ops:
        if isinstance(op, TensorOp):
            yield op, times
        elif isinstance(op, FoldOp) and op.count.data:
            count = 1 if dims is None else int(op.length.evaluate(dims))
            yield from executed(op.block, dims, times * count)


def names_of(function: FunctionOp) -> dict[SSAValue, str]:
    """An argument's name, or a site. The parts of one binding, as of `x^4`, are `SITE.0`, …"""
    names = {value: a.name for value, a in function.arguments.items() if is_real(value)}
    parts = Counter[str]()
    for op, _ in executed(function.block, None):
        site = site_of(op)
        if within_of(op) == site:
            name, parts[site] = f"{site}.{parts[site]}", parts[site] + 1
        else:
            name, parts[site] = site, 0
        if is_real(op.result):
            names[op.result] = name
    return names


def is_site(name: str) -> bool:
    return name.partition("/%")[2].isdecimal()


def nest_of(op: TensorOp) -> str:
    return within_of(op) or site_of(op)


def is_stored(op: TensorOp) -> bool:
    """Whether the op is the root of a nest, and so has a storage format of its own."""
    is_free = within_of(op) or isinstance(op, VIEWS + CONSTANTS)
    return is_real(op.result) and not is_free and is_site(site_of(op))


def size(value: SSAValue, dims: Dims, skipped: str = "") -> int:
    """The number of elements, leaving out axes with the name `skipped`."""
    axes = (axis for axis in tensor_of(value).axes if axis.name != skipped)
    return math.prod(int(axis.length.evaluate(dims)) for axis in axes)


def terms_of(op: TensorOp, dims: Dims) -> int:
    """How many elements the op combines into one."""
    return math.prod(int(op.extents[label].evaluate(dims)) for label in op.labels.consumed)


def set_results(block: Block, values: Sequence[SSAValue]) -> None:
    assert block.last_op is not None
    block.erase_op(block.last_op)
    block.add_op(YieldOp(*values))


def restacked(
    fold: FoldOp, layers: Sequence[SSAValue] = (), results: Sequence[SSAValue] = ()
) -> Sequence[SSAValue]:
    """Replaces the fold by one with these further operands, and returns the stacks of `results`."""
    set_results(fold.block, [*yielded(fold.block), *results])
    body, stacked = fold.body.detach_block(0), [*fold.stacked, *layers]
    new = FoldOp(fold.count.data, fold.initial, stacked, body, reverse=fold.reverse is not None)
    new.attributes.update(fold.attributes)
    kept = len(fold.results)
    replace(fold, Builder.replacing(fold).insert(new).results[:kept])
    return new.results[kept:]


def surfaced(block: Block, values: Sequence[SSAValue]) -> list[SSAValue]:
    """Each of `values` as `block` can read it: one within a fold is stacked over the layers."""
    outside: dict[SSAValue, SSAValue] = {}
    for fold in [op for op in block.ops if isinstance(op, FoldOp)]:
        if inside := [value for value in values if fold.block.is_ancestor(value.owner)]:
            outside.update(zip(inside, restacked(fold, results=surfaced(fold.block, inside))))
    return [outside.get(value, value) for value in values]
