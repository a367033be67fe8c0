"""What presk tells a user who made a mistake."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from presk.support.spans import Span


@dataclass(frozen=True)
class Label:
    span: Span
    text: str = ""


@dataclass(frozen=True)
class Diagnostic:
    """A coded message. The first label is the primary one."""

    code: str
    message: str
    labels: tuple[Label, ...] = ()
    notes: tuple[str, ...] = ()
    help: str | None = None

    @property
    def severity(self) -> str:
        return "warning" if self.code.startswith("W") else "error"


class PreskError(Exception):
    """A failure that the user can mend; `diagnostics` are those of the command line."""

    exit_code = 1

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        return "\n".join(
            f"[{d.code}] {d.message}" + (f" ({d.labels[0].span})" if d.labels else "")
            for d in self.diagnostics
        )


class UsageError(PreskError):
    """A bad flag, an unreadable file or a feature that is not implemented: one line, no code."""

    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(())
        self.args = (message,)

    def __str__(self) -> str:
        return self.args[0]


def error(
    code: str, message: str, span: Span | None = None, label: str = "", help: str | None = None
) -> PreskError:
    """The exception for one diagnostic."""
    labels = () if span is None else (Label(span, label),)
    return PreskError([Diagnostic(code, message, labels, help=help)])


class NotCausalError(PreskError):
    """The entry cannot be cached. The one diagnostic labels the operation responsible."""
