"""Times the layouts of each nest, and checks that none changes a bit."""

from __future__ import annotations

import hashlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from presk.driver.compilation import Compilation
from presk.driver.executors import load
from presk.driver.parameters import packed_for_one_run
from presk.numerics.plans import NestLayout
from presk.numerics.realization import with_layouts
from presk.passes.realize.planned import name_of
from presk.support.seeded import draw_inputs
from presk.tune.machine import peaks
from presk.tune.machine.planner import Row, groups_of

_TURNS, _TURN_SECONDS = 5, 0.004
_cycles_per_second = cache(peaks.cycles_per_second)


class Trial:
    """An entry under some layouts, ready to run."""

    def __init__(
        self,
        base: Compilation,
        layouts: Mapping[str, NestLayout],
        arguments: Mapping[str, Any],
        threads: int | None,
    ) -> None:
        records = {site: own for site, each in layouts.items() if (own := each.to_record())}
        compilation = base.with_options(realize=with_layouts(base.options.realize, records))
        compilation.core = base.core  # layouts act later
        self.groups, artifact = groups_of(compilation), compilation.artifact
        self._executable = load(artifact, threads)
        self._arguments = packed_for_one_run(artifact, arguments, {})
        self._runs: list[np.ndarray] = []

    def run(self, into: Mapping[str, np.ndarray], seconds: float = 0) -> list[np.ndarray]:
        """Once untimed, and then for `seconds`."""
        bound, executable = self._executable.bind(self._arguments, into), self._executable
        executable.counters, end = None, time.perf_counter() + seconds
        results = bound.run({}, {})
        for count in range(1000 if seconds else 0):
            if count > 1 and time.perf_counter() > end:
                break
            executable.counters = np.zeros((len(self.groups), 2), np.int64)
            bound.run({}, {})
            self._runs.append(executable.counters[:, 0])
        return results

    @property
    def seconds(self) -> np.ndarray:
        """Of each launch in one run. A low quantile, since other programs only ever add time."""
        return np.quantile(self._runs, 0.2, axis=0) / _cycles_per_second()


def seeded_arguments(
    compilation: Compilation, seed: int, given: Mapping[str, Any]
) -> dict[str, Any]:
    """As machine code takes them."""
    signature = compilation.signature
    values = {**given, **draw_inputs(signature, seed, {}, dict(given))}
    values |= {name: np.asarray(x) for name, x in signature.injected(values).items()}
    keys = (spec.name for spec in signature.arguments if spec.kind == "key")
    values |= {name: np.frombuffer(values[name], "<i4") for name in keys}
    for buffer in compilation.artifact.with_role("input"):
        if buffer.kind == "real":  # once, so that all trials share the array
            values[buffer.name] = np.asarray(values[buffer.name], f"f{int(buffer.format[1:]) // 8}")
    return values


def measure(trials: Sequence[Trial], turns: int = _TURNS) -> list[str]:
    """They take turns, so that a change in the machine's load meets all. Gives their checksums."""
    into = {str(n): result for n, result in enumerate(trials[0].run({}))}
    sums = []
    for trial in trials:
        for result in into.values():
            result.fill(0)
        sums.append(_checksum(trial.run(into)))
    for _ in range(turns):
        for trial in trials:
            trial.run(into, _TURN_SECONDS)
    return sums


def _checksum(results: Sequence[np.ndarray]) -> str:
    """The payloads of NaNs do not count."""
    digest = hashlib.sha256()
    for result in results:
        is_real = result.dtype.kind == "f"
        digest.update((np.where(np.isnan(result), np.nan, result) if is_real else result).tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class Point:
    layout: dict[str, Any]
    predicted: float
    measured: float
    same_bits: bool
    terms: dict[str, float]


def sweep(
    compilation: Compilation,
    rows: Sequence[Row],
    arguments: Mapping[str, Any],
    threads: int | None,
    note: Callable[[str], None] = lambda _: None,
) -> dict[str, list[Point]]:
    """By site, in the planner's order. Trial n gives every nest its nth layout at once."""
    count, trials = (
        max(len(row.ranked) for row in rows),
        [Trial(compilation, {}, arguments, threads)],
    )
    for n in range(count):
        note(f"compiling layouts: {n + 1} of {count}")
        layouts = {row.site: row.ranked[n].layout for row in rows if n < len(row.ranked)}
        trials.append(Trial(compilation, layouts, arguments, threads))
    expected, *sums = measure(trials)
    sites = np.array([name_of(group) for group in trials[0].groups])
    return {
        row.site: [
            Point(
                each.layout.to_record(),
                each.seconds,
                float(trial.seconds[sites == row.site].sum()),
                own == expected,
                each.terms,
            )
            for each, trial, own in zip(row.ranked, trials[1:], sums)
        ]
        for row in rows
    }


def spearman(first: Sequence[float], second: Sequence[float]) -> float | None:
    """None for too few or for equal numbers."""

    def ranks(values: Sequence[float]) -> list[float]:
        ordered = np.sort(values)
        return (ordered.searchsorted(values) + ordered.searchsorted(values, "right")).tolist()

    if len(first) < 3 or len(set(first)) == 1 or len(set(second)) == 1:
        return None
    return statistics.correlation(ranks(first), ranks(second))
