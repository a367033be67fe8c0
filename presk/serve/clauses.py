"""Acts on the clauses of an `inference serve` block, or says what is done instead."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from presk.driver.options import chip_for
from presk.numerics.cpus import CPUS
from presk.runtime.cpu import missing_features
from presk.serve.source import Settings
from presk.support.diagnostics import UsageError
from presk.support.signature import Serving
from presk.support.step import MOST_BATCH

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}


@dataclass(frozen=True)
class Batching:
    most: int = 16
    patience: float = 0.0
    """The seconds for which an idle server waits for a batch to fill."""
    is_static: bool = False
    """Whether a batch ends before the next starts."""


def batching_of(serving: Serving | None, most: int | None = None) -> Batching:
    """That of the block; `most` is the flag, which overrides its size."""
    values = dict(serving.batches if serving else ())
    most = (
        int(values.get("max_batch", values.get("batch", Batching.most))) if most is None else most
    )
    if not 1 <= most <= MOST_BATCH:
        raise UsageError(f"`batching`: a batch has from 1 to {MOST_BATCH} requests, not {most}")
    wait = re.fullmatch(r"(.*?)(ns|us|ms|s)", timeout := str(values.get("timeout", "0s")))
    try:
        patience = float(wait[1] if wait else "") * _SECONDS[wait[2] if wait else "s"]
    except ValueError:
        raise UsageError(f"`batching`: the timeout {timeout} is not in ns, us, ms or s") from None
    clause = dict(serving.clauses if serving else ()).get("batching", "")
    return Batching(most, patience, clause.startswith("static"))


def honour(clauses: Mapping[str, str], settings: Settings) -> str:
    """Returns the chip to compile for. A flag overrides its clause, silently."""
    shown = {name: f"`{name} = {' '.join(text.split())}`" for name, text in clauses.items()}
    is_exact = settings.backend == "interp"
    is_wider = re.match(r"static\b(?!.*=\s*1\b)", clauses.get("batching", ""), re.S)
    if is_wider and not settings.many_prompts:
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
