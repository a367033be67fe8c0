"""Ranks the layouts of each nest by their predicted times. Nothing runs."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, NamedTuple

from presk.analysis.costs import predict, repeats
from presk.analysis.nests import Nest
from presk.dialects.core.structure import only_function
from presk.dialects.realize import GroupOp
from presk.driver.compilation import Compilation
from presk.io.plans import VERSION
from presk.numerics.cpus import Cpu
from presk.numerics.plans import NestLayout
from presk.numerics.profiles import DEFAULT, Profile
from presk.numerics.realization import with_layouts
from presk.passes.realize import copied, planned
from presk.passes.realize.layout import Layouts
from presk.runtime.cpu import resolve_cpu
from presk.support.diagnostics import PreskError, UsageError

SPACES = {"small": 12, "full": 48}
"""The most layouts of the form `copied` that a nest's space has."""
_ROWS, _PANELS = (12, 48, 288), (1, 4, 12)
_ELEMENTS = (1 << 10, 1 << 15, 1 << 18)
_WORTHWHILE = 0.97
"""A layout that is no better than this share of the default's time is ranked after it."""


class Priced(NamedTuple):
    layout: NestLayout
    seconds: float
    terms: dict[str, float]


@dataclass(frozen=True)
class Row:
    """All launches that are named by one site, since a plan gives them one layout."""

    site: str
    ranked: list[Priced]
    """The choice comes first."""
    launches: int

    @property
    def default(self) -> Priced:
        return next(each for each in self.ranked if each.layout == NestLayout())


def groups_of(compilation: Compilation) -> list[GroupOp]:
    """In the order of the artifact's launches."""
    return [op for op in compilation.realize.walk() if isinstance(op, GroupOp)]


def predicted_seconds(compilation: Compilation, profile: Profile, dims: Mapping[str, int]) -> float:
    """Of one run."""
    groups = groups_of(compilation)
    return sum(sum(predict(x, profile, dims).values()) * repeats(x, dims) for x in groups)


def _space(
    group: GroupOp, layouts: Layouts, cpu: Cpu, profile: Profile, size: int
) -> list[NestLayout]:
    """Of the form `copied`: the most promising, and others evenly spread over the whole ranking."""
    nests = [Nest(op) for op in group.nests]
    if not (leader := planned.leader(nests)).is_product:
        return [NestLayout(block=(elements,)) for elements in _ELEMENTS]
    is_lone = sum(nest.kind == "contract" for nest in nests) == 1
    panel = cpu.vector_bytes // 2
    blocks = [NestLayout(block=(r, n * panel)) for r, n in itertools.product(_ROWS, _PANELS)]
    if not is_lone or layouts.packs(leader) or not (sides := copied.sides(leader)):
        return blocks
    met, others = copied.survey(sides, cpu, profile)
    best = met[: size // 4]
    return best + others[::-1][:: max(-(-len(others) // (size - len(best))), 1)]


def _priced(
    groups: Sequence[GroupOp],
    layouts: Layouts,
    layout: NestLayout,
    profile: Profile,
    dims: Mapping[str, int] | None,
) -> tuple[object, Priced]:
    """With a key that is the same for layouts that come to the same schedules."""
    terms, schedules = dict[str, float](), []
    followers = planned.followers(groups, layout)
    for group in groups:
        layouts.schedule(group, layout if group in followers else NestLayout())
        for nest in group.nests:
            schedule = nest.schedule.data
            cuts = frozenset(zip(schedule.tiled, group.tiles.data))
            schedules.append((replace(schedule, tiled=""), cuts))
        for name, seconds in predict(group, profile, dims).items():
            terms[name] = terms.get(name, 0) + seconds * repeats(group, dims)
    return tuple(schedules), Priced(layout, sum(terms.values()), terms)


def plan(
    compilation: Compilation,
    profile: Profile = DEFAULT,
    nests: Sequence[str] = (),
    space: str = "full",
    dims: Mapping[str, int] | None = None,
) -> list[Row]:
    """For the sites `nests`, or for all. `dims` are those that are known only at run time."""
    function = only_function(compilation.realize.clone())
    cpu, by_site = resolve_cpu(compilation.options.chip), dict[str, list[GroupOp]]()
    for group in (op for op in function.walk() if isinstance(op, GroupOp)):
        by_site.setdefault(planned.name_of(group), []).append(group)
    for name in (name for name in nests if name not in by_site):
        near = get_close_matches(name, by_site, 1, 0.3)
        raise UsageError(f"there is no nest `{name}`" + "".join(f"; try `{x}`" for x in near))
    layouts, rows = Layouts(function, cpu), []
    for site, groups in by_site.items():
        if nests and site not in nests:
            continue
        heaviest = max(groups, key=lambda group: sum(predict(group, profile, dims).values()))
        others = _space(heaviest, layouts, cpu, profile, SPACES[space]) if "/%" in site else []
        found: dict[object, Priced] = {}
        for layout in (NestLayout(), *others):
            try:
                found.setdefault(*_priced(groups, layouts, layout, profile, dims))
            except PreskError as refusal:  # it does not hold at all of the site's shapes
                if refusal.diagnostics[0].code != "E7002":
                    raise
        ranked = sorted(
            found.values(),
            key=lambda x: x.seconds * (_WORTHWHILE if x.layout == NestLayout() else 1),
        )
        rows.append(Row(site, ranked, sum(repeats(group, dims) for group in groups)))
    return rows


def record(
    realize: str, chosen: Sequence[Row] | Mapping[str, NestLayout], profile: str | None = None
) -> dict[str, Any]:
    """A plan's file."""
    if not isinstance(chosen, Mapping):
        chosen = {row.site: row.ranked[0].layout for row in chosen}
    realize = with_layouts(realize, {})
    return {
        "version": VERSION,
        "realization": json.loads(realize) if realize.startswith("{") else realize,
        **({"profile": profile} if profile else {}),
        "layout": {site: own for site, each in chosen.items() if (own := each.to_record())},
    }
