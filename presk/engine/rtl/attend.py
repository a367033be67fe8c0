"""Attend: several query heads side by side under one controller, each on 16 lanes.

A round of heads loads its queries, scores the keys, weighs the values and divides. The lines
arrive in bursts, one for each head in turn, while the heads work through the bursts before.
"""

from __future__ import annotations

from amaranth import Cat, Module, Mux, Signal, Value

from presk.engine.arithmetic import INFINITY, SIGN
from presk.engine.layout import MAX_HEAD_WIDTH
from presk.engine.rtl import slow
from presk.engine.rtl.cells import Cells
from presk.engine.rtl.client import Client, Surroundings
from presk.engine.rtl.floats import negated
from presk.engine.rtl.wires import (
    BEAT,
    FOLDS,
    Ram,
    chosen,
    delayed,
    index,
    least,
    like,
    wire,
    words,
)
from presk.engine.tables import LANES

_SCORE_DEPTH = 4 + FOLDS
"""The cycles from a key's last beat to its score."""
_WEIGHT_DEPTH = 2 + slow.DEPTH
"""The cycles from asking for a score to its exponential."""


def attend(m: Module, engine: Surroundings, start: Value) -> Client:
    job, memory, cells, client = engine.job, engine.memory, engine.cells, engine.client()
    side_by_side = cells.build.attend_lanes // LANES
    _request(m, engine, client, start, side_by_side)

    remaining, head, beat = like(job.n), index(side_by_side), like(job.head_beats)
    row, scored, asked, weighed = (like(job.cached) for _ in range(4))
    active = least(m, remaining, side_by_side)
    ends_row = wire(m, beat + 1 == job.head_beats)
    ends_rows, ends_heads = ends_row & (row + 1 == job.cached), ends_row & (head + 1 == active)
    wants_beat, takes_beat, steps_heads, divisor_known = Signal(), Signal(), Signal(), Signal()
    took_beat = delayed(m, takes_beat)

    with m.FSM() as round_:
        with m.State("idle"), m.If(start):
            m.d.sync += [remaining.eq(job.n), client.address.eq(job.a)]
            m.next = "queries"
        with m.State("queries"):
            m.d.comb += steps_heads.eq(1)
            m.d.sync += client.address.eq(client.address + 1)
            with m.If(ends_heads):
                m.next = "settle"
        with m.State("settle"):
            m.next = "keys"
        with m.State("keys"):
            m.d.comb += wants_beat.eq(1)
            with m.If(takes_beat & ends_rows):
                m.next = "values"
        with m.State("values"):
            m.d.comb += wants_beat.eq(row < weighed)
            with m.If(takes_beat & ends_rows):
                m.next = "sums"
        with m.State("sums"), m.If(divisor_known & ~took_beat):
            m.next = "divide"
        with m.State("divide"):
            m.d.comb += [client.feed.valid.eq(1), steps_heads.eq(engine.takes_feed)]
            with m.If(steps_heads & ends_heads):
                m.d.sync += remaining.eq(remaining - active)
                with m.If(remaining == active):
                    m.next = "idle"
                with m.Else():
                    m.next = "queries"
    with m.If(takes_beat | steps_heads):
        m.d.sync += beat.eq(Mux(ends_row, 0, beat + 1))
    with m.If(takes_beat & ends_row):
        m.d.sync += row.eq(Mux(ends_rows, 0, row + 1))
    with m.If(steps_heads & ends_row):
        m.d.sync += head.eq(Mux(ends_heads, 0, head + 1))

    loads, weighs, divides = (round_.ongoing(name) for name in ("queries", "values", "divide"))
    has_score = delayed(m, takes_beat & ends_row & ~weighs, _SCORE_DEPTH)
    asks = wire(m, (scored == job.cached) & (asked != scored))
    has_weight = delayed(m, asks, _WEIGHT_DEPTH)
    folds_weights = delayed(m, has_weight & (weighed + 1 == job.cached))
    has_divisor = delayed(m, folds_weights, FOLDS)
    with m.If(loads | round_.ongoing("idle")):
        m.d.sync += Cat(scored, asked, weighed, divisor_known).eq(0)
    with m.Else():
        m.d.sync += [
            scored.eq(scored + has_score),
            asked.eq(asked + asks),
            weighed.eq(weighed + has_weight),
            divisor_known.eq(divisor_known | has_divisor),
        ]

    filled, swaps, line = _bursts(m, engine, client, wants_beat, takes_beat, beat[0], ends_row)
    controls = {
        "lines": Cat(*memory.lines),
        "swaps": swaps,
        "line": line,
        "is_f16": job.is_f16,
        "query": engine.stored,
        "query_beat": delayed(m, beat),
        "beat": beat,
        "row": row,
        "weighs": delayed(m, weighs),
        "adds": delayed(m, takes_beat, 2),
        "is_first": delayed(m, Mux(weighs, row == 0, beat == 0), 2),
        "sum_beat": Mux(divides, beat, delayed(m, Mux(weighs, beat, 0), 2)),
        "scale": job.imm,
        "clears": loads,
        "has_score": has_score,
        "scored": scored,
        "asked": asked,
        "has_weight": has_weight,
        "weighed": weighed,
        "folds_weights": folds_weights,
        "has_divisor": has_divisor,
    }
    results = []
    for number in range(side_by_side):
        own = (filled[number], delayed(m, loads & (head == number)))
        results.append(cells.use(m, attention_head, *own, *controls.values(), cells=cells))
    m.d.comb += Cat(client.feed.beat, client.feed.divisor).eq(chosen(head, results))
    return client


