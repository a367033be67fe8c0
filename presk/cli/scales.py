"""`presk scales`: finds the scales of quantized activations."""

from __future__ import annotations

import click

from presk.cli import options, precision
from presk.cli.output import print_table
from presk.support.diagnostics import UsageError


@click.command("scales")
@options.realize
@click.option("--precision", "path", required=True, metavar="ENV.json", help="The envelope.")
@click.option("-o", "--out", required=True, metavar="F", help="Where to save the realization.")
def command(realize: str | None, path: str, out: str) -> None:
    """Replace each scheme under `scaled` in a realization by numbers."""
    from presk.tune.precision.envelope import read_envelope
    from presk.tune.precision.scales import with_scales

    if realize is None:
        raise UsageError("--realize is required")
    envelope = read_envelope(path)
    record = with_scales(realize, envelope)
    precision.print_envelope(envelope)
    print_table(("site", "format"), record["scaled"].items())
    precision.save(out, record | {"envelope": path})
