"""Core's tensor ops in PyTorch: a row for each scalar function, and a rule for each other op.

A rule works on the op's subscripts. Axes are counted from the end, which suits open shapes too.
"""

from __future__ import annotations

import math
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

from presk.dialects.core.base import Subscripts, distinct, without
from presk.frontend import syntax as ast
from presk.frontend.program import Value
from presk.frontend.types import Axis, Tensor
from presk.numerics.scalars import SCALARS
from presk.support.dims import ONE, ZERO, Dim
from presk.targets.torch.code import Code, binary, call, listed, number, prefixed, tupled
from presk.targets.torch.context import no_form

if TYPE_CHECKING:
    from presk.targets.torch.functions import FunctionPrinter

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
OPERATORS |= {"lt": "<", "le": "<=", "eq": "=="}
PREFIXES = {"neg": "-", "not": "~"}
FUNCTIONS = {name: row.pytorch for name, row in SCALARS.items() if row.pytorch}
"""`F` is `torch.nn.functional`; a name with an underscore is in `templates/helpers.py.in`."""

_ON_NUMBERS: dict[str, Callable[..., float]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "neg": lambda x: -x,
    "sqrt": math.sqrt,
    "exp": math.exp,
    "log": math.log,
}
LARGEST_INTEGER = 2**53


@dataclass
class Op:
    """One tensor op, as its rule sees it."""

    printer: FunctionPrinter
    value: Value
    labels: Subscripts
    operands: list[Code]
    written: list[ast.Expr]

    def __getitem__(self, parameter: str) -> Any:
        return self.value.details[parameter]

    @property
    def result(self) -> Tensor:
        assert isinstance(self.value.type, Tensor)
        return self.value.type

    def axis_of(self, label: str) -> Axis:
        shapes = (self.labels.result, *self.labels.operands)
        for labels, value in zip(shapes, (self.value, *self.value.operands)):
            if label in labels and isinstance(value.type, Tensor):
                return value.type.axes[place(labels, label)]
        raise KeyError(label)

    def dim(self, dim: Dim) -> Code:
        return self.printer.dimension(dim, self.value, self.written)

    def length(self, label: str) -> Code:
        return self.dim(self.axis_of(label).length)

    def function(self, name: str) -> str:
        unit = self.printer.unit
        return unit.functional(name[2:]) if name.startswith("F.") else unit.read(name)

    def tensor(self, n: int) -> Code:
        return self.printer.as_tensor(self.operands[n])

    def axis(self, n: int, label: str) -> int:
        return place(self.labels.operands[n], label)

    def aligned(self, n: int, labels: str | None = None) -> Code:
        """The operand, such that PyTorch broadcasts it against a tensor with `labels`."""
        own, wanted = self.labels.operands[n], self.labels.result if labels is None else labels
        if not own:
            return self.operands[n]
        kept = "".join(label for label in wanted if label in own)
        code = permuted(self.operands[n], own, kept)
        for label in without(wanted[wanted.index(kept[0]) :], kept)[::-1]:
            code = code.then(f".unsqueeze({place(wanted, label)})")
        return code

    def arranged(self, code: Code, labels: str) -> Code:
        """The result, from a tensor with `labels`, which may lack some of the result's."""
        wanted = self.labels.result
        kept = "".join(label for label in wanted if label in labels)
        code = permuted(code, labels, kept)
        if kept == wanted:
            return code
        for label in without(wanted, kept + ".")[::-1]:
            code = code.then(f".unsqueeze({place(wanted, label)})")
        return code.then(f".expand({self.shape()})")

    def shape(self) -> str:
        return self.printer.shape(self.result, self.value)


def place(labels: str, label: str) -> int:
    return labels.index(label) - len(labels)


def permuted(code: Code, old: str, new: str) -> Code:
    """A label that `old` repeats is read along its diagonal."""
    if len(old) != len(new):
        return call("torch.einsum", f'"{Subscripts((old,), new)}"', code)
    moved = [label for label, other in zip(old, new) if label != other]
    if len(moved) == 2:
        return code.then(f".transpose({listed(place(old, label) for label in moved)})")
    if not moved:
        return code
    if "." not in old:
        return code.then(f".permute({listed(map(old.index, new))})")
    sources, targets = (tupled(place(labels, x) for x in moved) for labels in (old, new))
    return code.then(f".movedim({sources}, {targets})")


