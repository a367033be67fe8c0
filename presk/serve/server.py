"""Turns a prompt into a generation: tokenizes it, checks it, and decides when to stop."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from presk.models.target import FORWARD, Target
from presk.serve.sampling import Sampling
from presk.serve.shown_text import ShownText
from presk.serve.source import Settings, Source
from presk.support.diagnostics import PreskError, UsageError, error

if TYPE_CHECKING:
    from presk.io.tokenizer import Tokenizer

DEFAULT_TOKENS = 16
"""How many are generated if nothing else would end the text."""
MAX_PROMPT_CHARACTERS = 1 << 24


class PastContextError(PreskError):
    """A text is so long that it was not even tokenized to its end."""


@dataclass(frozen=True)
class Stopping:
    tokens: int | None = None
    at_end_token: bool = True
    texts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(self.texts):
            raise UsageError("a stop text cannot be empty")


@dataclass
class Generation:
    """One answer. It is computed while it is iterated, and can be iterated once."""

    prompt: list[int]
    _tokens: Iterator[int]
    _end_tokens: Collection[int]
    _stop_texts: Sequence[str]
    _tokenizer: Tokenizer | None
    generated: list[int] = field(default_factory=list)
    """Holds the end token, if one came; the text does not."""
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    watch: Callable[[int, int], None] | None = None
    """Told of each step: the context's length before and after it."""

    def ids(self) -> Iterator[int]:
        steps = self._steps() if self._stop_texts else ((token, "") for token in self._timed())
        return (token for token, _ in steps if token is not None)

    def text(self) -> Iterator[str]:
        """Pieces of whole characters."""
        return (text for _, text in self._steps() if text)

    def _timed(self) -> Iterator[int]:
        started = time.perf_counter()
        for token in self._tokens:
            if self.generated:
                self.decode_seconds += time.perf_counter() - started
            else:
                self.prefill_seconds = time.perf_counter() - started
            if self.watch is not None:
                length = len(self.prompt) + len(self.generated)
                self.watch(length - 1 if self.generated else 0, length)
            self.generated.append(token)
            yield token
            if token in self._end_tokens:
                return
            started = time.perf_counter()

    def _steps(self) -> Iterator[tuple[int | None, str]]:
        """Each token, with the text that can be shown once it has come."""
        assert self._tokenizer is not None
        shown = ShownText(self._tokenizer, self.prompt, self._stop_texts)
        for token in self._timed():
            yield token, "" if token in self._end_tokens else shown.push(token)
            if shown.is_stopped:
                return
        yield None, shown.finish()


class Server:
    def __init__(self, target: Target, settings: Settings, tokenizer: str | None = None) -> None:
        self.source = _source(target, settings)
        self._model = target.model or target.family
        self._tokenizer_path = self.source.tokenizer_path if tokenizer is None else tokenizer
        if self._tokenizer_path is not None:
            _ = self.tokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self._tokenizer_path is None:
            return self._model and self._model.tokenizer
        from presk.io.tokenizer import Tokenizer

        return Tokenizer.from_file(self._tokenizer_path)

    def encode(self, text: str, chat: bool = False) -> list[int]:
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise UsageError(f"the prompt is over the limit of {MAX_PROMPT_CHARACTERS} characters")
        if not text:
            raise error("E7001", "the prompt is empty")
        if chat:
            return self.encode_chat([{"role": "user", "content": text}])
        return self._encoded(text)

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        self._require_tokenizer("a prompt of text")
        if self._model is None:
            raise UsageError(f"{self.source.name} has no chat template; only a model has one")
        return self._encoded(self._model.chat_prompt(messages), marked=True)

    def _encoded(self, text: str, marked: bool = False) -> list[int]:
        tokenizer, limit = self._require_tokenizer("a prompt of text"), self.source.limit
        if limit is not None and tokenizer.is_far_over(text, limit):
            message = f"the prompt has over {2 * limit} tokens, but the context holds {limit}"
            raise PastContextError(error("E7001", message).diagnostics)
        return tokenizer.encode(text, marked)

    @property
    def end_tokens(self) -> Collection[int]:
        return self._model.end_tokens if self._model else ()

    def check(self, prompt: list[int], stopping: Stopping) -> None:
        """Refuses what can be refused before compiling. A model's limit is known already."""
        check_tokens(prompt, self.source.vocab)
        if stopping.texts:
            self._require_tokenizer("a stop text")
        _check_length(len(prompt), stopping.tokens, self.source.limit)

    def generate(self, prompt: list[int], sampling: Sampling, stopping: Stopping) -> Generation:
        source = self.source
        self.check(prompt, stopping)
        ends = self.end_tokens if stopping.at_end_token else ()
        tokens = source.start(prompt, sampling)
        _check_length(len(prompt), stopping.tokens, source.limit)
        count = stopping.tokens
        if count is None and source.limit is not None:
            count = max(source.limit - len(prompt), 1)
            count = min(count, DEFAULT_TOKENS) if self.tokenizer is None else count
        elif count is None and (self.tokenizer is None or not ends):
            count = DEFAULT_TOKENS
        source.expect(None if count is None else len(prompt) + count - 1)
        return Generation(prompt, islice(tokens, count), ends, stopping.texts, self.tokenizer)

    def _require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise UsageError(f"{purpose} needs a tokenizer, and {self.source.name} has none")
        return self.tokenizer


def check_tokens(tokens: Sequence[int], vocab: int) -> None:
    if not tokens:
        raise error("E7001", "the prompt is empty")
    if min(tokens) < 0 or max(tokens) >= vocab:
        place, token = next((n, t) for n, t in enumerate(tokens) if not 0 <= t < vocab)
        message = f"the token {token} at position {place} is out of range: ids are 0 to {vocab - 1}"
        raise error("E7001", message)


def _check_length(prompt: int, tokens: int | None, limit: int | None) -> None:
    if limit is None:
        return
    if prompt > limit:
        raise error("E7001", f"the prompt has {prompt} tokens, but the context holds {limit}")
    # The last token generated is never fed.
    if tokens is not None and tokens > (room := limit - prompt + 1):
        message = f"a prompt of {prompt} tokens and {tokens} more pass the context of {limit}"
        raise error("E7001", message, help=f"ask for at most {room}")


def serves_logits(target: Target) -> bool:
    """Whether tokens are drawn from the entry's logits, not by an `inference serve` block."""
    return target.entry is not None and not has_serve_block(target)


def as_served(target: Target, entry: str | None = None) -> Target:
    """A changed copy of a model's source is served by its logits on a file of weights too."""
    if target.entry or target.weights_file is None or not os.path.isfile(target.path):
        return target
    has_entry = entry or re.search(rf"(?m)^fn\s+{FORWARD}\b", target.source())
    return replace(target, entry=FORWARD) if has_entry and not has_serve_block(target) else target


def has_serve_block(target: Target) -> bool:
    return re.search(r"(?m)^\s*inference\s+serve\b", target.source()) is not None


def _source(target: Target, settings: Settings) -> Source:
    if target.family is not None and target.family.architecture.is_encoder:
        name = target.family.name
        raise UsageError(
            f"{name} is an encoder, and generates no text; for embeddings use"
            f' presk run {name} --text "…"'
        )
    if target.family is not None and target.family.architecture.is_vision:
        name = target.family.name
        raise UsageError(
            f"{name} classifies images, and generates no text; use presk run {name} --image FILE"
        )
    if serves_logits(target):
        from presk.serve.logits import LogitsSource

        return LogitsSource(target, settings)
    from presk.serve.program import ProgramSource

    return ProgramSource(target, settings)
