"""The cycle model: what a job costs for one row, on memory that never stalls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from presk.engine.build import Build
from presk.engine.layout import group_lines, row_lines
from presk.engine.tables import LANES, SLOW, Block, Job, Op, Tensor, TensorFormat, beats

OVERHEAD: dict[int, int] = {
    Op.LOAD: 8,
    Op.MATVEC: 8,
    Op.MAP: 8,
    Op.REDUCE: 12,
    Op.APPEND: 8,
    Op.ATTEND: 8,
}
"""The cycles of a job that depend on no size."""


class Cost(NamedTuple):
    cycles: int
    lines: int = 0
    """The useful lines that it moves to or from memory."""


@dataclass(frozen=True)
class CycleModel:
    build: Build
    tensors: Sequence[Tensor]
    blocks: Sequence[Block]

    def cost(self, job: Job, position: int) -> Cost:
        cycles, lines = self._work(job, position)
        return Cost(OVERHEAD[job.op] + cycles, lines)

    def _work(self, job: Job, position: int) -> Cost:
        build = self.build
        if job.op == Op.LOAD:
            return Cost(build.latency + beats(job.n), beats(job.n))
        if job.op == Op.MATVEC:
            return self._matvec(self.tensors[job.entry])
        if job.op == Op.MAP:
            return Cost(beats(job.n) * (build.slow if job.fn in SLOW else 1))
        if job.op == Op.REDUCE:
            return Cost(beats(job.n))
        block = self.blocks[job.entry]
        if job.op == Op.APPEND:
            moved = 2 * block.heads * beats(block.width)
            return Cost(build.latency + moved, 2 * block.heads * row_lines(block))
        return self._attend(block, job.n, min(position + 1, block.window))

    def _matvec(self, tensor: Tensor) -> Cost:
        build, groups = self.build, beats(tensor.n)
        channels = build.channels
        if tensor.format == TensorFormat.F32:
            channels = min(channels, build.attend_lanes // LANES)
        streaming = -(-groups // channels) * group_lines(tensor)
        return Cost(build.latency + beats(tensor.k) + streaming, groups * group_lines(tensor))

    def _attend(self, block: Block, heads: int, rows: int) -> Cost:
        build = self.build
        lines = 2 * block.heads * rows * row_lines(block)
        products = 2 * rows * heads * block.width
        streaming = max(-(-lines // build.channels), -(-products // build.attend_lanes))
        softmax = (2 + build.slow) * beats(rows) + build.slow * beats(block.width)
        return Cost(build.latency + streaming + heads * softmax, lines)


def bandwidth_share(cost: Cost, build: Build) -> float:
    return cost.lines / (build.channels * cost.cycles) if cost.cycles else 0.0
