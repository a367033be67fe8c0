"""Unification of types, shapes and lengths."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from presk.frontend.solver import Goal
from presk.frontend.types import (
    RIGID,
    Axis,
    Closure,
    Instance,
    Rewrite,
    Scalar,
    Tensor,
    Type,
    Unknown,
    children,
    is_flexible,
    own_dims,
    serial_of,
    show,
    walk,
)
from presk.support.dims import Dim
from presk.support.wording import counted


@dataclass(frozen=True)
class Mismatch:
    """Why two types differ. `goal` is the equation of lengths that failed, if one did."""

    code: str
    reason: str
    goal: Goal | None = None


class Unifier:
    """Each method that unifies returns None on success; what it solved before a failure stays."""

    def __init__(self) -> None:
        self.solutions: dict[Any, Any] = {}
        """A `Dim` per flexible variable, a `Tensor`'s shape per prefix, a type per unknown."""
        self.resolve = Rewrite(self.dim, self._expanded, self._known)

    def mark(self) -> int:
        return len(self.solutions)

    def undo(self, mark: int) -> None:
        while len(self.solutions) > mark:
            self.solutions.popitem()

    def shorten(self) -> None:
        """Resolves every solution, so that no chain is walked again. No `undo` may follow."""
        for key, solution in reversed(list(self.solutions.items())):
            self.solutions[key] = (self.dim if isinstance(key, str) else self.resolve)(solution)

    def dim(self, dim: Dim) -> Dim:
        while dim.terms:
            first, coefficient = dim.terms[0]
            if len(dim.terms) == 1 and coefficient == 1 and not dim.offset:
                solved = self.solutions.get(first, dim)
            else:
                solved = dim.substitute(self.solutions)
            if solved is dim:
                break
            dim = solved
        return dim

    def _expanded(self, tensor: Tensor) -> Tensor:
        while shape := self.solutions.get(tensor.prefix):
            tensor = Tensor(tensor.kind, shape.axes + tensor.axes, shape.prefix, tensor.bound)
        return tensor

    def _head(self, type: Type) -> Type:
        while isinstance(type, Unknown) and type in self.solutions:
            type = self.solutions[type]
        return type

    def _known(self, unknown: Unknown) -> Type:
        type = self._head(unknown)
        return type if isinstance(type, Unknown) else self.resolve(type)

    def lengths(self, wanted: Dim, found: Dim, what: str = "lengths") -> Mismatch | None:
        wanted, found = self.dim(wanted), self.dim(found)
        if wanted == found:
            return None
        if len(wanted.terms) == 1 and not any(map(is_flexible, found.variables)):
            name, coefficient = wanted.terms[0]
            if is_flexible(name) and coefficient == 1 and not wanted.offset:
                self.solutions[name] = found
                return None
        difference = wanted - found
        if not (flexible := [v for v in difference.variables if is_flexible(v)]):
            reason = f"the {what} `{show(wanted)}` and `{show(found)}` differ"
            return Mismatch("E2006", reason, Goal(wanted, "==", found))
        solved = min(flexible, key=serial_of)
        scaled = difference * (1 / Fraction(difference.coefficient(solved)))
        self.solutions[solved] = Dim.of(solved) - scaled
        return None

    def axes(self, wanted: tuple[Axis, ...], found: tuple[Axis, ...]) -> Mismatch | None:
        for a, b in zip(wanted, found):
            if a.name and b.name and a.name != b.name:
                return Mismatch("E2003", f"the axes `{a.name}` and `{b.name}` differ")
            if mismatch := self.lengths(a.length, b.length):
                return mismatch
        return None

    def shapes(self, wanted: Tensor, found: Tensor) -> Mismatch | None:
        a, b = self._expanded(wanted), self._expanded(found)
        common = min(len(a.axes), len(b.axes))
        if a.prefix is not b.prefix:
            takers = [t for t in (a, b) if t.prefix not in (None, RIGID) and len(t.axes) == common]
            if not takers:
                return _rank_mismatch(a, b)
            other = b if takers[0] is a else a
            taken = other.axes[: len(other.axes) - common]
            self.solutions[takers[0].prefix] = other.with_axes(*taken)
        elif len(a.axes) != len(b.axes):
            return _rank_mismatch(a, b)
        return self.axes(a.axes[len(a.axes) - common :], b.axes[len(b.axes) - common :])

    def types(self, wanted: Type, found: Type) -> Mismatch | None:
        a, b = self._head(wanted), self._head(found)
        if a is b:
            return None
        if isinstance(a, Unknown) or isinstance(b, Unknown):
            unknown, other = (a, b) if isinstance(a, Unknown) else (b, a)
            if any(part is unknown for part in walk(self.resolve(other))):
                return Mismatch("E2002", "a value cannot contain or be applied to itself")
            self.solutions[unknown] = other
            return None
        if not _same_constructor(a, b):
            return Mismatch("E2002", "the types differ")
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return self.lengths(a.bound, b.bound, "index bounds") or self.shapes(a, b)
        for x, y in zip(own_dims(a), own_dims(b)):
            if mismatch := self.lengths(x, y, "dimension arguments"):
                return mismatch
        for x, y in zip(children(a), children(b)):
            if mismatch := self.types(x, y):
                return mismatch
        return None


def _same_constructor(a: Type, b: Type) -> bool:
    match a, b:
        case (Tensor(), Tensor()) | (Scalar(), Scalar()):
            return a.kind == b.kind
        case Instance(), Instance():
            return a.module is b.module
        case Closure(), Closure():
            return len(a.parameters) == len(b.parameters)
    return type(a) is type(b) and len(children(a)) == len(children(b))


def _rank_mismatch(a: Tensor, b: Tensor) -> Mismatch:
    def rank(tensor: Tensor) -> str:
        return counted(len(tensor.axes), "axis", "axes") + " after `...`" * bool(tensor.prefix)

    return Mismatch("E2003", f"the ranks differ: {rank(a)} against {rank(b)}")
