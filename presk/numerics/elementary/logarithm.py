"""The natural logarithm."""

from __future__ import annotations

import math

from presk.numerics.elementary.coefficients import LOG
from presk.numerics.elementary.floats import ANATOMY, bits, polynomial
from presk.numerics.machine import Number


def log(x: Number) -> Number:
    anatomy = ANATOMY[x.format]
    n, significand = _decompose(x)
    f = significand - 1
    s = f / (f + 2)
    # log(1 + f) = 2s + s³·P(s²) and 2s = f − s·f, so the exact f leads and s only corrects it.
    square = s * s
    correction = s.fma(square.fma(polynomial(square, LOG[x.format]), -f), n * anatomy.ln2_low)
    value = n.fma(anatomy.ln2_high, f) + correction
    at_the_edge = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(value, at_the_edge)


def _decompose(x: Number) -> tuple[Number, Number]:
    """n and m with x = 2^n·m and √½ ≤ m < √2."""
    anatomy = ANATOMY[x.format]
    width = anatomy.fraction_bits
    subnormal = x < 2.0 ** (1 - anatomy.bias)
    least = bits(x.like(math.sqrt(0.5)))
    shifted = bits(subnormal.select(x * 2.0**width, x)) + (bits(x.like(1)) - least)
    significand = ((shifted & (2**width - 1)) + least).bitcast(x.format)
    # The exponent field becomes a float by way of its bits: AVX2 cannot convert an i64.
    field = ((shifted >> width) | bits(x.like(anatomy.rounder))).bitcast(x.format)
    offset = x.like(anatomy.rounder + anatomy.bias)
    return field - subnormal.select(offset + width, offset), significand
