"""The arithmetic that machine recipes are written in.

A recipe is a Python function over `Number`s. Each operation is one correctly rounded IEEE or
wrapping integer instruction, so every executor that follows a recipe gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


class Machine(Protocol):
    """Executes or records instructions. Formats are `f32`, `f64`, `i32`, `i64` and `i1`."""

    def constant(self, value: float | int, format: str) -> Any:
        """A float is rounded to nearest in `format`; an integer wraps."""

    def instruction(self, name: str, format: str, *operands: Any) -> Any:
        """One instruction with a result in `format`.

        On floats: `add sub mul div fma neg abs sqrt`. On integers: `add sub mul and or xor shl`,
        `shr` (logical), `sar`, `min max` (signed); `and or xor` on `i1` too. On both: `lt le eq`
        (false on NaN; signed) and `select`. `convert` keeps the value (a float to an integer
        truncates and must be in range; `i1` is 0 or 1), `bitcast` the bits.
        """

    def repeat(
        self, times: int, step: Callable[..., Sequence[Number]], state: Sequence[Number]
    ) -> Sequence[Number]:
        """`step`, a function of the numbers in `state` alone, applied `times` times."""
        for _ in range(times):
            state = step(*state)
        return state


@dataclass(frozen=True, eq=False)
class Number:
    """A value on a `Machine`. A Python number beside it becomes a constant of its format."""

    machine: Machine
    handle: Any
    format: str

    def like(self, value: Number | float, format: str | None = None) -> Number:
        if isinstance(value, Number):
            return value
        format = format or self.format
        return Number(self.machine, self.machine.constant(value, format), format)

    def apply(self, name: str, *others: Number | float, format: str | None = None) -> Number:
        format = format or self.format
        handles = [self.like(other).handle for other in others]
        result = self.machine.instruction(name, format, self.handle, *handles)
        return Number(self.machine, result, format)

    def __add__(self, other: Number | float) -> Number:
        return self.apply("add", other)

    def __sub__(self, other: Number | float) -> Number:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Number:
        return self.like(other) - self

    def __mul__(self, other: Number | float) -> Number:
        return self.apply("mul", other)

    def __truediv__(self, other: Number | float) -> Number:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Number:
        return self.like(other) / self

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Number:
        return self.apply("neg")

    def __abs__(self) -> Number:
        return self.apply("abs")

    def __and__(self, other: Number | int) -> Number:
        return self.apply("and", other)

    def __or__(self, other: Number | int) -> Number:
        return self.apply("or", other)

    def __xor__(self, other: Number | int) -> Number:
        return self.apply("xor", other)

    def __lshift__(self, other: Number | int) -> Number:
        return self.apply("shl", other)

    def __rshift__(self, other: Number | int) -> Number:
        """The logical shift; `apply("sar", n)` keeps the sign."""
        return self.apply("shr", other)

    def __lt__(self, other: Number | float) -> Number:
        return self.apply("lt", other, format="i1")

    def __le__(self, other: Number | float) -> Number:
        return self.apply("le", other, format="i1")

    def __gt__(self, other: Number | float) -> Number:
        return self.like(other) < self

    def __ge__(self, other: Number | float) -> Number:
        return self.like(other) <= self

    def equals(self, other: Number | float) -> Number:
        return self.apply("eq", other, format="i1")

    def fma(self, factor: Number | float, addend: Number | float) -> Number:
        """`self * factor + addend`, rounded once."""
        return self.apply("fma", factor, addend)

    def sqrt(self) -> Number:
        return self.apply("sqrt")

    def select(self, yes: Number | float, no: Number | float) -> Number:
        """On an `i1`. One of the two choices must be a `Number`, which gives the format."""
        typed = yes if isinstance(yes, Number) else no
        assert isinstance(typed, Number)
        return self.apply("select", typed.like(yes), typed.like(no), format=typed.format)

    def convert(self, format: str) -> Number:
        return self if format == self.format else self.apply("convert", format=format)

    def bitcast(self, format: str) -> Number:
        return self.apply("bitcast", format=format)
