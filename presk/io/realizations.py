"""Reads what `--realize` names."""

from __future__ import annotations

import json
import os

from presk.io.text import read_text
from presk.numerics.realization import parse_realization
from presk.support.diagnostics import PreskError, UsageError

MAX_BYTES = 16 << 20


def read_realization(given: str) -> str:
    """A float's name or a record's text, checked. So a cache key holds what `@FILE` says."""
    if not given.startswith("@"):
        default = parse_realization(given).default
        return given.strip() if given.lstrip().startswith("{") else str(default)
    path = os.path.expanduser(given[1:])
    if os.path.isfile(path) and os.path.getsize(path) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a realization")
    try:
        text = read_text(path)
    except PreskError as failure:
        raise UsageError(str(failure).removeprefix("[E9004] ")) from None
    if not text.lstrip().startswith("{"):
        found = f"it starts with `{text.split()[0][:20]}`" if text.strip() else "it is empty"
        raise UsageError(f"{path}: a realization is a JSON object, but {found}")
    parse_realization(text, path)
    if codes := (record := json.loads(text)).get("codes"):
        codes["file"] = os.path.abspath(os.path.join(os.path.dirname(path), codes["file"]))
    return json.dumps(record)
