"""Adds what presk now offers to docs/public-names.txt. It never removes a line."""

from __future__ import annotations

import inspect
import io
import pkgutil
import re
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

import presk
import presk.plugin
from presk.api.model import Context
from presk.cli import main, opt, translate
from presk.support.diagnostics import Diagnostic, Label

DOCS = Path(__file__).parents[1] / "docs"
LIST = DOCS / "public-names.txt"


def listed() -> set[str]:
    return set(LIST.read_text("utf-8").splitlines())


def offered() -> set[str]:
    return {*_python(), *of_command("presk", main.presk), *_tools()}


def of_command(name: str, command: click.Command) -> Iterator[str]:
    yield name
    for option in command.params:
        # A hidden flag without a value is there only to be refused.
        if isinstance(option, click.Option) and (option.expose_value or not option.hidden):
            choices = option.type.choices if isinstance(option.type, click.Choice) else ()
            yield from (f"{name} {flag}" for flag in (*option.opts, *option.secondary_opts))
            yield from (f"{name} {option.opts[0]} {choice}" for choice in choices)
    for flag, other in getattr(command, "others", {}).items():
        yield from of_command(f"{name} [{flag}]", pkgutil.resolve_name(other))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for each in command.list_commands(context):
            yield from of_command(f"{name} {each}", command.get_command(context, each))


def _tools() -> Iterator[str]:
    for name, tool in (("presk-opt", opt.main), ("presk-translate", translate.main)):
        with redirect_stdout(shown := io.StringIO()), suppress(SystemExit):
            tool(["--help"])
        usage = shown.getvalue().partition("\n\n")[0]
        yield name
        for line in re.findall(r"(?m)^  (-.*?)(?:  |$)", shown.getvalue().removeprefix(usage)):
            yield from (f"{name} {part.split()[0]}" for part in line.split(", "))


def _python() -> Iterator[str]:
    """A member of a class becomes public when the manual names it, and then stays so."""
    pages = "".join((DOCS / f"{n}.md").read_text("utf-8") for n in ("python", "plugins", "chips"))
    documented = {"__call__", "__len__", *re.findall(r"(?:`|\.|def |    )([A-Za-z]\w*)", pages)}
    known = listed()
    reached = {"Model.sequence()": Context, "Diagnostic": Diagnostic, "Label": Label}
    named = {f"{m.__name__}.{n}": getattr(m, n) for m in (presk, presk.plugin) for n in m.__all__}
    for name, value in (named | reached).items():
        yield from of_value(name, value)
        for owner in value.__mro__ if inspect.isclass(value) else ():
            if owner.__module__.startswith("presk"):
                for member in {*vars(owner), *inspect.get_annotations(owner)}:
                    if member in documented or f"{name}.{member}" in known:
                        yield from of_value(f"{name}.{member}", getattr(value, member, None))


def of_value(name: str, value: Any) -> Iterator[str]:
    """A function's argument has its position too, if it may be given so."""
    yield name
    if inspect.isfunction(value):
        arguments = [a for a in inspect.signature(value).parameters.values() if a.name != "self"]
        for position, argument in enumerate(arguments, 1):
            if argument.kind == argument.KEYWORD_ONLY:
                yield f"{name}({argument.name}=)"
            elif argument.kind in (argument.POSITIONAL_ONLY, argument.POSITIONAL_OR_KEYWORD):
                yield f"{name}({position}: {argument.name})"


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in sorted(listed() | offered())), "utf-8")
