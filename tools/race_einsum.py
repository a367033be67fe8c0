"""Races a 1024³ product and seeded random `ein`s against PyTorch, in one process.

    python tools/race_einsum.py --seed 7 --count 30

Both sides are called from Python, take row-major `f32` arrays and return one. A time is the median
of calls in several turns, and each result is compared with PyTorch's.
"""

from __future__ import annotations

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import presk
from presk.tune.machine.einsums import Einsum, random_einsums

_TURNS, _TURN_SECONDS = 2, 0.04
_CLOSE = 0.95
_SETTLE = 0.08
"""Seconds of untimed calls: the other side's workers stop spinning, and these find their cores."""


def _race(*calls: Callable[[], object]) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(_TURNS):
        for call, own in zip(calls, times):
            end = time.perf_counter() + _SETTLE
            while time.perf_counter() < end:
                call()
            end, enough = time.perf_counter() + _TURN_SECONDS, len(own) + 8
            while (started := time.perf_counter()) < end or len(own) < enough:
                call()
                own.append(time.perf_counter() - started)
    return [statistics.median(own) for own in times]


def _ratio(case: Einsum, function: presk.Function) -> float:
    import torch

    arrays = case.operands()
    tensors = [torch.from_numpy(each) for each in arrays]

    def peer() -> torch.Tensor:
        return torch.einsum(case.subscripts, *tensors).contiguous()

    expected = peer().numpy()
    np.testing.assert_allclose(function(*arrays), expected, atol=1e-4 * np.abs(expected).max())
    ours, theirs = _race(lambda: function(*arrays), peer)
    rates = "".join(f"{case.flops / seconds / 1e9:8.1f}" for seconds in (ours, theirs))
    print(f"{case!s:62}{case.flops / 1e6:8.0f}{rates}{theirs / ours:7.2f}", flush=True)
    return theirs / ours


def _compiled(case: Einsum, is_open: bool, threads: int) -> presk.Function:
    name = "".join(letter if letter.isalnum() else "_" for letter in f"{case} {is_open}")
    path = Path(tempfile.gettempdir(), "presk-einsums", f"{name}.psk")
    path.parent.mkdir(exist_ok=True)
    path.write_text(case.source("f", "".join(case.lengths) * is_open), "utf-8")
    return presk.compile(path, "f", threads=threads)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--open", action="store_true", help="leave all lengths to run time")
    parser.add_argument("--compile-only", action="store_true", help="fill the cache, and stop")
    flags = parser.parse_args()
    square = Einsum("ik,kj->ij", dict.fromkeys("ijk", 1024))
    cases = [square, *random_einsums(flags.seed, flags.count)]
    functions = [_compiled(case, flags.open, flags.threads) for case in cases]
    if flags.compile_only:
        return
    import torch

    torch.set_num_threads(flags.threads)
    print(f"{'GFLOP/s':62}{'MFLOP':>8}{'presk':>8}{'PyTorch':>8}{'ratio':>7}")
    _, *ratios = map(_ratio, cases, functions)
    if ratios:
        mean = math.exp(statistics.fmean(map(math.log, ratios)))
        slow = f"{sum(ratio < _CLOSE for ratio in ratios)} below {_CLOSE}"
        print(f"random eins: least {min(ratios):.2f}, geometric mean {mean:.2f}, {slow}")


if __name__ == "__main__":
    main()
