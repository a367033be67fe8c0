"""How far a run's results are from the reference's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from presk.tune.budget import Limits
from presk.tune.confidence import limit_of_largest, limit_of_mean

Results = list[np.ndarray]

_PIECE = 1 << 16
_LEAST_IN_F32 = 1e-5
"""A smaller KL drowns in the rounding of its own sums."""


@dataclass(frozen=True)
class Loss:
    """Of one sample. `kl` and `changed` go by position, and are empty unless it gives logits."""

    gap: float
    largest: float
    kl: np.ndarray
    changed: np.ndarray

    @staticmethod
    def failed(exact: Results, logits: bool) -> Loss:
        positions = math.prod(exact[0].shape[:-1]) if logits else 0
        return Loss(math.inf, _largest(exact), np.full(positions, np.inf), np.ones(positions, bool))


def compare(exact: Results, realized: Results, logits: bool) -> Loss:
    """`exact` is finite. One value of `realized` that is not makes the loss infinite."""
    with np.errstate(all="ignore"):
        pieces = [pair for x, y in zip(exact, realized) for pair in _pieces(x, y)]
        gap = float(np.max([_largest([y - x]) for x, y in pieces], initial=0))
        if not math.isfinite(gap):
            return Loss.failed(exact, logits)
        if not logits:
            return Loss(gap, _largest(exact), np.zeros(0), np.zeros(0, bool))
        kl, changed = _divergences(exact[0], realized[0], np.float32)
        if not _LEAST_IN_F32 < kl.mean() < math.inf:
            kl, changed = _divergences(exact[0], realized[0], np.float64)
    return Loss(gap, _largest(exact), np.maximum(kl, 0), changed)


def _pieces(exact: np.ndarray, realized: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A few rows at a time, which stay in the processor's cache."""
    if exact.size:
        p, q = (x.reshape(-1, x.shape[-1] if x.ndim else 1) for x in (exact, realized))
        step = max(_PIECE // p.shape[1], 1)
        for start in range(0, len(p), step):
            yield p[start : start + step], q[start : start + step]


def _largest(results: Results) -> float:
    return max(abs(float(np.maximum(x.max(initial=0), -x.min(initial=0)))) for x in results)


def _last_zero(rows: np.ndarray) -> np.ndarray:
    """Each row has one."""
    row, column = np.divmod(np.flatnonzero(rows == 0), rows.shape[1])
    return column[np.searchsorted(row, np.arange(len(rows)), "right") - 1]


def _divergences(
    exact: np.ndarray, realized: np.ndarray, dtype: type
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, KL(softmax(exact) ‖ softmax(realized)), and whether the arg-max differs."""
    kl, changed = [], []
    for piece in _pieces(exact, realized):
        p, q = (x.astype(np.result_type(x, dtype), copy=False) for x in piece)
        p, q = (x - x.max(axis=1, keepdims=True) for x in (p, q))
        changed.append(_last_zero(p) != _last_zero(q))
        weights = np.exp(p)
        total = weights.sum(axis=1).astype(np.float64)
        p -= q
        p *= weights
        kl.append(p.sum(axis=1) / total + np.log(np.exp(q, out=q).sum(axis=1) / total))
    return np.concatenate(kl), np.concatenate(changed)


@dataclass(frozen=True)
class Losses:
    """Of independent samples."""

    samples: Sequence[Loss]

    def measured(self, metric: str) -> float:
        if metric in ("kl", "top1"):
            return float(self.by_position(metric).mean())
        return float(self._gaps(metric).max())

    def upper95(self, metric: str, count: int | None = None) -> float:
        """With `count`, what it would be for so many samples like these."""
        count = count or len(self.samples)
        if metric not in ("kl", "top1"):
            return limit_of_largest(self._gaps(metric))
        positions = sum(len(loss.kl) for loss in self.samples) / len(self.samples)
        sums = np.array([(s.kl if metric == "kl" else s.changed).sum() for s in self.samples])
        mean = float(sums.mean() / positions)
        limit = limit_of_mean(sums / positions, 1 / positions if metric == "top1" else 0)
        if limit == math.inf:
            return limit
        return mean + (limit - mean) * math.sqrt(len(sums) / count)

    def strain(self, limits: Limits, count: int | None = None) -> float:
        """At most 1 if all limits are met."""
        return max(self.upper95(metric, count) / limit for metric, limit in limits)

    def by_position(self, metric: str) -> np.ndarray:
        return np.concatenate([s.kl if metric == "kl" else s.changed for s in self.samples])

    def _gaps(self, metric: str) -> np.ndarray:
        gaps = np.array([loss.gap for loss in self.samples])
        if metric == "abs_error":
            return gaps
        largest = max(loss.largest for loss in self.samples)
        return gaps / largest if largest else np.where(gaps > 0, np.inf, 0.0)
