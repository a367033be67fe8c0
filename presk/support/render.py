"""Diagnostics as reports for people and as JSON for tools."""

from __future__ import annotations

import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

from presk.support.diagnostics import Diagnostic, Label
from presk.support.source import BOM, read_source

_WIDEST_LINE = 160
_TAB = "    "
_BOX = str.maketrans("|-,`'^>", "│─╭╰╯─▶")
_COLOURS = {"error": "1;31", "warning": "1;33", "frame": "2", "secondary": "36"}


def print_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    """Reports on standard error, in colour if that is a terminal and `NO_COLOR` is unset."""
    fancy = sys.stderr.isatty() and "NO_COLOR" not in os.environ
    sys.stderr.write(render(diagnostics, fancy))
    sys.stderr.flush()


def render(diagnostics: Iterable[Diagnostic], fancy: bool = False) -> str:
    read = cache(_stored)
    reports = (_Report(diagnostic, fancy, read) for diagnostic in diagnostics)
    return "".join(f"{line.rstrip()}\n" for report in reports for line in report.lines())


def to_json(diagnostic: Diagnostic) -> dict[str, Any]:
    def label_json(label: Label) -> dict[str, Any]:
        span = label.span
        place = {"file": span.file, "line": span.line, "col": span.col}
        return {**place, "start": span.start, "end": span.end, "text": label.text}

    return {
        "code": diagnostic.code,
        "severity": diagnostic.severity,
        "message": diagnostic.message,
        "labels": [label_json(label) for label in diagnostic.labels],
        "notes": list(diagnostic.notes),
        "help": diagnostic.help,
    }


def _stored(path: str) -> bytes:
    """Empty for a pipe or a file that has gone: the report then has no excerpt."""
    try:
        return read_source(path) if os.path.isfile(path) else b""
    except OSError:
        return b""


def _shown(data: bytes) -> str:
    text = data.removeprefix(BOM).decode(errors="replace").replace("\t", _TAB).replace("\r", "")
    return text if text.isprintable() else "".join(c if c.isprintable() else "�" for c in text)


def _width(text: str) -> int:
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def _line_around(data: bytes, offset: int) -> tuple[int, int]:
    end = data.find(b"\n", offset)
    return data.rfind(b"\n", 0, offset) + 1, len(data) if end < 0 else end


def _excerpt(data: bytes, start: int, end: int) -> tuple[str, str, str]:
    """The text of one line before, in and after a span; a very long line is cut around it."""
    first, last = _line_around(data, start)
    pieces = data[first:start], data[start : min(end, last)], data[end:last]
    before, inside, after = map(_shown, pieces)
    if len(before) + len(inside) + len(after) <= _WIDEST_LINE:
        return before, inside, after
    room = _WIDEST_LINE // 3
    if len(inside) > room:
        inside = f"{inside[: room // 2]} ... {inside[-room // 2 :]}"
    before = "..." * (len(before) > room) + before[-room:]
    return before, inside, after[:room] + "..." * (len(after) > room)


@dataclass(frozen=True)
class _Report:
    diagnostic: Diagnostic
    fancy: bool
    read: Callable[[str], bytes]

    def paint(self, text: str, role: str) -> str:
        return f"\x1b[{_COLOURS[role]}m{text}\x1b[0m" if self.fancy else text

    def draw(self, strokes: str, role: str = "frame") -> str:
        return self.paint(strokes.translate(_BOX), role) if self.fancy else strokes

    def last_line(self, label: Label) -> int:
        span = label.span
        return span.line + self.read(span.file).count(b"\n", span.start, max(span.end - 1, 0))

    def lines(self) -> Iterator[str]:
        diagnostic, labels = self.diagnostic, self.diagnostic.labels
        title = f"[{diagnostic.code}] {diagnostic.severity.capitalize()}:"
        # Without labels the first line is the whole report, so the help joins it.
        advice = f"; {diagnostic.help}" if diagnostic.help and not labels else ""
        yield f"{self.paint(title, diagnostic.severity)} {diagnostic.message}{advice}"
        if not labels:
            return
        gutter = len(str(max(map(self.last_line, labels)))) + 2
        bar = " " * gutter + self.draw("|")
        for n, file in enumerate(dict.fromkeys(label.span.file for label in labels)):
            group = [label for label in labels if label.span.file == file]
            opening = " " * gutter + self.draw("|-[" if n else ",-[")
            yield f"{opening} {group[0].span} {self.draw(']')}"
            yield bar
            for number, text in self.rows(sorted(group, key=lambda label: label.span.start)):
                yield f"{self.draw(f'{number:>{gutter - 1}} |')} {text}"
        remarks = [f"Help: {diagnostic.help}"] if diagnostic.help else []
        for remark in remarks + [f"Note: {note}" for note in diagnostic.notes]:
            yield bar
            yield f"{bar} {remark}"
        yield self.draw("-" * gutter + "'")

    def rows(self, labels: Sequence[Label]) -> Iterator[tuple[int | str, str]]:
        """The line number, if any, and the text of each row for one file's labels."""
        data = self.read(labels[0].span.file)
        for number, group in groupby(labels, lambda label: label.span.line):
            shown = None
            for label in group:
                span, is_primary = label.span, label is self.diagnostic.labels[0]
                role = self.diagnostic.severity if is_primary else "secondary"
                if not data or span.end > len(data):
                    yield number, label.text
                    continue
                before, inside, after = _excerpt(data, span.start, span.end)
                line = before + inside + after
                if (last := self.last_line(label)) > number:
                    yield number, f"{self.draw(',->', role)} {line}"
                    closing = "".join(_excerpt(data, span.end - 1, span.end))
                    yield last, f"{self.draw('|->', role)} {closing}"
                    yield "", f"{self.draw('`----', role)} {label.text}"
                    shown = None
                    continue
                if line != shown:
                    yield number, line
                shown = line
                yield from self.underline(_width(before), max(_width(inside), 1), label.text, role)

    def underline(self, at: int, width: int, text: str, role: str) -> Iterator[tuple[str, str]]:
        left, right = width // 2, width - width // 2 - 1
        if not text and width > 1:
            yield "", " " * at + self.draw("^" * width, role)
            return
        stem = "┬" if self.fancy else "|"
        yield "", " " * at + self.draw("^" * left + stem + "^" * right, role)
        if text:
            yield "", f"{' ' * (at + left)}{self.draw('`' + '-' * (right + 2), role)} {text}"
