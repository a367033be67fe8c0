"""The vector unit, which alone writes the store.

It runs Map and Reduce. The other jobs feed it their results in place of operand a: Load and Matvec
for it to copy, add or search, and Attend for it to divide.
"""

from __future__ import annotations

from amaranth import Cat, Const, Module, Mux, Signal, Value

from presk.engine.arithmetic import INFINITY, NAN, SIGN
from presk.engine.rtl.cells import Cells
from presk.engine.rtl.decoder import Decoded
from presk.engine.rtl.floats import flushed, is_nan, negated, rank
from presk.engine.rtl.slow import slow_unit
from presk.engine.rtl.wires import (
    BEAT,
    FOLDS,
    chosen,
    delayed,
    first_lanes,
    index,
    least,
    like,
    wire,
    words,
)
from presk.engine.tables import LANES, SLOW, MapFn, MatvecFn, Op, ReduceFn


class Feed:
    def __init__(self) -> None:
        self.valid, self.beat, self.divisor = Signal(), Signal(BEAT), Signal(32)

    @property
    def signals(self) -> list[Signal]:
        return [self.valid, self.beat, self.divisor]


class VectorUnit:
    def __init__(self, job: Decoded) -> None:
        self.job, self.feed = job, Feed()
        self.ready, self.done = Signal(), Signal()
        self.read_a, self.read_b, self.address = (like(job.a) for _ in range(3))
        self.write, self.result = Signal(), Signal(BEAT)

    def connect(
        self, m: Module, cells: Cells, start: Value, stored_a: Value, stored_b: Value
    ) -> None:
        job = self.job
        multiplies, attends = job.is_op(Op.MATVEC), job.is_op(Op.ATTEND)
        is_map, is_reduce = job.is_op(Op.MAP), job.is_op(Op.REDUCE)
        accumulates = multiplies & (job.fn == MatvecFn.ADD)
        fed_fn = Mux(attends, MapFn.DIV, Mux(accumulates, MapFn.ADD, MapFn.COPY))
        fn = delayed(m, Mux(is_map, job.fn, fed_fn))
        is_slow = wire(m, fn.matches(*map(int, SLOW)))
        is_fed = wire(m, ~is_map & ~is_reduce)

        valid, count, last = self._issue(m, cells, start, fn, is_fed, is_slow)
        a = wire(m, Mux(is_fed, delayed(m, self.feed.beat), stored_a))
        scalar = Mux(job.period == 0, job.imm, stored_b[:32])
        scalar = wire(m, Mux(attends, delayed(m, self.feed.divisor), scalar))
        b = wire(m, Mux(attends | is_map & (job.period <= 1), scalar.replicate(LANES), stored_b))
        product = cells.multiply(m, a, b)

        # A reduction accumulates, and then folds neighbours, on the lanes that Map uses.
        seeks_max = job.fn == ReduceFn.MAX
        neutral = wire(m, Mux(seeks_max, SIGN | INFINITY, 0))
        term = delayed(m, first_lanes(m, Mux(job.fn == ReduceFn.DOT, product, a), count, neutral))
        total, folds = Signal(BEAT), index(FOLDS)
        evens, odds = (Cat(*words(total)[side::2]) for side in (0, 1))
        addend = Mux(fn == MapFn.SUB, Cat(*map(negated, words(b))), b)
        left = wire(m, Mux(is_reduce, Mux(folds != 0, evens, total), a))
        right = wire(m, Mux(is_reduce, Mux(folds != 0, odds, term), addend))
        sums, larger = cells.add(m, left, right), cells.maximum(m, left, right)
        has_term = delayed(m, valid)
        with m.If(start):
            m.d.sync += total.eq(neutral.replicate(LANES))
        with m.Elif(has_term | (folds != 0)):
            m.d.sync += total.eq(Mux(seeks_max, larger, sums))
        with m.If(delayed(m, last)):
            m.d.sync += folds.eq(FOLDS)
        with m.Elif(folds != 0):
            m.d.sync += folds.eq(folds - 1)
        greedy = _greedy(m, start, valid, first_lanes(m, a, count, NAN))
        reduced = Mux(is_reduce & (job.fn != ReduceFn.GREEDY), total[:32], greedy)

        mapped, swapped = Signal(BEAT), _swapped(m, a, job.period)
        with m.Switch(fn):
            for code, value in (
                ((MapFn.ADD, MapFn.SUB), sums),
                ((MapFn.MUL,), product),
                ((MapFn.MAX,), larger),
                ((MapFn.SWAP,), swapped),
            ):
                with m.Case(*map(int, code)):
                    m.d.sync += mapped.eq(value)
            with m.Default():
                m.d.sync += mapped.eq(a)
        reverses = fn == MapFn.RDIV
        slow_valid, slow_result = slow_unit(
            m, cells, fn, valid & is_slow, Mux(reverses, b, a), Mux(reverses, a, b)
        )
        map_valid = Mux(is_slow, slow_valid, has_term)
        m.d.comb += self.write.eq(Mux(job.reduces, delayed(m, folds == 1), map_valid))
        self._retire(m, start, Mux(job.reduces, reduced, Mux(is_slow, slow_result, mapped)))

    def _issue(
        self, m: Module, cells: Cells, start: Value, fn: Value, is_fed: Value, is_slow: Value
    ) -> tuple[Value, Value, Value]:
        """In step with the operands: that there is a beat, its values, and that it is the last."""
        job, passes = self.job, cells.build.slow
        remaining, beat, repeated = Signal(32), like(job.a), like(job.a)
        resting = index(passes - 1)
        issued = wire(m, self.ready & (self.feed.valid | ~is_fed))
        is_last, period = remaining <= LANES, job.period[4:]
        wraps = job.is_op(Op.MAP) & (repeated + 1 >= period)
        m.d.comb += [
            self.ready.eq((remaining != 0) & (resting == 0)),
            self.read_a.eq(job.a + (beat ^ Mux(fn == MapFn.SWAP, period, 0))),
            self.read_b.eq(Mux(is_fed, job.dst, job.b) + repeated),
        ]
        with m.If(start & ~job.is_op(Op.APPEND)):
            m.d.sync += [remaining.eq(job.streamed), beat.eq(0), repeated.eq(0), resting.eq(0)]
        with m.Elif(issued):
            m.d.sync += [
                remaining.eq(Mux(is_last, 0, remaining - LANES)),
                beat.eq(beat + 1),
                repeated.eq(Mux(wraps, 0, repeated + 1)),
                resting.eq(Mux(is_slow, passes - 1, 0)),
            ]
        with m.Elif(resting != 0):
            m.d.sync += resting.eq(resting - 1)
        count = least(m, remaining, LANES)
        return delayed(m, issued), delayed(m, count), delayed(m, issued & is_last & job.reduces)

    def _retire(self, m: Module, start: Value, result: Value) -> None:
        job = self.job
        remaining = like(job.n)
        with m.If(start):
            m.d.sync += [remaining.eq(Mux(job.reduces, 2, job.streamed)), self.address.eq(job.dst)]
        with m.Elif(self.write):
            m.d.sync += [remaining.eq(remaining - LANES), self.address.eq(self.address + 1)]
        m.d.comb += [
            self.result.eq(first_lanes(m, wire(m, result), least(m, remaining, LANES))),
            self.done.eq(self.write & (remaining <= LANES)),
        ]


