"""Two arithmetics on flint's `arb`: rounded floats of any width, and balls that hold the truth."""

from __future__ import annotations

import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import flint
import numpy as np

from presk.numerics.reals import Array

# flint's stubs leave out much of `arb`.
arb: Any = flint.arb
arb_mat: Any = flint.arb_mat
Real = Any

_GUARD_BITS = 64
_MAX_EXPONENT = 2**62
"""Past this power of two a float becomes `inf`, and below its inverse 0."""
_PRECISION_LOCK = threading.RLock()


@contextmanager
def precision(bits: int) -> Iterator[None]:
    """flint has one working precision for the whole process."""
    with _PRECISION_LOCK, flint.ctx.workprec(bits):
        yield


def _rounded(mantissa: int, exponent: int, excess: int) -> tuple[int, int]:
    """Drops the `excess` lowest bits, to nearest, ties to even."""
    return (
        mantissa + (1 << excess - 1) - 1 + (mantissa >> excess & 1)
    ) >> excess, exponent + excess


def to_float64(array: Array) -> np.ndarray:
    """The nearest floats to an array of reals. Indices, masks and keys come back as they are."""
    array = np.asarray(array)
    if array.dtype != object or (array.size and isinstance(array.flat[0], bytes)):
        return array
    return np.array([float(x) for x in array.flat], np.float64).reshape(array.shape)


def all_finite(array: Array) -> bool:
    return all(map(arb.is_finite, array.flat))


