"""`presk-translate`: turns the Kernel or the engine dialect into a target's own form."""

from __future__ import annotations

import argparse
import sys
from codecs import BOM_UTF8
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from xdsl.dialects.builtin import ModuleOp
from xdsl.parser import Parser

from presk.cli.opt import run_tool
from presk.driver.insertion import full_context
from presk.support.diagnostics import UsageError
from presk.support.files import write_atomically
from presk.support.source import read_ir

TARGETS = ("llvm", "c", "engine")


def parse_module(text: bytes, name: str) -> ModuleOp:
    module = Parser(full_context(), text.removeprefix(BOM_UTF8), name).parse_module()
    module.verify()
    return module


def translate(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("presk-translate", description="Translates IR text.")
    parser.add_argument("input", nargs="?", default="-", help="a file of IR (default: stdin)")
    parser.add_argument("--to", required=True, metavar="TARGET", help="llvm, c or engine")
    parser.add_argument(
        "-o", "--out", default="-", metavar="FILE", help="(default: stdout); for engine, a folder"
    )
    parser.add_argument("--weights", metavar="W", help="for engine: a file of weights, or a model")
    flags = parser.parse_args(arguments)
    if flags.to not in TARGETS:
        raise UsageError(f"unknown target `{flags.to}`; use --to llvm, c or engine")
    if flags.to == "engine":
        return _to_engine(flags)
    if flags.weights is not None:
        raise UsageError(f"--to {flags.to} takes no --weights: they are arguments of the code")

    module = _read(flags.input, "Kernel", {"kernel"})

    from presk.targets.c import emit_c
    from presk.targets.llvm import emit_llvm

    text = (emit_c if flags.to == "c" else emit_llvm)(module)
    if flags.out == "-":
        sys.stdout.write(text)
    else:
        write_atomically(Path(flags.out), text)


def _read(path: str, stage: str, dialects: set[str]) -> ModuleOp:
    advice = f"give it the output of presk-opt -p 'presk-lower{{entry=… to={stage.lower()}}}'"
    if path.endswith(".psk"):
        raise UsageError(f"{path} is Presk source; {advice}")
    if path == "-":
        module = parse_module(read_ir(sys.stdin.buffer, "stdin"), "stdin")
    else:
        with open(path, "rb") as file:
            module = parse_module(read_ir(file, path), path)
    if {op.dialect_name() for op in module.ops} != dialects:
        raise UsageError(f"the input is not in the {stage} dialect; {advice}")
    return module


def _to_engine(flags: argparse.Namespace) -> None:
    from presk.export.folder import check_folder, write_folder
    from presk.models.decoder import named_weights
    from presk.targets.engine import emit_engine, weights_formal

    if flags.weights is None or flags.out == "-":
        raise UsageError("--to engine needs --weights W and -o DIR")
    check_folder(flags.out)
    module = _read(flags.input, "engine", {"core", "engine"})
    weights = named_weights(flags.weights, *weights_formal(module))
    write_folder(flags.out, emit_engine(module, weights))


def main(argv: Sequence[str] | None = None) -> NoReturn:
    sys.exit(run_tool("presk-translate", translate, argv))
