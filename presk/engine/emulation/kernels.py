"""The jobs that compute, as machine code over many rows. `stride` is the bytes between rows."""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from presk.engine import arithmetic as fp
from presk.engine.emulation.writer import BEAT, F32, I8, I16, I32, I64, Value, Writer, vector
from presk.engine.layout import GROUP, TILE
from presk.engine.tables import LANES, LINE, MapFn, ReduceFn, float_bits
from presk.numerics.cpus import Cpu
from presk.runtime.jit import load_object, parsed, target_machine

TOGETHER = 4
"""Rows that an integer product takes at once. Every count of rows is a multiple."""

_ZEROS = ir.Constant(BEAT, None)
_PAIRS = GROUP // 2


def _beats(w: Writer, count: Value) -> Value:
    return w.ir.udiv(w.index(count, (1, LANES - 1)), ir.Constant(I64, LANES))


def _is_set(w: Writer, flag: Value) -> Value:
    return w.ir.icmp_signed("!=", flag, ir.Constant(I64, 0))


def _function(w: Writer, fn: MapFn, a: Value, b: Value, hard: bool) -> Value:
    if fn == MapFn.MUL and hard:
        signs = w.ir.xor(w.bits(a), w.bits(b))
        sign = w.ir.and_(signs, w.like(signs, fp.SIGN))
        return w.floats(w.ir.or_(w.bits(w.canonical(w.mul(a, b))), sign))
    if fn in (MapFn.SQRT, MapFn.EXP):
        return w.canonical(w.sqrt(a) if fn == MapFn.SQRT else w.exp(a))
    binary = {MapFn.ADD: w.add, MapFn.SUB: w.sub, MapFn.MUL: w.mul, MapFn.MAX: w.maximum}
    return w.canonical(binary.get(fn, w.div)(*((b, a) if fn == MapFn.RDIV else (a, b))))


def _map(
    fn: MapFn, hard: bool, w: Writer,
    rows: Value, stride: Value, dst: Value, a: Value, n: Value,
    b: Value, b_stride: Value, b_beats: Value, is_scalar: Value,
) -> None:  # fmt: skip
    def row(r: Value) -> None:
        def beat(j: Value, within: Value) -> list[Value]:
            second = w.read(w.index(b, (r, b_stride), (within, LINE)))
            second = w.ir.select(_is_set(w, is_scalar), w.lanes(second, [0] * LANES), second)
            y = _function(w, fn, w.read(w.index(a, (r, stride), (j, LINE))), second, hard)
            w.store(w.kept(y, j, n), w.index(dst, (r, stride), (j, LINE)))
            following = w.index(within, (1, 1))
            wraps = w.ir.icmp_signed("==", following, b_beats)
            return [w.ir.select(wraps, ir.Constant(I64, 0), following)]

        w.loop(_beats(w, n), beat, ir.Constant(I64, 0))

    w.loop(rows, row)


def _sum(w: Writer, count: Value, term: Callable[[Value], Value]) -> Value:
    """Of so many beats, in every lane."""
    (lanes,) = w.loop(count, lambda j, total: [w.add(total, term(j))], _ZEROS)
    return w.folded(lanes, w.add)


def _largest(w: Writer, address: Value, n: Value) -> Value:
    def beat(j: Value, top: Value) -> list[Value]:
        return [w.maximum(top, w.kept(w.read(w.index(address, (j, LINE))), j, n, top))]

    (lanes,) = w.loop(_beats(w, n), beat, w.like(_ZEROS, float("-inf")))
    return w.folded(lanes, w.maximum)


def _reduce(
    fn: ReduceFn, w: Writer, rows: Value, stride: Value, dst: Value, a: Value, n: Value, b: Value
) -> None:
    def row(r: Value) -> None:
        def term(j: Value) -> Value:
            x = w.read(w.index(a, (r, stride), (j, LINE)))
            if fn == ReduceFn.DOT:
                x = w.mul(x, w.read(w.index(b, (r, stride), (j, LINE))))
            return w.kept(x, j, n)

        is_max = fn == ReduceFn.MAX
        y = _largest(w, w.index(a, (r, stride)), n) if is_max else _sum(w, _beats(w, n), term)
        first = w.lanes(w.canonical(y), [0, *[LANES] * (LANES - 1)], _ZEROS)
        w.store(first, w.index(dst, (r, stride)))

    w.loop(rows, row)


