"""Proves that no position of a function's result depends on a later one, nor on the length.

An axis whose length grows one for one with the input's is a *time axis*. An element is *born* at
the first position of the input at which it exists. The proof is an induction over the ops: at
every point of an op's index form where its support holds, whatever it reads or sums over was
born no later than what it writes. isl decides that for all lengths at once. A fold's body is
proved once, so the cost does not grow with the number of layers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from presk.analysis.forms import compose, is_structural, support_bounds
from presk.analysis.polyhedra import Conditions, UndecidedError
from presk.dialects.core.base import TensorOp
from presk.dialects.core.draws import DropoutMaskOp, SampleOp
from presk.dialects.core.index_form import Expr, Index, Piece, Position, Read, walk
from presk.dialects.core.reductions import CheckOp, ReductionOp
from presk.dialects.core.structure import FoldOp, FunctionOp
from presk.dialects.core.types import tensor_of
from presk.dialects.core.views import SliceOp
from presk.dialects.syntax import span_of
from presk.support.diagnostics import NotCausalError, error
from presk.support.dims import ONE, Dim

_SPREADS = "spreads the last position over earlier ones"
_NEW_KEY = "lets a key, which is new for each token, change earlier positions"


def not_causal(op: Operation, why: str) -> NotCausalError:
    span = span_of(op)
    place = f"the operation at {span}" if span else f"`{op.name}`"
    return NotCausalError(
        error("E7001", f"cannot derive a cache: {place} {why}", span, why).diagnostics
    )


@dataclass(frozen=True)
class Time:
    """The dimension `variable`, and the `length` of the inputs' time axis."""

    variable: str
    length: Dim

    @staticmethod
    def of(function: FunctionOp) -> Time:
        inputs = [tensor_of(v) for v, a in function.arguments.items() if a.role == "input"]
        growing = [[length for length in t.lengths if length.terms] for t in inputs]
        lengths = {length for found in growing for length in found}
        if len(lengths) != 1 or any(len(found) > 1 for found in growing):
            raise not_causal(function, "needs inputs with one run-time length, along one axis each")
        length = lengths.pop()
        if [coefficient for _, coefficient in length.terms] != [1]:
            raise not_causal(function, f"has an input whose length, {length}, skips values")
        return Time(length.variables[0], length)

    def moves(self, dim: Dim) -> bool:
        return self.variable in dim.variables

    def axes(self, value: SSAValue) -> list[int]:
        return [n for n, length in enumerate(tensor_of(value).lengths) if self.moves(length)]

    def lead(self, length: Dim) -> int:
        """By how many elements a time axis is longer than the input."""
        lead = (length - self.length).constant
        assert lead is not None
        return lead

    def births(self, lengths: Sequence[Dim], indices: Sequence[Index]) -> list[Index]:
        """For each time axis, the position at which the index comes to exist."""
        pairs = zip(lengths, indices)
        return [index + Dim.of(-self.lead(length)) for length, index in pairs if self.moves(length)]

    def reads_the_end(self, op: Operation) -> bool:
        """Whether `op` takes one position counted from the end, as `x[seq: -1]` does."""
        if not isinstance(op, SliceOp) or op.labels.produced or self.axes(op.result):
            return False
        length = op.extents[op.labels.consumed]
        return self.moves(length) and (op.start.data - length).constant is not None


def prove_causal(function: FunctionOp, time: Time) -> None:
    """Raises `NotCausalError` at the first op that breaks causality."""
    # Values that each position has its own version of, and why no time axis may come from them.
    keys = (value for value in function.block.args if tensor_of(value).kind == "key")
    fleeting: dict[SSAValue, str] = dict.fromkeys(keys, _NEW_KEY)
    for op in function.body.walk():
        for value in (*op.operands, *op.results):
            for length in tensor_of(value).lengths:
                if time.moves(length) and (length - time.length).constant is None:
                    raise not_causal(op, f"has an axis of {length}, out of step with the input")
        if isinstance(op, SampleOp | DropoutMaskOp) and time.axes(op.result):
            raise not_causal(op, "draws anew at every position")
        read = (value for inner in op.walk() for value in inner.operands if value in fleeting)
        if why := _SPREADS if time.reads_the_end(op) else next(map(fleeting.get, read), None):
            made = (*op.results, *(value for region in op.regions for value in region.block.args))
            in_a_layer = time.reads_the_end(op) and op.parent is not function.block
            if in_a_layer or any(map(time.axes, made)):
                raise not_causal(op, why)
            fleeting.update(dict.fromkeys(made, why))
        if isinstance(op, FoldOp) and time.moves(op.length):
            _prove_scan(op, time, why)
            fleeting.update(dict.fromkeys(op.results[: len(op.initial)], _SPREADS))
        if isinstance(op, TensorOp) and not time.reads_the_end(op) and not isinstance(op, CheckOp):
            _prove_op(op, time)


