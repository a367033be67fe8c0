"""Runs a Presk function on symbolic values, leaving its tensor ops behind in a Core block."""

from __future__ import annotations

import sys
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, cast

from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import PassFailedException

from presk.dialects.core.base import Subscripts, TensorOp
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.draws import DropoutMaskOp
from presk.dialects.core.structure import FoldOp, YieldOp, layer_of
from presk.dialects.core.types import PREFIX, tensor_of
from presk.dialects.core.views import SliceOp
from presk.dialects.presk import expressions as presk
from presk.dialects.presk.declarations import FunctionDefinitionOp
from presk.dialects.presk.types import NumberType
from presk.dialects.syntax import set_within, span_of
from presk.passes.presk_to_core.calls import inlined, within
from presk.passes.presk_to_core.derivatives import gradient, jvp, vjp
from presk.passes.presk_to_core.dimensions import Frame
from presk.passes.presk_to_core.numbers import Numbers
from presk.passes.presk_to_core.program import Program
from presk.passes.presk_to_core.scans import lower_scan
from presk.passes.presk_to_core.sites import Sites, later
from presk.passes.presk_to_core.tensors import fitted, instantiate
from presk.passes.presk_to_core.values import (
    Closure,
    Derivative,
    Hyperparameter,
    Layers,
    Record,
    Scope,
    Value,
    argument_like,
    field_of,
    mapped,
    tensors,
    with_tensors,
)
from presk.support.diagnostics import PreskError, error
from presk.support.dims import Dim
from presk.support.spans import Inlined

MAX_OPS = 500_000
MAX_CALL_DEPTH = 5_000
_PYTHON_FRAMES_PER_CALL = 8


@dataclass(frozen=True)
class Mode:
    training: bool = False
    greedy: bool = False
    scores: bool = False
    unroll: bool = False


