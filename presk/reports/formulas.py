"""Memory as formulas: polynomials in the dimensions, and the derived cache's bytes a position."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from presk.dialects.core.structure import only_function
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import argument_behind, storage_of, updated
from presk.dialects.syntax import origin_of
from presk.numerics.buffers import Buffer
from presk.numerics.layouts import STORAGE_BYTES
from presk.reports.calls import Calls
from presk.reports.memory import Lifetimes, stored_type
from presk.reports.polynomials import Polynomial
from presk.reports.subject import MODEL_LENGTH, Reported, aside, batch_dims, prefix_dims, unbound
from presk.reports.words import reason, shown_path, without_paths
from presk.runtime.arena import padded
from presk.support import step
from presk.support.diagnostics import PreskError
from presk.support.dims import Dim

_POSITIONS = 64
"""The runtime reserves state in multiples of this."""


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


@aside()
def derived_cache(reported: Reported) -> dict[str, Any] | None:
    """None unless the entry reads a sequence of ids. `refused` says why it can have no cache."""
    try:
        compilation, given = unbound(reported)
    except PreskError:
        return None
    signature, batch = compilation.signature, batch_dims(compilation.signature)
    ids = [spec for spec in signature.arguments if spec.kind == "idx" and spec.axes]
    times = [name for spec in ids[:1] for name in spec.axes[-1][1].variables if name not in batch]
    is_scalar = not getattr(signature.result, "axes", True)
    if reported.is_step or is_scalar or len(times) != 1:
        return None
    fixed = {name: n for name, n in given.items() if name != times[0]} | dict.fromkeys(batch, 1)
    cached = compilation.with_options(dims=tuple(fixed.items()), cached=True)
    try:
        function = only_function(cached.realize)
    except PreskError as failure:
        return {"refused": without_paths(reason(failure), compilation.program.sources)}
    calls, writers = Calls(cached.flat), {}
    for op in function.walk():
        if op.results and not op.regions and (state := _state_behind(op.results[0])) is not None:
            writers[state] = origin_of(op)
    length, sequences = given.get(times[0], MODEL_LENGTH), math.prod(given.get(b, 1) for b in batch)
    states = []
    for (value, argument), how in zip(function.arguments.items(), storage_of(function).values()):
        if argument.role != "state":
            continue
        tensor, origin = tensor_of(value), writers.get(value)
        buffer = Buffer(argument.name, "state", tensor.kind, how.format, tensor.lengths, how.layout)
        empty, full = (buffer.size({step.SEQUENCES: 1, step.CAPACITY: n}) for n in (0, _POSITIONS))
        states.append(
            {
                "name": argument.name,
                "shape": list(map(str, tensor.lengths)),
                "type": stored_type(buffer),
                "per_position": (full - empty) // _POSITIONS,
                "fixed": empty,
                "call": "/".join(calls.path(origin)),
                "line": f"{shown_path(origin.span.file)}:{origin.span.line}" if origin else "",
            }
        )
    each, fixed_bytes = (sum(row[key] for row in states) for key in ("per_position", "fixed"))
    return {
        "time": times[0],
        "batch": batch,
        "length": length,
        "sequences": sequences,
        "per_position": each,
        "fixed": fixed_bytes,
        "granule": _POSITIONS,
        "bytes": sequences * (each * padded(length, _POSITIONS) + fixed_bytes),
        "states": states,
    }


def _state_behind(value: Any) -> Any:
    behind = argument_behind(value) if updated(value) is not None else None
    return behind and behind[0]
