"""What all tensor ops of Core share: operands, subscripts, one result and an origin.

Subscripts, as in `"abk,kn->abn"`, give each axis of each operand and of the result a label, with
`.` (printed `...`) for an open prefix. A label of the result that also marks an operand's axis is
*passive*: the op works on each of its indices alone. The op acts on the others. So passes add,
drop and tile axes by editing subscripts, without knowing the op.
"""

from __future__ import annotations

import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, ClassVar, Self, cast

from xdsl.ir import Attribute, Data, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from presk.dialects.core.index_form import Domain, Expr, Index, Piece, Read, Reduction
from presk.dialects.core.meaning import Evaluation
from presk.dialects.core.types import Tensor, TensorType, tensor_of
from presk.dialects.syntax import (
    DimAttr,
    origin_attributes,
    parse_operands,
    parse_origin,
    parse_text,
    print_operands,
    print_origin,
    span_of,
)
from presk.numerics.reals import Array
from presk.support.diagnostics import error
from presk.support.dims import ONE, Dim
from presk.support.spans import Origin

if TYPE_CHECKING:
    from presk.dialects.core.terms import Pullback, Term

LABELS = string.ascii_lowercase + string.ascii_uppercase


def fresh_labels(used: Iterable[str] = ()) -> Iterator[str]:
    taken = set(used)
    return (label for label in LABELS if label not in taken)


@cache
def _variable(label: str, loops: bool) -> Index:
    return Index.of(label) if loops else Index()


def distinct(labels: str) -> str:
    return "".join(dict.fromkeys(labels))


def without(labels: str, others: str) -> str:
    return "".join(label for label in labels if label not in others)


@dataclass(frozen=True, slots=True)
class Subscripts:
    operands: tuple[str, ...]
    result: str

    @staticmethod
    def parse(text: str) -> Subscripts:
        """An operand of rank 0 has no labels, so `"->t"` reads as one such operand."""
        operands, _, result = text.replace("...", ".").partition("->")
        return Subscripts(tuple(operands.split(",")), result)

    def __str__(self) -> str:
        return f"{','.join(self.operands)}->{self.result}".replace(".", "...")

    @property
    def labels(self) -> str:
        return distinct("".join(self.operands) + self.result)

    @property
    def consumed(self) -> str:
        """The labels that only operands have, in order of appearance."""
        return without(self.labels, self.result)

    @property
    def produced(self) -> str:
        """The labels that only the result has."""
        return without(self.result, "".join(self.operands))

    def replace(self, label: str, labels: str) -> Subscripts:
        operands = tuple(operand.replace(label, labels) for operand in self.operands)
        return Subscripts(operands, self.result.replace(label, labels))


@irdl_attr_definition
class SubscriptsAttr(Data[Subscripts]):
    """A label for each axis of the operands and of the result: `"abk,kn->abn"`."""

    name = "core.subscripts"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Subscripts:
        with parser.in_angle_brackets():
            return Subscripts.parse(parse_text(parser))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f'<"{self.data}">')


@dataclass(frozen=True)
class Typing:
    """The kinds that an op takes and gives, and how many labels it acts on (None: any number).

    `any` is one kind shared by all so marked; a last operand `mask?` is optional.
    """

    operands: tuple[str, ...]
    result: str
    consumes: int | None = 0
    produces: int | None = 0


