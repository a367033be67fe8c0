"""Each source file as a Python file: its constants, its modules as classes, its functions."""

from __future__ import annotations

from dataclasses import dataclass

from presk.frontend import graphs, types
from presk.frontend import syntax as ast
from presk.frontend.program import File, Function, Module, Param, Program
from presk.frontend.scope import Scope
from presk.frontend.types import Composition, Instance, Stack, Tree
from presk.support.dims import Dim
from presk.targets.torch import helpers, trees
from presk.targets.torch.code import Code, binary, call, comment, indented, listed, number
from presk.targets.torch.context import Interface, Unit
from presk.targets.torch.functions import print_function
from presk.targets.torch.names import RESERVED, Names, Namespace
from presk.targets.torch.spelling import Speller, written_dimensions

_HEADER = '''"""A Presk source file, exported to PyTorch by `presk export`.

Arithmetic runs in the dtype of the tensors. A parameter tree is a flat dict by state-dict key.
To change a constant, export again with `--const`: some lengths are written out as numbers.
"""'''
_STANDARD = ("collections", "functools", "math")
_CLAUSES = ("parallel", "precision")


@dataclass(frozen=True)
class Style:
    checks_shapes: bool = False
    unrolls: bool = False


class Sources:
    """The Python form of a program. `greedy` is a function to print again without `sample`."""

    def __init__(self, program: Program, style: Style, greedy: Function | None = None) -> None:
        self.program, self.names = program, Names(program, greedy)
        self.interfaces: dict[Function, Interface] = {}
        self._units = {
            file: Unit(
                program, self.names, file, self.interfaces, style.checks_shapes, style.unrolls
            )
            for file in program.files
        }
        self._printed: dict[Function, list[list[str]]] = {}
        self._print_functions()
        self.greedy: Interface | None = None
        if greedy is not None:
            printed = print_function(self._units[greedy.file], greedy, self.names.greedy, True)
            self._printed[greedy].append(printed.lines)
            self.greedy = printed.interface

    def _print_functions(self) -> None:
        """Callees first, since a call passes what its callee turns out to need."""
        typed = [function for function in self.program.functions if function.body]
        alike: dict[tuple[Function, tuple[str, ...]], Interface] = {}
        for (function,) in graphs.components(typed, _callees):
            original = function.original or function
            is_first = original.body is None and original not in self._printed
            name = self.names.of[original if is_first else function]
            printed = print_function(self._units[function.file], function, name)
            keywords = printed.interface.keywords
            key = original, (*printed.essence, *keywords)
            if key not in alike:
                self._printed.setdefault(original, []).append(printed.lines)
            elif function is original:
                self._printed[original].insert(0, printed.lines)
                alike[key] = printed.interface
            self.interfaces[function] = alike.setdefault(key, printed.interface)

    def texts(self) -> dict[str, str]:
        """By file name, the main file first."""
        return {f"{stem}.py": self._text(file) for file, stem in self.names.stems.items()}

    def _text(self, file: File) -> str:
        unit = self._units[file]
        parts = ["\n".join(lines)] if (lines := _declarations(unit)) else []
        for declaration in file.declarations:
            if isinstance(declaration, ast.Module):
                parts.append("\n".join(self._class(unit, file.modules[declaration.name.text])))
            elif isinstance(declaration, ast.Function):
                parts += map("\n".join, self._function(file.functions[declaration.name.text]))
        parts += ["\n".join(lines)] if (lines := _clauses(file)) else []
        carried, reads = helpers.definitions(unit.reads)
        return "\n\n\n".join([self._imports(file, reads), *parts, *carried]) + "\n"

    def _imports(self, file: File, reads: set[str]) -> str:
        stems, aliases = self.names.stems, self.names.aliases
        standard = [f"import {name}" for name in _STANDARD if name in reads]
        torch = ["import torch", "import torch.nn as nn"]
        torch += ["import torch.nn.functional as F"] * (self.names.functional == "F" in reads)
        own = [f"import {stems[f]} as {alias}" for f, alias in aliases.items() if alias in reads]
        own += [f"from {stems[f]} import *" for f in dict.fromkeys(file.imports.values())]
        return "\n\n".join([_HEADER, *("\n".join(g) for g in (standard, torch, own) if g)])

    def _function(self, function: Function) -> list[list[str]]:
        remark = f"`{function.name}` is left out: no call gives types to its formals."
        return self._printed.get(function, [[comment(remark)]])

    def _class(self, unit: Unit, module: Module) -> list[str]:
        lines = _Constructor(unit, module).lines()
        for function in module.functions.values():
            lines += [line for each in self._function(function) for line in ("", *each)]
        return [f"class {self.names.of[module]}(nn.Module):", *indented(lines)]


