"""The builtins that take a derivative, or stop one."""

from __future__ import annotations

from presk.frontend import operators
from presk.frontend.builtins import Use, added, builtin
from presk.frontend.program import HELD, Value
from presk.frontend.report import Fault
from presk.frontend.state import Operand
from presk.frontend.types import REAL, Closure


def _function(use: Use, f: Operand) -> Closure:
    type = use.c.known(f)
    if not isinstance(type, Closure) or len(type.parameters) != 1:
        help = f"write `{use.name}(λ x. …)`; take several values as one tuple"
        message = f"{use.user} needs a function of one parameter"
        raise Fault("E2002", message, f.at, f"this is `{type}`", help=help)
    return type


@builtin("grad", "f")
def _grad(use: Use, f: Operand) -> Value:
    type = _function(use, f)
    use.c.unify(REAL, type.result, f.at, "the result of the function under `grad`")
    return use.c.add("grad", [f.value], Closure(type.parameters, type.parameters[0]), use.at)


@added("vjp jvp", "f")
def _product(use: Use, f: Operand) -> Value:
    type = _function(use, f)
    point, value = type.parameters[0], type.result
    given, wanted = (value, point) if use.name == "vjp" else (point, value)
    return use.c.add(use.name, [f.value], Closure((point, given), wanted), use.at)


@added("stop_grad", "x")
def _stop_grad(use: Use, x: Operand) -> Value:
    return operators.unary(use.c, "stop_grad", x, use.user, use.at, HELD)
