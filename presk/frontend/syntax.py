"""The syntax tree. Runs of operators and of `let`s are flat, so long programs are not deep."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields

from presk.support.source import Place


@dataclass(slots=True, eq=False)
class Node:
    at: Place


@dataclass(slots=True, eq=False)
class Name(Node):
    text: str


# Expressions


@dataclass(slots=True, eq=False)
class Literal(Node):
    """`kind` is `NAT`, `DEC`, `QTY` or `STR`."""

    kind: str
    text: str


@dataclass(slots=True, eq=False)
class Path(Node):
    """`a.b.c`, with the `{…}` that may follow it. Also a type."""

    names: list[Name]
    dims: list[Expr] | None = None

    @property
    def text(self) -> str:
        return ".".join(name.text for name in self.names)


@dataclass(slots=True, eq=False)
class Chain(Node):
    """Operators of one level, applied left to right."""

    first: Expr
    rest: list[tuple[Name, Expr]]


@dataclass(slots=True, eq=False)
class Negation(Node):
    operand: Expr


@dataclass(slots=True, eq=False)
class Power(Node):
    base: Expr
    exponent: Expr


@dataclass(slots=True, eq=False)
class Argument(Node):
    """`form` is `value` (no name), `named` (`a = e`), `length` (`a: e`) or `axis` (`axis a`)."""

    form: str
    name: Name | None
    value: Expr


@dataclass(slots=True, eq=False)
class Call(Node):
    callee: Expr
    arguments: list[Argument]


@dataclass(slots=True, eq=False)
class Selector(Node):
    axis: Name | None
    start: Expr
    stop: Expr | None


@dataclass(slots=True, eq=False)
class Selection(Node):
    tensor: Expr
    selectors: list[Selector]


@dataclass(slots=True, eq=False)
class Member(Node):
    """`.name` after something that is no path."""

    owner: Expr
    name: Name


@dataclass(slots=True, eq=False)
class Tuple(Node):
    items: list[Expr]


@dataclass(slots=True, eq=False)
class Ascription(Node):
    value: Expr
    type: Type


@dataclass(slots=True, eq=False)
class Ein(Node):
    output: list[Name]
    body: Expr


@dataclass(slots=True, eq=False)
class TuplePattern(Node):
    items: list[Pattern]


@dataclass(slots=True, eq=False)
class Lambda(Node):
    pattern: Pattern
    body: Expr


@dataclass(slots=True, eq=False)
class Let(Node):
    bindings: list[tuple[Pattern, Expr]]
    body: Expr


Pattern = Name | TuplePattern
Expr = (
    Literal | Path | Chain | Negation | Power | Call | Selection | Member | Tuple | Ascription | Ein
    | Lambda | Let
)  # fmt: skip


def names_within(node: Node) -> Iterator[str]:
    parts: list[object] = [node]
    while parts:
        match parts.pop():
            case Name(text=text):
                yield text
            case Node() as inner:
                parts += (getattr(inner, each.name) for each in fields(inner) if each.name != "at")
            case [*items]:
                parts += items


def single_name(expr: Expr | Type | None) -> str | None:
    """The name, if the expression is nothing else."""
    is_name = isinstance(expr, Path) and len(expr.names) == 1 and expr.dims is None
    return expr.names[0].text if is_name and isinstance(expr, Path) else None


# Types


@dataclass(slots=True, eq=False)
class Axis(Node):
    """`...` has no length."""

    name: Name | None
    length: Expr | None


@dataclass(slots=True, eq=False)
class TensorType(Node):
    """`kind` is `real`, `idx` or `mask`."""

    kind: str
    axes: list[Axis]
    bound: Expr | None = None


@dataclass(slots=True, eq=False)
class ParamsType(Node):
    module: Path


@dataclass(slots=True, eq=False)
class TupleType(Node):
    items: list[Type]


Type = TensorType | ParamsType | TupleType | Path


@dataclass(slots=True, eq=False)
class ModuleApplication(Node):
    """`M{d, …}` or `stack{n}(…)`."""

    path: Path
    arguments: list[ModuleExpr] | None


@dataclass(slots=True, eq=False)
class ModuleComposition(Node):
    parts: list[ModuleApplication]


ModuleExpr = ModuleApplication | ModuleComposition


# Declarations


@dataclass(slots=True, eq=False)
class Import(Node):
    path: Literal
    name: Name


@dataclass(slots=True, eq=False)
class Const(Node):
    name: Name
    type: Type | None
    value: Expr


@dataclass(slots=True, eq=False)
class Dimension(Node):
    name: Name
    bound: Expr | None


@dataclass(slots=True, eq=False)
class Assertion(Node):
    condition: Expr


@dataclass(slots=True, eq=False)
class Alias(Node):
    name: Name
    type: Type


@dataclass(slots=True, eq=False)
class Effect(Node):
    name: Name


@dataclass(slots=True, eq=False)
class Model(Node):
    name: Name
    module: ModuleExpr


@dataclass(slots=True, eq=False)
class TypeParameter(Node):
    name: Name
    kind: Name


@dataclass(slots=True, eq=False)
class Formal(Node):
    name: Name
    is_axis: bool
    type: Type | None
    default: Expr | None


@dataclass(slots=True, eq=False)
class Function(Node):
    name: Name
    parameters: list[TypeParameter]
    formals: list[Formal]
    result: Type | None
    effects: list[Name]
    body: Expr


@dataclass(slots=True, eq=False)
class Param(Node):
    names: list[Name]
    type: Type
    init: Expr | None


@dataclass(slots=True, eq=False)
class Use(Node):
    names: list[Name]
    module: ModuleExpr


@dataclass(slots=True, eq=False)
class Module(Node):
    name: Name
    parameters: list[TypeParameter]
    members: list[Param | Use | Function]


@dataclass(slots=True, eq=False)
class Field(Node):
    name: Name
    type: Type | None
    value: Expr


@dataclass(slots=True, eq=False)
class Checkpoint(Node):
    every: Expr
    folder: str


@dataclass(slots=True, eq=False)
class Block(Node):
    """`kind` is `optimizer`, `training` or `inference`; `name` is the word after it."""

    kind: str
    name: Name
    items: list[Field | Checkpoint]


Declaration = (
    Import | Const | Dimension | Assertion | Alias | Effect | Model | Function | Module | Block
)
