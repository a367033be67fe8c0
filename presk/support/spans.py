"""Places in source files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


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


@dataclass(frozen=True, slots=True, eq=False)
class Inlined:
    """One call that was inlined, or all layers of a stack."""

    origin: Origin
    """Of the call, and so with the calls around it."""
    callee: str
    label: str
    """The field that holds its parameters, or else the callee's name."""
    instance: str
    """As `Linear{64, 256}`; empty for a plain function."""
    layers: int | None
    formals: Mapping[object, str]
    """The name that the callee has for each tensor that it was given."""


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an operation comes from: its site, as `Linear.apply/%3`, and its source text.

    `call`, `mark` and `rule` are for reports. They are neither compared, printed nor stored.
    """

    site: str
    span: Span
    call: Inlined | None = field(default=None, compare=False, repr=False)
    mark: str = field(default="", compare=False, repr=False)
    """Whatever a pass makes from an op inherits this."""
    rule: str = field(default="", compare=False, repr=False)
    """That which made or removed the op, if its pass has several."""
