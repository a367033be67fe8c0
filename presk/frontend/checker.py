"""Types the expressions of one function, and lists their operations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from presk.frontend import calls, einsum, operators, types
from presk.frontend import syntax as ast
from presk.frontend.builtins import ADDED, BUILTINS
from presk.frontend.elaborate import literal_type, means_the_constant
from presk.frontend.program import Body, File, Function, Module, Value
from presk.frontend.report import Fault
from presk.frontend.scope import Scope, natural
from presk.frontend.state import Operand, State, Undetermined
from presk.frontend.types import Axis, Closure, Params, Tensor, Tree, Type, Unknown
from presk.frontend.waiting import WaitingList
from presk.support.dims import Dim
from presk.support.hyperparameters import Number
from presk.support.source import Place
from presk.support.wording import counted, did_you_mean

if TYPE_CHECKING:
    from presk.frontend.bodies import Bodies

_SUGGESTED_NAMES = 200


@dataclass
class Context:
    """What names mean. `tree` is a member's hidden formal; `renaming` applies to dimensions."""

    scope: Scope
    names: dict[str, Value] = field(default_factory=dict)
    module: Module | None = None
    tree: Value | None = None
    renaming: Mapping[str, Dim] = field(default_factory=dict)


@dataclass(eq=False)
class _Waiting:
    """A `λ` whose body needs the types that its application will bring."""

    syntax: ast.Lambda
    value: Value
    name: str
    context: Context
    obstacle: Undetermined | Fault | None = None


