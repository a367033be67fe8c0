"""What the commands that describe one compilation share: their flags, and the entry they name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from presk.cli import options
from presk.cli.output import warn
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from presk.reports.subject import Reported


def compiled(command: Any) -> Any:
    """The flags that `reported` reads."""
    step = click.option("--step", is_flag=True, help="The training step, in place of --entry.")
    entry = (options.entry, step, options.dims, options.consts, options.weights, options.seed)
    how = (options.realize, options.chip, options.threads, options.remat)
    tuned = (options.opt, options.plan)
    for decorate in reversed((*entry, *how, options.load, options.insert_pass, *tuned)):
        command = decorate(command)
    return command


def reported(program: str, flags: Mapping[str, Any], needs_dims: bool = True) -> Reported:
    from presk.driver.options import Options
    from presk.models import resolve
    from presk.numerics.realization import parse_realization
    from presk.reports.subject import open_entry

    if flags.get("step") and flags["entry"] is not None:
        raise UsageError("give either --entry or --step")
    given = Options(
        flags["entry"],
        flags["dims"],
        training=flags.get("mode") == "training",
        unroll=flags.get("unroll", False),
        remat=flags["remat"],
        realize=flags["realize"] or "f32",
        chip=flags["chip"] or "cpu",
        inserted=flags["inserted"],
    )
    target = resolve(program, flags["weights"], flags["consts"])
    found = open_entry(target, given, flags.get("step", False), needs_dims)
    warn(found.compilation.warnings)
    if parse_realization(given.realize).certified_weights and found.weights is not None:
        warn(found.weights.uncertified(given.realize))
    return found
