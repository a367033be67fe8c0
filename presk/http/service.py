"""What is served: a generator of text or an encoder, and how many requests it takes at once."""

from __future__ import annotations

import base64
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from presk.api.encoder import Encoder
from presk.http.completions import Completion, Json, blaming
from presk.http.fields import Fields, Refusal
from presk.serve.scheduler import Scheduler
from presk.serve.server import Server

MOST_INPUTS = 2048
MOST_INPUT_TOKENS = 300_000

Metric = tuple[str, str, float]
"""A name, its meaning and its value. A name that ends in `_total` is a counter's."""


class Service:
    """Its places are counted on the thread of the event loop alone."""

    summary = ""

    def __init__(self, name: str, certificate: Json | None, places: int) -> None:
        self.name, self.places, self.taken = name, places, 0
        self.entry: Json = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "presk",
            "certificate": certificate,
        }

    @contextmanager
    def holding(self, places: int) -> Iterator[None]:
        if self.taken + places > self.places:
            message = f"the queue is full: the server holds at most {self.places} requests"
            raise Refusal(
                message, status=429, code="rate_limit_exceeded", headers={"retry-after": "1"}
            )
        self.taken += places
        try:
            yield
        finally:
            self.taken -= places

    def require_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"there is no model `{name[:200]}`; this server has `{self.name}`"
            raise Refusal(message, "model", 404, "model_not_found")

    def completion(self, kind: type[Completion], fields: Fields) -> Completion:
        raise Refusal(f"{self.name} is an encoder, and generates no text", "model")

    def embeddings(self, fields: Fields) -> Json:
        raise Refusal(f"{self.name} generates text, and only an encoder has embeddings", "model")

    def metrics(self) -> list[Metric]:
        return [("requests_open", "Requests that hold a place in the server.", self.taken)]

    def close(self) -> None:
        """After the last request."""


class Generator(Service):
    def __init__(
        self, name: str, certificate: Json | None, queue: int, server: Server, scheduler: Scheduler
    ) -> None:
        super().__init__(name, certificate, scheduler.batching.most + queue)
        self.server, self.scheduler = server, scheduler
        _ = server.tokenizer, server.end_tokens  # read now, so that a bad file stops the start
        self.entry["context_length"] = scheduler.context
        self.summary = f", {scheduler.batching.most} at a time, of up to {scheduler.context} tokens"

    def completion(self, kind: type[Completion], fields: Fields) -> Completion:
        completion = kind(fields, self.name, self.server, self.scheduler)
        if (choices := len(completion.asks)) > self.places:
            raise Refusal(f"{choices} choices are more than the server's {self.places} places", "n")
        return completion

    def metrics(self) -> list[Metric]:
        scheduler, (runs, rows) = self.scheduler, self.scheduler.runs_and_rows
        return [
            *super().metrics(),
            ("requests_running", "Requests in the batch.", scheduler.running),
            ("requests_waiting", "Requests in the queue.", scheduler.waiting),
            ("prompt_tokens_total", "Tokens of prompts.", scheduler.prompt_tokens),
            ("reused_tokens_total", "Tokens of prompts that were cached.", scheduler.reused_tokens),
            ("generated_tokens_total", "Tokens generated.", scheduler.generated_tokens),
            ("steps_total", "Runs of the cached step.", runs),
            ("step_rows_total", "Positions that those runs computed.", rows),
        ]

    def close(self) -> None:
        self.scheduler.close()


class Embedder(Service):
    def __init__(
        self, name: str, certificate: Json | None, queue: int, encoder: Encoder, entry: str | None
    ) -> None:
        super().__init__(name, certificate, queue + 1)
        self._encoder, self._entry, self._tokens = encoder, entry, 0
        self._width = encoder.embed_rows(encoder.tokenize(["a"]), entry).shape[1]

    def embeddings(self, fields: Fields) -> Json:
        inputs = fields.inputs("input", MOST_INPUTS)
        if (encoding := fields.text("encoding_format")) not in (None, "float", "base64"):
            fields.refuse("encoding_format", 'must be "float" or "base64"')
        if fields.take("dimensions") not in (None, self._width):
            fields.refuse("dimensions", f"is not supported, except as {self._width}")
        fields.finish()
        with blaming("input"):
            rows = [self._row(number, each) for number, each in enumerate(inputs)]
            if (tokens := sum(map(len, rows))) > MOST_INPUT_TOKENS:
                fields.refuse("input", f"has {tokens} tokens, and the limit is {MOST_INPUT_TOKENS}")
            vectors = self._encoder.embed_rows(rows, self._entry).astype("<f4")
        self._tokens += tokens
        data: list[Any] = vectors.tolist()
        if encoding == "base64":
            data = [base64.b64encode(vector.tobytes()).decode() for vector in vectors]
        return {
            "object": "list",
            "model": self.name,
            "data": [
                {"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(data)
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    def _row(self, number: int, given: str | list[int]) -> list[int]:
        def refuse_to_cut(_: str) -> NoReturn:
            message = f"input {number} is longer than the model's limit of tokens"
            raise Refusal(message, "input", code="context_length_exceeded")

        if isinstance(given, str):
            return self._encoder.tokenize([given], refuse_to_cut)[0]
        if len(given) > self._encoder.context:
            refuse_to_cut("")
        if not all(0 <= token < 2**31 for token in given):
            raise Refusal(f"input {number} has a token that is out of range", "input")
        return given

    def metrics(self) -> list[Metric]:
        return [*super().metrics(), ("prompt_tokens_total", "Tokens of inputs.", self._tokens)]
