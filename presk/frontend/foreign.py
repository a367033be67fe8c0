"""The builtins of plug-ins. They are looked up last, so they never hide a program's own name."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from presk.frontend import syntax as ast
from presk.frontend.builtins import Forms, Use, call_builtin, plain_form
from presk.frontend.program import DISCONTINUOUS, Value
from presk.frontend.state import LETTERS, Operand, labels
from presk.frontend.types import Axis, Tensor
from presk.support import plugins
from presk.support.dims import Dim
from presk.support.wording import counted

if TYPE_CHECKING:
    from presk.frontend.checker import Checker

FOREIGN_BUILTINS: dict[str, Forms] = {}
FOREIGN_OPS: dict[str, Any] = {}
"""The class of each op that those builtins make, by the op's name."""


def call_foreign(c: Checker, name: str, call: ast.Call) -> Value | None:
    """None if no plug-in has a builtin of that name."""
    plugins.load_installed()
    if name not in FOREIGN_BUILTINS:
        return None
    c.program.calls_plugins = True
    return call_builtin(c, name, call, FOREIGN_BUILTINS[name])


@dataclass(frozen=True)
class ShapeRule:
    """The type rule of a tensor op, as subscripts in which `.` stands for shared leading axes."""

    op: str
    operands: tuple[str, ...]
    result: str
    kinds: tuple[str, ...]
    regularity: int
    new_lengths: Callable[[Sequence[Dim]], Sequence[Dim]]
    """Of the axes that only the result has, from those of the axes that only operands have."""

    @property
    def forms(self) -> Forms:
        forms: Forms = {plain_form(len(self.operands)): self._on_last_axes}
        if len(self.operands) == 1 and len(self.operands[0]) == 2 and "." in self.operands[0]:
            forms["axis a, x"] = self._on_an_axis
        return forms

    def _on_last_axes(self, use: Use, *operands: Operand) -> Value:
        axes: dict[str, Axis] = {}
        shared: Tensor | None = None
        for operand, kind, own in zip(operands, self.kinds, self.operands):
            tensor, named = use.tensor(operand, kind), own.lstrip(".")
            first = len(tensor.axes) - len(named)
            count = counted(len(named), "axis", "axes")
            if named == own and (first or tensor.prefix):
                raise use.unfit(f"exactly {count} here", operand)
            if first < 0:
                raise use.unfit(f"{count} outside any `...` here", operand)
            if named != own:
                leading = Tensor("real", tensor.axes[:first], tensor.prefix)
                shared = shared or leading
                use.c.unify(shared, leading, operand.at, f"the leading axes of {use.user}")
            for label, axis in zip(named, tensor.axes[first:]):
                length, what = axes.setdefault(label, axis).length, f"an axis of {use.user}"
                use.c.unify_lengths(length, axis.length, operand.at, what, f"this is `{tensor}`")
        shared = shared or Tensor("real")
        result = shared.with_axes(*shared.axes, *self._result_axes(axes))
        subscripts = f"{','.join(self.operands)}->{self.result}".upper()
        return self._add(use, operands, result, subscripts.replace(".", labels(shared)))

    def _on_an_axis(self, use: Use, axis: ast.Name, x: Operand) -> Value:
        tensor = use.tensor(x, self.kinds[0])
        n, shape, label = use.c.position(tensor, axis), labels(tensor), self.operands[0][1]
        axes = tensor.replacing(n, *self._result_axes({label: tensor.axes[n]})).axes
        old, new = (shape.replace(LETTERS[n], s.upper()) for s in (label, self.result[1:]))
        return self._add(use, [x], Tensor("real", axes, tensor.prefix), f"{old}->{new}")

    @plugins.blamed()
    def _result_axes(self, axes: dict[str, Axis]) -> list[Axis]:
        wanted = self.result.lstrip(".")
        consumed = [axis for label, axis in axes.items() if label not in wanted]
        produced = [label for label in wanted if label not in axes]
        if produced:
            lengths = self.new_lengths([axis.length for axis in consumed])
            name = consumed[0].name if len(consumed) == len(produced) == 1 else None
            axes = axes | {x: Axis(name, Dim.of(n)) for x, n in zip(produced, lengths, strict=True)}
        return [axes[label] for label in wanted]

    def _add(self, use: Use, operands: Sequence[Operand], result: Tensor, subscripts: str) -> Value:
        classes = tuple(self.regularity if k == "real" else DISCONTINUOUS for k in self.kinds)
        values = [operand.value for operand in operands]
        return use.c.add(self.op, values, result, use.at, subscripts, classes=classes)
