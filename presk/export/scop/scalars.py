"""Machine recipes as scalar C. A short one is written out; any other becomes a `const` function."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction

from presk.numerics.machine import Machine, Number
from presk.numerics.rounding import nearest
from presk.targets.c.names import integer, real

TYPES = {
    **{"f32": "float", "f64": "double", "f16": "short", "bf16": "short"},
    **{"i1": "int", "i8": "signed char", "i16": "short", "i32": "int", "i64": "long long"},
}
"""Two-byte floats are held as their bits. No name needs a header, so any C parser reads a nest."""

LIBRARY = {"sqrt": ("sqrt", 1), "abs": ("fabs", 1), "fma": ("fma", 3)}
"""IEEE 754 fixes the results of these, so the C library's will do."""

_PRIMARY, _UNARY, _PRODUCT, _SUM, _ORDER, _EQUALITY, _BITS, _CHOICE = range(8)
_OPERATORS = {
    **{"mul": ("*", _PRODUCT), "div": ("/", _PRODUCT), "add": ("+", _SUM), "sub": ("-", _SUM)},
    **{"lt": ("<", _ORDER), "le": ("<=", _ORDER), "eq": ("==", _EQUALITY)},
    **{"and": ("&", _BITS), "or": ("|", _BITS), "xor": ("^", _BITS)},
}
_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<", "shr": ">>"}
_PLAIN = {*_OPERATORS, *LIBRARY, "neg", "select", "convert"}
_MOST_INLINED = 4


@dataclass(frozen=True, eq=False)
class Node:
    """An instruction, a call of the function `name`, or without operands the text `name`."""

    name: str
    format: str
    operands: tuple[Node, ...] = ()


def _nodes(*roots: Node) -> Iterator[Node]:
    """Each once, after its operands."""
    seen, pending = set[Node](), [(root, False) for root in reversed(roots)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((each, False) for each in reversed(node.operands))]


class Scalars(Machine):
    """A `Machine` that records. `functions` has the declaration and body of each that is called."""

    def __init__(self) -> None:
        self.functions: dict[str, tuple[str, list[str]]] = {}

    def constant(self, value: float | int | Fraction, format: str) -> Node:
        if format[0] == "f":
            return Node(real(nearest(value, format), format), format)
        half = 1 << int(format[1:]) - 1
        return Node(
            integer(int(value) if half == 1 else (int(value) + half) % (2 * half) - half), format
        )

    def instruction(self, name: str, format: str, *operands: Node) -> Node:
        return Node(name, format, operands)

    def text(self, text: str, format: str) -> Number:
        """A variable, an element of an array, or an expression in parentheses."""
        return Number(self, Node(text, format), format)

    def literal(self, value: float | Fraction, format: str) -> Number:
        return Number(self, self.constant(value, format), format)

    def apply(self, name: str, recipe: Callable[..., Number], *arguments: Number) -> Number:
        """`name` must tell the recipe from all others on arguments of these formats."""
        formals = [self.text(f"x{n}", each.format) for n, each in enumerate(arguments)]
        result = recipe(*formals)
        steps = [node for node in _nodes(result.handle) if node.operands]
        is_plain = all(step.name in _PLAIN and not _wraps(step) for step in steps)
        if is_plain and len(steps) <= _MOST_INLINED:
            return recipe(*arguments)
        name = f"presk_{name}_{arguments[0].format}"
        if name not in self.functions:
            listed = ", ".join(f"{TYPES[x.format]} {x.handle.name}" for x in formals)
            lines, text = written(result, itertools.count(), uses_to_name=1)
            head = f"{TYPES[result.format]} {name}({listed})"
            self.functions[name] = head, [*lines, f"return {text};"]
        return arguments[0].apply(name, *arguments[1:], format=result.format)


def written(
    value: Number, numbers: Iterator[int], uses_to_name: float = 2
) -> tuple[list[str], str]:
    """Declarations of what is used that often, and then the expression."""
    nodes, lines = list(_nodes(value.handle)), list[str]()
    uses = Counter(operand for node in nodes for operand in node.operands)
    texts: dict[Node, tuple[str, int]] = {}
    for node in nodes:
        texts[node] = _expression(node, [texts[operand] for operand in node.operands])
        if node.operands and uses[node] >= uses_to_name:
            name = f"t{next(numbers)}"
            lines.append(f"const {TYPES[node.format]} {name} = {texts[node][0]};")
            texts[node] = name, _PRIMARY
    return lines, texts[value.handle][0]


def _wraps(node: Node) -> bool:
    return node.name in _WRAPPING and node.format[0] == "i"


def _expression(node: Node, operands: list[tuple[str, int]]) -> tuple[str, int]:
    def at(n: int, level: int) -> str:
        text, own = operands[n]
        return text if own <= level else f"({text})"

    name, type = node.name, TYPES[node.format]
    if not operands:
        return name, _UNARY if name[0] in "-(" else _PRIMARY
    source = node.operands[0].format
    if _wraps(node):
        unsigned = "(unsigned long long)" if node.format == "i64" else "(unsigned)"
        both = f"{unsigned}{at(0, _UNARY)} {_WRAPPING[name]} {unsigned}{at(1, _UNARY)}"
        return f"({type})({both})", _UNARY
    if name in _OPERATORS:
        symbol, level = _OPERATORS[name]
        left, right = (level, level - 1) if level <= _SUM else (_SUM - (level == _BITS) * 2,) * 2
        return f"{at(0, left)} {symbol} {at(1, right)}", level
    if name == "select":
        return f"{at(0, _EQUALITY)} ? {at(1, _BITS)} : {at(2, _BITS)}", _CHOICE
    if name in ("min", "max"):
        first, second = at(0, _SUM), at(1, _SUM)
        return f"{first} {'<' if name == 'min' else '>'} {second} ? {first} : {second}", _CHOICE
    if name == "sar":
        return f"({type}){at(0, _UNARY)} >> {at(1, _UNARY)}", _BITS
    if name == "neg":
        return f"-{at(0, _PRIMARY)}", _UNARY
    if name == "widen":
        return f"({type})(unsigned {TYPES[source].removeprefix('signed ')}){at(0, _UNARY)}", _UNARY
    if name == "convert" or (name == "bitcast" and TYPES[source] == type):
        return f"({type}){at(0, _UNARY)}", _UNARY
    if name == "bitcast":
        name = f"{source}_as_{node.format}"
    elif name in LIBRARY:
        name = LIBRARY[name][0] + "f" * (node.format == "f32")
    return f"{name}({', '.join(text for text, _ in operands)})", _PRIMARY
