"""Memory for runs: one arena, in which buffers whose lifetimes are apart share bytes."""

from __future__ import annotations

import mmap
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from presk.numerics.buffers import SCRATCH_ALIGNMENT, Buffer

LINE = 64
_HUGE_PAGE = 2 << 20
_STAGGER = 3 * SCRATCH_ALIGNMENT
"""Between buffers, so that equal indices of equal tensors do not fall in one set of the cache."""
_STAGGERED = 16 << 10
"""Smaller buffers do not fill a set."""
_RETRIES, _RETRIED_BUFFERS = 48, 4096
_FOREVER = 1 << 50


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


def place(
    sizes: Sequence[int], lifetimes: Sequence[tuple[int, ...]], alignment: int = LINE
) -> tuple[list[int], int]:
    """Offsets, and the size of the arena: the best of a few orders of taking the lowest gap."""
    spans = np.array([lifetime or (0, _FOREVER) for lifetime in lifetimes], np.int64).reshape(-1, 2)
    spaced = [padded(size, alignment) + _STAGGER * (size >= _STAGGERED) for size in sizes]
    best, least = _by_birth(spaced, spans.tolist())
    if sum(spaced) >= _FOREVER or best[1] <= least + least // 50:
        return best
    births, deaths, lengths = spans[:, 0], spans[:, 1], np.array(spaced, np.int64)
    area = lengths * (deaths - births + 1.0)
    for keys in ((births, -lengths), (births, -area), (-lengths, births - deaths), (-deaths,)):
        found = _in_order(np.lexsort(keys).tolist(), lengths, births, deaths)
        best = min(best, found, key=lambda placed: placed[1])
        if best[1] <= least + least // 50:
            return best
    # What ends highest has found no gap, so it goes earlier. That can cycle, unlike a shuffle.
    order, draws = np.lexsort((births, -lengths)).tolist(), random.Random(0)
    for _ in range(min(_RETRIES, _RETRIED_BUFFERS // len(order))):
        if best[1] <= least + least // 16:
            break
        found = _in_order(order, lengths, births, deaths)
        shuffled = sorted(range(len(order)), key=lambda n: -spaced[n] * draws.random())
        other = _in_order(shuffled, lengths, births, deaths)
        best = min(best, found, other, key=lambda placed: placed[1])
        highest = int(np.argmax(lengths + found[0]))
        order = [highest, *(n for n in order if n != highest)]
    return best


def _by_birth(sizes: list[int], spans: list[list[int]]) -> tuple[tuple[list[int], int], int]:
    """Also the most that is alive at once."""
    offsets, total, peak = [0] * len(sizes), 0, 0
    alive: list[tuple[int, int, int]] = []
    for n in sorted(range(len(sizes)), key=lambda n: (spans[n][0], -spans[n][1])):
        (birth, death), size, start = spans[n], sizes[n], 0
        alive = sorted(taken for taken in alive if taken[2] >= birth)
        for begin, end, _ in alive:
            if start + size <= begin:
                break
            start = max(start, end)
        alive.append((start, start + size, death))
        offsets[n], total = start, max(total, start + size)
        peak = max(peak, sum(end - begin for begin, end, _ in alive))
    return (offsets, total), peak


def _in_order(
    order: list[int], sizes: np.ndarray, births: np.ndarray, deaths: np.ndarray
) -> tuple[list[int], int]:
    offsets, is_placed = np.zeros_like(sizes), np.zeros(len(sizes), bool)
    for n in order:
        (met,) = np.nonzero(is_placed & (births <= deaths[n]) & (deaths >= births[n]))
        start, size = 0, int(sizes[n])
        for begin, length in sorted(zip(offsets[met].tolist(), sizes[met].tolist())):
            if start + size <= begin:
                break
            start = max(start, begin + length)
        offsets[n], is_placed[n] = start, True
    return offsets.tolist(), int((offsets + sizes).max())


def place_for_run(
    buffers: Sequence[Buffer], dims: Mapping[str, int], threads: int
) -> tuple[list[int], int]:
    """Of temporaries and scratch."""
    sizes = [
        padded(buffer.size(dims)) * threads if buffer.role == "scratch" else buffer.size(dims)
        for buffer in buffers
    ]
    return place(sizes, [buffer.lifetime for buffer in buffers])
