"""Constants, and ops that work on each element alone."""

from __future__ import annotations

from fractions import Fraction
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, prop_def
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from presk.dialects.core.base import TensorOp, Typing
from presk.dialects.core.index_form import Call, Index, Literal, Piece, Position
from presk.dialects.core.meaning import Evaluation
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import DimAttr, TextAttr, parse_text
from presk.numerics.reals import Array
from presk.numerics.scalars import SCALARS

if TYPE_CHECKING:
    from presk.dialects.core.terms import Pullback, Term


@irdl_attr_definition
class RationalAttr(Data[Fraction]):
    """An exact number: `<"3">`, `<"1/3">`, or `<"0.1d">` for the binary64 nearest to 0.1."""

    name = "core.rational"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Fraction:
        with parser.in_angle_brackets():
            text = parse_text(parser)
            try:
                return Fraction(float(text[:-1])) if text.endswith("d") else Fraction(text)
            except (ValueError, ArithmeticError):
                parser.raise_error(f"{text} is no exact number")

    def print_parameter(self, printer: Printer) -> None:
        value, text = self.data, str(self.data)
        if value.denominator > 1 and abs(value) < 2**53 and Fraction(float(value)) == value:
            text = min(text, f"{float(value)!r}d", key=len)
        printer.print_string(f'<"{text}">')


@irdl_op_definition
class ConstantOp(TensorOp):
    """One exact real, in every element."""

    name = "core.constant"
    value = prop_def(RationalAttr)
    TYPING: ClassVar = Typing((), "real", produces=None)
    PARAMETERS: ClassVar = {"value": RationalAttr}

    def meaning(self, at: Evaluation) -> Array:
        return at.reals.number(self.value.data)

    def index_form(self) -> tuple[Piece, ...]:
        return self.everywhere(Literal(self.value.data))


@irdl_op_definition
class LengthOp(TensorOp):
    """A dimension, as a real."""

    name = "core.length"
    of = prop_def(DimAttr)
    TYPING: ClassVar = Typing((), "real", produces=None)
    PARAMETERS: ClassVar = {"of": DimAttr}

    def meaning(self, at: Evaluation) -> Array:
        return at.reals.number(at.size(self.of.data))

    def index_form(self) -> tuple[Piece, ...]:
        if (length := self.of.data.constant) is not None:
            return self.everywhere(Literal(Fraction(length)))
        return self.everywhere(Call("real", (Position(Index((), self.of.data)),)))


@irdl_op_definition
class MapOp(TensorOp):
    """A row of the scalar table, on operands that the subscripts broadcast to the result."""

    name = "core.map"
    function = prop_def(TextAttr)
    PARAMETERS: ClassVar = {"function": TextAttr}
    LEADING: ClassVar = "function"

    def typing(self) -> Typing:
        if (row := SCALARS.get(self.function.data)) is None:
            raise VerifyException(f"the scalar table has no `{self.function.data}`")
        return Typing(row.operands, row.result, produces=None)

    def meaning(self, at: Evaluation) -> Array:
        operands = map(at.operand, range(len(self.operands)))
        return SCALARS[self.function.data].value(at.reals, *operands)

    def adjoint(self, back: Pullback, operand: int) -> Term | None:
        slope = SCALARS[self.function.data].slopes[operand]
        return slope and slope(back.ct, back.result, *back.operands)

    def index_form(self) -> tuple[Piece, ...]:
        arguments = tuple(self.read(n) for n in range(len(self.operands)))
        return self.everywhere(Call(self.function.data, arguments))


@irdl_op_definition
class RealOp(TensorOp):
    """Indices as reals; of a mask, 1 where it holds and 0 elsewhere."""

    name = "core.real"
    TYPING: ClassVar = Typing(("any",), "real")

    def verify_shapes(self) -> None:
        if tensor_of(self.operands[0]).kind not in ("idx", "mask"):
            raise VerifyException("core.real takes indices or a mask")

    def meaning(self, at: Evaluation) -> Array:
        return at.reals.numbers(at.operand(0).astype(np.int64))

    def index_form(self) -> tuple[Piece, ...]:
        return self.everywhere(Call("real", (self.read(0),)))
