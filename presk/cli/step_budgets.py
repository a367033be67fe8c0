"""`presk calibrate --step`, `presk solve --step`, and the solve before `presk train --budget`."""

from __future__ import annotations

import json
import math
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import click

from presk.cli import options, precision, profiles
from presk.cli.budgets import Progress
from presk.cli.output import note, number, print_table
from presk.support.diagnostics import UsageError, error
from presk.support.files import require_destinations
from presk.support.wording import counted

if TYPE_CHECKING:
    from presk.train.job import Job
    from presk.tune.precision.envelope import Envelope, OfAStep
    from presk.tune.precision.inputs import Inputs
    from presk.tune.step.subject import StepSubject
    from presk.tune.step.values import StoredValues

_RECIPE = "recipe"
_INTERPRETED_OPERATIONS = 3_000_000
"""Up to here the interpreter takes a step in seconds."""
_NATURAL = click.IntRange(0, 2**31 - 1)

_step = click.option(
    "--step", is_flag=True, expose_value=False, help="Work on a step of the training run."
)
_bits = click.option(
    "--bits",
    type=click.IntRange(64, 1 << 20),
    metavar="B",
    help="Take the exact step at B bits (default 128). A large step otherwise uses compiled f64.",
)


def _require_budget(limit: float) -> None:
    if not 0 < limit < math.inf:
        raise UsageError(f"a budget must be a finite number above 0; got {limit:g}")


def solve_for_training(job: Job, limit: float) -> tuple[str, dict[str, Any]]:
    from presk.tune.step.run import solve_run

    _require_budget(limit)
    realize, found = solve_run(job, limit, Progress(announce=False))
    gap = f"an update's gap is {number(found['measured'])}, of a budget of {number(limit)}"
    count, upper = found["batches"], found["upper95"]
    where = f"the worst of {count} batch{'es' * (count != 1)} at step {found['step']}"
    sure = "too few for a 95% limit" if upper is None else f"95% limit {number(upper)}"
    note(f"running {found['realization']}: {gap} ({where}; {sure})")
    return realize, found


def _job(program: str, inputs: Inputs, step: OfAStep) -> Job:
    """A `total` of 0 is the run's own."""
    from presk.models.target import FORWARD
    from presk.train.job import Job, Request

    given = Request(program, inputs.consts, step.seed, inputs.weights, inputs.data)
    job = Job(replace(given, steps=step.total or None, remat=step.remat))
    if job.has_models_dropout and inputs.entry == FORWARD:  # an envelope of a step without it
        return job.without_dropout()
    return job


def _subject(
    job: Job, inputs: Inputs, step: OfAStep, bits: int | None, is_exact: bool
) -> tuple[StepSubject, StoredValues, range]:
    """And the numbers of its samples."""
    from presk.tune.step.subject import StepSubject, warmed_up
    from presk.tune.step.values import StoredValues

    if step.warmup >= job.total or not job.pipeline.batches:
        message = f"the run has {counted(job.last, 'step')}, so none follows a warm-up"
        raise UsageError(f"{message} of {step.warmup}; give --steps or --warmup")
    count = inputs.samples or (2 if job.row_dim else job.batch_size)
    if not (samples := range(job.samples.count)[inputs.start : inputs.start + count]):
        message = f"{job.samples.path} has {job.samples.count} samples"
        raise error("E9003", f"{message}, and the first wanted is number {inputs.start}")
    state = warmed_up(job, step.warmup, Progress(announce=False))
    subject = StepSubject(job, state, step.warmup + 1, samples, None)
    values = StoredValues(subject)
    if is_exact and (bits or values.operations <= _INTERPRETED_OPERATIONS):
        subject.bits = bits or 128
    elif is_exact:
        note("the step is large, so compiled f64 stands in for the exact one; --bits insists")
    if not subject.sizes()[0]:
        raise UsageError(f"step {subject.t} of {job.total} changes no weight; give more --steps")
    return subject, values, samples


@click.command("calibrate")
@click.argument("program", metavar="FILE.psk|MODEL")
@_step
@click.option("--weights", metavar="W", help="Start from these (default: the initial weights).")
@click.option("--data", metavar="D", help="Samples in place of the run's own.")
@click.option(
    "--samples",
    type=click.IntRange(1),
    metavar="N",
    help="Samples in the measured step (default 2).",
)
@click.option("--from", "start", type=_NATURAL, default=0, metavar="I", help="Start at sample I.")
@click.option(
    "--warmup",
    type=_NATURAL,
    default=10,
    metavar="N",
    help="Steps to take before the measured one (default 10).",
)
@click.option(
    "--steps",
    type=click.IntRange(1, 2**31 - 1),
    metavar="N",
    help="The length of the learning rate's schedule.",
)
@click.option(
    "--realize",
    multiple=True,
    metavar="FORMAT|recipe|@FILE",
    help="A realization to measure; `recipe` is bf16 with the optimizer in f32. Repeats.",
)
@click.option(
    "--reference",
    type=click.Choice(["exact", "f64"]),
    default="exact",
    help="Compare with the reference (the default), or with compiled f64.",
)
@click.option("-o", "--out", metavar="ENV.json", help="Save the envelope, for `solve --step`.")
@options.consts
@options.seed
@_bits
@options.remat
@options.load
@profiles.option
def calibrate(program: str, **flags: Any) -> None:
    """Measure one update of a training run, and how far realizations are from it."""
    from presk.io.realizations import read_realization
    from presk.numerics.realization import parse_realization
    from presk.tune.precision.envelope import OfAStep
    from presk.tune.precision.inputs import Inputs

    is_exact = flags["reference"] == "exact"
    if not is_exact and (flags["out"] or flags["bits"]):
        raise UsageError("--reference f64 excludes --out and --bits")
    require_destinations(flags["out"])
    named = {name: name if name == _RECIPE else read_realization(name) for name in flags["realize"]}
    given = {
        name: flags[name] for name in ("consts", "weights", "data", "start", "samples", "seed")
    }
    inputs = Inputs(**given)
    step = OfAStep(flags["warmup"], flags["steps"] or 0, flags["seed"], flags["remat"])
    job = _job(program, inputs, step)
    subject, values, samples = _subject(job, inputs, step, flags["bits"], is_exact)
    _print_step(subject, samples)
    rows = []
    for name, realize in named.items():
        realize = values.mixed("f32", "bf16") if realize == _RECIPE else realize
        gaps = (
            subject.update_gap(realize),
            subject.storage_floor(parse_realization(realize).default),
        )
        rows.append((name, *gaps, subject.gradient_gap(realize), f"{values.cost(realize):,}"))
    print_table(("realization", "update gap", "storage floor", "gradient gap", "bytes"), rows)
    for name, realize in named.items():
        realize = values.mixed("f32", "bf16") if realize == _RECIPE else realize
        profiles.print_prediction(flags, name, subject.compilation, realize, subject.dims)
    if flags["out"] is not None:
        envelope = _envelope(program, inputs, step, subject, values, len(samples))
        precision.save(flags["out"], envelope.to_record())


