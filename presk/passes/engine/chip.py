"""The chip that the engine's passes work for, and its refusals."""

from __future__ import annotations

from presk.chips.engine import EngineShim
from presk.chips.registry import find_chip
from presk.support.diagnostics import Diagnostic, Label, PreskError, UsageError
from presk.support.spans import Origin


def engine_chip(name: str) -> EngineShim:
    if not isinstance(shim := find_chip(name), EngineShim):
        raise UsageError(f"the chip `{name}` is no engine; use engine, or engine:BUILD")
    return shim


def refusal(why: str, origin: Origin | None) -> PreskError:
    """Of an operation in a library, it also shows the call in the program's own file."""
    spans = []
    while origin is not None:
        spans.append(origin.span)
        origin = origin.call and origin.call.origin
    labels = [Label(span, "refused") for span in spans[:1]]
    if spans and spans[0].file != spans[-1].file:
        labels.append(Label(next(s for s in spans if s.file == spans[-1].file), "called here"))
    return PreskError([Diagnostic("E7005", f"the engine cannot run this: {why}", tuple(labels))])
