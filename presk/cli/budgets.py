"""What the commands that take a budget share: solving with progress, and the certificate's line."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import click

from presk.cli.output import note, noter
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from presk.serve.source import Settings
    from presk.tune.budget import Budget
    from presk.tune.solver import Solver
    from presk.tune.solving import Solution
    from presk.tune.subject import Subject

_QUIET_SECONDS = 5.0


class Progress:
    """Prints the first step, and then one every few seconds."""

    def __init__(self, announce: bool = True) -> None:
        self._note, self._started = noter(), time.monotonic()
        self._last = None if announce else self._started

    def __call__(self, text: str) -> None:
        now = time.monotonic()
        if self._last is None:
            self._note(text)
        elif now - self._last >= _QUIET_SECONDS:
            self._note(f"[{now - self._started:.0f} s] {text}")
        else:
            return
        self._last = now


def solution_for(
    subject: Subject, budget: Budget, then: Callable[[Solver], None] | None = None
) -> Solution:
    from presk.tune.solving import solve

    if path := click.get_current_context().params.get("profile"):
        from presk.io.plans import read_profile

        budget = budget.on(read_profile(path))
    return solve(subject, budget, Progress(), then)


def solved(subject: Subject, budget: Budget) -> Solution:
    """For a command that goes on to use it: the certificate is only a note."""
    from presk.tune.certificate import summary

    solution = solution_for(subject, budget)
    note(summary(solution.certificate))
    return solution


def require_machine_numbers(backend: str | None) -> None:
    if backend == "interp":
        raise UsageError("the backend `interp` is exact, and has no use for a budget")


def settings_of(flags: Mapping[str, Any]) -> Settings:
    from presk.serve.source import Settings

    return Settings(
        **{name: flags[name] for name in ("entry", "dims", "chip", "threads", "inserted")},
        note=noter(),
    )
