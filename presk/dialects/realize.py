"""Realize: groups of Core ops, with their formats and layouts. No loops and no addresses.

A realized `core.function` holds only groups and folds. A *nest* is Core ops that make one stored
tensor. A *group* is nests that run together, tile by tile.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self

import numpy as np
from xdsl.dialects.builtin import ArrayAttr
from xdsl.ir import Block, BlockArgument, Data, Dialect, Operation, OpResult, Region, SSAValue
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
from presk.dialects.core.base import TensorOp, Typing
from presk.dialects.core.index_form import Call, Piece
from presk.dialects.core.indexing import RememberOp
from presk.dialects.core.meaning import Evaluation
from presk.dialects.core.structure import FoldOp, FunctionOp, verify_shapes, yielded
from presk.dialects.core.types import TensorType, tensor_of
from presk.dialects.syntax import TextAttr
from presk.numerics.formats import Affine, Format, carrier, container, parse_format
from presk.numerics.layouts import ROW_MAJOR, STORAGE_BYTES, Layout
from presk.numerics.pipeline import ORDERS, Order, Pipeline
from presk.numerics.reals import Array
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


ROUND = "round:"
"""Starts the name of a rounding in an index form: `round:FORMAT:GUARD`."""

_STEPS = ("storage", "product", "accum")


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
    values: str = ""
    """What a parameter is rounded to on loading, unless that is `format`: `e4m3fn`, `int4/pow2`."""
    over: int | None = None
    """The axis along which integer weights share a scale."""


@irdl_attr_definition
class StorageAttr(Data[Storage]):
    """How an argument is stored: `<f32>`, `<bf16 order [1, 0] blocked 1 panel 16>`."""

    name = "realize.storage"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Storage:
        with parser.in_angle_brackets():
            format, layout = parser.parse_keyword_in(tuple(STORAGE_BYTES)), parse_layout(parser)
            values = syntax.parse_name(parser) if parser.parse_optional_keyword("values") else ""
            over = parser.parse_integer() if parser.parse_optional_keyword("over") else None
            return Storage(format, layout, values, over)

    def print_parameter(self, printer: Printer) -> None:
        format, layout, values, over = vars(self.data).values()
        rest = f" values {syntax.spelled(values)}" * bool(values)
        rest += f" over {over}" * (over is not None)
        printer.print_string(f"<{format}{format_layout(layout)}{rest}>")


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


def _parse_format(parser: AttrParser) -> Format:
    try:
        return parse_format(syntax.parse_name(parser))
    except ValueError as fault:
        parser.raise_error(str(fault))


def _parse_pipeline(parser: AttrParser) -> Pipeline:
    """`arith`, then what differs from its plain use: `f32 storage bf16 order chunked 64`."""
    pipeline = Pipeline.of(_parse_format(parser))
    for step in _STEPS:
        if parser.parse_optional_keyword(step):
            pipeline = replace(pipeline, **{step: _parse_format(parser)})
    if parser.parse_optional_keyword("order"):
        kind = parser.parse_keyword_in(tuple(ORDERS))
        if (size := parser.parse_integer() if ORDERS[kind] else 0) < bool(ORDERS[kind]):
            parser.raise_error("the size of an order is positive")
        pipeline = replace(pipeline, order=Order(kind, size))

    def codes() -> Affine | None:
        format = None if parser.parse_optional_keyword("weights") else _parse_format(parser)
        return format if isinstance(format, Affine | None) else parser.raise_error("not affine")

    if parser.parse_optional_keyword("codes"):
        pipeline = replace(pipeline, codes=tuple(syntax.parse_list(parser, "[]", codes)))
    return pipeline


def _format_pipeline(pipeline: Pipeline) -> str:
    plain, text = Pipeline.of(pipeline.arith), syntax.spelled(str(pipeline.arith))
    for step in _STEPS:
        if (format := getattr(pipeline, step)) != getattr(plain, step):
            text += f" {step} {syntax.spelled(str(format))}"
    text += f" order {pipeline.order}" * (pipeline.order != plain.order)
    codes = ", ".join(syntax.spelled(str(each or "weights")) for each in pipeline.codes)
    return text + f" codes [{codes}]" * bool(codes)


@irdl_attr_definition
class PipelineAttr(Data[Pipeline]):
    """What fixes a nest's bits: its formats, and the order of its sum."""

    name = "realize.pipeline"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Pipeline:
        with parser.in_angle_brackets():
            return _parse_pipeline(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{_format_pipeline(self.data)}>")


def pipeline_of(op: Operation) -> Pipeline | None:
    """What `core-round` has stated of a Core op."""
    found = op.attributes.get("pipeline")
    return found.data if isinstance(found, PipelineAttr) else None


def set_pipeline(of: SSAValue | Operation, pipeline: Pipeline) -> None:
    op = of.owner if isinstance(of, SSAValue) else of
    assert isinstance(op, Operation)
    op.attributes["pipeline"] = PipelineAttr(pipeline)


@irdl_op_definition
class RoundOp(TensorOp):
    """Each element as the format `to` has it. Over ℝ that is the element itself.

    With a `guard`, a finite number that overflows fails the run (E7007), naming that place.
    """

    name = "realize.round"
    to = prop_def(TextAttr)
    guard = prop_def(TextAttr)
    TYPING: ClassVar = Typing(("real",), "real")
    PARAMETERS: ClassVar = {"to": TextAttr, "guard": TextAttr}

    @property
    def format(self) -> Format:
        return parse_format(self.to.data)

    def verify_shapes(self) -> None:
        try:
            parse_format(self.to.data)
        except ValueError as fault:
            raise VerifyException(str(fault)) from None

    def meaning(self, at: Evaluation) -> Array:
        return at.operand(0)

    def index_form(self) -> tuple[Piece, ...]:
        return self.everywhere(Call(f"{ROUND}{self.to.data}:{self.guard.data}", (self.read(0),)))


@irdl_op_definition
class QuantizeOp(TensorOp):
    """Each element as an integer code, with a scale for each group along the result's last axis.

    Over ℝ that is the element itself. It ends its nest, and only products with grouped weights
    read it. `to` is as `int8/g32`. With `int8/g32/h32` the elements are first multiplied by
    Hadamard blocks of that size, in butterflies of the strides 1, 2, 4, ….
    """

    name = "realize.quantize"
    to = prop_def(TextAttr)
    TYPING: ClassVar = Typing(("real",), "real")
    PARAMETERS: ClassVar = {"to": TextAttr}

    @property
    def bits(self) -> int:
        return int(self.to.data[3:].partition("/")[0])

    @property
    def group(self) -> int:
        return int(self.format.partition("/g")[2])

    @property
    def format(self) -> str:
        return self.to.data.partition("/h")[0]

    @property
    def strides(self) -> list[int]:
        block = int(self.to.data.partition("/h")[2] or 1)
        return [1 << n for n in range(block.bit_length() - 1)]

    def verify_shapes(self) -> None:
        if not re.fullmatch("int(8|16)/g(32|64|64/h64|(32|64)/h(2|4|8|16|32))", self.to.data):
            raise VerifyException("activations are int8 or int16, in groups of 32 or 64")
        if not self.tensor.rank or (self.tensor.lengths[-1].constant or 1) % self.group:
            raise VerifyException(f"the last axis is no fixed number of groups of {self.group}")

    def meaning(self, at: Evaluation) -> Array:
        values = at.operand(0)
        for stride in self.strides:
            low, high = values.reshape(-1, 2, stride).swapaxes(0, 1)
            halves = at.reals.add(low, high), at.reals.sub(low, high)
            values = np.stack(halves, 1).reshape(values.shape)
        return values

    def index_form(self) -> tuple[Piece, ...]:
        return self.everywhere(Call("quantize", (self.read(0),)))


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
    depth: int = 0
    """Terms of a contraction whose factors are copied into panels at once; 0 is all of them."""
    wide: int = 0
    """If 1, a narrow result lies in memory as `f32`."""
    across: str = ""
    """The labels that a contraction flattens into columns, if it copies its factors into matrices.
    Its register tile is then `sweep` vectors of `width` wide."""
    down: str = ""
    """The labels that it flattens into rows."""
    columns_first: int = 0
    """If 1, its outer loop is over the columns."""
    copies_left: int = 0
    """If 0, it reads the factor of the rows where that lies."""


@irdl_attr_definition
class ScheduleAttr(Data[Schedule]):
    """How a nest's loops run: tiles, lanes and register rows. It changes no bit."""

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

    Its pipeline, with the `realize.round` ops in it, fixes every bit of the result.
    """

    name = "realize.nest"
    result = result_def(TensorType)
    pipeline = prop_def(PipelineAttr)
    schedule = prop_def(ScheduleAttr)
    body = region_def("single_block")

    def __init__(self, pipeline: Pipeline, schedule: Schedule, body: Block) -> None:
        super().__init__(
            result_types=[yielded(body)[0].type],
            properties={"pipeline": PipelineAttr(pipeline), "schedule": ScheduleAttr(schedule)},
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
        if isinstance(arith := self.pipeline.data.arith, Affine):
            raise VerifyException(f"a nest cannot compute in {arith}")
        schedule = self.schedule.data
        named = schedule.tiled + schedule.lanes + schedule.across + schedule.down
        if unknown := set(named) - set(self.root.labels.labels):
            raise VerifyException(f'the nest has no label "{min(unknown)}"')
        if schedule.width & (schedule.width - 1):
            raise VerifyException("a vector's width is a power of two")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {_format_pipeline(self.pipeline.data)} ")
        self.schedule.print_parameter(printer)
        syntax.print_origin(printer, self)
        syntax.print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        pipeline, schedule = _parse_pipeline(parser), ScheduleAttr.parse_parameter(parser)
        attributes = syntax.parse_origin(parser)
        body = parser.parse_region().detach_block(0)
        if body.last_op is None or len(body.last_op.operands) != 1:
            parser.raise_error("a nest yields one value")
        op = cls(pipeline, schedule, body)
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
        elif value.index >= len(fold.initial):
            value, depth = fold.operands[value.index], depth + 1
        elif (older := updated(fold.results[value.index])) is None:
            return None
        else:
            value = older


def maker_of(value: SSAValue) -> NestOp | Storage:
    """The nest that has made a stored value, or else how the argument is stored.

    A carried value lies as the first one does.
    """
    assert isinstance(value, OpResult | BlockArgument)
    op = value.op if isinstance(value, OpResult) else value.block.parent_op()
    if isinstance(op, NestOp):
        return op
    if isinstance(op, FunctionOp):
        return storage_of(op)[value]
    assert isinstance(op, GroupOp | FoldOp)
    if isinstance(op, FoldOp) and (value.owner is not op or value.index < len(op.initial)):
        return maker_of(op.operands[value.index])
    return maker_of(yielded(op.block)[value.index])


def quantizer_of(value: SSAValue) -> QuantizeOp | None:
    """The op that has made a stored value, if that is quantized activations."""
    maker = maker_of(value) if isinstance(value, OpResult) else None
    return maker.root if isinstance(maker, NestOp) and isinstance(maker.root, QuantizeOp) else None


def format_of(value: SSAValue) -> str:
    """The format in memory of a stored value. A result or a carried value may lie wider."""
    if isinstance(maker := maker_of(value), Storage):
        return maker.format
    held = carrier if maker.schedule.data.wide else container
    return stored_format(tensor_of(value).kind, held(maker.pipeline.data.storage))


REALIZE = Dialect(
    "realize",
    [NestOp, GroupOp, RoundOp, QuantizeOp],
    [StorageAttr, PipelineAttr, ScheduleAttr, TilesAttr],
)