def _prove_scan(scan: FoldOp, time: Time, fleeting: str | None) -> None:
    """A turn that sees no time axis can read only its own elements and the earlier turns' state."""
    if fleeting:
        raise not_causal(scan, fleeting)
    if scan.reverse is not None:
        raise not_causal(scan, "lets a position read a later one")
    inner = (value for op in scan.body.walk() for value in (*op.operands, *op.results))
    if any(map(time.axes, (*scan.block.args, *inner))):
        raise not_causal(scan, "reads the whole sequence in each of its turns")
    is_read = any(last.first_use for last in scan.results[: len(scan.initial)])
    if is_read and not isinstance(scan.parent_op(), FunctionOp):
        raise not_causal(scan, _SPREADS)


def reach_of(function: FunctionOp, time: Time) -> int | None:
    """The most positions that a sum along time spans, its own included. None without a bound."""
    reach = 1
    for value, argument in function.arguments.items():
        tensor = tensor_of(value)
        if time.moves(tensor.bound) or (argument.role != "input" and time.axes(value)):
            return None
    for op in function.body.walk():
        if not isinstance(op, ReductionOp):
            continue
        if not (summed := [x for x in op.labels.consumed if time.moves(op.extents[x])]):
            continue
        (piece,) = compose(op, lambda producer: is_structural(producer.result))
        own = time.births(op.tensor.lengths, piece.write)
        start = support_bounds(_support(piece), summed[0]).start
        if start is None or len(op.labels.consumed) > 1 or len(own) != 1:
            return None
        if (span := own[0] + start * -ONE + ONE).terms:
            return None
        reach = max(reach, span.offset.constant or 0)
    return reach


def _support(piece: Piece) -> Expr | None:
    """Where a term can change the result."""
    reduction = piece.reduction
    return reduction and (piece.value if reduction.kind == "any" else reduction.support)


def _prove_op(op: TensorOp, time: Time) -> None:
    if not any(time.axes(value) for value in (*op.operands, op.result)):
        pieces = op.index_form()
    else:
        pieces = compose(op, lambda producer: is_structural(producer.result))
    for piece in pieces:
        if any(time.moves(dim) for dim in _dims_used(piece)):
            raise not_causal(op, "depends on the length of the whole sequence")
        own = time.births(op.tensor.lengths, piece.write)
        for birth in _births_needed(piece, time):
            try:
                if birth not in own and _can_be_later(piece, birth, own):
                    raise not_causal(op, "lets a position read a later one")
            except UndecidedError:
                raise not_causal(op, "has a mask with too many cases to prove it causal") from None


def _dims_used(piece: Piece) -> Iterator[Dim]:
    for node in walk(*piece.expressions()):
        indices = node.indices if isinstance(node, Read) else ()
        for index in (node.index,) if isinstance(node, Position) else indices:
            yield index.offset
            yield from (coefficient for _, coefficient in index.terms)


def _births_needed(piece: Piece, time: Time) -> Iterator[Index]:
    for read in piece.reads():
        yield from time.births(tensor_of(read.source).lengths, read.indices)
    if piece.reduction:
        over = piece.reduction.over
        yield from time.births(list(over.values()), [Index.of(variable) for variable in over])


def _can_be_later(piece: Piece, birth: Index, own: Sequence[Index]) -> bool:
    conditions = Conditions()
    constraints = [
        *conditions.within(piece.extents),
        conditions.mask(_support(piece)),
        *(conditions.compare(birth, ">", written) for written in (Index(), *own)),
    ]
    # A write at an index held in a tensor could be anywhere, the first position included.
    return conditions.can_hold(constraints)
