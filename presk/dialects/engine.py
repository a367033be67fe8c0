"""The engine dialect: one op for each job of a step, on the values of one row.

A module holds an `engine.program` and a `core.function` of the parameters and the positions. The
program's tensors and vectors name that function's results by number, so it holds no weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from xdsl import ir
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.ir import Attribute, Data, Dialect, Region, SSAValue, TypeAttribute
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator
from xdsl.utils.exceptions import VerifyException

from presk.dialects import syntax
from presk.dialects.syntax import TextAttr
from presk.engine.build import Build, parse_build
from presk.engine.layout import MAX_HEAD_WIDTH
from presk.engine.tables import (
    KNOBS,
    LANES,
    UNARY,
    Block,
    CacheFormat,
    MapFn,
    MatvecFn,
    ReduceFn,
    Tensor,
    TensorFormat,
    Vector,
    beats,
)
from presk.support.diagnostics import UsageError
from presk.support.spans import Origin

CODES = "$codes"
"""With `$scales`, ends the name of a parameter's integers and their scales, each in its shape."""


@irdl_attr_definition
class RowType(Data[int], TypeAttribute):
    """So many `f32` of each row, in the store."""

    name = "engine.row"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> int:
        with parser.in_angle_brackets():
            return parser.parse_integer(allow_boolean=False, allow_negative=False)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@irdl_attr_definition
class EntryType(Data[str], TypeAttribute):
    """An entry of a table: a `tensor`, a `vector` or a `block`."""

    name = "engine.entry"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        with parser.in_angle_brackets():
            return parser.parse_keyword_in(("tensor", "vector", "block"))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@irdl_attr_definition
class NumbersAttr(Data[tuple[int, ...]]):
    """A list of integers."""

    name = "engine.numbers"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[int, ...]:
        return tuple(syntax.parse_list(parser, "<>", parser.parse_integer))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(map(str, self.data))}>")


class Run(NamedTuple):
    """`length` elements of a constant, from `start` and `step` apart."""

    constant: int
    start: int
    step: int
    length: int


class Place(NamedTuple):
    """A value's slot, and its beat there."""

    first: int
    beats: int
    offset: int


def size_of(value: SSAValue) -> int:
    if not isinstance(value.type, RowType):
        raise VerifyException(f"expected a row, not {value.type}")
    return value.type.data


def runs_of(numbers: Sequence[int]) -> list[Run]:
    return [Run(*numbers[n : n + 4]) for n in range(0, len(numbers), 4)]


def _require(holds: object, why: str) -> None:
    if not holds:
        raise VerifyException(why)


def _attribute(value: object) -> Attribute:
    if isinstance(value, str):
        return TextAttr(value)
    return NumbersAttr(value) if isinstance(value, tuple) else IntAttr(int(value))  # type: ignore


class EngineOp(IRDLOperation):
    """`%y = engine.NAME WORD %a, %b FIELD value … : TYPE at<…>`"""

    inputs = var_operand_def()
    outputs = var_result_def()

    WORDS: ClassVar[tuple[str, ...]] = ()
    """What the field `kind`, which is printed first, may be."""
    TAKES: ClassVar[range] = range(1)
    """How many operands."""
    GIVES: ClassVar[type | None] = RowType

    def __init__(
        self,
        inputs: Sequence[SSAValue] = (),
        size: int | None = None,
        origin: Origin | None = None,
        **fields: object,
    ) -> None:
        """`size` is that of the result, if it is a row."""
        entry = [EntryType(self.name.removeprefix("engine."))] * (self.GIVES is EntryType)
        super().__init__(
            operands=[inputs],
            result_types=[entry if size is None else [RowType(size)]],
            properties={k: _attribute(v) for k, v in fields.items() if v is not None},
            attributes=syntax.origin_attributes(origin),
            regions=[Region(ir.Block())] * len(self.get_irdl_definition().regions),
        )

    @property
    def result(self) -> SSAValue:
        return self.results[0]

    def __getitem__(self, field: str) -> Any:
        """None if it is absent."""
        found = self.properties.get(field)
        return found.data if isinstance(found, Data) else None

    def __setitem__(self, field: str, value: object) -> None:
        self.properties[field] = _attribute(value)

    def needed(self, field: str, made_by: str) -> Any:
        if self[field] is None:
            raise UsageError(f"{self.name} has no `{field}`: run {made_by} first")
        return self[field]

    def verify_(self) -> None:
        _require(len(self.operands) in self.TAKES, f"{self.name} has a wrong number of operands")
        gives = [type(result.type) for result in self.results]
        _require(gives == [self.GIVES] * bool(self.GIVES), f"{self.name} has a wrong result")
        _require(self["kind"] in (self.WORDS or [None]), f"use one of {', '.join(self.WORDS)}")
        _require(self.GIVES is not RowType or size_of(self.result), "a row cannot be empty")
        self.verify_sizes()

    def verify_sizes(self) -> None:
        """The op's own rule."""

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self['kind']}" * bool(self.WORDS))
        syntax.print_operands(printer, self.operands)
        for field in self.get_irdl_definition().properties:
            if field != "kind" and (value := self[field]) is not None:
                text = syntax.quoted(value) if isinstance(value, str) else value
                text = f"[{', '.join(map(str, value))}]" if isinstance(value, tuple) else text
                printer.print_string(f" {field} {text}")
        if self.GIVES is RowType:
            printer.print_string(f" : {size_of(self.result)}")
        syntax.print_origin(printer, self)
        for region in self.regions:
            printer.print_string(" ")
            printer.print_region(region)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        fields: dict[str, Any] = {"kind": parser.parse_keyword_in(cls.WORDS)} if cls.WORDS else {}
        operands = syntax.parse_operands(parser) if cls.TAKES[-1] else []
        for field in cls.get_irdl_definition().properties:
            if field != "kind" and parser.parse_optional_keyword(field):
                fields[field] = _parse_field(parser)
        size = None
        if cls.GIVES is RowType:
            parser.parse_punctuation(":")
            size = parser.parse_integer(allow_boolean=False, allow_negative=False)
        op = cls(operands, size, **fields)
        op.attributes.update(syntax.parse_origin(parser))
        for region in op.regions:
            if (body := parser.parse_region()).blocks:
                region.erase_block(0)
                body.move_blocks(region)
        return op


