from typing import Any

from presk.plugin import Elementwise, Number, Reals, Term


def value(r: Reals, x: Any) -> Any:
    clipped = r.min(r.max(x, r.number(-3)), r.number(3))
    return r.div(r.add(clipped, r.number(3)), r.number(6))


def recipe(x: Number) -> Number:
    return (x <= -3).select(0, (x >= 3).select(1, x.fma(1 / 6, 0.5)))


def slope(ct: Term, y: Term, x: Term) -> Term:
    return (x.call("abs") >= 3).select(0, ct / 6)


HARD_SIGMOID = Elementwise("hard_sigmoid", value, recipe, [slope], regularity="kinked")
