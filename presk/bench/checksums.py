"""One number for all the bits of a result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

Results = Sequence[np.ndarray] | None
"""None if the operation has no result, as a singular matrix has no inverse."""

_BASIS, _PRIME, _MASK = 1469598103934665603, 1099511628211, 2**64 - 1
_NO_RESULT = {
    "inverse": 0xDEAD0001,
    "cholesky_decomposition": 0xDEAD0002,
    "power_method": 0xDEAD0003,
    "eigen": 0xDEAD0004,
}


def _words(results: Sequence[np.ndarray]) -> Iterable[int]:
    for array in map(np.asarray, results):
        yield from array.shape if array.ndim > 1 else ()
        yield from array.astype(np.float64).reshape(-1).view(np.uint64).tolist()


def checksum(operation: str, results: Results) -> int:
    total = _BASIS
    for word in [_NO_RESULT[operation]] if results is None else _words(results):
        total = (total ^ word) * _PRIME & _MASK
    return total


def gap(results: Results, reference: Results) -> float:
    """The largest error, relative to its tensor's largest element. `reference` may have fewer."""
    if results is None or reference is None:
        return 0.0 if results is reference else np.inf
    gaps = [0.0]
    for found, wanted in zip(results, reference):
        found, wanted = np.asarray(found, np.float64), np.asarray(wanted, np.float64)
        if found.shape != wanted.shape:
            return np.inf
        gaps.append(np.abs(found - wanted).max(initial=0) / (np.abs(wanted).max(initial=0) or 1))
    return float(np.nan_to_num(np.max(gaps), nan=np.inf, posinf=np.inf))
