"""What fixes the bits of one nest: its formats, and the order of its sum."""

from __future__ import annotations

from dataclasses import dataclass

from presk.numerics.formats import F32, F64, Affine, Format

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
BLOCK = 4096
"""And of one block, in a sum of a whole tensor."""


@dataclass(frozen=True)
class Order:
    kind: str = "standard"
    size: int = 0

    def __str__(self) -> str:
        return f"{self.kind} {self.size}" if self.size else self.kind


STANDARD, SEQUENTIAL = Order(), Order("sequential")


def registers(format: Format) -> str:
    """An operation in another format than `f32` is one in `f64`, and then a rounding."""
    return "f32" if format == F32 else "f64"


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
        return registers(self.arith)

    @property
    def is_emulated(self) -> bool:
        """Whether its sum has a format that no CPU adds or multiplies in."""
        return not {self.product, self.accum} <= {None, F32, F64}

    @property
    def is_plain(self) -> bool:
        """Whether every step is in `f32`, or every step in `f64`, and in the standard order."""
        return self == Pipeline.of(self.arith) and not self.is_emulated