def _quantize(
    w: Writer, rows: Value, blocks: Value, x: Value, codes: Value, steps: Value, finer: Value
) -> Value:
    """Of whole blocks that lie together. `finer` is 8 for two words. Gives the largest's bits."""
    b = w.ir

    def larger(p: Value, q: Value) -> Value:
        return b.select(b.icmp_signed(">", p, q), p, q)

    def block(n: Value, largest: Value) -> list[Value]:
        halves = [w.load(BEAT, w.index(x, (n, 4 * GROUP), (half, LINE))) for half in (0, 1)]
        top = w.folded(larger(*map(w.magnitude, halves)), larger)
        top = larger(top, w.like(top, float_bits(fp.LEAST_MAGNITUDE)))
        # A significand above 127/64 carries into the exponent.
        exponent = b.lshr(b.add(top, w.like(top, 0x1FFFF)), w.like(top, 23))
        exponent = b.sub(exponent, w.splat(b.trunc(w.index(finer, (1, 6)), I32)))
        step, inverse = (
            w.floats(b.shl(each, w.like(top, 23)))
            for each in (exponent, b.sub(w.like(top, 254), exponent))
        )
        for half, values in enumerate(halves):
            whole = b.fptosi(w.rounded(b.fmul(values, inverse)), vector(I32))
            w.store(b.trunc(whole, vector(I16)), w.index(codes, (n, 2 * GROUP), (half, GROUP)))
        w.store(w.lanes(step, [0]), w.index(steps, (n, 4)))
        return [larger(largest, top)]

    (largest,) = w.loop(b.mul(rows, blocks), block, ir.Constant(vector(I32), None))
    return b.zext(b.extract_element(largest, ir.Constant(I32, 0)), I64)


def _pair_products(w: Writer, cpu: Cpu, weights: Value, pair: Value) -> Value:
    """Each lane's two weights times two activations, added."""
    x = w.ir.bitcast(w.splat(pair), vector(I16, 2 * LANES))
    if "avx2" in cpu.features:
        halves = [
            w.call(
                "llvm.x86.avx2.pmadd.wd", vector(I32, 8), *(w.lanes(v, at) for v in (weights, x))
            )
            for at in (range(LANES), range(LANES, 2 * LANES))
        ]
        return w.lanes(halves[0], range(LANES), halves[1])
    products = w.ir.mul(*(w.ir.sext(each, vector(I32, 2 * LANES)) for each in (weights, x)))
    return w.ir.add(*(w.lanes(products, range(first, 2 * LANES, 2)) for first in (0, 1)))


def _finish(w: Writer, y: Value, address: Value, group: Value, n: Value, adds: Value) -> None:
    y = w.ir.select(_is_set(w, adds), w.add(w.read(address), y), y)
    w.store(w.kept(w.canonical(y), group, n), address)


