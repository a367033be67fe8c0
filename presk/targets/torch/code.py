"""Python expressions as text that knows how tightly it binds."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources

from presk.support.hyperparameters import Number

ATOM, POWER, UNARY, PRODUCT, SUM, AND, OR, COMPARISON, LOOSEST = range(9)
_LEVELS = {
    **dict.fromkeys(("*", "/", "//", "%", "@"), PRODUCT),
    **dict.fromkeys(("+", "-"), SUM),
    **dict.fromkeys(("==", "!=", "<", "<=", ">", ">="), COMPARISON),
    "&": AND,
    "|": OR,
}
INDENT = "    "
WIDTH = 100


@dataclass(frozen=True)
class Code:
    text: str
    level: int = ATOM
    is_number: bool = False
    """Whether it is a Python number, though Presk may take it for a real of rank 0."""
    known: Number | None = None
    """That number, if the text fixes it."""
    is_module: bool = False
    """Of a parameter tree: whether it is an `nn.Module`, and no dict by state-dict key."""

    def __str__(self) -> str:
        return self.text

    def within(self, level: int) -> str:
        return self.text if self.level <= level else f"({self.text})"

    def then(self, suffix: str) -> Code:
        """`suffix` is an attribute, a method call or a subscript."""
        return Code(self.within(ATOM) + suffix)


def number(value: Number) -> Code:
    if not math.isfinite(value):
        return Code(f'float("{value}")', ATOM, True, value)
    text = repr(value)
    return Code(text, UNARY if text.startswith("-") else ATOM, True, value)


def binary(left: Code, operator: str, right: Code) -> Code:
    if operator == "**":
        return Code(f"{left.within(ATOM)} ** {right.within(ATOM)}", POWER)
    level = _LEVELS[operator]
    first = left.within(level - (level == COMPARISON))
    return Code(f"{first} {operator} {right.within(level - 1)}", level)


def prefixed(operator: str, operand: Code) -> Code:
    return Code(operator + operand.within(POWER), UNARY)


def call(function: Code | str, *arguments: object) -> Code:
    callee = function if isinstance(function, str) else function.within(ATOM)
    return Code(f"{callee}({listed(arguments)})")


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def tupled(items: Iterable[object]) -> str:
    items = list(items)
    return f"({listed(items)}{',' * (len(items) == 1)})"


def indented(lines: Iterable[str]) -> list[str]:
    return [line and INDENT + line for line in lines]


def comment(text: str) -> str:
    """One line, whatever `text` holds."""
    words = " ".join(text.split())
    return "# " + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words)


def template(name: str) -> str:
    return (resources.files("presk.targets.torch") / "templates" / f"{name}.in").read_text("utf-8")
