"""The instructions of Kernel: `%y = kernel.NAME <immediates> %a, %b : TYPE`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import ClassVar, Self

from xdsl.ir import SSAValue
from xdsl.irdl import IRDLOperation, irdl_op_definition, prop_def, var_operand_def, var_result_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from presk.dialects import syntax
from presk.dialects.kernel.types import (
    FLOATS,
    INTEGERS,
    Immediates,
    ImmediatesAttr,
    Value,
    ValueType,
    parse_value,
    type_of,
    value_type,
)
from presk.numerics.formats import Float, Format, Integer, carrier, parse_format

POINTER, INDEX = Value("ptr"), Value("i64")

_attribute = lru_cache(maxsize=4096)(ImmediatesAttr)


class Instruction(IRDLOperation):
    inputs = var_operand_def(ValueType)
    outputs = var_result_def(ValueType)
    immediates = prop_def(ImmediatesAttr)

    SHAPE: ClassVar[str]
    """What a valid use looks like, for the verifier's message."""

    @classmethod
    def make(cls, immediates: Immediates, inputs: Sequence[SSAValue], result: Value | None) -> Self:
        return cls.create(
            operands=inputs,
            result_types=[] if result is None else [value_type(*result)],
            properties={"immediates": _attribute(immediates)},
        )

    def __post_init__(self) -> None:
        """IRDL's looks for defaults, which no instruction has."""

    def accepts(self, given: Immediates, inputs: list[Value], result: Value | None) -> bool:
        raise NotImplementedError

    def verify_(self) -> None:
        inputs, results = list(map(type_of, self.operands)), list(map(type_of, self.results))
        if results[1:] or not self.accepts(self.immediates.data, inputs, next(iter(results), None)):
            raise VerifyException(f"{self.name} takes {self.SHAPE}")

    def print(self, printer: Printer) -> None:
        if self.immediates.data:
            printer.print_string(" ")
            self.immediates.print_parameter(printer)
        syntax.print_operands(printer, self.operands)
        if self.results:
            printer.print_string(f" : {type_of(self.results[0])}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        immediates = () if cls is OffsetOp else ImmediatesAttr.parse_parameter(parser)
        inputs = syntax.parse_operands(parser) if cls is not ConstantOp else []
        result = parse_value(parser) if parser.parse_optional_punctuation(":") else None
        return cls.make(immediates, inputs, result)


def _is_displacement(given: Immediates) -> bool:
    return len(given) == 1 and isinstance(given[0], int)


@irdl_op_definition
class ConstantOp(Instruction):
    """One number for all lanes, or one for each. A float is written as Python's `repr`."""

    name = "kernel.constant"
    SHAPE: ClassVar = "a number of its type, or one for each lane"

    def accepts(self, given: Immediates, inputs: list[Value], result: Value | None) -> bool:
        if inputs or result is None or len(given) not in (1, result.lanes):
            return False
        if result.format in INTEGERS:
            return all(isinstance(number, int) for number in given)
        try:
            return result.format in FLOATS[1:] and bool([float(number) for number in given])
        except ValueError:
            return False


_ARITY = {
    **dict.fromkeys(("neg", "abs", "sqrt"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max", "lt", "le", "eq"), 2),
    **dict.fromkeys(("and", "or", "xor", "shl", "shr", "sar"), 2),
    "fma": 3,
}
_ONLY = {
    **dict.fromkeys(("neg", "abs", "sqrt", "fma"), FLOATS),
    **dict.fromkeys(("min", "max", "and", "or", "xor", "shl", "shr", "sar"), INTEGERS),
}


@irdl_op_definition
class ArithOp(Instruction):
    """One instruction of `presk.numerics.machine.Machine`, on every lane.

    Besides those, `div` divides natural numbers and `widen` extends an integer with zeros.
    """

    name = "kernel.arith"
    SHAPE: ClassVar = "the name of an instruction, and operands of the types that it needs"

    def accepts(self, given: Immediates, inputs: list[Value], result: Value | None) -> bool:
        if len(given) != 1 or result is None or not inputs or POINTER in (*inputs, result):
            return False
        (name,), (first, *others), truth = given, inputs, Value("i1", result.lanes)
        if name == "select":
            return inputs == [truth, result, result]
        if name == "bitcast":
            return not others and first.bits == result.bits
        if name == "widen":
            integers = {first.format, result.format} <= set(INTEGERS)
            return (
                not others and integers and first.lanes == result.lanes and first.bits < result.bits
            )
        if name == "convert":
            return not others and first.lanes == result.lanes and first != result
        compares = name in ("lt", "le", "eq")
        return (
            inputs == [first] * _ARITY.get(str(name), 0)
            and first.format in _ONLY.get(str(name), FLOATS + INTEGERS)
            and result == (Value("i1", first.lanes) if compares else first)
        )


@irdl_op_definition
class RoundOp(Instruction):
    """`presk.numerics.conversions.round_to` on every lane: `kernel.round <"u8/sat"> %x : i64`.

    A float format takes `f32` or `f64` to the same type. The others give their code as an `i64`,
    of a float, of a code, or (`<"i32", add>`, `<"i32", mul>`) of the exact result of two codes.
    A last operand in `i1` tells the lanes that matter: what happens in the others is not counted.
    """

    name = "kernel.round"
    SHAPE: ClassVar = "a format, and a float whose type holds it, or else codes in i64"

    @property
    def format(self) -> Format:
        return parse_format(str(self.immediates.data[0]))

    @property
    def operation(self) -> str | None:
        return next(map(str, self.immediates.data[1:]), None)

    @property
    def mask(self) -> SSAValue | None:
        return self.operands[-1] if type_of(self.operands[-1]).format == "i1" else None

    def accepts(self, given: Immediates, inputs: list[Value], result: Value | None) -> bool:
        if not given or given[1:] not in ((), ("add",), ("mul",)) or result is None:
            return False
        try:
            format = self.format
        except ValueError:
            return False
        codes, singles, doubles, mask = (Value(f, result.lanes) for f in ("i64", *FLOATS[1:], "i1"))
        inputs = inputs[:-1] if inputs[-1:] == [mask] else inputs
        if given[1:] or inputs == [codes]:
            fitting = result == codes and inputs == [codes] * len(given)
            return fitting and isinstance(format, Integer)
        if isinstance(format, Float):
            return inputs == [result] and result in (doubles, Value(carrier(format), result.lanes))
        return inputs in ([singles], [doubles]) and result == codes


@irdl_op_definition
class DotOp(Instruction):
    """Each lane is the sum of the products of some neighbouring lanes of two vectors.

    `bytes`: pairs of unsigned by signed `i8`, to `i16`. `signed_bytes`: the same, but both are
    signed and the second is not −128. The sum must fit, since some CPUs saturate and others wrap.
    `words`: pairs of `i16`, to `i32`. `quads`: four as in `bytes`, added to a vector of `i32`.
    """

    name = "kernel.dot"
    SHAPE: ClassVar = "bytes, signed_bytes, words or quads, and vectors of the types that it needs"

    def accepts(self, given: Immediates, inputs: list[Value], result: Value | None) -> bool:
        if result is None or result.lanes == 1:
            return False
        pairs = [Value("i8", 2 * result.lanes)] * 2, "i16"
        forms = {
            ("bytes",): pairs,
            ("signed_bytes",): pairs,
            ("words",): ([Value("i16", 2 * result.lanes)] * 2, "i32"),
            ("quads",): ([*[Value("i8", 4 * result.lanes)] * 2, result], "i32"),
        }
        return any(
            found == (inputs, result.format) for form, found in forms.items() if form == given
        )


@irdl_op_definition
class ShuffleOp(Instruction):
    """The given lanes of one vector or of two joined. A scalar is one lane."""

    name = "kernel.shuffle"
    SHAPE: ClassVar = "one or two vectors of a type, and a lane of them for each of the result's"

    def accepts(self, given: Immediates, inputs: list[Value], result: Value | None) -> bool:
        if not inputs or inputs[1:] not in ([], inputs[:1]) or inputs[0] == POINTER:
            return False
        if len(inputs) == 2 and 1 in (inputs[0].lanes, len(given)):
            return False
        lanes = range(inputs[0].lanes * len(inputs))
        return result == Value(inputs[0].format, len(given)) and all(n in lanes for n in given)


@irdl_op_definition
class OffsetOp(Instruction):
    """A pointer moved by a number of bytes."""

    name = "kernel.offset"
    SHAPE: ClassVar = "a pointer and an i64 to a pointer"

    def accepts(self, given: Immediates, inputs: list[Value], result: Value | None) -> bool:
        return (given, inputs, result) == ((), [POINTER, INDEX], POINTER)


@irdl_op_definition
class LoadOp(Instruction):
    """Reads at a pointer plus a displacement. Lanes outside the mask are not read, and are 0."""

    name = "kernel.load"
    SHAPE: ClassVar = "a displacement, a pointer, and for a vector perhaps a mask"

    def accepts(self, given: Immediates, inputs: list[Value], result: Value | None) -> bool:
        if result is None or not _is_displacement(given):
            return False
        return inputs == [POINTER] or (
            result.lanes > 1 and inputs == [POINTER, Value("i1", result.lanes)]
        )


@irdl_op_definition
class GatherOp(Instruction):
    """Reads each lane at a pointer plus a displacement plus that lane's number of bytes."""

    name = "kernel.gather"
    SHAPE: ClassVar = "a displacement, a pointer and a vector of i64"

    def accepts(self, given: Immediates, inputs: list[Value], result: Value | None) -> bool:
        if result is None or result.lanes == 1:
            return False
        return _is_displacement(given) and inputs == [POINTER, Value("i64", result.lanes)]


@irdl_op_definition
class StoreOp(Instruction):
    """Writes at a pointer plus a displacement. Lanes outside the mask are not written."""

    name = "kernel.store"
    SHAPE: ClassVar = "a displacement, a pointer, a value, and for a vector perhaps a mask"

    def accepts(self, given: Immediates, inputs: list[Value], result: Value | None) -> bool:
        if result is not None or not _is_displacement(given) or len(inputs) < 2:
            return False
        masks = [[]] if inputs[1].lanes == 1 else [[], [Value("i1", inputs[1].lanes)]]
        return inputs[0] == POINTER and inputs[2:] in masks


@irdl_op_definition
class PrefetchOp(Instruction):
    """Asks for a line of memory to be brought near. The address need not be valid."""

    name = "kernel.prefetch"
    SHAPE: ClassVar = "a displacement and a pointer"

    def accepts(self, given: Immediates, inputs: list[Value], result: Value | None) -> bool:
        return _is_displacement(given) and inputs == [POINTER] and result is None
