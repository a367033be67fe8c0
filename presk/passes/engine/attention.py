"""Follows values along earlier positions, from the cache to an Append and an Attend job.

The axis of those positions has length 1 here: each step of a softmax is a stage of the whole row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from xdsl.ir import SSAValue

from presk.analysis.formats import VIEWS, reduction_kind
from presk.dialects import engine
from presk.dialects.core.base import TensorOp, without
from presk.dialects.core.elementwise import ConstantOp, LengthOp, MapOp, RealOp
from presk.dialects.core.indexing import PositionsOp, ShiftOp
from presk.dialects.core.meaning import Evaluation
from presk.dialects.core.reductions import ContractOp, ReductionOp
from presk.dialects.core.types import tensor_of
from presk.dialects.core.views import BroadcastOp, SliceOp
from presk.dialects.realize import RoundOp
from presk.engine.layout import MAX_HEAD_WIDTH
from presk.engine.tables import LANES
from presk.interp.floats import BINARY64, apply
from presk.passes.engine.chip import refusal
from presk.passes.engine.constants import ROWS, by_position
from presk.passes.engine.elements import Ids
from presk.passes.engine.rows import Rows, spelled
from presk.support import step
from presk.support.diagnostics import PreskError
from presk.support.dims import ZERO

_MASK_ELEMENTS = 1 << 22
_CHECKED_WHOLE = 4096
_ONLY_ATTENTION = (
    "earlier positions can be read only by attention: a softmax of scaled products of queries"
    " and keys, which weighs values"
)
_STEPS = {
    ("max", "scores"): "top",
    ("sub", "scores", "top"): "shifted",
    ("exp", "scores"): "powers",
    ("exp", "shifted"): "powers",
    ("sum", "powers"): "total",
    ("div", "powers", "total"): "weights",
}
"""The stage that an operation makes of its operands' stages."""


@dataclass(frozen=True, eq=False)
class _Scores:
    queries: Ids
    keys: Ids
    """Both [head, width]."""


@dataclass(frozen=True, eq=False)
class Past:
    """At the stage `cached`, `ids` are the newest of it. Later they number the heads."""

    stage: str
    ids: Ids
    scores: _Scores | None = None
    scale: float = 1.0
    window: int | None = None
    shift: int | None = None
    """The window of the largest score, if that was subtracted. It must cancel in the division."""


def _is_convex(mask: SSAValue) -> bool:
    """Whether it only compares shifted positions, and wants all the comparisons to hold."""
    if not isinstance(op := mask.owner, TensorOp):
        return True
    compares = isinstance(op, MapOp) and op.function.data in ("and", "le", "lt", "add", "sub")
    is_affine = isinstance(op, BroadcastOp | ConstantOp | LengthOp | PositionsOp | RealOp | ShiftOp)
    return (compares or is_affine) and all(map(_is_convex, op.operands))


Operand = Past | Ids | SSAValue


