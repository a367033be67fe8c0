"""Declared pipelines: for each family of kernels, the format of every step of its ops."""

from presk.chips.families.family import Family, Unresolved
from presk.chips.families.loading import load_families, parse_families
from presk.chips.families.tables import Declared, Key

__all__ = ["Declared", "Family", "Key", "Unresolved", "load_families", "parse_families"]
