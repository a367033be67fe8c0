"""How the phases of the front end raise and collect diagnostics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from presk.support.diagnostics import Diagnostic, Label, PreskError
from presk.support.source import Place

MAX_ERRORS = 200


class Fault(Exception):
    """One diagnostic. Raised, it gives up the declaration or the body at hand."""

    def __init__(
        self,
        code: str,
        message: str,
        at: Place | None,
        label: str = "",
        *,
        also: Sequence[tuple[Place, str]] = (),
        notes: Iterable[str] = (),
        help: str | None = None,
    ) -> None:
        super().__init__(message)
        places = [] if at is None else [(at, label), *also]
        labels = tuple(Label(place.span, text) for place, text in places)
        self.diagnostic = Diagnostic(code, message, labels, tuple(notes), help)

    def recoded(self, code: str) -> Fault:
        self.diagnostic = replace(self.diagnostic, code=code)
        return self


class Report:
    """The diagnostics of one run, in the order found and without repeats."""

    def __init__(self) -> None:
        self._found: dict[Diagnostic, None] = {}
        self._errors = 0

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        return tuple(self._found)

    def add(self, fault: Fault) -> None:
        diagnostic = fault.diagnostic
        if diagnostic in self._found:
            return
        self._errors += diagnostic.severity == "error"
        if self._errors == MAX_ERRORS:
            notes = (*diagnostic.notes, f"checking stops after {MAX_ERRORS} errors")
            raise PreskError([*self._found, replace(diagnostic, notes=notes)])
        self._found[diagnostic] = None

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except Fault as fault:
            self.add(fault)

    def end_phase(self) -> None:
        if self._errors:
            raise self.failure()

    def failure(self) -> PreskError:
        return PreskError(self._found)
