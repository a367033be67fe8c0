"""What an op's exact meaning is given: its operands as arrays, addressed by label."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from presk.dialects.syntax import span_of
from presk.numerics.reals import Array, Reals
from presk.support.diagnostics import PreskError, error
from presk.support.dims import Dim

if TYPE_CHECKING:
    from presk.dialects.core.base import TensorOp


class Evaluation:
    """One application of `op` to exact values."""

    def __init__(
        self, op: TensorOp, operands: Sequence[Array], dims: Mapping[str, int], reals: Reals
    ) -> None:
        self.operands, self.reals = operands, reals
        self._op, self._dims, self._labels = op, dims, op.labels
        self.lengths = {label: self.size(length) for label, length in op.extents.items()}

    def size(self, dim: Dim) -> int:
        return int(dim.evaluate(self._dims))

    def shape(self, labels: str) -> tuple[int, ...]:
        return tuple(self.lengths[label] for label in labels)

    def count(self, labels: str) -> int:
        return math.prod(self.shape(labels))

    def coordinates(self, labels: str, over: str, **given: Array) -> tuple[Array, ...]:
        """NumPy indices into an array with `labels`, one for each point of the axes `over`."""
        grid = dict(zip(over, np.indices(self.shape(over), sparse=True))) | given
        return tuple(grid[label] for label in labels)

    def operand(self, n: int, over: str | None = None, /, **given: Array) -> Array:
        """Operand `n` with the axes `over` (the result's by default), repeated along new ones.

        `given` holds the indices at which to read the operand's other axes.
        """
        over = self._labels.result if over is None else over
        array, labels = self.operands[n], self._labels.operands[n]
        if labels and (given or labels != over):
            array = array[(*self.coordinates(labels, over, **given), ...)]
        return np.broadcast_to(array, self.shape(over))

    def rows(self, n: int, over: str | None = None) -> Array:
        """Operand `n` with the consumed axes flattened, row-major, after the axes `over`."""
        over, consumed = self._labels.result if over is None else over, self._labels.consumed
        return self.operand(n, over + consumed).reshape(*self.shape(over), self.count(consumed))

    def arranged(self, array: Array, labels: str) -> Array:
        """The result, from its elements in the row-major order of `labels`."""
        order = [labels.index(label) for label in self._labels.result]
        return np.reshape(array, self.shape(labels)).transpose(order)

    def total(self, rows: Array, kept: Array = True) -> Array:
        """The sum of each row's kept elements, from left to right."""
        return self.reals.add.reduce(rows, -1, where=kept, initial=self.reals.number(0))

    def exponentials(self, rows: Array, kept: Array = True) -> tuple[Array, Array, Array]:
        """Of each row: e to each kept element less the largest; that largest; the sum."""
        r = self.reals
        top = r.max.reduce(rows, -1, keepdims=True, where=kept, initial=r.number(-math.inf))
        powers = np.full(rows.shape, r.number(0), rows.dtype)
        r.sub(rows, top, out=powers, where=kept)
        r.exp(powers, out=powers, where=kept)
        return powers, top, r.add.reduce(powers, -1, keepdims=True, initial=r.number(0))

    def failure(self, message: str) -> PreskError:
        return error("E7001", message, span_of(self._op))
