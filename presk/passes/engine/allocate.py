"""Gives each row its place in the store. Rows that are never live together share beats."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from presk.dialects import engine
from presk.dialects.engine import EngineOp, JobOp, JoinOp, MapOp, MatvecOp, PartOp, size_of
from presk.dialects.syntax import origin_of
from presk.engine.program import require_room
from presk.engine.tables import beats
from presk.passes.engine.fold_jobs import ends_at


@dataclass(eq=False)
class _Slot:
    beats: int
    start: int
    end: int
    """The first and the last op that use it."""
    first: int = 0


def _rows_of(op: Operation) -> list[SSAValue]:
    return [value for value in op.operands if isinstance(value.type, engine.RowType)]


def _accumulates(op: object) -> bool:
    return isinstance(op, MatvecOp) and op["kind"] == "add"


def _copy(op: EngineOp, operand: int) -> None:
    value = op.operands[operand]
    copy = MapOp([value], size_of(value), origin_of(op), kind="copy")
    Rewriter.insert_op(copy, InsertPoint.before(op))
    op.operands[operand] = copy.result


def _insert_copies(program: engine.ProgramOp) -> None:
    """A row is made where its join wants it, which can be one place only. A sum overwrites."""
    joined: set[SSAValue] = set()
    for op in program.all(JoinOp):
        for n, value in enumerate(op.operands):
            if not isinstance(value.owner, JobOp) or _accumulates(value.owner) or value in joined:
                _copy(op, n)
            joined.add(op.operands[n])
    order: dict[Operation, int] = {op: n for n, op in enumerate(program.ops)}
    for op in filter(_accumulates, program.ops):
        if op.operands[2] is op.operands[1] or not ends_at(op.operands[2], op, order):
            _copy(op, 2)
    output = program.ops[-1]
    if not isinstance(output.operands[0].owner, JobOp) or output.operands[0] in joined:
        _copy(output, 0)


class _Slots:
    def __init__(self, ops: list[EngineOp]) -> None:
        self.places: dict[SSAValue, tuple[_Slot, int]] = {}
        for op in (op for op in ops if isinstance(op, JoinOp)):
            slot, offset = _Slot(beats(size_of(op.result)), len(ops), 0), 0
            self.places[op.result] = slot, 0
            for value in op.operands:
                self.places[value] = slot, offset
                offset += beats(size_of(value))
        for number, op in enumerate(ops):
            if isinstance(op, PartOp):
                slot, offset = self.places[op.operands[0]]
                self.places[op.result] = slot, offset + op["beat"]
            elif op.GIVES is engine.RowType and op.result not in self.places:
                self.places[op.result] = _Slot(beats(size_of(op.result)), number, number), 0
            for value in (*_rows_of(op), *op.results):
                if value in self.places:
                    slot = self.places[value][0]
                    slot.start, slot.end = min(slot.start, number), number
        self._taken_over: dict[_Slot, _Slot] = {}
        for number, op in enumerate(ops):
            self._work_in_place(op, number)

    def slot_of(self, value: SSAValue) -> _Slot:
        slot = self.places[value][0]
        return self._taken_over.get(slot, slot)

    def _work_in_place(self, op: EngineOp, number: int) -> None:
        is_map = isinstance(op, MapOp) and op["kind"] != "swap"
        if not is_map and not _accumulates(op):
            return
        source, *others = op.operands if is_map else [op.operands[2]]
        old, new = self.slot_of(source), self.slot_of(op.result)
        is_whole = old.beats == new.beats == beats(size_of(source))
        is_apart = all(value is source or self.slot_of(value) is not old for value in others)
        if is_whole and is_apart and old.end == number:
            old.end, self._taken_over[new] = new.end, old


def _place(slots: list[_Slot], rows: int) -> int:
    """The largest first, each at the lowest beat that is free for all of its life."""
    placed: list[_Slot] = []
    for slot in sorted(slots, key=lambda slot: -slot.beats):
        live = (each for each in placed if each.start <= slot.end and slot.start <= each.end)
        for other in sorted(live, key=lambda each: each.first):
            if slot.first + rows * slot.beats > other.first:
                slot.first = max(slot.first, other.first + rows * other.beats)
        placed.append(slot)
    return max(slot.first + rows * slot.beats for slot in placed)


@dataclass(frozen=True)
class AllocateStorePass(ModulePass):
    """Engine to engine: gives each row a `place` (first beat, beats a row, offset) by liveness.

    A Map works in place on a row that ends there. Refuses a build that has too few rows or beats.
    Changes no bit.
    """

    name = "engine-allocate-store"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        program = engine.only_program(op)
        build = program.target
        require_room("rows a context", rows := program["sequences"] // build.contexts, build.rows)
        require_room("entries of table 0", len(program.all(JobOp)), build.table_entries)
        _insert_copies(program)
        slots = _Slots(program.ops)
        program["store"] = _place(list(dict.fromkeys(map(slots.slot_of, slots.places))), rows)
        require_room("store beats", program["store"], build.store_beats)
        for value, (_, offset) in slots.places.items():
            assert isinstance(value.owner, EngineOp)
            slot = slots.slot_of(value)
            value.owner["place"] = slot.first, slot.beats, offset
