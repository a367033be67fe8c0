"""Finds the weight matrices of a function by dataflow, and what each multiplies."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from xdsl.ir import SSAValue

from presk.analysis.formats import VIEWS, behind_views
from presk.dialects.core.base import TensorOp
from presk.dialects.core.draws import SampleOp
from presk.dialects.core.elementwise import MapOp
from presk.dialects.core.indexing import GatherOp
from presk.dialects.core.reductions import ArgmaxOp, ContractOp, CrossEntropyOp, SoftmaxOp
from presk.dialects.core.structure import FoldOp, FunctionOp, YieldOp
from presk.dialects.core.types import tensor_of


@dataclass(frozen=True)
class Matrix:
    """An argument of fixed size that one product reads, and besides that only lookups of rows."""

    name: str
    argument: SSAValue
    fold: FoldOp | None
    """Of a stack, whose layers are the matrices."""
    product: ContractOp
    side: int
    """Which operand of the product it is."""
    over: int
    """Which of a matrix's two axes is summed."""
    depth: int
    outputs: int
    lookups: tuple[GatherOp, ...]

    @property
    def input(self) -> tuple[SSAValue, int]:
        """The other factor, and its summed axis."""
        labels, other = self.product.labels, 1 - self.side
        return self.product.operands[other], labels.operands[other].index(labels.consumed)

    @property
    def output_axis(self) -> int:
        """Of the product's result."""
        labels = self.product.labels
        return labels.result.index(labels.operands[self.side][1 - self.over])

    @property
    def layers(self) -> int:
        return 1 if self.fold is None else self.fold.length.constant or 0

    @property
    def is_head(self) -> bool:
        """Whether its outputs are logits: returned as a last axis, or read only by a softmax."""
        return self.fold is None and _are_logits(self.product.result, self.output_axis)


def _are_logits(value: SSAValue, axis: int) -> bool:
    for use in value.uses:
        if not isinstance(op := use.operation, TensorOp):
            is_result = isinstance(op, YieldOp) and isinstance(op.parent_op(), FunctionOp)
            if not is_result or axis != tensor_of(value).rank - 1:
                return False
            continue
        labels = op.labels
        label = labels.operands[use.index][axis]
        if (
            isinstance(op, SoftmaxOp | CrossEntropyOp | SampleOp | ArgmaxOp)
            and label == labels.consumed
        ):
            continue
        function = op.function.data if isinstance(op, MapOp) else None
        is_linear = (
            isinstance(op, VIEWS) or function == "mul" or (function, use.index) == ("div", 0)
        )
        is_alike = "".join(labels.operands).count(label) == 1 and label in labels.result
        if not (is_linear and is_alike and _are_logits(op.result, labels.result.index(label))):
            return False
    return True


def find_matrices(function: FunctionOp, names: Collection[str]) -> list[list[Matrix]]:
    """Those among the arguments `names`. Matrices that multiply the same input form one list."""
    groups: dict[object, list[Matrix]] = {}
    weights = {value: each.name for value, each in function.arguments.items() if each.name in names}
    for value, name in weights.items():
        matrix = _matrix(function, name, value)
        if matrix and behind_views(matrix.input[0]) not in weights:
            groups.setdefault((matrix.input, matrix.fold), []).append(matrix)
    return list(groups.values())


def _matrix(function: FunctionOp, name: str, argument: SSAValue) -> Matrix | None:
    value, fold, block = argument, None, function.block
    if (use := argument.get_unique_use()) and isinstance(fold := use.operation, FoldOp):
        if fold.parent is not block or use.index < len(fold.initial) or not fold.length.constant:
            return None
        value, block = fold.block.args[use.index], fold.block
    else:
        fold = None
    tensor, uses = tensor_of(value), list(value.uses)
    if tensor.kind != "real" or tensor.rank != 2 or not all(n.constant for n in tensor.lengths):
        return None
    products = [(op, use.index) for use in uses if isinstance(op := use.operation, ContractOp)]
    if len(products) != 1 or any(use.operation.parent is not block for use in uses):
        return None
    ((product, side),) = products
    if (over := _summed_axis(product, side)) is None:
        return None
    readers = [use.operation for use in uses if use.operation is not product]
    lookups = [op for op in readers if isinstance(op, GatherOp) and _reads_rows(op, over)]
    if len(lookups) != len(readers) or (lookups and fold is not None):
        return None
    depth, outputs = (int(tensor.lengths[axis].offset) for axis in (over, 1 - over))
    return Matrix(name, argument, fold, product, side, over, depth, outputs, tuple(lookups))


def _summed_axis(product: ContractOp, side: int) -> int | None:
    labels = product.labels
    own, other, summed = labels.operands[side], labels.operands[1 - side], labels.consumed
    if product.support is not None or len(summed) != 1 or len(set(other)) != len(other):
        return None
    kept = own.replace(summed, "")
    return own.index(summed) if len(kept) == 1 and kept not in other else None


def _reads_rows(lookup: GatherOp, over: int) -> bool:
    """A row is all the weights of one output."""
    table, indices = lookup.labels.operands
    return (
        table[1 - over] == lookup.labels.consumed and table[over] not in indices + table[1 - over]
    )
