"""Memory as polynomials in the dimensions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from presk.numerics.buffers import Buffer
from presk.numerics.layouts import STORAGE_BYTES
from presk.reports.memory import Lifetimes
from presk.reports.polynomials import Polynomial
from presk.reports.subject import Reported, aside, prefix_dims, unbound
from presk.runtime.arena import padded
from presk.support.dims import Dim


class Symbolic(Lifetimes):
    """The entry as it is compiled for run-time dimensions."""

    @aside()
    def __init__(self, reported: Reported, known: Lifetimes | None = None) -> None:
        """`known` has been compiled already, and serves if no dimension was fixed."""
        compilation, dims = unbound(reported)
        self._given_names = dict(zip(prefix_dims(compilation), prefix_dims(reported.compilation)))
        self.dims = {self._given_names.get(name, name): n for name, n in dims.items()}
        super().__init__(known.compilation if known and not reported.options.dims else compilation)
        self._ceilings: dict[str, tuple[Dim, int]] = {}
        self._sizes = [self._size(each.buffer) for each in self.held]
        self._given = list(map(self._size, self.given))
        self.inputs = Polynomial.total(self._given)
        pairs = zip(self.held, self._sizes)
        self.outputs = Polynomial.total(n for each, n in pairs if each.buffer.role == "result")
        self.peaks = self._peaks()

    def _size(self, buffer: Buffer) -> Polynomial:
        renamed = {name: Dim.of(given) for name, given in self._given_names.items()}
        lengths, layout = [length.substitute(renamed) for length in buffer.shape], buffer.layout
        if not any(length.terms for length in lengths):
            return Polynomial.product([], buffer.size({}))
        if layout.panel and (length := lengths[layout.blocked]).constant is not None:
            lengths[layout.blocked] = Dim.of(padded(length.constant or 0, layout.panel))
        elif layout.panel:
            length = lengths[layout.blocked]
            name = f"⌈{length if str(length).isidentifier() else f'({length})'}/{layout.panel}⌉"
            self._ceilings[name] = length, layout.panel
            lengths[layout.blocked] = Dim.of(name) * layout.panel
        item = Fraction(1, 2) if buffer.has_nibbles else STORAGE_BYTES[buffer.format]
        return Polynomial.product(lengths, item)

    def _peaks(self) -> dict[Polynomial, int]:
        """The live sets that no other covers, each with the first launch that has it."""
        found: dict[Polynomial, int] = {}
        for launch in sorted({each.first for each in self.held}):
            pairs = zip(self.held, self._sizes)
            live = Polynomial.total(n for each, n in pairs if each.first <= launch <= each.last)
            if not any(other.covers(live) for other in found):
                found = {other: at for other, at in found.items() if not live.covers(other)}
                found[live] = launch
        return found or {Polynomial(): 0}

    def peak_at(self, dims: Mapping[str, int]) -> int:
        values = {name: -(-x.evaluate(dims) // n) for name, (x, n) in self._ceilings.items()}
        return max(peak.at({**dims, **values}) for peak in self.peaks)

    def to_json(self) -> dict[str, Any]:
        used = (dim for dim in self.compilation.signature.dims if dim.used)
        dims = [replace(dim, name=self._given_names.get(dim.name, dim.name)) for dim in used]
        names, last = [*(dim.name for dim in dims), *self._ceilings], max(self.launches - 1, 0)

        def buffer(size: Polynomial, of: Buffer, span: tuple[int, int], call: str) -> Any:
            is_given = of.role not in ("temporary", "result")
            return {
                "poly": size.to_json(names),
                **dict(zip(("first", "last"), span)),
                "input": is_given,
                "output": of.role == "result",
                "call": call,
            } | ({"name": of.name} if is_given else {})

        given = zip(self._given, self.given)
        return {
            "names": names,
            "values": self.dims,
            "peak": self.peak_at(self.dims) if len(self.dims) == len(dims) else None,
            "bounds": {dim.name: dim.bound.constant for dim in dims if dim.bound is not None},
            "ceilings": {
                name: [Polynomial.product([length]).to_json(names), panel]
                for name, (length, panel) in self._ceilings.items()
            },
            "inputs": self.inputs.to_json(names),
            "outputs": self.outputs.to_json(names),
            "text": {"inputs": str(self.inputs), "outputs": str(self.outputs)},
            "peaks": [
                {"at": at, "poly": peak.to_json(names), "tex": peak.tex, "text": str(peak)}
                | self.place_of(at)
                for peak, at in self.peaks.items()
            ],
            "bufs": [
                *(buffer(size, each, (0, last), "") for size, each in given),
                *(
                    buffer(size, each.buffer, (each.first, each.last), "/".join(each.path))
                    for size, each in zip(self._sizes, self.held)
                ),
            ],
            "calls": [self.place_of(n)["call"] for n in range(self.launches)],
        }
