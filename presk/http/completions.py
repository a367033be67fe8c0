"""The two kinds of completion: what their requests ask, and the JSON of their answers."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from presk.http.fields import Fields, Refusal
from presk.serve.answer import Answer, Ask, Likelihood, Piece
from presk.serve.sampling import Sampling
from presk.serve.scheduler import Scheduler
from presk.serve.server import DEFAULT_TOKENS, PastContextError, Server, check_tokens
from presk.support.decimals import token_ids
from presk.support.diagnostics import PreskError

MOST_CHOICES = 128
MOST_ALTERNATIVES = 20
MOST_STOPS, MOST_STOP_CHARACTERS = 16, 256
_MOST_TOKENS = 2**31 - 1
_CHARACTERS_A_TOKEN = 64
"""A text with more than this for each place in the context is not even tokenized."""
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

Json = dict[str, Any]


def message_of(failure: PreskError) -> str:
    """Without spans, which name the server's files."""
    return "; ".join(each.message for each in failure.diagnostics) or str(failure)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except PreskError as failure:
        code = "context_length_exceeded" if isinstance(failure, PastContextError) else None
        raise Refusal(message_of(failure), param, code=code) from None


class Completion(ABC):
    """One request, which has an `Ask` for each choice."""

    _ID: str
    _OBJECTS: tuple[str, str]
    """Of a whole answer, and of a chunk."""
    _PROMPT: str

    def __init__(self, fields: Fields, model: str, server: Server, scheduler: Scheduler) -> None:
        self._server, self._scheduler = server, scheduler
        self._head = {
            "id": self._ID + uuid.uuid4().hex,
            "created": int(time.time()),
            "model": model,
        }
        self.is_streamed = fields.flag("stream")
        stream = Fields(fields.take("stream_options") or {}, "stream_options")
        self.streams_usage = stream.flag("include_usage")
        stream.finish()
        self._copies = fields.integer("n", 1, MOST_CHOICES) or 1
        sampling, stops = _sampling(fields), _stop_texts(fields)
        if stops and server.tokenizer is None:
            fields.refuse("stop", f"needs a tokenizer, and {model} has none")
        ends = () if fields.flag("ignore_eos") else server.end_tokens
        tokens, alternatives = self._limits(fields)
        given = fields.take(self._PROMPT, required=True)
        fields.finish()
        with blaming(self._PROMPT):
            prompts = self._prompts(given)
            counts = [self._count(prompt, tokens) for prompt in prompts]
        self.asks = [
            Ask(prompt, _nth(sampling, copy), count, ends, stops, alternatives)
            for prompt, count in zip(prompts, counts)
            for copy in range(self._copies)
        ]

    @abstractmethod
    def _limits(self, fields: Fields) -> tuple[int | None, int | None]:
        """The most tokens, and the alternatives to report with each."""

    @abstractmethod
    def _prompts(self, given: Any) -> list[list[int]]: ...

    @abstractmethod
    def _content(self, text: str, is_chunk: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, pieces: Sequence[Piece], offset: int) -> Json: ...

    def _default_tokens(self, room: int) -> int:
        return min(room, DEFAULT_TOKENS)

    def _require_short(self, characters: int) -> None:
        if characters > _CHARACTERS_A_TOKEN * (context := self._scheduler.context):
            message = f"a prompt of {characters} characters passes the context of {context} tokens"
            raise Refusal(message, self._PROMPT, code="context_length_exceeded")

    def _count(self, prompt: list[int], tokens: int | None) -> int:
        check_tokens(prompt, self._server.source.vocab)
        context, shortest = self._scheduler.context, self._scheduler.shortest
        if len(prompt) < shortest:
            raise Refusal(
                f"the prompt has {len(prompt)} tokens, and needs {shortest}", self._PROMPT
            )
        # The last token generated is never fed.
        if (tokens or 1) > (room := context - len(prompt) + 1):
            asked = f"a prompt of {len(prompt)} tokens and {tokens or 1} more"
            message = f"{asked} pass the context of {context}"
            raise Refusal(message, self._PROMPT, code="context_length_exceeded")
        return tokens or self._default_tokens(room)

    def _spelled(self, token: int) -> tuple[str, bytes]:
        tokenizer = self._server.tokenizer
        data = tokenizer.bytes_of(token) if tokenizer else str(token).encode()
        try:
            return data.decode(), data
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data

    def whole(self, answers: Sequence[Answer]) -> Json:
        choices = [self._choice(n, each, each.pieces, False) for n, each in enumerate(answers)]
        usage = self._usage(answers)
        return {**self._head, "object": self._OBJECTS[0], "choices": choices, "usage": usage}

    def openings(self) -> list[Json]:
        """The chunks that come before any token's."""
        return []

    def chunk(self, index: int, answer: Answer, number: int, offset: int) -> Json:
        """Of the answer's piece `number`, whose text starts at `offset`."""
        return self._chunk_of(self._choice(index, answer, [answer.pieces[number]], True, offset))

    def _chunk_of(self, choice: Json) -> Json:
        chunk = {**self._head, "object": self._OBJECTS[1], "choices": [choice]}
        return chunk | ({"usage": None} if self.streams_usage else {})

    def usage_chunk(self, answers: Sequence[Answer]) -> Json:
        usage = self._usage(answers)
        return {**self._head, "object": self._OBJECTS[1], "choices": [], "usage": usage}

    def _choice(
        self,
        index: int,
        answer: Answer,
        pieces: Sequence[Piece],
        is_chunk: bool,
        offset: int = 0,
    ) -> Json:
        return {
            "index": index,
            **self._content("".join(piece.text for piece in pieces), is_chunk),
            "logprobs": None if answer.ask.alternatives is None else self._logprobs(pieces, offset),
            "finish_reason": pieces[-1].finish_reason,
            "token_ids": [piece.token for piece in pieces],
        }

    def _usage(self, answers: Sequence[Answer]) -> Json:
        firsts = answers[:: self._copies]
        prompt = sum(len(each.ask.prompt) for each in firsts)
        generated = sum(len(each.pieces) for each in answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.reused for each in firsts)},
        }


