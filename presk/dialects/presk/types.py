"""The types that Presk has besides Core's tensors."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.ir import Attribute, Data, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from presk.dialects.syntax import format_dim, parse_dim, parse_list, parse_text, quoted
from presk.support.dims import Dim
from presk.support.hyperparameters import KINDS


@irdl_attr_definition
class NumberType(Data[str], TypeAttribute):
    """A hyperparameter: `NumberType("nat")`, or `int`, `rat`, `f64`, `bool`."""

    name = "presk.number"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        with parser.in_angle_brackets():
            return parser.parse_keyword_in(KINDS)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


class _TypeList(Data[tuple[Attribute, ...]], TypeAttribute):
    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[Attribute, ...]:
        return tuple(parse_list(parser, "<>", parser.parse_type))

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            printer.print_list(self.data, printer.print_attribute)


@irdl_attr_definition
class TupleType(_TypeList):
    """`TupleType((first, second))`"""

    name = "presk.tuple"


@irdl_attr_definition
class ClosureType(_TypeList):
    """A function value: `ClosureType((*parameters, result))`."""

    name = "presk.closure"


@irdl_attr_definition
class UnknownType(_TypeList):
    """`UnknownType(())`: of a formal or `λ` parameter that nothing constrains."""

    name = "presk.unknown"


@dataclass(frozen=True)
class Instance:
    """`M{d, …}`, by the module's symbol."""

    module: str
    arguments: tuple[Dim, ...] = ()


@dataclass(frozen=True)
class Stack:
    count: Dim
    layer: Tree


@dataclass(frozen=True)
class Composition:
    """`X ∘ Y ∘ …`, with the fields `_0`, `_1`, …"""

    parts: tuple[Tree, ...]


Tree = Instance | Stack | Composition


def format_tree(tree: Tree) -> str:
    match tree:
        case Instance(module, arguments):
            return f"{quoted(module)}[{', '.join(map(format_dim, arguments))}]"
        case Stack(count, layer):
            return f"stack({format_dim(count)}, {format_tree(layer)})"
        case Composition(parts):
            return f"compose({', '.join(map(format_tree, parts))})"


def parse_tree(parser: AttrParser) -> Tree:
    if parser.parse_optional_keyword("compose"):
        return Composition(tuple(parse_list(parser, "()", lambda: parse_tree(parser))))
    if parser.parse_optional_keyword("stack"):
        with parser.in_parens():
            count = parse_dim(parser)
            parser.parse_punctuation(",")
            return Stack(count, parse_tree(parser))
    return Instance(parse_text(parser), tuple(parse_list(parser, "[]", lambda: parse_dim(parser))))


@irdl_attr_definition
class TreeType(Data[Tree], TypeAttribute):
    """`params …`: `!presk.params<stack(3, "Gate"[2])>`"""

    name = "presk.params"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Tree:
        with parser.in_angle_brackets():
            return parse_tree(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{format_tree(self.data)}>")


def same_form(first: Attribute, second: Attribute) -> bool:
    """Whether two types agree but for their dimensions, which differ from scope to scope."""
    if isinstance(first, UnknownType) or isinstance(second, UnknownType):
        return True
    if isinstance(first, _TypeList) and isinstance(second, _TypeList):
        alike = type(first) is type(second) and len(first.data) == len(second.data)
        return alike and all(map(same_form, first.data, second.data))
    return first == second if isinstance(first, NumberType) else type(first) is type(second)
