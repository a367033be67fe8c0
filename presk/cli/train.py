"""`presk train`: runs a program's `training run`, or fine-tunes a model."""

from __future__ import annotations

import math
import os
import re
from contextlib import ExitStack
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import click

from presk.cli import options
from presk.cli.output import note, warn
from presk.cli.train_output import Output, Silence
from presk.support.diagnostics import UsageError
from presk.support.files import require_destinations
from presk.support.memory import divided_among

if TYPE_CHECKING:
    from presk.train.job import Job
    from presk.train.ranks import Ranks

_TUNING_CHECKPOINTS = 100
_OF_THE_OPTIMIZER = ("lr", "weight_decay", "schedule", "warmup")
_OF_RESULTS = ("--budget-abs", "--budget-kl", "--budget-top1", "--calibration", "--minimize")
_MAX_STEPS = 2**31 - 1


def _count(flag: str, least: int, help: str, default: int | None = None) -> options.Decorator:
    limits = click.IntRange(least, _MAX_STEPS)
    return click.option(flag, type=limits, default=default, metavar="N", help=help)


def _real(flag: str, help: str) -> options.Decorator:
    def check(_context: Any, _parameter: Any, value: float | None) -> float | None:
        if value is not None and not 0 <= value < math.inf:
            raise UsageError(f"{flag} must be finite and not negative; got {value:g}")
        return value

    return click.option(flag, type=float, metavar="X", callback=check, help=help)


@click.command("train")
@click.argument("program", metavar="FILE.psk|MODEL")
@click.option("--data", metavar="F", help="The samples or the text to train on.")
@click.option("--weights", metavar="W", help="Start from these: .psk.d, .safetensors or a model.")
@click.option("--ckpt", metavar="DIR", help="Where checkpoints and the result go.")
@click.option("--resume", is_flag=True, help="Go on from the newest complete checkpoint.")
@_count("--steps", 0, "How many updates to make, in as many epochs as that takes.")
@_count("--epochs", 0, "How many passes to make over the data.")
@_count("--stop-after", 0, "Save and stop after this step, for --resume to go on from.")
@_count("--checkpoint-every", 0, "Steps between checkpoints; 0 for none.")
@_count("--batch", 1, "Samples in a batch.")
@_count("--accumulate", 1, "Batches whose gradients make one update (default 1).", 1)
@_count("--seq", 1, "Tokens in a sample of a text (default 128).")
@click.option("--tokenizer", metavar="F", help="For a text: a tokenizer.json, or a vocabulary.")
@_real("--lr", "The learning rate.")
@_real("--weight-decay", "AdamW's weight decay.")
@click.option(
    "--schedule",
    type=click.Choice(["constant", "linear", "cosine"]),
    help="How the learning rate falls.",
)
@_count("--warmup", 0, "Steps in which the learning rate rises from 0.")
@click.option(
    "--freeze", multiple=True, metavar="PATH", help="Parameters that are not trained. Repeats."
)
@click.option(
    "--no-decay",
    multiple=True,
    metavar="PATH",
    help="Parameters without weight decay, such as '*.b'. Repeats.",
)
@click.option("--no-dropout", is_flag=True, help="Leave out the dropout of a model's config.")
@click.option("--validate", metavar="FILE", help="Held-out data whose loss is reported.")
@_count("--validate-every", 0, "Steps between validations (default: an epoch; 0: at the end).")
@_count("--log-every", 0, "Steps between lines of the log (default 1; 0: only the last).", 1)
@click.option("--plot", metavar="F.svg", help="Draw the loss curve, and keep it up to date.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document at the end.")
@click.option("--host-profile", is_flag=True, help="Print where the time went.")
@click.option(
    "--budget", type=float, metavar="ε", help="The relative error that you accept in one update."
)
@options.refusing(_OF_RESULTS, "is for a function's result; a step has only --budget")
@options.consts
@options.seed
@options.backend
@options.bits
@options.realize
@options.chip
@options.threads
@options.remat
@options.load
@options.insert_pass
@options.planning
def command(**flags: Any) -> None:
    """Train a program's `training run`, or fine-tune a language model on a text.

    Flags override the program's blocks. Under mpiexec, the ranks share each batch.
    """
    from presk.cli.main import report
    from presk.train.ranks import launched_ranks

    ranks = launched_ranks()
    with (
        ranks.ending_together(lambda e: report(f"presk train, rank {ranks.rank}", e)),
        divided_among(ranks.on_this_machine),
    ):
        status = _train(flags, ranks)
    if status and ranks.leads:
        raise click.exceptions.Exit(status)


