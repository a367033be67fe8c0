"""`presk check`"""

from __future__ import annotations

import json
from collections.abc import Sequence

import click

from presk.cli import options
from presk.frontend import Program, check_program
from presk.models import resolve
from presk.support.diagnostics import Diagnostic, PreskError, UsageError
from presk.support.render import print_diagnostics, to_json


@click.command("check")
@click.argument("file", metavar="FILE.psk|MODEL")
@options.consts
@options.load
@click.option(
    "--summary", is_flag=True, help="Print the type, regularity and effects of each function."
)
@click.option("--json", "as_json", is_flag=True, help="Print the diagnostics as one JSON document.")
@options.unimplemented("--precision", "--realize", "--model", "--measure", "--sites")
@click.pass_context
def command(
    context: click.Context,
    file: str,
    consts: tuple[tuple[str, int | float], ...],
    summary: bool,
    as_json: bool,
) -> None:
    """Check a program's syntax, shapes and effects.

    A correct program prints nothing. `presk help CODE` explains a diagnostic.
    """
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
    print_diagnostics(program.warnings)
    if summary:
        from presk.frontend import listing

        click.echo(listing.summary(program), nl=False)


def _checked(file: str, consts: tuple[tuple[str, int | float], ...]) -> Program:
    target = resolve(file, consts=consts)
    return check_program(target.path, target.consts)


def _print_json(file: str, ok: bool, diagnostics: Sequence[Diagnostic]) -> None:
    document = {"file": file, "ok": ok, "diagnostics": [to_json(d) for d in diagnostics]}
    print(json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False))
