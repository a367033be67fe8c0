"""What a solve runs and measures: an entry with its weights, and the samples that it takes."""

from __future__ import annotations

import timeit
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from presk.driver.build import Builder
from presk.driver.executors import load
from presk.driver.options import Options, is_plain_cpu, reference_chip
from presk.driver.parameters import packed_for_one_run
from presk.support import plugins
from presk.support.diagnostics import UsageError
from presk.support.signature import NumberSpec, Signature, Spec, StackSpec, TensorSpec, leaves, walk
from presk.tune.memo import Memo

if TYPE_CHECKING:
    from pathlib import Path

    from presk.runtime.executable import Executable
    from presk.runtime.weights import Weights
    from presk.tune.budget import Budget
    from presk.tune.solver import Solver

Progress = Callable[[str], None]

_TIMINGS = 20


@dataclass(frozen=True)
class Sample:
    """Every argument but the weights."""

    values: dict[str, Any]
    dims: dict[str, int]
    length: int | None = None
    """In tokens."""


@dataclass(frozen=True)
class Data:
    """Three disjoint sets: for statistics, to steer the search, and to accept its result."""

    what: str
    fitting: list[Sample]
    steering: list[Sample]
    held_out: list[Sample]


@dataclass(frozen=True)
class Runner:
    run: Callable[[Sample], list[np.ndarray]]
    """Gives the real tensors of the result."""
    weight_bytes: int


@dataclass(frozen=True)
class Probing:
    """The runs that statistics are taken from."""

    options: Options
    weights: Weights
    samples: list[Sample]
    threads: int | None


def matrices_of(tree: Spec) -> list[str]:
    """The real leaves with two axes or more, besides those of stacks."""
    stacks = (each for each in walk(tree) if isinstance(each, StackSpec))
    depth = Counter(leaf.name for stack in stacks for leaf in leaves(stack))
    return [x.name for x in leaves(tree) if x.kind == "real" and len(x.axes) - depth[x.name] >= 2]


@dataclass
class Subject(ABC):
    name: str
    path: str
    options: Options
    weights: Weights | None
    tree: Spec | None
    """The type of the weights."""
    gives_logits: bool = field(default=False, kw_only=True)
    """Whether the result is known to be logits, whatever the metric."""
    has_many_rows: bool = field(default=False, kw_only=True)
    """Whether its time goes into arithmetic, not into reading weights."""
    speed_unit: str = field(default="samples a second", kw_only=True)
    memo: Memo = field(default_factory=Memo, kw_only=True, repr=False)

    @property
    def parameters(self) -> list[TensorSpec]:
        return [leaf for leaf in leaves(self.tree) if leaf.kind == "real"] if self.tree else []

    @property
    def matrices(self) -> list[str]:
        return matrices_of(self.tree) if self.tree else []

    @property
    def shipped(self) -> Options:
        """With the passes and the chip of `runner`."""
        return self.options

    @abstractmethod
    def identity(self) -> object:
        """What fixes the subject's results and its data, for a cache key."""

    @abstractmethod
    def runner(self, realize: str) -> Runner: ...

    @abstractmethod
    def reference(self, realize: str) -> Runner:
        """The runner of `f32` or `f64` under `Builder.reference`, where that stands for ℝ."""

    def machine(self) -> object:
        """What fixes the bits of `runner`, if it is no CPU."""
        return None if is_plain_cpu(self.options.chip) else self.options.chip

    def solver(self, budget: Budget, scratch: Callable[[], Path], progress: Progress) -> Solver:
        from presk.tune.solver import Solver

        return Solver(self, budget, scratch, progress)

    @abstractmethod
    def read(self, path: str, context: int | None) -> list[Sample]:
        """Samples from all parts of a file. A text is cut every `context` tokens, if given."""

    def own_data(self, seed: int, progress: Progress) -> Data:
        raise UsageError(f"{self.name} has no samples of its own; give --calibration FILE")

    def probing(self, fitting: list[Sample]) -> Probing | None:
        """None if its matrices cannot be rounded with the help of data."""
        return None

    def speed(self, realize: str, sample: Sample) -> float:
        """In `speed_unit`."""
        run = self.runner(realize).run
        return rate(lambda: run(sample))

    def require_logits(self) -> None:  # noqa: B027
        """Raises unless the result's last axis can be read as logits."""


