"""Refuses an allocation that the machine cannot make, before it is tried."""

from __future__ import annotations

import functools
import os
from contextlib import suppress

from presk.support.diagnostics import error

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def machine_memory() -> int:
    """The bytes of physical memory, or a container's limit if that is lower."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError), open(path) as file:
            sizes.append(int(file.read()))
    return min(sizes)


def require_memory(needed: int, purpose: str) -> None:
    if needed > machine_memory():
        message = f"{purpose} needs {needed:,} bytes of memory"
        raise error("E7001", f"{message}, and this machine has {machine_memory():,}")
