"""Reads what `--realize` names."""

from __future__ import annotations

import json
import os

from presk.io.records import read_object
from presk.numerics.realization import parse_realization


def read_realization(given: str) -> str:
    """A float's name or a record's text, checked. So a cache key holds what `@FILE` says."""
    if not given.startswith("@"):
        default = parse_realization(given).default
        return given.strip() if given.lstrip().startswith("{") else str(default)
    path = os.path.expanduser(given[1:])
    text = read_object(path, "a realization")
    parse_realization(text, path)
    return with_codes_beside(text, path)


def with_codes_beside(text: str, path: str) -> str:
    """A record names its file of codes relative to the file `path` that it stands in."""
    if codes := (record := json.loads(text)).get("codes"):
        codes["file"] = os.path.abspath(os.path.join(os.path.dirname(path), codes["file"]))
    return json.dumps(record)
