"""The chip that runs everything whole."""

from __future__ import annotations

from pathlib import Path
from typing import ClassVar

from presk.chips.contract import Contract
from presk.chips.graph import Graph, Group
from presk.chips.shim import Answer, Native, Refuse, Shim


class ReferenceShim(Shim):
    """Shows all that the rules find. It alone need not answer for each class by name."""

    FAMILIES: ClassVar = Path(__file__).with_name("KERNEL_FAMILIES.toml")

    def name(self) -> str:
        return "reference"

    def supports(self, kind: str) -> Answer:
        return Native()

    def fits(self, op: Group, graph: Graph) -> Refuse | None:
        return None

    def numerics(self) -> Contract:
        return Contract("the meaning")
