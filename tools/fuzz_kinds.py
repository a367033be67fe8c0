"""The kinds of case that a campaign draws. Each has a range of seeds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import fuzz_cases
import fuzz_extremes
import fuzz_steps
import random_updates
from fuzz_cases import COMPILED, Case, Trial
from random_programs import LAYERS_FROM


class Kind(NamedTuple):
    first: int
    draw: Callable[[int], Case]
    trial: Callable[[Case], Trial]


def _draw_updates(seed: int) -> Case:
    return replace(fuzz_cases.draw(seed, random_updates.generate, COMPILED), exact=False)


KINDS = {
    "plain": Kind(LAYERS_FROM, fuzz_cases.draw, Trial),
    "steps": Kind(10_000_000, fuzz_steps.draw, fuzz_steps.trial_of),
    "extremes": Kind(20_000_000, fuzz_extremes.draw, fuzz_extremes.ExtremeTrial),
    "updates": Kind(30_000_000, _draw_updates, Trial),
}


def kind_of(seed: int) -> str:
    return next((name for name, kind in reversed(KINDS.items()) if seed >= kind.first), "plain")


def draw(seed: int) -> Case:
    return replace(KINDS[kind := kind_of(seed)].draw(seed), kind=kind)


def trial_of(case: Case) -> Trial:
    return KINDS[case.kind].trial(case)


def check(case: Case) -> str:
    return trial_of(case).check()
