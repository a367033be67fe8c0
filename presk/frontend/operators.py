"""Operators, broadcasting, indexing and the injection of numbers."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

from presk.frontend import syntax as ast
from presk.frontend import types
from presk.frontend.expression_parser import COMPARISONS
from presk.frontend.program import PIECEWISE, SMOOTH, Value
from presk.frontend.report import Fault
from presk.frontend.scope import natural
from presk.frontend.solver import slice_goals
from presk.frontend.state import KINDS, LETTERS, Operand, conversion_help, labels
from presk.frontend.types import INT, NAT, NUMBERS, REAL, Axis, Tensor, Type
from presk.support.dims import Dim
from presk.support.source import Place

if TYPE_CHECKING:
    from presk.frontend.checker import Checker

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "div"}


def chain(c: Checker, expr: ast.Chain) -> Value:
    for operator, _ in expr.rest:
        if operator.text not in (*_ARITHMETIC, *COMPARISONS, "·"):
            raise Fault("E2015", f"`{operator.text}` cannot stand in a function", operator.at)
    left = c.operand(expr.first)
    for n, (operator, operand) in enumerate(expr.rest, 1):
        right = c.operand(operand)
        at = expr.at if n == len(expr.rest) else expr.at.to(operand.at)
        if operator.text == "·":
            value = dot(c, left, right, at)
        elif operator.text in COMPARISONS:
            value = _comparison(c, operator.text, left, right, at)
        else:
            value = _arithmetic(c, operator.text, left, right, at)
        left = Operand(value, at)
    return left.value


def _arithmetic(c: Checker, symbol: str, left: Operand, right: Operand, at: Place) -> Value:
    a, b, function = c.known(left), c.known(right), _ARITHMETIC[symbol]
    kinds = [type.kind if isinstance(type, Tensor) else None for type in (a, b)]
    if kinds == ["real", "real"]:
        return elementwise(c, function, f"`{symbol}`", left, right, at)
    if a == b and a in NUMBERS:
        result = INT if a == NAT and symbol in "-/" else a
        return c.add("arithmetic", [left.value, right.value], result, at, operation=function)
    also = [(left.at, f"this is `{a}`"), (right.at, f"this is `{b}`")]
    help = conversion_help(a) or conversion_help(b)
    if "idx" in kinds:
        message = f"`{symbol}` does not work on indices"
        first, second = also if kinds[0] == "idx" else reversed(also)
        raise Fault("E2009", message, *first, also=[second], help=conversion_help(Tensor("idx")))
    if "real" not in kinds:
        help = "numbers of two types never mix" if a in NUMBERS and b in NUMBERS else None
    raise Fault("E2002", f"`{symbol}` cannot combine `{a}` and `{b}`", at, also=also, help=help)


def _comparison(c: Checker, symbol: str, left: Operand, right: Operand, at: Place) -> Value:
    a, b, user = c.known(left), c.known(right), f"`{symbol}`"
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        help = "compare reals, as in `real(a) < real(b)`" if a in NUMBERS else None
        c.unlowerable.append(Fault("E5001", "only tensors can be compared", at, help=help))
        return c.add("comparison", [left.value, right.value], types.BOOL, at)
    function = "eq" if symbol in ("==", "!=") else "le" if "=" in symbol else "lt"
    is_alike = isinstance(a, Tensor) and isinstance(b, Tensor) and a.kind == b.kind
    if not is_alike or (c.tensor(left, user, KINDS).kind == "mask" and function != "eq"):
        also = [(left.at, f"this is `{a}`"), (right.at, f"this is `{b}`")]
        help = conversion_help(a) or conversion_help(b)
        raise Fault("E2002", f"{user} cannot compare `{a}` and `{b}`", at, also=also, help=help)
    tensors = [c.tensor(operand, user, KINDS) for operand in (left, right)]
    shape, subscripts = joined(c, user, [left, right], tensors, at, tensors[0].kind != "real")
    inputs, whole = subscripts.split("->")
    step = -1 if ">" in symbol else 1
    subscripts = f"{','.join(inputs.split(',')[::step])}->{whole}"
    operands, classes, negated = [left.value, right.value][::step], (PIECEWISE,) * 2, symbol == "!="
    holds = c.add(
        "map", operands, shape, at, subscripts, classes=classes, helper=negated, function=function
    )
    if negated:
        return c.add("map", [holds], shape, at, f"{whole}->{whole}", function="not")
    return holds


def joined(
    c: Checker,
    user: str,
    operands: Sequence[Operand],
    tensors: Sequence[Tensor],
    at: Place,
    grows: bool = False,
) -> tuple[Tensor, str]:
    """The mask into whose shape all operands are broadcast, and the subscripts.

    If it `grows` it may have named axes that the longest operand lacks.
    """
    first = 0
    for n, tensor in enumerate(tensors):
        first = first if _is_long(tensors[first], tensor) else n
    shape, own = Tensor("mask", tensors[first].axes, tensors[first].prefix), list[str]()
    for operand, tensor in zip(operands, tensors):
        aligned = align(c, shape, tensor)
        if aligned is None and grows and None not in (*shape.names, *tensor.names):
            more = (axis for axis in tensor.axes if axis.name not in shape.names)
            aligned = align(c, shape.with_axes(*shape.axes, *more), tensor)
        if aligned is None:
            raise no_alignment(c, user, operands[first], operand, at)
        shape = aligned[0]
        own.append(aligned[1])
    own[first] = labels(tensors[first])
    return shape, f"{','.join(own)}->{labels(shape)}"


def elementwise(
    c: Checker,
    function: str,
    user: str,
    left: Operand,
    right: Operand,
    at: Place,
    regularity: int = SMOOTH,
) -> Value:
    """A row of the scalar table on two reals, which are broadcast."""
    a, b = c.tensor(left, user), c.tensor(right, user)
    left_is_long = _is_long(a, b)
    aligned = align(c, a, b) if left_is_long else align(c, b, a)
    if aligned is None:
        raise no_alignment(c, user, left, right, at)
    result, short = aligned
    long = labels(result)
    subscripts = f"{long},{short}->{long}" if left_is_long else f"{short},{long}->{long}"
    operands, classes = [left.value, right.value], (regularity, regularity)
    return c.add("map", operands, result, at, subscripts, classes=classes, function=function)


def _is_long(a: Tensor, b: Tensor) -> bool:
    return len(a.axes) >= len(b.axes) if a.prefix is b.prefix else a.prefix is not None


def align(c: Checker, long: Tensor, short: Tensor) -> tuple[Tensor, str] | None:
    """The result's shape and the labels of `short` among those of `long`, if it fits."""
    first = len(long.axes) - len(short.axes)
    if first < 0 or short.prefix not in (None, long.prefix):
        return None
    prefix, mark = "." * (short.prefix is not None), c.unifier.mark()
    if not c.unifier.axes(long.axes[first:], short.axes):
        named = (Axis(a.name or b.name, a.length) for a, b in zip(long.axes[first:], short.axes))
        return long.with_axes(*long.axes[:first], *named), prefix + LETTERS[first : len(long.axes)]
    c.unifier.undo(mark)
    names = long.names
    if any(axis.name is None or axis.name not in names for axis in short.axes):
        return None
    positions = [names.index(axis.name) for axis in short.axes]
    if c.unifier.axes(tuple(long.axes[n] for n in positions), short.axes):
        c.unifier.undo(mark)
        return None
    return long, prefix + "".join(LETTERS[n] for n in positions)


