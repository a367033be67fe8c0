"""Writes the pages of docs/ that are made from the code. A test fails while one is out of date."""

from __future__ import annotations

import dataclasses
import inspect
import pkgutil
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import library_reference

import presk
import presk.plugin
from presk import universe
from presk.api.model import Context
from presk.cli import main
from presk.driver.pipelines import LowerPass
from presk.support.codes import all_codes

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"

_SHARED_BY = 4
"""A flag that so many commands have alike is described once."""


def _paragraphs(value: Any) -> list[str]:
    """Of its own docstring. That which a dataclass makes for itself is none."""
    own = vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__
    text = inspect.cleandoc(own or "")
    is_made = text.startswith(f"{value.__name__}(")
    return [" ".join(each.split()) for each in text.split("\n\n") if each and not is_made]


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines])


def _link(value: Any, text: str) -> str:
    path = Path(inspect.getfile(value)).resolve()
    return f"[{text}](../{path.relative_to(ROOT.resolve()).as_posix()})"


def _page(title: str, opening: str, source: str, blocks: Iterable[str]) -> str:
    opening = _wrapped(f"{opening} `tools/reference.py` makes this page from {source}.")
    return "\n\n".join([f"# {title}", opening, *blocks]) + "\n"


# Commands


def _commands(name: str, command: click.Command) -> Iterator[tuple[str, click.Command]]:
    """A flag such as `--step` may stand for a command with flags of its own."""
    if isinstance(command, click.Group):
        context = click.Context(command)
        for each in command.list_commands(context):
            if (inner := command.get_command(context, each)) is not None:
                yield from _commands(f"{name} {each}", inner)
        return
    yield name, command
    others: dict[str, str] = getattr(command, "others", {})
    for place in dict.fromkeys(others.values()):
        flags = ", ".join(flag for flag in others if others[flag] == place)
        yield f"{name} {flags}", pkgutil.resolve_name(place)


def _flags(command: click.Command) -> list[tuple[str, str]]:
    context, rows = click.Context(command), []
    for option in command.params:
        if isinstance(option, click.Option) and not option.hidden:
            value = "" if option.is_flag else " " + option.make_metavar(context)
            names = ", ".join([*option.opts, *option.secondary_opts])
            rows.append((f"`{names}{value}`", "Required. " * option.required + (option.help or "")))
    return rows


def commands() -> str:
    found = list(_commands("presk", main.presk))
    counts = Counter(row for _, command in found for row in _flags(command))
    shared = dict.fromkeys(sorted(row for row in counts if counts[row] >= _SHARED_BY))
    blocks = ["## Shared flags", _table(("Flag", "Meaning"), shared)]
    for name, command in found:
        context, flags = click.Context(command), _flags(command)
        arguments = (
            p.make_metavar(context) for p in command.params if isinstance(p, click.Argument)
        )
        texts = inspect.cleandoc(command.help or "").split("\n\n")
        # Click leaves a paragraph as it is after a backspace: those list the other forms.
        blocks += [f"## `{name}`", *(_wrapped(" ".join(x.split())) for x in texts if "\b" not in x)]
        if takes := " ".join(arguments):
            blocks.append(f"Arguments: `{takes}`")
        if own := [row for row in flags if row not in shared]:
            blocks.append(_table(("Flag", "Meaning"), own))
        if names := [re.findall(r"--[\w-]+", row[0])[0] for row in flags if row in shared]:
            blocks.append(_wrapped("Shared: " + ", ".join(f"`{x}`" for x in names) + "."))
    opening = (
        "Every command and flag, as `--help` prints them. [The command line](cli.md) explains"
        " `check`, `run` and `dump`, and leads to the page of each other command. A flag that"
        " *repeats* may be given several times, and [the index](README.md#words) defines the terms."
    )
    return _page("Commands and flags", opening, "the commands", blocks)


# Python


def _signature(name: str, function: Callable[..., Any]) -> str:
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty)
        for each in signature.parameters.values()
        if each.name != "self"
    ]
    text = name + str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return textwrap.fill(text, 96, subsequent_indent="    ", break_long_words=False)


