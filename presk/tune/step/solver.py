"""Narrows the functions or the values of a step, as far as a budget on its update allows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from presk.numerics.formats import NAMED
from presk.tune.step.subject import StepSubject
from presk.tune.step.values import StoredValues, record

_WIDEST_FIRST = ("f64", "f32", "bf16")
_NO_GAP = 1e-300


@dataclass(frozen=True)
class Choice:
    format: str
    gap: float
    """What it adds, alone, to the default's own gap, as a root-sum-square."""
    saved: int
    """Bytes."""


class StepSolver:
    """The default is `f32` if that meets the budget, and else `f64`."""

    def __init__(
        self,
        subject: StepSubject,
        values: StoredValues,
        budget: float,
        grain: str,
        progress: Callable[[str], None],
    ) -> None:
        self._subject, self._budget, self._progress = subject, budget, progress
        self._key = "functions" if grain == "function" else "storage"
        self._elements = values.by_function() if grain == "function" else values.by_value()
        self.default, self._base = "f32", subject.update_gap("f32")
        if self._base > budget:
            self.default, self._base = "f64", subject.update_gap("f64")
        self._offers = self._measure_each() if self._base <= budget else {}
        self._taken = dict.fromkeys(self._offers, 0)
        """For each name, its place among its offers."""

    @property
    def choices(self) -> dict[str, Choice]:
        return {name: self._offers[name][n] for name, n in self._taken.items() if n}

    @property
    def realize(self) -> str:
        formats = {name: choice.format for name, choice in self.choices.items()}
        return record(self.default, self._key, formats)

    @property
    def estimate(self) -> float:
        return math.hypot(self._base, *(choice.gap for choice in self.choices.values()))

    def _measure_each(self) -> dict[str, list[Choice]]:
        """Each name's formats that fit the budget alone, from the default down."""
        offers, width = {}, NAMED[self.default].width
        for number, (name, count) in enumerate(self._elements.most_common(), 1):
            offers[name] = [Choice(self.default, 0, 0)]
            for format in _WIDEST_FIRST[_WIDEST_FIRST.index(self.default) + 1 :]:
                self._progress(f"measuring {name} in {format} ({number} of {len(self._elements)})")
                gap = self._subject.update_gap(record(self.default, self._key, {name: format}))
                if gap > self._budget:
                    break
                added = math.sqrt(max(gap**2 - self._base**2, 0))
                offers[name].append(Choice(format, added, count * (width - NAMED[format].width)))
        return offers

    def narrow(self) -> None:
        """Greedily, by the bytes saved for each unit of gap."""
        while True:
            room, moves = self._budget**2 - self.estimate**2, []
            for name, n in self._taken.items():
                for now, then in zip(self._offers[name][n : n + 1], self._offers[name][n + 1 :]):
                    if then.gap**2 - now.gap**2 <= room:
                        gain = (then.saved - now.saved) / max(then.gap - now.gap, _NO_GAP)
                        moves.append((gain, name))
            if not moves:
                return
            self._taken[max(moves)[1]] += 1

    def verify(self) -> float:
        """Widens the worst until the whole fits, or all is in the default. Returns the gap."""
        while choices := self.choices:
            self._progress(f"measuring the whole, with {len(choices)} narrowed")
            if (gap := self._subject.update_gap(self.realize)) <= self._budget:
                return gap
            self._taken[max(choices, key=lambda name: choices[name].gap)] -= 1
        return self._base
