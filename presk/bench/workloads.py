"""Compiles a case, and gives its work to time and its results to judge."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from presk.bench.cases import Case
from presk.bench.checksums import Results, checksum
from presk.bench.fixtures import Prepared, clone_prepared_case, prepare_case
from presk.bench.timing import Work
from presk.driver.build import Builder
from presk.driver.options import OPT, Options
from presk.io.hub import Repository
from presk.models import Target, resolve
from presk.runtime.weights import Weights
from presk.support.diagnostics import UsageError
from presk.support.keys import KEY_BYTES

if TYPE_CHECKING:
    from presk.support.signature import Formal

_DECODED = 16
"""The last ids of a `decode` case are fed one at a time, and timed."""
_TOTAL_STEPS = 10


@dataclass(frozen=True)
class How:
    backend: str = "native"
    threads: int | None = None
    inserted: tuple[str, ...] = ()

    @property
    def opt(self) -> bool:
        return any(text.startswith(OPT) for text in self.inserted)


@dataclass(frozen=True)
class Workload:
    results: Callable[[], Results]
    work: Work | None = None
    cycles: int | None = None
    """Modelled, where there is no work to time."""


def arguments(prepared: Prepared) -> list[np.ndarray]:
    """The entry's tensors in order, but for its parameters."""
    case, inputs = prepared.case, prepared.inputs
    if not case.is_algebra:
        return [array for name, array in inputs.items() if not name.startswith("θ.")]
    a, b = inputs["data_a"].reshape(-1, case.shape["cols"]), inputs["data_b"]
    return {"mul": [a, b.reshape(a.shape[1], -1)], "mul_vec": [a, b]}.get(case.operation, [a])


def _options(case: Case, how: How) -> Options:
    options = Options(case.entry or case.operation, tuple(case.dims.items()))
    options = replace(options, consts=tuple(case.consts.items()), realize=case.realization)
    return replace(options, backend=how.backend, inserted=how.inserted)


def _weights(prepared: Prepared) -> dict[str, np.ndarray]:
    return {name: array for name, array in prepared.inputs.items() if name.startswith("θ.")}


def _function(prepared: Prepared, how: How) -> Workload:
    from presk.api.entry import Native
    from presk.api.trees import bind_call
    from presk.support.seeded import draw_inputs

    case, weights = prepared.case, _weights(prepared)
    entry = Native(Builder(case.path), _options(case, how), how.threads)
    if case.is_algebra:
        values = bind_call(entry.signature, tuple(arguments(prepared)), {})
    else:
        values = {name: x for name, x in prepared.inputs.items() if name not in weights}
        values |= draw_inputs(entry.signature, case.seed, {}, prepared.inputs)
    entry.prepare(Weights(weights) if weights else None, {})
    entry.admit({})

    def results() -> Results:
        found = entry.run(values, {}).values
        if found[-1].dtype != bool:
            return found[:1] if case.is_algebra else found
        return found[:-1] if found[-1] else None

    tensors = {name: x for name, x in values.items() if isinstance(x, np.ndarray)}
    repeat = entry.repeater(values, {}, list(tensors))
    return Workload(results, Work(partial(repeat, list(tensors.values()))))


def _compile(prepared: Prepared, how: How) -> Workload:
    """From the source to machine code, without the disk cache."""
    from presk.driver.compilation import Compilation

    path, options = prepared.case.path, _options(prepared.case, how)
    return replace(_function(prepared, how), work=Work(lambda: Compilation(path, options).artifact))


def _train_step(prepared: Prepared, how: How) -> Workload:
    from presk.support.training import StepOptions
    from presk.train.step import Step

    case, (ids,) = prepared.case, arguments(prepared)
    options = replace(_options(case, how), entry=None, step=StepOptions(case.entry, True))
    step, batch = Step(case.path, options, how.threads), [ids, np.roll(ids, -1, 1)]

    def run(t: int = 1) -> list[np.ndarray]:
        report = step.run(batch, bytes(KEY_BYTES), t, _TOTAL_STEPS)
        return [np.array(report.loss), np.array(report.grad_norm)]

    def results() -> Results:
        """The second step's loss shows the first one's update."""
        work.reset()
        return run() + run(2)

    work = Work(run, lambda: step.load(prepared.inputs))
    return Workload(results, work)


