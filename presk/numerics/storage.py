"""NumPy arrays of the floats that weights are stored in.

A `bf16` array is its bits as `uint16`: importing `ml_dtypes` takes longer than a whole warm start.
"""

from __future__ import annotations

import numpy as np

BF16 = np.dtype("<u2")
FLOATS = {"bf16": BF16, "f16": np.dtype("<f2"), "f32": np.dtype("<f4"), "f64": np.dtype("<f8")}
"""The narrowest first."""


def convert(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds to nearest; but to `bf16`, which is only for values that it holds, toward zero."""
    if array.dtype == dtype:
        return array
    if array.dtype == BF16:
        bits = array.astype("<u4")
        bits <<= 16
        array = bits.view("<f4")
    with np.errstate(all="ignore"):
        if dtype != BF16:
            return np.asarray(array, dtype)
        return np.asarray(np.asarray(array, "<f4").view("<u4") >> 16, BF16)
