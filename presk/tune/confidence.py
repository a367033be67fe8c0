"""Upper limits from independent samples that are not negative and may have a heavy tail."""

from __future__ import annotations

import math

import numpy as np

RISK = 0.05
FEWEST = 8
"""Samples that a limit needs."""

_DRAWS = 4000
_UNSEEN_RISK = 0.25


def limit_of_largest(values: np.ndarray, risk: float = RISK) -> float:
    """What the largest of as many new values exceeds with probability `risk`.

    The upper quarter is taken for a Pareto tail, whose index is Hill's estimate.
    """
    if not np.isfinite(values).all():
        return math.inf
    count = max(len(values) // 4, 2)
    threshold, *tail = np.sort(values)[-count - 1 :].tolist()
    if threshold == 0:
        return 2 * tail[-1]
    heaviness = sum(math.log(value / threshold) for value in tail) / count
    return max(threshold * (count / risk) ** min(heaviness, 2), tail[-1])


def limit_of_mean(values: np.ndarray, grain: float = 0.0) -> float:
    """Gaffke's limit: the 95th percentile of means under random weights.

    Unlike Student's, it leaves weight for one value larger than any that was seen. That one is
    extrapolated from the tail, and is at least `grain`.
    """
    if not np.isfinite(values).all():
        return math.inf
    unseen = max(limit_of_largest(values, _UNSEEN_RISK), grain)
    weights = np.random.default_rng(0).standard_exponential((_DRAWS, len(values) + 1))
    means = (weights * np.append(np.sort(values), unseen)).sum(axis=1) / weights.sum(axis=1)
    limit, mean = float(np.quantile(means, 1 - RISK)), float(values.mean())
    # The mean of new data of this size is as uncertain as this one's.
    return mean + math.sqrt(2) * max(limit - mean, 0)
