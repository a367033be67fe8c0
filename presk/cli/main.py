"""The `presk` command: finds a subcommand, and turns every failure into a message and a status."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import click

from presk.cli import interrupts, streams
from presk.support import plugins
from presk.support.diagnostics import PreskError, UsageError

COMMANDS = {
    "check": "presk.cli.check:command",
    "run": "presk.cli.run:command",
    "train": "presk.cli.train:command",
    "serve": "presk.cli.serve:command",
    "solve": "presk.cli.solve:command",
    "verify": "presk.cli.verify:command",
    "export": "presk.cli.export:command",
    "engine": "presk.cli.engine:command",
    "explain": "presk.cli.explain:command",
    "memory": "presk.cli.memory:command",
    "bench": "presk.cli.bench:command",
    "plan": "presk.cli.plan:plan",
    "autotune": "presk.cli.plan:autotune",
    "rank": "presk.cli.plan:rank",
    "dump": "presk.cli.dump:command",
    "calibrate": "presk.cli.calibrate:command",
    "scales": "presk.cli.scales:command",
    "quantize": "presk.cli.quantize:command",
    "conform": "presk.cli.conform:command",
    "data": "presk.cli.data:command",
    "cache": "presk.cli.cache:command",
    "chips": "presk.cli.chips:command",
    "help": "presk.cli.help:command",
}
"""Each command is imported only when it is asked for."""

CLOSED_PIPE = 141


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, _, name = COMMANDS[cmd_name].partition(":")
        return getattr(importlib.import_module(module), name)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(None, "-V", "--version", package_name="presk", message="presk %(version)s")
def presk() -> None:
    """Check, run, train and serve neural networks written as mathematics over the reals."""


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Runs `presk` and exits."""
    # A compilation makes millions of objects that mostly live on; collecting rarely saves a tenth.
    gc.set_threshold(50_000, 20, 100)
    # The threads of NumPy's BLAS would spin on the workers' cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.exit(run(presk, "presk", argv))


def run(command: click.Command, name: str, argv: Sequence[str] | None = None) -> int:
    """Runs `command` and returns its exit status. A failure is reported, never raised."""
    if argv is None:
        streams.leave_ascii()
    streams.prepare()
    arguments = list(sys.argv[1:] if argv is None else argv)
    prefix = name
    if command is presk and arguments and arguments[0] in COMMANDS:
        prefix = f"{name} {arguments[0]}"
    if argv is None:
        interrupts.watch(prefix)
    try:
        try:
            return _invoke(command, name, arguments)
        finally:
            sys.stdout.flush()
    except (KeyboardInterrupt, Exception) as failure:
        return report(prefix, failure)
    finally:
        plugins.unload()
        streams.drop_unwritable()


def _invoke(command: click.Command, name: str, arguments: list[str]) -> int:
    try:
        with command.make_context(name, arguments) as context:
            command.invoke(context)
    except click.exceptions.Exit as stop:
        return stop.exit_code
    return 0


def report(prefix: str, failure: BaseException) -> int:
    """Prints the failure, and returns the exit status."""
    if isinstance(failure, BrokenPipeError) or isinstance(failure.__cause__, BrokenPipeError):
        return CLOSED_PIPE
    if isinstance(failure, KeyboardInterrupt | click.Abort):
        return _complain(prefix, "interrupted", interrupts.INTERRUPTED)
    if isinstance(failure, plugins.PluginError) and failure.__cause__ and _wants_traceback():
        import traceback

        traceback.print_exception(failure.__cause__)
    if isinstance(failure, UsageError):
        return _complain(prefix, str(failure), failure.exit_code)
    if isinstance(failure, PreskError):
        from presk.support.render import print_diagnostics

        with suppress(OSError):
            print_diagnostics(failure.diagnostics)
        return failure.exit_code
    if isinstance(failure, click.exceptions.NoArgsIsHelpError):
        failure.show()
        return 2
    if isinstance(failure, click.ClickException):
        return _complain(prefix, failure.format_message(), 2)
    if isinstance(failure, MemoryError):
        return _complain(prefix, "out of memory", 1)
    if isinstance(failure, OSError):
        place = f"{failure.filename}: " if failure.filename else ""
        return _complain(prefix, f"{place}{failure.strerror or failure}", 2)
    if _wants_traceback():
        raise failure
    if isinstance(failure, Exception) and (fault := plugins.blame(failure)) is not None:
        return report(prefix, fault)
    cause = f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}"
    return _complain(prefix, f"internal error: {cause} (PRESK_TRACEBACK=1 shows where)", 2)


def _wants_traceback() -> bool:
    return bool(os.environ.get("PRESK_TRACEBACK"))


def _complain(prefix: str, message: str, status: int) -> int:
    with suppress(OSError):
        print(f"{prefix}: {message}", file=sys.stderr)
    return status
