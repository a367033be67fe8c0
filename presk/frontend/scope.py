"""Gives constants, dimensions, types and module expressions their meaning in a scope."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from presk.frontend import syntax as ast
from presk.frontend import types
from presk.frontend.program import File, Module, Program
from presk.frontend.report import Fault
from presk.frontend.solver import Goal
from presk.frontend.types import Axis, Instance, Tree, Type, show
from presk.support.dims import Dim
from presk.support.source import Place
from presk.support.wording import counted, did_you_mean

NATURALS = 2**64
_MAX_BITS = 4096
_MAX_DIGITS = 1000


def natural(literal: ast.Literal) -> int:
    digits = literal.text.lstrip("0") or "0"
    if len(digits) > 20 or int(digits) >= NATURALS:
        raise Fault("E1005", "this number does not fit 64 bits", literal.at)
    return int(digits)


def _decimal(literal: ast.Literal) -> Fraction:
    exponent = literal.text.lower().partition("e")[2]
    if len(literal.text) > _MAX_DIGITS or abs(int(exponent or 0)) > _MAX_DIGITS:
        raise Fault("E1005", "this number is out of range", literal.at)
    return Fraction(literal.text)


@dataclass
class Scope:
    """`dims` are the type parameters in sight. `implicit`, in a signature, declares a new one."""

    program: Program
    file: File
    dims: Mapping[str, str] = field(default_factory=dict)
    implicit: Callable[[ast.Name], str] | None = None
    formals: dict[str, Type] = field(default_factory=dict)

    def unresolved(self, what: str, path: ast.Path, known: Iterable[str]) -> Fault:
        name = path.names[-1].text
        if self.file.dropped & {name, path.names[0].text}:
            return Fault("E1001", f"`{path.text}` cannot be used: its declaration failed", path.at)
        help = did_you_mean(name, known)
        return Fault(
            "E1001", f"there is no {what} `{path.text}`", path.at, "not declared", help=help
        )

    def owner(self, path: ast.Path) -> File:
        """The file that declares what `name` or `alias.name` refers to."""
        if len(path.names) == 1:
            return self.file
        first = path.names[0]
        if first.text not in self.file.imports:
            raise self.unresolved("import", ast.Path(first.at, [first]), self.file.imports)
        if len(path.names) > 2:
            message = f"`{path.text}` names nothing: imports are not passed on"
            raise Fault("E1001", message, path.at)
        return self.file.imports[first.text]

    # Dimensions

    def dimension(self, expr: ast.Expr, mode: str = "type") -> Dim:
        """A linear form. In `type` mode a quotient must be whole; `constant` mode takes decimals
        and `f64` constants; `free` mode does neither."""
        match expr:
            case ast.Literal(kind="NAT"):
                return Dim.of(natural(expr))
            case ast.Literal(kind="DEC") if mode == "constant":
                return Dim.of(_decimal(expr))
            case ast.Path(dims=None):
                return self._named_dimension(expr, mode)
            case ast.Negation():
                return -self.dimension(expr.operand, mode)
            case ast.Chain():
                total = self.dimension(expr.first, mode)
                for operator, operand in expr.rest:
                    if operator.text not in ("+", "-", "*", "/"):
                        message = f"`{operator.text}` cannot be used in a dimension"
                        raise Fault("E1007", message, operator.at, help="use + - * /")
                    right, at = self.dimension(operand, mode), expr.at.to(operand.at)
                    total = self._combine(total, operator.text, right, at, mode)
                return total
        help = "a dimension is made of naturals, constants and dimensions, with + - * /"
        raise Fault("E1007", "this is not a dimension", expr.at, help=help)

    def _named_dimension(self, path: ast.Path, mode: str) -> Dim:
        file, name, is_bare = self.owner(path), path.names[-1].text, len(path.names) == 1
        if is_bare and name in self.dims:
            return Dim.of(self.dims[name])
        if name in file.constants:
            if isinstance(file.constants[name], float) and mode != "constant":
                raise Fault("E1007", f"`{path.text}` is an `f64`, so it is no dimension", path.at)
            return Dim.of(Fraction(file.constants[name]))
        if name in file.dims:
            return Dim.of(file.dims[name])
        if is_bare and self.implicit:
            return Dim.of(self.implicit(path.names[0]))
        known = [*(self.dims if is_bare else ()), *file.constants, *file.dims]
        raise self.unresolved("constant or dimension", path, known)

    def _combine(self, left: Dim, operator: str, right: Dim, at: Place, mode: str) -> Dim:
        if operator == "*":
            result = product(left, right, at)
        elif operator == "/":
            if right.terms or right.offset <= 0:
                message = f"a divisor must be a positive constant, which `{show(right)}` is not"
                raise Fault("E1007", message, at)
            goal = Goal(left, "|", right)
            if mode == "type" and left.terms and not goal.is_proved(self.program.bounds):
                message = f"`{show(left)}` is not always a multiple of {show(right)}"
                help = f"take the quotient as the dimension, and multiply it by {show(right)}"
                raise Fault("E1006", message, at, goal.refutation(self.program.bounds), help=help)
            result = left * (1 / Fraction(right.offset))
        else:
            result = left + right if operator == "+" else left - right
        for number in (result.offset, *(c for _, c in result.terms)):
            if max(number.numerator.bit_length(), number.denominator.bit_length()) > _MAX_BITS:
                raise Fault("E1005", "this number is out of range", at)
        return result

    # Types

    def type(self, written: ast.Type) -> Type:
        match written:
            case ast.TensorType():
                return self._tensor(written)
            case ast.TupleType():
                made = types.Tuple(tuple([self.type(item) for item in written.items]))
                if types.is_oversized(made):
                    raise oversized("E1009", written.at)
                return made
            case ast.ParamsType():
                return types.Params(self._parameterized(written.module))
        if (name := ast.single_name(written)) in types.SCALARS:
            return types.SCALARS[name]
        file, name = self.owner(written), written.names[-1].text
        if name in file.aliases and (written.dims is None or name not in file.modules):
            if written.dims is not None:
                raise Fault("E1003", f"the alias `{name}` takes no arguments", written.at)
            return file.aliases[name]
        if name in file.modules:
            return self._instance(file.modules[name], written)
        raise self.unresolved("type", written, [*file.aliases, *file.modules, *types.SCALARS])

    def _tensor(self, written: ast.TensorType) -> types.Tensor:
        bound = self.dimension(written.bound) if written.bound else Dim()
        prefix, axes = None, []
        for n, axis in enumerate(written.axes):
            if axis.length is not None:
                length = self.dimension(axis.length)
                if not length.terms and length.offset >= NATURALS:
                    raise Fault("E1005", "this length does not fit 64 bits", axis.at)
                axes.append(Axis(axis.name.text if axis.name else None, length))
            elif n == 0:
                prefix = types.RIGID
            else:
                raise Fault("E1010", "`...` must come first in a shape", axis.at)
        if len(axes) > types.MAX_RANK:
            raise Fault("E1010", f"a tensor may have {types.MAX_RANK} axes at most", written.at)
        return types.Tensor(written.kind, tuple(axes), prefix, bound)

    def _parameterized(self, path: ast.Path) -> Tree:
        """What follows `params`."""
        file, name = self.owner(path), path.names[-1].text
        formal = self.formals.get(path.text)
        if isinstance(formal, Tree):
            return formal
        if name not in file.modules and (formal or path.text in types.SCALARS):
            raise Fault("E1009", f"`{path.text}` is no module, so it has no parameters", path.at)
        return self.module(path)

    # Modules

    def module(self, path: ast.Path) -> Tree:
        file, name = self.owner(path), path.names[-1].text
        if name in file.modules:
            return self._instance(file.modules[name], path)
        if name not in file.aliases:
            raise self.unresolved("module", path, file.modules)
        if not isinstance(alias := self.type(path), Tree):
            raise Fault("E1009", f"`{path.text}` is no module", path.at, f"it is `{alias}`")
        return alias

    def _instance(self, module: Module, path: ast.Path) -> Instance:
        check_arity(module, len(path.dims or ()), path.at)
        return Instance(module, tuple(self.dimension(dim) for dim in path.dims or ()))

    def tree(self, written: ast.ModuleExpr) -> Tree:
        if isinstance(written, ast.ModuleComposition):
            return types.Composition(tuple([self.tree(part) for part in written.parts]))
        path, arguments = written.path, written.arguments
        if path.text == "stack" and (arguments is not None or "stack" not in self.file.modules):
            if path.dims is None or arguments is None or (len(path.dims), len(arguments)) != (1, 1):
                raise Fault("E1003", "a stack is written `stack{n}(M)`", written.at)
            return types.Stack(self.dimension(path.dims[0]), self.tree(arguments[0]))
        tree = self.module(path)
        if arguments:
            raise Fault("E1009", "only `stack` takes a module as an argument", written.at)
        return tree


def check_arity(module: Module, given: int, at: Place) -> None:
    if given != len(module.dims):
        takes = counted(len(module.dims), "dimension argument")
        declared = [(module.syntax.name.at, f"declared as `{module.instance}`")]
        raise Fault("E1003", f"`{module.name}` takes {takes}, not {given}", at, also=declared)


def product(left: Dim, right: Dim, at: Place) -> Dim:
    if left.terms and right.terms:
        message = f"the product of `{show(left)}` and `{show(right)}` is not linear"
        raise Fault("E1007", message, at, "one factor must be a constant")
    return left * right


def oversized(code: str, at: Place) -> Fault:
    limits = f"{types.MAX_TYPE_SIZE} parts and {types.MAX_TYPE_DEPTH} levels"
    return Fault(code, f"this type is over the limit of {limits}", at)