def _request(
    m: Module, engine: Surroundings, client: Client, start: Value, side_by_side: int
) -> None:
    """Asks for each round's keys and then its values, oldest first, a burst for each head."""
    job, request = engine.job, client.request
    remaining, head, of_values = like(job.n), index(side_by_side), Signal()
    cursor, lines = like(job.head_lines), like(job.cached_lines)
    # A query head moves on to the next cached head when `share` reaches n, which saves a division.
    share, offset = like(job.n), like(job.values_offset)
    round_share, round_offset = like(share), like(offset)
    moves_on = wire(m, share + job.kv_heads >= job.n)
    next_share = wire(m, Mux(moves_on, 0, share + job.kv_heads))
    next_offset = wire(m, offset + Mux(moves_on, job.head_lines, 0))
    active = least(m, remaining, side_by_side)
    widest = Mux(engine.config.granule_log2 == 0, engine.cells.build.channels, 1)
    to_wrap = (job.head_lines - cursor)[: len(cursor)]
    m.d.comb += [
        request.valid.eq(remaining != 0),
        request.line.eq(job.keys_line + Mux(of_values, job.values_offset, 0) + offset + cursor),
        request.count.eq(least(m, least(m, lines, to_wrap), widest)),
        request.mark.eq(head + 1 == active),
    ]
    rewind = [cursor.eq(job.oldest_line), lines.eq(job.cached_lines)]
    with m.If(start):
        m.d.sync += [remaining.eq(job.n), *rewind]
        m.d.sync += Cat(share, offset, round_share, round_offset).eq(0)
    with m.Elif(request.valid & engine.memory.ready):
        m.d.sync += [head.eq(head + 1), share.eq(next_share), offset.eq(next_offset)]
        with m.If(request.mark):
            m.d.sync += [head.eq(0), share.eq(round_share), offset.eq(round_offset)]
            m.d.sync += cursor.eq(Mux(request.count == to_wrap, 0, cursor + request.count))
            m.d.sync += lines.eq(lines - request.count)
            with m.If(request.count == lines):
                m.d.sync += [of_values.eq(~of_values), *rewind]
                with m.If(of_values):
                    m.d.sync += remaining.eq(remaining - active)
                    m.d.sync += [share.eq(next_share), round_share.eq(next_share)]
                    m.d.sync += [offset.eq(next_offset), round_offset.eq(next_offset)]


