"""Finds the cheapest realization within a budget.

The search proposes candidates, the cheapest first, from estimates that it rescales by measuring on
its own part of the data. The first whose upper limit on the other part fits is the result. No
number from that part reaches the search.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from presk.support.diagnostics import PreskError
from presk.support.memory import require_memory
from presk.tune import calibration, menus
from presk.tune.budget import Budget, OverBudget
from presk.tune.certificate import claim
from presk.tune.judge import Judge, Measurement
from presk.tune.knapsack import Items, Picks, cheapest, cost_of, loss_of
from presk.tune.menus import Record, Widths
from presk.tune.subject import Progress, Sample, Subject

_BYTES_OF_CANDIDATES = 2
"""For each weight: its code, and that code once more in a file and in a panel."""
_AIM = 0.88
"""The share of the budget to aim at, so that other data will most likely fit too."""
_NEAR = (0.78, 0.97)
_ROUNDS, _MOST_ROUNDS = 3, 6
_RETREATS = (0.75, 0.55, 0.3)
"""Shares of a refused candidate's error, to try next."""
_OPTIMISM = 1.9
"""About how far the upper limit of a KL is above its estimate."""
_HOPELESS = 4.0
_WASTEFUL = 0.25
_NOTICEABLE = 0.2
"""A share of the budget that 8-bit activations may take from the smallest weights."""


def across_gap(points: list[tuple[float, float]], power: int) -> float | None:
    """The estimate to aim at, if all that fits wastes most of the budget and the rest is over it.

    `points` are strains to the `power`, each with its estimate. Such a gap comes of estimates that
    are right for some matrices and far too low for others, so that no one factor mends them.
    """
    under, over = [p for p in points if p[0] <= 1], [p for p in points if 1 < p[0] < math.inf]
    if not under or not over or max(under)[0] > _WASTEFUL**power:
        return None
    (low, safe), (high, bold) = max(under), min(over)
    return safe + (bold - safe) * (_AIM**power - low) / (high - low)


@dataclass(frozen=True)
class Candidate:
    name: str
    record: Record


def aimed_loss(tried: Sequence[tuple[float, float]], power: int) -> float:
    """The estimate to ask for next, from the estimates and strains so far.

    Errors have a floor, so a line between two that enclose the aim beats a proportion.
    """
    points = [(loss, (min(max(strain, 1e-3), 1e3) / _AIM) ** power) for loss, strain in tried]
    below = max((point for point in points if point[1] <= 1), default=None)
    above = min((point for point in points if point[1] > 1), default=None)
    if below is None or above is None or above[0] <= below[0]:
        return points[-1][0] / points[-1][1]
    return below[0] + (above[0] - below[0]) * (1 - below[1]) / (above[1] - below[1])


