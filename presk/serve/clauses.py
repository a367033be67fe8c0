"""Acts on the clauses of an `inference serve` block, or says what is done instead."""

from __future__ import annotations

import os
import re

from presk.driver.options import chip_for
from presk.numerics.cpus import CPUS
from presk.runtime.cpu import missing_features
from presk.serve.source import Settings


def honour(clauses: dict[str, str], settings: Settings) -> str:
    """Returns the chip to compile for. A flag overrides its clause, silently."""
    shown = {name: f"`{name} = {' '.join(text.split())}`" for name, text in clauses.items()}
    is_exact = settings.backend == "interp"
    if re.match(r"static\b(?!.*=\s*1\b)", clauses.get("batching", ""), re.S):
        settings.note(f"{shown['batching']}: there is one prompt, so the batch is 1")
    if "cache" in clauses and settings.cache:
        if is_exact:
            settings.note(f"{shown['cache']}: the interpreter recomputes the context instead")
        elif re.search(r"\baxis\s+(?!seq\b)\w", clauses["cache"]):
            settings.note(f"{shown['cache']}: the context grows along `seq`; caching along that")
    if "target" not in clauses or is_exact or settings.chip or os.environ.get("PRESK_CPU"):
        return chip_for(settings.backend, settings.chip)
    for name in re.findall(r"cpu\s*\(\s*(\w+)", clauses["target"]):
        if name in CPUS and not missing_features(CPUS[name]):
            return name
    settings.note(f"{shown['target']}: no such target is here; running on this machine's CPU")
    return "cpu"
