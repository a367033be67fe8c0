"""`presk verify`: measures a realization on the user's own data."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import replace
from typing import Any

import click

from presk.cli import options
from presk.cli.budgets import Progress, settings_of
from presk.cli.output import print_json, warn
from presk.support.diagnostics import UsageError


class _Over(UsageError):
    exit_code = 1


@click.command("verify")
@click.argument("program", metavar="MODEL|FILE.psk")
@options.realize
@click.option("--data", metavar="FILE", required=True, help="Text, or samples as for `run`.")
@options.limits
@click.option(
    "--context",
    type=click.IntRange(1, 2**31 - 1),
    metavar="N",
    help="Cut the data every N tokens (default: as in the certificate).",
)
@click.option("--sites", is_flag=True, help="Rank the source lines that lose the most.")
@click.option("--json", "as_json", is_flag=True, help="Print the measurement as JSON.")
@click.option("--tokenizer", metavar="F", help="A tokenizer.json, in place of the model's.")
@options.weights
@options.entry
@options.dims
@options.consts
@options.seed
@options.chip
@options.threads
@options.load
@options.insert_pass
@options.opt
def command(program: str, **flags: Any) -> None:
    """Measure a realization on your own data, and exit with 1 if it is over its budget.

    The budget is that of its certificate, unless a flag gives one.
    """
    from presk.driver.build import describe
    from presk.models import resolve
    from presk.tune import calibration
    from presk.tune.budget import Budget, limits_of
    from presk.tune.certificate import claim, stored_in, stored_limits, summary
    from presk.tune.judge import Judge
    from presk.tune.subjects import subject_of

    if (realize := flags["realize"]) is None:
        raise UsageError("name the realization to measure: --realize @R.json")
    stored, path = stored_in(realize) or {}, flags["data"]
    if not (limits := limits_of(flags) or stored_limits(stored)):
        raise UsageError("the realization has no certificate; give a budget, such as --budget-kl")
    budget, sha256 = Budget(limits), calibration.file_digest(path)
    target = resolve(program, flags["weights"], flags["consts"])
    settings = settings_of(flags)
    subject = subject_of(target, settings, flags["tokenizer"], seed=flags["seed"], data=path)
    warn(describe(subject.path, replace(subject.shipped, realize=realize)).warnings)
    warn(subject.weights.uncertified(realize) if subject.weights else ())
    if budget.bounds_logits:
        subject.require_logits()
    certified = stored.get("context")
    usual = certified if type(certified) is int and certified > 0 else calibration.CONTEXT
    if not (found := subject.read(path, flags["context"] or usual)):
        raise UsageError(f"{path} is too short: it holds no whole sample")
    samples, progress = calibration.enough(found), Progress(announce=False)
    if realize == "f64" and not subject.shipped.bit_flags:
        settings.note(
            "f64 is the reference here; `presk check --precision --measure` has a finer one"
        )
    judge = Judge(subject, limits, samples)
    measured = judge.measure(realize, samples, lambda text: progress(f"measuring: {text}"))
    report = measured.certificate(limits, os.path.basename(path), sha256)
    if flags["sites"]:
        from presk.tune.sites import rank_sites

        report["sites"] = rank_sites(subject, judge, realize, samples, report["metric"], progress)
    if flags["as_json"]:
        print_json(_finite(report))
    else:
        print(summary(report))
        for site in report.get("sites", ()):
            print(f"{site['measured']:10.3g}  {site['place']}  {site['what']}")
    sys.stdout.flush()
    for each in (report, *report.get("others", ())):
        if not each["measured"] <= each["budget"]:
            raise _Over(f"over the budget: {claim(each)}")


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_finite(each) for each in value]
    return "inf" if isinstance(value, float) and not math.isfinite(value) else value
