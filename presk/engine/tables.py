"""The entries of the engine's tables: 64 bytes each, of little-endian u32 fields."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

LINE = 64
"""The bytes of a line of memory, of a beat of the store, and of an entry."""
LANES = 16
OFFSETS = 1 << 16
"""An operand is slot · OFFSETS + its beat in the slot."""
PER_BLOCK, TWO_WORDS = 8, 4
KNOBS = (PER_BLOCK | TWO_WORDS, PER_BLOCK)


class Table(IntEnum):
    JOBS = 0
    ROWS = 1
    SLOTS = 2
    TENSORS = 3
    VECTORS = 4
    BLOCKS = 5
    STORE = 6


class Op(IntEnum):
    LOAD = 1
    MATVEC = 2
    MAP = 3
    REDUCE = 4
    APPEND = 5
    ATTEND = 6


class MatvecFn(IntEnum):
    SET = 0
    ADD = 1
    GREEDY = 2


class MapFn(IntEnum):
    COPY = 0
    ADD = 1
    SUB = 2
    MUL = 3
    DIV = 4
    RDIV = 5
    MAX = 6
    SQRT = 7
    EXP = 8
    SWAP = 9


class ReduceFn(IntEnum):
    SUM = 0
    DOT = 1
    MAX = 2
    GREEDY = 3


class TensorFormat(IntEnum):
    F32 = 0
    INT8 = 1
    INT4 = 2


class CacheFormat(IntEnum):
    F32 = 0
    F16 = 1


UNARY = (MapFn.COPY, MapFn.SQRT, MapFn.EXP, MapFn.SWAP)
SLOW = (MapFn.DIV, MapFn.RDIV, MapFn.SQRT, MapFn.EXP)
FUNCTIONS: dict[int, type[IntEnum]] = {Op.MATVEC: MatvecFn, Op.MAP: MapFn, Op.REDUCE: ReduceFn}
ENTRY_TABLES: dict[int, Table] = {
    Op.LOAD: Table.VECTORS,
    Op.MATVEC: Table.TENSORS,
    Op.APPEND: Table.BLOCKS,
    Op.ATTEND: Table.BLOCKS,
}


class Job(NamedTuple):
    """A field that the op does not use is ignored."""

    op: int
    fn: int = 0
    dst: int = 0
    a: int = 0
    b: int = 0
    n: int = 0
    entry: int = 0
    imm: int = 0
    """The bits of an `f32`: see `float_bits`."""
    period: int = 0

    @property
    def operands(self) -> tuple[int, ...]:
        """Those among dst, a and b that the job uses."""
        if self.op == Op.LOAD:
            return (self.dst,)
        if self.op == Op.APPEND:
            return (self.a, self.b)
        pairs = self.op == Op.MAP and self.fn not in UNARY and self.period != 0
        is_dot = self.op == Op.REDUCE and self.fn == ReduceFn.DOT
        return (self.dst, self.a, self.b) if pairs or is_dot else (self.dst, self.a)


class Row(NamedTuple):
    region: int
    """The first logical line of the sequence's region."""
    position: int
    ring_index: int


class Slot(NamedTuple):
    first: int
    beats: int


class Tensor(NamedTuple):
    format: int
    line: int
    """Where it starts, on every channel."""
    n: int
    k: int


class Vector(NamedTuple):
    line: int
    stride: int
    """Lines a position; 0 for a constant."""


class Block(NamedTuple):
    offset: int
    """In lines, from the start of a region."""
    heads: int
    width: int
    format: int
    window: int


Entry = TypeVar("Entry", Job, Row, Slot, Tensor, Vector, Block)
ENTRY_KINDS: dict[Table, Any] = {
    Table.JOBS: Job,
    Table.ROWS: Row,
    Table.SLOTS: Slot,
    Table.TENSORS: Tensor,
    Table.VECTORS: Vector,
    Table.BLOCKS: Block,
}


def beats(count: int) -> int:
    return -(-count // LANES)


def operand(slot: int, offset: int = 0) -> int:
    return slot * OFFSETS + offset


def float_bits(value: float) -> int:
    return struct.unpack("<I", struct.pack("<f", value))[0]


def encode(entries: Iterable[Sequence[int]]) -> bytes:
    return b"".join(struct.pack(f"<{len(each)}I", *each).ljust(LINE, b"\0") for each in entries)


def decode(kind: type[Entry], data: bytes) -> list[Entry]:
    count = len(kind._fields)
    return [kind(*each) for each in struct.iter_unpack(f"<{count}I{LINE - 4 * count}x", data)]
