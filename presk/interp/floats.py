"""Folds Core ops in binary64, for constants that are computed once and stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from xdsl.ir import BlockArgument, SSAValue

from presk.dialects.core.base import TensorOp
from presk.dialects.core.meaning import Evaluation
from presk.dialects.core.types import tensor_of
from presk.dialects.core.views import BroadcastOp, ReshapeOp, SliceOp
from presk.dialects.realize import RoundOp
from presk.numerics.conversions import round_to
from presk.numerics.reals import Array

Argument = Callable[[SSAValue, tuple[int, ...]], np.ndarray]
"""The value of an argument at these indices of its first axes: a stack is never read whole."""

_DTYPES = {"real": np.float64, "idx": np.int64, "mask": bool}


class _Binary64:
    add, sub, mul, div, neg = np.add, np.subtract, np.multiply, np.divide, np.negative
    max, min, sqrt, exp, log = np.maximum, np.minimum, np.sqrt, np.exp, np.log
    sin, cos, tanh = np.sin, np.cos, np.tanh
    erf, erfc = np.vectorize(math.erf, "d"), np.vectorize(math.erfc, "d")
    lt, le, eq, matmul = np.less, np.less_equal, np.equal, np.matmul
    where = staticmethod(np.where)
    binary64 = float

    def number(self, value: Fraction | float) -> Array:
        return np.float64(value)

    def numbers(self, values: Array) -> Array:
        return np.asarray(values, np.float64)

    def pi(self) -> Array:
        return np.float64(math.pi)

    def argmax(self, rows: Array) -> Array:
        """A NaN, which also stands for what is masked, never wins."""
        is_top = rows == np.fmax.reduce(rows, -1, keepdims=True)
        return np.where(is_top, np.arange(rows.shape[-1]), 0).max(-1)

    def can_multiply(self, *factors: Array) -> bool:
        return True


BINARY64: Any = _Binary64()


def apply(op: TensorOp, operands: list[np.ndarray], dims: Mapping[str, int]) -> np.ndarray:
    """An op that only moves elements keeps their type, and so can move anything."""
    at = Evaluation(op, operands, dims, BINARY64)
    source, result = "".join(op.labels.operands), op.labels.result
    if isinstance(op, BroadcastOp) and sorted(source) == sorted(result):
        return operands[0].transpose([source.index(label) for label in result])
    return np.broadcast_to(op.meaning(at), at.shape(result))


class ConstantFolder:
    """Evaluates what it is asked for, in a block of tensor ops."""

    def __init__(self, argument: Argument, dims: Mapping[str, int]) -> None:
        self._argument, self._dims = argument, dims
        self._known: dict[SSAValue, np.ndarray] = {}

    def __call__(self, value: SSAValue) -> np.ndarray:
        if (layer := layer_behind(value)) is not None:
            return self._argument(*layer)
        op = value.owner
        assert isinstance(op, TensorOp)
        if isinstance(op, BroadcastOp | ReshapeOp | SliceOp):
            return apply(op, [self(op.operands[0])], self._dims)
        if value not in self._known:
            with np.errstate(all="ignore"):
                self._known[value] = self._computed(op)
        return self._known[value]

    def _computed(self, op: TensorOp) -> np.ndarray:
        operands = [np.asarray(self(each), _DTYPES[tensor_of(each).kind]) for each in op.operands]
        if isinstance(op, RoundOp):
            operands[0] = np.asarray(round_to(op.format, operands[:1])[0], np.float64)
        return np.asarray(apply(op, operands, self._dims), _DTYPES[op.tensor.kind])


def layer_behind(value: SSAValue) -> tuple[SSAValue, tuple[int, ...]] | None:
    """The argument that `value` is, or is a layer of, and which."""
    if isinstance(value, BlockArgument):
        return value, ()
    op = value.owner
    if not isinstance(op, SliceOp) or op.labels.operands[0][1:] != op.labels.result:
        return None
    behind, start = layer_behind(op.operands[0]), op.start.data.constant
    return None if behind is None or start is None else (behind[0], (*behind[1], start))
