"""Each scalar function that the engine has, in terms of its Map jobs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from presk.passes.engine.elements import Elements, Ids
from presk.support.spans import Origin

# Abramowitz and Stegun's formula 7.1.26, whose error is at most 1.5e-7.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_TINY = 2.0**-100


@dataclass(frozen=True, eq=False)
class Term:
    """Arithmetic on terms is noted as pending."""

    elements: Elements
    origin: Origin | None
    ids: Ids

    def call(self, function: str, *others: Term | float) -> Term:
        operands = (self._term(other).ids for other in others)
        return replace(self, ids=self.elements.pending(function, self.origin, self.ids, *operands))

    def _term(self, value: Term | float) -> Term:
        return value if isinstance(value, Term) else replace(self, ids=self.elements.number(value))

    def _is(self, number: float) -> bool:
        return self.elements.scalar(self.ids.reshape(-1)) == number

    def __neg__(self) -> Term:
        return replace(self, ids=-self.ids)

    def __abs__(self) -> Term:
        return self.call("max", -self)

    def __add__(self, other: Term | float) -> Term:
        return self if self._term(other)._is(0) else self.call("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self + -self._term(other)

    def __mul__(self, other: Term | float) -> Term:
        other = self._term(other)
        for x, y in ((self, other), (other, self)):
            if y._is(1):
                return x
            if (divisor := y._inverted()) is not None:
                return x / divisor
        return self.call("mul", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self if self._term(other)._is(1) else self.call("div", other)

    def __rtruediv__(self, other: float) -> Term:
        return self._term(other) / self

    def _inverted(self) -> Term | None:
        """y, if this is 1 / y and no job has computed it yet."""
        flat = self.elements.current(self.ids.reshape(-1))
        if self.elements.function_of(flat) != "div" or (flat < 0).any():
            return None
        one, divisor = self.elements.arguments(flat)
        is_inverse = self.elements.scalar(one) == 1
        return replace(self, ids=divisor.reshape(self.ids.shape)) if is_inverse else None


def _erfc(size: Term, scale: float, factor: float) -> Term:
    """`factor` · erfc(`scale` · size), of a size that is not negative."""
    t = (size * (_ERFC_SCALE * scale) + 1).call("rdiv", 1)
    total = t * (_ERFC_TERMS[0] * factor)
    for term in _ERFC_TERMS[1:]:
        total = (total + term * factor) * t
    return total * (size * size * -(scale**2)).call("exp")


def _gelu(x: Term) -> Term:
    size = abs(x)
    return x.call("max", 0) - size * _erfc(size, math.sqrt(0.5), 0.5)


def _erf(x: Term) -> Term:
    size = abs(x)
    return (_erfc(size, 1, -1) + 1) * (x / size.call("max", _TINY))


RECIPES: dict[str, Callable[..., Term]] = {
    "add": Term.__add__,
    "sub": Term.__sub__,
    "mul": Term.__mul__,
    "div": Term.__truediv__,
    "neg": Term.__neg__,
    "abs": Term.__abs__,
    "stop_grad": lambda x: x,
    "max": lambda x, y: x.call("max", y),
    "min": lambda x, y: -(-x).call("max", -y),
    "relu": lambda x: x.call("max", 0),
    "sqrt": lambda x: x.call("sqrt"),
    "exp": lambda x: x.call("exp"),
    "sigmoid": lambda x: 1 / ((-x).call("exp") + 1),
    "tanh": lambda x: -2 / ((x * 2).call("exp") + 1) + 1,
    "gelu": _gelu,
    "erf": _erf,
}
