"""The judge of the conformance kit, as assertions for the tests and the fuzzer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from presk.conformance import judge
from presk.dialects.core.structure import FunctionOp
from presk.numerics.cpus import CPUS
from presk.runtime.cpu import missing_features

BANDS = ("f32", "f64")
"""The realizations that are judged on any program."""


def runnable_cpus() -> list[str]:
    return [name for name, cpu in CPUS.items() if not missing_features(cpu)]


class Reference(judge.Reference):
    """Raises `UnjudgeableError` at once, not when an element is outside its band."""

    def __init__(
        self, function: FunctionOp, arguments: Mapping[str, Any], dims: Mapping[str, int]
    ) -> None:
        super().__init__(function, arguments, dims)
        self.radii("f32")

    def check(self, results: Sequence[np.ndarray], realize: str) -> None:
        fault = self.judge(results, realize).fault
        assert fault is None, f"{realize}: {fault}"


def check_same_bits(runs: Mapping[str, Sequence[np.ndarray]]) -> None:
    difference = judge.first_difference(runs)
    assert difference is None, difference
