"""A checked program as a module of the Presk dialect."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import count
from typing import Any, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation, SSAValue

from presk.dialects.core import CORE
from presk.dialects.core import types as core
from presk.dialects.core.base import TensorOp, fresh_labels
from presk.dialects.core.structure import YieldOp
from presk.dialects.presk import declarations, expressions
from presk.dialects.presk import types as presk
from presk.frontend import types
from presk.frontend.foreign import FOREIGN_OPS
from presk.frontend.program import Body, Config, File, Function, Module, Program, Value, leaf_dims
from presk.frontend.types import Tensor, Tree, Type
from presk.support.dims import Dim
from presk.support.signature import Initializer
from presk.support.spans import Origin

K = TypeVar("K")

_TENSOR_OPS = {
    op.name.removeprefix("core."): op for op in CORE.operations if issubclass(op, TensorOp)
}
_LOOPS = {
    "scan": expressions.ScanOp,
    "scan_back": expressions.ScanBackOp,
    "loop": expressions.LoopOp,
}
_HINT = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z][A-Za-z0-9]*)*")


def emit_module(program: Program) -> ModuleOp:
    emitter = _Emitter(program)
    ops: list[Operation] = [emitter.module(module) for module in program.modules]
    ops += [emitter.function(f, f.body) for f in program.functions if f.body]
    ops += [emitter.config(config) for config in program.main.configs]
    return ModuleOp(ops)


def _unique(names: Iterable[tuple[K, str]], mark: str) -> dict[K, str]:
    """Each key's name; a repeated one gets `mark` and a number."""
    given: dict[str, K] = {}
    for key, name in names:
        numbered = (f"{name}{mark}{n}" for n in count(1))
        given[next(x for x in numbered if x not in given) if name in given else name] = key
    return {key: name for name, key in given.items()}


class _Emitter:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.scopes = dict.fromkeys(program.main.imports.values(), "imported")
        self.scopes[program.main] = "main"
        files = program.files[::-1]
        functions = [f for file in files for f in file.all_functions()] + program.variants
        self.symbols: dict[Module | Function, str] = {
            **_unique(((m, m.name) for file in files for m in file.modules.values()), "#"),
            **_unique(((f, f.name) for f in functions), "#"),
        }
        stems = (os.path.basename(file.path).partition(".")[0] or "file" for file in files)
        self.qualified = {
            variable: f"{stem}.{name}"
            for file, stem in _unique(zip(files, stems), "_").items()
            for name, variable in file.dims.items()
        }
        self.declared_dims = cache(self._declared_dims)

    def _declared_dims(self, owner: Module | Function) -> dict[str, str]:
        """The name of each variable that the header always has, in the header's order."""
        module = owner.module if isinstance(owner, Function) else None
        own = [*(module.dims.values() if module else ()), *owner.dims.values()]
        names = _unique(((variable, types.name_of(variable)) for variable in own), "_")
        taken = set(names.values())
        return names | {v: name for name, v in owner.file.dims.items() if name not in taken}

    def header(
        self, owner: Module | Function, file: File, speller: _Speller
    ) -> declarations.Header:
        dims: list[tuple[str, Dim | None]] = []
        # Spelling a bound may add a variable to the list.
        for variable in speller.listed:
            bound = self.program.bounds.get(variable)
            dims.append((speller.names[variable], None if bound is None else speller.dim(bound)))
        is_variant = isinstance(owner, Function) and owner.original is not None
        scope = "indirect" if is_variant else self.scopes.get(file, "indirect")
        return declarations.Header(self.symbols[owner], scope, tuple(dims))

    def module(self, module: Module) -> Operation:
        speller = _Speller(self, module, module.leaf_dims)
        members: list[declarations.ParamOp | declarations.UseOp] = []
        for name, param in module.params.items():
            origin = Origin(f"{module.name}.{name}", param.at.span)
            initializer = Initializer(param.initializer, param.std)
            members.append(
                declarations.ParamOp(name, speller.tensor(param.type), initializer, origin)
            )
        for name, use in module.uses.items():
            origin = Origin(f"{module.name}.{name}", use.at.span)
            members.append(declarations.UseOp(name, speller.tree(use.tree), origin))
        header = self.header(module, module.file, speller)
        origin = Origin(module.name, module.syntax.name.at.span)
        return declarations.ModuleDefinitionOp(header, len(module.dims), members, origin)

    def function(self, function: Function, body: Body) -> Operation:
        signature = [formal.type for formal in function.formals]
        mentioned = types.variables(*signature, function.result or types.REAL)
        speller = _Speller(self, function, mentioned | leaf_dims(*signature))
        values: dict[Value, SSAValue] = {}
        block = speller.block(body, values)
        named = zip((formal.name for formal in function.formals), body.parameters)
        for name, value in (*named, *function.bindings):
            if value in values and values[value].name_hint is None and _HINT.fullmatch(name):
                values[value].name_hint = name
        formals = [(f.name, f.literal) for f in function.formals if not isinstance(f.type, Tree)]
        origin = Origin(function.name, function.syntax.name.at.span)
        header = self.header(function, function.file, speller)
        return declarations.FunctionDefinitionOp(header, formals, block, origin)

    def config(self, config: Config) -> Operation:
        fields = {
            name: self.symbols[value] if isinstance(value, Module | Function) else value
            for name, value in config.fields.items()
        }
        origin = Origin(f"{config.kind} {config.title}", config.at.span)
        return declarations.ConfigOp(config.kind, config.title, fields, origin)


