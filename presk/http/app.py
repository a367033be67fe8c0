"""The routes, as an ASGI application."""

from __future__ import annotations

import hmac
import logging
import os
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import anyio
import anyio.to_thread
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from presk.http import replies
from presk.http.completions import ChatCompletion, Completion, TextCompletion
from presk.http.fields import Fields, Refusal
from presk.http.replies import Reply, encoded, refusal_of
from presk.http.service import Generator, Service

MOST_BODY_BYTES = 4 << 20
_MODEL = "/v1/models/"
_LOG = logging.getLogger("presk")

Route = Callable[[Request, Reply], Awaitable[None]]


class App:
    def __init__(self, service: Service, key: str | None) -> None:
        self._service, self._key = service, None if key is None else os.fsencode(key)
        self._responses = Counter[tuple[str, int]]()
        # Tokenizing a long text takes much memory, and an encoder's runs take turns anyway.
        self._readers = anyio.CapacityLimiter(2 if isinstance(service, Generator) else 1)
        self._routes: dict[str, tuple[str, Route]] = {
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._metrics),
            "/v1/models": ("GET", self._models),
            _MODEL: ("GET", self._model),
            "/v1/completions": ("POST", partial(self._complete, TextCompletion)),
            "/v1/chat/completions": ("POST", partial(self._complete, ChatCompletion)),
            "/v1/embeddings": ("POST", self._embed),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, reply, path = Request(scope, receive), Reply(send), scope["path"].rstrip("/")
        route = _MODEL if path.startswith(_MODEL) else path if path in self._routes else "other"
        with suppress(ClientDisconnect, TimeoutError):
            try:
                await self._route(route, request)(request, reply)
            except (ClientDisconnect, TimeoutError):
                raise
            except Exception as failure:
                if (refusal := refusal_of(failure)).status == 500 and refusal is not failure:
                    _LOG.error("internal error: %r", failure)
                # Its frames hold the body in a cycle, which Python would collect only much later.
                traceback.clear_frames(failure.__traceback__)
                failure.__traceback__ = failure.__context__ = None
                if reply.status is None:
                    await reply.whole(encoded(refusal.to_json()), refusal.status, refusal.headers)
        # 499 is the usual mark of a client that left.
        self._responses[route, reply.status or 499] += 1

    def _route(self, route: str, request: Request) -> Route:
        if self._key is not None and route != "/health":
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_equal = hmac.compare_digest(given.strip().encode("latin-1"), self._key)
            if scheme.lower() != "bearer" or not is_equal:
                message, headers = "the API key is missing or wrong", {"www-authenticate": "Bearer"}
                raise Refusal(message, status=401, code="invalid_api_key", headers=headers)
        if route not in self._routes:
            message = f"there is no route {request.scope['path'][:200]}"
            raise Refusal(message, status=404, code="unknown_url")
        method, handler = self._routes[route]
        if request.method.replace("HEAD", "GET") != method:
            message = f"{route} takes {method}, not {request.method}"
            raise Refusal(message, status=405, headers={"allow": method})
        return handler

    async def _health(self, request: Request, reply: Reply) -> None:
        await reply.whole(encoded({"status": "ok"}))

    async def _models(self, request: Request, reply: Reply) -> None:
        await reply.whole(encoded({"object": "list", "data": [self._service.entry]}))

    async def _model(self, request: Request, reply: Reply) -> None:
        self._service.require_name(request.scope["path"].removeprefix(_MODEL))
        await reply.whole(encoded(self._service.entry))

    async def _metrics(self, request: Request, reply: Reply) -> None:
        def heading(name: str, meaning: str) -> list[str]:
            kind = "counter" if name.endswith("_total") else "gauge"
            return [f"# HELP presk_{name} {meaning}", f"# TYPE presk_{name} {kind}"]

        lines = heading("responses_total", "Responses, by route and status.")
        for (route, status), count in sorted(self._responses.items()):
            lines.append(f'presk_responses_total{{route="{route}",status="{status}"}} {count}')
        for name, meaning, value in self._service.metrics():
            lines += [*heading(name, meaning), f"presk_{name} {value}"]
        body = "".join(f"{line}\n" for line in lines).encode()
        await reply.whole(
            body, headers={"content-type": "text/plain; version=0.0.4; charset=utf-8"}
        )

    async def _complete(self, kind: type[Completion], request: Request, reply: Reply) -> None:
        service = self._service
        with service.holding(1):
            body = await _body(request)
            completion = await anyio.to_thread.run_sync(
                lambda: service.completion(kind, self._fields(body)), limiter=self._readers
            )
            assert isinstance(service, Generator)
            with service.holding(len(completion.asks) - 1):
                await replies.answer(service, completion, request.receive, reply)

    async def _embed(self, request: Request, reply: Reply) -> None:
        with self._service.holding(1):
            body = await _body(request)
            async with self._readers:
                if await request.is_disconnected():
                    raise ClientDisconnect
                result = await anyio.to_thread.run_sync(
                    lambda: encoded(self._service.embeddings(self._fields(body)))
                )
            await reply.whole(result)

    def _fields(self, body: bytes) -> Fields:
        fields = Fields.parse(body)
        self._service.require_name(fields.text("model"))
        return fields


async def _body(request: Request) -> bytes:
    too_large = Refusal(f"the body is over the limit of {MOST_BODY_BYTES:,} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    with anyio.move_on_after(replies.PATIENCE):
        async for part in request.stream():
            body += part
            if len(body) > MOST_BODY_BYTES:
                raise too_large
        return bytes(body)
    raise Refusal(f"the body took more than {replies.PATIENCE:g} s to arrive", status=408)
