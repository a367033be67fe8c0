"""Elaboration: the constants, dimensions, aliases, modules, signatures and assertions of a file."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import TypeVar

from presk.frontend import graphs, types
from presk.frontend import syntax as ast
from presk.frontend.program import File, Formal, Function, Module, Param, Program, Use
from presk.frontend.report import Fault, Report
from presk.frontend.scope import NATURALS, Scope
from presk.frontend.solver import Goal
from presk.frontend.types import Type, show
from presk.support.diagnostics import UsageError
from presk.support.hyperparameters import Number
from presk.support.source import Place
from presk.support.wording import did_you_mean

D = TypeVar("D")
N = TypeVar("N", bound=ast.Const | ast.Dimension | ast.Alias | ast.Function)

_PLAIN_INITIALIZERS = ("zeros", "ones", "xavier_uniform")
_RELATIONS = {"==": "==", "<=": "<=", "<": "<", ">=": "<=", ">": "<"}
_TRUTH = {"true": True, "false": False}


def elaborate(program: Program, consts: Mapping[str, int | float], report: Report) -> None:
    for file in program.files:
        _Elaborator(program, file, consts, report).run()
    declarations = (d for file in program.files for d in file.declarations)
    declared = {d.name.text for d in declarations if isinstance(d, ast.Const)}
    for name in consts:
        if name not in declared:
            message = f"`--const {name}` names no constant of the file or its imports"
            report.add(Fault("E1011", message, None, help=did_you_mean(name, declared)))
    groups = graphs.components(program.modules, Module.used_modules)
    for fault in graphs.cycles(groups, Module.used_modules, "use"):
        report.add(fault)
    for module, *_ in groups:
        shapes = [p.type for p in module.params.values()] + [u.tree for u in module.uses.values()]
        own = module.dims.values()
        module.leaf_dims = {v: None for v in types.variables(*shapes) if v not in own}
        for used in module.used_modules():
            module.leaf_dims |= used.leaf_dims


class _Elaborator:
    def __init__(
        self, program: Program, file: File, consts: Mapping[str, int | float], report: Report
    ) -> None:
        self.program, self.file, self.consts, self.report = program, file, consts, report
        self.scope = Scope(program, file)
        self.declared: dict[tuple[object, str], ast.Name] = {}
        self.advice = cache(self._advice)

    def all(self, kind: type[D]) -> list[D]:
        return [d for d in self.file.declarations if isinstance(d, kind)]

    def is_new(self, space: object, name: ast.Name) -> bool:
        first = self.declared.setdefault((space, name.text), name)
        if first is not name:
            message, also = f"`{name.text}` is declared twice", [(first.at, "first declared here")]
            self.report.add(Fault("E1008", message, name.at, "declared again", also=also))
        return first is name

    def declare(self, declaration: N, elaborate: Callable[[N], object]) -> None:
        if not self.is_new(type(declaration), declaration.name):
            return
        try:
            elaborate(declaration)
        except Fault as fault:
            self.report.add(fault)
            self.file.dropped.add(declaration.name.text)

    def run(self) -> None:
        file = self.file
        for imported in self.all(ast.Import):
            self.is_new(ast.Import, imported.name)
        for declaration in file.declarations:
            if isinstance(declaration, ast.Const):
                self.declare(declaration, self.constant)
            elif isinstance(declaration, ast.Dimension):
                self.declare(declaration, self.dimension)
        for written in self.all(ast.Module):
            if self.is_new(ast.Module, name := written.name):
                dims = self.type_parameters(written.parameters)
                file.modules[name.text] = Module(name.text, file, written, dims)
        for alias in self.all(ast.Alias):
            self.declare(alias, self.alias)
        for module in file.modules.values():
            for member in module.syntax.members:
                with self.report.catching():
                    self.member(module, member)
        for function in self.all(ast.Function):
            self.declare(function, self.top_level_function)
        for model in self.all(ast.Model):
            with self.report.catching():
                self.scope.tree(model.module)
        for assertion in self.all(ast.Assertion):
            with self.report.catching():
                self.assertion(assertion.condition)

    def constant(self, const: ast.Const) -> None:
        name, kind = const.name.text, ast.single_name(const.type) if const.type else "nat"
        if const.type and kind not in ("nat", "f64"):
            raise Fault("E1009", "a constant is a `nat` or an `f64`", const.type.at)
        if (value := self.consts.get(name)) is None:
            form = self.scope.dimension(const.value, "constant")
            if form.terms:
                message = f"the constant `{name}` depends on a dimension"
                raise Fault("E1005", message, const.value.at, f"this is `{show(form)}`")
            value = form.offset
        if kind == "f64":
            if not abs(value) < 2**1024 - 2**970:
                raise Fault("E1005", f"the constant `{name}` does not fit an `f64`", const.value.at)
            self.file.constants[name] = float(value)
        elif 0 <= value < NATURALS and value == int(value):
            self.file.constants[name] = int(value)
        elif name in self.consts:
            raise UsageError(f"the constant `{name}` takes a natural below 2^64, not {value}")
        else:
            is_decimal = isinstance(const.value, ast.Literal) and const.value.kind == "DEC"
            help = f"write `const {name} : f64 = …` for a decimal" if is_decimal else None
            message = f"the constant `{name}` must be a natural number below 2^64"
            raise Fault("E1005", message, const.value.at, f"this is {value}"[:80], help=help)

    def dimension(self, dim: ast.Dimension) -> None:
        variable = self.program.new_variable(dim.name.text)
        if dim.bound:
            self.program.bounds[variable] = self.scope.dimension(dim.bound, "free")
        self.file.dims[dim.name.text] = variable

    def alias(self, alias: ast.Alias) -> None:
        self.file.aliases[alias.name.text] = self.scope.type(alias.type)

    def type_parameters(self, parameters: list[ast.TypeParameter]) -> dict[str, str]:
        dims: dict[str, str] = {}
        for parameter in parameters:
            if (kind := parameter.kind).text != "dim":
                message = f"the kind of a type parameter is `dim`, not `{kind.text}`"
                self.report.add(Fault("E1010", message, kind.at))
            if self.is_new(parameters[0], parameter.name):
                dims[parameter.name.text] = self.program.new_variable(parameter.name.text)
        return dims

    def member(self, module: Module, member: ast.Param | ast.Use | ast.Function) -> None:
        def new(names: Iterable[ast.Name]) -> list[ast.Name]:
            return [name for name in names if self.is_new(module, name)]

        scope = Scope(self.program, self.file, module.dims)
        if isinstance(member, ast.Function):
            if new([member.name]):
                module.functions[member.name.text] = self.function(member, module)
        elif isinstance(member, ast.Use):
            names, tree = new(member.names), scope.tree(member.module)
            module.uses |= {name.text: Use(tree, member.module.at) for name in names}
        else:
            names, type = new(member.names), scope.type(member.type)
            if not isinstance(type, types.Tensor) or type.kind != "real" or type.prefix:
                message = "a `param` is a real tensor without `...`"
                help = "declare a sub-module with `use`" if isinstance(type, types.Tree) else None
                raise Fault("E1009", message, member.type.at, f"this is `{type}`", help=help)
            kind, std = self.initializer(member.init) or ("", 0.0)
            module.params |= {name.text: Param(type, kind, std, name.at) for name in names}

    def initializer(self, init: ast.Expr | None) -> tuple[str, float] | None:
        """None for a wrong form, which is reported with the bodies."""
        if (name := "zeros" if init is None else ast.single_name(init)) in _PLAIN_INITIALIZERS:
            return name or "", 0.0
        match init:
            case ast.Call(
                callee=ast.Path(text="normal", dims=None),
                arguments=[ast.Argument(form="named", name=ast.Name(text="std"), value=std)],
            ):
                value = self.literal(std)
                if isinstance(value, float) and 0 <= value < math.inf:
                    return "normal", value
        return None

    def literal(self, expr: ast.Expr) -> Number | None:
        """The value of a literal or a constant, which may be negated."""
        match expr:
            case ast.Literal(kind="DEC"):
                return float(expr.text)
            case ast.Literal(kind="NAT"):
                return self.scope.dimension(expr).constant
            case ast.Negation() if (value := self.literal(expr.operand)) is not None:
                return None if isinstance(value, bool) else -value
            case ast.Path(names=[name], dims=None):
                return self.file.constants.get(name.text, _TRUTH.get(name.text))
            case ast.Path(names=[alias, name], dims=None) if alias.text in self.file.imports:
                return self.file.imports[alias.text].constants.get(name.text)
        return None

    def _advice(self, implicit: str) -> str:
        known = [*self.file.dims, *self.file.constants] if len(implicit) > 2 else []
        return did_you_mean(implicit, known) or f"declare it: `dim {implicit}`"

    def top_level_function(self, written: ast.Function) -> None:
        self.file.functions[written.name.text] = self.function(written, None)

    def function(self, written: ast.Function, module: Module | None) -> Function:
        name = f"{module.name}.{written.name.text}" if module else written.name.text
        dims = self.type_parameters(written.parameters)

        def implicit(dim: ast.Name) -> str:
            help = self.advice(dim.text)
            message = f"`{dim.text}` is not declared, and is taken as a dimension of `{name}`"
            self.report.add(Fault("W0001", message, dim.at, "an implicit dimension", help=help))
            dims[dim.text] = self.program.new_variable(dim.text)
            return dims[dim.text]

        scope = Scope(self.program, self.file, ChainMap(dims, module.dims if module else {}))
        scope.implicit = implicit
        formals: list[Formal] = []
        for formal in written.formals:
            self.is_new(written, formal.name)
            literal = self.literal(formal.default) if formal.default else None
            read = ast.single_name(formal.default)
            if formal.default and read in scope.formals and read in self.file.constants:
                self.report.add(means_the_constant(read, "formal", formal.default.at))
            type = scope.formals[formal.name.text] = _formal_type(formal, scope)
            if type in (types.F64, types.SCALARS["rat"]) and literal.__class__ is int:
                literal = float(literal or 0)
            formals.append(Formal(formal.name.text, type, formal.at, formal.default, literal))
        if module:
            hidden = "θ"
            while hidden in scope.formals:
                hidden += "_"
            formals.insert(0, Formal(hidden, types.Params(module.instance), written.name.at))
        result = scope.type(written.result) if written.result else None
        is_generic = not any(isinstance(formal.type, types.Unknown) for formal in formals)
        return Function(
            name, self.file, module, written, dims, formals, result, is_generic=is_generic
        )

    def assertion(self, condition: ast.Expr) -> None:
        goal = self.goal(condition)
        if not goal.is_proved(self.program.bounds):
            message = f"the assertion `{' '.join(condition.at.text.split())}` does not hold"
            raise Fault("E1004", message, condition.at, goal.refutation(self.program.bounds))

    def goal(self, condition: ast.Expr) -> Goal:
        match condition:
            case ast.Chain(
                first=ast.Chain(rest=[*factors, (ast.Name(text="%"), divisor)]) as left,
                rest=[(ast.Name(text="=="), zero)],
            ):
                dividend = self.scope.dimension(ast.Chain(left.at, left.first, factors), "free")
                k = self.scope.dimension(divisor, "free")
                if (k.constant or 0) > 0 and self.scope.dimension(zero, "free").constant == 0:
                    return Goal(dividend, "|", k)
            case ast.Chain(rest=[(operator, right)]) if operator.text in _RELATIONS:
                sides = [self.scope.dimension(side, "free") for side in (condition.first, right)]
                lesser, greater = reversed(sides) if ">" in operator.text else sides
                return Goal(lesser, _RELATIONS[operator.text], greater)
        help = "compare two dimensions, or write `a % k == 0` with a positive constant k"
        raise Fault("E1007", "this cannot be asserted", condition.at, help=help)


def _formal_type(formal: ast.Formal, scope: Scope) -> Type:
    if formal.is_axis:
        return types.Scalar("axis")
    if formal.type:
        return scope.type(formal.type)
    return types.Unknown(formal.name.text)


def means_the_constant(name: str, other: str, at: Place) -> Fault:
    message = f"`{name}` is the constant here, not the {other} of that name"
    return Fault("W0006", message, at, help="rename one of the two")


def literal_type(value: Number) -> Type:
    if isinstance(value, bool):
        return types.BOOL
    return types.F64 if isinstance(value, float) else types.INT if value < 0 else types.NAT


def check_initializers(module: Module, report: Report) -> None:
    for member in module.syntax.members:
        if not isinstance(member, ast.Param) or member.init is None:
            continue
        if not module.params[member.names[0].text].initializer:
            help = did_you_mean(ast.single_name(member.init) or "", _PLAIN_INITIALIZERS)
            forms = "write `zeros`, `ones`, `xavier_uniform`, or `normal(std = s)` with a decimal s"
            report.add(Fault("E2013", "this is no initializer", member.init.at, help=help or forms))
