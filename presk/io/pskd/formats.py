"""The binary floating-point formats in which a file may store its reals."""

from __future__ import annotations

import struct
from dataclasses import dataclass

SPECIALS = ("ieee", "nan", "none")
OVERFLOWS = ("inf", "nan", "saturate")

DESCRIPTOR = struct.Struct("<BhhB")


@dataclass(frozen=True)
class Format:
    """`precision` significand bits, the hidden one included, and exponents `emin` to `emax`."""

    precision: int
    emin: int
    emax: int
    subnormals: bool = True
    specials: str = "ieee"
    overflow: str = "inf"
    underflows_to_plus_zero: bool = False

    @property
    def exponent_fields(self) -> int:
        return self.emax - self.emin + 2 + (self.specials == "ieee")

    @property
    def bits(self) -> int:
        return self.precision + self.exponent_fields.bit_length() - 1

    @property
    def width(self) -> int:
        """The bytes of one stored code."""
        return -(-self.bits // 8)

    @staticmethod
    def from_descriptor(descriptor: bytes) -> Format:
        """Raises a `ValueError` that says why the six bytes describe no format."""
        precision, emin, emax, flags = DESCRIPTOR.unpack(descriptor)
        specials, overflow = flags >> 1 & 3, flags >> 3 & 3
        if specials == 3 or overflow == 3 or flags >> 6:
            raise ValueError(f"its flags {flags:#04x} have no meaning")
        found = Format(
            precision, emin, emax, bool(flags & 1), SPECIALS[specials], OVERFLOWS[overflow],
            bool(flags & 32),
        )  # fmt: skip
        if not 2 <= precision <= 53:
            raise ValueError(f"its precision of {precision} bits is not from 2 to 53")
        if not -1022 <= emin <= emax <= 1023:
            raise ValueError(f"its exponents {emin} to {emax} are not within -1022 to 1023")
        if found.exponent_fields.bit_count() != 1:
            raise ValueError(f"its {found.exponent_fields} exponent values are no power of two")
        if specials > overflow:
            raise ValueError(f"it overflows to {found.overflow} but has no code for that")
        return found

    def descriptor(self) -> bytes:
        flags = self.subnormals | SPECIALS.index(self.specials) << 1
        flags |= OVERFLOWS.index(self.overflow) << 3 | self.underflows_to_plus_zero << 5
        return DESCRIPTOR.pack(self.precision, self.emin, self.emax, flags)

    def __str__(self) -> str:
        if name := next((name for name, known in NAMED.items() if known == self), None):
            return name
        usual_overflow = OVERFLOWS[SPECIALS.index(self.specials)]
        extras = (
            ",subnormals=false" * (not self.subnormals)
            + f",specials={self.specials}" * (self.specials != "ieee")
            + f",overflow={self.overflow}" * (self.overflow != usual_overflow)
            + ",underflow=+0" * self.underflows_to_plus_zero
        )
        return f"float(p={self.precision},emin={self.emin},emax={self.emax}{extras})"


F64, F32, BF16 = Format(53, -1022, 1023), Format(24, -126, 127), Format(8, -126, 127)

NAMED = {
    "f64": F64,
    "f32": F32,
    "bf16": BF16,
    "f16": Format(11, -14, 15),
    "e8m15": Format(16, -126, 127),
    "e5m2": Format(3, -14, 15),
    "e4m3fn": Format(4, -6, 8, specials="nan", overflow="nan"),
    "e2m1": Format(2, 0, 2, specials="none", overflow="saturate"),
}
