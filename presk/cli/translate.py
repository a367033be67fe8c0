"""`presk-translate`: turns the Kernel dialect into a target's own language."""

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

UNIMPLEMENTED_TARGETS = ("engine",)


def parse_module(text: bytes, name: str) -> ModuleOp:
    module = Parser(full_context(), text.removeprefix(BOM_UTF8), name).parse_module()
    module.verify()
    return module


def translate(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("presk-translate", description="Translates Kernel IR text.")
    parser.add_argument("input", nargs="?", default="-", help="a file of IR (default: stdin)")
    parser.add_argument("--to", required=True, metavar="TARGET", help="llvm or c")
    parser.add_argument("-o", "--out", default="-", metavar="FILE", help="(default: stdout)")
    parser.add_argument("--weights", help=argparse.SUPPRESS)
    flags = parser.parse_args(arguments)
    if flags.to in UNIMPLEMENTED_TARGETS:
        raise UsageError(f"the target `{flags.to}` is not implemented yet; use --to llvm or c")
    if flags.to not in ("llvm", "c"):
        raise UsageError(f"unknown target `{flags.to}`; use --to llvm or c")
    if flags.weights is not None:
        raise UsageError(f"--to {flags.to} takes no --weights: they are arguments of the code")

    advice = "give it the output of presk-opt -p 'presk-lower{entry=… to=kernel}'"
    if flags.input.endswith(".psk"):
        raise UsageError(f"{flags.input} is Presk source; {advice}")
    if flags.input == "-":
        module = parse_module(sys.stdin.buffer.read(), "stdin")
    else:
        module = parse_module(Path(flags.input).read_bytes(), flags.input)
    if {op.dialect_name() for op in module.ops} != {"kernel"}:
        raise UsageError(f"the input is not in the Kernel dialect; {advice}")

    from presk.targets.c import emit_c
    from presk.targets.llvm import emit_llvm

    text = (emit_c if flags.to == "c" else emit_llvm)(module)
    if flags.out == "-":
        sys.stdout.write(text)
    else:
        write_atomically(Path(flags.out), text.encode())


def main(argv: Sequence[str] | None = None) -> NoReturn:
    sys.exit(run_tool("presk-translate", translate, argv))