def no_alignment(c: Checker, user: str, left: Operand, right: Operand, at: Place) -> Fault:
    a, b = (c.tensor(operand, user, KINDS) for operand in (left, right))
    message, help = f"{user} cannot align `{a.shape}` with `{b.shape}`", None
    for x, y in zip(reversed(a.axes), reversed(b.axes)):
        if x.length != y.length or (x.name and y.name and x.name != y.name):
            message += f": the axes `{x}` and `{y}` differ"
            if x.length != y.length and 1 in (x.length.constant, y.length.constant):
                help = "a length of 1 never stretches; drop that axis by indexing it at 0"
            break
    notes = ["the axes of one operand must be the last ones of the other, or occur in it by name"]
    also = [(left.at, f"this is `{a}`"), (right.at, f"this is `{b}`")]
    return Fault("E2003", message, at, also=also, notes=notes, help=help)


def dot(c: Checker, left: Operand, right: Operand, at: Place, user: str = "`·`") -> Value:
    a, b = c.tensor(left, user), c.tensor(right, user)
    if not a.axes:
        message = f"the left side of {user} needs a last axis to sum over"
        raise Fault("E2003", message, left.at, f"this is `{a}`")
    if not b.axes or b.prefix:
        message = f"the right side of {user} needs a first axis to sum over, and no `...`"
        raise Fault("E2003", message, right.at, f"this is `{b}`")
    what = f"{user} sums over the last axis of the left side and the first of the right"
    c.unify_lengths(a.axes[-1].length, b.axes[0].length, at, what, f"`{a}` · `{b}`")
    kept, new = labels(a)[:-1], LETTERS.upper()[: len(b.axes) - 1]
    result = a.with_axes(*a.axes[:-1], *b.axes[1:])
    return c.add("contract", [left.value, right.value], result, at, f"{kept}z,z{new}->{kept}{new}")


