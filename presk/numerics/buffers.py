"""What compiled code and the runtime both know: the buffers and launches of a host function."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from presk.numerics.grouped import Grouping
from presk.numerics.layouts import ROW_MAJOR, STORAGE_BYTES, Layout
from presk.support.dims import ZERO, Dim
from presk.support.spans import Origin

ROLES = ("parameter", "input", "state", "result", "temporary", "scratch", "check")

SCRATCH_ALIGNMENT = 128
"""Each worker's scratch starts at a multiple of this, so that no two share a cache line."""

KEY_WORDS = 8
MAX_LENGTH = 2**31 - 1
"""Compiled code holds an index in an `i32`."""

SCALES = "$scales"

SUSPECT = "$suspect"
"""The check that fails no run. `kernel-watch` sets it if a result may hold an `inf` or a `nan`."""


@dataclass(frozen=True)
class Buffer:
    """One pointer that the host function takes.

    A `parameter` is packed once into its layout. A `scratch` exists once for each worker. A
    `check` is one byte, set when the run fails with the message `name`: with E7007 if it has
    `values`, the format that overflowed, and else with E7001.

    `kind` is Core's: a mask is stored as `i8`, an index as `i32` below `bound`, a key as its 32
    bytes in a last axis of eight `i32`.
    """

    name: str
    role: str
    kind: str
    format: str
    shape: tuple[Dim, ...]
    layout: Layout = ROW_MAJOR
    bound: Dim = ZERO
    lifetime: tuple[int, ...] = ()
    """The first and last launch that need a temporary or a scratch. Empty: all of them."""
    origin: Origin | None = None
    values: str = ""
    """The format of its reals, where that is not `format` itself: `e4m3fn` kept in `bf16`.

    A parameter is rounded to it on loading. For integer weights it is as `int4/pow2`, both in the
    codes and in the buffer of their scales, whose name ends in `SCALES`. Grouped weights
    have a `Grouping` here, and are one run of bytes, in panels of the layout's width. Quantized
    activations are as `int8/g32`.
    """
    maker: Origin | None = field(default=None, compare=False, repr=False)
    """The op that writes a temporary or a result. Only reports read it, and it is not stored."""

    @property
    def has_groups(self) -> bool:
        """Whether its bytes are groups of integer codes with their scales."""
        return "/g" in self.values

    @property
    def has_nibbles(self) -> bool:
        """Whether it holds two codes in each byte, the even one of its layout in the low half."""
        return self.format == "i8" and self.values.startswith("int4/") and not self.has_groups

    def lengths(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(int(length.evaluate(dims)) for length in self.shape)

    def stored_shape(self, dims: Mapping[str, int]) -> tuple[int, ...]:
        if self.values and (grouping := Grouping.parse(self.values)):
            return (grouping.size(self.lengths(dims), self.layout.panel),)
        shape = self.layout.stored_shape(self.lengths(dims))
        return ((math.prod(shape) + 1) // 2,) if self.has_nibbles else shape

    def size(self, dims: Mapping[str, int]) -> int:
        return math.prod(self.stored_shape(dims)) * STORAGE_BYTES[self.format]


@dataclass(frozen=True)
class Launch:
    """One launch in the host function, for profiles. Amounts are sums of products of lengths."""

    kernel: str
    origins: tuple[Origin, ...]
    work: tuple[tuple[Dim, ...], ...]
    """Floating-point operations in contractions."""
    weight_bytes: tuple[tuple[Dim, ...], ...]
    """Of the packed parameters that contractions read."""


def amount(products: tuple[tuple[Dim, ...], ...], dims: Mapping[str, int]) -> int:
    return sum(int(math.prod(dim.evaluate(dims) for dim in product)) for product in products)
