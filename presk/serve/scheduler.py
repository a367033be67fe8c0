"""The thread that computes all answers: it admits requests, and gives each its turn."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence

from presk.runtime.slots import state_bytes
from presk.serve.answer import Answer
from presk.serve.batch import Batch, Member
from presk.serve.clauses import Batching
from presk.serve.sampling import Sampling
from presk.serve.source import CachedStep, Chosen, Source
from presk.support.diagnostics import PreskError, UsageError
from presk.support.memory import machine_memory, require_memory

USUAL_CONTEXT = 8192
_LEAST_CONTEXT = 256
_LOG = logging.getLogger("presk")


class Scheduler:
    """Compiles and runs all that requests can need, so that the first waits for nothing."""

    def __init__(self, source: Source, batching: Batching, context: int | None = None) -> None:
        self.source, self.batching = source, batching
        self.shortest = source.standalone().shortest
        prompt, steps = [0] * self.shortest, []
        for sampling in (Sampling(0), Sampling(1)):
            if drawing := source.drawing(prompt, sampling):
                steps += [drawing.step] * (drawing.step not in steps)
            if drawing is None or source.window is not None:
                source.steps(prompt, sampling)
                source.expect(None)
        self.context = self._context(steps, context)
        capacity = min(self.context, source.window or self.context)
        self._batches = {step: Batch(step, batching.most, capacity) for step in steps}

        self._waiting = deque[Answer]()
        self._batched: dict[Member, tuple[Answer, Batch]] = {}
        self._recomputed: dict[Answer, Iterator[Chosen]] = {}
        self._changed, self._is_closed = threading.Condition(), False
        self.prompt_tokens = self.reused_tokens = self.generated_tokens = 0
        self._thread = threading.Thread(target=self._work, name="presk-scheduler", daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        return len(self._batched) + len(self._recomputed)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def runs_and_rows(self) -> tuple[int, int]:
        batches = self._batches.values()
        return sum(batch.runs for batch in batches), sum(batch.rows for batch in batches)

    def submit(self, answers: Sequence[Answer]) -> None:
        with self._changed:
            self._waiting.extend(answers)
            self._changed.notify()

    def cancel(self, answers: Sequence[Answer]) -> None:
        """A running one leaves before the next run."""
        with self._changed:
            for answer in answers:
                answer.is_cancelled = True
            self._waiting = deque(each for each in self._waiting if not each.is_cancelled)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _context(self, steps: Sequence[CachedStep], given: int | None) -> int:
        def needed(context: int) -> int:
            sizes = self.batching.most, min(context, self.source.window or context)
            return sum(state_bytes(s.executable.artifact, s.dims, *sizes) for s in steps)

        limit = self.source.limit
        if given is not None and limit is not None and given > limit:
            raise UsageError(f"--context is {given}, and {self.source.name} takes at most {limit}")
        context = given or min(limit or USUAL_CONTEXT, USUAL_CONTEXT)
        while not given and context > _LEAST_CONTEXT and needed(context) > machine_memory() // 2:
            context //= 2
        require_memory(needed(context), f"a cache of {self.batching.most} × {context} positions")
        return context

    def _work(self) -> None:
        while (admitted := self._admit()) is not None:
            for answer in admitted:
                try:
                    self._start(answer)
                except Exception as failure:
                    _fail(answer, failure)
            for batch in self._batches.values():
                self._advance(batch)
            for answer, steps in list(self._recomputed.items()):
                try:
                    self._deliver(answer, next(steps))
                except Exception as failure:
                    _fail(answer, failure)
            self._retire()

    def _admit(self) -> list[Answer] | None:
        """Sleeps while there is nothing to do. None once closed."""
        batching = self.batching
        with self._changed:
            if not self.running:
                self._changed.wait_for(lambda: self._waiting or self._is_closed)
                deadline = time.monotonic() + batching.patience
                while self.waiting < batching.most and not self._is_closed:
                    if (left := deadline - time.monotonic()) <= 0:
                        break
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
            if self._is_closed:
                return None
            room = 0 if batching.is_static and self.running else batching.most - self.running
            return [self._waiting.popleft() for _ in range(min(room, self.waiting))]

    def _start(self, answer: Answer) -> None:
        ask, source = answer.ask, self.source
        self.prompt_tokens += len(ask.prompt)
        # A window that fills moves every token, so nothing of it can be kept.
        fits = source.window is None or len(ask.prompt) + ask.tokens - 1 <= source.window
        if fits and (drawing := source.drawing(ask.prompt, ask.sampling)):
            batch = self._batches[drawing.step]
            self._batched[member := batch.join(drawing, ask.prompt)] = answer, batch
            answer.reused = member.reused
            self.reused_tokens += member.reused
        else:
            self._recomputed[answer] = source.steps(ask.prompt, ask.sampling)

    def _advance(self, batch: Batch) -> None:
        try:
            for member, outcome in batch.advance():
                self._deliver(self._batched[member][0], outcome)
        except Exception as failure:
            for member, (answer, own) in self._batched.items():
                if own is batch and not answer.is_done:
                    member.slot.tokens.clear()
                    _fail(answer, failure)

    def _deliver(self, answer: Answer, outcome: Chosen | PreskError) -> None:
        if isinstance(outcome, PreskError):
            answer.fail(outcome)
        elif outcome.scores is None and answer.ask.alternatives is not None:
            why = "chooses its token by neither `sample` nor `argmax`"
            answer.fail(UsageError(f"there are no `logprobs`: `{self.source.name}` {why}"))
        else:
            self.generated_tokens += 1
            answer.push(outcome)

    def _retire(self) -> None:
        for member, (answer, batch) in list(self._batched.items()):
            if answer.is_done or answer.is_cancelled:
                batch.leave(member)
                del self._batched[member]
        for answer in [each for each in self._recomputed if each.is_done or each.is_cancelled]:
            del self._recomputed[answer]


def _fail(answer: Answer, failure: Exception) -> None:
    if not isinstance(failure, PreskError):
        _LOG.error("internal error: %r", failure)
    answer.fail(failure)
