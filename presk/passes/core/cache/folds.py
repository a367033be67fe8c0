"""Rewrites a fold for a table of rows. One that runs along time becomes state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from xdsl.ir import Block, SSAValue

from presk.analysis.causality import not_causal
from presk.dialects.core.base import Subscripts, fresh_labels
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.elementwise import RealOp
from presk.dialects.core.indexing import GatherOp, RememberOp
from presk.dialects.core.structure import FoldOp, YieldOp, layer_of, stack_of, yielded
from presk.dialects.core.types import Axis, Tensor, tensor_of
from presk.dialects.syntax import origin_of
from presk.passes.core.cache.memory import ROW, SLOT, Scope, wrapped
from presk.passes.core.rewriting import captured, move_axis
from presk.support.dims import Dim

if TYPE_CHECKING:
    from presk.passes.core.cache.rows import Rows

_PARITY = Axis("parity", Dim.of(2))


def translate_fold(rows: Rows, fold: FoldOp, outer: Scope) -> None:
    is_timed = any(rows.time.axes(v) for op in fold.walk() for v in (*op.operands, *op.results))
    if rows.time.moves(fold.length):
        _along_time(rows, fold, outer)
    elif is_timed or any(map(rows.varies, captured(fold))):
        _for_each_row(rows, fold, outer)
    else:
        _for_all_rows(rows, fold, outer)


def _argument(body: Block, tensor: Tensor) -> SSAValue:
    return body.insert_arg(tensor.type, len(body.args))


def _layers(body: Block, stacked: Sequence[SSAValue]) -> list[SSAValue]:
    return [_argument(body, layer_of(tensor_of(value))) for value in stacked]


def _as_it_is(
    rows: Rows, fold: FoldOp, body: Block, arguments: Sequence[SSAValue]
) -> list[SSAValue]:
    """Copies a body that has no time axis into `body`, and gives what it yields."""

    def declare(_: Tensor) -> SSAValue:
        raise AssertionError("only a value with a time axis is kept")

    for old, new in zip(fold.block.args, arguments, strict=True):
        rows.bind_stored(old, new)
    rows.translate(fold.block, Scope(body, declare))
    return list(map(rows.whole, yielded(fold.block)))


def _for_all_rows(rows: Rows, fold: FoldOp, outer: Scope) -> None:
    body, initial = Block(), list(map(rows.whole, fold.initial))
    stacked, reverse = list(map(rows.whole, fold.stacked)), fold.reverse is not None
    arguments = [_argument(body, tensor_of(value)) for value in initial] + _layers(body, stacked)
    body.add_op(YieldOp(*_as_it_is(rows, fold, body, arguments)))
    outer.block.add_op(
        copy := FoldOp(fold.length, initial, stacked, body, origin_of(fold), reverse)
    )
    for old, new in zip(fold.results, copy.results):
        rows.bind_stored(old, new)


def _for_each_row(rows: Rows, fold: FoldOp, outer: Scope) -> None:
    """The rows go through each turn together. State that a turn declares has a layer for it."""
    body, build, carried = Block(), Builder(outer.block, origin_of(fold)), len(fold.initial)
    initial, stacked, outer_states = list(map(rows.own_rows, fold.initial)), [], list[int]()
    for old, new in zip(fold.carries, initial):
        rows.bind_rows(old, _argument(body, tensor_of(new)))
    for old, stack in zip(fold.layers, fold.stacked):
        if rows.is_stored(stack) or not (rows.varies(stack) or rows.time.axes(stack)):
            stacked.append(rows.stored(stack))
            rows.bind_stored(old, *_layers(body, stacked[-1:]))
        else:
            stacked.append(
                move_axis(build, rows.own_rows(stack), 0, int(not rows.time.axes(stack)))
            )
            rows.bind_rows(old, *_layers(body, stacked[-1:]))

    def declare(tensor: Tensor) -> SSAValue:
        outer_states.append(outer.new_state(stack_of(tensor, fold.length)))
        return _argument(body, tensor)

    rows.translate(fold.block, scope := Scope(body, declare))
    following = list(map(rows.own_rows, yielded(fold.block)))
    body.add_op(YieldOp(*following, *scope.states))
    stacked += [outer.states[n] for n in outer_states]
    reverse = fold.reverse is not None
    results = build.insert(
        FoldOp(fold.length, initial, stacked, body, build.origin, reverse)
    ).results
    for n, (old, new) in enumerate(zip(fold.results, results)):
        is_plain_stack = n >= carried and not rows.time.axes(old)
        rows.bind_rows(old, move_axis(build, new, int(is_plain_stack), 0))
    for n, new in zip(outer_states, results[len(following) :]):
        outer.states[n] = new


def _along_time(rows: Rows, fold: FoldOp, outer: Scope) -> None:
    """A fold over the rows, each of which takes one turn from its slot's state.

    A slot has two places for each carried value. A turn reads the one and writes the other, in
    place, so the order of the two does not matter.
    """
    body, build, carried = Block(), Builder(outer.block, origin_of(fold)), len(fold.initial)
    inside, memory, lead = Builder(body, build.origin), rows.memory, rows.time.lead(fold.length)
    if lead > 0 or (lead < 0 and any(last.first_use for last in fold.results[:carried])):
        raise not_causal(fold, "scans an axis of another length than the input's")
    if any(rows.varies(value) and not rows.time.axes(value) for value in captured(fold)):
        raise not_causal(fold, "scans with a value that differs from position to position")
    initial = list(map(rows.whole, fold.initial))
    shapes = [tensor_of(value) for value in initial]
    states = [outer.new_state(shape.with_axes((SLOT, _PARITY, *shape.axes))) for shape in shapes]
    place = build.op(RealOp, [memory.positions], "a->a")
    stacked = [
        memory.slots,
        wrapped(build, memory.positions, 2),
        wrapped(build, memory.position(build, -1, memory.bound), 2),
        build.map("le", place, build.constant(-lead)),
        *(rows.at(value, 0, lead) for value in fold.stacked),
    ]
    kept = [_argument(body, tensor_of(outer.states[n])) for n in states]
    slot, now, before, is_first, *elements = _layers(body, stacked)

    def previous(state: SSAValue, start: SSAValue) -> SSAValue:
        for index in (slot, before):
            labels = labels_of(tensor_of(state))
            state = inside.op(GatherOp, [state, index], f"{labels},->{labels[1:]}")
        return inside.map("where", is_first, start, state)

    def remembered(state: SSAValue, new: SSAValue) -> SSAValue:
        own = labels_of(tensor_of(new))
        fresh = fresh_labels(own)
        whole = next(fresh) + next(fresh) + own
        return inside.op(
            RememberOp, [state, new, slot, now], Subscripts((whole, own, "", ""), whole)
        )

    following = _as_it_is(rows, fold, body, [*map(previous, kept, initial), *elements])
    body.add_op(YieldOp(*map(remembered, kept, following), *following))
    given = [outer.states[n] for n in states]
    results = build.insert(FoldOp(ROW.length, given, stacked, body, build.origin)).results
    for n, new in zip(states, results):
        outer.states[n] = new
    for old, new in zip(fold.results, results[carried:]):
        rows.bind_rows(old, new)
