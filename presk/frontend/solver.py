"""Decides goals about dimensions, for all naturals within the bounds of the `dim`s."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice, product

from presk.frontend.types import name_of, serial_of, show
from presk.support.dims import ZERO, Dim, Rational

Bounds = Mapping[str, Dim]

_SEARCH_RANGES = {1: 4096, 2: 256, 3: 48, 4: 16}
_MAX_TRIALS = 120_000


@dataclass(frozen=True)
class Goal:
    """`left == right`, `left <= right`, `left < right`, or `|`: `right` divides `left`."""

    left: Dim
    relation: str
    right: Dim

    def __str__(self) -> str:
        if self.relation == "|":
            return f"{show(self.right)} divides {show(self.left)}"
        return f"{show(self.left)} {self.relation} {show(self.right)}"

    def is_proved(self, bounds: Bounds) -> bool:
        if self.relation == "==":
            return self.left == self.right
        if self.relation == "|":
            numbers = (self.left.offset, *(c for _, c in self.left.terms))
            return all(number % self.right.offset == 0 for number in numbers)
        slack = self.right - self.left - (1 if self.relation == "<" else 0)
        # A bound names only earlier variables, so replacing the latest first comes to an end.
        while negative := [v for v, coefficient in slack.terms if coefficient < 0]:
            if (latest := max(negative, key=serial_of)) not in bounds:
                return False
            slack = slack.substitute({latest: bounds[latest]})
        return slack.offset >= 0

    def _holds(self, left: Rational, right: Rational) -> bool:
        if self.relation == "|":
            return left % right == 0
        return {"==": left == right, "<=": left <= right, "<": left < right}[self.relation]

    def counterexample(self, bounds: Bounds) -> dict[str, int] | None:
        names = _tied((*self.left.variables, *self.right.variables), bounds)
        limits = [(name, bounds[name]) for name in names if name in bounds]
        candidates = range(_SEARCH_RANGES.get(len(names), 6) + 1)
        for numbers in islice(product(candidates, repeat=len(names)), _MAX_TRIALS):
            values = dict(zip(names, reversed(numbers)))
            if self._holds(self.left.evaluate(values), self.right.evaluate(values)):
                continue
            if all(values[name] <= bound.evaluate(values) for name, bound in limits):
                return values
        return None

    def refutation(self, bounds: Bounds) -> str:
        """Why an unproved goal is refused."""
        if not self.left.terms and not self.right.terms:
            return f"`{self}` is false"
        if (values := self.counterexample(bounds)) is None:
            return f"`{self}` cannot be proved"
        at = ", ".join(f"{name_of(name)} = {value}" for name, value in values.items())
        return f"`{self}` fails at {at}"


def _tied(variables: tuple[str, ...], bounds: Bounds) -> list[str]:
    """`variables` and all that a bound connects to them, in order of creation."""
    found, size = set(variables), -1
    while len(found) > size:
        size = len(found)
        for name, bound in bounds.items():
            if name in found or not found.isdisjoint(bound.variables):
                found.update((name, *bound.variables))
    return sorted(found, key=serial_of)


def slice_goals(start: Dim, stop: Dim, length: Dim) -> list[Goal]:
    return [Goal(ZERO, "<=", start), Goal(start, "<=", stop), Goal(stop, "<=", length)]