Rule = TypeVar("Rule", bound=Callable[[Op], Code])
RULES: dict[str, Callable[[Op], Code]] = {}
"""By the name of the Core op, without `core.`."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


@rule("map")
def _map(op: Op) -> Code:
    name, operands = op["function"], [op.aligned(n) for n in range(len(op.operands))]
    if all(x.is_number for x in operands) and (plain := _on_numbers(op, name, operands)):
        return plain
    if name not in OPERATORS:
        operands = [op.printer.as_tensor(x) for x in operands]
    elif all(x.is_number for x in operands):
        operands[0] = op.printer.as_tensor(operands[0])
    if name in OPERATORS:
        code = binary(operands[0], OPERATORS[name], operands[1])
    elif name in PREFIXES:
        code = prefixed(PREFIXES[name], operands[0])
    elif name in FUNCTIONS:
        code = call(op.function(FUNCTIONS[name]), *operands)
    else:
        raise no_form(f"the function `{name}`", op.value.at)
    return code.then(f".expand({op.shape()})") if op.labels.produced else code


def _on_numbers(op: Op, name: str, operands: list[Code]) -> Code | None:
    """Python's own arithmetic, where it is known not to raise."""
    known = [x.known for x in operands if x.known is not None]
    if name not in _ON_NUMBERS or len(known) < len(operands) or op.labels.result:
        return None
    try:
        value = _ON_NUMBERS[name](*known)
    except (ArithmeticError, ValueError):
        return None
    if not abs(value) < LARGEST_INTEGER:
        return None
    if name in OPERATORS:
        code = binary(operands[0], OPERATORS[name], operands[1])
    elif name in PREFIXES:
        code = prefixed(PREFIXES[name], operands[0])
    else:
        code = call(op.function(f"math.{name}"), *operands)
    return replace(code, is_number=True, known=value)


@rule("power")
def _power(op: Op) -> Code:
    return binary(op.tensor(0), "**", number(op["exponent"]))


@rule("causal_mask")
def _causal_mask(op: Op) -> Code:
    return call(op.function("_causal_mask"), op.length("a"), op.printer.surroundings.device)


@rule("constant")
def _constant(op: Op) -> Code:
    value = number(float(op["value"]))
    return op.printer.surroundings.filled(op.shape(), value) if op.labels.result else value


@rule("length")
def _length(op: Op) -> Code:
    return replace(op.dim(op["of"]), is_number=True, known=op["of"].constant)


@rule("real")
def _real(op: Op) -> Code:
    return op.tensor(0).then(f".to({op.printer.surroundings.dtype})")


@rule("positions")
def _positions(op: Op) -> Code:
    device = op.printer.surroundings.device
    return call("torch.arange", op.length(op.labels.result), f"device={device}")


@rule("shift")
def _shift(op: Op) -> Code:
    shifted = binary(op.tensor(0), "+", op.dim(op["by"]))
    return shifted.then(f".clamp(0, {op.dim(op.result.bound - 1)})")


@rule("broadcast")
def _broadcast(op: Op) -> Code:
    return op.arranged(op.tensor(0), op.labels.operands[0])


@rule("slice")
def _slice(op: Op) -> Code:
    labels, start = op.labels.operands[0], op["start"]
    old, new = op.labels.consumed, op.labels.produced
    if new:
        stop = start + op.axis_of(new).length
        first = op.dim(start)
        last = "" if stop == op.axis_of(old).length else op.dim(stop)
        selector = f"{'' if start == ZERO else first}:{last}"
    else:
        is_from_the_end = start.terms or start.offset < 0
        selector = str(op.dim(start - op.axis_of(old).length if is_from_the_end else start))
    before, after = labels.index(old), -place(labels, old) - 1
    if "." in labels or before > after + 1:
        selectors = ["...", selector, *":" * after]
    else:
        selectors = [*":" * before, selector]
    return op.arranged(op.tensor(0).then(f"[{listed(selectors)}]"), labels.replace(old, new))


@rule("concat")
def _concat(op: Op) -> Code:
    first, second = op.tensor(0), op.tensor(1)
    return call("torch.cat", tupled((first, second)), place(op.labels.result, op.labels.produced))


@rule("reshape")
def _reshape(op: Op) -> Code:
    old, new = op.labels.consumed, op.labels.produced
    if len(old) == 1:
        return op.tensor(0).then(f".unflatten({op.axis(0, old)}, {tupled(map(op.length, new))})")
    return op.tensor(0).then(f".flatten({op.axis(0, old[0])}, {op.axis(0, old[-1])})")


@rule("gather")
def _gather(op: Op) -> Code:
    (table, indices), read = op.labels.operands, op.labels.consumed
    result = op.labels.result
    is_embedding = table[0] == read and result == indices + table[1:]
    if is_embedding and len(table) == 2 and op.result.kind == "real":
        return call(op.function("F.embedding"), op.tensor(1), op.tensor(0))
    if len(indices.strip(".")) == len(indices) == 1 and table.replace(read, indices) == result:
        return op.tensor(0).then(f".index_select({op.axis(0, read)}, {op.tensor(1)})")
    rows = op.aligned(0, result + read)
    return call(op.function("_gather"), rows, op.aligned(1))


