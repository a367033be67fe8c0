"""The builtins: one rule each, which types the call and lists its Core operations."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from presk.frontend import operators, types
from presk.frontend import syntax as ast
from presk.frontend.program import DISCONTINUOUS, KINKED, PIECEWISE, SMOOTH, Value
from presk.frontend.report import Fault
from presk.frontend.scope import product
from presk.frontend.state import KINDS, LETTERS, Operand, labels
from presk.frontend.types import KEY, REAL, Axis, Tensor
from presk.support.dims import Dim
from presk.support.signature import is_natural
from presk.support.source import Place

if TYPE_CHECKING:
    from presk.frontend.checker import Checker

Rule = TypeVar("Rule", bound=Callable[..., Value])
Forms = dict[str, Callable[..., Value]]
_SECOND_IS_DISCRETE = (SMOOTH, DISCONTINUOUS)


@dataclass(frozen=True)
class Use:
    """One call of a builtin."""

    c: Checker
    name: str
    at: Place

    @property
    def user(self) -> str:
        return f"`{self.name}`"

    def tensor(self, x: Operand, kind: str = "real") -> Tensor:
        return self.c.tensor(x, self.user, (kind,))

    def unfit(self, need: str, x: Operand) -> Fault:
        return Fault("E2003", f"{self.user} needs {need}", x.at, f"this is `{self.c.type(x)}`")

    def misspelt(self, *forms: str) -> Fault:
        spelled = " or ".join(f"`{form}`" for form in forms)
        message = f"{self.user} is called as {spelled}"
        return Fault("E2004", message, self.at, "the arguments do not fit")

    def elements(self, x: Operand, other: Operand) -> Tensor:
        """The type of `x`, whose elements are of the same kind as those of `other`."""
        tensor = self.c.tensor(x, self.user, KINDS)
        found, what = self.tensor(other, tensor.kind), f"the index bounds of {self.user}"
        self.c.unify_lengths(tensor.bound, found.bound, other.at, what, f"this is `{found}`")
        return tensor

    def within(self, x: Operand, part: Operand, kind: str) -> str:
        """The labels of `part`, which is broadcast into `x`."""
        if (aligned := operators.align(self.c, self.tensor(x), self.tensor(part, kind))) is None:
            raise operators.no_alignment(self.c, self.user, x, part, self.at)
        return aligned[1]

    def rows(self, x: Operand) -> tuple[Tensor, str]:
        """The indices into the last axis of `x`, and their labels."""
        if not (tensor := self.tensor(x)).axes:
            raise self.unfit("a last axis that is not within `...`", x)
        indices = Tensor("idx", tensor.axes[:-1], tensor.prefix, tensor.axes[-1].length)
        return indices, labels(indices)

    def matrix(self, x: Operand) -> Tensor:
        tensor = self.tensor(x)
        if tensor.prefix or len(tensor.axes) != 2:
            raise self.unfit("exactly two axes here", x)
        return tensor

    def key(self, k: Operand) -> Value:
        self.c.unify(KEY, k.value.type, k.at, f"the key of {self.user}")
        return k.value

    def positions(self, axis: Axis, helper: bool = True) -> Value:
        type = Tensor("idx", (axis,), None, axis.length)
        return self.c.add("positions", (), type, self.at, "->a", helper=helper)

    def require_natural(self, count: Dim) -> None:
        """For a count that is no axis's length. Lengths are checked when dimensions are bound."""
        if not all(map(is_natural, (count.offset, *(c for _, c in count.terms)))):
            self.positions(Axis(None, count))


BUILTINS: dict[str, Forms] = {}
"""The rule for each form. A form lists the arguments: `x`, `axis a`, `a: n` or `where = m`.
A last `…` repeats the one before it."""
ADDED: dict[str, Forms] = {}
"""The builtins that give way to any other use of their name, so that they break no program."""


def builtin(names: str, *forms: str, table: dict[str, Forms] = BUILTINS) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for name in names.split():
            table.setdefault(name, {}).update(dict.fromkeys(forms, rule))
        return rule

    return register


def added(names: str, *forms: str) -> Callable[[Rule], Rule]:
    return builtin(names, *forms, table=ADDED)


def call_builtin(c: Checker, name: str, call: ast.Call, rules: Forms) -> Value:
    for form, rule in rules.items():
        parts = form.split(", ")
        if parts[-1] == "…":
            parts[-1:] = parts[-2:-1] * (len(call.arguments) + 1 - len(parts))
        if len(parts) == len(call.arguments) and all(map(_fits, parts, call.arguments)):
            first = call.arguments[0].value
            if name == "real" and (length := operators.real_of_dimension(c, first, call.at)):
                return length
            return rule(Use(c, name, call.at), *[_argument(c, a) for a in call.arguments])
    raise Use(c, name, call.at).misspelt(*(f"{name}({form})" for form in rules))


