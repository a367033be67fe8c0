"""The simulator, which defines what each job does to the store and the memory, bit for bit."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np

from presk.engine import arithmetic as fp
from presk.engine import layout
from presk.engine.build import Build
from presk.engine.cycles import CycleModel
from presk.engine.layout import GROUP, TILE, Config
from presk.engine.tables import (
    ENTRY_KINDS,
    FUNCTIONS,
    LANES,
    LINE,
    OFFSETS,
    TWO_WORDS,
    UNARY,
    Block,
    CacheFormat,
    Job,
    MapFn,
    MatvecFn,
    Op,
    ReduceFn,
    Row,
    Table,
    TensorFormat,
    beats,
    decode,
)


class Cause(IntEnum):
    CODE = 1
    """An unknown code, or a size that the job cannot have."""
    ADDRESS = 2
    NOT_FINITE = 3
    OVERLAP = 4
    """A job writes what it has yet to read. A circuit need not notice."""


class Fault(Exception):
    """The job that stopped a run. What it had written by then is undefined."""

    def __init__(self, cause: Cause, why: str) -> None:
        super().__init__(why)
        self.cause, self.why, self.word = cause, why, 0

    def __str__(self) -> str:
        return f"fault at job word {self.word}: {self.why}"


class Simulator:
    """The five device calls. Tables, stores and memory start as zeros."""

    def __init__(self, build: Build) -> None:
        self.build = build
        self.stores = np.zeros((build.contexts, build.store_beats, LANES), fp.F32)
        self.tables: dict[int, list[Any]] = {
            table: decode(kind, bytes(LINE)) * build.table_entries
            for table, kind in ENTRY_KINDS.items()
        }
        self.rows = [[Row(0, 0, 0)] * build.rows for _ in range(build.contexts)]
        self.configure(Config((0,) * build.channels))

    def configure(self, config: Config) -> None:
        """Also clears the memory."""
        self.config = config
        self.memory = [np.zeros((lines, LINE), np.uint8) for lines in config.channel_lines]

    def write_table(self, table: int, first: int, data: bytes, context: int = 0) -> None:
        """The rows and the store belong to `context`; the other tables are shared."""
        end = first + len(data) // LINE
        if table == Table.STORE:
            self.stores[context, first:end] = np.frombuffer(data, "<f4").reshape(-1, LANES)
        else:
            entries = self.rows[context] if table == Table.ROWS else self.tables[table]
            entries[first:end] = decode(ENTRY_KINDS[Table(table)], data)

    def write_memory(self, channel: int, line: int, data: bytes | np.ndarray) -> None:
        lines = np.frombuffer(data, np.uint8).reshape(-1, LINE)
        self.memory[channel][line : line + len(lines)] = lines

    def run(self, first: int, count: int, rows: int = 1, context: int = 0) -> int:
        """Runs each of `count` jobs for each of the first `rows` rows. Returns modelled cycles."""
        model = CycleModel(self.build, self.tables[Table.TENSORS], self.tables[Table.BLOCKS])
        cycles = 0
        for word in range(first, first + count):
            try:
                job = self.entry(Table.JOBS, word)
                for index, row in enumerate(self.rows[context][:rows]):
                    _RowOfJob(self, self.stores[context], index, row, job).run()
                    cycles += model.cost(job, row.position).cycles
            except Fault as fault:
                fault.word = word
                raise
        return cycles

    def read_store(self, first: int, count: int, context: int = 0) -> bytes:
        return self.stores[context, first : first + count].tobytes()

    def entry(self, table: Table, index: int) -> Any:
        if index >= self.build.table_entries:
            raise Fault(Cause.ADDRESS, f"table {table.value} has no entry {index}")
        return self.tables[table][index]


def _require(holds: bool | np.bool_, cause: Cause, why: str) -> None:
    if not holds:
        raise Fault(cause, why)


class _RowOfJob:
    def __init__(
        self, engine: Simulator, store: np.ndarray, index: int, row: Row, job: Job
    ) -> None:
        self.engine, self.store, self.index, self.row, self.job = engine, store, index, row, job
        self.config, self.hard = engine.config, engine.build.hard
        self.sources: list[tuple[slice, bool]] = []

    def run(self) -> None:
        job = self.job
        _require(job.op in _OPS, Cause.CODE, f"unknown op {job.op}")
        known = len(FUNCTIONS[job.op]) if job.op in FUNCTIONS else 1
        _require(job.fn < known, Cause.CODE, f"unknown fn {job.fn} of op {job.op}")
        _require(job.n > 0 or job.op in (Op.MATVEC, Op.APPEND), Cause.CODE, "n is 0")
        _OPS[job.op](self)

    def beats_of(self, operand: int, count: int) -> slice:
        number, offset = divmod(operand, OFFSETS)
        slot = self.engine.entry(Table.SLOTS, number)
        first = slot.first + self.index * slot.beats + offset
        inside = offset + beats(count) <= slot.beats and first + beats(count) <= len(self.store)
        _require(inside, Cause.ADDRESS, f"{count} values at beat {offset} leave slot {number}")
        return slice(first, first + beats(count))

    def read(self, operand: int, count: int, in_place: bool = False) -> np.ndarray:
        """With `in_place`, the result may start where this operand does."""
        self.sources.append((where := self.beats_of(operand, count), in_place))
        return self.store[where].reshape(-1)[:count].copy()

    def write(self, values: np.ndarray) -> None:
        where = self.beats_of(self.job.dst, len(values))
        for source, in_place in self.sources:
            apart = source.stop <= where.start or where.stop <= source.start
            is_safe = apart or (in_place and source.start == where.start)
            _require(is_safe, Cause.OVERLAP, "the result overlaps an operand")
        self.store[where] = fp.padded(values, LANES).reshape(-1, LANES)

    def places(self, lines: np.ndarray) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each channel: its memory, which of the logical `lines` it has, and where."""
        channels, within = self.config.place(lines)
        inside = (lines >= self.config.space) & (
            within < np.take(self.config.channel_lines, channels)
        )
        _require(inside.all(), Cause.ADDRESS, "a line lies outside the memory")
        memories = enumerate(self.engine.memory)
        return [(memory, channels == c, within[channels == c]) for c, memory in memories]

    def fetch(self, lines: np.ndarray) -> np.ndarray:
        data = np.empty((*lines.shape, LINE), np.uint8)
        for memory, which, where in self.places(lines):
            data[which] = memory[where]
        return data

    def load(self) -> None:
        vector, n = self.engine.entry(Table.VECTORS, self.job.entry), self.job.n
        self.beats_of(self.job.dst, n)
        first = vector.line + self.row.position * vector.stride
        _require(first < 1 << 32, Cause.ADDRESS, "a line lies outside the memory")
        self.write(self.fetch(first + np.arange(beats(n))).view("<f4").reshape(-1)[:n])

    def matvec(self) -> None:
        job, tensor = self.job, self.engine.entry(Table.TENSORS, self.job.entry)
        _require(tensor.format in layout.TILE_LINES, Cause.CODE, f"unknown format {tensor.format}")
        _require(tensor.n > 0 and tensor.k > 0, Cause.CODE, f"tensor {job.entry} is empty")
        x = fp.padded(self.read(job.a, tensor.k), TILE)
        target = self.beats_of(job.dst, 1 if job.fn == MatvecFn.GREEDY else tensor.n)
        memories, size = self.engine.memory, layout.group_lines(tensor)
        streams = []
        for channel, memory in enumerate(memories[: beats(tensor.n)]):
            end = tensor.line + size * len(range(channel, beats(tensor.n), len(memories)))
            _require(end <= len(memory), Cause.ADDRESS, f"tensor {job.entry} leaves the memory")
            streams.append(memory[tensor.line : end].reshape(-1, size, LINE))
        groups = np.empty((beats(tensor.n), LANES), fp.F32)
        for channel, stream in enumerate(streams):
            groups[channel :: len(memories)] = self.product(stream, tensor.format, x)
        y = groups.reshape(-1)[: tensor.n]
        if job.fn == MatvecFn.ADD:
            y = fp.add(self.store[target].reshape(-1)[: tensor.n], y)
        self.write(fp.greedy_beat(y) if job.fn == MatvecFn.GREEDY else y)

    def product(self, groups: np.ndarray, format: int, x: np.ndarray) -> np.ndarray:
        if format == TensorFormat.F32:
            columns = groups.view("<f4").transpose(1, 0, 2)
            return fp.running_sum(fp.mul(columns, x[:, None, None], self.hard))
        _require(np.isfinite(x).all(), Cause.NOT_FINITE, "a value to quantize is not finite")
        codes, steps = fp.quantize(x, bool(self.config.knobs & TWO_WORDS))
        weights, scales = layout.unpack_codes(groups, format)
        dots = np.einsum("gtrbk,tbk->gtrb", weights, codes.reshape(-1, 2, GROUP))
        factors = fp.mul(scales.astype(fp.F32), steps.reshape(-1, 1, 2), self.hard)
        terms = fp.mul(dots.astype(fp.F32), factors, self.hard)
        return fp.running_sum(fp.add(terms[..., 0], terms[..., 1]).transpose(1, 0, 2))

    def map(self) -> None:
        fn, n, period = self.job.fn, self.job.n, self.job.period
        if fn == MapFn.SWAP:
            is_whole = period.bit_count() == 1 and n % (2 * period) == 0
            _require(is_whole, Cause.CODE, f"{n} values cannot be swapped at distance {period}")
            return self.write(self.read(self.job.a, n)[np.arange(n) ^ period])
        is_known = fn in UNARY or period == 1 or period % LANES == 0
        _require(is_known, Cause.CODE, f"the period {period} is no multiple of 16")
        a = self.read(self.job.a, n, in_place=True)
        if fn in UNARY:
            return self.write(
                a if fn == MapFn.COPY else fp.sqrt(a) if fn == MapFn.SQRT else fp.exp(a)
            )
        b = fp.floats(self.job.imm)
        if period:
            b = self.read(self.job.b, min(period, n), in_place=period >= n)[np.arange(n) % period]
        self.write(fp.mul(a, b, self.hard) if fn == MapFn.MUL else _BINARY[fn](a, b))

    def reduce(self) -> None:
        job = self.job
        a = self.read(job.a, job.n, in_place=True)
        if job.fn == ReduceFn.GREEDY:
            return self.write(fp.greedy_beat(a))
        if job.fn == ReduceFn.DOT:
            a = fp.mul(a, self.read(job.b, job.n, in_place=True), self.hard)
        self.write((fp.largest if job.fn == ReduceFn.MAX else fp.lane_sum)(a[None]))

    def block(self) -> Block:
        block, ring_rows = self.engine.entry(Table.BLOCKS, self.job.entry), self.config.ring_rows
        _require(block.format <= CacheFormat.F16, Cause.CODE, f"unknown format {block.format}")
        is_whole = block.heads > 0 and block.width > 0 and block.width % LANES == 0
        _require(is_whole, Cause.CODE, f"block {self.job.entry} has no whole heads")
        is_narrow = block.width <= layout.MAX_HEAD_WIDTH
        _require(is_narrow, Cause.CODE, f"a head has at most {layout.MAX_HEAD_WIDTH} values")
        _require(0 < block.window <= ring_rows, Cause.CODE, "the window does not fit the ring")
        _require(self.row.ring_index < ring_rows, Cause.ADDRESS, "the ring index leaves the ring")
        return block

    def cache_lines(self, block: Block, count: int) -> np.ndarray:
        """Of the last `count` positions: [keys or values, head, position, line]."""
        ring_rows, size = self.config.ring_rows, layout.row_lines(block)
        ring = (self.row.ring_index + np.arange(1 - count, 1)) % ring_rows
        rows = np.arange(2 * block.heads).reshape(2, -1, 1) * ring_rows + ring
        return self.row.region + block.offset + rows[..., None] * size + np.arange(size)

    def append(self) -> None:
        block = self.block()
        both = [self.read(each, block.heads * block.width) for each in (self.job.a, self.job.b)]
        rows = np.stack(both).reshape(2, block.heads, 1, block.width)
        if block.format == CacheFormat.F16:
            rows = fp.narrow(rows)
        lines = self.cache_lines(block, 1)
        data = fp.padded(rows.view(np.uint8), LINE).reshape(*lines.shape, LINE)
        for memory, which, where in self.places(lines):
            memory[where] = data[which]

    def attend(self) -> None:
        job, block = self.job, self.block()
        _require(job.n % block.heads == 0, Cause.CODE, f"{job.n} heads cannot share {block.heads}")
        q = self.read(job.a, job.n * block.width).reshape(block.heads, -1, 1, block.width)
        data = self.fetch(self.cache_lines(block, min(self.row.position + 1, block.window)))
        cached = data.view("<f2" if block.format == CacheFormat.F16 else "<f4")
        rows = cached.reshape(2, block.heads, 1, data.shape[2], -1)[..., : block.width]
        keys, values = rows.astype(fp.F32)
        scores = fp.mul(fp.lane_sum(fp.mul(q, keys, self.hard)), fp.floats(job.imm), self.hard)
        p = fp.exp(fp.sub(scores, fp.largest(scores)[..., None]))
        mixed = fp.running_sum(np.moveaxis(fp.mul(p[..., None], values, self.hard), 2, 0))
        self.write(fp.div(mixed, fp.lane_sum(p)[..., None]).reshape(-1))


_BINARY: dict[int, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    MapFn.ADD: fp.add,
    MapFn.SUB: fp.sub,
    MapFn.DIV: fp.div,
    MapFn.RDIV: lambda a, b: fp.div(b, a),
    MapFn.MAX: fp.maximum,
}
_OPS: dict[int, Callable[[_RowOfJob], None]] = {
    Op.LOAD: _RowOfJob.load,
    Op.MATVEC: _RowOfJob.matvec,
    Op.MAP: _RowOfJob.map,
    Op.REDUCE: _RowOfJob.reduce,
    Op.APPEND: _RowOfJob.append,
    Op.ATTEND: _RowOfJob.attend,
}
