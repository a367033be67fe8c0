"""What fixes the bits of one nest: its formats, and the order of its sum."""

from __future__ import annotations

from dataclasses import dataclass, replace

from presk.numerics.formats import Affine, Format, carrier

ORDERS = {
    "standard": None,
    "sequential": None,
    "blocked": "width",
    "interleaved": "partials",
    "chunked": "size",
}
"""Each kind, and the key that gives its size."""

CHAIN = 128
"""The terms of one chain, in the standard order."""


@dataclass(frozen=True)
class Order:
    kind: str = "standard"
    size: int = 0

    def __str__(self) -> str:
        return f"{self.kind} {self.size}" if self.size else self.kind


STANDARD, SEQUENTIAL = Order(), Order("sequential")


@dataclass(frozen=True)
class Pipeline:
    storage: Format
    """Holds every value of the result. Memory has them in its `container`."""
    arith: Format
    product: Format | None
    """None if a product is fused with its addition, or if there is none."""
    accum: Format
    order: Order = STANDARD
    codes: tuple[Affine | None, ...] = ()
    """If the factors' codes are multiplied, the format of each; None for integer weights."""

    @staticmethod
    def of(arith: Format) -> Pipeline:
        return Pipeline(arith, arith, None, arith)

    @property
    def carrier(self) -> str:
        """`f32` or `f64`: the registers that it computes in."""
        return carrier(self.arith)

    def stored(self, storage: Format) -> Pipeline:
        return replace(self, storage=storage)
