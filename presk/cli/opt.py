"""`presk-opt`: reads Presk source, a model or IR text, runs passes on it, and prints the result."""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from io import BytesIO, StringIO
from pathlib import Path
from typing import IO, ClassVar, NoReturn

import click
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException, ParseError
from xdsl.xdsl_opt_main import xDSLOptMain

from presk.cli.main import run
from presk.driver.compilation import Compilation
from presk.driver.insertion import GuardedPass, full_context, make_passes, marked_op, xdsl_table
from presk.driver.options import Options
from presk.driver.pipelines import LowerPass
from presk.models import Target, resolve
from presk.support import plugins
from presk.support.diagnostics import PreskError, UsageError
from presk.support.files import write_atomically
from presk.support.source import read_ir


class Optimizer(xDSLOptMain):
    version_format: ClassVar[str] = f"presk-opt {version('presk')}, on xDSL {{xdsl_version}}"

    def __init__(self, arguments: Sequence[str]) -> None:
        self._consts: tuple[tuple[str, int | float], ...] = ()
        self._target = Target("")
        # What plug-ins offer must be known before xDSL reads the other flags.
        early = argparse.ArgumentParser("presk-opt", add_help=False)
        early.add_argument("--load", action="append", default=[])
        plugins.load_installed()
        plugins.load_files(early.parse_known_args(arguments)[0].load)
        try:
            super().__init__("Runs passes on Presk source, a model or IR text.", arguments)
        except (ArgSpecParseError, ValueError) as failure:
            raise UsageError(str(failure).rstrip()) from None

    def register_all_dialects(self) -> None:
        self.ctx = full_context()

    def register_all_passes(self) -> None:
        self.available_passes = xdsl_table("all_passes")

    def register_all_targets(self) -> None:
        """xDSL's others print assembly for its own dialects."""
        from xdsl.universe import XDSL_UNIVERSE

        others = XDSL_UNIVERSE.all_targets.keys() - {"mlir"}
        self.available_targets = {
            name: target for name, target in xdsl_table("all_targets").items() if name not in others
        }

    def register_all_frontends(self) -> None:
        self.available_frontends = {**xdsl_table("all_frontends"), "psk": self._read_source}

    def register_all_arguments(self, arg_parser: argparse.ArgumentParser) -> None:
        super().register_all_arguments(arg_parser)
        arg_parser.prog = "presk-opt"
        repeated = partial(arg_parser.add_argument, action="append", default=[])
        repeated("--load", metavar="FILE.py", help="Load a plug-in")
        repeated("--insert-pass", metavar="after=PASS:NAME", help="Put a pass into presk-lower")

    def setup_pipeline(self) -> None:
        """Spells `presk-lower` out, so that flags which act between passes see each one."""
        if (name := self.args.input_file) not in (None, "-") and not os.path.isfile(name):
            self._target = resolve(name)
            self.args.input_file, self._consts = self._target.path, self._target.consts
        named, self.args.passes = make_passes(self.args.passes), ""
        super().setup_pipeline()
        if self.args.insert_pass and not any(isinstance(each, LowerPass) for each in named):
            raise UsageError("--insert-pass needs presk-lower; otherwise name the pass in -p")
        passes = tuple(each for one in named for each in self._spelled_out(one))
        self.pipeline = dataclasses.replace(self.pipeline, passes=passes)

    def _spelled_out(self, one: ModulePass) -> list[ModulePass]:
        if isinstance(one, LowerPass):
            self._consts += one.options.consts
            entry, insert = one.entry or self._target.entry, (*one.insert, *self.args.insert_pass)
            return dataclasses.replace(one, entry=entry, insert=insert).passes()
        is_bare = self.args.disable_verify or self.args.shrink
        return [one.inner if is_bare and isinstance(one, GuardedPass) else one]

    def get_input_stream(self) -> tuple[IO[bytes], str]:
        if self.args.input_file == "-":
            self.args.input_file = None
        stream, extension = super().get_input_stream()
        extension = extension if extension in self.available_frontends else "mlir"
        if (self.args.frontend or extension) != "psk":
            if self._consts:
                raise UsageError("consts= needs Presk source: in IR the constants are substituted")
        elif self.args.input_file is None or self.args.split_input_file:
            raise UsageError("Presk source is read from a file, and as a whole")
        else:
            return stream, extension
        with stream:
            return BytesIO(read_ir(stream, self.get_input_name()).removeprefix(BOM_UTF8)), extension

    def _read_source(self, _stream: IO[bytes]) -> ModuleOp:
        with self._as_diagnostic():
            return Compilation(self.args.input_file, Options(consts=self._consts)).presk

    def prepare_output(self) -> IO[str]:
        if self.args.output_file in (None, "-"):
            return sys.stdout
        self._output = _KeptText()
        return self._output

    def run(self) -> None:
        super().run()
        if self.args.output_file not in (None, "-"):
            write_atomically(Path(self.args.output_file), self._output.getvalue())

    def apply_passes(self, prog: ModuleOp) -> None:
        with self._as_diagnostic():
            super().apply_passes(prog)

    @contextmanager
    def _as_diagnostic(self) -> Iterator[None]:
        """Lets `--verify-diagnostics` print presk's errors as it does xDSL's."""
        try:
            yield
        except PreskError as failure:
            if not self.args.verify_diagnostics:
                raise
            raise DiagnosticException(str(failure)) from None


class _KeptText(StringIO):
    def close(self) -> None:
        """The text is written to its file only once every pass has succeeded."""


def run_tool(name: str, work: Callable[[Sequence[str]], None], argv: Sequence[str] | None) -> int:
    """The exit status of a tool that reads IR. Bad IR is an error of the user's, with status 1."""

    @click.command(context_settings={"ignore_unknown_options": True, "help_option_names": []})
    @click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
    def command(arguments: Sequence[str]) -> None:
        try:
            return work(arguments)
        except ParseError as failure:
            message = str(failure).rstrip()
        except DiagnosticException as failure:
            message = f"{failure}{marked_op(failure)}"
        except UnicodeDecodeError:
            message = "the input is not UTF-8 text"
        except RecursionError:
            message = "the input is nested too deeply"
        click.echo(f"{name}: {message}", err=True)
        raise click.exceptions.Exit(1)

    return run(command, name, argv)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    sys.exit(run_tool("presk-opt", lambda arguments: Optimizer(arguments).run(), argv))
