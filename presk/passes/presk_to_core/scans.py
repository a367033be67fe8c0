"""Makes a fold of a `scan` or a `loop`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import cast

from xdsl.ir import Attribute, Block, SSAValue

from presk.dialects.core.builder import Builder
from presk.dialects.core.structure import FoldOp, YieldOp, layer_of
from presk.dialects.core.types import RealType, tensor_of
from presk.dialects.presk.expressions import LoopOp, RepeatingOp, ScanBackOp
from presk.dialects.presk.types import ClosureType, TupleType
from presk.passes.core.rewriting import move_axis
from presk.passes.presk_to_core.dimensions import Dimensions
from presk.passes.presk_to_core.specs import parts
from presk.passes.presk_to_core.tensors import fitted
from presk.passes.presk_to_core.values import Value, mapped, tensors, with_tensors


def _flat(value: Value) -> list[Value]:
    return [part for item in value for part in _flat(item)] if isinstance(value, tuple) else [value]


def _places(declared: Attribute, values: Sequence[SSAValue], axis: str) -> list[int]:
    """Where each tensor has the axis. Names count as declared, and from the end: past any `...`."""
    shapes = ([a.name for a in cast(RealType, part).data.axes] for part in parts(declared))
    return [
        tensor_of(value).rank - len(names) + names.index(axis)
        for names, value in zip(shapes, values)
    ]


def lower_scan(
    op: RepeatingOp,
    start: Value,
    sequence: Value,
    apply: Callable[[Sequence[Value], Builder], Value],
    entry: Dimensions,
    build: Builder,
) -> Value:
    body, initial, given, axis = Block(), tensors(start), tensors(sequence), op.axis.data
    inside = Builder(body, build.origin)
    places = _places(op.operands[2].type, given, axis)
    stacked = [move_axis(build, value, place, 0) for value, place in zip(given, places)]
    along = tensor_of(stacked[0]).axes[0]
    stacked = [
        fitted(value, tensor_of(value).with_axes((along, *tensor_of(value).axes[1:])), entry, build)
        for value in stacked
    ]
    state = mapped(start, lambda value: body.insert_arg(value.type, len(body.args)))
    layers = [body.insert_arg(layer_of(tensor_of(v)).type, len(body.args)) for v in stacked]
    arguments = (state, with_tensors(sequence, layers))
    takes_two = len(cast(ClosureType, op.operands[0].type).data) == 3
    result = apply(arguments if takes_two else _flat(arguments), inside)
    following, outputs = (result, ()) if isinstance(op, LoopOp) else cast(tuple, result)
    carried = [fitted(v, tensor_of(i), entry, inside) for v, i in zip(tensors(following), initial)]
    inside.insert(YieldOp(*carried, *tensors(outputs)))
    reverse = isinstance(op, ScanBackOp)
    fold = build.insert(FoldOp(along.length, initial, stacked, body, build.origin, reverse))
    final, stacks = with_tensors(start, fold.results), fold.results[len(initial) :]
    if isinstance(op, LoopOp):
        return final
    places = _places(cast(TupleType, op.result.type).data[1], stacks, axis)
    return final, with_tensors(outputs, [move_axis(build, v, 0, n) for v, n in zip(stacks, places)])
