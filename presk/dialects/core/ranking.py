"""The indices of a row's largest elements."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
from xdsl.irdl import irdl_op_definition

from presk.dialects.core.base import TensorOp, Typing, without
from presk.dialects.core.indexing import verify_bound
from presk.dialects.core.meaning import Evaluation
from presk.numerics.reals import Array


@irdl_op_definition
class TopKOp(TensorOp):
    """Along the new axis, from the largest down: `"be->bk"`.

    Of equal elements the later comes first, as in `argmax`. A NaN counts as −∞.
    """

    name = "core.top_k"
    TYPING: ClassVar = Typing(("real",), "idx", consumes=1, produces=1)

    def verify_shapes(self) -> None:
        verify_bound(self.tensor.bound, self.extents[self.labels.consumed])

    def undefined_at(self, dims: Mapping[str, int]) -> str | None:
        wanted, length = (
            self.extents[x].evaluate(dims) for x in self.labels.produced + self.labels.consumed
        )
        return f"`top_k` cannot take {wanted} of {length} elements" if wanted > length else None

    def meaning(self, at: Evaluation) -> Array:
        r, passive = at.reals, without(self.labels.result, self.labels.produced)
        rows, count = at.rows(0, passive), at.count(self.labels.produced)
        rows = np.where(r.eq(rows, rows), rows, r.number(-math.inf))
        chosen = []
        for row in rows.reshape(at.count(passive), rows.shape[-1]):
            left = list(range(len(row)))
            chosen += [left.pop(int(r.argmax(row[left]))) for _ in range(count)]
        return at.arranged(np.array(chosen, np.int64), passive + self.labels.produced)
