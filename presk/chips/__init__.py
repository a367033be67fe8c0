"""What each chip runs whole, and at what precision."""

from presk.analysis.nests import Nest
from presk.chips.contract import Activations, Attention, Bound, Contract, Kept
from presk.chips.cpu import CpuShim
from presk.chips.graph import Graph, Group
from presk.chips.registry import chip_names, find_chip, register_chip, register_class, registered
from presk.chips.shim import (
    After,
    Answer,
    Before,
    Decompose,
    End,
    Linking,
    Native,
    Refuse,
    Rule,
    Shim,
    allows,
)

__all__ = [
    "Activations",
    "After",
    "Answer",
    "Attention",
    "Before",
    "Bound",
    "Contract",
    "CpuShim",
    "Decompose",
    "End",
    "Graph",
    "Group",
    "Kept",
    "Linking",
    "Native",
    "Nest",
    "Refuse",
    "Rule",
    "Shim",
    "allows",
    "chip_names",
    "find_chip",
    "register_chip",
    "register_class",
    "registered",
]
