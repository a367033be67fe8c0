"""One function in one format, with random operands: what the kit compiles and runs."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from presk.chips.registry import find_chip
from presk.conformance.judge import Reference
from presk.dialects.core.structure import only_function
from presk.driver.compilation import Compilation
from presk.numerics.conversions import rounded
from presk.numerics.formats import parse_format
from presk.numerics.realization import plain_record
from presk.runtime.weights import Weights
from presk.support.seeded import Values, draw_inputs
from presk.support.signature import TensorSpec

PRIMITIVES = Path(__file__).with_name("primitives.psk")
PREFIX = "check_"
SIZES = ({"R": 1, "N": 3, "K": 2}, {"R": 7, "N": 19, "K": 131})
"""Less than one vector; then whole and partial vectors, register tiles and chains."""
LARGE = {"R": 301, "N": 531, "K": 131}
"""Too much for an interpreter, and enough to be divided among threads."""

_INT4 = "int4_weights"


@dataclass(frozen=True)
class Case:
    name: str
    function: Compilation
    format: str
    seed: int
    sizes: Sequence[Mapping[str, int]]
    is_primitive: bool

    @cached_property
    def calls(self) -> list[Call]:
        return [Call(self, dims) for dims in self.sizes]

    @cached_property
    def compilation(self) -> Compilation:
        realize, function = self.format, self.function
        if self.is_primitive and self.name == _INT4:
            realize = json.dumps(plain_record(realize) | {"quant": {"w": {"bits": 4, "over": -2}}})
            function = function.with_options(training=False)
        weights = self.calls[0].weights.formats(realize)
        return function.with_options(realize=realize, weights=weights)


class Call:
    """The format holds each operand exactly, so that the reference starts from the same numbers."""

    def __init__(self, case: Case, dims: Mapping[str, int]) -> None:
        self._case, self.dims, signature = case, dims, case.function.signature
        signature.check_dims(dims)
        self._random = np.random.default_rng(case.seed)
        values = draw_inputs(signature, case.seed, dims)
        values |= {name: np.float64(x) for name, x in signature.injected(values).items()}
        self.arguments: Values = {
            spec.name: self._operand(spec, values[spec.name]) for spec in signature.arguments
        }
        parameters = (spec for spec in signature.arguments if spec.initializer)
        fixed = (spec.name for spec in parameters if not any(n.terms for _, n in spec.axes))
        self.weights = Weights({name: self.arguments[name] for name in fixed})

    def _operand(self, spec: TensorSpec, drawn: np.ndarray) -> np.ndarray:
        if spec.kind == "mask":  # each row and column keeps something
            return (self._random.random(drawn.shape) < 0.6) | (np.indices(drawn.shape) == 0).any(0)
        if spec.kind != "real":
            return drawn
        format, special = self._case.format, self._case.is_primitive and self._case.name
        if spec.initializer and spec.initializer.kind in ("zeros", "ones"):
            # A head of zeros would hide everything before it.
            drawn = drawn + self._random.normal(0, 0.25, drawn.shape)
        if spec.initializer and special == "bf16_weights":
            format = "bf16"
        if spec.initializer and special == _INT4:
            codes = self._random.integers(-7, 8, drawn.shape)
            codes[0] = 7
            drawn = np.ldexp(codes, self._random.integers(-7, -3, drawn.shape[-1]))
        return np.asarray(rounded(np.asarray(drawn, np.float64), parse_format(format)))

    @cached_property
    def reference(self) -> Reference:
        function = self._case.function
        contract = find_chip(function.options.chip).numerics()
        # An inserted pass is on trial too.
        core = function.with_options(inserted=()).core
        return Reference(only_function(core), self.arguments, self.dims, contract)
