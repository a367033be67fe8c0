"""How reports spell numbers, paths and tables. None of it depends on the machine."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from presk.dialects.core.types import PREFIX, Tensor
from presk.support.decimals import scientific
from presk.support.diagnostics import PreskError

_PACKAGE = Path(__file__).resolve().parents[1]


def scaled(amount: float, unit: str, prefixes: Sequence[str] = ("", "k", "M", "G", "T")) -> str:
    """To three digits, as `25.7 MB`."""
    step = 0
    while amount >= 999.5 and step + 1 < len(prefixes):
        amount, step = amount / 1000, step + 1
    digits = f"{amount:.3g}" if amount < 999.5 else f"{amount:,.0f}"
    return f"{digits} {prefixes[step]}{unit}".rstrip()


def duration(microseconds: float) -> str:
    return scaled(microseconds, "s", ("µ", "m", ""))


def number(value: float | None) -> str:
    if value is None:
        return ""
    return scientific(value, 3) if value and math.isfinite(value) else f"{value:g}"


def share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if 0 < whole < math.inf else ""


def bound_dims(dims: Mapping[str, object]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in dims.items())


def clipped(text: str, most: int) -> str:
    """On one line, without control characters."""
    text = "".join(c if c.isprintable() else "�" for c in " ".join(text.split()))
    return text if len(text) <= most else text[: most - 1] + "…"


def type_name(tensor: Tensor, named: bool = True) -> str:
    axes = ", ".join(
        "..." if a == PREFIX else f"{a.name}: {a.length}" if a.name and named else str(a.length)
        for a in tensor.axes
    )
    kind = {"real": "ℝ", "mask": "bool", "idx": f"idx[{tensor.bound}]"}.get(tensor.kind, "key")
    return kind + (axes and f"[{axes}]")


def shown_path(path: str) -> str:
    """Never absolute, since a report is sent to others. The package's own files go by its name."""
    return _shown_path(path, os.getcwd())


@cache
def _shown_path(path: str, folder: str) -> str:
    if (real := Path(folder, path).resolve()).is_relative_to(_PACKAGE):
        inner = real.relative_to(_PACKAGE).as_posix()
        shown = ("presk/" + inner).replace("presk/frontend/stdlib/", "std/")
    else:
        shown = os.path.relpath(path, folder)
    return shown.encode("utf-8", "replace").decode()


def without_paths(text: str, paths: Iterable[str]) -> str:
    for path in sorted(paths, key=len, reverse=True):
        text = text.replace(path, shown_path(path)) if os.path.isabs(path) else text
    return text


def reason(failure: PreskError) -> str:
    return failure.diagnostics[0].message if failure.diagnostics else str(failure)


def columns(rows: Iterable[Sequence[str]], alignment: str) -> list[str]:
    """`alignment` has `<` or `>` for each column."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(f"{x:{side}{width}}" for x, side, width in zip(row, alignment, widths)).rstrip()
        for row in rows
    ]
