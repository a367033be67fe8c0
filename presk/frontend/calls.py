"""Calls: finds the callee, binds the arguments, and instantiates the signature."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from presk.frontend import derivatives, lookups, loops, masks, types  # noqa: F401 (they add builtins)
from presk.frontend import syntax as ast
from presk.frontend.builtins import ADDED, BUILTINS, call_builtin
from presk.frontend.foreign import FOREIGN_BUILTINS, call_foreign
from presk.frontend.loader import STDLIB
from presk.frontend.program import Formal, Function, Module, Value, leaf_dims
from presk.frontend.report import Fault
from presk.frontend.scope import check_arity
from presk.frontend.state import Operand
from presk.frontend.types import Closure, Instance, Stack, Tree, Unknown
from presk.frontend.windows import settle_windows
from presk.support.dims import Dim
from presk.support.source import Place
from presk.support.wording import counted, did_you_mean, listed

if TYPE_CHECKING:
    from presk.frontend.checker import Checker


@dataclass(frozen=True)
class _Target:
    """`use` is the member whose field is the tree; `is_own`: the caller's tree is passed on."""

    function: Function
    instance: Instance | None = None
    use: ast.Name | None = None
    is_own: bool = False
    is_stack: bool = False


def call(c: Checker, expr: ast.Call) -> Value:
    callee = expr.callee
    if not isinstance(callee, ast.Path) or callee.dims is not None:
        return _apply(c, c.operand(callee), expr)
    if len(callee.names) > 1:
        return _call_function(c, _qualified(c, callee), expr)
    name, module = callee.text, c.context.module
    if name in c.context.names:
        return _apply(c, c.operand(callee), expr)
    if name in c.file.functions:
        return _call_function(c, _Target(c.file.functions[name]), expr)
    if name in BUILTINS:
        return call_builtin(c, name, expr, BUILTINS[name])
    if module and name in module.functions:
        return _call_function(
            c, _Target(module.functions[name], module.instance, is_own=True), expr
        )
    if c.is_value(name) or name in c.file.constants:
        return _apply(c, c.operand(callee), expr)
    # No plug-in changes the library, so a program that needs none never looks for them.
    if not c.file.path.startswith(STDLIB) and (value := call_foreign(c, name, expr)) is not None:
        return value
    if name in ADDED:
        return call_builtin(c, name, expr, ADDED[name])
    known = [*c.context.names, *c.file.functions, *BUILTINS, *(module.functions if module else ())]
    help = did_you_mean(name, [*known, *FOREIGN_BUILTINS, *ADDED])
    raise Fault("E2001", f"there is no function `{name}`", callee.at, "not in scope", help=help)


def _qualified(c: Checker, path: ast.Path) -> _Target:
    (first, *_, last), file, module = path.names, c.file, c.context.module
    local = Operand(value, first.at) if (value := c.context.names.get(first.text)) else None
    if len(path.names) == 2:
        if local and isinstance(tree := c.type(local), Tree):
            if (target := _member(tree, last)).is_stack:
                raise Fault("E2005", "a stack is called only through its `use` member", first.at)
            return target
        if module and first.text in module.uses:
            return replace(_member(module.uses[first.text].tree, last), use=first)
        if (found := _module_named(file.modules, file.aliases, first)) is not None:
            return _member(found, last)
    if first.text in file.imports and len(path.names) <= 3:
        file, name = file.imports[first.text], path.names[1]
        if name is last and name.text in file.functions:
            return _Target(file.functions[name.text])
        if name is not last and (found := _module_named(file.modules, file.aliases, name)):
            return _member(found, last)
        what, known = ("function", file.functions) if name is last else ("module", file.modules)
        help = did_you_mean(name.text, known)
        raise Fault("E2001", f"`{first.text}` has no {what} `{name.text}`", name.at, help=help)
    if c.is_value(first.text) or first.text in file.modules:
        found = f"this is `{c.known(local)}`" if local else ""
        help = "call a function of a `use` member, of a module-typed formal or of a module"
        raise Fault("E2005", f"`{path.text}` is no function", path.at, found, help=help)
    known = [*c.context.names, *(module.uses if module else ()), *file.modules, *file.imports]
    help = did_you_mean(first.text, known)
    raise Fault("E2001", f"there is no module `{first.text}`", first.at, "not in scope", help=help)


