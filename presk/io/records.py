"""Reads and writes the JSON files that flags name."""

from __future__ import annotations

import json
from typing import Any

from presk.io.text import read_limited_text
from presk.support.diagnostics import UsageError
from presk.support.files import write_atomically

MAX_BYTES = 16 << 20


def read_object(path: str, what: str) -> str:
    """The text of a file that starts as a JSON object does. `what` is as `an envelope`."""
    text = read_limited_text(path, MAX_BYTES, what)
    if not text.lstrip().startswith("{"):
        found = f"it starts with `{text.split()[0][:20]}`" if text.strip() else "it is empty"
        raise UsageError(f"{path}: {what} is a JSON object, but {found}")
    return text


def write_object(path: str, record: dict[str, Any]) -> None:
    text = json.dumps(record, indent=2, sort_keys=True, ensure_ascii=False, allow_nan=False)
    write_atomically(path, f"{text}\n")
