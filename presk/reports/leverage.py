"""How far noise in each value moves the result, for all values by one reverse sweep.

If each element v gets independent noise of the size εv, the result's squared error is ε² Σ (g v)²,
where g is v's cotangent under random signs. That sum is the value's *leverage*. It is added up
where the cotangent arises, so the sweep keeps no tensor for it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue, Use
from xdsl.irdl import irdl_op_definition

from presk.analysis.formats import is_real
from presk.dialects.core.base import Subscripts, TensorOp, Typing
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.structure import (
    Argument,
    FunctionOp,
    InterfaceAttr,
    only_function,
    yielded,
)
from presk.dialects.core.terms import Pullback, Term
from presk.dialects.core.types import SCALAR, tensor_of
from presk.dialects.syntax import origin_of
from presk.passes.core import rewriting
from presk.passes.core.differentiate.activity import active_values
from presk.passes.core.differentiate.sweep import Sweep
from presk.passes.core.liveness import remove_unused
from presk.passes.core.rewrite import add_argument
from presk.reports.calls import is_adjoint, is_update, source_of
from presk.reports.trace import mark_of
from presk.tune.precision.values import executed, set_results
from presk.tune.probe import SIGNS, softmax_noise


@irdl_op_definition
class _TapOp(TensorOp):
    """Its first operand. The cotangent of the second, a scalar, is the first's leverage."""

    name = "report.tap"
    TYPING: ClassVar = Typing(("real", "real"), "real")

    def adjoint(self, back: Pullback, operand: int) -> Term:
        if not operand:
            return back.ct
        moved = back.ct * back.operands[0]
        return moved * moved


@dataclass(frozen=True)
class Tap:
    """The value that the element `mark` makes; or one read by it of a `parameter`."""

    mark: str
    parameter: str = ""


def keep_gradient(module: ModuleOp) -> None:
    """Cuts a training step short: its results become what the sweep hands the optimizer."""
    function = only_function(module)
    updates = (op for op in function.block.ops if is_update(origin_of(op)))
    read = dict.fromkeys(value for op in updates for value in op.operands)
    made = [x for x in read if isinstance(x.owner, Operation) and is_adjoint(origin_of(x.owner))]
    set_results(function.block, made)
    _drop_unused(function)


def _drop_unused(function: FunctionOp) -> None:
    remove_unused(function.block)
    arguments = function.arguments
    kept = tuple(argument for value, argument in arguments.items() if value.first_use)
    function.interface = InterfaceAttr(replace(function.interface.data, arguments=kept))
    for value in [value for value in function.block.args if not value.first_use]:
        function.block.erase_arg(value)


def make_leverages(
    module: ModuleOp, noises: Mapping[Operation | str, float], logits: bool
) -> list[tuple[Tap, float]]:
    """Taps the ops and the parameters that have a noise, and returns the taps with theirs.

    The function comes to return the leverage of each, on its squared error or on twice its KL. For
    each real result n it gains an argument of random ±1, `SIGNS` followed by n.
    """
    function = only_function(module)
    block, arguments = function.block, function.arguments
    taps, scalars = list[tuple[Tap, float]](), list[SSAValue]()

    def tap(value: SSAValue, uses: Sequence[Use], at: Builder) -> None:
        scalars.append(add_argument(function, Argument(f"$tap{len(scalars)}"), SCALAR))
        labels = labels_of(tensor_of(value))
        subscripts = Subscripts((labels, ""), labels)
        tapped = at.op(_TapOp, [value, scalars[-1]], subscripts, tensor_of(value))
        for use in uses:
            use.operation.operands[use.index] = tapped

    for op, _ in list(executed(block, None)):
        assert op.parent is not None
        for n, value in enumerate(op.operands):
            if (argument := arguments.get(source_of(value))) and argument.name in noises:
                taps.append((Tap(mark_of(op), argument.name), noises[argument.name]))
                tap(value, [Use(op, n)], Builder.replacing(op))
        if op in noises:
            taps.append((Tap(mark_of(op)), noises[op]))
            tap(op.result, list(op.result.uses), Builder(op.parent, origin_of(op), op.next_op))

    forward, build = list(block.ops)[:-1], Builder(block, origin_of(function), block.last_op)
    sweep = Sweep(build, active_values(block, scalars), recompute=False)
    for n, result in enumerate(filter(is_real, yielded(block))):
        signs = add_argument(function, Argument(f"{SIGNS}{n}"), tensor_of(result))
        sweep.add(result, softmax_noise(build, result, signs) if logits else signs)
    sweep.run(forward)
    set_results(block, list(map(sweep.take, scalars)))
    for op in [op for op in block.walk() if isinstance(op, _TapOp)]:
        rewriting.replace(op, op.operands[:1])
    _drop_unused(function)
    return taps
