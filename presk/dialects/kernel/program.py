"""The structure of a Kernel program: kernels, loops, and the host function that launches them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from xdsl.dialects.builtin import ArrayAttr, ModuleOp
from xdsl.ir import Block, Data, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, IsTerminator, NoTerminator
from xdsl.utils.exceptions import VerifyException

from presk.dialects import syntax
from presk.dialects.kernel.instructions import INDEX, POINTER
from presk.dialects.kernel.nodes import Node, NodeAttr
from presk.dialects.kernel.types import ValueType, parse_value, type_of, value_type
from presk.dialects.realize import format_layout, parse_layout
from presk.dialects.syntax import DimAttr, OriginAttr, TextAttr
from presk.numerics.buffers import ROLES, Buffer, Launch
from presk.numerics.cpus import CPUS
from presk.numerics.layouts import STORAGE_BYTES
from presk.support.diagnostics import UsageError
from presk.support.dims import ZERO, Dim


def _format_dims(dims: Sequence[Dim]) -> str:
    return f"[{', '.join(map(syntax.format_dim, dims))}]"


def _parse_dims(parser: AttrParser) -> tuple[Dim, ...]:
    return tuple(syntax.parse_list(parser, "[]", lambda: syntax.parse_dim(parser)))


def _parse_block_argument(parser: Parser, typed: bool = True) -> Parser.Argument:
    argument = parser.parse_argument(expect_type=False)
    if typed:
        parser.parse_punctuation(":")
    return argument.resolve(value_type(*(parse_value(parser) if typed else INDEX)))


@irdl_op_definition
class YieldOp(IRDLOperation):
    """Ends a loop's body with the next carried values."""

    name = "kernel.yield"
    values = var_operand_def(ValueType)
    traits = traits_def(IsTerminator())

    def print(self, printer: Printer) -> None:
        syntax.print_operands(printer, self.operands)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.create(operands=syntax.parse_operands(parser))


@irdl_op_definition
class ForOp(IRDLOperation):
    """Runs its body for each number from 0 to below the first operand, carrying the others."""

    name = "kernel.for"
    inputs = var_operand_def(ValueType)
    outputs = var_result_def(ValueType)
    body = region_def("single_block")

    @classmethod
    def make(cls, count: SSAValue, initial: Sequence[SSAValue], body: Block) -> Self:
        types = [value.type for value in initial]
        return cls.create(operands=[count, *initial], result_types=types, regions=[Region(body)])

    @property
    def block(self) -> Block:
        return self.body.block

    def verify_(self) -> None:
        types, end = [INDEX, *map(type_of, self.results)], self.block.last_op
        if not isinstance(end, YieldOp):
            raise VerifyException("a loop ends with kernel.yield")
        for values in (self.operands, self.block.args, (*self.operands[:1], *end.operands)):
            if list(map(type_of, values)) != types:
                raise VerifyException("a loop counts in i64, and yields the types that it carries")

    def print(self, printer: Printer) -> None:
        syntax.print_operands(printer, self.block.args[:1])
        printer.print_string(" below")
        syntax.print_operands(printer, self.operands[:1])
        syntax.print_bindings(printer, "carry", self.block.args[1:], self.operands[1:])
        syntax.print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        counter = _parse_block_argument(parser, typed=False)
        parser.parse_keyword("below")
        count = syntax.parse_operand(parser)
        carries, initial = syntax.parse_bindings(parser, "carry")
        return cls.make(count, initial, parser.parse_region([counter, *carries]).detach_block(0))


@irdl_op_definition
class FunctionOp(IRDLOperation):
    """A kernel. It takes the numbers of its task and of its worker, then its launch's operands."""

    name = "kernel.function"
    kernel = prop_def(TextAttr)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), NoTerminator())

    @classmethod
    def make(cls, name: str, body: Block) -> Self:
        return cls.create(properties={"kernel": TextAttr(name)}, regions=[Region(body)])

    @property
    def block(self) -> Block:
        return self.body.block

    def verify_(self) -> None:
        types = list(map(type_of, self.block.args))
        if types[:2] != [INDEX, INDEX] or not set(types) <= {INDEX, POINTER}:
            raise VerifyException("a kernel takes two i64, then pointers and i64")
        if any(isinstance(op, DimOp | BufferOp | LaunchOp) for op in self.walk()):
            raise VerifyException("only the host has dimensions, buffers and launches")

    def print(self, printer: Printer) -> None:
        def argument(value: SSAValue) -> None:
            printer.print_operand(value)
            printer.print_string(f": {type_of(value)}")

        printer.print_string(f" {syntax.quoted(self.kernel.data)}")
        with printer.in_parens():
            printer.print_list(self.block.args, argument)
        syntax.print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = syntax.parse_text(parser)
        arguments = syntax.parse_list(parser, "()", lambda: _parse_block_argument(parser))
        return cls.make(name, parser.parse_region(arguments).detach_block(0))


