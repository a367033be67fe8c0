"""The builtins that combine masks, choose by them, and find extremes."""

from __future__ import annotations

from dataclasses import replace

from presk.frontend import operators
from presk.frontend import syntax as ast
from presk.frontend.builtins import Use, added, builtin
from presk.frontend.program import KINKED, PIECEWISE, Value
from presk.frontend.state import LETTERS, Operand, labels
from presk.frontend.types import Axis, Tensor
from presk.support.dims import Dim


@added("and or", "m, n")
def _connective(use: Use, first: Operand, second: Operand) -> Value:
    tensors = [use.tensor(mask, "mask") for mask in (first, second)]
    shape, subscripts = operators.joined(use.c, use.user, [first, second], tensors, use.at, True)
    return use.c.add(
        "map", [first.value, second.value], shape, use.at, subscripts, function=use.name
    )


def _each(use: Use, function: str, x: Value, tensor: Tensor, helper: bool = False) -> Value:
    subscripts = f"{labels(tensor)}->{labels(tensor)}"
    return use.c.add("map", [x], tensor, use.at, subscripts, helper=helper, function=function)


@added("not", "m")
def _not(use: Use, mask: Operand) -> Value:
    return _each(use, "not", mask.value, use.tensor(mask, "mask"))


@added("where", "m, x, y")
def _where(use: Use, mask: Operand, yes: Operand, no: Operand) -> Value:
    operands, element = [mask, yes, no], use.elements(yes, no)
    tensors = [use.tensor(mask, "mask"), element, use.tensor(no, element.kind)]
    shape, subscripts = operators.joined(use.c, use.user, operands, tensors, use.at)
    result = replace(element, axes=shape.axes, prefix=shape.prefix)
    values = [operand.value for operand in operands]
    return use.c.add(
        "map", values, result, use.at, subscripts, classes=(PIECEWISE,), function="where"
    )


def _reduced(use: Use, tensor: Tensor, axis: ast.Name | None) -> tuple[Tensor, str]:
    """What is left without `axis`, or without any axis, and its labels."""
    if axis is None:
        return Tensor(tensor.kind), ""
    n = use.c.position(tensor, axis)
    return tensor.replacing(n), labels(tensor).replace(LETTERS[n], "")


@added("any all", "axis a, m")
def _quantifier(use: Use, axis: ast.Name | None, mask: Operand) -> Value:
    tensor, is_all = use.tensor(mask, "mask"), use.name == "all"
    result, kept = _reduced(use, tensor, axis)
    sought = _each(use, "not", mask.value, tensor, helper=True) if is_all else mask.value
    found = use.c.add("any", [sought], result, use.at, f"{labels(tensor)}->{kept}", helper=is_all)
    return _each(use, "not", found, result) if is_all else found


@builtin("max min", "axis a, x", "axis a, x, where = mask")
def _extreme(use: Use, axis: ast.Name | None, x: Operand, mask: Operand | None = None) -> Value:
    tensor, is_min = use.tensor(x), use.name == "min"
    (result, kept), inputs = _reduced(use, tensor, axis), labels(tensor)
    operands = [_each(use, "neg", x.value, tensor, helper=True) if is_min else x.value]
    if mask:
        operands, inputs = [*operands, mask.value], f"{inputs},{use.within(x, mask, 'mask')}"
    subscripts, classes = f"{inputs}->{kept}", (KINKED, PIECEWISE)
    top = use.c.add(
        "greatest", operands, result, use.at, subscripts, classes=classes, helper=is_min
    )
    return _each(use, "neg", top, result) if is_min else top


added("any all", "m")(lambda use, mask: _quantifier(use, None, mask))
builtin("max min", "x")(lambda use, x: _extreme(use, None, x))


@builtin("causal_mask", "a: n", "a: n, window: w")
def _causal_mask(use: Use, rows: Axis, window: Axis | None = None) -> Value:
    if window and window.name != "window":
        raise use.misspelt("causal_mask(a: n, window: w)")
    if window:
        use.require_natural(window.length)
    columns = Axis(f"{rows.name}2", rows.length)
    keys = use.positions(columns)
    queries = use.positions(rows)
    mask = Tensor("mask", (rows, columns))

    def test(function: str, operands: list[Value], subscripts: str, helper: bool) -> Value:
        return use.c.add(
            "map", operands, mask, use.at, subscripts, helper=helper, function=function
        )

    earlier = test("le", [keys, queries], "b,a->ab", window is not None)
    if window is None:
        return earlier
    width: Dim = window.length
    ends = Tensor("idx", (columns,), None, rows.length + width)
    expiry = use.c.add("shift", [keys], ends, use.at, "a->a", helper=True, by=width)
    recent = test("lt", [queries, expiry], "a,b->ab", True)
    return test("and", [earlier, recent], "ab,ab->ab", False)
