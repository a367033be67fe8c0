"""`presk.conform`: the conformance kit, for a chip's own tests."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from presk.api.keywords import (
    constants,
    dimensions,
    natural,
    path_of,
    plug_in,
    several,
    text_or_none,
)
from presk.conformance import Finding, examine_chip
from presk.driver.options import Options

PathName = str | os.PathLike[str]


def conform(
    program: PathName | None = None,
    *,
    chip: str = "cpu",
    only: str | Sequence[str] = (),
    realize: str | Sequence[str] = (),
    dims: Mapping[str, int] | None = None,
    consts: Mapping[str, int | float] | None = None,
    seed: int = 0,
    load: PathName | Sequence[PathName] = (),
    insert_pass: str | Sequence[str] = (),
) -> list[Finding]:
    """What `presk conform` prints: a finding for each case and float. A failure does not raise."""
    options = Options(
        dims=tuple(dimensions(dims).items()),
        consts=constants(consts or {}),
        chip=text_or_none("chip", chip) or "cpu",
        inserted=plug_in(load, insert_pass),
    )
    path = None if program is None else path_of("program", program)
    formats, names = (
        several("realize", realize, str, "a text"),
        several("only", only, str, "a text"),
    )
    return list(examine_chip(path, options, formats, names, natural("seed", seed)))
