"""Lays weights out as the machine code wants them, a piece at a time, and keeps them on disk."""

from __future__ import annotations

import json
import math
import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from presk.numerics.buffers import Buffer
from presk.numerics.layouts import Layout
from presk.numerics.storage import FLOATS, convert
from presk.runtime.artifact import Artifact
from presk.runtime.cache import DiskCache, key_of, prefer_huge_pages
from presk.support.diagnostics import error
from presk.support.memory import require_memory

Leaf = np.ndarray | Sequence[np.ndarray]
"""A tensor, or the layers of a stack, which need not lie together, in any of `FLOATS`."""

_PACKING_VERSION = 1
_ALIGNMENT = 4096
_SLACK = 64 << 10
"""Kernels may prefetch and read a vector past the last weight."""
_PIECE_ELEMENTS = 1 << 18


def file_identity(path: str | os.PathLike[str]) -> tuple[str, int, int, int]:
    """Changes whenever the file does, even if its old modification time is put back."""
    stat = os.stat(path)
    return os.path.realpath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class Weights:
    """Real tensors by argument name.

    `identity` is whatever fixes their values; with one, what is packed is kept in the disk cache.
    `release` is called when the leaves have been read, to drop the pages of a mapped file.
    """

    def __init__(
        self,
        leaves: Mapping[str, Leaf],
        identity: object = None,
        release: Callable[[], None] = lambda: None,
    ) -> None:
        self._leaves, self._identity, self._release = leaves, identity, release
        self._packed: dict[str, memoryview] = {}

    def arrays(self) -> dict[str, np.ndarray]:
        """Each leaf as one array of `float32` or `float64`."""
        return {
            name: _whole(leaf, FLOATS["f64" if _width(leaf) == 8 else "f32"])
            for name, leaf in self._leaves.items()
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape_of(leaf) for name, leaf in self._leaves.items()}

    def formats(self, realize: str) -> tuple[tuple[str, str], ...]:
        """For each leaf, the narrowest float that holds it exactly, and at most `realize`."""
        key = key_of("formats", self._identity, list(self._leaves), realize)
        if self._identity is not None and (known := DiskCache().read("facts", key)) is not None:
            return tuple(zip(self._leaves, json.loads(bytes(known))))
        formats = [self._narrowest(leaf, realize) for leaf in self._leaves.values()]
        if self._identity is not None:
            text = json.dumps(formats).encode()
            DiskCache().write("facts", key, len(text), [text])
        return tuple(zip(self._leaves, formats))

    def packed(
        self, artifact: Artifact, dims: Mapping[str, int] | None = None
    ) -> dict[str, np.ndarray]:
        """The artifact's parameters. Artifacts with equal layouts share one copy."""
        dims = dims or {}
        buffers = sorted(artifact.with_role("parameter"), key=lambda buffer: buffer.name)
        for buffer in buffers:
            if (shape := shape_of(self._leaves[buffer.name])) != buffer.lengths(dims):
                wanted = list(buffer.lengths(dims))
                raise error("E9005", f"`{buffer.name}` has the shape {list(shape)}, not {wanted}")
        layouts = [(buffer.name, buffer.format, buffer.layout) for buffer in buffers]
        key = key_of(_PACKING_VERSION, self._identity, layouts)
        if key not in self._packed:
            self._packed[key] = self._load(key, buffers, dims)
        arrays, offset = {}, 0
        for buffer in buffers:
            shape, dtype = buffer.stored_shape(dims), FLOATS[buffer.format]
            arrays[buffer.name] = np.ndarray(shape, dtype, self._packed[key], offset)
            offset += _aligned(buffer.size(dims))
        return arrays

    def _load(self, key: str, buffers: list[Buffer], dims: Mapping[str, int]) -> memoryview:
        size = sum(_aligned(buffer.size(dims)) for buffer in buffers) + _SLACK
        require_memory(size, "holding the weights")
        if self._identity is not None:
            cache = DiskCache()
            contents = cache.read("weights", key)
            if contents is None and cache.write("weights", key, size, self._pieces(buffers, dims)):
                contents = cache.read("weights", key)
            if contents is not None:
                return contents
        private: dict[str, Any] = {"flags": mmap.MAP_PRIVATE} if os.name == "posix" else {}
        memory = mmap.mmap(-1, size, **private)
        prefer_huge_pages(memory)
        for piece in self._pieces(buffers, dims):
            memory.write(piece.data)
        return memoryview(memory)

    def _pieces(self, buffers: list[Buffer], dims: Mapping[str, int]) -> Iterator[np.ndarray]:
        for buffer in buffers:
            for piece in _pack(self._leaves[buffer.name], buffer.layout, FLOATS[buffer.format]):
                yield piece.reshape(-1).view(np.uint8)
                self._release()
            yield np.zeros(-buffer.size(dims) % _ALIGNMENT, np.uint8)
        yield np.zeros(_SLACK, np.uint8)

    def _narrowest(self, leaf: Leaf, realize: str) -> str:
        layers = [leaf] if isinstance(leaf, np.ndarray) else leaf
        return next(
            format
            for format, dtype in FLOATS.items()
            if format == realize or all(self._holds(dtype, layer) for layer in layers)
        )

    def _holds(self, dtype: np.dtype, array: np.ndarray) -> bool:
        if array.dtype == dtype or array.itemsize < dtype.itemsize:
            return True
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        for piece in np.nditer(array, flags, buffersize=_PIECE_ELEMENTS // 8):
            exact = np.array_equal(convert(convert(np.asarray(piece), dtype), array.dtype), piece)
            self._release()
            if not exact:
                return False
        return True


def shape_of(leaf: Leaf) -> tuple[int, ...]:
    return leaf.shape if isinstance(leaf, np.ndarray) else (len(leaf), *leaf[0].shape)


def _pack(leaf: Leaf, layout: Layout, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Contiguous pieces that, end to end, are `leaf` in `layout`."""
    shape = shape_of(leaf)
    if 0 in shape:
        return
    order = layout.axes(len(shape))
    if not isinstance(leaf, np.ndarray):
        if order[0] == 0 and not (layout.panel and layout.blocked == 0):
            inner = Layout(tuple(axis - 1 for axis in order[1:]), layout.blocked - 1, layout.panel)
            for layer in leaf:
                yield from _pack(layer, inner, dtype)
            return
        leaf = _whole(leaf, dtype)
    if not shape:
        yield _stored(leaf, layout, dtype)
        return
    outer = order[0]
    unit = layout.panel if layout.panel and layout.blocked == outer else 1
    step = unit * max(1, _PIECE_ELEMENTS * shape[outer] // (math.prod(shape) * unit))
    for start in range(0, shape[outer], step):
        yield _stored(leaf[(slice(None),) * outer + (slice(start, start + step),)], layout, dtype)


def _stored(array: np.ndarray, layout: Layout, dtype: np.dtype) -> np.ndarray:
    order = layout.axes(array.ndim)
    array = convert(array, dtype)
    if not layout.panel:
        return np.ascontiguousarray(array.transpose(order))
    axis, panel = layout.blocked, layout.panel
    if missing := -array.shape[axis] % panel:
        array = np.pad(array, [(0, missing * (n == axis)) for n in range(array.ndim)])
    panels = array.reshape(*array.shape[:axis], -1, panel, *array.shape[axis + 1 :])
    return np.ascontiguousarray(panels.transpose(*(n + (n > axis) for n in order), axis + 1))


def _whole(leaf: Leaf, dtype: np.dtype) -> np.ndarray:
    if isinstance(leaf, np.ndarray):
        return convert(leaf, dtype)
    return np.stack([convert(layer, dtype) for layer in leaf])


def _width(leaf: Leaf) -> int:
    return leaf.itemsize if isinstance(leaf, np.ndarray) else max(each.itemsize for each in leaf)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
