"""Rounds NumPy arrays to a format: the meaning of `kernel.round`, and of loading a parameter."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from presk.numerics.formats import BF16, E8M15, F16, F32, Affine, Float, Format, Integer
from presk.numerics.rounding import nearest, to_odd

Events = dict[str, np.ndarray]
"""The elements at which the rounding caused `saturations`, `infinities`, `nans` or `wraps`."""


def round_to(
    format: Format, operands: Sequence[np.ndarray], operation: str | None = None
) -> tuple[np.ndarray, Events]:
    """A float format gives values, in the operand's type. The others give codes, in `int64`.

    An `int64` operand is a code already. With `operation`, `add` or `mul`, there are two, and
    their exact result is brought into range.
    """
    first = np.asarray(operands[0])
    with np.errstate(all="ignore"):
        if isinstance(format, Float):
            return _to_float(first, format)
        if isinstance(format, Affine):
            return _to_affine(first, format)
        if operation is not None:
            return _combined(first, np.asarray(operands[1]), operation, format)
        if first.dtype.kind == "f":
            return _to_integer(np.rint(np.ldexp(first.astype(np.float64), format.fraction)), format)
        return _in_range(first, first > format.high, first < format.low, format)


def rounded(values: np.ndarray, format: Format) -> np.ndarray:
    """The numbers that stand for `values` in the format."""
    return _denoted(round_to(format, [values])[0], format)


def rounded_exactly(value: Fraction, format: Format) -> float | None:
    """A literal, rounded once. None if that causes one of the `Events`."""
    is_narrow = isinstance(format, Float) and format.precision <= 51
    wide = nearest(value, "f64")
    if not np.isfinite(wide):
        return None
    result, events = round_to(format, [np.array([to_odd(value) if is_narrow else wide])])
    return None if any(map(np.any, events.values())) else float(_denoted(result, format)[0])


def _denoted(result: np.ndarray, format: Format) -> np.ndarray:
    if isinstance(format, Affine):
        return (result - format.zero) * format.scale
    return result if isinstance(format, Float) else np.ldexp(result, -format.fraction)


def _to_float(x: np.ndarray, format: Float) -> tuple[np.ndarray, Events]:
    """A NaN stays one even if the format has no code for it, so that it cannot go unseen."""
    if format in (F32, F16):
        result = x.astype(f"f{format.width}").astype(x.dtype)
        return result, {"infinities": np.isinf(result) & np.isfinite(x)}
    if x.dtype == np.float32 and format in (BF16, E8M15):
        result = _shortened(x, F32.precision - format.precision)
        return result, {"infinities": np.isinf(result) & np.isfinite(x)}
    wide = (x.astype(np.float32) if format == BF16 else x).astype(np.float64)
    exponent = np.frexp(wide)[1] - 1
    below_normals = format.emin - (format.precision - 1) * format.subnormals
    place = np.where(exponent < format.emin, below_normals, exponent - (format.precision - 1))
    result = np.ldexp(np.rint(np.ldexp(wide, -place)), place)
    beyond = np.abs(result) > format.largest
    if format.specials == "ieee":
        beyond &= np.isfinite(x)
    event, limit = {
        "inf": ("infinities", np.inf),
        "nan": ("nans", np.nan),
        "saturate": ("saturations", format.largest),
    }[format.overflow]
    result = np.where(beyond, np.copysign(limit, wide), result)
    if format.underflows_to_plus_zero:
        result = np.where((result == 0) & (wide != 0), 0.0, result)
    if format.default_nans:
        result = np.where(np.isnan(result), np.nan, result)
    return result.astype(x.dtype), {event: beyond}


def _shortened(x: np.ndarray, dropped: int) -> np.ndarray:
    """With the exponents of `f32` the carry does everything, and weights load much faster."""
    bits, unit = x.view(np.uint32), np.uint32(1 << dropped)
    carried = bits + (bits >> np.uint32(dropped) & np.uint32(1)) + (unit // 2 - 1)
    carried = np.where(np.isnan(x), bits | np.uint32(1 << 22), carried)
    return np.asarray(carried & ~(unit - 1), np.uint32).view(np.float32)


def _to_affine(x: np.ndarray, format: Affine) -> tuple[np.ndarray, Events]:
    kind = np.float32 if format.quotient == "f32" else np.float64
    inside = format.zero if format.rounds == "x/s+zero" else 0
    quotient = np.asarray(x.astype(kind) / kind(format.scale) + kind(inside), np.float64)
    whole = np.rint(quotient)
    if format.tie == "away":
        is_tie = np.abs(quotient - np.trunc(quotient)) == 0.5
        whole = np.where(is_tie, np.trunc(quotient) + np.sign(quotient), whole)
    codes, events = _to_integer(whole + (format.zero - inside), format.codes)
    return np.where(events["nans"], format.zero, codes), events


def _to_integer(whole: np.ndarray, format: Integer) -> tuple[np.ndarray, Events]:
    """A NaN gives 0; so does an infinity that wraps."""
    rest = np.fmod(np.where(np.isfinite(whole), whole, 0), 2.0**64)
    low_bits = np.abs(rest).astype(np.uint64).astype(np.int64)
    low_bits = np.where(rest < 0, -low_bits, low_bits)
    codes, events = _in_range(low_bits, whole >= float(format.high + 1), whole < format.low, format)
    return codes, {**events, "nans": np.isnan(whole)}


def _combined(
    a: np.ndarray, b: np.ndarray, operation: str, format: Integer
) -> tuple[np.ndarray, Events]:
    combine = {"add": np.add, "mul": np.multiply}[operation]
    low_bits, estimate = combine(a, b), combine(a.astype(np.float64), b.astype(np.float64))
    lost = np.abs(estimate - low_bits) > np.maximum(2.0**62, np.abs(estimate) / 4)
    above = np.where(lost, estimate > 0, low_bits > format.high)
    return _in_range(low_bits, above, np.where(lost, estimate < 0, low_bits < format.low), format)


def _in_range(
    low_bits: np.ndarray, above: np.ndarray, below: np.ndarray, format: Integer
) -> tuple[np.ndarray, Events]:
    if format.saturates:
        codes = np.where(above, format.high, np.where(below, format.low, low_bits))
        return codes.astype(np.int64), {"saturations": above | below}
    spare = 64 - format.bits
    codes = low_bits << spare >> spare if format.signed else low_bits & format.high
    return np.asarray(codes, np.int64), {"wraps": above | below}
