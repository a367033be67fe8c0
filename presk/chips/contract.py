"""What a chip promises about its numbers, beyond the roundings that the realization states."""

from __future__ import annotations

from dataclasses import dataclass

from presk.support.diagnostics import UsageError

LEAST_MAGNITUDE = 2.0**-100
"""A block of activations is scaled as if its largest magnitude were at least this."""
TOP_CODE = 127

_SLACK = 2.0**-21
"""For the roundings of a quantizer's own `f32` arithmetic."""
_FLOATS = {"f32": (24, -126), "f16": (11, -14), "bf16": (8, -126), "e4m3": (4, -6)}
"""The bits of the significand, and the exponent of the least normal number."""


@dataclass(frozen=True)
class Bound:
    """|kept − exact| ≤ `block`·(the block's largest magnitude) + `relative`·|exact| + `absolute`"""

    block: float = 0
    relative: float = 0
    absolute: float = 0

    def at(self, exact: float, largest: float) -> float:
        return self.block * largest + self.relative * abs(exact) + self.absolute

    def __str__(self) -> str:
        terms = ((self.block, "·max"), (self.relative, "·|x|"), (self.absolute, ""))
        return " + ".join(f"{size:.3g}{of}" for size, of in terms if size) or "0"


@dataclass(frozen=True)
class Activations:
    """Integer codes of one or two 8-bit words, with a scale for each block of values.

    The scale is max/127. With `scale_bits` it is rounded up to a significand of that many bits,
    so 1 gives a power of two. Two words divide it by 256.
    """

    words: int = 1
    scale_bits: int | None = None
    block: int = 32

    def __post_init__(self) -> None:
        if (
            self.words not in (1, 2)
            or self.block < 1
            or self.scale_bits not in (None, *range(1, 17))
        ):
            raise UsageError(f"{self!r} needs 1 or 2 words, a block, and 1 to 16 bits of scale")

    @property
    def format(self) -> str:
        return f"int{8 * self.words}/g{self.block}"

    @property
    def bound(self) -> Bound:
        growth = 1 if self.scale_bits is None else 1 + 2.0 ** (1 - self.scale_bits)
        half_step = growth / (2 * TOP_CODE * 256 ** (self.words - 1)) * (1 + _SLACK)
        return Bound(half_step, _SLACK, half_step * LEAST_MAGNITUDE)

    def __str__(self) -> str:
        rounded = f", rounded up to {self.scale_bits} bits" if self.scale_bits else ""
        return f"{self.format}, scaled by max/{TOP_CODE}{rounded}; error ≤ {self.bound}"


@dataclass(frozen=True)
class Kept:
    """How values are held: `exact`, a float, or `int8` rows under one `f16` scale.

    `hadamard` is the length of an orthonormal Hadamard transform that comes before `int8`.
    """

    format: str = "exact"
    hadamard: int = 0

    def __post_init__(self) -> None:
        if self.format not in (formats := ("exact", *_FLOATS, "int8")):
            raise UsageError(f"values cannot be kept as `{self.format}`; use {', '.join(formats)}")
        if self.hadamard and (self.format != "int8" or self.hadamard & (self.hadamard - 1)):
            raise UsageError(
                "a Hadamard transform goes with int8, and its length is a power of two"
            )

    @property
    def bound(self) -> Bound:
        """For values within the format's range."""
        if self.format == "exact":
            return Bound()
        if self.format in _FLOATS:
            bits, least = _FLOATS[self.format]
            return Bound(0, 2.0**-bits, 2.0 ** (least - bits))
        # The scale rounds too: by 2^-11 of itself, or by 2^-25 where it is subnormal.
        spread = max(self.hadamard, 1)
        return Bound(spread * (1 + 2.0**-11) / (2 * TOP_CODE), 0, spread * TOP_CODE * 2.0**-25)

    def __str__(self) -> str:
        turned = f" after a Hadamard transform of {self.hadamard}" if self.hadamard else ""
        return "exact" if self.format == "exact" else f"{self.format}{turned}; error ≤ {self.bound}"


@dataclass(frozen=True)
class Attention:
    """How the operands of attention's two contractions are narrowed."""

    queries: Kept = Kept()
    keys_and_values: Kept = Kept()
    weights: Kept = Kept()

    def __str__(self) -> str:
        return ", ".join(f"{name.replace('_', ' ')} ({kept})" for name, kept in vars(self).items())


@dataclass(frozen=True)
class Contract:
    """What a chip narrows beyond the realization."""

    point: str
    """The name of this setting of the chip's knobs."""
    activations: Activations | None = None
    cache: Kept = Kept()
    state: Kept = Kept()
    attention: Attention | None = None
    fused: Bound = Bound()
    """Between a fused op and its parts run apart."""
    accumulator_bits: int = 64
    """Of the widest integer sum."""

    def fields(self) -> dict[str, str]:
        """Each field in words."""
        words = {
            name: "none" if value is None else str(value) for name, value in vars(self).items()
        }
        same = self.fused == Bound()
        return words | {"fused": "the same bits" if same else f"error ≤ {self.fused}"}
