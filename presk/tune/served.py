"""An `inference serve` block as the subject of a solve: the scores that choose its tokens."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from presk.driver.build import Builder
from presk.driver.options import Options
from presk.models import Target
from presk.runtime.weights import Weights
from presk.serve.program import ProgramSource
from presk.serve.source import Settings
from presk.support import plugins
from presk.support.signature import SERVED_ENTRY
from presk.tune import calibration
from presk.tune.language import draw, first_token
from presk.tune.subject import Data, Probing, Progress, Runner, Sample, Subject

if TYPE_CHECKING:
    from presk.io.tokenizer import Tokenizer

_CONTEXT = 64
"""Each position is a run of its own."""
_CUTS = 8


class ServedProgram(Subject):
    def __init__(self, target: Target, settings: Settings, tokenizer: str | None) -> None:
        self._target = target
        self._settings = Settings(
            settings.entry,
            settings.dims,
            chip=settings.chip,
            threads=settings.threads,
            inserted=settings.inserted,
        )
        options = Options(settings.entry or SERVED_ENTRY, consts=target.consts, scores=True)
        options = replace(options, chip=settings.chip or "cpu", inserted=settings.inserted)
        exact = Builder(target.path).reference(options)
        chip = settings.chip and exact.chip
        self._on_cpu = replace(self._settings, chip=chip, inserted=exact.inserted)
        self._source = source = ProgramSource(target, self._on_cpu)
        self._lengths = source.lengths(_CONTEXT)
        self._tokenizer_path = tokenizer or source.tokenizer_path
        weights = source.open_weights()
        super().__init__(source.name, target.path, options, weights, source.tree, gives_logits=True)

    def identity(self) -> object:
        settings, path = self._settings, self._tokenizer_path
        program = self._source.digests, settings.entry, self._target.consts, settings.dims
        weights, tokenizer = self._source.open_weights(), path and calibration.file_digest(path)
        return program, settings.inserted, plugins.files_key(), weights.identity, tokenizer

    def runner(self, realize: str) -> Runner:
        return self._runner(replace(self._settings, realize=realize))

    def reference(self, realize: str) -> Runner:
        return self._runner(replace(self._on_cpu, realize=realize))

    def _runner(self, settings: Settings) -> Runner:
        source = ProgramSource(self._target, settings)
        first = source.lengths(_CONTEXT)[0]
        source.scorer(first)

        def run(sample: Sample) -> list[np.ndarray]:
            ids, score = sample.values["ids"].tolist(), source.scorer(first)
            return [np.stack([score(ids[:end]) for end in range(first, len(ids) + 1)])]

        shapes = source.open_weights().shapes()
        sizes = {name: 4 * math.prod(shape) for name, shape in shapes.items()}
        for built in source.builds.values():
            for buffer in built.artifact.with_role("parameter"):
                if not any(length.terms for length in buffer.shape):
                    sizes[buffer.name] = buffer.size({})
        return Runner(run, sum(sizes.values()))

    def probing(self, fitting: list[Sample]) -> Probing | None:
        """A run scores one position, so each sample is cut at several."""
        samples, options, first = [], self.options, self._lengths[0]
        for ids in (sample.values["ids"].tolist() for sample in fitting):
            for end in calibration.spread(range(len(ids), first - 1, -1), _CUTS):
                options, arguments, dims = self._source.whole_run(ids[:end])
                samples.append(Sample(arguments, dims))
        whole = self._source.open_weights()
        fixed = {name: whole.leaf(name) for name in whole.shapes() if name not in samples[0].values}
        options = replace(options, inserted=self.options.inserted)
        return Probing(options, Weights(fixed), samples, self._settings.threads)

    def read(self, path: str, context: int | None) -> list[Sample]:
        vocab = self._source.vocab
        rows = calibration.token_windows(path, self._tokenizer, vocab, self._lengths, context)
        return [Sample({"ids": row}, {}, len(row)) for row in rows]

    def own_data(self, seed: int, progress: Progress) -> Data:
        first, last, samples = self._lengths[0], self._lengths[-1], []
        count = calibration.wanted_samples(last) // 2
        progress(f"sampling the model: {count} sequences")
        for number in range(count):
            random, score = np.random.default_rng([seed, number]), self._source.scorer(first)
            ids = [first_token(random, self._source.vocab) for _ in range(first)]
            while len(ids) < last + first - 1:
                ids.append(draw(score(ids), random))
            samples.append(Sample({"ids": np.array(ids[-last:], np.int32)}, {}, last))
        return calibration.quartered("its own samples", samples)

    def _tokenizer(self) -> Tokenizer | None:
        from presk.io.tokenizer import Tokenizer

        if self._tokenizer_path is not None:
            return Tokenizer.from_file(self._tokenizer_path)
        return self._target.model and self._target.model.tokenizer
