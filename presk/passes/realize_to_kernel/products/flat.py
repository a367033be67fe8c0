"""Several axes as one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from presk.analysis.nests import read_behind
from presk.dialects.core.index_form import Expr, Index
from presk.passes.realize_to_kernel.emitter import Emitter
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.loops import Range, Ranges, count_of
from presk.passes.realize_to_kernel.places import Place
from presk.passes.realize_to_kernel.points import Point

Strides = Mapping[str, Int]
"""The bytes that a step of each variable moves. Empty if addresses do not move so simply."""


def strides_in(place: Place, indices: Sequence[Index]) -> Strides:
    terms = [(t, n, s) for i, s in zip(indices, place.strides) for t, n in i.terms]
    if not place.is_strided:
        return {}
    found: dict[str, Int] = {}
    for term, coefficient, stride in terms:
        if not isinstance(term, str) or coefficient.constant is None:
            return {}
        found[term] = found.get(term, NOUGHT) + stride * coefficient.constant
    return found


def factor_strides(point: Point, factor: Expr) -> Strides:
    read = read_behind(factor)
    return strides_in(point.around.place(read.source), read.indices) if read else {}


class Flat:
    """Several ranges, row-major."""

    def __init__(self, ranges: Ranges, axes: Sequence[str], most: Mapping[str, int] = {}) -> None:
        """`most` has the greatest count of each range."""
        self.ranges = {v: ranges[v] for v in axes}
        self.moving = {v: span for v, span in self.ranges.items() if span.count != 1}
        self.count = count_of(self.moving)
        self.most = math.prod(most.get(v, 0) for v in axes)

    def indices(self, emit: Emitter, flat: Int) -> dict[str, Int]:
        places = emit.unflatten(flat, [span.count for span in self.moving.values()])
        offsets = dict(zip(self.moving, places))
        return {v: span.start + offsets.get(v, NOUGHT) for v, span in self.ranges.items()}

    def at(self, point: Point, flat: Int) -> Point:
        return point.moved(self.indices(point.around.emit, flat))

    def strides(self, unit: int) -> dict[str, Int]:
        found, stride = {}, Int.of(unit)
        for axis, span in reversed(self.ranges.items()):
            found[axis], stride = stride, stride * span.count
        return found

    def joined(self, strides: Strides) -> Flat:
        """For one tensor only. An axis runs on past its end, where the next lies right behind."""
        ranges, inner = dict(self.ranges), ""
        for axis, span in reversed(self.moving.items()):
            if inner in strides and strides.get(axis) == strides[inner] * ranges[inner].count:
                ranges[inner] = Range(ranges[inner].start, ranges[inner].count * span.count)
                ranges[axis] = Range(span.start, Int.of(1))
            else:
                inner = axis
        joined = Flat(ranges, list(ranges))
        joined.most = self.most
        return joined

    @property
    def last(self) -> str:
        return list(self.moving or self.ranges or [""])[-1]

    @property
    def outer(self) -> Flat:
        return Flat(self.ranges, [v for v in self.ranges if v != self.last])


def each_piece(emit: Emitter, count: Int, widest: int, visit: Callable[[Int, int], None]) -> None:
    """Covers `count` elements with whole vectors, since a masked store is slow.

    The last may overlap the one before. `visit` gets a start and a width.
    """
    known = count.constant
    width = widest if known is None else min(widest, 1 << max(known, 1).bit_length() - 1)
    if width == 1 or count.is_multiple(width):
        emit.loop(emit.quotient(count, width), lambda n: visit(n * width, width))
        return
    fits = emit.least(emit.quotient(count, width), 1)
    pieces = emit.covering(count, width) * fits
    emit.loop(pieces, lambda n: visit(emit.least(n * width, count - width), width))
    emit.loop(count - count * fits, lambda n: visit(n, 1))
