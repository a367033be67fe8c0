"""Measures realizations against the reference, in the machine code that would ship."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from presk.numerics.realization import parse_realization
from presk.runtime.executable import CheckFailed
from presk.runtime.weights import Weights
from presk.support.diagnostics import UsageError
from presk.tune import calibration
from presk.tune.budget import OF_LOGITS, Limits
from presk.tune.certificate import Certificate, certify
from presk.tune.metrics import Loss, Losses, Results, compare
from presk.tune.subject import Progress, Runner, Sample, Subject

_PROBES = 2
_NEGLIGIBLE = 0.01
"""The share of a budget that the reference's own error may have."""


class Judge:
    def __init__(self, subject: Subject, limits: Limits, probes: Sequence[Sample]) -> None:
        """`probes` show whether `f32` is exact enough to stand for ℝ."""
        self._subject, self._limits, self._probes = subject, limits, probes[:_PROBES]
        self._logits = subject.gives_logits or any(m in OF_LOGITS for m, _ in limits)
        self._references: dict[str, Runner] = {}

    def measure(self, realize: str, samples: Sequence[Sample], progress: Progress) -> Measurement:
        runner = self._subject.runner(realize)
        # Nothing can show its own error.
        reference = "f64" if parse_realization(realize).is_uniform else self.reference
        losses = []
        for number, sample in enumerate(samples):
            progress(f"{number} of {len(samples)}")
            losses.append(self._loss(runner.run, sample, self._exact(reference, sample)))
        flags, weights = self._subject.shipped.bit_flags, self._subject.weights
        return Measurement(Losses(losses), samples, reference, runner.weight_bytes, flags, weights)

    @cached_property
    def reference(self) -> str:
        """The float that stands for ℝ. Each has its own packed weights, so they take turns."""
        exact, single = [self._exact("f64", s) for s in self._probes], partial(self._results, "f32")
        self._references.pop("f64", None)
        losses = Losses([self._loss(single, *pair) for pair in zip(self._probes, exact)])
        is_exact = all(losses.measured(m) < _NEGLIGIBLE * limit for m, limit in self._limits)
        return "f32" if is_exact else "f64"

    def _results(self, realize: str, sample: Sample) -> Results:
        name = calibration.name_of_results(realize, sample)
        if (results := self._subject.memo.get(name)) is not None:
            return results
        if realize not in self._references:
            self._references[realize] = self._subject.reference(realize)
        results = self._references[realize].run(sample)
        self._subject.memo.put(results, name)
        return results

    def _exact(self, reference: str, sample: Sample) -> Results:
        results = self._results(reference, sample)
        if not all(np.isfinite(result).all() for result in results):
            name = self._subject.name
            raise UsageError(f"{name} gives inf or nan in {reference}, so no error can be measured")
        return results

    def _loss(self, run: Callable[[Sample], Results], sample: Sample, exact: Results) -> Loss:
        try:
            return compare(exact, run(sample), self._logits)
        except CheckFailed:
            return Loss.failed(exact, self._logits)


@dataclass(frozen=True)
class Measurement:
    losses: Losses
    samples: Sequence[Sample]
    reference: str
    weight_bytes: int
    flags: Sequence[str]
    weights: Weights | None

    def certificate(self, limits: Limits, what: str, sha256: str | None) -> Certificate:
        """Data that is no file has the hash of its samples."""
        facts: dict[str, Any] = {
            "context": max(sample.length or 0 for sample in self.samples) or None,
            "data": {"what": what, "sha256": sha256 or calibration.digest(self.samples)},
            "weight_bytes": self.weight_bytes,
            "reference": self.reference,
            "flags": list(self.flags),
        }
        if self.weights is not None:
            facts["weights"] = self.weights.fingerprint
        return certify(self.losses, limits, **facts)