@irdl_op_definition
class HostOp(IRDLOperation):
    """The entry. The runtime gives it each dimension and buffer that it declares."""

    name = "kernel.host"
    entry = prop_def(TextAttr)
    cpu = prop_def(TextAttr)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), NoTerminator())

    @classmethod
    def make(cls, entry: str, cpu: str, body: Block) -> Self:
        properties = {"entry": TextAttr(entry), "cpu": TextAttr(cpu)}
        return cls.create(properties=properties, regions=[Region(body)])

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def dims(self) -> list[DimOp]:
        return [op for op in self.block.ops if isinstance(op, DimOp)]

    @property
    def buffers(self) -> list[BufferOp]:
        return [op for op in self.block.ops if isinstance(op, BufferOp)]

    @property
    def launches(self) -> list[LaunchOp]:
        return [op for op in self.walk() if isinstance(op, LaunchOp)]

    def verify_(self) -> None:
        if self.cpu.data not in CPUS:
            raise VerifyException(f"`{self.cpu.data}` is no level of CPU")
        if any(
            isinstance(op, DimOp | BufferOp) and op.parent is not self.block for op in self.walk()
        ):
            raise VerifyException("dimensions and buffers are declared outside loops")
        siblings = self.parent.ops if self.parent else ()
        kernels = {op.kernel.data: op.block for op in siblings if isinstance(op, FunctionOp)}
        for launch in self.launches:
            name = launch.launch.data.kernel
            if name not in kernels:
                raise VerifyException(f"there is no kernel `{name}`")
            if list(map(type_of, kernels[name].args[1:])) != list(map(type_of, launch.operands)):
                raise VerifyException(f"the launch of `{name}` does not fit its arguments")

    def print(self, printer: Printer) -> None:
        printer.print_string(
            f" {syntax.quoted(self.entry.data)} cpu {syntax.quoted(self.cpu.data)}"
        )
        syntax.print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        entry = syntax.parse_text(parser)
        parser.parse_keyword("cpu")
        cpu, region = syntax.parse_text(parser), parser.parse_region()
        return cls.make(entry, cpu, region.detach_block(0) if region.blocks else Block())


def only_host(module: ModuleOp) -> HostOp:
    if len(found := [op for op in module.ops if isinstance(op, HostOp)]) != 1:
        raise UsageError(f"expected one kernel.host, found {len(found)}: lower an entry to Kernel")
    return found[0]


def artifact_fields(module: ModuleOp) -> tuple[Any, ...]:
    """What an `Artifact` holds after its code, whichever executor that is for."""
    host = only_host(module)
    return (
        host.cpu.data,
        host.entry.data,
        tuple((op.dim.data, op.bound and op.bound.data) for op in host.dims),
        tuple(op.buffer.data for op in host.buffers),
        tuple(op.launch.data for op in host.launches),
        sum(isinstance(op, FunctionOp) for op in module.ops),
    )


