"""Checks the certificate of a realization that is read, so that its users need not."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from presk.support.diagnostics import Diagnostic
from presk.support.records import at, require_version, typed

VERSION = 1

NAMES = {
    "kl": "KL",
    "top1": "top-1 changes",
    "rel_error": "relative error",
    "abs_error": "absolute error",
}


def check_certificate(given: Any) -> None:
    """A fault is a `ValueError` that names the key. Keys that nothing reads are passed over."""
    require_version(_object(given), VERSION)
    _claim(given)
    for other in at("others", lambda x: typed(x, list, "a list"), given.get("others", [])):
        at("others", _claim, other)
    _require(given, _count, "samples", "weight_bytes")
    _require(given, lambda context: context is None or _count(context), "context")
    _require(given, lambda data: _require(_object(data), _text, "what"), "data")
    if "top1_changed" in given:
        _require(given, _number, "top1_changed", "p99", "worst")
    at("flags", lambda flags: [*map(_text, typed(flags, list, "a list"))], given.get("flags", []))
    at("weights", _text, given.get("weights", ""))


def other_bits(certified: Sequence[str] | None, flags: Sequence[str]) -> list[Diagnostic]:
    """A warning, if a run's `flags` are not those that its certificate lists."""
    if certified is None or list(certified) == list(flags):
        return []
    then, now = (
        f"with {' '.join(own)}" if own else f"without {' '.join(other)}"
        for own, other in ((certified, flags), (flags, certified))
    )
    message = f"the certificate was measured {then}, and does not hold for the bits {now}"
    return [Diagnostic("W0007", message, help="give the same flags, or solve again with these")]


def _claim(given: Any) -> None:
    _require(_object(given), _text, "metric")
    if given["metric"] not in NAMES:
        raise ValueError(f"`metric` must be one of {', '.join(NAMES)}")
    _require(given, _number, "budget", "measured")
    _require(given, lambda limit: limit is None or _number(limit), "upper95")
    if not 0 < given["budget"] <= sys.float_info.max:
        raise ValueError("`budget` must be finite and above 0")


def _require(record: dict[str, Any], check: Any, *keys: str) -> None:
    for key in keys:
        if key not in record:
            raise ValueError(f"the key `{key}` is missing")
        at(key, check, record[key])


def _object(given: Any) -> dict[str, Any]:
    return typed(given, dict, "an object")


def _text(given: Any) -> None:
    typed(given, str, "a string")


def _number(given: Any) -> None:
    if type(typed(given, int | float, "a number")) is int and abs(given) > sys.float_info.max:
        raise ValueError("the number is too large")


def _count(given: Any) -> None:
    if not 0 <= typed(given, int, "a natural number") < 2**63:
        raise ValueError("expected a natural number below 2^63")
