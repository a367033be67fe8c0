"""The C of each instruction of Kernel. The headers in `runtime` have the functions it calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from presk.dialects.kernel import instructions as ops
from presk.dialects.kernel.types import Value, type_of
from presk.numerics.rounding import nearest
from presk.support.diagnostics import UsageError
from presk.targets.c.names import integer, real
from presk.targets.c.vectors import INTEGER_OF, Parts, Vectors, call

_OPERATORS = {"add": "+", "sub": "-", "mul": "*"}
_FLOAT_OPERATORS = {**_OPERATORS, "div": "/"}


@dataclass(frozen=True)
class Use:
    """An instruction with its operands in C."""

    op: ops.Instruction
    inputs: Sequence[Parts]
    vectors: Vectors
    is_index: bool = False
    """Whether its operands come from lengths and counters alone, so that it cannot overflow."""

    @property
    def result(self) -> Value:
        return type_of(self.op.results[0])

    @property
    def source(self) -> Value:
        return type_of(self.op.operands[0])

    def address(self, more: int = 0) -> str:
        displacement, pointer = int(self.op.immediates.data[0]) + more, self.inputs[0].text
        sign = "-" if displacement < 0 else "+"
        return f"{pointer} {sign} {abs(displacement)}" if displacement else pointer


def _each(name: str, result: Parts, *inputs: Parts) -> Parts:
    texts = zip(*(each.texts for each in inputs), strict=True)
    return replace(result, texts=tuple(call(name, *operands) for operands in texts))


def _constant(use: Use) -> Parts:
    held, (format, lanes) = use.vectors.usual(use.result), use.result

    def literal(number: int | str) -> str:
        if format[0] == "f":
            return real(nearest(float(number), format), format)
        if format == "i1":
            return str((int(number) & 1) * (1 if held.format == "i1" else -1))
        half = 1 << Value(format).bits - 1
        return integer((int(number) + half) % (2 * half) - half)

    numbers = use.op.immediates.data
    scalars = Parts(held.format, 1, tuple(map(literal, numbers)))
    return use.vectors.picked([scalars], [n % len(numbers) for n in range(lanes)], held.width)


def _lanewise(use: Use) -> Parts:
    name, first, vectors = str(use.op.immediates.data[0]), use.inputs[0], use.vectors
    operators = _FLOAT_OPERATORS if first.format[0] == "f" else _OPERATORS if use.is_index else {}
    if use.result.lanes == 1 and name in operators:
        left, right = (each.text for each in use.inputs)
        if name == "add" and use.is_index and right[0] == "-":
            return replace(first, texts=(f"({left} - {right[1:]})",))
        return replace(first, texts=(f"({left} {operators[name]} {right})",))
    # A conversion may leave parts that are less than a register.
    first = vectors.cut(first, vectors.widest(first.format, use.source.lanes))
    inputs = [first, *(vectors.like(each, first) for each in use.inputs[1:])]
    result = first
    if name in ("lt", "le", "eq"):
        format = "i1" if first.width == 1 else INTEGER_OF.get(first.format, first.format)
        result = replace(first, format=format)
    return _each(f"{name}_{first.type}", result, *inputs)


def _select(use: Use) -> Parts:
    (mask, *choices), vectors = use.inputs, use.vectors
    held = vectors.usual(use.result)
    inputs = [vectors.mask_for(mask, held), *(vectors.like(each, held) for each in choices)]
    return _each(f"select_{held.type}", held, *inputs)


def _convert(use: Use) -> Parts:
    (value,), vectors, held = use.inputs, use.vectors, use.vectors.usual(use.result)
    source, target = use.source.format, use.result.format
    if source == "i1":
        return vectors.converted(_truths(vectors, value), held.format)
    if target == "i1":
        lowest = _with(vectors, "and", value, 1)
        if lowest.width == 1:
            return vectors.converted(lowest, "i1")
        return _with(vectors, "eq", lowest, 1)
    if source == "f16":
        return vectors.converted(vectors.converted(value, "f32", "from_half"), target)
    if target == "f16" and source != "f32":
        raise UsageError(f"the C target converts to f16 from f32 only, not from {source}")
    if target == "f16":
        return vectors.converted(value, "i16", "to_half")
    return vectors.converted(value, target, str(use.op.immediates.data[0]))


def _with(vectors: Vectors, name: str, value: Parts, number: int) -> Parts:
    lanes = [0] * value.width * len(value.texts)
    other = vectors.picked([Parts(value.format, 1, (str(number),))], lanes, value.width)
    return _each(f"{name}_{value.type}", value, value, other)


def _truths(vectors: Vectors, mask: Parts) -> Parts:
    """As 0 and 1."""
    return mask if mask.format == "i1" else _with(vectors, "and", mask, 1)


def _bitcast(use: Use) -> Parts:
    (value,), vectors, (format, lanes) = use.inputs, use.vectors, use.result
    if use.source.format == "i1":
        words = [
            call("shl_i64", call(f"signs_{value.type}", text), n * value.width)
            for n, text in enumerate(value.texts)
        ]
        whole = f"i{use.source.lanes}"
        value = Parts(whole, 1, (f"({whole})({' | '.join(words)})",))
    if format != "i1":
        return vectors.reinterpreted(value, use.result)
    word = vectors.reinterpreted(value, Value(f"i{lanes}")).text
    bits = [f"-(i32)({call('shr_i64', word, n)} & 1)" for n in range(lanes)]
    return vectors.cut(Parts("i32", 1, tuple(bits)), vectors.usual(use.result).width)


_ARITHMETIC: dict[str, Callable[[Use], Parts]] = {
    "select": _select,
    "convert": _convert,
    "widen": _convert,
    "bitcast": _bitcast,
}
"""Any other name is the prelude's function `NAME_TYPE`."""