@irdl_op_definition
class DimOp(IRDLOperation):
    """A run-time dimension: `kernel.dim "T" max 1024`."""

    name = "kernel.dim"
    result = result_def(value_type(*INDEX))
    dim = prop_def(TextAttr)
    bound = opt_prop_def(DimAttr)

    @classmethod
    def make(cls, name: str, bound: Dim | None) -> Self:
        properties = {"dim": TextAttr(name), **({} if bound is None else {"bound": DimAttr(bound)})}
        return cls.create(result_types=[value_type(*INDEX)], properties=properties)

    def print(self, printer: Printer) -> None:
        bound = "" if self.bound is None else f" max {syntax.format_dim(self.bound.data)}"
        printer.print_string(f" {syntax.quoted(self.dim.data)}{bound}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = syntax.parse_text(parser)
        return cls.make(
            name, syntax.parse_dim(parser) if parser.parse_optional_keyword("max") else None
        )


@irdl_attr_definition
class BufferAttr(Data[Buffer]):
    """`<input "ids" idx i32 [B, T] below V>`, `<temporary "" real f32 [T] live [2, 5]>`"""

    name = "kernel.described"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Buffer:
        with parser.in_angle_brackets():
            role, name = parser.parse_keyword_in(ROLES), syntax.parse_text(parser)
            kind = parser.parse_keyword_in(("real", "idx", "mask", "key"))
            format = parser.parse_keyword_in(tuple(STORAGE_BYTES))
            buffer = Buffer(name, role, kind, format, _parse_dims(parser), parse_layout(parser))
            if parser.parse_optional_keyword("values"):
                buffer = replace(buffer, values=syntax.parse_name(parser))
            if parser.parse_optional_keyword("below"):
                buffer = replace(buffer, bound=syntax.parse_dim(parser))
            if parser.parse_optional_keyword("live"):
                lifetime = syntax.parse_list(parser, "[]", parser.parse_integer)
                buffer = replace(buffer, lifetime=tuple(lifetime))
            if parser.parse_optional_keyword("at"):
                buffer = replace(buffer, origin=OriginAttr.parse_parameter(parser))
            return buffer

    def print_parameter(self, printer: Printer) -> None:
        buffer = self.data
        with printer.in_angle_brackets():
            printer.print_string(
                f"{buffer.role} {syntax.quoted(buffer.name)} {buffer.kind} {buffer.format} "
                + _format_dims(buffer.shape)
                + format_layout(buffer.layout)
                + f" values {syntax.spelled(buffer.values)}" * bool(buffer.values)
                + f" below {syntax.format_dim(buffer.bound)}" * (buffer.bound != ZERO)
                + f" live {list(buffer.lifetime)}" * bool(buffer.lifetime)
            )
            if buffer.origin is not None:
                printer.print_string(" at")
                OriginAttr(buffer.origin).print_parameter(printer)


@irdl_op_definition
class BufferOp(IRDLOperation):
    """The address of an argument, a result, a temporary or a worker's scratch."""

    name = "kernel.buffer"
    result = result_def(value_type(*POINTER))
    buffer = prop_def(BufferAttr)

    @classmethod
    def make(cls, buffer: Buffer) -> Self:
        properties = {"buffer": BufferAttr(buffer)}
        return cls.create(result_types=[value_type(*POINTER)], properties=properties)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        self.buffer.print_parameter(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.make(BufferAttr.parse_parameter(parser))


@irdl_attr_definition
class LaunchAttr(Data[Launch]):
    """`<"kernel" work [[2, T, 64]] weights [[4, 64]] at<…> at<…>>`"""

    name = "kernel.launched"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Launch:
        def products(keyword: str) -> tuple[tuple[Dim, ...], ...]:
            if not parser.parse_optional_keyword(keyword):
                return ()
            return tuple(syntax.parse_list(parser, "[]", lambda: _parse_dims(parser)))

        with parser.in_angle_brackets():
            kernel, work, weights = syntax.parse_text(parser), products("work"), products("weights")
            origins = []
            while parser.parse_optional_keyword("at"):
                origins.append(OriginAttr.parse_parameter(parser))
            return Launch(kernel, tuple(origins), work, weights)

    def print_parameter(self, printer: Printer) -> None:
        launch = self.data
        with printer.in_angle_brackets():
            printer.print_string(syntax.quoted(launch.kernel))
            for keyword, products in (("work", launch.work), ("weights", launch.weight_bytes)):
                if products:
                    printer.print_string(f" {keyword} [{', '.join(map(_format_dims, products))}]")
            for origin in launch.origins:
                printer.print_string(" at")
                OriginAttr(origin).print_parameter(printer)


@irdl_op_definition
class LaunchOp(IRDLOperation):
    """Runs as many tasks of a kernel as the first operand says, on any threads, and waits."""

    name = "kernel.launch"
    inputs = var_operand_def(ValueType)
    launch = prop_def(LaunchAttr)
    nodes = opt_prop_def(ArrayAttr[NodeAttr])

    @classmethod
    def make(
        cls, launch: Launch, operands: Sequence[SSAValue], nodes: Sequence[Node] | None = None
    ) -> Self:
        stated = {} if nodes is None else {"nodes": ArrayAttr(map(NodeAttr, nodes))}
        return cls.create(operands=operands, properties={"launch": LaunchAttr(launch), **stated})

    def print(self, printer: Printer) -> None:
        syntax.print_operands(printer, self.operands)
        printer.print_string(" ")
        self.launch.print_parameter(printer)
        if self.nodes is not None:
            printer.print_string(" nodes [")
            printer.print_list(self.nodes, lambda node: node.print_parameter(printer))
            printer.print_string("]")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands, launch = syntax.parse_operands(parser), LaunchAttr.parse_parameter(parser)
        if not parser.parse_optional_keyword("nodes"):
            return cls.make(launch, operands)
        nodes = syntax.parse_list(parser, "[]", lambda: NodeAttr.parse_parameter(parser))
        return cls.make(launch, operands, nodes)