def _fits(part: str, argument: ast.Argument) -> bool:
    if " = " in part:
        name = argument.name.text if argument.name else ""
        return argument.form == "named" and part.startswith(f"{name} = ")
    return argument.form == ("axis" if "axis " in part else "length" if ":" in part else "value")


def _argument(c: Checker, argument: ast.Argument) -> Any:
    if argument.form == "axis":
        return argument.name
    if argument.name and argument.form == "length":
        return Axis(argument.name.text, c.dimension(argument.value, "E2001"))
    return c.operand(argument.value)


def plain_form(count: int) -> str:
    return ", ".join("xyz"[:count] if count <= 3 else (f"x{n + 1}" for n in range(count)))


def elementwise_forms(count: int, regularity: int) -> Forms:
    """For a row of the scalar table. Its operands are broadcast as those of `+` are."""

    def rule(use: Use, *operands: Operand) -> Value:
        tensors = [use.tensor(operand) for operand in operands]
        shape, subscripts = operators.joined(use.c, use.user, operands, tensors, use.at)
        result = Tensor("real", shape.axes, shape.prefix)
        values, classes = [operand.value for operand in operands], (regularity,) * count
        return use.c.add(
            "map", values, result, use.at, subscripts, classes=classes, function=use.name
        )

    return {plain_form(count): rule}


ADDED["erf"] = elementwise_forms(1, SMOOTH)


@builtin("exp log sqrt sin cos tanh sigmoid gelu relu abs", "x")
def _elementwise(use: Use, x: Operand) -> Value:
    regularity = KINKED if use.name in ("relu", "abs") else SMOOTH
    return operators.unary(use.c, use.name, x, use.user, use.at, regularity)


@builtin("max min", "x, y")
def _extremum(use: Use, x: Operand, y: Operand) -> Value:
    return operators.elementwise(use.c, use.name, use.user, x, y, use.at, KINKED)


@builtin("clamp", "x, lo, hi")
def _clamp(use: Use, x: Operand, low: Operand, high: Operand) -> Value:
    raised = operators.elementwise(use.c, "max", use.user, x, low, use.at, KINKED)
    return operators.elementwise(
        use.c, "min", use.user, Operand(raised, x.at), high, use.at, KINKED
    )


@builtin("sum mean", "x")
def _total(use: Use, x: Operand) -> Value:
    return use.c.add(use.name, [x.value], REAL, use.at, f"{labels(use.tensor(x))}->")


@builtin("sum mean", "axis a, x")
def _reduce(use: Use, axis: ast.Name, x: Operand) -> Value:
    tensor = use.tensor(x)
    n, shape = use.c.position(tensor, axis), labels(tensor)
    result = tensor.replacing(n)
    return use.c.add(
        use.name, [x.value], result, use.at, f"{shape}->{shape.replace(LETTERS[n], '')}"
    )


@builtin("softmax", "axis a, x", "axis a, x, where = mask")
def _softmax(use: Use, axis: ast.Name, x: Operand, mask: Operand | None = None) -> Value:
    tensor, operands = use.tensor(x), [x.value]
    inputs = labels(tensor)
    output = inputs.replace(LETTERS[use.c.position(tensor, axis)], "z")
    if mask:
        operands, inputs = [x.value, mask.value], f"{inputs},{use.within(x, mask, 'mask')}"
    subscripts = f"{inputs}->{output}"
    return use.c.add("softmax", operands, tensor, use.at, subscripts, classes=_SECOND_IS_DISCRETE)


@builtin("matmul", "a, b")
def _matmul(use: Use, a: Operand, b: Operand) -> Value:
    for operand in (a, b):
        use.matrix(operand)
    return operators.dot(use.c, a, b, use.at, use.user)


@builtin("real", "x")
def _real(use: Use, x: Operand) -> Value:
    type = use.c.known(x)
    if type in types.NUMBERS:
        return use.c.add("inject", [x.value], REAL, use.at)
    if not isinstance(type, Tensor) or type.kind == "real":
        message = "`real` needs a number, a dimension, indices or a mask"
        raise Fault("E2002", message, x.at, f"this is `{type}`")
    result, subscripts = Tensor("real", type.axes, type.prefix), f"{labels(type)}->{labels(type)}"
    classes = (DISCONTINUOUS if type.kind == "idx" else PIECEWISE,)
    return use.c.add("real", [x.value], result, use.at, subscripts, classes=classes)


