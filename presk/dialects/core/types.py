"""The one type of Core: a tensor of reals, indices, truth values or keys, with named axes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from xdsl.ir import Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from presk.dialects.syntax import format_dim, parse_dim, parse_list, parse_optional_name, spelled
from presk.support.dims import ZERO, Dim


@dataclass(frozen=True, slots=True)
class Axis:
    name: str | None
    length: Dim


PREFIX = Axis("...", ZERO)
"""Stands first in an open shape. Only the Presk dialect has open shapes."""


@dataclass(frozen=True, slots=True)
class Tensor:
    """`kind` is `real`, `idx`, `mask` or `key`. An `idx` lies below `bound`."""

    kind: str
    axes: tuple[Axis, ...] = ()
    bound: Dim = ZERO

    @property
    def lengths(self) -> tuple[Dim, ...]:
        return tuple(axis.length for axis in self.axes)

    @property
    def rank(self) -> int:
        return len(self.axes)

    def with_axes(self, axes: Iterable[Axis]) -> Tensor:
        return replace(self, axes=tuple(axes))

    def substitute(self, dims: Mapping[str, Dim | int]) -> Tensor:
        axes = tuple(Axis(axis.name, axis.length.substitute(dims)) for axis in self.axes)
        return Tensor(self.kind, axes, self.bound.substitute(dims))

    def same_shape(self, other: Tensor) -> bool:
        """Equal but for the names of the axes, which mean nothing after type checking."""
        return (self.kind, self.lengths, self.bound) == (other.kind, other.lengths, other.bound)

    @property
    def type(self) -> TensorType:
        return _TYPES[self.kind](self)


class TensorType(Data[Tensor], TypeAttribute):
    """`!core.real<batch: B, 768>`, `!core.idx<V><seq: T>`, `!core.mask<…>`, `!core.key<>`"""

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Tensor:
        def axis() -> Axis:
            if parser.parse_optional_punctuation("..."):
                return PREFIX
            name = parse_optional_name(parser)
            if name is not None and parser.parse_optional_punctuation(":"):
                return Axis(name, parse_dim(parser))
            return Axis(None, parse_dim(parser, name))

        kind, bound = cls.name.removeprefix("core."), ZERO
        if kind == "idx":
            with parser.in_angle_brackets():
                bound = parse_dim(parser)
        return Tensor(kind, tuple(parse_list(parser, "<>", axis)), bound)

    def print_parameter(self, printer: Printer) -> None:
        def axis(a: Axis) -> str:
            if a == PREFIX:
                return "..."
            return (f"{spelled(a.name)}: " if a.name else "") + format_dim(a.length)

        if self.data.kind == "idx":
            printer.print_string(f"<{format_dim(self.data.bound)}>")
        printer.print_string(f"<{', '.join(map(axis, self.data.axes))}>")


@irdl_attr_definition
class RealType(TensorType):
    """A tensor of reals: `!core.real<batch: B, 4>`."""

    name = "core.real"


@irdl_attr_definition
class IdxType(TensorType):
    """A tensor of indices below a bound."""

    name = "core.idx"


@irdl_attr_definition
class MaskType(TensorType):
    """A tensor of truth values."""

    name = "core.mask"


@irdl_attr_definition
class KeyType(TensorType):
    """A key, from which draws are made."""

    name = "core.key"


_TYPES = {"real": RealType, "idx": IdxType, "mask": MaskType, "key": KeyType}
SCALAR = Tensor("real")


def tensor_of(value: SSAValue) -> Tensor:
    """The kind and the axes of a value of Core."""
    assert isinstance(value.type, TensorType), value.type
    return value.type.data
