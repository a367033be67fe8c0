"""Half of a symmetric or triangular matrix. A solve holds one for each input of each layer."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

_HEIGHT = 128
"""Of a strip of rows. Every size of a group of weights divides it."""


def _strips(size: int) -> Iterator[slice]:
    return (slice(start, min(start + _HEIGHT, size)) for start in range(0, size, _HEIGHT))


class Triangle:
    """Strips of rows, each as far as its block of the diagonal, end to end in `data`."""

    def __init__(self, size: int, data: np.ndarray | None = None) -> None:
        self.size = size
        self.data = np.zeros(self.elements(size), np.float32) if data is None else data
        self.strips, offset = list[tuple[slice, np.ndarray]](), 0
        for rows in _strips(size):
            start, offset = offset, offset + (rows.stop - rows.start) * rows.stop
            self.strips.append((rows, self.data[start:offset].reshape(-1, rows.stop)))

    @staticmethod
    def elements(size: int) -> int:
        return sum((rows.stop - rows.start) * rows.stop for rows in _strips(size))

    @staticmethod
    def of(matrix: np.ndarray) -> Triangle:
        triangle = Triangle(len(matrix))
        for rows, strip in triangle.strips:
            strip[...] = matrix[rows, : rows.stop]
        return triangle

    def rows(self, rows: slice) -> np.ndarray:
        """Some of one strip, as far as the diagonal."""
        number, first = divmod(rows.start, _HEIGHT)
        return self.strips[number][1][first : first + rows.stop - rows.start, : rows.stop]
