"""Reading and writing samples. A batch is one array per leaf, with the samples on a first axis."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from presk.io.pskd import codes
from presk.io.pskd.header import Header, header_bytes, width
from presk.io.pskd.types import Leaf, leaves_of
from presk.numerics.formats import F64, Float
from presk.support.diagnostics import error
from presk.support.files import PathName, atomic_file, open_data
from presk.support.memory import require_memory

Batch = list[np.ndarray]

PIECE_BYTES = 1 << 22
"""Whole files are read and written in pieces of about this size."""


def read_samples(
    header: Header, start: int, count: int, leaves: Sequence[Leaf] | None = None
) -> Batch:
    """`count` samples from number `start`. A `params` file needs its program's `leaves`."""
    leaves = leaves_of(header.type) if leaves is None else leaves
    header.check_length(leaves)
    if start + count > header.count:
        message = f"{header.path} has {header.count} samples, so none numbered {start + count - 1}"
        raise error("E9003", message)
    size = header.sample_bytes(leaves)
    pairs = zip(leaves, header.formats(leaves))
    decoding = sum(leaf.size * codes.decoding_bytes(f) for leaf, f in pairs if leaf.kind == "real")
    # A leaf of several samples is copied out from between the others.
    copies = 1 + (count > 1 and len(leaves) > 1)
    require_memory(count * (copies * size + decoding), f"reading {header.path}")
    rows = read_bytes(header, start * size, count * size).reshape(count, size)
    return decode_samples(header, rows, leaves, range(start, start + count))


def decode_samples(
    header: Header, rows: np.ndarray, leaves: Sequence[Leaf], numbers: Sequence[int]
) -> Batch:
    """`rows` are the bytes of the samples that have these `numbers`."""
    batch, at = [], 0
    for leaf, stored_as in zip(leaves, header.formats(leaves)):
        end = at + leaf.size * width(leaf, stored_as)
        data = np.ascontiguousarray(rows[:, at:end])
        if leaf.kind == "real":
            values = np.require(codes.decode(data, stored_as), requirements="A")
        else:
            indices = data.view(f"<u{leaf.index_bytes}")
            values = _checked_indices(indices, leaf, header.path, numbers)
        batch.append(values.reshape(len(rows), *leaf.shape))
        at = end
    return batch


def read_bytes(header: Header, start: int, count: int) -> np.ndarray:
    """`count` bytes of the data, from byte `start`."""
    data = np.empty(count, np.uint8)
    with open_data(header.path) as file:
        file.seek(header.offset + start)
        if file.readinto(data.data) != count:
            raise error("E9003", f"{header.path} became shorter while it was read")
    return data


def read_batches(header: Header, count: int, sample_bytes: int | None = None) -> Iterator[Batch]:
    """The first `count` samples, in pieces. Two files of equal `sample_bytes` are cut alike."""
    size = header.sample_bytes(leaves_of(header.type)) if sample_bytes is None else sample_bytes
    step = max(PIECE_BYTES // max(size, 64), 1)
    for start in range(0, count, step):
        yield read_samples(header, start, min(step, count - start))


def write_samples(
    path: PathName,
    text: str,
    leaves: Sequence[Leaf],
    count: int,
    batches: Iterable[Batch],
    formats: Sequence[Float] | None = None,
) -> None:
    """Writes `count` samples of the type `text`. A value that does not fit is E9004."""
    formats = formats or [F64] * len(leaves)
    formats = [f if leaf.kind == "real" else F64 for leaf, f in zip(leaves, formats)]
    with atomic_file(path) as file:
        file.write(header_bytes(text, count, formats))
        written = 0
        for batch in batches:
            columns = (
                _encoded(values, leaf, stored_as, str(path), written)
                for values, leaf, stored_as in zip(batch, leaves, formats, strict=True)
            )
            # One large sample, such as a model's weights, goes out a leaf at a time.
            for rows in columns if len(batch[0]) == 1 else [np.hstack(list(columns))]:
                file.write(rows.ravel().data)
            written += len(batch[0])
        assert written == count or not leaves


def _encoded(values: np.ndarray, leaf: Leaf, stored_as: Float, path: str, start: int) -> np.ndarray:
    rows = values.reshape(len(values), leaf.size)
    if leaf.kind != "real":
        rows = _checked_indices(rows, leaf, path, range(start, start + len(rows)))
        return np.ascontiguousarray(rows, f"<u{leaf.index_bytes}").view(np.uint8)
    data, lost = codes.encode(rows, stored_as)
    if lost.any():
        sample, at = np.argwhere(lost)[0]
        message = f"{path}, sample {start + sample}: {rows[sample, at]} is no {stored_as} number"
        raise error("E9004", message)
    return data


def _checked_indices(rows: np.ndarray, leaf: Leaf, path: str, numbers: Sequence[int]) -> np.ndarray:
    if rows.size and not 0 <= int(rows.min()) <= int(rows.max()) < leaf.bound:
        sample, at = np.argwhere((rows < 0) | (rows >= leaf.bound))[0]
        message = f"the index {rows[sample, at]} is not from 0 to {leaf.bound - 1}"
        raise error("E9004", f"{path}, sample {numbers[sample]}: {message}")
    return rows
