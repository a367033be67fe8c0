"""Times the layouts of each nest, and checks that none changes a bit."""

from __future__ import annotations

import hashlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from presk.runtime.artifact import Artifact
from presk.support.seeded import draw_inputs
from presk.tune.machine import peaks
from presk.tune.machine.planner import Row, groups_of

_TURNS, _TURN_SECONDS = 6, 0.0015
_FINAL_TURNS = 24
"""Of the winners and the planner's choice."""
_cycles_per_second = cache(peaks.cycles_per_second)


def compiled(base: Compilation, layouts: Mapping[str, NestLayout]) -> Compilation:
    records = {site: own for site, each in layouts.items() if (own := each.to_record())}
    compilation = base.with_options(realize=with_layouts(base.options.realize, records))
    compilation.core = base.core  # layouts act later
    return compilation


class Trial:
    """An entry under some layouts, ready to run."""

    def __init__(
        self, artifact: Artifact, arguments: Mapping[str, Any], threads: int | None
    ) -> None:
        self._executable = load(artifact, threads)
        self._arguments = packed_for_one_run(artifact, arguments, {})
        self._launches = len(artifact.launches)

    def run(self, into: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        self._executable.counters = None
        return self._executable.bind(self._arguments, into).run({}, {})

    def cycles(self, into: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Of each launch, in each run of one turn. An untimed run warms the caches."""
        bound, end = self._executable.bind(self._arguments, into), time.perf_counter()
        end, runs = end + _TURN_SECONDS, list[np.ndarray]()
        while len(runs) < 2 or time.perf_counter() < end:
            self._executable.counters = counters = np.zeros((self._launches, 2), np.int64)
            bound.run({}, {})
            runs.append(counters[:, 0])
        return runs[1:]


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


def measure(trials: Sequence[Trial], turns: int = _TURNS) -> np.ndarray:
    """Seconds by trial and launch: the least, since other programs only ever add time.

    They take turns, so that a change in the machine's load meets all.
    """
    into, runs = _results(trials[0]), [list[np.ndarray]() for _ in trials]
    for _ in range(turns):
        for trial, own in zip(trials, runs):
            own += trial.cycles(into)
    return np.array([np.min(own, axis=0) for own in runs]) / _cycles_per_second()


def _results(trial: Trial) -> dict[str, np.ndarray]:
    return {str(n): result for n, result in enumerate(trial.run({}))}


def _checksums(trials: Sequence[Trial]) -> Iterator[str]:
    into = _results(trials[0])
    for trial in trials:
        for result in into.values():
            result.fill(0)
        yield _checksum(trial.run(into))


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
    retimed: float | None = None
    """Of the planner's choice and of the fastest, timed again: the least of many is too low."""


@dataclass(frozen=True)
class Sweep:
    """Artifact n gives every nest its nth layout at once, after one that has no plan."""

    rows: Sequence[Row]
    artifacts: list[Artifact]
    sites: list[str]
    """Of each launch."""

    @staticmethod
    def of(
        compilation: Compilation, rows: Sequence[Row], note: Callable[[str], None] = lambda _: None
    ) -> Sweep:
        count, usual = max(len(row.ranked) for row in rows), compiled(compilation, {})
        artifacts = [usual.artifact]
        for n in range(count):
            note(f"compiling layouts: {n + 1} of {count}")
            layouts = {row.site: row.ranked[n].layout for row in rows if n < len(row.ranked)}
            artifacts.append(compiled(compilation, layouts).artifact)
        return Sweep(rows, artifacts, [name_of(group) for group in groups_of(usual)])

    def run(self, arguments: Mapping[str, Any], threads: int | None) -> dict[str, list[Point]]:
        """By site, in the planner's order."""
        usual, *trials = (Trial(each, arguments, threads) for each in self.artifacts)
        (expected, *sums), found = _checksums([usual, *trials]), dict[str, list[Point]]()
        seconds, sites = measure(trials), np.array(self.sites)
        times = {r.site: seconds[: len(r.ranked), sites == r.site].sum(1) for r in self.rows}
        finalists = sorted({0, *(int(own.argmin()) for own in times.values())})
        again = dict(zip(finalists, measure([trials[n] for n in finalists], _FINAL_TURNS)))
        for row in self.rows:
            own, found[row.site] = times[row.site], []
            for n, each in enumerate(row.ranked):
                is_final = n in (0, own.argmin())
                retimed = float(again[n][sites == row.site].sum()) if is_final else None
                facts = each.seconds, float(own[n]), sums[n] == expected, each.terms, retimed
                found[row.site].append(Point(each.layout.to_record(), *facts))
        return found


def spearman(first: Sequence[float], second: Sequence[float]) -> float | None:
    """None for too few or for equal numbers."""

    def ranks(values: Sequence[float]) -> list[float]:
        ordered = np.sort(values)
        return (ordered.searchsorted(values) + ordered.searchsorted(values, "right")).tolist()

    if len(first) < 3 or len(set(first)) == 1 or len(set(second)) == 1:
        return None
    return statistics.correlation(ranks(first), ranks(second))
