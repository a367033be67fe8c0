"""Warns of the names in a realization that the program does not have, or that change nothing."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp

from presk.analysis.formats import SUMS, reduction_kind
from presk.dialects.core.base import TensorOp
from presk.dialects.core.structure import only_function
from presk.dialects.presk.declarations import ConfigOp
from presk.dialects.syntax import site_of, within_of
from presk.numerics.plans import is_derived
from presk.numerics.realization import Realization
from presk.support.diagnostics import Diagnostic, error
from presk.support.wording import did_you_mean

_DERIVATIVES = re.compile(r"(\.vjp|\.bwd)+(?=/%|$)")
_SHOWN = 5


def _unknown(names: Iterable[str], program: ModuleOp) -> tuple[list[str], str | None]:
    """Those that `program`, in the Presk dialect, lacks; and advice on the first."""
    sites = {site for op in program.walk() if "/%" in (site := site_of(op))}
    known = sites | {site.rpartition("/")[0] for site in sites}
    blocks = tuple(
        site_of(op).partition(" ")[2] + "." for op in program.ops if isinstance(op, ConfigOp)
    )
    unknown = [
        name
        for name in dict.fromkeys(names)
        if _DERIVATIVES.sub("", name) not in known and not name.startswith(blocks)
    ]
    return unknown, did_you_mean(unknown[0], known) if unknown else None


def idle_layouts(realization: Realization, program: ModuleOp, opt: bool) -> list[Diagnostic]:
    """Refuses a plan that is not for `program`, and names its keys that are left to the planner."""
    if opt and realization.layout:
        raise error("E7002", "a plan's layouts name sites, which --opt does not keep")
    own = [site for site in realization.layout if not is_derived(site)]
    unknown, advice = _unknown(own, program)
    if unknown := unknown or [name for name in own if "/%" not in name]:
        message = f"the plan names the nest `{unknown[0]}`, which the program does not have"
        raise error("E7002", message, help=advice)
    unused = {site: each.unused for site, each in realization.layout.items() if each.unused}
    return _left_to_the_planner(unused, "of no use to this code generator")


def idle_splits(realization: Realization, flat: ModuleOp, realized: ModuleOp) -> list[Diagnostic]:
    """Names the splits of an entry's sites that lead no group, and so have no loops to cut."""
    from presk.passes.realize import planned

    plan, sites = realization.layout, {site_of(op) for op in flat.walk()}
    sites -= set(map(planned.name_of, planned.assign(only_function(realized), plan)))
    idle = {site: ["split"] for site, layout in plan.items() if layout.split and site in sites}
    return _left_to_the_planner(idle, "in the loops of another nest here")


def _left_to_the_planner(keys: Mapping[str, Sequence[str]], why: str) -> list[Diagnostic]:
    """`keys` are by site."""
    if not keys:
        return []
    named = ", ".join(f"`{key}`" for key in dict.fromkeys(itertools.chain(*keys.values())))
    message = f"the plan's {named} at {_listed(list(keys))}: {why}, so left to the planner"
    return [Diagnostic("W0004", message, help="no bit changes; presk plan writes a new plan")]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:_SHOWN]) + ", …" * (len(names) > _SHOWN)


def unknown_names(realization: Realization, program: ModuleOp) -> list[Diagnostic]:
    """A file may serve several programs: no name is an error."""
    unknown, advice = _unknown([*realization.sites, *realization.functions], program)
    if not unknown:
        return []
    message = f"the realization names {_listed(unknown)}, which the program does not have"
    return [Diagnostic("W0004", message, help=advice)]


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