@dataclass(frozen=True)
class _Seeded(Target):
    drawn: Any = None

    def weights(self, formal: Formal) -> Weights:
        return Weights(self.drawn)


def _target(prepared: Prepared) -> Target:
    case = prepared.case
    if (name := case.weights.get("model")) is None:
        return _Seeded(case.path, tuple(case.consts.items()), case.entry, drawn=_weights(prepared))
    with open(Repository(name).require("model.safetensors"), "rb") as file:
        if (found := hashlib.file_digest(file, "sha256").hexdigest()) != case.weights["sha256"]:
            raise UsageError(f"the weights of {name} have changed: their SHA-256 is {found}")
    return resolve(name, None, ())


def _generation(prepared: Prepared, how: How) -> Workload:
    from presk.serve.logits import LogitsSource
    from presk.serve.source import Settings

    case, ids = prepared.case, arguments(prepared)[0][0].tolist()
    settings = Settings(None, (), how.backend, case.realization, threads=how.threads)
    source = LogitsSource(_target(prepared), replace(settings, inserted=how.inserted))
    given = len(ids) - _DECODED if case.operation == "decode" else 0
    pieces, feeds = [[each] for each in ids[given:]] if given else [ids], []

    def reset() -> None:
        feeds.clear()
        feeds.append(source.context())
        if given:
            feeds[0](ids[:given])

    def run() -> list[np.ndarray]:
        return [feeds[0](piece) for piece in pieces][-1:]

    return Workload(lambda: reset() or run(), Work(run, reset))


def _engine_step(prepared: Prepared, how: How) -> Workload:
    from presk.driver.compilation import Compilation
    from presk.driver.engine import EngineOptions, compile_engine
    from presk.engine.decoding import Host
    from presk.engine.report import Report
    from presk.engine.simulator import Simulator
    from presk.targets.engine import make_folder

    case, ids = prepared.case, arguments(prepared)[0][0].tolist()
    rewriting = How(inserted=tuple(text for text in how.inserted if text.startswith(OPT)))
    options = replace(_options(case, rewriting), dims=(("T", len(ids)),), chip="engine")
    module = compile_engine(Compilation(case.path, options), EngineOptions())
    folder = make_folder(module, Weights(_weights(prepared)))

    def results() -> Results:
        host = Host(folder, Simulator(folder.build))
        return [host.step([token], position)[0][0] for position, token in enumerate(ids)][-1:]

    cycles = Report(folder.program, folder.build, folder.tables).total["cycles"]
    return Workload(results, cycles=cycles)


_KINDS = {
    "compile": _compile,
    "train_step": _train_step,
    "prefill": _generation,
    "decode": _generation,
    "engine_step": _engine_step,
}


def workload(prepared: Prepared, how: How) -> Workload:
    return _KINDS.get(prepared.case.operation, _function)(prepared, how)


def in_f64(prepared: Prepared, threads: int | None) -> Results:
    """The reference of a case that has no peer. Generation is by one prefill on the CPU."""
    case = prepared.case
    operation = "prefill" if case.operation in ("decode", "engine_step") else case.operation
    wide = replace(case, realization="f64", operation=operation)
    return workload(Prepared(wide, prepared.inputs), How(threads=threads)).results()


def run_prepared_case_inplace(prepared: Prepared, scratch: bool) -> int:
    """The checksum of one run. With `scratch`, it is of a copy of the inputs."""
    used = clone_prepared_case(prepared) if scratch else prepared
    return checksum(prepared.case.operation, workload(used, How()).results())


def run_prepared_case_once(prepared: Prepared) -> int:
    scratch = prepared.case.mutation_policy == "scratch_per_sample"
    return run_prepared_case_inplace(prepared, scratch)


def run_case_once(case: Case) -> int:
    return run_prepared_case_once(prepare_case(case))
