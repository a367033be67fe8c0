"""What the generation loop asks of a model or a program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from presk.driver.build import Builder, Built, Described
from presk.driver.executors import load
from presk.driver.options import Options, Pairs
from presk.models import Target
from presk.serve.sampling import Sampling
from presk.support.diagnostics import Diagnostic, PreskError, error

if TYPE_CHECKING:
    import numpy as np

    from presk.runtime.counts import Counts
    from presk.runtime.executable import Executable
    from presk.runtime.weights import Weights
    from presk.support.dims import Dim
    from presk.support.hyperparameters import Number
    from presk.support.signature import Serving, Signature


@dataclass(frozen=True)
class Settings:
    """The flags that hold for every prompt. None is a flag that was not given."""

    entry: str | None = None
    dims: Pairs = ()
    backend: str | None = None
    realize: str | None = None
    chip: str | None = None
    bits: int | None = None
    threads: int | None = None
    inserted: tuple[str, ...] = ()
    many_prompts: bool = False
    cache: bool = True
    """False recomputes the whole context for each token."""
    note: Callable[[str], None] = lambda text: None
    warn: Callable[[Sequence[Diagnostic]], None] = lambda warnings: None

    def options(self, target: Target) -> Options:
        """For a model that generates nothing, such as an encoder."""
        chip, realize = self.chip or "cpu", self.realize or "f32"
        return Options(consts=target.consts, inserted=self.inserted, chip=chip, realize=realize)


@dataclass(frozen=True)
class Standalone:
    """What a program outside presk needs to generate as a source does."""

    options: Options
    """Of the function over a whole context, which samples."""
    signature: Signature
    weights: Weights
    ids: str
    length: Dim
    """That of the ids."""
    batch: Mapping[str, int]
    """What makes it a batch of one, if `options` do not."""
    numbers: Mapping[str, Number]
    """The defaults of the formals that are hyperparameters."""
    chooses: bool = False
    """Whether the function returns the token, and not only the logits."""
    key: str | None = None
    temperature: str | None = None
    by_position: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Parameters of which a context that is shorter than the window takes the first rows."""
    shortest: int = 1
    must_cache: bool = False
    draws_from_scores: bool = True
    """Whether top-k and top-p can choose in the function's place."""


class Chosen(NamedTuple):
    token: int
    scores: np.ndarray | None
    """What it was chosen by, if that is known."""


@dataclass(frozen=True, eq=False)
class CachedStep:
    """A loaded step, which several sequences can share."""

    executable: Executable
    fixed: Mapping[str, Any]
    ids: str
    dims: Mapping[str, int] = field(default_factory=dict)


class Drawing(ABC):
    """How one sequence takes its tokens from a shared step."""

    step: CachedStep
    numbers: Mapping[str, Any] = MappingProxyType({})
    """Inputs that all rows of a run share."""
    is_alone = False
    """Whether the step itself draws, from one key for all its rows."""

    def inputs(self) -> Mapping[str, Any]:
        """All but the ids, for the next token."""
        return self.numbers

    @abstractmethod
    def choose(self, results: list[np.ndarray]) -> Chosen:
        """From the step's results at the sequence's row."""


def not_finite(what: str) -> PreskError:
    return error("E7001", f"the {what} hold inf or nan")


@contextmanager
def reading_weights() -> Iterator[None]:
    """A weight file that is missing or cut short ends `serve` with status 2."""
    try:
        yield
    except PreskError as failure:
        if any(d.code in ("E9002", "E9003") for d in failure.diagnostics):
            failure.exit_code = 2
        raise


class Source(ABC):
    """A source of tokens. Making one compiles nothing."""

    name: str
    weights: str
    """Where the weights come from, as it is shown."""
    vocab: int
    tokenizer_path: str | None = None
    serving: Serving | None = None

    # Set by `start`:
    window: int | None = None
    limit: int | None = None
    """The longest context."""
    cached: bool = False
    greedy: bool = False

    def __init__(self, target: Target, settings: Settings) -> None:
        self.target, self.settings = target, settings
        self.builds: dict[Options, Built] = {}
        self.counts: list[Counts] = []
        self._executables: dict[Options, Executable] = {}
        self._builder = Builder(target.path)
        self.describe: Callable[[Options], Described] = cache(self._builder.describe)
        """Each request asks again, and must not wait for the disk or, without it, the compiler."""

    def start(self, prompt: list[int], sampling: Sampling) -> Iterator[int]:
        return (chosen.token for chosen in self.steps(prompt, sampling))

    @abstractmethod
    def steps(self, prompt: list[int], sampling: Sampling) -> Iterator[Chosen]:
        """Compiles and loads at once; the tokens, without end, are computed as they are taken."""

    @abstractmethod
    def drawing(self, prompt: list[int], sampling: Sampling) -> Drawing | None:
        """The same tokens from a shared step, until a window fills. None if nothing is cached."""

    @abstractmethod
    def standalone(self) -> Standalone:
        """Also sets `window` and `limit`."""

    @abstractmethod
    def scores(self, prompt: list[int]) -> np.ndarray | None:
        """What the token after `prompt` is chosen by at temperature 1, if that is known."""

    def expect(self, longest: int | None) -> None:  # noqa: B027
        """Told after `start` how long the context may get, to compile now what that will need."""

    @property
    def digests(self) -> list[str]:
        return self._builder.digests

    def build(self, options: Options) -> Built:
        if options not in self.builds:
            backend = self.settings.backend or "native"
            self.builds[options] = self._builder.build(replace(options, backend=backend))
        return self.builds[options]

    def load(self, options: Options) -> Executable:
        if options not in self._executables:
            self._executables[options] = load(self.build(options).artifact, self.settings.threads)
            self.counts.append(self._executables[options].counts)
        return self._executables[options]
