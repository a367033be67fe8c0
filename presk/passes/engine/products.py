"""Products with matrices of constants, as Matvec jobs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from xdsl.ir import SSAValue

from presk.analysis.formats import VIEWS
from presk.dialects import engine
from presk.dialects.core.base import without
from presk.dialects.core.meaning import Evaluation
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import RoundOp, Storage
from presk.interp.floats import layer_behind
from presk.numerics.buffers import SCALES
from presk.numerics.grouped import Grouping
from presk.passes.engine.chip import refusal
from presk.passes.engine.constants import shape_of
from presk.passes.engine.elements import Ids
from presk.passes.engine.rows import MOST_PIECES, Rows


@dataclass(frozen=True)
class _Integers:
    bits: int
    axis: int
    """Along which they share scales."""
    activations: int | None
    """Of grouped weights. The others have one scale for each output."""


class Products:
    def __init__(
        self, rows: Rows, storage: Mapping[str, Storage], activations: int, quantize: str | None
    ) -> None:
        """`quantize` is the format of matrices that the realization leaves as floats."""
        self._rows, self._constants, self._storage = rows, rows.elements.constants, storage
        self._activations, self._quantize = activations, quantize

    def lower(self, op: ContractOp, at: Evaluation, side: int, weights: SSAValue) -> Ids | None:
        """None if the factor `side`, which is `weights`, is no matrix."""
        labels, rows = op.labels, self._rows
        own, other = labels.operands[side], labels.operands[1 - side]
        outputs, summed = without(own, other), without(own, labels.result)
        shared, free = without(own, outputs + summed), without(labels.result, own)
        if min(map(at.count, (outputs, summed))) == 1 or len(set(own)) < len(own):
            return None
        if (count := at.count(shared + free)) > MOST_PIECES:
            raise refusal(f"it is {count} products with a matrix for each token", rows.origin)
        n, k = at.count(outputs), at.count(summed)
        matrices = self._constants.arranged(weights, own, shared + outputs + summed)
        fields, factors = self._stored(matrices, k)
        inputs = rows.computed(at.operand(1 - side, shared + free + summed).reshape(-1))
        results = []
        for part, group in enumerate(inputs.reshape(at.count(shared), -1, k)):
            tensor = rows.emit(engine.TensorOp, n=n, k=k, part=part or None, **fields)
            for x in group:
                product = rows.emit(engine.MatvecOp, [tensor, rows.row(x)], n, kind="set")
                results.append(rows.elements.stored(product))
        y = np.reshape(results, (at.count(shared), -1, n))
        if factors is not None:
            y = rows.elements.pending("mul", rows.origin, y, factors.reshape(-1, 1, n))
        return at.arranged(y, shared + free + outputs)

    def _stored(self, matrices: SSAValue, k: int) -> tuple[Mapping[str, object], Ids | None]:
        """The fields of their tensors, and what each output must then be multiplied by."""
        constants, integers = self._constants, self._integers(matrices)
        shape = shape_of(matrices)
        is_last = integers is not None and math.prod(shape[integers.axis + 1 :]) == 1
        if (
            integers is None
            or not is_last
            or not (integers.activations or shape[integers.axis] == k)
        ):
            kind = self._quantize if constants.reads_weights(matrices) else None
            return {"kind": kind or "f32", "values": constants.numbered(matrices)}, None
        if integers.activations not in (None, self._activations):
            knobs = 12 if integers.activations == 16 else 8
            why = f"the realization gives it {integers.activations}-bit activations"
            raise refusal(f"{why}, which need knobs {knobs} in every product", self._rows.origin)
        codes, scales = (self._replayed(matrices, suffix) for suffix in (engine.CODES, SCALES))
        fields = {
            "kind": "int4" if integers.bits <= 4 else "int8",
            "codes": constants.numbered(codes),
        }
        if integers.activations:
            return fields | {"scales": constants.numbered(scales)}, None
        return fields, self._rows.elements.constant(constants.slice(scales, integers.axis, 0))

    def _integers(self, value: SSAValue) -> _Integers | None:
        """If it is a view of integer weights that keeps the axis of their scales whole."""
        if (behind := layer_behind(value)) is not None:
            storage, layer = self._storage.get(self._constants.name_of(behind[0])), behind[1]
            return _stated(storage, layer) if storage and storage.format == "i8" else None
        op = value.owner
        if not isinstance(op, (*VIEWS, RoundOp)) or (
            isinstance(op, RoundOp) and op.to.data != "f32"
        ):
            return None
        if (found := self._integers(op.operands[0])) is None:
            return None
        axis = op.labels.result.find(op.labels.operands[0][found.axis])
        return None if axis < 0 else _Integers(found.bits, axis, found.activations)

    def _replayed(self, value: SSAValue, suffix: str) -> SSAValue:
        """The same view of another parameter."""
        constants, op = self._constants, value.owner
        if isinstance(op, VIEWS):
            return constants.copy(op, [self._replayed(op.operands[0], suffix)])
        if isinstance(op, RoundOp):
            return self._replayed(op.operands[0], suffix)
        return constants.parameter(constants.name_of(value) + suffix, tensor_of(value))


def _stated(storage: Storage, layer: tuple[int, ...]) -> _Integers | None:
    """Rows of one matrix that differ in width all lie in the widest."""
    if (how := Grouping.parse(storage.values)) is None:
        assert storage.over is not None
        found = _Integers(int(storage.values[3]), storage.over - len(layer), None)
    else:
        bits = max(how.widths)
        if layer and not isinstance(how.bits, int):
            bits = [width for count, width in how.bits for _ in range(count)][layer[0]]
        found = _Integers(bits, how.over - len(layer), how.activations)
    return found if found.axis >= 0 else None
