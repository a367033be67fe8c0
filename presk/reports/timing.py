"""Times an entry, and each of its launches."""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from presk.driver.compilation import Compilation
from presk.driver.parameters import packed_for_one_run
from presk.reports.subject import Reported, arguments
from presk.runtime.executable import Executable
from presk.runtime.jit import load_object, parsed, target_machine

T = TypeVar("T")
WARM, TIMED = 3, 21

_COUNTER = """
declare i64 @llvm.readcyclecounter()
define i64 @now() {
  %now = call i64 @llvm.readcyclecounter()
  ret i64 %now
}
"""


@dataclass(frozen=True)
class Timing:
    """In microseconds: medians over the timed calls, and the host's phases before them."""

    call: float
    fastest: float
    slowest: float
    launches: list[float]
    phases: dict[str, float]
    threads: int
    load: float


def _counter() -> tuple[Callable[[], int], object]:
    """The clock that launches are timed by, and what keeps its code loaded."""
    with parsed(_COUNTER) as module:
        code = target_machine().emit_object(module)
    loaded = load_object(code, ["now"])
    return ctypes.CFUNCTYPE(ctypes.c_int64)(loaded["now"]), loaded


def measure(reported: Reported, compilation: Compilation, seed: int, threads: int) -> Timing:
    phases, weights = dict[str, float](), reported.weights

    def phase(name: str, action: Callable[[], T]) -> T:
        started, result = time.perf_counter(), action()
        phases[name] = (time.perf_counter() - started) * 1e6
        return result

    artifact = compilation.artifact
    executable = phase("loading the code", lambda: Executable(artifact, threads))
    values = phase("drawing the inputs", lambda: arguments(reported, seed))
    packed = phase(
        "packing the weights",
        lambda: (
            packed_for_one_run(artifact, values, {}) | (weights.packed(artifact) if weights else {})
        ),
    )
    bound, (now, _loaded) = executable.bind(packed), _counter()
    phase("the first call", lambda: bound.run({}, {}))
    seconds, cycles = [], []
    started, first = time.perf_counter(), now()
    for _ in range(WARM - 1 + TIMED):
        executable.counters = np.zeros((len(artifact.launches), 2), np.int64)
        before = time.perf_counter()
        bound.run({}, {})
        seconds.append(time.perf_counter() - before)
        cycles.append(executable.counters[:, 0])
    rate = max(now() - first, 1) / ((time.perf_counter() - started) * 1e6)
    calls = np.array(seconds[-TIMED:]) * 1e6
    launches = (np.median(cycles[-TIMED:], axis=0) / rate).tolist()
    spread = float(np.median(calls)), float(calls.min()), float(calls.max())
    return Timing(*spread, launches, phases, threads, os.getloadavg()[0])
