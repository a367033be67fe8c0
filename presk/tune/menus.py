"""The realizations that a solve chooses among, with their estimated costs and losses."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from presk.numerics.grouped import ARITHMETIC, WIDTHS
from presk.numerics.realization import plain_record
from presk.tune.budget import Budget
from presk.tune.knapsack import Choice, Picks
from presk.tune.subject import Progress, Sample, Subject

if TYPE_CHECKING:
    from presk.tune.plan import Item, Plan

Record = dict[str, Any]

F32: Record = plain_record("f32")

_GROUPS = (64, 32)
_ROWS = 32
"""Of a head, that share a width."""
_POOLED = 0.1
"""The share of a row's estimate that is its matrix's mean: other text has other words."""
_ACTIVATION_NOISE = {8: 3e-5, 16: 0.0}
"""Beside `rounding.NOISE`. It is less than the true noise, as the weights' estimates are."""
_PROMPT_OPERATIONS = 0.53
"""What a unit of `ARITHMETIC` costs in a generation, in float operations a weight and a token."""
_ROW_OPERATIONS = 1.0
"""What it costs for the generated row itself."""
_TIE_BREAK = 0.01


@dataclass(frozen=True)
class _Part:
    """Indices of a parameter's first axis that share a width."""

    key: str
    count: int
    weights: int
    loss: float
    is_head: bool


class Widths:
    """Integer weights with rewrites and compensated rounding: a width for each part."""

    def __init__(self, subject: Subject, budget: Budget, plan: Plan, group: int) -> None:
        self._subject, self._budget, self._plan, self._group = subject, budget, plan, group
        self.widths = [b for b in WIDTHS if budget.allows(f"int{b}")]
        self._parts = [part for item in plan.items for part in _parts(item)]

    @staticmethod
    def of(
        subject: Subject, budget: Budget, fitting: list[Sample], progress: Progress
    ) -> Widths | None:
        """None if no matrix can have groups."""
        if not any(budget.allows(f"int{bits}") for bits in WIDTHS):
            return None
        if (probing := subject.probing(fitting)) is None:
            return None
        from presk.tune.plan import prepare

        shapes, softmax = probing.weights.shapes(), budget.bounds_only_softmax
        lengths = [n for name in subject.matrices for n in shapes.get(name, ())[-2:]]
        batches = [(sample.values, sample.dims) for sample in probing.samples]
        arguments = subject.path, probing.options, probing.weights, batches, softmax
        for group in (group for group in _GROUPS if any(n % group == 0 for n in lengths)):
            plan = prepare(*arguments, probing.threads, progress, group, memo=subject.memo)
            if plan.items:
                return Widths(subject, budget, plan, group)
        return None

    def choices(self, activations: int) -> list[list[Choice]]:
        from presk.tune.rounding import NOISE

        floor = _ACTIVATION_NOISE[activations]
        return [
            [
                Choice(part.weights * self._cost(part, bits), part.loss * (NOISE[bits] + floor))
                for bits in self.widths
            ]
            for part in self._parts
        ]

    def mean_bits(self, picks: Picks) -> float:
        bits = sum(part.weights * self.widths[n] for part, n in zip(self._parts, picks))
        return bits / sum(part.weights for part in self._parts)

    def _bits(self, picks: Picks) -> dict[str, Any]:
        along: dict[str, list[int]] = {}
        for part, pick in zip(self._parts, picks):
            along.setdefault(part.key, []).extend([self.widths[pick]] * part.count)
        return {key: np.array(each) if each[1:] else each[0] for key, each in along.items()}

    def record(self, picks: Picks, activations: int, codes: Path) -> Record:
        bits = self._bits(picks)
        record = self._plan.realize(bits, codes, activations)
        others = {name: n for name, n in _stored(self._subject).items() if name not in bits}
        if self._budget.minimize == "bytes" and self._budget.allows("int8"):
            for name in [name for name in others if self._is_table(name)]:
                record["quant"][name] = {"bits": 8, "over": -1, "group": _GROUPS[-1]}
                del others[name]
        halved = {n: "f16" for n, size in others.items() if size > 2 and self._budget.allows("f16")}
        if self._subject.gives_logits and activations == 8 and self._budget.allows("f16"):
            record["cache"] = "f16"
        return record | ({"params": halved} if halved else {})

    def _is_table(self, name: str) -> bool:
        spec = next(leaf for leaf in self._subject.parameters if leaf.name == name)
        lengths = [length.constant for _, length in spec.axes]
        return len(lengths) == 2 and all(lengths) and not (lengths[1] or 1) % _GROUPS[-1]

    def _cost(self, part: _Part, bits: int) -> float:
        """Of one weight. By the roofline, in the time that reading a byte takes."""
        size = bits / 8 + 2 / self._group
        if self._budget.minimize == "bytes":
            return size
        if self._subject.has_many_rows:
            return ARITHMETIC[bits] + _TIE_BREAK * size
        arithmetic = ARITHMETIC[bits] / self._budget.balance
        step = max(size, _ROW_OPERATIONS * arithmetic) + _TIE_BREAK * size * (size < arithmetic)
        return step + _PROMPT_OPERATIONS * arithmetic * (not part.is_head)


def _parts(item: Item) -> Iterator[_Part]:
    loss = np.nan_to_num(item.loss.astype(np.float64), posinf=float(np.finfo(np.float32).max))
    if not item.by_row:
        for layer in loss:
            yield _Part(item.key, 1, item.depth * len(layer), float(layer.sum()), False)
        return
    pooled = (1 - _POOLED) * loss[0] + _POOLED * loss.mean()
    for start in range(0, len(pooled), _ROWS):
        rows = pooled[start : start + _ROWS]
        yield _Part(item.key, len(rows), item.depth * len(rows), float(rows.sum()), True)


def uniform(subject: Subject, budget: Budget, integers: bool) -> Iterator[tuple[str, Record]]:
    """All matrices in one format, from the smallest to the largest. None needs any data."""
    stored = _stored(subject)
    for format in budget.formats or ("int8", "f16", "bf16"):
        if format in ("int8", "int4"):
            how = {"bits": int(format[3:]), "over": -2}
            changes = {"quant": dict.fromkeys(stored if integers else (), how)}
        elif not format.startswith("int"):
            changes = {"params": {name: format for name, size in stored.items() if size > 2}}
        else:
            continue
        if any(changes.values()):
            yield f"{format} weights", F32 | changes


def _stored(subject: Subject) -> dict[str, int]:
    """The bytes that an element of each matrix takes under `f32`."""
    if subject.weights is None:
        return {}
    formats, shapes = dict(subject.weights.formats("f32")), subject.weights.shapes()
    names = [name for name in subject.matrices if math.prod(shapes[name])]
    return {name: 4 if formats[name] == "f32" else 2 for name in names}
