"""Parts that a circuit has many of. Each becomes one Verilog module, which its uses instantiate.

Amaranth would write a module for each use, and every later tool would pay for that.
"""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature

from amaranth import Cat, ClockDomain, ClockSignal, Instance, Module, Signal, Value
from amaranth.back import rtlil

from presk.engine.build import Build
from presk.engine.rtl import floats
from presk.engine.rtl.wires import words


class Cells:
    def __init__(self, build: Build) -> None:
        self.build = build
        self.rtlil: dict[str, str] = {}
        self._widths: dict[str, int] = {}

    def use(self, m: Module, part: Callable[..., Value], *inputs: Value, **fixed: object) -> Signal:
        """`part(m, *inputs, **fixed)`. Its registers have no reset."""
        name = "_".join(
            ["presk", part.__name__, *(str(v) for v in fixed.values() if type(v) is int)]
        )
        ports = [f"in_{each}" for each in list(signature(part).parameters)[1 : 1 + len(inputs)]]
        if name not in self._widths:
            cell = Module()
            cell.domains.sync = domain = ClockDomain(reset_less=True)
            signals = [Signal(value.shape(), name=port) for port, value in zip(ports, inputs)]
            value = part(cell, *signals, **fixed)
            cell.d.comb += (result := Signal(len(value), name="result")).eq(value)
            self._widths[name] = len(result)
            self.rtlil[name] = rtlil.convert(
                cell, name, ports=[domain.clk, *signals, result], emit_src=False
            )
        output = Signal(self._widths[name], name=part.__name__)
        given = [("i", port, value) for port, value in zip(ports, inputs)]
        m.submodules += Instance(name, ("i", "clk", ClockSignal()), *given, ("o", "result", output))
        return output

    def add(self, m: Module, a: Value, b: Value) -> Value:
        """Of each lane, as are the next three."""
        return Cat(
            *(self.use(m, floats.add, x, y) for x, y in zip(words(a), words(b), strict=True))
        )

    def multiply(self, m: Module, a: Value, b: Value) -> Value:
        pairs = zip(words(a), words(b), strict=True)
        return Cat(*(self.use(m, floats.multiply, x, y, hard=self.build.hard) for x, y in pairs))

    def maximum(self, m: Module, a: Value, b: Value) -> Value:
        pairs = zip(words(a), words(b), strict=True)
        return Cat(*(self.use(m, floats.maximum, x, y) for x, y in pairs))

    def widen(self, m: Module, halves: Value) -> Value:
        return Cat(*(self.use(m, floats.from_half, half) for half in words(halves, 16)))
