"""Runs kernels on buffers that lie against pages which nothing may touch.

A stray access ends the process with SIGSEGV, so call this in a process of its own.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np

from presk.runtime.arena import padded
from presk.runtime.artifact import Artifact
from presk.runtime.executable import Executable, Plan
from presk.runtime.threads import pool_of

SIDES = ("end", "start")
_LEAST_GAP = 1 << 20
"""A stray row may lie far more than one page away."""
_GIVEN, _RETURNED = ("parameter", "input", "state", "check"), ("result", "state", "check")

_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class GuardedMemory:
    """Buffers full of NaN. On the given `side` of each, the very next byte is protected."""

    def __init__(self, sizes: Sequence[int], side: str) -> None:
        spans = [padded(size, mmap.PAGESIZE) for size in sizes]
        gap = max([_LEAST_GAP, *spans])
        total = sum(spans) + gap * (len(spans) + 1)
        self._map = mmap.mmap(-1, total, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        at = np.frombuffer(self._map, np.uint8).ctypes.data
        _protect(at, total, 0)
        self.addresses: list[int] = []
        for size, span in zip(sizes, spans):
            _protect(at := at + gap, span, mmap.PROT_READ | mmap.PROT_WRITE)
            ctypes.memset(at, 0xFF, span)
            self.addresses.append(at + (span - size) * (side == "end"))
            at += span


def _protect(address: int, size: int, access: int) -> None:
    start = address - address % mmap.PAGESIZE
    if size and _mprotect(start, address + size - start, access):
        raise OSError(ctypes.get_errno(), "mprotect failed")


class GuardedExecutable(Executable):
    """Every buffer has pages of its own, and the inputs and weights are read-only."""

    def __init__(self, artifact: Artifact, threads: int = 1) -> None:
        super().__init__(artifact, threads)
        self.side: str | None = SIDES[0]
        """None runs in the runtime's own memory."""

    def call(self, table: int) -> None:
        pool_of(self.threads, self._library).run(self._library, table)

    def execute(self, plan: Plan, table: np.ndarray) -> None:
        if self.side is None:
            return super().execute(plan, table)
        buffers, first = self.artifact.buffers, len(plan.dims)
        sizes = [
            size + padded(size) * (self.threads - 1) * (buffer.role == "scratch")
            for buffer, size in zip(buffers, plan.sizes)
        ]
        memory = GuardedMemory(sizes, self.side)
        places = list(zip(buffers, sizes, table[first:].tolist(), memory.addresses))
        for buffer, size, given, own in places:
            if buffer.role in _GIVEN:
                ctypes.memmove(own, given, size)
            if buffer.role in ("parameter", "input"):
                _protect(own, size, mmap.PROT_READ)
        guarded = np.array([*table[:first], *memory.addresses], np.int64)
        self.call(guarded.ctypes.data)
        for buffer, size, given, own in places:
            if buffer.role in _RETURNED:
                ctypes.memmove(given, own, size)
