"""AdamW and its schedule, over the reals, as the entries of an `optimizer` block."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import reduce
from itertools import repeat
from typing import Any

from xdsl.ir import Block, SSAValue

from presk.dialects.core.base import Subscripts
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.reductions import SumOp
from presk.dialects.core.types import tensor_of
from presk.numerics.scalars import SCALARS
from presk.passes.presk_to_core.values import Value, mapped, tensors, with_tensors
from presk.support.spans import Origin

Operand = SSAValue | Fraction | float
Leaf = tuple[Any, ...]
"""A weight, its two moments, its gradient, and whether it decays."""
_CLIPPING_GUARD = 1e-6
_LARGE = 1 << 14


def _is_large(x: SSAValue) -> bool:
    lengths = tensor_of(x).lengths
    return len(lengths) > 1 and math.prod(length.constant or _LARGE for length in lengths) > _LARGE


class AdamW:
    """Appends to `block`. Sites are numbered in the order in which the ops are made."""

    def __init__(
        self, fields: Mapping[str, Any], origin: Origin | None, entry: str, block: Block
    ) -> None:
        self._fields, self._origin = fields, origin
        self._entry, self._block, self._sites = entry, block, 0

    def _builder(self) -> Builder:
        self._sites += 1
        site = f"{self._entry}/%{self._sites - 1}"
        return Builder(self._block, self._origin and Origin(site, self._origin.span))

    def _real(self, x: Operand) -> SSAValue:
        return x if isinstance(x, SSAValue) else self._builder().constant(x)

    def __getattr__(self, function: str) -> Callable[..., SSAValue]:
        """`self.mul(x, 2)` and the like: the rows of the scalar table."""
        if function not in SCALARS:
            raise AttributeError(function)
        return lambda *operands: self._map(function, operands)

    def _map(self, function: str, operands: Sequence[Operand]) -> SSAValue:
        values = [self._real(operand) for operand in operands]
        return self._builder().map(function, *values)

    def init(self, weights: Value) -> Value:
        zeros = mapped(weights, lambda leaf: self._builder().constant(0, tensor_of(leaf)))
        return zeros, zeros

    def lr(self, t: SSAValue, total: SSAValue) -> SSAValue:
        rate, schedule, warmup = (self._fields[name] for name in ("lr", "schedule", "warmup"))
        if schedule == "constant":
            return self._real(rate)
        progress = self.div(self.sub(t, warmup), self.max(self.sub(total, warmup), 1))
        progress = self.min(1, self.max(0, progress))
        if schedule == "linear":
            decay = self.sub(1, progress)
        else:
            decay = self.mul(self.add(1, self.cos(self.mul(self._pi(), progress))), 0.5)
        return self.mul(
            rate, self.mul(self.min(1, self.div(t, warmup)), decay) if warmup else decay
        )

    def _pi(self) -> SSAValue:
        """No rational constant is π, but erf's slope at 0 is 2/√π."""
        slope = self.erf_slope(0)
        return self.div(4, self.mul(slope, slope))

    def step(
        self, weights: Value, state: Any, gradient: Value, t: SSAValue, total: SSAValue
    ) -> Value:
        rate, gradients = self.lr(t, total), tensors(gradient)
        if "grad_clip" in self._fields and gradients:
            gradients = self.clipped(gradients, self.norm(gradients))
        leaves = zip(tensors(weights), *map(tensors, state), gradients, repeat(True))
        following, *moments = (with_tensors(weights, x) for x in self.updated(leaves, t, rate))
        return following, tuple(moments)

    def updated(
        self, leaves: Iterable[Leaf], t: SSAValue, rate: SSAValue, only_if: SSAValue | None = None
    ) -> list[list[SSAValue]]:
        """The weights and both moments. They stay as they are unless the mask `only_if` holds."""

        def kept(new: SSAValue, old: SSAValue) -> SSAValue:
            return new if only_if is None else self.where(only_if, new, old)

        betas = [Fraction(beta) for beta in self._fields["betas"]]
        corrections = [self._correction(beta, t, only_if is not None) for beta in betas]
        updated: list[list[SSAValue]] = [[], [], []]
        for weight, m, v, g, decays in leaves:
            m = kept(self.add(self.mul(m, betas[0]), self.mul(g, 1 - betas[0])), m)
            v = kept(self.add(self.mul(v, betas[1]), self.mul(self.mul(g, g), 1 - betas[1])), v)
            size = self.add(self.sqrt(self.div(v, corrections[1])), self._fields["eps"])
            change = self.div(self.div(m, corrections[0]), size)
            if decays:
                change = self.add(change, self.mul(weight, self._fields["weight_decay"]))
            weight = kept(self.sub(weight, self.mul(change, rate)), weight)
            for made, leaf in zip(updated, (weight, m, v)):
                made.append(leaf)
        return updated

    def _correction(self, beta: Fraction, t: SSAValue, from_gap: bool) -> SSAValue:
        """1 − βᵗ. A narrow format rounds the constant 0.999 to 1, but keeps its gap from 1."""
        if not beta:
            return self._real(1)
        base = self.sub(1, 1 - beta) if from_gap else beta
        return self.sub(1, self.exp(self.mul(t, self.log(base))))

    def norm(self, gradients: Sequence[SSAValue], by_rows: bool = False) -> SSAValue:
        """Threads can share the sums of rows."""
        squares = [self.mul(g, g) for g in gradients]
        if by_rows:
            squares = [self._sum(x, tensor_of(x).rank - 1) if _is_large(x) else x for x in squares]
        return self.sqrt(reduce(self.add, [self._sum(x) for x in squares]) if squares else 0)

    def _sum(self, x: SSAValue, kept: int = 0) -> SSAValue:
        labels = labels_of(tensor_of(x))
        return self._builder().op(SumOp, [x], Subscripts((labels,), labels[:kept]))

    def clipped(self, gradients: Sequence[SSAValue], norm: SSAValue) -> list[SSAValue]:
        if "grad_clip" not in self._fields:
            return list(gradients)
        scale = self.min(1, self.div(self._fields["grad_clip"], self.add(norm, _CLIPPING_GUARD)))
        return [self.mul(g, scale) for g in gradients]

    def is_finite(self, x: SSAValue) -> SSAValue:
        return self.eq(self.sub(x, x), 0)
