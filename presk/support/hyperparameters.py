"""Arithmetic on hyperparameters: `nat`, `int`, `rat`, `f64` and `bool` scalars."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from presk.support.diagnostics import error
from presk.support.spans import Span

Number = int | float | bool
KINDS = ("nat", "int", "rat", "f64", "bool")
ARITIES = {"add": 2, "sub": 2, "mul": 2, "div": 2, "pow": 2, "neg": 1}
_EXACT = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}


def compute(
    operation: str, kind: str, operands: Sequence[Number], span: Span | None = None
) -> Number:
    """One operation whose result has the type `kind`. Only a literal can make a `rat`: a float."""
    if kind in ("f64", "rat"):
        return _compute_float(operation, operands)
    value = _compute_integer(operation, [int(operand) for operand in operands], span)
    if not -(2**63) <= value < 2**64:
        raise error("E7001", f"this `{kind}` does not fit 64 bits", span)
    return value


def _compute_integer(operation: str, operands: Sequence[int], span: Span | None) -> int:
    if operation in _EXACT:
        return _EXACT[operation](*operands)
    left, right = operands
    if operation == "pow":
        return left ** (right if right < 66 else 66 + right % 2)  # larger ones overflow alike
    if right == 0:
        raise error("E7001", "an integer is divided by zero", span)
    quotient = abs(left) // abs(right)
    return quotient if (left < 0) == (right < 0) else -quotient


def _compute_float(operation: str, operands: Sequence[Number]) -> float:
    if operation in _EXACT:
        return _EXACT[operation](*map(float, operands))
    left, right = float(operands[0]), operands[1]
    try:
        return left**right if operation == "pow" else left / right
    except OverflowError:
        return math.copysign(math.inf, left) if right % 2 else math.inf
    except ZeroDivisionError:
        return left * math.copysign(math.inf, right)
