"""`exp` and the functions made from it. Each writes its exponent as n·ln 2 + r, |r| ≤ ln(2)/2."""

from __future__ import annotations

import math

from presk.numerics.elementary.coefficients import ERF, EXPM1, TAIL, TAIL_DIVISOR
from presk.numerics.elementary.floats import (
    ANATOMY,
    at_least,
    at_most,
    bits,
    polynomial,
    with_sign_of,
)
from presk.numerics.machine import Number

_LN2 = 0.6931471805599453

_LIFT = 64
"""A result that may be subnormal is carried times 2^64 until its last operation."""

_ERF_IS_ONE = {"f32": 4.0, "f64": 6.0}


def exp(x: Number) -> Number:
    bias = ANATOMY[x.format].bias
    # At the lower limit both powers are 0, which spares masked scores a slow underflow.
    x = at_most(at_least(x, -2 * bias * _LN2), (bias + 2) * _LN2)
    n, field = _doublings(x, 2 * bias)
    # 2^n in two factors reaches the subnormals and infinity, with one rounding.
    half = field >> 1
    return _exp_near_zero(_remainder(x, n)) * _power(half, x) * _power(field - half, x)


def sigmoid(x: Number) -> Number:
    """e^x / (1 + e^x)."""
    anatomy = ANATOMY[x.format]
    offset = anatomy.bias + _LIFT
    x = at_most(at_least(x, -offset * _LN2), (anatomy.fraction_bits + 4) * _LN2)
    n, field = _doublings(x, offset)
    lifted = _exp_near_zero(_remainder(x, n)) * _power(field, x)
    return lifted / (lifted + 2.0**_LIFT)


def tanh(x: Number) -> Number:
    """q / (q + 2), with q = e^(2|x|) − 1."""
    size = at_most(abs(x), (ANATOMY[x.format].fraction_bits + 4) * _LN2 / 2)
    q = _expm1(size + size)
    return with_sign_of(q / (q + 2), x)


def erf(x: Number) -> Number:
    size = at_most(abs(x), _ERF_IS_ONE[x.format])
    return with_sign_of(_expm1(-size.fma(polynomial(size, ERF[x.format]), size)), x)


def gelu(x: Number) -> Number:
    """x·Φ(x) as max(x, 0) − |x|·Φ(−|x|), in which nothing cancels."""
    size, power, excess = _bell(x)
    lifted = (size * power) * _tail_ratio(size)
    return lifted.fma(excess, lifted).fma(-(2.0**-_LIFT), at_least(x, 0))


def normal_cdf(x: Number) -> Number:
    """Shares its exponential with `normal_pdf`, beside which it stands in the slope of `gelu`."""
    size, power, excess = _bell(x)
    tail = power.fma(excess, power) * _tail_ratio(size) * 2.0**-_LIFT
    return (x < 0).select(tail, 1 - tail)


def normal_pdf(x: Number) -> Number:
    _, power, excess = _bell(x)
    return power.fma(excess, power) * (2.0**-_LIFT / math.sqrt(math.tau))


def _bell(x: Number) -> tuple[Number, Number, Number]:
    """|x| within a limit, and p and q with e^(−x²/2) = p·(1 + q), lifted."""
    anatomy = ANATOMY[x.format]
    offset = anatomy.bias + _LIFT
    size = at_most(abs(x), math.sqrt(2 * offset * _LN2))
    half = size * -0.5
    n, field = _doublings(half * size, offset)
    # The square enters unrounded, for exp would magnify its rounding error by x²/2.
    r = n.fma(-anatomy.ln2_low, half.fma(size, n * -anatomy.ln2_high))
    return size, _power(field, x), _expm1_near_zero(r)


def _tail_ratio(size: Number) -> Number:
    """Φ(−x) / e^(−x²/2)"""
    return polynomial(size, TAIL[size.format]) / polynomial(size, TAIL_DIVISOR[size.format])


def _doublings(x: Number, offset: int) -> tuple[Number, Number]:
    """The integer n nearest to x / ln 2, and bits that end in n + `offset`."""
    rounder = ANATOMY[x.format].rounder + offset
    shifted = x.fma(1 / _LN2, rounder)
    return shifted - rounder, bits(shifted)


def _power(field: Number, like: Number) -> Number:
    """The power of two whose exponent field is the low bits of `field`; 0 if they are."""
    return (field << ANATOMY[like.format].fraction_bits).bitcast(like.format)


def _remainder(x: Number, n: Number) -> Number:
    anatomy = ANATOMY[x.format]
    return n.fma(-anatomy.ln2_low, n.fma(-anatomy.ln2_high, x))


def _exp_near_zero(r: Number) -> Number:
    return polynomial(r, (1, 1, *EXPM1[r.format]))


def _expm1_near_zero(r: Number) -> Number:
    return (r * r).fma(polynomial(r, EXPM1[r.format]), r)


def _expm1(x: Number) -> Number:
    """e^x − 1 for callers that flatten out as |x| grows, so that ln 2 in one piece will do."""
    n, field = _doublings(x, ANATOMY[x.format].bias)
    power = _power(field, x)
    return power.fma(_expm1_near_zero(n.fma(-_LN2, x)), power - 1)