@rule("window")
def _window(op: Op) -> Code:
    old, (count, size) = op.labels.consumed, op.labels.produced
    width, stride, dilation = op.length(size), op.dim(op["stride"]), op["dilation"]
    if dilation != ONE:
        gaps = binary(binary(width, "-", number(1)), "*", op.dim(dilation))
        width = binary(gaps, "+", number(1))
    code = op.tensor(0).then(f".unfold({op.axis(0, old)}, {width}, {stride})")
    code = code if dilation == ONE else code.then(f"[..., ::{op.dim(dilation)}]")
    return op.arranged(code, op.labels.operands[0].replace(old, count) + size)


@rule("pad")
def _pad(op: Op) -> Code:
    old, new, before = op.labels.consumed, op.labels.produced, op["before"]
    after = op.axis_of(new).length - op.axis_of(old).length - before
    margins = [*"00" * (-op.axis(0, old) - 1), op.dim(before), op.dim(after)]
    return call(op.function("F.pad"), op.tensor(0), tupled(margins))


def _masked(op: Op) -> Code:
    """The first operand, with −∞ outside the optional mask."""
    if len(op.operands) == 1:
        return op.tensor(0)
    hidden = prefixed("~", op.aligned(1, op.labels.operands[0]))
    return op.tensor(0).then(f".masked_fill({hidden}, -{op.function('math.inf')})")


_REDUCERS = {"sum": "sum", "mean": "mean", "any": "any", "greatest": "amax", "maximum": "amax"}


@rule(*_REDUCERS)
def _reduce(op: Op) -> Code:
    labels, over, method = op.labels.operands[0], op.labels.consumed, _REDUCERS[op.value.op]
    places = [op.axis(0, label) for label in over] if op.labels.result else []
    axes = [tupled(places)] if len(places) > 1 else places
    may_be_empty = "." in over or not all(op.axis_of(label).length.constant for label in over)
    terms = _masked(op)
    if method == "amax" and not axes:  # ONNX's needs an axis
        terms, axes = terms.then(".flatten()"), [0]
    if method == "amax" and may_be_empty:
        code = call(op.function("_greatest"), terms, *axes)
    elif method == "mean" and may_be_empty:
        code = call(op.function("_mean"), terms, *places)
    else:
        code = terms.then(f".{method}({listed(axes)})")
    return op.arranged(code, without(labels, over))


@rule("top_k")
def _top_k(op: Op) -> Code:
    axis = op.axis(0, op.labels.consumed)
    return call(op.function("_top_k"), op.tensor(0), op.length(op.labels.produced), axis)


@rule("contract")
def _contract(op: Op) -> Code:
    (left, right), summed = op.labels.operands, op.labels.consumed
    is_product = left[-1] == right[0] == summed and op.labels.result == left[:-1] + right[1:]
    if is_product and len(right) <= 2:
        return binary(op.tensor(0), "@", op.tensor(1))
    letters = _letters(op)
    equation = "".join(letters.get(c, c) for c in str(op.labels))
    return call("torch.einsum", f'"{equation}"', op.tensor(0), op.tensor(1))


def _letters(op: Op) -> dict[str, str]:
    """For each label, the initial of its axis or else the next letter that is free."""
    letters: dict[str, str] = {}
    for label in without(distinct(op.labels.labels), "."):
        start = string.ascii_lowercase.find((op.axis_of(label).name or "i")[0].lower())
        order = string.ascii_lowercase[max(start, 0) :] + string.ascii_letters
        letters[label] = next(letter for letter in order if letter not in letters.values())
    return letters


@rule("softmax")
def _softmax(op: Op) -> Code:
    axis = op.axis(0, op.labels.consumed)
    if len(op.operands) == 1:
        return call("torch.softmax", op.tensor(0), axis)
    return call(op.function("_softmax"), op.tensor(0), op.aligned(1, op.labels.operands[0]), axis)


def _rows(op: Op, n: int) -> Code:
    """The operand with its consumed axis last."""
    return op.aligned(n, op.labels.result + op.labels.consumed)


@rule("cross_entropy")
def _cross_entropy(op: Op) -> Code:
    return call(op.function("_cross_entropy"), _rows(op, 0), op.aligned(1))


@rule("argmax")
def _argmax(op: Op) -> Code:
    return call(op.function("_argmax"), _rows(op, 0))


@rule("sample")
def _sample(op: Op) -> Code:
    if op.printer.is_greedy:
        return call(op.function("_argmax"), call(op.function("_finite"), _rows(op, 1)))
    return call(op.function("_sample"), _rows(op, 1))


@rule("split_key")
def _split_key(op: Op) -> Code:
    """Draws are PyTorch's own, so a key is only passed on."""
    return op.operands[0]
