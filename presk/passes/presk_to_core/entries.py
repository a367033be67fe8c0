"""Finds what an entry's name means, and builds its Core function and its signature."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdsl.ir import Attribute, Block, Operation, SSAValue

from presk.dialects.core.builder import Builder
from presk.dialects.core.draws import SampleOp
from presk.dialects.core.reductions import ArgmaxOp
from presk.dialects.core.structure import Argument, FunctionOp, Interface, YieldOp, yielded
from presk.dialects.core.types import Axis, KeyType, tensor_of
from presk.dialects.core.views import SliceOp
from presk.dialects.presk.declarations import ConfigOp, FunctionDefinitionOp, ModuleDefinitionOp
from presk.dialects.presk.types import Instance, TreeType
from presk.dialects.syntax import DimAttr, origin_of, span_of
from presk.passes.presk_to_core.dimensions import Declarations, Dimensions, Frame, plain_name
from presk.passes.presk_to_core.groups import mark_interior_ops
from presk.passes.presk_to_core.inline import Inliner, Mode
from presk.passes.presk_to_core.numbers import Numbers
from presk.passes.presk_to_core.optimizer import AdamW
from presk.passes.presk_to_core.program import Program
from presk.passes.presk_to_core.specs import (
    Describer,
    is_open,
    parts,
    result_spec,
    tensor_from,
    tensor_spec,
)
from presk.passes.presk_to_core.tensors import MAX_AXES
from presk.passes.presk_to_core.values import Layers, Record, Value, tensors
from presk.support.diagnostics import PreskError, UsageError, error
from presk.support.dims import Dim
from presk.support.signature import (
    SERVED_ENTRY,
    TRAINED_ENTRY,
    Formal,
    NumberSpec,
    Signature,
    Spec,
    StackSpec,
    TensorSpec,
    TreeSpec,
    TupleSpec,
    leaves,
)
from presk.support.wording import counted, did_you_mean

Lowered = tuple[FunctionOp | None, Signature]

_ENTRY = re.compile(r"\s*([^\s.{}]+)\s*(?:\{([^{}]*)\}\s*)?(?:\.\s*([^\s.{}]+)\s*)?")
_OPTIMIZER_ENTRIES = ("init", "lr", "step")
_SHOWN_NAMES = 12


@dataclass(frozen=True)
class Request:
    dims: Mapping[str, int]
    prefix_rank: int | None
    mode: Mode
    ignores_unknown: bool = False
    """Whether a name in `dims` may be meant for another entry."""

    def for_any_entry(self) -> Request:
        rank = 1 if self.prefix_rank is None else self.prefix_rank
        return replace(self, prefix_rank=rank, ignores_unknown=True)


def lower_entry(program: Program, entry: str, request: Request) -> Lowered:
    if entry == SERVED_ENTRY:
        return lower_function(program, _generation_function(program), request)
    if entry == TRAINED_ENTRY:
        return lower_function(program, objective_of(program), request)
    if not (found := _ENTRY.fullmatch(unicodedata.normalize("NFC", entry))):
        raise _unknown(program, entry)
    owner, arguments, member = found.groups()
    if member is None:
        if arguments is None and (function := program.function_named(owner)):
            return lower_function(program, function, request)
    elif module := program.module_named(owner):
        function = program.function_named(f"{owner}.{member}")
        if function or member == "init":
            values = _module_arguments(module, arguments, member)
            if function:
                return lower_function(program, function, request, values)
            return _lower_initializer(program, module, request, values)
    if arguments is None and member in _OPTIMIZER_ENTRIES:
        for config in program.configs("optimizer"):
            if config.title.data == owner:
                return _lower_optimizer(program, config, member, request)
    raise _unknown(program, entry)


def _generation_function(program: Program) -> FunctionDefinitionOp:
    if not (blocks := program.configs("inference")):
        raise UsageError("the program has no `inference serve` block")
    if "generate" not in blocks[0].fields:
        form = "(θ : params M, ctx : idx[V][batch: B, seq: T]) -> idx[V][batch: B]"
        message = "no function of the file can generate tokens"
        raise error("E7001", message, span_of(blocks[0]), help=f"write one of the form {form}")
    return _with_literal_defaults(program.function(blocks[0].fields["generate"]))


def objective_of(program: Program) -> FunctionDefinitionOp:
    if not (runs := program.configs("training")):
        raise UsageError("the program has no `training run` block")
    return _with_literal_defaults(program.function(runs[0].fields["objective"]))


def _with_literal_defaults(function: FunctionDefinitionOp) -> FunctionDefinitionOp:
    """A block gives only the tree, a key and the input. Other defaults are computed by calls."""
    has_key = any(isinstance(each, KeyType) for each in function.block.arg_types[1:2])
    for formal, default in function.formals[2 + has_key :]:
        if default is None:
            message = f"the default of `{formal}` in `{function.header.data.name}` is computed"
            advice = "a block's function takes only a literal or a constant as a default"
            raise error("E7001", message, span_of(function), help=advice)
    return function


def _unknown(program: Program, entry: str) -> PreskError:
    names = [function.header.data.name for function in program.functions("main", "imported")]
    if not (advice := did_you_mean(re.sub(r"\{.*\}", "", entry), names)):
        listed = ", ".join(names[:_SHOWN_NAMES]) + ", …" * (len(names) > _SHOWN_NAMES)
        advice = f"the functions are {listed}" if names else "the file has no functions"
    return error("E7001", f"there is no entry `{entry}`", help=advice)


def _module_arguments(module: ModuleDefinitionOp, text: str | None, member: str) -> dict[str, int]:
    name, parameters = module.header.data.name, module.parameters
    items = [item.strip() for item in (text or "").split(",")]
    items = items if items[-1] else items[:-1]
    if len(items) != len(parameters) or not all(re.fullmatch("[0-9]{1,19}", i) for i in items):
        count = counted(len(parameters), "natural number")
        message = f"the module `{name}` takes {count} as arguments"
        raise error("E7001", message, help=f"write `{_spelled(name, parameters, member)}`")
    return dict(zip(parameters, map(int, items)))


def _spelled(module: str, arguments: Sequence[object], member: str) -> str:
    return module + (f"{{{', '.join(map(str, arguments))}}}" if arguments else "") + f".{member}"


class Entry:
    """Collects the dimensions, arguments and hyperparameters of one entry."""

    def __init__(
        self,
        program: Program,
        name: str,
        declaration: Operation,
        declared: Declarations,
        request: Request,
        module_arguments: Mapping[str, int],
    ) -> None:
        self._program, self._request, self._origin = program, request, origin_of(declaration)
        self._span, self._arguments = span_of(declaration), list[Argument]()
        self.block, self.dimensions = Block(), Dimensions(request.dims)
        self.numbers, self.describe = Numbers(self.block), Describer(program, self._span)
        self.frame = Frame(self.dimensions, name, {})
        for dim, value in module_arguments.items():
            self.dimensions.declare(dim, "module", value)
        for dim, _ in (declared := list(declared)):
            self.frame.dims[dim] = self.dimensions.declare(plain_name(dim))
        for dim, bound in declared:
            own = self.dimensions.declared[plain_name(dim)]
            if bound is not None and own.bound is None:
                self.dimensions.declared[own.name] = replace(own, bound=self.frame.resolve(bound))
        self.frame.require_declared(declared, self._span)

    def bind_prefix(self, has_prefix: bool) -> None:
        """Once all dimensions are declared, the other given names are the axes of `...`."""
        names = [] if self._request.ignores_unknown else self.dimensions.unknown()
        entry, rank = self.frame.name, self._request.prefix_rank
        if not has_prefix:
            if names:
                known = ", ".join(self.dimensions.declared)
                advice = f"its dimensions are {known}" if known else "it has no dimensions"
                raise error("E7001", f"`{entry}` has no dimension `{names[0]}`", help=advice)
            return
        if not names and rank is None:
            advice = "name them and give their lengths, as in --dim batch=4"
            raise error(
                "E7001", f"the axes of `...` in `{entry}` are unknown", self._span, help=advice
            )
        if max(len(names), rank or 0) > MAX_AXES:
            raise error("E7001", f"`...` has more than the limit of {MAX_AXES} axes")
        axes = [Axis(name, self.dimensions.declare(name, "prefix")) for name in names]
        for n in range(len(names), rank or 0):
            axes.append(Axis(None, self.dimensions.declare(f"$prefix{n}", "prefix")))
        self.frame.prefix = tuple(axes)

    def argument(self, spec: Spec, role: str = "input") -> Any:
        match spec:
            case TensorSpec():
                self._require_an_index(spec)
                self._arguments.append(Argument(spec.name, role))
                value = self.block.insert_arg(tensor_from(spec).type, len(self.block.args))
                if re.fullmatch("[A-Za-z][A-Za-z0-9_]*", hint := spec.name.rpartition(".")[2]):
                    value.name_hint = hint
                return value
            case NumberSpec(name, kind):
                return self.numbers.formal(name, kind)
            case TupleSpec(items):
                return tuple(self.argument(item, role) for item in items)
            case TreeSpec(fields, module):
                return Record({n: self.argument(field, "parameter") for n, field in fields}, module)
            case StackSpec(count, layer):
                return Layers(count, self.argument(layer))

    def _require_an_index(self, spec: TensorSpec) -> None:
        if spec.kind == "idx" and all(length.constant for _, length in spec.axes):
            message = f"`{spec.name}` has no value: no index lies below a bound of 0"
            self.dimensions.require(spec.bound - 1, "E7003", message, self._span)

    def finish(
        self, kind: str, formals: Sequence[Formal], result: Value, declared: Attribute | None = None
    ) -> Lowered:
        spec = result_spec("result", result, declared, self.frame, self.numbers)
        results = tensors(result)
        if self._request.mode.scores:
            scores = _scores(results)
            spec = TupleSpec((spec, *(tensor_spec(n, tensor_of(v)) for n, v in scores.items())))
            results += scores.values()
        self.block.add_op(YieldOp(*results))
        used = _dims_used(self.block) if self._has_run_time_dims() else set[str]()
        signature = self.signature(kind, formals, spec, used)
        numbers = (Argument(name, "number") for name, _ in signature.injections)
        arguments = (*self._arguments, *numbers)
        dims = tuple((name, self.dimensions.bound(name, used)) for name in signature.run_time_dims)
        interface = Interface(arguments, dims)
        return FunctionOp(self.frame.name, interface, self.block, self._origin), signature

    def _has_run_time_dims(self) -> bool:
        return any(dimension.value is None for dimension in self.dimensions.declared.values())

    def signature(
        self, kind: str, formals: Sequence[Formal], result: Spec, used: set[str]
    ) -> Signature:
        return Signature(
            self.frame.name,
            tuple(formals),
            result,
            self.dimensions.finish(used),
            kind,
            self.dimensions.conditions(),
            tuple(self.numbers.steps),
            self.numbers.injections,
            self._program.serving,
            self._program.training,
        )


def _scores(results: Sequence[SSAValue]) -> dict[str, SSAValue]:
    """What a result of indices was chosen by: `logits` if it is itself their `sample`."""
    for result in results:
        op = result.owner
        while isinstance(op, SliceOp):
            op = op.operands[0].owner
        if isinstance(op, SampleOp | ArgmaxOp):
            is_drawn = isinstance(result.owner, SampleOp)
            return {"logits" if is_drawn else "scores": op.operands[-1]}
    return {}


def _dims_used(block: Block) -> set[str]:
    ops = list(block.walk())
    shapes = {tensor_of(v) for v in (*block.args, *(r for op in ops for r in op.results))}
    dims = [dim for tensor in shapes for dim in (*tensor.lengths, tensor.bound)]
    dims += [p.data for op in ops for p in op.properties.values() if isinstance(p, DimAttr)]
    return {name for dim in dims for name in dim.variables}


def lower_function(
    program: Program,
    function: FunctionDefinitionOp,
    request: Request,
    module_arguments: Mapping[str, int] | None = None,
) -> Lowered:
    header = function.header.data
    module, _, member = header.name.rpartition(".")
    name = (
        _spelled(module, list(module_arguments.values()), member)
        if module_arguments
        else header.name
    )
    entry, formals = open_entry(program, name, function, request, module_arguments)
    arguments = [entry.argument(formal.spec) for formal in formals]
    inliner = Inliner(program, entry.frame, entry.numbers, request.mode)
    result = inliner.run(function, arguments, entry.block)
    return entry.finish("function", formals, result, yielded(function.block)[0].type)


def open_entry(
    program: Program,
    name: str,
    function: FunctionDefinitionOp,
    request: Request,
    module_arguments: Mapping[str, int] | None = None,
) -> tuple[Entry, list[Formal]]:
    """An entry with the dimensions of `function` and no arguments yet, and that one's formals."""
    header, types = function.header.data, function.block.arg_types
    entry = Entry(program, name, function, header.dims, request, module_arguments or {})
    # The leaves of a tree may name dimensions, which then are not axes of `...`.
    for part in (part for declared in types for part in parts(declared)):
        if isinstance(part, TreeType):
            Describer(program, span_of(function)).tree("θ", part.data, entry.frame)
    result_type = yielded(function.block)[0].type
    entry.bind_prefix(any(map(is_open, (*types, result_type))))
    formals = []
    for (formal, default), declared in zip(function.formals, types):
        spec = entry.describe.formal(formal, declared, entry.frame)
        formals.append(
            Formal(formal, replace(spec, default=default) if isinstance(spec, NumberSpec) else spec)
        )
    return entry, formals


