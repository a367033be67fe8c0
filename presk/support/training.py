"""The entries of a training step, and the names that they add. No source name starts with `$`."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

STEP = "training.step"
"""(θ, (m, v), [key], batch, t, total) -> (loss, ‖g‖, rate, θ, m, v), of the trained leaves."""
GRADIENT = "training.gradient"
"""(θ, sums, [key], batch, share, kept) -> (loss, share · g + the sums if `kept` is positive)"""
UPDATE = "training.update"
"""(θ, (m, v), sums, t, total) -> (‖sums‖, rate, θ, m, v)"""
LOSS = "training.loss"
"""(θ, [key], batch) -> loss"""
ENTRIES = (STEP, GRADIENT, UPDATE, LOSS)

# Formals. The leaves of the first three are named after the parameter's: `$m.θ.blocks.w`.
FIRST_MOMENTS, SECOND_MOMENTS, SUMS = "$m", "$v", "$sums"
TARGETS = "$targets"
TIME, TOTAL, SHARE, KEPT = "$t", "$total", "$share", "$kept"

# Dimensions
FIRST_ROW, ALL_ROWS = "$first_row", "$all_rows"

ADAMW: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}


@dataclass(frozen=True)
class StepOptions:
    objective: str | None = None
    """A function `(θ, [key,] batch) -> ℝ[]`; by default that of the first `training run`."""
    next_token: bool = False
    """Whether `objective` maps ids to logits. The loss is then their mean cross-entropy."""
    optimizer: tuple[tuple[str, Any], ...] = ()
    """Fields that override the optimizer's block; `schedule` is a name, beside `warmup`."""
    frozen: tuple[str, ...] = ()
    no_decay: tuple[str, ...] = ()
    rows: str | None = None
    """The batch's dimension, if a batch comes in parts: dropout then draws by global row."""

    def to_text(self) -> str:
        return "" if self == StepOptions() else json.dumps(asdict(self))

    @staticmethod
    def from_text(text: str) -> StepOptions:
        return StepOptions(**{k: _frozen(v) for k, v in json.loads(text or "{}").items()})


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
