"""The six bytes that describe the float in which a file stores its reals."""

from __future__ import annotations

import struct

from presk.numerics.formats import OVERFLOWS, SPECIALS, Float

DESCRIPTOR = struct.Struct("<BhhB")


def from_descriptor(descriptor: bytes) -> Float:
    """Raises a `ValueError` that says why the six bytes describe no format."""
    precision, emin, emax, flags = DESCRIPTOR.unpack(descriptor)
    specials, overflow = flags >> 1 & 3, flags >> 3 & 3
    if specials == 3 or overflow == 3 or flags >> 6:
        raise ValueError(f"its flags {flags:#04x} have no meaning")
    subnormals, plus_zero = bool(flags & 1), bool(flags & 32)
    return Float(
        precision, emin, emax, subnormals, SPECIALS[specials], OVERFLOWS[overflow], plus_zero
    ).checked()


def descriptor(format: Float) -> bytes:
    flags = format.subnormals | SPECIALS.index(format.specials) << 1
    flags |= OVERFLOWS.index(format.overflow) << 3 | format.underflows_to_plus_zero << 5
    return DESCRIPTOR.pack(format.precision, format.emin, format.emax, flags)