def _arithmetic(use: Use) -> Parts:
    return _ARITHMETIC.get(str(use.op.immediates.data[0]), _lanewise)(use)


def _dot(use: Use) -> Parts:
    vectors, form = use.vectors, str(use.op.immediates.data[0])
    held = vectors.usual(use.result)
    size = Value(held.format, held.width).bits
    inputs = [vectors.cut(each, size // Value(each.format).bits) for each in use.inputs]
    vectors.define(f"PSK_DOT_{form.upper()}", inputs[0].type, held.type)
    return _each(f"dot_{form}_{held.type}", held, *inputs)


def _shuffle(use: Use) -> Parts:
    vectors, first, lanes = use.vectors, use.inputs[0], list(map(int, use.op.immediates.data))
    if first.format == "i1" and len(lanes) % 2 == 0:
        first = Parts("i32", 1, tuple(f"-(i32){text}" for text in first.texts))
    sources = [first, *(vectors.like(each, first) for each in use.inputs[1:])]
    picked = vectors.picked(sources, lanes, vectors.widest(first.format, len(lanes)))
    if use.result.format == "i1" and picked.width == 1:
        return Parts("i1", 1, tuple(f"(i1)({text} != 0)" for text in picked.texts))
    return picked


def _is_only_prefetched(offset: ops.Instruction) -> bool:
    return all(
        isinstance(user, ops.PrefetchOp)
        or (isinstance(user, ops.OffsetOp) and _is_only_prefetched(user))
        for user in (use.operation for use in offset.results[0].uses)
    )


def _offset(use: Use) -> Parts:
    pointer, offset = use.inputs
    if _is_only_prefetched(use.op):
        return _each("ahead", pointer, pointer, offset)
    return replace(pointer, texts=(f"({pointer.text} + {offset.text})",))


def _accesses(use: Use, name: str, held: Parts, lanes: int, others: Sequence[Parts]) -> list[str]:
    size = Value(held.format, held.width).bits // 8
    return [
        call(f"{name}_{held.type}", use.address(n * size), *(each.texts[n] for each in others))
        for n in range(lanes // held.width)
    ]


def _load(use: Use) -> Parts:
    held = use.vectors.usual(use.result)
    masks = [use.vectors.mask_for(mask, held) for mask in use.inputs[1:]]
    name = "load_some" if masks else "load"
    return replace(held, texts=tuple(_accesses(use, name, held, use.result.lanes, masks)))


def _gather(use: Use) -> Parts:
    vectors, maker = use.vectors, use.op.operands[1].owner
    held = vectors.usual(use.result)
    known = list(map(int, maker.immediates.data)) if isinstance(maker, ops.ConstantOp) else []
    steps = {after - before for before, after in pairwise(known)}
    if len(steps) == 1 and held.width > 1:
        (step,) = steps
        texts = [call(f"strided_{held.type}", use.address(n), step) for n in known[:: held.width]]
        return replace(held, texts=tuple(texts))
    offsets = vectors.cut(use.inputs[1], 1).texts
    loads = (call(f"load_{held.format}", f"{use.address()} + {offset}") for offset in offsets)
    return vectors.cut(Parts(held.format, 1, tuple(loads)), held.width)


def _store(use: Use) -> list[str]:
    _, value, *masks = use.inputs
    others = [value, *(use.vectors.mask_for(mask, value) for mask in masks)]
    lanes = type_of(use.op.operands[1]).lanes
    return _accesses(use, "store_some" if masks else "store", value, lanes, others)


def _prefetch(use: Use) -> list[str]:
    return [call("prefetch", use.inputs[0].text, use.op.immediates.data[0])]


PURE: dict[type, Callable[[Use], Parts]] = {
    ops.ConstantOp: _constant,
    ops.ArithOp: _arithmetic,
    ops.DotOp: _dot,
    ops.ShuffleOp: _shuffle,
    ops.OffsetOp: _offset,
}
"""Expressions, which may be written where they are used."""
READS: dict[type, Callable[[Use], Parts]] = {ops.LoadOp: _load, ops.GatherOp: _gather}
"""Expressions that must be computed where they stand."""
EFFECTS: dict[type, Callable[[Use], list[str]]] = {ops.StoreOp: _store, ops.PrefetchOp: _prefetch}
"""Statements."""
