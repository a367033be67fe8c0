"""What the user asks of a solve."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from presk.numerics.profiles import DEFAULT, Profile
from presk.support.diagnostics import UsageError

METRICS = {
    "budget": "rel_error",
    "budget_abs": "abs_error",
    "budget_kl": "kl",
    "budget_top1": "top1",
}
"""By keyword; a flag is spelled alike."""
OF_LOGITS = ("kl", "top1")
KEYWORDS = (*METRICS, "calibration", "minimize")
OBJECTIVES = ("time", "bytes")

Limits = tuple[tuple[str, float], ...]


class OverBudget(UsageError):
    """Nothing that was tried meets the budget."""

    exit_code = 3


@dataclass(frozen=True)
class Budget:
    limits: Limits
    """Metrics with their bounds. All must hold."""
    calibration: str | None = None
    minimize: str = "time"
    formats: tuple[str, ...] = ()
    """If there are any, weights are narrowed only to these."""
    seed: int = 0
    balance: float = DEFAULT.pi / DEFAULT.beta
    """Operations in the time of a byte from memory, on the machine that is to be fastest."""

    def __post_init__(self) -> None:
        for metric, limit in self.limits:
            if not 0 < limit < math.inf:
                raise UsageError(f"a budget must be a finite number above 0; got {limit:g}")
            if metric == "top1" and limit >= 1:
                raise UsageError(f"a top-1 budget is a share of positions, below 1; got {limit:g}")

    def on(self, profile: Profile | None) -> Budget:
        return self if profile is None else replace(self, balance=profile.pi / profile.beta)

    def allows(self, format: str) -> bool:
        return not self.formats or format in self.formats

    @property
    def bounds_logits(self) -> bool:
        return any(metric in OF_LOGITS for metric, _ in self.limits)

    @property
    def bounds_only_softmax(self) -> bool:
        return all(metric in OF_LOGITS for metric, _ in self.limits)

    def __str__(self) -> str:
        return " and ".join(f"{metric} {limit:g}" for metric, limit in self.limits)


def is_format(name: str) -> bool:
    """Whether weights can be narrowed to it."""
    from presk.numerics.formats import NAMED
    from presk.numerics.grouped import WIDTHS

    return name in (f"int{bits}" for bits in WIDTHS) or (name in NAMED and name != "f64")


def _shown(keyword: str, as_flag: bool) -> str:
    return "--" + keyword.replace("_", "-") if as_flag else f"{keyword}="


def limits_of(given: Mapping[str, Any], as_flags: bool = True) -> Limits:
    """`given` has flags or keywords, with None for one that is absent."""
    names = [name for name in METRICS if given.get(name) is not None]
    if len(names) > 1:
        shown = [_shown(name, as_flags) for name in names]
        raise UsageError(f"give one budget, not {' and '.join(shown)}")
    return tuple((METRICS[name], float(given[name])) for name in names)


def budget_of(given: Mapping[str, Any], as_flags: bool = True) -> Budget | None:
    shown = partial(_shown, as_flag=as_flags)
    if not (limits := limits_of(given, as_flags)):
        for name in ("calibration", "minimize"):
            if given.get(name) is not None:
                raise UsageError(f"{shown(name)} needs a budget, such as {shown('budget_kl')}")
        return None
    if given.get("realize") is not None:
        raise UsageError(f"a budget chooses the realization; give it or {shown('realize')}")
    return Budget(limits, given.get("calibration"), objective_of(given, as_flags))


def objective_of(given: Mapping[str, Any], as_flags: bool = True) -> str:
    if (minimize := given.get("minimize") or "time") not in OBJECTIVES:
        raise UsageError(f"{_shown('minimize', as_flags)} takes time or bytes; got {minimize!r}")
    return minimize
