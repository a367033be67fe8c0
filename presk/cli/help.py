"""`presk help`"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping

import click

from presk.support.codes import Code, Example, all_codes
from presk.support.diagnostics import UsageError


@click.command("help")
@click.argument("topic", nargs=-1, metavar="[COMMAND | CODE | codes]")
@click.pass_context
def command(context: click.Context, topic: tuple[str, ...]) -> None:
    """Explain a command, or a diagnostic code such as E2003.

    `presk help codes` lists the codes.
    """
    codes, asked = all_codes(), " ".join(topic)
    if asked == "codes":
        click.echo("\n".join(f"{code.code}  {code.title}" for code in codes.values()))
    elif code := codes.get(asked.strip("[]").upper()):
        click.echo("\n\n".join(_paragraphs(code)))
    else:
        click.echo(_command_context(context.find_root(), topic).get_help())


def _command_context(context: click.Context, names: tuple[str, ...]) -> click.Context:
    for name in names:
        group = context.command
        found = group.get_command(context, name) if isinstance(group, click.Group) else None
        if found is None:
            asked = " ".join(names)
            raise UsageError(f"`{asked}` is no command or code; `presk help codes` lists the codes")
        context = click.Context(found, info_name=name, parent=context)
    return context


def _paragraphs(code: Code) -> Iterator[str]:
    yield f"{code.code}: {code.title}"
    yield textwrap.fill(code.explanation, 88)
    if not (code.wrong and code.right):
        return
    right = code.right.files
    shared = {name: text for name, text in code.wrong.files.items() if right.get(name) == text}
    if shared or code.before:
        commands = [f"$ presk {line}" for line in code.before]
        yield _section("Given:", [*_files(shared), *commands])
    yield _section("Wrong:", _steps(code.wrong, shared))
    yield _section("Right:", _steps(code.right, shared))


def _files(files: Mapping[str, str]) -> list[str]:
    return [f"$ cat {name}\n{text}" for name, text in files.items()]


def _steps(example: Example, shared: Mapping[str, str]) -> list[str]:
    own = {name: text for name, text in example.files.items() if name not in shared}
    if example.command == "check example.psk":
        return list(own.values())
    return [*_files(own), f"$ presk {example.command}"]


def _section(title: str, parts: list[str]) -> str:
    return f"{title}\n\n" + textwrap.indent("\n".join(parts), "    ")
