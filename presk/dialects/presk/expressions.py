"""What a body holds besides Core's tensor ops. Each op has one `result`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self, cast

from xdsl.ir import Attribute, Block, Data, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    prop_def,
    region_def,
    result_def,
    var_operand_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from presk.dialects import syntax
from presk.dialects.core.structure import yielded
from presk.dialects.core.types import SCALAR, Axis, KeyType, RealType, Tensor, TensorType
from presk.dialects.presk.literals import LiteralAttr
from presk.dialects.presk.types import (
    ClosureType,
    NumberType,
    Stack,
    TreeType,
    TupleType,
    same_form,
)
from presk.dialects.syntax import TextAttr
from presk.support.dims import Dim
from presk.support.hyperparameters import ARITIES, Number
from presk.support.spans import Origin


class ExpressionOp(IRDLOperation):
    """`%y = presk.NAME<PARAMETER> %a, %b : TYPE at<…>`"""

    inputs = var_operand_def()
    result = result_def()

    PARAMETER: ClassVar[tuple[str, type[Data]] | None] = None
    OPERANDS: ClassVar[tuple[type[Attribute], ...] | None] = None
    """The classes of the operands' types, if their number is fixed."""

    def _build(
        self,
        inputs: Sequence[SSAValue],
        result: Attribute,
        origin: Origin | None,
        parameter: object = None,
    ) -> None:
        properties = {self.PARAMETER[0]: self.PARAMETER[1].new(parameter)} if self.PARAMETER else {}
        super().__init__(
            operands=[inputs],
            result_types=[result],
            properties=properties,
            attributes=syntax.origin_attributes(origin),
        )

    def verify_(self) -> None:
        wanted, found = self.OPERANDS, self.operand_types
        if wanted is not None and not (
            len(wanted) == len(found) and all(map(isinstance, found, wanted))
        ):
            raise VerifyException(f"{self.name} takes ({', '.join(t.name for t in wanted)})")
        if problem := self.problem():
            raise VerifyException(f"{self.name}: {problem}")

    def problem(self) -> str | None:
        """How the op breaks its own rule, if it does."""
        return None

    def print(self, printer: Printer) -> None:
        if self.PARAMETER:
            cast(Data, self.properties[self.PARAMETER[0]]).print_parameter(printer)
        syntax.print_operands(printer, self.operands)
        printer.print_string(" : ")
        printer.print_attribute(self.result.type)
        syntax.print_origin(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties: dict[str, Attribute] = {}
        if cls.PARAMETER:
            name, attribute = cls.PARAMETER
            properties[name] = attribute.new(attribute.parse_parameter(parser))
        operands = syntax.parse_operands(parser)
        parser.parse_punctuation(":")
        return cls.create(
            operands=operands,
            result_types=[parser.parse_type()],
            properties=properties,
            attributes=syntax.parse_origin(parser),
        )


@dataclass(frozen=True)
class Bindings:
    """The callee's symbol, and its dimensions and `...` in the caller's terms.

    A dimension that stayed unsolved is left out. `prefix` may itself start with `PREFIX`.
    """

    symbol: str
    dims: tuple[tuple[str, Dim], ...] = ()
    prefix: tuple[Axis, ...] = ()


@irdl_attr_definition
class BindingsAttr(Data[Bindings]):
    """`<"Linear.apply" [In = D, Out = 4*D] ...<..., seq: T>>`"""

    name = "presk.bindings"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Bindings:
        def binding() -> tuple[str, Dim]:
            name = syntax.parse_name(parser)
            parser.parse_punctuation("=")
            return name, syntax.parse_dim(parser)

        with parser.in_angle_brackets():
            symbol, dims = syntax.parse_text(parser), syntax.parse_list(parser, "[]", binding)
            is_open = parser.parse_optional_punctuation("...")
            prefix = RealType.parse_parameter(parser).axes if is_open else ()
            return Bindings(symbol, tuple(dims), prefix)

    def print_parameter(self, printer: Printer) -> None:
        dims = (f"{syntax.spelled(name)} = {syntax.format_dim(d)}" for name, d in self.data.dims)
        with printer.in_angle_brackets():
            printer.print_string(f"{syntax.quoted(self.data.symbol)} [{', '.join(dims)}]")
            if self.data.prefix:
                printer.print_string(" ...")
                Tensor("real", self.data.prefix).type.print_parameter(printer)


class CallingOp(ExpressionOp):
    callee = prop_def(BindingsAttr)
    PARAMETER: ClassVar = ("callee", BindingsAttr)

    def __init__(
        self,
        symbol: str,
        dims: Mapping[str, Dim],
        prefix: Sequence[Axis],
        arguments: Sequence[SSAValue],
        result: Attribute,
        origin: Origin | None = None,
    ) -> None:
        """`arguments` are one for each formal of the callee, the tree and defaults included."""
        self._build(arguments, result, origin, Bindings(symbol, tuple(dims.items()), tuple(prefix)))


@irdl_op_definition
class CallOp(CallingOp):
    """A call of a function. A module's member takes its tree first."""

    name = "presk.call"


@irdl_op_definition
class StackCallOp(CallingOp):
    """Folds a member over the first operand, a stack (of stacks). The second is carried."""

    name = "presk.stack_call"

    def problem(self) -> str | None:
        match self.operand_types:
            case (TreeType(data=Stack()), carried, *_) if same_form(carried, self.result.type):
                return None
        return "it takes a stack, then a value of the result's type"


@irdl_op_definition
class TupleOp(ExpressionOp):
    """The tuple of its operands."""

    name = "presk.tuple"

    def __init__(self, items: Sequence[SSAValue], origin: Origin | None = None) -> None:
        self._build(items, TupleType(tuple(item.type for item in items)), origin)

    def problem(self) -> str | None:
        fits = same_form(self.result.type, TupleType(tuple(self.operand_types)))
        return None if fits else "the result must be the tuple of the operands"


@irdl_op_definition
class ProjectOp(ExpressionOp):
    """One item of a tuple."""

    name = "presk.project"
    index = prop_def(LiteralAttr)
    PARAMETER: ClassVar = ("index", LiteralAttr)
    OPERANDS: ClassVar = (TupleType,)

    def __init__(self, value: SSAValue, index: int, origin: Origin | None = None) -> None:
        self._build([value], cast(TupleType, value.type).data[index], origin, index)

    def problem(self) -> str | None:
        items, index = cast(TupleType, self.operands[0].type).data, self.index.data
        if not isinstance(index, int) or not 0 <= index < len(items):
            return f"the tuple has no item {index}"
        return None if same_form(items[index], self.result.type) else "the item has another type"


@irdl_op_definition
class FieldOp(ExpressionOp):
    """A `param` or `use` of a tree. Of a stack it is that field of all layers, stacked."""

    name = "presk.field"
    field = prop_def(TextAttr)
    PARAMETER: ClassVar = ("field", TextAttr)
    OPERANDS: ClassVar = (TreeType,)

    def __init__(
        self, tree: SSAValue, field: str, result: Attribute, origin: Origin | None = None
    ) -> None:
        self._build([tree], result, origin, field)

    def problem(self) -> str | None:
        fits = isinstance(self.result.type, RealType | TreeType)
        return None if fits else "a field is a real tensor or a tree"


@irdl_op_definition
class LambdaOp(IRDLOperation):
    """A function value. Its body may read values from outside, and yields one."""

    name = "presk.lambda"
    result = result_def(ClosureType)
    body = region_def("single_block")

    def __init__(self, body: Block, origin: Origin | None = None) -> None:
        """`body` is complete, with one argument per parameter."""
        super().__init__(
            result_types=[ClosureType(tuple(v.type for v in (*body.args, *yielded(body))))],
            regions=[Region(body)],
            attributes=syntax.origin_attributes(origin),
        )

    def verify_(self) -> None:
        if len(yielded(self.body.block)) != 1:
            raise VerifyException("a lambda yields one value")

    def print(self, printer: Printer) -> None:
        with printer.in_parens():
            printer.print_list(self.body.block.args, printer.print_block_argument)
        syntax.print_origin(printer, self)
        syntax.print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        arguments = syntax.parse_list(parser, "()", parser.parse_argument)
        attributes = syntax.parse_origin(parser)
        op = cls(parser.parse_region(arguments).detach_block(0))
        op.attributes.update(attributes)
        return op


@irdl_op_definition
class GradOp(ExpressionOp):
    """`grad(f)`: a function value, to be applied like any other."""

    name = "presk.grad"
    OPERANDS: ClassVar = (ClosureType,)

    def __init__(self, function: SSAValue, origin: Origin | None = None) -> None:
        parameter = cast(ClosureType, function.type).data[0]
        self._build([function], ClosureType((parameter, parameter)), origin)

    def problem(self) -> str | None:
        fits = cast(ClosureType, self.operands[0].type).data[1:] == (SCALAR.type,)
        return None if fits else "the function must take one value to a real scalar"


class JacobianOp(ExpressionOp):
    """A function value, of a point and of what to multiply the derivative there by."""

    OPERANDS: ClassVar = (ClosureType,)

    def __init__(self, function: SSAValue, result: Attribute, origin: Origin | None = None) -> None:
        self._build([function], result, origin)

    def problem(self) -> str | None:
        fits = len(cast(ClosureType, self.operands[0].type).data) == 2
        return None if fits else "the function must take one value"


@irdl_op_definition
class VjpOp(JacobianOp):
    """`vjp(f)`: a function value, of a point and a cotangent."""

    name = "presk.vjp"


@irdl_op_definition
class JvpOp(JacobianOp):
    """`jvp(f)`: a function value, of a point and a direction."""

    name = "presk.jvp"


class RepeatingOp(ExpressionOp):
    """Takes a function, a first state, and tensors to run along `axis` of."""

    axis = prop_def(TextAttr)
    PARAMETER: ClassVar = ("axis", TextAttr)
    OPERANDS: ClassVar = (ClosureType, Attribute, Attribute)

    def __init__(
        self, axis: str, inputs: Sequence[SSAValue], result: Attribute, origin: Origin | None = None
    ) -> None:
        self._build(inputs, result, origin, axis)

    def _has_axis(self, declared: Attribute) -> bool:
        if isinstance(declared, TupleType):
            return all(map(self._has_axis, declared.data))
        axes = declared.data.axes if isinstance(declared, TensorType) else ()
        return any(axis.name == self.axis.data for axis in axes)

    def problem(self) -> str | None:
        state, outputs = self.result.type, TupleType(())
        if not isinstance(self, LoopOp):
            if not isinstance(state, TupleType) or len(state.data) != 2:
                return "it gives the last state and the outputs"
            state, outputs = state.data
        if not (self._has_axis(self.operands[2].type) and self._has_axis(outputs)):
            return f"its tensors need an axis `{self.axis.data}`"
        return None if same_form(state, self.operands[1].type) else "the state keeps its type"


@irdl_op_definition
class ScanOp(RepeatingOp):
    """The function gives the next state and an output. The result has the outputs stacked."""

    name = "presk.scan"


@irdl_op_definition
class ScanBackOp(RepeatingOp):
    """A scan from the last position to the first."""

    name = "presk.scan_back"


@irdl_op_definition
class LoopOp(RepeatingOp):
    """A scan without outputs: the function gives the next state, and the result is the last."""

    name = "presk.loop"


@irdl_op_definition
class ApplyOp(ExpressionOp):
    """Applies a function value."""

    name = "presk.apply"

    def __init__(
        self,
        function: SSAValue,
        arguments: Sequence[SSAValue],
        result: Attribute,
        origin: Origin | None = None,
    ) -> None:
        self._build([function, *arguments], result, origin)

    def problem(self) -> str | None:
        applied = ClosureType((*self.operand_types[1:], self.result.type))
        fits = self.operands and same_form(self.operands[0].type, applied)
        return None if fits else "the arguments and the result must fit the function"


@irdl_op_definition
class LiteralOp(ExpressionOp):
    """A hyperparameter known from the text: a literal, a constant or a default."""

    name = "presk.literal"
    value = prop_def(LiteralAttr)
    PARAMETER: ClassVar = ("value", LiteralAttr)
    OPERANDS: ClassVar = ()

    def __init__(self, value: Number, kind: str, origin: Origin | None = None) -> None:
        self._build([], NumberType(kind), origin, value)

    def problem(self) -> str | None:
        fits = isinstance(self.result.type, NumberType) and isinstance(self.value.data, int | float)
        return None if fits else "it gives a number"


@irdl_op_definition
class ArithmeticOp(ExpressionOp):
    """`add`, `sub`, `mul`, `div`, `neg` or `pow` (by a `nat`) on hyperparameters."""

    name = "presk.arithmetic"
    operation = prop_def(TextAttr)
    PARAMETER: ClassVar = ("operation", TextAttr)

    def __init__(
        self, operation: str, inputs: Sequence[SSAValue], kind: str, origin: Origin | None = None
    ) -> None:
        self._build(inputs, NumberType(kind), origin, operation)

    def problem(self) -> str | None:
        if ARITIES.get(self.operation.data) != len(self.operands):
            return f"there is no `{self.operation.data}` of {len(self.operands)} operands"
        fits = all(isinstance(t, NumberType) for t in (*self.operand_types, self.result.type))
        return None if fits else "it takes numbers to a number"


@irdl_op_definition
class InjectOp(ExpressionOp):
    """`real(h)`: the exact value of a hyperparameter, as a real of rank 0."""

    name = "presk.inject"
    OPERANDS: ClassVar = (NumberType,)

    def __init__(self, number: SSAValue, origin: Origin | None = None) -> None:
        self._build([number], SCALAR.type, origin)

    def problem(self) -> str | None:
        return None if self.result.type == SCALAR.type else "it gives a real scalar"


@irdl_op_definition
class DropoutOp(ExpressionOp):
    """`x` times a drawn mask in training, and otherwise `x`. The rate is a real or a number."""

    name = "presk.dropout"

    def __init__(
        self, rate: SSAValue, key: SSAValue, x: SSAValue, origin: Origin | None = None
    ) -> None:
        self._build([rate, key, x], x.type, origin)

    def problem(self) -> str | None:
        match self.operand_types:
            case (NumberType() | RealType(data=Tensor(axes=())), KeyType(), RealType() as x):
                return None if self.result.type == x else "it keeps the type of its operand"
        return "it takes a scalar rate, a key and a real tensor"
