"""Makes gradients of `grad`, `vjp` and `jvp`. Reverse mode serves all three."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce

from xdsl.ir import Block, SSAValue

from presk.analysis.formats import is_real
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.reductions import SumOp
from presk.dialects.core.structure import GradientOp, YieldOp
from presk.dialects.core.types import tensor_of
from presk.passes.presk_to_core.dimensions import Dimensions
from presk.passes.presk_to_core.tensors import fitted
from presk.passes.presk_to_core.values import Value, argument_like, mapped, tensors, with_tensors
from presk.support.diagnostics import error

Function = Callable[[Value, Builder], Value]


def gradient(function: Function, point: Value, build: Builder) -> Value:
    body, reals = Block(), list(filter(is_real, tensors(point)))
    inner = mapped(point, lambda value: argument_like(body, value) if is_real(value) else value)
    result = function(inner, Builder(body, build.origin))
    body.add_op(YieldOp(*tensors(result)))
    gradients = iter(build.insert(GradientOp(reals, body, build.origin)).results)
    return mapped(point, lambda value: next(gradients) if is_real(value) else value)


def _pairing(
    values: Iterable[SSAValue], weights: Iterable[SSAValue], entry: Dimensions, build: Builder
) -> SSAValue:
    """The sum of the products of all real elements."""
    totals = []
    for value, weight in zip(values, weights):
        if is_real(value):
            product = build.map("mul", value, fitted(weight, tensor_of(value), entry, build))
            totals.append(build.op(SumOp, [product], f"{labels_of(tensor_of(value))}->"))
    return reduce(lambda a, b: build.map("add", a, b), totals) if totals else build.constant(0)


def vjp(
    function: Function, point: Value, weights: Value, entry: Dimensions, build: Builder
) -> Value:
    def weighted(x: Value, inside: Builder) -> Value:
        return _pairing(tensors(function(x, inside)), tensors(weights), entry, inside)

    return gradient(weighted, point, build)


def jvp(
    function: Function, point: Value, tangent: Value, entry: Dimensions, build: Builder
) -> Value:
    """A `vjp` is linear in its weights, and its own derivative in them is the `jvp`."""
    body, results = Block(), list[Value]()
    outer = Builder(body, build.origin)

    def weighted(x: Value, inside: Builder) -> Value:
        results.append(result := function(x, inside))
        if not all(map(is_real, values := tensors(result))):
            message = "the function under `jvp` must return only reals"
            raise error("E7001", message, build.span)
        return _pairing(values, [argument_like(body, value) for value in values], entry, inside)

    pulled = tensors(gradient(weighted, point, outer))
    body.add_op(YieldOp(_pairing(pulled, tensors(tangent), entry, outer)))
    zeros = [build.constant(0, tensor_of(argument)) for argument in body.args]
    return with_tensors(results[0], build.insert(GradientOp(zeros, body, build.origin)).results)
