"""`presk export`: writes a program as a folder that runs without presk."""

from __future__ import annotations

from typing import Any

import click
from click.core import ParameterSource

from presk.cli import options
from presk.cli.budgets import solved
from presk.cli.output import note
from presk.export import EXPORTERS, Exporter, Request, exporter_for
from presk.export.folder import check_folder, write_folder
from presk.support.diagnostics import UsageError

_ALWAYS = ("program", "target", "mode", "out")
_LISTED_FILES = 24


@click.command("export")
@click.argument("program", metavar="FILE.psk|MODEL")
@click.option(
    "--target",
    required=True,
    metavar="|".join(dict.fromkeys(row.target for row in EXPORTERS)),
    help="What to write.",
)
@click.option(
    "--mode",
    metavar="|".join(row.mode for row in EXPORTERS if row.mode),
    help="scop goes with --target c; readable (the default) and graph with pytorch.",
)
@click.option("-o", "--out", required=True, metavar="DIR", help="The folder, which is created.")
@click.option("--serve", is_flag=True, help="Export a program that generates tokens.")
@click.option("--tokenizer", metavar="F", help="A tokenizer.json, in place of the model's.")
@click.option("--no-exact", is_flag=True, help="Leave out the reference interpreter's result.")
@click.option("--straight-line", is_flag=True, help="Write out each layer of a stack, not a loop.")
@click.option("--triple", metavar="T", help="LLVM's name of a machine (default: this one).")
@click.option("--cpu", metavar="NAME", help="LLVM's name of a CPU, such as x86-64-v3.")
@click.option("--build", metavar="small|card|B.toml", help="The engine's build (default: small).")
@click.option(
    "--knobs",
    type=click.Choice(["12", "8"]),
    help="The engine's activations: 16 bits (12, the default) or 8.",
)
@click.option(
    "--quantize",
    type=click.Choice(["int8", "int4"]),
    help="Round the engine's matrices to nearest, and keep its cache in f16.",
)
@click.option(
    "--sequences",
    type=click.IntRange(min=1),
    metavar="N",
    help="Sequences that the engine decodes together.",
)
@click.option("--greedy", is_flag=True, help="The engine gives the arg-max, not the logits.")
@click.option("--train", is_flag=True, help="PyTorch: export the training run too.")
@click.option(
    "--conformance-entry",
    metavar="E|train:K",
    help="PyTorch: write a test of the entry E, or of K steps, against the reference.",
)
@click.option(
    "--shapes", type=click.Choice(["check"]), help="PyTorch: assert every shape that has no `...`."
)
@click.option(
    "--stack",
    type=click.Choice(["loop", "unroll"]),
    default="loop",
    help="PyTorch: run a stack as a loop (the default), or with a line for each layer.",
)
@options.entry
@options.dims
@options.consts
@options.seed
@options.weights
@options.realize
@options.chip
@options.threads
@options.remat
@options.load
@options.insert_pass
@options.budgets
@options.planning
def command(program: str, target: str, mode: str | None, out: str, **flags: Any) -> None:
    """Write a program or a model as a folder that runs without presk."""
    from presk.models import resolve

    exporter = exporter_for(target, mode)
    _refuse_foreign_flags(exporter)
    check_folder(out)
    resolved = resolve(program, flags["weights"], flags["consts"])
    if flags["serve"]:
        from presk.serve.server import as_served

        resolved = as_served(resolved, flags["entry"])
    request = Request(
        program, resolved, exporter.mode, flags, note, lambda s, b: solved(s, b).realize
    )
    files = exporter(request)
    write_folder(out, files)
    more = len(files) - _LISTED_FILES
    note(f"wrote {', '.join(list(files)[:_LISTED_FILES])}{f' and {more} more' * (more > 0)}")


def _refuse_foreign_flags(exporter: Exporter) -> None:
    context, known = click.get_current_context(), exporter.flags.split()
    for parameter in context.command.params:
        is_given = context.get_parameter_source(parameter.name or "") == ParameterSource.COMMANDLINE
        if is_given and parameter.name not in _ALWAYS and parameter.opts[-1] not in known:
            raise UsageError(f"{exporter.spelling} takes no {parameter.opts[-1]}")
