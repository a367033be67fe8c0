"""Literal values: hyperparameters, defaults, and the fields of configuration blocks."""

from __future__ import annotations

import math

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from presk.dialects.syntax import parse_list, parse_optional_text, quoted

Literal = bool | int | float | str | tuple["Literal", ...]
_WORDS = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}


def format_literal(value: Literal) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(format_literal, value))})"
    if isinstance(value, str):
        return quoted(value)
    text = repr(value).lower()
    # xDSL reads an exponent only after a fraction.
    return text.replace("e", ".0e") if isinstance(value, float) and "." not in text else text


def parse_literal(parser: AttrParser) -> Literal:
    if (text := parse_optional_text(parser)) is not None:
        return text
    negative = parser.parse_optional_punctuation("-") is not None
    if (word := parser.parse_optional_keyword_in(_WORDS)) is not None:
        return -_WORDS[word] if negative else _WORDS[word]
    if (number := parser.parse_optional_number()) is not None:
        return -number if negative else number
    return tuple(parse_list(parser, "()", lambda: parse_literal(parser)))


@irdl_attr_definition
class LiteralAttr(Data[Literal]):
    """A hyperparameter's value, or a field of a configuration block."""

    name = "presk.value"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Literal:
        with parser.in_angle_brackets():
            return parse_literal(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{format_literal(self.data)}>")
