"""`presk run`: evaluates one function, on seeded inputs or on files."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import click

from presk.cli import options as shared
from presk.cli.output import note, print_json, warn
from presk.driver.options import Options, Pairs, chip_for
from presk.numerics.realization import parse_realization
from presk.runtime.counts import Counts, described
from presk.support.diagnostics import UsageError, error
from presk.support.signature import Formal, Signature, TensorSpec, leaves

if TYPE_CHECKING:
    from presk.api.entry import Entry, Outcome, Program
    from presk.models import Target
    from presk.models.model import Model
    from presk.models.pictures import Label
    from presk.runtime.weights import Weights
    from presk.support.seeded import Values
    from presk.tune.budget import Budget

MAX_DIGITS = 100_000
_SHOWN_UNPROVED = 8
_SHOWN_LABELS = 5
_COUNT = click.IntRange(0, 2**64 - 1)


@dataclass(frozen=True)
class _Flags:
    program: str
    entry: str | None
    dims: Pairs
    consts: Pairs
    seed: int
    bits: int | None
    backend: str | None
    realize: str | None
    chip: str | None
    threads: int | None
    remat: str
    weights: str | None
    texts: tuple[str, ...]
    images: tuple[str, ...]
    top: int | None
    data: str | None
    samples: int | None
    start: int | None
    digits: int
    certify: bool
    out: str | None
    as_json: bool
    verbose: bool
    result_only: bool
    codes: bool
    unroll_stack: bool
    inserted: tuple[str, ...]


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
    flags = _Flags(**{name: value for name, value in given.items() if name not in KEYWORDS})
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
    run.report(run.evaluate(), bits, named if backend != "interp" else None)
    if backend == "kernel":
        note(described(run.counts))
    elif backend == "interp" and flags.backend is None and flags.realize not in (None, "f64"):
        note("the reference ignores a realization's floats; add --backend native or kernel")


def _solve(flags: _Flags, target: Target, options: Options, budget: Budget) -> str:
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


def _entry_name(flags: _Flags, target: Target) -> str:
    if flags.texts:
        encoder = _encoder(flags, target)
        return flags.entry or encoder.sentences.entry(note)
    return flags.entry or target.entry or _demand_entry(target)


def _encoder(flags: _Flags, target: Target) -> Model:
    if target.encoder is None:
        advice = "to continue a text use presk serve" if target.model else "name one in --weights"
        name = target.model.name if target.model else flags.program
        raise UsageError(f"--text needs an encoder such as BERT, and {name} is none; {advice}")
    return target.encoder


def _check_images(flags: _Flags, target: Target) -> None:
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

    def __init__(self, flags: _Flags, target: Target, program: Program, has_codes: bool) -> None:
        from presk.io.dataset import Dataset
        from presk.support.shapes import open_prefix, prefix_rank

        self._flags, self._target, self._has_codes = flags, target, has_codes
        self._entry: Entry = program.entry(None if flags.data is None else 1)
        self._values: Values = {}
        self._dims: dict[str, int] = {}
        self._weights: Weights | None = None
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
        from presk.support.seeded import draw_inputs

        if self._flags.out is not None:
            check_destination(self._flags.out, self.signature.result)
        supplied = self._load_weights()
        self.signature.check_dims(self._dims)
        self._entry.prepare(self._weights or self._replaceable(supplied), self._dims)
        self._entry.admit(self._dims)
        if self._flags.out is None:
            require_printable(leaves(self.signature.result), self._dims)
        self._values |= draw_inputs(self.signature, self._flags.seed, self._dims, supplied)
        return self._entry.run(self._values, self._dims)

    def _replaceable(self, supplied: set[str]) -> Weights | None:
        """The first argument as weights, if the realization has codes to stand in for them."""
        from presk.runtime.weights import Weights
        from presk.support.seeded import draw_inputs

        if not self._has_codes or not self.signature.formals:
            return None
        values = self._values | draw_inputs(self.signature, self._flags.seed, self._dims, supplied)
        first = leaves(self.signature.formals[0].spec)
        return Weights({leaf.name: values[leaf.name] for leaf in first if leaf.kind == "real"})

    def _load_weights(self) -> set[str]:
        """Returns the names of all that files have supplied."""
        from presk.io.values import atoms, is_tree
        from presk.io.weights import read_weights
        from presk.support.shapes import bind_shapes

        model, file, formals = self._target.model, self._target.weights_file, self.signature.formals
        named = self._flags.weights is not None
        # A model's other functions, which take no weights, may be run too.
        if not named and not (model and formals and is_tree(formals[0].spec)):
            return set(self._values)
        if not formals:
            raise error(
                "E7001", f"`{self.signature.entry}` takes no argument for --weights to fill"
            )
        first = formals[0]
        names = {atom.name for atom in atoms(first.spec)}
        if named and names & self._values.keys():
            raise error("E7001", f"--weights and --data both supply `{first.name}`")
        if model is not None and not names <= self._values.keys():
            self._weights = model.weights(first)
            shapes = self._weights.shapes()
            pairs = [(s, shapes[s.name]) for s in self.signature.arguments if s.name in shapes]
            self._dims = bind_shapes(pairs, self._dims, "E9005", f"{model.name}: ")
        elif file is not None:
            values, self._dims = read_weights(file, first.spec, self._dims)
            self._values |= values
        return names | self._values.keys()

    def report(self, outcome: Outcome, bits: int, realization: str | None) -> None:
        from presk.api.printing import Printer

        flags, signature = self._flags, self.signature
        bits = outcome.certificate.bits if outcome.certificate else bits
        printer = Printer(flags.digits, self._dims)
        known = ((d, self._dims.get(d.name, d.value)) for d in signature.dims)
        dims = {d.name: n for d, n in known if d.role != "prefix" and n is not None}
        if flags.out is not None:
            self._save(flags.out, outcome)
        if flags.codes:
            result = printer.codes(signature.result, outcome.values, self._entry.formats())
            print_json({"dims": dims, "entry": signature.entry, "result": result})
        elif flags.as_json:
            document = {"bits": bits, "dims": dims, "entry": signature.entry, "seed": flags.seed}
            document["result"] = printer.json(signature.result, outcome.values)
            if flags.images:
                document["labels"] = [[x._asdict() for x in row] for row in self._labels(outcome)]
            elif not flags.result_only:
                document["inputs"] = {f.name: printer.json(f.spec, v) for f, v in self._inputs()}
            if flags.certify:
                document["certified"] = not self._unproved(outcome)
                document["unproved"] = self._unproved(outcome)
            print_json(document)
        elif flags.images and not flags.verbose:
            self._print_labels(outcome)
        elif flags.verbose or flags.out is None:
            if flags.verbose:
                bound = ", ".join(f"{name} = {length}" for name, length in dims.items())
                how = f"in {realization}" if realization else f"at {bits} bits"
                what = signature.entry + (bound and f" with {bound}")
                print(f"-- entry {what} {how}, seed {flags.seed}")
                for formal, values in self._inputs():
                    print(f"{formal.name} : {printer.text(formal.spec, values)}")
                print("-- result")
            print(printer.text(signature.result, outcome.values))
        sys.stdout.flush()
        if outcome.warning is not None:
            warn([outcome.warning])
        if flags.certify:
            self._report_proof(outcome, bits)

    def _labels(self, outcome: Outcome) -> list[list[Label]]:
        from presk.api.trees import python_value

        assert self._target.vision is not None
        logits = python_value(self.signature.result, iter(outcome.values))
        return self._target.vision.likeliest(logits, self._flags.top or _SHOWN_LABELS)

    def _print_labels(self, outcome: Outcome) -> None:
        for path, labels in zip(self._flags.images, self._labels(outcome)):
            if len(self._flags.images) > 1:
                print(f"{click.format_filename(path)}:")
            for label in labels:
                name = "".join(c if c.isprintable() else " " for c in label.name)
                print(f"{label.probability:6.1%}  {name}")

    def _inputs(self) -> list[tuple[Formal, list[Any]]]:
        from presk.io.values import atoms

        if self._flags.result_only:
            return []
        # A model's weights would fill gigabytes.
        formals = self.signature.formals[self._weights is not None :]
        return [(f, [self._values[a.name] for a in atoms(f.spec)]) for f in formals]

    def _save(self, path: str, outcome: Outcome) -> None:
        from presk.api.trees import python_value
        from presk.io.results import write_result
        from presk.io.values import atoms

        result, exact = self.signature.result, iter(outcome.values)
        write_result(
            path, result, [python_value(atom, exact) for atom in atoms(result)], self._dims
        )
        note(f"wrote {path}")

    def _unproved(self, outcome: Outcome) -> list[str]:
        from presk.io.values import paths

        if (certificate := outcome.certificate) is None:
            return []
        if certificate.undecided is not None:
            operation, origin = certificate.undecided
            place = f" at {origin.span}" if origin else ""
            return [f"any digit: a comparison in `{operation}`{place} could go either way"]
        names = [n for n, a in paths(self.signature.result, "result") if isinstance(a, TensorSpec)]
        return [
            f"{names[each.result]}{list(each.index) or ''} lies between {each.low} and {each.high}"
            for each in certificate.unproved
        ]

    def _report_proof(self, outcome: Outcome, bits: int) -> None:
        if not (unproved := self._unproved(outcome)):
            note(f"every printed digit is proved, at {bits} bits")
        for line in unproved[:_SHOWN_UNPROVED]:
            note(f"not proved at {bits} bits: {line}")
        if len(unproved) > _SHOWN_UNPROVED:
            note(f"{len(unproved) - _SHOWN_UNPROVED} more are not proved; --json lists them all")
