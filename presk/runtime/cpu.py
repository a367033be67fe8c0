"""Chooses the level of CPU, from this machine's features and `PRESK_CPU`."""

from __future__ import annotations

import os
from functools import cache

from presk.numerics.cpus import CPUS, Cpu
from presk.support.diagnostics import UsageError


@cache
def _features() -> frozenset[str]:
    import llvmlite.binding as llvm

    try:
        return frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)
    except RuntimeError:  # LLVM cannot ask this system
        return frozenset()


def missing_features(cpu: Cpu) -> list[str]:
    return [feature for feature in cpu.features if feature not in _features()]


def resolve_cpu(chip: str = "cpu") -> Cpu:
    """The level that `chip` names. Any other chip has that of `PRESK_CPU` or of this machine."""
    name = chip if chip in CPUS else os.environ.get("PRESK_CPU")
    if not name:
        return next(cpu for cpu in CPUS.values() if not missing_features(cpu))
    if name not in CPUS:
        raise UsageError(f"PRESK_CPU is `{name}`; the levels of CPU are {', '.join(CPUS)}")
    return CPUS[name]


def require_cpu(name: str) -> None:
    if missing := missing_features(CPUS[name]):
        raise UsageError(f"this machine cannot run {name} code: its CPU lacks {', '.join(missing)}")
