"""Random jobs for the engine, run on a circuit and on the simulator, and compared after each."""

from __future__ import annotations

import numpy as np
from rtl_device import Circuit

from presk.engine import layout
from presk.engine.layout import Config
from presk.engine.simulator import Cause, Fault, Simulator
from presk.engine.tables import (
    KNOBS,
    LANES,
    LINE,
    Block,
    Job,
    MapFn,
    Op,
    Row,
    Slot,
    Table,
    Tensor,
    TensorFormat,
    Vector,
    beats,
    encode,
    float_bits,
    operand,
)

ROWS, SLOT_BEATS = 2, 48
STORE_BEATS = 3 * ROWS * SLOT_BEATS
_BASE, _SPACE_LINES, _REGION = 4096, 32768, 12000
CORNERS = np.array(
    [
        *(0, 1, 0x007FFFFF, 0x00800000, 0x00800001, 0x00FFFFFF, 0x01000000, 0x0D800000),
        *(0x33000000, 0x33800000, 0x387FC000, 0x387FE000, 0x3F000000, 0x3F7FFFFF, 0x3F800000),
        *(0x3F800001, 0x3FFE0000, 0x3FFE0001, 0x3FFFFFFF, 0x40000000, 0x42AE0000, 0x42AE0001),
        *(0x42B00000, 0x42B00001, 0x477FE000, 0x477FF000, 0x7F000000, 0x7F7FFFFF, 0x7F800000),
        *(0x7F800001, 0x7FC00000),
    ],
    np.uint32,
)
"""The edges of the subnormals, of `f16`, of a block's scale, of exp and of the finite numbers."""


def random_floats(rng: np.random.Generator, count: int, kind: int) -> np.ndarray:
    """Kind 0 and 1 are tame, 2 has many ties, 3 is any finite number, 4 has every corner."""
    if kind < 3:
        normal = rng.standard_normal(count) * 2.0 ** rng.integers(-3 - 12 * kind, 4, count)
        return (np.round(normal * 2**12) / 64 if kind == 2 else normal).astype("<f4")
    signs = rng.integers(0, 2, count, np.uint32) << 31
    bits = rng.integers(0, 0x7F800000, count, np.uint32)
    corners = rng.choice(CORNERS if kind == 4 else CORNERS[CORNERS < 0x7F800000], count)
    return (np.where(rng.random(count) < 0.3, corners, bits) | signs).view("<f4")


