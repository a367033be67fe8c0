"""From source text to a checked program. Only `emit` imports xDSL."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping

from presk.frontend.bodies import check_bodies
from presk.frontend.config import check_blocks
from presk.frontend.elaborate import check_initializers, elaborate
from presk.frontend.loader import load
from presk.frontend.program import Program
from presk.frontend.regularity import check_effects, check_regularity
from presk.frontend.report import Fault, Report

__all__ = ["Program", "check_program"]

# Expressions at the nesting limit take about a dozen Python frames a level.
_FRAMES = 5000


def check_program(
    path: str | os.PathLike[str],
    consts: Mapping[str, int | float] | Iterable[tuple[str, int | float]] = (),
    text: str | None = None,
) -> Program:
    """Checks the file at `path`, or `text` as if it stood there, with `consts` replaced.

    Raises `PreskError` with everything found up to the first phase that has an error.
    """
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _FRAMES))
    report = Report()
    try:
        program = Program(load(os.fspath(path), text, report))
        _run_phases(program, dict(consts), report)
    except RecursionError:
        report.add(Fault("E0010", f"the types or calls of `{path}` are nested too deeply", None))
        raise report.failure() from None
    program.warnings = report.diagnostics
    return program


def _run_phases(program: Program, consts: Mapping[str, int | float], report: Report) -> None:
    elaborate(program, consts, report)
    report.end_phase()
    for module in program.modules:
        check_initializers(module, report)
    unlowerable = check_bodies(program, report)
    for file in program.files:
        check_blocks(program, file, report)
    report.end_phase()
    for fault in unlowerable:
        report.add(fault)
    report.end_phase()
    check_regularity(program, report)
    check_effects(program, report)
    report.end_phase()
