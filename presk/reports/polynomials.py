"""Polynomials in the dimensions, with exact coefficients."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

from presk.reports.notation import tex_name
from presk.support.dims import Dim, Rational

Monomial = tuple[str, ...]
"""Its variables in order, each as often as its exponent."""

_POWERS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[Monomial, Rational], ...] = ()
    """The highest degree first."""

    @staticmethod
    def summed(terms: Iterable[tuple[Monomial, Rational]]) -> Polynomial:
        total = defaultdict[Monomial, Rational](int)
        for monomial, coefficient in terms:
            total[monomial] += coefficient
        kept = (term for term in total.items() if term[1])
        return Polynomial(tuple(sorted(kept, key=lambda term: (-len(term[0]), term[0]))))

    @staticmethod
    def product(lengths: Iterable[Dim], factor: Rational = 1) -> Polynomial:
        found = Polynomial.summed([((), factor)])
        for dim in lengths:
            linear = [((), dim.offset), *(((name,), c) for name, c in dim.terms)]
            pairs = ((x, y) for x in found.terms for y in linear)
            found = Polynomial.summed((tuple(sorted(m + n)), c * d) for (m, c), (n, d) in pairs)
        return found

    @staticmethod
    def total(parts: Iterable[Polynomial]) -> Polynomial:
        return Polynomial.summed(term for part in parts for term in part.terms)

    def at(self, values: Mapping[str, int]) -> int:
        return int(sum(c * math.prod(values[name] for name in m) for m, c in self.terms))

    @cached_property
    def _from_one(self) -> dict[Monomial, Rational]:
        """In variables that count from 1."""
        shifted = (Polynomial.product((Dim.of(x) + 1 for x in m), c) for m, c in self.terms)
        return dict(Polynomial.total(shifted).terms)

    def covers(self, other: Polynomial) -> bool:
        """Whether it is proved to be no less wherever all variables are at least 1."""
        own, others = self._from_one, other._from_one
        return all(own.get(m, 0) >= others.get(m, 0) for m in own.keys() | others.keys())

    def _spelled(self, power: Callable[[str, int], str], times: str) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            factors = [power(name, monomial.count(name)) for name in dict.fromkeys(monomial)]
            number = [str(abs(coefficient))] * (abs(coefficient) != 1 or not factors)
            text += (" - " if coefficient < 0 else " + ") + times.join(number + factors)
        return text.removeprefix(" + ").strip() or "0"

    def __str__(self) -> str:
        return self._spelled(lambda name, n: name + str(n).translate(_POWERS) * (n > 1), "·")

    @property
    def tex(self) -> str:
        return self._spelled(lambda name, n: f"{{{tex_name(name)}}}" + f"^{{{n}}}" * (n > 1), r"\,")

    def to_json(self, names: Sequence[str]) -> list[Any]:
        return [
            [[m.count(name) for name in names], int(c) if c.denominator == 1 else str(Fraction(c))]
            for m, c in self.terms
        ]
