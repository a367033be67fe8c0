"""`presk explain`: writes what the compiler did to one entry, as Markdown, JSON and a page."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from presk.cli import options, precision, reports
from presk.cli.budgets import Progress, solved
from presk.cli.explain_flags import KeepingFlags, digests, quoted_flags, shown
from presk.cli.output import note
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from presk.export.folder import Content
    from presk.numerics.profiles import Profile
    from presk.reports.errors import Errors
    from presk.reports.subject import Reported
    from presk.tune.certificate import Certificate
    from presk.tune.precision.envelope import Envelope

_TARGETS = ("native", "c", "pytorch")
_BY_FORMAT = ("explain.json", "network.svg", "explain.html")


@click.command("explain", cls=KeepingFlags)
@click.argument("program", metavar="FILE.psk|MODEL")
@click.option("-o", "--out", required=True, metavar="DIR", help="The folder, which is created.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["md", "json", "html"]),
    default="md",
    help="json adds explain.json and network.svg; html adds explain.html too.",
)
@reports.compiled
@options.budgets
@click.option("--profile", metavar="P", help="Price on this machine profile, and plan the layouts.")
@click.option("--menu", metavar="LIST", help="Spend the budget site by site, on these formats.")
@click.option(
    "--envelope",
    metavar="ENV.json",
    help="Take the values' magnitudes from this file of `presk calibrate`.",
)
@click.option(
    "--exact/--no-exact",
    default=None,
    help="Bound the errors even of a large entry, or run nothing to find them.",
)
@precision.bits
@click.option(
    "--target",
    default="native",
    metavar="LIST",
    help="Also write these exports, from native, c and pytorch.",
)
@click.option("--measure", is_flag=True, help="Run it, and time each launch.")
@click.option("--site", "sites", multiple=True, metavar="S", help="Trace this site. Repeats.")
def command(program: str, out: str, form: str, **flags: Any) -> None:
    """Show where a function's error, time and memory go, in the lines of its source."""
    from presk.cli.explain_artifacts import exports, write_records
    from presk.export.folder import check_folder, write_folder
    from presk.io.plans import read_profile
    from presk.reports.document import markdown
    from presk.reports.explanation import Explanation, Request, dumps
    from presk.reports.sections import Sections
    from presk.runtime.threads import default_threads
    from presk.tune.precision.envelope import read_envelope

    targets = _checked_targets(flags)
    check_folder(out)
    profile = read_profile(flags["profile"])
    envelope = None if flags["envelope"] is None else read_envelope(flags["envelope"])
    if envelope is not None:
        for name in ("entry", "dims", "consts"):
            flags[name] = flags[name] or getattr(envelope.inputs, name)
    certificate = None
    if _is_step(flags) and flags["budget"] is not None:
        flags, certificate = _with_solved_step(program, flags)
    reported = reports.reported(program, flags)
    errors = _errors(program, reported, envelope, flags)
    errors.of_an_update = certificate
    reported = reported.with_options(realize=_realization(reported, errors, flags)).packed()
    if flags["profile"] is not None:
        reported = _planned(reported, profile)
    typed, threads = quoted_flags(reported, flags["consts"]), flags["threads"] or default_threads()
    # A profile may be another machine's, whose cores count unless a number is given.
    if flags["profile"] is None or flags["threads"] or os.environ.get("PRESK_THREADS"):
        profile = profile.on_threads(threads)
    request = Request(
        *(shown(program), typed, flags["seed"], threads),
        *(targets, flags["sites"], flags["measure"], digests(reported), profile),
        Progress(announce=False),
    )
    explained = Explanation(reported, errors, request)
    sections = Sections(explained)
    document = sections.document()
    files: dict[str, Content] = {"explain.md": markdown(document)}
    if form != "md":
        from presk.reports.drawing import svg
        from presk.reports.page import page

        diagram = explained.diagram
        files["explain.json"] = data = dumps(explained.to_json(document)) + "\n"
        files["network.svg"] = svg(
            diagram, diagram.view("default", diagram.usual(), backward=False)
        )
        files |= {"explain.html": page(document["title"], data)} if form == "html" else {}
    artifacts = exports(program, explained, flags)
    write_folder(out, files | sections.listings | artifacts)
    write_records(Path(out, "artifacts"), explained, artifacts)
    note(f"wrote {', '.join(os.path.join(out, name) for name in files)}")
    paths = (os.path.join(out, name) for name in _BY_FORMAT if name not in files)
    if older := list(filter(os.path.exists, paths)):
        note(f"left from an earlier run, and not brought up to date: {', '.join(older)}")


def _is_step(flags: Mapping[str, Any]) -> bool:
    from presk.support.training import STEP

    return flags["step"] or flags["entry"] == STEP