class Checker(State):
    def __init__(self, bodies: Bodies, function: Function) -> None:
        super().__init__(bodies.program, function)
        self.bodies = bodies
        self.context = Context(bodies.scope_of(function), module=function.module)
        self.leaf_dims: list[tuple[Dim, str]] = []
        """A callee's `dim` that a tree's leaves have, and what it is unless a use solves it."""
        self.bindings: list[tuple[str, Value]] = []
        self.defaults_in_progress: set[ast.Expr] = set()
        self._shadowed: list[tuple[str, Value | None]] = []
        self._waiting = WaitingList[_Waiting](self.unifier)
        self._known_to_wait: set[ast.Lambda] = set()
        self._lambdas = 0

    @property
    def file(self) -> File:
        return self.context.scope.file

    @contextmanager
    def within(self, context: Context) -> Iterator[None]:
        outer, self.context = self.context, context
        try:
            yield
        finally:
            self.context = outer

    @contextmanager
    def _local_names(self) -> Iterator[None]:
        names, mark = self.context.names, len(self._shadowed)
        try:
            yield
        finally:
            while len(self._shadowed) > mark:
                name, value = self._shadowed.pop()
                if value is None:
                    del names[name]
                else:
                    names[name] = value

    def _define(self, name: str, value: Value) -> None:
        self._shadowed.append((name, self.context.names.get(name)))
        self.context.names[name] = value

    def dimension(self, expr: ast.Expr, code: str = "", mode: str = "free") -> Dim:
        try:
            return self.context.scope.dimension(expr, mode).substitute(self.context.renaming)
        except Fault as fault:
            raise fault.recoded(code or fault.diagnostic.code) from None

    def operand(self, expr: ast.Expr) -> Operand:
        return Operand(self.expression(expr), expr.at)

    def expression(self, expr: ast.Expr) -> Value:
        match expr:
            case ast.Path():
                return self._path(expr)
            case ast.Call():
                return calls.call(self, expr)
            case ast.Chain():
                return operators.chain(self, expr)
            case ast.Literal(kind="NAT"):
                return self.number(natural(expr), expr.at)
            case ast.Literal(kind="DEC"):
                return self.number(float(expr.text), expr.at)
            case ast.Literal():
                what = "a string" if expr.kind == "STR" else "a quantity"
                help = "a product needs its `*`, as in `2 * N`" if expr.kind == "QTY" else None
                raise Fault("E2015", f"{what} cannot stand in a function", expr.at, help=help)
            case ast.Negation():
                return operators.negation(self, expr)
            case ast.Power():
                return operators.power(self, expr)
            case ast.Selection():
                return operators.selection(self, expr)
            case ast.Ascription():
                return operators.ascription(self, expr)
            case ast.Ein():
                return einsum.ein(self, expr)
            case ast.Tuple():
                items = [self.expression(item) for item in expr.items]
                return self.add("tuple", items, types.Tuple(tuple(v.type for v in items)), expr.at)
            case ast.Let():
                with self._local_names():
                    for pattern, value in expr.bindings:
                        self._bind(pattern, self.operand(value))
                    return self.expression(expr.body)
            case ast.Lambda():
                return self._lambda(expr)
            case ast.Member():
                message = f"`.{expr.name.text}` can follow only a name"
                raise Fault("E2005", message, expr.name.at, help="bind the value with `let` first")

    def number(self, value: Number, at: Place, type: Type | None = None) -> Value:
        return self.add("literal", (), type or literal_type(value), at, value=value)

    def _bind(self, pattern: ast.Pattern, bound: Operand) -> None:
        type = self.type(bound)
        if isinstance(pattern, ast.Name):
            if isinstance(type, Tree):
                self.unlowerable.append(module_as_value(bound.at))
            self._define(pattern.text, bound.value)
            self.bindings.append((pattern.text, bound.value))
            return
        if isinstance(unknown := type, Unknown):
            type = types.Tuple(tuple(Unknown(unknown.name) for _ in pattern.items))
            self.unifier.types(unknown, type)
        if not isinstance(type, types.Tuple) or len(type.items) != len(pattern.items):
            message = f"the pattern needs a tuple of {counted(len(pattern.items), 'item')}"
            raise Fault("E2002", message, pattern.at, also=[(bound.at, f"this is `{type}`")])
        for n, (item, item_type) in enumerate(zip(pattern.items, type.items)):
            value = self.add("project", [bound.value], item_type, item.at, index=n)
            self._bind(item, Operand(value, item.at))

    # Names

    def is_value(self, name: str) -> bool:
        """Whether a binding, a formal or a member has the name."""
        module = self.context.module
        is_member = module is not None and (name in module.params or name in module.uses)
        return is_member or name in self.context.names

    def constant(self, expr: ast.Expr) -> int | float | None:
        """The value of `C` or `m.C`."""
        match expr:
            case ast.Path(names=[name], dims=None) if not self.is_value(name.text):
                return self.file.constants.get(name.text)
            case ast.Path(names=[alias, name], dims=None) if alias.text in self.file.imports:
                return self.file.imports[alias.text].constants.get(name.text)
        return None

    def warn_if_ambiguous(self, constant: ast.Expr) -> None:
        """As a value a constant wins over a type parameter, which wins in a dimension."""
        if (name := ast.single_name(constant)) and name in self.context.scope.dims:
            self.complain(means_the_constant(name, "type parameter", constant.at))

    def _path(self, path: ast.Path) -> Value:
        if path.dims is not None:
            help = "declare the instance with `use`, or as the type of a formal"
            raise Fault("E2005", "a module instance is no value", path.at, help=help)
        first, *fields = path.names
        if (constant := self.constant(path)) is not None:
            self.warn_if_ambiguous(path)
            return self.number(constant, path.at)
        module, tree = self.context.module, self.context.tree
        if (value := self.context.names.get(first.text)) is None:
            if not (module and tree and (self.is_value(first.text) or first.text == "θ")):
                raise self._unbound(path)
            if first.text in module.uses and not fields:
                return Value("module", (), module.uses[first.text].tree, path.at, "")
            is_field = self.is_value(first.text)
            value = self.field(Operand(tree, first.at), first, first.at) if is_field else tree
        for name in fields:
            value = self.field(Operand(value, first.at), name, first.at.to(name.at))
        return value

    def field(self, owner: Operand, name: ast.Name, at: Place) -> Value:
        type = self.known(owner)
        if not isinstance(type, Params):
            message = f"there is no field `{name.text}`: only a parameter tree has fields"
            raise Fault("E2005", message, name.at, also=[(owner.at, f"this is `{type}`")])
        return self.add("field", [owner.value], _field_type(type.tree, name), at, field=name.text)

    def _unbound(self, path: ast.Path) -> Fault:
        file, names, module = self.file, [name.text for name in path.names], self.context.module
        known = [*self.context.names, *((*module.params, *module.uses) if module else ())]
        if len(names) > 1 and names[0] in file.imports:
            file, names, known = file.imports[names[0]], names[1:], []
        owner = file.modules.get(names[0]) if len(names) == 2 else None
        if names[-1] in (owner or file).functions and (owner or len(names) == 1):
            help = f"call it, or wrap it: `λ x. {path.text}(x)`"
            return Fault("E2012", f"the function `{path.text}` is no value", path.at, help=help)
        help = did_you_mean(names[0], [*known, *file.constants])
        if names[0] in file.dims or names[0] in self.context.scope.dims:
            help = f"it is a dimension; `real({path.text})` gives its value as a real"
        elif not help and path.text in BUILTINS | ADDED:
            help = f"it is a builtin; call it, or wrap it: `λ x. {path.text}(x)`"
        return Fault(
            "E2001", f"there is no value `{path.text}`", path.at, "not in scope", help=help
        )

    # Function values

    def _lambda(self, expr: ast.Lambda) -> Value:
        parameters = tuple(Unknown(name.text) for name in _names_in(expr.pattern))
        value = self.add("lambda", (), Closure(parameters, Unknown()), expr.at)
        waiting = _Waiting(expr, value, f"{self.function.name}.lambda{self._lambdas}", self.context)
        self._lambdas += 1
        if expr in self._known_to_wait or not self._attempt(waiting):
            self._known_to_wait.add(expr)
            context = self.context
            names = _visible_to(expr, context.names)
            waiting.context = Context(
                context.scope, names, context.module, context.tree, context.renaming
            )
            self._wait(waiting)
        return value

    def _attempt(self, function: _Waiting) -> bool:
        """Types the body of a `λ`; if a type is missing, leaves no trace and returns False."""
        closure = function.value.type
        assert isinstance(closure, Closure)
        outer, mark, lambdas = self.body, self._waiting.mark(), self._lambdas
        logs = (self.faults, self.goals, self.bindings, self.leaf_dims, self.windows)
        sizes = [len(log) for log in logs]
        self.body = Body(function.name)
        try:
            with self.within(function.context), self._local_names():
                for name, type in zip(_names_in(function.syntax.pattern), closure.parameters):
                    self._define(name.text, self.parameter(type, name.at))
                self.body.result = self.expression(function.syntax.body)
            function.value.details["body"] = self.body
            at = function.syntax.body.at
            self.unify(closure.result, self.body.result.type, at, "the result of the `λ`")
        except (Undetermined, Fault) as obstacle:
            if isinstance(obstacle, Fault) and not self._may_be_mended(obstacle, closure):
                raise
            self._waiting.undo(mark)
            for log, size in zip(logs, sizes):
                del log[size:]
            self._lambdas, function.obstacle = lambdas, obstacle
            return False
        finally:
            self.body = outer
        return True

    def _may_be_mended(self, fault: Fault, closure: Closure) -> bool:
        """Whether the axes that were missed may be within a `...` that is still to be solved."""
        prefixes = types.prefixes(*map(self.unifier.resolve, closure.parameters))
        is_open = any(prefix is not types.RIGID for prefix in prefixes)
        return is_open and fault.diagnostic.code in ("E2003", "E2008")

    def _wait(self, function: _Waiting) -> None:
        obstacle = function.obstacle
        unknown = [obstacle.unknown] if isinstance(obstacle, Undetermined) else []
        self._waiting.add(function, [*map(self.unifier.resolve, (function.value.type, *unknown))])

    def resume_lambdas(self) -> None:
        """Tries again each waiting `λ` of which more is known now."""
        while ready := self._waiting.take_ready():
            if not self._attempt(ready):
                self._wait(ready)

    def finish_lambdas(self) -> None:
        self.resume_lambdas()
        for waiting in self._waiting:
            if waiting.obstacle:
                raise waiting.obstacle


