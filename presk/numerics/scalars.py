"""The scalar table: every elementwise function of Core, one row each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from presk.numerics import elementary
from presk.numerics.machine import Number


@dataclass(frozen=True)
class Scalar:
    """`operands` and `result` are kinds: `real`, `idx`, `mask`, or `any` for one shared kind."""

    name: str
    operands: tuple[str, ...]
    result: str
    recipe: Callable[..., Number]


def _real(name: str, arity: int, recipe: Callable[..., Number]) -> Scalar:
    return Scalar(name, ("real",) * arity, "real", recipe)


def _second_unless(first_wins: Number, x: Number, y: Number) -> Number:
    """A tie belongs to `y`; a NaN on either side is carried."""
    return first_wins.select(x, x.equals(x).select(y, x))


_ROWS = (
    _real("add", 2, lambda x, y: x + y),
    _real("sub", 2, lambda x, y: x - y),
    _real("mul", 2, lambda x, y: x * y),
    _real("div", 2, lambda x, y: x / y),
    _real("neg", 1, lambda x: -x),
    _real("abs", 1, abs),
    _real("sqrt", 1, Number.sqrt),
    _real("relu", 1, lambda x: (x <= 0).select(0, x)),
    _real("max", 2, lambda x, y: _second_unless(x > y, x, y)),
    _real("min", 2, lambda x, y: _second_unless(x < y, x, y)),
    _real("exp", 1, elementary.exp),
    _real("log", 1, elementary.log),
    _real("sin", 1, elementary.sin),
    _real("cos", 1, elementary.cos),
    _real("tanh", 1, elementary.tanh),
    _real("erf", 1, elementary.erf),
    _real("sigmoid", 1, elementary.sigmoid),
    _real("gelu", 1, elementary.gelu),
    Scalar("le", ("any", "any"), "mask", lambda x, y: x <= y),
    Scalar("lt", ("any", "any"), "mask", lambda x, y: x < y),
    Scalar("eq", ("any", "any"), "mask", Number.equals),
    Scalar("where", ("mask", "any", "any"), "any", Number.select),
)
SCALARS = {row.name: row for row in _ROWS}
