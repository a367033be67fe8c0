"""Loops over the part of a domain that one tile covers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from presk.analysis.nests import lane_axis
from presk.dialects.core.index_form import Domain, Index
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.places import Lanes, Place
from presk.passes.realize_to_kernel.points import Point


@dataclass(frozen=True)
class Range:
    start: Int
    count: Int


Ranges = Mapping[str, Range]
Visit = Callable[..., Sequence[Number] | None]
"""Of a point and the carried values; gives the next ones."""


def whole_ranges(point: Point, domain: Domain) -> dict[str, Range]:
    return {v: Range(NOUGHT, point.around.emit.dim(extent)) for v, extent in domain.items()}


def count_of(ranges: Ranges) -> Int:
    return Int.product(span.count for span in ranges.values())


def point_at(point: Point, ranges: Ranges, place: Int) -> Point:
    """The point of `ranges` at a place in their row-major order."""
    indices = point.around.emit.unflatten(place, [span.count for span in ranges.values()])
    return point.moved({v: span.start + n for (v, span), n in zip(ranges.items(), indices)})


def each_point(
    point: Point, ranges: Ranges, visit: Visit, carried: Sequence[Number] = ()
) -> Sequence[Number]:
    """Row-major, one element at a time."""
    if not ranges:
        return visit(point, *carried) or ()
    (variable, outer), *inner = ranges.items()

    def step(n: Int, *values: Number) -> Sequence[Number]:
        return each_point(point.moved({variable: outer.start + n}), dict(inner), visit, values)

    return point.around.emit.loop(outer.count, step, carried)


def each_vector(
    point: Point,
    variable: str,
    along: Range,
    width: int,
    visit: Visit,
    carried: Sequence[Number] = (),
) -> Sequence[Number]:
    """Whole vectors, then one that is partly live."""
    emit = point.around.emit
    whole = emit.quotient(along.count, width)

    def at(number: Int, live: Int | None) -> Point:
        return point.along(Lanes(variable, width, live), along.start + number * width)

    carried = emit.loop(whole, lambda n, *values: visit(at(n, None), *values), carried)
    rest = along.count - whole * width
    return emit.when(rest, lambda *values: visit(at(whole, rest), *values), carried)


def each_element(
    point: Point, ranges: Ranges, target: Place, write: Sequence[Index], width: int, visit: Visit
) -> None:
    """In vectors along the variable that steps through `target`'s memory, if there is one."""
    axis, panel = target.contiguous_axis(), target.layout.panel
    for variable, along in ranges.items():
        lanes = min(width, panel or width, 1 << ((along.count.constant or width) - 1).bit_length())
        alignment = lanes if panel else 1
        if (
            lanes > 1
            and axis is not None
            and lane_axis(write, variable, alignment) == axis
            and along.start.is_multiple(alignment)
        ):
            break
    else:
        each_point(point, ranges, visit)
        return
    outer = {other: span for other, span in ranges.items() if other != variable}
    each_point(point, outer, lambda row: each_vector(row, variable, along, lanes, visit))
