"""Fetches what a blocked product reads next, a share with each of its register tiles.

A chain's runs of memory are too short for the CPU to see them coming.
"""

from __future__ import annotations

from collections.abc import Mapping

from presk.analysis.blocking import LINE
from presk.analysis.nests import Product, read_behind
from presk.dialects.core.index_form import Expr, variables
from presk.dialects.kernel.instructions import PrefetchOp
from presk.dialects.realize import Schedule
from presk.numerics.layouts import STORAGE_BYTES
from presk.passes.realize_to_kernel.integers import Int
from presk.passes.realize_to_kernel.points import Point

_MAX_SHARE = 16
"""Lines of a factor that one register tile asks for."""


class Lookahead:
    """For tiles of at most `blocks` blocks of rows by `panels` panels."""

    def __init__(self, product: Product, schedule: Schedule, blocks: int, panels: int) -> None:
        self._product, self._schedule = product, schedule
        self._blocks, self._panels = blocks, panels
        *_, self._summed = product.reduction.over

    def rows(self, rows: list[Point], panel: Int, depth: int) -> None:
        """`depth` terms of the left factor, from each of these points, which need not exist."""
        unsure = dict.fromkeys((*self._product.rows, *self._product.reduction.over), 0)
        line = LINE // STORAGE_BYTES[rows[0].around.format]
        share = -(-depth // (line * self._panels))
        for row in rows:
            for n in range(share):
                ahead = {**unsure, self._summed: (panel * share + n) * line}
                prefetch(row, self._product.left, ahead)

    def chain(self, corner: Point, block: Int, panel: Int) -> None:
        """Both factors, whose terms are far apart. `corner` is a register tile's first term."""
        product, schedule, emit = self._product, self._schedule, corner.around.emit
        line, depth = LINE // STORAGE_BYTES[corner.around.format], schedule.depth
        share = min(-(-depth // self._blocks), _MAX_SHARE)
        first = emit.least(block * share, depth - share)
        for n in range(share):
            for lane in range(0, schedule.width, line):
                prefetch(corner, product.right, {self._summed: first + n, product.lanes: lane})
        # The blocks whose rows lie in one line take turns.
        turns = max(line // schedule.rows, 1)
        turn = block - emit.quotient(block, turns) * turns
        share = min(-(-depth // (turns * self._panels)), _MAX_SHARE)
        for n in range(share):
            term = (turn * self._panels + panel) * share + n
            prefetch(corner, product.left, {self._summed: term})


def prefetch(point: Point, factor: Expr, ahead: Mapping[str, Int | int]) -> None:
    """The place need not exist, so no index that `ahead` names may be looked up."""
    read = read_behind(factor)
    lookups = (
        t for i in (read.indices if read else ()) for t, _ in i.terms if not isinstance(t, str)
    )
    if read is None or any(variables(lookup) & ahead.keys() for lookup in lookups):
        return
    at = point.moved({variable: point.at[variable] + n for variable, n in ahead.items()})
    pointer, displacement = point.around.place(read.source).address(at.coordinates(read.indices))
    point.around.emit.effect(PrefetchOp.make((displacement,), [pointer], None))
