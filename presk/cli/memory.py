"""`presk memory`: counts the bytes that an entry or a training step holds."""

from __future__ import annotations

from typing import Any

import click

from presk.cli import reports
from presk.cli.output import note, print_json
from presk.support.diagnostics import UsageError


@click.command("memory")
@click.argument("program", metavar="FILE.psk|MODEL")
@reports.compiled
@click.option("--symbolic", is_flag=True, help="Give polynomials in the dimensions too.")
@click.option(
    "--depth", type=click.IntRange(0), default=2, metavar="N", help="Levels of calls (default 2)."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def command(program: str, symbolic: bool, depth: int, as_json: bool, **flags: Any) -> None:
    """Count the memory of a function or of a training step. Nothing is run."""
    from presk.reports import memory_report as report
    from presk.reports.cache import derived_cache
    from presk.reports.memory import Count
    from presk.reports.symbolic import Symbolic
    from presk.runtime.threads import default_threads

    if symbolic and flags["step"]:
        raise UsageError("give either --symbolic or --step")
    if flags["seed"]:
        note("--seed is not used: nothing is run")
    reported = reports.reported(program, flags, needs_dims=not symbolic).packed()
    threads = flags["threads"] or default_threads()
    record: dict[str, Any] = {"format": 1}
    parts = [[report.title(reported)]]
    if flags["step"]:
        record["step"] = report.steps_of(reported, threads)
        parts.append(report.step_lines(record["step"]))
    elif reported.is_bound:
        record |= Count(reported.compilation, {}, threads).to_json()
        record["cache"] = derived_cache(reported)
        parts.append(report.entry_lines(record, depth))
    if symbolic:
        formulas = Symbolic(reported)
        record["symbolic"] = formulas.to_json()
        parts.append(report.symbolic_lines(record["symbolic"]))
        if reported.is_bound and (peak := formulas.peak_at(formulas.dims)) != record["peak"]:
            parts.append(
                [f"With run-time dimensions it is compiled otherwise: the peak is {peak:,}."]
            )
    if as_json:
        print_json(record)
    else:
        print("\n\n".join(map("\n".join, parts)))
