"""What the precision tools share, and the two that are modes of `check` and `dump`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from presk.cli import options
from presk.cli.output import note, number, print_table
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from presk.tune.precision.envelope import Envelope
    from presk.tune.precision.sensitivity import Sensitivities
    from presk.tune.precision.subject import Subject

_COUNT = click.IntRange(0, 2**64 - 1)

bits = click.option(
    "--bits",
    type=click.IntRange(2, 1 << 20),
    metavar="B",
    help="Use the reference interpreter, at B bits. A large entry otherwise uses compiled f64.",
)


def inputs(command: Any) -> Any:
    """The flags that `subject_of` reads."""
    data = click.option("--data", metavar="D", help="The last argument, from a data file.")
    samples = click.option("--samples", type=_COUNT, metavar="N", help="Use at most N samples.")
    start = click.option("--from", "start", type=_COUNT, metavar="I", help="Start at sample I.")
    seeded = (options.entry, options.dims, options.consts, options.seed, options.weights)
    for decorate in reversed((*seeded, data, samples, start, bits, options.load)):
        command = decorate(command)
    return command


def subject_of(program: str, flags: Mapping[str, Any], usual_bits: int = 128) -> Subject:
    from presk.tune.precision.inputs import Inputs
    from presk.tune.precision.subject import Subject

    data, start, samples = (flags.get(name) for name in ("data", "start", "samples"))
    if data is None and (samples, start) != (None, None):
        raise UsageError("--samples and --from choose samples of --data, which is not given")
    given = Inputs(
        *(flags["entry"], flags["dims"], flags["consts"], flags["weights"]),
        *(data, start or 0, samples, flags.get("seed", 0)),
    )
    subject = Subject(program, given, flags.get("remat", "store"), flags.get("bits"), usual_bits)
    warn(subject, flags.get("realize") or "f64")
    return subject


def warn(subject: Subject, realize: str) -> None:
    from presk.support.render import print_diagnostics

    print_diagnostics(subject.compilation.with_options(realize=realize).warnings)


def save(path: str, record: dict[str, Any]) -> None:
    from presk.io.records import write_object

    write_object(path, record)
    note(f"wrote {path}")


def greatest(values: Mapping[str, float], count: int) -> list[tuple[str, float]]:
    return sorted(values.items(), key=lambda pair: -pair[1])[:count]


def print_bound(program: str, path: str, flags: Mapping[str, Any]) -> None:
    """`presk check --precision`"""
    from presk.numerics.realization import parse_realization
    from presk.tune.precision.bound import MODELS, propagate
    from presk.tune.precision.calibrate import fitted
    from presk.tune.precision.envelope import read_envelope
    from presk.tune.precision.subject import Subject

    realize, model = flags["realize"] or "f64", flags["model"] or "cond"
    envelope = read_envelope(path)
    subject = Subject(program, envelope.inputs)
    warn(subject, realize)
    envelope, realization = fitted(envelope, subject), parse_realization(realize)
    models = MODELS if model == "all" else (model,)
    bounds = {name: propagate(subject, envelope, realization, name) for name in models}
    print_envelope(envelope)
    gap = subject.gap(subject.realized(realize)) if flags["measure"] else None
    for name, bound in bounds.items():
        line = f"{'estimate' if name == 'rss' else 'bound'} ({name}): "
        line += "unbounded" if math.isinf(bound.error) else number(bound.error)
        if gap and 0 < gap.size < math.inf and bound.error < math.inf:
            line += f", {bound.error / gap.size:.3g} times the gap"
        print(line)
    if gap:
        failure = gap.failure and f" ({gap.failure})"
        print(f"gap: {number(gap.size)} against {subject.reference_name}{failure}")
    worst = greatest(bounds.get("cond", bounds[models[0]]).sites, flags["sites"] or 0)
    known = [(site, envelope.sites[site], error) for site, error in worst if site in envelope.sites]
    rows = ((site, seen.op or "", seen.largest, error) for site, seen, error in known)
    print_table(("site", "op", "largest", "error"), rows)


def print_envelope(envelope: Envelope) -> None:
    print(f"envelope: {envelope}")


def print_sensitivities(program: str, flags: Mapping[str, Any]) -> None:
    """`presk dump --stage sensitivity`"""
    from presk.tune.precision.sensitivity import require_real_tensor, sensitivities

    subject = subject_of(program, flags)
    if require_real_tensor(subject).axes:
        raise UsageError(f"the result of `{subject.signature.entry}` is not a scalar")
    found = sensitivities(subject, subject.bits)
    count = 20 if flags["sites"] is None else flags["sites"]
    print_table(("value", "sensitivity"), greatest(found.norms, count))
    note_zeros(found)


def note_zeros(found: Sensitivities) -> None:
    zeros = sum(not norm for norm in found.norms.values())
    if 3 * zeros > len(found.norms):
        count = f"{zeros} of {len(found.norms)} sensitivities are 0"
        note(f"{count}, as behind an untrained head of zeros; give trained --weights")
