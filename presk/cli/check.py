"""`presk check`"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import click

from presk.cli import options
from presk.cli.output import print_json, warn
from presk.frontend import Program, check_program
from presk.models import resolve
from presk.support.diagnostics import Diagnostic, PreskError, UsageError
from presk.support.render import to_json


@click.command("check")
@click.argument("file", metavar="FILE.psk|MODEL")
@options.consts
@options.load
@click.option(
    "--summary", is_flag=True, help="Print the type, regularity and effects of each function."
)
@click.option("--json", "as_json", is_flag=True, help="Print the diagnostics as one JSON document.")
@click.option(
    "--precision",
    metavar="ENV.json",
    help="Bound the error of --realize, from this file of `presk calibrate`.",
)
@options.realize
@click.option(
    "--model",
    type=click.Choice(["cond", "normwise", "k", "rss", "all"]),
    help="How the errors of a sum's terms add up (default cond).",
)
@click.option("--measure", is_flag=True, default=None, help="Also run it, and measure the error.")
@click.option("--sites", type=click.IntRange(0), metavar="N", help="Print the N largest errors.")
@click.pass_context
def command(
    context: click.Context,
    file: str,
    consts: tuple[tuple[str, int | float], ...],
    summary: bool,
    as_json: bool,
    precision: str | None,
    **of_the_bound: Any,
) -> None:
    """Check a program's syntax, shapes and effects.

    A correct program prints nothing. `presk help CODE` explains a diagnostic.
    """
    if precision is not None:
        from presk.cli.precision import print_bound

        if consts or summary or as_json:
            raise UsageError("--precision excludes --const, --summary and --json")
        print_bound(file, precision, of_the_bound)
        return
    if flag := next((name for name, value in of_the_bound.items() if value is not None), None):
        raise UsageError(f"--{flag} goes with --precision")
    try:
        program = _checked(file, consts)
    except PreskError as failure:
        if as_json:
            _print_json(file, False, failure.diagnostics)
        if not as_json or isinstance(failure, UsageError):
            raise
        context.exit(failure.exit_code)
    if as_json:
        _print_json(file, True, program.warnings)
        return
    warn(program.warnings)
    if summary:
        from presk.frontend import listing

        click.echo(listing.summary(program), nl=False)


def _checked(file: str, consts: tuple[tuple[str, int | float], ...]) -> Program:
    target = resolve(file, consts=consts)
    return check_program(target.path, target.consts)


def _print_json(file: str, ok: bool, diagnostics: Sequence[Diagnostic]) -> None:
    document = {"file": file, "ok": ok, "diagnostics": [to_json(d) for d in diagnostics]}
    print_json(document)
