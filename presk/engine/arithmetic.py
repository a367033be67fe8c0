"""The engine's arithmetic, which defines its bits. Every function maps arrays of `f32`.

It is binary32, rounded to nearest even, with nothing fused. A subnormal operand or result is a zero
of its sign, and every NaN that is computed is 0x7fc00000, but for the hard multiplier's sign.
"""

from __future__ import annotations

from math import factorial

import numpy as np

from presk.engine.layout import GROUP
from presk.engine.tables import LANES

F32 = np.float32
NAN = 0x7FC00000
INFINITY = 0x7F800000
SIGN = 0x80000000
LEAST_NORMAL = 2.0**-126

EXP_LEAST, EXP_MOST = F32(-87), F32(88)
LOG2_E = F32(1.44269504)
LN2_HIGH, LN2_LOW = F32(0.693359375), F32(2.12194440e-4)
"""ln 2 is their difference."""
EXP_TERMS = tuple(F32(1 / factorial(j)) for j in range(6, -1, -1))
LEAST_MAGNITUDE = 2.0**-100
"""Activations are scaled as if their largest were at least this."""

_quietly = np.errstate(all="ignore")


def floats(bits: np.ndarray | int) -> np.ndarray:
    return np.asarray(bits, np.uint32).view(F32)


def bits_of(x: np.ndarray) -> np.ndarray:
    return np.asarray(x, F32).view(np.uint32)


def flush(x: np.ndarray | np.float32) -> np.ndarray:
    """Also makes each NaN the one NaN."""
    bits = np.asarray(x, F32).view(np.uint32)
    magnitude = bits & 0x7FFFFFFF
    normal = np.where(magnitude < 0x00800000, bits & SIGN, bits)
    return floats(np.where(magnitude > INFINITY, NAN, normal))


@_quietly
def add(a: np.ndarray, b: np.ndarray | np.float32) -> np.ndarray:
    return flush(flush(a) + flush(b))


@_quietly
def sub(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return flush(flush(a) - flush(b))


@_quietly
def mul(a: np.ndarray, b: np.ndarray | np.float32, hard: bool = False) -> np.ndarray:
    """Soft flushes the IEEE product. Hard rounds to 24 bits whatever the exponent, then flushes."""
    x, y = flush(a), flush(b)
    product = flush(x * y)
    if not hard:
        return product
    # The two differ only where IEEE's coarser step below the least normal rounds up to it.
    lost = np.abs(x.astype(np.float64) * y) < LEAST_NORMAL * (1 - 2.0**-25)
    sign = (bits_of(a) ^ bits_of(np.asarray(b))) & SIGN
    return floats(np.where(lost, 0, bits_of(product)) | sign)


@_quietly
def div(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return flush(flush(a) / flush(b))


@_quietly
def sqrt(a: np.ndarray) -> np.ndarray:
    return flush(np.sqrt(flush(a)))


@_quietly
def maximum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NaN if either is, and +0 is above −0."""
    a, b = flush(a), flush(b)
    return flush(np.where(a == b, floats(bits_of(a) & bits_of(b)), np.maximum(a, b)))


@_quietly
def exp(x: np.ndarray) -> np.ndarray:
    """The same with both multipliers: a product that they round apart is lost in the next sum."""
    x = flush(x)
    within = np.clip(np.nan_to_num(x), EXP_LEAST, EXP_MOST)
    k = np.rint(mul(within, LOG2_E))
    r = add(sub(within, mul(k, LN2_HIGH)), mul(k, LN2_LOW))
    p = np.full_like(r, EXP_TERMS[0])
    for term in EXP_TERMS[1:]:
        p = add(mul(p, r), term)
    y = np.ldexp(p, k.astype(np.int32))
    return flush(np.select([np.isnan(x), x < EXP_LEAST, x > EXP_MOST], [x, F32(0), F32(np.inf)], y))


def running_sum(terms: np.ndarray) -> np.ndarray:
    """Along the first axis, in order, from +0."""
    total = np.zeros(terms.shape[1:], F32)
    for term in terms:
        total = add(total, term)
    return total


def lane_sum(x: np.ndarray) -> np.ndarray:
    """Along the last axis, which is padded to whole beats with +0."""
    split = padded(x, LANES).reshape(*x.shape[:-1], -1, LANES)
    lanes = running_sum(np.moveaxis(split, -2, 0))
    while lanes.shape[-1] > 1:
        lanes = add(lanes[..., 0::2], lanes[..., 1::2])
    return lanes[..., 0]


def largest(x: np.ndarray) -> np.ndarray:
    """`maximum` along the last axis."""
    while (count := x.shape[-1]) > 1:
        x = maximum(x[..., : (count + 1) // 2], x[..., count // 2 :])
    return flush(x[..., 0])


def greedy_beat(x: np.ndarray) -> np.ndarray:
    """The index of the first largest value, as an integer, and that value. NaNs are skipped."""
    x = flush(x)
    kept = np.flatnonzero(~np.isnan(x))
    index = int(kept[np.argmax(x[kept])]) if len(kept) else 0
    return floats(np.array([index, bits_of(x)[index]]))


def quantize(x: np.ndarray, two_words: bool) -> tuple[np.ndarray, np.ndarray]:
    """Codes [block, 32] and scales [block] of finite activations, a multiple of 32 in number."""
    blocks = flush(x).astype(np.float64).reshape(-1, GROUP)
    fraction, exponent = np.frexp(np.maximum(np.abs(blocks).max(axis=1), LEAST_MAGNITUDE))
    scales = np.ldexp(1.0, exponent - 7 + (fraction > 127 / 128) - 8 * two_words)
    return np.rint(blocks / scales[:, None]).astype(np.int32), scales.astype(F32)


@_quietly
def narrow(x: np.ndarray) -> np.ndarray:
    """To `f16`, whose subnormals are kept. Overflow gives an infinity, and NaN is 0x7e00."""
    return flush(x).astype("<f2")


def padded(x: np.ndarray, multiple: int) -> np.ndarray:
    padding = np.zeros((*x.shape[:-1], -x.shape[-1] % multiple), x.dtype)
    return np.concatenate([x, padding], axis=-1)
