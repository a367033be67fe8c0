"""A `.psk.d` file for people and other programs: described, compared, or as JSON."""

from __future__ import annotations

import json
import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from presk.io.pskd import codes
from presk.io.pskd.header import Header
from presk.io.pskd.samples import PIECE_BYTES, read_batches, read_bytes
from presk.io.pskd.types import Params, leaves_of, nest
from presk.numerics.formats import F64
from presk.support.decimals import shortest
from presk.support.diagnostics import error
from presk.support.files import PathName, atomic_file
from presk.support.memory import require_memory

_MEMORY_PER_ELEMENT = 128


def describe(header: Header, samples: int) -> Iterator[str]:
    """Lines that show the header and the first samples."""
    yield f"type    {header.text}"
    yield f"count   {header.count}"
    yield f"version {header.version}"
    if header.listed is not None:
        names = list(map(str, header.listed))
        if not isinstance(header.type, Params):
            kinds = (leaf.kind for leaf in leaves_of(header.type))
            names = [name if kind == "real" else "idx" for name, kind in zip(names, kinds)]
        yield "leaves  " + ", ".join(f"{len(list(run))} × {name}" for name, run in groupby(names))
    if isinstance(header.type, Params):
        reason = f"the shapes of `{header.type}` are not stored"
        yield f"sample  layout not derivable from the type ({reason}): open it from the program"
        return
    leaves = leaves_of(header.type)
    yield f"sample  {header.sample_bytes(leaves)} bytes, {len(leaves)} leaves"
    for number, sample in enumerate(_samples(header, min(samples, header.count))):
        yield f"[{number}] {_text(sample)}"


def export_json(header: Header, path: PathName) -> None:
    """Writes a sample at a time. JSON has no `inf` or `nan`, so these become strings."""
    leaves_of(header.type)
    with atomic_file(path) as file:
        file.write(f'{{\n  "count": {header.count},\n  "samples": ['.encode())
        for number, sample in enumerate(_samples(header, header.count)):
            text = textwrap.indent(json.dumps(_finite(sample), indent=2), "    ")
            file.write(f"{',' * bool(number)}\n{text}".encode())
        spelled = json.dumps(header.text, ensure_ascii=False)
        file.write(("\n  " * bool(header.count) + f'],\n  "type": {spelled}\n}}\n').encode())


@dataclass(frozen=True)
class Distance:
    """Euclidean norms over `reals` numbers."""

    difference: float
    first: float
    reals: int

    @property
    def relative(self) -> float:
        if self.first == 0:
            return self.difference and self.difference * math.inf
        return self.difference / self.first


def distance(first: Header, second: Header) -> Distance:
    if (first.text, first.count) != (second.text, second.count):
        a, b = (f"{each.path} holds {each.count} × `{each.text}`" for each in (first, second))
        raise error("E9005", f"{a}, but {b}")
    difference = norm = 0.0
    reals = 0
    for a, b in _paired_reals(first, second):
        with np.errstate(all="ignore"):
            difference = math.hypot(difference, _norm(a.astype(np.float64) - b))
            norm, reals = math.hypot(norm, _norm(a.astype(np.float64))), reals + a.size
    return Distance(difference, norm, reals)


def _norm(values: np.ndarray) -> float:
    """Scaled, so that no square overflows or vanishes."""
    largest = float(np.abs(values).max(initial=0))
    if largest == 0 or not math.isfinite(largest):
        return largest
    return largest * math.sqrt(np.square(values / largest).sum())


def _paired_reals(first: Header, second: Header) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if isinstance(first.type, Params):
        (count, a), (other, b) = _flat_reals(first), _flat_reals(second)
        if count != other:
            message = f"{first.path} holds {count} reals, but {second.path} holds {other}"
            raise error("E9005", message)
        yield from zip(a, b)
        return
    leaves = leaves_of(first.type)
    size = 8 * sum(leaf.size for leaf in leaves)
    for batches in zip(*(read_batches(each, each.count, size) for each in (first, second))):
        yield from ((a, b) for leaf, a, b in zip(leaves, *batches) if leaf.kind == "real")


def _flat_reals(header: Header) -> tuple[int, Iterator[np.ndarray]]:
    stored_as, *others = set(header.listed or [F64])
    if others:
        message = f"the leaves of {header.path} have several encodings, and their sizes are known"
        raise error("E9001", f"{message} only to its program")
    count, rest = divmod(header.data_bytes, stored_as.width)
    if rest:
        raise error("E9003", f"{header.path} is cut short: it ends inside a number")
    step = PIECE_BYTES // 8 * stored_as.width
    pieces = (
        read_bytes(header, start, min(step, header.data_bytes - start))
        for start in range(0, header.data_bytes, step)
    )
    return count, (codes.decode(piece[None], stored_as) for piece in pieces)


def _samples(header: Header, count: int) -> Iterator[Any]:
    """Tensors as nested lists, in tuples."""
    leaves = leaves_of(header.type)
    if not leaves:
        yield from (header.type for _ in range(count))
    elif count:
        require_memory(_MEMORY_PER_ELEMENT * sum(leaf.size for leaf in leaves), "showing a sample")
        for batch in read_batches(header, count):
            for values in zip(*(array.tolist() for array in batch)):
                yield nest(header.type, iter(values))


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        items = ", ".join(map(_text, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return shortest(value) if isinstance(value, float) else str(value)


def _finite(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value if math.isfinite(value) else str(value)