class Inliner:
    """Lowers one entry, whose own dimensions are those of `entry`."""

    def __init__(self, program: Program, entry: Frame, numbers: Numbers, mode: Mode) -> None:
        self._program, self._entry, self._numbers = program, entry, numbers
        self._mode, self._ops = mode, 0
        self._sites = cache(lambda block: Sites(block, mode.training))
        self._inside: Inlined | None = None

    def run(self, function: FunctionDefinitionOp, arguments: Sequence[Value], into: Block) -> Value:
        size, depth = self._program.inlined_size(function)
        if size > MAX_OPS:
            raise self._too_large(function)
        if depth > MAX_CALL_DEPTH:
            message = f"calls nest {depth:,} deep, past the limit of {MAX_CALL_DEPTH:,}"
            raise error("E7001", message, span_of(function))
        try:
            with _room_for(depth):
                return self._block(function.block, arguments, self._entry, ChainMap(), into)
        except RecursionError:
            raise error("E7001", "function values nest too deeply", span_of(function)) from None

    def _too_large(self, op: Operation) -> PreskError:
        message = f"`{self._entry.name}` has more than the limit of {MAX_OPS:,} operations"
        advice = "repeat a layer with `stack`, which is compiled once"
        return error("E7001", f"{message} once its calls are inlined", span_of(op), help=advice)

    def _block(
        self, block: Block, arguments: Sequence[Value], frame: Frame, scope: Scope, into: Block
    ) -> Value:
        if len(arguments) != len(block.args):
            raise PassFailedException(f"`{frame.name}` is given {len(arguments)} arguments")
        for formal, argument in zip(block.args, arguments):
            frame.learn(formal.type, argument, is_formal=len(scope.maps) == 1)
            scope[formal] = argument
        sites = self._sites(block)
        for op in block.ops:
            operands = [scope[operand] for operand in op.operands]
            if isinstance(op, YieldOp):
                return operands[0]
            self._ops += 1
            if self._ops > MAX_OPS:
                raise self._too_large(op)
            build = Builder(into, within(sites.origin(op), self._inside))
            if isinstance(op, TensorOp):
                greedy = self._mode.greedy and frame is self._entry
                scope[op.result] = made = instantiate(op, operands, frame, build, greedy)
                set_within(cast(Operation, made.owner), sites.within(op))
            else:
                scope[op.results[0]] = value = self._expression(op, operands, frame, scope, build)
                frame.learn(op.results[0].type, value)
        raise PassFailedException(f"`{frame.name}` yields nothing")

    def _expression(
        self, op: Operation, operands: list[Any], frame: Frame, scope: Scope, build: Builder
    ) -> Value:
        match op:
            case presk.CallingOp():
                outside, callee = self._inside, self._program.function(op.callee.data.symbol)
                self._inside = inlined(op, callee, operands, frame, build.origin) or outside
                if isinstance(op, presk.StackCallOp):
                    build = build.at(within(build.origin, self._inside))
                    result = self._fold(op, operands[0], operands[1], operands[2:], frame, build)
                else:
                    result = self._call(op, operands, frame, build)
                self._inside = outside
                return result
            case presk.TupleOp():
                return tuple(operands)
            case presk.ProjectOp():
                return operands[0][op.index.data]
            case presk.FieldOp():
                return field_of(operands[0], op.field.data)
            case presk.LambdaOp():
                return Closure(op.body.block, frame, scope)
            case presk.GradOp() | presk.JacobianOp():
                return Derivative(op.name.removeprefix("presk."), operands[0], build.origin)
            case presk.RepeatingOp():
                function, start, sequence = operands
                apply = partial(self._apply, function)
                return lower_scan(op, start, sequence, apply, frame.entry, build)
            case presk.ApplyOp():
                return self._apply(operands[0], operands[1:], build)
            case presk.LiteralOp():
                return Hyperparameter(_kind(op.result), cast(Any, op.value.data))
            case presk.ArithmeticOp():
                numbers = [_number(operand, build) for operand in operands]
                return self._numbers.compute(
                    op.operation.data, _kind(op.result), numbers, span_of(op)
                )
            case presk.InjectOp():
                return self._numbers.real(_number(operands[0], build), build)
            case presk.DropoutOp():
                rate, key, x = operands
                return self._dropout(rate, key, x, build) if self._mode.training else x
        raise PassFailedException(f"{op.name} cannot stand in a presk.function")

    def _call(
        self, op: presk.CallingOp, arguments: Sequence[Value], caller: Frame, build: Builder
    ) -> Value:
        bindings = op.callee.data
        callee = self._program.function(bindings.symbol)
        dims = {n: dim for n, form in bindings.dims if (dim := caller.resolve(form)) is not None}
        frame = Frame(caller.entry, callee.header.data.name, dims)
        if all(a == PREFIX or caller.resolve(a.length) is not None for a in bindings.prefix):
            frame.prefix = caller.axes(bindings.prefix, span_of(op))
        frame.require_declared(callee.header.data.dims, span_of(op))
        known = len(dims)
        result = self._block(callee.block, arguments, frame, ChainMap(), build.block)
        if len(frame.dims) > known:
            frame.require_declared(callee.header.data.dims, span_of(op))
        return result

    def _fold(
        self,
        op: presk.StackCallOp,
        tree: Record | Layers,
        carried: Value,
        others: Sequence[Value],
        caller: Frame,
        build: Builder,
    ) -> Value:
        if isinstance(tree, Record):
            return self._call(op, [tree, carried, *others], caller, build)
        if tree.count == 0 or self._mode.unroll:
            return self._unroll(op, tree, carried, others, caller, build)
        body, initial, stacked = Block(), tensors(carried), tensors(tree)
        carry = mapped(carried, lambda value: argument_like(body, value))
        layer = mapped(tree.layer, lambda v: argument_like(body, v, layer_of(tensor_of(v)).type))
        inside = Builder(body, build.origin)
        following = self._fold(op, cast(Any, layer), carry, others, caller, inside)
        if with_tensors(following, initial) != carried:
            body.erase()  # It changes a carried hyperparameter, and a fold carries only tensors.
            return self._unroll(op, tree, carried, others, caller, build)
        pairs = zip(tensors(following), initial)
        inside.insert(YieldOp(*(fitted(v, tensor_of(i), caller.entry, inside) for v, i in pairs)))
        fold = build.insert(FoldOp(tree.count, initial, stacked, body, build.origin))
        return with_tensors(carried, fold.results)

    def _unroll(
        self,
        op: presk.StackCallOp,
        tree: Layers,
        carried: Value,
        others: Sequence[Value],
        caller: Frame,
        build: Builder,
    ) -> Value:
        for n in range(tree.count):
            before = self._ops
            layer = with_tensors(tree.layer, [_layer(leaf, n, build) for leaf in tensors(tree)])
            carried = self._fold(op, cast(Any, layer), carried, others, caller, build)
            if before + (tree.count - n) * max(self._ops - before, 1) > MAX_OPS:
                raise self._too_large(op)
        return carried

    def _apply(self, function: Value, arguments: Sequence[Value], build: Builder) -> Value:
        if isinstance(function, Closure):
            scope = function.scope.new_child()
            return self._block(function.body, arguments, function.frame, scope, build.block)
        if not isinstance(function, Derivative):
            raise error("E7001", "this is applied, but is no function", build.span)

        def inner(point: Value, inside: Builder) -> Value:
            return self._apply(function.function, [point], inside)

        build = build.at(function.origin)
        if function.kind == "grad":
            return gradient(inner, arguments[0], build)
        (point, factor), product = arguments, vjp if function.kind == "vjp" else jvp
        return product(inner, point, factor, self._entry.entry, build)

    def _dropout(self, rate: Value, key: SSAValue, x: SSAValue, build: Builder) -> SSAValue:
        if isinstance(rate, Hyperparameter) and rate.value == 0:
            return x  # every draw is below 1
        if not isinstance(rate, SSAValue):
            rate = self._numbers.real(_number(rate, build), build)
        drawn = Subscripts(("", ""), labels_of(tensor_of(x)))
        mask = build.op(DropoutMaskOp, [key, rate], drawn, tensor_of(x))
        return build.at(later(build.origin, 1)).map("mul", x, mask)


@contextmanager
def _room_for(calls: int) -> Iterator[None]:
    """Python's frames are on the heap, so only its limit stands in the way of deep calls."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + calls * _PYTHON_FRAMES_PER_CALL)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _layer(stacked: SSAValue, n: int, build: Builder) -> SSAValue:
    labels = labels_of(tensor_of(stacked))
    return build.op(SliceOp, [stacked], Subscripts((labels,), labels[1:]), start=Dim.of(n))


def _kind(number: SSAValue) -> str:
    return cast(NumberType, number.type).data


def _number(value: Value, build: Builder) -> Hyperparameter:
    if not isinstance(value, Hyperparameter):
        raise error("E7001", "an argument is not the number that this use of it needs", build.span)
    return value
