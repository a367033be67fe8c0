"""A checked program: its files, their definitions, and the typed bodies."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from presk.frontend import syntax as ast
from presk.frontend.types import Instance, Tensor, Tree, Type, variable, walk
from presk.support.diagnostics import Diagnostic
from presk.support.dims import Dim
from presk.support.hyperparameters import Number
from presk.support.source import Place, Source
from presk.support.windows import Windows

SMOOTH, KINKED, PIECEWISE, DISCONTINUOUS = range(4)
"""The regularity classes C∞, C⁰⁺, PW and Disc."""
HELD = -1
"""In place of a class: no derivative passes to this operand, so it does not count."""
DERIVATIVES = ("grad", "vjp", "jvp")
LOOPS = ("scan", "scan_back", "loop")


@dataclass(eq=False, slots=True)
class Value:
    """One operation of a typed body, and its result.

    A tensor operation is named as its Core op and has `subscripts`, where `.` stands for the
    prefix that its operands had when it was typed. `details` are its further parameters.
    `classes` holds the regularity in each operand; those not listed are smooth.
    """

    op: str
    operands: tuple[Value, ...]
    type: Type
    at: Place
    site: str
    subscripts: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    classes: tuple[int, ...] = ()


@dataclass(eq=False)
class Body:
    """Of a function or a `λ`: its operations in order. `name` starts each of its sites."""

    name: str
    parameters: list[Value] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    result: Value = field(init=False)
    sites: int = 0

    def walk(self) -> Iterator[Value]:
        """Every value, those of the `λ`s included."""
        yield from self.parameters
        for value in self.values:
            if value.op == "lambda":
                yield from value.details["body"].walk()
            yield value


@dataclass(frozen=True)
class Formal:
    """`literal` is the value of a default that is a plain number."""

    name: str
    type: Type
    at: Place
    default: ast.Expr | None = None
    literal: Number | None = None


@dataclass(eq=False)
class Function:
    """A member's first formal is its module's tree. `dims` are its own and its implicit ones.

    A function whose untyped formals its body does not determine has no `body`. Each call of it
    gets a variant, checked at the types of the arguments, whose `original` it is.
    """

    name: str
    file: File
    module: Module | None
    syntax: ast.Function
    dims: dict[str, str]
    formals: list[Formal]
    result: Type | None
    body: Body | None = None
    is_generic: bool = False
    """Whether the types of `formals` serve every call."""
    original: Function | None = None
    calls: dict[Function, Place] = field(default_factory=dict)
    bindings: list[tuple[str, Value]] = field(default_factory=list)
    classes: list[tuple[int, Place | None]] = field(default_factory=list)
    """Per formal: its regularity, and the operation responsible."""
    uses_rand: bool = False
    windows: list[Windows] = field(default_factory=list)
    """Those whose number only a call can tell."""


@dataclass(frozen=True)
class Param:
    type: Tensor
    initializer: str
    std: float
    at: Place


@dataclass(frozen=True)
class Use:
    tree: Tree
    at: Place


@dataclass(eq=False)
class Module:
    """`dims` maps its type parameters to their variables."""

    name: str
    file: File
    syntax: ast.Module
    dims: dict[str, str]
    params: dict[str, Param] = field(default_factory=dict)
    uses: dict[str, Use] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)
    leaf_dims: dict[str, None] = field(default_factory=dict)
    """The `dim`s in the shapes of its tree's leaves, which its type does not show."""

    @property
    def instance(self) -> Instance:
        """Itself, as its members see it."""
        return Instance(self, tuple(map(Dim.of, self.dims.values())))

    def used_modules(self) -> dict[Module, Place]:
        parts = ((part, use.at) for use in self.uses.values() for part in walk(use.tree))
        return {part.module: at for part, at in parts if isinstance(part, Instance)}


def leaf_dims(*types: Type) -> dict[str, None]:
    instances = (part for part in walk(*types) if isinstance(part, Instance))
    return {name: None for instance in instances for name in instance.module.leaf_dims}


@dataclass(frozen=True)
class Config:
    """A configuration block, with its fields as the op `presk.config` lists them."""

    kind: str
    title: str
    fields: dict[str, Any]
    at: Place


@dataclass(eq=False)
class File:
    """`dims` maps each `dim` to its variable. `dropped` names the declarations that failed."""

    source: Source
    declarations: list[ast.Declaration]
    imports: dict[str, File] = field(default_factory=dict)
    constants: dict[str, int | float] = field(default_factory=dict)
    dims: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, Type] = field(default_factory=dict)
    modules: dict[str, Module] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)
    configs: list[Config] = field(default_factory=list)
    dropped: set[str] = field(default_factory=set)

    @property
    def path(self) -> str:
        return self.source.path

    def all_functions(self) -> list[Function]:
        """In the order of checking: members, then top-level functions."""
        members = [f for module in self.modules.values() for f in module.functions.values()]
        return [*members, *self.functions.values()]


@dataclass(eq=False)
class Program:
    """`files` has each file after its imports, so the main one is last."""

    files: list[File]
    warnings: tuple[Diagnostic, ...] = ()
    bounds: dict[str, Dim] = field(default_factory=dict)
    """The upper bound of each variable that has one."""
    variants: list[Function] = field(default_factory=list)
    calls_plugins: bool = False
    _serials: Iterator[int] = field(default_factory=count)

    @property
    def main(self) -> File:
        return self.files[-1]

    @property
    def sources(self) -> dict[str, bytes]:
        """Every file that was read, as it was then."""
        return {file.path: file.source.data for file in self.files}

    @property
    def modules(self) -> list[Module]:
        return [module for file in self.files for module in file.modules.values()]

    @property
    def functions(self) -> list[Function]:
        return [f for file in self.files for f in file.all_functions()] + self.variants

    def new_variable(self, name: str) -> str:
        return variable(name, next(self._serials))
