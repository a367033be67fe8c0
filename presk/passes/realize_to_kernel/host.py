"""The host function under construction: its dimensions, and where each tensor is stored."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from xdsl.ir import Block, SSAValue

from presk.analysis.flow import Flow
from presk.dialects.core.structure import Argument, FunctionOp, yielded
from presk.dialects.core.types import Tensor, tensor_of
from presk.dialects.kernel.program import BufferOp, DimOp
from presk.dialects.realize import (
    NestOp,
    Storage,
    format_of,
    maker_of,
    quantizer_of,
    storage_of,
    updated,
)
from presk.dialects.syntax import origin_of
from presk.numerics.buffers import KEY_WORDS, SCALES, Buffer
from presk.numerics.cpus import Cpu
from presk.numerics.formats import carrier
from presk.numerics.grouped import Grouping, Quantized
from presk.numerics.layouts import STORAGE_BYTES, Layout
from presk.passes.realize_to_kernel.emitter import Emitter
from presk.passes.realize_to_kernel.grouped import directory_strides
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.places import strides_of
from presk.support.dims import ONE, Dim
from presk.support.spans import Origin


@dataclass(frozen=True)
class Stored:
    """A tensor in memory, behind a pointer of the host."""

    pointer: SSAValue
    role: str
    format: str
    shape: tuple[Dim, ...]
    layout: Layout
    scales: Stored | None = None
    """Of integer weights: of the same layout, but with a length of 1 where one scale is shared."""
    grouping: Grouping | None = None
    has_nibbles: bool = False
    start: SSAValue | None = None
    """How many nibbles past the pointer it lies, if it may begin within a byte."""


def stored_shape(tensor: Tensor) -> tuple[Dim, ...]:
    return (*tensor.lengths, Dim.of(KEY_WORDS)) if tensor.kind == "key" else tensor.lengths


def _buffer(tensor: Tensor, name: str, role: str, format: str) -> Buffer:
    return Buffer(name, role, tensor.kind, format, stored_shape(tensor), bound=tensor.bound)


def _maker(value: SSAValue) -> Origin | None:
    return origin_of(nest.root) if isinstance(nest := maker_of(value), NestOp) else None


class Host:
    def __init__(self, function: FunctionOp, cpu: Cpu) -> None:
        self.block, self.cpu = Block(), cpu
        self.flow = Flow(function)
        self.stored: dict[SSAValue, Stored] = {}
        """Set ahead for a value that must be made in a certain place."""
        self.overwritten: dict[SSAValue, SSAValue] = {}
        """For a value, the dead one whose memory it takes."""
        self._kernels: Counter[str] = Counter()
        self._last_declaration: DimOp | BufferOp | None = None
        self._dims = {
            name: self._first(DimOp.make(name, bound))
            for name, bound in function.interface.data.dims
        }
        self.emit = Emitter(self.block, self.dim)
        for (value, argument), storage in zip(
            function.arguments.items(), storage_of(function).values()
        ):
            self.stored[value] = self._argument(tensor_of(value), argument, storage)
        for n, value in enumerate(yielded(function.block)):
            if updated(value) is None:
                self.stored[value] = self._result(value, str(n))

    def _argument(self, tensor: Tensor, argument: Argument, storage: Storage) -> Stored:
        buffer = _buffer(tensor, argument.name, argument.role, storage.format)
        buffer = replace(buffer, layout=storage.layout, values=storage.values)
        stored = self.declare(buffer)
        if storage.over is None:
            return replace(stored, grouping=Grouping.parse(storage.values))
        shape = tuple(ONE if n == storage.over else each for n, each in enumerate(buffer.shape))
        scales = replace(buffer, name=buffer.name + SCALES, format="f32", shape=shape)
        return replace(stored, scales=self.declare(scales), has_nibbles=buffer.has_nibbles)

    def _result(self, value: SSAValue, name: str) -> Stored:
        """Reals leave as `f32` or `f64`, which NumPy has."""
        buffer, nest = _buffer(tensor_of(value), name, "result", format_of(value)), maker_of(value)
        if buffer.kind == "real" and isinstance(nest, NestOp):
            values = nest.pipeline.data.storage
            format = carrier(values)
            buffer = replace(buffer, format=format, values=str(values) * (str(values) != format))
        return self.declare(replace(buffer, maker=_maker(value)))

    def _first(self, op: DimOp | BufferOp) -> SSAValue:
        """Declarations stand before everything else, in order."""
        if self._last_declaration is None:
            self.block.add_op(op)
        else:
            self.block.insert_op_after(op, self._last_declaration)
        self._last_declaration = op
        return op.results[0]

    def dim(self, name: str) -> SSAValue:
        return self._dims[name]

    def name_kernel(self, kind: str) -> str:
        self._kernels[kind] += 1
        return f"{kind}{self._kernels[kind]}"

    def declare(self, buffer: Buffer) -> Stored:
        pointer = self._first(BufferOp.make(buffer))
        return Stored(pointer, buffer.role, buffer.format, buffer.shape, buffer.layout)

    def allocate(
        self, value: SSAValue, format: str | None = None, maker: Origin | None = None
    ) -> Stored:
        if quantizer := quantizer_of(value):
            *rows, length = tensor_of(value).lengths
            groups = Dim.of((length.constant or 0) // quantizer.group)
            size = Quantized(quantizer.bits, quantizer.group, self.cpu.sums_quads).size
            shape = groups, *rows, Dim.of(size)
            buffer = Buffer("", "temporary", "real", "i8", shape, values=quantizer.format)
        else:
            buffer = _buffer(tensor_of(value), "", "temporary", format or format_of(value))
        return self.declare(replace(buffer, maker=maker or _maker(value)))

    def destination(self, value: SSAValue) -> Stored:
        if value not in self.stored:
            older = updated(value) or self.overwritten.get(value)
            self.stored[value] = self.allocate(value) if older is None else self.stored[older]
        return self.stored[value]

    def layer(self, stacked: Stored, number: Int) -> Stored:
        lengths = [self.emit.dim(length) for length in stacked.shape]
        strides, _ = strides_of(self.emit, lengths, stacked.layout, STORAGE_BYTES[stacked.format])
        if grouping := stacked.grouping:
            strides = directory_strides(self.emit, lengths, grouping, stacked.layout.panel)
            stacked = replace(stacked, grouping=replace(grouping, over=grouping.over - 1))
        offset = strides[0] * number
        if stacked.has_nibbles and stacked.start is None and offset.is_multiple(2):
            offset = self.emit.quotient(offset, 2)
        elif stacked.has_nibbles:
            start = self.emit.index(offset + Int.of(stacked.start or 0))
            stacked, offset = replace(stacked, start=start), NOUGHT
        pointer = self.emit.moved(stacked.pointer, offset)
        scales = stacked.scales
        scales = scales and self.layer(scales, NOUGHT if scales.shape[0] == ONE else number)
        shape, layout = stacked.shape[1:], stacked.layout.layer()
        return replace(stacked, pointer=pointer, shape=shape, layout=layout, scales=scales)
