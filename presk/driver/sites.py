"""Warns of the names in a realization that the program does not have, or that change nothing."""

from __future__ import annotations

import re
from collections import defaultdict
from difflib import get_close_matches

from xdsl.dialects.builtin import ModuleOp

from presk.analysis.formats import SUMS, reduction_kind
from presk.dialects.core.base import TensorOp
from presk.dialects.presk.declarations import ConfigOp
from presk.dialects.syntax import site_of, within_of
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


def idle_sites(realization: Realization, core: ModuleOp) -> list[Diagnostic]:
    """The entries that name a value of decomposed `core`, and have nothing to act on there."""
    reductions, roots = defaultdict[str, set[str | None]](set), dict[str, str]()
    for op in core.walk():
        if isinstance(op, TensorOp):
            roots[site_of(op)] = root = within_of(op) or site_of(op)
            reductions[root].add(reduction_kind(op))
    found = []
    for key in ("storage", "arith", "product", "accum", "scaled"):
        for site in (site for site in getattr(realization, key) if site in roots):
            if site not in reductions:
                why = f"it is not stored, but computed within the nest `{roots[site]}`"
            elif key == "product" and "contract" not in reductions[site]:
                why = "it is no contraction"
            elif key == "accum" and reductions[site].isdisjoint(SUMS):
                why = "it is no sum"
            else:
                continue
            found.append(Diagnostic("W0004", f"`{key}` changes nothing at `{site}`: {why}"))
    return found[:_SHOWN]
