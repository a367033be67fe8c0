"""`presk quantize`: what integer weights lose, apart from what arithmetic loses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from presk.cli import options, precision
from presk.cli.output import note, number, print_table
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from presk.tune.precision.subject import Subject


@click.command("quantize")
@click.argument("program", metavar="FILE.psk|MODEL")
@precision.inputs
@options.realize
@options.backend
@click.option("--list", "listing", is_flag=True, help="Print the parameters' paths and shapes.")
def command(program: str, listing: bool, **flags: Any) -> None:
    """Split a realization's gap into what its integer weights and its arithmetic lose."""
    from presk.io.values import is_tree, paths
    from presk.support.signature import TensorSpec

    subject = precision.subject_of(program, flags)
    formals = subject.signature.formals
    if not formals or not is_tree(formals[0].spec):
        raise UsageError(f"the first argument of `{subject.signature.entry}` is no parameter tree")
    if not listing:
        _print_gaps(subject, flags["realize"] or "f32", flags["backend"] or "native")
        return
    leaves = ((path, x) for path, x in paths(formals[0].spec) if isinstance(x, TensorSpec))
    print_table(("parameter", "shape"), ((p, list(x.shape(subject.dims))) for p, x in leaves))


def _print_gaps(subject: Subject, realize: str, backend: str) -> None:
    from presk.driver.parameters import dequantized_values
    from presk.numerics.realization import Quantizer, parse_realization, paths_of
    from presk.tune.precision.subject import distance, largest

    realization, values = parse_realization(realize), subject.values
    rounded = dequantized_values(realize, subject.signature, values)
    executable = None if backend == "interp" else subject.realized(realize, backend)
    rows = [
        (paths_of(name)[0], how, how.over, largest(w), largest(rounded[name] - w))
        for name, w in values.items()
        if isinstance(how := realization.at_rest(name), Quantizer)
    ]
    if not rows:
        note("the realization has no `quant` map; --list prints the paths for one")
    on_integers = subject.reference_on(rounded) if rows else subject.reference
    run = on_integers if executable is None else subject.run(executable)
    print_table(("parameter", "format", "over", "largest", "error"), rows)
    print(f"representation: {number(distance(on_integers, subject.reference))}")
    print(f"arithmetic: {number(distance(run, on_integers))}")
    total, scale = number(distance(run, subject.reference)), number(subject.largest)
    print(f"total: {total} against {subject.reference_name}, whose largest result is {scale}")
