"""The builtins that find, read and replace elements by index."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction

from presk.frontend import operators
from presk.frontend import syntax as ast
from presk.frontend.builtins import Use, added
from presk.frontend.program import PIECEWISE, SMOOTH, Value
from presk.frontend.report import Fault
from presk.frontend.state import KINDS, LETTERS, Operand, labels
from presk.frontend.types import Axis, Tensor, Tuple
from presk.support.dims import ONE


@added("zeros", "a: n, …")
def _zeros(use: Use, *axes: Axis) -> Value:
    tensor = Tensor("real", axes)
    return use.c.add("constant", (), tensor, use.at, f"->{labels(tensor)}", value=Fraction(0))


@added("gather", "axis a, x, indices")
def _gather(use: Use, axis: ast.Name, x: Operand, indices: Operand) -> Value:
    n = use.c.position(use.c.tensor(x, use.user, KINDS), axis)
    return operators.gather(use.c, x, n, indices, use.user, use.at)


@added("update", "axis a, x, indices, new")
def _update(use: Use, axis: ast.Name, x: Operand, indices: Operand, new: Operand) -> Value:
    c, tensor, places = use.c, use.elements(x, new), use.tensor(indices, "idx")
    n, shape = c.position(tensor, axis), labels(tensor)
    operators.require_addresses(c, tensor.axes[n], places, indices, use.user)
    part = tensor.replacing(n)
    in_whole = str.maketrans(labels(part), shape.replace(LETTERS[n], ""))

    def fitted(operand: Operand, found: Tensor) -> str:
        if (aligned := operators.align(c, part, found)) is None:
            raise use.unfit(f"something that fits `{part.shape}` here", operand)
        return aligned[1].translate(in_whole)

    where, what = fitted(indices, places), fitted(new, use.tensor(new, tensor.kind))
    mask, hit = Tensor("mask", (*places.axes, tensor.axes[n]), places.prefix), where + LETTERS[n]
    operands = [indices.value, use.positions(tensor.axes[n])]
    subscripts = f"{where},{LETTERS[n]}->{hit}"
    chosen = c.add("map", operands, mask, use.at, subscripts, helper=True, function="eq")
    operands, subscripts = [chosen, new.value, x.value], f"{hit},{what},{shape}->{shape}"
    return c.add(
        "map", operands, tensor, use.at, subscripts, classes=(PIECEWISE,), function="where"
    )


@added("next", "indices")
def _next(use: Use, indices: Operand) -> Value:
    tensor = use.tensor(indices, "idx")
    subscripts = f"{labels(tensor)}->{labels(tensor)}"
    return use.c.add("shift", [indices.value], tensor, use.at, subscripts, by=ONE)


@added("top_k", "axis a, k: n, x")
def _top_k(use: Use, axis: ast.Name, ranks: Axis, x: Operand) -> Value:
    c, tensor = use.c, use.tensor(x)
    n, shape = c.position(tensor, axis), labels(tensor)
    result = tensor.replacing(n, ranks)
    if result.names.count(ranks.name) > 1:
        raise Fault("E2003", f"`{tensor.shape}` has an axis `{ranks.name}` already", use.at)
    places = replace(result, kind="idx", bound=tensor.axes[n].length)
    kept = shape.replace(LETTERS[n], "z")
    chosen = c.add("top_k", [x.value], places, use.at, f"{shape}->{kept}", classes=(PIECEWISE,))
    subscripts, classes = f"{shape},{kept}->{kept}", (SMOOTH, PIECEWISE)
    values = c.add("gather", [x.value, chosen], result, use.at, subscripts, classes=classes)
    return c.add("tuple", [values, chosen], Tuple((result, places)), use.at)
