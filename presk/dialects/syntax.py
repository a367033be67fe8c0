"""Pieces of IR syntax that the dialects share."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeVar

from xdsl.ir import Attribute, BlockArgument, Data, Operation, Region, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from presk.support.dims import Dim, Rational
from presk.support.spans import Origin, Span

T = TypeVar("T")
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f\x7f\x85\u2028\u2029\ud800-\udfff]')


def quoted(text: str) -> str:
    """A string literal that keeps `θ` readable."""

    def escape(match: re.Match[str]) -> str:
        return "".join(f"\\{byte:02X}" for byte in match[0].encode("utf-8", "surrogateescape"))

    return f'"{_NEEDS_ESCAPE.sub(escape, text)}"'


def spelled(name: str) -> str:
    return name if _IDENTIFIER.fullmatch(name) else quoted(name)


def parse_optional_text(parser: AttrParser) -> str | None:
    # xDSL lexes a literal as bytes unless it is ASCII.
    if (data := parser.parse_optional_bytes_literal()) is not None:
        return data.decode("utf-8", "surrogateescape")
    return parser.parse_optional_str_literal()


def parse_text(parser: AttrParser) -> str:
    return parser.expect(lambda: parse_optional_text(parser), "expected a string")


def parse_optional_name(parser: AttrParser) -> str | None:
    return parser.parse_optional_identifier() or parse_optional_text(parser)


def parse_name(parser: AttrParser) -> str:
    return parser.expect(lambda: parse_optional_name(parser), "expected a name")


def parse_list(parser: AttrParser, brackets: str, item: Callable[[], T]) -> list[T]:
    """Items between `brackets`, such as `"()"`, separated by commas."""
    kinds = parser.Delimiter
    delimiter = {"()": kinds.PAREN, "[]": kinds.SQUARE, "<>": kinds.ANGLE, "": kinds.NONE}
    return parser.parse_comma_separated_list(delimiter[brackets], item)


def format_dim(dim: Dim) -> str:
    return dim.format(spelled)


def parse_dim(parser: AttrParser, first_name: str | None = None) -> Dim:
    """A linear form. `first_name` is its leading variable, if the caller has read that."""

    def term(name: str | None) -> Dim:
        factor: Rational = 1
        if name is None and (name := parse_optional_name(parser)) is None:
            factor = parser.parse_integer(allow_boolean=False, allow_negative=False)
            name = parse_name(parser) if parser.parse_optional_punctuation("*") else None
        if parser.parse_optional_punctuation("/"):
            divisor = parser.parse_integer(allow_boolean=False, allow_negative=False)
            factor = Fraction(factor, divisor or parser.raise_error("division by zero"))
        return Dim.of(1 if name is None else name) * factor

    negative = first_name is None and parser.parse_optional_punctuation("-")
    total = -term(None) if negative else term(first_name)
    while sign := parser.parse_optional_punctuation("+") or parser.parse_optional_punctuation("-"):
        total += term(None) if sign == "+" else -term(None)
    return total


@irdl_attr_definition
class TextAttr(Data[str]):
    """A string that may hold any character of a source name."""

    name = "core.text"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        with parser.in_angle_brackets():
            return parse_text(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{quoted(self.data)}>")


@irdl_attr_definition
class DimAttr(Data[Dim]):
    """A length: a linear form in the dimensions."""

    name = "core.dim"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Dim:
        with parser.in_angle_brackets():
            return parse_dim(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{format_dim(self.data)}>")


@irdl_attr_definition
class OriginAttr(Data[Origin]):
    """`<"site" "file":line:column[first byte, end byte]>`"""

    name = "core.origin"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Origin:
        with parser.in_angle_brackets():
            site, file = parse_text(parser), parse_text(parser)
            parser.parse_punctuation(":")
            line = parser.parse_integer()
            parser.parse_punctuation(":")
            col = parser.parse_integer()
            with parser.in_square_brackets():
                start = parser.parse_integer()
                parser.parse_punctuation(",")
                return Origin(site, Span(file, start, parser.parse_integer(), line, col))

    def print_parameter(self, printer: Printer) -> None:
        site, span = self.data.site, self.data.span
        place = f"{quoted(span.file)}:{span.line}:{span.col}[{span.start}, {span.end}]"
        printer.print_string(f"<{quoted(site)} {place}>")


def origin_of(op: Operation) -> Origin | None:
    attribute = op.attributes.get("origin")
    return attribute.data if isinstance(attribute, OriginAttr) else None


def span_of(op: Operation) -> Span | None:
    origin = origin_of(op)
    return origin and origin.span


def site_of(op: Operation) -> str:
    origin = origin_of(op)
    return origin.site if origin else ""


def within_of(op: Operation) -> str:
    """The site of the nest that the op's result stays inside of, unstored; else empty."""
    attribute = op.attributes.get("within")
    return attribute.data if isinstance(attribute, TextAttr) else ""


