"""The reference's meaning of each op in binary64, for tensors too large for 256 bits.

As a judge it only ever accepts. What it doubts goes to the exact reference.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from presk.conformance.judge import BANDS
from presk.dialects.core.base import TensorOp
from presk.dialects.core.meaning import Evaluation
from presk.dialects.core.structure import FunctionOp
from presk.dialects.core.types import tensor_of
from presk.interp.evaluate import Interpreter
from presk.interp.floats import BINARY64

_DTYPES = {"real": np.float64, "key": object, "idx": np.int64, "mask": bool}
_TRIALS, _MARGIN = 3, 6


class _Floats(type(BINARY64)):
    bits = working_bits = 53


class _Run(Interpreter):
    """Each operand is off by a random share of up to `noise`. Equal numbers stay equal."""

    def __init__(
        self, function: FunctionOp, dims: Mapping[str, int], noise: float, trial: int
    ) -> None:
        super().__init__(function, dims, _Floats())
        self._noise, self._odd = noise, np.uint64(0x9E3779B97F4A7C15 + 0x2545F4914F6CDD1E * trial)

    def _check_memory(self) -> None:
        pass

    def _apply(self, op: TensorOp, operands: Sequence[np.ndarray]) -> np.ndarray:
        kinds = [tensor_of(value).kind for value in op.operands]
        arrays = [np.asarray(array, _DTYPES[kind]) for array, kind in zip(operands, kinds)]
        if self._noise:
            arrays = [self._blurred(x) if kind == "real" else x for x, kind in zip(arrays, kinds)]
        result = op.meaning(Evaluation(op, arrays, self._dims, self._reals))
        return np.broadcast_to(np.asarray(result, _DTYPES[op.tensor.kind]), self._shape(op.result))

    def _blurred(self, x: np.ndarray) -> np.ndarray:
        bits = x.view(np.uint64)
        hashed = ((bits ^ bits >> np.uint64(29)) * self._odd).view(np.int64)
        return np.asarray(x * (1 + hashed * (self._noise / 2**63)))


def run_in_binary64(
    function: FunctionOp, arguments: Mapping[str, Any], dims: Mapping[str, int]
) -> list[np.ndarray]:
    return _Run(function, dims, 0, 0).run(arguments)


def accepts(
    function: FunctionOp,
    arguments: Mapping[str, Any],
    dims: Mapping[str, int],
    results: Sequence[np.ndarray],
    format: str,
) -> bool:
    """Within the band of `format`, or else within what such rounding errors are seen to do."""
    band = BANDS[format]

    def run(noise: float = 0, trial: int = 0) -> list[np.ndarray]:
        return [x.astype(float) for x in _Run(function, dims, noise, trial).run(arguments)]

    def agree(allowed: Sequence[np.ndarray]) -> bool:
        triples = zip(results, expected, allowed, strict=True)
        return all(
            x.shape == y.shape and ((x == y) | (np.abs(x - y) <= most)).all()
            for x, y, most in triples
        )

    with np.errstate(all="ignore"):
        expected = run()
        allowed = [
            band.epsilon * (np.abs(y) + _typical(y) + band.floor) * (x.dtype.kind == "f")
            for x, y in zip(results, expected)
        ]
        for trial in range(_TRIALS):
            if agree(allowed):
                return True
            errors = [np.abs(x - y) for x, y in zip(run(band.blur, trial), expected)]
            allowed = [most + _MARGIN * (e + _typical(e)) for most, e in zip(allowed, errors)]
        return agree(allowed)


def _typical(array: np.ndarray) -> float:
    """The median magnitude of what is not zero, which a few outliers do not move."""
    sizes = np.abs(array[np.isfinite(array) & (array != 0)])
    return float(np.median(sizes)) if sizes.size else 0
