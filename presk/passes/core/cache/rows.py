"""Rewrites the values of a causal function for a table of rows.

A value of the old function can be wanted in three ways:

- `at`: along one time axis, only the element at each row's position plus an offset;
- `past`: all of it, for each row's sequence. A value with one time axis is kept as state for that;
- `whole`: all of it, if it depends on no input with a time axis and so is the same for all rows.

What is cached follows from which ops ask for what.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import islice

from xdsl.ir import Block, Operation, SSAValue

from presk.analysis.causality import Time, not_causal
from presk.dialects.core.base import Subscripts, TensorOp, fresh_labels
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.elementwise import RealOp
from presk.dialects.core.indexing import GatherOp, PositionsOp, RememberOp, ShiftOp
from presk.dialects.core.reductions import CheckOp
from presk.dialects.core.structure import FoldOp, YieldOp, layer_of, stack_of, yielded
from presk.dialects.core.types import Axis, Tensor, tensor_of
from presk.dialects.core.views import BroadcastOp, ConcatOp, ReshapeOp, SliceOp
from presk.dialects.core.windows import WindowOp
from presk.dialects.syntax import origin_of
from presk.passes.core.rewriting import captured, move_axis
from presk.support import step
from presk.support.dims import ONE, Dim

ROW = Axis("row", Dim.of(step.ROWS))
_STATE_AXES = Axis("slot", Dim.of(step.SEQUENCES)), Axis("position", Dim.of(step.CAPACITY))


@dataclass
class Scope:
    """A block of the step. `states` holds the newest value of each state that it has declared."""

    block: Block
    declare: Callable[[Tensor], SSAValue]
    states: list[SSAValue] = field(default_factory=list)

    def new_state(self, tensor: Tensor) -> int:
        self.states.append(self.declare(tensor))
        return len(self.states) - 1


class Rows:
    def __init__(
        self, time: Time, slots: SSAValue, positions: SSAValue, old: Block, scope: Scope
    ) -> None:
        self._time, self._slots, self._positions = time, slots, positions
        self._dims = {time.variable: Dim.of(step.PAST) - time.length.offset}
        self._scopes = {old: scope}
        self._stored: dict[SSAValue, SSAValue] = {}
        self._varying: set[SSAValue] = set()
        self._known: dict[Hashable, SSAValue] = {}

    # Values that the step is given

    def bind_stored(self, old: SSAValue, new: SSAValue) -> None:
        """`new` is all of `old`, at the length that the parameters were made for."""
        self._stored[old] = new

    def bind_rows(self, old: SSAValue, new: SSAValue) -> None:
        """`new` is `old` in the form of `_own_rows`."""
        self._varying.add(old)
        axes = self._time.axes(old)
        self._known[("at", old, axes[0], self._lead(old, axes[0])) if axes else ("past", old)] = new

    # Translation

    def translate(self, block: Block) -> None:
        """Visits ops in order, so that a demand rarely has to recurse. Unused results go later."""
        for op in block.ops:
            if self._varying.intersection(op.operands) or self._time.reads_the_end(op):
                self._varying.update(op.results)
            if isinstance(op, FoldOp):
                self._fold(op)
            elif isinstance(op, CheckOp) and op.result in self._varying:
                raise not_causal(op, "checks a mask that depends on the input")
            elif isinstance(op, TensorOp):
                if op.result not in self._varying:
                    self.whole(op.result)
                elif len(self._time.axes(op.result)) < 2:
                    self._own_rows(op.result)

    def per_row(self, value: SSAValue) -> SSAValue:
        """Each row's newest element of `value`, with the rows first."""
        axes = self._time.axes(value)
        return move_axis(self._builder(value), self._own_rows(value), axes[0] if axes else 0, 0)

    def _own_rows(self, value: SSAValue) -> SSAValue:
        """With rows in place of the first time axis, or before all axes if there is none."""
        if axes := self._time.axes(value):
            return self.at(value, axes[0], self._lead(value, axes[0]))
        if value in self._varying:
            return self.past(value)
        labels = labels_of(tensor_of(value))
        row = next(fresh_labels(labels))
        subscripts = Subscripts((labels,), row + labels)
        return self._builder(value).op(BroadcastOp, [self.whole(value)], subscripts, new={row: ROW})

    def _fold(self, fold: FoldOp) -> None:
        carried = len(fold.initial)
        outer, body = self._scopes[_block_of(fold.results[0])], Block()
        if not self._varying.intersection(read := captured(fold)) and not any(
            self._time.axes(value) for op in fold.walk() for value in (*op.operands, *op.results)
        ):
            copy = fold.clone({value: self.whole(value) for value in read})
            for old, new in zip(fold.results, Builder(outer.block).insert(copy).results):
                self.bind_stored(old, new)
            return
        if len(fold.results) > carried or not self._stored.keys() >= set(fold.stacked):
            raise not_causal(fold, "stacks values other than parameters")

        def argument(tensor: Tensor) -> SSAValue:
            return body.insert_arg(tensor.type, len(body.args))

        outer_states: list[int] = []

        def declare(tensor: Tensor) -> SSAValue:
            outer_states.append(outer.new_state(stack_of(tensor, fold.count.data)))
            return argument(tensor)

        scope = self._scopes[fold.block] = Scope(body, declare)
        initial = [self._own_rows(value) for value in fold.initial]
        stacked = [self._stored[value] for value in fold.stacked]
        for old, new in zip(fold.carries, initial):
            self.bind_rows(old, argument(tensor_of(new)))
        for old, new in zip(fold.layers, stacked):
            self.bind_stored(old, argument(layer_of(tensor_of(new))))
        self.translate(fold.block)
        following = [self._own_rows(value) for value in yielded(fold.block)]
        body.add_op(YieldOp(*following, *scope.states))
        stacked += [outer.states[n] for n in outer_states]
        reverse = fold.reverse is not None
        step_fold = FoldOp(fold.count.data, initial, stacked, body, origin_of(fold), reverse)
        outer.block.add_op(step_fold)
        for old, new in zip(fold.results, step_fold.results):
            self.bind_rows(old, new)
        for n, new in zip(outer_states, step_fold.results[carried:]):
            outer.states[n] = new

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
        if (stored := self._stored.get(value)) is None:
            op = self._producer(value)
            copy = op.rebuilt([self.whole(operand) for operand in op.operands], dims=self._dims)
            return self._insert(copy, value)
        for axis in self._time.axes(value):
            stored = self._slice(value, stored, axis, 0, tensor_of(value).axes[axis])
        return stored

    def _past(self, value: SSAValue) -> SSAValue:
        op, axes, build = value.owner, self._time.axes(value), self._builder(value)
        repeats = isinstance(op, BroadcastOp) and bool(op.labels.produced)
        if self._can_remember(value) and not repeats:
            own, lead = tensor_of(value).axes[axes[0]], self._lead(value, axes[0])
            so_far = self._slice(value, self._recall(value), 1, -lead, own)
            return move_axis(build, so_far, 1, axes[0] + 1)
        op = self._producer(value)
        if isinstance(op, SliceOp) and self._time.reads_the_end(op):
            axis = op.labels.operands[0].index(op.labels.consumed)
            end = self.at(op.operands[0], axis, self._time.lead(op.start.data) + 1)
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
            earlier = self._look_up(value, self._recall(value), 0, offset - lead, has_rows=True)
            return move_axis(self._builder(value), earlier, 0, axis)
        op = self._producer(value)
        axes = _with_rows(op.tensor, axis).axes
        return self._for_rows(op, op.labels.result[axis], op.labels.result, axes, offset)

    def _for_rows(
        self, op: TensorOp, row: str, result: str, axes: tuple[Axis, ...], offset: int
    ) -> SSAValue:
        """`op` with the label `row`, new or passive, running over the rows."""
        operands, labels = [], []
        for operand, own in zip(op.operands, op.labels.operands):
            if own.count(row) > 1:
                raise not_causal(op, "reads the diagonal of two time axes")
            if row in own:
                operands.append(self.at(operand, own.index(row), offset))
            elif operand in self._varying:
                operands.append(self.past(operand))
                own = row + own
            else:
                operands.append(self.whole(operand))
            labels.append(own)
        subscripts = Subscripts(tuple(labels) or ("",), result)
        copy = op.rebuilt(operands, subscripts, op.tensor.with_axes(axes), self._dims)
        return self._insert(copy, op.result)

    def _along(self, op: TensorOp, axis: int, offset: int) -> SSAValue:
        """`at`, for an op that makes the time axis itself."""
        build, labels = self._builder(op.result), op.labels
        if isinstance(op, PositionsOp):
            return self._position(build, offset, op.tensor.bound.substitute(self._dims))
        if isinstance(op, SliceOp) and (start := op.start.data.constant) is not None:
            return self._part(op, 0, offset + start)
        if isinstance(op, ConcatOp):
            first = op.extents[labels.consumed[0]].constant
            if first is not None:
                later = self._part(op, 1, offset - first)
                if offset >= first or first == 0:
                    return later
                place = build.op(RealOp, [self._positions], "a->a")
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
                for n in self._time.axes(op.operands[0])
                if labels.operands[0][n] in labels.consumed
            )
            assert lengths[source] == op.tensor.lengths[axis]
            operands = [self.at(op.operands[0], source, offset)]
            reshaped = op.rebuilt(operands, result=_with_rows(op.tensor, axis), dims=self._dims)
            return self._insert(reshaped, op.result)
        raise not_causal(op, "moves elements along time in a way that has no step")

    def _window(self, op: WindowOp, offset: int, size: int) -> SSAValue:
        """Each row's window, joined from the elements at its offsets."""
        (own,), result, (row, inner) = op.labels.operands, op.labels.result, op.labels.produced
        build, source = self._builder(op.result), own.index(op.labels.consumed)
        spread = Subscripts((own.replace(op.labels.consumed, row),), result)
        first, second = islice(fresh_labels(op.labels.labels), 2)
        both = Subscripts((result.replace(inner, first), result.replace(inner, second)), result)
        joined, step = None, int(op.dilation.data.offset)
        for n in range(size):
            rows = self.at(op.operands[0], source, offset + n * step)
            part = build.op(BroadcastOp, [rows], spread, new={inner: Axis(None, ONE)})
            longer = {inner: Axis(None, Dim.of(n + 1))}
            joined = build.op(ConcatOp, [joined, part], both, new=longer) if joined else part
        assert joined is not None
        return joined

    def _part(self, op: TensorOp, operand: int, offset: int) -> SSAValue:
        """An operand of a slice or concatenation along time, in the result's order of axes."""
        value, own = op.operands[operand], op.labels.operands[operand]
        label = next(x for x in own if x in op.labels.consumed)
        axis, build = own.index(label), self._builder(op.result)
        if axis in self._time.axes(value):
            rows = self.at(value, axis, offset)
        elif value in self._varying:
            rows = self._look_up(op.result, self.past(value), axis, offset, has_rows=True)
        else:
            rows = self._look_up(op.result, self.whole(value), axis, offset, has_rows=False)
        subscripts = Subscripts((own.replace(label, op.labels.produced),), op.labels.result)
        result = _with_rows(op.tensor, op.labels.result.index(op.labels.produced))
        return build.op(BroadcastOp, [rows], subscripts, result.substitute(self._dims))

    # State

    def _can_remember(self, value: SSAValue) -> bool:
        """Whether each element is born with a row. Longer axes begin before the first one."""
        axes = self._time.axes(value)
        return len(axes) == 1 and self._lead(value, axes[0]) <= 0

    def _recall(self, value: SSAValue) -> SSAValue:
        """Keeps `value` as state, and gives each row its slot: [row, position, other axes…]."""
        return self._once(("recall", value), self._remember, value)

    def _remember(self, value: SSAValue) -> SSAValue:
        scope, build, new = (
            self._scopes[_block_of(value)],
            self._builder(value),
            self.per_row(value),
        )
        tensor = tensor_of(new)
        state = scope.new_state(tensor.with_axes((*_STATE_AXES, *tensor.axes[1:])))
        labels = labels_of(tensor)
        row, fresh = labels[0], fresh_labels(labels)
        kept = next(fresh) + next(fresh) + labels[1:]
        operands = [scope.states[state], new, self._slots, self._positions]
        update = Subscripts((kept, labels, row, row), kept)
        scope.states[state] = build.op(RememberOp, operands, update)
        by_slot = Subscripts((kept, row), row + kept[1:])
        return build.op(GatherOp, [scope.states[state], self._slots], by_slot)

    # Small builders

    def _position(self, build: Builder, offset: int, bound: Dim) -> SSAValue:
        result = Tensor("idx", (ROW,), bound)
        return build.op(ShiftOp, [self._positions], "a->a", result, by=Dim.of(offset))

    def _look_up(
        self, near: SSAValue, table: SSAValue, axis: int, offset: int, has_rows: bool
    ) -> SSAValue:
        """Rows in place of `axis`, which does not count the leading rows that `table` may have."""
        build, tensor = self._builder(near), tensor_of(table)
        labels = labels_of(tensor)
        row = labels[0] if has_rows else next(fresh_labels(labels))
        result = labels[has_rows:].replace(labels[axis + has_rows], row)
        index = self._position(build, offset, tensor.lengths[axis + has_rows])
        return build.op(GatherOp, [table, index], Subscripts((labels, row), result))

    def _slice(self, near: SSAValue, value: SSAValue, axis: int, start: int, to: Axis) -> SSAValue:
        labels = labels_of(tensor_of(value))
        new = next(fresh_labels(labels))
        subscripts = Subscripts((labels,), labels.replace(labels[axis], new))
        axes = {new: Axis(to.name, to.length.substitute(self._dims))}
        return self._builder(near).op(SliceOp, [value], subscripts, new=axes, start=Dim.of(start))

    def _lead(self, value: SSAValue, axis: int) -> int:
        return self._time.lead(tensor_of(value).lengths[axis])

    def _builder(self, value: SSAValue) -> Builder:
        return Builder(self._scopes[_block_of(value)].block, origin_of(_defining_op(value)))

    def _insert(self, op: TensorOp, old: SSAValue) -> SSAValue:
        op.result.name_hint = old.name_hint
        return self._builder(old).insert(op).result

    def _producer(self, value: SSAValue) -> TensorOp:
        if not isinstance(op := value.owner, TensorOp):
            raise not_causal(_defining_op(value), "carries a value that cannot be kept by position")
        return op


def _with_rows(tensor: Tensor, axis: int) -> Tensor:
    return tensor.with_axes(ROW if n == axis else own for n, own in enumerate(tensor.axes))


def _block_of(value: SSAValue) -> Block:
    block = value.owner if isinstance(value.owner, Block) else value.owner.parent
    assert block is not None
    return block


def _defining_op(value: SSAValue) -> Operation:
    op = value.owner.parent_op() if isinstance(value.owner, Block) else value.owner
    assert op is not None
    return op
