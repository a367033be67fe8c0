"""The socket, and the server's life on it."""

from __future__ import annotations

import os
import signal
import socket
from typing import TYPE_CHECKING

from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    import uvicorn

    from presk.http.service import Service

MOST_HEADER_BYTES = 64 << 10
_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as failure:
        number = getattr(failure, "errno", None) or 0
        why = os.strerror(number) if number > 0 else "no such address"
        raise UsageError(f"cannot listen on {host}:{port}: {why}") from None
    # Connections inherit it. A token's few bytes must not wait for the last ones to be confirmed.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def server_of(service: Service, key: str | None) -> uvicorn.Server:
    import uvicorn

    from presk.http.app import App
    from presk.http.connections import DroppingServer

    config = uvicorn.Config(
        App(service, key),
        interface="asgi3",
        loop="asyncio",
        # Left to choose, uvicorn would take httptools, which has no limit on headers.
        http="h11",
        h11_max_incomplete_event_size=MOST_HEADER_BYTES,
        lifespan="off",
        ws="none",
        backlog=_BACKLOG,
        log_level="critical",
        access_log=False,
        server_header=False,
    )
    return DroppingServer(config)


def run(service: Service, listener: socket.socket, key: str | None) -> None:
    """Until SIGTERM or SIGINT; then the open requests are finished. A second SIGINT cuts them."""
    server = server_of(service, key)
    # uvicorn raises the signal again when it is done, for the handler that it found.
    stops = (signal.SIGTERM, signal.SIGINT)
    before = [
        signal.signal(each, lambda *_: setattr(server, "should_exit", True)) for each in stops
    ]
    try:
        server.run([listener])
    finally:
        service.close()
        for each, handler in zip(stops, before):
            signal.signal(each, handler)
