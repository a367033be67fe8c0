"""Functions, folds over layers, and gradients that are still to be taken."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from xdsl.dialects.builtin import IntAttr, ModuleOp, UnitAttr
from xdsl.ir import Attribute, Block, BlockArgument, Data, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    opt_prop_def,
    prop_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, IsTerminator, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from presk.dialects import syntax
from presk.dialects.core.types import PREFIX, Axis, Tensor, TensorType, tensor_of
from presk.dialects.syntax import DimAttr, TextAttr
from presk.support.diagnostics import UsageError
from presk.support.dims import Dim
from presk.support.spans import Origin

ROLES = ("parameter", "input", "state", "number")
"""A `number` is a hyperparameter, which the host has in binary64."""


@dataclass(frozen=True)
class Argument:
    """`name` is the formal's, then the path of the leaf within it: `θ.blocks.w`, `batch.0`."""

    name: str
    role: str = "input"


@dataclass(frozen=True)
class Interface:
    """A function's arguments, and its run-time dimensions, each with its upper bound or None."""

    arguments: tuple[Argument, ...]
    dims: tuple[tuple[str, Dim | None], ...] = ()


def format_dims(dims: Sequence[tuple[str, Dim | None]]) -> str:
    def declaration(name: str, bound: Dim | None) -> str:
        return syntax.spelled(name) + ("" if bound is None else f" max {syntax.format_dim(bound)}")

    return f"[{', '.join(declaration(*dim) for dim in dims)}]"


def parse_dims(parser: AttrParser) -> tuple[tuple[str, Dim | None], ...]:
    def declaration() -> tuple[str, Dim | None]:
        name = syntax.parse_name(parser)
        return name, syntax.parse_dim(parser) if parser.parse_optional_keyword("max") else None

    return tuple(syntax.parse_list(parser, "[]", declaration))


def _parse_argument(parser: AttrParser) -> Argument:
    role = parser.parse_keyword_in(ROLES)
    return Argument(syntax.parse_text(parser), role)


@irdl_attr_definition
class InterfaceAttr(Data[Interface]):
    """A function's run-time dimensions, and the name and role of each argument."""

    name = "core.interface"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Interface:
        with parser.in_angle_brackets():
            dims = parse_dims(parser)
            arguments = syntax.parse_list(parser, "()", lambda: _parse_argument(parser))
            return Interface(tuple(arguments), dims)

    def print_parameter(self, printer: Printer) -> None:
        arguments = ", ".join(f"{a.role} {syntax.quoted(a.name)}" for a in self.data.arguments)
        printer.print_string(f"<{format_dims(self.data.dims)}({arguments})>")


@irdl_op_definition
class YieldOp(IRDLOperation):
    """Ends a region with its results."""

    name = "core.yield"
    values = var_operand_def()
    traits = traits_def(IsTerminator())

    def __init__(self, *values: SSAValue) -> None:
        super().__init__(operands=[values])

    def print(self, printer: Printer) -> None:
        syntax.print_operands(printer, self.operands)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls(*syntax.parse_operands(parser))


def yielded(block: Block) -> tuple[SSAValue, ...]:
    if not isinstance(block.last_op, YieldOp):
        raise VerifyException("the region must end with core.yield")
    return tuple(block.last_op.operands)


def verify_shapes(what: str, found: Sequence[SSAValue], wanted: Sequence[Tensor]) -> None:
    if len(found) != len(wanted) or not all(
        isinstance(value.type, TensorType) and tensor_of(value).same_shape(tensor)
        for value, tensor in zip(found, wanted)
    ):
        raise VerifyException(f"{what} must be ({', '.join(str(t.type) for t in wanted)})")


