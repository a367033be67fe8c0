"""The private functions that an exported file carries, each only if it needs it."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from functools import cache

from presk.targets.torch.code import template


@cache
def _definitions() -> dict[str, tuple[str, frozenset[str]]]:
    """The text of each helper, and the global names that it reads."""
    text = template("helpers.py")
    lines, found = text.splitlines(), {}
    for node in ast.parse(text).body:
        assert isinstance(node, ast.FunctionDef | ast.ClassDef)
        first = min(part.lineno for part in (node, *node.decorator_list))
        parts = list(ast.walk(node))
        names = [part for part in parts if isinstance(part, ast.Name)]
        local = {part.arg for part in parts if isinstance(part, ast.arg)}
        local |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
        local |= {part.name for part in parts[1:] if isinstance(part, ast.FunctionDef)}
        source = "\n".join(lines[first - 1 : node.end_lineno])
        found[node.name] = source, frozenset(name.id for name in names) - local
    return found


def reserved_names() -> set[str]:
    return {*_definitions(), *(name for _, read in _definitions().values() for name in read)}


def definitions(wanted: Iterable[str]) -> tuple[list[str], set[str]]:
    """The text of the helpers among `wanted` and of those they call; and all names they read."""
    known, reached, pending = _definitions(), set[str](), list(wanted)
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += known[name][1] if name in known else ()
    return [text for name, (text, _) in known.items() if name in reached], reached
