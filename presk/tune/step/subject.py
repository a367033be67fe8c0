"""One step of a run, from one state: the reference's update, and a realization's gap to it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.numerics.conversions import rounded
from presk.numerics.formats import F64, Float
from presk.numerics.realization import parse_realization
from presk.runtime.executable import CheckFailed
from presk.support import keys, training
from presk.support.diagnostics import PreskError, UsageError
from presk.support.seeded import Values
from presk.support.signature import leaves
from presk.train.job import Job
from presk.train.ranks import Ranks
from presk.train.step import Arrays, Step
from presk.train.trainer import Trainer

State = tuple[Arrays, Arrays, Arrays]
"""θ, m and v."""


def warmed_up(job: Job, steps: int, progress: Callable[[str], None]) -> State:
    """After that many steps in `f64`, so that AdamW's moments are those of a run."""
    trainer = Trainer(job, "f64", Ranks())
    trainer.step.load(job.initial_weights())
    for t in range(1, steps + 1):
        progress(f"warming up in f64: step {t} of {steps}")
        trainer.take(t)
    return trainer.step.weights, trainer.step.m, trainer.step.v


def _norm(arrays: Iterable[np.ndarray]) -> float:
    with np.errstate(all="ignore"):
        total = math.sqrt(sum(float(np.square(np.asarray(a, np.float64)).sum()) for a in arrays))
    return math.inf if math.isnan(total) else total


def _minus(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Exact reals are subtracted before they are rounded."""
    if first.dtype == object:
        return np.asarray(first - second.astype(np.float64), np.float64)
    return np.subtract(first, second, dtype=np.float64)


def _gap(found: Arrays, reference: Arrays) -> float:
    with np.errstate(all="ignore"):
        distance = _norm(_minus(found[name], reference[name]) for name in reference)
    size = _norm(reference.values())
    return distance / size if size else math.inf if distance else 0.0


class StepSubject:
    """Step `t` from `state`, on the `samples`. The reference has `bits`, or is compiled `f64`."""

    def __init__(
        self, job: Job, state: State, t: int, samples: Sequence[int], bits: int | None
    ) -> None:
        self.job, self._state, self.t, self.bits = job, state, t, bits
        self._batch, self._key = (
            job.samples.read(samples),
            keys.child(keys.key(job.request.seed), t),
        )
        self._rows, self._updates = len(samples), dict[Float, Arrays]()
        self._gradients: dict[Float, Arrays] = {}
        self.dims: dict[str, int] = {}
        self.compilation = Compilation(
            job.target.path, replace(self.options("f64"), entry=training.STEP, training=True)
        )

    @property
    def reference_name(self) -> str:
        return f"the reference at {self.bits} bits" if self.bits else "compiled f64"

    def options(self, realize: str) -> Options:
        """Machine code, unless only the interpreter of Kernel has the formats."""
        options = self.job.step_options(realize, self._rows, backend="kernel")
        try:
            parse_realization(realize).require_native()
        except PreskError:
            return options
        return replace(options, backend="native")

    def _start(self, format: Float) -> State:
        if format == F64:
            return self._state
        weights, m, v = ({n: rounded(x, format) for n, x in tree.items()} for tree in self._state)
        return weights, m, v

    def _step(self, realize: str | None, format: Float) -> Step:
        """With no realization, the reference."""
        options = self.options(realize or "f64")
        if realize is None:
            backend = "interp" if self.bits else options.backend
            exact = self.job.builder.reference(self.compilation.options)
            options = replace(options, backend=backend, chip=exact.chip, inserted=exact.inserted)
        step = Step(self.job.target.path, options, self.job.request.threads, self.bits or 256)
        step.load(*self._start(format))
        return step

    def _update(self, realize: str | None, format: Float) -> Arrays | None:
        step = self._step(realize, format)
        if not step.run(self._batch, self._key, self.t, self.job.total).finite:
            return None
        before = self._state[0]
        return {n: _minus(step.weights[n], rounded(before[n], format)) for n in step.m}

    def exact_update(self, format: Float = F64) -> Arrays:
        """θ′ − θ, from the state rounded to `format`."""
        if format not in self._updates:
            if (update := self._update(None, format)) is None:
                raise UsageError(f"step {self.t} is not finite even in {self.reference_name}")
            self._updates[format] = update
        return self._updates[format]

    def sizes(self) -> tuple[float, float]:
        """‖θ′ − θ‖ and ‖θ‖."""
        update = self.exact_update()
        return _norm(update.values()), _norm(self._state[0][name] for name in update)

    def update_gap(self, realize: str) -> float:
        format = parse_realization(realize).default
        reference = self.exact_update(format)
        options = self.compilation.options
        if realize == "f64" and not self.bits and self.job.builder.reference(options) == options:
            return self.storage_floor(format)  # the reference cannot see its own rounding
        try:
            update = self._update(realize, format)
        except CheckFailed:
            return math.inf
        return math.inf if update is None else _gap(update, reference)

    def storage_floor(self, format: Float) -> float:
        """The gap of θ′ merely rounded."""
        update, weights = self.exact_update(format), self._state[0]
        before = ((name, rounded(weights[name], format)) for name in update)
        if format == F64 and not self.bits:
            errors = (np.spacing(x) * (update[name] != 0) / math.sqrt(12) for name, x in before)
            return _norm(errors) / (_norm(update.values()) or 1)
        return _gap({n: rounded(np.asarray(x + update[n]), format) - x for n, x in before}, update)

    def _gradient(self, realize: str | None, format: Float, batch: Sequence[np.ndarray]) -> Arrays:
        step = self._step(realize, format)
        step.accumulate(batch, self._key)
        return step.gradients

    def _exact_gradient(self, format: Float) -> Arrays:
        if format not in self._gradients:
            self._gradients[format] = self._gradient(None, format, self._batch)
        return self._gradients[format]

    def gradient_gap(self, realize: str) -> float:
        format = parse_realization(realize).default
        exact = self._exact_gradient(format)
        try:
            found = self._gradient(realize, format, self._batch)
        except CheckFailed:
            return math.inf
        return _norm(_minus(exact[n], found[n]) for n in exact) / (_norm(exact.values()) or 1)

    def sampling_noise(self, others: Sequence[int]) -> float:
        """‖g − g′‖ / ‖g‖, with g′ the gradient on the samples `others`."""
        own, other = (
            self._gradient("f64", F64, b) for b in (self._batch, self.job.samples.read(others))
        )
        return _gap(other, own)

    def arguments(self) -> Values:
        """Of `compilation`'s Core function."""
        signature, (weights, m, v) = self.compilation.signature, self._state
        values: Values = dict(weights)
        for prefix, tree in ((training.FIRST_MOMENTS, m), (training.SECOND_MOMENTS, v)):
            values |= {f"{prefix}.{name}": leaf for name, leaf in tree.items()}
        inputs = [s for formal in signature.formals for s in leaves(formal.spec)]
        inputs = [spec for spec in inputs if spec.name not in values]
        values |= {spec.name: self._key for spec in inputs if spec.kind == "key"}
        values |= dict(zip((spec.name for spec in inputs if spec.kind != "key"), self._batch))
        numbers = signature.injected({training.TIME: self.t, training.TOTAL: self.job.total})
        return values | {name: np.asarray(number, np.float64) for name, number in numbers.items()}
