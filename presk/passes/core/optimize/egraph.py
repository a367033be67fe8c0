"""An e-graph on plain tuples: classes of terms that are equal over ℝ."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from presk.passes.core.optimize.rules import REDUCTIONS, SCALAR_VARIABLE, Pattern, Rule

SCALAR = 0
"""The number of the shape of rank 0."""
MAX_ITERATIONS, MAX_NODES = 30, 20_000
_GROWTH, _SPARE_NODES = 8, 200
"""A small function gets a small graph: quotients of one term can be regrouped without end."""
_STEPS_PER_NODE = 30
"""Of matching. A limit on time would make the bits depend on the machine's load."""

_MUCH_SMALLER = 4
_FOLDED: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
}
_LARGEST_FOLDED = 2**14
"""Every format that a program may use holds constants between this and its inverse."""


class Node(NamedTuple):
    """`head` is a row of the scalar table, a reduction, `constant`, `fill`, `opaque` or `leaf`."""

    head: str
    form: Hashable
    """What else tells it apart: a constant's value and shape, or the number of an op or a shape."""
    operands: tuple[int, ...] = ()


Bindings = dict[str, Any]


class EGraph:
    def __init__(self) -> None:
        self._parents: list[int] = []
        self._known: dict[Node, int] = {}
        self.nodes: dict[int, list[Node]] = {}
        self.shapes: list[int] = []
        self.sources: list[Any] = []
        """For each class, the op that it was made for, or that a rule derived it from."""
        self.sizes: list[int] = [1]
        """The elements of each shape."""
        self.weights: set[int] = set()
        self.made: list[tuple[Node, Rule]] = []
        """The nodes that rules have added."""
        self.joined: dict[int, Rule] = {}
        """For a class, the first rule that found it to be one of its own parts, or a number."""
        self._steps_left = 0
        self._constants: dict[int, Fraction] = {}
        self._unions = 0

    def find(self, each: int) -> int:
        parents = self._parents
        while (parent := parents[each]) != each:
            parents[each] = each = parents[parent]
        return each

    def canonical(self, node: Node) -> Node:
        return Node(node.head, node.form, tuple(map(self.find, node.operands)))

    def size(self, each: int) -> int:
        return self.sizes[self.shapes[each]]

    def value(self, each: int) -> Fraction | None:
        return self._constants.get(self.find(each))

    def add(self, node: Node, shape: int, source: Any) -> int:
        if (known := self._known.get(node := self.canonical(node))) is not None:
            return self.find(known)
        new = self._known[node] = len(self._parents)
        self._parents.append(new)
        self.shapes.append(shape)
        self.sources.append(source)
        self.nodes[new] = [node]
        return new

    def constant(self, value: Fraction, shape: int, source: Any) -> int:
        found = self.add(Node("constant", (value, shape)), shape, source)
        self._constants[found] = value
        return found

    def _unite(self, one: int, other: int) -> None:
        """The older class stays, and with it the source's own op as the first node."""
        kept, gone = sorted((self.find(one), self.find(other)))
        if kept != gone:
            self._parents[gone] = kept
            self.nodes[kept] += self.nodes.pop(gone)
            self._unions += 1
            if gone in self._constants:
                self._constants[kept] = self._constants[gone]
            if gone in self.weights:
                self.weights.add(kept)

    def _rebuild(self) -> None:
        """Folds constants, and unites the classes of nodes that have become equal."""
        before = None
        while before != self._unions:
            before, self._known, equal = self._unions, {}, list[tuple[int, int]]()
            for each, nodes in self.nodes.items():
                nodes[:] = dict.fromkeys(map(self.canonical, nodes))
                equal += [
                    (each, o) for n in nodes if (o := self._known.setdefault(n, each)) != each
                ]
            for each, nodes in list(self.nodes.items()):
                if each not in self._constants and (value := self._folded(nodes)) is not None:
                    equal.append(
                        (each, self.constant(value, self.shapes[each], self.sources[each]))
                    )
            for pair in equal:
                self._unite(*pair)

    def _folded(self, nodes: list[Node]) -> Fraction | None:
        for head, _, operands in nodes:
            if (head in _FOLDED or head == "fill") and all(x in self._constants for x in operands):
                values = [self._constants[x] for x in operands]
                if head == "div" and not values[1]:
                    continue
                value = values[0] if head == "fill" else _FOLDED[head](*values)
                if not value or 1 / _LARGEST_FOLDED <= abs(value) <= _LARGEST_FOLDED:
                    return value
        return None

    def saturate(self, rules: Sequence[Rule]) -> str | None:
        """Applies the rules until nothing changes. Returns the limit that stopped it, if any."""
        room = min(MAX_NODES, _GROWTH * len(self._known) + _SPARE_NODES)
        self._steps_left = _STEPS_PER_NODE * room
        for _ in range(MAX_ITERATIONS):
            self._rebuild()
            before, by_head = (self._unions, len(self._parents)), defaultdict(list)
            for each, nodes in self.nodes.items():
                for head in () if each in self._constants else dict.fromkeys(n.head for n in nodes):
                    by_head[head].append(each)
            for rule in rules:
                left = rule.patterns[0]
                assert isinstance(left, tuple)
                matches = [
                    (each, found)
                    for each in by_head[left[0]]
                    for found in self._matches(left, each, {})
                    if rule.small is None or self._is_small(found[rule.small], each)
                ]
                for each, found in matches:
                    if len(self._known) < room:
                        self._apply(rule, found, each)
                if len(self._known) >= room or self._steps_left <= 0:
                    self._rebuild()
                    return "nodes" if self._steps_left > 0 else "steps"
            if before == (self._unions, len(self._parents)):
                return None
        self._rebuild()
        return "iterations"

    def _apply(self, rule: Rule, found: Bindings, each: int) -> None:
        count, right = len(self._parents), rule.patterns[1]
        built = self._filled(self._built(right, found, each), each)
        self.made += [(self.nodes[new][0], rule) for new in range(count, len(self._parents))]
        if not isinstance(right, tuple):
            self.joined.setdefault(each, rule)
        self._unite(each, built)

    def _is_small(self, part: int, whole: int) -> bool:
        return part not in self.weights and _MUCH_SMALLER * self.size(part) <= self.size(whole)

    def _matches(self, pattern: Pattern, each: int, found: Bindings) -> Iterator[Bindings]:
        each = self.find(each)
        self._steps_left -= 1
        if isinstance(pattern, str):
            if pattern in found:
                if found[pattern] == each:
                    yield found
            elif pattern != SCALAR_VARIABLE or self.shapes[each] == SCALAR:
                yield found | {pattern: each}
        elif not isinstance(pattern, tuple):
            if self._constants.get(each) == pattern:
                yield found
        # There are endless ways to spell a constant, and none is of use.
        elif each not in self._constants and self._steps_left > 0:
            head, (first, *rest) = pattern
            for node in self.nodes[each]:
                if node.head != head:
                    continue
                given = found | {head: (node.form, each)} if head in REDUCTIONS else found
                for more in self._matches(first, node.operands[0], given):
                    yield from self._matches(rest[0], node.operands[1], more) if rest else (more,)

    def _built(self, pattern: Pattern, found: Bindings, root: int) -> int:
        if isinstance(pattern, str):
            return found[pattern]
        if not isinstance(pattern, tuple):
            return self.constant(pattern, SCALAR, self.sources[root])
        head, operands = pattern[0], tuple(self._built(each, found, root) for each in pattern[1])
        if head in REDUCTIONS:
            form, original = found[head]
            return self.add(
                Node(head, form, operands), self.shapes[original], self.sources[original]
            )
        shape = max(self.shapes[each] for each in operands)
        return self.add(Node(head, None, operands), shape, self.sources[root])

    def _filled(self, each: int, like: int) -> int:
        """A rule may leave a scalar where there was a tensor, as `s + 0` does."""
        if (shape := self.shapes[like]) == self.shapes[each]:
            return each
        return self.add(Node("fill", shape, (each,)), shape, self.sources[like])
