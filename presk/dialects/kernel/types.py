"""Kernel's one type: a scalar or a vector in a machine format, or a pointer."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple, cast

from xdsl.ir import Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from presk.dialects import syntax

FLOATS = ("f16", "f32", "f64")
INTEGERS = ("i1", "i8", "i16", "i32", "i64")


class Value(NamedTuple):
    format: str
    lanes: int = 1

    def __str__(self) -> str:
        return self.format if self.lanes == 1 else f"{self.format}x{self.lanes}"

    @property
    def bits(self) -> int:
        return (64 if self.format == "ptr" else int(self.format[1:])) * self.lanes


def parse_value(parser: AttrParser) -> Value:
    """`f32`, `f32x16` or `ptr`."""
    format, _, lanes = (text := parser.parse_identifier()).partition("x")
    if text != "ptr" and (format not in FLOATS + INTEGERS or not (lanes or "1").isdigit()):
        parser.raise_error(f"`{text}` is no type of Kernel")
    return Value(format, max(int(lanes or 1), 1))


@irdl_attr_definition
class ValueType(Data[Value], TypeAttribute):
    """A scalar or a vector in one machine format, or a pointer."""

    name = "kernel.value"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Value:
        with parser.in_angle_brackets():
            return parse_value(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@cache
def value_type(format: str, lanes: int = 1) -> ValueType:
    return ValueType(Value(format, lanes))


def type_of(value: SSAValue) -> Value:
    return cast(ValueType, value.type).data


Immediates = tuple[int | str, ...]


@irdl_attr_definition
class ImmediatesAttr(Data[Immediates]):
    """The integers and words that an instruction holds itself."""

    name = "kernel.immediates"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Immediates:
        def item() -> int | str:
            name = syntax.parse_optional_name(parser)
            return parser.parse_integer(allow_boolean=False) if name is None else name

        return tuple(syntax.parse_list(parser, "<>", item))

    def print_parameter(self, printer: Printer) -> None:
        items = (syntax.spelled(i) if isinstance(i, str) else str(i) for i in self.data)
        printer.print_string(f"<{', '.join(items)}>")