def _module_named(
    modules: dict[str, Module], aliases: dict[str, types.Type], name: ast.Name
) -> Tree | None:
    if name.text in modules:
        check_arity(modules[name.text], 0, name.at)
        return modules[name.text].instance
    return alias if isinstance(alias := aliases.get(name.text), Tree) else None


def _member(tree: Tree, name: ast.Name) -> _Target:
    is_stack = isinstance(tree, Stack)
    while isinstance(tree, Stack):
        tree = tree.layer
    if not isinstance(tree, Instance):
        help = "`use` the parts one by one, and call each"
        raise Fault("E2005", f"the composition `{tree}` cannot be called", name.at, help=help)
    functions = tree.module.functions
    if name.text not in functions:
        help = did_you_mean(name.text, functions)
        label = f"it has {listed(functions)}" if functions else ""
        raise Fault("E2005", f"`{tree}` has no function `{name.text}`", name.at, label, help=help)
    return _Target(functions[name.text], tree, is_stack=is_stack)


def _apply(c: Checker, function: Operand, expr: ast.Call) -> Value:
    type = c.type(function)
    if isinstance(unknown := type, Unknown):
        type = Closure(tuple(Unknown() for _ in expr.arguments), Unknown())
        c.unifier.types(unknown, type)
    if not isinstance(type, Closure):
        help = "call one of its functions, as in `.apply(…)`" if isinstance(type, Tree) else None
        raise Fault("E2005", "this is no function", function.at, f"it is `{type}`", help=help)
    if len(expr.arguments) != len(type.parameters) or any(
        a.form != "value" for a in expr.arguments
    ):
        message = f"this function takes {counted(len(type.parameters), 'positional argument')}"
        raise Fault("E2004", message, expr.at, also=[(function.at, f"it is `{type}`")])
    arguments = [c.operand(argument.value) for argument in expr.arguments]
    for n, (parameter, argument) in enumerate(zip(type.parameters, arguments), 1):
        c.unify(parameter, argument.value.type, argument.at, f"argument {n} of the function")
    c.resume_lambdas()
    return c.add("apply", [function.value, *(a.value for a in arguments)], type.result, expr.at)


def _bind(target: _Target, expr: ast.Call) -> list[int]:
    """The formal that each written argument goes to."""
    function = target.function
    names = [formal.name for formal in function.formals]
    hidden = int(function.module is not None)
    taken = [0] if target.use or target.is_own else []
    given = len(taken)

    def fault(message: str, at: Place, help: str | None = None) -> Fault:
        formals = listed(names[given:]) or "nothing"
        also = [(function.syntax.name.at, f"`{function.name}` takes {formals}")]
        return Fault("E2004", message, at, also=also, help=help)

    if hidden > given and not (expr.arguments and expr.arguments[0].form == "value"):
        raise fault(f"`{function.name}` needs its parameter tree as the first argument", expr.at)
    free = given
    for argument in expr.arguments:
        if argument.name is None:
            while free in taken:
                free += 1
            if free >= len(names):
                raise fault(f"`{function.name}` is given too many arguments", argument.at)
            taken.append(free)
        elif argument.form != "named":
            help = "pass a formal by name with `name = value`" * (argument.form == "length")
            raise fault("only a builtin takes an axis as an argument", argument.at, help or None)
        elif (name := argument.name.text) not in names[hidden:]:
            help = did_you_mean(name, names[hidden:])
            raise fault(f"`{function.name}` has no formal `{name}`", argument.name.at, help)
        elif names.index(name) in taken:
            raise fault(f"`{name}` is given twice", argument.at)
        else:
            taken.append(names.index(name))
    formals = enumerate(function.formals)
    if missing := [formal.name for n, formal in formals if n not in taken and not formal.default]:
        lacks_tree = hidden > given and ast.single_name(expr.arguments[0].value) != "θ"
        help = "the parameter tree comes first" if lacks_tree else None
        raise fault(f"the call of `{function.name}` lacks {listed(missing)}", expr.at, help)
    return taken[given:]


