"""Times work that is ready to run."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

WARM_UP_SECONDS, SAMPLES = 0.25, 15
_SAMPLE_SECONDS = 0.004
"""A sample is the mean of as many runs as fill this time."""


@dataclass(frozen=True)
class Work:
    run: Callable[[], Any]
    reset: Callable[[], Any] = lambda: None
    """Comes before each run, and is not timed."""

    def seconds(self) -> float:
        self.reset()
        started = time.perf_counter()
        self.run()
        return time.perf_counter() - started

    def mean_over(self, seconds: float) -> float:
        end, times = time.perf_counter() + seconds, [self.seconds()]
        while time.perf_counter() < end:
            times.append(self.seconds())
        return statistics.fmean(times)


def timed(works: Sequence[Work]) -> list[dict[str, float]]:
    """Their samples take turns, so that a change in the machine's load meets them all."""
    for work in works:
        work.mean_over(WARM_UP_SECONDS)
    rounds = [[work.mean_over(_SAMPLE_SECONDS) for work in works] for _ in range(SAMPLES)]
    return [_summary(samples) for samples in zip(*rounds)]


def _summary(samples: Sequence[float]) -> dict[str, float]:
    median = statistics.median(samples)
    return {
        "median_s": median,
        "p90_s": statistics.quantiles(samples, n=10, method="inclusive")[-1],
        "mad_s": statistics.median(abs(sample - median) for sample in samples),
    }


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{2 if seconds * scale < 100 else 0}f} {unit}"
