"""A compiled entry: machine code, and what the runtime must know to call it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from presk.numerics.layouts import STORAGE_BYTES, Layout
from presk.support.dims import Dim
from presk.support.spans import Origin, Span

WORKERS = "$workers"
"""The dimension that counts threads; scratch memory grows with it."""


@dataclass(frozen=True)
class Buffer:
    """One pointer that the host function takes.

    `role` is `parameter`, `input`, `state`, `result`, `temporary`, or `check` (one byte, set when
    the run fails with the message `name`). `kind` is Core's: a mask is stored as `i8`, an index
    as `i32` below `bound`, a key as its 32 bytes in a last axis of eight `i32`.
    """

    name: str
    role: str
    kind: str
    format: str
    shape: tuple[Dim, ...]
    layout: Layout
    bound: Dim
    lifetime: tuple[int, int] = (0, 0)
    """Of a temporary: its first and last launch."""
    origin: Origin | None = None

    def lengths(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(int(length.evaluate(dims)) for length in self.shape)

    def stored_shape(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        return self.layout.stored_shape(self.lengths(dims))

    def size(self, dims: Mapping[str, int]) -> int:
        return math.prod(self.stored_shape(dims)) * STORAGE_BYTES[self.format]


@dataclass(frozen=True)
class Launch:
    """One launch in the host function, for profiles. `work` is a sum of products of lengths."""

    kernel: str
    origins: tuple[Origin, ...]
    work: tuple[tuple[Dim, ...], ...]
    """Floating-point operations in contractions."""
    weight_bytes: int


@dataclass(frozen=True)
class Artifact:
    code: bytes
    """An object file."""
    entry: str
    dims: tuple[tuple[str, Dim | None], ...]
    """The run-time dimensions, each with its upper bound."""
    buffers: tuple[Buffer, ...]
    launches: tuple[Launch, ...]
    kernels: int
    signature: Any = None
    """The entry's formals and result as the source has them: `Signature.to_json()`."""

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
        fields = {name: _decode(value) for name, value in header.items()}
        return Artifact(**{**fields, "code": code, "signature": signature})


_RECORDS = {record.__name__: record for record in (Buffer, Launch, Layout, Origin, Span)}


def _encode(value: Any) -> Any:
    if isinstance(value, Dim):
        return {"Dim": value.to_json()}
    return {type(value).__name__: [getattr(value, name) for name in value.__dataclass_fields__]}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    ((record, fields),) = value.items()
    return Dim.from_json(fields) if record == "Dim" else _RECORDS[record](*_decode(fields))
