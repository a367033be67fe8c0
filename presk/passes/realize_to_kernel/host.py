"""The host function under construction: its dimensions, and where each tensor is stored."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from xdsl.ir import Block, SSAValue

from presk.dialects.core.structure import FunctionOp, yielded
from presk.dialects.core.types import Tensor, tensor_of
from presk.dialects.kernel.program import BufferOp, DimOp
from presk.dialects.realize import storage_of, stored_format, updated
from presk.numerics.buffers import KEY_WORDS, Buffer
from presk.numerics.cpus import Cpu
from presk.numerics.layouts import ROW_MAJOR, STORAGE_BYTES, Layout
from presk.passes.realize_to_kernel.emitter import Emitter
from presk.passes.realize_to_kernel.integers import Int
from presk.passes.realize_to_kernel.places import strides_of
from presk.support.dims import Dim


@dataclass(frozen=True)
class Stored:
    """A tensor in memory, behind a pointer of the host."""

    pointer: SSAValue
    role: str
    format: str
    shape: tuple[Dim, ...]
    layout: Layout


def stored_shape(tensor: Tensor) -> tuple[Dim, ...]:
    return (*tensor.lengths, Dim.of(KEY_WORDS)) if tensor.kind == "key" else tensor.lengths


class Host:
    def __init__(self, function: FunctionOp, cpu: Cpu, format: str) -> None:
        self.block, self.cpu, self._format = Block(), cpu, format
        self.stored: dict[SSAValue, Stored] = {}
        """Set ahead for a value that must be made in a certain place."""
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
            self.stored[value] = self.allocate(
                value, argument.name, argument.role, storage.format, storage.layout
            )
        for n, value in enumerate(yielded(function.block)):
            if updated(value) is None:
                self.stored[value] = self.allocate(value, str(n), "result")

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
        self,
        value: SSAValue,
        name: str = "",
        role: str = "temporary",
        format: str | None = None,
        layout: Layout = ROW_MAJOR,
    ) -> Stored:
        tensor = tensor_of(value)
        format = format or stored_format(tensor.kind, self._format)
        return self.declare(
            Buffer(name, role, tensor.kind, format, stored_shape(tensor), layout, tensor.bound)
        )

    def destination(self, value: SSAValue) -> Stored:
        if value not in self.stored:
            older = updated(value)
            self.stored[value] = self.allocate(value) if older is None else self.stored[older]
        return self.stored[value]

    def layer(self, stacked: Stored, number: Int) -> Stored:
        lengths = [self.emit.dim(length) for length in stacked.shape]
        strides, _ = strides_of(self.emit, lengths, stacked.layout, STORAGE_BYTES[stacked.format])
        pointer = self.emit.moved(stacked.pointer, strides[0] * number)
        return replace(
            stacked, pointer=pointer, shape=stacked.shape[1:], layout=stacked.layout.layer()
        )