def set_within(op: Operation, site: str) -> None:
    if site:
        op.attributes["within"] = TextAttr(site)


def origin_attributes(origin: Origin | None) -> dict[str, Attribute]:
    return {} if origin is None else {"origin": OriginAttr(origin)}


def print_origin(printer: Printer, op: Operation) -> None:
    """Ends an op with `at<…>`, `in "site"`, then any other attributes."""
    if isinstance(origin := op.attributes.get("origin"), OriginAttr):
        printer.print_string(" at")
        origin.print_parameter(printer)
    if within := within_of(op):
        printer.print_string(f" in {quoted(within)}")
    reserved = ("origin", "within")
    printer.print_op_attributes(op.attributes, reserved_attr_names=reserved, print_keyword=True)


def parse_origin(parser: Parser) -> dict[str, Attribute]:
    """The attributes that `print_origin` wrote."""
    origin = OriginAttr.parse_parameter(parser) if parser.parse_optional_keyword("at") else None
    within = {"within": TextAttr(parse_text(parser))} if parser.parse_optional_keyword("in") else {}
    others = parser.parse_optional_attr_dict_with_keyword()
    return origin_attributes(origin) | within | dict(others.data if others else {})


def parse_optional_operand(parser: Parser) -> SSAValue | None:
    """A value that is defined already, so that its type need not be written again."""
    if (operand := parser.parse_optional_unresolved_operand()) is None:
        return None
    if not (values := parser.ssa_values.get(operand.operand_name)):
        parser.raise_error("this value is used before its definition", operand.span)
    return parser.resolve_operand(operand, values[min(operand.index, len(values) - 1)].type)


def parse_operand(parser: Parser) -> SSAValue:
    return parser.expect(lambda: parse_optional_operand(parser), "expected a value")


def parse_operands(parser: Parser) -> list[SSAValue]:
    """Zero or more values without brackets."""
    if (first := parse_optional_operand(parser)) is None:
        return []
    operands = [first]
    while parser.parse_optional_punctuation(","):
        operands.append(parse_operand(parser))
    return operands


def print_operands(printer: Printer, operands: Sequence[SSAValue]) -> None:
    if operands:
        printer.print_string(" ")
        printer.print_list(operands, printer.print_operand)


def print_bindings(
    printer: Printer, keyword: str, arguments: Sequence[BlockArgument], values: Sequence[SSAValue]
) -> None:
    """` keyword(%argument = %value, …)`, or nothing for an empty list."""
    if not values:
        return

    def binding(pair: tuple[SSAValue, SSAValue]) -> None:
        printer.print_operand(pair[0])
        printer.print_string(" = ")
        printer.print_operand(pair[1])

    printer.print_string(f" {keyword}")
    with printer.in_parens():
        printer.print_list(zip(arguments, values), binding)


def parse_bindings(
    parser: Parser, keyword: str, type_of: Callable[[SSAValue], Attribute] = lambda v: v.type
) -> tuple[list[Parser.Argument], list[SSAValue]]:
    def binding() -> tuple[Parser.Argument, SSAValue]:
        argument = parser.parse_argument(expect_type=False)
        parser.parse_punctuation("=")
        value = parse_operand(parser)
        return argument.resolve(type_of(value)), value

    pairs = parse_list(parser, "()", binding) if parser.parse_optional_keyword(keyword) else []
    return [argument for argument, _ in pairs], [value for _, value in pairs]


def print_body(printer: Printer, region: Region) -> None:
    printer.print_string(" ")
    printer.print_region(region, print_entry_block_args=False, print_empty_block=False)
