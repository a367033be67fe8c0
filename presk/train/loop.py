"""A run from its first step, or its last checkpoint, to its end or a signal."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from presk.support.diagnostics import PreskError, error
from presk.train.checkpoints import Folder, History, State
from presk.train.data import Samples
from presk.train.ranks import Ranks
from presk.train.trainer import Trainer

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Taken:
    """A row of the log."""

    step: int
    epoch: int
    loss: float
    lr: float
    grad_norm: float
    ms: float


class Observer(Protocol):
    def stepped(self, taken: Taken) -> None: ...
    def validated(self, step: int, loss: float) -> None: ...


@dataclass(frozen=True)
class Cadence:
    """Steps between checkpoints (0: none), and between validations (None: an epoch)."""

    checkpoint: int = 0
    validation: int | None = None
    stop_after: int | None = None


class Loop:
    """Only the first rank has a `folder`."""

    def __init__(
        self,
        trainer: Trainer,
        ranks: Ranks,
        cadence: Cadence,
        folder: Folder | None,
        held_out: Samples | None,
    ) -> None:
        self._trainer, self._ranks, self._cadence = trainer, ranks, cadence
        self._folder, self._held_out = folder, held_out
        self.history, self.signal = History(), 0
        self.saved: tuple[int, str] | None = None
        """The step of the newest checkpoint, and where it is."""

    @property
    def step(self) -> int:
        return len(self.history.losses)

    @property
    def is_finished(self) -> bool:
        return self.step == self._trainer.job.last

    def start(self, state: State | None) -> None:
        """`state` is the first rank's."""
        step = self._trainer.step
        if (state := self._ranks.share(state)) is None:
            step.load(self._trainer.job.initial_weights())
            return
        step.load(state.weights, state.m, state.v)
        self.history = state.history
        if self._folder is not None:
            self.saved = state.step, self._folder.path

    def run(self, observer: Observer) -> None:
        try:
            self._run(observer)
        except PreskError as failure:
            if self.saved is not None and failure.diagnostics:
                first, *others = failure.diagnostics
                kept = "the last checkpoint is that of step {}, in {}".format(*self.saved)
                failure.diagnostics = (replace(first, notes=(*first.notes, kept)), *others)
            raise

    def _run(self, observer: Observer) -> None:
        trainer, cadence, job = self._trainer, self._cadence, self._trainer.job
        last = job.last if cadence.stop_after is None else min(job.last, cadence.stop_after)
        every = job.pipeline.batches if cadence.validation is None else cadence.validation
        if self.step == 0 and cadence.validation != 0:
            self._validate(observer)
        with self._catching_signals():
            while self.step < last and not self._is_signalled():
                t, started = self.step + 1, time.perf_counter()
                report = trainer.take(t)
                ms = 1e3 * (time.perf_counter() - started)
                self.history.losses.append(report.loss)
                epoch = (t - 1) // job.pipeline.batches + 1
                observer.stepped(Taken(t, epoch, report.loss, report.lr, report.grad_norm, ms))
                if every and t % every == 0:
                    self._validate(observer)
                if cadence.checkpoint and t % cadence.checkpoint == 0:
                    self._save()
            if self.is_finished:
                self._validate(observer)
                self._save(is_final=True)
            elif self.step and (self.saved is None or self.saved[0] < self.step):
                self._save()

    def _validate(self, observer: Observer) -> None:
        if self._held_out is not None and self.step not in self.history.validation:
            self.history.validation[self.step] = loss = self._trainer.validate(self._held_out)
            observer.validated(self.step, loss)

    def _save(self, is_final: bool = False) -> None:
        trainer, step = self._trainer, self._trainer.step
        with trainer.timed("saving"):
            if cause := trainer.spoiled_weights():
                raise error("E7020", f"after step {self.step}, {cause}")
            if self._folder is not None:
                state = State(step.weights, step.m, step.v, self.history)
                self.saved = self.step, self._folder.save(state, is_final)

    def _is_signalled(self) -> bool:
        """All ranks stop at the same step, whichever of them the signal reached."""
        if self._ranks.size == 1:
            return bool(self.signal)
        received = np.array([self.signal == number for number in _SIGNALS], np.int64)
        with self._trainer.timed("waiting for other ranks"):
            self._ranks.add(received)
        self.signal = next((n for n, count in zip(_SIGNALS, received) if count), self.signal)
        return bool(received.any())

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """The step in hand is finished and saved. A second Ctrl-C does not wait for that."""

        def receive(number: int, _frame: Any) -> None:
            # A launcher may pass on a signal that its ranks have had already.
            if self.signal == number == signal.SIGINT and self._ranks.size == 1:
                raise KeyboardInterrupt
            self.signal = number

        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, receive) for number in _SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
