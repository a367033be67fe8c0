"""What the commands that take a budget share: solving with progress, and the certificate's line."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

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

    def __init__(self, command: str, announce: bool = True) -> None:
        self._command, self._started = command, time.monotonic()
        self._last = None if announce else self._started

    def __call__(self, text: str) -> None:
        now = time.monotonic()
        if self._last is None:
            print(f"presk {self._command}: {text}", file=sys.stderr, flush=True)
        elif now - self._last >= _QUIET_SECONDS:
            elapsed = f"[{now - self._started:.0f} s]"
            print(f"presk {self._command}: {elapsed} {text}", file=sys.stderr, flush=True)
        else:
            return
        self._last = now


def solved(
    command: str, subject: Subject, budget: Budget, then: Callable[[Solver], None] | None = None
) -> Solution:
    """`presk solve` prints the certificate as its result, and other commands as a note."""
    from presk.tune.certificate import summary
    from presk.tune.solving import solve

    if path := click.get_current_context().params.get("profile"):
        from presk.io.plans import read_profile

        profile = read_profile(path)
        budget = replace(budget, balance=profile.pi / profile.beta)
    solution = solve(subject, budget, Progress(command), then)
    if command != "solve":
        print(f"presk {command}: {summary(solution.certificate)}", file=sys.stderr)
    return solution


def require_machine_numbers(backend: str | None) -> None:
    if backend == "interp":
        raise UsageError("the backend `interp` is exact, and has no use for a budget")


def settings_of(command: str, flags: Mapping[str, Any]) -> Settings:
    from presk.serve.source import Settings

    return Settings(
        **{name: flags[name] for name in ("entry", "dims", "chip", "threads", "inserted")},
        note=lambda text: print(f"presk {command}: {text}", file=sys.stderr),
    )
