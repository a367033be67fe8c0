"""Memory for runs: one arena, in which buffers whose lifetimes are apart share bytes."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from presk.numerics.buffers import SCRATCH_ALIGNMENT

_HUGE_PAGE = 2 << 20
_STAGGER = 3 * SCRATCH_ALIGNMENT
"""Between buffers, so that equal indices of equal tensors do not fall in one set of the cache."""


def padded(size: int, alignment: int = SCRATCH_ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def aligned_zeros(size: int, sparse: bool = False) -> np.ndarray:
    """Bytes that cost memory once they are touched: in huge pages, unless few will be."""
    huge = size >= _HUGE_PAGE // 2 and not sparse
    reserved = padded(size, _HUGE_PAGE) + _HUGE_PAGE if huge else size or 1
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
    try:
        memory = mmap.mmap(-1, reserved, flags)
    except (OSError, OverflowError):
        raise MemoryError from None
    with suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    start = -array.ctypes.data % _HUGE_PAGE if huge else 0
    return array[start : start + size]


def place(sizes: Sequence[int], lifetimes: Sequence[tuple[int, ...]]) -> tuple[list[int], int]:
    """Offsets, and the size of the arena. In order of birth, each takes the first gap that fits."""
    spans = [lifetime or (0, 1 << 62) for lifetime in lifetimes]
    offsets, total = [0] * len(sizes), 0
    alive: list[tuple[int, int, int]] = []
    for n in sorted(range(len(sizes)), key=lambda n: (spans[n][0], -spans[n][1])):
        (birth, death), size, start = spans[n], padded(sizes[n]) + _STAGGER, 0
        alive = sorted(taken for taken in alive if taken[2] >= birth)
        for begin, end, _ in alive:
            if start + size <= begin:
                break
            start = end
        alive.append((start, start + size, death))
        offsets[n], total = start, max(total, start + size)
    return offsets, total