def _call_function(c: Checker, target: _Target, expr: ast.Call) -> Value:
    function = target.function
    c.bodies.note_call(c.function, function, expr.at)
    positions = _bind(target, expr)
    arguments = {n: c.operand(argument.value) for n, argument in zip(positions, expr.arguments)}
    if (tree := c.context.tree) and (target.use or target.is_own):
        own = Operand(tree, expr.callee.at)
        value = c.field(own, target.use, target.use.at) if target.use else tree
        arguments[0] = Operand(value, expr.callee.at)
    dims = _instantiate(c, function, target.instance, {})
    for n, formal in enumerate(function.formals):
        if n not in arguments:
            arguments[n] = _default(c, function, formal, arguments, dims, expr.at)
    ordered = [arguments[n] for n in range(len(arguments))]
    callee, result = c.bodies.signature_for(c, function, ordered, expr.at)
    if callee is not function:
        dims = _instantiate(c, callee, target.instance, dims)
    prefix = types.Prefix()
    rewrite = types.substitution(dims, prefix)
    for n, (formal, argument) in enumerate(zip(callee.formals, ordered)):
        if not (n == 0 and target.use):
            what = f"the argument `{formal.name}` of `{callee.name}`"
            c.unify(rewrite(formal.type), argument.value.type, argument.at, what)
    result = rewrite(result)
    settle_windows(c, callee, dims, expr.at)
    if target.is_stack:
        what = f"`{callee.name}` runs in a stack, so it must return the type of its first argument"
        if len(ordered) < 2:
            raise Fault("E2002", f"{what}, and it has none", expr.at)
        c.unify(ordered[1].value.type, result, expr.at, what, "E2002")
    c.resume_lambdas()
    op, operands = "stack_call" if target.is_stack else "call", [a.value for a in ordered]
    shape = types.Tensor("real", (), prefix)
    return c.add(op, operands, result, expr.at, callee=callee, dims=dims, prefix=shape)


def _instantiate(
    c: Checker, function: Function, instance: Instance | None, known: dict[str, Dim]
) -> dict[str, Dim]:
    """What each variable of the callee stands for in this call."""
    dims = dict(zip(instance.module.dims.values(), instance.arguments)) if instance else {}
    signature = [formal.type for formal in function.formals]
    in_leaves = leaf_dims(*signature)
    mentioned = types.variables(*signature, function.result or types.REAL) | in_leaves
    of_file = [v for v in mentioned if function.file.dims.get(types.name_of(v)) == v]
    unsolved = filter(types.is_flexible, mentioned)
    for name in (*function.dims.values(), *sorted(of_file, key=types.serial_of), *unsolved):
        dims[name] = known.get(name) or c.fresh_dim(types.name_of(name))
        if name in in_leaves:
            c.leaf_dims.append((dims[name], name))
    return dims


def _default(
    c: Checker,
    function: Function,
    formal: Formal,
    given: dict[int, Operand],
    dims: dict[str, Dim],
    at: Place,
) -> Operand:
    """A default that is no literal is typed here, with the names that the callee sees."""
    expr = formal.default
    assert expr is not None
    if formal.literal is not None:
        is_typed = formal.type in (*types.NUMBERS, types.BOOL) and c.bodies.is_typed(
            function, formal
        )
        return Operand(c.number(formal.literal, at, formal.type if is_typed else None), expr.at)
    if expr in c.defaults_in_progress:
        raise Fault("E2016", f"the default of `{formal.name}` needs itself", expr.at)
    names = {function.formals[n].name: argument.value for n, argument in given.items()}
    context = replace(c.context, scope=c.bodies.scope_of(function), names=names, renaming=dims)
    context.module = context.tree = None
    c.defaults_in_progress.add(expr)
    try:
        with c.within(context):
            return c.operand(expr)
    finally:
        c.defaults_in_progress.remove(expr)