class Arithmetic:
    """Implements `Reals`, under `precision(self.working_bits)`.

    `made_special` is set when an operation makes a new `inf` or `nan`, and `undecided` when a
    comparison, a divisor's sign among them, could have gone either way.
    """

    def __init__(self, bits: int, working_bits: int) -> None:
        self.bits, self.working_bits = bits, working_bits
        self.made_special = self.undecided = False
        self.add = self._binary(operator.add, np.add)
        self.sub = self._binary(operator.sub, np.subtract)
        self.mul = self._binary(operator.mul, np.multiply)
        self.div = self._binary(operator.truediv, np.divide)
        self.neg = self._unary(operator.neg, np.negative)
        self.max: np.ufunc = np.frompyfunc(self._larger, 2, 1)
        self.min: np.ufunc = np.frompyfunc(lambda x, y: -self._larger(-x, -y), 2, 1)
        self.sqrt = self._unary(arb.sqrt, np.sqrt)
        self.exp = self._unary(arb.exp, np.exp)
        self.log = self._unary(arb.log, np.log)
        self.sin = self._unary(arb.sin, np.sin)
        self.cos = self._unary(arb.cos, np.cos)
        self.tanh = self._unary(arb.tanh, np.tanh)
        self.erf = self._unary(arb.erf, math.erf)
        self.erfc = self._unary(arb.erfc, math.erfc)

    def settle(self, ball: Real) -> Real:
        """The real that stands for a finite ball which flint computed."""
        raise NotImplementedError

    def _unary(self, exact: Callable, ieee: Callable) -> np.ufunc:
        settle = self.settle

        def apply(x: Real) -> Real:
            if x.is_finite() and (y := exact(x)).is_finite():
                return settle(y)
            return self._special(ieee, x)

        return np.frompyfunc(apply, 1, 1)

    def _binary(self, exact: Callable, ieee: Callable) -> np.ufunc:
        settle = self.settle

        def apply(x: Real, y: Real) -> Real:
            if x.is_finite() and y.is_finite() and (z := exact(x, y)).is_finite():
                return settle(z)
            return self._special(ieee, x, y)

        return np.frompyfunc(apply, 2, 1)

    def _special(self, ieee: Callable, *operands: Real) -> Real:
        """Where an operand or the result is not finite, floats of the same signs decide."""
        floats = [self._stand_in(x) for x in operands]
        with np.errstate(all="ignore"):
            result = float(ieee(*floats))
        if all(map(math.isfinite, floats)):
            self.made_special |= not math.isfinite(result)
            # Only a pole or a negative argument is certain; else flint ran out of precision.
            self.undecided |= not (math.isnan(result) or 0 in floats)
        elif math.isnan(result) and not any(map(math.isnan, floats)):
            self.made_special = True
        return arb(result)

    def _stand_in(self, x: Real) -> float:
        if not x.is_finite() or x.is_zero():
            return float(x)
        self.undecided |= x.contains(0)
        size = min(max(abs(float(x)), sys.float_info.min), sys.float_info.max)
        return -size if x < 0 else size

    @staticmethod
    def _larger(x: Real, y: Real) -> Real:
        if x is y or x > y or x.is_nan():
            return x
        # Of two balls that overlap, the maximum is known without knowing which it is.
        return y if x <= y or y.is_nan() else x.max(y)

    def number(self, value: Fraction | float) -> Real:
        if isinstance(value, Fraction):
            return self.settle(arb(flint.fmpq(value.numerator, value.denominator)))
        real = arb(value)
        return self.settle(real) if real.is_finite() else real

    def numbers(self, values: Array) -> Array:
        values = np.asarray(values)
        plain = values.astype(np.int64) if values.dtype == bool else values
        reals = [self.number(x) for x in plain.ravel().tolist()]
        return np.array(reals, object).reshape(values.shape)

    def pi(self) -> Real:
        return self.settle(arb.pi())

    def binary64(self, value: Real) -> float:
        self.undecided |= value.is_finite() and float(value.lower()) != float(value.upper())
        return float(value)

    def _compare(self, holds: Callable, fails: Callable, x: Array, y: Array) -> Array:
        def decide(a: Real, b: Real) -> bool:
            if a is b:  # One ball stands for one number, however wide it is.
                return holds(0, 0) and not a.is_nan()
            if holds(a, b):
                return True
            self.undecided |= not (fails(a, b) or a.is_nan() or b.is_nan())
            return False

        if np.asarray(x).dtype != object:
            return holds(x, y)
        return np.asarray(np.frompyfunc(decide, 2, 1)(x, y), bool)

    def lt(self, x: Array, y: Array) -> Array:
        return self._compare(operator.lt, operator.ge, x, y)

    def le(self, x: Array, y: Array) -> Array:
        return self._compare(operator.le, operator.gt, x, y)

    def eq(self, x: Array, y: Array) -> Array:
        return self._compare(operator.eq, operator.ne, x, y)

    def where(self, mask: Array, x: Array, y: Array) -> Array:
        return np.where(mask, x, y)

    def argmax(self, rows: Array) -> Array:
        flat = rows.reshape(-1, rows.shape[-1])
        return np.array([self._last_maximum(row) for row in flat], int).reshape(rows.shape[:-1])

    def _last_maximum(self, row: Array) -> int:
        """A `nan` never wins; of nothing else, the first does."""
        places = [i for i, x in enumerate(row) if not x.is_nan()]
        best = max(reversed(places), key=lambda i: row[i].mid(), default=0)
        self.undecided |= not all(
            row[i] <= row[best] if i < best else row[i] < row[best]
            for i in places
            if row[i] is not row[best]
        )
        return best

    def can_multiply(self, *factors: Array) -> bool:
        return all(map(all_finite, factors))

    def matmul(self, x: Array, y: Array) -> Array:
        product = arb_mat(*x.shape, x.ravel().tolist()) * arb_mat(*y.shape, y.ravel().tolist())
        entries = [self.settle(entry) for entry in product.entries()]
        return np.array(entries, object).reshape(len(x), y.shape[1])


class Floats(Arithmetic):
    """Binary floats with `bits` bits: each operation is rounded to nearest, ties to even."""

    def __init__(self, bits: int) -> None:
        super().__init__(bits, bits + _GUARD_BITS)

    def settle(self, ball: Real) -> Real:
        # flint only rounds towards zero, so it computes with more bits and we round.
        middle = ball.mid()
        mantissa, exponent = middle.man_exp()
        excess = mantissa.bit_length() - self.bits
        if not -_MAX_EXPONENT < exponent < _MAX_EXPONENT:
            self.made_special |= exponent > 0
            return arb(0 if exponent < 0 else math.inf if mantissa > 0 else -math.inf)
        return middle if excess <= 0 else arb(_rounded(int(mantissa), int(exponent), excess))

    def can_multiply(self, *factors: Array) -> bool:
        # A matrix product rounds each sum once. At a machine's widths the difference would show.
        return self.bits > 64 and super().can_multiply(*factors)


class Balls(Arithmetic):
    """Each real is a ball that contains the exact value, unless `undecided` is set."""

    def __init__(self, bits: int) -> None:
        super().__init__(bits, bits)

    def settle(self, ball: Real) -> Real:
        return ball
