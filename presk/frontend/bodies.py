"""Checks every function once, in order, and variants of those whose formals lack types."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import replace

from presk.frontend import graphs, types
from presk.frontend import syntax as ast
from presk.frontend.checker import Checker, module_as_value
from presk.frontend.elaborate import literal_type
from presk.frontend.program import DERIVATIVES, Body, Formal, Function, Program, Value
from presk.frontend.report import Fault, Report
from presk.frontend.scope import Scope
from presk.frontend.state import Abandoned, Operand, Undetermined, too_many_axes
from presk.frontend.types import RIGID, Tensor, Tree, Type, Unknown
from presk.support.dims import Dim
from presk.support.source import Place

_MAX_VARIANTS = 256
_MAX_VARIANT_DEPTH = 32


def check_bodies(program: Program, report: Report) -> list[Fault]:
    """Returns the faults of the next phase: what is well typed but has no lowered form."""
    bodies = Bodies(program, report)
    for function in list(bodies.order):
        bodies.check(function)
    groups = graphs.components(bodies.order, lambda function: function.calls)
    for fault in graphs.cycles(groups, lambda function: function.calls, "call"):
        report.add(fault)
    return [*_symbolic_stacks(program), *bodies.unlowerable]


def _symbolic_stacks(program: Program) -> Iterator[Fault]:
    for use in (use for module in program.modules for use in module.uses.values()):
        for part in types.walk(use.tree):
            if isinstance(part, types.Stack) and (
                part.count.constant is None or part.count.offset < 0
            ):
                message = "the count of a stack must be a natural constant"
                yield Fault("E5002", message, use.at, f"it is `{types.show(part.count)}`")


def _is_untyped(formal: Formal) -> bool:
    return isinstance(formal.type, Unknown)


class Bodies:
    def __init__(self, program: Program, report: Report) -> None:
        self.program, self.report = program, report
        self.order = {function: n for n, function in enumerate(program.functions)}
        self.unlowerable: list[Fault] = []
        self._as_declared = {function: replace(function) for function in self.order}
        self._variants: dict[Function, dict[tuple[Type, ...], Function]] = {}
        self._in_progress: list[Function] = []
        self._failed: set[Function] = set()

    def scope_of(self, function: Function) -> Scope:
        declared = self._as_declared[function.original or function]
        dims = ChainMap(declared.dims, function.module.dims if function.module else {})
        return Scope(self.program, function.file, dims)

    def is_typed(self, function: Function, formal: Formal) -> bool:
        return not _is_untyped(self._as_declared[function].formals[function.formals.index(formal)])

    def note_call(self, caller: Function, callee: Function, at: Place) -> None:
        caller = caller.original or caller
        caller.calls.setdefault(callee, at)
        if callee.syntax.result is None and self.order[callee] >= self.order[caller]:
            message = f"`{callee.name}` has no return type, and is not checked before this call"
            also = [(callee.syntax.name.at, "declare its result with `-> …`")]
            notes = ["imports are checked first, then members of modules, then other functions"]
            raise Fault("E2012", message, at, also=also, notes=notes)

    def signature_for(
        self, caller: Checker, function: Function, arguments: Sequence[Operand], at: Place
    ) -> tuple[Function, Type]:
        """The function, or its variant for these arguments; and the type of its result."""
        if not (function.is_generic and function.result) and self._may_vary(function):
            function = self._variant(function, [caller.type(a) for a in arguments], at)
        if function.result is None:
            raise Abandoned
        return function, function.result

    def _may_vary(self, function: Function) -> bool:
        return function not in self._failed and function not in self._in_progress

    def _variant(self, function: Function, given: list[Type], at: Place) -> Function:
        declared = self._as_declared[function]
        found = [type for type, formal in zip(given, declared.formals) if _is_untyped(formal)]
        # Equal shapes of any caller give the same key, as variables are numbered by appearance.
        foreign = [v for v in types.variables(*found) if v not in function.file.dims.values()]
        own = [types.variable(types.name_of(v).lstrip("?"), -n) for n, v in enumerate(foreign, 1)]
        key = tuple(map(types.substitution(dict(zip(foreign, map(Dim.of, own))), RIGID), found))
        variants = self._variants.setdefault(function, {})
        if key not in variants:
            if len(variants) >= _MAX_VARIANTS or len(self._in_progress) > _MAX_VARIANT_DEPTH:
                message = f"`{function.name}` is called at too many types, or too deep"
                raise Fault("E2012", message, at, help="give its formals types")
            typed = iter(key)
            formals = [
                replace(f, type=next(typed)) if _is_untyped(f) else f for f in declared.formals
            ]
            dims = declared.dims | {name: name for name in own}
            variant = replace(declared, dims=dims, formals=formals, original=function)
            try:
                self._type(variant)
            except Undetermined as obstacle:
                raise Undetermined(obstacle.unknown, at) from None
            variants[key] = variant
            self.program.variants.append(variant)
        return variants[key]

    def check(self, function: Function) -> None:
        for formal in function.formals:
            if formal.default and formal.literal is not None and not _is_untyped(formal):
                self._check_default(formal, literal_type(formal.literal), formal.default.at)
        try:
            try:
                self._type(function)
            except Undetermined:
                if not any(_is_untyped(f) and f.literal is not None for f in function.formals):
                    raise
                self._type(function, at_defaults=True)
        except Undetermined as obstacle:
            if not any(map(_is_untyped, function.formals)):
                self._failed.add(function)
                help = "apply the `λ`, or pass its parameter to a function with typed formals"
                self.report.add(Fault("E2002", "nothing fixes this type", obstacle.at, help=help))

    def _check_default(self, formal: Formal, found: Type, at: Place) -> None:
        widened = {"nat": types.INT, "f64": types.SCALARS["rat"]}.get(str(found))
        if formal.type not in (found, widened):
            message = f"the default of `{formal.name}` must be `{formal.type}`"
            self.report.add(Fault("E2002", message, at, f"this is `{found}`"))

    def _type(self, function: Function, at_defaults: bool = False) -> None:
        c = Checker(self, function)
        for n, formal in enumerate(function.formals):
            value = c.parameter(formal.type, formal.at)
            if function.module and n == 0:
                c.context.tree = value
            else:
                c.context.names[formal.name] = value
            if at_defaults and _is_untyped(formal) and formal.literal is not None:
                c.unifier.types(formal.type, literal_type(formal.literal))
        self._in_progress.append(function.original or function)
        try:
            _type_body(c, function)
            function.is_generic &= not at_defaults
        except Fault as fault:
            c.faults.append(fault)
        except Abandoned:
            pass
        finally:
            self._in_progress.pop()
            for fault in c.faults:
                self.report.add(fault)
        self.unlowerable += c.unlowerable
        if function.body is None:
            self._failed.add(function)


def _type_body(c: Checker, function: Function) -> None:
    written = function.syntax
    c.body.result = c.expression(written.body)
    last = written.body
    while isinstance(last, ast.Let):
        last = last.body
    if function.result and written.result:
        what, found = f"the result of `{function.name}`", c.body.result.type
        if not c.unify(function.result, found, last.at, what):
            message = f"the body of `{function.name}` does not have the declared type"
            label = f"this is `{c.unifier.resolve(found)}`"
            also = [(written.result.at, "declared here")]
            c.complain(Fault("E2011", message, last.at, label, also=also))
    c.finish_lambdas()
    _generalize(c, function)
    for goals, at in c.goals:
        c.prove_slice(goals, at, may_wait=False)
    _resolve(c, c.body)
    function.body, function.bindings = c.body, c.bindings
    function.windows = [windows.mapped(c.unifier.dim) for windows in c.windows]
    function.formals = [
        replace(f, type=p.type) for f, p in zip(function.formals, c.body.parameters)
    ]
    function.result = function.result or c.body.result.type


def _generalize(c: Checker, function: Function) -> None:
    """What is still open in the formals' types becomes a dimension or the `...` of the function."""
    solutions = c.unifier.solutions
    c.unifier.shorten()
    formals = [c.unifier.resolve(formal.type) for formal in function.formals]
    signature = [*formals, function.result or types.REAL]
    taken, function.dims = types.variables(*signature), dict(function.dims)
    for name in filter(types.is_flexible, list(taken)):
        rigid = function.file.dims.get(bare := types.name_of(name).lstrip("?"))
        if rigid is None or rigid in taken:
            rigid = c.program.new_variable(bare)
            function.dims[rigid] = rigid
        solutions[name], taken[rigid] = Dim.of(rigid), None
    prefixes = types.prefixes(*signature)
    function.is_generic = len(prefixes) <= 1
    solutions.update({p: Tensor("real", (), RIGID) for p in prefixes if p is not RIGID})
    for instantiated, name in c.leaf_dims:
        if any(map(types.is_flexible, c.unifier.dim(instantiated).variables)):
            c.unifier.lengths(instantiated, Dim.of(name))


