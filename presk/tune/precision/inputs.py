"""What an entry is measured on."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Inputs:
    """As the flags of `presk run` give them. What no file supplies is drawn from `seed`."""

    entry: str | None = None
    dims: tuple[tuple[str, int], ...] = ()
    consts: tuple[tuple[str, int | float], ...] = ()
    weights: str | None = None
    data: str | None = None
    start: int = 0
    samples: int | None = None
    seed: int = 0
