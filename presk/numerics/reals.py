"""The arithmetic that exact meanings are written in. `presk.interp` implements it."""

from __future__ import annotations

from fractions import Fraction
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from numpy import ufunc

Array = Any
"""A NumPy array, or one element. Reals and keys are objects, indices `int64`, masks `bool`."""


class Reals(Protocol):
    """Elementwise operations on arrays of reals. `inf` and `nan` follow IEEE 754."""

    add: ufunc
    sub: ufunc
    mul: ufunc
    div: ufunc
    neg: ufunc
    max: ufunc
    min: ufunc
    sqrt: ufunc
    exp: ufunc
    log: ufunc
    sin: ufunc
    cos: ufunc
    tanh: ufunc
    erf: ufunc
    erfc: ufunc

    def number(self, value: Fraction | float) -> Array: ...

    def numbers(self, values: Array) -> Array:
        """Of an array of machine numbers."""

    def pi(self) -> Array: ...

    def binary64(self, value: Array) -> float:
        """The float nearest to one real."""
        ...

    def lt(self, x: Array, y: Array) -> Array:
        """Comparisons take indices and masks too."""

    def le(self, x: Array, y: Array) -> Array: ...

    def eq(self, x: Array, y: Array) -> Array: ...

    def where(self, mask: Array, x: Array, y: Array) -> Array: ...

    def argmax(self, rows: Array) -> Array:
        """The last maximum along the last axis."""

    def can_multiply(self, *factors: Array) -> bool:
        """Whether `matmul` may stand in for adding the products one by one."""
        ...

    def matmul(self, x: Array, y: Array) -> Array: ...
