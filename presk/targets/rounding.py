"""`kernel.round` in plain instructions, for the formats that machine code runs."""

from __future__ import annotations

from xdsl.ir import SSAValue

from presk.dialects.kernel.instructions import ArithOp, ConstantOp, Instruction, RoundOp
from presk.dialects.kernel.types import Value, type_of
from presk.numerics.cpus import Cpu
from presk.numerics.elementary.floats import ANATOMY
from presk.numerics.formats import BF16, F16, F32, F64, NATIVE, Float
from presk.numerics.machine import Machine, Number
from presk.numerics.realization import not_native


class _Recorder(Machine):
    """A `Machine` whose ops belong to no block."""

    def __init__(self, lanes: int) -> None:
        self.ops: list[Instruction] = []
        self._lanes = lanes

    def _add(self, op: Instruction) -> SSAValue:
        self.ops.append(op)
        return op.results[0]

    def constant(self, value: float | int, format: str) -> SSAValue:
        number = repr(float(value)) if format[0] == "f" else int(value)
        return self._add(ConstantOp.make((number,), (), Value(format, self._lanes)))

    def instruction(self, name: str, format: str, *operands: SSAValue) -> SSAValue:
        return self._add(ArithOp.make((name,), operands, Value(format, self._lanes)))


def expansion(op: RoundOp, operand: SSAValue, cpu: Cpu) -> tuple[list[Instruction], SSAValue]:
    """The instructions that round `operand`, a stand-in for the op's own, and their result."""
    if (format := op.format) not in NATIVE:
        raise not_native(f"a kernel rounds to {format}")
    assert isinstance(format, Float)
    recorder = _Recorder(type_of(operand).lanes)
    x = Number(recorder, operand, type_of(operand).format)
    return recorder.ops, rounded_to(x, format, cpu).convert(x.format).handle


def rounded_to(x: Number, format: Float, cpu: Cpu) -> Number:
    if format in (F32, BF16):
        x = x.convert("f32")
    if format in (F32, F64):
        return x
    if x.format == "f32" and format.emax == F32.emax:
        return _shortened(x, F32.precision - format.precision)
    if x.format == "f32" and format == F16 and cpu.converts_halves:
        return x.convert("f16")
    return _by_addition(x, format)


def _shortened(x: Number, dropped: int) -> Number:
    """With the same exponents, the carry out of the dropped bits does everything."""
    bits = x.bitcast("i32")
    carried = bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1)
    return (x.equals(x).select(carried, bits | 1 << 22) & -(1 << dropped)).bitcast("f32")


def _by_addition(x: Number, format: Float) -> Number:
    """Adding a power of two whose last place is the format's makes the machine round there."""
    anatomy, size = ANATOMY[x.format], abs(x)
    bits = size.bitcast(anatomy.integer)
    power = (bits & -(1 << anatomy.fraction_bits)).bitcast(x.format)
    least, most = 2.0**format.emin, 2.0 ** (format.emax + 1)
    power = (power < least).select(least, (power < most).select(power, most))
    shift = power * 2.0 ** (anatomy.fraction_bits + 1 - format.precision)
    near = size + shift - shift
    near = (near > format.largest).select(float("inf"), near)
    sign = x.bitcast(anatomy.integer) ^ bits
    return (near.bitcast(anatomy.integer) | sign).bitcast(x.format)
