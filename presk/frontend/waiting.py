"""Work that waits for types, listed by the unknowns whose solution may let it go on."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from itertools import islice
from typing import Generic, TypeVar

from presk.frontend import types
from presk.frontend.types import Type, Unknown
from presk.frontend.unify import Unifier

T = TypeVar("T")

Mark = tuple[int, int, int]


class WaitingList(Generic[T]):
    """Only what a new solution concerns is looked at again, however much is waiting."""

    def __init__(self, unifier: Unifier) -> None:
        self._unifier = unifier
        self._entries: list[tuple[T, list[Type]]] = []
        self._taken: dict[int, None] = {}
        self._watchers: dict[object, list[int]] = {}
        """By the key of a solution, numbers of entries. A stale one costs only a look."""
        self._woken: list[int] = []
        self._solutions_seen = 0

    def __iter__(self) -> Iterator[T]:
        return (item for n, (item, _) in enumerate(self._entries) if n not in self._taken)

    def add(self, item: T, seen: list[Type]) -> None:
        """`item` waits until more is known of one of the resolved types `seen`."""
        number = len(self._entries)
        self._entries.append((item, seen))
        unknowns = (part for part in types.walk(*seen) if isinstance(part, Unknown))
        for key in (*unknowns, *types.variables(*seen), *types.prefixes(*seen)):
            self._watchers.setdefault(key, []).append(number)

    def take_ready(self) -> T | None:
        """The oldest of which more is known now."""
        solutions = self._unifier.solutions
        for key in islice(reversed(solutions), len(solutions) - self._solutions_seen):
            for number in self._watchers.get(key, ()):
                heapq.heappush(self._woken, number)
        self._solutions_seen = len(solutions)
        while self._woken:
            number = heapq.heappop(self._woken)
            if number < len(self._entries) and number not in self._taken:
                item, seen = self._entries[number]
                if seen != [self._unifier.resolve(type) for type in seen]:
                    self._taken[number] = None
                    return item
        return None

    def mark(self) -> Mark:
        return len(self._entries), len(self._taken), self._unifier.mark()

    def undo(self, mark: Mark) -> None:
        """Takes back the unifier's solutions too."""
        entries, taken, solutions = mark
        del self._entries[entries:]
        while len(self._taken) > taken:
            heapq.heappush(self._woken, self._taken.popitem()[0])
        self._unifier.undo(solutions)
        self._solutions_seen = min(self._solutions_seen, solutions)
