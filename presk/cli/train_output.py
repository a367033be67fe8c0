"""What `presk train` prints: the log, the progress bar, the summary, or one JSON document."""

from __future__ import annotations

import math
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from presk.cli.output import note, print_json
from presk.runtime.counts import described, total
from presk.support.decimals import scientific
from presk.support.files import write_atomically
from presk.support.wording import counted

if TYPE_CHECKING:
    from presk.train.checkpoints import Folder
    from presk.train.loop import Loop, Taken
    from presk.train.trainer import Trainer

_REDRAWING_SECONDS = 0.2
_PLOTTING_SECONDS = 10.0


def _line(taken: Taken, of: str = "") -> str:
    return (
        f"step {taken.step}{of}  epoch {taken.epoch}  loss {taken.loss:.6f}"
        f"  lr {scientific(taken.lr, 3)}  |g| {scientific(taken.grad_norm, 4)}"
    )


class Silence:
    def stepped(self, taken: Taken) -> None: ...
    def validated(self, step: int, loss: float) -> None: ...


class _Bar:
    """Lines wait for the next redrawing, so that a terminal never sets the pace."""

    def __init__(self, done: int, steps: int, items: int, unit: str) -> None:
        from rich import progress
        from rich.console import Console

        self._progress = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            console=Console(stderr=True, highlight=False),
            auto_refresh=False,
            transient=True,
            expand=True,
        )
        self._task = self._progress.add_task("", total=steps, completed=done)
        self._first, self._steps, self._items, self._unit = done, steps, items, unit
        self._started = self._drawn = time.monotonic()
        self.lines: list[str] = []
        self._progress.start()

    def advance(self, taken: Taken) -> None:
        if (now := time.monotonic()) - self._drawn < _REDRAWING_SECONDS:
            return
        each, self._drawn = (now - self._started) / (taken.step - self._first), now
        minutes, seconds = divmod(round(each * (self._steps - taken.step)), 60)
        text = f"loss {taken.loss:.4f}  {self._items / each:,.0f} {self._unit}/s"
        text += f"  {minutes // 60}:{minutes % 60:02}:{seconds:02} left"
        self._progress.update(self._task, completed=taken.step, description=text)
        self.draw()

    def draw(self) -> None:
        if self.lines:
            self._progress.console.out("\n".join(self.lines))
            self.lines.clear()
        self._progress.refresh()

    def close(self) -> None:
        self.draw()
        self._progress.stop()


class Output:
    def __init__(self, trainer: Trainer, loop: Loop, flags: Mapping[str, Any]) -> None:
        self._trainer, self._job, self._loop, self._flags = trainer, trainer.job, loop, flags
        self._first, self._plotted = loop.step, time.monotonic()
        self._log: list[Taken] = []
        self._bar: _Bar | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        job = self._job
        if sys.stderr.isatty() and not self._flags["as_json"]:
            items = job.pipeline.batch * (job.tokens_per_row or 1)
            self._bar = _Bar(
                self._first, job.last, items, "tokens" if job.tokens_per_row else "samples"
            )
        try:
            yield
        finally:
            if self._bar is not None:
                self._bar.close()
                self._bar = None
            self._plot()

    def _print(self, line: str) -> None:
        if self._bar is not None:
            self._bar.lines.append(line)
        elif not self._flags["as_json"]:
            print(line, file=sys.stderr)

    def stepped(self, taken: Taken) -> None:
        self._log.append(taken)
        if (every := self._flags["log_every"]) and taken.step % every == 0:
            self._print(_line(taken))
        elif taken.step == self._job.last:
            self._print(_line(taken, f"/{self._job.total}"))
        if self._bar is not None:
            self._bar.advance(taken)
        if self._flags["plot"] and time.monotonic() - self._plotted > _PLOTTING_SECONDS:
            self._plot()

    def validated(self, step: int, loss: float) -> None:
        self._print(f"step {step}  validation loss {loss:.6f}")

    def _plot(self) -> None:
        from presk.train.plot import loss_curve

        if (path := self._flags["plot"]) is not None:
            curve = loss_curve(self._job.training.model, self._loop.history, self._job.last)
            write_atomically(path, curve)
            self._plotted = time.monotonic()

    def finish(self, folder: Folder | None, extras: Mapping[str, Any]) -> None:
        times = [taken.ms for taken in self._log[1:]]
        median = statistics.median(times) if times else None
        if self._flags["as_json"]:
            document = self._document(folder, median) | dict(extras)
            print_json(document)
        else:
            self._print_costs(median)
            print(f"presk train: {self._outcome(folder)}")
        if self._flags["host_profile"]:
            self._print_profile()

    def _document(self, folder: Folder | None, median: float | None) -> dict[str, Any]:
        loop = self._loop
        document = {
            "checkpoints": folder.written if folder else [],
            "final": folder.final if folder and loop.is_finished else None,
            "log": [vars(taken) for taken in self._log],
            "model": self._job.training.model,
            "step_ms": median,
            "steps": loop.step,
            "total": self._job.total,
        }
        if self._flags["resume"]:
            document["resumed"] = self._first
        if self._flags["validate"] is not None:
            document["validation"] = [
                {"step": step, "loss": loss if math.isfinite(loss) else None}
                for step, loss in loop.history.validation.items()
            ]
        return document

    def _print_costs(self, median: float | None) -> None:
        trainer, backend = self._trainer, self._job.request.backend
        if backend != "interp":
            fused, apart = trainer.launches()
            share = f"{100 * (1 - fused / apart) if apart else 0:.0f}% removed"
            note(f"{fused} kernel launches a step, {apart} without fusion ({share})")
        if median is not None:
            note(f"{median:.1f} ms a step, median of {len(self._log) - 1} (the first excluded)")
        if backend == "kernel":
            note(described(total([trainer.step.counts])))

    def _outcome(self, folder: Folder | None) -> str:
        loop, model = self._loop, self._job.training.model
        losses = loop.history.losses
        if loop.is_finished:
            text = f"{counted(loop.step, 'step')} of {model}" + "".join(
                f", final loss {loss:.6f}" for loss in losses[-1:]
            )
            where = folder and f", weights in {folder.final}"
        else:
            text = f"stopped after step {loop.step} of {self._job.last}"
            where = (
                folder and f"; --resume goes on from {loop.saved[1] if loop.saved else 'step 1'}"
            )
        return text + (
            where or " (no checkpoint directory: give --ckpt or a `checkpoint … to` clause)"
        )

    def _print_profile(self) -> None:
        steps = max(len(self._log), 1)
        for what, seconds in sorted(self._trainer.seconds.items(), key=lambda item: -item[1]):
            note(f"{seconds:9.3f} s  {1e3 * seconds / steps:9.3f} ms a step  {what}")
