"""Gives each of many items one of its choices, for the least cost within a total loss."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

Picks = tuple[int, ...]


@dataclass(frozen=True)
class Choice:
    cost: float
    loss: float


Items = Sequence[Sequence[Choice]]


def cheapest(items: Items, allowed: float) -> Picks:
    """The number of each item's choice. If nothing fits, those that lose the least.

    It takes the step that saves the most for its loss, for as long as any fits. That is within one
    step of the best.
    """
    picks = [min(range(len(c)), key=lambda n, c=c: (c[n].loss, c[n].cost)) for c in items]
    spare, steps = allowed - loss_of(items, picks), list[tuple[float, int, int]]()

    def offer(item: int) -> None:
        now = items[item][picks[item]]
        prices = [
            ((choice.loss - now.loss) / (now.cost - choice.cost), item, number)
            for number, choice in enumerate(items[item])
            if choice.cost < now.cost and choice.loss - now.loss <= spare
        ]
        if prices:
            heapq.heappush(steps, min(prices))

    for item in range(len(items)):
        offer(item)
    while steps:
        _, item, number = heapq.heappop(steps)
        if (added := items[item][number].loss - items[item][picks[item]].loss) <= spare:
            picks[item], spare = number, spare - added
        offer(item)
    return tuple(picks)


def loss_of(items: Items, picks: Sequence[int]) -> float:
    return sum(choices[pick].loss for choices, pick in zip(items, picks))


def cost_of(items: Items, picks: Sequence[int]) -> float:
    return sum(choices[pick].cost for choices, pick in zip(items, picks))
