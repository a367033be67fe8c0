"""Proves printed digits, by ball arithmetic at a rising precision."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from presk.dialects.core.structure import FunctionOp
from presk.dialects.syntax import origin_of
from presk.interp.digits import format_real
from presk.interp.evaluate import Arguments, Culprit, Interpreter, check_bits, name_of
from presk.interp.reals import Balls, Real, arb, precision
from presk.support.spans import Origin

_DOUBLINGS = 5


@dataclass(frozen=True)
class Unproved:
    """An element of result number `result`, of which only `low ≤ element ≤ high` is known."""

    result: int
    index: tuple[int, ...]
    low: str
    high: str


@dataclass(frozen=True)
class Certificate:
    results: list[np.ndarray]
    """As those of `run_function`."""
    bits: int
    """The last precision tried."""
    unproved: tuple[Unproved, ...]
    undecided: tuple[str, Origin | None] | None
    """The first operation whose comparison stayed open. If there is one, nothing is proved."""

    @property
    def proved(self) -> bool:
        return not self.unproved and self.undecided is None


def certify_function(
    function: FunctionOp,
    arguments: Arguments,
    dims: Mapping[str, int],
    digits: int = 12,
    bits: int = 256,
    on_nonfinite: Culprit | None = None,
) -> Certificate:
    """Doubles the precision from `bits`, up to five times, until `digits` digits are proved.

    No precision separates two equal numbers that were both rounded, so a sum that cancels to
    exactly 0 and a tie between such numbers stay open.
    """
    check_bits(bits)
    bits = max(bits, math.ceil(digits * math.log2(10)) + 64)
    limit = bits << _DOUBLINGS
    while True:
        culprits: list[tuple[str, Origin | None]] = []
        interpreter = Interpreter(function, dims, Balls(bits))
        balls = interpreter.run(arguments, lambda *culprit, seen=culprits: seen.append(culprit))
        with precision(bits):
            unproved = tuple(_unproved(balls, digits))
        guess = interpreter.first_undecided
        if bits >= limit or (not unproved and guess is None):
            break
        bits *= 2
    if on_nonfinite and culprits:
        on_nonfinite(*culprits[0])
    results = [_centres(array) if array.dtype == object else array for array in balls]
    undecided = None if guess is None else (name_of(guess), origin_of(guess))
    return Certificate(results, bits, unproved, undecided)


def _unproved(results: Sequence[np.ndarray], digits: int) -> Iterator[Unproved]:
    for n, array in enumerate(results):
        for index, ball in np.ndenumerate(array):
            if isinstance(ball, arb) and ball.is_finite():
                low, high = format_real(ball.lower(), digits), format_real(ball.upper(), digits)
                if low != high:
                    yield Unproved(n, index, low, high)


def _centres(balls: np.ndarray) -> np.ndarray:
    def centre(ball: Real) -> Real:
        if not isinstance(ball, arb) or not ball.is_finite():
            return ball
        return arb(0) if ball.contains(0) else ball.mid()

    return np.array([centre(ball) for ball in balls.flat], object).reshape(balls.shape)