@irdl_op_definition
class FunctionOp(IRDLOperation):
    """An entry with every call inlined: tensors in, tensors out.

    The new value of each `state` argument comes back, in order, after the other results.
    """

    name = "core.function"
    entry = prop_def(TextAttr)
    interface = prop_def(InterfaceAttr)
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove())

    def __init__(
        self, entry: str, interface: Interface, body: Block, origin: Origin | None = None
    ) -> None:
        super().__init__(
            properties={"entry": TextAttr(entry), "interface": InterfaceAttr(interface)},
            regions=[Region(body)],
            attributes=syntax.origin_attributes(origin),
        )

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def arguments(self) -> Mapping[SSAValue, Argument]:
        return dict(zip(self.block.args, self.interface.data.arguments))

    def verify_(self) -> None:
        if len(self.block.args) != len(self.interface.data.arguments):
            raise VerifyException("every argument needs a name and a role")
        declared = {name for name, _ in self.interface.data.dims}
        for value in (*self.block.args, *(r for op in self.body.walk() for r in op.results)):
            if not isinstance(value.type, TensorType) or PREFIX in value.type.data.axes:
                raise VerifyException(f"Core holds closed tensors only, not {value.type}")
            for dim in (*value.type.data.lengths, value.type.data.bound):
                if unknown := set(dim.variables) - declared:
                    raise VerifyException(f"the dimension {min(unknown)} is not declared")
        states = [tensor_of(v) for v, a in self.arguments.items() if a.role == "state"]
        results = yielded(self.block)
        verify_shapes("the last results", results[len(results) - len(states) :], states)

    def print(self, printer: Printer) -> None:
        dims = format_dims(self.interface.data.dims)
        printer.print_string(f" {syntax.quoted(self.entry.data)} {dims}(")
        with printer.indented(2):
            for n, (value, argument) in enumerate(zip(self.block.args, self.arguments.values())):
                printer.print_string(f"{',' * (n > 0)}\n{argument.role} ")
                printer.print_string(f"{syntax.quoted(argument.name)} ")
                printer.print_block_argument(value)
        printer.print_string(")")
        syntax.print_origin(printer, self)
        syntax.print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        entry, dims = syntax.parse_text(parser), parse_dims(parser)
        pairs = syntax.parse_list(
            parser, "()", lambda: (_parse_argument(parser), parser.parse_argument())
        )
        interface = InterfaceAttr(Interface(tuple(argument for argument, _ in pairs), dims))
        return cls.create(
            properties={"entry": TextAttr(entry), "interface": interface},
            attributes=syntax.parse_origin(parser),
            regions=[parser.parse_region([value for _, value in pairs])],
        )


def functions(module: ModuleOp) -> list[FunctionOp]:
    return [op for op in module.ops if isinstance(op, FunctionOp)]


def only_function(module: ModuleOp) -> FunctionOp:
    if len(found := functions(module)) != 1:
        raise UsageError(f"expected one core.function, found {len(found)}: name an entry")
    return found[0]


def layer_of(stacked: Tensor) -> Tensor:
    return stacked.with_axes(stacked.axes[1:])


def stack_of(layer: Tensor, count: int | Dim) -> Tensor:
    return layer.with_axes((Axis(None, Dim.of(count)), *layer.axes))


