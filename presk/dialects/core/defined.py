"""Whether a function has a meaning at given dimensions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from xdsl.ir import Block, Operation, SSAValue

from presk.dialects.core.base import TensorOp
from presk.dialects.core.structure import FoldOp, FunctionOp
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import span_of
from presk.support.diagnostics import error


def reached(block: Block) -> Iterator[Operation]:
    """Every op that a run executes: all but those in a fold over no layers."""
    for op in block.ops:
        yield op
        if op.regions and not (isinstance(op, FoldOp) and op.count.data == 0):
            yield from reached(op.regions[0].block)


def check_defined(function: FunctionOp, dims: Mapping[str, int]) -> None:
    """Raises E7001 for a dimension that is unbound or out of bounds, E7003 for an undefined op."""
    _check_dims(function, dims)
    _check_lengths(function, function.block.args, dims)
    for value, argument in function.arguments.items():
        tensor = tensor_of(value)
        has_elements = all(length.evaluate(dims) for length in tensor.lengths)
        if tensor.kind == "idx" and tensor.bound.evaluate(dims) == 0 and has_elements:
            cause = f" ({tensor.bound} = 0)" if tensor.bound.terms else ""
            message = f"`{argument.name}` has no value: no index lies below 0{cause}"
            raise error("E7003", message, span_of(function))
    for op in reached(function.block):
        _check_lengths(op, op.results, dims)
        if isinstance(op, TensorOp) and (reason := op.undefined_at(dims)):
            raise error("E7003", reason, span_of(op))


def _check_dims(function: FunctionOp, dims: Mapping[str, int]) -> None:
    declared = function.interface.data.dims
    for name, _ in declared:
        if name not in dims:
            raise error("E7001", f"the dimension `{name}` is not bound", span_of(function))
    for name, bound in declared:
        if bound is not None and dims[name] > bound.evaluate(dims):
            message = f"{name} = {dims[name]} violates the bound {name} <= {bound}"
            raise error("E7001", message, span_of(function))


def _check_lengths(op: Operation, values: Sequence[SSAValue], dims: Mapping[str, int]) -> None:
    for length in (length for value in values for length in tensor_of(value).lengths):
        if not isinstance(size := length.evaluate(dims), int) or size < 0:
            message = f"the length {length} is {size}, which is not a natural number"
            raise error("E7001", message, span_of(op))
