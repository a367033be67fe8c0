"""Between formats: roundings, and the exact steps between registers and memory."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from presk.dialects.kernel.instructions import RoundOp
from presk.dialects.kernel.types import Value
from presk.numerics.cpus import Cpu
from presk.numerics.formats import F64, Affine, Float, Format, Integer, carrier
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.emitter import Emitter, lanes_of

Live = Sequence[SSAValue]
"""The mask of the lanes that exist, if some do not."""


def round_op(format: Format, operands: Sequence[Number], live: Live, *operation: str) -> Number:
    emit, lanes = operands[0].machine, max(map(lanes_of, operands))
    assert isinstance(emit, Emitter)
    inputs = [*(emit.spread(each, lanes).handle for each in operands), *(live if lanes > 1 else ())]
    result = Value(operands[0].format if isinstance(format, Float) else "i64", lanes)
    return emit.number(emit.pure(RoundOp, (str(format), *operation), inputs, result))


def held(x: Number, format: Format, live: Live) -> Number:
    """The real `x` as the format has it: a float, or else a code in `i64`."""
    if not isinstance(format, Float):
        return round_op(format, [x], live)
    if format == F64 or str(format) == x.format:
        return x.convert(str(format))
    wide = x.convert("f64") if carrier(format) == "f64" else x
    return round_op(format, [wide], live).convert(carrier(format))


def denoted(x: Number, format: Format) -> Number:
    """The real that `held` stands for."""
    if isinstance(format, Affine):
        return (x - format.zero).convert("f64") * format.scale
    return x.convert("f64") * 2.0**-format.fraction if isinstance(format, Integer) else x


def any_lane(truth: Number) -> Number:
    emit, lanes = truth.machine, lanes_of(truth)
    assert isinstance(emit, Emitter)
    if lanes == 1:
        return truth
    bits = max(lanes, 8)
    word = emit.reinterpret(emit.shuffle([n % lanes for n in range(bits)], truth), f"i{bits}", 1)
    return word.equals(0) ^ 1


def widened(stored: Number, format: str, cpu: Cpu) -> Number:
    """A stored real as an `f32` or an `f64`."""
    if format == "bf16":
        return (stored.apply("widen", format="i32") << 16).bitcast("f32")
    if format == "f16" and not cpu.converts_halves:
        return _half_by_bits(stored.bitcast("i16").apply("widen", format="i32"))
    return stored if format == "f64" else stored.convert("f32")


def _half_by_bits(bits: Number) -> Number:
    size = bits & 0x7FFF
    normal = (size << 13) + (size < 0x7C00).select(size.like(112 << 23), 224 << 23)
    subnormal = (size.convert("f32") * 2.0**-24).bitcast("i32")
    return ((size < 0x400).select(subnormal, normal) | (bits & 0x8000) << 16).bitcast("f32")


def narrowed(x: Number, format: str, cpu: Cpu) -> Number:
    """A value that `format` holds, as memory has it. Two bytes may come as their bits."""
    if format not in ("bf16", "f16"):
        return x.convert(format)
    x = x.convert("f32")
    if format == "bf16":
        return (x.bitcast("i32") >> 16).convert("i16")
    return x.convert("f16") if cpu.converts_halves else _half_bits(x)


def _half_bits(x: Number) -> Number:
    bits, is_small = x.bitcast("i32"), abs(x) < 2.0**-14
    size = (bits & 0x7FFFFFFF) >> 13
    normal = size - (size < 255 << 10).select(size.like(112 << 10), 224 << 10)
    subnormal = (is_small.select(abs(x), 0) * 2.0**24).convert("i32")
    return (is_small.select(subnormal, normal) | bits >> 16 & 0x8000).convert("i16")
