"""Regroups a sum of products of several tensors into its cheapest sequence of contractions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from xdsl.ir import Block, Operation, SSAValue

from presk.dialects.core.base import LABELS, Subscripts, TensorOp
from presk.dialects.core.builder import Builder
from presk.dialects.core.elementwise import MapOp
from presk.dialects.core.reductions import ContractOp, SumOp
from presk.dialects.core.types import Axis, tensor_of
from presk.dialects.core.views import BroadcastOp
from presk.passes.core.optimize import costs
from presk.passes.core.rewriting import note_rule, replace

MAX_FACTORS = 10
"""The search takes 3ⁿ steps. A longer chain is regrouped piece by piece."""
REGROUP = "regroup a chain"
_WORTHWHILE = 0.75
_NEGLIGIBLE = 1e6
"""Operations that a regrouping may add at the shortest run-time lengths."""

Labels = tuple[int, ...]
Step = tuple[tuple[Labels, ...], Labels]
"""The labels of one op's operands and result."""


@dataclass(frozen=True)
class _Factor:
    value: SSAValue
    labels: Labels


def _is_product(op: object) -> bool:
    """Whether it is linear in each tensor that it reads, and invents no axis."""
    if not isinstance(op, TensorOp) or op.tensor.kind != "real" or op.labels.produced:
        return False
    if isinstance(op, MapOp):
        by_scalar = op.function.data == "div" and not op.labels.operands[1]
        return by_scalar or op.function.data in ("mul", "neg")
    return isinstance(op, BroadcastOp) or (isinstance(op, SumOp | ContractOp) and not op.support)


def _union(groups: Iterable[Labels]) -> Labels:
    return tuple(dict.fromkeys(label for labels in groups for label in labels))


