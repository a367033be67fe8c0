"""The nests of a realized function as a graph, and the name that a declaration has for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache

from xdsl.ir import OpResult, SSAValue

from presk.analysis.nests import Nest, read_behind
from presk.analysis.nodes import QUANTIZES, op_name, reads_weights
from presk.dialects.core.index_form import Call, Expr, Read, walk
from presk.dialects.core.structure import FunctionOp, yielded
from presk.dialects.realize import ROUND, GroupOp, NestOp, QuantizeOp
from presk.dialects.syntax import TextAttr

_ONE_OP = ("chain", "rotation", "softmax", "add_norm", "norm", "rows")
"""The classes that a declaration treats as one op. So it does attention, which has more steps."""
_PLAIN = ("map", "copy", "sum", "maximum", "any")


class Flow:
    def __init__(self, function: FunctionOp) -> None:
        self.nests = {op: Nest(op) for op in function.walk() if isinstance(op, NestOp)}
        self._readers: dict[Nest, list[Nest]] = {nest: [] for nest in self.nests.values()}
        for nest in self.nests.values():
            for producer in self._producers(nest):
                self._readers[producer].append(nest)
        self._results = set(map(self._maker, yielded(function.block)))
        self.name = cache(self._name)

    def key(self, nest: Nest) -> str:
        first = self._maker(nest.reads[0].source) if nest.reads else None
        after = f" after {self._neighbour(first)}" if first else ""
        feeds = "".join(f" feeds {self._neighbour(reader)}" for reader in self._readers[nest][:1])
        return self.name(nest) + after + feeds

    def _neighbour(self, nest: Nest) -> str:
        return "act_quant" if (name := self.name(nest)).startswith("act_quant") else name

    def _maker(self, value: SSAValue) -> Nest | None:
        if isinstance(value, OpResult) and isinstance(value.op, GroupOp):
            value = yielded(value.op.block)[value.index]
        return self.nests.get(value.owner) if isinstance(value.owner, NestOp) else None

    def _producers(self, nest: Nest) -> list[Nest]:
        return list(dict.fromkeys(filter(None, (self._maker(r.source) for r in nest.reads))))

    def _name(self, nest: Nest) -> str:
        group, name = nest.op.parent_op(), op_name(nest)
        assert isinstance(group, GroupOp)
        if isinstance(format := nest.op.root.attributes.get(QUANTIZES), TextAttr):
            return f"{name}:{format.data}"
        if isinstance(nest.op.root, QuantizeOp):
            return f"{name}:{nest.op.root.format}"
        if group.kind.data == "attention" and nest in self.attention(group):
            return "attention"
        if group.kind.data in _ONE_OP and name in _PLAIN:
            return group.kind.data
        role = nest.is_product and reads_weights(nest) and self._role(nest)
        return f"{name}:{role}" if role else name

    def attention(self, group: GroupOp) -> list[Nest]:
        """From the group's first contraction to its last."""
        nests = [self.nests[op] for op in group.nests]
        ends = [n for n, nest in enumerate(nests) if nest.is_product]
        return nests[ends[0] : ends[-1] + 1] if ends else []

    # Roles

    def _role(self, nest: Nest) -> str | None:
        between = [nest, *_reached(nest, self._readers.__getitem__, _is_no_product)]
        for product in (reader for each in between for reader in self._readers[each]):
            if _is_bilinear(product):
                is_left = self._maker_of(_factors(product)[0]) in between
                if not any(map(_is_bilinear, self._products(product, self._readers.__getitem__))):
                    return None if is_left else "v"
                return "q" if is_left else "k"
        before = self._products(nest, self._producers, self._is_step)
        if before:
            return "o" if any(map(_is_bilinear, before)) else "down"
        steps = [nest, *_reached(nest, self._readers.__getitem__, self._is_step)]
        readers = [reader for step in steps for reader in self._readers[step]]
        if any(reader.is_product for reader in readers):
            return "gate" if self._gates(steps) else "up"
        is_chosen = any(reader.kind in ("argmax", "draw") for reader in readers)
        return "head" if is_chosen or not self._results.isdisjoint(steps) else None

    def _maker_of(self, factor: Expr) -> Nest | None:
        read = read_behind(factor)
        return read and self._maker(read.source)

    def _is_step(self, nest: Nest) -> bool:
        """An elementwise nest that is no part of a norm or a softmax."""
        near = (*self._readers[nest], *self._producers(nest))
        return nest.kind == "map" and all(n.kind not in ("sum", "max") for n in near)

    def _products(
        self,
        nest: Nest,
        neighbours: Callable[[Nest], Iterable[Nest]],
        passes: Callable[[Nest], bool] | None = None,
    ) -> list[Nest]:
        between = [nest, *_reached(nest, neighbours, passes or _is_no_product)]
        return [other for each in between for other in neighbours(each) if other.is_product]

    def _gates(self, steps: list[Nest]) -> bool:
        """Whether the result passes a curve, and then meets that of another contraction."""
        curves = (
            node
            for step in steps[1:]
            for node in walk(step.pieces[0].value)
            if isinstance(node, Call)
            and node.function not in ("add", "mul")
            and not node.function.startswith(ROUND)
        )
        sources = (node.source for node in walk(*curves) if isinstance(node, Read))
        is_curved = any(self._maker(source) in steps for source in sources)
        others = (self._products(step, self._producers, self._is_step) for step in steps[1:])
        return is_curved and any(len(set(products)) > 1 for products in others)


def _reached(
    start: Nest, neighbours: Callable[[Nest], Iterable[Nest]], passes: Callable[[Nest], bool]
) -> Iterator[Nest]:
    """Near ones only, since a residual stream leads everywhere."""
    found = [start]
    for nest in found:
        if len(found) < 16:
            new = [other for other in neighbours(nest) if other not in found and passes(other)]
            found += new
            yield from new


def _is_no_product(nest: Nest) -> bool:
    return not nest.is_product


def _is_bilinear(nest: Nest) -> bool:
    return nest.is_product and not reads_weights(nest)


def _factors(nest: Nest) -> tuple[Expr, ...]:
    product = nest.pieces[0].value
    assert isinstance(product, Call)
    return product.arguments
