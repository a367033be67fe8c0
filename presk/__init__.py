"""presk: a compiler for neural networks written as mathematics over the reals."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from presk.api.conformance import conform
    from presk.api.function import Function, compile
    from presk.api.model import Model, load
    from presk.support.diagnostics import PreskError

__all__ = ["Function", "Model", "PreskError", "compile", "conform", "load"]

# Imported at first use, so that the command line pays only for what it runs.
_HOMES = {
    "Function": "presk.api.function",
    "compile": "presk.api.function",
    "conform": "presk.api.conformance",
    "Model": "presk.api.model",
    "load": "presk.api.model",
    "PreskError": "presk.support.diagnostics",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("presk")
    if name not in _HOMES:
        raise AttributeError(f"module 'presk' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
