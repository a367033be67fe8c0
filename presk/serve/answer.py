"""One request's answer as it grows: text, log-probabilities, and why it ended."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from presk.serve.sampling import Sampling, highest
from presk.serve.shown_text import ShownText
from presk.serve.source import Chosen

if TYPE_CHECKING:
    from presk.io.tokenizer import Tokenizer


@dataclass(frozen=True)
class Ask:
    prompt: list[int]
    sampling: Sampling
    tokens: int
    end_tokens: Collection[int] = ()
    stop_texts: tuple[str, ...] = ()
    alternatives: int | None = None
    """How many of the likeliest tokens to report beside each; None reports no probabilities."""


class Likelihood(NamedTuple):
    token: int
    logprob: float


class Piece(NamedTuple):
    token: int
    text: str
    """What can be shown once the token has come: whole characters, and no start of a stop text."""
    logprob: float | None
    alternatives: list[Likelihood]
    finish_reason: str | None


class Answer:
    """One thread pushes tokens and another reads `pieces`, which only grows."""

    def __init__(
        self, ask: Ask, tokenizer: Tokenizer | None, wake: Callable[[Answer], None]
    ) -> None:
        self.ask, self._wake = ask, wake
        self._shown = tokenizer and ShownText(tokenizer, ask.prompt, ask.stop_texts)
        self.pieces: list[Piece] = []
        self.reused = 0
        self.failure: Exception | None = None
        self.is_done = self.is_cancelled = False

    def push(self, chosen: Chosen) -> None:
        ask, token, is_first = self.ask, chosen.token, not self.pieces
        is_end, is_last = token in ask.end_tokens, len(self.pieces) + 1 == ask.tokens
        if (shown := self._shown) is None:
            text = "" if is_end else f"{'' if is_first else ' '}{token}"
        else:
            text = "" if is_end else shown.push(token)
            text += shown.finish() if is_end or is_last else ""
        reason = "stop" if is_end or (shown and shown.is_stopped) else "length" if is_last else None
        logprob, alternatives = None, []
        if ask.alternatives is not None:
            assert chosen.scores is not None
            logprob, alternatives = _likelihoods(chosen.scores, token, ask.alternatives)
        self.pieces.append(Piece(token, text, logprob, alternatives, reason))
        self.is_done = reason is not None
        self._wake(self)

    def fail(self, failure: Exception) -> None:
        self.failure, self.is_done = failure, True
        self._wake(self)


def _likelihoods(scores: np.ndarray, token: int, count: int) -> tuple[float, list[Likelihood]]:
    shifted = scores.astype(np.float64) - scores.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    best = highest(scores, min(count, len(scores))).tolist() if count else []
    best.sort(key=lambda each: (logprobs[each], each), reverse=True)
    return float(logprobs[token]), [Likelihood(each, float(logprobs[each])) for each in best]
