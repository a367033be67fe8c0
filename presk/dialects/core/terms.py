"""What an op's adjoint is written in: Core values that know the labels of their axes.

An adjoint may return a term with any labels. `Pullback.cotangent` sums over those that the operand
lacks and repeats along those that the term lacks, so no op handles broadcasting itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce

from xdsl.ir import SSAValue

from presk.dialects.core.base import Subscripts, TensorOp, distinct, fresh_labels, without
from presk.dialects.core.builder import Builder
from presk.dialects.core.elementwise import LengthOp, RealOp
from presk.dialects.core.indexing import PositionsOp
from presk.dialects.core.reductions import SoftmaxOp, SumOp
from presk.dialects.core.types import Axis, Tensor, tensor_of
from presk.dialects.core.views import BroadcastOp
from presk.support.dims import Dim

Constant = int | float | Fraction


@dataclass(frozen=True, eq=False)
class Term:
    """Arithmetic on terms emits `core.map`s, matching axes by label."""

    pullback: Pullback
    value: SSAValue
    labels: str

    def call(self, function: str, *others: Term | Constant) -> Term:
        return self.pullback.map(function, self, *others)

    def __add__(self, other: Term | Constant) -> Term:
        return self.call("add", other)

    def __sub__(self, other: Term | Constant) -> Term:
        return self.call("sub", other)

    def __rsub__(self, other: Constant) -> Term:
        return self.pullback.map("sub", other, self)

    def __mul__(self, other: Term | Constant) -> Term:
        return self.call("mul", other)

    def __truediv__(self, other: Term | Constant) -> Term:
        return self.call("div", other)

    def __rtruediv__(self, other: Constant) -> Term:
        return self.pullback.map("div", other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Term:
        return self.call("neg")

    def __lt__(self, other: Term | Constant) -> Term:
        return self.call("lt", other)

    def __gt__(self, other: Term | Constant) -> Term:
        return self.pullback.map("lt", other, self)

    def __le__(self, other: Term | Constant) -> Term:
        return self.call("le", other)

    def __ge__(self, other: Term | Constant) -> Term:
        return self.pullback.map("le", other, self)

    def select(self, yes: Term | Constant, no: Term | Constant) -> Term:
        return self.call("where", yes, no)

    def within(self, support: Term | None) -> Term:
        """Exactly 0 outside `support`, if there is one."""
        return self if support is None else support.select(self, 0)

    def real(self) -> Term:
        return self.pullback.op(RealOp, [self], self.labels)

    def relabelled(self, old: str, new: str) -> Term:
        return replace(self, labels=self.labels.replace(old, new))

    def spread(self, labels: str) -> Term:
        """With exactly the axes `labels`, which include its own."""
        return self if labels == self.labels else self.pullback.op(BroadcastOp, [self], labels)

    def softmax(self, label: str) -> Term:
        new = self.pullback.label(self.pullback.axes[label].length)
        result = self.pullback.op(SoftmaxOp, [self], self.labels.replace(label, new))
        return result.relabelled(new, label)


class Pullback:
    """One op, the cotangent `ct` of its result, and a place to emit its adjoint."""

    def __init__(self, op: TensorOp, ct: SSAValue, builder: Builder) -> None:
        self._op, self._builder, labels = op, builder, op.labels
        self.operands = [Term(self, *pair) for pair in zip(op.operands, labels.operands)]
        self.result, self.ct = Term(self, op.result, labels.result), Term(self, ct, labels.result)
        self.axes: dict[str, Axis] = {}
        for term in (*self.operands, self.result):
            self.axes |= zip(term.labels, tensor_of(term.value).axes)

    def cotangent(self, operand: int) -> SSAValue | None:
        """None if nothing flows into that operand."""
        if (term := self._op.adjoint(self, operand)) is None:
            return None
        if not isinstance(term, Term) or tensor_of(term.value).kind != "real":
            raise TypeError(f"the adjoint of {self._op.name} must give a real Term")
        wanted = self.operands[operand].labels
        if without(term.labels, wanted):
            kept = "".join(label for label in distinct(wanted) if label in term.labels)
            term = self.op(SumOp, [term], kept)
        labels = ""
        for label in wanted:
            if label in labels:  # The op read a diagonal, so zeros lie around it.
                twin = self.label(self.axes[label].length)
                term = term.within(self.positions(label).call("eq", self.positions(twin)))
                label = twin
            labels += label
        return term.spread(labels).value

    def label(self, length: Dim) -> str:
        """A new label, for an axis of `length`."""
        label = next(fresh_labels(self.axes))
        self.axes[label] = Axis(None, length)
        return label

    def op(
        self,
        kind: type[TensorOp],
        inputs: Sequence[Term | None],
        labels: str,
        **parameters: object,
    ) -> Term:
        """Any op whose result has `labels`. An input that is None is left out."""
        terms = [term for term in inputs if term is not None]
        subscripts = Subscripts(tuple(term.labels for term in terms), labels)
        values = [term.value for term in terms]
        value = self._builder.op(kind, values, subscripts, None, self.axes, **parameters)
        return Term(self, value, labels)

    def map(self, function: str, *inputs: Term | Constant) -> Term:
        terms = [x if isinstance(x, Term) else self.constant(x) for x in inputs]
        operands = tuple(term.labels for term in terms)
        labels = distinct(max(operands, key=len) + "".join(operands))
        values = (term.value for term in terms)
        value = self._builder.map(function, *values, subscripts=Subscripts(operands, labels))
        return Term(self, value, labels)

    def constant(self, value: Constant, labels: str = "") -> Term:
        like = Tensor("real", tuple(self.axes[label] for label in labels))
        return Term(self, self._builder.constant(value, like), labels)

    def count(self, labels: str) -> Term:
        """How many points the axes `labels` have."""
        lengths = [self.op(LengthOp, [], "", of=self.axes[label].length) for label in labels]
        return reduce(Term.__mul__, lengths) if lengths else self.constant(1)

    def positions(self, label: str) -> Term:
        axis = self.axes[label]
        indices = Tensor("idx", (axis,), axis.length)
        value = self._builder.op(PositionsOp, [], Subscripts((), label), indices)
        return Term(self, value, label)
