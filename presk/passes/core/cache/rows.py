"""Rewrites the values of a causal function for a table of rows.

A value of the old function can be wanted in three ways:

- `at`: along one time axis, only the element at each row's position plus an offset;
- `past`: all of it, for each row's sequence. A value with one time axis is kept as state for that;
- `whole`: all of it, if it depends on no input with a time axis and so is the same for all rows.

What is cached follows from which ops ask for what. Where the `Memory` has rings, the past is only
a row's recent positions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from itertools import islice

from xdsl.ir import Block, Operation, SSAValue

from presk.analysis.causality import Time, not_causal
from presk.dialects.core.base import Subscripts, TensorOp, fresh_labels
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.elementwise import RealOp
from presk.dialects.core.indexing import GatherOp, PositionsOp
from presk.dialects.core.reductions import CheckOp, ReductionOp, SumOp
from presk.dialects.core.structure import FoldOp
from presk.dialects.core.types import Axis, Tensor, tensor_of
from presk.dialects.core.views import BroadcastOp, ConcatOp, ReshapeOp, SliceOp
from presk.dialects.core.windows import WindowOp
from presk.dialects.syntax import DimAttr, origin_of
from presk.numerics.pipeline import BLOCK
from presk.passes.core.cache.folds import translate_fold
from presk.passes.core.cache.memory import ROW, Memory, Scope
from presk.passes.core.rewriting import move_axis
from presk.support.dims import ONE, Dim


class WholePastNeededError(Exception):
    """Some op reads more than a row's recent positions."""


