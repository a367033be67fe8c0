"""A machine's profile: the constants of the cost models."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from presk.support.records import at, require_version, typed

VERSION = 1

COSTS = {
    "launch": 1.20e-7,
    "spawn": 1.20e-6,
    "task": 3.00e-8,
    "multiply": 1.52e-10,
    "load": 4.11e-11,
    "wait": 7.09e-11,
    "total": 4.81e-10,
    "tile": 3.95e-10,
    "spill": 6.09e-11,
    "divide": 1.11e-10,
    "copy": 4.35e-10,
    "transpose": 5.94e-9,
    "scalar": 3.61e-10,
    "write": 7.25e-10,
    "gather": 9.04e-10,
    "row": 4.32e-10,
    "l2": 1.24e-10,
    "fetch": 1.94e-10,
    "stage": 8.20e-10,
    "page": 1.93e-10,
    "conflict": 7.64e-10,
    "reload": 6.82e-11,
    "refetch": 2.45e-10,
    "leap": 2.61e-10,
    "run": 2.38e-10,
    "stride": 3.40e-10,
    "store": 2.30e-10,
    "drain": 1.44e-9,
    "scatter": 4.34e-9,
    "contend": 1.66e-8,
    "l3": 2.03e-9,
    "memory": 1.16e-9,
}
"""Seconds for one of each event of the layout model; `presk.analysis.layout_model` counts them."""


@dataclass(frozen=True)
class Profile:
    """The defaults are those of two cores with AVX2."""

    pi: float = 1.6e11
    """Operations a second in `f32`, of all `workers` together."""
    beta: float = 3e10
    """Bytes a second from memory."""
    latency: float = 2e-6
    workers: int = 2
    caches: tuple[int, ...] = (32 << 10, 512 << 10, 16 << 20)
    costs: Mapping[str, float] = field(default_factory=COSTS.copy)
    uncertainty: float = 0.07
    """The median relative residual of the layout model."""

    def on_threads(self, threads: int) -> Profile:
        """Each worker keeps its own rates, but more of them find no more bandwidth."""
        factor = threads / self.workers
        return replace(self, pi=self.pi * factor, beta=self.beta * min(factor, 1), workers=threads)

    def roofline(self, work: float, traffic: float, item: int = 4) -> float:
        """Seconds for a launch of `work` operations on floats of `item` bytes."""
        return self.latency + max(work * max(item, 4) / 4 / self.pi, traffic / self.beta)

    def seconds(self, events: Mapping[str, float]) -> float:
        return sum(self.costs[name] * count for name, count in events.items())


DEFAULT = Profile()


def parse_profile(given: Any) -> Profile:
    """Keys that no model here has a use for are passed over."""
    require_version(typed(given, dict, "an object"), VERSION)
    if missing := [key for key in ("pi", "beta", "lambda") if given.get(key) is None]:
        raise ValueError(f"the key `{missing[0]}` is missing")
    pi, beta = (at(key, _positive, given[key]) for key in ("pi", "beta"))
    machine, layout = (at(k, _object, given.get(k)) for k in ("machine_desc", "layout"))
    sizes = dict(zip(("workers", "l1", "l2", "l3"), (DEFAULT.workers, *DEFAULT.caches)))
    workers, *caches = (
        math.ceil(at(key, _positive, machine.get(key) or usual)) for key, usual in sizes.items()
    )
    pi *= 2 if given.get("dtype") == "f64" else 1
    costs = at("costs", _object, layout.get("costs"))
    if unknown := [name for name in costs if name not in COSTS]:
        raise ValueError(f"unknown cost `{unknown[0]}`; use {', '.join(COSTS)}")
    costs = COSTS | {name: at(name, _amount, cost) for name, cost in costs.items()}
    profile = Profile(pi, beta, at("lambda", _amount, given["lambda"]), workers, tuple(caches))
    uncertainty = at("u", _amount, layout.get("u") or DEFAULT.uncertainty)
    return replace(profile, costs=costs, uncertainty=uncertainty)


def _object(given: Any) -> dict[str, Any]:
    return {} if given is None else typed(given, dict, "an object")


def _amount(given: Any) -> float:
    if not 0 <= typed(given, int | float, "a number") < 1e30:
        raise ValueError(f"expected a finite number that is not negative, not {str(given)[:40]}")
    return float(given)


def _positive(given: Any) -> float:
    if _amount(given) < 1:
        raise ValueError(f"expected a number of at least 1, not {given}")
    return float(given)
