"""Times the spellings of a layer norm and of attention in spellings.psk against each other.

The rounds are interleaved, and each spelling's time is its median. Exits 1 if the slowest of a
kind takes over 1.1 times as long as the fastest. A norm by a contraction may take 1.5 times: its
sum of squares has another order, which needs the rows transposed.
"""

from __future__ import annotations

import argparse
import itertools
import re
import statistics
import time
from pathlib import Path

import numpy as np

from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.runtime.executable import Executable

SOURCE = Path(__file__).with_suffix(".psk")
LIMIT, LIMITS = 1.1, {"norm_dot": 1.5}


def compare(entries: list[str], options: argparse.Namespace) -> bool:
    """Whether each is within its limit."""
    dims, random = {"T": options.length}, np.random.default_rng(0)
    source = Compilation(SOURCE, Options(chip=options.chip))
    artifacts = {entry: source.with_options(entry=entry).artifact for entry in entries}
    arguments = {
        buffer.name: random.standard_normal(buffer.lengths(dims), np.float32)
        for buffer in artifacts[entries[0]].buffers
        if buffer.role == "input"
    }
    runs = {entry: Executable(artifact, options.threads) for entry, artifact in artifacts.items()}
    results = [run.run(arguments, dims)[0] for run in runs.values()]
    seconds: dict[str, list[float]] = {entry: [] for entry in entries}
    for _, (entry, run) in itertools.product(range(options.rounds), runs.items()):
        started = time.perf_counter()
        run.run(arguments, dims)
        seconds[entry].append(time.perf_counter() - started)
    medians = {entry: statistics.median(times) for entry, times in seconds.items()}
    for (entry, median), result in zip(medians.items(), results):
        kernels, gap = len(artifacts[entry].launches), np.abs(result - results[0]).max()
        ratio = median / min(medians.values())
        print(f"{entry:24}{kernels:8}{median * 1e3:9.3f}{ratio:7.2f}{gap:10.1e}")
    return all(x <= LIMITS.get(e, LIMIT) * min(medians.values()) for e, x in medians.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=512, help="rows, or positions")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=51)
    parser.add_argument("--chip", default="cpu")
    options = parser.parse_args()
    entries = re.findall(r"^fn (\w+)", SOURCE.read_text(encoding="utf-8"), re.MULTILINE)
    print(f"{'spelling':24}{'kernels':>8}{'ms':>9}{'ratio':>7}{'gap':>10}")
    kinds = itertools.groupby(entries, lambda entry: entry.partition("_")[0])
    raise SystemExit(not all([compare(list(same), options) for _, same in kinds]))


if __name__ == "__main__":
    main()
