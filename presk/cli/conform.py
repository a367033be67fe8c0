"""`presk conform`: runs the conformance kit on a chip."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from typing import Any

import click

from presk.cli import options as shared
from presk.cli.output import print_json
from presk.driver.options import Options


@click.command("conform")
@click.argument("program", metavar="[FILE.psk|MODEL]", required=False)
@shared.chip
@shared.load
@shared.insert_pass
@click.option("--only", multiple=True, metavar="NAME", help="Just this case or function. Repeats.")
@click.option("--realize", multiple=True, metavar="f64|f32|bf16", help="Just this float. Repeats.")
@shared.dims
@shared.consts
@shared.seed
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document at the end.")
def command(program: str | None, **flags: Any) -> None:
    """Check a chip against the reference, on every primitive, a file's functions or a model."""
    from presk.conformance import examine_chip

    options = Options(
        chip=flags["chip"] or "cpu",
        **{name: flags[name] for name in ("dims", "consts", "inserted")},
    )
    findings = []
    for finding in examine_chip(program, options, flags["realize"], flags["only"], flags["seed"]):
        findings.append(finding)
        if not flags["as_json"]:
            print(finding, flush=True)
    outcomes = Counter(finding.outcome for finding in findings)
    ok = outcomes["passed"] > 0 and outcomes["failed"] == 0
    if flags["as_json"]:
        document = {"chip": options.chip, "findings": list(map(asdict, findings)), "ok": ok}
        print_json(document)
    else:
        counts = (f"{outcomes[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
        print(f"{options.chip}: {', '.join(counts)}")
    if not ok:
        raise click.exceptions.Exit(1)
