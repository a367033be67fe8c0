"""The identities of `--opt`, one row each. Each holds over ℝ wherever its left side is defined.

`a`, `b` and `c` are tensors of one shape, or scalars; `s` is a scalar. `sum`, `mean` and `dot`
are any sum, mean or contraction without a support, the same on both sides. A number stands for a
constant of any shape. Other names are rows of the scalar table.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

Pattern = str | Fraction | tuple[str, tuple["Pattern", ...]]
"""A variable, a number, or a head with its operands."""

SCALAR_VARIABLE = "s"
REDUCTIONS = ("sum", "mean", "dot")
_OPERATORS: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}


def parse_pattern(text: str) -> Pattern:
    def read(node: ast.expr) -> Pattern:
        match node:
            case ast.Name(name):
                return name
            case ast.Constant(int(number)):
                return Fraction(number)
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return Fraction(-number)
            case ast.UnaryOp(ast.USub(), operand):
                return "neg", (read(operand),)
            case ast.BinOp(left, operator, right):
                return _OPERATORS[type(operator)], (read(left), read(right))
            case ast.Call(ast.Name(name), operands):
                return name, tuple(map(read, operands))
        raise ValueError(f"`{text}` is no pattern")

    return read(ast.parse(text, mode="eval").body)


@dataclass(frozen=True)
class Rule:
    left: str
    right: str
    small: str | None = None
    """A variable that must be much smaller than the whole, and no weight: those are packed once."""

    @cached_property
    def patterns(self) -> tuple[Pattern, Pattern]:
        return parse_pattern(self.left), parse_pattern(self.right)

    def __str__(self) -> str:
        return f"{self.left} → {self.right}"


RULES = (
    # Units and zeros
    Rule("a + 0", "a"),
    Rule("a - 0", "a"),
    Rule("0 - a", "-a"),
    Rule("a * 1", "a"),
    Rule("a / 1", "a"),
    Rule("a * 0", "0"),
    Rule("a * -1", "-a"),
    Rule("a - a", "0"),
    Rule("(a + b) - b", "a"),
    Rule("(a - b) + b", "a"),
    Rule("(a * b) / b", "a"),
    # Signs
    Rule("-(-a)", "a"),
    Rule("a + -b", "a - b"),
    Rule("a - -b", "a + b"),
    Rule("-(a - b)", "b - a"),
    Rule("-a * b", "-(a * b)"),
    Rule("-a / b", "-(a / b)"),
    Rule("-(s * a)", "-s * a"),
    # Powers and inverses
    Rule("log(exp(a))", "a"),
    Rule("exp(log(a))", "a"),
    Rule("exp(a) * exp(b)", "exp(a + b)"),
    Rule("exp(a) / exp(b)", "exp(a - b)"),
    Rule("sqrt(a) * sqrt(a)", "a"),
    Rule("sqrt(a * a)", "abs(a)"),
    # Distributivity and quotients
    Rule("a * b + a * c", "a * (b + c)"),
    Rule("a * b - a * c", "a * (b - c)"),
    Rule("a / c + b / c", "(a + b) / c"),
    Rule("a / c - b / c", "(a - b) / c"),
    Rule("a / b / c", "a / (b * c)"),
    Rule("a / (b / c)", "a * c / b"),
    Rule("a / s * b", "a * b / s"),
    Rule("a * b / c", "a * (b / c)"),
    # Scalars and signs leave sums, and go to a contraction's smallest tensor
    Rule("sum(s * a)", "s * sum(a)"),
    Rule("sum(a / s)", "sum(a) / s"),
    Rule("sum(-a)", "-sum(a)"),
    Rule("mean(s * a)", "s * mean(a)"),
    Rule("mean(a / s)", "mean(a) / s"),
    Rule("mean(-a)", "-mean(a)"),
    Rule("dot(s * a, b)", "s * dot(a, b)"),
    Rule("dot(a, s * b)", "s * dot(a, b)"),
    Rule("dot(a / s, b)", "dot(a, b) / s"),
    Rule("dot(a, b / s)", "dot(a, b) / s"),
    Rule("s * dot(a, b)", "dot(s * a, b)", small="a"),
    Rule("s * dot(a, b)", "dot(a, s * b)", small="b"),
    Rule("dot(a, b) / s", "dot(a / s, b)", small="a"),
    Rule("dot(a, b) / s", "dot(a, b / s)", small="b"),
    # Commutativity and associativity come last: they grow the graph, and a limit may cut them short
    Rule("a + b", "b + a"),
    Rule("a * b", "b * a"),
    Rule("(a + b) + c", "a + (b + c)"),
    Rule("(a * b) * c", "a * (b * c)"),
)
