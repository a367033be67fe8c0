"""All that decides a run's result, by name, so that a resumed run can be held to it."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from presk.driver.options import is_plain_cpu
from presk.io.checkpoint import Checkpoint
from presk.io.hub import Repository
from presk.models.target import DROPPING, FORWARD
from presk.numerics.realization import parse_realization, with_layouts
from presk.runtime.codes import digest_of
from presk.support.diagnostics import UsageError
from presk.support.signature import NumberSpec, walk
from presk.train.job import Job
from presk.train.states import CHECKPOINT

if TYPE_CHECKING:
    from presk.driver.compilation import Compilation

Identity = dict[str, Any]

_DIGEST = "sha256:"
_PROGRAM, _CONSTANTS = "the program", "--const"


def identity_of(job: Job, realize: str, ranks: int, folder: str | None = None) -> Identity:
    """Threads, the CPU, `--remat`, and `native` or `kernel` are absent: they change no bit."""
    request, training = job.request, job.training
    is_exact, is_scheduled = request.backend == "interp", job.optimizer["schedule"] != "constant"
    named = {
        "the data": _DIGEST + job.samples.digest,
        "the batch size": job.batch_size,
        "the dimensions": dict(sorted(job.dims.items())),
        _PROGRAM: _program_name(job),
        _CONSTANTS: dict(sorted(request.consts)),
        "--seed": request.seed,
        "--weights": _weights_name(job, folder),
        "`shuffle`": training.shuffle,
        "`take`": training.take,
        "--accumulate": request.accumulate,
        "the number of ranks": ranks,
        **{f"`{name}`": value for name, value in job.optimizer.items()},
        "the schedule's length (--steps, --epochs)": job.total if is_scheduled else None,
        "--freeze": [job.path_of(name) for name in job.frozen],
        "--no-decay": [job.path_of(name) for name in job.undecayed],
        "--backend": "interp" if is_exact else "native or kernel",
        "--bits": request.bits if is_exact else None,
        "the realization": None if is_exact else _realization_name(realize),
        "--insert-pass": request.inserted,
        "--chip": None if is_plain_cpu(request.chip or "cpu") else request.chip,
    }
    return json.loads(json.dumps(named))


def with_dropout_of(before: Identity, job: Job, folder: str) -> Job:
    """A model's run goes on as it began, with or without dropout. Its program tells which."""
    family, program = job.target.family, before.get(_PROGRAM)
    if family is None or not family.architecture.has_dropout or program is None:
        return job
    if job.has_models_dropout:
        return job.without_dropout() if program == _program_name(job, FORWARD) else job
    if program == _program_name(job, DROPPING):
        raise UsageError(f"cannot resume the run in {folder} with --no-dropout: it has dropout")
    return job


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    changed = [name for name in {**now, **before} if before.get(name) != now.get(name)]
    if "--chip" in changed and "--chip" not in before:
        changed.remove("--chip")  # not every checkpoint has recorded it
    if "the batch size" in changed or "the data" in changed:
        changed = [name for name in changed if name != "the dimensions"]
    is_resized = before.get("the dimensions") != now.get("the dimensions")
    if _PROGRAM in changed and (_CONSTANTS in changed or is_resized):
        changed.remove(_PROGRAM)  # the more telling cause is named
    elif _CONSTANTS in changed:
        changed.remove(_CONSTANTS)  # the objective does not use it
    return [_change(name, before.get(name), now.get(name)) for name in changed]


def _change(name: str, before: Any, now: Any) -> str:
    if any(str(value).startswith(_DIGEST) for value in (before, now)):
        return f"{name} has changed"
    return f"{name} was {_shown(before)} and is {_shown(now)}"


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{name}={each}" for name, each in value.items()]
    if isinstance(value, list):
        value = ", ".join(map(str, value)) or None
    return "none" if value is None else str(value)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def _weights_name(job: Job, folder: str | None) -> str | None:
    model, file = job.target.model, job.target.weights_file
    place, name = os.path.split(os.path.realpath(file or "."))
    if file and folder and place == os.path.realpath(folder) and CHECKPOINT.fullmatch(name):
        return name  # the run may replace that file
    paths = Checkpoint(Repository(model.name)).paths if model else [file] if file else []
    return _DIGEST + _digest(" ".join(digest_of(str(path)) for path in paths)) if paths else None


def _realization_name(realize: str) -> str:
    if not (realize := with_layouts(realize, {})).startswith("{"):
        return str(parse_realization(realize).default)
    record = json.loads(realize)
    acting = {k: v for k, v in record.items() if k not in ("envelope", "certificate", "version")}
    return _DIGEST + _digest(json.dumps(acting, sort_keys=True))


def _program_name(job: Job, entry: str | None = None) -> str:
    options = job.objective_options()
    options = replace(options, entry=entry or options.entry)
    return _DIGEST + job.builder.fact(options, _program_digest)


def _program_digest(compilation: Compilation) -> str:
    """Of the objective in Core, so that comments and other functions may change."""
    from presk.dialects.syntax import site_of

    numbers: dict[object, int] = {}
    signature = compilation.signature
    defaults = {
        spec.name: spec.default
        for formal in signature.formals
        for spec in walk(formal.spec)
        if isinstance(spec, NumberSpec) and spec.default is not None
    }
    lines = [repr(signature.formals), repr(signature.injected(defaults))]
    for op in compilation.flat.walk():
        made = [*(a for region in op.regions for a in region.block.args), *op.results]
        numbers.update((value, len(numbers)) for value in made)
        operands = [numbers[value] for value in op.operands]
        properties = [f"{name}={value}" for name, value in sorted(op.properties.items())]
        lines.append(
            f"{op.name} {site_of(op)} {operands} {properties} {[str(v.type) for v in made]}"
        )
    return _digest("\n".join(lines))