def module_as_value(at: Place) -> Fault:
    help = "call one of its functions, or pass it to a formal of its type"
    return Fault("E5001", "a module is no value", at, help=help)


def _visible_to(expr: ast.Lambda, names: dict[str, Value]) -> dict[str, Value]:
    """A copy; of many names only those that it spells. The others serve only for suggestions."""
    if len(names) <= _SUGGESTED_NAMES:
        return dict(names)
    return {name: names[name] for name in ast.names_within(expr) if name in names}


def _names_in(pattern: ast.Pattern) -> list[ast.Name]:
    if isinstance(pattern, ast.Name):
        return [pattern]
    return [name for item in pattern.items for name in _names_in(item)]


def _field_type(tree: Tree, name: ast.Name) -> Tensor | Params:
    if isinstance(tree, types.Stack):
        inner = _field_type(tree.layer, name)
        if isinstance(inner, Params):
            return Params(types.Stack(tree.count, inner.tree))
        return inner.with_axes(Axis(None, tree.count), *inner.axes)
    if isinstance(tree, types.Composition):
        parts = {f"_{n}": part for n, part in enumerate(tree.parts)}
        if name.text in parts:
            return Params(parts[name.text])
        known = list(parts)
    else:
        module = tree.module
        rewrite = types.substitution(dict(zip(module.dims.values(), tree.arguments)))
        if name.text in module.uses:
            return Params(rewrite.tree(module.uses[name.text].tree))
        if name.text in module.params:
            return rewrite.tensor(module.params[name.text].type)
        known = [*module.params, *module.uses]
    help = did_you_mean(name.text, known)
    raise Fault("E2005", f"`params {tree}` has no field `{name.text}`", name.at, help=help)
