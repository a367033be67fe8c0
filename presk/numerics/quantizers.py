"""Integer weights: a code for each element, and a scale for each run or group along one axis."""

from __future__ import annotations

from typing import NamedTuple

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


class Codes(NamedTuple):
    """Grouped weights. The scales are `f16`, and their grouped axis has one for each group."""

    codes: np.ndarray
    scales: np.ndarray

    def values(self) -> np.ndarray:
        """The weights that they stand for, which `f32` holds exactly."""
        values = self.scales.astype(np.float32)
        for axis, (length, groups) in enumerate(zip(self.codes.shape, self.scales.shape)):
            values = values if length == groups else values.repeat(length // groups, axis)
        return values * self.codes


def round_to_nearest(weights: np.ndarray, bits: int, group: int, over: int) -> Codes:
    """Codes from −2^(bits−1) to below 2^(bits−1), in `f32` arithmetic.

    A group's weight of the largest magnitude, the negative one in a tie, gets the lowest code.
    """
    over, lowest, shape = over % weights.ndim, -(2 ** (bits - 1)), weights.shape
    groups = convert(weights, FLOATS["f32"]).reshape(*shape[:over], -1, group, *shape[over + 1 :])
    with np.errstate(all="ignore"):
        least, most = groups.min(over + 1, keepdims=True), groups.max(over + 1, keepdims=True)
        scales = (np.where(most > -least, most, least) / np.float32(lowest)).astype(np.float16)
        steps = groups / np.where(scales == 0, np.inf, scales).astype(np.float32)
        np.clip(np.rint(steps, steps), lowest, -lowest - 1, steps)
        if not np.isfinite(scales).all():
            steps[np.isnan(steps)] = 0
    return Codes(steps.astype(np.int8).reshape(shape), scales.squeeze(over + 1))
