"""Hyperparameters: folded where the text fixes them, else left to the host."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from presk.dialects.core.builder import Builder
from presk.dialects.core.types import SCALAR
from presk.passes.presk_to_core.values import Hyperparameter
from presk.support.hyperparameters import compute
from presk.support.signature import Step
from presk.support.spans import Span


class Numbers:
    """Each value that only the host knows enters `block` as a last argument, a real of rank 0."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self.steps: list[Step] = []
        self._numbered: dict[tuple[str, str, tuple[int, ...], str], int] = {}
        self._injected: dict[int, SSAValue] = {}

    def _add(self, step: Step) -> int:
        key = (step.operation, step.kind, step.operands, repr(step.value))
        if key not in self._numbered:
            self._numbered[key] = len(self.steps)
            self.steps.append(step)
        return self._numbered[key]

    def formal(self, name: str, kind: str) -> Hyperparameter:
        return Hyperparameter(kind, step=self._add(Step("formal", kind, value=name)))

    def step_of(self, number: Hyperparameter) -> int:
        if number.step is not None:
            return number.step
        return self._add(Step("literal", number.kind, value=number.value))

    def compute(
        self, operation: str, kind: str, operands: Sequence[Hyperparameter], span: Span | None
    ) -> Hyperparameter:
        known = [operand.value for operand in operands if operand.value is not None]
        value = compute(operation, kind, known, span) if len(known) == len(operands) else None
        # An inf or nan is left to the host, which can then name the operation that made it.
        if value is not None and math.isfinite(value):
            return Hyperparameter(kind, value)
        step = Step(operation, kind, tuple(map(self.step_of, operands)), span=span)
        return Hyperparameter(kind, step=self._add(step))

    def real(self, number: Hyperparameter, build: Builder) -> SSAValue:
        if number.value is not None and math.isfinite(number.value):
            return build.constant(number.value)
        if (step := self.step_of(number)) not in self._injected:
            self._injected[step] = self._block.insert_arg(SCALAR.type, len(self._block.args))
        return self._injected[step]

    @property
    def injections(self) -> tuple[tuple[str, int], ...]:
        def name(step: int) -> str:
            formal = self.steps[step].value
            return formal if isinstance(formal, str) else f"$number{step}"

        return tuple((name(step), step) for step in self._injected)
