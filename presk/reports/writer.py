"""What all sections of an explanation share: commands to quote, and listings to attach."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from presk.reports.document import Block, attach, code, table
from presk.reports.explanation import Explanation
from presk.reports.words import clipped, without_paths

_INLINE_LINES, _ROWS = 120, 60
ENTRY = "--entry --dim --const --weights --load"
ARTIFACTS = "@$DOC/artifacts/"
"""Starts the value of a flag that names one of the explanation's own files."""
COMPILED = f"{ENTRY} --realize --chip --remat --insert-pass --opt --plan"
_OWN_FILE = re.compile(rf"{re.escape(ARTIFACTS)}\w+\.json")


class Writer:
    def __init__(self, explained: Explanation) -> None:
        self.explained, self.trace, self.elements = explained, explained.trace, explained.elements
        self.memory, self.launched = explained.memory, explained.lowering.launched
        self.listings: dict[str, str] = {}
        """By their paths in the folder."""

    def command(self, name: str, flags: str, *more: str) -> str:
        given = self.explained.request.flags
        words = [word for flag in flags.split() for word in given.get(flag, ())]
        words = ["presk", *name.split(), self.explained.request.program, *words, *more]
        return " ".join(f'"{x}"' if _OWN_FILE.fullmatch(x) else shlex.quote(x) for x in words)

    def _plain(self, text: str) -> str:
        return without_paths(text, self.trace.program.sources)

    def listed(self, name: str, text: str, what: str, inline: bool = True) -> Iterator[Block]:
        """A short listing stands in the document too."""
        self.listings[f"listings/{name}"] = text.rstrip("\n") + "\n"
        if inline and text.count("\n") < _INLINE_LINES:
            yield code(text)
        yield attach(f"listings/{name}", what)

    def tabled(self, name: str, header: str, rows: Iterable[Any], what: str) -> Iterator[Block]:
        """A long table is cut, and stands whole in a listing."""
        whole = table(header, rows)
        yield whole | {"rows": whole["rows"][:_ROWS]}
        if len(whole["rows"]) > _ROWS:
            yield from self.listed(name, tabs(whole), f"all {len(whole['rows'])} {what}", False)

    @property
    def _chip(self) -> str:
        name, level = self.explained.options.chip, self.explained.lowering.memory.host.cpu.data
        return name + f" ({level})" * (level != name)


def tabs(whole: Block) -> str:
    return "\n".join(
        "\t".join(clipped(x, 2000) for x in row) for row in (whole["header"], *whole["rows"])
    )
