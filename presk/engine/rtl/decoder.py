"""Reads a job and the entries that it names, and works out its addresses, sizes and faults."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from amaranth import Cat, Const, Module, Mux, Signal, Value

from presk.engine import tables
from presk.engine.build import Build
from presk.engine.layout import MAX_HEAD_WIDTH, TILE_LINES
from presk.engine.rtl.memory import Config, line_bits
from presk.engine.rtl.wires import Ram, beats, chosen, delayed, least, wire, words
from presk.engine.tables import (
    ENTRY_KINDS,
    FUNCTIONS,
    LANES,
    UNARY,
    CacheFormat,
    MapFn,
    MatvecFn,
    Op,
    ReduceFn,
    Table,
    TensorFormat,
)

DECODING = 4
"""The cycles from a job's word to its decoded form: job, entries, sizes, addresses."""


class Decoded:
    """One row of one job. Everything holds for as long as `word` and `row` do."""

    def __init__(
        self,
        m: Module,
        build: Build,
        config: Config,
        rams: dict[Table, Ram],
        word: Value,
        row: Value,
        context: Value,
    ) -> None:
        self._m, self._build, self._rams, self._row, self._context = m, build, rams, row, context
        self._unknown: list[Value] = []
        self._outside: list[Value] = []
        self._count_bits = (LANES * build.store_beats).bit_length()

        job = self._read(Table.JOBS, word)
        self.op, self.fn, self.imm = job.op[:3], job.fn[:4], job.imm
        self._is = {op: wire(m, job.op == op) for op in Op}
        place = self._read(Table.ROWS, context * build.rows + row)
        self.n, self.period = (self._count(each) for each in (job.n, job.period))
        self.no_such_word = word >= build.table_entries

        self._vector(job, place)
        self._tensor(job)
        self._block(job, place, config)
        self._operands(job)
        self._codes(job)
        self.unknown = delayed(m, Cat(*self._unknown).any())
        self.outside = delayed(m, Cat(*self._outside).any())
        self.no_such_entry = delayed(
            m,
            (job.entry >= build.table_entries) & self._among(*tables.ENTRY_TABLES),
        )

    def is_op(self, op: Op) -> Value:
        return self._is[op]

    def _among(self, *ops: int) -> Value:
        return Cat(*(self._is[Op(op)] for op in ops)).any()

    def _read(self, table: Table, entry: Value) -> Any:
        return ENTRY_KINDS[table](*words(self._rams[table].read(entry)))

    def _count(self, value: Value) -> Value:
        """A number of values; one that no store holds saturates, and stays too large."""
        return self._saturated(value, self._count_bits)

    def _saturated(self, value: Value, bits: int) -> Value:
        return wire(self._m, Mux(value[bits:].any(), (1 << bits) - 1, value[:bits]))

    def _vector(self, job: Any, place: Any) -> None:
        vector = self._read(Table.VECTORS, job.entry)
        line = vector.line + delayed(self._m, place.position * vector.stride)
        self.vector_line = delayed(self._m, self._saturated(line, line_bits(self._build) - 1))

    def _tensor(self, job: Any) -> None:
        m, tensor = self._m, self._read(Table.TENSORS, job.entry)
        self.tensor_line, self.tensor_rows = tensor.line, tensor.n
        self.columns, self.format = self._count(tensor.k), tensor.format[:2]
        self.tiles = delayed(m, (self.columns + 63)[6:])
        self.tile_lines = delayed(m, chosen(self.format, [TILE_LINES[f] for f in TensorFormat]))
        is_odd = (tensor.format >= len(TensorFormat)) | (tensor.n == 0) | (tensor.k == 0)
        self._unknown.append(self._is[Op.MATVEC] & is_odd)

    def _block(self, job: Any, place: Any, config: Config) -> None:
        m, block = self._m, self._read(Table.BLOCKS, job.entry)
        ring_bits = self._build.max_ring_rows.bit_length()
        ring_rows, ring_index = config.ring_rows[:ring_bits], place.ring_index[:ring_bits]
        self.kv_heads = self._count(block.heads)
        self.head_beats = block.width[4 : MAX_HEAD_WIDTH.bit_length()]
        self.is_f16 = block.format[0]
        lines = wire(m, Mux(self.is_f16, (self.head_beats + 1)[1:], self.head_beats))
        self.row_lines = lines
        self.head_lines = delayed(m, ring_rows * lines)
        self.values_offset = delayed(m, self.kv_heads * self.head_lines)
        self.keys_line = delayed(m, place.region + block.offset)
        self.newest_line = delayed(m, ring_index * lines)
        self.cached = delayed(m, least(m, place.position + 1, block.window[:ring_bits]))
        oldest = wire(m, ring_index + 1 - self.cached)
        self.oldest_line = delayed(
            m, Mux(oldest < 0, oldest + ring_rows, oldest)[:ring_bits] * lines
        )
        self.cached_lines = delayed(m, self.cached * lines)

        is_odd = Cat(
            block.format >= len(CacheFormat),
            block.heads == 0,
            (block.width == 0) | (block.width[:4] != 0) | (block.width > MAX_HEAD_WIDTH),
            (block.window == 0) | (block.window > config.ring_rows),
            config.ring_rows > self._build.max_ring_rows,
            self._is[Op.ATTEND] & (self.n % self.kv_heads != 0),
        )
        uses_block = self._among(Op.APPEND, Op.ATTEND)
        self._unknown.append(uses_block & is_odd.any())
        self._outside.append(uses_block & (place.ring_index >= config.ring_rows))

    def _operands(self, job: Any) -> None:
        m, is_ = self._m, self._is
        heads = Mux(is_[Op.APPEND], self.kv_heads, self.n)
        in_heads = Cat(Const(0, 4), heads * self.head_beats)
        read = Mux(is_[Op.MATVEC], self.columns, self.n)
        read = delayed(m, self._count(Mux(self._among(Op.APPEND, Op.ATTEND), in_heads, read)))
        self.streamed = Mux(is_[Op.MATVEC], self.tensor_rows, read)
        """The values that pass through the vector unit."""
        self.reduces = wire(m, is_[Op.REDUCE] | is_[Op.MATVEC] & (self.fn == MatvecFn.GREEDY))
        written = Mux(self.reduces, 1, self._count(self.streamed))
        pairs = is_[Op.MAP] & ~_one_of(self.fn, UNARY) & (job.period != 0)
        has_b = pairs | is_[Op.APPEND] | is_[Op.REDUCE] & (self.fn == ReduceFn.DOT)
        self.dst = self._operand(job.dst, written, ~is_[Op.APPEND])
        self.a = self._operand(job.a, read, ~is_[Op.LOAD])
        self.b = self._operand(job.b, Mux(pairs, least(m, self.period, self.n), read), has_b)

    def _operand(self, operand: Value, count: Value, is_used: Value) -> Signal:
        """Its first beat in the stores of all contexts."""
        m, build = self._m, self._build
        offset, number = operand[:16], operand[16:]
        slot = self._read(Table.SLOTS, number)
        size = self._saturated(slot.beats, build.store_beats.bit_length())
        start = delayed(m, slot.first + self._row * size)
        end = wire(m, offset + beats(count))
        is_outside = (end > slot.beats) | (start + end > build.store_beats)
        self._outside.append(is_used & (is_outside | (number >= build.table_entries)))
        address = Signal(range(build.contexts * build.store_beats))
        m.d.sync += address.eq(self._context * build.store_beats + start + offset)
        return address

    def _codes(self, job: Any) -> None:
        is_ = self._is
        known = [is_[op] & (job.fn < (len(FUNCTIONS[op]) if op in FUNCTIONS else 1)) for op in Op]
        less = wire(self._m, (job.period - 1)[:32])
        cannot_swap = (job.period == 0) | (job.period & less).any() | (job.n & Cat(1, less)).any()
        cannot_repeat = ~_one_of(self.fn, UNARY) & (job.period != 1) & job.period[:4].any()
        self._unknown += [
            ~Cat(*known).any(),
            (job.n == 0) & ~self._among(Op.MATVEC, Op.APPEND),
            is_[Op.MAP] & Mux(self.fn == MapFn.SWAP, cannot_swap, cannot_repeat),
        ]


def _one_of(code: Value, codes: Sequence[int]) -> Value:
    return code.matches(*map(int, codes))
