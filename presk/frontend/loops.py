"""The builtins that repeat a function: `scan`, `scan_back`, `cumsum` and `loop`."""

from __future__ import annotations

from fractions import Fraction

from presk.frontend import syntax as ast
from presk.frontend import types
from presk.frontend.builtins import Use, added
from presk.frontend.program import Value
from presk.frontend.report import Fault
from presk.frontend.state import Operand, Undetermined, labels
from presk.frontend.types import KEY, Axis, Closure, Params, Tensor, Tuple, Type, Unknown
from presk.support.wording import counted


def _leaves(type: Type) -> list[Type]:
    if isinstance(type, Tuple):
        return [leaf for item in type.items for leaf in _leaves(item)]
    return [type]


def _known(use: Use, operand: Operand) -> Type:
    for leaf in _leaves(type := use.c.type(operand)):
        if isinstance(leaf, Unknown):
            raise Undetermined(leaf, operand.at)
    return type


def _body(use: Use, f: Operand, start: Operand, element: Type) -> tuple[Type, Type, int]:
    """The state's type, the result's, and how many of the parameters of `f` are the state."""
    c, state, function = use.c, _known(use, start), use.c.known(f)
    for leaf in _leaves(state):
        if not isinstance(leaf, Tensor | Params) and leaf != KEY:
            message = f"the state of {use.user} holds tensors, keys and parameter trees"
            help = "make a number a real with `real(…)`" if leaf in types.NUMBERS else None
            raise Fault("E2002", message, start.at, f"this is `{state}`", help=help)
    count = len(function.parameters) if isinstance(function, Closure) else 0
    parts = [state, element] if count == 2 else [*_leaves(state), *_leaves(element)]
    if not isinstance(function, Closure) or count != len(parts):
        second = "counter" if use.name == "loop" else "element"
        message = f"{use.user} needs a function of the state and the {second}"
        help = f"give it two parameters, or one for each of the {counted(len(parts), 'part')}"
        is_plain = len(parts) == 2
        raise Fault(
            "E2002", message, f.at, f"this is `{function}`", help=None if is_plain else help
        )
    for n, (parameter, part) in enumerate(zip(function.parameters, parts), 1):
        c.unify(parameter, part, f.at, f"parameter {n} of the function of {use.user}")
    c.resume_lambdas()
    return state, function.result, 1 if count == 2 else len(_leaves(state))


@added("loop", "i: n, start, f")
def _loop(use: Use, counter: Axis, start: Operand, f: Operand) -> Value:
    state, result, carried = _body(use, f, start, Tensor("idx", bound=counter.length))
    use.c.unify(state, result, f.at, "the next state of `loop`")
    operands = [f.value, start.value, use.positions(counter)]
    return use.c.add("loop", operands, state, use.at, axis=counter.name, carried=carried)


@added("scan scan_back", "axis a, start, x, f")
def _scan(use: Use, axis: ast.Name, start: Operand, x: Operand, f: Operand) -> Value:
    c, along = use.c, list[tuple[int, Axis]]()

    def element(type: Type) -> Type:
        if isinstance(type, Tuple) and type.items:
            return Tuple(tuple(map(element, type.items)))
        if not isinstance(type, Tensor):
            message = f"{use.user} runs along a tensor, or a tuple of them"
            raise Fault("E2002", message, x.at, f"this is `{c.type(x)}`")
        n = c.position(type, axis)
        along.append((n, type.axes[n]))
        what, label = f"the axis `{axis.text}` of {use.user}", f"this is `{c.type(x)}`"
        c.unify_lengths(along[0][1].length, type.axes[n].length, x.at, what, label)
        return type.replacing(n)

    def stacked(type: Type) -> Type:
        if isinstance(type, Unknown):
            raise Undetermined(type, f.at)
        if isinstance(type, Tuple):
            return Tuple(tuple(map(stacked, type.items)))
        if not isinstance(type, Tensor) or axis.text in type.names:
            message = f"the outputs of {use.user} are tensors without an axis `{axis.text}`"
            raise Fault("E2002", message, f.at, f"one is `{type}`")
        n, new = along[0]
        return type.with_axes(*type.axes[:n], new, *type.axes[n:])

    state, result, carried = _body(use, f, start, element(_known(use, x)))
    output = Unknown()
    if c.unifier.types(Tuple((Unknown(), output)), result):
        message = f"the function of {use.user} returns a pair: the next state and an output"
        raise Fault("E2002", message, f.at, f"it returns `{c.unifier.resolve(result)}`")
    c.unify(Tuple((state, output)), result, f.at, f"the next state of {use.user}")
    pair, operands = Tuple((state, stacked(c.unifier.resolve(output)))), [f, start, x]
    values = [operand.value for operand in operands]
    return c.add(use.name, values, pair, use.at, axis=axis.text, carried=carried)


@added("cumsum", "axis a, x")
def _cumsum(use: Use, axis: ast.Name, x: Operand) -> Value:
    """`scan(axis a, zeros, x, λ (total, term). (total + term, total + term))`"""
    c, at, tensor = use.c, use.at, use.tensor(x)
    n = c.position(tensor, axis)
    row = tensor.replacing(n)
    zero = c.add("constant", (), row, at, f"->{labels(row)}", helper=True, value=Fraction(0))
    total, term = ast.Name(at, "total"), ast.Name(at, "term")
    first, second = (ast.Path(at, [name]) for name in (total, term))
    following = ast.Chain(at, first, [(ast.Name(at, "+"), second)])
    body = ast.Tuple(at, [following, following])
    f = c.operand(ast.Lambda(at, ast.TuplePattern(at, [total, term]), body))
    pair = _scan(Use(c, "scan", at), axis, Operand(zero, at), x, f)
    return c.add("project", [pair], tensor, at, index=1)