def _parse_field(parser: Parser) -> object:
    if (text := syntax.parse_optional_text(parser)) is not None:
        return text
    number = parser.parse_optional_integer(allow_boolean=False, allow_negative=False)
    return (
        tuple(syntax.parse_list(parser, "[]", parser.parse_integer)) if number is None else number
    )


OpT = TypeVar("OpT", bound=EngineOp)


def entry_of(op: EngineOp, kind: type[OpT]) -> OpT:
    """The declaration that is a job's first operand."""
    entry = op.operands[0].owner
    if not isinstance(entry, kind):
        raise VerifyException(f"the first operand of {op.name} must be an {kind.name}")
    return entry


def _words(names: Any) -> tuple[str, ...]:
    return tuple(each.name.lower() for each in names)


def _verify_runs(numbers: Sequence[int], total: int) -> None:
    is_whole = not len(numbers) % 4 and all(run.length > 0 for run in runs_of(numbers))
    _require(is_whole and sum(numbers[3::4]) == total, f"the runs must make {total} elements")


@irdl_op_definition
class ProgramOp(EngineOp):
    """A step. The fields after `ctx` are filled in by passes, or are for `presk-translate`."""

    name = "engine.program"
    build_ = prop_def(TextAttr, prop_name="build")
    knobs = prop_def(IntAttr)
    sequences = prop_def(IntAttr)
    ctx = prop_def(IntAttr)
    store = opt_prop_def(IntAttr)
    ring_rows = opt_prop_def(IntAttr)
    base = opt_prop_def(IntAttr)
    regions_ = opt_prop_def(IntAttr, prop_name="regions")
    region = opt_prop_def(IntAttr)
    slots = opt_prop_def(NumbersAttr)
    realize = opt_prop_def(TextAttr)
    signature = opt_prop_def(TextAttr)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), NoTerminator())
    GIVES: ClassVar = None

    @staticmethod
    def spell(build: Build) -> str:
        return build.to_toml().strip().replace(" = ", "=").replace("\n", " ").replace('"', "'")

    @property
    def target(self) -> Build:
        return parse_build(self["build"].replace(" ", "\n"), "the program's build")

    @property
    def channel_lines(self) -> int:
        """Of each channel, once the memory is laid out."""
        space = self["regions"] + self["sequences"] * self["region"]
        return self["base"] + -(-space // self.target.channels)

    @property
    def ops(self) -> list[EngineOp]:
        return self.all(EngineOp)

    def all(self, kind: type[OpT]) -> list[OpT]:
        return [op for op in self.body.block.ops if isinstance(op, kind)]

    def verify_sizes(self) -> None:
        _require(self["knobs"] in KNOBS, "the knobs are 12 or 8")
        _require(self["sequences"] and self["ctx"], "a program has sequences and positions")
        ops = list(self.body.block.ops)
        _require(ops == self.ops, "a program holds only ops of the engine")
        ends = self.all(EmbedOp), self.all(OutputOp)
        _require(ops and ends == (ops[:1], ops[-1:]), "a program runs from an embed to an output")


def only_program(module: ModuleOp) -> ProgramOp:
    if len(found := [op for op in module.ops if isinstance(op, ProgramOp)]) != 1:
        raise UsageError(f"expected one engine.program, found {len(found)}")
    return found[0]


# What lies in memory


@irdl_op_definition
class TensorOp(EngineOp):
    """An [n, k] matrix, which is number `part` of such in a constant.

    It is `values`, rounded if its kind is an integer; or `codes`, with `scales` or with scales of
    1; or it `picks` one input for each output, and none where a run's constant is −1.
    """

    name = "engine.tensor"
    kind = prop_def(TextAttr)
    n = prop_def(IntAttr)
    k = prop_def(IntAttr)
    values = opt_prop_def(IntAttr)
    codes = opt_prop_def(IntAttr)
    scales = opt_prop_def(IntAttr)
    part = opt_prop_def(IntAttr)
    picks = opt_prop_def(NumbersAttr)
    line = opt_prop_def(IntAttr)
    WORDS: ClassVar = _words(TensorFormat)
    GIVES: ClassVar = EntryType

    @property
    def entry(self) -> Tensor:
        return Tensor(TensorFormat[self["kind"].upper()], self["line"] or 0, self["n"], self["k"])

    def verify_sizes(self) -> None:
        given = [field for field in ("values", "codes", "picks") if self[field] is not None]
        _require(len(given) == 1, "a tensor has one of `values`, `codes` and `picks`")
        _require(given != ["codes"] or self["kind"] != "f32", "`codes` are integers")
        if given == ["picks"]:
            _verify_runs(self["picks"], self["n"])


@irdl_op_definition
class VectorOp(EngineOp):
    """Runs of four numbers, as `Run`. With `positions`, there is a vector for each."""

    name = "engine.vector"
    n = prop_def(IntAttr)
    runs = prop_def(NumbersAttr)
    positions = opt_prop_def(IntAttr)
    line = opt_prop_def(IntAttr)
    GIVES: ClassVar = EntryType

    @property
    def entry(self) -> Vector:
        return Vector(self["line"] or 0, beats(self["n"]) if self["positions"] else 0)

    def verify_sizes(self) -> None:
        _verify_runs(self["runs"], self["n"])


@irdl_op_definition
class BlockOp(EngineOp):
    """One layer's keys and values, of which a query sees the last `window`."""

    name = "engine.block"
    kind = prop_def(TextAttr)
    heads = prop_def(IntAttr)
    width = prop_def(IntAttr)
    window = prop_def(IntAttr)
    offset = opt_prop_def(IntAttr)
    WORDS: ClassVar = _words(CacheFormat)
    GIVES: ClassVar = EntryType

    @property
    def entry(self) -> Block:
        format = CacheFormat[self["kind"].upper()]
        return Block(self["offset"] or 0, self["heads"], self["width"], format, self["window"])

    def verify_sizes(self) -> None:
        _require(self["heads"] and self["window"], "a block has heads and a window")
        is_whole = self["width"] in range(LANES, MAX_HEAD_WIDTH + 1, LANES)
        _require(is_whole, f"a head's width is a multiple of {LANES}, up to {MAX_HEAD_WIDTH}")


# Values in the store that no job makes


class RowOp(EngineOp):
    place = opt_prop_def(NumbersAttr)


def place_of(value: SSAValue) -> Place:
    assert isinstance(value.owner, EngineOp)
    return Place(*value.owner.needed("place", "engine-allocate-store"))


@irdl_op_definition
class EmbedOp(RowOp):
    """The token's row of the constant `values`, which the host writes."""

    name = "engine.embed"
    values = prop_def(IntAttr)
    tokens = prop_def(IntAttr)


@irdl_op_definition
class PartOp(RowOp):
    """Some of a row, from its beat `beat`."""

    name = "engine.part"
    beat = prop_def(IntAttr)
    TAKES: ClassVar = range(1, 2)

    def verify_sizes(self) -> None:
        end = LANES * self["beat"] + size_of(self.result)
        _require(end <= size_of(self.operands[0]), "the part leaves its row")


@irdl_op_definition
class JoinOp(RowOp):
    """Rows one after another, each starting on a beat."""

    name = "engine.join"
    TAKES: ClassVar = range(1, 1 << 16)

    @staticmethod
    def size(parts: Sequence[SSAValue]) -> int:
        *whole, last = map(size_of, parts)
        return sum(size + -size % LANES for size in whole) + last

    def verify_sizes(self) -> None:
        _require(size_of(self.result) == self.size(self.operands), "the parts do not add up")


@irdl_op_definition
class OutputOp(EngineOp):
    """What the host reads back: `vocab` logits, or their greedy beat."""

    name = "engine.output"
    kind = prop_def(TextAttr)
    vocab = prop_def(IntAttr)
    WORDS: ClassVar = ("logits", "greedy")
    TAKES: ClassVar = range(1, 2)
    GIVES: ClassVar = None

    def verify_sizes(self) -> None:
        size = 2 if self["kind"] == "greedy" else self["vocab"]
        _require(size_of(self.operands[0]) == size, f"the output must have {size} values")


# Jobs


class JobOp(RowOp):
    """`word` is its entry of table 0."""

    word = opt_prop_def(NumbersAttr)

    def expect(self, *sizes: int) -> None:
        """Of the rows among its operands, and of its result."""
        rows = [v for v in (*self.operands, *self.results) if not isinstance(v.type, EntryType)]
        _require(
            list(map(size_of, rows)) == list(sizes), f"the rows must have {list(sizes)} values"
        )


@irdl_op_definition
class LoadOp(JobOp):
    """A vector's values at the row's position."""

    name = "engine.load"
    TAKES: ClassVar = range(1, 2)

    def verify_sizes(self) -> None:
        self.expect(entry_of(self, VectorOp)["n"])


@irdl_op_definition
class MatvecOp(JobOp):
    """Of a tensor and a row. `add` adds it to a third operand, whose place it takes."""

    name = "engine.matvec"
    kind = prop_def(TextAttr)
    WORDS: ClassVar = _words(MatvecFn)
    TAKES: ClassVar = range(2, 4)

    def verify_sizes(self) -> None:
        n, k = (entry_of(self, TensorOp)[field] for field in "nk")
        self.expect(*{"set": (k, n), "add": (k, n, n), "greedy": (k, 2)}[self["kind"]])


@irdl_op_definition
class MapOp(JobOp):
    """A second operand repeats along the first; without one, `imm` is spelled as a float."""

    name = "engine.map"
    kind = prop_def(TextAttr)
    imm = opt_prop_def(TextAttr)
    distance = opt_prop_def(IntAttr)
    WORDS: ClassVar = _words(MapFn)
    TAKES: ClassVar = range(1, 3)

    def verify_sizes(self) -> None:
        n, *others = map(size_of, self.operands)
        self.expect(n, *others, n)
        seconds = len(others) + (self["imm"] is not None)
        _require(seconds == (MapFn[self["kind"].upper()] not in UNARY), "wrong operands for it")
        for period in others:
            repeats = period in (1, n) or (period < n and not period % LANES)
            _require(repeats, f"{period} values cannot repeat along {n}")
        if self["kind"] == "swap":
            distance = self["distance"] or 0
            is_whole = distance.bit_count() == 1 and not n % (2 * distance)
            _require(is_whole, "a swap needs a power of two whose double divides the row")
        _verify_float(self["imm"] or "0")


@irdl_op_definition
class ReduceOp(JobOp):
    """The `sum`, `dot` or `max` of a row, or its `greedy` beat."""

    name = "engine.reduce"
    kind = prop_def(TextAttr)
    WORDS: ClassVar = _words(ReduceFn)
    TAKES: ClassVar = range(1, 3)

    def verify_sizes(self) -> None:
        n, kind = size_of(self.operands[0]), self["kind"]
        self.expect(*[n] * (1 + (kind == "dot")), 1 + (kind == "greedy"))


@irdl_op_definition
class AppendOp(JobOp):
    """Of a block, keys and values."""

    name = "engine.append"
    TAKES: ClassVar = range(3, 4)
    GIVES: ClassVar = None

    def verify_sizes(self) -> None:
        block = entry_of(self, BlockOp)
        self.expect(*[block["heads"] * block["width"]] * 2)


@irdl_op_definition
class AttendOp(JobOp):
    """Of a block and the queries. `imm` scales the scores."""

    name = "engine.attend"
    imm = prop_def(TextAttr)
    TAKES: ClassVar = range(2, 3)

    def verify_sizes(self) -> None:
        block, n = entry_of(self, BlockOp), size_of(self.operands[1])
        self.expect(n, n)
        _require(not n % (block["heads"] * block["width"]), "the queries do not share the heads")
        _verify_float(self["imm"])


def _verify_float(text: str) -> None:
    try:
        fits = not 3.4028235e38 < abs(float(text)) < math.inf
    except ValueError:
        fits = False
    _require(fits, f"`{text}` is no f32")


ENGINE = Dialect(
    "engine",
    [
        *(ProgramOp, TensorOp, VectorOp, BlockOp, EmbedOp, PartOp, JoinOp, OutputOp),
        *(LoadOp, MatvecOp, MapOp, ReduceOp, AppendOp, AttendOp),
    ],
    [RowType, EntryType, NumbersAttr],
)
