"""Refuses an allocation that the machine cannot make, before it is tried."""

from __future__ import annotations

import functools
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager

from presk.support import cgroups
from presk.support.diagnostics import error

_ranks = 1


@functools.cache
def machine_memory() -> int:
    """The bytes of physical memory, or a lower limit: that of a cgroup, or of `ulimit -v`."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *cgroups.memory_limits()]
    sizes = [size // _ranks for size in sizes]
    addresses = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(sizes + [addresses] * (addresses != resource.RLIM_INFINITY))


@contextmanager
def divided_among(ranks: int) -> Iterator[None]:
    """Meanwhile this process counts on its share alone. `ulimit -v` is its own already."""
    global _ranks
    before, _ranks = _ranks, ranks
    machine_memory.cache_clear()
    try:
        yield
    finally:
        _ranks = before
        machine_memory.cache_clear()


def require_memory(needed: int, purpose: str) -> None:
    if needed > machine_memory():
        message = f"{purpose} needs {needed:,} bytes of memory"
        each = f" for each of its {_ranks} ranks" * (_ranks > 1)
        raise error("E7001", f"{message}, and this machine has {machine_memory():,}{each}")
