"""Lays weights out as the machine code wants them, a piece at a time, and keeps them on disk."""

from __future__ import annotations

import json
import math
import mmap
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np

from presk.numerics.buffers import SCALES, Buffer
from presk.numerics.conversions import round_to
from presk.numerics.formats import GUARDED, NAMED, Float, carrier, container, holds, parse_format
from presk.numerics.grouped import Grouping
from presk.numerics.layouts import Layout
from presk.numerics.quantizers import quantize
from presk.numerics.realization import Quantizer, parse_realization
from presk.numerics.storage import FLOATS, convert
from presk.runtime.artifact import Artifact
from presk.runtime.cache import DiskCache, key_of, prefer_huge_pages
from presk.runtime.codes import Coded, fingerprint, with_codes
from presk.runtime.counts import Counts
from presk.runtime.panels import packed_panels
from presk.support.diagnostics import Diagnostic, error
from presk.support.memory import require_memory

Leaf = np.ndarray | Sequence[np.ndarray]
"""A tensor, or the layers of a stack, which need not lie together, in any of `FLOATS`."""

Rounding = Callable[[np.ndarray], np.ndarray]

_DTYPES = {**FLOATS, "i8": np.dtype("i1")}
_PACKING_VERSION = 5
_ALIGNMENT = 4096
_SLACK = 64 << 10
"""Kernels may prefetch and read a vector past the last weight."""
_PIECE_ELEMENTS = 1 << 18


def file_identity(path: str | os.PathLike[str]) -> tuple[str, int, int, int]:
    """Changes whenever the file does, even if its old modification time is put back."""
    stat = os.stat(path)
    return os.path.realpath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class Files(Protocol):
    """Those that the leaves are views of."""

    def require_unchanged(self) -> None: ...

    def release(self) -> None: ...


