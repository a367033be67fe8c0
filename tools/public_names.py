"""Adds what presk now offers to docs/public-names.txt. It never removes a line."""

from __future__ import annotations

import dataclasses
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
import presk.bench
import presk.plugin
from presk import universe
from presk.api.model import Context
from presk.chips.registry import BUILT_IN
from presk.cli import dump, main, opt, translate
from presk.conformance import Finding
from presk.driver.pipelines import LowerPass
from presk.frontend import syntax
from presk.frontend.builtins import ADDED, BUILTINS
from presk.frontend.loader import open_source
from presk.frontend.parser import parse
from presk.frontend.report import Report
from presk.models.model import FAMILIES
from presk.numerics.formats import NAMED
from presk.support.codes import all_codes
from presk.support.diagnostics import Diagnostic, Label
from presk.support.spans import Span

PACKAGE = Path(presk.__file__).parent
DOCS = Path(__file__).parents[1] / "docs"
LIST = DOCS / "public-names.txt"

_REACHED = {
    "Model.sequence()": Context,
    **{kind.__name__: kind for kind in (Diagnostic, Finding, Label, Span)},
}


def listed() -> set[str]:
    return set(LIST.read_text("utf-8").splitlines())


def promised() -> set[str]:
    """What must be listed."""
    names = *_python(), *of_command("presk", main.presk), *_tools(), *_values(), *_language()
    return {*names, *(f"presk.plugin.{name}" for name in presk.plugin.__all__)}


def offered() -> set[str]:
    """With every member of the plug-ins' classes, of which only some are listed."""
    return promised() | set(_plugins(None))


def of_command(name: str, command: click.Command) -> Iterator[str]:
    yield name
    for option in command.params:
        # A hidden flag without a value is there only to be refused.
        if isinstance(option, click.Option) and (option.expose_value or not option.hidden):
            yield from (f"{name} {flag}" for flag in (*option.opts, *option.secondary_opts))
            yield from (f"{name} {option.opts[0]} {choice}" for choice in _choices(option))
    modes: dict[str, str] = {}
    for flag, other in getattr(command, "others", {}).items():
        yield f"{name} [{flag}]"
        modes.setdefault(other, flag)
    for other, flag in modes.items():
        yield from of_command(f"{name} [{flag}]", pkgutil.resolve_name(other))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for each in command.list_commands(context):
            yield from of_command(f"{name} {each}", command.get_command(context, each))


def _choices(option: click.Option) -> list[str]:
    if isinstance(option.type, click.Choice):
        return list(option.type.choices)
    words = (option.metavar or "").split("|")
    return [word for word in words if words[1:] and re.fullmatch("[a-z0-9]+", word)]


def _tools() -> Iterator[str]:
    for name, tool in (("presk-opt", opt.main), ("presk-translate", translate.main)):
        with redirect_stdout(shown := io.StringIO()), suppress(SystemExit):
            tool(["--help"])
        usage = shown.getvalue().partition("\n\n")[0]
        yield name
        for line in re.findall(r"(?m)^  (-.*?)(?:  |$)", shown.getvalue().removeprefix(usage)):
            yield from (f"{name} {part.split()[0]}" for part in line.split(", "))


def _values() -> Iterator[str]:
    """Those that no flag lists as its choices."""
    sources = "".join(path.read_text("utf-8") for path in PACKAGE.rglob("*.py"))
    lowering = (field.name.replace("_", "-") for field in dataclasses.fields(LowerPass))
    for kind, names in {
        "chip": BUILT_IN,
        "diagnostic": all_codes(),
        "dialect": universe.DIALECTS,
        "family": FAMILIES,
        "float": NAMED,
        "pass": universe.PASSES,
        "pass presk-lower": (f"{name}=" for name in lowering),
        "presk dump --format": ("text", *dump.FORMATS),
        "presk dump --stage": (*dump.STAGES, *dump.SYNONYMS),
        "presk-translate --to": translate.TARGETS,
        "variable": re.findall(r'environ\.get\("(PRESK_\w+)"', sources),
    }.items():
        yield from (f"{kind} {name}" for name in names)


def _language() -> Iterator[str]:
    """A module's parameters are the paths in users' weight files."""
    yield from (f"builtin {name}" for name in BUILTINS | ADDED)
    for path in (PACKAGE / "frontend" / "stdlib").glob("*.psk"):
        for each in parse(open_source(str(path)), Report()):
            yield (name := f"std/{path.stem} {each.name.at.text}")
            for member in each.members if isinstance(each, syntax.Module) else ():
                names = [member.name] if isinstance(member, syntax.Function) else member.names
                yield from (f"{name}.{own.at.text}" for own in names)


def _python() -> Iterator[str]:
    yield from (f"presk.{name}" for name in dir(presk))
    yield from (f"presk.PreskError.{name}" for name in vars(presk.PreskError(())))
    named = {f"presk.{name}": getattr(presk, name) for name in presk.__all__}
    named |= {f"presk.bench.{name}": getattr(presk.bench, name) for name in presk.bench.__all__}
    for name, value in (named | _REACHED).items():
        is_opaque = value is presk.PreskError or name.startswith("presk.bench")
        yield from _with_members(name, value, set() if is_opaque else None)


def _plugins(members: set[str] | None) -> Iterator[str]:
    for name in presk.plugin.__all__:
        yield from _with_members(f"presk.plugin.{name}", getattr(presk.plugin, name), members)


def _documented() -> set[str]:
    """A member of a plug-in's class is public if the manual names it."""
    pages = "".join((DOCS / f"{name}.md").read_text("utf-8") for name in ("plugins", "chips"))
    return set(re.findall(r"(?:`|\.|def |    )([A-Za-z]\w*)", pages))


def _with_members(name: str, value: Any, members: set[str] | None) -> Iterator[str]:
    yield from of_value(name, value)
    for owner in value.__mro__ if inspect.isclass(value) else ():
        if owner.__module__.startswith("presk"):
            own = {*vars(owner), *inspect.get_annotations(owner)}
            public = {each for each in own if each[0] != "_" or each in ("__call__", "__len__")}
            for member in public if members is None else public & members:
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
    lines = listed() | promised() | set(_plugins(_documented()))
    LIST.write_text("".join(f"{line}\n" for line in sorted(lines)), "utf-8")
