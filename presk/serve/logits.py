"""Serves a function from parameters and token ids to logits, as each model family has one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from presk.driver.options import Options, chip_for
from presk.driver.parameters import dequantized_values
from presk.models import Target
from presk.runtime.sequence import Sequence
from presk.serve.sampling import Sampling
from presk.serve.source import (
    CachedStep,
    Chosen,
    Drawing,
    Settings,
    Source,
    Standalone,
    not_finite,
    reading_weights,
)
from presk.serve.weighing import LEAST_VOCABULARY, weigher_of
from presk.support.diagnostics import NotCausalError, PreskError, UsageError, error
from presk.support.signature import NumberSpec, Signature, TensorSpec, TreeSpec, leaves

Feed = Callable[[list[int]], np.ndarray]
"""Adds tokens to a context, and returns the logits at the last of them."""
Choose = Callable[[np.ndarray], int | None]
"""The next token of one sequence. None if a logit is `inf` or `nan`."""


class _FromLogits(Drawing):
    def __init__(self, step: CachedStep, choose: Choose) -> None:
        self.step, self._choose = step, choose

    def choose(self, results: list[np.ndarray]) -> Chosen:
        if (token := self._choose(logits := results[0][0])) is None:
            raise not_finite("logits")
        return Chosen(token, logits)


class LogitsSource(Source):
    """May be used from several threads: each prompt has a context of its own."""

    def __init__(self, target: Target, settings: Settings) -> None:
        super().__init__(target, settings)
        self._options = Options(
            entry=settings.entry or target.entry,
            dims=settings.dims,
            consts=target.consts,
            inserted=settings.inserted,
            chip=chip_for(settings.backend, settings.chip),
            realize=settings.realize or "f32",
        )
        described = self.describe(self._options)
        settings.warn(described.warnings)
        self._signature = signature = described.signature
        self._ids, self._batch, self._time = interface(signature)
        self.vocab = int(self._ids.bound.offset)
        bound = next(each.bound for each in signature.dims if each.name == self._time)
        self.limit = bound and bound.constant
        self.name = target.family.name if target.family else target.path
        self.weights = target.model.name if target.model else str(target.weights_file)
        numbers = [formal.spec for formal in signature.formals[2:]]
        self._numbers = {n.name: n.default or 0 for n in numbers if isinstance(n, NumberSpec)}
        self._injected = signature.injected(self._numbers)
        with reading_weights():
            self._weights = target.weights(signature.formals[0])
        settings.warn(self._weights.uncertified(self._options.realize))
        self._loaded: dict[tuple[bool, bool], CachedStep | NotCausalError] = {}
        self._lock = threading.Lock()

    def steps(self, prompt: list[int], sampling: Sampling) -> Iterator[Chosen]:
        self.greedy = sampling.temperature == 0
        return self._generate(self.context(), prompt, self._chooser(sampling))

    def drawing(self, prompt: list[int], sampling: Sampling) -> Drawing | None:
        if self.settings.backend == "interp" or not self.settings.cache:
            return None
        step = self._load(cached=True)
        return _FromLogits(step, self._chooser(sampling)) if isinstance(step, CachedStep) else None

    def standalone(self) -> Standalone:
        options = replace(self._options, weights=self._weights.formats(self._options.realize))
        ids = self._ids.name, self._ids.axes[1][1], {self._batch: 1}
        return Standalone(options, self._signature, self._weights, *ids, self._numbers)

    def scores(self, prompt: list[int]) -> np.ndarray:
        return self.context()(prompt)

    def context(self) -> Feed:
        """An empty context: cached if that is wanted and proved right, else recomputed."""
        if self.settings.backend == "interp":
            return _recomputing(self._interpreter())
        if self.settings.cache and isinstance(loaded := self._load(cached=True), CachedStep):
            self.cached = True
            sequence, name = Sequence(loaded.executable, loaded.fixed), self._ids.name

            def feed(ids: list[int]) -> np.ndarray:
                if len(ids) == 1:
                    return sequence.feed_index(name, ids[0])[0][0, 0]
                return sequence.feed({name: np.array(ids, np.int32)[:, None]})[0][0, 0]

            return feed
        self._load(cached=False, last=True)
        return _recomputing(partial(self.forward, last=True))

    def forward(self, ids: np.ndarray, last: bool = False) -> np.ndarray:
        """[batch, seq] ids to [batch, seq, vocab] logits; with `last`, to [batch, 1, vocab]."""
        dims = self._dims(ids)
        self._signature.check_dims(dims)
        loaded = self._load(cached=False, last=last)
        assert isinstance(loaded, CachedStep)
        return loaded.executable.run({**loaded.fixed, self._ids.name: ids}, dims)[0]

    def _generate(self, feed: Feed, prompt: list[int], choose: Choose) -> Iterator[Chosen]:
        context, new = list(prompt), prompt
        while True:
            if (token := choose(logits := feed(new))) is None:
                raise self._not_finite(context)
            new = [token]
            context += new
            yield Chosen(token, logits)

    def _chooser(self, sampling: Sampling) -> Choose:
        uniforms, weigher = sampling.uniforms(), None
        is_native = self.settings.backend in (None, "native")
        if is_native and sampling.weighs_all and self.vocab >= LEAST_VOCABULARY:
            weigher = weigher_of(self.vocab, self.settings.threads)

        def choose(logits: np.ndarray) -> int | None:
            if weigher and logits.dtype == np.float32:
                weighed = weigher.weigh(logits, sampling)
                return weighed and sampling.choose_weighed(logits, weighed, next(uniforms))
            return sampling.choose(logits, uniforms) if np.isfinite(logits).all() else None

        return choose

    def _load(self, cached: bool, last: bool = False) -> CachedStep | NotCausalError:
        with self._lock:
            if (cached, last) not in self._loaded:
                try:
                    self._loaded[cached, last] = self._compile(cached, last)
                except NotCausalError as refusal:
                    self._loaded[cached, last] = refusal
                    self.settings.note(f"recomputing the context for each token: {refusal}")
            return self._loaded[cached, last]

    def _compile(self, cached: bool, last: bool) -> CachedStep:
        formats = self._weights.formats(self._options.realize)
        options = replace(self._options, weights=formats, last_position=last)
        if cached:
            options = replace(options, cached=True, dims=(*options.dims, (self._batch, 1)))
        executable = self.load(options)
        packed = self._weights.packed(executable.artifact, counts=executable.counts)
        return CachedStep(executable, {**packed, **self._injected}, self._ids.name)

    def _dims(self, ids: np.ndarray) -> dict[str, int]:
        return {self._batch: ids.shape[0], self._time: ids.shape[1]}

    def _plain_arguments(self) -> dict[str, Any]:
        return self._weights.arrays() | {k: np.float64(v) for k, v in self._injected.items()}

    def _interpreter(self) -> Callable[[np.ndarray], np.ndarray]:
        from presk.dialects.core.structure import only_function
        from presk.driver.compilation import Compilation
        from presk.interp import run_function, to_float64

        options, bits = replace(self._options, realize="f64"), self.settings.bits or 256
        function = only_function(Compilation(self.target.path, options).final("core"))
        fixed = dequantized_values(self._options.realize, self._signature, self._plain_arguments())
        return lambda ids: to_float64(
            run_function(function, {**fixed, self._ids.name: ids}, self._dims(ids), bits)[0]
        )

    def _not_finite(self, context: list[int]) -> PreskError:
        message = f"the logits after {len(context)} tokens hold inf or nan"
        for name, array in (arguments := self._plain_arguments()).items():
            if not np.isfinite(array).all():
                return error("E7001", f"{message}, and so does the parameter `{name}`")
        from presk.driver.blame import first_non_finite

        ids = np.array([context])
        arguments[self._ids.name] = ids
        origin = first_non_finite(self.target.path, self._options, arguments, self._dims(ids))
        return error("E7001", message, origin and origin.span, "the first is made here")


def _recomputing(forward: Callable[[np.ndarray], np.ndarray]) -> Feed:
    context: list[int] = []

    def feed(ids: list[int]) -> np.ndarray:
        logits = forward(np.array([context + ids], np.int32))[0, -1].copy()
        context.extend(ids)
        return logits

    return feed


def interface(signature: Signature) -> tuple[TensorSpec, str, str]:
    """The ids, and the dimensions that are their batch and their length."""
    match [formal.spec for formal in signature.formals], signature.result:
        case (
            [TreeSpec() as tree, TensorSpec(kind="idx", axes=[(_, b), (_, t)]) as ids, *others],
            TensorSpec(kind="real", axes=[(_, rows), (_, columns), (_, vocab)]),
        ) if (
            (rows, columns, vocab) == (b, t, ids.bound)
            and vocab.constant
            and all(isinstance(each, NumberSpec) and each.default is not None for each in others)
        ):
            batch, time, free = str(b), str(t), set(signature.run_time_dims)
            sizes = [length for leaf in leaves(tree) for _, length in leaf.axes]
            if batch != time and {batch, time} <= free and not any(s.variables for s in sizes):
                signature.check_dims({batch: 1, time: 1})
                return ids, batch, time
    raise UsageError(
        f"cannot serve `{signature.entry}`: it must take parameters of fixed sizes and"
        " idx[V][batch: B, seq: T], and return ℝ[batch: B, seq: T, vocab: V], with no --dim for"
        " B or T; other functions need an `inference serve` block"
    )
