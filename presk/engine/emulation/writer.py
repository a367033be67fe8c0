"""Writes LLVM functions in the engine's arithmetic, on vectors of one beat."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

from llvmlite import ir

from presk.engine import arithmetic as fp
from presk.engine.tables import LANES

Value = Any

I8, I16, I32, I64, F32 = *map(ir.IntType, (8, 16, 32, 64)), ir.FloatType()
BEAT = ir.VectorType(F32, LANES)
_MAGNITUDE = 0x7FFFFFFF


def vector(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


class Writer:
    """One function. Its arguments and its result are `i64`, and so are addresses.

    Operands are taken to be flushed. A NaN may be any, until `canonical` makes it the one.
    """

    def __init__(self, module: Any, name: str, arguments: int, hard: bool) -> None:
        function = ir.Function(module, ir.FunctionType(I64, [I64] * arguments), name)
        self.ir: Any = ir.IRBuilder(function.append_basic_block())
        self.arguments, self._module, self._hard = function.args, module, hard

    # Integers, memory and control

    def index(self, first: Value, *terms: tuple[Value | int, Value | int]) -> Value:
        """`first` plus some products."""
        for pair in terms:
            factors = (ir.Constant(I64, x) if isinstance(x, int) else x for x in pair)
            first = self.ir.add(first, self.ir.mul(*factors))
        return first

    def load(self, type: Any, address: Value) -> Value:
        return self.ir.load(self.ir.inttoptr(address, ir.PointerType()), align=1, typ=type)

    def store(self, value: Value, address: Value) -> None:
        self.ir.store(value, self.ir.inttoptr(address, ir.PointerType()), align=1)

    def loop(
        self, count: Value, body: Callable[..., Sequence[Value] | None], *initial: Value
    ) -> list[Value]:
        """At least once. `body` maps the counter and the carried values to the next of those."""
        before, inside = self.ir.block, self.ir.append_basic_block()
        self.ir.branch(inside)
        self.ir.position_at_end(inside)
        firsts = [ir.Constant(I64, 0), *initial]
        carried = [self.ir.phi(value.type) for value in firsts]
        results = body(*carried) or []
        nexts = [self.ir.add(carried[0], ir.Constant(I64, 1)), *results]
        for phi, first, following in zip(carried, firsts, nexts, strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(following, self.ir.block)
        after = self.ir.append_basic_block()
        self.ir.cbranch(self.ir.icmp_signed("<", nexts[0], count), inside, after)
        self.ir.position_at_end(after)
        return list(results)

    def call(self, name: str, result: Any, *operands: Value) -> Value:
        type = ir.FunctionType(result, [operand.type for operand in operands])
        function = self._module.globals.get(name) or ir.Function(self._module, type, name)
        return self.ir.call(function, operands)

    # Lanes

    def lanes(self, x: Value, picks: Sequence[int], y: Value = None) -> Value:
        mask = ir.Constant(vector(I32, len(picks)), list(picks))
        return self.ir.shuffle_vector(x, x if y is None else y, mask)

    def splat(self, x: Value, count: int = LANES) -> Value:
        one = self.ir.insert_element(ir.Constant(vector(x.type, 1), None), x, ir.Constant(I32, 0))
        return self.lanes(one, [0] * count)

    def like(self, x: Value, number: float) -> Value:
        return ir.Constant(x.type, [number] * x.type.count)

    def kept(self, x: Value, beat: Value, count: Value, other: Value = None) -> Value:
        """With `other`, or zeros, in the lanes of this beat that lie past `count` values."""
        left = self.splat(self.ir.trunc(self.index(count, (beat, -LANES)), I32))
        inside = self.ir.icmp_signed("<", ir.Constant(vector(I32), list(range(LANES))), left)
        return self.ir.select(inside, x, ir.Constant(x.type, None) if other is None else other)

    def folded(self, x: Value, join: Callable[[Value, Value], Value]) -> Value:
        """Neighbours are joined until every lane has the result."""
        for distance in (1, 2, 4, 8):
            x = join(x, self.lanes(x, [lane ^ distance for lane in range(LANES)]))
        return x

    def bits(self, x: Value) -> Value:
        return self.ir.bitcast(x, vector(I32))

    def floats(self, bits: Value) -> Value:
        return self.ir.bitcast(bits, BEAT)

    def magnitude(self, x: Value) -> Value:
        """As bits."""
        return self.ir.and_(bits := self.bits(x), self.like(bits, _MAGNITUDE))

    # Arithmetic

    def read(self, address: Value) -> Value:
        return self.flush(self.load(BEAT, address))

    def flush(self, x: Value) -> Value:
        return self._zero_below(x, x, 1 << 23)

    def _zero_below(self, x: Value, measure: Value, least: int) -> Value:
        size = self.magnitude(measure)
        lost = self.ir.icmp_signed("<", size, self.like(size, least))
        return self.floats(
            self.ir.xor(self.bits(x), self.ir.select(lost, self.magnitude(x), self.like(size, 0)))
        )

    def canonical(self, x: Value) -> Value:
        nan = self.floats(ir.Constant(vector(I32), [fp.NAN] * LANES))
        return self.ir.select(self.ir.fcmp_unordered("uno", x, x), nan, x)

    def add(self, a: Value, b: Value) -> Value:
        return self.flush(self.ir.fadd(a, b))

    def sub(self, a: Value, b: Value) -> Value:
        return self.flush(self.ir.fsub(a, b))

    def mul(self, a: Value, b: Value) -> Value:
        if not self._hard:
            return self.flush(self.ir.fmul(a, b))
        # Twice the product is normal where the two multipliers differ, and so has 24 bits.
        return self._zero_below(self.ir.fmul(a, b), self.ir.fmul(self.ir.fadd(a, a), b), 2 << 23)

    def div(self, a: Value, b: Value) -> Value:
        return self.flush(self.ir.fdiv(a, b))

    def sqrt(self, a: Value) -> Value:
        return self.call("llvm.sqrt.v16f32", BEAT, a)

    def maximum(self, a: Value, b: Value) -> Value:
        return self.call("llvm.maximum.v16f32", BEAT, a, b)

    def rounded(self, x: Value) -> Value:
        """To the nearest even integer, of a number below 2^22."""
        shift = self.like(x, 3.0 * 2**22)
        return self.ir.fsub(self.ir.fadd(x, shift), shift)

    def exp(self, x: Value) -> Value:
        """Nothing in it needs a flush: a subnormal product is lost in the sum that follows."""
        b = self.ir

        def number(value: SupportsFloat) -> Value:
            return self.like(x, float(value))

        k = self.rounded(b.fmul(x, number(fp.LOG2_E)))
        r = b.fadd(b.fsub(x, b.fmul(k, number(fp.LN2_HIGH))), b.fmul(k, number(fp.LN2_LOW)))
        p = number(fp.EXP_TERMS[0])
        for term in fp.EXP_TERMS[1:]:
            p = b.fadd(b.fmul(p, r), number(term))
        biased = self.bits(b.fadd(k, number(2.0**23 + 127)))
        y = b.fmul(p, self.floats(b.shl(biased, self.like(biased, 23))))
        y = b.select(b.fcmp_ordered("<", x, number(fp.EXP_LEAST)), number(0), y)
        return b.select(b.fcmp_ordered(">", x, number(fp.EXP_MOST)), number(float("inf")), y)
