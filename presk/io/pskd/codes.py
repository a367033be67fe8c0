"""Between numbers and the bytes that store them. Neither direction rounds."""

from __future__ import annotations

import numpy as np

from presk.numerics.formats import BF16, F32, F64, NAMED, Affine, Float, Format

_NUMPY_TYPES = {F64: "<f8", F32: "<f4", NAMED["f16"]: "<f2"}


def format_of(dtype: np.dtype) -> Float:
    """The format that holds every value of a NumPy type."""
    named = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
    return NAMED[named.get(dtype.name, "f64")]


def decoding_bytes(stored_as: Float) -> int:
    """About the most that `decode` allocates for each number."""
    return 0 if stored_as in _NUMPY_TYPES else 8 if stored_as == BF16 else 72


def decode(data: np.ndarray, stored_as: Float) -> np.ndarray:
    """The numbers in the rows of bytes `data`, in a NumPy float that holds them all."""
    if stored_as in _NUMPY_TYPES:
        return data.view(_NUMPY_TYPES[stored_as])
    if stored_as == BF16:
        return (data.view("<u2").astype("<u4") << 16).view("<f4")
    shape = (len(data), data.shape[1] // stored_as.width)
    codes = np.zeros((*shape, 8), np.uint8)
    codes[..., : stored_as.width] = data.reshape(*shape, stored_as.width)
    return _values(codes.view("<u8")[..., 0], stored_as)


def encode(values: np.ndarray, stored_as: Float) -> tuple[np.ndarray, np.ndarray]:
    """The rows of bytes for the rows `values`, and a mask of the values that they do not hold."""
    with np.errstate(all="ignore"):
        if stored_as in _NUMPY_TYPES:
            data = np.ascontiguousarray(values, _NUMPY_TYPES[stored_as]).view(np.uint8)
        else:
            codes = _codes(values.astype(np.float64), stored_as)
            data = codes[..., None].view(np.uint8)[..., : stored_as.width]
            data = np.ascontiguousarray(data).reshape(
                len(values), values.shape[1] * stored_as.width
            )
        stored = decode(data, stored_as)
        return data, (stored != values) & ~(np.isnan(stored) & np.isnan(values))


def bit_patterns(values: np.ndarray, format: Format) -> np.ndarray:
    """Of numbers that the format holds, as unsigned integers. Every NaN is the same."""
    if isinstance(format, Float):
        patterns = _codes(np.where(np.isnan(values), np.nan, values).astype(np.float64), format)
        if format.specials == "ieee":  # the usual quiet NaN
            patterns[np.isnan(values)] = 2 * format.exponent_fields - 1 << format.precision - 2
        return patterns
    if isinstance(format, Affine):
        codes = np.rint(values.astype(np.float64) / format.scale) + format.zero
    else:
        codes = np.ldexp(values.astype(np.float64), format.fraction)
    return codes.astype(np.int64).view(np.uint64) & np.uint64(2**format.bits - 1)


def _values(codes: np.ndarray, form: Float) -> np.ndarray:
    trailing, top = form.precision - 1, (1 << form.bits - 1) - 1
    magnitude = (codes & np.uint64(top)).astype(np.int64)
    field, fraction = magnitude >> trailing, magnitude & (1 << trailing) - 1
    significand = np.where(field > 0, fraction + (1 << trailing), fraction * form.subnormals)
    exponent = np.maximum(field, 1) + (form.emin - 1 - trailing)
    with np.errstate(over="ignore"):
        values = np.ldexp(significand.astype(np.float64), exponent.astype(np.int32))
    if form.specials == "ieee":
        special = field == form.exponent_fields - 1
        values[special] = np.where(fraction[special] == 0, np.inf, np.nan)
    elif form.specials == "nan":
        values[magnitude == top] = np.nan
    return np.where(codes >> np.uint64(form.bits - 1) & np.uint64(1), -values, values)


def _codes(values: np.ndarray, form: Float) -> np.ndarray:
    """Of a value that the format lacks, some code of another value."""
    trailing, top = form.precision - 1, (1 << form.bits - 1) - 1
    size = np.where(np.isfinite(values), np.abs(values), 0)
    exponent = np.where(size > 0, np.frexp(size)[1] - 1, form.emin).clip(form.emin, form.emax)
    significand = np.ldexp(size, trailing - exponent).clip(0, (2 << trailing) - 1).astype(np.int64)
    # The hidden bit of a normal number carries into the exponent field.
    magnitude = ((exponent - form.emin).astype(np.int64) << trailing) + significand
    magnitude[np.isinf(values)] = form.exponent_fields - 1 << trailing
    magnitude[np.isnan(values)] = top
    sign = np.signbit(values).astype(np.uint64) << np.uint64(form.bits - 1)
    return (magnitude.astype(np.uint64) | sign).astype("<u8")
