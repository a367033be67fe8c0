"""Numbers every element of a row's values, so that a tensor is just an array of *ids*.

Views then cost nothing: they move ids. A negative id is that element negated, and 0 is zero.
Elementwise arithmetic is only noted here. `Rows` makes its jobs when something needs the result,
and so can see, say, that the two halves of a rotation are one sum of two products.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from xdsl.ir import SSAValue

from presk.dialects.engine import size_of
from presk.passes.engine.constants import Constants, shape_of
from presk.support.spans import Origin

Ids = np.ndarray


@dataclass(eq=False)
class Node:
    """Owns the ids from `first`."""

    first: int
    size: int

    @property
    def ids(self) -> Ids:
        return np.arange(self.first, self.first + self.size)


@dataclass(eq=False)
class Constant(Node):
    value: SSAValue


@dataclass(eq=False)
class Stored(Node):
    """A row of the engine, element for element."""

    value: SSAValue


@dataclass(eq=False)
class Pending(Node):
    """A function of a Map job, or `narrow` for a rounding that only the cache can make."""

    function: str
    arguments: tuple[Ids, ...]
    origin: Origin | None
    made: Ids = field(init=False)
    """The id that each element has been computed as, or else its own."""

    def __post_init__(self) -> None:
        self.made = self.ids


class Elements:
    def __init__(self, constants: Constants) -> None:
        self.constants, self._known = constants, dict[SSAValue, Ids]()
        self._nodes: list[Node] = [Constant(0, 1, constants.number(0))]
        self._firsts = [0]

    def _add(self, kind: type, size: int, *fields: object) -> Ids:
        last = self._nodes[-1]
        # The gap keeps the ids of two nodes from ever looking like one run.
        self._nodes.append(node := kind(last.first + last.size + 1, size, *fields))
        self._firsts.append(node.first)
        return node.ids

    def constant(self, value: SSAValue) -> Ids:
        if value not in self._known:
            shape = shape_of(value)
            self._known[value] = self._add(Constant, math.prod(shape), value).reshape(shape)
        return self._known[value]

    def number(self, value: float) -> Ids:
        return self.constant(self.constants.number(value))

    def stored(self, value: SSAValue) -> Ids:
        if value not in self._known:
            self._known[value] = self._add(Stored, size_of(value), value)
        return self._known[value]

    def pending(self, function: str, origin: Origin | None, *arguments: Ids) -> Ids:
        """A constant factor or term comes second."""
        if function in ("add", "mul", "max") and self.is_constant(arguments[0]):
            arguments = arguments[::-1]
        spread = np.broadcast_arrays(*arguments)
        flat = tuple(each.reshape(-1) for each in spread)
        return self._add(Pending, flat[0].size, function, flat, origin).reshape(spread[0].shape)

    def nodes(self, ids: Ids) -> list[Node]:
        found, left = [], np.abs(ids).reshape(-1)
        while len(left):
            found.append(node := self._nodes[bisect_right(self._firsts, int(left.min())) - 1])
            assert left.min() < node.first + node.size, "an op has computed with ids"
            left = left[left >= node.first + node.size]
        return found

    def split(self, ids: Ids) -> Iterator[tuple[Node, np.ndarray, np.ndarray]]:
        """Each node, which of `ids` are its own, and their indices in it."""
        sizes = np.abs(ids)
        for node in self.nodes(ids):
            own = (node.first <= sizes) & (sizes < node.first + node.size)
            yield node, own, sizes[own] - node.first

    def is_constant(self, ids: Ids) -> bool:
        return all(isinstance(node, Constant) for node in self.nodes(ids))

    def current(self, ids: Ids) -> Ids:
        """With what has been computed in place of what was pending."""
        result = np.array(ids)
        for node, own, indices in self.split(ids):
            if isinstance(node, Pending):
                result[own] = np.sign(ids[own]) * node.made[indices]
        return result

    def function_of(self, ids: Ids) -> str | None:
        """The one function that all of them are pending results of."""
        functions = {n.function if isinstance(n, Pending) else None for n in self.nodes(ids)}
        return functions.pop() if len(functions) == 1 else None

    def arguments(self, ids: Ids) -> list[Ids]:
        """Of ids that have a `function_of`, whatever their signs."""
        found: list[Ids] = []
        for node, own, indices in self.split(ids):
            assert isinstance(node, Pending)
            found = found or [np.empty_like(ids) for _ in node.arguments]
            for argument, given in zip(found, node.arguments):
                argument[own] = given[indices]
        return found

    def scalar(self, ids: Ids) -> float | None:
        """The one value of all of them, if that is known now."""
        values = set[float]()
        for node, own, indices in self.split(ids):
            if not isinstance(node, Constant) or not self.constants.is_static(node.value):
                return None
            found = self.constants.evaluate(node.value).reshape(-1)[indices]
            found = np.where(ids[own] < 0, -found, found)
            values.update((float(found.min()), float(found.max())))
        return values.pop() if len(values) == 1 else None
