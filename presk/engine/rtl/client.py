"""What the unit of a memory job sees of the engine, and what it drives."""

from __future__ import annotations

from dataclasses import dataclass

from amaranth import Signal, Value

from presk.engine.rtl.cells import Cells
from presk.engine.rtl.decoder import Decoded
from presk.engine.rtl.memory import Config, MemoryUnit, Request
from presk.engine.rtl.vector import Feed
from presk.engine.rtl.wires import like


@dataclass(frozen=True)
class Client:
    request: Request
    feed: Feed
    address: Signal
    """The beat to read from the store."""
    holds_read: Signal
    done: Signal
    """For a job that feeds nothing; the others end with their last write."""
    not_finite: Signal

    @property
    def signals(self) -> list[Signal]:
        own = [self.address, self.holds_read, self.done, self.not_finite]
        return [*self.request.signals, *self.feed.signals, *own]


@dataclass(frozen=True)
class Surroundings:
    cells: Cells
    config: Config
    job: Decoded
    memory: MemoryUnit
    stored: Value
    """The beat at the last cycle's address."""
    takes_feed: Value

    def client(self) -> Client:
        request, address = Request(self.cells.build), like(self.job.a)
        return Client(request, Feed(), address, Signal(), Signal(), Signal())
