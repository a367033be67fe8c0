"""Computes the expressions of an index form at one point of its loops."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from presk.dialects.core.index_form import Call, Expr, Index, Literal, Position, Read
from presk.dialects.core.types import tensor_of
from presk.numerics import draws
from presk.numerics.buffers import KEY_WORDS
from presk.numerics.cpus import Cpu
from presk.numerics.layouts import Layout
from presk.numerics.machine import Number
from presk.numerics.scalars import SCALARS
from presk.passes.realize_to_kernel.emitter import Emitter, lanes_of
from presk.passes.realize_to_kernel.integers import Int
from presk.passes.realize_to_kernel.places import Coordinate, Lanes, Place
from presk.support.dims import Dim

Key = tuple[Number, ...]


@dataclass(frozen=True)
class Surroundings:
    """What the loops of one nest work with."""

    emit: Emitter
    place: Callable[[Hashable], Place]
    scratch: Callable[[str, Sequence[Dim], Layout], Place]
    """New memory of this worker's own: of a format, lengths and a layout."""
    format: str
    cpu: Cpu


class Point:
    """An index is an `i32`, a truth value an `i1`, and a key eight `i32`."""

    def __init__(
        self, around: Surroundings, at: Mapping[str, Int], lanes: Lanes | None = None
    ) -> None:
        self.around, self.at, self.lanes = around, at, lanes
        self._emit = around.emit
        self._values: dict[Expr, Any] = {}

    def moved(self, at: Mapping[str, Int]) -> Point:
        return Point(self.around, {**self.at, **at}, self.lanes)

    def coordinate(self, index: Index) -> Coordinate:
        emit = self._emit
        first, step, irregular = emit.dim(index.offset), Int.of(0), None
        for term, coefficient in index.terms:
            factor = emit.dim(coefficient)
            if isinstance(term, str):
                first += self.at[term] * factor
                if self.lanes is not None and term == self.lanes.variable:
                    step += factor
            elif lanes_of(value := self.value(term)) == 1:
                first += emit.integer(value) * factor
            else:
                value = value if factor == 1 else value * emit.numeric(factor, "i32")
                irregular = value if irregular is None else irregular + value
        return Coordinate(first, step, irregular)

    def coordinates(self, indices: Sequence[Index]) -> list[Coordinate]:
        return [self.coordinate(index) for index in indices]

    def value(self, expr: Expr) -> Any:
        """A `Number`, a scalar unless the lanes change it, or a `Key`."""
        if expr not in self._values:
            self._values[expr] = self._compute(expr)
        return self._values[expr]

    def _compute(self, expr: Expr) -> Number | Key:
        match expr:
            case Read():
                return self._read(expr)
            case Literal(value):
                return self._emit.literal(
                    value, "i1" if isinstance(value, bool) else self.around.format
                )
            case Position(index):
                return self.coordinate(index).spread(self._emit, self.lanes, "i32")
            case Call("dropout", (uniform, rate)):
                # Both are defined in binary64, so a rate that is written out is not rounded first.
                exact = isinstance(rate, Literal)
                wide = (
                    self._emit.literal(rate.value, "f64")
                    if exact
                    else self.value(rate).convert("f64")
                )
                scale = (1 / (1 - wide)).convert(self.around.format)
                return (self.value(uniform) < 1 - wide).select(scale, 0)
            case Call(function, arguments):
                return self._call(function, [self.value(argument) for argument in arguments])

    def _call(self, function: str, arguments: list[Any]) -> Number | Key:
        first, *others = arguments
        if function == "real":
            return first.convert(self.around.format)
        if function == "clamp":
            return first.apply("min", others[0] - 1).apply("max", 0)
        if function == "split_key":
            words = draws.block(first, (others[0] >> 1).convert("i64"))
            even = (others[0] & 1).equals(0)
            return tuple(even.select(a, b) for a, b in zip(words[:KEY_WORDS], words[KEY_WORDS:]))
        if function == "uniform":
            place, *rest = [each.convert("i64") for each in others] or [first[0].like(0, "i64")]
            for length, index in zip(rest[::2], rest[1::2]):
                place = place * length + index
            return draws.uniform(first, place)
        recipe = SCALARS[function].recipe
        if isinstance(arguments[-1], tuple):
            return tuple(recipe(first, *words) for words in zip(*others))
        if function != "where" and first.format == "i1":  # false comes before true
            arguments = [each.convert("i32") for each in arguments]
        return recipe(*arguments)

    def _read(self, read: Read) -> Number | Key:
        place, at = self.around.place(read.source), self.coordinates(read.indices)
        kind = tensor_of(read.source).kind
        if kind == "key":
            words = (Coordinate(Int.of(word)) for word in range(KEY_WORDS))
            return tuple(place.load([*at, word], self.lanes) for word in words)
        stored = place.load(at, self.lanes)
        if kind == "mask":
            return stored > 0
        return widened(stored, place.format, self.around) if kind == "real" else stored

    def write(self, place: Place, indices: Sequence[Index], value: Number | Key) -> None:
        at = self.coordinates(indices)
        if isinstance(value, Number):
            place.store(at, value, self.lanes)
        else:
            for word, number in enumerate(value):
                place.store([*at, Coordinate(Int.of(word))], number)


def widened(stored: Number, format: str, around: Surroundings) -> Number:
    """A stored real in the nest's format, exactly."""
    if format == "bf16":
        stored = (stored.apply("widen", format="i32") << 16).bitcast("f32")
    elif format == "f16" and not around.cpu.converts_halves:
        stored = _half_by_bits(stored.bitcast("i16").apply("widen", format="i32"))
    return stored.convert(around.format)


def _half_by_bits(bits: Number) -> Number:
    size = bits & 0x7FFF
    normal = (size << 13) + (size < 0x7C00).select(size.like(112 << 23), 224 << 23)
    subnormal = (size.convert("f32") * 2.0**-24).bitcast("i32")
    return ((size < 0x400).select(subnormal, normal) | (bits & 0x8000) << 16).bitcast("f32")