def _train(flags: dict[str, Any], ranks: Ranks) -> int:
    from presk.train.checkpoints import Folder, resumed_identity
    from presk.train.identity import differences, identity_of, with_dropout_of
    from presk.train.loop import Cadence, Loop
    from presk.train.trainer import Trainer, check_parallel

    say = note if ranks.leads else lambda _: None
    _check_flags(flags)
    job = _job_of(flags)
    path, every = _checkpoints(job, flags)
    if flags["resume"] and path:
        before = ranks.share(resumed_identity(path) if ranks.leads else {})
        job = with_dropout_of(before, job, path)
    check_parallel(job, ranks)
    held_out = None if flags["validate"] is None else job.open_held_out(flags["validate"])
    for text in _remarks(job, ranks, flags):
        say(text)
    realize, certificate = _realization(job, flags, ranks)
    trainer = Trainer(job, realize, ranks)
    if ranks.leads:
        warn([each for each in trainer.step.warnings if each.code != "W0002"])
    if held_out is not None:
        trainer.check_held_out(held_out)
    identity = identity_of(job, realize, ranks.size, path) if path or ranks.size > 1 else {}
    for other in ranks.gather(identity):
        if changes := differences(identity, other):
            raise UsageError(f"the ranks have different runs: {'; '.join(changes)}")
    folder = Folder(path, job, identity, note) if path and ranks.leads else None
    cadence = Cadence(every, flags["validate_every"], flags["stop_after"])
    loop = Loop(trainer, ranks, cadence, folder, held_out)
    with ExitStack() as stack:
        if folder is not None:
            stack.enter_context(folder.held())
        require_destinations(flags["plot"] if ranks.leads else None)  # it may lie in that folder
        loop.start(folder and (folder.resume() if flags["resume"] else folder.begin()))
        trainer.compile()
        if not ranks.leads:
            loop.run(Silence())
            return 0
        output = Output(trainer, loop, flags)
        with output.watching():
            loop.run(output)
    output.finish(folder, {"certificate": certificate} if certificate else {})
    return 128 + loop.signal if loop.signal and not loop.is_finished else 0


def _check_flags(flags: dict[str, Any]) -> None:
    is_exact, plot = flags["backend"] == "interp", flags["plot"]
    faults = {
        "--host-profile times a compiled backend": flags["host_profile"] and is_exact,
        "--validate-every goes with --validate": flags["validate_every"] is not None
        and flags["validate"] is None,
        "give either --budget or --realize": None not in (flags["budget"], flags["realize"]),
        "the backend `interp` is exact, and has no use for a budget": is_exact
        and flags["budget"] is not None,
        "--plot writes SVG: end the name with .svg": plot and not plot.lower().endswith(".svg"),
    }
    if fault := next((message for message, holds in faults.items() if holds), None):
        raise UsageError(fault)


def _job_of(flags: dict[str, Any]) -> Job:
    from presk.train.job import Job, Request

    given = {f.name: flags[f.name] for f in fields(Request) if flags.get(f.name) is not None}
    settings = tuple((name, flags[name]) for name in _OF_THE_OPTIMIZER if flags[name] is not None)
    return Job(Request(**given, optimizer=settings))


def _checkpoints(job: Job, flags: dict[str, Any]) -> tuple[str | None, int]:
    """The folder, and the steps between checkpoints."""
    every, path = job.training.checkpoint or (0, None)
    if (model := job.target.family) is not None:
        name = os.path.basename(os.path.abspath(model.name))
        every, path = _TUNING_CHECKPOINTS, f"{name}-tuned"
    path = flags["ckpt"] or path
    for flag in ("resume", "checkpoint_every", "stop_after"):
        if flags[flag] and path is None:
            raise UsageError(f"--{flag.replace('_', '-')} needs a folder: give --ckpt")
    given = flags["checkpoint_every"]
    return path, 0 if path is None else every if given is None else given


def _remarks(job: Job, ranks: Ranks, flags: dict[str, Any]) -> list[str]:
    """What was asked for, and is done otherwise."""
    training, is_exact, found = job.training, flags["backend"] == "interp", []
    for clause in re.findall(r"(?:tensor_parallel|pipeline)\s*\([^)]*\)", training.parallel or ""):
        found.append(f"`{clause}`: presk splits only batches; each process has the whole model")
    if isinstance(count := training.replicas, int) and count > ranks.size:
        found.append(f"`replicas = {count}`: this is one process; mpiexec -n {count} starts them")
    if flags["accumulate"] > 1 and job.reduction.kind is None:
        reason = job.reduction.reason
        found.append(f"--accumulate averages batches that differ from one large one: {reason}")
    if job.total == 1 and job.optimizer["schedule"] != "constant" and not job.optimizer["warmup"]:
        found.append("the one step changes nothing, as its rate has fallen to 0; give more --steps")
    if job.target.is_family and flags["tokenizer"] is not None:
        found.append("the tuned model keeps its own tokenizer; give `presk serve` this --tokenizer")
    if job.request.no_dropout and not flags["no_dropout"]:
        found.append("the run began without dropout, and goes on so")
    if flags["bits"] is not None and not is_exact:
        found.append("--bits is not used: it is the precision of --backend interp")
    if flags["realize"] is not None and is_exact:
        found.append("the reference ignores a realization's floats; add --backend native or kernel")
    return found


def _realization(
    job: Job, flags: dict[str, Any], ranks: Ranks
) -> tuple[str, dict[str, Any] | None]:
    """And its certificate, if a budget chose it. A flag overrides the `precision` clause."""
    limit, clause = flags["budget"], dict(job.training.budget)
    say = note if ranks.leads else lambda _: None
    if limit is None and flags["realize"] is None and job.training.precision:
        if flags["backend"] == "interp":
            return "f32", None
        limit = clause.pop("rel_error", None)
        if clause:
            instead = "running f32" if limit is None else "that alone is held"
            say(f"`precision = {job.training.precision}`: a step has only `rel_error`; {instead}")
    if limit is None:
        return flags["realize"] or "f32", None
    from presk.cli.step_budgets import solve_for_training

    with divided_among(1):  # the other ranks wait, and hold no weights yet
        return ranks.share(solve_for_training(job, float(limit)) if ranks.leads else ("", None))
