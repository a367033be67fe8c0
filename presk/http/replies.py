"""Sends the answers of one request as they are computed, and stops them if the client leaves."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping, Sequence
from typing import Any

import anyio
from starlette.types import Receive, Send

from presk.http.completions import Completion, message_of
from presk.http.fields import Refusal
from presk.http.service import Generator
from presk.serve.answer import Answer
from presk.support.diagnostics import PreskError

PATIENCE = 60.0
"""The seconds for which a client may leave a reply unread, or a body unsent."""
_SLICE = 1 << 16


def encoded(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def refusal_of(failure: Exception) -> Refusal:
    if isinstance(failure, Refusal):
        return failure
    if isinstance(failure, PreskError):
        return Refusal(message_of(failure), status=422, code="model_failed")
    return Refusal(f"internal error: {type(failure).__name__}", status=500)


class Reply:
    """Raises TimeoutError if the client stops reading."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.status: int | None = None

    async def whole(
        self, body: bytes, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        usual = {"content-type": "application/json", "content-length": str(len(body))}
        await self.start(status, {**usual, **(headers or {})})
        await self.write(body, is_last=True)

    async def start(self, status: int, headers: dict[str, str]) -> None:
        self.status, pairs = status, [(k.encode(), v.encode()) for k, v in headers.items()]
        with anyio.fail_after(PATIENCE):
            await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def write(self, body: bytes, is_last: bool = False) -> None:
        for first in range(0, len(body) or 1, _SLICE):
            more = first + _SLICE < len(body) or not is_last
            part = body[first : first + _SLICE]
            with anyio.fail_after(PATIENCE):
                await self._send({"type": "http.response.body", "body": part, "more_body": more})


async def answer(
    service: Generator, completion: Completion, receive: Receive, reply: Reply
) -> None:
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def wake(each: Answer) -> None:
        if (completion.is_streamed or each.is_done) and not each.is_cancelled:
            loop.call_soon_threadsafe(changed.set)

    async def until_the_client_leaves() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    answers = [Answer(ask, service.server.tokenizer, wake) for ask in completion.asks]
    sending = _stream if completion.is_streamed else _collect
    tasks = [
        asyncio.create_task(sending(completion, answers, changed, reply)),
        asyncio.create_task(until_the_client_leaves()),
    ]
    service.scheduler.submit(answers)
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        service.scheduler.cancel(answers)
        for task in tasks:
            task.cancel()
    for task in done:
        task.result()


def _event(document: Any) -> bytes:
    return b"data: %b\n\n" % encoded(document)


def _raise_failure(answers: Sequence[Answer]) -> None:
    for each in answers:
        if each.failure is not None:
            raise refusal_of(each.failure)


async def _collect(
    completion: Completion, answers: Sequence[Answer], changed: asyncio.Event, reply: Reply
) -> None:
    is_done = False
    while not is_done:
        await changed.wait()
        changed.clear()
        is_done = all(each.is_done for each in answers)
        _raise_failure(answers)
    await reply.whole(await asyncio.to_thread(lambda: encoded(completion.whole(answers))))


async def _stream(
    completion: Completion, answers: Sequence[Answer], changed: asyncio.Event, reply: Reply
) -> None:
    """The status waits for the first token, so that a prompt that fails gets its own."""
    sent, offsets, is_done = [0] * len(answers), [0] * len(answers), False
    while not is_done:
        await changed.wait()
        changed.clear()
        is_done = all(each.is_done for each in answers)
        if reply.status is None:
            _raise_failure(answers)
            await reply.start(
                200, {"content-type": "text/event-stream", "cache-control": "no-cache"}
            )
            for opening in completion.openings():
                await reply.write(_event(opening))
        for index, each in enumerate(answers):
            while sent[index] < len(each.pieces):
                await reply.write(
                    _event(completion.chunk(index, each, sent[index], offsets[index]))
                )
                offsets[index] += len(each.pieces[sent[index]].text)
                sent[index] += 1
        if failed := next((each.failure for each in answers if each.failure), None):
            return await reply.write(_event(refusal_of(failed).to_json()), is_last=True)
    if completion.streams_usage:
        await reply.write(_event(completion.usage_chunk(answers)))
    await reply.write(b"data: [DONE]\n\n", is_last=True)
