"""The limits that Linux sets on this process's group: a container's, a service's or a job's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def memory_limits() -> Iterator[int]:
    """In bytes."""
    for folder in _folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            yield from _numbers(folder / name)


def core_limits() -> Iterator[int]:
    """Quotas of time, rounded up to whole cores."""
    for folder in _folders("cpu"):
        older = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        match _numbers(folder / "cpu.max") or older:
            case [quota, period] if quota > 0 and period > 0:
                yield -(-quota // period)


def _folders(controller: str) -> set[Path]:
    """The group and all above it, in both versions. A container may see its own as the root."""
    folders = {_ROOT, _ROOT / controller}
    with suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text(errors="surrogateescape").splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            if ".." not in group.parts and (
                not controllers or controller in controllers.split(",")
            ):
                root = _ROOT / controller if controllers else _ROOT
                folders.update(root / each for each in (group, *group.parents))
    return folders


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_bytes().split()]
    except (OSError, ValueError):  # `max` is no limit
        return []