class EntrySubject(Subject):
    """`options` has the entry, and `dims` the dimensions that the weights fix."""

    def __init__(self, name: str, path: str, options: Options, threads: int | None) -> None:
        super().__init__(name, path, options, None, None)
        self.threads, self.dims = threads, dict[str, int]()
        self._builder = Builder(path)
        self.describe(options)

    def describe(self, options: Options) -> None:
        self.options = replace(options, realize="f32", backend="native")
        self.signature: Signature = self._builder.describe(self.options).signature
        results = leaves(self.signature.result)
        self._reals = [n for n, spec in enumerate(results) if spec.kind == "real"]
        if self.signature.kind == "initializer" or not self._reals:
            raise UsageError(f"`{self.signature.entry}` computes no real tensor to bound")

    def identity(self) -> object:
        options = self.options
        program = self._builder.digests, options.entry, options.consts, options.dims
        weights = self.weights and self.weights.identity
        return program, options.inserted, options.unroll, plugins.files_key(), weights

    def require_logits(self) -> None:
        if len(self._reals) != 1 or not leaves(self.signature.result)[self._reals[0]].axes:
            raise UsageError(
                f"KL and top-1 compare logits, and the result of `{self.signature.entry}` is not"
                " one tensor of them; use --budget or --budget-abs"
            )

    def probing(self, fitting: list[Sample]) -> Probing | None:
        """With the inserted passes, since the rewrites must apply to what those leave."""
        options = replace(self.options, chip=reference_chip(self.options.chip))
        return self.weights and Probing(options, self.weights, fitting, self.threads)

    def reference_options(self, realize: str) -> Options:
        return replace(self._builder.reference(self.options), realize=realize)

    def load(self, options: Options) -> tuple[Executable, dict[str, np.ndarray]]:
        """The code, and the weights as it wants them."""
        if (weights := self.weights) is not None:
            # The cache has no use for the packed weights of every candidate.
            weights = weights if options.realize == "f32" else weights.uncached()
            options = replace(options, weights=weights.formats(options.realize))
        artifact = self._builder.build(options).artifact
        packed = {} if weights is None else weights.packed(artifact, self.dims)
        return load(artifact, self.threads), packed

    def runner(self, realize: str) -> Runner:
        return self._runner(replace(self.options, realize=realize))

    def reference(self, realize: str) -> Runner:
        return self._runner(self.reference_options(realize))

    def _runner(self, options: Options) -> Runner:
        executable, packed = self.load(options)
        bound = executable.bind(packed)

        def run(sample: Sample) -> list[np.ndarray]:
            values = packed_for_one_run(executable.artifact, sample.values, sample.dims)
            results = bound.run(values, sample.dims)
            return [results[n] for n in self._reals]

        return Runner(run, sum(array.nbytes for array in packed.values()))

    def sample(self, values: dict[str, Any], dims: dict[str, int], length: int | None) -> Sample:
        """Adds what the host computes from the hyperparameters."""
        signature, dims = self.signature, self.dims | dims
        signature.check_dims(dims)
        specs = [formal.spec for formal in signature.formals]
        defaults = {s.name: s.default or 0 for s in specs if isinstance(s, NumberSpec)}
        injected = signature.injected(defaults | values) if signature.injections else {}
        tensors = {s.name: values[s.name] for s in signature.arguments if s.name in values}
        return Sample(tensors | {k: np.asarray(v) for k, v in injected.items()}, dims, length)


def rate(action: Callable[[], object]) -> float:
    """How many times it runs in a second, at its best."""
    return 1 / min(timeit.repeat(action, number=1, repeat=_TIMINGS))
