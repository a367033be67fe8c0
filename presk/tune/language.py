"""A language model as the subject of a solve. Its own samples are its default data."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from presk.driver.options import Options
from presk.models import Target
from presk.runtime.arena import aligned_zeros, padded
from presk.serve.logits import interface
from presk.serve.sampling import Sampling
from presk.serve.source import reading_weights
from presk.support import step
from presk.support.diagnostics import NotCausalError, UsageError
from presk.support.memory import machine_memory
from presk.tune import calibration
from presk.tune.subject import Data, EntrySubject, Progress, Sample, rate

if TYPE_CHECKING:
    from presk.io.tokenizer import Tokenizer

Writer = Generator[int, np.ndarray, None]
"""Gives the tokens of one sequence, and is sent the logits after each."""

_AT_ONCE = 32
_HELD_LOGITS = 330_000_000
_TIMED_CONTEXT = 128
_MESSAGE = "\ue000"
_MESSAGE_TOKENS = (6, 40)


class LanguageModel(EntrySubject):
    def __init__(
        self, target: Target, options: Options, threads: int | None, tokenizer: str | None
    ) -> None:
        name = target.family.name if target.family else target.path
        super().__init__(name, target.path, options, threads)
        self.gives_logits, self.speed_unit = True, "tokens a second, generating"
        self._model, self._tokenizer_path = target.model or target.family, tokenizer
        self._ids, self._batch, self._time = interface(self.signature)
        self.vocab = int(self._ids.bound.offset)
        bound = next(each.bound for each in self.signature.dims if each.name == self._time)
        self._limit = (bound and bound.constant) or calibration.MAX_TEXT_BYTES
        with reading_weights():
            self.weights = target.weights(self.signature.formals[0])
        self.tree = self.signature.formals[0].spec

    def identity(self) -> object:
        path = self._tokenizer_path
        return super().identity(), path and calibration.file_digest(path)

    def read(self, path: str, context: int | None) -> list[Sample]:
        lengths = range(1, self._limit + 1)
        rows = calibration.token_windows(
            path, lambda: self._tokenizer, self.vocab, lengths, context
        )
        return [self._sample(row) for row in rows]

    def own_data(self, seed: int, progress: Progress) -> Data:
        """Statistics gain more from many beginnings than from length: theirs are half as long."""
        context = min(self._limit, calibration.CONTEXT)
        quarter, half = calibration.wanted_samples(context) // 4, -(-context // 2)
        lengths = [half] * (2 * quarter) + [context] * (3 * quarter)
        if (rows := self.memo.get("samples", seed)) is None:
            rows = self._sampled(seed, lengths, 2 * quarter, progress)
            self.memo.put(rows, "samples", seed)
        samples = [self._sample(np.array(row)) for row in rows]
        what = "its own samples" + " and chat turns" * (self._chat is not None)
        fitting, rest = samples[: 2 * quarter], samples[2 * quarter :]
        return Data(what, fitting, rest[:quarter], rest[quarter:])

    def own_rows(self, seed: int, count: int, length: int, progress: Progress) -> np.ndarray:
        """So many sequences that the model writes, as [count, length]."""
        return np.stack(self._sampled(seed, [length] * count, count, progress))

    def _sampled(
        self, seed: int, lengths: list[int], fitting: int, progress: Progress
    ) -> list[np.ndarray]:
        """Past the `fitting` ones the logits are kept: they have the bits of the reference."""
        writers = [self._writer(np.random.default_rng([seed, n]), n) for n in range(len(lengths))]
        rows, stepper, total = (
            list[np.ndarray](),
            self._stepper(self.reference_options("f32")),
            sum(lengths),
        )

        def report(tokens: int) -> None:
            progress(f"sampling the model: {sum(map(len, rows)) + tokens} of {total} tokens")

        while (done := len(rows)) < len(lengths):
            length, kept = lengths[done], lengths[done] * (done >= fitting)
            left = (len(lengths) if kept else fitting) - done
            held = min(_HELD_LOGITS, machine_memory() // 16)  # a quarter of it, in `float32`
            most = min(max(held // max(kept * self.vocab, 1), 1), _AT_ONCE)
            count = math.ceil(left / math.ceil(left / most))
            logits = np.empty((count, 1, kept, self.vocab), np.float32)
            group = _written(
                writers[done : done + count], length, stepper(count, length), logits, report
            )
            rows.extend(group)
            for n in range(count if kept else 0):
                name = calibration.name_of_results("f32", self._sample(group[n]))
                self.memo.put([logits[n]], name)
            del logits
        return rows

    def speed(self, realize: str, sample: Sample) -> float:
        ids = sample.values[self._ids.name][:, :_TIMED_CONTEXT]
        advance = self._stepper(replace(self.options, realize=realize))(1, ids.shape[1])
        return rate(lambda: advance(ids))

    def _sample(self, row: np.ndarray) -> Sample:
        dims = {self._batch: 1, self._time: len(row)}
        return self.sample({self._ids.name: row[None]}, dims, len(row))

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        from presk.io.tokenizer import Tokenizer

        if self._tokenizer_path is not None:
            return Tokenizer.from_file(self._tokenizer_path)
        return self._model and self._model.tokenizer

    @cached_property
    def _chat(self) -> tuple[list[int], list[int]] | None:
        """The tokens before and after a user's message."""
        if self._model is None or self._tokenizer is None or not self._model.has_chat_template:
            return None
        message = [{"role": "user", "content": _MESSAGE}]
        before, found, after = self._model.chat_prompt(message).partition(_MESSAGE)
        start, end = (self._tokenizer.encode(text, marked=True) for text in (before, after))
        fits = len(start) + len(end) < min(self._limit, calibration.CONTEXT) // 3
        is_known = max([*start, *end], default=0) < self.vocab
        return (start, end) if found and start and fits and is_known else None

    def _writer(self, random: np.random.Generator, number: int) -> Writer:
        """Every other sequence of a chat model is a talk, in which it plays the user too."""
        if self._chat is None or self._model is None or number % 2:
            marks = calibration.leading_marks(self._tokenizer) if self._tokenizer else []
            start, end, message = [*marks, first_token(random, self.vocab)], [], 0
        else:
            start, end = self._chat
            message = min(int(random.integers(*_MESSAGE_TOKENS)), self._limit // 3)
        logits = np.zeros(0)
        for token in start:
            logits = yield token
        for _ in range(message):
            if (token := draw(logits, random)) in (self._model.end_tokens if self._model else ()):
                break
            logits = yield token
        for token in end:
            logits = yield token
        while True:
            logits = yield draw(logits, random)

    def _stepper(
        self, options: Options
    ) -> Callable[[int, int], Callable[[np.ndarray], np.ndarray]]:
        """For so many sequences of a length: from their tokens so far to their next logits."""
        dims = *options.dims, (self._batch, 1)
        try:
            executable, packed = self.load(replace(options, cached=True, dims=dims))
        except NotCausalError:
            run = self._runner(options).run
            return lambda *_: lambda rows: np.stack([run(self._sample(r))[0][0, -1] for r in rows])
        bound = executable.bind({**self._sample(np.zeros(1, np.int32)).values, **packed})

        def start(count: int, length: int) -> Callable[[np.ndarray], np.ndarray]:
            dims = {step.SEQUENCES: count, step.ROWS: count, step.PICKED: count}
            dims[step.CAPACITY] = padded(length, 64)
            states = executable.artifact.with_role("state")
            fixed = {buffer.name: aligned_zeros(buffer.size(dims)) for buffer in states}
            fixed |= dict.fromkeys((step.SLOTS, step.PICKS), np.arange(count, dtype=np.int32))

            def advance(rows: np.ndarray) -> np.ndarray:
                at = np.full(count, rows.shape[1] - 1, np.int32)
                past = {step.PAST: min(padded(rows.shape[1], 64), length)}
                new = {self._ids.name: rows[:, -1:], step.POSITIONS: at}
                return bound.run(fixed | new, dims | past)[0][:, 0]

            return advance

        return start


def first_token(random: np.random.Generator, vocab: int) -> int:
    """A large vocabulary starts with bytes and marks, then has its common words."""
    return int(random.integers(256, vocab // 5) if vocab >= 5000 else random.integers(vocab))


def draw(logits: np.ndarray, random: np.random.Generator) -> int:
    if not np.isfinite(logits).all():
        raise UsageError("the model's logits hold inf or nan, so no error can be measured")
    return Sampling().choose(logits, iter([random.random()]))


def _written(
    writers: list[Writer],
    length: int,
    advance: Callable[[np.ndarray], np.ndarray],
    kept: np.ndarray,
    report: Callable[[int], None],
) -> np.ndarray:
    """The tokens. `kept` gets the logits at as many positions as it has."""
    rows = np.zeros((len(writers), length), np.int32)
    rows[:, 0] = [next(writer) for writer in writers]
    for at in range(1, max(length, kept.shape[2] + 1)):
        report(at * len(writers))
        logits = advance(rows[:, :at])
        if at <= kept.shape[2]:
            kept[:, 0, at - 1] = logits
        if at < length:
            rows[:, at] = [writer.send(row) for writer, row in zip(writers, logits)]
    return rows
