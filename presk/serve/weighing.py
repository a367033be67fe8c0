"""Weighs a large vocabulary in compiled code. NumPy would take a tenth of a small model's step."""

from __future__ import annotations

import math
from functools import cache
from pathlib import Path

import numpy as np

from presk.driver.build import Builder
from presk.driver.options import Options
from presk.runtime.calls import Call, Recycler
from presk.runtime.executable import Executable
from presk.serve.sampling import BLOCK, Sampling, Weighed

LEAST_VOCABULARY = 8192
"""Below it, compiling is not worth its time."""


class Weigher:
    """May be used from several threads."""

    def __init__(self, vocab: int, threads: int | None) -> None:
        built = Builder(Path(__file__).with_name("weigh.psk")).build(Options("weigh"))
        bound = Executable(built.artifact, threads).bind({})
        count, rest = divmod(vocab, BLOCK)
        self._whole = vocab - rest
        self._call = Call(
            bound, {}, ("blocks", "rest", "scale"), {"N": count, "M": rest}, Recycler()
        )

    def weigh(self, logits: np.ndarray, sampling: Sampling) -> Weighed | None:
        """None if a logit is `inf` or `nan`."""
        parts = logits[: self._whole].reshape(-1, BLOCK), logits[self._whole :]
        scale = np.array(sampling.scale(np.float32), np.float32)
        (sums, rest, largest, least), _ = self._call.run((*parts, scale))
        if not math.isfinite(float(largest) - float(least)):
            return None
        return Weighed(np.concatenate((sums, rest[None]), dtype=np.float64), float(largest))


weigher_of = cache(Weigher)
