"""What a rewrite does to parameters. It is done once, and saved with the realization."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

_ROWS = 32
"""Of a covariance, that are changed together within the processor's cache."""


@cache
def hadamard(size: int) -> np.ndarray:
    """Symmetric, of ±1, and its square is `size` times the identity."""
    if size == 1:
        return np.ones((1, 1), np.float32)
    return np.kron(np.array([[1, 1], [1, -1]], np.float32), hadamard(size // 2))


def rotated(matrix: np.ndarray, size: int) -> np.ndarray:
    """R · matrix."""
    blocks = matrix.reshape(-1, size, matrix.shape[1])
    return (hadamard(size) @ blocks).reshape(matrix.shape)


@dataclass(frozen=True)
class Change:
    """An input x becomes ((x − mean) · gain) R. The weights of all outputs lose `centre`."""

    mean: np.ndarray
    gain: np.ndarray
    rotate: int
    centre: np.ndarray

    def weights(self, matrix: np.ndarray) -> np.ndarray:
        """W′ of W[K, N]."""
        scaled = np.subtract(matrix, self.centre[:, None], order="C")
        scaled /= self.gain[:, None] * self.rotate
        return rotated(scaled, self.rotate)

    def bias(self, matrix: np.ndarray) -> np.ndarray:
        return self.mean @ (matrix - self.centre[:, None])

    def covariance(self, covariance: np.ndarray) -> np.ndarray:
        """That of the new input, from that of x."""
        changed, size = np.empty_like(covariance), self.rotate
        step = max(size, _ROWS)
        for start in range(0, len(covariance), step):
            rows = slice(start, start + step)
            half = rotated(covariance[rows] * self.gain[rows, None], size)
            half *= self.gain
            changed[rows] = (half.reshape(-1, size) @ hadamard(size)).reshape(half.shape)
        return changed
