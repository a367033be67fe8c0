"""Describes formals and results for the signature."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from xdsl.ir import Attribute, SSAValue
from xdsl.utils.exceptions import PassFailedException

from presk.dialects.core.types import PREFIX, Axis, Tensor, TensorType, tensor_of
from presk.dialects.presk.declarations import ModuleDefinitionOp, ParamOp
from presk.dialects.presk.types import (
    Composition,
    Instance,
    NumberType,
    Stack,
    Tree,
    TreeType,
    TupleType,
)
from presk.dialects.syntax import span_of
from presk.passes.presk_to_core.dimensions import Frame, plain_name
from presk.passes.presk_to_core.numbers import Numbers
from presk.passes.presk_to_core.program import Program
from presk.passes.presk_to_core.values import Hyperparameter, Layers, Record, Value
from presk.support.diagnostics import error
from presk.support.dims import Dim
from presk.support.signature import NumberSpec, Spec, StackSpec, TensorSpec, TreeSpec, TupleSpec
from presk.support.spans import Span

MAX_TREE_NODES = 100_000
MAX_TREE_DEPTH = 200


def tensor_spec(name: str, tensor: Tensor) -> TensorSpec:
    axes = tuple((axis.name, axis.length) for axis in tensor.axes)
    return TensorSpec(name, tensor.kind, axes, tensor.bound)


def tensor_from(spec: TensorSpec) -> Tensor:
    return Tensor(spec.kind, tuple(Axis(*axis) for axis in spec.axes), spec.bound)


def parts(declared: Attribute) -> Iterator[Attribute]:
    """`declared`, or all that is in it if it is a tuple."""
    if isinstance(declared, TupleType):
        for item in declared.data:
            yield from parts(item)
    else:
        yield declared


def is_open(declared: Attribute) -> bool:
    return any(
        isinstance(part, TensorType) and PREFIX in part.data.axes for part in parts(declared)
    )


class Describer:
    """Makes the specs of types. A `dim` that a module's leaves name becomes one of the entry."""

    def __init__(self, program: Program, span: Span | None) -> None:
        self._program, self._span, self._nodes = program, span, 0

    def formal(self, name: str, declared: Attribute, frame: Frame) -> Spec:
        match declared:
            case TensorType(data=tensor):
                return tensor_spec(name, frame.tensor(tensor, self._span))
            case NumberType(data=kind):
                return NumberSpec(name, kind)
            case TupleType(data=items):
                described = (self.formal(f"{name}.{n}", t, frame) for n, t in enumerate(items))
                return TupleSpec(tuple(described))
            case TreeType(data=tree):
                return self.tree(name, tree, frame)
        message = f"no value can be made for `{name}` of `{frame.name}`"
        raise error("E7001", message, self._span, help="give the formal a type")

    def tree(
        self, name: str, tree: Tree, frame: Frame, stacks: tuple[Axis, ...] = (), depth: int = 0
    ) -> TreeSpec | StackSpec:
        self._nodes += 1
        if self._nodes > MAX_TREE_NODES or depth > MAX_TREE_DEPTH:
            limits = f"{MAX_TREE_NODES:,} modules, nested {MAX_TREE_DEPTH} deep"
            raise error("E7001", f"the parameter tree is past the limit of {limits}", self._span)
        match tree:
            case Stack(count, layer):
                if (layers := frame.length(count, self._span).constant) is None:
                    raise error(
                        "E5002",
                        f"the stack `{name}` has {count} layers, which is no constant",
                        self._span,
                    )
                stacks += (Axis(None, Dim.of(layers)),)
                return StackSpec(layers, self.tree(name, layer, frame, stacks, depth + 1))
            case Composition(members):
                return TreeSpec(
                    tuple(
                        (f"_{n}", self.tree(f"{name}._{n}", member, frame, stacks, depth + 1))
                        for n, member in enumerate(members)
                    )
                )
            case Instance():
                module = self._program.module(tree.module)
                inner = self._module_frame(module, tree, frame)
                fields: list[tuple[str, Spec]] = []
                for member in module.members:
                    path = f"{name}.{member.field.data}"
                    if isinstance(member, ParamOp):
                        spec = _leaf(path, member, inner, stacks)
                    else:
                        spec = self.tree(path, member.type.data, inner, stacks, depth + 1)
                    fields.append((member.field.data, spec))
                return TreeSpec(tuple(fields), module.header.data.name)

    def _module_frame(self, module: ModuleDefinitionOp, instance: Instance, outer: Frame) -> Frame:
        header = module.header.data
        if len(instance.arguments) != len(module.parameters):
            raise PassFailedException(f"`{header.name}` takes {len(module.parameters)} dimensions")
        dims = {p: outer.dim(a, self._span) for p, a in zip(module.parameters, instance.arguments)}
        for member in module.members:
            for dim in _dims_in(member.type.data):
                for name in dim.variables:
                    if name not in dims:
                        dims[name] = outer.entry.declare(plain_name(name))
        frame = Frame(outer.entry, header.name, dims)
        frame.require_declared(header.dims, span_of(module))
        return frame


def _leaf(path: str, param: ParamOp, frame: Frame, stacks: tuple[Axis, ...]) -> TensorSpec:
    tensor = frame.tensor(param.type.data, span_of(param))
    spec = tensor_spec(path, tensor.with_axes(stacks + tensor.axes))
    return replace(spec, initializer=param.initializer)


def _dims_in(shape: Tensor | Tree) -> tuple[Dim, ...]:
    match shape:
        case Tensor():
            return shape.lengths
        case Instance(_, arguments):
            return arguments
        case Stack(count, layer):
            return (count, *_dims_in(layer))
        case Composition(members):
            return tuple(dim for member in members for dim in _dims_in(member))


def result_spec(
    name: str, value: Value, declared: Attribute | None, frame: Frame, numbers: Numbers
) -> Spec:
    """The lengths are those of `value`; the axes are named as in `declared`, where it says."""
    match value:
        case SSAValue():
            tensor = tensor_of(value)
            if isinstance(declared, TensorType):
                axes = declared.data.axes
                named = frame.prefix + axes[1:] if PREFIX in axes else axes
                if len(named) == tensor.rank:
                    tensor = tensor.with_axes(map(Axis, (a.name for a in named), tensor.lengths))
            return tensor_spec(name, tensor)
        case Hyperparameter(kind):
            return NumberSpec(name, kind, step=numbers.step_of(value))
        case tuple():
            types = declared.data if isinstance(declared, TupleType) else (None,) * len(value)
            items = enumerate(zip(value, types))
            return TupleSpec(
                tuple(result_spec(f"{name}.{n}", v, t, frame, numbers) for n, (v, t) in items)
            )
        case Record(fields):
            described = (
                result_spec(f"{name}.{f}", v, None, frame, numbers) for f, v in fields.items()
            )
            return TreeSpec(tuple(zip(fields, described)), value.module)
        case Layers(count, layer):
            spec = result_spec(name, layer, None, frame, numbers)
            assert isinstance(spec, TreeSpec | StackSpec)
            return StackSpec(count, spec)
    raise error("E7001", f"`{frame.name}` returns a function, which is no value to compute")
