"""The `log` and `cos` that define normal draws, bit for bit, on the ranges that draws need.

The algorithms and constants are those of fdlibm, whose notice follows.

Copyright (C) 1993 by Sun Microsystems, Inc. All rights reserved. Developed at SunPro, a Sun
Microsystems, Inc. business. Permission to use, copy, modify, and distribute this software is
freely granted, provided that this notice is preserved.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_LOG_ODD = (
    6.666666666666735130e-01,
    2.857142874366239149e-01,
    1.818357216161805012e-01,
    1.479819860511658591e-01,
)
_LOG_EVEN = (3.999999999940941908e-01, 2.222219843214978396e-01, 1.531383769920937332e-01)
_SIN = (
    -1.66666666666666324348e-01,
    8.33333333332248946124e-03,
    -1.98412698298579493134e-04,
    2.75573137070700676789e-06,
    -2.50507602534068634195e-08,
    1.58969099521155010221e-10,
)
_COS = (
    4.16666666666666019037e-02,
    -1.38888888888741095749e-03,
    2.48015872894767294178e-05,
    -2.75573143513906633035e-07,
    2.08757232129817482790e-09,
    -1.13596475577881948265e-11,
)
# π/2 in pieces of 33 bits, each with the rest that follows it.
_HALF_PI = (
    (1.57079632673412561417e00, 6.07710050650619224932e-11),
    (6.07710050630396597660e-11, 2.02226624879595063154e-21),
    (2.02226624871116645580e-21, 8.47842766036889956997e-32),
)
# High words: where the count of quarter turns rises, and where an argument is near a whole count.
_QUADRANT_ENDS = (0x3FE921FB, 0x4002D97C, 0x400F6A7A, 0x4015FDBC)
_NEAR_QUARTER_TURNS = (0x3FF921FB, 0x400921FB, 0x4012D97C, 0x401921FB)


def log(x: np.ndarray) -> np.ndarray:
    """For positive normal numbers."""
    bits = x.view(np.int64)
    exponent = (bits - (0x3FE6A09E << 32)) >> 52
    f = (bits - (exponent << 52)).view(np.float64) - 1
    half_square = 0.5 * f * f
    s = f / (2 + f)
    z = s * s
    w = z * z
    rest = z * _horner(w, _LOG_ODD) + w * _horner(w, _LOG_EVEN)
    return s * (half_square + rest) + exponent * _LN2_LOW - half_square + f + exponent * _LN2_HIGH


def cos(x: np.ndarray) -> np.ndarray:
    """For 0 ≤ x ≤ 2π."""
    high_word = x.view(np.int64) >> 32
    quadrant = np.searchsorted(_QUADRANT_ENDS, high_word)
    rest, correction = x - quadrant * _HALF_PI[0][0], quadrant * _HALF_PI[0][1]
    head = rest - correction
    tail = (rest - head) - correction
    for at in np.flatnonzero(np.isin(high_word, _NEAR_QUARTER_TURNS, kind="sort")):
        head[at], tail[at] = _reduce_with_care(x[at], quadrant[at])
    value = np.where(quadrant & 1, _sin_kernel(head, tail), _cos_kernel(head, tail))
    return np.where((quadrant + 1) & 2, -value, value)


def _reduce_with_care(x: np.float64, quadrant: int) -> tuple[float, float]:
    """Takes further pieces of π/2 while leading bits cancel."""
    rest, correction = x - quadrant * _HALF_PI[0][0], quadrant * _HALF_PI[0][1]
    for (piece, beyond), allowed in zip(_HALF_PI[1:], (16, 49)):
        if np.frexp(x)[1] - np.frexp(rest - correction)[1] <= allowed:
            break
        before, rest = rest, rest - quadrant * piece
        correction = quadrant * beyond - ((before - rest) - quadrant * piece)
    head = rest - correction
    return float(head), float((rest - head) - correction)


def _sin_kernel(x: np.ndarray, tail: np.ndarray) -> np.ndarray:
    z = x * x
    rest = _horner(z, _SIN[1:4]) + z * (z * z) * _horner(z, _SIN[4:])
    cube = z * x
    return x - ((z * (0.5 * tail - cube * rest) - tail) - cube * _SIN[0])


def _cos_kernel(x: np.ndarray, tail: np.ndarray) -> np.ndarray:
    z = x * x
    w = z * z
    rest = z * _horner(z, _COS[:3]) + w * w * _horner(z, _COS[3:])
    half = 0.5 * z
    head = 1 - half
    return head + (((1 - head) - half) + (z * rest - x * tail))


def _horner(x: np.ndarray, coefficients: Sequence[float]) -> np.ndarray:
    total = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total
