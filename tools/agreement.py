"""Judges compiled results against the reference interpreter.

An element x passes within ε(|x| + a), or within what rounding explains: the radius of a ball run in
which every operation, and every input, is off by ε/64 of its size. For a sum that radius is a
multiple of Σ|terms|, so a sum that cancels is judged by its terms.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from presk.dialects.core.structure import FunctionOp
from presk.interp import run_function, to_float64
from presk.interp.evaluate import Interpreter
from presk.interp.reals import Balls, Real, arb
from presk.numerics.cpus import CPUS
from presk.runtime.cpu import missing_features

BANDS = {"f32": (2.0**-15, 2.0**-20), "f64": (2.0**-40, 2.0**-50)}
"""ε and a."""
_SLACK = 64
_LARGEST, _SMALLEST = 2.0**100, 2.0**-120
"""Inside the range of `f32`."""


def runnable_cpus() -> list[str]:
    return [name for name, cpu in CPUS.items() if not missing_features(cpu)]


class UnjudgeableError(Exception):
    """Rounding could flip a comparison, or overflow: any result may be right."""


class _Blurred(Balls):
    def __init__(self) -> None:
        super().__init__(128)
        self._error = arb(1, BANDS["f32"][0] / _SLACK)

    def settle(self, ball: Real) -> Real:
        size = abs(ball)
        if size > _LARGEST:
            raise UnjudgeableError("a value is too large for f32")
        return (
            ball * self._error if ball.is_zero() or size > _SMALLEST else ball + arb(0, _SMALLEST)
        )

    def binary64(self, value: Real) -> float:
        return float(value)


class Reference:
    """The exact results of one call, and how far from them a machine may be."""

    def __init__(
        self, function: FunctionOp, arguments: Mapping[str, Any], dims: Mapping[str, int]
    ) -> None:
        self.results = [to_float64(x) for x in run_function(function, arguments, dims)]
        blurred = Interpreter(function, dims, _Blurred())
        self._balls = blurred.run(arguments)
        if blurred.first_undecided or blurred.first_special:
            raise UnjudgeableError("a comparison is too close to call")

    def check(self, results: Sequence[np.ndarray], realize: str) -> None:
        epsilon, floor = BANDS[realize]
        for n, (found, exact, balls) in enumerate(
            zip(results, self.results, self._balls, strict=True)
        ):
            assert found.shape == exact.shape, f"result {n} has the shape {found.shape}"
            if exact.dtype != float:
                assert np.array_equal(found, exact), f"result {n} is {found}, not {exact}"
                continue
            radii = np.reshape([float(ball.rad()) for ball in balls.flat], exact.shape)
            allowed = np.maximum(epsilon * (abs(exact) + floor), radii * epsilon / BANDS["f32"][0])
            for at in map(tuple, np.argwhere(~(abs(found - exact) <= allowed))):
                place = f"{realize}: result {n} at {list(map(int, at))}"
                raise AssertionError(f"{place} is {found[at]}, not {exact[at]} ± {allowed[at]:.1e}")


def check_same_bits(runs: Mapping[str, Sequence[np.ndarray]]) -> None:
    """Of any two runs. A NaN's payload is exempt."""

    def bits(array: np.ndarray) -> bytes:
        return np.where(np.isnan(array), np.nan, array).astype(array.dtype).tobytes()

    (first, expected), *rest = runs.items()
    for name, results in rest:
        for n, (x, y) in enumerate(zip(results, expected, strict=True)):
            assert bits(x) == bits(y), f"result {n} differs between {first} and {name}"
