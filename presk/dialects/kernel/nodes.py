"""What the realization states of each nest in a kernel, for the verifier of pipelines."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from presk.dialects import syntax
from presk.dialects.realize import PipelineAttr
from presk.dialects.syntax import OriginAttr
from presk.numerics.pipeline import Pipeline
from presk.support.spans import Origin

T = TypeVar("T")
Operand = tuple[int, str]
"""The number of a kernel's argument, and the format of the reals behind it."""

_KINDS = {
    **dict.fromkeys(("linear", "scores"), "contract"),
    **dict.fromkeys(("sum", "scatter"), "sum"),
    **dict.fromkeys(("maximum", "argmax", "any", "sample"), "compare"),
}


@dataclass(frozen=True)
class Node:
    kernel: str
    """The class of its group."""
    key: str
    """Its op and its neighbours, as a declaration names them."""
    op: str
    """What the nest itself does; in attention, `scores` for the first contraction."""
    pipeline: Pipeline
    first: int
    """The kernel's arguments from here to the next node's are written by this node, if by any."""
    result: Operand
    inputs: tuple[Operand, ...] = ()
    weights: tuple[Operand, ...] = ()
    """A contraction's stored factor."""
    roundings: tuple[str, ...] = ()
    """The formats of its explicit rounding points."""
    origin: Origin | None = None
    ways: tuple[tuple[int, int], ...] = ()
    """An argument, and how many roundings below `f32` lie on one way from it to the result."""

    @property
    def kind(self) -> str:
        """`contract`, `sum`, `compare` or `map`."""
        return _KINDS.get(self.op, "compare" if self.result[1] in ("i32", "none") else "map")


@irdl_attr_definition
class NodeAttr(Data[Node]):
    """`<epilogue "linear feeds map" linear <f32> from 2 out 5 f32 in [3 f32] weights [4 bf16]>`"""

    name = "kernel.node"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Node:
        def operand() -> Operand:
            return parser.parse_integer(allow_negative=False), syntax.parse_name(parser)

        def listed(keyword: str, item: Callable[[], T]) -> tuple[T, ...]:
            given = parser.parse_optional_keyword(keyword)
            return tuple(syntax.parse_list(parser, "[]", item)) if given else ()

        with parser.in_angle_brackets():
            kernel, key, op = (syntax.parse_name(parser) for _ in range(3))
            pipeline = PipelineAttr.parse_parameter(parser)
            parser.parse_keyword("from")
            first = parser.parse_integer(allow_negative=False)
            parser.parse_keyword("out")
            result, inputs, weights = operand(), listed("in", operand), listed("weights", operand)
            roundings = listed("rounds", lambda: syntax.parse_name(parser))
            ways = listed("ways", lambda: (parser.parse_integer(), parser.parse_integer()))
            origin = parser.parse_optional_keyword("at") and OriginAttr.parse_parameter(parser)
            stated = pipeline, first, result, inputs, weights, roundings
            return Node(kernel, key, op, *stated, origin or None, ways)

    def print_parameter(self, printer: Printer) -> None:
        def operand(each: Operand) -> str:
            return f"{each[0]} {syntax.spelled(each[1])}"

        node = self.data
        lists = {
            "in": map(operand, node.inputs),
            "weights": map(operand, node.weights),
            "rounds": map(syntax.spelled, node.roundings),
            "ways": (f"{argument} {count}" for argument, count in node.ways),
        }
        with printer.in_angle_brackets():
            for name in (node.kernel, node.key, node.op):
                printer.print_string(f"{syntax.spelled(name)} ")
            PipelineAttr(node.pipeline).print_parameter(printer)
            printer.print_string(f" from {node.first} out {operand(node.result)}")
            for keyword, items in lists.items():
                if text := ", ".join(items):
                    printer.print_string(f" {keyword} [{text}]")
            if node.origin is not None:
                printer.print_string(" at")
                OriginAttr(node.origin).print_parameter(printer)