class _Speller:
    """Emits the types and bodies of one definition, and lists the dimensions that they name."""

    def __init__(self, emitter: _Emitter, owner: Module | Function, more: Iterable[str]) -> None:
        self.emitter = emitter
        self.names = dict(emitter.declared_dims(owner))
        self.listed = list(self.names)
        self.type = cache(self._type)
        for variable in more:
            self.name(variable)

    def name(self, variable: str) -> str:
        if variable not in self.names:
            if types.is_flexible(variable):
                return variable
            self.names[variable] = self.emitter.qualified[variable]
            self.listed.append(variable)
        return self.names[variable]

    def dim(self, dim: Dim) -> Dim:
        return Dim.from_terms(((self.name(v), c) for v, c in dim.terms), dim.offset)

    def tensor(self, tensor: Tensor) -> core.Tensor:
        axes = [core.Axis(axis.name, self.dim(axis.length)) for axis in tensor.axes]
        prefix = [core.PREFIX] if tensor.prefix else []
        return core.Tensor(tensor.kind, (*prefix, *axes), self.dim(tensor.bound))

    def tree(self, tree: Tree) -> presk.Tree:
        match tree:
            case types.Instance(module, arguments):
                return presk.Instance(self.emitter.symbols[module], tuple(map(self.dim, arguments)))
            case types.Stack(layers, layer):
                return presk.Stack(self.dim(layers), self.tree(layer))
            case types.Composition(parts):
                return presk.Composition(tuple([self.tree(part) for part in parts]))

    def _type(self, type: Type) -> Attribute:
        match type:
            case Tensor():
                return self.tensor(type).type
            case types.Scalar("key"):
                return core.Tensor("key").type
            case types.Scalar(kind) if kind != "axis":
                return presk.NumberType(kind)
            case types.Tuple(items):
                return presk.TupleType(tuple([self.type(item) for item in items]))
            case types.Closure():
                return presk.ClosureType(tuple([self.type(part) for part in types.children(type)]))
            case types.Params(tree):
                return presk.TreeType(self.tree(tree))
        return presk.UnknownType(())

    def block(self, body: Body, values: dict[Value, SSAValue]) -> Block:
        parameters = [p for p in body.parameters if not isinstance(p.type, Tree)]
        block = Block(arg_types=[self.type(parameter.type) for parameter in parameters])
        values.update(zip(parameters, block.args))
        for value in body.values:
            block.add_op(op := self.operation(value, values))
            values[value] = op.results[0]
        block.add_op(YieldOp(values[body.result]))
        return block

    def operation(self, value: Value, values: dict[Value, SSAValue]) -> Operation:
        inputs = [values[v] for v in value.operands if not isinstance(v.type, Tree)]
        origin = Origin(value.site, value.at.span)
        details = value.details
        result = self.type(value.type)
        if value.subscripts is not None:
            assert isinstance(result, core.TensorType)
            parameters = {k: self.dim(p) if isinstance(p, Dim) else p for k, p in details.items()}
            subscripts = with_solved_prefix(value.subscripts, value)
            kind = _TENSOR_OPS.get(value.op) or FOREIGN_OPS[value.op]
            return kind(inputs, subscripts, result.data, origin, **parameters)
        match value.op:
            case "call" | "stack_call":
                kind = expressions.CallOp if value.op == "call" else expressions.StackCallOp
                return kind(*self._callee(details), inputs, result, origin)
            case "literal":
                return expressions.LiteralOp(details["value"], str(value.type), origin)
            case "arithmetic":
                return expressions.ArithmeticOp(
                    details["operation"], inputs, str(value.type), origin
                )
            case "field":
                return expressions.FieldOp(inputs[0], details["field"], result, origin)
            case "project":
                return expressions.ProjectOp(inputs[0], details["index"], origin)
            case "tuple":
                return expressions.TupleOp(inputs, origin)
            case "lambda":
                return expressions.LambdaOp(self.block(details["body"], values), origin)
            case "apply":
                return expressions.ApplyOp(inputs[0], inputs[1:], result, origin)
            case "grad":
                return expressions.GradOp(inputs[0], origin)
            case "vjp" | "jvp":
                kind = expressions.VjpOp if value.op == "vjp" else expressions.JvpOp
                return kind(inputs[0], result, origin)
            case "scan" | "scan_back" | "loop":
                return _LOOPS[value.op](details["axis"], inputs, result, origin)
            case "inject":
                return expressions.InjectOp(inputs[0], origin)
        rate, key, x = inputs
        return expressions.DropoutOp(rate, key, x, origin)

    def _callee(self, call: Mapping[str, Any]) -> tuple[str, dict[str, Dim], tuple[core.Axis, ...]]:
        names = self.emitter.declared_dims(call["callee"])
        dims = {
            names.get(variable) or self.emitter.qualified[variable]: self.dim(dim)
            for variable, dim in call["dims"].items()
            if not any(map(types.is_flexible, (variable, *dim.variables)))
        }
        return self.emitter.symbols[call["callee"]], dims, self.tensor(call["prefix"]).axes


def with_solved_prefix(subscripts: str, value: Value) -> str:
    """Gives labels to the axes that a prefix turned out to hold after the op was typed."""
    inputs, _, output = subscripts.partition("->")
    for labels, operand in (*zip(inputs.split(","), value.operands), (output, value)):
        if labels.startswith(".") and isinstance(tensor := operand.type, Tensor):
            fresh = fresh_labels(subscripts)
            found = "".join(next(fresh) for _ in range(len(tensor.axes) - len(labels) + 1))
            return subscripts.replace(".", "." * (tensor.prefix is not None) + found)
    return subscripts