class Weights:
    """Real tensors by argument name.

    `identity` is whatever fixes their values; with one, what is packed is kept in the disk cache.
    Leaves in `files` are read at their first use, which may be long after they were opened.
    """

    def __init__(
        self, leaves: Mapping[str, Leaf], identity: object = None, files: Files | None = None
    ) -> None:
        self._leaves, self._identity, self._files = leaves, identity, files
        self._packed = WeakValueDictionary[str, np.ndarray]()
        """By layout, for as long as something uses it or it is the latest."""
        self._latest: np.ndarray | None = None
        self._coded: tuple[str, Weights] | None = None

    @property
    def identity(self) -> object:
        return self._identity

    def _to_read(self) -> Mapping[str, Leaf]:
        if self._files is not None:
            self._files.require_unchanged()
        return self._leaves

    def _release(self) -> None:
        if self._files is not None:
            self._files.release()

    @property
    def fingerprint(self) -> str:
        """Unlike `identity` it is the same for a copy. It reads a few numbers of each leaf."""
        return fingerprint(self._to_read().values())

    def uncertified(self, realize: str) -> list[Diagnostic]:
        """A warning, if the certificate of `realize` names other weights."""
        certified = parse_realization(realize).certified_weights
        if certified is None or certified == self.fingerprint:
            return []
        message = "the certificate was measured on other weights, and does not hold for these"
        advice = "solve again, or measure the realization on these with `presk verify`"
        return [Diagnostic("W0007", message, help=advice)]

    def uncached(self) -> Weights:
        """The same weights, of which nothing is kept on disk."""
        return Weights(self._leaves, None, self._files)

    def arrays(self, names: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Each leaf, or each of `names`, as one array of `float32` or `float64`."""
        leaves = self._to_read() if names is None else {name: self.leaf(name) for name in names}
        size = sum(math.prod(shape_of(x)) * _exact_dtype(x).itemsize for x in leaves.values())
        require_memory(size, "widening the weights")
        wide = {name: _whole(leaf, _exact_dtype(leaf)) for name, leaf in leaves.items()}
        return {name: np.require(array, requirements="A") for name, array in wide.items()}

    def leaf(self, name: str) -> Leaf:
        return self._to_read()[name]

    def floats(self, name: str, layer: int | None, part: tuple[Any, ...]) -> np.ndarray:
        """A part of a leaf, or of one layer of it, in `float32`."""
        leaf = self.leaf(name)
        values = convert(np.asarray(leaf if layer is None else leaf[layer])[part], FLOATS["f32"])
        self._release()
        return values

    def size(self, realize: str) -> int:
        """The bytes of the leaves in their `formats`."""
        shapes = self.shapes()
        return sum(math.prod(shapes[n]) * _DTYPES[f].itemsize for n, f in self.formats(realize))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape_of(leaf) for name, leaf in self._leaves.items()}

    def formats(self, realize: str) -> tuple[tuple[str, str], ...]:
        """For each leaf, the narrowest float that holds it once `realize` has rounded it."""
        return self._under(realize)._formats(realize)

    def _under(self, realize: str) -> Weights:
        """With the tensors of a realization's `codes`. Only the last such are kept."""
        realization = parse_realization(realize)
        if realization.codes is None:
            return self
        if (coded := self._coded) is None or coded[0] != realize:
            identity = (
                None if self._identity is None else (self._identity, realization.codes.sha256)
            )
            weights = Weights(with_codes(self._to_read(), realization), identity, self._files)
            self._coded = coded = realize, weights
        return coded[1]

    def _formats(self, realize: str) -> tuple[tuple[str, str], ...]:
        key = key_of("formats", self._identity, list(self._leaves), realize)
        if self._identity is not None and (known := DiskCache().read("facts", key)) is not None:
            return tuple(zip(self._leaves, json.loads(bytes(known))))
        realization = parse_realization(realize)
        formats = [
            self._narrowest(leaf, realization.at_rest(name) or realization.default)
            for name, leaf in self._to_read().items()
        ]
        if self._identity is not None:
            text = json.dumps(formats).encode()
            DiskCache().write("facts", key, len(text), [text])
        return tuple(zip(self._leaves, formats))

    def packed(
        self,
        artifact: Artifact,
        dims: Mapping[str, int] | None = None,
        counts: Counts | None = None,
    ) -> dict[str, np.ndarray]:
        """Those of the artifact's parameters that are here. Equal layouts share one copy.

        For the interpreter of Kernel, `counts` gets the events of rounding them.
        """
        return self._under(artifact.realize)._arrays_for(artifact, dims or {}, counts)

    def _arrays_for(
        self, artifact: Artifact, dims: Mapping[str, int], counts: Counts | None
    ) -> dict[str, np.ndarray]:
        buffers = sorted(artifact.with_role("parameter"), key=lambda buffer: buffer.name)
        buffers = [b for b in buffers if b.name.removesuffix(SCALES) in self._leaves]
        for buffer in (buffer for buffer in buffers if buffer.name in self._leaves):
            if (shape := shape_of(self._leaves[buffer.name])) != buffer.lengths(dims):
                wanted = list(buffer.lengths(dims))
                raise error("E9005", f"`{buffer.name}` has the shape {list(shape)}, not {wanted}")
        if counts is not None and artifact.backend == "kernel":
            deque(self._pieces(buffers, dims, counts), maxlen=0)
        layouts = [(b.name, b.format, b.values, b.lengths(dims), b.layout) for b in buffers]
        key = key_of(_PACKING_VERSION, self._identity, layouts)
        if (packed := self._packed.get(key)) is None:
            self._latest = None
            packed = self._packed[key] = np.frombuffer(self._load(key, buffers, dims), np.uint8)
        self._latest = packed
        arrays, offset = {}, 0
        for buffer in buffers:
            shape, dtype = buffer.stored_shape(dims), _DTYPES[buffer.format]
            arrays[buffer.name] = np.ndarray(shape, dtype, packed, offset)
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

    def _pieces(
        self, buffers: list[Buffer], dims: Mapping[str, int], counts: Counts | None = None
    ) -> Iterator[np.ndarray]:
        """The scales of integer weights follow their codes."""
        named, leaves = {buffer.name: buffer for buffer in buffers}, dict(self._to_read())
        for buffer in buffers:
            if scales := named.get(buffer.name + SCALES):
                integers = _quantized(leaves[buffer.name], buffer.values, scales.lengths(dims))
                leaves[buffer.name], leaves[scales.name] = integers
            rounded = partial(_rounded, buffer, Counts() if counts is None else counts)
            leaf, layout = leaves.pop(buffer.name), buffer.layout
            if how := Grouping.parse(buffer.values):
                pieces = packed_panels(buffer.name, leaf, shape_of(leaf), how, layout.panel)
            else:
                pieces = _pack(leaf, layout, rounded)
            for piece in _paired(pieces) if buffer.has_nibbles else pieces:
                yield piece.reshape(-1).view(np.uint8)
                self._release()
            yield np.zeros(-buffer.size(dims) % _ALIGNMENT, np.uint8)
        yield np.zeros(_SLACK, np.uint8)

    def _narrowest(self, leaf: Leaf, target: Float | Quantizer) -> str:
        if isinstance(target, Quantizer):
            return "i8"
        layers = [leaf] if isinstance(leaf, np.ndarray) else leaf
        return next(
            format
            for format, dtype in FLOATS.items()
            if format == container(target)
            or (holds(target, NAMED[format]) and all(self._holds(dtype, x) for x in layers))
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


def shape_of(leaf: Leaf | Coded) -> tuple[int, ...]:
    return leaf.shape if isinstance(leaf, np.ndarray | Coded) else (len(leaf), *leaf[0].shape)


def _quantized(leaf: Leaf, values: str, scales: tuple[int, ...]) -> tuple[Leaf, Leaf]:
    """`values` is as `int4/pow2`, and `scales` their shape."""
    bits, scheme = values.removeprefix("int").split("/")
    shared = [axis for axis, length in enumerate(scales) if length == 1]
    over = max(shared, key=lambda axis: shape_of(leaf)[axis] != 1)
    if isinstance(leaf, np.ndarray) or over == 0:
        whole = leaf if isinstance(leaf, np.ndarray) else _whole(leaf, _exact_dtype(leaf))
        return quantize(whole, int(bits), scheme, over)
    layers = [quantize(layer, int(bits), scheme, over - 1) for layer in leaf]
    return [codes for codes, _ in layers], [each for _, each in layers]


def _rounded(buffer: Buffer, counts: Counts, array: np.ndarray) -> np.ndarray:
    """A piece of a parameter, as its buffer holds it."""
    dtype = _DTYPES[buffer.format]
    if buffer.format == "i8" or buffer.name.endswith(SCALES):
        return array
    format = parse_format(buffer.values or buffer.format)
    if not any(array.dtype == FLOATS[name] and holds(format, NAMED[name]) for name in FLOATS):
        exact = convert(array, FLOATS["f64"] if carrier(format) == "f64" else _exact_dtype(array))
        array, events = round_to(format, [exact])
        counts.update({event: int(np.count_nonzero(where)) for event, where in events.items()})
        if format in GUARDED and events["infinities"].any():
            raise error("E7007", f"a finite value at `{buffer.name}` overflows {format}")
    return convert(array, dtype)


def _pack(leaf: Leaf, layout: Layout, rounded: Rounding) -> Iterator[np.ndarray]:
    """Contiguous pieces that, end to end, are `leaf` in `layout`."""
    shape = shape_of(leaf)
    if 0 in shape:
        return
    order = layout.axes(len(shape))
    if not isinstance(leaf, np.ndarray):
        if order[0] == 0 and not (layout.panel and layout.blocked == 0):
            inner = Layout(tuple(axis - 1 for axis in order[1:]), layout.blocked - 1, layout.panel)
            for layer in leaf:
                yield from _pack(layer, inner, rounded)
            return
        leaf = _whole(leaf, _exact_dtype(leaf))
    if not shape:
        yield _stored(rounded(leaf), layout)
        return
    outer = order[0]
    unit = layout.panel if layout.panel and layout.blocked == outer else 1
    step = unit * max(1, _PIECE_ELEMENTS * shape[outer] // (math.prod(shape) * unit))
    for start in range(0, shape[outer], step):
        yield _stored(rounded(leaf[(slice(None),) * outer + (slice(start, start + step),)]), layout)


def _paired(pieces: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Codes of four bits, two to a byte. A piece may end within one."""
    left = np.zeros(0, np.uint8)
    for piece in pieces:
        codes = np.concatenate([left, piece.reshape(-1).view(np.uint8) & 15])
        codes, left = np.split(codes, [len(codes) // 2 * 2])
        yield codes[::2] | codes[1::2] << 4
    yield left


def _stored(array: np.ndarray, layout: Layout) -> np.ndarray:
    order = layout.axes(array.ndim)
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


def _exact_dtype(leaf: Leaf) -> np.dtype:
    """`float32` or `float64` for floats."""
    layers = [leaf] if isinstance(leaf, np.ndarray) else leaf
    return np.result_type(*("f4" if each.itemsize == 2 else each.dtype for each in layers))


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