def _print_step(subject: StepSubject, samples: range) -> None:
    job, (size, weights) = subject.job, subject.sizes()
    count = f"{len(samples)} sample{'s' * (len(samples) != 1)} of {job.samples.path}"
    print(f"step {subject.t} of {job.total}, on {count}, by {subject.reference_name}")
    print(f"size: ‖θ′ − θ‖ = {number(size)}, and ‖θ‖ = {number(weights)}")
    following = [(n + len(samples)) % job.samples.count for n in samples]
    print(f"sampling noise: {number(subject.sampling_noise(following))}")


def _envelope(
    program: str,
    inputs: Inputs,
    step: OfAStep,
    subject: StepSubject,
    values: StoredValues,
    samples: int,
) -> Envelope:
    from presk.tune.precision.calibrate import outline
    from presk.tune.precision.envelope import Envelope
    from presk.tune.precision.subject import COMPILED_BITS

    job, today = subject.job, datetime.now(UTC).date().isoformat()
    inputs = replace(inputs, entry=job.training.objective, data=job.samples.path, samples=samples)
    bits, step = subject.bits or COMPILED_BITS, replace(step, total=job.total)
    weights = {name: outline(array) for name, array in job.initial_weights().items()}
    return Envelope(program, inputs, samples, today, bits, values.magnitudes(), weights, step)


@click.command("solve")
@click.argument("program", metavar="FILE.psk|MODEL")
@_step
@click.option("--precision", "envelope", metavar="ENV.json", help="From `presk calibrate --step`.")
@click.option(
    "--budget",
    type=float,
    default=1e-3,
    metavar="ε",
    help="The relative error that you accept in one update (default 1e-3).",
)
@click.option(
    "--grain",
    type=click.Choice(["function", "value"]),
    default="function",
    help="Choose a format for each function (the default), or for each value.",
)
@click.option("--no-verify", is_flag=True, help="Trust the estimate: do not measure the whole.")
@click.option("-o", "--out", metavar="R.json", help="Save the realization, for `presk train`.")
@_bits
@options.remat
@options.load
@profiles.option
@options.refusing(["--minimize"], "does not go with --step, which always chooses the fewest bytes")
def solve(program: str, **flags: Any) -> None:
    """Choose formats for a step of training: the fewest bytes within a budget on its update."""
    from presk.tune.precision.calibrate import require_arguments
    from presk.tune.precision.envelope import read_envelope
    from presk.tune.step.solver import StepSolver

    path, budget = flags["envelope"], flags["budget"]
    if path is None:
        raise UsageError("--precision ENV.json is required; `presk calibrate --step` makes one")
    _require_budget(budget)
    require_destinations(flags["out"])
    envelope = read_envelope(path, of_a_step=True)
    assert envelope.step is not None
    if envelope.step.remat != flags["remat"]:
        raise UsageError(f"{path} was measured with --remat {envelope.step.remat}; give the same")
    job = _job(program, envelope.inputs, envelope.step)
    require_arguments(envelope, job.initial_weights(), " --step")
    subject, values, samples = _subject(job, envelope.inputs, envelope.step, flags["bits"], True)
    values.require_own(envelope)
    _print_step(subject, samples)
    solver = StepSolver(subject, values, budget, flags["grain"], Progress(announce=False))
    solver.narrow()
    gap = None if flags["no_verify"] else solver.verify()
    cost, all_f64 = values.cost(solver.realize), values.cost("f64")
    print(f"default: {solver.default}")
    print(f"cost: {cost:,} bytes, {all_f64 / cost:.2f} times less than f64")
    profiles.print_prediction(flags, "the step", subject.compilation, solver.realize, subject.dims)
    print(f"budget: {number(budget)}\nestimate: {number(solver.estimate)}")
    print(f"gap: {'not measured' if gap is None else number(gap)}")
    rows = ((name, choice.format, float(choice.gap)) for name, choice in solver.choices.items())
    print_table((flags["grain"], "format", "gap alone"), rows)
    if (solver.estimate if gap is None else gap) > budget:
        note("even f64 misses the budget")
    if flags["out"] is not None:
        precision.save(flags["out"], json.loads(solver.realize) | {"envelope": path})
