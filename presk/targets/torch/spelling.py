"""Dimensions as Python: in the source's words where it has some, as `4 * D`, else as numbers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from presk.frontend import syntax as ast
from presk.frontend.program import File
from presk.frontend.report import Fault
from presk.frontend.scope import Scope, natural
from presk.support.dims import Dim
from presk.targets.torch.code import Code, binary, number, prefixed

_LONGEST = 80


def nodes(root: object) -> Iterator[ast.Node]:
    """All of a syntax tree."""
    pending = [root]
    while pending:
        if isinstance(part := pending.pop(), ast.Node):
            yield part
            pending += [getattr(part, field.name) for field in dataclasses.fields(part)[:0:-1]]
        elif type(part) in (list, tuple):
            pending += reversed(part)  # type: ignore[call-overload]


def written_dimensions(node: ast.Node | None, file: File) -> list[ast.Expr]:
    """The expressions in `node` that may be dimensions, in order."""
    match node:
        case ast.Call(callee=ast.Path(text="split_heads")):
            return [ast.Path(node.at, [ast.Name(node.at, name)]) for name in ("H", "HD")]
        case ast.Call():
            lengths = [a.value for a in node.arguments if a.form == "length"]
            return lengths or [a.value for a in node.arguments if a.form != "axis"]
        case ast.Selection():
            return [bound for s in node.selectors for bound in (s.start, s.stop) if bound]
        case ast.TensorType():
            return [axis.length for axis in node.axes if axis.length]
        case ast.ModuleApplication() | ast.ModuleComposition():
            paths = (part for part in nodes(node) if isinstance(part, ast.Path))
            return [dim for path in paths for dim in path.dims or ()]
        case ast.Path(names=[name]):
            aliases = (d for d in file.declarations if isinstance(d, ast.Alias))
            types = (alias.type for alias in aliases if alias.name.text == name.text)
            found = next((type for type in types if isinstance(type, ast.TensorType)), None)
            return written_dimensions(found, file)
    return []


def linear(dim: Dim, variable: Callable[[str], Code]) -> Code:
    scale = math.lcm(dim.offset.denominator, *(c.denominator for _, c in dim.terms))
    parts: list[tuple[bool, Code]] = []
    for name, coefficient in dim.terms:
        size, term = int(abs(coefficient) * scale), variable(name)
        parts.append((coefficient < 0, term if size == 1 else binary(number(size), "*", term)))
    if dim.offset or not parts:
        parts.append((dim.offset < 0, number(int(abs(dim.offset) * scale))))
    (is_negative, total), *others = sorted(parts, key=lambda part: part[0])
    total = prefixed("-", total) if is_negative else total
    for is_negative, part in others:
        total = binary(total, "-" if is_negative else "+", part)
    return total if scale == 1 else binary(total, "//", number(scale))


@dataclass(frozen=True)
class Speller:
    scope: Scope
    variable: Callable[[str], Code]
    constant: Callable[[File, str], Code]

    def dimension(self, dim: Dim, written: list[ast.Expr] | None = None) -> Code:
        """Takes the expression that it uses out of `written`, as two may be equal by chance."""
        for expr in written or ():
            if written and self.value(expr) == dim:
                written.remove(expr)
                return self.spelled(expr)
        return linear(dim, self.variable)

    def value(self, expr: ast.Expr) -> Dim | None:
        """None unless Python's integers compute it: every quotient on the way must be whole."""
        if expr.at.end - expr.at.start > _LONGEST and not isinstance(expr, ast.Path):
            return None
        chains = [part for part in nodes(expr) if isinstance(part, ast.Chain)]
        starts = [
            ast.Chain(c.at, c.first, c.rest[: n + 1]) for c in chains for n in range(len(c.rest))
        ]
        try:
            forms = [self.scope.dimension(part, "free") for part in (*starts, expr)]
        except Fault:
            return None
        numbers = (n for form in forms for n in (form.offset, *(c for _, c in form.terms)))
        return forms[-1] if all(n.denominator == 1 for n in numbers) else None

    def spelled(self, expr: ast.Expr) -> Code:
        """Of an expression that has a `value`."""
        match expr:
            case ast.Literal():
                return number(natural(expr))
            case ast.Negation():
                return prefixed("-", self.spelled(expr.operand))
            case ast.Chain():
                total = self.spelled(expr.first)
                for operator, operand in expr.rest:
                    total = binary(total, operator.text.replace("/", "//"), self.spelled(operand))
                return total
        assert isinstance(expr, ast.Path)
        if variables := self.scope.dimension(expr, "free").variables:
            return self.variable(variables[0])
        return self.constant(self.scope.owner(expr), expr.names[-1].text)
