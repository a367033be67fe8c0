"""What a Presk value is while its function is inlined. Only the tensors reach Core."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xdsl.ir import Attribute, Block, SSAValue

from presk.support.hyperparameters import Number
from presk.support.spans import Origin

if TYPE_CHECKING:
    from presk.passes.presk_to_core.dimensions import Frame


@dataclass(frozen=True)
class Hyperparameter:
    """Known now as `value`, or computed before each run by the signature's `step`."""

    kind: str
    value: Number | None = None
    step: int | None = None


@dataclass(frozen=True)
class Record:
    """The tree of a module or a composition."""

    fields: dict[str, Value]
    module: str


@dataclass(frozen=True)
class Layers:
    """The tree of a stack. Each leaf of `layer` holds all layers, along its first axis."""

    count: int
    layer: Record | Layers


@dataclass(frozen=True, eq=False)
class Closure:
    body: Block
    frame: Frame
    scope: Scope


@dataclass(frozen=True)
class Derivative:
    """`grad(function)`, or the `vjp` or `jvp` of it, as `kind` says."""

    kind: str
    function: Value
    origin: Origin | None


Value = SSAValue | Hyperparameter | tuple["Value", ...] | Record | Layers | Closure | Derivative
Scope = ChainMap[SSAValue, Value]


def mapped(value: Value, change: Callable[[SSAValue], SSAValue]) -> Value:
    """`value` with each of its tensors changed, in the order of the leaves."""
    match value:
        case SSAValue():
            return change(value)
        case tuple():
            return tuple(mapped(item, change) for item in value)
        case Record(fields, module):
            return Record({name: mapped(field, change) for name, field in fields.items()}, module)
        case Layers(count, layer):
            return _layers(count, mapped(layer, change))
    return value


def tensors(value: Value) -> list[SSAValue]:
    found: list[SSAValue] = []
    mapped(value, lambda tensor: found.append(tensor) or tensor)
    return found


def with_tensors(value: Value, others: Iterable[SSAValue]) -> Value:
    remaining = iter(others)
    return mapped(value, lambda _: next(remaining))


def argument_like(body: Block, like: SSAValue, type: Attribute | None = None) -> SSAValue:
    """A new last argument of `body`, with the name of `like`, and by default its type."""
    argument = body.insert_arg(type or like.type, len(body.args))
    argument.name_hint = like.name_hint
    return argument


def field_of(tree: Value, name: str) -> Value:
    if isinstance(tree, Record):
        return tree.fields[name]
    assert isinstance(tree, Layers), tree
    field = field_of(tree.layer, name)
    return field if isinstance(field, SSAValue) else _layers(tree.count, field)


def _layers(count: int, layer: Value) -> Layers:
    assert isinstance(layer, Record | Layers), layer
    return Layers(count, layer)
