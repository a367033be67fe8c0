"""The two ways in which a plug-in adds an op: a function of elements, or a class."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.utils.exceptions import VerifyException

from presk.dialects.core.base import Subscripts, TensorOp, Typing
from presk.dialects.core.index_form import Piece
from presk.dialects.core.terms import Term
from presk.frontend.builtins import Forms, elementwise_forms
from presk.frontend.foreign import ShapeRule
from presk.frontend.program import DISCONTINUOUS, KINKED, SMOOTH
from presk.numerics.machine import Number
from presk.numerics.reals import Array
from presk.numerics.scalars import Scalar
from presk.support.diagnostics import UsageError
from presk.support.dims import Dim
from presk.support.plugins import PluginError, owner

_REGULARITIES = {"smooth": SMOOTH, "kinked": KINKED, "discontinuous": DISCONTINUOUS}
_SHAPES = re.compile(r"(?:\.\.\.)?[a-z]*(?:,(?:\.\.\.)?[a-z]*)*->(?:\.\.\.)?[a-z]*")


def _regularity(name: str, word: str) -> int:
    if word not in _REGULARITIES:
        raise UsageError(f"the regularity of `{name}` must be one of {', '.join(_REGULARITIES)}")
    return _REGULARITIES[word]


@dataclass(frozen=True)
class Elementwise:
    """A function of reals, applied to each element: a builtin, and a row of the scalar table."""

    name: str
    value: Callable[..., Array]
    """Exactly: of a `Reals`, then the operands."""
    recipe: Callable[..., Number]
    """On a machine: of the operands, as `Number`s."""
    slopes: Sequence[Callable[..., Term] | None]
    """One for each operand: its cotangent, of the result's cotangent, the result and the operands,
    as `Term`s. None is a slope of 0."""
    regularity: str = "smooth"

    def forms(self) -> Forms:
        if not isinstance(self.slopes, Sequence) or not self.slopes:
            raise UsageError(f"`{self.name}` needs a list of slopes, one for each operand")
        return elementwise_forms(len(self.slopes), _regularity(self.name, self.regularity))

    def row(self, plugin: str) -> Scalar:
        def recipe(*operands: Number) -> Number:
            result = self.recipe(*operands)
            if not isinstance(result, Number) or result.format != operands[0].format:
                what = f"the recipe of `{self.name}` in the plug-in `{plugin}`"
                raise PluginError(f"{what} must give a Number in the format of its operands")
            return result

        slopes = tuple(self.slopes)
        return Scalar(self.name, ("real",) * len(slopes), "real", recipe, self.value, slopes)


class Op(TensorOp):
    """An op that acts on axes. A subclass gives `meaning`, `index_form` and `adjoint`.

    Passes relabel an op, so those methods take their labels from `self.labels`, not from `SHAPES`.
    """

    SHAPES: ClassVar[str]
    """The type rule, as in `"...k,nk->...n"`. Axes with one letter have one length."""
    BUILTIN: ClassVar[str | None] = None
    """Its name in Presk source. Without one, only a pass can make it."""
    KINDS: ClassVar[tuple[str, ...]] = ()
    """`real` or `mask` for each operand; by default all are real, as the result is."""
    REGULARITY: ClassVar[str] = "smooth"

    TYPING: ClassVar = Typing((), "real")
    """What builders read of it is the result's kind. `typing` gives the rest."""

    def typing(self) -> Typing:
        return self.declared_typing()

    @classmethod
    def declared_typing(cls) -> Typing:
        shapes = cls._shapes()
        kinds = cls.KINDS or ("real",) * len(shapes.operands)
        if len(kinds) != len(shapes.operands) or not set(kinds) <= {"real", "mask"}:
            raise UsageError(f"{cls.__name__}.KINDS must say real or mask for each operand")
        return Typing(kinds, "real", len(shapes.consumed), len(shapes.produced))

    @classmethod
    def _shapes(cls) -> Subscripts:
        shapes = Subscripts.parse(text := cls.SHAPES.replace(" ", ""))
        repeats = any(len(set(each)) < len(each) for each in (*shapes.operands, shapes.result))
        if not _SHAPES.fullmatch(text) or repeats or "." in shapes.consumed + shapes.produced:
            raise UsageError(
                f'{cls.__name__}.SHAPES must be like "...k,nk->...n", with `...` on both sides or'
                f' on neither and no letter twice in a shape; got "{cls.SHAPES}"'
            )
        return shapes

    @staticmethod
    def new_lengths(consumed: Sequence[Dim]) -> Sequence[Dim]:
        """Of the axes that only the result has, from those of the axes that only operands have."""
        return consumed

    @classmethod
    def forms(cls) -> Forms:
        shapes, regularity = cls._shapes(), _regularity(cls.name, cls.REGULARITY)
        kinds, lengths = cls.declared_typing().operands, cls.new_lengths
        return ShapeRule(cls.name, shapes.operands, shapes.result, kinds, regularity, lengths).forms

    def verify_shapes(self) -> None:
        labels, extents = self.labels, self.extents
        if not labels.produced:
            return
        wanted = list(map(Dim.of, self.new_lengths([extents[x] for x in labels.consumed])))
        if [extents[x] for x in labels.produced] != wanted:
            raise VerifyException(f"the new axes must have the lengths {[*map(str, wanted)]}")

    def index_form(self) -> tuple[Piece, ...]:
        plugin = owner("all_dialects", self.dialect_name())
        what = f"the op `{self.name}` of the plug-in `{plugin and plugin.name}`"
        raise PluginError(f"{what} has no index form, so only the backend `interp` runs it")