class Attention:
    def __init__(self, rows: Rows, dims: dict[str, int], narrow: bool) -> None:
        """With `narrow` the cache is `f16`, whatever the realization says."""
        self._rows, self._dims, self._narrow = rows, dims, narrow
        self._elements, self._constants = rows.elements, rows.elements.constants
        self._windows: dict[SSAValue, int] = {}

    def lower(self, op: TensorOp, operands: Sequence[Operand]) -> Past | Ids:
        """Of an op with an operand that is a `Past`."""
        first = operands[0]
        if isinstance(first, Past) and isinstance(op, (*VIEWS, RoundOp)):
            return self._view(op, first)
        arrays = [each.ids if isinstance(each, Past) else each for each in operands]
        at = Evaluation(op, arrays, self._dims, BINARY64)
        if isinstance(op, ContractOp):
            return self._contract(op, at, operands)
        if isinstance(op, MapOp):
            return self._map(op, at, operands)
        if isinstance(op, ReductionOp) and isinstance(first, Past) and self._is_along_time(op, at):
            function = (reduction_kind(op) or "").replace("greatest", "max")
            window = self._agreed(first.window, *map(self._window, operands[1:]))
            stage = self._stage(function, first)
            return replace(first, stage=stage, ids=at.rows(0)[..., 0], window=window)
        raise self._refused()

    def _refused(self, why: str = _ONLY_ATTENTION) -> PreskError:
        return refusal(why, self._rows.origin)

    def _stage(self, function: str, *operands: Past) -> str:
        if (stage := _STEPS.get((function, *(each.stage for each in operands)))) is None:
            raise self._refused()
        return stage

    def _time(self, op: TensorOp) -> str:
        """The labels that run along earlier positions."""
        lengths = op.extents.items()
        return "".join(x for x, n in lengths if {step.PAST, step.CAPACITY} & set(n.variables))

    def _is_along_time(self, op: TensorOp, at: Evaluation) -> bool:
        summed = op.labels.consumed
        return without(summed, self._time(op)) != summed and at.count(summed) == 1

    def _view(self, op: TensorOp, past: Past) -> Past:
        if isinstance(op, RoundOp):
            if op.to.data not in ("f32", "f64"):
                raise self._refused(f"attention computes in f32, and cannot round to {op.to.data}")
            return past
        labels, time = op.labels, self._time(op)
        if set(time) & set(labels.consumed):
            is_whole = isinstance(op, SliceOp) and op.start.data == ZERO and labels.produced
            if not is_whole or str(op.extents[labels.produced]) != step.PAST:
                raise self._refused()
        return replace(past, ids=apply(op, [past.ids], self._dims))

    def _map(self, op: MapOp, at: Evaluation, operands: Sequence[Operand]) -> Past:
        function = op.function.data
        places = [n for n, each in enumerate(operands) if isinstance(each, Past)]
        pasts = [each for each in operands if isinstance(each, Past)]
        first = replace(pasts[0], ids=at.operand(places[0]))
        if function == "where" and places == [1] and self._number(operands[2]) == 0:
            if first.stage not in ("powers", "weights"):
                raise self._refused()
            return replace(first, window=self._agreed(first.window, self._window(operands[0])))
        if (function, places) in (("mul", [0]), ("mul", [1]), ("div", [0])):
            factor = self._number(operands[1 - places[0]])
            if not factor or first.stage != "scores":
                raise self._refused()
            return replace(first, scale=first.scale * (factor if function == "mul" else 1 / factor))
        stage = self._stage(function, *pasts) if len(pasts) == len(operands) else None
        if stage is None or any(
            (past.scores, past.scale, past.shift) != (first.scores, first.scale, first.shift)
            or not np.array_equal(at.operand(n), first.ids)
            for n, past in zip(places, pasts)
        ):
            raise self._refused()
        if stage == "shifted":
            return replace(first, stage=stage, shift=pasts[1].window or self._constants.context)
        return replace(first, stage=stage, window=self._agreed(*(past.window for past in pasts)))

    def _number(self, operand: Operand) -> float | None:
        if not isinstance(operand, SSAValue) or not self._constants.is_static(operand):
            return None
        return self._elements.scalar(self._elements.constant(operand).reshape(-1))

    def _agreed(self, *windows: int | None) -> int | None:
        if len(found := set(filter(None, windows))) > 1:
            raise self._refused("the steps of its softmax have different masks")
        return next(iter(found), None)

    def _window(self, mask: Operand) -> int:
        """How many positions each query sees, its own included."""
        constants, context = self._constants, self._constants.context
        failure = self._refused("a mask must keep the last so many positions, and no others")
        if not isinstance(mask, SSAValue) or constants.reads_weights(mask) or not by_position(mask):
            raise failure
        if mask in self._windows:
            return self._windows[mask]
        lengths, times = tensor_of(mask).lengths, np.arange(context)
        others = [n for n, length in enumerate(lengths) if length != ROWS]
        along = max(others, key=lambda n: (lengths[n].constant == context, n), default=None)
        if along is None or lengths[along].constant != context:
            raise failure

        def kept(positions: np.ndarray) -> np.ndarray:
            found = constants.evaluate(mask, positions.tolist())
            return np.moveaxis(found, (lengths.index(ROWS), along), (-2, -1))

        window = int(kept(times[-1:]).reshape(-1, context)[0].sum())
        checked = times
        if context > _CHECKED_WHOLE:
            if not _is_convex(mask):
                raise self._refused(f"this mask is checked only up to {_CHECKED_WHOLE} positions")
            # Straight edges that pass through these points are the window's.
            checked = np.clip(
                [0, 1, 2, *range(window - 3, window + 3), context - 1], 0, context - 1
            )
        for positions in np.array_split(checked, -(-len(checked) * context // _MASK_ELEMENTS)):
            ages = positions[:, None] - times
            if not window or (kept(positions) != ((ages >= 0) & (ages < window))).any():
                raise failure
        self._windows[mask] = window
        return window

    def _contract(self, op: ContractOp, at: Evaluation, operands: Sequence[Operand]) -> Past | Ids:
        stages = [each.stage if isinstance(each, Past) else "row" for each in operands[:2]]
        if sorted(stages) == ["cached", "row"] and not operands[2:]:
            side = stages.index("cached")
            if isinstance(queries := operands[1 - side], SSAValue):
                given = [self._elements.constant(queries), at.operands[side]]
                at = Evaluation(op, given if side else given[::-1], self._dims, BINARY64)
            if set(self._time(op)) & set(op.labels.consumed):
                raise self._refused()
            width = at.count(op.labels.consumed)
            scores = _Scores(*(at.rows(n).reshape(-1, width) for n in (1 - side, side)))
            heads = np.arange(len(scores.keys)).reshape(at.shape(op.labels.result))
            return Past("scores", heads, scores)
        if sorted(stages) != ["cached", "weights"] or not self._is_along_time(op, at):
            raise self._refused()
        side = stages.index("cached")
        weights = operands[1 - side]
        assert isinstance(weights, Past)
        window = self._agreed(weights.window, *map(self._window, operands[2:]))
        heads, values = (at.rows(n).reshape(-1) for n in (1 - side, side))
        order, counts = np.argsort(heads, kind="stable"), np.unique(heads, return_counts=True)
        if window is None or len(set(counts[1])) != 1:
            raise self._refused()
        result = np.empty_like(values)
        by_head = values[order].reshape(len(counts[0]), -1)
        result[order] = self._attend(weights, counts[0], by_head, window).reshape(-1)
        return result.reshape(at.shape(op.labels.result))

    def _attend(self, weights: Past, heads: np.ndarray, values: Ids, window: int) -> Ids:
        """The output of each of `heads`, given its row of `values`."""
        assert weights.scores is not None
        rows = self._rows
        queries, keys = weights.scores.queries[heads], weights.scores.keys[heads]
        sharers: dict[bytes, list[int]] = {}
        for head, cached in enumerate(np.hstack([keys, values])):
            sharers.setdefault(cached.tobytes(), []).append(head)
        is_even = len(set(map(len, sharers.values()))) == 1
        groups = np.array([*sharers.values()]) if is_even else np.arange(len(heads))[:, None]
        order, kept = groups.reshape(-1), groups[:, 0]
        width = -(-max(keys.shape[1], values.shape[1]) // LANES) * LANES
        if width > MAX_HEAD_WIDTH:
            raise self._refused(f"its heads have {width} values, and at most {MAX_HEAD_WIDTH}")

        def row(ids: Ids) -> SSAValue:
            ids = rows.computed(ids.reshape(-1)).reshape(ids.shape)
            return rows.row(np.pad(ids, ((0, 0), (0, width - ids.shape[1]))).reshape(-1))

        kind, cached = self._format(keys[kept], values[kept])
        shape = {"kind": kind, "heads": len(kept), "width": width, "window": window}
        block = rows.add(engine.BlockOp(origin=rows.origin, **shape)).result
        rows.add(engine.AppendOp([block, *map(row, cached)], origin=rows.origin))
        inputs, scale = [block, row(queries[order])], spelled(weights.scale)
        mixed = rows.emit(engine.AttendOp, inputs, len(order) * width, imm=scale)
        result = np.empty_like(values)
        result[order] = self._elements.stored(mixed).reshape(-1, width)[:, : values.shape[1]]
        return result

    def _format(self, keys: Ids, values: Ids) -> tuple[str, list[Ids]]:
        """The cache's, and what is appended to it."""
        elements, both = self._elements, [keys, values]
        narrowed = [elements.function_of(each) == "narrow" for each in both]
        if all(narrowed):
            return "f16", [np.sign(each) * elements.arguments(each)[0] for each in both]
        return "f16" if self._narrow else "f32", both
