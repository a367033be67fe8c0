"""Fits both cost models to this machine."""

from __future__ import annotations

import math
import platform
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from presk.analysis.costs import product_events, work_and_traffic
from presk.analysis.nests import Nest
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.io.records import write_object
from presk.numerics.plans import NestLayout
from presk.numerics.profiles import COSTS, DEFAULT, VERSION, Profile
from presk.passes.realize import copied
from presk.passes.realize.planned import name_of
from presk.runtime.cpu import resolve_cpu
from presk.runtime.threads import default_threads
from presk.support.diagnostics import UsageError
from presk.tune.machine import peaks
from presk.tune.machine.einsums import Einsum, random_einsums
from presk.tune.machine.planner import groups_of
from presk.tune.machine.sweeps import Trial, measure, spearman

_SECONDS = 75
"""After these no further shape is begun."""
_SHAPES, _LAYOUTS = 32, 5
_SEED = 1 << 40
_PRIOR = 0.3
"""How hard each cost is drawn to its default, in samples: some events are rare."""
_LINE = 64


def _caches() -> tuple[tuple[int, ...], str]:
    sizes, source = list(DEFAULT.caches), "default"
    try:
        for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
            level, kind, size = (
                (folder / x).read_text().strip() for x in ("level", "type", "size")
            )
            if kind != "Instruction" and int(level) <= len(sizes):
                sizes[int(level) - 1] = int(size.removesuffix("K")) << 10
                source = "sysfs"
    except (OSError, ValueError):
        return DEFAULT.caches, "default"
    return tuple(sizes), source


def _shapes(count: int) -> Iterator[Einsum]:
    """Small ones show the cost of a launch."""
    yield from (Einsum("ik,kj->ij", dict.fromkeys("ijk", n)) for n in (40, 384))
    yield from random_einsums(_SEED, count - 2)


def _trials(case: Einsum, count: int, threads: int, draw: random.Random) -> list[Trial]:
    compilation = Compilation("calibration.psk", Options("f"), case.source("f"))
    (group,) = groups_of(compilation)
    sides = copied.sides(Nest(group.nests[0]))
    space = list(copied.space(sides, resolve_cpu(), NestLayout()))
    space.sort(key=lambda layout: copied.seconds(sides, resolve_cpu(), layout, DEFAULT))
    # The cheap ones count twice, since it is among them that a planner chooses.
    space += space[: len(space) // 3]
    arguments, site = dict(zip("xy", case.operands())), name_of(group)
    plans = [{}, *({site: x} for x in draw.sample(space, min(count - 1, len(space))))]
    return [Trial(compilation, each, arguments, threads) for each in plans]


def fit_costs(counts: Sequence[dict[str, float]], seconds: Sequence[float]) -> dict[str, float]:
    """Least squares on relative error, with no negative cost, by coordinate descent."""
    usual = np.array(list(COSTS.values()))
    matrix = np.array([[each[name] for name in COSTS] for each in counts]) * usual
    matrix /= np.array(seconds)[:, None]
    centre = 1 / np.median(matrix.sum(1))
    scales = np.full(len(usual), centre)
    for _ in range(300):
        for n, column in enumerate(matrix.T):
            rest = 1 - matrix @ scales + column * scales[n]
            prior = _PRIOR / centre**2 / len(usual)
            scales[n] = max((column @ rest + prior * centre) / (column @ column + prior), 0)
    return dict(zip(COSTS, (scales * usual).tolist()))


def fit_roofline(start: Profile, launches: Sequence[tuple[int, float, float]]) -> Profile:
    """Least squares on relative error, at or below the measured peaks of `start`."""
    work, traffic, seconds = np.array(launches, np.float64).T

    def error(profile: Profile) -> float:
        predicted = profile.latency + np.maximum(work / profile.pi, traffic / profile.beta)
        return float(np.square(predicted / seconds - 1).sum())

    shares = np.geomspace(0.1, 1, 40)
    tried = (replace(start, pi=start.pi * a, beta=start.beta * b) for a in shares for b in shares)
    return min(tried, key=error)


def calibrate(
    path: str, threads: int | None = None, small: bool = False, note: Callable[[str], None] = print
) -> dict[str, Any]:
    """Writes the profile and returns its record. `small` takes a few seconds, and fits roughly."""
    if not Path(path).absolute().parent.is_dir() or Path(path).is_dir():
        raise UsageError(
            f"cannot write the profile {path}: it needs a file in a folder that exists"
        )
    started, threads, cpu = time.monotonic(), threads or default_threads(), resolve_cpu()
    caches, source = _caches()
    peak = (
        peaks.flops_per_second(threads),
        peaks.bytes_per_second(threads, (32 if small else 512) << 20),
    )
    profile, draw = Profile(*peak, workers=threads, caches=caches), random.Random(0)
    counts, seconds, launches = [], [], []
    for case in _shapes(3 if small else _SHAPES):
        if counts and time.monotonic() - started > _SECONDS:
            break
        note(f"timing {case}")
        measure(trials := _trials(case, 2 if small else _LAYOUTS, threads, draw), 3)
        launches.append((*work_and_traffic(trials[0].groups[0]), trials[0].seconds[0]))
        for trial in trials:
            if (counted := product_events(trial.groups[0], profile)) is not None:
                counts.append(counted)
                seconds.append(float(trial.seconds[0]))
    costs = fit_costs(counts, seconds)
    profile = replace(profile, costs=costs, latency=costs["launch"] + costs["spawn"])
    profile, predicted = fit_roofline(profile, launches), list(map(profile.seconds, counts))
    roofs = [profile.roofline(work, traffic) for work, traffic, _ in launches]
    lanes = cpu.vector_bytes // 4

    def rate(amount: float, name: str) -> float | None:
        return amount / costs[name] if costs[name] else None

    record = {
        "version": VERSION,
        "dtype": "f32",
        "machine": f"{platform.machine()} {cpu.name}",
        **{"pi": profile.pi, "beta": profile.beta, "lambda": profile.latency},
        "spearman": spearman(roofs, [each[2] for each in launches]),
        "kernels": len(launches),
        "machine_desc": {
            **dict(zip(("workers", "l1", "l2", "l3"), (threads, *caches))),
            "l3_sharing": threads,
            "vector_registers": 32 if cpu.vector_bytes > 32 else 16,
            **{"vector_bytes": cpu.vector_bytes, "line": _LINE, "source": source},
        },
        "layout": {
            "costs": costs,
            **{"lambda": costs["launch"], "spawn": costs["spawn"]},
            **{f"beta_{name[:3]}": rate(_LINE, name) for name in ("l2", "l3", "memory")},
            "pi": {f"f32+lanes{lanes}+w{threads}": rate(2 * lanes, "multiply")},
            "rho": {f"f32+lanes{lanes}+w{threads}": rate(1, "load")},
            "combine": {"pnorm": 1},
            "u": float(np.median([math.fabs(p / s - 1) for p, s in zip(predicted, seconds)])),
            "spearman": spearman(predicted, seconds),
            "samples": len(seconds),
        },
    }
    write_object(path, record)
    return record
