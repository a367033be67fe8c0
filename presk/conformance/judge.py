"""Judges compiled results against the reference interpreter.

An element x passes within the band ε(|x| + a), or else within what rounding explains: the radius of
a ball run in which every operation, and every input, is off by a few units of roundoff. For a sum
that radius is a multiple of Σ|terms|, so a sum that cancels is judged by its terms.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from presk.chips.contract import Bound, Contract
from presk.dialects.core.base import TensorOp
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import FunctionOp
from presk.interp import run_function, to_float64
from presk.interp.evaluate import Interpreter
from presk.interp.reals import Balls, Real, arb


@dataclass(frozen=True)
class Band:
    epsilon: float
    floor: float
    blur: float
    """The relative error of one operation in the ball run."""


BANDS = {
    "f64": Band(2.0**-40, 2.0**-50, 2.0**-46),
    "f32": Band(2.0**-15, 2.0**-20, 2.0**-21),
    "bf16": Band(2.0**-4, 2.0**-5, 2.0**-8),
}
_LARGEST, _SMALLEST = 2.0**100, 2.0**-120
"""Inside the range of `f32`."""


class UnjudgeableError(Exception):
    """Rounding could flip a comparison, or overflow: any result may be right."""


@dataclass(frozen=True)
class Verdict:
    worst: float = 0
    """The largest error that is within its band, as a share of the band."""
    explained: int = 0
    """Elements outside their band, but within what rounding or the chip's contract explains."""
    fault: str | None = None


class _Blurred(Balls):
    def __init__(self, blur: float) -> None:
        super().__init__(128)
        self._error = arb(1, blur)

    def settle(self, ball: Real) -> Real:
        size = abs(ball)
        if size > _LARGEST:
            raise UnjudgeableError("a value is too large for f32")
        return (
            ball * self._error if ball.is_zero() or size > _SMALLEST else ball + arb(0, _SMALLEST)
        )

    def binary64(self, value: Real) -> float:
        return float(value)


class _Narrowing(Interpreter):
    """Widens the factors of each contraction by what a chip's contract allows."""

    bounds: Sequence[Bound] = ()

    def _apply(self, op: TensorOp, operands: Sequence[np.ndarray]) -> np.ndarray:
        if isinstance(op, ContractOp):
            operands = [_widened(factor, self.bounds) for factor in operands]
        return super()._apply(op, operands)


def _widened(balls: np.ndarray, bounds: Sequence[Bound]) -> np.ndarray:
    if not bounds or balls.dtype != object:
        return balls
    largest = max((float(abs(ball).upper()) for ball in balls.flat), default=0)

    def widen(ball: Real) -> Real:
        return ball + arb(0, sum(bound.at(float(ball), largest) for bound in bounds))

    return np.asarray(np.frompyfunc(widen, 1, 1)(balls), object)


class Reference:
    """The exact results of one call, and how far from them a machine may be."""

    def __init__(
        self,
        function: FunctionOp,
        arguments: Mapping[str, Any],
        dims: Mapping[str, int],
        contract: Contract | None = None,
    ) -> None:
        self.results = [to_float64(x) for x in run_function(function, arguments, dims)]
        self._function, self._arguments, self._dims = function, arguments, dims
        self._contract, self._radii = contract or Contract(""), dict[str, list[np.ndarray]]()

    def radii(self, format: str) -> list[np.ndarray]:
        """Raises `UnjudgeableError`."""
        if format not in self._radii:
            contract = self._contract
            narrowed = [contract.activations] if contract.activations else []
            narrowed += vars(contract.attention).values() if contract.attention else []
            run = _Narrowing(self._function, self._dims, _Blurred(BANDS[format].blur))
            run.bounds = [each.bound for each in narrowed]
            results = run.run(self._arguments)
            if run.first_undecided or run.first_special:
                raise UnjudgeableError("a comparison is too close to call")
            fused = [_widened(balls, [contract.fused]) for balls in results]
            self._radii[format] = list(map(_radii, fused))
        return self._radii[format]

    def judge(self, results: Sequence[np.ndarray], format: str) -> Verdict:
        """Raises `UnjudgeableError` only if some element is far outside its band."""
        band, worst, explained = BANDS[format], 0.0, 0
        for n, (found, exact) in enumerate(zip(results, self.results, strict=True)):
            if exact.dtype.kind not in "fiub":
                found, exact = found.ravel(), np.frombuffer(exact.item(), found.dtype)
            if found.shape != exact.shape:
                return Verdict(fault=f"result {n} has the shape {list(found.shape)}")
            with np.errstate(all="ignore"):
                same = (found == exact) | (np.isnan(found) & np.isnan(exact))
                errors = np.where(same, 0, np.abs(found.astype(float) - exact))
                allowed = band.epsilon * (np.abs(exact) + band.floor) * (exact.dtype == float)
                allowed = np.where(np.isfinite(allowed), allowed, 0)
                outside = ~(errors <= allowed)
                worst = float(np.max(errors / allowed, where=~outside & ~same, initial=worst))
            if outside.any():
                allowed = np.maximum(allowed, self._explained(n, errors, format))
                explained += int(outside.sum())
            for at in map(tuple, np.argwhere(~(errors <= allowed))):
                wanted = f"{exact[at]} ± {allowed[at]:.1e}" if allowed[at] else exact[at]
                place = f"result {n} at {list(map(int, at))}"
                return Verdict(fault=f"{place} is {found[at]}, not {wanted}")
        return Verdict(worst, explained)

    def _explained(self, n: int, errors: np.ndarray, format: str) -> np.ndarray | float:
        """Balls swell through a deep program. Then the band of the largest element has to do."""
        try:
            return self.radii(format)[n]
        except UnjudgeableError as reason:
            exact = self.results[n]
            largest = np.abs(exact[np.isfinite(exact)]).max(initial=0) * (exact.dtype == float)
            if errors.max() <= (allowed := BANDS[format].epsilon * float(largest)):
                return allowed
            raise UnjudgeableError(f"result {n} is off by {errors.max():.1e}; {reason}") from None


def _radii(balls: np.ndarray) -> np.ndarray:
    if not all(isinstance(ball, arb) for ball in balls.flat):
        return np.zeros(())
    return np.reshape([float(ball.rad()) for ball in balls.flat], balls.shape)


def first_difference(runs: Mapping[str, Sequence[np.ndarray]]) -> str | None:
    """Between the bytes of any two runs. A NaN's payload is exempt."""

    def bits(array: np.ndarray) -> bytes:
        return np.where(np.isnan(array), np.nan, array).astype(array.dtype).tobytes()

    (first, expected), *rest = runs.items()
    for name, results in rest:
        for n, (x, y) in enumerate(zip(results, expected, strict=True)):
            if bits(x) != bits(y):
                return f"result {n} differs between {first} and {name}"
    return None
