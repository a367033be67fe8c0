"""`presk calibrate`: measures the magnitudes of an entry's values."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from presk.cli import options, precision
from presk.cli.output import note, print_table
from presk.cli.precision import greatest
from presk.support.diagnostics import UsageError
from presk.support.files import require_destinations

if TYPE_CHECKING:
    from presk.tune.precision.envelope import Envelope

_WORST = 5


@click.command(
    "calibrate", cls=options.handing_over({"--step": "presk.cli.step_budgets:calibrate"})
)
@click.argument("program", metavar="FILE.psk|MODEL")
@click.option("--precision", "wanted", is_flag=True, help="Measure an envelope. Required.")
@precision.inputs
@options.remat
@click.option(
    "--range", "ranges", is_flag=True, help="Record each site's least and greatest value."
)
@click.option("--formats", metavar="LIST", help="Record the rounding errors of these floats too.")
@click.option("--compare", metavar="OTHER.json", help="Print the worst ratio to that envelope.")
@click.option("-o", "--out", metavar="ENV.json", help="Save the envelope.")
@options.only_with("--step", "--warmup", "--steps", "--realize", "--reference")
@options.only_with("--step", "--profile")
def command(program: str, wanted: bool, **flags: Any) -> None:
    """Measure how large each value of a function gets.

    The result, an envelope, is what `check --precision`, `solve --precision` and `scales` read.
    With --step it measures a step of training instead: see `presk calibrate --step --help`.
    """
    if not wanted:
        raise UsageError("say what to calibrate: --precision or --step")
    from presk.tune.precision.calibrate import calibrate
    from presk.tune.precision.envelope import HUGE, float_of, read_envelope
    from presk.tune.precision.machine import listed

    try:
        formats = [float_of(name) for name in listed(flags["formats"] or "")]
    except ValueError as fault:
        raise UsageError(f"--formats: {fault}") from None
    require_destinations(flags["out"])
    other = None if flags["compare"] is None else read_envelope(flags["compare"])
    subject = precision.subject_of(program, flags, usual_bits=256)
    envelope = calibrate(subject, formats, flags["ranges"])
    if other and not envelope.ratios(other):
        raise UsageError(f"{flags['compare']} has no site of `{subject.signature.entry}`")
    print(f"envelope: {envelope}, by {subject.reference_name}")
    rows = ((site, each.op, each.largest) for site, each in envelope.sites.items())
    print_table(("site", "op", "largest"), rows)
    print_table(("sum", "condition"), greatest(envelope.conditions(), _WORST))
    if other:
        _compare(envelope, other, str(flags["compare"]))
    if broken := next((s for s, each in envelope.sites.items() if each.largest >= HUGE), None):
        note(f"`{broken}` is the first site that is not finite")
    if flags["out"] is not None:
        precision.save(flags["out"], envelope.to_record())


def _compare(envelope: Envelope, other: Envelope, path: str) -> None:
    ratios = envelope.ratios(other)
    ((site, ratio),) = greatest(ratios, 1)
    print(f"worst ratio to {path}: {ratio:.3g}, at {site}, of {len(ratios)} sites in common")
