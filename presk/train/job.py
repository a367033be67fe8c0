"""What a run is to do, worked out from its program, its data and the command's flags."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING, Any

from presk.driver.build import Builder
from presk.driver.options import Options, StepOptions, chip_for
from presk.models import resolve
from presk.models.target import DROPPING, FORWARD, Constants
from presk.numerics.realization import parse_realization
from presk.support import keys
from presk.support.diagnostics import UsageError, error
from presk.support.seeded import initialize
from presk.support.shapes import bind_shapes, solve
from presk.support.signature import (
    TRAINED_ENTRY,
    Formal,
    TensorSpec,
    Training,
    TreeSpec,
    TupleSpec,
    leaves,
)
from presk.support.spans import Span
from presk.support.wording import counted
from presk.train.data import Pipeline, Samples, Windows, batch_axis, open_samples
from presk.train.step import Arrays, Step

if TYPE_CHECKING:
    from presk.driver.compilation import Compilation
    from presk.io.tokenizer import Tokenizer

TUNING_BATCH, TEXT_LENGTH = 4, 128
TUNING = (
    *(("lr", 5e-5), ("betas", (0.9, 0.999)), ("eps", 1e-8), ("weight_decay", 0.0)),
    *(("grad_clip", 1.0), ("schedule", "linear"), ("warmup", 0)),
)


@dataclass(frozen=True)
class Request:
    """The flags. What is None is left to the program."""

    program: str
    consts: Constants = ()
    seed: int = 0
    weights: str | None = None
    data: str | None = None
    tokenizer: str | None = None
    steps: int | None = None
    epochs: int | None = None
    batch: int | None = None
    seq: int | None = None
    accumulate: int = 1
    no_dropout: bool = False
    freeze: tuple[str, ...] = ()
    no_decay: tuple[str, ...] = ()
    optimizer: tuple[tuple[str, Any], ...] = ()
    backend: str = "native"
    bits: int = 256
    remat: str = "store"
    chip: str | None = None
    threads: int | None = None
    inserted: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reduction:
    """How the objective treats the rows of a batch: `sum`, `mean`, or None for a `reason`."""

    kind: str | None
    reason: str = ""
    span: Span | None = None


class Job:
    """A language model without a `training run` learns to predict the next token."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.target = resolve(request.program, request.weights, request.consts)
        if self.target.is_family and request.consts:
            raise UsageError("--const would make the model differ from its config.json")
        self.builder = Builder(self.target.path)
        self.predictor = self._predictor()
        """The function that gives the next token's logits; None if a `training run` is trained."""
        options = Options(self.predictor or TRAINED_ENTRY, consts=self.target.consts)
        self.signature = self.builder.describe(options).signature
        self.parameters = self.signature.formals[0]
        self.training, self.batch = self._find_run()
        self.optimizer = self._optimizer()
        self.frozen = self._named("--freeze", request.freeze)
        self.undecayed = self._named("--no-decay", request.no_decay)
        if self.frozen and len(self.frozen) == len(leaves(self.parameters.spec)):
            raise UsageError("--freeze leaves no parameter to train")
        if (path := request.data or self.training.data) is None:
            raise UsageError("the run has no data: give --data")
        self.samples = open_samples(path, self.batch, self._windows)
        self.batch_size = self._batch_size()
        self.pipeline = self._pipeline()
        self.dims = self._all_dims()
        epochs = self.training.epochs if request.epochs is None else request.epochs
        available = epochs * self.pipeline.batches
        self.total = max(1, available if request.steps is None else request.steps)
        """The schedule's horizon."""
        is_open = request.steps is not None and request.epochs is None and self.pipeline.batches
        self.last = self.total if is_open else min(self.total, available)

    def _predictor(self) -> str | None:
        if (family := self.target.family) is not None:
            drops = family.architecture.has_dropout and not self.request.no_dropout
            return DROPPING if drops else FORWARD
        if self.request.no_dropout:
            raise UsageError("--no-dropout is for a model; a program states its own dropout")
        if self.target.model is None:
            return None
        has_run = self.builder.fact(Options(consts=self.target.consts), _has_training_run)
        return None if has_run else FORWARD

    @property
    def has_models_dropout(self) -> bool:
        return self.predictor == DROPPING

    def without_dropout(self) -> Job:
        return Job(replace(self.request, no_dropout=True))

    def _find_run(self) -> tuple[Training, Formal]:
        formals, result = self.signature.formals, self.signature.result
        if self.predictor is None:
            assert self.signature.training is not None
            has_key = isinstance(key := formals[1].spec, TensorSpec) and key.kind == "key"
            return self.signature.training, formals[1 + has_key]
        tree, ids = formals[0].spec, formals[-1].spec
        if self.target.encoder or not (
            isinstance(tree, TreeSpec) and _is_tokens(ids) and isinstance(result, TensorSpec)
        ):
            message = f"{self.request.program} does not predict the next token"
            raise UsageError(f"{message}; write a `training run`, and name the model in --weights")
        run = Training(tree.module, self.predictor, "adamw", TUNING, None, TUNING_BATCH)
        pair = TupleSpec((ids, replace(leaves(ids)[0], name="targets")))
        return replace(run, shuffle=self.request.seed), Formal("batch", pair)

    def _optimizer(self) -> dict[str, Any]:
        given = dict(self.request.optimizer)
        settings = dict(self.training.settings) | given
        if settings["schedule"] == "constant" and given.get("warmup"):
            raise UsageError("a constant schedule has no warm-up; add --schedule linear or cosine")
        return settings

    def path_of(self, name: str) -> str:
        return name.removeprefix(f"{self.parameters.name}.")

    def _named(self, flag: str, patterns: Sequence[str]) -> tuple[str, ...]:
        """A pattern names a leaf or a module above it, and may hold `*`."""
        paths = {leaf.name: self.path_of(leaf.name) for leaf in leaves(self.parameters.spec)}
        found = set[str]()
        for pattern in (part.strip() for each in patterns for part in each.split(",")):
            forms = (self.path_of(pattern), f"{self.path_of(pattern)}.*")
            named = {n for n, path in paths.items() if any(fnmatchcase(path, f) for f in forms)}
            if not named:
                message = f"{flag}: no parameter of {self.training.model} matches `{pattern}`"
                raise UsageError(f"{message}; they are {', '.join(paths.values())}")
            found |= named
        return tuple(name for name in paths if name in found)

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        from presk.io.tokenizer import Tokenizer

        serving, model = self.signature.serving, self.target.family or self.target.model
        if path := self.request.tokenizer or (serving and serving.tokenizer):
            return Tokenizer.from_file(path)
        return model and model.tokenizer

    def _windows(self, path: str, length: int | None = None) -> Samples:
        specs = leaves(self.batch.spec)
        if len(specs) != 2 or not all(map(_is_tokens, specs)):
            message = f"{path} is not a .psk.d file, and a text fills only a batch of the form"
            raise error("E9002", f"{message} (idx[V][batch: B, seq: T], idx[V][batch: B, seq: T])")
        if self._tokenizer is None:
            message = f"{path} is not a .psk.d file, and a text needs a tokenizer"
            raise error("E9002", message, help="give --tokenizer")
        along = specs[0].axes[1][1]
        bounds = [d.bound for d in self.signature.dims if d.name in along.variables]
        context = min((b.constant for b in bounds if b and b.constant), default=None)
        usual = along.constant or min(TEXT_LENGTH, context or TEXT_LENGTH)
        length = length or self.request.seq or usual
        if context and length > context:
            raise UsageError(f"--seq {length} is more than the model's context of {context}")
        return Windows(path, specs, self._tokenizer, length)

    def open_held_out(self, path: str) -> Samples:
        """Further samples, of the same shape as the run's."""
        length = self.tokens_per_row
        samples = open_samples(path, self.batch, lambda text: self._windows(text, length))
        for name, value in samples.dims.items():
            if value != self.dims[name]:
                message = f"{name} is {value} in {path}, and {self.dims[name]} in the run"
                raise error("E9005", message)
        if not samples.count:
            raise error("E9003", f"{path} holds no whole sample")
        return samples

    def _batch_size(self) -> int:
        if (size := self.request.batch or self.training.batch) is None:
            raise UsageError("the run has no `data = … |> batch(size = n)`: give --batch")
        if not isinstance(self.samples, Windows):
            for flag in ("seq", "tokenizer"):
                if getattr(self.request, flag) is not None:
                    raise UsageError(f"--{flag} is for a text, and {self.samples.path} is none")
        return size

    def _pipeline(self) -> Pipeline:
        samples, times, take = self.samples, self.request.accumulate, self.training.take
        if samples.count < (size := self.batch_size * times):
            held = counted(samples.count, "sample")
            if isinstance(samples, Windows):
                held = f"{samples.tokens} tokens, which make {held} of {samples.length}"
            raise error("E9003", f"{samples.path} has {held}; one step takes {size}")
        if take and take < times:
            raise UsageError(f"--accumulate {times} needs more batches than `take(n = {take})`")
        return Pipeline(samples.count, size, self.training.shuffle, take and take // times)

    def _all_dims(self) -> dict[str, int]:
        dims, given = self._dims_with(self.batch_size, self.samples.dims), self._given_weights
        if given is not None:
            shapes = [(leaf, given[leaf.name].shape) for leaf in leaves(self.parameters.spec)]
            dims = bind_shapes(shapes, dims, "E9005", f"{self.request.weights}: ")
        for name in (name for name in self.signature.run_time_dims if name not in dims):
            message = f"neither the data nor the weights fix the dimension `{name}`"
            raise error("E7001", message, help="make it a `const`")
        self.signature.check_dims(dims)
        return dims

    def _dims_with(self, rows: int, others: dict[str, int]) -> dict[str, int]:
        lengths = [spec.axes[batch_axis(spec)][1] for spec in leaves(self.batch.spec)]
        dims = solve([(length, rows) for length in lengths], others)
        for length in (each for each in lengths if each.substitute(dims).constant != rows):
            message = f"the objective's axis `batch` has the length {length.substitute(dims)}"
            raise error("E7001", f"{message}, and a batch here has {rows} rows")
        return dims

    @property
    def tokens_per_row(self) -> int | None:
        first = leaves(self.batch.spec)[0]
        return first.shape(self.dims)[1] if _is_tokens(first) else None

    @cached_property
    def row_dim(self) -> str | None:
        """The dimension that counts a batch's rows and nothing else in the data."""
        lengths = {spec.axes[batch_axis(spec)][1] for spec in leaves(self.batch.spec)}
        name = str(lengths.pop())
        return name if not lengths and name in self.dims.keys() - self.samples.dims else None

    @cached_property
    def _given_weights(self) -> Arrays | None:
        from presk.io.weights import read_weights

        if self.target.weights_file is None:
            return None
        dims = self._dims_with(self.batch_size, self.samples.dims)
        return read_weights(self.target.weights_file, self.parameters.spec, dims)[0]

    def initial_weights(self) -> Arrays:
        if (given := self._given_weights) is not None:
            del self._given_weights  # the step keeps its own copy
            return given
        if self.target.model is not None:
            return self.target.model.weights(self.parameters).arrays()
        tree = self.parameters.spec
        drawn = initialize(tree, keys.key(self.request.seed), self.dims)
        return {leaf.name: array for leaf, array in zip(leaves(tree), drawn)}

    def objective_options(self, without: str | None = None) -> Options:
        dims = tuple(item for item in self.dims.items() if item[0] != without)
        entry = self.predictor or TRAINED_ENTRY
        return Options(entry, dims, consts=self.target.consts, training=True)

    @cached_property
    def reduction(self) -> Reduction:
        if self.row_dim is None:
            return Reduction(None, "the length of its axis `batch` is no dimension of its own")
        found, *more = self.builder.fact(self.objective_options(self.row_dim), _reduction)
        if more:
            return Reduction(None, found, more[0] and Span(*more[0]))
        return Reduction("mean" if found == "rows" else found)

    def step_options(
        self, realize: str, rows: int, parted: bool = False, backend: str | None = None
    ) -> Options:
        """For batches of `rows`, which if `parted` are parts of a larger one."""
        request, realization = self.request, parse_realization(realize)
        if realization.params or realization.quant:
            raise error("E7001", "training keeps its weights in `default`: no `params` or `quant`")
        if (backend := backend or request.backend) == "native":
            realization.require_native()
        dims = self.dims
        if rows != self.batch_size:
            dims = self._dims_with(rows, {n: v for n, v in dims.items() if n != self.row_dim})
        step = StepOptions(
            objective=self.predictor,
            next_token=self.predictor is not None,
            optimizer=tuple(self.optimizer.items()),
            frozen=self.frozen,
            no_decay=self.undecayed,
            rows=self.row_dim if parted else None,
        )
        return Options(
            dims=tuple(dims.items()),
            consts=self.target.consts,
            remat=request.remat,
            realize=realize,
            chip=chip_for(request.backend, request.chip),
            backend=backend,
            inserted=request.inserted,
            step=step,
        )

    def step(self, options: Options, threads: int | None = None) -> Step:
        return Step(self.target.path, options, self.request.threads or threads, self.request.bits)


def _is_tokens(spec: object) -> bool:
    if not isinstance(spec, TensorSpec):
        return False
    return spec.kind == "idx" and len(spec.axes) == 2 and spec.axes[0][0] == "batch"


def _has_training_run(compilation: Compilation) -> bool:
    return any(config.kind == "training" for config in compilation.program.main.configs)


def _reduction(compilation: Compilation) -> list[Any]:
    from presk.dialects.core.structure import only_function
    from presk.train.rows import Mixing, reduction_of

    found = reduction_of(only_function(compilation.core))
    if isinstance(found, Mixing):
        return [found.reason, found.span and astuple(found.span)]
    return [found]
