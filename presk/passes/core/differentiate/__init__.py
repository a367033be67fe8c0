"""Reverse-mode derivatives."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from presk.dialects.core.builder import Builder
from presk.dialects.core.structure import GradientOp, yielded
from presk.passes.core.differentiate.activity import active_values
from presk.passes.core.differentiate.sweep import Sweep
from presk.passes.core.rewriting import replace
from presk.passes.core.support import CarrySupportPass
from presk.support.diagnostics import UsageError

POLICIES = ("store", "recompute")


def _expand(gradient: GradientOp, recompute: bool) -> None:
    """The body runs in the op's place, and its sweep follows."""
    block, build = gradient.block, Builder.replacing(gradient)
    (loss,) = yielded(block)
    sweep = Sweep(build, active_values(block), recompute)
    forward = list(block.ops)[:-1]
    for op in forward:
        build.insert(block.detach_op(op))
    sweep.add(loss, build.constant(1))
    sweep.run(forward)
    gradients = [sweep.take(argument) for argument in block.args]
    for argument, value in zip(block.args, gradient.point):
        argument.replace_all_uses_with(value)
    replace(gradient, [*gradients, *yielded(block)[: gradient.valued]])


def _is_nested(op: Operation) -> bool:
    parent = op.parent_op()
    return parent is not None and (isinstance(parent, GradientOp) or _is_nested(parent))


@dataclass(frozen=True)
class DifferentiatePass(ModulePass):
    """Core to Core: each `core.gradient` becomes its body and then the adjoints, last op first.

    The sweep of a fold is a fold the other way. With `remat=store` the first fold stacks what
    the second reads; with `recompute` only its carried values, and each layer runs again. The
    two give the same bits.
    """

    name = "core-differentiate"
    remat: str = "store"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.remat not in POLICIES:
            raise UsageError(f"remat must be {' or '.join(POLICIES)}, not `{self.remat}`")
        gradients = [inner for inner in op.walk(region_first=True) if isinstance(inner, GradientOp)]
        if gradients:
            # Adjoints keep the supports of their ops, so what is masked stays out of them too.
            CarrySupportPass().apply(ctx, op)
        for gradient in gradients:
            # An inner sweep's form decides in which order an outer one adds, so it has only one.
            _expand(gradient, self.remat == "recompute" and not _is_nested(gradient))
