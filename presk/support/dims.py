"""Dimensions: linear forms over named naturals, with rational coefficients."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

Rational = int | Fraction


def _plain(number: Rational) -> Rational:
    """Integers stay `int`, which is many times faster than `Fraction`."""
    return number if isinstance(number, int) or number.denominator != 1 else number.numerator


@dataclass(frozen=True, slots=True)
class Dim:
    """`Σ coefficient·variable + offset`. Equal forms compare equal: terms are sorted, none is 0."""

    terms: tuple[tuple[str, Rational], ...] = ()
    offset: Rational = 0

    @staticmethod
    def of(value: Dim | Rational | str) -> Dim:
        """A number as a constant, a name as a variable."""
        if isinstance(value, Dim):
            return value
        return Dim(((value, 1),)) if isinstance(value, str) else Dim((), _plain(value))

    @staticmethod
    def from_terms(terms: Iterable[tuple[str, Rational]], offset: Rational = 0) -> Dim:
        total: dict[str, Rational] = {}
        for name, coefficient in terms:
            total[name] = total.get(name, 0) + coefficient
        return Dim(tuple(sorted((n, _plain(c)) for n, c in total.items() if c)), _plain(offset))

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.terms)

    @property
    def constant(self) -> int | None:
        """The value, if this is a known integer."""
        return self.offset if not self.terms and isinstance(self.offset, int) else None

    def coefficient(self, variable: str) -> Rational:
        return next((c for name, c in self.terms if name == variable), 0)

    def __add__(self, other: Dim | Rational) -> Dim:
        other = Dim.of(other)
        if not (self.terms and other.terms):
            return Dim(self.terms or other.terms, _plain(self.offset + other.offset))
        return Dim.from_terms(self.terms + other.terms, self.offset + other.offset)

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim | Rational) -> Dim:
        return self + -Dim.of(other)

    def __mul__(self, other: Dim | Rational) -> Dim:
        """One factor must be constant."""
        other = Dim.of(other)
        if self.terms and other.terms:
            raise ArithmeticError(f"({self}) * ({other}) is not linear")
        form, factor = (other, self.offset) if other.terms else (self, other.offset)
        if factor == 1:
            return form
        return Dim.from_terms(((n, c * factor) for n, c in form.terms), form.offset * factor)

    def substitute(self, values: Mapping[str, Dim | int]) -> Dim:
        """Replaces the variables that `values` names, all at once."""
        if not any(name in values for name, _ in self.terms):
            return self
        total = Dim.of(self.offset)
        for name, coefficient in self.terms:
            total += Dim.of(values.get(name, name)) * coefficient
        return total

    def evaluate(self, values: Mapping[str, int]) -> Rational:
        return _plain(self.offset + sum(c * values[name] for name, c in self.terms))

    def format(
        self, spell: Callable[[str], str] = str, order: Callable[[str], Any] | None = None
    ) -> str:
        """As `2*N - M + 1` or `3*N/2`, the variables sorted by `order` and spelled by `spell`."""
        terms = self.terms if order is None else sorted(self.terms, key=lambda t: order(t[0]))
        parts = [(c < 0, _scaled(abs(c), spell(name))) for name, c in terms]
        if self.offset or not parts:
            parts.append((self.offset < 0, str(abs(self.offset))))
        text = "-" * parts[0][0] + parts[0][1]
        return text + "".join(f" {'-' if minus else '+'} {part}" for minus, part in parts[1:])

    def __str__(self) -> str:
        return self.format()

    def to_json(self) -> Any:
        return [[[name, str(c)] for name, c in self.terms], str(self.offset)]

    @staticmethod
    def from_json(data: Any) -> Dim:
        return Dim.from_terms(((name, Fraction(c)) for name, c in data[0]), Fraction(data[1]))


def _scaled(coefficient: Rational, name: str) -> str:
    text = name if coefficient.numerator == 1 else f"{coefficient.numerator}*{name}"
    return text if coefficient.denominator == 1 else f"{text}/{coefficient.denominator}"


ZERO, ONE = Dim.of(0), Dim.of(1)
