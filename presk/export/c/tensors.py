"""Tensors as the C runtime knows them: tables of leaves, and the file of packed weights."""

from __future__ import annotations

import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np

from presk.numerics.buffers import SCALES, Buffer
from presk.numerics.formats import GUARDED, Float, parse_format
from presk.numerics.layouts import ROW_MAJOR
from presk.numerics.storage import FLOATS
from presk.runtime.arena import padded
from presk.runtime.artifact import Artifact
from presk.runtime.weights import Weights
from presk.support.dims import Dim
from presk.targets.c.lines import wrapped
from presk.targets.c.names import real, string

PAGE = 4096
_MAGIC, _VERSION = b"PSKW", 1
_SLACK = 16 * PAGE
"""Kernels may read a vector past the last weight."""

Dims = Mapping[str, int]


def at(buffer: Buffer, dims: Dims) -> Buffer:
    """With literal lengths."""
    shape, bound = buffer.lengths(dims), int(buffer.bound.evaluate(dims))
    return replace(buffer, shape=tuple(map(Dim.of, shape)), bound=Dim.of(bound))


@dataclass(frozen=True)
class Leaf:
    """A `presk_leaf`. Its buffers have literal lengths, and its places are C expressions."""

    buffer: Buffer
    place: str
    scales: Buffer | None = None
    scales_place: str = ""
    rounding: Float | None = None
    """Of a parameter, if that is not what its buffer says."""

    def __str__(self) -> str:
        buffer, layout, shape = self.buffer, self.buffer.layout, self.buffer.lengths({})
        storage = (
            "CODES" if self.scales else buffer.format if buffer.kind == "real" else buffer.kind
        )
        shape = (32,) if buffer.kind == "key" else shape
        fields: dict[str, Any] = {"name": string(buffer.name), "storage": f"PSK_{storage.upper()}"}
        fields |= {"place": self.place, "bytes": buffer.size({}), "rank": len(shape)}
        fields["shape"] = _array("int64_t", shape)
        fields["bound"] = 2 if buffer.kind == "mask" else buffer.bound.constant
        if layout != ROW_MAJOR:
            order = _array("int", layout.axes(len(shape)))
            fields |= {"order": order, "blocked": layout.blocked, "panel": layout.panel}
        if self.scales:
            bits, scheme = buffer.values.removeprefix("int").split("/")
            shared = [axis for axis, length in enumerate(self.scales.lengths({})) if length == 1]
            fields |= {"scales_place": self.scales_place, "scales_bytes": self.scales.size({})}
            fields |= {"bits": bits, "is_pow2": int(scheme == "pow2")}
            fields["over"] = max(shared, key=lambda axis: shape[axis] != 1)
        elif buffer.role == "parameter":
            fields["format"] = _format(
                self.rounding or parse_format(buffer.values or buffer.format)
            )
        return f"{{{', '.join(f'.{name} = {value}' for name, value in fields.items() if value)}}}"


def _array(kind: str, numbers: Sequence[int]) -> str:
    return f"(const {kind}[]){{{', '.join(map(str, numbers))}}}" if numbers else ""


def _format(format: object) -> str:
    assert isinstance(format, Float)
    beyond = {"inf": math.inf, "nan": math.nan, "saturate": format.largest}[format.overflow]
    flags = format.subnormals, format.underflows_to_plus_zero, format in GUARDED
    limits = format.largest, beyond, math.inf if format.specials == "ieee" else beyond
    parts = [format.precision, format.emin, *map(int, flags), *map(real, limits)]
    return f"{{{', '.join(map(str, parts))}}}"


def leaf_table(symbol: str, leaves: Sequence[Leaf], header: bytes = b"") -> tuple[str, str]:
    """The definition of an array, and the initializer of a `presk_file` that names it."""
    rows = "".join(f"    {leaf},\n" for leaf in leaves).replace(", .bytes", ",\n     .bytes")
    rows = "".join(f"{wrapped(row)}\n" for row in rows.splitlines())
    array = f"static const presk_leaf {symbol}[] = {{\n{rows}}};\n" * bool(leaves)
    return (
        array,
        f"{{{symbol if leaves else 'NULL'}, {len(leaves)}, {string(header)}, {len(header)}}}",
    )


class PackedFile:
    """Arrays that each start a page. `presk_packed_map` reads it."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._end = PAGE
        self.places: dict[Buffer, int] = {}

    def append(self, array: np.ndarray) -> int:
        self._arrays.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        start, self._end = self._end, self._end + padded(array.nbytes, PAGE)
        return start

    def add(
        self, artifact: Artifact, weights: Weights, dims: Dims, own: Mapping[str, np.ndarray]
    ) -> dict[str, int]:
        """The place of each of the artifact's arguments that is in `own` or else in `weights`."""
        shared = tuple(b for b in artifact.buffers if b.name.removesuffix(SCALES) not in own)
        arrays = weights.packed(replace(artifact, buffers=shared), dims)
        arrays |= Weights(own).packed(replace(artifact, realize="f32"), dims) if own else {}
        for buffer in (b for b in artifact.with_role("input") if b.name in own):
            with np.errstate(over="ignore"):
                arrays[buffer.name] = np.asarray(own[buffer.name], FLOATS[buffer.format])
        places = {}
        for buffer in (b for b in artifact.with_role("parameter", "input") if b.name in arrays):
            if (key := replace(at(buffer, dims), origin=None)) not in self.places:
                self.places[key] = self.append(arrays[buffer.name])
            places[buffer.name] = self.places[key]
        return places

    def finish(self) -> str:
        """The initializer of its `presk_packed`."""
        sums = np.concatenate([np.zeros(1, np.uint64), *map(_page_sums, self._arrays)])
        checksum = int((sums * (2 * np.arange(len(sums), dtype=np.uint64) + np.uint64(1))).sum())
        self._identity = hashlib.sha256(repr(self.places).encode() + sums.tobytes()).digest()
        identity = "".join(f"\\{byte:03o}" for byte in self._identity)
        return f'{{{self._end + _SLACK}, UINT64_C({checksum}),\n    "{identity}"}}'

    def write(self, file: BinaryIO) -> None:
        file.write((_MAGIC + struct.pack("<I", _VERSION) + self._identity).ljust(PAGE, b"\0"))
        for array in self._arrays:
            file.write(array.data)
            file.write(bytes(-len(array) % PAGE))
        file.write(bytes(_SLACK))


def _page_sums(data: np.ndarray) -> np.ndarray:
    whole = len(data) - len(data) % PAGE
    parts = data[:whole], np.pad(data[whole:], (0, -len(data) % PAGE))
    return np.concatenate([part.view("<u8").reshape(-1, PAGE // 8).sum(1) for part in parts])
