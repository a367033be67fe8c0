"""`presk solve`: finds the fastest realization within a budget, and certifies it."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from presk.cli import options
from presk.cli.budgets import settings_of, solution_for
from presk.cli.output import print_json
from presk.support.diagnostics import UsageError
from presk.support.files import require_destinations

if TYPE_CHECKING:
    from presk.tune.solver import Solver


_MODES = {
    "--step": "presk.cli.step_budgets:solve",
    **dict.fromkeys(("--precision", "--target"), "presk.cli.solve_precision:command"),
}


@click.command("solve", cls=options.handing_over(_MODES))
@click.argument("program", metavar="MODEL|FILE.psk")
@options.budgets
@click.option("-o", "--out", metavar="R.json", help="Save the realization, for --realize @R.json.")
@click.option("--frontier", metavar="F.svg", help="Also plot speed and size against error.")
@click.option("--json", "as_json", is_flag=True, help="Print the certificate as JSON.")
@click.option("--tokenizer", metavar="F", help="A tokenizer.json, in place of the model's.")
@options.weights
@options.entry
@options.dims
@options.consts
@options.seed
@click.option("--profile", metavar="P.json", help="The machine to be fastest on, as calibrated.")
@options.chip
@options.threads
@options.load
@options.insert_pass
@options.opt
def command(program: str, **flags: Any) -> None:
    """Find the fastest realization within an error budget, and print its certificate.

    With --precision ENV.json it solves from an envelope instead: see
    `presk solve --precision ENV.json --help`, and for a step of training
    `presk solve --step --help`.
    """
    from presk.models import resolve
    from presk.tune.budget import budget_of
    from presk.tune.certificate import summary
    from presk.tune.subjects import serving_budget, subject_of

    require_destinations(flags["out"], flags["frontier"])
    target = resolve(program, flags["weights"], flags["consts"])
    settings = settings_of(flags)
    budget = budget_of(flags) if flags["entry"] else serving_budget(target, settings, flags)
    if budget is None:
        raise UsageError(
            "give a budget: --budget-kl, --budget-top1, --budget or --budget-abs;"
            " or an envelope, with --precision"
        )
    budget, data = replace(budget, seed=flags["seed"]), budget.calibration
    subject = subject_of(target, settings, flags["tokenizer"], seed=flags["seed"], data=data)

    def plot(solver: Solver) -> None:
        from presk.tune.frontier import save_frontier

        save_frontier(flags["frontier"], subject, budget, solver)

    solution = solution_for(subject, budget, plot if flags["frontier"] else None)
    if flags["out"] is not None:
        solution.save(flags["out"])
    certificate = solution.certificate
    if flags["as_json"]:
        print_json(certificate)
    else:
        print(summary(certificate))
    sys.stdout.flush()
    for path in filter(None, (flags["out"], flags["frontier"])):
        settings.note(f"wrote {path}")
