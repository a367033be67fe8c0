"""Writes each job as its entry of table 0."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from presk.dialects import engine
from presk.dialects.engine import entry_of, place_of, size_of
from presk.engine.program import require_room
from presk.engine.tables import (
    FUNCTIONS,
    LANES,
    OFFSETS,
    Job,
    Op,
    Slot,
    Table,
    beats,
    float_bits,
    operand,
)

_ENTRIES = {
    Table.TENSORS: engine.TensorOp,
    Table.VECTORS: engine.VectorOp,
    Table.BLOCKS: engine.BlockOp,
}


class _Encoder:
    def __init__(self, program: engine.ProgramOp) -> None:
        self.slots: dict[Slot, int] = {}
        self._numbers = {
            op.result: n for kind in _ENTRIES.values() for n, op in enumerate(program.all(kind))
        }

    def _operand(self, value: SSAValue) -> int:
        first, size, offset = place_of(value)
        require_room("beats in a slot", offset + 1, OFFSETS)
        return operand(self.slots.setdefault(Slot(first, size), len(self.slots)), offset)

    def job(self, op: engine.JobOp) -> Job:
        code = Op[op.name.removeprefix("engine.").upper()]
        rows = [value for value in op.operands if value not in self._numbers]
        rows = rows[:1] if code == Op.MATVEC else rows
        a, b = [*map(self._operand, rows), 0, 0][:2]
        job = Job(
            code.value,
            FUNCTIONS[code][op["kind"].upper()].value if code in FUNCTIONS else 0,
            self._operand(op.result) if op.results else 0,
            a,
            b,
            size_of(rows[0] if rows else op.result),
            self._numbers.get(op.operands[0], 0),
            float_bits(float(op["imm"] or 0)),
            op["distance"] or 0,
        )
        if code == Op.MATVEC:
            return job._replace(n=entry_of(op, engine.TensorOp)["n"])
        if code == Op.ATTEND:
            return job._replace(n=job.n // entry_of(op, engine.BlockOp)["width"])
        if code == Op.MAP and rows[1:]:
            size = size_of(rows[1])
            return job._replace(period=1 if size == 1 < job.n else LANES * beats(size))
        return job


@dataclass(frozen=True)
class EncodePass(ModulePass):
    """Engine to engine: gives each job its `word`, and the program its table of `slots`.

    Tensors, vectors and blocks are numbered in order. Refuses a build whose tables are too short.
    """

    name = "engine-encode"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        program = engine.only_program(op)
        encoder, jobs = _Encoder(program), program.all(engine.JobOp)
        for job in jobs:
            job["word"] = tuple(encoder.job(job))
        program["slots"] = tuple(chain(*encoder.slots))
        sizes = {Table.JOBS: len(jobs), Table.SLOTS: len(encoder.slots)}
        sizes |= {table: len(program.all(kind)) for table, kind in _ENTRIES.items()}
        for table, size in sizes.items():
            require_room(f"entries of table {table.value}", size, program.target.table_entries)
