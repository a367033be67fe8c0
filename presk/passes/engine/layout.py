"""Lays the card's memory out: matrices, then vectors, then a region for each sequence."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk.dialects import engine
from presk.engine.layout import block_lines, tensor_lines
from presk.engine.program import require_room
from presk.engine.tables import beats


@dataclass(frozen=True)
class LayoutMemoryPass(ModulePass):
    """Engine to engine: gives tensors and vectors their `line`, and blocks their `offset`.

    The ring is as long as the largest window. Refuses a build with too short a ring, or too little
    memory. Changes no bit.
    """

    name = "engine-layout-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        program = engine.only_program(op)
        build, blocks = program.target, program.all(engine.BlockOp)
        program["ring_rows"] = max((block["window"] for block in blocks), default=1)
        require_room("ring rows", program["ring_rows"], build.max_ring_rows)
        program["base"] = program["regions"] = program["region"] = 0
        for tensor in program.all(engine.TensorOp):
            tensor["line"] = program["base"]
            program["base"] += tensor_lines(tensor.entry, build.channels)
        for vector in program.all(engine.VectorOp):
            vector["line"] = program["regions"]
            program["regions"] += beats(vector["n"]) * (vector["positions"] or 1)
        # Each region starts on the first channel.
        program["regions"] += -program["regions"] % build.channels
        for block in blocks:
            block["offset"] = program["region"]
            program["region"] += block_lines(block.entry, program["ring_rows"])
        program["region"] += -program["region"] % build.channels
        require_room("lines a channel", program.channel_lines, build.channel_lines)
