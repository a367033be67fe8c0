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
    "multiply": 1.55e-10,
    "load": 4.36e-11,
    "wait": 4.99e-11,
    "total": 4.50e-10,
    "tile": 1.65e-10,
    "spill": 5.55e-11,
    "divide": 9.68e-11,
    "copy": 2.79e-10,
    "transpose": 4.56e-9,
    "scalar": 3.51e-10,
    "write": 8.83e-10,
    "gather": 9.03e-10,
    "row": 2.67e-10,
    "l2": 8.70e-11,
    "fetch": 4.20e-10,
    "stage": 8.44e-10,
    "page": 1.76e-10,
    "conflict": 8.35e-10,
    "reload": 6.30e-11,
    "refetch": 2.75e-10,
    "leap": 3.00e-10,
    "run": 2.33e-10,
    "stride": 2.70e-10,
    "store": 1.41e-10,
    "drain": 1.50e-9,
    "scatter": 3.61e-9,
    "contend": 2.02e-8,
    "l3": 2.10e-9,
    "memory": 1.32e-9,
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
