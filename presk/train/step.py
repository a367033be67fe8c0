"""The compiled training step, and the state that it updates in place."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from presk.driver.build import Builder
from presk.driver.compilation import Compilation
from presk.driver.executors import load
from presk.driver.options import Options
from presk.numerics.conversions import rounded
from presk.numerics.formats import BF16, F32, F64
from presk.numerics.realization import parse_realization
from presk.runtime.arena import aligned_zeros
from presk.runtime.counts import Counts
from presk.support import training
from presk.support.diagnostics import UsageError
from presk.support.keys import KEY_BYTES
from presk.support.memory import require_memory
from presk.support.signature import Signature, TensorSpec, leaves
from presk.support.spans import Origin

Arrays = dict[str, np.ndarray]
Culprit = tuple[str, Origin | None]

_ALIGNMENT = 16
"""Elements. Each leaf starts on a line of the cache."""


@dataclass(frozen=True)
class Report:
    loss: float
    """Before the update; `nan` from `Step.update`, which computes none."""
    grad_norm: float
    """Before clipping."""
    lr: float
    finite: bool
    """If not, nothing was updated."""


class Step:
    """An objective with AdamW, at fixed dimensions. Each form compiles when it is first used."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: Options,
        threads: int | None = None,
        bits: int = 256,
        drops: bool = True,
    ) -> None:
        self._drops = drops
        self._builder, self._threads, self._bits = Builder(path), threads, bits
        self._options, self._forms = options, dict[str, _Kernels | _Exact]()
        self._is_exact = options.backend == "interp"
        described = self._builder.describe(self._options_of(training.LOSS))
        signature, self.warnings = described.signature, described.warnings
        signature.check_dims({})
        self.parameters, *others = signature.formals
        inputs = [leaf for formal in others for leaf in leaves(formal.spec)]
        self.batch = [spec for spec in inputs if spec.kind != "key"]
        self._keys = [spec.name for spec in inputs if spec.kind == "key"]
        self._leaves = leaves(self.parameters.spec)
        self._trained = [s for s in self._leaves if s.name not in options.step.frozen]
        self._format = parse_realization(options.realize).default
        narrow = np.float32 if self._format in (F32, BF16) else np.float64
        self._dtype = np.dtype(object if self._is_exact else narrow)
        count = sum(math.prod(s.shape({})) for s in (*self._leaves, *self._trained * 2))
        require_memory(count * self._dtype.itemsize, "the weights with their two moments")
        self.weights, self.m, self.v = (
            self._zeros(specs)[1] for specs in (self._leaves, self._trained, self._trained)
        )

    def _options_of(self, entry: str) -> Options:
        return replace(self._options, entry=entry, training=self._drops and entry != training.LOSS)

    def _zeros(self, specs: Sequence[TensorSpec]) -> tuple[np.ndarray, Arrays]:
        """One flat array, and each leaf's view of it."""
        sizes = [math.prod(spec.shape({})) for spec in specs]
        starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)]).tolist()
        if self._is_exact:
            flat = np.zeros(starts[-1], object)
        else:
            flat = aligned_zeros(starts[-1] * self._dtype.itemsize).view(self._dtype)
        places = zip(specs, starts, sizes)
        return flat, {s.name: flat[at : at + size].reshape(s.shape({})) for s, at, size in places}

    def load(
        self,
        weights: Mapping[str, Any],
        m: Mapping[str, Any] | None = None,
        v: Mapping[str, Any] | None = None,
    ) -> None:
        """Copies the state in, rounded to the realization's default type."""
        for own, given in ((self.weights, weights), (self.m, m), (self.v, v)):
            for name, leaf in own.items():
                if given is None:
                    leaf[...] = 0
                    continue
                if (array := np.asarray(given[name])).shape != leaf.shape:
                    shapes = f"{list(array.shape)}, not {list(leaf.shape)}"
                    raise UsageError(f"`{name}` has the shape {shapes}")
                is_plain = self._is_exact or self._format in (F32, F64)
                with np.errstate(over="ignore"):
                    leaf[...] = array if is_plain else rounded(array, self._format)

    @cached_property
    def _sums(self) -> tuple[np.ndarray, Arrays]:
        return self._zeros(self._trained)

    @property
    def gradient(self) -> np.ndarray:
        """What `accumulate` has added up, as one flat array. Zeros lie between the leaves."""
        return self._sums[0]

    @property
    def gradients(self) -> Arrays:
        return self._sums[1]

    def _state(self, entry: str) -> tuple[Arrays, list[np.ndarray]]:
        """The lasting arguments of a form, and the arrays that its last results replace."""
        held, written = dict(self.weights), []
        if entry in (training.STEP, training.UPDATE):
            held |= _prefixed(training.FIRST_MOMENTS, self.m)
            held |= _prefixed(training.SECOND_MOMENTS, self.v)
            written = [tree[name] for tree in (self.weights, self.m, self.v) for name in self.m]
        if entry in (training.GRADIENT, training.UPDATE):
            held |= _prefixed(training.SUMS, self.gradients)
        return held, list(self.gradients.values()) if entry == training.GRADIENT else written

    def form(self, entry: str) -> _Kernels | _Exact:
        if entry not in self._forms:
            options, state = self._options_of(entry), self._state(entry)
            self._forms[entry] = (
                _Exact(self._builder.path, options, self._bits, *state)
                if self._is_exact
                else _Kernels(self._builder, options, self._threads, *state)
            )
        return self._forms[entry]

    def _inputs(self, batch: Sequence[Any], key: bytes) -> dict[str, Any]:
        names = (spec.name for spec in self.batch)
        return dict(zip(names, batch, strict=True)) | dict.fromkeys(self._keys, key)

    def _rows(self, first_row: int = 0, all_rows: int | None = None) -> dict[str, int]:
        if (name := self._options.step.rows) is None:
            if first_row:
                raise UsageError("a part of a batch needs the step's `rows`")
            return {}
        last = first_row + dict(self._options.dims).get(name, 0)
        return {training.FIRST_ROW: first_row, training.ALL_ROWS: max(all_rows or 0, last)}

    def run(self, batch: Sequence[Any], key: bytes, t: int, total: int) -> Report:
        """Forward, backward, clipping and update number `t`, as one compiled function."""
        numbers = {training.TIME: t, training.TOTAL: total}
        form = self.form(training.STEP)
        loss, norm, rate = form.run(self._inputs(batch, key), numbers, self._rows())
        return Report(loss, norm, rate, math.isfinite(loss) and math.isfinite(norm))

    def accumulate(
        self,
        batch: Sequence[Any],
        key: bytes,
        share: float = 1.0,
        first_row: int = 0,
        all_rows: int | None = None,
        fresh: bool = True,
    ) -> float:
        """Adds `share` of this part's gradient to `gradient`, or to 0. Returns the part's loss."""
        numbers = {training.SHARE: share, training.KEPT: float(not fresh)}
        rows = self._rows(first_row, all_rows)
        return self.form(training.GRADIENT).run(self._inputs(batch, key), numbers, rows)[0]

    def update(self, t: int, total: int) -> Report:
        """Clipping and update number `t`, from `gradient`."""
        numbers = {training.TIME: t, training.TOTAL: total}
        norm, rate = self.form(training.UPDATE).run({}, numbers, {})
        return Report(math.nan, norm, rate, math.isfinite(norm))

    def evaluate(self, batch: Sequence[Any], key: bytes = bytes(KEY_BYTES)) -> float:
        """The loss without dropout."""
        return self.form(training.LOSS).run(self._inputs(batch, key), {}, {})[0]

    def culprit(
        self, batch: Sequence[Any], key: bytes, first_row: int = 0, all_rows: int | None = None
    ) -> Culprit | None:
        """The first operation, forward or backward, that makes `inf` or `nan` of finite numbers."""
        options, rows = self._options_of(training.GRADIENT), self._rows(first_row, all_rows)
        sums = self._zeros(self._trained)[1]
        held = self.weights | _prefixed(training.SUMS, sums) | self._inputs(batch, key)
        numbers = {training.SHARE: 1.0, training.KEPT: 0.0}
        if self._is_exact:
            exact = _Exact(self._builder.path, options, self._bits, held, list(sums.values()))
            exact.run({}, numbers, rows)
            return next(iter(exact.culprits), None)
        from presk.driver.blame import Blame

        numbers = self._builder.describe(options).signature.injected(numbers)
        return Blame(self._builder.path, options, self._threads).culprit(held | numbers, rows)

    @property
    def counts(self) -> Counts:
        """Of all runs so far, on the backend `kernel`."""
        forms = (form for form in self._forms.values() if isinstance(form, _Kernels))
        return sum((form.executable.counts for form in forms), Counts())

    def launches(self, entries: Sequence[str] = (training.STEP,)) -> tuple[int, int]:
        """How many kernels these forms launch, and how many they would without fusion."""
        built = (self._builder.build(self._options_of(e)) for e in entries if not self._is_exact)
        counts = [each.artifact.launched for each in built]
        return sum(fused for fused, _ in counts), sum(apart for _, apart in counts)


