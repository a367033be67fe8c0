"""The threads that run kernels. They spin in machine code during a run, and sleep between runs."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from presk.runtime.arena import aligned_zeros
from presk.support import cgroups
from presk.support.diagnostics import UsageError

if TYPE_CHECKING:
    from presk.runtime.jit import Library

MAX_THREADS = 1024
_BRIEF_SECONDS = 0.2
"""Ctrl-C can wait so long."""

# Words of the pool, as presk/targets/llvm/pool.ll lays it out.
_WORKERS, _COUNTERS, _RUNNING, _STOP, _CANCELLED = range(5)
_SHARED = 18
_FIELD_BYTES, _SHARED_FIELDS = 128, 3


def default_threads() -> int:
    """`PRESK_THREADS`, or else the cores that this process may use."""
    if text := os.environ.get("PRESK_THREADS"):
        if not (
            text.isascii() and text.isdigit() and len(text) < 9 and 1 <= int(text) <= MAX_THREADS
        ):
            raise UsageError(f"PRESK_THREADS is `{text}`; it must be from 1 to {MAX_THREADS}")
        return int(text)
    return min(len(own_cores()), *cgroups.core_limits(), MAX_THREADS)


def own_cores() -> set[int]:
    has_mask = hasattr(os, "sched_getaffinity")
    return os.sched_getaffinity(0) if has_mask else set(range(os.cpu_count() or 1))


class Pool:
    """Hold `lock` for a run. Every library has the same worker, so any one can supply it."""

    def __init__(self, threads: int, library: Library) -> None:
        self.lock = threading.Lock()
        self._library = library
        words = aligned_zeros(_FIELD_BYTES * (_SHARED_FIELDS + threads)).view(np.int64)
        self._words, self._address = words.data, words.ctypes.data
        self._words[_WORKERS] = threads
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        self._threads: list[threading.Thread] = []
        for number, alarm in enumerate(self._alarms, 1):
            thread = threading.Thread(None, self._serve, "presk", (number, alarm), daemon=True)
            try:
                thread.start()
            except RuntimeError:
                self.stop()
                raise UsageError(f"the system allows {number} of the {threads} threads") from None
            self._threads.append(thread)

    def _serve(self, worker: int, alarm: threading.Event) -> None:
        while alarm.wait() and not self._words[_STOP]:
            alarm.clear()
            self._library.work(self._address, worker)
            if self._words[_STOP]:
                return

    def run(self, library: Library, table: int, counters: int = 0, wakes: bool = True) -> bool:
        """Whether any launch had tasks to share."""
        self._words[_COUNTERS], self._words[_SHARED] = counters, 0
        if not wakes:
            library.run(self._address, table)
            return bool(self._words[_SHARED])
        try:
            self._words[_RUNNING] = 1
            for alarm in self._alarms:
                if not alarm.is_set():
                    alarm.set()
            library.run(self._address, table)
        finally:
            self._words[_RUNNING] = 0
        return bool(self._words[_SHARED])

    def watch(self, run: Callable[[], object]) -> bool:
        """Calls `run` so that Ctrl-C cuts it short, and tells whether it was brief.

        Python takes signals only in its main thread, and not in machine code. So another runs that.
        """
        started, done = time.monotonic(), threading.Event()
        claim = threading.Lock()

        def work() -> None:
            if claim.acquire(blocking=False):
                try:
                    run()
                finally:
                    done.set()

        try:
            if threading.current_thread() is not threading.main_thread() or not _started(work):
                work()
            while not done.wait(_BRIEF_SECONDS):  # a signal may go to another thread
                pass
        except BaseException:
            self._words[_CANCELLED] = 1
            # The tasks in hand still use the caller's memory.
            while not done.is_set() and not claim.acquire(blocking=False):
                with suppress(BaseException):
                    done.wait()
            raise
        finally:
            self._words[_CANCELLED] = 0
        return time.monotonic() - started < _BRIEF_SECONDS

    def stop(self) -> None:
        self._words[_STOP] = 1
        for alarm in self._alarms:
            alarm.set()
        for thread in self._threads:
            thread.join()


def _started(work: Callable[[], None]) -> bool:
    try:
        threading.Thread(None, work, "presk", daemon=True).start()
    except RuntimeError:  # the system allows no more threads, or Python is shutting down
        return False
    return True


_pools: dict[int, Pool] = {}
_pools_lock = threading.Lock()


def pool_of(threads: int, library: Library) -> Pool:
    if threads not in _pools:
        with _pools_lock:
            if threads not in _pools:
                _pools[threads] = Pool(threads, library)
    return _pools[threads]


@atexit.register
def _stop_pools() -> None:
    """A worker must leave its code before the interpreter unloads it."""
    for pool in _pools.values():
        pool.stop()
    _pools.clear()


def _forget_pools() -> None:
    """A child has none of the threads, not even one that held the lock."""
    global _pools_lock
    _pools.clear()
    _pools_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pools)
