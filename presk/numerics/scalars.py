"""The scalar table: every elementwise function of Core, one row each."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from presk.numerics import elementary
from presk.numerics.machine import Number
from presk.numerics.reals import Array, Reals


@dataclass(frozen=True)
class Scalar:
    """`operands` and `result` are kinds: `real`, `idx`, `mask`, or `any` for one shared kind."""

    name: str
    operands: tuple[str, ...]
    result: str
    recipe: Callable[..., Number]
    """On a machine: of the operands, as `Number`s."""
    value: Callable[..., Array]
    """Exactly: of a `Reals`, then the operands."""
    slopes: tuple[Callable | None, ...] = ()
    """Each operand's cotangent, from the result's cotangent, the result and the operands.

    All are `core.terms.Term`s: they have Python's arithmetic, `<`, `select` and `call(row)`.
    """
    zeros: tuple[int, ...] = ()
    """The operands whose zeros stay zeros, so that the result keeps their mask as a support."""
    steepest: float | None = None
    """The largest slope, by which a bound carries an operand's error."""
    roundings: int = 0
    """The error of the recipe, two to a unit in the last place."""
    work: int = 1
    """What the cost model charges for an element."""
    pytorch: str | None = None
    """The function that an export calls."""


def _real(name: str, recipe: Callable, value: Callable, *slopes: Callable, **facts: Any) -> Scalar:
    return Scalar(name, ("real",) * len(slopes), "real", recipe, value, slopes, **facts)


def _primitive(name: str, recipe: Callable, *slopes: Callable, **facts: Any) -> Scalar:
    """A row whose exact value is the operation of `Reals` with its name."""
    return _real(name, recipe, lambda reals, *xs: getattr(reals, name)(*xs), *slopes, **facts)


def _second_unless(first_wins: Number, x: Number, y: Number) -> Number:
    """A tie belongs to `y`; a NaN on either side is carried."""
    return first_wins.select(x, x.equals(x).select(y, x))


def _sigmoid(r: Reals, x: Array) -> Array:
    return r.div(r.number(1), r.add(r.number(1), r.exp(r.neg(x))))


def _cdf(r: Reals, x: Array) -> Array:
    return r.div(r.erfc(r.div(r.neg(x), r.sqrt(r.number(2)))), r.number(2))


def _gelu(r: Reals, x: Array) -> Array:
    """0 at −∞, which is its limit."""
    return r.mul(r.where(r.eq(x, r.number(-math.inf)), r.number(0), x), _cdf(r, x))


def _pdf(r: Reals, x: Array) -> Array:
    bell = r.exp(r.mul(r.mul(x, x), r.number(Fraction(-1, 2))))
    return r.div(bell, r.sqrt(r.mul(r.number(2), r.pi())))


def _erf_slope(r: Reals, x: Array) -> Array:
    return r.mul(r.exp(r.neg(r.mul(x, x))), r.div(r.number(2), r.sqrt(r.pi())))


_LONG = 8
"""The work of a transcendental function."""

