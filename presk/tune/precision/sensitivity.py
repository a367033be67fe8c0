"""How much the result moves with each value: one reverse sweep gives all of them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.ir import Block, SSAValue

from presk.analysis.formats import is_real
from presk.dialects.core.base import Subscripts, TensorOp
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.reductions import SumOp
from presk.dialects.core.structure import (
    Argument,
    FoldOp,
    FunctionOp,
    GradientOp,
    Interface,
    InterfaceAttr,
    YieldOp,
    only_function,
    stack_of,
    yielded,
)
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import origin_of
from presk.passes.core.differentiate import DifferentiatePass
from presk.passes.core.differentiate.activity import active_values
from presk.support import keys
from presk.support.diagnostics import UsageError
from presk.support.signature import TensorSpec
from presk.tune.precision.subject import Evaluator, Subject
from presk.tune.precision.values import CONSTANTS, is_site, names_of, restacked, set_results

_SEED = "$seed"

Probe = tuple[str, SSAValue]
"""The name of a value, and the variable that is added to it."""


@dataclass(frozen=True)
class Sensitivities:
    norms: Mapping[str, float]
    """‖∂L/∂v‖₁ by site or parameter, over all calls. One that the sweep does not reach has none."""
    gradients: Mapping[str, list[np.ndarray]]
    """If asked for, ∂L/∂w of each parameter, for each L."""


def require_real_tensor(subject: Subject) -> TensorSpec:
    result = subject.signature.result
    if not isinstance(result, TensorSpec) or result.kind != "real":
        raise UsageError(f"the result of `{subject.signature.entry}` is not a real tensor")
    return result


def sensitivities(subject: Subject, bits: int | None, keep: bool = False) -> Sensitivities:
    """L is the mean of the result. Since that is constant for a softmax or a norm, a tensor is
    swept once more under random signs, and the larger sensitivity counts."""
    shape = require_real_tensor(subject).shape(subject.dims)
    module = subject.compilation.core.clone()
    names = _take_gradients(only_function(module))
    if not names:
        return Sensitivities({}, {})
    DifferentiatePass(subject.compilation.options.remat).apply(Context(), module)
    evaluate, count = Evaluator(subject, module, bits), math.prod(shape)
    seeds = [np.ones(shape)]
    if count > 1:
        seeds.append(np.where(keys.uniforms(keys.key(0), count) < 0.5, -1.0, 1.0).reshape(shape))
    norms, gradients = dict.fromkeys(names, 0.0), defaultdict[str, list[np.ndarray]](list)
    for seed in seeds:
        totals = dict.fromkeys(names, 0.0)
        for name, found in zip(names, evaluate(subject.values | {_SEED: seed / max(count, 1)})):
            with np.errstate(all="ignore"):
                totals[name] += float(np.abs(found.nearest).sum())
                if keep and not is_site(name):
                    gradients[name].append(found.nearest.astype(np.float32))
        norms = {n: math.inf if math.isnan(t) else max(norms[n], t) for n, t in totals.items()}
    return Sensitivities(norms, gradients)


def _take_gradients(function: FunctionOp) -> list[str]:
    """Makes the function return the cotangent of each value, and returns their names.

    A zero is added to every value, and the body becomes that of a gradient at those zeros.
    """
    block, body, origin = function.block, Block(), origin_of(function)
    names, interface = names_of(function), function.interface.data
    parameters = [v for v, a in function.arguments.items() if a.role == "parameter" and is_real(v)]
    for op in list(block.ops):
        body.add_op(block.detach_op(op))
    probes: list[Probe] = []
    for value in parameters:
        probes.append((names[value], body.insert_arg(value.type, len(body.args))))
        value.replace_all_uses_with(probes[-1][1])
    probes += _probe(body, names)

    (result,) = yielded(body)
    seed = block.insert_arg(result.type, len(block.args))
    arguments = (*interface.arguments, Argument(_SEED))
    function.interface = InterfaceAttr(Interface(arguments, interface.dims))
    inner, everything = Builder(body, origin, body.last_op), labels_of(tensor_of(result))
    weighted = inner.map("mul", result, seed)
    set_results(body, [inner.op(SumOp, [weighted], Subscripts((everything,), ""))])

    build, reached = Builder(block, origin), active_values(body)
    zeros = [build.constant(0, tensor_of(probe)) for _, probe in probes[len(parameters) :]]
    gradient = build.insert(GradientOp([*parameters, *zeros], body, origin))
    kept = [n for n, (_, probe) in enumerate(probes) if probe in reached]
    block.add_op(YieldOp(*(gradient.results[n] for n in kept)))
    return [probes[n][0] for n in kept]


def _probe(block: Block, names: Mapping[SSAValue, str]) -> list[Probe]:
    """Each probe is a new argument of `block`."""
    probes: list[Probe] = []
    for op in list(block.ops):
        if isinstance(op, FoldOp) and (count := op.count.data):
            stacks = [
                (name, block.insert_arg(stack_of(tensor_of(probe), count).type, len(block.args)))
                for name, probe in _probe(op.block, names)
            ]
            restacked(op, layers=[stack for _, stack in stacks])
            probes += stacks
        elif isinstance(op, TensorOp) and not isinstance(op, CONSTANTS):
            if not is_site(name := names.get(op.result, "")):
                continue
            uses, probe = list(op.result.uses), block.insert_arg(op.result.type, len(block.args))
            probed = Builder(block, origin_of(op), op.next_op).map("add", op.result, probe)
            for use in uses:
                use.operation.operands[use.index] = probed
            probes.append((name, probe))
    return probes
