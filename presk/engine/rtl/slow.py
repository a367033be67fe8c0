"""Division, square root and exp: pipelines of one depth, and the unit that runs beats on them."""

from __future__ import annotations

from amaranth import Cat, Const, Module, Mux, Signal, Value

from presk.engine import arithmetic
from presk.engine.arithmetic import INFINITY, NAN
from presk.engine.rtl.cells import Cells
from presk.engine.rtl.floats import (
    BIAS,
    constant,
    exponent,
    flushed,
    is_nan,
    is_special,
    is_zero,
    negated,
    packed,
    rank,
    significand,
)
from presk.engine.rtl.wires import BEAT, delayed, index, wire, words
from presk.engine.tables import LANES, MapFn

DEPTH = 11
"""The cycles from an operand to its result."""
_BITS_A_STAGE = 3
_STAGES = 9
_ROUNDER = 1.5 * 2**23
"""Adding it leaves the nearest integer in the low bits."""


def divide(m: Module, a: Value, b: Value) -> Value:
    remainder, divisor, quotient = Cat(significand(a), 0), significand(b), Cat()
    for bit in range(26):
        if bit % _BITS_A_STAGE == 0:
            remainder, divisor, quotient = (delayed(m, x) for x in (remainder, divisor, quotient))
        less = wire(m, remainder - divisor)
        quotient = Cat(~less[-1], quotient)
        remainder = wire(m, Cat(0, Mux(less[-1], remainder, less)[:24]))
    sign = a[31] ^ b[31]
    invalid = is_nan(a) | is_nan(b) | (is_zero(a) & is_zero(b)) | (is_special(a) & is_special(b))
    infinite = is_special(a) | is_zero(b)
    special = Mux(invalid, NAN, Cat(Mux(infinite, Const(INFINITY, 31), 0), sign))
    is_exception = delayed(m, invalid | infinite | is_zero(a) | is_special(b), _STAGES)
    bits = wire(m, Mux(quotient[25], quotient, Cat(0, quotient[:25])))
    biased = delayed(m, exponent(a) - exponent(b) + BIAS - 1, _STAGES) + quotient[25]
    sticky = bits[0] | remainder.any()
    finite = packed(m, delayed(m, sign, _STAGES), biased, bits[2:], bits[1], sticky, ieee=True)
    return delayed(m, Mux(is_exception, delayed(m, special, _STAGES), finite), DEPTH - _STAGES)


def square_root(m: Module, a: Value) -> Value:
    # Two bits of the radicand enter for each bit of the root; zeros follow these.
    radicand = Mux(exponent(a)[0], Cat(0, significand(a), 0), Cat(0, 0, significand(a)))
    remainder, root = Cat(), Cat()
    for bit in range(25):
        if bit % _BITS_A_STAGE == 0:
            radicand, remainder, root = (delayed(m, x) for x in (radicand, remainder, root))
        longer = Cat(radicand[-2:] if len(radicand) else Const(0, 2), remainder)
        less = wire(m, longer - Cat(1, 0, root))
        radicand, root = radicand[:-2], Cat(~less[-1], root)
        remainder = wire(m, Mux(less[-1], longer, less)[: bit + 2])
    special = Mux(is_zero(a), flushed(a), Mux(is_nan(a) | a[31], NAN, INFINITY))
    is_exception = delayed(m, is_zero(a) | is_special(a) | a[31], _STAGES)
    biased = delayed(m, (exponent(a) + BIAS)[1:], _STAGES)
    finite = packed(m, Const(0, 1), biased, root[1:], root[0], remainder.any(), ieee=False)
    return delayed(m, Mux(is_exception, delayed(m, special, _STAGES), finite), DEPTH - _STAGES)


def exp(m: Module, x: Value, *, cells: Cells) -> Value:
    def times(a: Value, factor: float) -> Value:
        return cells.multiply(m, a, constant(factor))

    rounded = delayed(m, cells.add(m, times(x, float(arithmetic.LOG2_E)), constant(_ROUNDER)))
    k = delayed(m, cells.add(m, rounded, constant(-_ROUNDER)))
    high = cells.add(m, delayed(m, x, 2), negated(times(k, float(arithmetic.LN2_HIGH))))
    r = delayed(m, cells.add(m, delayed(m, high), delayed(m, times(k, float(arithmetic.LN2_LOW)))))
    p, *terms = (constant(float(term)) for term in arithmetic.EXP_TERMS)
    for term in terms:
        p, r = delayed(m, cells.add(m, cells.multiply(m, p, r), term)), delayed(m, r)
    scaled = Cat(p[:23], (exponent(p) + delayed(m, rounded[:8], DEPTH - 2))[:8], 0)
    low = rank(x) < rank(constant(float(arithmetic.EXP_LEAST)))
    high = rank(x) > rank(constant(float(arithmetic.EXP_MOST)))
    nan, zero, infinite = delayed(m, Cat(is_nan(x), low, high), DEPTH - 1)
    return delayed(m, Mux(nan, NAN, Mux(zero, 0, Mux(infinite, INFINITY, scaled))))


def slow_unit(
    m: Module, cells: Cells, fn: Value, valid: Value, a: Value, b: Value
) -> tuple[Value, Value]:
    """Takes a beat at most every `slow` cycles. Returns when a result is ready, and the result."""
    passes = cells.build.slow
    width = BEAT // passes
    left, right, pending = Signal(BEAT), Signal(BEAT), index(passes)
    with m.If(valid):
        m.d.sync += [left.eq(a), right.eq(b), pending.eq(passes)]
    with m.Elif(pending != 0):
        m.d.sync += [left.eq(left[width:]), right.eq(right[width:]), pending.eq(pending - 1)]
    lanes = []
    for x, y in list(zip(words(left), words(right)))[: LANES // passes]:
        power, root = cells.use(m, exp, x, cells=cells), cells.use(m, square_root, x)
        quotient = cells.use(m, divide, x, y)
        lanes.append(Mux(fn == MapFn.EXP, power, Mux(fn == MapFn.SQRT, root, quotient)))
    result = Signal(BEAT)
    m.d.sync += result.eq(Cat(result[width:], *lanes))
    return delayed(m, pending == 1, DEPTH + 1), result
