"""Builtins that the checker took apart and PyTorch has whole, put together again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from presk.frontend import syntax as ast
from presk.frontend.program import Body, Value
from presk.support.source import Place


def idioms(body: Body, syntax: Mapping[Place, ast.Node]) -> dict[Value, Value]:
    """What to print in place of a value. The parts of one builtin all stand at its place."""
    found: dict[Value, Value] = {}
    for value in body.walk():
        parts = [operand.op for operand in value.operands if operand.at == value.at]
        if value.op == "map" and isinstance(syntax.get(value.at), ast.Power):
            (base, m), (_, n) = (_as_power(x, value, found) for x in value.operands)
            found[value] = replace(value, op="power", operands=(base,), details={"exponent": m + n})
        elif value.details.get("function") == "le" and parts == ["positions", "positions"]:
            found[value] = replace(value, op="causal_mask", operands=(), subscripts="->ab")
        elif value.op == "project" and parts == ["scan"]:
            scan = value.operands[0]
            found[value] = replace(scan, op="cumsum", operands=scan.operands[2:], type=value.type)
    return found


def _as_power(factor: Value, product: Value, found: Mapping[Value, Value]) -> tuple[Value, int]:
    if factor in found and factor.at == product.at:
        return found[factor].operands[0], found[factor].details["exponent"]
    return factor, 1
