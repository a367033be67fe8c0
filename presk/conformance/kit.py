"""Runs cases on a chip and says what it finds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from presk.chips.registry import find_chip
from presk.conformance.cases import LARGE, PREFIX, PRIMITIVES, SIZES, Call, Case
from presk.conformance.judge import BANDS, UnjudgeableError, first_difference
from presk.conformance.mutations import MUTATIONS, Mutation
from presk.driver.compilation import Compilation
from presk.driver.executors import load, make_artifact
from presk.driver.options import Options
from presk.driver.pipelines import check_insertions
from presk.interp.kernel import KernelFault
from presk.models import resolve
from presk.runtime.artifact import Artifact
from presk.runtime.cpu import missing_features, resolve_cpu
from presk.support.diagnostics import PreskError, UsageError
from presk.support.memory import require_memory

_THREADS = {"kernel": (1, 3), "native": (1, 2, 5)}
_DEFAULT_LENGTH = 3
_BALL_BYTES = 112
_SKIPS = ("E7003", "E7005")
"""The function is undefined at these dimensions, or the chip refuses it."""


@dataclass(frozen=True)
class Finding:
    """`outcome` is `passed`, `failed` or `skipped`. A mutation passes if it is always caught."""

    case: str
    format: str
    outcome: str
    detail: str

    def __str__(self) -> str:
        return f"{self.outcome:8}{self.case:24} {self.format:5} {self.detail}"


def examine_chip(
    program: str | None,
    options: Options,
    formats: Sequence[str] = (),
    only: Sequence[str] = (),
    seed: int = 0,
) -> Iterator[Finding]:
    """Of a program's functions or a model's entry; else of the primitives and the mutations.

    `options.dims` are bound at run time. Each finding is made when it is asked for.
    """
    find_chip(options.chip)
    check_insertions(options, "kernel")
    if unknown := [format for format in formats if format not in BANDS]:
        raise UsageError(f"there is no band for `{unknown[0]}`; use {', '.join(BANDS)}")
    if program is None and (options.dims or options.consts):
        raise UsageError("the primitives have their own dimensions and constants; name a program")
    formats, dims = list(dict.fromkeys(formats or BANDS)), dict(options.dims)
    if program is not None:
        target = resolve(program, consts=options.consts)
        program, options = target.path, replace(options, consts=target.consts)
        only = only or list(filter(None, [target.entry]))
    whole = Compilation(program or PRIMITIVES, replace(options, dims=(), training=True))
    if program is not None:
        for function in _functions(whole, only, dims):
            sizes = [dict.fromkeys(function.signature.run_time_dims, _DEFAULT_LENGTH) | dims]
            name = function.signature.entry
            obstacle = None if only else _why_no_entry(whole, name)
            if obstacle is None:
                _require_room(function, sizes[0])
            for format in formats:
                if obstacle is None:
                    yield _found(Case(name, function, format, seed, sizes, False))
                else:
                    yield Finding(name, format, "skipped", obstacle)
        return
    functions = {
        each.signature.entry.removeprefix(PREFIX): each
        for each in whole.each_function(lambda name: name.startswith(PREFIX))
    }
    names = [*functions, *MUTATIONS]
    if unknown := [name for name in only if name not in names]:
        raise UsageError(f"there is no case `{unknown[0]}`; the cases are {', '.join(names)}")
    for name in only or names:
        mutation = MUTATIONS.get(name)
        tried = mutation.case if mutation else name
        for format in formats[:1] if mutation else formats:
            case = Case(tried, functions[tried], format, seed, SIZES, True)
            yield replace(_found(case, mutation), case=name)


def _functions(
    whole: Compilation, only: Sequence[str], dims: Mapping[str, int]
) -> list[Compilation]:
    named = [whole.with_options(entry=name, prefix_rank=1) for name in only]
    functions = named or whole.with_options(prefix_rank=1).each_function()
    functions = [each for each in functions if each.signature.kind != "initializer"]
    if not functions:
        raise UsageError(f"{whole.path} has no function that can be an entry")
    if unknown := set(dims) - {dim.name for each in functions for dim in each.signature.dims}:
        raise UsageError(f"no function that is checked has the dimension `{min(unknown)}`")
    return functions


def _require_room(function: Compilation, dims: Mapping[str, int]) -> None:
    """The reference runs last, so a whole model would be refused only after a long wait."""
    signature = function.signature
    count = sum(math.prod(spec.shape(dims)) for spec in signature.arguments)
    purpose = f"the reference of `{signature.entry}`, which --const and --dim can make smaller,"
    require_memory(_BALL_BYTES * count, purpose)


def _why_no_entry(whole: Compilation, name: str) -> str | None:
    """A module's member has no sizes to be run at until its arguments are named."""
    try:
        _ = whole.with_options(entry=name, prefix_rank=1).signature
    except PreskError as failure:
        return f"{' '.join(str(failure).split())}: name it as in --only 'M{{8, 4}}.f'"
    return None


