"""The entry's dimensions, what each inlined function calls them, and what they must satisfy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from math import lcm

from xdsl.ir import Attribute, SSAValue

from presk.dialects.core.types import PREFIX, Axis, Tensor, TensorType, tensor_of
from presk.dialects.presk.types import TupleType
from presk.passes.presk_to_core.values import Value
from presk.support.diagnostics import error
from presk.support.dims import Dim
from presk.support.signature import Condition, Dimension, is_natural
from presk.support.spans import Span

Declarations = Iterable[tuple[str, Dim | None]]


def plain_name(name: str) -> str:
    """`lib.T` is the entry's `T`: dimensions are given by name alone."""
    return name.rpartition(".")[2]


class Dimensions:
    """Those of the entry. The ones in `given` are constants; the others stay symbolic."""

    def __init__(self, given: Mapping[str, int]) -> None:
        self._given = given
        self.declared: dict[str, Dimension] = {}
        self._conditions: dict[tuple[Dim, str], Condition] = {}

    def declare(self, name: str, role: str = "entry", value: int | None = None) -> Dim:
        if name not in self.declared:
            given = self._given.get(name, value)
            if value is not None and given != value:
                raise error("E7001", f"{name} is {value} in the entry, and cannot also be {given}")
            self.declared[name] = Dimension(name, value=given, role=role)
        known = self.declared[name].value
        return Dim.of(name if known is None else known)

    def unknown(self) -> list[str]:
        """The given names that nothing has declared."""
        return [name for name in self._given if name not in self.declared]

    def require(self, natural: Dim, code: str, message: str, span: Span | None) -> None:
        if not all(map(is_natural, (natural.offset, *(c for _, c in natural.terms)))):
            self._conditions.setdefault((natural, code), Condition(natural, code, message, span))

    def conditions(self) -> tuple[Condition, ...]:
        """Those left for run time. Raises the first that the given dimensions already break."""
        ordered = sorted(self._conditions.values(), key=lambda condition: condition.code)
        for condition in ordered:
            if not condition.natural.terms:
                condition.check({})
        return tuple(ordered)

    def finish(self, used: set[str]) -> tuple[Dimension, ...]:
        return tuple(replace(d, used=d.name in used) for d in self.declared.values())

    def bound(self, name: str, used: set[str]) -> Dim | None:
        """The tightest upper bound that a run can check, the callees' constant ones included."""
        limits = [
            int(natural.offset)
            for natural, _ in self._conditions
            if natural.terms == ((name, -1),) and natural.offset >= 0
        ]
        if limits:
            return Dim.of(min(limits))
        own = self.declared[name].bound
        return own if own is not None and used.issuperset(own.variables) else None


class Frame:
    """One inlined call: the callee's dimensions and its `...`, in the entry's terms."""

    def __init__(
        self, entry: Dimensions, name: str, dims: dict[str, Dim], prefix: tuple[Axis, ...] = ()
    ) -> None:
        self.entry, self.name, self.dims, self.prefix = entry, name, dims, prefix
        self._tensors: dict[Tensor, Tensor] = {}

    def knows(self, name: str) -> bool:
        if name not in self.dims and "." in name and plain_name(name) in self.entry.declared:
            self.dims[name] = self.entry.declare(plain_name(name))
        return name in self.dims

    def resolve(self, dim: Dim) -> Dim | None:
        return dim.substitute(self.dims) if all(map(self.knows, dim.variables)) else None

    def dim(self, dim: Dim, span: Span | None) -> Dim:
        if (resolved := self.resolve(dim)) is not None:
            return resolved
        name = next(name for name in dim.variables if not self.knows(name))
        what = f"the dimension `{name}`" if name.isidentifier() else "a dimension"
        advice = "let the type of an argument, or of the place where the result is used, fix it"
        raise error("E7001", f"{what} has no value in this use of `{self.name}`", span, help=advice)

    def length(self, dim: Dim, span: Span | None) -> Dim:
        length = self.dim(dim, span)
        if dim.offset or any(c != 1 for _, c in dim.terms):
            value = "" if length.terms or not dim.terms else f": it is {length}"
            self.entry.require(
                length, "E7001", f"the length {dim} is no natural number{value}", span
            )
        return length

    def axes(self, axes: Iterable[Axis], span: Span | None) -> tuple[Axis, ...]:
        return tuple(
            closed
            for axis in axes
            for closed in (
                self.prefix
                if axis == PREFIX
                else (Axis(axis.name, self.length(axis.length, span)),)
            )
        )

    def tensor(self, tensor: Tensor, span: Span | None) -> Tensor:
        if (closed := self._tensors.get(tensor)) is None:
            closed = Tensor(
                tensor.kind, self.axes(tensor.axes, span), self.length(tensor.bound, span)
            )
            self._tensors[tensor] = closed
        return closed

    def learn(self, declared: Attribute, value: Value, is_formal: bool = False) -> None:
        """Takes from `value` the dimensions that type checking left unsolved.

        The type `params M` does not say at which `dim`s the leaves were made, and arguments of
        formals without a type are not checked.
        """
        if isinstance(declared, TupleType) and isinstance(value, tuple):
            for item_type, item in zip(declared.data, value):
                self.learn(item_type, item, is_formal)
        if not isinstance(declared, TensorType) or not isinstance(value, SSAValue):
            return
        wanted, found = declared.data, tensor_of(value)
        explicit = [axis.length for axis in wanted.axes if axis != PREFIX]
        if is_formal and len(explicit) < wanted.rank and not self.prefix:
            self.prefix = found.axes[: max(0, found.rank - len(explicit))]
        pairs = (*zip(reversed(explicit), reversed(found.lengths)), (wanted.bound, found.bound))
        for form, length in pairs:
            self.solve(form, length)

    def solve(self, form: Dim, length: Dim) -> None:
        """If `form` has one unknown, gives that the value at which it is `length`."""
        if len(unknown := [name for name in form.variables if not self.knows(name)]) == 1:
            rest = form.substitute({**self.dims, unknown[0]: 0})
            self.dims[unknown[0]] = (length - rest) * Fraction(1, form.coefficient(unknown[0]))

    def require_declared(self, declarations: Declarations, span: Span | None) -> None:
        """Each dimension that has a value must be a natural number within its bound."""
        for name, bound in declarations:
            if not self.knows(name):
                continue
            value, shown = self.dims[name], plain_name(name)
            is_itself = value == Dim.of(shown)
            subject = f"`{shown}`" if is_itself else f"`{shown}` = {value}"
            message = f"the dimension {subject} of `{self.name}`"
            self.entry.require(value, "E7001", f"{message} is no natural number", span)
            if bound is not None and (limit := self.resolve(bound)) is not None:
                problem = f"{message} exceeds its bound ({shown} <= {limit})"
                self.entry.require(_whole(limit - value), "E7001", problem, span)


def _whole(slack: Dim) -> Dim:
    """A multiple of `slack` with no fractions, so that it is natural unless it is negative."""
    return slack * lcm(slack.offset.denominator, *(c.denominator for _, c in slack.terms))
