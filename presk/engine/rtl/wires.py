"""Small tools for describing circuits: named wires, registers, lanes and RAMs.

Call those that take a module outside its `If`s and states, or they hold only there.
"""

from __future__ import annotations

from collections.abc import Sequence

from amaranth import Cat, ClockSignal, Instance, Module, Mux, Signal, Value
from amaranth.hdl import ValueLike

from presk.engine.tables import LANES

BEAT = 32 * LANES
FOLDS = LANES.bit_length() - 1
"""The pairwise steps that leave one lane."""


def wire(m: Module, value: ValueLike) -> Signal:
    """Amaranth copies an expression into each use; a wire is built once."""
    signal = Signal(Value.cast(value).shape(), src_loc_at=1)
    m.d.comb += signal.eq(value)
    return signal


def delayed(m: Module, value: ValueLike, cycles: int = 1) -> Value:
    """Narrow values steer, so a reset clears them; wide ones are data."""
    result = Value.cast(value)
    for _ in range(cycles):
        register = Signal(result.shape(), reset_less=len(result) > 8, src_loc_at=1)
        m.d.sync += register.eq(result)
        result = register
    return result


def words(value: Value, width: int = 32) -> list[Value]:
    return [value[start : start + width] for start in range(0, len(value), width)]


def chosen(which: Value, values: Sequence[ValueLike]) -> Value:
    """`values[which]`, as a tree of multiplexers. Past the end it is any of them."""
    if len(values) == 1:
        return Value.cast(values[0])
    bit = (len(values) - 1).bit_length() - 1
    if bit >= len(which):
        return chosen(which, values[: 1 << bit])
    return Mux(which[bit], chosen(which, values[1 << bit :]), chosen(which, values[: 1 << bit]))


def beats(count: Value) -> Value:
    return (count + LANES - 1)[4:]


def first_lanes(m: Module, beat: Value, count: Value, rest: ValueLike = 0) -> Value:
    """`beat` with `rest` from lane `count` on."""
    return wire(m, Cat(*(Mux(count > lane, x, rest) for lane, x in enumerate(words(beat)))))


def index(count: int) -> Signal:
    """A register that holds 0 to `count`."""
    return Signal(range(count + 1), src_loc_at=1)


def like(value: Value) -> Signal:
    """As wide as `value`. `Signal.like` would also copy its lack of a reset."""
    return Signal(len(value), src_loc_at=1)


def least(m: Module, a: ValueLike, b: ValueLike) -> Value:
    x, y = Value.cast(a), Value.cast(b)
    return wire(m, Mux(x < y, x, y)[: min(len(x), len(y))])


class Ram:
    """One write port. Each reader gets a copy of `presk_ram`, as on an FPGA."""

    def __init__(self, m: Module, width: int, depth: int) -> None:
        self._m, self._depth = m, max(depth, 2)
        self._address, self._data, self._enable = index(self._depth - 1), Signal(width), Signal()

    def write(self, address: ValueLike, data: ValueLike, enable: ValueLike) -> None:
        self._m.d.comb += [self._address.eq(address), self._data.eq(data), self._enable.eq(enable)]

    def read(self, address: ValueLike, enable: ValueLike = 1) -> Signal:
        """The word in the next cycle; it holds while `enable` is low."""
        return self._port(address, enable, registered=True)

    def peek(self, address: ValueLike) -> Signal:
        """The word in the same cycle, for small RAMs."""
        return self._port(address, 1, registered=False)

    def _port(self, address: ValueLike, enable: ValueLike, registered: bool) -> Signal:
        where, data = Signal.like(self._address), Signal.like(self._data)
        self._m.d.comb += where.eq(address)
        self._m.submodules += Instance(
            "presk_ram",
            p_WIDTH=len(data),
            p_DEPTH=self._depth,
            p_REGISTERED=int(registered),
            i_clk=ClockSignal(),
            i_write=self._enable,
            i_write_address=self._address,
            i_write_data=self._data,
            i_read=enable,
            i_read_address=where,
            o_read_data=data,
        )
        return data
