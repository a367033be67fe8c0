"""What the Kernel interpreter counts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

_LABELS = {
    "saturations": "saturations",
    "infinities": "infinities",
    "nans": "NaNs",
    "wraps": "wraps",
}

Counts = Counter[str]
"""How often a result left its format's range, by what became of it."""


def total(parts: Iterable[Counts]) -> dict[str, int]:
    counts = sum(parts, Counts())
    return {event: counts[event] for event in _LABELS}


def described(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[event]} {label}" for event, label in _LABELS.items())
