"""`ein`, as a chain of binary contractions."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from presk.frontend import syntax as ast
from presk.frontend.program import Value
from presk.frontend.report import Fault
from presk.frontend.state import Operand, too_many_axes
from presk.frontend.types import MAX_RANK, Axis, Tensor
from presk.support.dims import Dim
from presk.support.source import Place
from presk.support.wording import did_you_mean, listed

if TYPE_CHECKING:
    from presk.frontend.checker import Checker


class _Factor(NamedTuple):
    value: Value
    names: list[str]


def ein(c: Checker, expr: ast.Ein) -> Value:
    operands = [c.operand(factor) for factor in _factors(expr.body)]
    tensors = [_named_tensor(c, operand) for operand in operands]
    factors = [
        _Factor(x.value, [name or "" for name in t.names]) for x, t in zip(operands, tensors)
    ]
    output = [name.text for name in expr.output]
    if len(output) > MAX_RANK:
        raise too_many_axes(expr.at)
    if len(factors) == 2:
        _relabel(c, factors, tensors, output, expr.at)
    lengths: dict[str, Dim] = {}
    for operand, factor, tensor in zip(operands, factors, tensors):
        for name, axis in zip(factor.names, tensor.axes):
            first, what = lengths.setdefault(name, axis.length), f"the axis `{name}` of `ein`"
            c.unify_lengths(first, axis.length, operand.at, what, f"this is `{tensor}`")
    for n, name in enumerate(expr.output):
        if name.text not in lengths:
            help = did_you_mean(name.text, lengths)
            message = f"no operand has the axis `{name.text}`"
            label = f"they have {listed(lengths)}"
            raise Fault("E2007", message, name.at, label if lengths else "", help=help)
        if name.text in output[:n]:
            raise Fault("E2007", f"the output has the axis `{name.text}` twice", name.at)
    result = _Contraction(c, lengths, expr.at).of(factors, output)
    c.body.sites += 1
    return result


def _factors(expr: ast.Expr) -> list[ast.Expr]:
    if not isinstance(expr, ast.Chain) or expr.rest[-1][0].text != "*":
        return [expr]
    cut = len(expr.rest)
    while cut and expr.rest[cut - 1][0].text == "*":
        cut -= 1
    head = expr.first
    if cut:
        head = ast.Chain(expr.at.to(expr.rest[cut - 1][1].at), expr.first, expr.rest[:cut])
    return [f for part in (head, *(e for _, e in expr.rest[cut:])) for f in _factors(part)]


def _named_tensor(c: Checker, operand: Operand) -> Tensor:
    type = c.known(operand)
    if not isinstance(type, Tensor) or type.kind != "real":
        need = "be a real tensor"
    elif type.prefix or None in type.names:
        need = "have no `...`" if type.prefix else "have a name on every axis"
    else:
        return c.tensor(operand, "`ein`")
    raise Fault("E2007", f"an operand of `ein` must {need}", operand.at, f"this is `{type}`")


def _relabel(
    c: Checker, factors: list[_Factor], tensors: list[Tensor], output: list[str], at: Place
) -> None:
    """Renames a shared axis `n` of the right operand to the one dangling `n2`, if there is one."""
    left, right = (factor.names for factor in factors)

    def is_dangling(copy: str, length: Dim) -> bool:
        if (copy in left) == (copy in right):
            return copy not in left
        names, tensor = (left, tensors[0]) if copy in left else (right, tensors[1])
        mark = c.unifier.mark()
        fits = not c.unifier.lengths(tensor.axes[names.index(copy)].length, length)
        c.unifier.undo(mark)
        return fits and copy not in output

    for name, axis in zip(left, tensors[0].axes):
        if name not in right:
            continue
        others = dict.fromkeys((*output, *left, *right))
        copies = [x for x in others if _is_copy(x, name) and is_dangling(x, axis.length)]
        if len(copies) > 1:
            message = f"the right operand's `{name}` could stand for any of {listed(copies)}"
            raise Fault("E2007", message, at, help="name the axes apart in a function's signature")
        if copies:
            right[:] = [copies[0] if other == name else other for other in right]


def _is_copy(other: str, name: str) -> bool:
    suffix = other[len(name) :]
    return other.startswith(name) and suffix.isascii() and suffix.isdigit()


class _Contraction(NamedTuple):
    c: Checker
    lengths: dict[str, Dim]
    at: Place

    def of(self, factors: list[_Factor], output: list[str]) -> Value:
        readers = Counter(output + [name for factor in factors for name in set(factor.names)])
        if len(factors) == 1:
            only = self.trimmed(factors[0], self.lengths)
            op = "sum" if len(only.names) > len(output) else "broadcast"
            return self.step(op, [only], output).value
        shared = {name for name, count in readers.items() if count > 1}
        total, *others = (self.trimmed(factor, shared) for factor in factors)
        readers.subtract(total.names)
        for n, factor in enumerate(others, 1):
            readers.subtract(factor.names)
            names = list(dict.fromkeys(total.names + factor.names))
            kept = output if n == len(others) else [name for name in names if readers[name]]
            total = self.step(
                "contract" if len(kept) < len(names) else "map", [total, factor], kept
            )
        return total.value

    def trimmed(self, factor: _Factor, needed: Collection[str]) -> _Factor:
        """Takes the diagonals, and sums the axes that nothing else has."""
        if len(names := list(dict.fromkeys(factor.names))) < len(factor.names):
            factor = self.step("broadcast", [factor], names)
        kept = [name for name in names if name in needed]
        return factor if kept == names else self.step("sum", [factor], kept)

    def step(self, op: str, factors: Sequence[_Factor], kept: list[str]) -> _Factor:
        names = dict.fromkeys(name for factor in factors for name in factor.names)
        letter = dict(zip(names, string.ascii_letters)).__getitem__
        inputs = ",".join("".join(map(letter, factor.names)) for factor in factors)
        subscripts = f"{inputs}->{''.join(map(letter, kept))}"
        type = Tensor("real", tuple(Axis(name, self.lengths[name]) for name in kept))
        value = self.c.add(op, [f.value for f in factors], type, self.at, subscripts, helper=True)
        if op == "map":
            value.details["function"] = "mul"
        return _Factor(value, kept)