class TensorOp(IRDLOperation):
    """`%y = core.NAME %a, %b "subscripts" PARAMETER<…> : TYPE at<…>`"""

    inputs = var_operand_def(TensorType)
    result = result_def(TensorType)
    subscripts = prop_def(SubscriptsAttr)
    traits = traits_def(Pure())

    TYPING: ClassVar[Typing]
    PARAMETERS: ClassVar[Mapping[str, type[Data]]] = {}
    """Its further properties."""
    OPTIONAL: ClassVar[tuple[str, ...]] = ()
    """Those of them that it may lack."""
    LEADING: ClassVar[str | None] = None
    """The parameter, a word, that is printed right after the op's name."""
    NEEDS_AN_ELEMENT: ClassVar[str] = ""
    """If it cannot act on an empty axis: the builtins that make it, as a message names them."""

    def __init__(
        self,
        inputs: Sequence[SSAValue],
        subscripts: Subscripts | str,
        result: Tensor,
        origin: Origin | None = None,
        **parameters: object,
    ) -> None:
        if isinstance(subscripts, str):
            subscripts = Subscripts.parse(subscripts)
        if not inputs:
            subscripts = Subscripts(("",), subscripts.result)  # as it parses back
        properties = {name: self.PARAMETERS[name].new(v) for name, v in parameters.items()}
        super().__init__(
            operands=[inputs],
            result_types=[result.type],
            properties={"subscripts": SubscriptsAttr(subscripts), **properties},
            attributes=origin_attributes(origin),
        )

    def rebuilt(
        self,
        inputs: Sequence[SSAValue],
        subscripts: Subscripts | None = None,
        result: Tensor | None = None,
        dims: Mapping[str, Dim | int] | None = None,
    ) -> Self:
        """The same op, with the same origin, on other operands. `dims` are substituted."""
        properties: dict[str, Attribute] = {
            name: DimAttr(p.data.substitute(dims)) if dims and isinstance(p, DimAttr) else p
            for name, p in self.properties.items()
        }
        if subscripts is not None:
            properties["subscripts"] = SubscriptsAttr(subscripts)
        result = self.tensor if result is None else result
        return self.create(
            operands=inputs,
            result_types=[(result.substitute(dims) if dims else result).type],
            properties=properties,
            attributes=self.attributes,
        )

    @property
    def tensor(self) -> Tensor:
        return tensor_of(self.results[0])  # several times faster than IRDL's `result`

    @property
    def labels(self) -> Subscripts:
        subscripts = self.subscripts.data
        return subscripts if self.operands else Subscripts((), subscripts.result)

    @property
    def extents(self) -> dict[str, Dim]:
        """The length of each label."""
        subscripts, values = self.subscripts.data, (*self.operands, *self.results)
        labels = (*subscripts.operands[: len(values) - 1], subscripts.result)
        return {
            label: axis.length
            for own, value in zip(labels, values)
            for label, axis in zip(own, tensor_of(value).axes)
        }

    # The meaning and the derivative

    def meaning(self, at: Evaluation) -> Array:
        """The exact result. It never reads the index form, so the two share no mistake."""
        raise NotImplementedError(f"{self.name} has no meaning")

    def undefined_at(self, dims: Mapping[str, int]) -> str | None:
        """Why the op has no meaning at these dimensions, if it has none."""
        needed = self.labels.consumed if self.NEEDS_AN_ELEMENT else ""
        for length in (self.extents[label] for label in needed):
            if length.evaluate(dims) == 0:
                cause = f" ({length} = 0)" if length.terms else ""
                return f"`{self.name.removeprefix('core.')}` is undefined on an empty axis{cause}"
        return None

    def adjoint(self, back: Pullback, operand: int) -> Term | None:
        """What flows from a real result into a real operand; None for nothing."""
        raise error("E6002", f"{self.name} cannot be differentiated", span_of(self))

    # The index form

    def index_form(self) -> tuple[Piece, ...]:
        """How the result is computed. An op without one is taken apart by `core-decompose`."""
        raise NotImplementedError(f"{self.name} has no index form")

    def domain(self, labels: str) -> Domain:
        """Loop variables for `labels`. An axis of length 1 needs none."""
        extents = self.extents
        return {label: extents[label] for label in labels if extents[label] != ONE}

    def at(self, labels: str, **given: Index) -> tuple[Index, ...]:
        """An index per label: the one given, else the label's loop variable."""
        domain = self.domain(labels) if labels else {}
        return tuple(given.get(label) or _variable(label, label in domain) for label in labels)

    def read(self, operand: int, /, **given: Index) -> Read:
        value, labels = self.operands[operand], self.subscripts.data.operands[operand]
        axes = zip(labels, tensor_of(value).axes)
        return Read(value, tuple(given.get(x) or _variable(x, a.length != ONE) for x, a in axes))

    def everywhere(self, value: Expr, reduction: Reduction | None = None) -> tuple[Piece]:
        """The form that computes each element of the result as `value`."""
        labels = self.subscripts.data.result
        domain = {x: axis.length for x, axis in zip(labels, self.tensor.axes) if axis.length != ONE}
        return (Piece(domain, tuple(_variable(x, x in domain) for x in labels), value, reduction),)

    # Verification

    def verify_(self) -> None:
        self._verify_kinds()
        subscripts, extents = self.labels, self.extents
        if len(subscripts.operands) != len(self.operands):
            raise VerifyException(f'"{subscripts}" is not for {len(self.operands)} operands')
        values = (*self.operands, self.result)
        for labels, value in zip((*subscripts.operands, subscripts.result), values):
            if any(label not in LABELS + "." for label in labels):
                raise VerifyException(f'"{labels}" holds a label that is no letter')
            if tuple(map(extents.get, labels)) != tensor_of(value).lengths:
                raise VerifyException(f'{value.type} does not fit "{labels}" in "{subscripts}"')
        if len(set(subscripts.result)) != len(subscripts.result):
            raise VerifyException(f'the result of "{subscripts}" repeats a label')
        typing = self.typing()
        acted_on = (typing.consumes, subscripts.consumed), (typing.produces, subscripts.produced)
        for wanted, found in acted_on:
            if wanted is not None and len(found) != wanted:
                raise VerifyException(f'{self.name} cannot act on "{found}" in "{subscripts}"')
        self.verify_shapes()

    def verify_shapes(self) -> None:
        """The op's own rule on the axes that it acts on."""

    def typing(self) -> Typing:
        return self.TYPING

    def _verify_kinds(self) -> None:
        kinds, result_kind = self.typing().operands, self.typing().result
        if kinds[-1:] == ("mask?",):
            kinds = kinds[:-1] + ("mask",) * (len(self.operands) == len(kinds))
        wanted = (*kinds, result_kind)
        found = [tensor_of(value).kind for value in (*self.operands, self.result)]
        shared = next((f for w, f in zip(wanted, found) if w == "any"), "any")
        if [shared if kind == "any" else kind for kind in wanted] != found:
            raise VerifyException(f"{self.name} takes ({', '.join(kinds)}) to {result_kind}")

    # Syntax

    def print(self, printer: Printer) -> None:
        given = [name for name in self.PARAMETERS if name in self.properties]
        parameters = {name: cast(Data, self.properties[name]) for name in given}
        if self.LEADING:
            printer.print_string(f" {parameters.pop(self.LEADING).data}")
        print_operands(printer, self.operands)
        printer.print_string(f' "{self.labels}"')
        for name, parameter in parameters.items():
            printer.print_string(f" {name}")
            parameter.print_parameter(printer)
        printer.print_string(" : ")
        printer.print_attribute(self.result.type)
        print_origin(printer, self)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        properties: dict[str, Attribute] = {}
        if cls.LEADING:
            properties[cls.LEADING] = cls.PARAMETERS[cls.LEADING].new(parser.parse_identifier())
        operands = parse_operands(parser)
        properties["subscripts"] = SubscriptsAttr(Subscripts.parse(parse_text(parser)))
        for name, attribute in cls.PARAMETERS.items():
            keyword = (
                parser.parse_optional_keyword if name in cls.OPTIONAL else parser.parse_keyword
            )
            if name != cls.LEADING and keyword(name):
                properties[name] = attribute.new(attribute.parse_parameter(parser))
        parser.parse_punctuation(":")
        result = parser.parse_type()
        return cls.create(
            operands=operands,
            result_types=[result],
            properties=properties,
            attributes=parse_origin(parser),
        )