class Pair:
    """A circuit and a simulator that are told the same."""

    def __init__(self, circuit: Circuit, seed: int) -> None:
        self.rng, self.build = np.random.default_rng(seed), circuit.build
        self.circuit, self.simulator = circuit, Simulator(circuit.build)
        self.context = self.number(self.build.contexts)
        self.config = Config(
            (_BASE + _SPACE_LINES // self.build.channels,) * self.build.channels,
            knobs=KNOBS[self.number(2)],
            space=self.number(100),
            base=_BASE,
            granule_log2=self.number(4) * (self.number(3) == 0),
            ring_rows=1 + self.number(40),
        )
        for device in (self.circuit, self.simulator):
            device.configure(self.config)
        slots = [Slot(k * ROWS * SLOT_BEATS, SLOT_BEATS) for k in range(3)]
        self.write_table(Table.SLOTS, encode([*slots, Slot(0, 0)]))
        for table in (Table.TENSORS, Table.VECTORS, Table.BLOCKS):
            self.write_table(table, bytes(2 * LINE))
        self.write_rows()

    def number(self, end: int) -> int:
        return int(self.rng.integers(end))

    def write_table(self, table: Table, data: bytes, first: int = 0) -> None:
        for device in (self.circuit, self.simulator):
            device.write_table(table, first, data, self.context)

    def write_rows(self) -> None:
        ring_rows, positions = self.config.ring_rows, [self.number(90) for _ in range(ROWS)]
        self.rows = [
            Row(self.config.space + 500 + row * _REGION, position, position % ring_rows)
            for row, position in enumerate(positions)
        ]
        self.write_table(Table.ROWS, encode(self.rows))

    def write_space(self, first: int, data: np.ndarray) -> None:
        lines = data.view(np.uint8).reshape(-1, LINE)
        channels, places = self.config.place(first + np.arange(len(lines)))
        for device in (self.circuit, self.simulator):
            for channel, memory in enumerate(device.memory):
                memory[places[channels == channel]] = lines[channels == channel]

    def draw(self, op: Op) -> Job:
        """A valid job, with fresh values in the store and in the memory that it reads."""
        kind, n = self.number(5), 1 + self.number(LANES * (SLOT_BEATS - 4))
        dst, a, b = (operand(slot, self.number(4)) for slot in range(3))
        self.write_table(Table.STORE, random_floats(self.rng, LANES * STORE_BEATS, kind).tobytes())
        self.write_rows()
        job = Job(op, 0, dst, a, b, n, imm=int(random_floats(self.rng, 1, kind).view("<u4")[0]))
        if op == Op.LOAD:
            self.write_space(self.config.space, random_floats(self.rng, LANES * 400, kind))
            vector = Vector(self.config.space + self.number(50), self.number(4))
            self.write_table(Table.VECTORS, encode([vector]))
            return job
        if op == Op.MATVEC:
            self._draw_tensor(kind)
            return job._replace(fn=self.number(3))
        if op == Op.REDUCE:
            return job._replace(fn=self.number(4))
        return self._draw_map(job) if op == Op.MAP else self._draw_block(job, kind)

    def _draw_map(self, job: Job) -> Job:
        fn = self.number(len(MapFn))
        if fn == MapFn.SWAP:
            period = 1 << self.number(8)
            return job._replace(fn=fn, period=period, n=2 * period * (job.n // (2 * period) or 1))
        period = (0, 1, LANES * (1 + self.number(4)), LANES * beats(job.n))[self.number(4)]
        return job._replace(fn=fn, period=period, dst=job.a if self.number(3) == 0 else job.dst)

    def _draw_tensor(self, kind: int) -> None:
        rng, n, k = self.rng, 1 + self.number(150), 1 + self.number(200)
        tensor = Tensor(self.number(3), self.number(50), n, k)
        if tensor.format == TensorFormat.F32:
            groups = layout.pack_floats(random_floats(rng, n * k, kind).reshape(n, k))
        else:
            shape = (beats(n), layout.tiles(k), layout.TILE_LINES[tensor.format], LINE)
            tiles = rng.integers(0, 256, shape, np.uint8)
            if kind < 3:
                tiles[:, :, 0] = rng.standard_normal((*shape[:2], 32)).astype("<f2").view(np.uint8)
            groups = tiles.reshape(beats(n), -1, LINE)
        for channel, lines in enumerate(layout.deal(groups, self.build.channels)):
            for device in (self.circuit, self.simulator):
                device.write_memory(channel, tensor.line, lines.tobytes())
        self.write_table(Table.TENSORS, encode([tensor]))

    def _draw_block(self, job: Job, kind: int) -> Job:
        width = LANES * (1, 1, 2, 3, 4, 5, 16)[self.number(7)]
        most = LANES * (SLOT_BEATS - 4) // width
        heads = 1 + self.number(min(most, 5))
        ring_rows = self.config.ring_rows
        block = Block(self.number(9), heads, width, self.number(2), 1 + self.number(ring_rows))
        self.write_table(Table.BLOCKS, encode([block]))
        for row in self.rows:
            count = layout.block_lines(block, ring_rows) * LANES * (1 + block.format)
            with np.errstate(all="ignore"):
                values = random_floats(self.rng, count, kind).astype(("<f4", "<f2")[block.format])
            self.write_space(row.region + block.offset, values)
        n = heads * (1 + self.number(min(most // heads, 4)))
        return job._replace(n=n, imm=float_bits(width**-0.5) if kind < 3 else job.imm)

    def compare(self, job: Job, rows: int = ROWS) -> tuple[int, int] | Cause:
        """The circuit's cycles and the model's, or the cause of the fault that both raise."""
        self.write_table(Table.JOBS, encode([job]), first=1)
        outcomes: list[int | Fault] = []
        for device in (self.circuit, self.simulator):
            try:
                outcomes.append(device.run(1, 1, rows, self.context))
            except Fault as fault:
                outcomes.append(fault)
        got, wanted = outcomes
        if isinstance(wanted, Fault) and wanted.cause == Cause.OVERLAP:
            return wanted.cause
        if isinstance(got, Fault) or isinstance(wanted, Fault):
            assert isinstance(got, Fault) and isinstance(wanted, Fault), f"{job}: {got}, {wanted}"
            assert got.word == wanted.word == 1, f"{job}: a fault at word {got.word}"
            return got.cause
        stores = (
            d.read_store(0, STORE_BEATS, self.context) for d in (self.circuit, self.simulator)
        )
        require_equal(*stores, f"the store after {job}")
        for channel, memories in enumerate(zip(self.circuit.memory, self.simulator.memory)):
            require_equal(*memories, f"channel {channel} after {job}")
        return got, wanted


def require_equal(got: bytes | np.ndarray, wanted: bytes | np.ndarray, what: str) -> None:
    ours, theirs = np.frombuffer(got, "<u4"), np.frombuffer(wanted, "<u4")
    if len(wrong := np.flatnonzero(ours != theirs)):
        where = f"line {wrong[0] // LANES}, lane {wrong[0] % LANES}"
        values = f"{ours[wrong[0]]:#010x}, not {theirs[wrong[0]]:#010x}"
        raise AssertionError(f"{what} differs in {len(wrong)} words; at {where} it is {values}")
