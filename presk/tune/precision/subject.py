"""One entry with its arguments: the reference's values, and a realization's gap to them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from presk.dialects.core.defined import check_defined
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import FunctionOp, only_function
from presk.driver.compilation import Compilation
from presk.driver.executors import load, make_artifact
from presk.driver.options import Options
from presk.driver.parameters import packed_for_one_run
from presk.driver.pipelines import stage_passes
from presk.io.dataset import BATCH, Dataset
from presk.models import resolve
from presk.models.supplied import supply
from presk.numerics.realization import parse_realization
from presk.runtime.executable import CheckFailed, Executable
from presk.support.diagnostics import PreskError, UsageError
from presk.support.seeded import Values, draw_inputs
from presk.support.shapes import has_prefix, open_prefix, prefix_rank
from presk.support.signature import leaves
from presk.tune.precision.inputs import Inputs
from presk.tune.precision.values import executed, size, terms_of

INTERPRETED_OPERATIONS = 100_000
"""Up to here the interpreter is about as quick as compiling."""
COMPILED_BITS = 53


@dataclass(frozen=True)
class Real:
    """A tensor as the nearest doubles, and what is left over if it was computed more precisely."""

    nearest: np.ndarray
    rest: np.ndarray | None = None


@dataclass(frozen=True)
class Gap:
    size: float
    failure: str = ""
    """Why it is infinite."""


class Subject:
    """The reference is the interpreter at `bits`. Without them it is the interpreter at
    `usual_bits` if the entry is small, and else compiled `f64`."""

    def __init__(
        self,
        program: str,
        inputs: Inputs,
        remat: str = "store",
        bits: int | None = None,
        usual_bits: int = 128,
    ) -> None:
        self.program, self.inputs = program, inputs
        self._target = target = resolve(program, inputs.weights, inputs.consts)
        if (entry := inputs.entry or target.entry) is None:
            raise UsageError("--entry is required")
        rank = None if inputs.data is None else 1
        options = Options(entry, inputs.dims, rank, target.consts, remat=remat, realize="f64")
        self.compilation = Compilation(target.path, options)
        self.dims: dict[str, int] = {}
        self._data: Values = {}
        if inputs.data is not None:
            self._read_data(Dataset(inputs.data, inputs.start, inputs.samples))
        self.signature = self.compilation.signature
        if self.signature.kind == "initializer":
            raise UsageError(f"`{entry}` only draws numbers, and rounds none")
        before = set(self.dims)
        supplied = supply(self._target, self.signature, self.dims, self._data)
        self._weights, self.dims = supplied.arrays(), supplied.dims
        self.fixed_by_weights = {name: n for name, n in self.dims.items() if name not in before}
        self.signature.check_dims(self.dims)
        self.function: FunctionOp = only_function(self.compilation.core)
        check_defined(self.function, self.dims)
        self.bits = bits or (usual_bits if self._operations() <= INTERPRETED_OPERATIONS else None)
        """None for compiled `f64`."""

    def _read_data(self, data: Dataset) -> None:
        signature = self.compilation.signature
        if open_prefix(signature) and (rank := prefix_rank(signature, data.ranks(signature))) != 1:
            self.compilation = self.compilation.with_options(prefix_rank=rank)
        self._data, self.dims = data.read(self.compilation.signature, {})

    def _operations(self) -> int:
        return sum(
            times * size(op.result, self.dims) * terms_of(op, self.dims)
            if isinstance(op, ContractOp)
            else times * max(size(value, self.dims) for value in (op.result, *op.operands))
            for op, times in executed(self.function.block, self.dims)
        )

    @cached_property
    def values(self) -> Values:
        """The arguments of the Core function, by name."""
        given = self._data | self._weights
        values = given | draw_inputs(self.signature, self.inputs.seed, self.dims, given)
        injected = self.signature.injected(values).items()
        return values | {name: np.asarray(number, np.float64) for name, number in injected}

    @cached_property
    def _batch(self) -> tuple[int, dict[str, int]]:
        """The number of samples, and the dimensions at which there is one."""
        for spec in (spec for spec in self.signature.arguments if spec.name in self._data):
            for n, (name, length) in enumerate(spec.axes):
                if name == BATCH or (n == 0 and has_prefix(spec, self.signature)):
                    single = self.dims | dict.fromkeys(length.variables, 1)
                    return int(length.evaluate(self.dims)), single
        return 1, self.dims

    @property
    def samples(self) -> int:
        return self._batch[0]

    def per_sample(self, value: SSAValue) -> int:
        samples, dims = self._batch
        return size(value, dims, BATCH if samples > 1 else "")

    @property
    def reference_name(self) -> str:
        return f"the reference at {self.bits} bits" if self.bits else "compiled f64"

    @cached_property
    def _unchanged(self) -> Evaluator:
        return Evaluator(self, self.compilation.core.clone(), self.bits)

    @cached_property
    def _real_results(self) -> list[int]:
        specs = leaves(self.signature.result)
        if not (found := [n for n, spec in enumerate(specs) if spec.kind == "real"]):
            raise UsageError(f"the result of `{self.signature.entry}` holds no real number")
        return found

    def reference_on(self, values: Values) -> list[Real]:
        """The real tensors of the result."""
        results = self._unchanged(values)
        return [results[n] for n in self._real_results]

    @cached_property
    def reference(self) -> list[Real]:
        return self.reference_on(self.values)

    @property
    def largest(self) -> float:
        return max(largest(result.nearest) for result in self.reference)

    def realized(self, realize: str, backend: str | None = None) -> Executable:
        """Without a `backend`: machine code, unless only the interpreter of Kernel can run it."""
        if backend is None:
            try:
                return self.realized(realize, "native")
            except PreskError as refusal:
                if [each.code for each in refusal.diagnostics] != ["E7005"]:
                    raise
        if backend == "native":
            parse_realization(realize).require_native()
        compilation = self.compilation.with_options(realize=realize, backend=backend or "kernel")
        return load(compilation.artifact)

    def run(self, executable: Executable) -> list[Real]:
        arguments = packed_for_one_run(executable.artifact, self.values, self.dims)
        results = executable.run(arguments, self.dims)
        return [Real(results[n]) for n in self._real_results]

    def gap(self, executable: Executable) -> Gap:
        reference = self.reference
        try:
            found = distance(self.run(executable), reference)
        except CheckFailed as failure:
            return Gap(math.inf, f"the run fails: {failure}")
        return Gap(found, "a result is not finite" * math.isinf(found))


class _Lowered(Protocol):
    compilation: Compilation
    dims: dict[str, int]


class Evaluator:
    """Runs a copy of the entry's Core on the interpreter at `bits`, or else in compiled `f64`."""

    def __init__(self, subject: _Lowered, module: ModuleOp, bits: int | None) -> None:
        self._dims, self._module, self._bits = subject.dims, module, bits
        if bits is None:
            for stage in ("realize", "kernel"):
                for each in stage_passes(stage, subject.compilation.options):
                    each.apply(Context(), module)
            self._executable = load(make_artifact(module))

    def __call__(self, values: Mapping[str, Any]) -> list[Real]:
        if self._bits is None:
            return [Real(result) for result in self._executable.run(values, self._dims)]
        from presk.interp import run_function, to_float64

        found = []
        for exact in run_function(only_function(self._module), values, self._dims, self._bits):
            nearest = to_float64(exact)
            with np.errstate(all="ignore"):
                rest = None if nearest is exact else to_float64(np.asarray(exact - nearest, object))
            found.append(Real(nearest, rest))
        return found


def largest(array: np.ndarray) -> float:
    """max |x|; infinite if there is a NaN."""
    found = float(np.maximum(array.max(initial=0), -array.min(initial=0)))
    return math.inf if math.isnan(found) else abs(found)


def difference(first: Real, second: Real) -> np.ndarray:
    with np.errstate(all="ignore"):
        rests = [0 if each.rest is None else each.rest for each in (first, second)]
        return np.asarray(first.nearest.astype(np.float64) - second.nearest + (rests[0] - rests[1]))


def distance(first: Sequence[Real], second: Sequence[Real]) -> float:
    return max(largest(difference(*pair)) for pair in zip(first, second, strict=True))