def _bursts(
    m: Module,
    engine: Surroundings,
    client: Client,
    wants_beat: Value,
    takes_beat: Signal,
    is_upper: Value,
    ends_row: Value,
) -> tuple[list[Value], Value, Value]:
    """Which head gets the answer; when all move to their next burst; and the line within it."""
    memory, build = engine.memory, engine.cells.build
    side_by_side = build.attend_lanes // LANES
    head, line = index(side_by_side), index(build.channels)
    arrived, unread = index(build.channels), index(build.channels)
    ends_line = wire(m, takes_beat & (~engine.job.is_f16 | is_upper | ends_row))
    swaps = wire(m, (arrived != 0) & (unread == ends_line))
    m.d.comb += [
        takes_beat.eq(wants_beat & (unread != 0)),
        client.request.takes_answer.eq((arrived == 0) | swaps),
    ]
    with m.If(swaps):
        m.d.sync += [unread.eq(arrived), line.eq(0), arrived.eq(0)]
    with m.Elif(ends_line):
        m.d.sync += [unread.eq(unread - 1), line.eq(line + 1)]
    fills = wire(m, memory.answered & client.request.takes_answer)
    with m.If(fills):
        m.d.sync += head.eq(Mux(memory.mark, 0, head + 1))
        m.d.sync += arrived.eq(Mux(memory.mark, memory.count, 0))
    return [fills & (head == number) for number in range(side_by_side)], swaps, line


def attention_head(
    m: Module,
    fills: Value,
    loads_query: Value,
    lines: Value,
    swaps: Value,
    line: Value,
    is_f16: Value,
    query: Value,
    query_beat: Value,
    beat: Value,
    row: Value,
    weighs: Value,
    adds: Value,
    is_first: Value,
    sum_beat: Value,
    scale: Value,
    clears: Value,
    has_score: Value,
    scored: Value,
    asked: Value,
    has_weight: Value,
    weighed: Value,
    folds_weights: Value,
    has_divisor: Value,
    *,
    cells: Cells,
) -> Value:
    """Beat `sum_beat` of the weighed values, and the sum of the weights."""
    arrived, burst = like(lines), like(lines)
    m.d.sync += [arrived.eq(Mux(fills, lines, arrived)), burst.eq(Mux(swaps, arrived, burst))]
    cached = wire(m, chosen(line, words(burst, BEAT)))
    halves = wire(m, chosen(beat[0], words(cached, BEAT // 2)))
    x = delayed(m, Mux(is_f16, cells.widen(m, halves), cached))

    queries, sums = (Ram(m, BEAT, MAX_HEAD_WIDTH // LANES) for _ in range(2))
    scores, weights = (Ram(m, 32, cells.build.max_ring_rows) for _ in range(2))
    queries.write(query_beat, query, loads_query)
    factor = wire(m, Mux(weighs, weights.read(row).replicate(LANES), queries.read(beat)))
    so_far = sums.peek(sum_beat)
    terms = delayed(m, cells.multiply(m, factor, x))
    total = cells.add(m, wire(m, Mux(is_first, 0, so_far)), terms)
    sums.write(sum_beat, total, adds)

    weight_sums = [Signal(32) for _ in range(LANES)]
    folded = wire(m, Mux(folds_weights, Cat(*weight_sums), delayed(m, total)))
    for _ in range(FOLDS):
        lanes = words(folded)
        folded = delayed(m, cells.add(m, Cat(*lanes[0::2]), Cat(*lanes[1::2])))
    score, largest, divisor = delayed(m, cells.multiply(m, folded, scale)), Signal(32), Signal(32)
    scores.write(scored, score, has_score)
    larger = Mux(has_score, cells.maximum(m, largest, score), largest)
    m.d.sync += largest.eq(Mux(clears, SIGN | INFINITY, larger))
    m.d.sync += divisor.eq(Mux(has_divisor, folded, divisor))

    shifted = delayed(m, cells.add(m, scores.read(asked), negated(largest)))
    weight = cells.use(m, slow.exp, shifted, cells=cells)
    weights.write(weighed, weight, has_weight)
    lane = weighed[:4]
    added = cells.add(m, chosen(lane, weight_sums), weight)
    for number, each in enumerate(weight_sums):
        m.d.sync += each.eq(Mux(clears, 0, Mux(has_weight & (lane == number), added, each)))
    return Cat(so_far, divisor)