class Solver:
    def __init__(
        self, subject: Subject, budget: Budget, scratch: Callable[[], Path], progress: Progress
    ) -> None:
        """`scratch` names a new file for a candidate's codes."""
        self._subject, self._budget, self._scratch = subject, budget, scratch
        self.progress, self._hash = progress, None
        if budget.bounds_logits:
            subject.require_logits()
        if (weights := subject.weights) is not None:
            count = sum(map(math.prod, weights.shapes().values()))
            require_memory(weights.size("f32") + _BYTES_OF_CANDIDATES * count, "solving")
        if (path := budget.calibration) is None:
            self._data = subject.own_data(budget.seed, progress)
        else:
            self._hash = calibration.file_digest(path)
            self._data = calibration.divide(path, subject.read(path, None), budget.seed)
        self._judge = Judge(subject, budget.limits, self._data.steering)
        # A KL grows as the square of the rounding errors, and the other metrics as they do.
        self._power = 1 if budget.limits[0][0] == "kl" else 2

    def solve(self) -> Record:
        """The record, with its certificate."""
        limits, refused = self._budget.limits, []
        # Before statistics and codes take their share of the memory.
        self.progress(f"the reference is {self._judge.reference}")
        for candidate in self._candidates():
            measured = self._measure(candidate, self._data.held_out, "testing")
            if measured is None:
                continue
            certificate = measured.certificate(limits, self._data.what, self._hash)
            if (strain := measured.losses.strain(limits)) <= 1:
                return candidate.record | {"certificate": certificate}
            self.progress(f"{candidate.name}: refused, at {claim(certificate)}")
            refused.append((strain, -len(refused), candidate.name, certificate))
        *_, name, least = min(refused, key=lambda each: each[:2])
        raise OverBudget(
            f"nothing meets the budget; the least error reached is {claim(least)}, with {name}"
        )

    def frontier(self) -> Iterator[tuple[Candidate, Measurement]]:
        """Candidates from small to exact, measured on the search's data."""
        candidates = []
        if (menu := self._widths) is not None:
            items = menu.choices(8)
            totals = [loss_of(items, [n] * len(items)) for n in range(len(menu.widths))]
            candidates = [self._of_picks(menu, cheapest(items, each), 8) for each in totals]
        for candidate in (*candidates, *self._uniform(), Candidate("f32", menus.F32)):
            if measured := self._measure(candidate, self._data.steering, "plotting"):
                yield candidate, measured

    @cached_property
    def _widths(self) -> Widths | None:
        return Widths.of(self._subject, self._budget, self._data.fitting, self.progress)

    def _uniform(self) -> list[Candidate]:
        pairs = menus.uniform(self._subject, self._budget, integers=self._widths is None)
        return [Candidate(name, record) for name, record in pairs]

    def _candidates(self) -> Iterator[Candidate]:
        if (menu := self._widths) is not None:
            for activations in self._activations(menu):
                yield from self._searched(menu, activations)
        for candidate in self._uniform():
            if self._strain(candidate) <= 1:
                yield candidate
        yield Candidate("f32", menus.F32)

    def _activations(self, menu: Widths) -> tuple[int, ...]:
        """Narrow ones are faster, but only the weights count as bytes."""
        if self._budget.minimize == "bytes" and self._power == 1:
            narrow, wide = (loss_of(x, cheapest(x, 0)) for x in map(menu.choices, (8, 16)))
            if narrow - wide > _NOTICEABLE * self._first_guess(menu.choices(8)):
                return (16,)
        return 8, 16

    def _searched(self, menu: Widths, activations: int) -> Iterator[Candidate]:
        items, tried = menu.choices(activations), dict[Picks, tuple[float, Candidate]]()
        allowed, safest = self._first_guess(items), cheapest(items, 0)
        if self._power == 1 and loss_of(items, safest) > _HOPELESS * allowed:
            return
        while (picks := cheapest(items, allowed)) not in tried and len(tried) < _MOST_ROUNDS:
            candidate = self._of_picks(menu, picks, activations)
            tried[picks] = (strain := self._strain(candidate)), candidate
            has_fit = any(each <= _NEAR[1] for each, _ in tried.values())
            points = [(each**self._power, loss_of(items, p)) for p, (each, _) in tried.items()]
            if len(tried) >= _ROUNDS and (between := across_gap(points, self._power)):
                allowed = between
                continue
            if _NEAR[0] <= strain <= _NEAR[1] or (has_fit and len(tried) >= _ROUNDS):
                break
            points = [(loss_of(items, each), strain) for each, (strain, _) in tried.items()]
            allowed = aimed_loss(points, self._power)
        if not (fitting := [picks for picks, (strain, _) in tried.items() if strain <= 1]):
            return
        best = min(fitting, key=lambda picks: cost_of(items, picks))
        yield tried[best][1]
        offered = {best}
        for share in _RETREATS:
            if (picks := cheapest(items, loss_of(items, best) * share**self._power)) not in offered:
                offered.add(picks)
                yield self._of_picks(menu, picks, activations)

    def _first_guess(self, items: Items) -> float:
        metric, limit = self._budget.limits[0]
        if metric == "kl":
            return _AIM * limit / _OPTIMISM
        return loss_of(items, [max(len(choices) - 2, 0) for choices in items])

    def _of_picks(self, menu: Widths, picks: Picks, activations: int) -> Candidate:
        name = f"{menu.mean_bits(picks):.2f}-bit weights and {activations}-bit activations"
        return Candidate(name, menu.record(picks, activations, self._scratch()))

    def _strain(self, candidate: Candidate) -> float:
        """The share of the budget that the test is expected to find."""
        if (measured := self._measure(candidate, self._data.steering, "measuring")) is None:
            return math.inf
        strain = measured.losses.strain(self._budget.limits, len(self._data.held_out))
        self.progress(f"{candidate.name}: {strain:.0%} of the budget")
        return strain

    def _measure(self, candidate: Candidate, samples: list[Sample], why: str) -> Measurement | None:
        """None if a weight overflows its format."""

        def progress(text: str) -> None:
            self.progress(f"{why} {candidate.name}: {text}")

        try:
            return self._judge.measure(json.dumps(candidate.record), samples, progress)
        except PreskError as failure:
            if any(diagnostic.code == "E7007" for diagnostic in failure.diagnostics):
                return None
            raise
