"""Matvec: quantizes the activations once, then takes a line a cycle from every channel."""

from __future__ import annotations

from amaranth import Cat, Const, Module, Mux, Signal, Value

from presk.engine.arithmetic import LEAST_MAGNITUDE
from presk.engine.layout import GROUP, TILE
from presk.engine.rtl import floats
from presk.engine.rtl.cells import Cells
from presk.engine.rtl.client import Client, Surroundings
from presk.engine.rtl.wires import (
    BEAT,
    Ram,
    beats,
    chosen,
    delayed,
    first_lanes,
    index,
    least,
    like,
    wire,
    words,
)
from presk.engine.tables import LANES, TWO_WORDS, TensorFormat

_BEATS = TILE // LANES
_TERM_DEPTH = 3
"""The cycles from a line to its terms."""


def matvec(m: Module, engine: Surroundings, start: Value) -> Client:
    job, memory, cells, client = engine.job, engine.memory, engine.cells, engine.client()
    channels = cells.build.channels
    is_f32 = wire(m, job.format == TensorFormat.F32)
    is_int4 = wire(m, job.format == TensorFormat.INT4)
    _request(m, engine, client, start)

    step, tile = index(TILE - 1), like(job.tiles)
    loaded, activations, steps = _activations(m, engine, client, start, is_f32, tile)
    # A group's results leave one a cycle, and the next must not overtake them.
    leaving = index(channels)
    ends_tile = step + 1 == job.tile_lines
    ends_group = wire(m, ends_tile & (tile + 1 == job.tiles))
    m.d.comb += client.request.takes_answer.eq(loaded & ~(ends_group & (leaving > 1)))
    taken = wire(m, memory.answered & client.request.takes_answer)
    with m.If(taken):
        m.d.sync += step.eq(Mux(ends_tile, 0, step + 1))
        m.d.sync += tile.eq(Mux(ends_group, 0, tile + ends_tile))
    m.d.sync += leaving.eq(Mux(taken & ends_group, channels, leaving - (leaving != 0)))

    row = wire(m, (step - 1)[:4])
    rows = Cat(*(row == Mux(is_int4, lane // 2, lane) for lane in range(LANES)))
    adding = Mux(taken, Mux(is_f32, (1 << LANES) - 1, Mux(step == 0, 0, rows)), 0)
    is_first = (tile == 0) & (~is_f32 | (step == 0))
    shared = (
        is_f32,
        is_int4,
        delayed(m, taken & (step == 0)),
        delayed(m, row),
        Cat(*(x[:16] for x in words(activations))),
        steps,
        wire(m, chosen(delayed(m, step), words(activations))),
        delayed(m, adding, 1 + _TERM_DEPTH),
        delayed(m, is_first, 1 + _TERM_DEPTH),
    )
    sums = [cells.use(m, channel, delayed(m, line), *shared, cells=cells) for line in memory.lines]

    results, waiting = Signal(channels * BEAT), index(channels)
    finished = delayed(m, Mux(taken & ends_group, memory.count, 0), 2 + _TERM_DEPTH)
    with m.If(finished != 0):
        m.d.sync += [results.eq(Cat(*sums)), waiting.eq(finished)]
    with m.Elif(waiting != 0):
        m.d.sync += [results.eq(results[BEAT:]), waiting.eq(waiting - 1)]
    m.d.comb += [client.feed.valid.eq(waiting != 0), client.feed.beat.eq(results)]
    return client


def _request(m: Module, engine: Surroundings, client: Client, start: Value) -> None:
    job, request = engine.job, client.request
    size = delayed(m, job.tiles * job.tile_lines)
    groups, within = Signal(29), like(size)
    with m.If(start):
        m.d.sync += [groups.eq(beats(job.tensor_rows)), request.line.eq(job.tensor_line)]
    with m.Elif(request.valid & engine.memory.ready):
        m.d.sync += [within.eq(within + 1), request.line.eq(request.line + 1)]
        with m.If(within + 1 == size):
            m.d.sync += [within.eq(0), groups.eq(groups - request.count)]
    m.d.comb += [
        request.valid.eq(groups != 0),
        request.direct.eq(1),
        request.count.eq(least(m, groups, engine.cells.build.channels)),
    ]


def _activations(
    m: Module, engine: Surroundings, client: Client, start: Value, is_f32: Value, tile: Value
) -> tuple[Value, Value, Value]:
    """That all are loaded; and a cycle after `tile`, its values or codes and its two exponents."""
    job, cells = engine.job, engine.cells
    reading, loaded, remaining = Signal(), Signal(), like(job.columns)
    number = Signal(len(job.tiles) + 2)
    is_last = wire(m, reading & (number + 1 == job.tiles * _BEATS))
    count = least(m, remaining, LANES)
    with m.If(start):
        m.d.sync += [reading.eq(1), loaded.eq(0), number.eq(0), remaining.eq(job.columns)]
    with m.Elif(reading):
        m.d.sync += [reading.eq(~is_last), number.eq(number + 1), remaining.eq(remaining - count)]
    with m.If(delayed(m, is_last, 4)):
        m.d.sync += loaded.eq(1)
    m.d.comb += client.address.eq(job.a + number)

    beat = first_lanes(m, engine.stored, delayed(m, count))
    needs = delayed(m, _highest(m, [_covering_exponent(x) for x in words(beat)]))
    special = Cat(*map(floats.is_special, words(beat))).any()
    m.d.comb += client.not_finite.eq(delayed(m, delayed(m, reading) & special & ~is_f32))
    # The two beats of a block wait for the exponent that covers both.
    floor = _covering_exponent(floats.constant(LEAST_MAGNITUDE))
    two_words = (engine.config.knobs & TWO_WORDS).any()
    step, highest = Signal(8), _highest(m, [needs, delayed(m, needs), floor])
    with m.If(delayed(m, number[0], 2)):
        m.d.sync += step.eq(highest - 6 - 8 * two_words)
    values = delayed(m, beat, 3)
    codes = Cat(*(Cat(cells.use(m, code, x, step), Const(0, 16)) for x in words(values)))
    where, valid = delayed(m, number, 4), delayed(m, reading, 4)

    banks = []
    for bank in range(_BEATS):
        ram = Ram(m, BEAT + len(step), -(-cells.build.store_beats // _BEATS))
        ram.write(where[2:], Cat(Mux(is_f32, values, codes), step), valid & (where[:2] == bank))
        banks.append(ram.read(tile))
    return loaded, Cat(*(bank[:BEAT] for bank in banks)), Cat(banks[0][BEAT:], banks[2][BEAT:])


def _covering_exponent(x: Value) -> Value:
    """The least exponent e with |x| ≤ 127/64 · 2^e, biased."""
    return floats.exponent(x) + (x[:23] > 0x7E0000)


def _highest(m: Module, values: list[Value]) -> Value:
    if len(values) == 1:
        return wire(m, values[0])
    a, b = _highest(m, values[0::2]), _highest(m, values[1::2])
    return wire(m, Mux(a > b, a, b))


def code(m: Module, x: Value, step: Value) -> Value:
    """x / 2^step, rounded to an integer."""
    shift = wire(m, (step + 23 - floats.exponent(x))[:9])
    magnitude = floats.shifted_to_nearest(m, floats.significand(x), shift)[:16]
    return Mux(x[31], -magnitude, magnitude)[:16]


def channel(
    m: Module,
    line: Value,
    is_f32: Value,
    is_int4: Value,
    holds_scales: Value,
    row: Value,
    codes: Value,
    steps: Value,
    x: Value,
    adding: Value,
    is_first: Value,
    *,
    cells: Cells,
) -> Value:
    """The 16 sums of a channel's row group. `adding` and `is_first` come with a line's terms."""
    scales = Signal(BEAT)
    with m.If(holds_scales):
        m.d.sync += scales.eq(line)
    nibbles = words(line, 4)
    low = Cat(*(Cat(nibble, nibble[3].replicate(4)) for nibble in nibbles[:TILE]))
    pairs = words(scales)
    even_scales = chosen(wire(m, Mux(is_int4, Cat(0, row[:3]), row)), pairs)
    even = _row_term(m, cells, wire(m, Mux(is_int4, low, line)), codes, even_scales, steps)
    odd = _row_term(m, cells, line[BEAT // 2 :], codes, chosen(row[:3], pairs[1::2]), steps)
    quantized = Cat(even, Mux(is_int4, odd, even)).replicate(LANES // 2)
    products = cells.multiply(m, line, x.replicate(LANES))
    terms = wire(m, Mux(is_f32, delayed(m, products, _TERM_DEPTH), quantized))

    sums = [Signal(32) for _ in range(LANES)]
    for total, term, is_adding in zip(sums, words(terms), adding):
        added = cells.add(m, Mux(is_first, 0, total), term)
        m.d.sync += total.eq(Mux(is_adding, added, total))
    return Cat(*sums)


def _row_term(
    m: Module, cells: Cells, weights: Value, codes: Value, scales: Value, steps: Value
) -> Value:
    """What one row gains from a tile, `_TERM_DEPTH` cycles later."""
    bits = len(weights) // TILE
    blocks = zip(words(weights, GROUP * bits), words(codes, GROUP * 16))
    dots = Cat(*(cells.use(m, dot, w, x, bits=bits) for w, x in blocks))
    powers = Cat(*(Cat(Const(0, 23), step, 0) for step in words(steps, 8)))
    factors = cells.multiply(m, delayed(m, cells.widen(m, wire(m, scales))), delayed(m, powers))
    terms = delayed(m, cells.multiply(m, dots, delayed(m, factors)))
    return cells.add(m, *words(terms))


def dot(m: Module, weights: Value, codes: Value, *, bits: int) -> Value:
    """The exact sum of a block's products, rounded to `f32` two cycles later."""
    terms = [w.as_signed() * x.as_signed() for w, x in zip(words(weights, bits), words(codes, 16))]
    while len(terms) > 1:
        terms = [a + b for a, b in zip(terms[0::2], terms[1::2])]
    return delayed(m, floats.from_integer(m, delayed(m, terms[0])))
