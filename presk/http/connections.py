"""uvicorn's server, made to let go of clients that do not read."""

from __future__ import annotations

import asyncio
import socket

import uvicorn

from presk.http import replies


class DroppingServer(uvicorn.Server):
    """Closing a connection waits until its last bytes are read, and so would the server's exit."""

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_unread())
        try:
            await super().serve(sockets)
        finally:
            dropping.cancel()

    async def _drop_unread(self) -> None:
        while True:
            closing = {
                each for each in self.server_state.connections if each.transport.is_closing()
            }
            await asyncio.sleep(replies.PATIENCE)
            for connection in closing & self.server_state.connections:
                connection.transport.abort()
