"""Copies a tensor op of a generic function into the entry, at the entry's dimensions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from xdsl.ir import SSAValue

from presk.dialects.core.base import LABELS, Subscripts, TensorOp, fresh_labels
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.draws import SampleOp
from presk.dialects.core.indexing import ShiftOp
from presk.dialects.core.ranking import TopKOp
from presk.dialects.core.reductions import ArgmaxOp
from presk.dialects.core.types import Tensor, tensor_of
from presk.dialects.core.views import SliceOp
from presk.dialects.syntax import DimAttr, origin_attributes, origin_of, span_of
from presk.passes.presk_to_core import windows
from presk.passes.presk_to_core.dimensions import Dimensions, Frame
from presk.passes.presk_to_core.values import Value
from presk.support.diagnostics import error
from presk.support.dims import ZERO, Dim

MAX_AXES = len(LABELS) // 2
"""The rest of the labels are left to later passes."""


def instantiate(
    op: TensorOp, operands: Sequence[Value], frame: Frame, build: Builder, greedy: bool
) -> SSAValue:
    span, subscripts = span_of(op), op.subscripts.data
    if "." in subscripts.labels:
        prefix = "".join(islice(fresh_labels(subscripts.labels), len(frame.prefix)))
        subscripts = subscripts.replace(".", prefix)
    if len(subscripts.labels) > MAX_AXES:
        raise error("E7001", f"this operation has more than the limit of {MAX_AXES} axes", span)
    for parameter in op.properties.values():
        if isinstance(parameter, DimAttr):
            frame.dim(parameter.data, span)
    windows.settle(op, frame)
    inputs = []
    for declared, operand, labels in zip(op.operands, operands, subscripts.operands):
        wanted = frame.tensor(tensor_of(declared), span)
        sliced = labels.index(subscripts.consumed) if isinstance(op, SliceOp) else None
        inputs.append(fitted(operand, wanted, frame.entry, build, sliced))
    result = frame.tensor(op.tensor, span)
    if greedy and isinstance(op, SampleOp):
        copy = ArgmaxOp(inputs[1:], Subscripts(subscripts.operands[1:], subscripts.result), result)
        copy.attributes.update(op.attributes)
    else:
        copy = _with_dims(op.rebuilt(inputs, subscripts, result), frame)
    for natural, code, message in _requirements(op, copy):
        frame.entry.require(natural, code, message, span)
    if build.origin is not origin_of(op):
        copy.attributes.update(origin_attributes(build.origin))
    copy.result.name_hint = op.result.name_hint
    return build.insert(copy).result


def _with_dims(op: TensorOp, frame: Frame) -> TensorOp:
    for name, parameter in op.properties.items():
        if isinstance(parameter, DimAttr):
            op.properties[name] = DimAttr(parameter.data.substitute(frame.dims))
    return op


def _requirements(written: TensorOp, op: TensorOp) -> Iterator[tuple[Dim, str, str]]:
    """What must be a natural number for `op` to have a meaning."""
    if isinstance(op, TopKOp):
        wanted, length = (op.extents[x] for x in op.labels.produced + op.labels.consumed)
        yield length - wanted, "E7003", f"`top_k` cannot take {wanted} of {length} elements"
    if not isinstance(op, SliceOp) and not op.NEEDS_AN_ELEMENT:
        return
    for label in op.labels.consumed:
        length = op.extents[label]
        named = written.extents.get(label, length)
        size = f"{named} = {length}" if named.terms and not length.terms else str(length)
        if not isinstance(op, SliceOp):
            name = written.NEEDS_AN_ELEMENT
            yield length - 1, "E7003", f"{name} is undefined on an empty axis: its length is {size}"
        elif op.labels.produced:
            start, end = op.start.data, op.start.data + op.extents[op.labels.produced]
            yield start, "E7001", f"the slice starts at {start}, which is no natural number"
            yield length - end, "E7001", f"the slice ends at {end}, past the length {length}"
        else:
            assert isinstance(written, SliceOp)
            from_end = (written.start.data - named).constant
            index = written.start.data if from_end is None or from_end >= 0 else from_end
            message = f"the index {index} is outside an axis whose length is {size}"
            yield op.start.data, "E7003", message
            yield length - op.start.data - 1, "E7003", message


def fitted(
    value: Value, wanted: Tensor, entry: Dimensions, build: Builder, free_axis: int | None = None
) -> SSAValue:
    """`value` as a tensor of the shape `wanted`, but for `free_axis`.

    Type checking cannot know the `dim`s at which a tree was made, so two lengths that it took
    for one may differ. The run then needs them equal.
    """
    span = build.span
    found = tensor_of(value) if isinstance(value, SSAValue) else None
    if found is None or (found.kind, found.rank) != (wanted.kind, wanted.rank):
        raise error("E7001", "an argument does not have the type that this use of it needs", span)
    assert isinstance(value, SSAValue)
    if found.same_shape(wanted):
        return value

    def require_equal(length: Dim, other: Dim) -> None:
        message = f"a length of {length} is used where the length is {other}"
        entry.require(length - other, "E7001", message, span)
        entry.require(other - length, "E7001", message, span)

    labels = labels_of(found)
    new = next(fresh_labels(labels))
    for n, (length, axis) in enumerate(zip(found.lengths, wanted.axes)):
        if length != axis.length and n != free_axis:
            require_equal(length, axis.length)
            renamed = Subscripts((labels,), labels.replace(labels[n], new))
            value = build.op(SliceOp, [value], renamed, new={new: axis}, start=ZERO)
    if found.bound != wanted.bound:
        require_equal(found.bound, wanted.bound)
        result = Tensor("idx", tensor_of(value).axes, wanted.bound)
        value = build.op(ShiftOp, [value], Subscripts((labels,), labels), result, by=ZERO)
    return value
