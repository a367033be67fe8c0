"""Computes the expressions of an index form at one point of its loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeGuard

from presk.dialects.core.index_form import Call, Expr, Index, Literal, Position, Read
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import ROUND
from presk.numerics import draws
from presk.numerics.buffers import KEY_WORDS
from presk.numerics.conversions import rounded_exactly
from presk.numerics.cpus import Cpu
from presk.numerics.formats import carrier, parse_format
from presk.numerics.layouts import Layout
from presk.numerics.machine import Number
from presk.numerics.pipeline import Pipeline
from presk.numerics.scalars import SCALARS
from presk.passes.realize_to_kernel.conversions import (
    Live,
    any_lane,
    denoted,
    held,
    narrowed,
    widened,
)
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
    overflow_flag: Callable[[str, str], Place]
    """Of a format and a guard."""
    pipeline: Pipeline
    cpu: Cpu

    @property
    def format(self) -> str:
        return self.pipeline.carrier


def _is_rounding(expr: Expr) -> TypeGuard[Call]:
    return isinstance(expr, Call) and expr.function.startswith(ROUND)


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

    def along(self, lanes: Lanes, first: Int) -> Point:
        """With these lanes, the first of which is at `first`."""
        return Point(self.around, {**self.at, lanes.variable: first}, lanes)

    def coordinate(self, index: Index) -> Coordinate:
        emit = self._emit
        first, step, irregular = emit.dim(index.offset), Int.of(0), None
        for term, coefficient in index.terms:
            factor = emit.dim(coefficient)
            if isinstance(term, str):
                first += self.at[term] * factor
                if self.lanes is not None and term == self.lanes.variable:
                    step += factor
            elif factor == 1 and (place := self._in_a_ring(term)):
                first, step = first + place.first, step + place.step
            elif lanes_of(value := self.value(term)) == 1:
                first += emit.integer(value) * factor
            else:
                value = value if factor == 1 else value * emit.numeric(factor, "i32")
                irregular = value if irregular is None else irregular + value
        return Coordinate(first, step, irregular)

    def _in_a_ring(self, term: Expr) -> Coordinate | None:
        """A wrapped index, if all lanes wrap around together."""
        if not isinstance(term, Call) or term.function != "wrap":
            return None
        inner, ring = (self.coordinate(Index.of(argument)) for argument in term.arguments)
        if inner.irregular is not None or not (length := ring.first.constant):
            return None
        unit = math.gcd(length, *inner.first.terms.values())
        if self.lanes and inner.varies and (inner.step != 1 or unit % self.lanes.width):
            return None
        turns = self._emit.quotient(inner.first.split(unit)[0], length // unit)
        return Coordinate(inner.first - turns * length, inner.step)

    def coordinates(self, indices: Sequence[Index]) -> list[Coordinate]:
        return [self.coordinate(index) for index in indices]

    @property
    def live(self) -> Live:
        return self.lanes.mask(self._emit) if self.lanes else []

    def value(self, expr: Expr) -> Any:
        """A `Number`, a scalar unless the lanes change it, or a `Key`."""
        found = self.exact(expr)
        is_foreign = isinstance(expr, Read) or _is_rounding(expr)
        is_real = is_foreign and isinstance(found, Number) and found.format[0] == "f"
        return found.convert(self.around.format) if is_real else found

    def exact(self, expr: Expr) -> Any:
        """As `value`, but a real that is read or rounded keeps a float that holds it."""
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
            case Call("real", (Position(Index((), length)),)) if length.terms:
                # No tensor need have this length, so it may not fit an index.
                whole = self._emit.numeric(self._emit.dim(length), "i64")
                return whole.convert(self.around.format)
            case Call("dropout", (uniform, rate)):
                share, scale = self.dropout(rate)
                return (self.value(uniform) < share).select(scale, 0)
            case Call(function, (operand,)) if _is_rounding(expr):
                return self._round(operand, *function.removeprefix(ROUND).split(":", 1))
            case Call(function, arguments):
                return self._call(function, [self.value(argument) for argument in arguments])

    def dropout(self, rate: Expr) -> tuple[Number, Number]:
        """The share that is kept, and its scale."""
        # Both are defined in binary64, so a rate that is written out is not rounded first.
        if isinstance(rate, Literal):
            share = 1 - self._emit.literal(rate.value, "f64")
        else:
            share = 1 - self.value(rate).convert("f64")
        return share, (1 / share).convert(self.around.format)

    def _round(self, operand: Expr, spelling: str, guard: str) -> Number:
        emit, format = self._emit, parse_format(spelling)
        is_literal = isinstance(operand, Literal)
        x = emit.literal(operand.value, "f64") if is_literal else self.exact(operand)
        known = emit.known(x)
        if known is not None and math.isfinite(known):
            number = rounded_exactly(Fraction(known), format)
            if number:  # a zero has a sign
                return emit.literal(number, carrier(format))
        result = denoted(held(x, format, self.live), format)
        if guard:
            overflows = (abs(x) < math.inf) & abs(result).equals(math.inf)
            for live in self.live if lanes_of(overflows) > 1 else ():
                overflows &= emit.number(live)
            flag, failed = self.around.overflow_flag(spelling, guard), any_lane(overflows)
            emit.when(emit.integer(failed), lambda: flag.store([], failed))
        return result

    def scale(self, read: Read) -> Number:
        """Of an integer weight."""
        scales = self.around.place(read.source).scales
        assert scales is not None
        indices = [Index() if n == 1 else i for i, n in zip(read.indices, scales.lengths)]
        return scales.load(self.coordinates(indices), self.lanes)

    def _call(self, function: str, arguments: list[Any]) -> Number | Key:
        first, *others = arguments
        if function == "real":
            return first.convert(self.around.format)
        if function == "clamp":
            return first.apply("min", others[0] - 1).apply("max", 0)
        if function in ("quotient", "wrap"):
            turns = first.apply("div", others[0])
            return turns if function == "quotient" else first - turns * others[0]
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
        if function in ("le", "lt", "eq") and first.format == "i1":  # false comes before true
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
        if kind != "real":
            return stored
        real = widened(stored, place.format, self.around.cpu)
        return real if place.scales is None else real * self.scale(read)

    def write(self, place: Place, indices: Sequence[Index], value: Number | Key) -> None:
        at = self.coordinates(indices)
        if isinstance(value, Number):
            place.store(at, narrowed(value, place.format, self.around.cpu), self.lanes)
        else:
            for word, number in enumerate(value):
                place.store([*at, Coordinate(Int.of(word))], number)
