"""Fits both cost models to this machine."""

from __future__ import annotations

import math
import platform
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from presk.analysis.costs import product_events, work_and_traffic
from presk.analysis.nests import Nest
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.io.records import write_object
from presk.numerics.profiles import COSTS, DEFAULT, VERSION, Profile
from presk.passes.realize import copied
from presk.passes.realize.planned import name_of
from presk.runtime.cpu import resolve_cpu
from presk.runtime.threads import default_threads
from presk.support.files import require_destinations
from presk.tune.machine import peaks
from presk.tune.machine.einsums import Einsum, random_einsums
from presk.tune.machine.planner import groups_of
from presk.tune.machine.sweeps import Trial, compiled, measure, spearman

_SECONDS = 75
"""After these no further shape is begun."""
_SHAPES, _LAYOUTS = 32, 8
_SEED = 1 << 40
_PRIOR = 0.03
"""How hard each cost is drawn to its default, in samples: some events are rare."""
_LEVEL = 0.8
"""The weight of a shape's common error, beside the errors between its layouts."""
_TYPICAL = 0.04
"""A prediction that is too long by more than this counts by its error, not the square of it."""
_TOO_SHORT = 1.5
"""The weight of a prediction that is too short, which a planner would fall for."""
_LINE = 64
_LEVELS = {"l2": "l2", "l3": "run", "mem": "memory"}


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
    for n, case in enumerate(random_einsums(_SEED, count - 2)):
        yield case.rounded() if n % 4 == 3 else case


def _compilations(case: Einsum, count: int, draw: random.Random) -> list[Compilation]:
    """With no plan, and then with other layouts."""
    base = Compilation("calibration.psk", Options("f"), case.source("f"))
    (group,) = groups_of(base)
    _, space = copied.survey(copied.sides(Nest(group.nests[0])), resolve_cpu(), DEFAULT)
    # Most are cheap ones, since it is among them that a planner chooses.
    places = {int(len(space) * draw.random() ** 3) for _ in range(count - 1)}
    return [base, *(compiled(base, {name_of(group): space[n]}) for n in sorted(places))]


def _weights(ratios: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Of one shape's layouts. `ratios` are the predicted over the measured seconds."""
    errors = ratios / np.median(ratios) - 1
    own = np.where(errors < 0, _TOO_SHORT, np.maximum(errors / _TYPICAL, 1) ** -0.5)
    return own * seconds.min() / seconds


def fit_costs(shapes: Sequence[Sequence[tuple[Mapping[str, float], float]]]) -> dict[str, float]:
    """From the counts and the seconds of each shape's layouts.

    Least squares on relative error, with no negative cost. What counts most is the differences
    between the fast layouts of one shape.
    """
    usual, times = np.array(list(COSTS.values())), [np.array([t for _, t in x]) for x in shapes]
    shares = [np.array([[n[name] / t for name in COSTS] for n, t in x]) * usual for x in shapes]
    centre = 1 / np.median(np.vstack(shares).sum(1))
    scales, weights = np.full(len(usual), centre), [own.min() / own for own in times]
    for _ in range(3):
        means = np.array([np.average(x, 0, w * w) for x, w in zip(shares, weights)])
        gaps = np.vstack([(x - m) * w[:, None] for x, m, w in zip(shares, means, weights)])
        prior = _PRIOR / centre**2 / len(usual)
        squares = gaps.T @ gaps + _LEVEL**2 * means.T @ means + prior * np.eye(len(usual))
        wanted = _LEVEL**2 * means.sum(0) + prior * centre
        for n in list(range(len(usual))) * 300:
            scales[n] = max(scales[n] + (wanted[n] - squares[n] @ scales) / squares[n, n], 0)
        weights = [_weights(x @ scales, own) for x, own in zip(shares, times)]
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
    require_destinations(path)
    started, threads, cpu = time.monotonic(), threads or default_threads(), resolve_cpu()
    caches, source = _caches()
    peak = (
        peaks.flops_per_second(threads),
        peaks.bytes_per_second(threads, (32 if small else 512) << 20),
    )
    profile, draw = Profile(*peak, workers=threads, caches=caches), random.Random(0)
    shapes, launches = list[list[tuple[dict[str, float], float]]](), []
    for case in _shapes(3 if small else _SHAPES):
        if shapes and time.monotonic() - started > _SECONDS:
            break
        note(f"timing {case}")
        own = _compilations(case, 2 if small else _LAYOUTS, draw)
        arguments, groups = dict(zip("xy", case.operands())), [groups_of(x)[0] for x in own]
        times = measure([Trial(x.artifact, arguments, threads) for x in own], 4)[:, 0].tolist()
        launches.append((*work_and_traffic(groups[0]), times[0]))
        counted = zip((product_events(group, profile) for group in groups), times)
        shapes.append([(events, t) for events, t in counted if events is not None])
    counts, seconds = zip(*(sample for shape in shapes for sample in shape))
    costs = fit_costs(shapes)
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
            **{f"beta_{level}": rate(_LINE, name) for level, name in _LEVELS.items()},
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
