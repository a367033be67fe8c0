"""Serves a program's `inference serve` block: its generation function chooses each token."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from presk.driver.options import Options
from presk.driver.parameters import already_dequantized, dequantized_values, packed_for_one_run
from presk.models import Target
from presk.runtime.weights import Weights
from presk.serve.clauses import honour
from presk.serve.generator import Generator
from presk.serve.own_draws import Draw, own_draw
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
from presk.support import keys
from presk.support.diagnostics import NotCausalError, PreskError, UsageError, error
from presk.support.signature import SERVED_ENTRY, Serving, leaves

Run = Callable[[list[int], Mapping[str, bytes]], list[np.ndarray]]
"""From the context and the key to the token, then the scores that it was chosen by."""

_WEIGHT_SUFFIXES = (".psk.d", ".safetensors", ".npz")


class _FromFunction(Drawing):
    def __init__(
        self,
        step: CachedStep,
        numbers: Mapping[str, Any],
        key_name: str | None,
        sampling: Sampling,
        filters: Sampling | None,
        is_greedy: bool,
        draw: Draw | None,
    ) -> None:
        self.step, self.numbers, self._key_name, self._filters = step, numbers, key_name, filters
        self.is_alone = key_name is not None and not is_greedy and draw is None
        self._keys, self._draw = sampling.keys(), draw
        self._key = next(self._keys)

    def inputs(self) -> Mapping[str, Any]:
        return {**self.numbers, **({} if self._key_name is None else {self._key_name: self._key})}

    def choose(self, results: list[np.ndarray]) -> Chosen:
        if not all(np.isfinite(each).all() for each in results[1:]):
            raise not_finite("scores")
        key, self._key = self._key, next(self._keys)
        chosen = _chosen(results, self._filters, key)
        if self._draw is None or self._filters is not None or chosen.scores is None:
            return chosen
        return chosen._replace(token=self._draw(key, chosen.scores))


def _chosen(results: list[np.ndarray], filters: Sampling | None, key: bytes) -> Chosen:
    scores = results[1].reshape(-1, results[1].shape[-1])[-1] if len(results) > 1 else None
    if filters is None or scores is None:
        return Chosen(int(results[0].item()), scores)
    return Chosen(filters.choose(scores, iter(keys.first_uniforms([key]))), scores)


class ProgramSource(Source):
    def __init__(self, target: Target, settings: Settings) -> None:
        super().__init__(target, settings)
        options = Options(entry=settings.entry or SERVED_ENTRY, consts=target.consts, scores=True)
        options = replace(options, realize=settings.realize or "f32", inserted=settings.inserted)
        described = self.describe(replace(options, chip=settings.chip or "cpu"))
        settings.warn(described.warnings)
        if (serving := described.signature.serving) is None:
            raise UsageError("the program has no `inference serve` block")
        self._generator = Generator.of(described.signature)
        self.tree, self.serving = self._generator.tree, serving
        self._clauses, self._dims = dict(serving.clauses), self._given_dims()
        self.name, self.tokenizer_path = serving.model, serving.tokenizer
        self.weights = target.model.name if target.model else self._weights_file(serving)
        self._options = replace(options, chip=honour(self._clauses, settings))
        self._weights: Weights | None = None
        self._recompute: Callable[[], Run]
        self._step = cache(self._load_step)
        self._formats = cache(lambda realize: self.open_weights().formats(realize))
        self._by_position: dict[str, np.ndarray] = {}
        bound = self._generator.context.bound
        if not self._dims.keys() >= set(bound.variables):
            self.open_weights()
        self.vocab = int(bound.evaluate(self._required(bound.variables)))

    def _given_dims(self) -> dict[str, int]:
        generator, given = self._generator, dict(self.settings.dims)
        known = [dimension.name for dimension in generator.signature.dims]
        set_here = dict.fromkeys(generator.batch_of_one, "there is one prompt")
        if generator.time is not None and not generator.positional_leaves:
            set_here[generator.time] = "no parameter depends on it, so the context grows"
        for name, value in given.items():
            if name not in known:
                message = f"`{generator.signature.entry}` has no dimension `{name}`"
                raise error("E7001", message, help=f"its dimensions are {', '.join(known)}")
            if name in set_here and generator.batch_of_one.get(name) != value:
                self.settings.note(f"--dim {name}={value} is not used: {set_here[name]}")
        return {n: v for n, v in given.items() if n not in set_here} | generator.batch_of_one

    def _required(self, names: tuple[str, ...]) -> dict[str, int]:
        for name in names:
            if name not in self._dims:
                message = f"the dimension `{name}` has no value"
                raise error("E7001", message, help=f"give it with --dim {name}=N")
        return self._dims

    def _weights_file(self, serving: Serving) -> str:
        if self.target.weights_file is not None:
            return self.target.weights_file
        if serving.weights is None:
            raise UsageError(
                "no weights: give --weights, or `weights` in the `inference serve` block"
            )
        return serving.weights + ".psk.d" * (not serving.weights.endswith(_WEIGHT_SUFFIXES))

    def open_weights(self) -> Weights:
        """Also binds the dimensions that the weights fix."""
        if self._weights is not None:
            return self._weights
        if self.target.model is not None:
            fixed = self.describe(replace(self._options, dims=tuple(self._dims.items())))
            self._weights = self.target.model.weights(fixed.signature.formals[0])
        else:
            from presk.models.weights_file import open_weights

            with reading_weights():
                tree = self._generator.tree
                self._weights, self._dims = open_weights(self.weights, tree, self._dims)
        self.settings.warn(self._weights.uncertified(self._options.realize))
        return self._weights

    def _bind(self, prompt: list[int], is_prompt: bool = True) -> None:
        """Fixes every dimension but the time, and finds the window and the limit."""
        generator, time = self._generator, self._generator.time
        try:
            self.open_weights()
        except PreskError as failure:
            is_open = generator.positional_leaves and time not in self._dims
            if not is_open or not any(d.code == "E7001" for d in failure.diagnostics):
                raise
            if not prompt:
                message = f"the weights do not fix the window of `{self.name}`"
                raise error("E8009", message, help=f"give it with --dim {time}=N") from None
            self._dims |= generator.dims_at(len(prompt))
            self.open_weights()
        self._required(tuple(name for name in generator.signature.run_time_dims if name != time))
        fixed = tuple((name, value) for name, value in self._dims.items() if name != time)
        self._options = replace(self._options, dims=fixed)
        self._generator = generator = Generator.of(self.describe(self._options).signature)
        if time is not None and not generator.positional_leaves:
            self.limit = generator.longest
            return
        generator.signature.check_dims(self._dims)
        # Once only: afterwards the realization no longer says how they are quantized.
        if generator.positional_leaves and not self._by_position:
            # A short context takes a part of these, which must have the scales of the whole.
            arrays = self.open_weights().arrays(leaf.name for leaf in generator.positional_leaves)
            realize = self._options.realize
            self._by_position = dequantized_values(realize, generator.signature, arrays)
            self._options = replace(self._options, realize=already_dequantized(realize, arrays))
        self.window = int(generator.length.evaluate(self._dims))
        if self.window == 0:
            raise error("E7001", "a window of 0 tokens holds no context")
        if is_prompt and len(prompt) < self.window and not generator.has_rows_by_position:
            message = f"the prompt has {len(prompt)} tokens, and `{self.name}` reads exactly"
            raise error("E7001", f"{message} {self.window} at once")

    def steps(self, prompt: list[int], sampling: Sampling) -> Iterator[Chosen]:
        filters, options, numbers = self._prepare(prompt, sampling)
        run = self._runner(options, numbers, len(prompt))
        return self._generate(run, prompt, sampling, filters, options, numbers)

    def drawing(self, prompt: list[int], sampling: Sampling) -> Drawing | None:
        filters, options, numbers = self._prepare(prompt, sampling)
        settings, generator = self.settings, self._generator
        if settings.backend == "interp" or not settings.cache or generator.time is None:
            return None
        if (step := self._step(self._with_formats(options))) is None:
            return None
        draw = None if self.greedy or generator.key is None else self._own_draw
        return _FromFunction(step, numbers, generator.key, sampling, filters, self.greedy, draw)

    @cached_property
    def _own_draw(self) -> Draw | None:
        return own_draw(self._builder, self._options, self.settings)

    def _prepare(
        self, prompt: list[int], sampling: Sampling
    ) -> tuple[Sampling | None, Options, dict[str, Any]]:
        """What chooses in the function's place, if anything; its options; its hyperparameters."""
        self._bind(prompt)
        temperature = self._temperature(sampling)
        self.greedy = temperature == 0
        filters = None
        if not self.greedy and (sampling.top_k is not None or sampling.top_p is not None):
            if not self._generator.draws_from_scores:
                flag = "--top-p" if sampling.top_k is None else "--top-k"
                raise UsageError(f"{flag} needs a generation function that ends with `sample`")
            filters = replace(sampling, temperature=1.0)
        return (
            filters,
            replace(self._options, greedy=self.greedy),
            self._numbers(temperature or 1.0),
        )

    def lengths(self, usual: int) -> range:
        """Of the contexts that can be continued, up to `usual` if the model leaves a choice."""
        self._bind([0] * usual, is_prompt=False)
        if self.window is not None and not self._generator.has_rows_by_position:
            return range(self.window, self.window + 1)
        return range(1, min(self.window or self.limit or usual, usual) + 1)

    def scorer(self, length: int) -> Callable[[list[int]], np.ndarray]:
        """After `lengths`: the scores, at temperature 1, of a context that grows from `length`."""
        if len(leaves(self._generator.signature.result)) < 2:
            raise UsageError(f"`{self.name}` chooses its token by neither `sample` nor `argmax`")
        run, key = self._runner(self._options, self._numbers(1.0), length), self._any_key
        return lambda context: run(context, key)[1].reshape(-1, self.vocab)[-1]

    def scores(self, prompt: list[int]) -> np.ndarray | None:
        self._bind(prompt)
        if len(leaves(self._generator.signature.result)) < 2:
            return None
        run = self._runner(self._options, self._numbers(1.0), len(prompt))
        return run(prompt, self._any_key)[1]

    def _numbers(self, temperature: float) -> dict[str, Any]:
        return {name: np.float64(x) for name, x in self._generator.injected(temperature).items()}

    @property
    def _any_key(self) -> dict[str, bytes]:
        """For a run of which only the scores are read."""
        return {} if self._generator.key is None else {self._generator.key: keys.key(0)}

    def standalone(self) -> Standalone:
        self._bind([], is_prompt=False)
        generator = self._generator
        return Standalone(
            self._with_formats(self._options),
            generator.signature,
            self.open_weights(),
            generator.context.name,
            generator.length,
            {},
            {n.name: 1 if n.default is None else n.default for n in generator.numbers},
            chooses=True,
            key=generator.key,
            temperature=generator.temperature and generator.temperature.name,
            by_position=self._by_position,
            shortest=1 if generator.has_rows_by_position else self.window or 1,
            must_cache="cache" in self._clauses,
            draws_from_scores=generator.draws_from_scores,
        )

    def _with_formats(self, options: Options) -> Options:
        formats = self._formats(options.realize)
        return replace(options, weights=tuple(f for f in formats if f[0] not in self._by_position))

    def whole_run(self, context: list[int]) -> tuple[Options, dict[str, Any], dict[str, int]]:
        """After `lengths`: what scores a context without the cache, but for the other weights."""
        arguments, dims = self._arguments(context)
        arguments |= {name: np.array(x) for name, x in self._numbers(1.0).items()}
        return self._options, arguments | self._any_key, dims

    def _temperature(self, sampling: Sampling) -> float:
        formal = self._generator.temperature
        if sampling.temperature is None:
            return 1.0 if formal is None or formal.default is None else float(formal.default)
        if formal is None and sampling.temperature not in (0, 1):
            entry = self._generator.signature.entry
            self.settings.note(f"--temperature is not used: `{entry}` has no `f64` formal for it")
        return sampling.temperature

    def _generate(
        self,
        run: Run,
        prompt: list[int],
        sampling: Sampling,
        filters: Sampling | None,
        options: Options,
        numbers: dict[str, Any],
    ) -> Iterator[Chosen]:
        generator, context = self._generator, list(prompt)
        for key in sampling.keys():  # noqa: SIM118
            keyed = {} if generator.key is None else {generator.key: key}
            seen = min(len(context), self.window or len(context))
            generator.signature.check_dims(generator.dims_at(seen))
            results = run(context, keyed)
            if not all(np.isfinite(each).all() for each in results[1:]):
                raise self._not_finite(options, context, {**numbers, **keyed})
            context.append((chosen := _chosen(results, filters, key)).token)
            yield chosen

    def _runner(self, options: Options, numbers: dict[str, Any], length: int) -> Run:
        if self.settings.backend == "interp":
            return self._interpreted(options, numbers)
        options = self._with_formats(options)
        # `run` keeps its own: a later prompt may have another temperature.
        self._recompute = recompute = cache(lambda: self._recomputed(options, numbers))
        is_full = self.window is not None and length >= self.window
        wanted = self.settings.cache and self._generator.time is not None
        step = None
        if wanted and (not is_full or "cache" in self._clauses):
            step = self._cached(options, numbers)
        if step is None or is_full:
            if wanted and is_full:
                self._note_window("is full")
            return recompute()
        self.cached = True

        def run(context: list[int], key: Mapping[str, bytes]) -> list[np.ndarray]:
            fits = self.window is None or len(context) <= self.window
            return (step if fits else recompute())(context, key)

        return run

    def expect(self, longest: int | None) -> None:
        if self.cached and self.window is not None and (longest is None or longest > self.window):
            self._note_window("will fill")
            self._recompute()

    def _note_window(self, state: str) -> None:
        then = "a full window is recomputed for each token"
        self.settings.note(f"the window of {self.window} tokens {state}, and {then}")

    def _loaded(self, options: Options) -> tuple[Any, dict[str, np.ndarray]]:
        executable = self.load(options)
        buffers = tuple(b for b in executable.artifact.buffers if b.name not in self._by_position)
        artifact = replace(executable.artifact, buffers=buffers)
        return executable, self.open_weights().packed(artifact, counts=executable.counts)

    def _load_step(self, options: Options) -> CachedStep | None:
        try:
            executable, packed = self._loaded(replace(options, cached=True))
        except NotCausalError as refusal:
            if "cache" in self._clauses:
                advice = "remove the `cache` clause, or give --no-cache, to recompute the context"
                raise PreskError(replace(d, help=advice) for d in refusal.diagnostics) from None
            self.settings.note(
                f"recomputing the context for each token: {refusal.diagnostics[0].message}"
            )
            return None
        positional = packed_for_one_run(
            executable.artifact, self._positional(self._dims), self._dims
        )
        ids = self._generator.context.name
        return CachedStep(executable, {**packed, **positional}, ids, self._dims)

    def _cached(self, options: Options, numbers: dict[str, Any]) -> Run | None:
        from presk.runtime.sequence import Sequence

        if (step := self._step(options)) is None:
            return None
        sequence = Sequence(step.executable, {**step.fixed, **numbers}, self.window, self._dims)

        def run(context: list[int], key: Mapping[str, bytes]) -> list[np.ndarray]:
            new = np.array(context[sequence.length :], np.int32)[:, None]
            return sequence.feed({step.ids: new, **key})

        return run

    def _recomputed(self, options: Options, numbers: dict[str, Any]) -> Run:
        executable, packed = self._loaded(replace(options, last_position=True))
        bound = executable.bind({**packed, **numbers})

        def run(context: list[int], key: Mapping[str, bytes]) -> list[np.ndarray]:
            arguments, dims = self._arguments(context)
            arguments = packed_for_one_run(executable.artifact, arguments, dims)
            return bound.run({**arguments, **key}, dims)

        return run

    def _interpreted(self, options: Options, numbers: dict[str, Any]) -> Run:
        from presk.dialects.core.structure import only_function
        from presk.driver.compilation import Compilation
        from presk.interp import run_function, to_float64

        function = only_function(
            Compilation(self.target.path, replace(options, realize="f64")).final("core")
        )
        fixed, bits = {**self.open_weights().arrays(), **numbers}, self.settings.bits or 256
        fixed = dequantized_values(options.realize, self._generator.signature, fixed)

        def run(context: list[int], key: Mapping[str, bytes]) -> list[np.ndarray]:
            arguments, dims = self._arguments(context)
            token, *scores = run_function(function, {**fixed, **arguments, **key}, dims, bits)
            return [token, *map(to_float64, scores)]

        return run

    def _arguments(self, context: list[int]) -> tuple[dict[str, np.ndarray], dict[str, int]]:
        """What changes with the context when all of it is recomputed."""
        ids = np.array([context[-(self.window or len(context)) :]], np.int32)
        dims = self._generator.dims_at(ids.shape[1])
        return {**self._positional(dims), self._generator.context.name: ids}, dims

    def _positional(self, dims: Mapping[str, int]) -> dict[str, np.ndarray]:
        """A context shorter than the window has the first positions' parameters."""
        return {
            leaf.name: self._by_position[leaf.name][tuple(map(slice, leaf.shape(dims)))]
            for leaf in self._generator.positional_leaves
        }

    def _not_finite(
        self, options: Options, context: list[int], others: dict[str, Any]
    ) -> PreskError:
        message = f"the scores after {len(context)} tokens hold inf or nan"
        weights = self.open_weights().arrays()
        for leaf in leaves(self._generator.tree):
            if not np.isfinite(weights[leaf.name]).all():
                return error("E7001", f"{message}, and so does the parameter `{leaf.name}`")
        from presk.driver.blame import first_non_finite

        arguments, dims = self._arguments(context)
        origin = first_non_finite(self.target.path, options, weights | others | arguments, dims)
        return error("E7001", message, origin and origin.span, "the first is made here")