@irdl_op_definition
class FoldOp(IRDLOperation):
    """Runs its body `count` times, on the carried values and one layer of each stacked operand.

    The body yields the next carried values, then any others, which come back stacked. It may
    read values from outside. With `reverse` the last layer comes first. `count` is an `int` unless
    it is known only at run time.
    """

    name = "core.fold"
    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    count = prop_def(IntAttr | DimAttr)
    carried = prop_def(IntAttr)
    reverse = opt_prop_def(UnitAttr)
    body = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())

    def __init__(
        self,
        count: int | Dim,
        initial: Sequence[SSAValue],
        stacked: Sequence[SSAValue],
        body: Block,
        origin: Origin | None = None,
        reverse: bool = False,
    ) -> None:
        """`body` is complete, with an argument for each of `initial` and then of `stacked`."""
        results = [argument.type for argument in body.args[: len(initial)]]
        results += [stack_of(tensor_of(v), count).type for v in yielded(body)[len(initial) :]]
        length = Dim.of(count)
        properties: dict[str, Attribute | None] = {
            "count": DimAttr(length) if length.constant is None else IntAttr(length.constant),
            "carried": IntAttr(len(initial)),
            "reverse": UnitAttr() if reverse else None,
        }
        super().__init__(
            operands=[[*initial, *stacked]],
            result_types=[results],
            properties=properties,
            regions=[Region(body)],
            attributes=syntax.origin_attributes(origin),
        )

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def length(self) -> Dim:
        return Dim.of(self.count.data)

    @property
    def initial(self) -> Sequence[SSAValue]:
        return self.operands[: self.carried.data]

    @property
    def stacked(self) -> Sequence[SSAValue]:
        return self.operands[self.carried.data :]

    @property
    def carries(self) -> Sequence[BlockArgument]:
        return self.block.args[: self.carried.data]

    @property
    def layers(self) -> Sequence[BlockArgument]:
        return self.block.args[self.carried.data :]

    def verify_(self) -> None:
        count, carried = self.count.data, [tensor_of(value) for value in self.initial]
        layers = [layer_of(tensor_of(value)) for value in self.stacked]
        results = yielded(self.block)
        verify_shapes("the stacked operands", self.stacked, [stack_of(t, count) for t in layers])
        verify_shapes("the body's arguments", self.block.args, carried + layers)
        verify_shapes("the next carried values", results[: len(carried)], carried)
        stacks = [stack_of(tensor_of(value), count) for value in results[len(carried) :]]
        verify_shapes("the results", self.results, carried + stacks)

    def print(self, printer: Printer) -> None:
        count = syntax.format_dim(self.length)
        count = f"[{count}]" if isinstance(self.count, DimAttr) else count
        printer.print_string(f" {count}" + " reverse" * (self.reverse is not None))
        syntax.print_bindings(printer, "carry", self.carries, self.initial)
        syntax.print_bindings(printer, "layer", self.layers, self.stacked)
        syntax.print_origin(printer, self)
        syntax.print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def layer_type(value: SSAValue) -> Attribute:
            if not isinstance(value.type, TensorType):
                parser.raise_error("a stacked operand must be a tensor")
            return layer_of(value.type.data).type

        if parser.parse_optional_punctuation("["):
            count = syntax.parse_dim(parser)
            parser.parse_punctuation("]")
        else:
            count = parser.parse_integer(allow_boolean=False, allow_negative=False)
        reverse = parser.parse_optional_keyword("reverse") is not None
        carries, initial = syntax.parse_bindings(parser, "carry")
        layers, stacked = syntax.parse_bindings(parser, "layer", layer_type)
        attributes = syntax.parse_origin(parser)
        body = parser.parse_region(carries + layers).detach_block(0)
        op = cls(count, initial, stacked, body, reverse=reverse)
        op.attributes.update(attributes)
        return op


@irdl_op_definition
class GradientOp(IRDLOperation):
    """The gradient, at its real operands, of the scalar that its body yields.

    Values that the body reads from outside are constants. `core-differentiate` expands it.
    If it is `valued`, the scalar itself is a last result.
    """

    name = "core.gradient"
    point = var_operand_def(TensorType)
    gradients = var_result_def(TensorType)
    body = region_def("single_block")
    traits = traits_def(RecursiveMemoryEffect())

    def __init__(
        self,
        point: Sequence[SSAValue],
        body: Block,
        origin: Origin | None = None,
        valued: bool = False,
    ) -> None:
        super().__init__(
            operands=[point],
            result_types=[[value.type for value in point] + [Tensor("real").type] * valued],
            regions=[Region(body)],
            attributes=syntax.origin_attributes(origin),
        )

    @property
    def block(self) -> Block:
        return self.body.block

    @property
    def valued(self) -> bool:
        return len(self.results) > len(self.point)

    def verify_(self) -> None:
        point = [Tensor("real", tensor_of(value).axes) for value in self.point]
        verify_shapes("the point", self.point, point)
        verify_shapes("the body's arguments", self.block.args, point)
        verify_shapes("the gradients", self.results, point + [Tensor("real")] * self.valued)
        verify_shapes("the body's result", yielded(self.block), [Tensor("real")])

    def print(self, printer: Printer) -> None:
        printer.print_string(" valued" * self.valued)
        syntax.print_bindings(printer, "wrt", self.block.args, self.point)
        syntax.print_origin(printer, self)
        syntax.print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        valued = parser.parse_optional_keyword("valued") is not None
        arguments, point = syntax.parse_bindings(parser, "wrt")
        attributes = syntax.parse_origin(parser)
        op = cls(point, parser.parse_region(arguments).detach_block(0), valued=valued)
        op.attributes.update(attributes)
        return op
