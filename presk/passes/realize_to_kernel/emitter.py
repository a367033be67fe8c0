"""Builds Kernel ops. A pure op is made once, in the outermost loop that has its operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction

from xdsl.ir import Block, Operation, SSAValue

from presk.dialects.kernel.instructions import (
    INDEX,
    POINTER,
    ArithOp,
    ConstantOp,
    Instruction,
    OffsetOp,
    ShuffleOp,
)
from presk.dialects.kernel.program import ForOp, YieldOp
from presk.dialects.kernel.types import Immediates, Value, type_of, value_type
from presk.numerics.machine import Number
from presk.numerics.rounding import folded, nearest
from presk.passes.realize_to_kernel.integers import Int
from presk.support.dims import Dim

Body = Callable[..., Sequence[Number] | None]
"""Of a loop's counter and its carried values; gives the next ones."""


def lanes_of(number: Number) -> int:
    return type_of(number.handle).lanes


class Emitter:
    """A `Machine` that records. Scalars beside vectors are repeated in every lane."""

    def __init__(self, block: Block, dim: Callable[[str], SSAValue]) -> None:
        self._scopes: list[tuple[Block, dict[Hashable, SSAValue]]] = [(block, {})]
        self._dim = dim
        self._ranks: dict[SSAValue, tuple[int, int]] = {}
        self._dims: dict[SSAValue, int] = {}
        """In the order in which they were first asked for."""
        self._constants: dict[SSAValue, float] = {}
        self._floor = self._epoch = 0

    # Placing ops

    def rank(self, value: SSAValue) -> tuple[int, int]:
        """Its loop depth, then its age. What came from elsewhere is outside all loops."""
        return self._ranks.get(value) or self._ranks.setdefault(value, (0, len(self._ranks)))

    def pure(
        self,
        kind: type[Instruction],
        immediates: Immediates,
        inputs: Sequence[SSAValue],
        result: Value,
        reads: bool = False,
    ) -> SSAValue:
        """An op that `reads` memory stays inside the innermost `fence`."""
        depth = max([self._floor * reads, *(self.rank(value)[0] for value in inputs)])
        block, known = self._scopes[depth]
        key = (kind, immediates, tuple(inputs), result, self._epoch * reads)
        if (made := known.get(key)) is None:
            block.add_op(op := kind.make(immediates, inputs, result))
            (made,) = op.results
            known[key], self._ranks[made] = made, (depth, len(self._ranks))
        return made

    def effect(self, op: Operation) -> None:
        self._scopes[-1][0].add_op(op)
        self._adopt(op.results)

    def _adopt(self, values: Sequence[SSAValue]) -> None:
        for value in values:
            self._ranks[value] = len(self._scopes) - 1, len(self._ranks)

    @contextmanager
    def fence(self) -> Iterator[None]:
        """Loads inside see every store before, and are not moved out."""
        floor = self._floor
        self._floor, self._epoch = len(self._scopes) - 1, self._epoch + 1
        yield
        self._floor, self._epoch = floor, self._epoch + 1

    def loop(self, count: Int, body: Body, carried: Sequence[Number] = ()) -> Sequence[Number]:
        if (known := count.constant) is not None and known <= 1:
            return (body(Int.of(0), *carried) or ()) if known == 1 else carried
        limit = self.index(count)
        block = Block(arg_types=[value_type(*INDEX), *(each.handle.type for each in carried)])
        self._scopes.append((block, {}))
        self._adopt(block.args)
        following = body(Int.of(block.args[0]), *map(self.number, block.args[1:])) or ()
        block.add_op(YieldOp.create(operands=[each.handle for each in following]))
        self._scopes.pop()
        self.effect(op := ForOp.make(limit, [each.handle for each in carried], block))
        return [self.number(result) for result in op.results]

    def when(
        self,
        count: Int,
        body: Callable[..., Sequence[Number] | None],
        carried: Sequence[Number] = (),
    ) -> Sequence[Number]:
        """Runs `body`, of the carried values, if `count` is positive."""

        def fenced(_: Int, *values: Number) -> Sequence[Number] | None:
            with self.fence():
                return body(*values)

        return self.loop(self.least(count, 1), fenced, carried)

    def repeat(
        self, times: int, step: Callable[..., Sequence[Number]], state: Sequence[Number]
    ) -> Sequence[Number]:
        """A loop that is placed as a pure op is."""
        state = [self.spread(each, max(map(lanes_of, state))) for each in state]
        scopes = self._scopes
        self._scopes = scopes[: 1 + max(self.rank(each.handle)[0] for each in state)]
        state = self.loop(Int.of(times), lambda _, *values: step(*values), state)
        self._scopes = scopes
        return state

    # Numbers

    def number(self, value: SSAValue) -> Number:
        return Number(self, value, type_of(value).format)

    def constant(self, value: float | int | Fraction, format: str, lanes: int = 1) -> SSAValue:
        if format[0] == "f":
            number = nearest(value, format)
        else:
            half = 1 << (int(format[1:]) - 1)
            number = int(value) & 1 if format == "i1" else (int(value) + half) % (2 * half) - half
        immediate = repr(number) if isinstance(number, float) else number
        made = self.pure(ConstantOp, (immediate,), (), Value(format, lanes))
        self._constants[made] = number
        return made

    def literal(self, value: float | int | Fraction, format: str, lanes: int = 1) -> Number:
        return Number(self, self.constant(value, format, lanes), format)

    def known(self, number: Number) -> float | None:
        return self._constants.get(number.handle)

    def counting(self, lanes: int, format: str, step: int = 1) -> Number:
        """0, `step`, 2·`step`, … along the lanes."""
        numbers = tuple(step * lane for lane in range(lanes))
        return self.number(self.pure(ConstantOp, numbers, (), Value(format, lanes)))

    def instruction(self, name: str, format: str, *operands: SSAValue) -> SSAValue:
        lanes = max(type_of(operand).lanes for operand in operands)
        known = [self._constants.get(operand) for operand in operands]
        if format[0] == "f" and (value := folded(name, known)) is not None:
            return self.constant(value, format, lanes)
        if name == "div" and format[0] == "f" and _has_exact_reciprocal(divisor := known[1]):
            name, operands = "mul", (operands[0], self.constant(1 / (divisor or 1), format))
        inputs = [self._spread(operand, lanes) for operand in operands]
        return self.pure(ArithOp, (name,), inputs, Value(format, lanes))

    def _spread(self, value: SSAValue, lanes: int) -> SSAValue:
        format, own = type_of(value)
        if own == lanes:
            return value
        if value in self._constants:
            return self.constant(self._constants[value], format, lanes)
        return self.pure(ShuffleOp, (0,) * lanes, [value], Value(format, lanes))

    def spread(self, number: Number, lanes: int) -> Number:
        return self.number(self._spread(number.handle, lanes))

    def shuffle(self, lanes: Sequence[int], *vectors: Number) -> Number:
        inputs, result = [each.handle for each in vectors], Value(vectors[0].format, len(lanes))
        return self.number(self.pure(ShuffleOp, tuple(lanes), inputs, result))

    def halved(
        self, vector: Number, combine: Callable[[Number, Number], Number], lanes: int = 1
    ) -> Number:
        """Combines its low half with its high half, until `lanes` are left."""
        while (half := lanes_of(vector) // 2) >= lanes:
            vector = combine(*(self.shuffle(range(n, n + half), vector) for n in (0, half)))
        return vector

    def reinterpret(self, vector: Number, format: str, lanes: int) -> Number:
        return self.number(self.pure(ArithOp, ("bitcast",), [vector.handle], Value(format, lanes)))

    # Integers

    def _parts(self, integer: Int) -> list[SSAValue]:
        """Its terms but the constant one, those of outer loops first."""
        parts = []
        for monomial, coefficient in integer.terms.items():
            if monomial:
                # A monomial is sorted by addresses, which must not decide what is older.
                in_order = sorted(monomial, key=lambda value: self._dims.get(value, -1))
                *factors, last = sorted(in_order, key=self.rank)
                factors = [self.constant(coefficient, "i64")] * (coefficient != 1) + factors
                parts.append(self._combined("mul", [*factors, last]))
        return sorted(parts, key=self.rank)

    def _combined(self, name: str, values: Sequence[SSAValue]) -> SSAValue:
        total = values[0]
        for value in values[1:]:
            total = self.pure(ArithOp, (name,), [total, value], INDEX)
        return total

    def index(self, integer: Int) -> SSAValue:
        parts = self._parts(integer)
        if integer.offset or not parts:
            parts.append(self.constant(integer.offset, "i64"))
        return self._combined("add", parts)

    def numeric(self, integer: Int, format: str = "i64") -> Number:
        if (known := integer.constant) is not None:
            return self.literal(known, format)
        return self.number(self.index(integer)).convert(format)

    def integer(self, number: Number) -> Int:
        if number.handle in self._constants:
            return Int.of(int(self._constants[number.handle]))
        return Int.of(number.convert("i64").handle)

    def address(self, pointer: SSAValue, offset: Int) -> tuple[SSAValue, int]:
        """A pointer and a displacement that add up to `pointer` plus `offset` bytes."""
        for part in self._parts(offset):
            pointer = self.pure(OffsetOp, (), [pointer, part], POINTER)
        return pointer, offset.offset

    def moved(self, pointer: SSAValue, offset: Int) -> SSAValue:
        return (
            pointer
            if offset == 0
            else self.pure(OffsetOp, (), [pointer, self.index(offset)], POINTER)
        )

    def dim(self, dim: Dim) -> Int:
        if (known := dim.constant) is not None:
            return Int.of(known)
        scale = math.lcm(dim.offset.denominator, *(c.denominator for _, c in dim.terms))
        total = Int.of(int(dim.offset * scale))
        for name, coefficient in dim.terms:
            self._dims.setdefault(value := self._dim(name), len(self._dims))
            total += Int.of(value) * int(coefficient * scale)
        return self.quotient(total, scale)

    def _extreme(self, name: str, first: Int, second: Int) -> Int:
        if (gap := (first - second).constant) is not None:
            return first if (gap <= 0) == (name == "min") else second
        # A common factor stays outside, where alignment checks can see it.
        factor = math.gcd(*first.terms.values(), *second.terms.values())
        operands = (self.index(each.split(factor)[0]) for each in (first, second))
        return Int.of(self.instruction(name, "i64", *operands)) * factor

    def least(self, first: Int, second: Int | int) -> Int:
        return self._extreme("min", first, Int.of(second))

    def most(self, first: Int, second: Int | int) -> Int:
        return self._extreme("max", first, Int.of(second))

    def quotient(self, dividend: Int, divisor: Int | int) -> Int:
        """Rounded down. Unless the divisor is a power of two, the dividend is a natural number."""
        divisor = Int.of(divisor)
        if (known := divisor.constant) is None:
            safe = self.most(divisor, 1)  # it may be computed before a loop that does not run
            return Int.of(self.instruction("div", "i64", self.index(dividend), self.index(safe)))
        whole, rest = dividend.split(known := max(known, 1))
        if rest.constant is not None:
            return whole
        if known & (known - 1):
            return self.integer(self.numeric(dividend).apply("div", known))
        return whole + self.integer(self.numeric(rest).apply("sar", known.bit_length() - 1))

    def covering(self, length: Int, step: int) -> Int:
        """How many steps cover `length`."""
        return self.quotient(length + (step - 1), step)

    def unflatten(self, flat: Int, lengths: Sequence[Int]) -> list[Int]:
        """The row-major indices of a place. The first length is not needed."""
        indices = []
        for length in reversed(lengths[1:]):
            outer = self.quotient(flat, length)
            indices.append(flat - outer * length)
            flat = outer
        return [flat, *reversed(indices)][: len(lengths)]


def _has_exact_reciprocal(divisor: float | None) -> bool:
    fraction, exponent = math.frexp(divisor or 0)
    return fraction == 0.5 and abs(exponent) < 100


def remove_unused(block: Block) -> None:
    for op in reversed(list(block.ops)):
        if isinstance(op, ForOp):
            remove_unused(op.block)
        elif isinstance(op, Instruction) and op.results and op.results[0].first_use is None:
            block.erase_op(op)
