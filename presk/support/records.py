"""Checks JSON records. A fault is a `ValueError` that names the key."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, TypeVar

from presk.support.diagnostics import UsageError

T = TypeVar("T")


def parse_record(text: str, source: str, read: Callable[[Any], T]) -> T:
    """What `read` makes of the document. Any fault is a `UsageError` that names `source`."""
    try:
        return read(json.loads(text, object_pairs_hook=_without_repeats, parse_float=_number))
    except json.JSONDecodeError as fault:
        raise UsageError(f"{source}:{fault.lineno}:{fault.colno}: {fault.msg}") from None
    except RecursionError:
        raise UsageError(f"{source}: it is nested too deeply") from None
    except ValueError as fault:
        raise UsageError(f"{source}: {fault}") from None


def _number(text: str) -> int | float:
    """Some writers give `8.0` for 8."""
    return int(number) if (number := float(text)).is_integer() else number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key `{key}` is given twice")
        found[key] = value
    return found


def require_version(given: Any, version: int) -> None:
    """A record that states none is of the first."""
    if isinstance(given, dict) and given.get("version") not in (None, version):
        if isinstance(given["version"], str):
            raise ValueError("`version` is a number: write it without quotes")
        raise ValueError(f"its version is {given['version']!r}, and this presk reads {version}")


def record_of(
    given: Any, required: tuple[str, ...], optional: tuple[str, ...] = ()
) -> dict[str, Any]:
    """A key whose value is null counts as absent."""
    if not isinstance(given, dict):
        raise ValueError("expected an object")
    if unknown := [key for key in given if key not in required + optional]:
        raise ValueError(f"unknown key `{unknown[0]}`; use {', '.join(required + optional)}")
    if missing := [key for key in required if given.get(key) is None]:
        raise ValueError(f"the key `{missing[0]}` is missing")
    return {key: value for key, value in given.items() if value is not None}


def at(key: str, read: Callable[[Any], T], given: Any) -> T:
    try:
        return read(given)
    except ValueError as fault:
        raise ValueError(f"in `{key}`: {fault}") from None


def typed(given: Any, kind: Any, described: str) -> Any:
    if isinstance(given, bool) or not isinstance(given, kind):
        raise ValueError(f"expected {described}, not {json.dumps(given, ensure_ascii=False)[:40]}")
    return given
