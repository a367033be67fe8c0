"""`sin` and `cos`, worked in `f64` for both formats."""

from __future__ import annotations

import math

from presk.numerics.elementary.coefficients import COS, SIN
from presk.numerics.elementary.floats import ANATOMY, bits, polynomial
from presk.numerics.machine import Number

MAX_ANGLE = 2.0**48
"""Past this the reduction loses its accuracy, and the result is NaN rather than a wrong number."""

_HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)


def sin(x: Number) -> Number:
    return _sine(x, quarter_turns=0)


def cos(x: Number) -> Number:
    return _sine(x, quarter_turns=1)


def _sine(x: Number, quarter_turns: int) -> Number:
    """sin(x + quarter_turns·π/2)."""
    r = (abs(x) <= MAX_ANGLE).select(x, math.nan).convert("f64")
    rounder = ANATOMY["f64"].rounder + quarter_turns
    shifted = r.fma(2 / math.pi, rounder)
    n, quadrant = shifted - rounder, bits(shifted)
    for piece in _HALF_PI[: 2 if x.format == "f32" else 3]:
        r = n.fma(-piece, r)
    square = r * r
    sine = (r * square).fma(polynomial(square, SIN[x.format]), r)
    cosine = polynomial(square, (1, *COS[x.format]))
    value = (quadrant & 1).equals(0).select(sine, cosine)
    return (bits(value) ^ ((quadrant >> 1) << 63)).bitcast("f64").convert(x.format)
