"""The anatomy of the two float formats, and steps that the recipes share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from presk.numerics.machine import Number


@dataclass(frozen=True)
class Anatomy:
    integer: str
    """The integer format of the same width."""
    fraction_bits: int
    bias: int
    ln2_high: float
    """The leading bits of ln 2: few enough that any exponent times them is exact."""
    ln2_low: float

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, which lands in the sum's low bits."""
        return 1.5 * 2.0**self.fraction_bits


ANATOMY = {
    "f32": Anatomy("i32", 23, 127, 0.693145751953125, 1.4286068203094173e-06),
    "f64": Anatomy("i64", 52, 1023, 0.6931471803691238, 1.9082149292705877e-10),
}


def bits(x: Number) -> Number:
    return x.bitcast(ANATOMY[x.format].integer)


def polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    """By Horner's rule; the lowest power comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def at_most(x: Number, limit: float) -> Number:
    """Keeps a NaN. In this operand order it is one x86 instruction, and so is `at_least`."""
    return (x > limit).select(limit, x)


def at_least(x: Number, limit: float) -> Number:
    return (x < limit).select(limit, x)


def with_sign_of(magnitude: Number, x: Number) -> Number:
    return (bits(abs(magnitude)) | (bits(x) & bits(x.like(-0.0)))).bitcast(x.format)
