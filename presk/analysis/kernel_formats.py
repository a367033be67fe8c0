"""Reads off a kernel's instructions the formats in which it really loads, computes and stores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue

from presk.dialects.kernel.instructions import (
    ArithOp,
    DotOp,
    GatherOp,
    LoadOp,
    OffsetOp,
    RoundOp,
    ShuffleOp,
    StoreOp,
)
from presk.dialects.kernel.nodes import Node
from presk.dialects.kernel.program import BufferOp, ForOp, FunctionOp, LaunchOp
from presk.dialects.kernel.types import FLOATS, type_of
from presk.numerics.buffers import Buffer
from presk.numerics.formats import F32, F64, NAMED, Format, holds, parse_format

_ARITHMETIC = ("add", "sub", "mul", "div", "fma", "sqrt", "lt", "le", "eq")
_UNPACKING = ("and", "widen", "bitcast", "shl", "sar", "convert")


def _carried(value: SSAValue) -> list[SSAValue]:
    """If a loop carries the value: its first value, and what each round yields."""
    loop = value.block.parent_op() if isinstance(value, BlockArgument) else value.owner
    if not isinstance(loop, ForOp) or not isinstance(value, OpResult | BlockArgument):
        return []
    number, end = value.index - isinstance(value, BlockArgument), loop.block.last_op
    return [] if number < 0 or end is None else [loop.operands[number + 1], end.operands[number]]


def _base(pointer: SSAValue) -> SSAValue:
    while True:
        if isinstance(pointer.owner, OffsetOp):
            pointer = pointer.owner.operands[0]
        elif carried := _carried(pointer):
            pointer = carried[0]
        else:
            return pointer


def argument_of(pointer: SSAValue) -> BlockArgument:
    """The argument of its kernel that a pointer is an offset from."""
    base = _base(pointer)
    assert isinstance(base, BlockArgument)
    return base


def is_narrow(format: Format) -> bool:
    """Whether no register has it, so that only a `kernel.round` gives it."""
    return format not in (F32, F64)


def _does(value: SSAValue) -> str | None:
    op = value.owner
    if isinstance(op, RoundOp):
        return op.operation or "round"
    return str(op.immediates.data[0]) if isinstance(op, ArithOp) else None


def _operands(value: SSAValue, conditions: bool = False) -> Sequence[SSAValue]:
    """What a value is computed from. A load ends the trail."""
    op = value.owner
    if isinstance(op, ForOp) or not isinstance(op, Operation):
        return _carried(value)
    if isinstance(op, LoadOp | GatherOp):
        return []
    return [each for each in op.operands if conditions or type_of(each).format != "i1"]


def _is_float(value: SSAValue) -> bool:
    return type_of(value).format in FLOATS


def _narrows(value: SSAValue) -> bool:
    """Whether it is a conversion that can round."""
    if _does(value) != "convert" or not _is_float(value):
        return False
    (source,) = _operands(value, conditions=True)
    if not _is_float(source) or type_of(source).bits <= type_of(value).bits:
        return False
    rounding = source.owner
    return not (
        isinstance(rounding, RoundOp) and holds(NAMED[type_of(value).format], rounding.format)
    )


@dataclass
class Zone:
    """The formats of some instructions."""

    certain: set[Format] = field(default_factory=set)
    """Of arithmetic, and of roundings that nothing else explains."""
    explained: set[Format] = field(default_factory=set)
    """Of roundings that a store or a stated rounding point accounts for."""
    converted: set[Format] = field(default_factory=set)

    def narrowest(self, stated: Format) -> list[str]:
        """The precision that the instructions really have; nothing if they do not compute."""
        if not (found := self.certain | {f for f in self.converted if not holds(f, stated)}):
            return []
        found |= {stated} & (self.explained | self.converted)
        least = (f for f in found if not any(f != other and holds(f, other) for other in found))
        return sorted(map(str, least))


@dataclass
class Formats:
    """Of one node."""

    loads: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    """By the kernel's argument."""
    stores: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    compute: Zone = field(default_factory=Zone)
    products: Zone = field(default_factory=Zone)
    is_fused: bool = False
    accumulate: Zone = field(default_factory=Zone)
    scales: set[str] = field(default_factory=set)
    dots: set[str] = field(default_factory=set)
    """The integers that dot products multiply."""
    ways: set[tuple[int, int]] = field(default_factory=set)
    """As those of `Node`."""
    unrounded: set[str] = field(default_factory=set)
    """What a sum does not round at once: `an addition`, `a product` or `a term`."""


