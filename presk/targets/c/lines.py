"""Last touches to the lines of a C function: what is unused, their order, and their length."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

COLUMNS = 100
words = re.compile(r"[A-Za-z_]\w*").findall
_DECLARED = re.compile(r" *const \w+ (\w+) = (.*)").fullmatch
_CARRIED = re.compile(r" *\w+ (s[\d_]+) = .*").fullmatch


def without_unused(lines: Sequence[str]) -> tuple[list[str], Counter[str]]:
    """Compilers warn of a part that nothing reads. Also returns the names that are read."""
    kept, used = list[str](), Counter[str]()
    for line in reversed(lines):
        if (declared := _DECLARED(line)) and not used[declared[1]]:
            continue
        is_idle = (variable := _CARRIED(line)) and not used[variable[1]]
        kept.append(f"{line} (void){variable[1]};" if variable and is_idle else line)
        if not line.lstrip().startswith("/*"):
            used.update(words(line.split(" = ", 1)[-1]))
    return kept[::-1], used


def with_late_loads(lines: Sequence[str]) -> list[str]:
    """Moves each load, and what follows from it alone, down to its first use.

    GCC keeps the order that it is given, so an early load would push a sum out of its register.
    """
    placed, waiting, made = list[str](), dict[str, str](), set[str]()

    def place(line: str) -> None:
        for name in words(line):
            if name in waiting:
                made.add(name)
                place(waiting.pop(name))
        placed.append(line)

    for line in lines:
        if declared := _DECLARED(line):
            name, inputs = declared[1], set(words(declared[2]))
            if name[0] == "v" and made.isdisjoint(inputs) and len(inputs & waiting.keys()) < 2:
                waiting[name] = line
                continue
            made.update([name] * (name[0] == "v"))
        elif not line.lstrip().startswith("prefetch"):
            while waiting:
                place(waiting.pop(next(iter(waiting))))
            made.clear()
        place(line)
    return placed


def wrapped(line: str) -> str:
    """Breaks a long line of code after commas."""
    if len(line) <= COLUMNS or "/*" in line or '"' in line:
        return line
    indent, (first, *others) = " " * (len(line) - len(line.lstrip()) + 4), line.split(", ")
    lines = [first]
    for piece in others:
        if len(lines[-1]) + len(piece) + 3 > COLUMNS:
            lines[-1] += ","
            lines.append(indent + piece)
        else:
            lines[-1] += f", {piece}"
    return "\n".join(lines)
