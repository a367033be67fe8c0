"""Diagnostics as Python's warnings."""

from __future__ import annotations

import warnings

from presk.support.diagnostics import Diagnostic, PreskError


def warn(diagnostic: Diagnostic, category: type[Warning], stacklevel: int) -> None:
    """`stacklevel` counts from the caller, as that of `warnings.warn` does."""
    warnings.warn(str(PreskError([diagnostic])), category, stacklevel + 1)
