"""Derives the cached step: the function of a whole sequence as one of a few new positions."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk.analysis.causality import Time, prove_causal
from presk.dialects.core.structure import functions
from presk.passes.core.cache.step import build_step
from presk.passes.core.liveness import remove_unused


@dataclass(frozen=True)
class DeriveCachePass(ModulePass):
    """Decomposed Core to Core: proves each function causal and replaces it by its step.

    The step takes a table of rows, each one position of the sequence in some slot, and returns
    the results at the rows that `$picks` names, then the new state. If it has a scan, the rows
    of one slot come in the order of their positions. Without `rings`, state keeps every
    position, even under a window. Changes no bit.
    """

    name = "core-derive-cache"
    rings: bool = True

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            remove_unused(function.block)
            time = Time.of(function)
            prove_causal(function, time)
            op.body.block.insert_op_before(step := build_step(function, time, self.rings), function)
            step.attributes.update(function.attributes)
            op.body.block.erase_op(function)
