"""Chooses the next token from a row of logits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from presk.support import keys
from presk.support.diagnostics import UsageError, error

_KEYS_AT_ONCE = 256
BLOCK = 256
_DOUBT = 2.0**-16
"""Far more of the total than rounding the weights to `f32` moves a running sum."""


class Weighed(NamedTuple):
    """A row of logits, weighed in `f32` or better."""

    blocks: np.ndarray
    """The sum of each `BLOCK` of weights."""
    largest: float


@dataclass(frozen=True)
class Sampling:
    temperature: float | None = None
    """None leaves it to the program, else 1. At 0 the largest logit wins."""
    seed: int = 0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            message = f"the temperature must be a finite number, 0 or more; got {self.temperature}"
            raise error("E7001", message)
        if not 0 <= self.seed <= keys.MAX_SEED:
            raise UsageError(f"the seed must be from 0 to {keys.MAX_SEED}; got {self.seed}")
        if self.top_k is not None and self.top_k < 1:
            raise UsageError(f"top-k must be 1 or more; got {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UsageError(f"top-p must be above 0 and at most 1; got {self.top_p}")

    def keys(self) -> Iterator[bytes]:
        """The key of each generated token."""
        for batch in self._key_batches():
            yield from batch

    def uniforms(self) -> Iterator[float]:
        """The draw that `sample` makes from each of those keys."""
        for batch in self._key_batches():
            yield from keys.first_uniforms(batch).tolist()

    @property
    def weighs_all(self) -> bool:
        """Whether the token is drawn from the whole vocabulary."""
        return self.temperature != 0 and self.top_k is None and self.top_p in (None, 1)

    def scale(self, format: type[np.floating]) -> float:
        return min(1 / (self.temperature or 1.0), float(np.finfo(format).max))

    def choose_weighed(self, logits: np.ndarray, weighed: Weighed, uniform: float) -> int:
        """The token of binary64, which no CPU and no exported program will disagree with."""

        def exact(part: np.ndarray) -> np.ndarray:
            return self._weights(part.astype(np.float64), weighed.largest)

        index, margin = _draw_by_blocks(weighed.blocks, lambda part: exact(logits[part]), uniform)
        if margin < _DOUBT:
            weights = exact(logits)
            index, _ = _draw_by_blocks(_block_sums(weights), weights.__getitem__, uniform)
        return index

    def choose(self, logits: np.ndarray, uniforms: Iterator[float]) -> int:
        """What `sample` or `argmax` gives for finite logits, among those that the filters keep."""
        largest = logits.max()
        if self.temperature == 0:
            return int(np.flatnonzero(logits == largest)[-1])
        kept = None
        if self.top_k is not None and self.top_k < len(logits):
            kept = highest(logits, self.top_k)
            logits = logits[kept]
        if self.top_p is not None and self.top_p < 1:
            # NumPy's `exp` differs between CPUs, and in `f32` that can move the nucleus's edge.
            weights = self._weights(logits.astype(np.float64), largest)
            nucleus = _nucleus(weights, self.top_p)
            logits, weights = logits[nucleus], weights[nucleus]
            kept = nucleus if kept is None else kept[nucleus]
        else:
            weights = self._weights(logits, largest)
        index = self.choose_weighed(logits, Weighed(_block_sums(weights), largest), next(uniforms))
        return index if kept is None else int(kept[index])

    def _weights(self, logits: np.ndarray, largest: float) -> np.ndarray:
        with np.errstate(over="ignore", under="ignore"):
            weights = logits - largest
            weights *= self.scale(weights.dtype.type)
            return np.exp(weights, out=weights)

    def _key_batches(self) -> Iterator[list[bytes]]:
        root = keys.key(self.seed)
        return (keys.children(root, first, _KEYS_AT_ONCE) for first in count(1, _KEYS_AT_ONCE))


def highest(values: np.ndarray, how_many: int) -> np.ndarray:
    """The places of the highest values, in order. Of equal ones the last win, as in `argmax`."""
    least = np.partition(values, -how_many)[-how_many]
    places = np.flatnonzero(values >= least)
    return np.delete(places, np.flatnonzero(values[places] == least)[: len(places) - how_many])


def _nucleus(weights: np.ndarray, share: float) -> np.ndarray:
    """The places of the fewest weights that make up `share` of the total."""
    total = _block_sums(weights).sum()
    # The weights below this together are less than what is left out, so they need no sorting.
    candidates = np.flatnonzero(weights >= float((1 - share) * total / len(weights)))
    running = np.cumsum(np.sort(weights[candidates])[::-1], dtype=np.float64)
    how_many = min(int(np.searchsorted(running, share * total)) + 1, len(candidates))
    return candidates[highest(weights[candidates], how_many)]


def _draw_by_blocks(
    sums: np.ndarray, weights_of: Callable[[slice], np.ndarray], uniform: float
) -> tuple[int, float]:
    """The least index whose running sum exceeds `uniform` times the total, found block by block.

    With it comes the share of the total by which a sum would have to move to change that.
    """
    blocks = sums.cumsum()
    target = uniform * blocks[-1]
    block = _first_above(blocks, target)
    within = weights_of(slice(block * BLOCK, (block + 1) * BLOCK)).cumsum(dtype=np.float64)
    target -= blocks[block - 1] if block else 0
    index = _first_above(within, target)
    margin = min(within[index] - target, target - (within[index - 1] if index else 0))
    return block * BLOCK + index, float(margin / blocks[-1])


def _block_sums(weights: np.ndarray) -> np.ndarray:
    return np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)).astype(np.float64)


def _first_above(running: np.ndarray, target: float) -> int:
    """If rounding leaves none above, the last that added anything."""
    above = running.searchsorted(target, side="right")
    return int(above if above < len(running) else np.searchsorted(running, running[-1]))
