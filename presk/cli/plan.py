"""`presk plan`, `presk autotune` and `presk rank`."""

from __future__ import annotations

import os
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from presk.cli import options
from presk.cli.output import note
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from presk.reports.subject import Reported
    from presk.tune.machine.planner import Row

_SWEEP, _PLAN = "sweep.json", "plan.json"
_VERSION = 1
_TERMS = 3

_profile = click.option(
    "--profile", metavar="P.json", help="From presk bench --calibrate (default: a usual CPU)."
)


def _planned(command: Any) -> Any:
    """The flags that `_rows` reads."""
    flags = (
        click.argument("program", metavar="FILE.psk|MODEL"),
        *(options.entry, options.dims, options.consts, options.weights, options.seed),
        *(options.realize, options.chip, options.threads, options.remat, options.load, _profile),
        click.option(
            "--mode",
            type=click.Choice(["inference", "training"]),
            default="inference",
            help="Whether dropout drops.",
        ),
        click.option(
            "--nest", "nests", multiple=True, metavar="SITE,…", help="Only these nests. Repeats."
        ),
        click.option(
            "--space",
            type=click.Choice(["full", "small"]),
            default="full",
            help="Try about 48 layouts of each product (the default), or 12.",
        ),
    )
    for decorate in reversed(flags):
        command = decorate(command)
    return command


def _rows(program: str, flags: dict[str, Any]) -> tuple[Reported, list[Row]]:
    from presk.cli.reports import reported
    from presk.io.plans import read_profile
    from presk.tune.machine.planner import plan

    profile = read_profile(flags["profile"])
    profile = profile.on_threads(flags["threads"] or profile.workers)
    subject = reported(program, flags | {"inserted": ()}).packed()
    nests = [name.strip() for listed in flags["nests"] for name in listed.split(",")]
    if not (rows := plan(subject.compilation, profile, nests, flags["space"])):
        raise UsageError(f"`{subject.options.entry}` computes nothing, so nothing can be priced")
    return subject, rows


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"


def _table(*rows: Sequence[str]) -> None:
    """The first and the last column are text."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for first, *numbers, last in rows:
        cells = (cell.rjust(width) for cell, width in zip(numbers, widths[1:]))
        print("  ".join([first.ljust(widths[0]), *cells, last]).rstrip())


@click.command("plan")
@_planned
@click.option("--step", is_flag=True, help="The training step, in place of --entry.")
@click.option("--cost", is_flag=True, help="Print each choice's largest terms, and two runners-up.")
@click.option("-o", "--out", metavar="PLAN.json", help="Save the plan, for --plan.")
def plan(program: str, **flags: Any) -> None:
    """Choose each nest's layout from its shapes and a profile. Nothing runs."""
    from presk.io.records import write_object
    from presk.tune.machine.planner import record

    if flags["seed"]:
        note("--seed is not used: nothing is run")
    subject, rows = _rows(program, flags)
    lines = [("nest", "launches", "default", "planned", "layout")]
    for row in rows:
        best, *others = row.ranked
        times = _time(row.default.seconds), _time(best.seconds)
        lines.append((row.site, str(row.launches), *times, str(best.layout)))
        if flags["cost"]:
            largest = sorted(best.terms, key=lambda name: -best.terms[name])[:_TERMS]
            lines += [("", "", "", _time(best.terms[name]), f"of it: {name}") for name in largest]
            lines += [("", "", "", _time(x.seconds), f"next: {x.layout}") for x in others[:2]]
    totals = sum(row.default.seconds for row in rows), sum(row.ranked[0].seconds for row in rows)
    _table(*lines, ("all", str(sum(row.launches for row in rows)), *map(_time, totals), ""))
    if flags["out"] is not None:
        write_object(flags["out"], record(subject.options.realize, rows, flags["profile"]))


