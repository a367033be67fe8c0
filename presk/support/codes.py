"""The table of diagnostic codes, which `codes.toml` holds."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Example:
    """The arguments of a `presk` command, and the text of the files that it reads."""

    command: str
    files: dict[str, str]


@dataclass(frozen=True)
class Code:
    """`wrong` gives the code and `right` does not. A code that is never raised has neither.

    The commands in `before` make the data files that both need.
    """

    code: str
    title: str
    explanation: str
    wrong: Example | None = None
    right: Example | None = None
    before: tuple[str, ...] = ()


@cache
def all_codes() -> dict[str, Code]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {code: _code(code, entry) for code, entry in table.items()}


def _code(code: str, entry: dict) -> Code:
    def example(side: str) -> Example | None:
        if side not in entry and f"{side}_command" not in entry:
            return None
        command = entry.get(f"{side}_command") or entry.get("command", "check example.psk")
        own = {entry.get("file", "example.psk"): entry[side]} if side in entry else {}
        return Example(command, entry.get("files", {}) | own)

    explanation = " ".join(entry["explanation"].split())
    before = tuple(entry.get("before", ()))
    return Code(code, entry["title"], explanation, example("wrong"), example("right"), before)