def unary(c: Checker, function: str, x: Operand, user: str, at: Place, regularity: int) -> Value:
    tensor = c.tensor(x, user)
    subscripts = f"{labels(tensor)}->{labels(tensor)}"
    return c.add("map", [x.value], tensor, at, subscripts, classes=(regularity,), function=function)


def negation(c: Checker, expr: ast.Negation) -> Value:
    x = c.operand(expr.operand)
    if (type := c.known(x)) in NUMBERS:
        return c.add(
            "arithmetic", [x.value], INT if type == NAT else type, expr.at, operation="neg"
        )
    return unary(c, "neg", x, "`-`", expr.at, SMOOTH)


def _written_natural(c: Checker, expr: ast.Expr) -> int | None:
    if isinstance(expr, ast.Literal) and expr.kind == "NAT":
        return natural(expr)
    if not isinstance(value := c.constant(expr), int):
        return None
    c.warn_if_ambiguous(expr)
    return value


def power(c: Checker, expr: ast.Power) -> Value:
    x, at = c.operand(expr.base), expr.at
    if (n := _written_natural(c, expr.exponent)) is None:
        exponent, n = c.operand(expr.exponent), 1
        message = "an exponent must be a natural literal or a constant"
        if (type := c.known(exponent)) != NAT:
            help = "for other powers use `sqrt`, `/`, or `exp(p * log(x))`"
            raise Fault("E2002", message, exponent.at, f"this is `{type}`", help=help)
        c.unlowerable.append(Fault("E5001", message, exponent.at))
    if (type := c.known(x)) in NUMBERS:
        count = c.add("literal", (), NAT, at, helper=True, value=n)
        return c.add("arithmetic", [x.value, count], type, at, operation="pow")
    tensor = c.tensor(x, "`^`")
    shape, result = labels(tensor), x.value

    def times(a: Value, b: Value) -> Value:
        return c.add(
            "map", [a, b], tensor, at, f"{shape},{shape}->{shape}", helper=True, function="mul"
        )

    if n == 0:
        result = c.add("constant", (), tensor, at, f"->{shape}", helper=True, value=Fraction(1))
    for bit in bin(n)[3:]:
        result = times(result, result)
        result = times(result, x.value) if bit == "1" else result
    c.body.sites += 1
    return result


def ascription(c: Checker, expr: ast.Ascription) -> Value:
    match expr.type:
        case ast.TensorType(kind="real", axes=[]):
            if length := real_of_dimension(c, expr.value, expr.at):
                return length
            x = c.operand(expr.value)
            if (type := c.known(x)) in NUMBERS:
                return c.add("inject", [x.value], REAL, expr.at)
            if type == REAL:
                return x.value
            message = "only a number or a real scalar can be ascribed `ℝ`"
            raise Fault("E2012", message, x.at, f"this is `{type}`", help=conversion_help(type))
    raise Fault("E2012", "the only ascription is `(h : ℝ)`", expr.type.at)


def real_of_dimension(c: Checker, expr: ast.Expr, at: Place) -> Value | None:
    """`real(T)`, `real(2*T + 1)`; None for anything but a form in dimensions and constants."""
    pending, is_symbolic = [expr], False
    while pending:
        match part := pending.pop():
            case ast.Chain():
                pending += [part.first, *(operand for _, operand in part.rest)]
            case ast.Negation():
                pending.append(part.operand)
            case ast.Literal(kind="NAT"):
                pass
            case ast.Path() if isinstance(c.constant(part), int):
                pass
            case ast.Path() if not c.is_value(part.names[0].text) and _is_dimension(c, part):
                is_symbolic = True
            case _:
                return None
    return (
        c.add("length", (), REAL, at, "->", of=c.dimension(expr, mode="type"))
        if is_symbolic
        else None
    )


def _is_dimension(c: Checker, path: ast.Path) -> bool:
    if c.constant(path) is not None:
        return False
    *aliases, name = (name.text for name in path.names)
    if not aliases:
        return name in c.context.scope.dims or name in c.file.dims
    return aliases[0] in c.file.imports and name in c.file.imports[aliases[0]].dims


def selection(c: Checker, expr: ast.Selection) -> Value:
    x = c.operand(expr.tensor)
    c.tensor(x, "indexing", KINDS)
    for selector in expr.selectors:
        x = Operand(_select(c, x, selector, expr.at), expr.at)
    return x.value


