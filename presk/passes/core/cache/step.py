"""The step's interface: its arguments, and its results at the picked rows."""

from __future__ import annotations

from contextlib import suppress

from xdsl.ir import Block, SSAValue

from presk.analysis.causality import Time, not_causal, reach_of
from presk.dialects.core.base import Subscripts, TensorOp, fresh_labels
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.elementwise import RealOp
from presk.dialects.core.indexing import GatherOp, RememberOp
from presk.dialects.core.reductions import CheckOp
from presk.dialects.core.structure import Argument, FunctionOp, Interface, YieldOp, yielded
from presk.dialects.core.types import Axis, Tensor, tensor_of
from presk.dialects.syntax import origin_of
from presk.passes.core.cache.memory import ROW, Memory, Scope, ring_length
from presk.passes.core.cache.rows import Rows, WholePastNeededError
from presk.passes.core.liveness import remove_unused
from presk.passes.core.rewriting import captured, move_axis
from presk.support import step
from presk.support.dims import Dim

_PICK = Axis("pick", Dim.of(step.PICKED))


def build_step(function: FunctionOp, time: Time, rings: bool = True) -> FunctionOp:
    """It has `rings` only if every op allows it, and they are shorter than the longest sequence."""
    reach, bound = reach_of(function, time), dict(function.interface.data.dims)[time.variable]
    longest = bound and bound.constant
    if rings and reach is not None and (longest is None or longest > ring_length(reach)):
        with suppress(WholePastNeededError):
            return _build(function, time, reach)
    return _build(function, time, None)


def _build(function: FunctionOp, time: Time, reach: int | None) -> FunctionOp:
    block, arguments = Block(), []
    build = Builder(block, origin_of(function))

    def argument(name: str, role: str, tensor: Tensor) -> SSAValue:
        arguments.append(Argument(name, role))
        return block.insert_arg(tensor.type, len(block.args))

    def table(name: str, axis: Axis, bound: str) -> SSAValue:
        value = argument(name, "input", Tensor("idx", (axis,), Dim.of(bound)))
        value.name_hint = name.removeprefix("$")
        return value

    slots = table(step.SLOTS, ROW, step.SEQUENCES)
    positions = table(step.POSITIONS, ROW, step.CAPACITY)
    picks = table(step.PICKS, _PICK, step.ROWS)
    scope = Scope(block, lambda t: argument(f"$state{len(scope.states)}", "state", t))
    rows = Rows(time, Memory(slots, positions, reach))
    for old, described in function.arguments.items():
        tensor = tensor_of(old)
        if described.role == "input" and (axes := time.axes(old)):
            others = (axis for n, axis in enumerate(tensor.axes) if n != axes[0])
            new = argument(described.name, "input", tensor.with_axes((ROW, *others)))
            rows.bind_rows(old, move_axis(build, new, 0, axes[0]))
        else:
            new = argument(described.name, described.role, tensor)
            rows.bind_stored(old, new)
        new.name_hint = old.name_hint
    rows.translate(function.block, scope)

    if any(len(time.axes(value)) > 1 for value in yielded(function.block)):
        raise not_causal(function, "returns a tensor with two time axes")
    results = [rows.per_row(value) for value in yielded(function.block)]
    results = _Picker(build, picks, scope.states).pick([*results, positions])
    _check_length(build, results.pop(), _least_length(function, time))
    build.insert(YieldOp(*results, *scope.states))
    remove_unused(block)
    interface = Interface(tuple(arguments), _dims(function, time, block, rows.memory))
    return FunctionOp(function.entry.data, interface, block, origin_of(function))


def _dims(
    function: FunctionOp, time: Time, block: Block, memory: Memory
) -> tuple[tuple[str, Dim | None], ...]:
    declared = dict(function.interface.data.dims)
    tensors = [tensor_of(argument) for argument in block.args]
    if any(time.moves(dim) for tensor in tensors for dim in (*tensor.lengths, tensor.bound)):
        limit = time.length  # the parameters were made for one window
    else:
        bound = declared.pop(time.variable)
        limit = bound and time.length.substitute({time.variable: bound})
    rows = step.ROWS, Dim.of(step.PIECE) if memory.has_rings else None
    added = (step.PICKED, step.SEQUENCES, step.CAPACITY)
    return (*declared.items(), rows, *((name, None) for name in added), (step.PAST, limit))


def _least_length(function: FunctionOp, time: Time) -> int:
    """The shortest input at which no axis is negative and every result has its last element."""
    least = int(time.length.offset)
    for op in function.body.walk():
        if time.reads_the_end(op):
            assert isinstance(op, TensorOp)
            (index,) = (i for i in op.index_form()[0].reads()[0].indices if time.moves(i.offset))
            least = max(least, -time.lead(index.offset))
    for value in yielded(function.block):
        lengths = tensor_of(value).lengths
        least = max([least, *(1 - time.lead(lengths[axis]) for axis in time.axes(value))])
    return least


def _check_length(build: Builder, positions: SSAValue, least: int) -> None:
    if least > 1:
        reached = build.map("le", build.constant(least - 1), build.op(RealOp, [positions], "a->a"))
        build.op(CheckOp, [reached], "a->", message=f"the sequence needs {least} positions or more")


class _Picker:
    """Computes at the picked rows alone whatever the state does not need, such as the logits."""

    def __init__(self, build: Builder, picks: SSAValue, states: list[SSAValue]) -> None:
        self._build, self._picks = build, picks
        self._picked: dict[SSAValue, SSAValue] = {}
        ops = list(build.block.ops)
        at_every_row = set(states)
        for op in reversed(ops):
            whole = not isinstance(op, TensorOp) or isinstance(op, RememberOp)
            if whole or at_every_row.intersection(op.results):
                at_every_row.update(captured(op), op.results)
        for op in ops:
            if isinstance(op, TensorOp) and op.result not in at_every_row and _has_rows(op.result):
                picked = op.rebuilt(self.pick(list(op.operands)), dims={step.ROWS: _PICK.length})
                self._picked[op.result] = build.insert(picked).result

    def pick(self, values: list[SSAValue]) -> list[SSAValue]:
        return [self._pick(value) if _has_rows(value) else value for value in values]

    def _pick(self, value: SSAValue) -> SSAValue:
        if value not in self._picked:
            tensor = tensor_of(value)
            labels = labels_of(tensor)
            row, pick = labels[tensor.lengths.index(ROW.length)], next(fresh_labels(labels))
            subscripts = Subscripts((labels, pick), labels.replace(row, pick))
            self._picked[value] = self._build.op(GatherOp, [value, self._picks], subscripts)
        return self._picked[value]


def _has_rows(value: SSAValue) -> bool:
    return ROW.length in tensor_of(value).lengths