def _integer_product(
    cpu: Cpu, w: Writer,
    rows: Value, stride: Value, dst: Value, n: Value, adds: Value,
    tiles: Value, weights: Value, scales: Value, codes: Value, steps: Value,
) -> None:  # fmt: skip
    """`weights` are `i8` [group, block, pair, lane, 2], and `scales` `f32` [group, block, lane]."""
    b, blocks = w.ir, w.index(tiles, (tiles, 1))
    zero = ir.Constant(I64, 0)

    def terms(group: Value, first_row: Value, block: Value) -> list[Value]:
        own = w.index(block, (group, blocks))
        theirs = [w.index(block, (w.index(first_row, (1, r)), blocks)) for r in range(TOGETHER)]
        starts = [w.index(codes, (each, 2 * GROUP)) for each in theirs]
        start = w.index(weights, (own, GROUP * LANES))

        def two_pairs(step: Value, *dots: Value) -> list[Value]:
            for pair in (0, 1):
                address = w.index(start, (step, 4 * LANES), (pair, 2 * LANES))
                wide = b.sext(w.load(vector(I8, 2 * LANES), address), vector(I16, 2 * LANES))
                xs = [w.load(I32, w.index(each, (step, 8), (pair, 4))) for each in starts]
                dots = tuple(b.add(d, _pair_products(w, cpu, wide, x)) for d, x in zip(dots, xs))
            return list(dots)

        nothing = [ir.Constant(vector(I32), None)] * TOGETHER
        dots = w.loop(ir.Constant(I64, _PAIRS // 2), two_pairs, *nothing)
        scale = w.load(BEAT, w.index(scales, (own, LINE)))
        factors = [w.mul(scale, w.splat(w.load(F32, w.index(steps, (x, 4))))) for x in theirs]
        # An integer times a flushed factor is never subnormal.
        return [b.fmul(b.sitofp(dot, BEAT), factor) for dot, factor in zip(dots, factors)]

    def group(g: Value) -> None:
        def some_rows(number: Value) -> None:
            first = w.index(zero, (number, TOGETHER))

            def tile(t: Value, *ys: Value) -> list[Value]:
                both = [terms(g, first, w.index(zero, (t, 2), (1, half))) for half in (0, 1)]
                return [w.add(y, w.add(*pair)) for y, *pair in zip(ys, *both)]

            for r, y in enumerate(w.loop(tiles, tile, *[_ZEROS] * TOGETHER)):
                _finish(w, y, w.index(dst, (first, stride), (r, stride), (g, LINE)), g, n, adds)

        w.loop(b.udiv(rows, ir.Constant(I64, TOGETHER)), some_rows)

    w.loop(_beats(w, n), group)


def _float_product(
    w: Writer,
    rows: Value, stride: Value, dst: Value, n: Value, adds: Value,
    tiles: Value, weights: Value, x: Value,
) -> None:  # fmt: skip
    """`weights` are [group, column, lane], and `x` [row, column]. Both are flushed."""
    zero = ir.Constant(I64, 0)
    columns = w.index(zero, (tiles, TILE))

    def group(g: Value) -> None:
        def some_rows(number: Value) -> None:
            own = [w.index(zero, (number, TOGETHER), (1, r)) for r in range(TOGETHER)]
            starts = [w.index(x, (w.ir.mul(r, columns), 4)) for r in own]

            def column(k: Value, *ys: Value) -> list[Value]:
                lanes = w.load(BEAT, w.index(weights, (w.index(k, (g, columns)), LINE)))
                xs = [w.splat(w.load(F32, w.index(start, (k, 4)))) for start in starts]
                return [w.add(y, w.mul(lanes, each)) for y, each in zip(ys, xs)]

            for r, y in zip(own, w.loop(columns, column, *[_ZEROS] * TOGETHER)):
                _finish(w, y, w.index(dst, (r, stride), (g, LINE)), g, n, adds)

        w.loop(w.ir.udiv(rows, ir.Constant(I64, TOGETHER)), some_rows)

    w.loop(_beats(w, n), group)


def _attend(
    w: Writer,
    rows: Value, stride: Value, dst: Value, queries: Value, first_position: Value,
    width: Value, window: Value, keys: Value, values: Value, scale: Value, scores: Value,
) -> None:  # fmt: skip
    """One head, of `width` beats. Its flushed keys and values are [position, width]."""
    b = w.ir
    factor = w.flush(w.floats(w.splat(b.trunc(scale, I32))))

    def row(r: Value) -> None:
        end = w.index(first_position, (r, 1), (1, 1))
        count = b.select(b.icmp_signed("<", end, window), end, window)

        def cached(table: Value, t: Value, j: Value) -> Value:
            position = w.index(end, (count, -1), (t, 1))
            return w.load(BEAT, w.index(table, (w.index(j, (position, width)), LINE)))

        def score(t: Value) -> None:
            def term(j: Value) -> Value:
                return w.mul(w.read(w.index(queries, (r, stride), (j, LINE))), cached(keys, t, j))

            w.store(w.lanes(w.mul(_sum(w, width, term), factor), [0]), w.index(scores, (t, 4)))

        def power(j: Value) -> Value:
            address = w.index(scores, (j, LINE))
            w.store(p := w.kept(w.exp(w.sub(w.load(BEAT, address), top)), j, count), address)
            return p

        def output(j: Value) -> None:
            def term(t: Value, mixed: Value) -> list[Value]:
                p = w.splat(w.load(F32, w.index(scores, (t, 4))))
                return [w.add(mixed, w.mul(p, cached(values, t, j)))]

            (mixed,) = w.loop(count, term, _ZEROS)
            w.store(w.canonical(w.div(mixed, total)), w.index(dst, (r, stride), (j, LINE)))

        w.loop(count, score)
        top = _largest(w, scores, count)
        total = _sum(w, _beats(w, count), power)
        w.loop(width, output)

    w.loop(rows, row)


class Kernels:
    """Each is called with integers, and releases Python's lock."""

    def __init__(self, cpu: Cpu, hard: bool) -> None:
        writers: dict[str, Callable[..., Value]] = {
            "quantize": _quantize,
            "integer_product": partial(_integer_product, cpu),
            "float_product": _float_product,
            "attend": _attend,
        }
        computing = (fn for fn in MapFn if fn not in (MapFn.COPY, MapFn.SWAP))
        writers |= {f"map_{fn.value}": partial(_map, fn, hard) for fn in computing}
        writers |= {f"reduce_{fn.value}": partial(_reduce, fn) for fn in list(ReduceFn)[:-1]}
        module, counts = ir.Module(), {}
        for name, write in writers.items():
            counts[name] = len(inspect.signature(write).parameters) - 1
            w = Writer(module, name, counts[name], hard)
            w.ir.ret(write(w, *w.arguments) or ir.Constant(I64, 0))
        self._loaded = load_object(_compiled(str(module), cpu), writers)
        self._functions = {
            name: ctypes.CFUNCTYPE(*[ctypes.c_int64] * (count + 1))(self._loaded[name])
            for name, count in counts.items()
        }

    def __getitem__(self, name: str) -> Any:
        return self._functions[name]


def _compiled(text: str, cpu: Cpu) -> bytes:
    target_machine()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    features = ",".join(f"+{feature}" for feature in cpu.features)
    machine = target.create_target_machine(features=features, opt=2, reloc="pic", codemodel="small")
    with parsed(text) as module:
        return machine.emit_object(module)


@cache
def kernels(cpu: Cpu, hard: bool) -> Kernels:
    return Kernels(cpu, hard)
