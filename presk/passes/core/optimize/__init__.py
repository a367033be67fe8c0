"""`--opt`: rewrites a function into a cheaper one that is equal over ℝ."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk.dialects.core.structure import GradientOp, functions
from presk.dialects.syntax import TextAttr
from presk.passes.core.optimize.algebra import Algebra
from presk.passes.core.optimize.chains import regroup_chains
from presk.passes.core.optimize.costs import USUAL_BALANCE
from presk.passes.core.optimize.rules import RULES
from presk.passes.core.simplify import SimplifyPass
from presk.passes.core.support import CarrySupportPass
from presk.support.diagnostics import UsageError

SUMMARY = "core.optimized"
"""The module's attribute that says what the pass did."""


@dataclass(frozen=True)
class OptimizePass(ModulePass):
    """Core to Core: regroups chains of contractions, then applies the table of rules in an e-graph.

    Exact over ℝ; may change bits. A sum with a support stays as it is, so causality does too.
    """

    name = "core-optimize"
    balance: int | float = USUAL_BALANCE
    """The machine's operations per byte of traffic."""
    contractions: bool = True
    """False leaves each contraction its factors, as quantized weights need."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if any(isinstance(inner, GradientOp) for inner in op.walk()):
            raise UsageError("core-optimize comes after core-differentiate")
        for preparation in (CarrySupportPass(), SimplifyPass()):
            preparation.apply(ctx, op)
        rules = [rule for rule in RULES if self.contractions or "dot" not in rule.left]
        owners = [inner for each in functions(op) for inner in each.walk() if inner.regions]
        before, after, chains, limits = 0.0, 0.0, 0, set[str]()
        for block in (region.block for owner in reversed(owners) for region in owner.regions):
            regrouped = regroup_chains(block, self.balance) if self.contractions else []
            old, new, limit = Algebra(block).rewrite(rules)
            before += old + sum(then - now for then, now in regrouped)
            after, chains = after + new, chains + len(regrouped)
            limits.update([limit] if limit else [])
        SimplifyPass().apply(ctx, op)
        text = f"{chains} chain{'s' * (chains != 1)} regrouped"
        text += f", estimated work {before:.3g} to {after:.3g}"
        if limits:
            text += f"; the search stopped at its limit of {' and '.join(sorted(limits))}"
        op.attributes[SUMMARY] = TextAttr(text)
