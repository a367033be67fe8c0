"""Counts and addresses as polynomials in run-time integers.

Kept symbolic until they are used, so that terms cancel, multiples show, and each partial sum can
be computed outside the loops that do not change it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from xdsl.ir import SSAValue

Monomial = tuple[SSAValue, ...]


class Int:
    __slots__ = ("terms",)

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = {monomial: c for monomial, c in terms.items() if c}

    @staticmethod
    def of(value: Int | int | SSAValue) -> Int:
        if isinstance(value, Int):
            return value
        return Int({(): value} if isinstance(value, int) else {(value,): 1})

    @staticmethod
    def product(factors: Iterable[Int | int]) -> Int:
        total = Int.of(1)
        for factor in factors:
            total *= factor
        return total

    @property
    def constant(self) -> int | None:
        return None if any(self.terms) else self.offset

    @property
    def offset(self) -> int:
        return self.terms.get((), 0)

    def is_multiple(self, divisor: int) -> bool:
        return all(c % divisor == 0 for c in self.terms.values())

    def split(self, divisor: int) -> tuple[Int, Int]:
        """`q` and `r` with `self = q·divisor + r`, where `q` takes the terms that divide."""
        quotient = Int({m: c // divisor for m, c in self.terms.items() if not m or not c % divisor})
        return quotient, self - quotient * divisor

    def __add__(self, other: Int | int) -> Int:
        terms = dict(self.terms)
        for monomial, c in Int.of(other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + c
        return Int(terms)

    def __sub__(self, other: Int | int) -> Int:
        return self + other * -1

    def __mul__(self, other: Int | int) -> Int:
        if isinstance(other, int):
            return Int({monomial: c * other for monomial, c in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right, key=id))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Int(terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Int | int) and self.terms == Int.of(other).terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))


NOUGHT = Int({})
