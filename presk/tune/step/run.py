"""The realization that `presk train` runs under a budget."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from presk.driver.build import compiler_digest
from presk.driver.options import Options
from presk.numerics.certificates import VERSION
from presk.runtime.cache import DiskCache, key_of
from presk.support import plugins
from presk.support.diagnostics import UsageError
from presk.train.identity import identity_of
from presk.train.job import Job
from presk.tune.budget import OverBudget
from presk.tune.confidence import FEWEST, limit_of_largest

WARMUP = 10

Solved = tuple[str, dict[str, Any]]
"""A realization, and its certificate."""


def solve_run(job: Job, limit: float, progress: Callable[[str], None]) -> Solved:
    if not job.last:
        raise UsageError("a budget bounds an update, and this run makes none")
    disk = DiskCache()
    compiler = compiler_digest(), plugins.files_key(), job.request.chip
    key = key_of("step", compiler, identity_of(job, "f64", 1), job.total, job.last, limit)
    if (known := disk.read("facts", key)) is not None:
        realize, certificate = json.loads(bytes(known))
        return realize, certificate
    solved = _solve(job, limit, progress)
    data = json.dumps(solved).encode()
    disk.write("facts", key, len(data), [data])
    return solved


def _solve(job: Job, limit: float, progress: Callable[[str], None]) -> Solved:
    from presk.tune.step.subject import StepSubject, warmed_up
    from presk.tune.step.values import StoredValues

    # A decaying schedule makes no update in its last step.
    warmup = min(WARMUP, max(job.last - 2, 0))
    state, t = warmed_up(job, warmup, progress), warmup + 1
    pipeline = job.pipeline
    passed, first = divmod(warmup, pipeline.batches)
    count = min(FEWEST, pipeline.batches)

    def subjects() -> Iterator[StepSubject]:
        """All of one epoch, so that no sample counts twice."""
        for number in range(first, first + count):
            samples = pipeline.samples(passed + 1, number % pipeline.batches)
            yield StepSubject(job, state, t, samples[: job.batch_size], None)

    def fastest_first() -> Iterator[tuple[str, str]]:
        """A CPU computes narrower floats in `f32`, so they would only add roundings."""
        yield "f32", "f32"
        if not Options(inserted=job.request.inserted).opt:  # which keeps no sites to give types to
            yield "f32 with f64 weights", StoredValues(next(subjects())).mixed("f64", "f32")
        yield "f64", "f64"

    reached = []
    for name, realize in fastest_first():
        progress(f"measuring an update in {name}")
        gaps = _until_over((subject.update_gap(realize) for subject in subjects()), limit)
        upper = limit_of_largest(np.array(gaps)) if len(gaps) >= FEWEST else None
        reached.append(max(gaps) if upper is None else upper)
        if reached[-1] <= limit:
            return realize, {
                "version": VERSION,
                "metric": "rel_error",
                "budget": limit,
                "measured": max(gaps),
                "upper95": upper,
                "realization": name,
                "step": t,
                "batches": count,
            }
    message = f"no realization meets the budget of {limit:g} on an update"
    raise OverBudget(f"{message}: the least gap is {min(reached):.3g}")


def _until_over(gaps: Iterator[float], limit: float) -> list[float]:
    found = []
    for gap in gaps:
        found.append(gap)
        if gap > limit:
            break
    return found
