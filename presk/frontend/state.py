"""What the checker of one function keeps: the body so far, what is solved, and its faults."""

from __future__ import annotations

import string
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from presk.frontend import syntax as ast
from presk.frontend import types
from presk.frontend.program import Body, Function, Program, Value
from presk.frontend.report import MAX_ERRORS, Fault
from presk.frontend.scope import oversized
from presk.frontend.solver import Goal
from presk.frontend.types import Tensor, Type, Unknown
from presk.frontend.unify import Mismatch, Unifier
from presk.support.dims import Dim
from presk.support.source import Place
from presk.support.windows import Windows
from presk.support.wording import did_you_mean

LETTERS = string.ascii_lowercase
KINDS = {"real": "a real tensor", "idx": "an index tensor", "mask": "a mask"}


class Undetermined(Exception):
    """An operation needs a type that nothing has fixed yet."""

    def __init__(self, unknown: Unknown, at: Place) -> None:
        super().__init__(unknown.name)
        self.unknown, self.at = unknown, at


class Abandoned(Exception):
    """The body cannot be typed, for a reason that is reported already."""


class Operand(NamedTuple):
    """A value, and the expression that reads it."""

    value: Value
    at: Place


def labels(tensor: Tensor) -> str:
    """`abc`, or `.abc` for an open shape. The letters from `w` on are left for new axes."""
    return "." * (tensor.prefix is not None) + LETTERS[: len(tensor.axes)]


class State:
    def __init__(self, program: Program, function: Function) -> None:
        self.program, self.function = program, function
        self.unifier = Unifier()
        self.body = Body(function.name)
        self.faults: list[Fault] = []
        self.unlowerable: list[Fault] = []
        self.goals: list[tuple[list[Goal], Place]] = []
        """Of the slices whose lengths were still to be solved."""
        self.windows: list[Windows] = []

    def add(
        self,
        op: str,
        operands: Sequence[Value],
        type: Type,
        at: Place,
        subscripts: str | None = None,
        *,
        classes: tuple[int, ...] = (),
        helper: bool = False,
        **details: Any,
    ) -> Value:
        """Appends an operation. A `helper` is a part of the next one, and shares its site."""
        if isinstance(type, Tensor):
            if len(type.axes) > types.MAX_RANK:
                raise too_many_axes(at)
        elif types.is_oversized(self.unifier.resolve(type)):
            raise oversized("E2002", at)
        site = f"{self.body.name}/%{self.body.sites}"
        self.body.sites += not helper
        value = Value(op, tuple(operands), type, at, site, subscripts, details, classes)
        self.body.values.append(value)
        return value

    def parameter(self, type: Type, at: Place) -> Value:
        value = Value("parameter", (), type, at, f"{self.body.name}/%{self.body.sites}")
        self.body.sites += not isinstance(type, types.Tree)
        self.body.parameters.append(value)
        return value

    def fresh_dim(self, name: str) -> Dim:
        return Dim.of(self.program.new_variable(f"?{name.lstrip('?')}"))

    def complain(self, fault: Fault) -> None:
        """Reports and goes on."""
        self.faults.append(fault)
        if len(self.faults) >= MAX_ERRORS:
            raise Abandoned

    # Types of operands

    def type(self, operand: Operand) -> Type:
        return self.unifier.resolve(operand.value.type)

    def known(self, operand: Operand) -> Type:
        if isinstance(type := self.type(operand), Unknown):
            raise Undetermined(type, operand.at)
        return type

    def tensor(self, operand: Operand, user: str, kinds: Collection[str] = ("real",)) -> Tensor:
        type = self.known(operand)
        if not isinstance(type, Tensor) or type.kind not in kinds:
            wanted = KINDS[next(iter(kinds))] if len(kinds) == 1 else "a tensor"
            message, label = f"{user} needs {wanted}", f"this is `{type}`"
            help = conversion_help(type) if "real" in kinds else None
            raise Fault("E2002", message, operand.at, label, help=help)
        if len(type.axes) > types.MAX_RANK:
            raise too_many_axes(operand.at)
        return type

    def position(self, tensor: Tensor, axis: ast.Name) -> int:
        """Of the first axis with that name."""
        names = tensor.names
        if axis.text in names:
            return names.index(axis.text)
        help = did_you_mean(axis.text, filter(None, names))
        notes = ["an axis without a name cannot be chosen by one"] * (None in names)
        notes += ["the axes within `...` cannot be chosen"] * (tensor.prefix is not None)
        message, label = f"there is no axis `{axis.text}`", f"the shape is `{tensor.shape}`"
        raise Fault("E2008", message, axis.at, label, notes=notes, help=help)

    # Unification

    def unify(self, wanted: Type, found: Type, at: Place, what: str, code: str = "") -> bool:
        """Complains on failure, with `code` or else the mismatch's own."""
        mismatch = self.unifier.types(wanted, found)
        if mismatch:
            wanted, found = self.unifier.resolve(wanted), self.unifier.resolve(found)
            is_real = isinstance(wanted, Tensor) and wanted.kind == "real"
            help = conversion_help(found) if is_real else None
            if (wanted, found) == (types.F64, types.NAT):
                help = "write an `f64` with a point, as in `1.0`"
            label = f"expected `{wanted}`, found `{found}`"
            self.mismatch(mismatch, what, at, label, code, help)
        return not mismatch

    def unify_lengths(self, a: Dim, b: Dim, at: Place, what: str, label: str) -> None:
        if mismatch := self.unifier.lengths(a, b):
            self.mismatch(mismatch, what, at, label)

    def mismatch(
        self,
        mismatch: Mismatch,
        what: str,
        at: Place,
        label: str,
        code: str = "",
        help: str | None = None,
    ) -> None:
        goal = mismatch.goal
        is_symbolic = goal and (goal.left.terms or goal.right.terms)
        notes = [goal.refutation(self.program.bounds)] if goal and is_symbolic else []
        message = f"{what}: {mismatch.reason}"
        self.complain(Fault(code or mismatch.code, message, at, label, notes=notes, help=help))

    def prove_slice(self, goals: list[Goal], at: Place, may_wait: bool = True) -> None:
        dim = self.unifier.dim
        goals = [Goal(dim(goal.left), goal.relation, dim(goal.right)) for goal in goals]
        for goal in goals:
            if goal.is_proved(self.program.bounds):
                continue
            if may_wait and any(map(types.is_flexible, goal.right.variables)):
                self.goals.append((goals, at))
                return
            message = f"the slice may leave its axis: `{goal}` is not proved"
            self.complain(Fault("E2014", message, at, goal.refutation(self.program.bounds)))
            return


def conversion_help(type: Type) -> str | None:
    if type in types.NUMBERS:
        return "make the number a real with `real(…)`"
    if isinstance(type, Tensor) and type.kind == "idx":
        return "make the indices reals with `real(…)`"
    return None


def too_many_axes(at: Place) -> Fault:
    return Fault("E2003", f"a tensor may have {types.MAX_RANK} axes at most", at)
