"""Budgets for the engine: its menu of formats, measured in its own bits."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from presk.analysis.matrices import find_matrices
from presk.chips.engine import EngineShim, chip_name
from presk.driver.compilation import Compilation
from presk.driver.engine import EngineOptions, compile_engine, decoder_pass
from presk.driver.options import Options
from presk.engine.build import roomiest
from presk.engine.emulation import Emulator
from presk.engine.layout import GROUP
from presk.engine.simulator import Fault
from presk.engine.tables import LINE
from presk.models import Target
from presk.models.decoder import open_decoder
from presk.runtime.threads import default_threads
from presk.runtime.weights import Weights
from presk.serve.source import Settings
from presk.support.diagnostics import UsageError
from presk.support.signature import Formal, leaves
from presk.targets.engine import make_folder
from presk.tune import menus
from presk.tune.budget import Budget
from presk.tune.knapsack import Picks
from presk.tune.language import LanguageModel
from presk.tune.menus import Record, Widths
from presk.tune.plan import prepare
from presk.tune.served import ServedProgram
from presk.tune.solver import Candidate, Solver
from presk.tune.subject import Data, Progress, Runner, Sample, Subject

_NARROW_CACHE: Record = {"cache": "f16"}


@dataclass(frozen=True)
class _Opened(Target):
    opened: Weights | None = None

    def weights(self, formal: Formal) -> Weights:
        assert self.opened is not None
        return self.opened


class EngineSubject(Subject):
    """A decoder. Its samples and its reference are those of the CPU.

    No size of a build changes a bit, so candidates are compiled for one with room for anything.
    """

    def __init__(
        self,
        target: Target,
        settings: Settings,
        compilation: Compilation,
        weights: Weights,
        tokenizer: str | None = None,
    ) -> None:
        self.shim, self.threads = EngineShim(compilation.options.chip), settings.threads
        signature, form = decoder_pass(compilation.options).describe(compilation.presk)
        tree = signature.formals[0].spec
        sized = {name for leaf in leaves(tree) for _, n in leaf.axes for name in n.variables}
        given = compilation.options.dims
        dims = tuple((name, n) for name, n in given if name in sized or name != form.time)
        dims = tuple((name, n) for name, n in dims if name not in form.fixed)
        chip = chip_name("small", self.shim.knobs)
        self._compilation = compilation.with_options(dims=dims, chip=chip)
        self.on_cpu: Subject
        if any(leaf.kind == "idx" for leaf in leaves(signature.result)):
            own = Settings(settings.entry, dims, threads=self.threads)
            self.on_cpu = ServedProgram(target, own, tokenizer)
        else:
            options = Options(signature.entry, dims, None, target.consts)
            opened = _Opened(**vars(target), opened=weights)
            self.on_cpu = LanguageModel(opened, options, self.threads, tokenizer)
        cpu = self.on_cpu
        super().__init__(cpu.name, cpu.path, cpu.options, weights, tree, gives_logits=True)

    @property
    def shipped(self) -> Options:
        own = self._compilation.options
        return replace(self.options, chip=own.chip, inserted=own.inserted)

    def identity(self) -> object:
        return self.on_cpu.identity(), self._compilation.options.inserted

    def machine(self) -> object:
        return self.shim.bits()

    def solver(self, budget: Budget, scratch: Callable[[], Path], progress: Progress) -> Solver:
        self.on_cpu.memo = self.memo
        return _EngineSolver(self, budget, scratch, progress)

    def read(self, path: str, context: int | None) -> list[Sample]:
        return self.on_cpu.read(path, context)

    def own_data(self, seed: int, progress: Progress) -> Data:
        return self.on_cpu.own_data(seed, progress)

    def reference(self, realize: str) -> Runner:
        return self.on_cpu.runner(realize)

    def speed(self, realize: str, sample: Sample) -> float:
        raise UsageError("the engine's speed cannot be measured here; presk engine info models it")

    def runner(self, realize: str) -> Runner:
        assert self.weights is not None
        compilation = self._compilation.with_options(realize=realize)
        module = compile_engine(compilation, EngineOptions(), roomiest(self.shim.build))
        folder = make_folder(module, self.weights)
        emulator, program = Emulator(folder, self.threads or default_threads()), folder.program

        def run(sample: Sample) -> list[np.ndarray]:
            (ids,) = (each for each in sample.values.values() if each.dtype.kind in "iu")
            if ids.size > program.ctx:
                raise UsageError(f"the engine is measured on at most {program.ctx} tokens at once")
            try:
                return [emulator.run(ids.reshape(-1)).reshape(*ids.shape, -1)]
            except Fault:
                return [np.full((*ids.shape, program.vocab), np.nan, np.float32)]

        return Runner(run, LINE * (program.base + program.regions) + folder.embedding.nbytes)

    def nearest(self, bits: int) -> Record:
        """Every matrix rounded to nearest, in groups if they divide it."""
        assert self.weights is not None
        function, *_ = decoder_pass(self._compilation.options).lower(self._compilation.presk)
        groups = {"group": GROUP, "activations": 8 * self.shim.activations.words}
        quant = {
            each.name: {"bits": bits, "over": each.over - 2}
            | ({} if each.depth % GROUP else groups)
            for matrices in find_matrices(function, self.weights.shapes())
            for each in matrices
        }
        return menus.F32 | _NARROW_CACHE | {"quant": quant}


class _EngineWidths(Widths):
    """A tensor has one format, and a step takes as long as streaming them all."""

    def record(self, picks: Picks, activations: int, codes: Path) -> Record:
        return self._plan.realize(self._bits(picks), codes, activations) | _NARROW_CACHE

    def _cost(self, part: object, bits: int) -> float:
        return bits / 8 + 2 / GROUP


class _EngineSolver(Solver):
    def __init__(
        self,
        subject: EngineSubject,
        budget: Budget,
        scratch: Callable[[], Path],
        progress: Progress,
    ) -> None:
        formats = tuple(filter(budget.allows, subject.shim.weight_formats()))
        if not formats:
            raise UsageError(f"the engine has no weights in {' or '.join(budget.formats)}")
        super().__init__(subject, replace(budget, formats=formats), scratch, progress)
        self._engine = subject

    def solve(self) -> Record:
        record = super().solve()
        return record | {"certificate": record["certificate"] | {"chip": self._engine.machine()}}

    @cached_property
    def _widths(self) -> Widths | None:
        subject, cpu = self._engine, self._engine.on_cpu
        if not isinstance(cpu, LanguageModel) or subject.weights is None:
            return None
        batches = [(sample.values, sample.dims) for sample in self._data.fitting]
        arguments = cpu.path, cpu.options, subject.weights, batches
        softmax = self._budget.bounds_only_softmax
        # A rotation would be a product of its own for each block.
        plan = prepare(*arguments, softmax, cpu.threads, self.progress, GROUP, 1, subject.memo)
        plan.items = [replace(item, by_row=False) for item in plan.items]
        return _EngineWidths(subject, self._budget, plan, GROUP) if plan.items else None

    def _candidates(self) -> Iterator[Candidate]:
        if (menu := self._widths) is not None:
            yield from self._searched(menu, 8 * self._engine.shim.activations.words)
        plain = [] if menu else sorted(self._budget.formats)
        for candidate in (
            *(Candidate(f"{name} weights", self._engine.nearest(int(name[3:]))) for name in plain),
            Candidate("f32 weights and an f16 cache", menus.F32 | _NARROW_CACHE),
        ):
            if self._strain(candidate) <= 1:
                yield candidate
        yield Candidate("f32", menus.F32)


def engine_subject(
    target: Target, settings: Settings, tokenizer: str | None, seed: int
) -> EngineSubject:
    options = Options(settings.entry, settings.dims, chip=settings.chip or "engine")
    options = replace(options, inserted=settings.inserted)
    compilation, weights = open_decoder(target, options, seed, settings.note)
    return EngineSubject(target, settings, compilation, weights, tokenizer)
