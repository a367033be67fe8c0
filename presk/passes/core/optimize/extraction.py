"""Chooses one node of each class. A term that several readers share is paid for once."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from presk.passes.core.optimize.egraph import EGraph, Node

Cost = Callable[[int, Node], float]
_ROUNDS = 4
_NOISE = 1e-3


class Extraction:
    """Starts from the program as written, and takes a change only if the whole gets cheaper."""

    def __init__(self, graph: EGraph, roots: Sequence[int], cost: Cost) -> None:
        self._nodes = graph.nodes
        self._costs = {
            (c, node): cost(c, node) for c, nodes in graph.nodes.items() for node in nodes
        }
        # A class's first node reads only older classes, so these choices have no cycle.
        self.chosen = {each: nodes[0] for each, nodes in graph.nodes.items()}
        self.readers = Counter[int]()
        self.cost = self._count(roots, +1)
        for number in range(_ROUNDS):
            if not self._improve(shares=number % 2 == 1) and number:
                break

    def _count(self, classes: Iterable[int], change: int) -> float:
        """Adds or removes a reader of each. Returns the cost of all that this needs or frees."""
        total, pending = 0.0, list(classes)
        while pending:
            self.readers[each := pending.pop()] += change
            if self.readers[each] == (change > 0):
                total += self._costs[each, self.chosen[each]]
                pending += self.chosen[each].operands
        return total

    def _improve(self, shares: bool) -> bool:
        self._choose_unused(shares)
        before = self.cost
        for each, nodes in self._nodes.items():
            for node in nodes if self.readers[each] and len(nodes) > 1 else ():
                if node != self.chosen[each]:
                    self._try(each, node)
        return self.cost < before

    def _try(self, each: int, new: Node) -> None:
        old = self.chosen[each]
        change = self._costs[each, new] + self._count(new.operands, +1)
        change -= self._costs[each, old] + self._count(old.operands, -1)
        if change < -_NOISE and not self._reaches(new.operands, each):
            self.chosen[each] = new
            self.cost += change
        else:
            self._count(old.operands, +1)
            self._count(new.operands, -1)

    def _reaches(self, classes: Iterable[int], goal: int) -> bool:
        """What is read reaches only what is read, so a search for anything else stops there."""
        seen, pending, is_read = set[int](), list(classes), self.readers[goal]
        while pending and goal not in seen:
            if (each := pending.pop()) not in seen and (is_read or not self.readers[each]):
                seen.add(each)
                pending += self.chosen[each].operands
        return goal in seen

    def _choose_unused(self, shares: bool) -> None:
        """Gives each unread class its cheapest tree. With `shares`, others are free."""
        best = dict.fromkeys(self._nodes, math.inf)
        for each, nodes in self._nodes.items():
            if self.readers[each] and (shares or nodes[0].head in ("opaque", "leaf")):
                best[each] = 0.0
        cheapest, changed = dict[int, Node](), True
        while changed:
            changed = False
            for each, nodes in self._nodes.items():
                for node in nodes if best[each] else ():
                    cost = self._costs[each, node] + sum(best[x] for x in node.operands)
                    if cost < best[each]:
                        best[each], cheapest[each], changed = cost, node, True
        for each, node in cheapest.items():
            if not self.readers[each] and not self._reaches(node.operands, each):
                self.chosen[each] = node