@click.command("autotune")
@_planned
@click.option("-o", "--out", metavar="DIR", required=True, help=f"For {_PLAN} and {_SWEEP}.")
def autotune(program: str, out: str, **flags: Any) -> None:
    """Time the layouts of each nest, and keep the fastest. Exits 1 if any changes a bit."""
    from presk.export.folder import check_folder
    from presk.io.records import write_object
    from presk.tune.machine.planner import record
    from presk.tune.machine.sweeps import Sweep, seeded_arguments

    check_folder(out)
    subject, rows = _rows(program, flags)
    os.makedirs(out, exist_ok=True)
    weights = {} if subject.weights is None else subject.weights.arrays()
    arguments = seeded_arguments(subject.compilation, flags["seed"], weights)

    def progress(text: str) -> None:
        if sys.stderr.isatty():
            print(f"presk autotune: {text}", end="\r", file=sys.stderr)

    points = Sweep.of(subject.compilation, rows, progress).run(arguments, flags["threads"])
    lines: list[Sequence[str]] = [("nest", "layouts", "default", "planned", "best", "layout")]
    best, changed = {}, []
    for row in rows:
        own = dict(zip((each.layout for each in row.ranked), points[row.site]))
        times = {layout: point.retimed or point.measured for layout, point in own.items()}
        changed += [(row.site, layout) for layout, point in own.items() if not point.same_bits]
        finalists = (layout for layout, point in own.items() if point.retimed is not None)
        best[row.site] = fastest = min(finalists, key=times.__getitem__)
        shown = (_time(times[x]) for x in (row.default.layout, row.ranked[0].layout, fastest))
        lines.append((row.site, str(len(times)), *shown, str(fastest)))
    _table(*lines)
    nests = {site: list(map(asdict, own)) for site, own in points.items()}
    write_object(os.path.join(out, _SWEEP), {"version": _VERSION, "nests": nests})
    if changed:
        site, layout = changed[0]
        print(
            f"presk autotune: the bits changed in a run with `{site}` as {layout}", file=sys.stderr
        )
        raise click.exceptions.Exit(1)
    write_object(os.path.join(out, _PLAN), record(subject.options.realize, best, flags["profile"]))


def _sweep(given: Any) -> dict[str, list[tuple[float, float, float | None]]]:
    """Each layout's predicted, measured and retimed seconds, the planner's choice first."""
    from presk.support.records import at, record_of, require_version, typed

    def seconds(given: Any) -> float:
        if not 0 < typed(given, int | float, "a number") < 1e30:
            raise ValueError("expected a positive number of seconds")
        return float(given)

    def point(given: Any) -> tuple[float, float, float | None]:
        others = "layout", "same_bits", "terms", "retimed"
        own = record_of(given, ("predicted", "measured"), others)
        predicted, measured = (at(key, seconds, own[key]) for key in ("predicted", "measured"))
        again = own.get("retimed")
        return predicted, measured, None if again is None else at("retimed", seconds, again)

    require_version(given, _VERSION)
    nests = typed(record_of(given, ("nests",), ("version",))["nests"], dict, "an object")
    return {
        site: at(site, lambda x: list(map(point, typed(x, list, "a list"))), own)
        for site, own in nests.items()
    }


@click.command("rank")
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
def rank(folders: tuple[str, ...]) -> None:
    """Compare the planner's predictions with the times that autotune recorded."""
    from presk.io.records import read_object
    from presk.support.records import parse_record
    from presk.tune.machine.sweeps import spearman

    lines, correlations, regrets = [("nest", "layouts", "Spearman", "choice/best", "")], [], []
    for folder in folders:
        path = os.path.join(folder, _SWEEP) if os.path.isdir(folder) else folder
        for site, points in parse_record(read_object(path, "a sweep"), path, _sweep).items():
            if len(points) < 2:
                continue
            predicted, measured, again = zip(*points)
            correlations.append(found := spearman(predicted, measured))
            finals = list(filter(None, again)) if again[0] else measured
            regrets.append(finals[0] / min(finals))
            shown = "-" if found is None else f"{found:.2f}", f"{regrets[-1]:.2f}"
            lines.append((site, str(len(points)), *shown, folder if folders[1:] else ""))
    if not regrets:
        raise UsageError("no nest of the sweep has two layouts, so there is nothing to rank")
    known = [each for each in correlations if each is not None]
    median = f"{statistics.median(known):.2f}" if known else "-"
    _table(*lines, ("median", "", median, f"{statistics.median(regrets):.2f}", ""))