def _lower_initializer(
    program: Program, module: ModuleDefinitionOp, request: Request, arguments: Mapping[str, int]
) -> Lowered:
    header = module.header.data
    name = _spelled(header.name, list(arguments.values()), "init")
    entry = Entry(program, name, module, header.dims, request, arguments)
    instance = Instance(header.symbol, tuple(map(Dim.of, arguments.values())))
    tree = entry.describe.tree("result", instance, entry.frame)
    entry.bind_prefix(False)
    used = {name for leaf in leaves(tree) for _, length in leaf.axes for name in length.variables}
    return None, entry.signature(
        "initializer", [Formal("key", TensorSpec("key", "key"))], tree, used
    )


def _lower_optimizer(program: Program, config: ConfigOp, member: str, request: Request) -> Lowered:
    title = config.title.data
    runs = [run for run in program.configs("training") if run.fields["optimizer"] == title]
    if not runs:
        message = f"`{title}.{member}` needs a `training run` that names the optimizer and a model"
        raise error("E7001", message, span_of(config))
    module, name = program.module(runs[0].fields["model"]), f"{title}.{member}"
    entry = Entry(program, name, config, module.header.data.dims, request, {})

    def tree(root: str) -> Spec:
        return entry.describe.tree(root, Instance(module.header.data.symbol), entry.frame)

    specs = {"θ": tree("θ"), "s": TupleSpec((tree("s.0"), tree("s.1"))), "g": tree("g")}
    specs |= {"t": NumberSpec("t", "nat", 3), "total": NumberSpec("total", "nat", 10)}
    entry.bind_prefix(False)
    taken = {"init": ["θ"], "lr": ["t", "total"], "step": list(specs)}[member]
    formals = [Formal(formal, specs[formal]) for formal in taken]
    arguments = [entry.argument(formal.spec) for formal in formals]
    if member != "init":
        arguments[-2:] = [entry.numbers.real(n, Builder(entry.block)) for n in arguments[-2:]]
    optimizer = AdamW(config.fields, origin_of(config), name, entry.block)
    result = getattr(optimizer, member)(*arguments)
    mark_interior_ops(entry.block, tensors(result))
    return entry.finish("optimizer", formals, result)
