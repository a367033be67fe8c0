"""Reals in decimal."""

from __future__ import annotations

import math

import flint

from presk.interp.reals import Real, arb, precision
from presk.support.decimals import placed

_LARGEST_EXACT_EXPONENT = 100_000


def format_real(value: Real | float, digits: int = 12) -> str:
    """Rounded to nearest at `digits` significant digits: `0.00001`, `1200`, `-2.5e20`, `nan`."""
    real = arb(value if isinstance(value, arb) else float(value)).mid()
    if not real.is_finite():
        return str(float(real))
    if real.is_zero():
        return "0"
    mantissa, exponent = map(int, real.man_exp())
    figures, power = _significant(abs(mantissa), exponent, digits)
    return "-" * (mantissa < 0) + placed(figures.rstrip("0"), power, digits)


def _significant(mantissa: int, exponent: int, digits: int) -> tuple[str, int]:
    """The digits of `mantissa·2^exponent`, and the power of ten of the first."""
    with precision(64 + abs(exponent).bit_length()):
        logarithm = arb((mantissa, exponent)).log() / arb.const_log10()
        power = int(logarithm.lower().floor().unique_fmpz())
    # The estimate may be one too low, and rounding may carry.
    while len(figures := str(_scaled(mantissa, exponent, digits - 1 - power, digits))) > digits:
        power += 1
    return figures, power


def _scaled(mantissa: int, exponent: int, shift: int, digits: int) -> flint.fmpz:
    """The integer nearest to `mantissa·2^exponent·10^shift`, ties to even."""
    if abs(exponent) > _LARGEST_EXACT_EXPONENT + mantissa.bit_length():
        with precision(math.ceil(digits * math.log2(10)) + 128 + abs(shift).bit_length()):
            scaled = arb((mantissa, exponent)) * arb(10) ** shift
            return (scaled + 0.5).mid().floor().unique_fmpz()
    above = (mantissa << max(exponent, 0)) * 10 ** max(shift, 0)
    below = (1 << max(-exponent, 0)) * 10 ** max(-shift, 0)
    quotient, rest = divmod(above, below)
    # Python refuses to print very long integers; flint does not.
    return flint.fmpz(quotient + (2 * rest + quotient % 2 > below))
