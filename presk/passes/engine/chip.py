"""The chip that the engine's passes work for, and its refusals."""

from __future__ import annotations

from presk.chips.engine import EngineShim
from presk.chips.registry import find_chip
from presk.support.diagnostics import PreskError, UsageError, error
from presk.support.spans import Origin


def engine_chip(name: str) -> EngineShim:
    if not isinstance(shim := find_chip(name), EngineShim):
        raise UsageError(f"the chip `{name}` is no engine; use engine, or engine:BUILD")
    return shim


def refusal(why: str, origin: Origin | None) -> PreskError:
    return error("E7005", f"the engine cannot run this: {why}", origin and origin.span, "refused")
