"""How every command speaks: results on standard output, and all else on standard error."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

from presk.support.decimals import scientific
from presk.support.diagnostics import Diagnostic
from presk.support.files import encoded


def noter() -> Callable[[str], None]:
    """`note` for the running command, which other threads may call too."""
    name = click.get_current_context().find_root().invoked_subcommand
    return lambda text: print(f"presk {name}: {text}", file=sys.stderr, flush=True)


def note(text: str) -> None:
    noter()(text)


def warn(diagnostics: Sequence[Diagnostic]) -> None:
    if diagnostics:
        from presk.support.render import print_diagnostics

        print_diagnostics(diagnostics)


def print_json(document: Any) -> None:
    print(encoded(json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False)).decode())


def number(value: float) -> str:
    return scientific(value, 3) if value else "0"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Nothing, if there is no row."""
    lines = [[number(x) if isinstance(x, float) else str(x) for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *lines)]
    for line in [header, *lines] if lines else ():
        print("  ".join(map(str.ljust, line, widths)).rstrip())
