"""NumPy arrays of the floats that weights are stored in.

A `bf16` array is its bits as `uint16`: importing `ml_dtypes` takes longer than a whole warm start.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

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


def safetensors_pieces(
    arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    """A file's bytes, straight from the arrays: the library would copy them all."""
    names = sorted(arrays, key=lambda name: -arrays[name].itemsize)  # keeps each aligned
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name in names:
        array = arrays[name]
        dtype, place = f"{array.dtype.kind.upper()}{8 * array.itemsize}", [end, end + array.nbytes]
        dtype = {"bfloat16": "BF16", "bool": "BOOL"}.get(array.dtype.name, dtype)
        header[name], end = {"dtype": dtype, "shape": array.shape, "data_offsets": place}, place[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data