def _members(name: str, owner: type, listed: set[str]) -> Iterator[tuple[str, str]]:
    for member in dir(owner):
        if f"{name}.{member}" in listed:
            value = inspect.getattr_static(owner, member)
            shown = _signature(member, value) if inspect.isfunction(value) else member
            text = (inspect.getdoc(value) or "").partition("\n\n")[0]
            yield f"`{' '.join(shown.split())}`", " ".join(text.split())
    if f"{name}.certificate" in listed:
        yield "`certificate`", "What its [budget](budgets.md#the-certificate) measured, or `None`."


def python() -> str:
    listed, blocks = set((DOCS / "public-names.txt").read_text("utf-8").splitlines()), []
    named = {f"presk.{name}": getattr(presk, name) for name in presk.__all__}
    for name, value in (named | {"Model.sequence()": Context}).items():
        blocks.append(f"## `{name}`")
        blocks += [f"```text\n{_signature(name, value)}\n```"] if inspect.isfunction(value) else []
        blocks += map(_wrapped, _paragraphs(value))
        if inspect.isclass(value) and (members := list(_members(name, value, listed))):
            blocks.append(_table(("Member", "Meaning"), members))
    values = {name: getattr(presk.plugin, name) for name in sorted(presk.plugin.__all__)}
    rows = ((_link(x, f"`{name}`"), "".join(_paragraphs(x)[:1])) for name, x in values.items())
    blocks += ["## `presk.plugin`", _table(("Name", "Is"), rows)]
    opening = (
        "The public names, with their signatures. [Python](python.md) and [plug-ins](plugins.md)"
        " show them in use, and [compatibility](compatibility.md) says what is promised."
    )
    return _page("Python names", opening, "their docstrings", blocks)


# The compiler


def dialects() -> str:
    blocks = []
    for name, place in universe.DIALECTS.items():
        dialect = universe.resolve(place)
        module = pkgutil.resolve_name(place.partition(":")[0])
        blocks += [f"## `{name}`", *map(_wrapped, _paragraphs(module))]
        for title, kinds in (("Op", dialect.operations), ("Type or attribute", dialect.attributes)):
            rows = [(_link(x, f"`{x.name}`"), " ".join(_paragraphs(x))) for x in kinds]
            blocks += [_table((title, "Meaning"), rows)] * bool(rows)
    opening = (
        "The ops of each stage. [Architecture](architecture.md) says how the stages fit together,"
        " and [`presk-opt`](tools.md) prints and reads them."
    )
    return _page("Dialects", opening, "their docstrings", blocks)


def _options(kind: Any) -> str:
    def spelled(field: dataclasses.Field) -> str:
        name, usual = field.name.replace("_", "-"), field.default
        if usual in (None, "", (), dataclasses.MISSING):
            return f"`{name}`"
        return f"`{name}={f'{usual:.3g}' if isinstance(usual, float) else str(usual).lower()}`"

    return ", ".join(map(spelled, dataclasses.fields(kind)))


def passes() -> str:
    ways = {
        "`run`, `train`, a plain function": LowerPass(),
        "`serve`, with the derived cache": LowerPass(cached=True),
        "The [engine](engine.md)": LowerPass(to="engine"),
    }
    rows = (
        (
            name,
            ", ".join(f"`{x.name}`" for x in way.passes() if x.name != "kernel-verify-pipelines"),
        )
        for name, way in ways.items()
    )
    blocks = ["## Their order", _table(("For", "The passes that always run"), rows)]
    for name, place in universe.PASSES.items():
        kind = universe.resolve(place)
        blocks += [f"## {_link(kind, f'`{name}`')}", *map(_wrapped, _paragraphs(kind))]
        blocks += [_wrapped(f"Options: {options}.")] if (options := _options(kind)) else []
    opening = (
        "Each pass runs alone in [`presk-opt -p`](tools.md), and `--insert-pass` puts"
        " [your own](plugins.md) before or after it."
    )
    return _page("Passes", opening, "their docstrings", blocks)


def diagnostics() -> str:
    """Its last section."""
    written = (DOCS / "diagnostics.md").read_text("utf-8").partition("## Codes\n")[0]
    raised = (x for x in all_codes().values() if not x.explanation.startswith("Not raised"))
    rows = ((f"`{code.code}`", code.title) for code in raised)
    return f"{written}## Codes\n\n{_table(('Code', 'Meaning'), rows)}\n"


PAGES = {
    "library.md": library_reference.page,
    "commands.md": commands,
    "api.md": python,
    "dialects.md": dialects,
    "passes.md": passes,
    "diagnostics.md": diagnostics,
}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (DOCS / name).write_text(page(), "utf-8")
