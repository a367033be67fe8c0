"""The chips that run on a CPU."""

from __future__ import annotations

from pathlib import Path
from typing import ClassVar

from presk.chips.contract import Contract
from presk.chips.graph import Graph, Group
from presk.chips.shim import Answer, Decompose, Native, Refuse, Shim
from presk.runtime.cpu import resolve_cpu

_MAX_NESTS = 16
"""Each nest keeps a tile, and together they should stay in a core's own cache."""


class CpuShim(Shim):
    """A level of CPU; by default this machine's."""

    ANSWERS: ClassVar[dict[str, Answer]] = {
        "chain": Native(),
        "epilogue": Native(),
        "gated": Native(),
        "rotation": Native(),
        "softmax": Native(),
        "add_norm": Native(),
        "norm": Native(),
        "rows": Native(),
        "attention": Native(),
        # A tile would be a whole row of logits, so one thread would read all of the head.
        "head_argmax": Decompose(),
        "quantizing": Native(),
    }
    FAMILIES: ClassVar = Path(__file__).with_name("KERNEL_FAMILIES.toml")

    def __init__(self, level: str | None = None) -> None:
        self.level = level or self.level

    def name(self) -> str:
        return f"cpu:{resolve_cpu(self.level).name}"

    def fits(self, op: Group, graph: Graph) -> Refuse | None:
        if len(op.nests) > _MAX_NESTS:
            return Refuse(f"it has over {_MAX_NESTS} nests")
        if op.kind == "quantizing" and op.count("contract"):
            return Refuse("threads would no longer share the columns of its contraction")
        return None

    def numerics(self) -> Contract:
        return Contract("the realization")


class UnfusedShim(CpuShim):
    """This machine with a kernel for each nest: what fusion is tested and measured against."""

    ANSWERS: ClassVar[dict[str, Answer]] = dict.fromkeys(CpuShim.ANSWERS, Decompose())

    def name(self) -> str:
        return f"{super().name()}:unfused"
