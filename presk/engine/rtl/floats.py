"""Binary32 as wires: fields, comparisons, conversions, the adder and the multiplier.

Subnormal operands and results are zeros of their sign, and rounding is to nearest even.
"""

from __future__ import annotations

from amaranth import Cat, Const, Module, Mux, Signal, Value, signed

from presk.engine.arithmetic import INFINITY, NAN, SIGN
from presk.engine.rtl.wires import wire
from presk.engine.tables import float_bits

BIAS = 127


def constant(number: float) -> Const:
    return Const(float_bits(number), 32)


def exponent(x: Value) -> Value:
    return x[23:31]


def significand(x: Value) -> Value:
    return Cat(x[:23], 1)


def is_zero(x: Value) -> Value:
    return exponent(x) == 0


def is_special(x: Value) -> Value:
    """An infinity or a NaN."""
    return exponent(x).all()


def is_nan(x: Value) -> Value:
    return x[:31] > INFINITY


def negated(x: Value) -> Value:
    return x ^ SIGN


def flushed(x: Value) -> Value:
    return Mux(is_zero(x), x & SIGN, x)


def rank(x: Value) -> Value:
    """An unsigned key that orders numbers, with the two zeros equal."""
    return Mux(is_zero(x), SIGN, Mux(x[31], ~x, x | SIGN))


def maximum(m: Module, a: Value, b: Value) -> Value:
    """NaN if either is, and +0 is above −0."""
    larger = wire(m, Mux(rank(a) > rank(b), a, b))
    zeros = is_zero(a) & is_zero(b)
    return Mux(is_nan(a) | is_nan(b), NAN, Mux(zeros, a & b & SIGN, flushed(larger)))


def normalized(m: Module, bits: Value) -> tuple[Value, Value]:
    """`bits` shifted up until its top bit is set, and by how much."""
    steps: list[Value] = []
    for power in reversed(range((len(bits) - 1).bit_length())):
        empty = wire(m, bits[-(1 << power) :] == 0)
        bits = wire(m, Mux(empty, Cat(Const(0, 1 << power), bits[: -(1 << power)]), bits))
        steps.insert(0, empty)
    return bits, Cat(*steps)


def packed(
    m: Module, sign: Value, biased: Value, kept: Value, guard: Value, sticky: Value, *, ieee: bool
) -> Value:
    """Rounds the 24 bits `kept`, then flushes.

    With `ieee`, a result just under the normal range is first rounded as a subnormal, which has
    one bit less, and so may reach the least normal number.
    """
    scale = Signal(signed(11))
    m.d.comb += scale.eq(biased)
    total = wire(m, kept[:23] + (guard & (sticky | kept[0])))
    final = wire(m, scale + total[23])
    tiny = Mux((scale == 0) & kept.all(), 1 << 23, 0) if ieee else 0
    magnitude = Mux(final >= 255, INFINITY, Mux(final <= 0, tiny, Cat(total[:23], final[:8])))
    return wire(m, Cat(magnitude[:31], sign))


def add(m: Module, a: Value, b: Value) -> Value:
    swap = wire(m, b[:31] > a[:31])
    large, small = wire(m, Mux(swap, b, a)), wire(m, Mux(swap, a, b))
    gap = wire(m, (exponent(large) - exponent(small))[:8])
    shift = wire(m, Mux(gap > 27, 27, gap)[:5])
    lower = wire(m, Mux(is_zero(small), 0, Cat(Const(0, 3), significand(small))))
    lost = (lower & ~(Const(0x7FFFFFF, 27) << shift)[:27]).any()
    aligned = wire(m, (lower >> shift) | lost)
    upper = Cat(Const(0, 3), significand(large))
    opposed = wire(m, a[31] ^ b[31])
    total = wire(m, Mux(opposed, (upper - aligned)[:28], upper + aligned))
    bits, zeros = normalized(m, total)
    biased = exponent(large) + 1 - zeros
    finite = packed(m, large[31], biased, bits[4:], bits[3], bits[:3].any(), ieee=False)
    invalid = is_nan(large) | (is_special(small) & opposed)
    zero = Cat(Const(0, 31), a[31] & b[31])
    return Mux(
        is_special(large),
        Mux(invalid, NAN, large),
        Mux(is_zero(large) | (total == 0), zero, finite),
    )


def multiply(m: Module, a: Value, b: Value, *, hard: bool) -> Value:
    sign = wire(m, a[31] ^ b[31])
    product = wire(m, significand(a) * significand(b))
    bits = wire(m, Mux(product[47], product, Cat(0, product[:47])))
    biased = exponent(a) + exponent(b) + product[47] - BIAS
    finite = packed(m, sign, biased, bits[24:], bits[23], bits[:23].any(), ieee=not hard)
    zero = wire(m, is_zero(a) | is_zero(b))
    nan = Cat(Const(NAN, 31), sign if hard else 0)
    return Mux(
        is_special(a) | is_special(b),
        Mux(zero | is_nan(a) | is_nan(b), nan, Cat(Const(INFINITY, 31), sign)),
        Mux(zero, Cat(Const(0, 31), sign), finite),
    )


def from_integer(m: Module, number: Value) -> Value:
    """The nearest binary32 to a signed integer of 25 bits or more."""
    bits, zeros = normalized(m, wire(m, abs(number)))
    biased = BIAS + len(bits) - 1 - zeros
    result = packed(m, number[-1], biased, bits[-24:], bits[-25], bits[:-25].any(), ieee=False)
    return Mux(number == 0, 0, result)


def shifted_to_nearest(m: Module, bits: Value, shift: Value) -> Value:
    """`bits / 2**shift`, rounded to nearest even, for a `shift` of at least 1."""
    width = len(bits)
    less = wire(m, (Mux(shift > width, width + 1, shift) - 1)[: width.bit_length()])
    doubled = wire(m, bits >> less)
    sticky = (bits & ~(Const(-1, width) << less)[:width]).any()
    return wire(m, doubled[1:] + (doubled[0] & (sticky | doubled[1])))


def from_half(m: Module, half: Value) -> Value:
    """Widens exactly: a subnormal `f16` is a normal binary32."""
    scale, fraction = half[10:15], half[:10]
    bits, zeros = normalized(m, fraction)
    small = Mux(fraction == 0, 0, Cat(Const(0, 14), bits[:9], (BIAS - 15 - zeros)[:8]))
    normal = Cat(Const(0, 13), fraction, (scale + BIAS - 15)[:8])
    magnitude = Mux(scale == 0, small, Mux(scale.all(), INFINITY, normal))
    return Mux(scale.all() & fraction.any(), NAN, Cat(magnitude[:31], half[15]))


def to_half(m: Module, x: Value) -> Value:
    least = BIAS - 14
    small = wire(m, exponent(x) < least)
    shift = wire(m, Mux(small, (least + 13 - exponent(x))[:8], 13))
    units = shifted_to_nearest(m, significand(x), shift)
    # The leading bit of `units` carries into the exponent.
    total = wire(m, Cat(Const(0, 10), Mux(small, 0, (exponent(x) - least)[:8])) + units[:12])
    magnitude = Mux(total >= 0x7C00, 0x7C00, total)
    return Mux(is_nan(x), 0x7E00, Cat(magnitude[:15], x[31]))