class KernelReader:
    def __init__(self, kernel: FunctionOp, launch: LaunchOp) -> None:
        bases = (_base(operand).owner for operand in launch.operands[1:])
        self._buffers = {
            n: base.buffer.data for n, base in enumerate(bases, 2) if isinstance(base, BufferOp)
        }
        self._stores = [
            (argument_of(op.operands[0]).index, op.operands[1])
            for op in kernel.walk()
            if isinstance(op, StoreOp)
        ]

    def read(self, node: Node, end: int) -> Formats:
        """Of all that is stored through the node's arguments, which end before `end`."""
        own, result, kind = range(node.first, end), node.result[0], node.kind
        points = set(map(parse_format, node.roundings))
        found, roots, ends = Formats(), list[SSAValue](), list[SSAValue]()
        for argument, stored in self._stores:
            if argument not in own or (buffer := self._buffers.get(argument)) is None:
                continue
            if buffer.role == "check" and argument != result:
                continue
            if buffer.kind == "real" and (argument == result or buffer.role != "scratch"):
                found.stores[argument].update(_in_memory(stored, buffer))
            value = _before_encoding(stored, found) if buffer.kind == "real" else stored
            is_total = argument == result or (kind == "contract" and self._adds_to(value, argument))
            (ends if is_total and kind in ("contract", "sum") else roots).append(value)
        roots += _Spine(found, kind == "contract", node.pipeline.accum).walk(ends)
        valued = set(_behind(roots, conditions=kind == "compare"))
        for value in _behind(roots, conditions=True):
            self._note(value, value in valued, points, found)
        found.ways = self._ways(node, own) if node.ways else set()
        return found

    def _adds_to(self, value: SSAValue, argument: int) -> bool:
        """Whether it adds products to what the argument held, as a chain in scratch does."""
        is_chain = False
        while (does := _does(value)) in ("fma", "round"):
            is_chain, value = is_chain or does == "fma", _operands(value)[-1]
        return is_chain and (self._loaded(value) or [None])[0] == argument

    def _ways(self, node: Node, own: range) -> set[tuple[int, int]]:
        """Also through the node's scratch. A loop adds any number, so the count stops somewhere."""
        sources, most = {argument for argument, _ in node.ways}, max(n for _, n in node.ways)
        waiting = [(value, 0) for argument, value in self._stores if argument == node.result[0]]
        found, seen = set[tuple[int, int]](), set[tuple[SSAValue, int]]()
        while waiting:
            value, count = state = waiting.pop()
            if state in seen or count > most:
                continue
            seen.add(state)
            if (loaded := self._loaded(value)) is None:
                count += isinstance(op := value.owner, RoundOp) and is_narrow(op.format)
                waiting += ((operand, count) for operand in _operands(value))
            elif loaded[0] in sources:
                found.add((loaded[0], count))
            elif loaded[0] in own:
                waiting += ((x, count) for argument, x in self._stores if argument == loaded[0])
        return found

    def _loaded(self, value: SSAValue) -> tuple[int, Buffer] | None:
        if isinstance(op := value.owner, LoadOp | GatherOp):
            argument = argument_of(op.operands[0]).index
            if (buffer := self._buffers.get(argument)) is not None and buffer.kind == "real":
                return argument, buffer
        return None

    def _decoded(self, value: SSAValue) -> Buffer | None:
        """The buffer whose integers or bits `value` is, converted."""
        if _does(value) != "convert" or _is_float(source := _operands(value, True)[0]):
            return None
        while not (loaded := self._loaded(source)):
            unpacks = _does(source) in _UNPACKING or isinstance(source.owner, ShuffleOp)
            if not unpacks or _is_float(source):
                return None
            source = _operands(source, True)[0]
        return None if type_of(source).format in FLOATS[1:] else loaded[1]

    def _note(
        self, value: SSAValue, counts: bool, points: Collection[Format], found: Formats
    ) -> None:
        op, does = value.owner, _does(value)
        if loaded := self._loaded(value):
            found.loads[loaded[0]].update(_in_memory(value, loaded[1]))
        elif isinstance(op, DotOp):
            found.dots.add(type_of(op.operands[0]).format)
        elif isinstance(op, RoundOp):
            (found.compute.explained if op.format in points else found.compute.certain).add(
                op.format
            )
        elif _narrows(value):
            found.compute.converted.add(NAMED[type_of(value).format])
        elif does in _ARITHMETIC and counts and _is_float(first := _operands(value, True)[0]):
            if does == "mul" and _denotes(value):
                return
            decoded = does == "mul" and self._decoded(first)
            if not decoded:
                found.compute.certain.add(NAMED[type_of(first).format])
            elif decoded.format == "i8":
                found.scales.add(type_of(value).format)