@builtin("embed", "table, indices")
def _embed(use: Use, table: Operand, indices: Operand) -> Value:
    (rows, width), t = use.matrix(table).axes, use.tensor(indices, "idx")
    what, label = "`embed` needs one row for each index", f"this is `{t}`"
    use.c.unify_lengths(rows.length, t.bound, indices.at, what, label)
    result, subscripts = Tensor("real", (*t.axes, width), t.prefix), f"yz,{labels(t)}->{labels(t)}z"
    operands = [table.value, indices.value]
    return use.c.add("gather", operands, result, use.at, subscripts, classes=_SECOND_IS_DISCRETE)


@builtin("one_hot", "indices")
def _one_hot(use: Use, indices: Operand) -> Value:
    t = use.tensor(indices, "idx")
    axes, shape = (*t.axes, Axis(None, t.bound)), labels(t)
    operands, mask = [indices.value, use.positions(axes[-1])], Tensor("mask", axes, t.prefix)
    hot = use.c.add(
        "map", operands, mask, use.at, f"{shape},z->{shape}z", helper=True, function="eq"
    )
    result, subscripts = Tensor("real", axes, t.prefix), f"{shape}z->{shape}z"
    return use.c.add("real", [hot], result, use.at, subscripts, classes=(DISCONTINUOUS,))


@builtin("cross_entropy", "logits, targets")
def _cross_entropy(use: Use, logits: Operand, targets: Operand) -> Value:
    (wanted, shape), t = use.rows(logits), use.tensor(targets, "idx")
    use.c.unify(wanted, t, targets.at, "the targets of `cross_entropy`")
    operands, result = [logits.value, targets.value], Tensor("real", t.axes, t.prefix)
    subscripts = f"{shape}z,{shape}->{shape}"
    return use.c.add(
        "cross_entropy", operands, result, use.at, subscripts, classes=_SECOND_IS_DISCRETE
    )


@builtin("argmax", "x")
def _argmax(use: Use, x: Operand) -> Value:
    result, shape = use.rows(x)
    subscripts = f"{shape}z->{shape}"
    return use.c.add("argmax", [x.value], result, use.at, subscripts, classes=(DISCONTINUOUS,))


@builtin("sample", "key, logits")
def _sample(use: Use, k: Operand, logits: Operand) -> Value:
    operands, (result, shape) = [use.key(k), logits.value], use.rows(logits)
    classes = (DISCONTINUOUS, DISCONTINUOUS)
    return use.c.add("sample", operands, result, use.at, f",{shape}z->{shape}", classes=classes)


@builtin("positions", "a: n")
def _positions(use: Use, axis: Axis) -> Value:
    return use.positions(axis, helper=False)


def _reshape(
    use: Use, x: Value, tensor: Tensor, old: slice, *new: Axis, helper: bool = False
) -> Value:
    """The axes in the range `old` become `new`."""
    result = tensor.with_axes(*tensor.axes[: old.start], *new, *tensor.axes[old.stop :])
    shape = labels(tensor)
    subscripts = f"{shape}->{shape.replace(LETTERS[old], 'yz'[: len(new)])}"
    return use.c.add("reshape", [x], result, use.at, subscripts, helper=helper)


def _swap(use: Use, x: Value, tensor: Tensor, helper: bool = False) -> tuple[Value, Tensor]:
    """Exchanges the two axes before the last."""
    *others, a, b, last = tensor.axes
    result, shape = tensor.with_axes(*others, b, a, last), labels(tensor)
    subscripts = f"{shape}->{shape[:-3]}{shape[-2]}{shape[-3]}{shape[-1]}"
    return use.c.add("broadcast", [x], result, use.at, subscripts, helper=helper), result


@builtin("split", "axis a, p: m, q: n, x")
def _split(use: Use, axis: ast.Name, outer: Axis, inner: Axis, x: Operand) -> Value:
    tensor = use.tensor(x)
    n = use.c.position(tensor, axis)
    if outer.name == inner.name:
        raise Fault("E2003", f"`split` names both new axes `{outer.name}`", use.at)
    length = product(outer.length, inner.length, use.at)
    what = "the parts must multiply to the axis"
    label = f"`{tensor.axes[n]}` is split into `{outer}` and `{inner}`"
    use.c.unify_lengths(tensor.axes[n].length, length, use.at, what, label)
    return _reshape(use, x.value, tensor, slice(n, n + 1), outer, inner)