def _resolve(c: Checker, body: Body) -> None:
    """Puts the solutions into the body, and finds what cannot be lowered."""
    for value in (*body.parameters, *body.values):
        if value.op == "lambda":
            _resolve(c, value.details["body"])
        value.type = _closed(c, value.type)
        if isinstance(value.type, Tensor) and len(value.type.axes) > types.MAX_RANK:
            raise too_many_axes(value.at)
        details, formals = value.details, ()
        details.update({k: c.unifier.dim(d) for k, d in details.items() if isinstance(d, Dim)})
        if callee := details.get("callee"):
            details["dims"] = {name: c.unifier.dim(dim) for name, dim in details["dims"].items()}
            details["prefix"], formals = _closed(c, details["prefix"]), callee.formals
        for n, operand in enumerate(value.operands):
            is_passed = formals and isinstance(formals[n].type, Tree)
            if isinstance(operand.type, Tree) and not is_passed:
                c.unlowerable.append(module_as_value(value.at))
        if value.op in DERIVATIVES:
            _check_differentiable(c, value)
    if isinstance(body.result.type, Tree):
        c.unlowerable.append(module_as_value(body.result.at))


def _closed(c: Checker, type: Type) -> Type:
    """Resolved, with each prefix that nothing solved taken as empty."""
    type = c.unifier.resolve(type)
    if unsolved := [prefix for prefix in types.prefixes(type) if prefix is not RIGID]:
        c.unifier.solutions.update(dict.fromkeys(unsolved, types.REAL))
        return c.unifier.resolve(type)
    return type


def _check_differentiable(c: Checker, derivative: Value) -> None:
    parameter, result = types.children(c.unifier.resolve(derivative.operands[0].type))
    at = derivative.at
    if isinstance(parameter, types.Scalar | types.Closure):
        message = f"`{derivative.op}` differentiates in a real tensor, a parameter tree or a tuple"
        c.complain(Fault("E2002", message, at, f"the parameter is `{parameter}`"))
    if derivative.op != "grad" and not all(map(_may_be_real, types.walk(result))):
        message = f"the function under `{derivative.op}` must return only reals"
        c.complain(Fault("E2002", message, at, f"it returns `{result}`"))


def _may_be_real(part: Type) -> bool:
    is_discrete = isinstance(part, Tensor) and part.kind != "real"
    return not is_discrete and not isinstance(part, types.Scalar | types.Closure)
