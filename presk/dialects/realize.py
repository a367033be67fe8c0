"""Realize: groups of Core ops, with their formats and layouts. No loops and no addresses.

A realized `core.function` holds only groups and folds. A *nest* is Core ops that make one stored
tensor. A *group* is nests that run together, tile by tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import Block, BlockArgument, Data, Dialect, OpResult, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    prop_def,
    region_def,
    result_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from presk.dialects import syntax
from presk.dialects.core.base import TensorOp
from presk.dialects.core.indexing import RememberOp
from presk.dialects.core.structure import FoldOp, FunctionOp, verify_shapes, yielded
from presk.dialects.core.types import TensorType, tensor_of
from presk.dialects.syntax import TextAttr
from presk.numerics.layouts import ROW_MAJOR, STORAGE_BYTES, Layout
from presk.numerics.machine import FLOAT_FORMATS
from presk.support.diagnostics import UsageError

ALONE = "nest"
"""The kind of a group of one nest, which is no fused op."""

CLASSES = {
    "chain": "elementwise nests",
    "epilogue": "a contraction and the elementwise nests that finish it",
    "gated": "contractions of one operand and the elementwise nests that join them",
    "rotation": "pairs of elements, each turned by an angle",
    "softmax": "a row's sum of exponentials, and what runs on the same rows",
    "add_norm": "a sum of two tensors, and a norm of it",
    "norm": "a row's sum of squares, a root, and what runs on the same rows",
    "rows": "any reductions of rows and the elementwise nests around them",
    "attention": "a contraction, reductions of its rows, and a contraction of those",
    "head_argmax": "a contraction and the arg-max of its rows",
    "quantizing": "any op and the quantizer of its result",
}
"""The classes of fused op. `presk.chips.register_class` adds one."""


def format_layout(layout: Layout) -> str:
    if layout == ROW_MAJOR:
        return ""
    return f" order {list(layout.order)} blocked {layout.blocked} panel {layout.panel}"


def parse_layout(parser: AttrParser) -> Layout:
    if not parser.parse_optional_keyword("order"):
        return ROW_MAJOR
    order = syntax.parse_list(parser, "[]", parser.parse_integer)
    parser.parse_keyword("blocked")
    blocked = parser.parse_integer()
    parser.parse_keyword("panel")
    panel = parser.parse_integer(allow_negative=False)
    if sorted(order) != list(range(len(order))) or blocked not in order or panel & (panel - 1):
        parser.raise_error("a layout permutes the axes, and cuts one by a power of two")
    return Layout(tuple(order), blocked, panel)


@dataclass(frozen=True)
class Storage:
    format: str
    layout: Layout = ROW_MAJOR


@irdl_attr_definition
class StorageAttr(Data[Storage]):
    """How an argument is stored: `<f32>`, `<bf16 order [1, 0] blocked 1 panel 16>`."""

    name = "realize.storage"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Storage:
        with parser.in_angle_brackets():
            return Storage(parser.parse_keyword_in(tuple(STORAGE_BYTES)), parse_layout(parser))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data.format}{format_layout(self.data.layout)}>")


def storage_of(function: FunctionOp) -> dict[SSAValue, Storage]:
    found = function.attributes.get("storage")
    stored = (
        [a.data for a in found if isinstance(a, StorageAttr)]
        if isinstance(found, ArrayAttr)
        else None
    )
    if stored is None or len(stored) != len(function.block.args):
        raise UsageError(f"`{function.entry.data}` is not realized: run core-to-realize first")
    return dict(zip(function.block.args, stored))


def set_storage(function: FunctionOp, storage: Sequence[Storage]) -> None:
    function.attributes["storage"] = ArrayAttr([StorageAttr(each) for each in storage])


def stored_format(kind: str, real: str) -> str:
    return {"real": real, "mask": "i8"}.get(kind, "i32")


@dataclass(frozen=True)
class Schedule:
    """How a nest's loops run. None of it changes a bit. Labels are those of the nest's last op."""

    tiled: str = ""
    """The label that each axis of the group's tiles cuts."""
    width: int = 0
    """Lanes of a vector; of a contraction, the width of a panel."""
    lanes: str = ""
    """The label along which a contraction's panels lie. Without one it uses no register tile."""
    rows: int = 0
    """Rows of a contraction's register tile, which is one panel wide."""
    sweep: int = 0
    """Panels that a contraction of a single row takes at once."""


@irdl_attr_definition
class ScheduleAttr(Data[Schedule]):
    name = "realize.schedule"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Schedule:
        given: dict = {}
        with parser.in_angle_brackets():
            for field in fields(Schedule):
                if parser.parse_optional_keyword(field.name):
                    is_text = isinstance(field.default, str)
                    given[field.name] = (
                        syntax.parse_text(parser)
                        if is_text
                        else parser.parse_integer(allow_negative=False)
                    )
        return Schedule(**given)

    def print_parameter(self, printer: Printer) -> None:
        given = [
            f"{name} {syntax.quoted(value) if isinstance(value, str) else value}"
            for name, value in vars(self.data).items()
            if value
        ]
        printer.print_string(f"<{' '.join(given)}>")


@irdl_attr_definition
class TilesAttr(Data[tuple[int, ...]]):
    """The length of a tile along each axis of a group; 0 is the whole axis.

    −n is at most n: as many as, with all of the next axis, fit in the length of that one's tile.
    """

    name = "realize.tiles"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[int, ...]:
        return tuple(syntax.parse_list(parser, "<>", parser.parse_integer))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(map(str, self.data))}>")


