"""Ops that draw from a key. A key tensor has rank 0."""

from __future__ import annotations

from typing import ClassVar

from xdsl.irdl import irdl_op_definition, prop_def

from presk.dialects.core.base import TensorOp, Typing
from presk.dialects.core.indexing import verify_bound
from presk.dialects.syntax import DimAttr


@irdl_op_definition
class SplitKeyOp(TensorOp):
    """`split(key, part)`."""

    name = "core.split_key"
    part = prop_def(DimAttr)
    TYPING: ClassVar = Typing(("key",), "key")
    PARAMETERS: ClassVar = {"part": DimAttr}


@irdl_op_definition
class DropoutMaskOp(TensorOp):
    """Of a key and a scalar rate r: row-major, `1/(1 − r)` if `uniform() < 1 − r`, else 0."""

    name = "core.dropout_mask"
    TYPING: ClassVar = Typing(("key", "real"), "real", produces=None)


@irdl_op_definition
class SampleOp(TensorOp):
    """A draw from the softmax of each row, one uniform a row in row-major order: `",bv->b"`."""

    name = "core.sample"
    TYPING: ClassVar = Typing(("key", "real"), "idx", consumes=1)

    def verify_shapes(self) -> None:
        verify_bound(self.tensor.bound, self.extents[self.labels.consumed])
