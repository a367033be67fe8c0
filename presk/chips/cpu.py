"""The chips that run on a CPU."""

from __future__ import annotations

from typing import ClassVar

from presk.chips.shim import Decompose, Fused, Native, Refuse, Shim
from presk.runtime.cpu import resolve_cpu

_MAX_PARTS = 16
"""Each part keeps a tile, and together they should stay in a core's own cache."""


class CpuShim(Shim):
    ANSWERS: ClassVar = {
        "nest": Native(),
        "chain": Native(),
        "epilogue": Native(),
        "gated": Native(),
        "rows": Native(),
        "attention": Native(),
    }

    def __init__(self, level: str) -> None:
        self._level = level

    def name(self) -> str:
        return f"cpu:{self._level}"

    def fits(self, op: Fused) -> Refuse | None:
        return Refuse(f"it has over {_MAX_PARTS} parts") if len(op.parts) > _MAX_PARTS else None


class UnfusedShim(CpuShim):
    """This machine with a kernel for each nest: what fusion is tested and measured against."""

    ANSWERS: ClassVar = {**dict.fromkeys(CpuShim.ANSWERS, Decompose()), "nest": Native()}

    def name(self) -> str:
        return f"{super().name()}:unfused"


def find_shim(chip: str) -> Shim:
    level = resolve_cpu(chip).name
    return UnfusedShim(level) if chip == "unfused" else CpuShim(level)
