"""The instructions of Kernel that are more than one NumPy operator. A vector is an array."""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from presk.numerics.conversions import round_to
from presk.numerics.formats import parse_format
from presk.numerics.rounding import nearest
from presk.runtime.counts import Counts

Lanes = Any
"""A NumPy scalar or a one-dimensional array. It is never changed in place."""

DTYPES: dict[str, np.dtype] = {
    "i1": np.dtype(np.bool_),
    **{f"i{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
}
_WIDE = DTYPES["f64"]

_MAY_BE_A_TIE = re.compile(
    rb"\0\0\0(?:[\x10\x30\x50\x70\x90\xb0\xd0\xf0]|....[\x36-\x38\xb6-\xb8])", re.S
).search
"""The bytes of an `f64` halfway between two `f32`s, or among the subnormal ones."""


class Tally:
    """Counts for one run. It is NumPy's handler of floating-point flags, so that lanes are looked
    at only after an instruction has `raised` one."""

    def __init__(self) -> None:
        self.counts, self.raised = Counts(), False

    def __call__(self, _kind: str, _flags: int) -> None:
        self.raised = True

    def note(self, result: Lanes, live: Lanes, *operands: Lanes) -> None:
        """What is only passed on from an operand is not counted again."""
        infinite, invalid = np.isinf(result) & live, np.isnan(result) & live
        for operand in operands:
            infinite, invalid = infinite & np.isfinite(operand), invalid & ~np.isnan(operand)
        self.counts["infinities"] += int(np.count_nonzero(infinite))
        self.counts["nans"] += int(np.count_nonzero(invalid))
        self.raised = False

    def round(self, format: str, operation: str | None, live: Lanes, *operands: Lanes) -> Lanes:
        result, events = round_to(parse_format(format), operands, operation)
        for event, lanes in events.items():
            self.counts[event] += int(np.count_nonzero(lanes & live))
        return np.asarray(result)[()]

    def fma64(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        result = fma(a, b, c)
        self.raised = not math.isfinite(result.sum())
        return result


@cache
def _fma_of_c() -> np.ufunc:
    """C demands that it rounds once. Python has one only from 3.13, and it raises on overflow."""
    function = ctypes.PyDLL(None).fma
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double] * 3
    return np.frompyfunc(function, 3, 1)


def fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """a·b + c, rounded once."""
    if c.dtype == _WIDE:
        return np.asarray(_fma_of_c()(a, b, c), _WIDE)[()]
    # The product is exact in f64. Rounding the sum to odd makes the second rounding harmless.
    product = np.multiply(a, b, dtype=_WIDE)
    total = product + c
    part = total - product
    lost = (product - (total - part)) + (c - part)
    moves = (np.abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    odd = np.nextafter(total, np.copysign(np.inf, lost))
    return np.where(moves, odd, total).astype(c.dtype)[()]


def fma32(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """Rounding twice is wrong only by way of a tie, which is rare and quick to look for."""
    total = np.multiply(a, b, dtype=_WIDE) + c
    return fma(a, b, c) if _MAY_BE_A_TIE(total.tobytes()) else total.astype(c.dtype)


def constant(numbers: Sequence[int | str], format: str, lanes: int) -> Lanes:
    if format[0] == "f":
        values = np.array([nearest(float(number), format) for number in numbers], DTYPES[format])
    else:
        values = convert(np.array([int(number) % 2**64 for number in numbers], np.uint64), format)
    return values[0] if lanes == 1 else np.resize(values, lanes)


def convert(x: Lanes, format: str) -> Lanes:
    return (x.astype(np.int64) & 1 if format == "i1" else x).astype(DTYPES[format])


def unsigned(x: Lanes) -> Lanes:
    return x.view(f"u{x.itemsize}")


def dot(form: str, a: Lanes, b: Lanes, total: Lanes = 0) -> Lanes:
    """Pairs of bytes saturate, as on x86, so a kernel that overflows them is wrong here too."""
    products = (unsigned(a) if form in ("bytes", "quads") else a).astype(np.int32) * b
    sums = products[::2] + products[1::2]
    if form == "quads":
        return sums[::2] + sums[1::2] + total
    return sums if form == "words" else sums.clip(-(2**15), 2**15 - 1).astype(np.int16)


def quotient(a: Lanes, b: Lanes) -> Lanes:
    if not b.all():
        raise ZeroDivisionError
    return (unsigned(a) // unsigned(b)).view(a.dtype)


def shift_right(a: Lanes, b: Lanes) -> Lanes:
    return (unsigned(a) >> unsigned(b)).view(a.dtype)


def reinterpret(x: Lanes, format: str, lanes: int) -> Lanes:
    """Truth values are bits, the first lane lowest."""
    bits = np.packbits(x, bitorder="little") if x.dtype == np.bool_ else np.atleast_1d(x)
    if format == "i1":
        bits = np.unpackbits(bits.view(np.uint8), count=lanes, bitorder="little")
    result = bits.view(DTYPES[format])
    return result[0] if lanes == 1 else result
