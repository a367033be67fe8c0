"""Which values need a cotangent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from xdsl.ir import Block, SSAValue

from presk.dialects.core.structure import FoldOp, yielded
from presk.dialects.core.types import tensor_of

Flow = tuple[SSAValue, SSAValue]


def active_values(block: Block, sources: Iterable[SSAValue] | None = None) -> set[SSAValue]:
    """The reals on a path of reals from `sources`, or any argument of `block`, to its result."""
    flows = [flow for flow in _flows(block) if all(tensor_of(v).kind == "real" for v in flow)]
    varying = _reached(block.args if sources is None else sources, flows)
    return varying & _reached(yielded(block), ((b, a) for a, b in flows))


def _flows(block: Block) -> Iterator[Flow]:
    for op in block.ops:
        if not isinstance(op, FoldOp):
            yield from ((operand, result) for operand in op.operands for result in op.results)
        elif op.count.data == 0:
            yield from zip(op.initial, op.results)
        else:
            yield from zip(op.operands, op.block.args)
            yield from _flows(op.block)
            # Each carried value is one node, so that all its forms are active or none is.
            yield from zip(yielded(op.block), op.carries)
            yield from zip(op.carries, op.results)
            yield from list(zip(yielded(op.block), op.results))[op.carried.data :]


def _reached(sources: Iterable[SSAValue], flows: Iterable[Flow]) -> set[SSAValue]:
    successors: dict[SSAValue, list[SSAValue]] = defaultdict(list)
    for source, target in flows:
        successors[source].append(target)
    reached, pending = set(), list(sources)
    while pending:
        if (value := pending.pop()) not in reached:
            reached.add(value)
            pending += successors[value]
    return reached
