"""`presk export`: each target makes the files of a folder from one `Request`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from presk.support.diagnostics import Diagnostic, UsageError

if TYPE_CHECKING:
    from presk.export.folder import Files
    from presk.models import Target
    from presk.tune.budget import Budget
    from presk.tune.subject import Subject


@dataclass(frozen=True)
class Exporter:
    target: str
    mode: str | None
    """Without `--mode`, a target's first row is taken."""
    function: str
    """`module:name` of a function from a `Request` to `Files`."""
    flags: str
    """The flags that it acts on. Any other is refused."""

    @property
    def spelling(self) -> str:
        return f"--target {self.target}" + (f" --mode {self.mode}" if self.mode else "")

    def __call__(self, request: Request) -> Files:
        module, _, name = self.function.partition(":")
        return getattr(import_module(module), name)(request)


BUDGETS = "--budget --budget-abs --budget-kl --budget-top1 --calibration --minimize"

_COMPILED = (
    "--entry --dim --const --seed --weights --realize --chip --threads --remat --load --insert-pass"
    f" --plan --serve --tokenizer --no-exact --straight-line --opt --profile {BUDGETS}"
)
_PYTORCH = (
    "--dim --const --seed --weights --remat --load --shapes --stack --conformance-entry --train"
    " --serve --opt --profile"
)
_SCOP = "--entry --dim --const --seed --realize --remat --load --opt --profile"

EXPORTERS = (
    Exporter("c", None, "presk.export.c:export_c", _COMPILED),
    Exporter("c", "scop", "presk.export.scop:export", _SCOP),
    Exporter("llvm", None, "presk.export.c:export_llvm", f"{_COMPILED} --triple --cpu"),
    Exporter(
        "engine",
        None,
        "presk.export.engine:export",
        "--build --knobs --quantize --sequences --greedy --entry --dim --const --seed --weights"
        f" --realize --threads --tokenizer --load --opt --profile {BUDGETS}",
    ),
    Exporter("pytorch", "readable", "presk.export.pytorch:export", _PYTORCH),
    Exporter("pytorch", "graph", "presk.export.pytorch:export", _PYTORCH),
)


@dataclass(frozen=True)
class Request:
    program: str
    """The file or model, as the user named it."""
    target: Target
    mode: str | None
    flags: Mapping[str, Any]
    """By the parameter names of `presk.cli.export`: `entry`, `dims`, `seed`, `realize`, …"""
    note: Callable[[str], None] = field(default=lambda _: None)
    solve: Callable[[Subject, Budget], str] | None = None
    """Meets a budget, with progress on stderr, and returns the realization."""

    def warn(self, warnings: Sequence[Diagnostic]) -> None:
        if warnings:
            from presk.support.render import print_diagnostics

            print_diagnostics(warnings)


def exporter_for(target: str, mode: str | None) -> Exporter:
    rows = [row for row in EXPORTERS if row.target == target]
    if not rows:
        known = ", ".join(dict.fromkeys(row.target for row in EXPORTERS))
        raise UsageError(f"unknown target `{target}`; the targets are {known}")
    for row in rows:
        if mode in (None, row.mode):
            return row
    modes = " or ".join(row.mode for row in rows if row.mode)
    advice = f"it takes --mode {modes}" if modes else "it takes no --mode"
    raise UsageError(f"--target {target} has no mode `{mode}`; {advice}")
