"""Rewrites products with weights into forms that are equal over ℝ and cheaper to round."""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from presk.analysis.matrices import Matrix, find_matrices
from presk.dialects.core.base import Subscripts, fresh_labels
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import (
    Argument,
    FoldOp,
    FunctionOp,
    InterfaceAttr,
    functions,
    stack_of,
)
from presk.dialects.core.types import Axis, Tensor, tensor_of
from presk.dialects.core.views import ReshapeOp
from presk.io.realizations import read_realization
from presk.numerics.realization import parse_realization, paths_of
from presk.numerics.rewrites import BIAS, CENTRE, GAIN, MEAN, ROTATION, Rewrite
from presk.passes.core import rewriting
from presk.support.diagnostics import error
from presk.support.dims import Dim


def add_argument(
    function: FunctionOp, argument: Argument, tensor: Tensor, fold: FoldOp | None = None
) -> SSAValue:
    """With `fold` the argument is a stack of such tensors, and the result its layer."""
    whole = tensor if fold is None else stack_of(tensor, fold.count.data)
    value = function.block.insert_arg(whole.type, len(function.block.args))
    interface = function.interface.data
    function.interface = InterfaceAttr(
        replace(interface, arguments=(*interface.arguments, argument))
    )
    if fold is None:
        return value
    fold.operands = [*fold.operands, value]
    return fold.block.insert_arg(tensor.type, len(fold.block.args))


def _along(
    build: Builder, function: str, x: SSAValue, axis: int, vector: SSAValue, rule: str = "balance"
) -> SSAValue:
    build, labels = build.by(rule), labels_of(tensor_of(x))
    subscripts = Subscripts((labels, labels[axis]), labels)
    return build.map(function, x, vector, subscripts=subscripts, result=tensor_of(x))


def _rotated(build: Builder, x: SSAValue, axis: int, rotation: SSAValue) -> SSAValue:
    build, tensor, labels = build.by("rotate"), tensor_of(x), labels_of(tensor_of(x))
    fresh, size = fresh_labels(labels), tensor_of(rotation).axes[0]
    block, old, new = next(fresh), next(fresh), next(fresh)
    count = Axis(None, Dim.of(int(tensor.lengths[axis].offset // size.length.offset)))
    before, after = (labels.replace(labels[axis], block + inner) for inner in (old, new))
    blocks = build.op(ReshapeOp, [x], f"{labels}->{before}", new={block: count, old: size})
    turned = build.op(ContractOp, [blocks, rotation], f"{before},{old}{new}->{after}")
    return build.op(ReshapeOp, [turned], f"{after}->{labels}", tensor)


class _Rewriter:
    """Of matrices that multiply one input. What they share is named after the first."""

    def __init__(self, function: FunctionOp, rewrite: Rewrite, matrices: list[Matrix]) -> None:
        self._function, self._rewrite, self._matrices = function, rewrite, matrices
        first, self._shared = matrices[0], dict[str, SSAValue]()
        self._first_rule = next(iter(rewrite.rules), "")
        for suffix in (MEAN, GAIN) * rewrite.balance:
            self._shared[suffix] = self._vector(first, suffix, first.depth)
        if rewrite.rotate > 1:
            square = Tensor("real", (Axis(None, Dim.of(rewrite.rotate)),) * 2)
            self._shared[ROTATION] = self._parameter(first.name + ROTATION, square)

    def run(self) -> None:
        products = {matrix.product for matrix in self._matrices}
        block = self._matrices[0].product.parent
        assert block is not None
        x = self._input(Builder.replacing(next(op for op in block.ops if op in products)))
        for matrix in self._matrices:
            self._product(matrix, x)
            self._lookups(matrix)

    def _parameter(self, name: str, tensor: Tensor, fold: FoldOp | None = None) -> SSAValue:
        value = add_argument(self._function, Argument(name, "parameter"), tensor, fold)
        value.name_hint = name.rpartition("$")[2]
        return value

    def _vector(self, matrix: Matrix, suffix: str, length: int) -> SSAValue:
        tensor = Tensor("real", (Axis(None, Dim.of(length)),))
        return self._parameter(matrix.name + suffix, tensor, matrix.fold)

    def _input(self, build: Builder) -> SSAValue:
        x, axis = self._matrices[0].input
        if self._rewrite.balance:
            x = _along(build, "sub", x, axis, self._shared[MEAN])
            x = _along(build, "mul", x, axis, self._shared[GAIN])
        return _rotated(build, x, axis, self._shared[ROTATION]) if self._rewrite.rotate > 1 else x

    def _product(self, matrix: Matrix, x: SSAValue) -> None:
        old, build = matrix.product, Builder.replacing(matrix.product)
        y = build.insert(
            old.rebuilt([x, old.operands[1]] if matrix.side else [old.operands[0], x])
        ).result
        rewriting.note_rule(y.op, self._first_rule)
        if self._rewrite.balance:
            y = _along(
                build, "add", y, matrix.output_axis, self._vector(matrix, BIAS, matrix.outputs)
            )
        rewriting.replace(old, [y])

    def _lookups(self, matrix: Matrix) -> None:
        """Each reads its row of W′, and undoes for it what was done to W."""
        is_centred = self._rewrite.centre and matrix.lookups
        centre = self._vector(matrix, CENTRE, matrix.depth) if is_centred else None
        for old in matrix.lookups:
            build, labels = Builder.replacing(old), old.labels
            row = build.insert(old.rebuilt(old.operands)).result
            rewriting.note_rule(row.op, self._first_rule)
            axis = labels.result.index(labels.operands[0][matrix.over])
            if self._rewrite.rotate > 1:
                row = _rotated(build, row, axis, self._shared[ROTATION])
            if self._rewrite.balance:
                row = _along(build, "mul", row, axis, self._shared[GAIN])
            if centre is not None:
                row = _along(build, "add", row, axis, centre, "centre")
            rewriting.replace(old, [row])


def _matrices(function: FunctionOp, rewrite: Rewrite) -> list[Matrix]:
    """Those that `rewrite` names, in its order, if it applies to them."""
    known = {path: a.name for a in function.arguments.values() for path in paths_of(a.name)}
    names = [known.get(path, path) for path in rewrite.weights]
    groups = find_matrices(function, names)
    found = {matrix.name: matrix for group in groups for matrix in group}
    first, fault = found.get(names[0]), None
    if missing := [name for name in names if name not in found]:
        fault = f"`{missing[0]}` is no matrix that one product of `{function.entry.data}` reads"
    elif first is None or len(groups) > 1:
        fault = "its matrices do not multiply the same input"
    elif first.depth % rewrite.rotate:
        fault = f"blocks of {rewrite.rotate} do not divide a sum of {first.depth} terms"
    elif rewrite.centre and (len(found) > 1 or not first.is_head):
        fault = "`centre` is for one matrix, whose outputs are logits"
    if fault:
        raise error("E7001", f"the rewrite of `{rewrite.weights[0]}` does not apply: {fault}")
    return [found[name] for name in dict.fromkeys(names)]


@dataclass(frozen=True)
class RewritePass(ModulePass):
    """Core to Core: applies the `rewrites` of a realization. It changes bits.

    A rewritten matrix stands for its folded value, and what else a rewrite needs becomes a new
    parameter. Given those the function is the same over ℝ, but that `centre` adds one number to
    each row of the result.
    """

    name = "core-rewrite"
    realize: str = "f32"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            for rewrite in parse_realization(read_realization(self.realize)).rewrites:
                _Rewriter(function, rewrite, _matrices(function, rewrite)).run()
