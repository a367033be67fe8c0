"""The memory unit: moves a burst, at most one line on each channel, and keeps bursts in order."""

from __future__ import annotations

from collections.abc import Sequence

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib.fifo import SyncFIFO

from presk.engine.build import Build
from presk.engine.rtl.wires import BEAT, chosen, index, like, wire

_SLACK = 8
"""Bursts in flight beyond the latency, so that a stream never waits for room."""


def line_bits(build: Build) -> int:
    """Enough for any line that a job can name, so that none wraps back into range."""
    return max(32, (2 * build.store_beats * build.max_ring_rows).bit_length()) + 3


class Config:
    """The registers that `configure` writes."""

    def __init__(self, build: Build) -> None:
        self.knobs, self.space, self.base = Signal(4), Signal(32), Signal(32)
        self.granule_log2, self.ring_rows = Signal(5), Signal(32)
        self.channel_lines = [Signal(32) for _ in range(build.channels)]


class Channel:
    """The port of one channel. Reads are answered in order, and see every earlier write."""

    def __init__(self, number: int) -> None:
        def port(name: str, width: int = 1) -> Signal:
            return Signal(width, name=f"channel{number}_{name}")

        self.valid, self.ready, self.write = port("valid"), port("ready"), port("write")
        self.line, self.data = port("line", 32), port("data", BEAT)
        self.answer_valid, self.answer_ready = port("answer_valid"), port("answer_ready")
        self.answer = port("answer", BEAT)

    @property
    def ports(self) -> list[Signal]:
        return list(vars(self).values())


class Request:
    """`count` lines: logical ones from `line` on, or if `direct` that line of each channel."""

    def __init__(self, build: Build) -> None:
        self.valid, self.write, self.direct = Signal(), Signal(), Signal()
        self.line, self.count = Signal(line_bits(build)), Signal(range(build.channels + 1), init=1)
        self.channel = index(build.channels - 1)
        """The first of a direct request."""
        self.mark = Signal()
        """Comes back with the answer."""
        self.data = Signal(BEAT)
        self.takes_answer = Signal()

    @property
    def signals(self) -> list[Signal]:
        return list(vars(self).values())


class MemoryUnit:
    def __init__(self, build: Build) -> None:
        self.build = build
        self.request = Request(build)
        self.ready, self.idle, self.out_of_range = Signal(), Signal(), Signal()
        self.answered, self.count, self.mark = Signal(), index(build.channels), Signal()
        self.lines = [Signal(BEAT) for _ in range(build.channels)]
        """Of the answer, in the order asked."""

    def connect(self, m: Module, config: Config, channels: Sequence[Channel]) -> None:
        request = self.request
        first, lines = self._place(m, config)
        wanted = _among(m, first, request.count, len(channels))
        unmapped = ~request.direct & (request.line < config.space)
        beyond = Cat(*(line >= end for line, end in zip(lines, config.channel_lines)))
        outside = wire(m, unmapped | (wanted & beyond).any())

        tag = Cat(first, request.count, request.mark)
        m.submodules.tags = tags = SyncFIFO(width=len(tag), depth=self.build.latency + _SLACK)
        waiting = Cat(*(channel.valid & ~channel.ready for channel in channels))
        sent = wire(m, request.valid & self.ready & ~outside)
        m.d.comb += [
            self.ready.eq(~waiting.any() & tags.w_rdy),
            self.idle.eq(~Cat(*(channel.valid for channel in channels)).any() & ~tags.r_rdy),
            self.out_of_range.eq(request.valid & outside),
            tags.w_data.eq(tag),
            tags.w_en.eq(sent & ~request.write),
        ]
        write, data = Signal(), Signal(BEAT)
        with m.If(sent):
            m.d.sync += [write.eq(request.write), data.eq(request.data)]
        for channel, is_wanted, line in zip(channels, wanted, lines):
            m.d.comb += [channel.write.eq(write), channel.data.eq(data)]
            with m.If(sent):
                m.d.sync += [channel.valid.eq(is_wanted), channel.line.eq(line)]
            with m.Elif(channel.ready):
                m.d.sync += channel.valid.eq(0)
        self._gather(m, tags, channels)

    def _place(self, m: Module, config: Config) -> tuple[Value, list[Value]]:
        """The channel of the first line, and the line on each channel."""
        request, bits = self.request, len(self.request.channel)
        offset = wire(m, (request.line - config.space)[: len(request.line)])
        granule = wire(m, offset >> config.granule_log2)
        within = offset - (granule << config.granule_log2)[: len(offset)]
        turn = (granule[bits:] << config.granule_log2)[: len(offset)]
        mapped = wire(m, config.base + turn + within[: len(offset)])
        first = wire(m, Mux(request.direct, request.channel, granule[:bits]))
        # Only granules of one line are asked for in bursts, which may reach into the next turn.
        lines = [
            wire(m, Mux(request.direct, request.line, mapped + (first > channel)))
            for channel in range(self.build.channels)
        ]
        return first, list(lines)

    def _gather(self, m: Module, tags: SyncFIFO, channels: Sequence[Channel]) -> None:
        first = like(self.request.channel)
        m.d.comb += Cat(first, self.count, self.mark).eq(tags.r_data)
        expected = _among(m, first, self.count, len(channels))
        missing = expected & ~Cat(*(channel.answer_valid for channel in channels))
        m.d.comb += [
            self.answered.eq(tags.r_rdy & ~missing.any()),
            tags.r_en.eq(self.answered & self.request.takes_answer),
        ]
        answers = [channel.answer for channel in channels]
        for number, channel in enumerate(channels):
            m.d.comb += [
                channel.answer_ready.eq(tags.r_en & expected[number]),
                self.lines[number].eq(chosen(first, answers[number:] + answers[:number])),
            ]


def _among(m: Module, first: Value, count: Value, channels: int) -> Value:
    """A bit for each of the `count` channels from `first` on, around the end."""
    return wire(m, Cat(*((channel - first)[: len(first)] < count for channel in range(channels))))
