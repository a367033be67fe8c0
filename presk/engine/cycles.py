"""The cycle model: what a job costs for one row, with granules of one line and no stall."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from presk.engine.build import Build
from presk.engine.layout import TILE, group_lines, row_lines, tiles
from presk.engine.tables import LANES, SLOW, Block, Job, MatvecFn, Op, Tensor, beats

OVERHEAD: dict[int, int] = {
    Op.LOAD: 8,
    Op.MATVEC: 13,
    Op.MAP: 7,
    Op.REDUCE: 12,
    Op.APPEND: 6,
    Op.ATTEND: 18,
}
"""The cycles of a job that depend on no size. These and the rest are the circuit's."""
SLOW_DEPTH = 12
"""From the slow unit's last operand to its result, beyond an ordinary Map's."""
SEARCH_DEPTH = 5
"""What the arg-max adds to a Matvec."""
QUANTIZER_DEPTH = 3
"""What the activations' way to their buffer takes beyond the lines' way from the port."""
SOFTMAX_DEPTH = 22
"""From a round's last key to its first weight."""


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
            return self._matvec(self.tensors[job.entry], job.fn)
        if job.op == Op.MAP and job.fn in SLOW:
            return Cost(beats(job.n) * build.slow + SLOW_DEPTH)
        if job.op in (Op.MAP, Op.REDUCE):
            return Cost(beats(job.n))
        block = self.blocks[job.entry]
        if job.op == Op.APPEND:
            # Nothing waits for a write.
            return Cost(2 * block.heads * beats(block.width), 2 * block.heads * row_lines(block))
        return self._attend(block, job.n, min(position + 1, block.window))

    def _matvec(self, tensor: Tensor, fn: int) -> Cost:
        channels, groups, lines = self.build.channels, beats(tensor.n), group_lines(tensor)
        starting = max(self.build.latency, beats(TILE) * tiles(tensor.k) + QUANTIZER_DEPTH)
        rounds_before, in_last = divmod(groups - 1, channels)
        streaming = rounds_before * max(lines, channels) + lines
        ending = in_last + 1 + SEARCH_DEPTH * (fn == MatvecFn.GREEDY)
        return Cost(starting + streaming + ending, groups * lines)

    def _attend(self, block: Block, heads: int, rows: int) -> Cost:
        build, width, lines = self.build, beats(block.width), rows * row_lines(block)
        side_by_side, bursts = build.attend_lanes // LANES, -(-lines // build.channels)
        cycles = 0
        for first in range(0, heads, side_by_side):
            active = min(side_by_side, heads - first)
            # Two bursts are at hand when a pass starts; the others take a cycle a head to arrive.
            at_hand = (lines - (bursts - 2) * build.channels) * width // row_lines(block)
            a_pass = max(rows * width, (bursts - 2) * active + at_hand if bursts > 2 else 0)
            queries = active * width + 1
            waiting = max(queries, build.latency + active + 3) if first == 0 else queries
            summing = max(a_pass + 2, rows + 5)
            dividing = (active * width - 1) * build.slow + 1
            cycles += waiting + a_pass + SOFTMAX_DEPTH + summing + dividing
        return Cost(cycles + build.slow - 1, 2 * block.heads * lines)


def bandwidth_share(cost: Cost, build: Build) -> float:
    return cost.lines / (build.channels * cost.cycles) if cost.cycles else 0.0
