"""Carries cotangents from the results of ops to their operands, last op first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from xdsl.ir import Block, Operation, SSAValue

from presk.dialects.core.base import TensorOp
from presk.dialects.core.builder import Builder
from presk.dialects.core.structure import FoldOp, YieldOp, layer_of, yielded
from presk.dialects.core.terms import Pullback
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import origin_of
from presk.passes.core.differentiate.residuals import supply_residuals
from presk.passes.core.rewriting import as_one_nest, captured
from presk.support.spans import Origin


def _adjoint_origin(op: Operation) -> Origin | None:
    """The source text of `op`, at a site of its own: `Linear.apply.vjp/%3`."""
    if (origin := origin_of(op)) is None:
        return None
    function, slash, number = origin.site.rpartition("/")
    return replace(origin, site=f"{function}.vjp/{number}" if slash else f"{number}.vjp")


class Sweep:
    """The cotangents of one block's values so far. Adjoints are emitted by `build`."""

    def __init__(self, build: Builder, active: set[SSAValue], recompute: bool) -> None:
        self._build, self._active, self._recompute = build, active, recompute
        self._cotangents: dict[SSAValue, SSAValue] = {}

    def add(self, value: SSAValue, cotangent: SSAValue | None) -> None:
        if cotangent is None or value not in self._active:
            return
        if (earlier := self._cotangents.get(value)) is not None:
            cotangent = self._build.map("add", earlier, cotangent)
        self._cotangents[value] = cotangent

    def take(self, value: SSAValue) -> SSAValue:
        """All that has reached `value`, or zeros. What reaches it later is counted anew."""
        return self._cotangents.pop(value, None) or self._build.constant(0, tensor_of(value))

    def run(self, ops: Sequence[Operation]) -> None:
        outside = self._build
        for op in reversed(ops):
            if not any(result in self._cotangents for result in op.results):
                continue
            self._build = outside.at(_adjoint_origin(op) or outside.origin)
            if isinstance(op, FoldOp):
                self._fold(op)
            else:
                assert isinstance(op, TensorOp), op.name
                self._tensor_op(op)
        self._build = outside

    def _tensor_op(self, op: TensorOp) -> None:
        back = Pullback(op, self.take(op.result), self._build)
        for n, operand in enumerate(op.operands):
            if operand in self._active:
                self.add(operand, as_one_nest(self._build, partial(back.cotangent, n)))

    def _fold(self, fold: FoldOp) -> None:
        """A fold the other way. It carries the cotangents of the carried values and of those that
        the body reads from outside, and stacks the cotangents of the layers."""
        if fold.count.data == 0:
            for initial, result in zip(fold.initial, fold.results):
                self.add(initial, self._cotangents.pop(result, None))
            return
        active, yields, carried = self._active, yielded(fold.block), fold.carried.data
        carries = [n for n in range(carried) if fold.carries[n] in active]
        outputs = [n for n in range(carried, len(yields)) if fold.results[n] in self._cotangents]
        layers = [n for n in range(carried, len(fold.operands)) if fold.block.args[n] in active]
        read = dict.fromkeys(value for op in fold.block.ops for value in captured(op))
        shared = [v for v in read if v in active and not fold.is_ancestor(v.owner)]
        initial = [self.take(value) for value in (*(fold.results[n] for n in carries), *shared)]
        stacked = [self.take(fold.results[n]) for n in outputs]

        body = Block(arg_types=[value.type for value in initial])
        inner = Sweep(Builder(body, self._build.origin), active, self._recompute)
        for value, cotangent in zip((*(yields[n] for n in carries), *shared), body.args):
            inner.add(value, cotangent)
        for n, stack in zip(outputs, stacked):
            inner.add(yields[n], body.insert_arg(layer_of(tensor_of(stack)).type, len(body.args)))
        inner.run(list(fold.block.ops)[:-1])
        arguments = fold.block.args
        ends = (*(arguments[n] for n in carries), *shared, *(arguments[n] for n in layers))
        body.add_op(YieldOp(*map(inner.take, ends)))

        operands, count, reverse = list(fold.operands), fold.count.data, fold.reverse is None
        stacked += supply_residuals(fold, body, self._recompute)
        backward = FoldOp(count, initial, stacked, body, self._build.origin, reverse)
        targets = (*(operands[n] for n in carries), *shared, *(operands[n] for n in layers))
        for target, cotangent in zip(targets, self._build.insert(backward).results):
            self.add(target, cotangent)