def _callees(function: Function) -> list[Function]:
    assert function.body is not None
    return [value.details["callee"] for value in function.body.walk() if "callee" in value.details]


def _declarations(unit: Unit) -> list[str]:
    """Constants and assertions, with dimensions and aliases as comments."""
    file, lines, assertions = unit.file, list[str](), list[str]()
    speller = Speller(Scope(unit.program, file), Code, unit.constant)
    for declaration in file.declarations:
        if isinstance(declaration, ast.Const):
            name, value = declaration.name.text, file.constants[declaration.name.text]
            is_derived = isinstance(value, int) and speller.value(declaration.value) == Dim.of(
                value
            )
            code = speller.spelled(declaration.value) if is_derived else number(value)
            lines.append(f"{unit.names.of[file, name]} = {code}")
        elif isinstance(declaration, ast.Dimension | ast.Alias):
            lines.append(comment(declaration.at.text))
        elif isinstance(declaration, ast.Assertion):
            code = _condition(declaration.condition, speller)
            assertions.append(f"assert {code}" if code else comment(declaration.at.text))
    return lines + assertions


def _condition(expr: ast.Expr, speller: Speller) -> Code | None:
    """None if it speaks of dimensions, which have no value yet."""
    if (value := speller.value(expr)) is not None:
        return None if value.terms else speller.spelled(expr)
    if not isinstance(expr, ast.Chain) or expr.rest[-1][0].text in ("+", "-", "*", "/"):
        return None
    *before, (operator, last) = expr.rest
    first = ast.Chain(expr.at, expr.first, before) if before else expr.first
    left, right = _condition(first, speller), _condition(last, speller)
    return binary(left, operator.text, right) if left and right else None


def _clauses(file: File) -> list[str]:
    return [
        comment(f"{config.kind} {config.title}: {name} = {config.fields[name]}")
        for config in file.configs
        for name in _CLAUSES
        if name in config.fields
    ]


class _Constructor:
    def __init__(self, unit: Unit, module: Module) -> None:
        self._unit, self._module = unit, module
        # Any global may be read here, but a type parameter hides the constant of its name.
        classes = (unit.names.of[used] for used in module.used_modules())
        space = Namespace(RESERVED, classes, unit.names.aliases.values())
        self._arguments: list[str] = []
        self._variables: dict[str, Code] = {}
        for variables in trees.constructor_dims(module):
            self._arguments.append(space.claim(types.name_of(variables[0])))
            self._variables |= dict.fromkeys(variables, Code(self._arguments[-1]))
        scope = Scope(unit.program, module.file, module.dims)
        self._speller = Speller(scope, self._variables.__getitem__, self._constant)
        self._written = {
            name.text: member.type if isinstance(member, ast.Param) else member.module
            for member in module.syntax.members
            if not isinstance(member, ast.Function)
            for name in member.names
        }

    def _constant(self, file: File, name: str) -> Code:
        code = self._unit.constant(file, name)
        return number(file.constants[name]) if code.text in self._arguments else code

    def lines(self) -> list[str]:
        module, names = self._module, self._unit.names
        body = ["super().__init__()"]
        body += [f"self.{names.of[v]} = {self._variables[v]}" for v in module.dims.values()]
        for name, member in (*module.params.items(), *module.uses.items()):
            written = written_dimensions(self._written[name], module.file)
            if isinstance(member, Param):
                code = call("nn.Parameter", self._initial(member, written))
            else:
                code = self._tree(member.tree, written)
            body.append(f"self.{names.field(name)} = {code}")
        return [f"def __init__({listed(['self', *self._arguments])}):", *indented(body)]

    def _initial(self, param: Param, written: list[ast.Expr]) -> Code:
        lengths = [self._speller.dimension(axis.length, written) for axis in param.type.axes]
        if param.initializer == "xavier_uniform":
            return call(self._unit.read("_xavier_uniform"), *lengths)
        if param.initializer == "normal":
            return call("torch.empty", *lengths or ["()"]).then(f".normal_(std={param.std!r})")
        return call(f"torch.{param.initializer}", *lengths or ["()"])

    def _tree(self, tree: Tree, written: list[ast.Expr]) -> Code:
        match tree:
            case Stack(count, layer):
                layers = self._speller.dimension(count, written)
                return Code(f"nn.ModuleList({self._tree(layer, written)} for _ in range({layers}))")
            case Composition(parts):
                named = (f"_{n}={self._tree(part, written)}" for n, part in enumerate(parts))
                return call(
                    "nn.Sequential", call(self._unit.read("collections.OrderedDict"), *named)
                )
            case Instance(module, arguments):
                dims = [self._speller.dimension(dim, written) for dim in arguments]
                dims += [
                    self._variables[v] for v, *_ in trees.constructor_dims(module)[len(dims) :]
                ]
                return call(self._unit.reference(module), *dims)