class _Chain:
    """The op `root` with the products under it that nothing else reads."""

    def __init__(self, root: TensorOp, balance: float) -> None:
        self._root, self._balance = root, balance
        self.ops, self._factors = list[TensorOp](), list[_Factor]()
        self._scalings: list[tuple[MapOp, list[SSAValue]]] = []
        self._axes: list[Axis] = list(root.tensor.axes)
        self._result: Labels = tuple(range(root.tensor.rank))
        self._written: list[Step] = []
        pending = [_Factor(root.result, self._result)]
        while pending:
            factor = pending.pop(0)
            op, has_room = factor.value.owner, len(self._factors) + len(pending) < MAX_FACTORS - 1
            is_own = op is root or (factor.value.has_one_use() and op.parent is root.parent)
            if isinstance(op, TensorOp) and is_own and has_room and _is_product(op):
                pending[:0] = self._opened(op, factor.labels)
            else:
                self._factors.append(factor)

    def _opened(self, op: TensorOp, result: Labels) -> list[_Factor]:
        self.ops.append(op)
        names, operands = dict(zip(op.labels.result, result)), list[_Factor]()
        for value, labels in zip(op.operands, op.labels.operands):
            for label, axis in zip(labels, tensor_of(value).axes):
                if names.setdefault(label, len(self._axes)) == len(self._axes):
                    self._axes.append(axis)
            operands.append(_Factor(value, tuple(names[label] for label in labels)))
        if isinstance(op, MapOp) and (len(operands) == 1 or not all(x.labels for x in operands)):
            scaled = operands.pop(op.function.data == "mul" and not operands[0].labels)
            self._scalings.append((op, [x.value for x in operands]))
            return [scaled]
        if not isinstance(op, BroadcastOp):
            self._written.append((tuple(x.labels for x in operands), result))
        return operands

    def _cost(
        self, steps: Iterable[Step], unknown: int = costs.USUAL_LENGTH
    ) -> tuple[float, float]:
        """The arithmetic alone, and with the traffic."""
        lengths = [costs.elements([axis.length], unknown) for axis in self._axes]
        work = moved = 0
        for operands, result in steps:
            each_term = len(operands) - 1 + (set(_union(operands)) != set(result))
            work += each_term * math.prod(lengths[x] for x in _union(operands))
            moved += sum(math.prod(lengths[x] for x in set(each)) for each in (*operands, result))
        return work, work + self._balance * costs.ELEMENT_BYTES * moved

    def _cheapest(self) -> dict[int, tuple[int, int]]:
        """For each set of factors, as bits, the two sets that it is best made from."""
        lengths = [costs.elements([axis.length]) for axis in self._axes]
        moving = self._balance * costs.ELEMENT_BYTES

        @cache
        def size(labels: frozenset[int]) -> int:
            return math.prod(lengths[x] for x in labels)

        count = 1 << len(self._factors)
        kept = [frozenset(self._kept(some)) for some in range(count)]
        best, parts = [0.0] * count, dict[int, tuple[int, int]]()
        for some in (some for some in range(count) if some & (some - 1)):
            best[some], lowest, left = math.inf, some & -some, some
            while left := (left - 1) & some:
                if left & lowest:
                    one, other = kept[left], kept[right := some ^ left]
                    cost = 2 * size(one | other) + moving * (size(one) + size(other))
                    cost += best[left] + best[right] + moving * size(kept[some])
                    if cost < best[some]:
                        best[some], parts[some] = cost, (left, right)
        return parts

    def _kept(self, some: int) -> Labels:
        """The labels of these factors that the result or another factor has."""
        inside, outside = list[Labels](), {*self._result}
        for number, factor in enumerate(self._factors):
            if some >> number & 1:
                inside.append(factor.labels)
            else:
                outside.update(factor.labels)
        return tuple(label for label in _union(inside) if label in outside)

    def _steps(self, some: int, parts: dict[int, tuple[int, int]]) -> list[tuple[int, Step]]:
        """In the order of a stack machine. A step without operands pushes its factor."""
        whole = some == (1 << len(self._factors)) - 1
        result = self._result if whole else self._kept(some)
        if some in parts:
            operands = [self._steps(part, parts) for part in parts[some]]
            step = tuple(steps[-1][1][1] for steps in operands), result
            return [*itertools.chain(*operands), (some, step)]
        labels = self._factors[some.bit_length() - 1].labels
        summed = [(some, ((labels,), result))] if set(labels) != set(result) else []
        return [(some, ((), labels)), *summed]

    def regroup(self) -> tuple[float, float] | None:
        """Rewrites the chain if that pays, and then returns the arithmetic before and after."""
        has_contraction = any(isinstance(op, ContractOp) for op in self.ops)
        if not has_contraction or len(self._written) < 2 or len(self._axes) > len(LABELS):
            return None
        steps = self._steps((1 << len(self._factors)) - 1, self._cheapest())
        new = [step for _, step in steps if step[0]]
        before, after = self._cost(self._written), self._cost(new)
        if any(now > _WORTHWHILE * then for then, now in zip(before, after)):
            return None
        # A product of weights alone would be made again for each token.
        if self._cost(new, 1)[0] > self._cost(self._written, 1)[0] + _NEGLIGIBLE:
            return None
        self._emit(steps)
        return before[0], after[0]

    def _emit(self, steps: list[tuple[int, Step]]) -> None:
        build, stack = Builder.replacing(self._root), list[SSAValue]()
        contractions = [op for op in reversed(self.ops) if isinstance(op, ContractOp)]
        count = sum(len(operands) == 2 for _, (operands, _) in steps)
        for some, (operands, result) in steps:
            if not operands:
                stack.append(self._factors[some.bit_length() - 1].value)
                continue
            inputs = [stack.pop() for _ in operands][::-1]
            subscripts = Subscripts(tuple(map(_spelled, operands)), _spelled(result))
            # The last products take the places in the source of the last that were written.
            count -= len(operands) == 2
            source = contractions[-1 - count] if count < len(contractions) else self._root
            at = build.at(Builder.replacing(source).origin).by(REGROUP)
            if subscripts.consumed:
                stack.append(at.op(ContractOp if len(inputs) == 2 else SumOp, inputs, subscripts))
            else:
                stack.append(at.map("mul", *inputs, subscripts=subscripts))
        for op, scalars in self._scalings:
            at = build.at(Builder.replacing(op).origin)
            stack.append(at.map(op.function.data, stack.pop(), *scalars))
        for op in self.ops:
            note_rule(op, REGROUP)
        replace(self._root, stack)
        for op in self.ops[1:]:
            build.block.erase_op(op)


def _spelled(labels: Labels) -> str:
    return "".join(LABELS[label] for label in labels)


def regroup_chains(block: Block, balance: float) -> list[tuple[float, float]]:
    """Returns the arithmetic of each chain that it changed, before and after."""
    changed, seen = list[tuple[float, float]](), set[Operation]()
    for op in reversed(list(block.ops)):
        if op not in seen and isinstance(op, SumOp | ContractOp) and _is_product(op):
            chain = _Chain(op, balance)
            if saved := chain.regroup():
                changed.append(saved)
                seen.update(chain.ops)
    return changed
