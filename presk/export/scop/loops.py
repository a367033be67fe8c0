"""One nest as untiled, scalar loops with literal bounds. Sums keep the realization's order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping

from xdsl.ir import SSAValue

from presk.analysis.nests import Nest
from presk.dialects.core.index_form import Call, Index, Piece, Reduction
from presk.export.scop.points import Array, Point, spaced
from presk.export.scop.scalars import TYPES, Scalars
from presk.numerics import elementary
from presk.numerics.machine import Number
from presk.numerics.pipeline import BLOCK, CHAIN, STANDARD, registers
from presk.passes.realize_to_kernel.reductions import LANES, MONOIDS
from presk.support.dims import Dim

Lines = list[str]
INDENT = "  "


def indented(lines: Lines) -> Lines:
    return [INDENT + line for line in lines]


def loop(counter: str, count: int, body: Lines) -> Lines:
    head = f"for (long {counter} = 0; {counter} < {count}; {counter}++)"
    return [f"{head} {{", *indented(body), "}"]


def _loops(
    point: Point, extents: Mapping[str, Dim], letter: str, body: Callable[[Point], Lines]
) -> Lines:
    counters = {v: letter + str(n) * (len(extents) > 1) for n, v in enumerate(extents)}
    lines = body(point.moved({variable: Dim.of(name) for variable, name in counters.items()}))
    for variable in reversed(list(extents)):
        lines = loop(counters[variable], int(extents[variable].offset), lines)
    return lines


def _in_blocks(counter: str, count: int, size: int, block: Callable[[Dim, int], Lines]) -> Lines:
    """`block(first, length)` for the whole blocks, then for the rest: subscripts stay affine."""
    whole, rest = divmod(count, size)
    lines = loop(counter, whole, block(Dim.of(counter) * size, size)) if whole > 1 else []
    lines += block(Dim(), size) if whole == 1 else []
    return lines + (block(Dim.of(whole * size), rest) if rest else [])


def _count(reduction: Reduction) -> int:
    return math.prod(int(length.offset) for length in reduction.over.values())


def _flat(point: Point, reduction: Reduction) -> Dim:
    """The number of a term, where several axes count row-major."""
    place = Dim()
    for variable, length in reduction.over.items():
        place = place * length + point.at[variable]
    return place


class NestPrinter:
    """`declarations` stand before the SCoP, and `lines` in it."""

    def __init__(
        self, nest: Nest, scalars: Scalars, inputs: Mapping[SSAValue, Array], result: Array
    ) -> None:
        self._scalars, self._result, self._pipeline = scalars, result, nest.op.pipeline.data
        self._accum = registers(self._pipeline.accum)
        self.declarations: Lines = []
        origin = Point(scalars, inputs, self._pipeline.carrier, itertools.count(), {}, {})
        self.lines = [line for piece in nest.pieces for line in self._piece(origin, piece)]

    def _piece(self, origin: Point, piece: Piece) -> Lines:
        reduction = piece.reduction
        if reduction is not None and reduction.kind == "scatter":
            return self._scatter(origin, piece, reduction)

        def element(point: Point) -> Lines:
            if reduction is None:
                return point.store(self._result, piece.write, point.exact(piece.value))
            if reduction.kind == "running":
                return self._running(point, piece, reduction)
            others = {"contract": self._contract, "argmax": self._argmax, "draw": self._draw}
            lines, value = others.get(reduction.kind, self._fold)(point, piece, reduction)
            return lines + point.store(self._result, piece.write, value)

        return _loops(origin, piece.domain, "i", element)

    def _variable(self, point: Point, name: str, start: float, format: str) -> tuple[Lines, Number]:
        lines = point.assign(f"{TYPES[format]} {name}", self._scalars.literal(start, format))
        return lines, self._scalars.text(name, format)

    def _running(self, point: Point, piece: Piece, reduction: Reduction) -> Lines:
        start, total = self._variable(point, "total", 0, self._accum)

        def add(at: Point) -> Lines:
            lines = at.assign("total", total + at.value(piece.value).convert(self._accum))
            return lines + at.store(self._result, piece.write, total)

        return start + _loops(point, reduction.over, "k", add)

    def _contract(self, point: Point, piece: Piece, reduction: Reduction) -> tuple[Lines, Number]:
        order, count, accum = self._pipeline.order, _count(reduction), self._accum
        start, chain = self._variable(point, "chain", 0, accum)
        lines, total = self._variable(point, "total", 0, accum)
        restart, finish = point.assign("chain", chain.like(0)), point.assign("total", total + chain)

        def term(at: Point) -> Lines:
            assert isinstance(piece.value, Call)
            added = self._add_product(chain, *map(at.value, piece.value.arguments))
            support = reduction.support
            return at.assign("chain", at.value(support).select(added, chain) if support else added)

        def run(first: Dim, length: int, stride: int = 1) -> Lines:
            at = point.moved(dict.fromkeys(reduction.over, first + Dim.of("k") * stride))
            return [*restart, *loop("k", length, term(at)), *finish]

        size = CHAIN if order == STANDARD else order.size * (order.kind == "chunked")
        if order.kind == "interleaved":
            partials = 1 if count % order.size else order.size
            chains = loop("c", partials, run(Dim.of("c"), count // partials, partials))
        elif not size:
            return start + _loops(point, reduction.over, "k", term), chain
        elif count <= size:
            chains = _loops(point, reduction.over, "k", term) + finish
        elif len(reduction.over) == 1:
            chains = _in_blocks("c", count, size, run)
        else:

            def counted(at: Point) -> Lines:
                ends = f"const int ends = ({spaced(_flat(at, reduction))}) % {size} == {size - 1};"
                flag = self._scalars.text("ends", "i1")
                total_line = at.assign("total", flag.select(total + chain, total))
                return [*term(at), ends, *total_line, *at.assign("chain", flag.select(0, chain))]

            chains = _loops(point, reduction.over, "k", counted) + finish
        return start + lines + chains, total

    def _add_product(self, total: Number, left: Number, right: Number) -> Number:
        accum, product = self._accum, self._pipeline.product
        wide = max(left.format, accum if product is None else registers(product))
        left, right = left.convert(wide), right.convert(wide)
        if product is None:
            return left.fma(right, total.convert(wide)).convert(accum)
        return total + (left * right).convert(registers(product)).convert(accum)

    def _fold(self, point: Point, piece: Piece, reduction: Reduction) -> tuple[Lines, Number]:
        monoid, is_sum = MONOIDS[reduction.kind], reduction.kind == "sum"
        format = self._accum if is_sum else "i1" if reduction.kind == "any" else point.format
        unit, count = self._scalars.literal(monoid.unit, format), _count(reduction)
        start, total = self._variable(point, "total", monoid.unit, format)

        def term(at: Point) -> Number:
            value, support = at.value(piece.value).convert(format), reduction.support
            return at.value(support).select(value, unit) if support else value

        if format == "i1" or not count or (is_sum and self._pipeline.order != STANDARD):

            def add(at: Point) -> Lines:
                return at.assign("total", monoid.combine(total, term(at)))

            return start + _loops(point, reduction.over, "k", add), total
        lines, row = self._row(point, reduction, term, format)
        lines.append(f"{TYPES[format]} lanes[{LANES}];")
        first_lane, lane = (self._scalars.text(f"lanes[{n}]", format) for n in (0, "l"))

        def lanes(first: Dim, length: int) -> Lines:
            def join(offset: Dim, width: int) -> Lines:
                joined = monoid.combine(lane, row(first + offset + Dim.of("l")))
                return loop("l", width, point.assign("lanes[l]", joined))

            folded = loop("l", LANES, point.assign("lanes[l]", unit))
            folded += _in_blocks("k", length, LANES, join)
            half = LANES
            while half := half // 2:
                other = self._scalars.text(f"lanes[l + {half}]", format)
                folded += loop("l", half, point.assign("lanes[l]", monoid.combine(lane, other)))
            return folded

        if not is_sum or piece.write:
            return lines + lanes(Dim(), count), first_lane

        def block(first: Dim, length: int) -> Lines:
            return lanes(first, length) + point.assign("total", total + first_lane)

        return lines + start + _in_blocks("b", count, BLOCK, block), total

    def _row(
        self, point: Point, reduction: Reduction, term: Callable[[Point], Number], format: str
    ) -> tuple[Lines, Callable[[Dim], Number]]:
        """The term of each number. Those of several axes are laid out first, as one row."""
        if len(reduction.over) <= 1:
            return [], lambda place: term(point.moved(dict.fromkeys(reduction.over, place)))
        self.declarations.append(f"static {TYPES[format]} terms[{_count(reduction)}];")

        def lay_out(at: Point) -> Lines:
            return at.assign(f"terms[{spaced(_flat(at, reduction))}]", term(at))

        lines = _loops(point, reduction.over, "k", lay_out)
        return lines, lambda place: self._scalars.text(f"terms[{spaced(place)}]", format)

    def _place(self, point: Point, reduction: Reduction) -> Number:
        return self._scalars.text(f"(int)({spaced(_flat(point, reduction))})", "i32")

    def _argmax(self, point: Point, piece: Piece, reduction: Reduction) -> tuple[Lines, Number]:
        start, best = self._variable(point, "best", -math.inf, point.format)
        lines, place = self._variable(point, "place", 0, "i32")
        value, wins = self._scalars.text("value", point.format), self._scalars.text("wins", "i1")

        def step(at: Point) -> Lines:
            test = (
                (best <= value) & at.value(reduction.support)
                if reduction.support
                else best <= value
            )
            return [
                *at.assign(f"const {TYPES[point.format]} value", at.value(piece.value)),
                *at.assign("const int wins", test),
                *at.assign("best", wins.select(value, best)),
                *at.assign("place", wins.select(self._place(at, reduction), place)),
            ]

        return start + lines + _loops(point, reduction.over, "k", step), place

    def _draw(self, point: Point, piece: Piece, reduction: Reduction) -> tuple[Lines, Number]:
        """In binary64 and in order: the first index whose running probability passes the draw."""
        assert reduction.seed is not None
        lines, draw = point.assign("const double draw", point.value(reduction.seed)), "draw"
        starts = {"top": -math.inf, "total": 0, "running": 0}
        declared = [self._variable(point, name, start, "f64") for name, start in starts.items()]
        declared.append(self._variable(point, "place", 0, "i32"))
        lines += [line for own, _ in declared for line in own]
        top, total, running, place = (number for _, number in declared)

        def logit(at: Point) -> Number:
            return at.value(piece.value).convert("f64")

        def weight(at: Point) -> Number:
            return self._scalars.apply("exp", elementary.exp, logit(at) - top)

        def choose(at: Point) -> Lines:
            is_passed = self._scalars.text(draw, "f64") < running
            chosen = at.assign("place", is_passed.select(place, self._place(at, reduction)))
            return chosen + at.assign("running", running + weight(at) / total)

        for step in (
            lambda at: at.assign("top", MONOIDS["max"].combine(top, logit(at))),
            lambda at: at.assign("total", total + weight(at)),
            choose,
        ):
            lines += _loops(point, reduction.over, "k", step)
        return lines, place

    def _scatter(self, origin: Point, piece: Piece, reduction: Reduction) -> Lines:
        result, accum = self._result, self._accum
        axes = {f"#{n}": Dim.of(length) for n, length in enumerate(result.shape)}
        every, zero = [Index.of(axis) for axis in axes], self._scalars.literal(0, accum)

        def add(at: Point) -> Lines:
            total = at.load(result, piece.write).convert(accum) + at.value(piece.value).convert(
                accum
            )
            return at.store(result, piece.write, total)

        cleared = _loops(origin, axes, "i", lambda at: at.store(result, every, zero))
        return cleared + _loops(
            origin, reduction.over, "k", lambda k: _loops(k, piece.domain, "i", add)
        )