# A kink's slope puts its 0 first: `where(m, x, 0)` would make m the support of later sums.
_ROWS = (
    _primitive("add", lambda x, y: x + y, lambda ct, *_: ct, lambda ct, *_: ct, roundings=1),
    _primitive("sub", lambda x, y: x - y, lambda ct, *_: ct, lambda ct, *_: -ct, roundings=1),
    _primitive(
        "mul",
        lambda x, y: x * y,
        lambda ct, z, x, y: ct * y,
        lambda ct, z, x, y: ct * x,
        zeros=(0, 1),
        roundings=1,
    ),
    _primitive(
        "div",
        lambda x, y: x / y,
        lambda ct, z, x, y: ct / y,
        lambda ct, z, x, y: -(ct / y * z),
        zeros=(0,),
        roundings=1,
    ),
    _primitive("neg", lambda x: -x, lambda ct, y, x: -ct, zeros=(0,), steepest=1),
    _real(
        "abs",
        abs,
        lambda r, x: r.max(x, r.neg(x)),
        lambda ct, y, x: (x > 0).select(ct, (x < 0).select(-ct, 0)),
        zeros=(0,),
        steepest=1,
        pytorch="torch.abs",
    ),
    _primitive(
        "sqrt",
        Number.sqrt,
        lambda ct, y, x: ct / (y + y),
        zeros=(0,),
        roundings=1,
        pytorch="torch.sqrt",
    ),
    _real(
        "relu",
        lambda x: (x <= 0).select(0, x),
        lambda r, x: r.max(x, r.number(0)),
        lambda ct, y, x: (x <= 0).select(0, ct),
        zeros=(0,),
        steepest=1,
        pytorch="torch.relu",
    ),
    _primitive(
        "max",
        lambda x, y: _second_unless(x > y, x, y),
        lambda ct, z, x, y: (x <= y).select(0, ct),
        lambda ct, z, x, y: (x > y).select(0, ct),
        steepest=1,
        pytorch="_max",
    ),
    _primitive(
        "min",
        lambda x, y: _second_unless(x < y, x, y),
        lambda ct, z, x, y: (x >= y).select(0, ct),
        lambda ct, z, x, y: (x < y).select(0, ct),
        steepest=1,
        pytorch="_min",
    ),
    _primitive(
        "exp", elementary.exp, lambda ct, y, x: ct * y, roundings=2, work=_LONG, pytorch="torch.exp"
    ),
    _primitive(
        "log", elementary.log, lambda ct, y, x: ct / x, roundings=4, work=_LONG, pytorch="torch.log"
    ),
    _primitive(
        "sin",
        elementary.sin,
        lambda ct, y, x: ct * x.call("cos"),
        zeros=(0,),
        steepest=1,
        roundings=6,
        work=_LONG,
        pytorch="torch.sin",
    ),
    _primitive(
        "cos",
        elementary.cos,
        lambda ct, y, x: -(ct * x.call("sin")),
        steepest=1,
        roundings=6,
        work=_LONG,
        pytorch="torch.cos",
    ),
    _primitive(
        "tanh",
        elementary.tanh,
        lambda ct, y, x: ct * (1 - y * y),
        zeros=(0,),
        steepest=1,
        roundings=6,
        work=_LONG,
        pytorch="torch.tanh",
    ),
    _primitive(
        "erf",
        elementary.erf,
        lambda ct, y, x: ct * x.call("erf_slope"),
        zeros=(0,),
        steepest=1.129,
        roundings=16,
        work=_LONG,
        pytorch="torch.erf",
    ),
    _real(
        "sigmoid",
        elementary.sigmoid,
        _sigmoid,
        lambda ct, y, x: ct * (y * (1 - y)),
        steepest=0.25,
        roundings=6,
        work=_LONG,
        pytorch="torch.sigmoid",
    ),
    _real(
        "gelu",
        elementary.gelu,
        _gelu,
        lambda ct, y, x: ct * (x.call("normal_cdf") + x * x.call("normal_pdf")),
        zeros=(0,),
        steepest=1.129,
        roundings=16,
        work=_LONG,
        pytorch="F.gelu",
    ),
    # Slopes with an irrational factor, which no exact constant of Core could hold.
    _real(
        "normal_cdf",
        elementary.normal_cdf,
        _cdf,
        lambda ct, y, x: ct * x.call("normal_pdf"),
        steepest=0.399,
        roundings=16,
    ),
    _real(
        "normal_pdf",
        elementary.normal_pdf,
        _pdf,
        lambda ct, y, x: -(ct * (x * y)),
        steepest=0.242,
        roundings=16,
    ),
    _real(
        "erf_slope",
        lambda x: elementary.exp(-(x * x)) * (2 / math.sqrt(math.pi)),
        _erf_slope,
        lambda ct, y, x: ct * (x * y * -2),
        steepest=0.968,
        roundings=16,
    ),
    Scalar(
        "stop_grad",
        ("real",),
        "real",
        lambda x: x,
        lambda r, x: x,
        (None,),
        steepest=1,
        pytorch="torch.detach",
    ),
    Scalar("and", ("mask", "mask"), "mask", Number.__and__, lambda r, x, y: x & y),
    Scalar("or", ("mask", "mask"), "mask", Number.__or__, lambda r, x, y: x | y),
    Scalar("not", ("mask",), "mask", lambda x: x ^ 1, lambda r, x: ~x),
    Scalar("le", ("any", "any"), "mask", lambda x, y: x <= y, lambda r, x, y: r.le(x, y)),
    Scalar("lt", ("any", "any"), "mask", lambda x, y: x < y, lambda r, x, y: r.lt(x, y)),
    Scalar("eq", ("any", "any"), "mask", Number.equals, lambda r, x, y: r.eq(x, y)),
    Scalar(
        "where",
        ("mask", "any", "any"),
        "any",
        Number.select,
        lambda r, mask, x, y: r.where(mask, x, y),
        (None, lambda ct, z, m, x, y: m.select(ct, 0), lambda ct, z, m, x, y: m.select(0, ct)),
        steepest=1,
        pytorch="torch.where",
    ),
)
SCALARS = {row.name: row for row in _ROWS}
