"""`presk engine`: runs and describes an engine program, and writes the circuit."""

from __future__ import annotations

import json
import sys

import click

from presk.cli.output import note, print_json
from presk.support.decimals import natural
from presk.support.diagnostics import UsageError

build_option = click.option(
    "--build",
    metavar="small|card|B.toml",
    help="The build of the engine (default: the one saved in DIR).",
)
_NEXT_PROMPT = "\0"
"""Stands for `--`, which click would take as the end of the options. No argument can hold it."""


@click.group("engine")
def command() -> None:
    """Run or describe a program for the FPGA engine, or write the engine as Verilog."""


class _Run(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, [_NEXT_PROMPT if each == "--" else each for each in args])
        if _NEXT_PROMPT in ctx.params.values():
            raise UsageError("`--` can only stand between prompts")
        return rest


@command.command("run", cls=_Run)
@click.argument("folder", metavar="DIR")
@click.argument("count", metavar="N")
@click.argument("tokens", nargs=-1, metavar="TOKEN… [-- TOKEN…]…")
@build_option
def run(folder: str, count: str, tokens: tuple[str, ...], build: str | None) -> None:
    """Generate N tokens after each prompt on the simulator, and print them as JSON.

    The cycles are modelled. A fault exits with 1, and a refusal with 2.
    """
    from presk.engine.decoding import Host, generate
    from presk.engine.folder import open_folder
    from presk.engine.simulator import Simulator

    prompts: list[list[int]] = [[]]
    for word in tokens:
        if word == _NEXT_PROMPT:
            prompts.append([])
        else:
            prompts[-1].append(_natural(word, "a token"))
    if not all(prompts):
        raise UsageError("a prompt needs at least one token")
    opened = open_folder(folder, build, prompts, wanted := _natural(count, "N"))
    decoded = generate(Host(opened, Simulator(opened.build)), prompts, wanted)
    print(json.dumps(decoded.to_json()))
    if decoded.fault is not None:
        note(str(decoded.fault))
        raise click.exceptions.Exit(1)


def _natural(word: str, what: str) -> int:
    if (value := natural(word)) is None or value >= 1 << 32:
        raise UsageError(f"{what} is a whole number below 2^32, not `{word[:40]}`")
    return value


@command.command("info")
@click.argument("folder", metavar="DIR")
@build_option
@click.option(
    "--positions",
    type=click.IntRange(min=1),
    metavar="N",
    help="The cached positions of each sequence (default: 512, or the context).",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def info(folder: str, build: str | None, positions: int | None, as_json: bool) -> None:
    """Show what a program needs against what the build has, and its modelled cycles by job kind.

    Exits with 2 if the build cannot run it.
    """
    from presk.engine.folder import open_folder, read_program, read_tables
    from presk.engine.report import Report

    program, found = read_program(folder, build)
    if positions is not None and positions > program.ctx:
        raise UsageError(f"--positions is {positions}, and the program has {program.ctx}")
    report = Report(program, found, read_tables(folder, program), positions)
    if as_json:
        print_json(report.to_json())
    else:
        print(report)
    sys.stdout.flush()
    open_folder(folder, build)


@command.command("rtl")
@click.option(
    "--build",
    default="small",
    metavar="small|card|B.toml",
    help="The build of the engine (default: small).",
)
@click.option("-o", "--out", required=True, metavar="DIR", help="The folder to write.")
def rtl(build: str, out: str) -> None:
    """Write a build's Verilog, with a testbench, the C host and a Makefile."""
    from presk.engine.build import load_build
    from presk.engine.kit import rtl_files
    from presk.export.folder import check_folder, write_folder

    found = load_build(build)
    check_folder(out)
    write_folder(out, files := rtl_files(found))
    print(f"wrote {len(files)} files to {out}; `make` there builds the host on Verilator")