class Rows:
    def __init__(self, time: Time, memory: Memory) -> None:
        self.time, self.memory = time, memory
        self._dims = {time.variable: memory.bound - time.length.offset}
        self._scopes: dict[Block, Scope] = {}
        self._stored: dict[SSAValue, SSAValue] = {}
        self._varying: set[SSAValue] = set()
        self._known: dict[Hashable, SSAValue] = {}

    # Values that the step is given

    def bind_stored(self, old: SSAValue, new: SSAValue) -> None:
        """`new` is all of `old`, at the length that the parameters were made for."""
        self._stored[old] = new

    def bind_rows(self, old: SSAValue, new: SSAValue) -> None:
        """`new` is `old` in the form of `own_rows`."""
        self._varying.add(old)
        axes = self.time.axes(old)
        self._known[("at", old, axes[0], self._lead(old, axes[0])) if axes else ("past", old)] = new

    def is_stored(self, value: SSAValue) -> bool:
        return value in self._stored

    def stored(self, value: SSAValue) -> SSAValue:
        return self._stored.get(value) or self.whole(value)

    def varies(self, value: SSAValue) -> bool:
        """Whether it depends on an input with a time axis."""
        return value in self._varying

    def _is_shared(self, value: SSAValue) -> bool:
        """Whether all rows see the same. Their recent positions differ."""
        return not self.varies(value) and (self.memory.reach is None or not self.time.axes(value))

    # Translation

    def translate(self, block: Block, scope: Scope) -> None:
        """Visits ops in order, so that a demand rarely has to recurse. Unused results go later."""
        self._scopes[block] = scope
        for op in block.ops:
            if isinstance(op, FoldOp):
                translate_fold(self, op, scope)
            if not isinstance(op, TensorOp):
                continue
            if self._varying.intersection(op.operands) or self.time.reads_the_end(op):
                self._varying.add(op.result)
            if isinstance(op, CheckOp) and (
                self.varies(op.result) or self.time.axes(op.operands[0])
            ):
                self._check(op)
            elif self._is_shared(op.result):
                self.whole(op.result)
            elif self.varies(op.result) and len(self.time.axes(op.result)) < 2:
                self.own_rows(op.result)

    def _check(self, op: CheckOp) -> None:
        """Each position is checked by its own row."""
        (mask,) = op.operands
        if [self._lead(mask, axis) for axis in self.time.axes(mask)] not in ([], [0]):
            raise not_causal(op, "checks a mask that is not one for each position")
        rows = self.own_rows(mask)
        self._insert(op.rebuilt([rows], Subscripts((labels_of(tensor_of(rows)),), "")), op.result)

    def per_row(self, value: SSAValue) -> SSAValue:
        """Each row's newest element of `value`, with the rows first."""
        axes = self.time.axes(value)
        return move_axis(self._builder(value), self.own_rows(value), axes[0] if axes else 0, 0)

    def own_rows(self, value: SSAValue) -> SSAValue:
        """With rows in place of the first time axis, or before all axes if there is none."""
        if axes := self.time.axes(value):
            return self.at(value, axes[0], self._lead(value, axes[0]))
        if value in self._varying:
            return self.past(value)
        labels = labels_of(tensor_of(value))
        row = next(fresh_labels(labels))
        subscripts = Subscripts((labels,), row + labels)
        return self._builder(value).op(BroadcastOp, [self.whole(value)], subscripts, new={row: ROW})

    # The three demands

    def whole(self, value: SSAValue) -> SSAValue:
        return self._once(("whole", value), self._whole, value)

    def past(self, value: SSAValue) -> SSAValue:
        """With a leading axis of rows. Elements that are not yet born hold anything."""
        return self._once(("past", value), self._past, value)

    def at(self, value: SSAValue, axis: int, offset: int) -> SSAValue:
        """With rows in place of `axis`. An element before the axis's start holds anything."""
        return self._once(("at", value, axis, offset), self._at, value, axis, offset)

    def _once(self, key: Hashable, make: Callable[..., SSAValue], *arguments: object) -> SSAValue:
        if key not in self._known:
            self._known[key] = make(*arguments)
        return self._known[key]

    def _whole(self, value: SSAValue) -> SSAValue:
        if not self._is_shared(value) and not self.varies(value):
            raise WholePastNeededError
        if (stored := self._stored.get(value)) is None:
            op = self._producer(value)
            copy = op.rebuilt([self.whole(operand) for operand in op.operands], dims=self._dims)
            return self._insert(copy, value)
        for axis in self.time.axes(value):
            stored = self._slice(value, stored, axis, 0, tensor_of(value).axes[axis])
        return stored

    def _past(self, value: SSAValue) -> SSAValue:
        op, axes, build = value.owner, self.time.axes(value), self._builder(value)
        repeats = isinstance(op, BroadcastOp) and bool(op.labels.produced)
        if self.varies(value) and self._can_remember(value) and not repeats:
            own, lead = tensor_of(value).axes[axes[0]], self._lead(value, axes[0])
            if self.memory.reach is None:
                so_far = self._slice(value, self._recall(value, 0), 1, -lead, own)
            else:
                so_far = self.memory.recall_recent(
                    build, self._recall(value, 0), self._seen(own).name
                )
            return move_axis(build, so_far, 1, axes[0] + 1)
        if isinstance(op, PositionsOp):
            return self.memory.recent(build, self._seen(op.tensor.axes[0]).name)
        op = self._producer(value)
        if isinstance(op, SliceOp) and self.time.reads_the_end(op):
            axis = op.labels.operands[0].index(op.labels.consumed)
            end = self.at(op.operands[0], axis, self.time.lead(op.start.data) + 1)
            labels = Subscripts(op.labels.operands, op.labels.consumed + op.labels.result)
            return build.op(BroadcastOp, [end], labels)
        row = next(fresh_labels(op.labels.labels))
        return self._for_rows(op, row, row + op.labels.result, (ROW, *op.tensor.axes), 0)

    def _at(self, value: SSAValue, axis: int, offset: int) -> SSAValue:
        if value in self._stored:
            return self._look_up(value, self._stored[value], axis, offset, has_rows=False)
        op, lead = value.owner, self._lead(value, axis)
        if isinstance(op, TensorOp):
            label = op.labels.result[axis]
            moves = op.labels.consumed or isinstance(op, PositionsOp)
            if label in op.labels.produced and moves:
                return self._along(op, axis, offset)
        if offset < lead and value in self._varying and self._can_remember(value):
            build, back = self._builder(value), lead - offset
            earlier = self.memory.earlier(build, self._recall(value, back), back)
            return move_axis(build, earlier, 0, axis)
        op = self._producer(value)
        axes = self._with_rows(op.tensor, axis).axes
        return self._for_rows(op, op.labels.result[axis], op.labels.result, axes, offset)

    def _for_rows(
        self, op: TensorOp, row: str, result: str, axes: tuple[Axis, ...], offset: int
    ) -> SSAValue:
        """`op` with the label `row`, new or passive, running over the rows."""
        if self._needs_whole_past(op, row, offset):
            raise WholePastNeededError
        operands, labels = [], []
        for operand, own in zip(op.operands, op.labels.operands):
            if own.count(row) > 1:
                raise not_causal(op, "reads the diagonal of two time axes")
            if row in own:
                operands.append(self.at(operand, own.index(row), offset))
            elif not self._is_shared(operand):
                operands.append(self.past(operand))
                own = row + own
            else:
                operands.append(self.whole(operand))
            labels.append(own)
        subscripts = Subscripts(tuple(labels) or ("",), result)
        copy = op.rebuilt(
            operands, subscripts, op.tensor.with_axes(map(self._seen, axes)), self._dims
        )
        if isinstance(copy, SumOp) and _adds_blocks(op):
            copy.block = DimAttr(Dim.of(BLOCK))
        return self._insert(copy, op.result)

    def _along(self, op: TensorOp, axis: int, offset: int) -> SSAValue:
        """`at`, for an op that makes the time axis itself."""
        build, labels = self._builder(op.result), op.labels
        if isinstance(op, PositionsOp):
            return self.memory.position(build, offset, op.tensor.bound.substitute(self._dims))
        if isinstance(op, SliceOp) and (start := op.start.data.constant) is not None:
            return self._part(op, 0, offset + start)
        if isinstance(op, ConcatOp):
            first = op.extents[labels.consumed[0]].constant
            if first is not None:
                later = self._part(op, 1, offset - first)
                if offset >= first or first == 0:
                    return later
                place = build.op(RealOp, [self.memory.positions], "a->a")
                early = build.map("lt", place, build.constant(first - offset))
                choice = Subscripts((labels.produced, labels.result, labels.result), labels.result)
                return build.map(
                    "where", early, self._part(op, 0, offset), later, subscripts=choice
                )
        if isinstance(op, WindowOp) and labels.result[axis] == labels.produced[0]:
            size = op.extents[labels.produced[1]].constant
            if size and op.stride.data == ONE:
                return self._window(op, offset, size)
        if isinstance(op, ReshapeOp):  # between the time axis and axes of length 1
            lengths = tensor_of(op.operands[0]).lengths
            source = next(
                n
                for n in self.time.axes(op.operands[0])
                if labels.operands[0][n] in labels.consumed
            )
            assert lengths[source] == op.tensor.lengths[axis]
            operands = [self.at(op.operands[0], source, offset)]
            reshaped = op.rebuilt(
                operands, result=self._with_rows(op.tensor, axis), dims=self._dims
            )
            return self._insert(reshaped, op.result)
        raise not_causal(op, "moves elements along time in a way that has no step")

    def _window(self, op: WindowOp, offset: int, size: int) -> SSAValue:
        """Each row's window, joined from the elements at its offsets."""
        (own,), result, (row, inner) = op.labels.operands, op.labels.result, op.labels.produced
        build, source = self._builder(op.result), own.index(op.labels.consumed)
        spread = Subscripts((own.replace(op.labels.consumed, row),), result)
        first, second = islice(fresh_labels(op.labels.labels), 2)
        both = Subscripts((result.replace(inner, first), result.replace(inner, second)), result)

        def joined(start: int, count: int) -> SSAValue:
            axes, half = {inner: Axis(None, Dim.of(count))}, count // 2
            if half:
                halves = [joined(start, half), joined(start + half, count - half)]
                return build.op(ConcatOp, halves, both, new=axes)
            rows = self.at(op.operands[0], source, offset + start * int(op.dilation.data.offset))
            return build.op(BroadcastOp, [rows], spread, new=axes)

        return joined(0, size)

    def _part(self, op: TensorOp, operand: int, offset: int) -> SSAValue:
        """An operand of a slice or concatenation along time, in the result's order of axes."""
        value, own = op.operands[operand], op.labels.operands[operand]
        label = next(x for x in own if x in op.labels.consumed)
        axis, build = own.index(label), self._builder(op.result)
        if axis in self.time.axes(value):
            rows = self.at(value, axis, offset)
        elif not self._is_shared(value):
            rows = self._look_up(op.result, self.past(value), axis, offset, has_rows=True)
        else:
            rows = self._look_up(op.result, self.whole(value), axis, offset, has_rows=False)
        subscripts = Subscripts((own.replace(label, op.labels.produced),), op.labels.result)
        result = self._with_rows(op.tensor, op.labels.result.index(op.labels.produced))
        return build.op(BroadcastOp, [rows], subscripts, result.substitute(self._dims))

    # State

    def _can_remember(self, value: SSAValue) -> bool:
        """Whether each element is born with a row. Longer axes begin before the first one."""
        axes = self.time.axes(value)
        return len(axes) == 1 and self._lead(value, axes[0]) <= 0

    def _recall(self, value: SSAValue, back: int) -> SSAValue:
        """Keeps `value` as state, and gives each row its slot: [row, position, other axes…]."""
        return self._once(
            ("recall", value, n := self.memory.length_for(back)), self._keep, value, n
        )

    def _keep(self, value: SSAValue, length: Dim) -> SSAValue:
        scope = self._scopes[_block_of(value)]
        return self.memory.remember(scope, self._builder(value), self.per_row(value), length)

    def _seen(self, axis: Axis) -> Axis:
        """As far as a row sees it."""
        if self.memory.reach is None or not self.time.moves(axis.length):
            return Axis(axis.name, axis.length.substitute(self._dims))
        if axis.length != self.time.length:
            raise WholePastNeededError
        return Axis(axis.name, self.memory.seen)

    def _needs_whole_past(self, op: TensorOp, row: str, offset: int) -> bool:
        """Along time, recent positions serve only a sum that ends at the row's own."""
        labels = op.labels
        acted_on = labels.consumed and labels.consumed + labels.produced
        if self.memory.reach is None or not any(self.time.moves(op.extents[x]) for x in acted_on):
            return False
        return not isinstance(op, ReductionOp) or row not in labels.result or offset != 0

    # Small builders

    def _look_up(
        self, near: SSAValue, table: SSAValue, axis: int, offset: int, has_rows: bool
    ) -> SSAValue:
        """Rows in place of `axis`, which does not count the leading rows that `table` may have."""
        build, tensor = self._builder(near), tensor_of(table)
        labels = labels_of(tensor)
        row = labels[0] if has_rows else next(fresh_labels(labels))
        result = labels[has_rows:].replace(labels[axis + has_rows], row)
        index = self.memory.position(build, offset, tensor.lengths[axis + has_rows])
        return build.op(GatherOp, [table, index], Subscripts((labels, row), result))

    def _slice(self, near: SSAValue, value: SSAValue, axis: int, start: int, to: Axis) -> SSAValue:
        labels = labels_of(tensor_of(value))
        new = next(fresh_labels(labels))
        subscripts = Subscripts((labels,), labels.replace(labels[axis], new))
        axes = {new: Axis(to.name, to.length.substitute(self._dims))}
        return self._builder(near).op(SliceOp, [value], subscripts, new=axes, start=Dim.of(start))

    def _lead(self, value: SSAValue, axis: int) -> int:
        return self.time.lead(tensor_of(value).lengths[axis])

    def _builder(self, value: SSAValue) -> Builder:
        return Builder(self._scopes[_block_of(value)].block, origin_of(_defining_op(value)))

    def _insert(self, op: TensorOp, old: SSAValue) -> SSAValue:
        op.result.name_hint = old.name_hint
        return self._builder(old).insert(op).result

    def _producer(self, value: SSAValue) -> TensorOp:
        if not isinstance(op := value.owner, TensorOp):
            raise not_causal(_defining_op(value), "carries a value that cannot be kept by position")
        return op

    def _with_rows(self, tensor: Tensor, axis: int) -> Tensor:
        axes = enumerate(tensor.axes)
        return tensor.with_axes(ROW if n == axis else self._seen(own) for n, own in axes)


def _adds_blocks(op: TensorOp) -> bool:
    """Whether it sums a whole tensor that is long enough for that order to differ from a row's."""
    lengths = (length.constant for length in op.extents.values())
    return (
        not op.labels.result and math.prod(BLOCK + 1 if n is None else n for n in lengths) > BLOCK
    )


def _block_of(value: SSAValue) -> Block:
    block = value.owner if isinstance(value.owner, Block) else value.owner.parent
    assert block is not None
    return block


def _defining_op(value: SSAValue) -> Operation:
    op = value.owner.parent_op() if isinstance(value.owner, Block) else value.owner
    assert op is not None
    return op
