"""Refuses an allocation that the machine cannot make, before it is tried."""

from __future__ import annotations

import functools
import os
import resource

from presk.support import cgroups
from presk.support.diagnostics import error


@functools.cache
def machine_memory() -> int:
    """The bytes of physical memory, or a lower limit: that of a cgroup, or of `ulimit -v`."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *cgroups.memory_limits()]
    addresses = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(sizes + [addresses] * (addresses != resource.RLIM_INFINITY))


def require_memory(needed: int, purpose: str) -> None:
    if needed > machine_memory():
        message = f"{purpose} needs {needed:,} bytes of memory"
        raise error("E7001", f"{message}, and this machine has {machine_memory():,}")