@irdl_op_definition
class NestOp(IRDLOperation):
    """Computes the result of its last Core op; the ops before it are computed where they are read.

    Each real operation rounds to `format`. Sums take the standard order.
    """

    name = "realize.nest"
    result = result_def(TensorType)
    format = prop_def(TextAttr)
    schedule = prop_def(ScheduleAttr)
    body = region_def("single_block")

    def __init__(self, format: str, schedule: Schedule, body: Block) -> None:
        super().__init__(
            result_types=[yielded(body)[0].type],
            properties={"format": TextAttr(format), "schedule": ScheduleAttr(schedule)},
            regions=[Region(body)],
        )

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def root(self) -> TensorOp:
        root = yielded(self.block)[0].owner
        assert isinstance(root, TensorOp)
        return root

    def verify_(self) -> None:
        verify_shapes("the nest's result", yielded(self.block), [tensor_of(self.result)])
        *ops, _ = self.block.ops
        if (
            not all(isinstance(op, TensorOp) for op in ops)
            or yielded(self.block)[0].owner not in ops[-1:]
        ):
            raise VerifyException("a nest holds tensor ops, and yields the last one's result")
        if self.format.data not in FLOAT_FORMATS:
            raise VerifyException(f"a nest cannot compute in {self.format.data}")
        schedule = self.schedule.data
        if unknown := set(schedule.tiled + schedule.lanes) - set(self.root.labels.labels):
            raise VerifyException(f'the nest has no label "{min(unknown)}"')
        if schedule.width & (schedule.width - 1):
            raise VerifyException("a vector's width is a power of two")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.format.data} ")
        self.schedule.print_parameter(printer)
        syntax.print_origin(printer, self)
        syntax.print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        format, schedule = parser.parse_identifier(), ScheduleAttr.parse_parameter(parser)
        attributes = syntax.parse_origin(parser)
        body = parser.parse_region().detach_block(0)
        if body.last_op is None or len(body.last_op.operands) != 1:
            parser.raise_error("a nest yields one value")
        op = cls(format, schedule, body)
        op.attributes.update(attributes)
        return op


@irdl_op_definition
class GroupOp(IRDLOperation):
    """Runs its nests on one tile after another. Tiles are independent, so threads share them.

    What the group does not yield exists for one tile only.
    """

    name = "realize.group"
    outputs = var_result_def(TensorType)
    kind = prop_def(TextAttr)
    tiles = prop_def(TilesAttr)
    body = region_def("single_block")

    def __init__(self, kind: str, tiles: Sequence[int], body: Block) -> None:
        super().__init__(
            result_types=[[value.type for value in yielded(body)]],
            properties={"kind": TextAttr(kind), "tiles": TilesAttr(tuple(tiles))},
            regions=[Region(body)],
        )

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def nests(self) -> list[NestOp]:
        return [op for op in self.block.ops if isinstance(op, NestOp)]

    def verify_(self) -> None:
        if self.kind.data not in (ALONE, *CLASSES):
            raise VerifyException(f"`{self.kind.data}` is no class of fused op")
        tiles = self.tiles.data
        if any(tile < 0 and following <= 0 for tile, following in zip(tiles, (*tiles[1:], 0))):
            raise VerifyException("a tile that shrinks at run time stands before a cut axis")
        nests = self.nests
        if not nests or len(nests) != len(self.block.ops) - 1:
            raise VerifyException("a group holds nests")
        if self.kind.data == ALONE and len(nests) > 1:
            raise VerifyException("a group of several nests needs a class of fused op")
        if any(value.owner not in nests for value in yielded(self.block)):
            raise VerifyException("a group yields results of its nests")
        axes = {tuple(n.root.extents.get(x) for x in n.schedule.data.tiled) for n in nests}
        if len(axes) != 1 or len(axes.pop()) != len(self.tiles.data):
            raise VerifyException(
                "each nest needs a label of one length for each axis of the tiles"
            )

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.kind.data} tiles")
        self.tiles.print_parameter(printer)
        syntax.print_origin(printer, self)
        syntax.print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        kind = parser.parse_identifier()
        parser.parse_keyword("tiles")
        tiles, attributes = TilesAttr.parse_parameter(parser), syntax.parse_origin(parser)
        op = cls(kind, tiles, parser.parse_region().detach_block(0))
        op.attributes.update(attributes)
        return op


def updated(value: SSAValue) -> SSAValue | None:
    """The state that `value` overwrites, if it is made in place."""
    if not isinstance(value, OpResult):
        return None
    op = value.op
    if isinstance(op, RememberOp):
        return op.operands[0]
    if isinstance(op, NestOp | GroupOp):
        return updated(yielded(op.block)[value.index])
    if isinstance(op, FoldOp):
        layer = updated(yielded(op.block)[value.index])
        if isinstance(layer, BlockArgument) and layer.block is op.block:
            return op.operands[layer.index]
    return None


def argument_behind(value: SSAValue) -> tuple[SSAValue, int] | None:
    """The function's argument in whose memory `value` lies, and how many leading axes it lacks."""
    depth = 0
    while True:
        if (older := updated(value)) is not None:
            value = older
        elif not isinstance(value, BlockArgument):
            return None
        elif not isinstance(fold := value.block.parent_op(), FoldOp):
            return value, depth
        elif value.index < len(fold.initial):
            return None
        else:
            value, depth = fold.operands[value.index], depth + 1


REALIZE = Dialect("realize", [NestOp, GroupOp], [StorageAttr, ScheduleAttr, TilesAttr])
