"""Integer weights: a code for each element, and an `f32` scale for each run along one axis."""

from __future__ import annotations

import numpy as np

from presk.numerics.storage import FLOATS, convert

_PIECE_ELEMENTS = 1 << 18


def quantize(
    weights: np.ndarray, bits: int, scheme: str, over: int
) -> tuple[np.ndarray, np.ndarray]:
    """The codes, and the scales, in which the axis `over` has length 1."""
    codes = np.empty(weights.shape, np.int8)
    scales = np.empty([1 if n == over else size for n, size in enumerate(codes.shape)], np.float32)
    cut = int(np.argmax(scales.shape))
    step = max(_PIECE_ELEMENTS * scales.shape[cut] // max(codes.size, 1), 1)
    for start in range(0, scales.shape[cut], step):
        piece = (slice(None),) * cut + (slice(start, None if cut == over else start + step),)
        exact = convert(weights[piece], FLOATS["f64"])
        codes[piece], scales[piece] = _piece(exact, 2 ** (bits - 1) - 1, scheme, over)
    return codes, scales


def _piece(weights: np.ndarray, top: int, scheme: str, over: int) -> tuple[np.ndarray, np.ndarray]:
    with np.errstate(all="ignore"):
        largest = np.abs(weights).max(over, keepdims=True, initial=0)
        scales = largest / top
        if scheme == "pow2":
            power = np.ldexp(1.0, np.maximum(np.frexp(scales)[1] - 1, -149))
            power = np.where(largest <= power * top, power, 2 * power)
            scales = np.where(np.isfinite(scales) & (largest > 0), power, scales)
        scales = scales.astype(np.float32)
        codes = np.rint(weights / scales).clip(-top, top)
        return np.where(np.isnan(codes) | (scales == 0), 0, codes), scales


def dequantized(weights: np.ndarray, bits: int, scheme: str, over: int) -> np.ndarray:
    codes, scales = quantize(weights, bits, scheme, over)
    with np.errstate(all="ignore"):
        return codes * scales