def _select(c: Checker, x: Operand, selector: ast.Selector, at: Place) -> Value:
    tensor = c.tensor(x, "indexing", KINDS)
    if not selector.axis and (tensor.prefix or not tensor.axes):
        message = "a selector without a name needs a first axis, and no `...`"
        raise Fault("E2008", message, selector.at, f"the shape is `{tensor.shape}`")
    n = c.position(tensor, selector.axis) if selector.axis else 0
    axis, shape = tensor.axes[n], labels(tensor)
    if selector.stop is None and _is_computed(c, selector.start):
        indices = c.operand(selector.start)
        if isinstance(found := c.known(indices), Tensor) and found.kind == "idx":
            return gather(c, x, n, indices, "indexing", at)
    if selector.stop is None:
        index = _index(c, selector.start)
        start, kept = Dim.of(index) + (axis.length if index < 0 else 0), []
    else:
        start, stop = _slice_bound(c, selector.start), _slice_bound(c, selector.stop)
        c.prove_slice(slice_goals(start, stop, axis.length), selector.at)
        kept = [Axis(axis.name, stop - start)]
    result = tensor.replacing(n, *kept)
    subscripts = f"{shape}->{shape.replace(LETTERS[n], 'z' * len(kept))}"
    return c.add("slice", [x.value], result, at, subscripts, start=start)


def _slice_bound(c: Checker, expr: ast.Expr) -> Dim:
    """A quotient of dimensions is checked when they are bound."""
    if not (bound := c.dimension(expr, "E1007")).terms and bound.constant is None:
        message = f"a slice's bound must be a whole number, which {bound} is not"
        raise Fault("E1007", message, expr.at, help="division of dimensions is exact, not floor")
    return bound


def _is_computed(c: Checker, expr: ast.Expr) -> bool:
    is_name = isinstance(expr, ast.Path) and c.is_value(expr.names[0].text)
    return is_name or isinstance(expr, ast.Call | ast.Selection)


def require_addresses(c: Checker, axis: Axis, places: Tensor, indices: Operand, user: str) -> None:
    what = f"{user} needs indices whose bound is the length of the axis"
    c.unify_lengths(axis.length, places.bound, indices.at, what, f"this is `{places}`")


def gather(c: Checker, x: Operand, n: int, indices: Operand, user: str, at: Place) -> Value:
    """Axis `n` gives way to the axes of `indices`. Those that `x` has too, by name, are paired."""
    table, places = c.tensor(x, user, KINDS), c.tensor(indices, user, ("idx",))
    require_addresses(c, table.axes[n], places, indices, user)
    if table.prefix and places.prefix:
        leading = (Tensor("real", (), tensor.prefix) for tensor in (table, places))
        c.unify(next(leading), next(leading), indices.at, f"the leading axes of {user}")
    paired = {axis.name: m for m, axis in enumerate(table.axes) if axis.name and m != n}
    own, new = "." * (places.prefix is not None), dict[str, Axis]()
    for label, axis in zip(LETTERS.upper(), places.axes):
        if (m := paired.pop(axis.name or "", None)) is None:
            new[label] = axis
        else:
            what, found = f"the axis `{axis.name}` of {user}", f"this is `{places}`"
            c.unify_lengths(table.axes[m].length, axis.length, indices.at, what, found)
        own += label if m is None else LETTERS[m]
    axes = (*table.axes[:n], *new.values(), *table.axes[n + 1 :])
    result = Tensor(table.kind, axes, table.prefix or places.prefix, table.bound)
    kept = LETTERS[: len(table.axes)].replace(LETTERS[n], "".join(new))
    subscripts = f"{labels(table)},{own}->{'.' * (result.prefix is not None)}{kept}"
    operands = [x.value, indices.value]
    return c.add("gather", operands, result, at, subscripts, classes=(SMOOTH, PIECEWISE))


def _index(c: Checker, expr: ast.Expr) -> int:
    if isinstance(expr, ast.Negation):
        return -_index(c, expr.operand)
    if (index := _written_natural(c, expr)) is not None:
        return index
    if isinstance(expr, ast.Chain) and expr.rest[0][0].text in ("+", "-", "*"):
        index = _index(c, expr.first)
        for operator, operand in expr.rest:
            if operator.text not in ("+", "-", "*"):
                break
            other = _index(c, operand)
            index = {"+": index + other, "-": index - other, "*": index * other}[operator.text]
            if abs(index) >= 2**64:
                break
        else:
            return index
    found: Type | str = "a dimension"
    if not (isinstance(expr, ast.Path) and _is_dimension(c, expr)):
        found = f"`{c.type(c.operand(expr))}`"
    help = "-1 is the last position; `next(i)` is the index after `i`"
    message = "an index must be an integer literal, a constant or an `idx` tensor"
    raise Fault("E2002", message, expr.at, f"this is {found}", help=help)