def _checked_targets(flags: Mapping[str, Any]) -> list[str]:
    """Also refuses the flags that exclude each other."""
    from presk.driver.options import Options
    from presk.tune.budget import budget_of

    targets = list(dict.fromkeys(name.strip() for name in flags["target"].split(",")))
    if unknown := [name for name in targets if name not in _TARGETS]:
        raise UsageError(f"unknown target `{unknown[0]}`; the targets are {', '.join(_TARGETS)}")
    if (budget := budget_of(flags)) is None and flags["menu"] is not None:
        raise UsageError("--menu needs --budget or --budget-abs")
    if budget and Options(inserted=flags["inserted"]).opt:
        raise UsageError("a budget is explained site by site, so it excludes --opt")
    if not _is_step(flags):
        return targets
    for name in ("menu", "envelope", "exact"):
        if flags[name]:
            message = f"--{name} is for a function; a step has `presk calibrate --step`"
            raise UsageError(f"{message} and `solve --step`, whose result --realize @R.json takes")
    for name in ("budget_abs", "budget_kl", "budget_top1", "minimize"):
        if flags[name] is not None:
            flag = name.replace("_", "-")
            raise UsageError(f"--{flag} is for a function's result; a step has only --budget")
    if "c" in targets:
        raise UsageError("--target c exports a function, and not a training step")
    return targets


def _with_solved_step(program: str, flags: Mapping[str, Any]) -> tuple[dict[str, Any], Certificate]:
    """The flags with what `presk train --budget` chooses, and with the run's dimensions."""
    from presk.cli.step_budgets import solve_for_training
    from presk.train.job import Job, Request

    names = ("consts", "seed", "weights", "remat", "chip", "threads", "inserted")
    try:
        job = Job(Request(program, data=flags["calibration"], **{n: flags[n] for n in names}))
    except UsageError as failure:
        how = "a step's budget is solved by `presk train`, with --calibration as its --data"
        raise UsageError(f"{how}: {failure}") from None
    realize, certificate = solve_for_training(job, flags["budget"])
    dims = tuple((job.dims | dict(flags["dims"])).items())
    solved = {"realize": realize, "dims": dims, "budget": None, "calibration": None}
    return {**flags, **solved}, certificate


def _errors(
    program: str, reported: Reported, given: Envelope | None, flags: Mapping[str, Any]
) -> Errors:
    from presk.reports.errors import Errors
    from presk.tune.precision.inputs import Inputs

    entry, path = reported.options.entry, flags["envelope"]
    if given is not None and given.inputs.entry != entry:
        raise UsageError(f"{path} is an envelope of `{given.inputs.entry}`, not of `{entry}`")
    inputs = Inputs(
        entry, reported.options.dims, flags["consts"], flags["weights"], seed=flags["seed"]
    )
    for flag in ("seed", "weights"):
        if given is not None and flags[flag] and flags[flag] != getattr(given.inputs, flag):
            note(f"the errors are those on the inputs of {path}, and not of --{flag}")
    return Errors(program, inputs, flags["bits"], flags["exact"], given, flags["remat"])


def _realization(reported: Reported, errors: Errors, flags: Mapping[str, Any]) -> str:
    """A menu or an envelope asks for the solver of sites. Else a budget is solved as elsewhere."""
    from presk.reports.errors import USUAL_MENU
    from presk.serve.source import Settings
    from presk.tune.budget import budget_of
    from presk.tune.subjects import subject_of

    if (budget := budget_of(flags)) is None:
        return reported.options.realize
    if flags["menu"] is not None or flags["envelope"] is not None:
        if budget.bounds_logits or flags["calibration"] or flags["minimize"]:
            raise UsageError("--menu and --envelope go with --budget or --budget-abs, and no data")
        ((metric, limit),), progress = budget.limits, Progress(announce=False)
        return errors.solve(limit, metric == "rel_error", flags["menu"] or USUAL_MENU, progress)
    given, seed = reported.options, flags["seed"]
    settings = Settings(
        given.entry, chip=given.chip, threads=flags["threads"], inserted=given.inserted
    )
    subject = subject_of(
        reported.target, settings, seed=seed, data=budget.calibration, options=given
    )
    return solved(subject, replace(budget, seed=seed)).realize


def _planned(reported: Reported, profile: Profile) -> Reported:
    """A plan that was given stands, and `--opt` leaves no sites to plan by."""
    from presk.numerics.realization import parse_realization, with_layouts
    from presk.tune.machine import planner

    realize = reported.options.realize
    if reported.options.opt or parse_realization(realize).layout:
        return reported
    layouts = planner.record(realize, planner.plan(reported.compilation, profile))["layout"]
    return reported.with_options(realize=with_layouts(realize, layouts))
