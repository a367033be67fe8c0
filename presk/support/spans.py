"""Places in source files."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    """Bytes `start` to `end` of `file` as stored; `line` and `col` locate `start`, from 1."""

    file: str
    start: int
    end: int
    line: int
    col: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.col}"


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an operation comes from: its site, as `Linear.apply/%3`, and its source text."""

    site: str
    span: Span
