"""Warns of the names in a realization that the program does not have."""

from __future__ import annotations

import re
from difflib import get_close_matches

from xdsl.dialects.builtin import ModuleOp

from presk.dialects.presk.declarations import ConfigOp
from presk.dialects.syntax import site_of
from presk.numerics.realization import Realization
from presk.support.diagnostics import Diagnostic

_DERIVATIVES = re.compile(r"(\.vjp|\.bwd)+(?=/%|$)")
_SHOWN = 5


def unknown_names(realization: Realization, program: ModuleOp) -> list[Diagnostic]:
    """`program` is in the Presk dialect. A file may serve several programs: no name is an error."""
    sites = {site for op in program.walk() if "/%" in (site := site_of(op))}
    known = sites | {site.rpartition("/")[0] for site in sites}
    blocks = tuple(
        site_of(op).partition(" ")[2] + "." for op in program.ops if isinstance(op, ConfigOp)
    )
    unknown = [
        name
        for name in dict.fromkeys([*realization.sites, *realization.functions])
        if _DERIVATIVES.sub("", name) not in known and not name.startswith(blocks)
    ]
    if not unknown:
        return []
    listed = ", ".join(f"`{name}`" for name in unknown[:_SHOWN]) + ", …" * (len(unknown) > _SHOWN)
    message = f"the realization names {listed}, which the program does not have"
    near = get_close_matches(unknown[0], known, 1)
    return [Diagnostic("W0004", message, help=f"did you mean `{near[0]}`?" if near else None)]
