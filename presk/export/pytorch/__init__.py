"""`--target pytorch`: the source as Python, with scripts that train, serve and test it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from presk.export.pytorch.conformance import conformance_files
from presk.export.pytorch.serving import generation_function, serving_files
from presk.export.pytorch.subject import WEIGHTS, Subject
from presk.support.diagnostics import UsageError
from presk.targets.torch.code import template

if TYPE_CHECKING:
    from presk.export import Request
    from presk.export.folder import Content, Files

MAX_STEPS = 10_000


def export(request: Request) -> Files:
    flags, entry = request.flags, request.flags["conformance_entry"]
    steps = _steps_in(entry)
    if request.mode == "graph" and (entry is None or steps is not None):
        raise UsageError("--mode graph needs a module's function: --conformance-entry M.apply")
    subject = Subject(request, generation_function if flags["serve"] else None)
    files: dict[str, Content] = dict(subject.sources.texts())
    if flags["train"] or steps is not None:
        from presk.export.pytorch.training import Run

        run = Run(subject)
        files |= run.files() | (run.conformance_files(steps) if steps else {})
    if flags["serve"]:
        files |= serving_files(subject)
    if entry is not None and steps is None:
        files |= conformance_files(subject, entry, request.mode == "graph")
    if subject.has_weights:
        files[WEIGHTS] = subject.weights_file()
    if files.keys() & {"train.py", "serve.py", WEIGHTS}:
        files["pskd.py"] = template("pskd.py")
    subject.note_unused_dims()
    return files


def _steps_in(entry: str | None) -> int | None:
    """The K of `train:K`."""
    if entry is None or not entry.startswith("train:"):
        return None
    if (
        not (found := re.fullmatch("train:([0-9]{1,9})", entry))
        or not 0 < int(found[1]) <= MAX_STEPS
    ):
        raise UsageError(f"--conformance-entry takes train:K with K from 1 to {MAX_STEPS:,}")
    return int(found[1])