@builtin("merge", "axis a, axis b, x")
def _merge(use: Use, outer: ast.Name, inner: ast.Name, x: Operand) -> Value:
    tensor = use.tensor(x)
    n = use.c.position(tensor, outer)
    if use.c.position(tensor, inner) != n + 1:
        raise use.unfit(f"`{inner.text}` directly after `{outer.text}`", x)
    length = product(tensor.axes[n].length, tensor.axes[n + 1].length, use.at)
    return _reshape(use, x.value, tensor, slice(n, n + 2), Axis(None, length))


@builtin("concat", "axis a, x, y")
def _concat(use: Use, axis: ast.Name, x: Operand, y: Operand) -> Value:
    a, b = use.tensor(x), use.tensor(y)
    n, m = use.c.position(a, axis), use.c.position(b, axis)
    like_a = b.replacing(m, a.axes[n])
    if len(a.axes) - n != len(b.axes) - m or use.c.unifier.shapes(a, like_a):
        message = f"`concat` needs shapes that differ only in the length of `{axis.text}`"
        also = [(x.at, f"this is `{a}`"), (y.at, f"this is `{b}`")]
        raise Fault("E2003", message, use.at, also=also)
    joined = Axis(axis.text, a.axes[n].length + b.axes[m].length)
    result = a.replacing(n, joined)
    shapes = (labels(a).replace(LETTERS[n], label) for label in "xyz")
    return use.c.add("concat", [x.value, y.value], result, use.at, "{},{}->{}".format(*shapes))


def _head_axes(use: Use) -> tuple[Axis, Axis]:
    count, width = (use.c.file.constants.get(name) for name in ("H", "HD"))
    if not isinstance(count, int) or not isinstance(width, int):
        message = f"{use.user} needs the constants `H` and `HD` in this file"
        raise Fault("E2012", message, use.at, help="declare them, or use `split` and `merge`")
    return Axis("heads", Dim.of(count)), Axis("hd", Dim.of(width))


@builtin("split_heads", "x")
def _split_heads(use: Use, x: Operand) -> Value:
    (heads, width), tensor = _head_axes(use), use.tensor(x)
    if (rank := len(tensor.axes)) < 2:
        raise use.unfit("two last axes that are not within `...`", x)
    what, label = "the last axis must have the length `H * HD`", f"this is `{tensor}`"
    use.c.unify_lengths(heads.length * width.length, tensor.axes[-1].length, x.at, what, label)
    parts = _reshape(use, x.value, tensor, slice(rank - 1, rank), heads, width, helper=True)
    return _swap(use, parts, tensor.with_axes(*tensor.axes[:-1], heads, width))[0]


@builtin("merge_heads", "x")
def _merge_heads(use: Use, x: Operand) -> Value:
    (heads, width), tensor = _head_axes(use), use.tensor(x)
    if (rank := len(tensor.axes)) < 3 or tensor.names[-3::2] != ["heads", "hd"]:
        raise use.unfit("the last axes `[heads: H, s, hd: HD]`", x)
    for wanted, found in zip((heads, width), tensor.axes[-3::2]):
        what = f"the axis `{wanted.name}` of `merge_heads`"
        use.c.unify_lengths(wanted.length, found.length, x.at, what, f"this is `{tensor}`")
    value, tensor = _swap(use, x.value, tensor, helper=True)
    merged = Axis("model", heads.length * width.length)
    return _reshape(use, value, tensor, slice(rank - 2, rank), merged)


@builtin("dropout", "rate, key, x")
def _dropout(use: Use, rate: Operand, k: Operand, x: Operand) -> Value:
    type = use.c.known(rate)
    if type not in (*types.NUMBERS, REAL) or type == types.INT:
        message = "the rate of `dropout` is a number or a real scalar"
        raise Fault("E2002", message, rate.at, f"this is `{type}`")
    operands = [rate.value, use.key(k), x.value]
    # Outside training a dropout is absent, so it must not move the numbers of later sites.
    return use.c.add("dropout", operands, use.tensor(x), use.at, helper=True)


@builtin("split_key", "key")
def _split_key(use: Use, k: Operand) -> Value:
    key = [use.key(k)]
    halves = [
        use.c.add("split_key", key, KEY, use.at, "->", helper=True, part=Dim.of(n)) for n in (0, 1)
    ]
    return use.c.add("tuple", halves, types.Tuple((KEY, KEY)), use.at)
