"""`presk explain`: writes what the compiler did to one entry, as Markdown, JSON and a page."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from presk.cli import options, precision, reports
from presk.cli.budgets import Progress, solved
from presk.cli.output import note
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from presk.export.folder import Content
    from presk.models.target import Constants
    from presk.numerics.profiles import Profile
    from presk.reports.errors import Errors
    from presk.reports.explanation import Explanation
    from presk.reports.subject import Reported
    from presk.tune.precision.envelope import Envelope

_TARGETS = ("native", "c", "pytorch")
_WORDS = "words"
_FILE_FLAGS = ("--weights", "--envelope", "--calibration", "--profile", "--load")


class _Command(click.Command):
    """Keeps the flags as they were typed, for the commands that the document quotes."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        typed, _, _ = self.make_parser(ctx).parse_args(list(args))
        ctx.meta[_WORDS] = typed
        return super().parse_args(ctx, args)


@click.command("explain", cls=_Command)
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
    from presk.export.folder import check_folder, write_folder
    from presk.io.plans import read_profile
    from presk.reports.document import markdown
    from presk.reports.explanation import Explanation, Request, dumps
    from presk.reports.sections import Sections
    from presk.runtime.threads import default_threads
    from presk.tune.budget import budget_of
    from presk.tune.precision.envelope import read_envelope

    targets = list(dict.fromkeys(name.strip() for name in flags["target"].split(",")))
    if unknown := [name for name in targets if name not in _TARGETS]:
        raise UsageError(f"unknown target `{unknown[0]}`; the targets are {', '.join(_TARGETS)}")
    if budget_of(flags) is None and flags["menu"] is not None:
        raise UsageError("--menu needs --budget or --budget-abs")
    check_folder(out)
    profile = read_profile(flags["profile"])
    envelope = None if flags["envelope"] is None else read_envelope(flags["envelope"])
    if envelope is not None and not flags["step"]:
        for name in ("entry", "dims", "consts"):
            flags[name] = flags[name] or getattr(envelope.inputs, name)
    reported = reports.reported(program, flags)
    if reported.options.opt and budget_of(flags):
        raise UsageError("a budget is explained site by site, so it excludes --opt")
    if reported.is_step and (budget_of(flags) or flags["envelope"] or flags["exact"]):
        raise UsageError(
            "a step's budget and exact errors are for `presk calibrate --step` and `solve --step`;"
            " give their result as --realize @R.json"
        )
    if reported.is_step and "c" in targets:
        raise UsageError("--target c exports a function, and not a training step")
    errors = _errors(program, reported, envelope, flags)
    reported = reported.with_options(realize=_realization(reported, errors, flags)).packed()
    if flags["profile"] is not None:
        reported = _planned(reported, profile)
    typed, threads = _typed_flags(reported, flags["consts"]), flags["threads"] or default_threads()
    # A profile may be another machine's, whose cores count unless a number is given.
    if flags["profile"] is None or flags["threads"] or os.environ.get("PRESK_THREADS"):
        profile = profile.on_threads(threads)
    request = Request(
        *(_shown(program), typed, flags["seed"], threads),
        *(targets, flags["sites"], flags["measure"], _digests(reported), profile),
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
    artifacts = _exports(program, explained, flags)
    write_folder(out, files | sections.listings | artifacts)
    _write_records(Path(out, "artifacts"), explained, artifacts)
    note(f"wrote {', '.join(os.path.join(out, name) for name in files)}")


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


def _shown(name: str) -> str:
    from presk.reports.words import shown_path

    mark = "@" * name.startswith("@")
    return mark + shown_path(path) if os.path.exists(path := name.removeprefix(mark)) else name


def _typed() -> dict[str, list[str]]:
    """The values of each flag that was given; none for a switch."""
    context, found = click.get_current_context(), dict[str, list[str]]()
    for parameter in context.command.params:
        value = context.meta[_WORDS].get(name := parameter.name or "")
        is_given = context.get_parameter_source(name) == ParameterSource.COMMANDLINE
        if is_given and isinstance(parameter, click.Option):
            values = value if isinstance(value, list) else [value]
            found[parameter.opts[-1]] = [each for each in values if isinstance(each, str)]
    return found


def _typed_flags(reported: Reported, consts: Constants) -> dict[str, list[str]]:
    """As other commands take them: with what was implied, and with what a budget chose."""
    typed, given = _typed(), reported.options
    typed["--entry"], typed["--dim"] = [str(given.entry)], [f"{name}={n}" for name, n in given.dims]
    if consts and "--const" not in typed:
        typed["--const"] = [f"{name}={value}" for name, value in consts]
    if "--profile" in typed and "--plan" not in typed and not given.opt:
        typed.pop("--realize", None)
        typed["--plan"] = ["@artifacts/plan.json"]
    if "--plan" not in typed:
        chosen = "@artifacts/realization.json" if "{" in given.realize else given.realize
        typed.setdefault("--realize", [chosen])
    return {
        flag: [
            w
            for x in values
            for w in (flag, _shown(x) if flag in _FILE_FLAGS or x[:1] == "@" else x)
        ]
        or [flag]
        for flag, values in typed.items()
        if values or flag != "--dim"
    }


def _digest(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digests(reported: Reported) -> dict[str, str]:
    from presk.reports.words import shown_path

    sources = reversed(reported.compilation.program.sources.items())
    found = {shown_path(path): hashlib.sha256(data).hexdigest() for path, data in sources}
    named = (
        x.removeprefix("@")
        for flag, values in _typed().items()
        for x in values
        if flag in _FILE_FLAGS or x[:1] == "@"
    )
    return found | {shown_path(path): _digest(path) for path in named if os.path.isfile(path)}


def _exports(program: str, explained: Explanation, flags: Mapping[str, Any]) -> dict[str, Content]:
    from presk.cli import export
    from presk.export import Request, exporter_for

    files: dict[str, Content] = {}
    given = explained.options
    for target in (name for name in explained.request.targets if name != "native"):
        exporter = exporter_for(target, None)
        usual = export.command.make_context(
            "export", ["-o.", f"--target={target}", "--", program]
        ).params
        names = {p.name for p in export.command.params if p.opts[-1] in exporter.flags.split()}
        ours = {
            name: value for name, value in flags.items() if name in names and "budget" not in name
        }
        ours |= {"dims": given.dims, "calibration": None, "minimize": None}
        ours |= (
            {"realize": given.realize, "no_exact": flags["exact"] is False} if target == "c" else {}
        )
        made = exporter(Request(program, explained.reported.target, exporter.mode, usual | ours))
        files |= {f"artifacts/{target}/{name}": content for name, content in made.items()}
    return files


def _write_records(folder: Path, explained: Explanation, exported: Mapping[str, Content]) -> None:
    from presk.io.records import write_object
    from presk.numerics.realization import plain_record, with_layouts
    from presk.support.files import write_atomically
    from presk.tune.machine import planner
    from presk.tune.solving import Solution

    folder.mkdir(exist_ok=True)
    realize, names = with_layouts(explained.options.realize, {}), ["realization.json", "plan.json"]
    plan = planner.record("@realization.json", explained.realization.layout)
    write_object(str(folder / "plan.json"), plan)
    record = json.loads(realize) if realize.startswith("{") else plain_record(realize)
    if "certificate" in record or record.get("codes"):
        Solution(record).save(folder / names[0])
        names += (
            [path.name for path in folder.glob(f"realization.{record['codes']['sha256'][:8]}.*")]
            if record.get("codes")
            else []
        )
    else:
        write_object(str(folder / names[0]), record)
    if (envelope := explained.errors.envelope) is not None:
        inputs = envelope.inputs
        inputs = replace(
            inputs,
            weights=inputs.weights and _shown(inputs.weights),
            data=inputs.data and _shown(inputs.data),
        )
        shown = replace(envelope, program=_shown(envelope.program), inputs=inputs)
        write_object(str(folder / "envelope.json"), shown.to_record())
        names.append("envelope.json")
    names += [name.removeprefix("artifacts/") for name in exported]
    sums = "".join(f"{_digest(folder / name)}  {name}\n" for name in sorted(names))
    write_atomically(folder / "SHA256SUMS", sums)