class TextCompletion(Completion):
    _ID, _OBJECTS, _PROMPT = "cmpl-", ("text_completion", "text_completion"), "prompt"

    def _limits(self, fields: Fields) -> tuple[int | None, int | None]:
        if fields.take("best_of") not in (None, 1, self._copies):
            fields.refuse("best_of", "is not supported, except as `n`")
        # `false` is a chat's way to ask for none.
        if (given := fields.take("logprobs")) is False:
            given = None
        alternatives = Fields({"logprobs": given}).integer("logprobs", 0, MOST_ALTERNATIVES)
        return fields.integer("max_tokens", 1, _MOST_TOKENS), alternatives

    def _prompts(self, given: Any) -> list[list[int]]:
        prompts = Fields({"prompt": given}).inputs("prompt", MOST_CHOICES // self._copies)
        return [self._encode(each) if isinstance(each, str) else each for each in prompts]

    def _encode(self, text: str) -> list[int]:
        self._require_short(len(text))
        if self._server.tokenizer is not None:
            return self._server.encode(text)
        try:
            return token_ids(text)
        except ValueError:
            message = 'there is no tokenizer, so a prompt is ids, such as "1 2 3"'
            raise Refusal(message, "prompt") from None

    def _content(self, text: str, is_chunk: bool) -> Json:
        return {"text": text}

    def _logprobs(self, pieces: Sequence[Piece], offset: int) -> Json:
        offsets = []
        for piece in pieces:
            offsets.append(offset)
            offset += len(piece.text)
        return {
            "tokens": [self._spelled(piece.token)[0] for piece in pieces],
            "token_logprobs": [piece.logprob for piece in pieces],
            "top_logprobs": [
                {
                    self._spelled(token)[0]: logprob
                    for token, logprob in (*piece.alternatives, (piece.token, piece.logprob))
                }
                for piece in pieces
            ],
            "text_offset": offsets,
        }


class ChatCompletion(Completion):
    _ID, _OBJECTS, _PROMPT = "chatcmpl-", ("chat.completion", "chat.completion.chunk"), "messages"

    def _limits(self, fields: Fields) -> tuple[int | None, int | None]:
        older = fields.integer("max_tokens", 1, _MOST_TOKENS)
        tokens = fields.integer("max_completion_tokens", 1, _MOST_TOKENS) or older
        alternatives = fields.integer("top_logprobs", 0, MOST_ALTERNATIVES) or 0
        if not (reports := fields.flag("logprobs")) and alternatives:
            fields.refuse("top_logprobs", "needs `logprobs` to be true")
        return tokens, alternatives if reports else None

    def _default_tokens(self, room: int) -> int:
        return max(room - 1, 1)

    def _prompts(self, given: Any) -> list[list[int]]:
        if not isinstance(given, list) or not given:
            raise Refusal("`messages` must be a list of at least one message", "messages")
        messages = [_message(each, f"messages[{n}]") for n, each in enumerate(given)]
        self._require_short(sum(len(each["content"]) + _CHARACTERS_A_TOKEN for each in messages))
        return [self._server.encode_chat(messages)]

    def openings(self) -> list[Json]:
        """OpenAI's client needs the choices to start in order, and reads each start twice."""
        empty = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        empty |= {"finish_reason": None, "token_ids": []}
        return [self._chunk_of({"index": index, **empty}) for index in range(len(self.asks))]

    def _content(self, text: str, is_chunk: bool) -> Json:
        if not is_chunk:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        return {"delta": {"content": text}}

    def _logprobs(self, pieces: Sequence[Piece], offset: int) -> Json:
        def entry(likelihood: Likelihood) -> Json:
            text, data = self._spelled(likelihood.token)
            return {"token": text, "bytes": list(data), "logprob": likelihood.logprob}

        content = [
            entry(Likelihood(piece.token, piece.logprob or 0.0))
            | {"top_logprobs": [entry(each) for each in piece.alternatives]}
            for piece in pieces
        ]
        return {"content": content, "refusal": None}


def _sampling(fields: Fields) -> Sampling:
    temperature, top_p = fields.number("temperature", 0), fields.number("top_p", 0, 1)
    seed = (fields.integer("seed", -(2**63), 2**64 - 1) or 0) % 2**64
    # Other servers take -1 and 0 for no limit.
    top_k = max(fields.integer("top_k", -1, _MOST_TOKENS) or 0, 0) or None
    if top_p == 0:
        top_k = 1
    return Sampling(temperature, seed, top_k, None if top_p in (0, 1) else top_p)


def _nth(sampling: Sampling, copy: int) -> Sampling:
    return replace(sampling, seed=(sampling.seed + copy) % 2**64)


def _stop_texts(fields: Fields) -> tuple[str, ...]:
    given = fields.take("stop")
    texts = given if isinstance(given, list) else [] if given is None else [given]
    fits = all(isinstance(text, str) and len(text) <= MOST_STOP_CHARACTERS for text in texts)
    if not fits or len(texts) > MOST_STOPS:
        limits = f"at most {MOST_STOPS} strings of at most {MOST_STOP_CHARACTERS} characters"
        fields.refuse("stop", f"must be {limits}")
    return tuple(text for text in texts if text)


def _message(given: Any, path: str) -> dict[str, str]:
    fields = Fields(given, path)
    if (role := fields.text("role", required=True)) not in _ROLES:
        fields.refuse("role", f"must be one of {', '.join(_ROLES)}")
    content = fields.take("content", required=True)
    if isinstance(content, list):
        content = "\n".join(_part(each, f"{path}.content[{n}]") for n, each in enumerate(content))
    if not isinstance(content, str):
        fields.refuse("content", "must be a string, or a list of parts")
    name = fields.text("name")
    fields.finish()
    return {"role": _ROLES[role], "content": content} | ({"name": name} if name else {})


def _part(given: Any, path: str) -> str:
    fields = Fields(given, path)
    if fields.text("type", required=True) != "text":
        fields.refuse("type", 'is not supported, except as "text"')
    text = fields.text("text", required=True) or ""
    fields.finish()
    return text