def _prefixed(prefix: str, tree: Arrays) -> Arrays:
    return {f"{prefix}.{name}": leaf for name, leaf in tree.items()}


class _Kernels:
    """One form on the backend `native` or `kernel`. Its last results are written over `written`."""

    def __init__(
        self,
        builder: Builder,
        options: Options,
        threads: int | None,
        held: Arrays,
        written: Sequence[np.ndarray],
    ) -> None:
        built = builder.build(options)
        self._signature: Signature = built.signature
        self.executable = load(built.artifact, threads)
        names = [buffer.name for buffer in built.artifact.with_role("result")]
        self._scalars = len(names) - len(written)
        self._into = dict(zip(names[self._scalars :], written))
        self._bound = self.executable.bind(held, self._into)

    def run(self, inputs: dict[str, Any], numbers: dict[str, Any], dims: dict) -> list[float]:
        results = self._bound.run(inputs | self._signature.injected(numbers), dims)
        for own, result in zip(self._into.values(), results[self._scalars :]):
            if result is not own:  # a narrow default comes in as f64 and leaves as f32
                own[...] = result
        return [float(result) for result in results[: self._scalars]]


class _Exact:
    """One form on the reference interpreter."""

    def __init__(
        self, path: str, options: Options, bits: int, held: Arrays, written: Sequence[np.ndarray]
    ) -> None:
        compilation = Compilation(path, replace(options, realize="f64"))
        self._signature, self._bits = compilation.signature, bits
        self._function: Any = compilation.final("core").ops.first
        self._held, self._written, self.culprits = held, written, list[Culprit]()

    def run(self, inputs: dict[str, Any], numbers: dict[str, Any], dims: dict) -> list[float]:
        from presk.interp import run_function, to_float64

        def blame(operation: str, origin: Origin | None) -> None:
            self.culprits.append((operation, origin))

        injected = {name: np.asarray(x) for name, x in self._signature.injected(numbers).items()}
        values = self._held | inputs | injected
        arguments = [values[spec.name] for spec in self._signature.arguments]
        results = run_function(self._function, arguments, dims, self._bits, blame)
        scalars = len(results) - len(self._written)
        for own, result in zip(self._written, results[scalars:]):
            own[...] = result
        return [float(to_float64(result)) for result in results[:scalars]]
