"""What `--profile` adds to the reports of `calibrate --step` and of the envelope solvers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from presk.driver.compilation import Compilation


def _checked(_context: Any, _parameter: Any, path: str | None) -> Any:
    from presk.io.plans import read_profile

    return None if path is None else read_profile(path)


option = click.option(
    "--profile",
    "machine",
    metavar="P.json",
    callback=_checked,
    help="Also predict the seconds on this machine.",
)


def print_prediction(
    flags: Mapping[str, Any],
    name: str,
    compilation: Compilation,
    realize: str,
    dims: Mapping[str, int],
) -> None:
    if (profile := flags["machine"]) is None:
        return
    from presk.tune.machine.planner import predicted_seconds

    own, wide = (
        predicted_seconds(compilation.with_options(realize=each), profile, dims)
        for each in (realize, "f64")
    )
    print(f"predicted for {name}: {own:.3g} s, {wide / own if own else 1:.2f} times less than f64")