class _Spine:
    """The way from a sum's result back through its additions, to its terms."""

    def __init__(self, found: Formats, is_contraction: bool, accum: Format) -> None:
        self._found, self._is_contraction, self._accum = found, is_contraction, accum
        self._terms: list[SSAValue] = []

    def walk(self, ends: Iterable[SSAValue]) -> list[SSAValue]:
        waiting, seen = [(end, False) for end in ends], set[SSAValue]()
        while waiting:
            value, is_within = waiting.pop()
            if value not in seen:
                seen.add(value)
                waiting += self._visit(value, is_within)
        return self._terms

    def _visit(self, value: SSAValue, is_within: bool) -> list[tuple[SSAValue, bool]]:
        found, op, does, operands = self._found, value.owner, _does(value), _operands(value)
        is_real = _is_float(value) or isinstance(op, RoundOp)
        format = op.format if isinstance(op, RoundOp) else NAMED.get(type_of(value).format)
        if isinstance(op, LoadOp | GatherOp):
            self._terms.append(value)
        elif format is None or not is_real:
            pass
        elif does in ("add", "fma"):
            found.accumulate.certain.add(format)
            found.unrounded.update(() if _is_rounded(value) else ["an addition"])
            adds_totals = self._is_contraction or _folds_lanes(operands)
            totals = operands[2:] if does == "fma" else operands[: 1 + adds_totals]
            self._terms += [each for each in operands if each not in totals]
            if does == "fma":
                found.is_fused = True
                found.compute.certain.add(format)
            elif not all(self._is_held(each, each in totals) for each in operands):
                found.unrounded.add("a term")
            return [(total, True) for total in totals]
        elif does == "mul" and is_within and not _denotes(value):
            found.products.certain.add(format)
            found.unrounded.update(() if _is_rounded(value) else ["a product"])
            self._terms += operands
            return []
        elif does == "round" or _narrows(value):
            zone = found.accumulate
            if is_within and _is_product(value):
                found.products.explained.add(format)
                zone = zone if format == self._accum else found.products
            (zone.certain if does == "round" else zone.converted).add(format)
        return [(operand, is_within) for operand in operands]

    def _is_held(self, value: SSAValue, may_be_a_total: bool) -> bool:
        """Whether an operand of an addition has the accumulator's format."""
        while _does(value) == "convert":
            value = _operands(value, True)[0]
        if isinstance(op := value.owner, RoundOp):
            return op.format == self._accum
        is_constant = isinstance(op, Operation) and not op.operands
        return is_constant or (may_be_a_total and _does(value) != "mul")


def _is_rounded(value: SSAValue) -> bool:
    """Whether all that reads it rounds it, perhaps after a conversion."""
    return all(
        isinstance(op := use.operation, RoundOp)
        or (bool(op.results) and _does(op.results[0]) == "convert" and _is_rounded(op.results[0]))
        for use in value.uses
    )


def _folds_lanes(operands: Sequence[SSAValue]) -> bool:
    """Whether they are the two halves of one vector."""
    halves = [each.owner.operands[0] for each in operands if isinstance(each.owner, ShuffleOp)]
    return len(halves) == 2 and halves[0] is halves[1]


def _denotes(value: SSAValue) -> bool:
    """Whether a multiplication only gives a rounded integer its scale."""
    if _does(code := _operands(value)[0]) != "convert":
        return False
    code = _operands(code, True)[0]
    if isinstance(code.owner, ArithOp) and _does(code) in ("sub", "add"):  # less its zero
        code = _operands(code)[0]
    return isinstance(code.owner, RoundOp) and not _is_float(code)


def _is_product(value: SSAValue) -> bool:
    """Whether a rounding is the first that a product meets."""
    source = _operands(value)[0]
    while _does(source) == "convert":
        source = _operands(source, True)[0]
    return _does(source) == "mul" and not isinstance(source.owner, RoundOp) and not _denotes(source)


def _behind(roots: Iterable[SSAValue], conditions: bool) -> Iterator[SSAValue]:
    waiting, seen = list(roots), set[SSAValue]()
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            yield value
            waiting += _operands(value, conditions)


def _in_memory(value: SSAValue, buffer: Buffer) -> set[str]:
    """The buffer's format and the access's, unless two bytes travel as their bits."""
    format = type_of(value).format
    is_bits = format == "i16" and buffer.format in ("bf16", "f16")
    is_packed = buffer.has_groups or buffer.has_nibbles
    return {buffer.format} if is_bits or is_packed else {buffer.format, format}


def _before_encoding(stored: SSAValue, found: Formats) -> SSAValue:
    """The real that a store writes, before the conversions that fit it to memory."""
    waiting = [] if _is_float(stored) else [stored]
    while waiting:
        sources = _operands(value := waiting.pop())
        if _does(value) == "bitcast" and _is_float(sources[0]):
            stored = sources[0]
            break
        waiting += (source for source in sources if not _is_float(source))
    while _narrows(stored):
        for zone in (found.compute, found.accumulate):
            zone.explained.add(NAMED[type_of(stored).format])
        stored = _operands(stored)[0]
    return stored
