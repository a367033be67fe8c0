"""The files and function bodies that random programs are written in.

A body grows one `let` at a time. A move that needs a further operand takes an earlier value of that
type or declares a new formal or parameter, so every move is always well typed.
"""

from __future__ import annotations

import itertools
import math
import random
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from presk.support.dims import Dim

VARIABLES = ("B", "T")
HEADS, HEAD_SIZE = 2, 3

T = TypeVar("T")
Axis = tuple[str, Dim]
Axes = tuple[Axis, ...]


@dataclass(frozen=True)
class Scale:
    sizes: tuple[int, ...] = (1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 19, 33, 131)
    dims: tuple[int, ...] = (0, *[1, 2, 3, 5, 9, 17] * 4)
    elements: int = 700
    """Of one tensor, at the program's own dimensions. A product may do 12 times that."""
    rank: int = 4
    moves: float = math.inf
    """In all bodies together."""


@dataclass(frozen=True)
class Value:
    name: str
    axes: Axes


class DoesNotApplyError(Exception):
    """The move does not suit its operand. Moves say so before they write anything."""


def require(condition: object) -> None:
    if not condition:
        raise DoesNotApplyError


def shape(axes: Iterable[Axis]) -> str:
    return f"[{', '.join(f'{name}: {length}' for name, length in axes)}]"


def real(axes: Iterable[Axis]) -> str:
    return "ℝ" + shape(axes)


def ein(axes: Axes, *factors: str) -> str:
    return f"ein[{', '.join(name for name, _ in axes)}]({' * '.join(factors)})"


def others(axes: Axes, *dropped: Axis) -> Axes:
    return tuple(axis for axis in axes if axis not in dropped)


def replaced(axes: Axes, old: Axis, *new: Axis) -> Axes:
    place = axes.index(old)
    return (*axes[:place], *new, *axes[place + 1 :])


def count(axes: Axes, dims: Mapping[str, int]) -> int:
    return math.prod(max(int(length.evaluate(dims)), 1) for _, length in axes)


class File:
    def __init__(self, seed: int, moves: Moves, scale: Scale) -> None:
        self.moves, self.scale, self.moves_left = moves, scale, scale.moves
        self.random = random.Random(seed)
        self.dims = {name: self.random.choice(scale.dims) for name in VARIABLES}
        self.declarations = [f"const H = {HEADS}", f"const HD = {HEAD_SIZE}"]
        self.declarations += [f"dim {name}" for name in VARIABLES]
        self.shapes: set[Axes] = set()
        self.types: dict[str, str] = {}
        self._names = map("".join, itertools.product(string.ascii_lowercase, repeat=3))

    def name(self, prefix: str) -> str:
        """It never ends in a digit, which `ein` would take for a copy of an axis."""
        return f"{prefix}_{next(self._names)}"

    def fits(self, axes: Axes, factor: int = 1) -> bool:
        rank, elements = self.scale.rank + (factor > 1), self.scale.elements * factor
        if len(axes) > rank or count(axes, self.dims) > elements:
            return False
        self.shapes.add(axes)
        return True

    def axis(self, beside: Axes = (), constant: bool = False) -> Axis:
        """A new axis that fits beside the given ones."""
        for _ in range(8):
            length = Dim.of(self.random.choice(self.scale.sizes))
            if not constant and self.random.random() < 0.35:
                length = Dim.of(self.random.choice(VARIABLES)) * self.random.choice((1, 1, 1, 2))
                length += self.random.choice((0, 0, 1, 2))
            if self.fits((*beside, axis := (self.name("a"), length))):
                return axis
        raise DoesNotApplyError


@dataclass
class Body:
    """A function's, or a module's `apply`."""

    file: File
    in_module: bool = False
    takes_trees: bool = True
    under_grad: bool = False
    depth: int = 0
    formals: dict[str, str] = field(default_factory=dict)
    members: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    extra_results: list[str] = field(default_factory=list)
    key: str | None = None

    @property
    def random(self) -> random.Random:
        return self.file.random

    def inner(self, *, module: bool, grad: bool = False) -> Body:
        trees = self.takes_trees and not self.in_module and not module
        return Body(self.file, module, trees, self.under_grad or grad, self.depth + 1)

    def formal(self, kind: str) -> str:
        self.formals[name := self.file.name("x")] = kind
        return name

    def start(self, axes: Axes) -> Value:
        self.values.append(Value(self.formal(real(axes)), axes))
        return self.values[-1]

    def operand(self, axes: Axes) -> str:
        """A real tensor with these axes."""
        if (
            found := [v for v in self.values[:-1] if v.axes == axes]
        ) and self.random.random() < 0.7:
            return self.random.choice(found).name
        if self.in_module and all(not n.terms for _, n in axes) and self.random.random() < 0.8:
            name = self.file.name("w")
            self.members.append(f"param {name} : {real(axes)} init = normal(std = 0.5)")
            return name
        return self.formal(real(axes))

    def argument(self, kind: str) -> str:
        return self.new_key() if kind == "key" else self.formal(kind)

    def new_key(self) -> str:
        used, rest = self.file.name("k"), self.file.name("k")
        self.lines.append(f"let ({used}, {rest}) = split_key({self.key or self.formal('key')})")
        self.key = rest
        return used

    def let(self, expression: str, axes: Axes) -> Value:
        self.lines.append(f"let {(name := self.file.name('v'))} = {expression}")
        self.file.types[name] = real(axes)
        self.values.append(Value(name, axes))
        return self.values[-1]

    def named(self, expression: str, axes: Axes) -> Value:
        """Only a signature can name an axis."""
        name = self.file.name("name")
        self.file.declarations.append(f"fn {name}(x : {real(axes)}) -> {real(axes)} = x")
        return self.let(f"{name}({expression})", axes)

    def some(self, axes: Axes, least: int = 0) -> Axes:
        """A part of `axes`, in any order."""
        require(len(axes) >= least)
        return tuple(self.random.sample(axes, self.random.randint(least, len(axes))))

    def one(self, choices: Sequence[T]) -> T:
        require(choices)
        return self.random.choice(choices)

    def grow(self, steps: int) -> Value:
        moves = self.file.moves
        for _ in range(steps):
            if self.file.moves_left <= 0:
                break
            self.file.moves_left -= 1
            while True:
                x = self.values[-1] if self.random.random() < 0.8 else self.one(self.values)
                try:
                    self.random.choices(list(moves), list(moves.values()))[0](self, x)
                    break
                except DoesNotApplyError:
                    continue
        return self.values[-1]

    def reduced(self, x: Value, axes: Axes) -> str:
        """`x`, summed over whatever `axes` lack."""
        text = x.name
        for name, _ in others(x.axes, *axes):
            text = f"sum(axis {name}, {text})"
        return text

    def text(self, name: str, result: str, kind: str | None) -> str:
        formals = ", ".join(f"{formal} : {t}" for formal, t in self.formals.items())
        header = f"fn {name}({formals})" + (f" -> {kind}" if kind else "") + " uses Rand ="
        return "\n    ".join([header, *self.lines, result])

    def declare_module(self, result: str, kind: str) -> str:
        name = self.file.name("M")
        members = "\n  ".join([*self.members, self.text("apply", result, kind)])
        self.file.declarations.append(f"module {name} {{\n  {members}\n}}")
        return name


class Moves(dict[Callable[[Body, Value], object], float]):
    """Each move's weight. As a decorator it adds one."""

    def __call__(self, weight: float) -> Callable[[Callable], Callable]:
        def register(function: Callable) -> Callable:
            self[function] = weight
            return function

        return register
