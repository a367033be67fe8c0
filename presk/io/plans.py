"""Reads what `--plan` and `--profile` name."""

from __future__ import annotations

import json
import os
from typing import Any

from presk.io.realizations import read_realization, with_codes_beside
from presk.io.records import read_object
from presk.numerics.plans import parse_layouts
from presk.numerics.profiles import DEFAULT, Profile, parse_profile
from presk.numerics.realization import parse_realization, with_layouts
from presk.support.diagnostics import UsageError
from presk.support.records import at, parse_record, record_of, require_version, typed

VERSION = 1


def read_profile(path: str | None) -> Profile:
    """Without a path, the default."""
    if path is None:
        return DEFAULT
    path = os.path.expanduser(path.removeprefix("@"))
    return parse_record(read_object(path, "a profile"), path, parse_profile)


def read_plan(given: str) -> str:
    """The text of the plan's realization, with its layouts under `layout`."""
    path = os.path.expanduser(given.removeprefix("@"))
    try:
        return parse_record(read_object(path, "a plan"), path, lambda x: _plan(x, path))
    except UsageError as fault:
        raise UsageError(f"[E7002] {fault}") from None


def _plan(given: Any, path: str) -> str:
    require_version(given, VERSION)
    record = record_of(given, ("realization",), ("version", "profile", "layout"))
    named = at("realization", lambda x: typed(x, str | dict, "a name"), record["realization"])
    at("layout", parse_layouts, layouts := record.get("layout", {}))
    if isinstance(named, dict):
        parse_realization(text := json.dumps(named), f"{path}: in `realization`")
        realize = with_codes_beside(text, path)
    else:
        beside = os.path.join(os.path.dirname(path), os.path.expanduser(named[1:]))
        is_beside = named.startswith("@") and os.path.exists(beside)
        realize = read_realization(f"@{beside}" if is_beside else named)
    return with_layouts(realize, layouts)
