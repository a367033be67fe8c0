"""Takes a run's steps, each in one piece or in parts, and measures the loss on held-out data."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from presk.support import keys, training
from presk.support.diagnostics import PreskError, UsageError, error
from presk.support.spans import Span
from presk.train.data import Batch, Samples
from presk.train.job import Job
from presk.train.ranks import Ranks
from presk.train.step import Report

_KEYS_AT_ONCE = 256
_ROW_SUM = "a sum or a mean over the rows of its batch"


@dataclass(frozen=True)
class _Part:
    batch: Batch
    key: bytes
    first_row: int


def check_parallel(job: Job, ranks: Ranks) -> None:
    """Refuses a run that several processes cannot share."""
    replicas = job.training.replicas
    if ranks.size == 1:
        return
    if replicas not in (None, "auto", ranks.size):
        message = f"the program asks for {replicas} replicas, and mpiexec started {ranks.size}"
        raise UsageError(f"{message}; `replicas = auto` takes any number")
    if job.request.backend == "interp":
        raise UsageError("the backend `interp` runs in one process")
    if (reduction := job.reduction).kind is None:
        message = f"ranks can share only an objective that is {_ROW_SUM}"
        raise error("E7001", f"{message}, and here {reduction.reason}", reduction.span)
    if job.batch_size % ranks.size:
        message = f"{ranks.size} ranks cannot share a batch of {job.batch_size} equally"
        raise UsageError(f"{message}; change it with --batch")


class Trainer:
    def __init__(self, job: Job, realize: str, ranks: Ranks) -> None:
        self.job, self._ranks = job, ranks
        self.parts = job.request.accumulate * ranks.size
        self._rows = job.batch_size // ranks.size
        self._reduction = job.reduction.kind if self.parts > 1 else None
        options = job.step_options(realize, self._rows, parted=self._reduction is not None)
        self.step = job.step(options, ranks.threads())
        self.forms = (training.GRADIENT, training.UPDATE) if self.parts > 1 else (training.STEP,)
        self.seconds = defaultdict[str, float](float)
        """Where the host's time has gone."""

    @contextmanager
    def timed(self, what: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[what] += time.perf_counter() - started

    def compile(self) -> None:
        with self.timed("compiling"):
            for form in self.forms:
                self.step.form(form)

    def launches(self) -> tuple[int, int]:
        """Of one rank in a step: with fusion, and without."""
        return self.step.launches(self.forms[:1] * self.job.request.accumulate + self.forms[1:])

    def _own_parts(self, t: int) -> Iterator[_Part]:
        """Parts that make up one batch draw from one key. Other parts have a key each."""
        block, place = divmod(t, _KEYS_AT_ONCE)
        key = _keys(self.job.request.seed, block)[place]
        for part in range(self._ranks.rank, self.parts, self._ranks.size):
            first = part * self._rows
            with self.timed("reading data"):
                numbers = self.job.pipeline.at(t)[1][first : first + self._rows]
                batch = self.job.samples.read(numbers)
            if self._reduction is None:
                yield _Part(batch, keys.child(key, part) if part else key, 0)
            else:
                yield _Part(batch, key, first)

    def take(self, t: int) -> Report:
        """Step `t`. If its loss or its gradient is not finite, nothing changes, and it fails."""
        report = self._in_parts(t) if self.parts > 1 else self._whole(t)
        if not report.finite:
            what = "gradient's norm" if math.isfinite(report.loss) else "loss"
            value = report.grad_norm if math.isfinite(report.loss) else report.loss
            raise self._not_finite(t, f"the {what} of step {t} is {value}")
        return report

    def _whole(self, t: int) -> Report:
        (part,) = self._own_parts(t)
        with self.timed("the compiled step"):
            return self.step.run(part.batch, part.key, t, self.job.total)

    def _in_parts(self, t: int) -> Report:
        share, rows = 1 if self._reduction == "sum" else 1 / self.parts, self.job.pipeline.batch
        loss = np.zeros(1)
        for n, part in enumerate(self._own_parts(t)):
            with self.timed("the compiled step"):
                own = self.step.accumulate(part.batch, part.key, share, part.first_row, rows, not n)
            loss[0] = float(loss[0]) + share * own
        if self._ranks.size > 1:
            with self.timed("waiting for other ranks"):
                self._ranks.add(loss)
            with self.timed("exchanging gradients"):
                self._ranks.add(self.step.gradient)
        if not math.isfinite(loss[0]):
            return Report(float(loss[0]), math.nan, math.nan, False)
        with self.timed("the compiled step"):
            return replace(self.step.update(t, self.job.total), loss=float(loss[0]))

    def _not_finite(self, t: int, what: str) -> PreskError:
        if cause := self.spoiled_weights():
            return error("E7020", f"{what}: {cause}")
        own = (self._cause(part) for part in self._own_parts(t))
        causes = self._ranks.gather(next(filter(None, own), None))
        cause, span = next(filter(None, causes), (": a sum of finite numbers overflows", None))
        return error("E7020", what + cause, span, "this made the first one")

    def _cause(self, part: _Part) -> tuple[str, Span | None] | None:
        for spec, array in zip(self.step.batch, part.batch):
            if spec.kind == "real" and not np.isfinite(array).all():
                return f": `{spec.name}` holds inf or nan in {self.job.samples.path}", None
        culprit = self.step.culprit(part.batch, part.key, part.first_row, self.job.pipeline.batch)
        if culprit is None:
            return None
        operation, origin = culprit
        place = f" at {origin.site}" if origin else ""
        return f", first made by `{operation}`{place}", origin and origin.span

    def spoiled_weights(self) -> str | None:
        """An update can overflow although its loss and its gradient are finite."""
        step, moment = self.step, "a moment of "
        for what, tree in (("", step.weights), (moment, step.m), (moment, step.v)):
            for name, leaf in tree.items():
                if not np.isfinite(leaf.astype(float) if leaf.dtype == object else leaf).all():
                    return f"{what}the parameter `{self.job.path_of(name)}` holds inf or nan"
        return None

    def check_held_out(self, samples: Samples) -> None:
        if samples.count < self._rows and self.job.reduction.kind is None:
            message = f"{samples.path} has {samples.count} samples; one batch takes {self._rows}"
            raise error("E9003", message)

    def validate(self, samples: Samples) -> float:
        """The mean loss of a batch, without dropout."""
        rows, ranks, kind = self._rows, self._ranks, self.job.reduction.kind
        whole, rest = divmod(samples.count, rows)

        def loss(numbers: Sequence[int]) -> float:
            return self.step.evaluate(samples.read(numbers))

        with self.timed("validating"):
            starts = range(ranks.rank * rows, whole * rows, ranks.size * rows)
            own = sum(loss(range(start, start + rows)) for start in starts)
            total, batches = sum(ranks.gather(own)), whole
            if rest and kind is not None:
                # The last rows are padded with copies of one, whose share is then taken out.
                tail, copies = list(range(whole * rows, samples.count)), rows - rest
                total += loss(tail + tail[:1] * copies) - loss(tail[:1] * rows) * copies / rows
                batches += rest / rows
        return total / batches * (self.parts if kind == "sum" else 1)


@lru_cache(maxsize=1)
def _keys(seed: int, block: int) -> list[bytes]:
    return keys.children(keys.key(seed), block * _KEYS_AT_ONCE, _KEYS_AT_ONCE)
