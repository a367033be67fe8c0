"""`presk run`: evaluates one function, on seeded inputs or on files."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from presk.cli import options as shared
from presk.cli.output import note, warn
from presk.cli.run_output import Flags, Output
from presk.driver.options import Options, chip_for
from presk.numerics.realization import parse_realization
from presk.runtime.counts import Counts, described
from presk.support.diagnostics import UsageError
from presk.support.signature import Signature, leaves

if TYPE_CHECKING:
    from presk.api.entry import Entry, Outcome, Program
    from presk.models import Target
    from presk.models.model import Model
    from presk.runtime.weights import Weights
    from presk.support.seeded import Values
    from presk.tune.budget import Budget

MAX_DIGITS = 100_000
_COUNT = click.IntRange(0, 2**64 - 1)


@click.command("run")
@click.argument("program", metavar="FILE.psk|MODEL")
@shared.entry
@shared.dims
@shared.consts
@shared.seed
@shared.weights
@click.option("--text", "texts", multiple=True, help="A text for an encoder to embed. Repeats.")
@click.option(
    "--image", "images", multiple=True, metavar="F", help="A photograph to classify. Repeats."
)
@click.option(
    "--top", type=click.IntRange(1), metavar="K", help="Labels of each --image (default 5)."
)
@click.option("--data", metavar="D", help="The last argument: .psk.d, .npy, .npz or .safetensors.")
@click.option("--samples", type=_COUNT, metavar="N", help="Use at most N samples of --data.")
@click.option("--from", "start", type=_COUNT, metavar="I", help="Start at sample I of --data.")
@shared.backend
@shared.bits
@click.option("--certify", is_flag=True, help="Prove every printed digit, by ball arithmetic.")
@shared.realize
@shared.chip
@shared.threads
@shared.remat
@click.option("--unroll-stack", is_flag=True, help="Write out each layer of a stack, not a loop.")
@click.option(
    "--digits",
    type=click.IntRange(1, MAX_DIGITS),
    default=12,
    metavar="D",
    help="Significant digits of a printed real (default 12).",
)
@click.option("-o", "--out", metavar="F", help="Save the result, in any format that --data takes.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
@click.option("--verbose", is_flag=True, help="Print a header and the inputs too.")
@click.option("--result-only", is_flag=True, help="Leave the inputs out of --json and --verbose.")
@click.option("--codes", is_flag=True, help="Print the result's bit patterns (not on interp).")
@shared.load
@shared.insert_pass
@shared.budgets
@shared.planning
def command(**given: Any) -> None:
    """Evaluate a function, exactly or in machine code."""
    from presk.api.entry import DEFAULT_BITS, Program
    from presk.models import resolve
    from presk.tune.budget import KEYWORDS, budget_of

    budget = budget_of(given)
    flags = Flags(**{name: value for name, value in given.items() if name not in KEYWORDS})
    if flags.data is None and (flags.samples, flags.start) != (None, None):
        raise UsageError("--samples and --from choose samples of --data, which is not given")
    given_inputs = {
        "--text": flags.texts,
        "--image": flags.images,
        "--data": flags.data is not None,
    }
    if len(inputs := [flag for flag, value in given_inputs.items() if value]) > 1:
        raise UsageError(f"give either {inputs[0]} or {inputs[1]}")
    if flags.top is not None and not flags.images:
        raise UsageError("--top counts the labels of --image, which is not given")
    target = resolve(flags.program, flags.weights, flags.consts)
    if flags.images:
        _check_images(flags, target)
    is_model = target.is_family or bool(flags.texts or flags.images)
    backend = flags.backend or ("native" if is_model or budget else "interp")
    if flags.codes and backend == "interp":
        raise UsageError("--codes prints machine numbers; add --backend native or --backend kernel")
    if flags.certify and backend != "interp":
        raise UsageError("--certify proves the digits of the reference; use --backend interp")
    if flags.bits is not None and backend != "interp":
        note("--bits is not used: it is the precision of --backend interp")
    options = Options(
        _entry_name(flags, target),
        flags.dims,
        consts=target.consts,
        remat=flags.remat,
        realize=flags.realize or ("f32" if is_model else "f64"),
        unroll=flags.unroll_stack,
        inserted=flags.inserted,
        chip=chip_for(backend, flags.chip),
    )
    if budget is not None:
        options = replace(options, realize=_solve(flags, target, options, budget))
    bits = flags.bits or DEFAULT_BITS
    program = Program(
        target.path, options, backend, flags.threads, bits, flags.certify * flags.digits
    )
    run = _Run(flags, target, program, parse_realization(options.realize).codes is not None)
    is_record = options.realize.startswith("{")
    named = (
        f"a realization on {parse_realization(options.realize).default}"
        if is_record
        else options.realize
    )
    outcome = run.evaluate()
    run.output().report(outcome, bits, named if backend != "interp" else None)
    if backend == "kernel":
        note(described(run.counts))
    elif backend == "interp" and flags.backend is None and flags.realize not in (None, "f64"):
        note("the reference ignores a realization's floats; add --backend native or kernel")


def _solve(flags: Flags, target: Target, options: Options, budget: Budget) -> str:
    """Without --calibration a function is measured on inputs like its own: --data, or seeded."""
    from presk.cli.budgets import require_machine_numbers, solved
    from presk.serve.source import Settings
    from presk.tune.functions import Function
    from presk.tune.subjects import subject_of

    require_machine_numbers(flags.backend)
    data = budget.calibration or flags.data
    settings = Settings(
        options.entry, chip=options.chip, threads=flags.threads, inserted=options.inserted
    )
    subject = subject_of(target, settings, seed=flags.seed, data=data, options=options)
    if isinstance(subject, Function):
        budget = replace(budget, calibration=data)
    return solved(subject, budget).realize


def _entry_name(flags: Flags, target: Target) -> str:
    if flags.texts:
        encoder = _encoder(flags, target)
        return flags.entry or encoder.sentences.entry(note)
    return flags.entry or target.entry or _demand_entry(target)


def _encoder(flags: Flags, target: Target) -> Model:
    if target.encoder is None:
        advice = "to continue a text use presk serve" if target.model else "name one in --weights"
        name = target.model.name if target.model else flags.program
        raise UsageError(f"--text needs an encoder such as BERT, and {name} is none; {advice}")
    return target.encoder


def _check_images(flags: Flags, target: Target) -> None:
    """Before a budget is solved or anything is compiled."""
    if target.vision is None:
        name = target.model.name if target.model else flags.program
        advice = "" if target.model else "; name one in --weights"
        raise UsageError(f"--image needs a vision model such as ResNet, and {name} is none{advice}")
    if missing := [path for path in flags.images if not os.path.exists(path)]:
        raise UsageError(f"cannot read {missing[0]}: no such file")


def _demand_entry(target: Target) -> str:
    from presk.driver.compilation import Compilation
    from presk.passes.presk_to_core.program import Program as Declarations

    program = Declarations(Compilation(target.path, Options(consts=target.consts)).presk)
    names = [function.header.data.name for function in program.functions("main")]
    message = f"--entry is required; functions: {', '.join(names) or 'none'}"
    if program.configs("training"):
        message += "; the file's training run is for `presk train`"
    raise UsageError(message)


class _Run:
    """Gathers the arguments: `--text`, `--image` or `--data`, then `--weights`, then the seed."""

    def __init__(self, flags: Flags, target: Target, program: Program, has_codes: bool) -> None:
        from presk.io.dataset import Dataset
        from presk.support.shapes import open_prefix, prefix_rank

        self._flags, self._target, self._has_codes = flags, target, has_codes
        self._entry: Entry = program.entry(None if flags.data is None else 1)
        self._values: Values = {}
        self._dims: dict[str, int] = {}
        self._weights: Weights | None = None
        self._is_native = program.backend == "native"
        self._realize = None if program.backend == "interp" else program.options.realize
        warn(self._entry.warnings)
        if flags.texts:
            from presk.api.encoder import arguments, padded

            model = _encoder(flags, target)
            rows = model.sentences.tokenize(flags.texts, model.require_tokenizer(), note)
            self._values, self._dims = arguments(self.signature, *padded(rows))
        if flags.images and target.vision is not None:
            from presk.models.pictures import pixels_formal
            from presk.support.shapes import bind_shapes

            formal = pixels_formal(self.signature)
            pixels = self._values[formal.name] = target.vision.pixels(flags.images, formal)
            self._dims = bind_shapes([(formal, pixels.shape)], {}, "E7001")
        if flags.data is not None:
            data, signature = Dataset(flags.data, flags.start or 0, flags.samples), self.signature
            if (
                open_prefix(signature)
                and (rank := prefix_rank(signature, data.ranks(signature))) != 1
            ):
                self._entry = program.entry(rank)
            self._values, self._dims = data.read(self.signature, {})

    @property
    def signature(self) -> Signature:
        return self._entry.signature

    @property
    def counts(self) -> Counts:
        return self._entry.counts

    def evaluate(self) -> Outcome:
        from presk.api.printing import require_printable
        from presk.io.results import check_destination
        from presk.models.supplied import first_argument, supply
        from presk.support.seeded import draw_inputs

        if self._flags.out is not None:
            check_destination(self._flags.out, self.signature.result)
        flags = self._flags
        shows_inputs = (flags.verbose or flags.as_json) and not (flags.result_only or flags.codes)
        packs = self._is_native and not shows_inputs
        given = supply(self._target, self.signature, self._dims, self._values, packs)
        self._weights, self._dims = given.weights, given.dims
        self._values |= given.values
        supplied = given.names | self._values.keys()
        self.signature.check_dims(self._dims)
        self._entry.prepare(self._weights or self._replaceable(supplied), self._dims)
        self._entry.admit(self._dims)
        if self._flags.out is None:
            require_printable(leaves(self.signature.result), self._dims)
        self._values |= draw_inputs(self.signature, self._flags.seed, self._dims, supplied)
        if self._realize is not None:
            weights = self._weights or first_argument(self.signature, self._values)
            warn(weights.uncertified(self._realize))
        return self._entry.run(self._values, self._dims)

    def _replaceable(self, supplied: set[str]) -> Weights | None:
        """The first argument as weights, if the realization has codes to stand in for them."""
        from presk.models.supplied import first_argument
        from presk.support.seeded import draw_inputs

        if not self._has_codes or not self.signature.formals:
            return None
        values = self._values | draw_inputs(self.signature, self._flags.seed, self._dims, supplied)
        return first_argument(self.signature, values)

    def output(self) -> Output:
        # A model's weights would fill gigabytes.
        shown = self.signature.formals[self._weights is not None :]
        return Output(self._flags, self._target, self._entry, shown, self._values, self._dims)
