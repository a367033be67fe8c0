"""Proves that an objective is a sum or a mean over the rows of its batch.

Then the loss and the gradient of a batch are those of its parts, added up, and parts can go to
several processes. The proof follows how each value of Core depends on the rows, and on their
number B.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from xdsl.ir import Block, Operation, SSAValue

from presk.dialects.core.base import TensorOp
from presk.dialects.core.draws import DropoutMaskOp, SampleOp
from presk.dialects.core.elementwise import ConstantOp, LengthOp, MapOp
from presk.dialects.core.indexing import GatherOp, ScatterOp
from presk.dialects.core.reductions import ContractOp, MeanOp, SumOp
from presk.dialects.core.structure import FoldOp, FunctionOp, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.core.views import BroadcastOp, ConcatOp, ReshapeOp, SliceOp
from presk.dialects.syntax import DimAttr, span_of
from presk.interp.evaluate import name_of
from presk.support.dims import Dim
from presk.support.spans import Span

_SUMS = (SumOp, MeanOp, ContractOp, ScatterOp)
_LINEAR = (*_SUMS, BroadcastOp, SliceOp, ReshapeOp, GatherOp)
_REPEATING = (ConstantOp, LengthOp, MapOp, BroadcastOp, DropoutMaskOp)


@dataclass(frozen=True)
class _Form:
    """Bᵖ, with p = `power`, times one of three kinds of value.

    `shared` depends on no row. `rows` has an axis of the rows, and each index of it depends on its
    own row. `total` is a sum of one term for each row.
    """

    kind: str
    power: int = 0


@dataclass(frozen=True)
class Mixing:
    """Why a value has none of those forms."""

    reason: str
    span: Span | None


_SHARED = _Form("shared")


def reduction_of(function: FunctionOp) -> str | Mixing:
    """`sum` or `mean`; or `rows`, for a result with a row for each. B is the one open dimension."""
    proof = _Proof()
    for value, argument in function.arguments.items():
        proof.forms[value] = _shaped(value, _SHARED)
        if argument.role == "parameter" and _row_axes(value):
            return Mixing(f"the shape of `{argument.name}` follows the batch's size", None)
    (form,) = proof.block(function.block)
    if isinstance(form, Mixing):
        return form
    power = form.power - (form.kind == "shared")
    if power not in (0, -1) or (form.kind == "rows" and power):
        return Mixing("it is scaled by a power of the batch's size", span_of(function))
    return "rows" if form.kind == "rows" else "mean" if power else "sum"


def _row_axes(value: SSAValue) -> list[Dim]:
    return [length for length in tensor_of(value).lengths if length.terms]


def _shaped(value: SSAValue, form: _Form) -> _Form:
    return replace(form, kind="rows") if _row_axes(value) else form


def _mixing(op: Operation, what: str) -> Mixing:
    name = name_of(op) if isinstance(op, TensorOp) else op.name.partition(".")[2]
    return Mixing(f"`{name}` {what}", span_of(op))


def _added(op: Operation, forms: Sequence[_Form]) -> _Form | Mixing:
    """What is the same for every row is the mean of as many copies."""
    kinds = {form.kind for form in forms}
    if {"total", "rows"} <= kinds:
        return _mixing(op, "combines each row with a sum over all rows")
    powers = {form.power - ("total" in kinds and form.kind == "shared") for form in forms}
    if len(powers) > 1:
        return _mixing(op, "joins terms that grow differently with the batch's size")
    return _Form(max(kinds, key=("shared", "rows", "total").index), powers.pop())


def _multiplied(op: Operation, forms: Sequence[_Form]) -> _Form | Mixing:
    varying = [form.kind for form in forms if form.kind != "shared"]
    if "total" in varying and len(varying) > 1:
        other = "each row" if "rows" in varying else "another"
        return _mixing(op, f"combines a sum over all rows with {other}")
    return _Form(next(iter(varying), "shared"), sum(form.power for form in forms))


def _combined(op: TensorOp, forms: list[_Form]) -> _Form | Mixing:
    """Of an op that leaves the axis of the rows alone."""
    function = op.function.data if isinstance(op, MapOp) else None
    if isinstance(op, LengthOp) and (length := op.of.data).terms and not length.offset:
        return _Form("shared", 1)
    dims = [each.data for each in op.properties.values() if isinstance(each, DimAttr)]
    if any(dim.terms for dim in (*dims, op.tensor.bound)):
        return _mixing(op, "depends on the batch's size")
    if function in ("add", "sub") or isinstance(op, ConcatOp):
        return _added(op, forms)
    if function == "div" and forms[1].kind != "total":
        return _multiplied(op, [forms[0], replace(forms[1], power=-forms[1].power)])
    if function in ("mul", "neg") or isinstance(op, _LINEAR):
        return _multiplied(op, forms)
    if any(form.kind == "total" for form in forms):
        return _mixing(op, "is applied to a sum over all rows")
    if any(form.power for form in forms):
        return _mixing(op, "depends on the batch's size")
    return _multiplied(op, forms)


def _tensor_op(op: TensorOp, forms: list[_Form]) -> _Form | Mixing:
    labels, extents = op.labels, op.extents
    consumed, produced = (
        [label for label in some if extents[label].terms]
        for some in (labels.consumed, labels.produced)
    )
    if len(axes := _row_axes(op.result)) > 1 or len(consumed) > 1:
        return _mixing(op, "pairs each row with the others")
    if isinstance(form := _combined(op, forms), Mixing):
        return form
    if axes and form.kind == "total":
        return _mixing(op, "gives each row a sum over all rows")
    if isinstance(op, SampleOp) and axes:
        return _mixing(op, "draws by a row's place in the batch")
    if isinstance(op, ReshapeOp) and consumed:
        is_outermost = [labels.consumed[0], labels.produced[0]] == consumed + produced
        return form if is_outermost else _mixing(op, "interleaves the rows")
    if consumed and isinstance(op, _SUMS) and not axes:
        return _Form("total", form.power - isinstance(op, MeanOp))
    is_repeated = isinstance(op, _REPEATING) and not any(axis.offset for axis in axes)
    if consumed or (produced and not is_repeated):
        return _mixing(op, "works across the rows")
    return _shaped(op.result, form)


class _Proof:
    def __init__(self) -> None:
        self.forms: dict[SSAValue, _Form | Mixing] = {}

    def block(self, block: Block) -> list[_Form | Mixing]:
        for op in block.ops:
            if isinstance(op, FoldOp):
                self.forms.update(zip(op.results, self._fold(op)))
            elif op.results:
                self.forms.update(dict.fromkeys(op.results, self._op(op)))
        return [self.forms[value] for value in yielded(block)]

    def _known(self, values: Iterable[SSAValue]) -> list[_Form] | Mixing:
        forms = [self.forms[value] for value in values if value in self.forms]
        mixing = next((form for form in forms if isinstance(form, Mixing)), None)
        return mixing or [form for form in forms if isinstance(form, _Form)]

    def _op(self, op: Operation) -> _Form | Mixing:
        if isinstance(forms := self._known(v for o in op.walk() for v in o.operands), Mixing):
            return forms
        if isinstance(op, TensorOp):
            return _tensor_op(op, forms)
        if set(forms) <= {_SHARED} and not any(map(_row_axes, op.results)):
            return _SHARED
        return _mixing(op, "is not known to keep the rows apart")

    def _fold(self, op: FoldOp) -> list[_Form | Mixing]:
        if op.length.terms:
            return [_mixing(op, "works across the rows")] * len(op.results)
        carried = [self.forms[value] for value in op.initial]
        while True:
            layers = [self.forms[value] for value in op.stacked]
            self.forms.update(zip(op.block.args, carried + layers))
            results = self.block(op.block)
            joined = [self._joined(op, *pair) for pair in zip(carried, results)]
            if joined == carried:
                return carried + results[len(carried) :]
            carried = joined

    @staticmethod
    def _joined(op: FoldOp, before: _Form | Mixing, after: _Form | Mixing) -> _Form | Mixing:
        if isinstance(before, Mixing):
            return before
        return after if isinstance(after, Mixing) else _added(op, [before, after])
