"""The types of the checker, and how they print."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from presk.support.dims import ZERO, Dim

if TYPE_CHECKING:
    from presk.frontend.program import Module

MAX_RANK = 16
MAX_TYPE_SIZE = 4096
MAX_TYPE_DEPTH = 200


# A dimension variable is `NAME#serial`; one that unification may solve starts with `?`.


def variable(name: str, serial: int) -> str:
    return f"{name}#{serial}"


def name_of(variable: str) -> str:
    return variable.partition("#")[0]


def serial_of(variable: str) -> int:
    return int(variable.partition("#")[2])


def is_flexible(variable: str) -> bool:
    return variable[0] == "?"


def show(dim: Dim) -> str:
    return dim.format(name_of, serial_of)


class Prefix:
    """A `...`. All but `RIGID`, the one of the function at hand, may be solved."""


RIGID = Prefix()


@dataclass(frozen=True, slots=True)
class Axis:
    name: str | None
    length: Dim

    def __str__(self) -> str:
        return f"{self.name}: {show(self.length)}" if self.name else show(self.length)


@dataclass(frozen=True, slots=True)
class Tensor:
    """`kind` is `real`, `mask`, or `idx` with its `bound`."""

    kind: str
    axes: tuple[Axis, ...] = ()
    prefix: Prefix | None = None
    bound: Dim = ZERO

    @property
    def names(self) -> list[str | None]:
        return [axis.name for axis in self.axes]

    @property
    def shape(self) -> str:
        return f"[{', '.join(['...'] * (self.prefix is not None) + list(map(str, self.axes)))}]"

    def with_axes(self, *axes: Axis) -> Tensor:
        return Tensor(self.kind, axes, self.prefix, self.bound)

    def replacing(self, n: int, *new: Axis) -> Tensor:
        """With `new`, which may be no axes, in place of axis `n`."""
        return self.with_axes(*self.axes[:n], *new, *self.axes[n + 1 :])

    def __str__(self) -> str:
        element = {"real": "ℝ", "mask": "bool"}.get(self.kind) or f"idx[{show(self.bound)}]"
        return element + self.shape


@dataclass(frozen=True, slots=True)
class Scalar:
    """A hyperparameter, a `key`, or an `axis` formal."""

    kind: str

    def __str__(self) -> str:
        return self.kind


@dataclass(frozen=True, slots=True)
class Tuple:
    items: tuple[Type, ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.items))})"


@dataclass(frozen=True, slots=True)
class Closure:
    parameters: tuple[Type, ...]
    result: Type

    def __str__(self) -> str:
        return f"{Tuple(self.parameters)} -> {self.result}"


@dataclass(frozen=True, slots=True)
class Instance:
    module: Module
    arguments: tuple[Dim, ...] = ()

    def __str__(self) -> str:
        arguments = ", ".join(map(show, self.arguments))
        return self.module.name + (arguments and f"{{{arguments}}}")


@dataclass(frozen=True, slots=True)
class Stack:
    count: Dim
    layer: Tree

    def __str__(self) -> str:
        return f"stack{{{show(self.count)}}}({self.layer})"


@dataclass(frozen=True, slots=True)
class Composition:
    parts: tuple[Tree, ...]

    def __str__(self) -> str:
        return " ∘ ".join(map(str, self.parts))


@dataclass(frozen=True, slots=True)
class Params:
    tree: Tree

    def __str__(self) -> str:
        return f"params {self.tree}"


@dataclass(eq=False, slots=True)
class Unknown:
    """The type of the formal or `λ` parameter `name`, until a use fixes it."""

    name: str = ""

    def __str__(self) -> str:
        return "?"


Tree = Instance | Stack | Composition
"""As a type, a tree is that of the module itself; `Params` is that of its parameters."""
Type = Tensor | Scalar | Tuple | Closure | Params | Unknown | Tree

REAL = Tensor("real")
NAT, INT, F64, BOOL, KEY = map(Scalar, ("nat", "int", "f64", "bool", "key"))
NUMBERS = (NAT, INT, Scalar("rat"), F64)
SCALARS = {scalar.kind: scalar for scalar in (*NUMBERS, BOOL, KEY)}


def children(type: Type) -> tuple[Type, ...]:
    match type:
        case Tuple(items) | Composition(items):
            return items
        case Closure(parameters, result):
            return (*parameters, result)
        case Params(tree) | Stack(_, tree):
            return (tree,)
    return ()


def walk(*types: Type) -> Iterator[Type]:
    """The types and all their parts, left to right."""
    pending = list(reversed(types))
    while pending:
        yield (type := pending.pop())
        pending += reversed(children(type))


def own_dims(type: Type) -> tuple[Dim, ...]:
    match type:
        case Tensor():
            return (type.bound, *(axis.length for axis in type.axes))
        case Instance():
            return type.arguments
        case Stack():
            return (type.count,)
    return ()


def variables(*types: Type) -> dict[str, None]:
    """The dimension variables, in order of appearance."""
    return {v: None for part in walk(*types) for dim in own_dims(part) for v in dim.variables}


def prefixes(*types: Type) -> dict[Prefix, None]:
    return {t.prefix: None for t in walk(*types) if isinstance(t, Tensor) and t.prefix}


def is_oversized(type: Type) -> bool:
    """Aliases and `let`s can double a tuple on every line."""
    level, size = [type], 0
    for _ in range(MAX_TYPE_DEPTH):
        level = [child for part in level for child in children(part)]
        size += len(level)
        if not level or size > MAX_TYPE_SIZE:
            break
    return bool(level)


@dataclass(frozen=True)
class Rewrite:
    """Rebuilds a type with other dimensions, prefixes and unknowns."""

    dim: Callable[[Dim], Dim]
    prefix: Callable[[Tensor], Tensor]
    unknown: Callable[[Unknown], Type]

    def __call__(self, type: Type) -> Type:
        match type:
            case Tensor():
                return self.tensor(type)
            case Scalar():
                return type
            case Unknown():
                return self.unknown(type)
            case Tuple(items):
                return Tuple(tuple([self(item) for item in items]))
            case Closure(parameters, result):
                return Closure(tuple([self(p) for p in parameters]), self(result))
            case Params(tree):
                return Params(self.tree(tree))
        return self.tree(type)

    def tensor(self, tensor: Tensor) -> Tensor:
        tensor = self.prefix(tensor)
        axes = tuple([Axis(axis.name, self.dim(axis.length)) for axis in tensor.axes])
        return Tensor(tensor.kind, axes, tensor.prefix, self.dim(tensor.bound))

    def tree(self, tree: Tree) -> Tree:
        match tree:
            case Instance(module, arguments):
                return Instance(module, tuple(map(self.dim, arguments)))
            case Stack(count, layer):
                return Stack(self.dim(count), self.tree(layer))
            case Composition(parts):
                return Composition(tuple([self.tree(part) for part in parts]))


def substitution(dims: Mapping[str, Dim], prefix: Prefix | None = None) -> Rewrite:
    """Replaces `dims`, every prefix by `prefix` if that is given, and unknowns by fresh ones."""
    unknowns: dict[Unknown, Unknown] = {}

    def tensor(t: Tensor) -> Tensor:
        return Tensor(t.kind, t.axes, prefix, t.bound) if t.prefix and prefix else t

    def unknown(old: Unknown) -> Type:
        return unknowns.setdefault(old, Unknown(old.name))

    return Rewrite(lambda dim: dim.substitute(dims), tensor, unknown)
