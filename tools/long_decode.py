"""Shows the time for a token, and the growth of resident memory, as a sequence gets longer.

The models are one layer of attention with a window of 1,024 positions and without one, and
examples/state_space.psk. Linux only.
"""

from __future__ import annotations

import mmap
import tempfile
import time
from pathlib import Path

import numpy as np

from presk.driver.compilation import Compilation
from presk.runtime.executable import Executable
from presk.runtime.sequence import Sequence
from presk.support.seeded import draw_inputs

STATE_SPACE = Path(__file__).parents[1] / "examples" / "state_space.psk"
ATTENTION = """
import "std/nn" as nn
dim B
dim T
module Model {
  param table : ℝ[vocab: 256, head: 4, hd: 64]  init = normal(std = 0.5)
  fn apply(ids : idx[256][batch: B, seq: T]) =
    let x = table[vocab: ids]
    nn.attention(x, sin(x), cos(x), causal_mask(seq: T%s))
}
"""


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def follow(name: str, path: Path, lengths: tuple[int, ...]) -> None:
    step = Compilation(path).with_options(entry="Model.apply", dims=(("B", 1),), cached=True)
    weights = draw_inputs(step.signature, 0, {"T": 1})
    del weights["ids"]
    sequence, first = Sequence(Executable(step.artifact, 1), weights), None
    for length in lengths:
        sequence.feed({"ids": np.arange(sequence.length, length)[:, None] % 256})
        times = []
        for token in range(256):
            start = time.perf_counter()
            sequence.feed({"ids": np.array([[token]])})
            times.append(time.perf_counter() - start)
        first = first or resident_megabytes()
        grown = resident_megabytes() - first
        print(f"{name:12} {length:7} tokens {np.median(times) * 1e6:6.0f} µs {grown:+6.1f} MB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "attention.psk"
        path.write_text(ATTENTION % ", window: 1024", "utf-8")
        follow("window", path, (2000, 16_000, 128_000))
        path.write_text(ATTENTION % "", "utf-8")
        follow("no window", path, (1000, 2000, 16_000))
    follow("state space", STATE_SPACE, (2000, 16_000, 128_000))


if __name__ == "__main__":
    main()
