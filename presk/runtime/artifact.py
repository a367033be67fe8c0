"""A compiled entry: machine code, and what the runtime must know to call it."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields
from typing import Any

from presk.numerics.buffers import Buffer, Launch
from presk.numerics.layouts import Layout
from presk.support.dims import Dim
from presk.support.spans import Origin, Span


@dataclass(frozen=True)
class Artifact:
    code: bytes
    """An object file; for the backend `kernel`, Python source."""
    cpu: str
    """The level of CPU that the code needs."""
    entry: str
    dims: tuple[tuple[str, Dim | None], ...]
    """The run-time dimensions, each with its upper bound."""
    buffers: tuple[Buffer, ...]
    launches: tuple[Launch, ...]
    kernels: int
    signature: Any = None
    """The entry's formals and result as the source has them: `Signature.to_json()`."""
    backend: str = "native"
    realize: str = "f32"
    """The realization, if it has a file of `codes`: parameters are then packed from that."""
    launched: tuple[int, ...] = (0, 0)
    """How many launches a run makes, and how many it would make without fusion."""

    def with_role(self, *roles: str) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.role in roles]

    def to_bytes(self) -> bytes:
        header = {**vars(self), "code": None}
        return json.dumps(header, default=_encode).encode() + b"\n" + self.code

    @staticmethod
    def from_bytes(data: bytes) -> Artifact:
        text, _, code = data.partition(b"\n")
        header = json.loads(text)
        signature = header.pop("signature")
        decoded = {name: _decode(value) for name, value in header.items()}
        return Artifact(**{**decoded, "code": code, "signature": signature})


_RECORDS = {record.__name__: record for record in (Buffer, Launch, Layout, Origin, Span)}


def _encode(value: Any) -> Any:
    if isinstance(value, Dim):
        return {"Dim": value.to_json()}
    return {type(value).__name__: [getattr(value, f.name) for f in fields(value) if f.compare]}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    ((record, items),) = value.items()
    return Dim.from_json(items) if record == "Dim" else _RECORDS[record](*_decode(items))
