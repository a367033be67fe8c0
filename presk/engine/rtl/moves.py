"""Load and Append, the jobs that only move values between the memory and the store."""

from __future__ import annotations

from amaranth import Cat, Module, Mux, Signal, Value

from presk.engine.rtl import floats
from presk.engine.rtl.client import Client, Surroundings
from presk.engine.rtl.wires import BEAT, beats, like, wire, words


def load(m: Module, engine: Surroundings, start: Value) -> Client:
    job, memory, client = engine.job, engine.memory, engine.client()
    request, remaining = client.request, like(job.n)
    with m.If(start):
        m.d.sync += [remaining.eq(beats(job.n)), request.line.eq(job.vector_line)]
    with m.Elif(request.valid & memory.ready):
        m.d.sync += [remaining.eq(remaining - 1), request.line.eq(request.line + 1)]
    m.d.comb += [
        request.valid.eq(remaining != 0),
        request.takes_answer.eq(1),
        client.feed.valid.eq(memory.answered),
        client.feed.beat.eq(memory.lines[0]),
    ]
    return client


def append(m: Module, engine: Surroundings, start: Value) -> Client:
    job, memory, client = engine.job, engine.memory, engine.client()
    request = client.request
    reading, of_values = Signal(), Signal()
    head, beat, row = like(job.kv_heads), like(job.head_beats), like(request.line)
    # These three go with the beat that the store has just read.
    is_whole, is_upper, is_last = Signal(), Signal(), Signal()
    advances = wire(m, ~request.valid | memory.ready)
    ends_head, ends_heads = beat + 1 == job.head_beats, head + 1 == job.kv_heads

    with m.If(start):
        m.d.sync += [reading.eq(1), of_values.eq(0), head.eq(0), beat.eq(0)]
        m.d.sync += [client.address.eq(job.a), row.eq(job.keys_line + job.newest_line)]
    with m.Elif(reading & advances):
        m.d.sync += [beat.eq(beat + 1), client.address.eq(client.address + 1)]
        with m.If(ends_head):
            m.d.sync += [beat.eq(0), head.eq(head + 1), row.eq(row + job.head_lines)]
            with m.If(ends_heads):
                m.d.sync += [head.eq(0), client.address.eq(job.b)]
                m.d.sync += [of_values.eq(1), reading.eq(~of_values)]

    halves = Cat(*(engine.cells.use(m, floats.to_half, x) for x in words(engine.stored)))
    lower = Signal(BEAT // 2)
    with m.If(advances):
        m.d.sync += [
            is_whole.eq(reading & (~job.is_f16 | beat[0] | ends_head)),
            is_upper.eq(beat[0]),
            is_last.eq(ends_head & ends_heads & of_values),
            request.line.eq(row + Mux(job.is_f16, beat[1:], beat)),
            lower.eq(halves),
        ]
    m.d.comb += [
        client.holds_read.eq(~advances),
        request.valid.eq(is_whole),
        request.write.eq(1),
        request.data.eq(Mux(job.is_f16, Mux(is_upper, Cat(lower, halves), halves), engine.stored)),
        client.done.eq(is_whole & is_last & memory.ready),
    ]
    return client