def _swapped(m: Module, beat: Value, period: Value) -> Value:
    """The exchange within a beat; one between beats is made by the address."""
    lanes = words(beat)
    distance = wire(m, Cat(period[1] | period[3], period[2] | period[3]))
    near = [chosen(distance, [lanes[i ^ (1 << bit)] for bit in range(4)]) for i in range(LANES)]
    return Mux(period[:4].any(), Cat(*near), beat)


def _greedy(m: Module, start: Value, valid: Value, beat: Value) -> Value:
    """The index of the first largest value so far, and that value."""
    entrants = [
        (wire(m, Mux(is_nan(x), 0, rank(x))), Const(lane, 4), x)
        for lane, x in enumerate(words(beat))
    ]
    while len(entrants) > 1:
        winners = []
        for first, second in zip(entrants[0::2], entrants[1::2]):
            is_second = wire(m, second[0] > first[0])
            winners.append(tuple(delayed(m, Mux(is_second, y, x)) for x, y in zip(first, second)))
        entrants = winners
    (key, lane, value), has_winner = entrants[0], delayed(m, valid, FOLDS)
    best_key, best_index, best, beats_seen = Signal(32), Signal(32), Signal(32), Signal(28)
    with m.If(start):
        m.d.sync += [best_key.eq(0), best_index.eq(0), best.eq(NAN), beats_seen.eq(0)]
    with m.Elif(has_winner):
        m.d.sync += beats_seen.eq(beats_seen + 1)
        with m.If(key > best_key):
            m.d.sync += [best_key.eq(key), best_index.eq(Cat(lane, beats_seen))]
            m.d.sync += best.eq(flushed(value))
    return Cat(best_index, best)