class _Fault(Exception):
    pass


def _found(case: Case, mutation: Mutation | None = None) -> Finding:
    def finding(outcome: str, detail: object) -> Finding:
        return Finding(case.name, case.format, outcome, " ".join(str(detail).split()))

    try:
        kernel = case.compilation.kernel
        passed = _check(case, kernel)
        return finding("passed", passed if mutation is None else _catch(case, kernel, mutation))
    except _Fault as fault:
        return finding("failed", fault)
    except UnjudgeableError as reason:
        return finding("skipped", f"equal bytes, but the reference cannot judge them: {reason}")
    except PreskError as failure:
        is_skipped = any(each.code in _SKIPS for each in failure.diagnostics)
        return finding("skipped" if is_skipped else "failed", failure)


def _check(case: Case, kernel: ModuleOp) -> str:
    """The interpreter goes first, for machine code would not survive what it finds."""
    interpreted = make_artifact(kernel, "kernel")
    runs = [_runs(interpreted, call) for call in case.calls]
    has_native = not missing_features(resolve_cpu(find_chip(case.function.options.chip).level))
    if has_native:
        native = make_artifact(kernel, "native")
        runs = [run | _runs(native, call) for run, call in zip(runs, case.calls)]
        if case.is_primitive:
            runs.append(_runs(native, Call(case, LARGE)))
    for fault in filter(None, map(first_difference, runs)):
        raise _Fault(fault)
    worst, explained = _judged(case, [next(iter(run.values())) for run in runs])
    return (
        f"{worst:.0%} of the band"
        + f"; {explained} outside it, as rounding explains" * bool(explained)
        + "; this machine cannot run its native code" * (not has_native)
    )


def _runs(artifact: Artifact, call: Call) -> dict[str, list[np.ndarray]]:
    arguments = call.arguments | call.weights.packed(artifact)
    return {
        f"{artifact.backend} ×{threads}": load(artifact, threads).run(arguments, call.dims)
        for threads in _THREADS[artifact.backend]
    }


def _judged(case: Case, results: Sequence[list[np.ndarray]]) -> tuple[float, int]:
    verdicts = [
        call.reference.judge(found, case.format) for call, found in zip(case.calls, results)
    ]
    for fault in filter(None, (verdict.fault for verdict in verdicts)):
        raise _Fault(fault)
    return max(each.worst for each in verdicts), sum(each.explained for each in verdicts)


def _catch(case: Case, kernel: ModuleOp, mutation: Mutation) -> str:
    caught = [_is_caught(case, make_artifact(each, "kernel")) for each in mutation.mutants(kernel)]
    summary = f"caught in {sum(caught)} of {len(caught)} places"
    if not caught or not all(caught):
        raise _Fault(summary)
    return summary


def _is_caught(case: Case, mutant: Artifact) -> bool:
    """By the interpreter and the reference alone."""
    try:
        for call in case.calls:
            found = load(mutant, 1).run(call.arguments | call.weights.packed(mutant), call.dims)
            if call.reference.judge(found, case.format).fault:
                return True
    except KernelFault:
        return True
    return False
