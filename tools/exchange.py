"""Times the exchange of one step's gradients between the ranks of `presk train`.

mpiexec -n 2 python tools/exchange.py [PARAMETERS ...]
"""

from __future__ import annotations

import statistics
import sys
import time

import numpy as np

from presk.train.ranks import Ranks, launched_ranks

SIZES = (1, 810_000, 2_420_000, 10_700_000)
ROUNDS = 60


def seconds_of(ranks: Ranks, parameters: int) -> list[float]:
    """Of each round, for the slowest rank."""
    gradient, own = np.empty(parameters, np.float32), []
    for _ in range(ROUNDS):
        gradient.fill(1)
        ranks.gather(None)
        started = time.perf_counter()
        ranks.add(gradient)
        own.append(time.perf_counter() - started)
    assert (gradient == ranks.size).all()
    return [max(each) for each in zip(*ranks.gather(own))]


def main() -> None:
    if (ranks := launched_ranks()).size == 1:
        sys.exit("start it with mpiexec -n 2")
    for parameters in list(map(int, sys.argv[1:])) or SIZES:
        seconds = seconds_of(ranks, parameters)
        least, median = min(seconds), statistics.median(seconds)
        if ranks.leads:
            print(
                f"{parameters:>12,} parameters: least {1e3 * least:8.3f} ms"
                f" ({4 * parameters / least / 1e9:.2f} GB/s), median {1e3 * median:8.3f} ms"
            )


if __name__ == "__main__":
    main()
