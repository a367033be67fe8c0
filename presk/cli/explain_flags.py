"""The flags of `presk explain` as they were typed, for the commands and files that it quotes."""

from __future__ import annotations

import hashlib
import os
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

if TYPE_CHECKING:
    from presk.models.target import Constants
    from presk.reports.subject import Reported

_WORDS = "words"
_FILE_FLAGS = (
    *("--weights", "--envelope", "--calibration", "--load"),
    *("--profile", "--plan", "--realize"),
)


class KeepingFlags(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        typed, _, _ = self.make_parser(ctx).parse_args(list(args))
        ctx.meta[_WORDS] = typed
        return super().parse_args(ctx, args)


def shown(name: str) -> str:
    """A file's name, or a model's, with no absolute path."""
    from presk.reports.words import shown_path

    mark = "@" * name.startswith("@")
    return mark + shown_path(path) if os.path.exists(path := name.removeprefix(mark)) else name


def _typed() -> dict[str, list[str]]:
    """The values of each flag that was given; none for a switch."""
    context, found = click.get_current_context(), dict[str, list[str]]()
    for parameter in context.command.params:
        value = context.meta[_WORDS].get(name := parameter.name or "")
        is_given = context.get_parameter_source(name) == ParameterSource.COMMANDLINE
        if is_given and isinstance(parameter, click.Option):
            values = value if isinstance(value, list) else [value]
            found[parameter.opts[-1]] = [each for each in values if isinstance(each, str)]
    return found


def quoted_flags(reported: Reported, consts: Constants) -> dict[str, list[str]]:
    """As other commands take them: with what was implied, and with what a budget chose."""
    from presk.reports.writer import ARTIFACTS

    typed = {
        flag: list(map(shown, values)) if flag in _FILE_FLAGS else values
        for flag, values in _typed().items()
    }
    given = reported.options
    typed["--entry"] = [str(given.entry)]
    for flag, pairs in (("--dim", given.dims), ("--const", consts)):
        typed |= {flag: [f"{name}={value}" for name, value in pairs]} if pairs else {}
    if "--profile" in typed and "--plan" not in typed and not given.opt:
        typed.pop("--realize", None)
        typed["--plan"] = [f"{ARTIFACTS}plan.json"]
    if "--plan" not in typed:
        chosen = f"{ARTIFACTS}realization.json" if "{" in given.realize else given.realize
        typed.setdefault("--realize", [chosen])
    return {
        flag: [word for value in values for word in (flag, value)] or [flag]
        for flag, values in typed.items()
    }


def digests(reported: Reported) -> dict[str, str]:
    """Of the sources, and of each file that a flag names."""
    from presk.reports.words import shown_path
    from presk.runtime.codes import digest_of

    sources = reversed(reported.compilation.program.sources.items())
    found = {shown_path(path): hashlib.sha256(data).hexdigest() for path, data in sources}
    typed = _typed()
    named = [(flag, value) for flag in _FILE_FLAGS for value in typed.get(flag, ())]
    paths = (
        os.path.expanduser(value.removeprefix("@"))
        for flag, value in named
        if flag != "--realize" or value.startswith("@")
    )
    return found | {shown_path(path): digest_of(path) for path in paths if os.path.isfile(path)}
