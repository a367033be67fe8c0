"""Finds a group's layout in a plan, and refuses one that the group cannot have."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from presk.analysis.blocking import length_of
from presk.analysis.nests import Nest
from presk.dialects.core.structure import FunctionOp
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import GroupOp
from presk.dialects.syntax import site_of, span_of
from presk.numerics.plans import NestLayout, is_derived
from presk.passes.realize.copied import sides
from presk.passes.realize.tiles import Tiles, tiled_labels
from presk.support.diagnostics import PreskError, error
from presk.support.dims import ONE
from presk.support.step import ROWS

_MAX_RESULTS = 1 << 22
"""Of a product's task, which wait in a worker's scratch."""
_MAX_SUMS = 32
"""Vectors of a register tile."""


def leader(nests: Sequence[Nest]) -> Nest:
    """The nest that a group is named by."""
    return max(nests, key=lambda nest: (nest.is_product, nest.kind != "map"))


def _leader_of(group: GroupOp) -> Nest:
    return leader([Nest(op) for op in group.nests])


def name_of(group: GroupOp) -> str:
    return site_of(_leader_of(group).op.root)


def assign(function: FunctionOp, plan: Mapping[str, NestLayout]) -> dict[GroupOp, NestLayout]:
    """The groups that follow a layout of the plan. A fused group follows that of its leader."""
    named, kinds = defaultdict[str, list[GroupOp]](list), defaultdict[str, list[Nest]](list)
    for group in (op for op in function.walk() if plan and isinstance(op, GroupOp)):
        named[name_of(group)].append(group)
        for op in group.nests:
            kinds[site_of(op.root)].append(Nest(op))
    found, is_step = {}, ROWS in dict(function.interface.data.dims)
    for site, layout in plan.items():
        if layout.form or layout.block or not is_derived(site):
            _check_kind(kinds[site], layout)
        for group in followers(named[site], layout):
            # A plan counts the loops of a whole sequence, and a cached step has others.
            drops_split = is_step and not _can_split(_leader_of(group), layout)
            found[group] = replace(layout, split=()) if drops_split else layout
    return found


def followers(groups: Sequence[GroupOp], layout: NestLayout) -> list[GroupOp]:
    """Of the groups that one site leads, those that its layout is meant for.

    One op may become several: a product and its quantizer, or sums of rows and their total.
    """
    leaders = {group: _leader_of(group) for group in groups}
    products = [group for group, nest in leaders.items() if nest.kind == "contract"]
    if products or layout.needs == "product":
        return products
    return [group for group, nest in leaders.items() if _can_split(nest, layout)] or list(groups)


def _refusal(nest: Nest, why: str) -> PreskError:
    root = nest.op.root
    return error("E7002", f"the plan's layout of `{site_of(root)}` {why}", span_of(root))


def _check_kind(nests: Sequence[Nest], layout: NestLayout) -> None:
    """`nests` are all that have the layout's site."""
    contracts = any(nest.kind == "contract" for nest in nests)
    if nests and layout.needs == "product" and not contracts:
        raise _refusal(nests[0], "has keys of a contraction, which it is not")
    if layout.needs == "softmax" and contracts:
        raise _refusal(nests[0], "has `passes`, but it is no softmax")


def check(nests: Sequence[Nest], layout: NestLayout) -> None:
    if not layout.form and not layout.block:
        return
    first, products = leader(nests), [nest for nest in nests if nest.kind == "contract"]
    if first.is_product and len(layout.block) == 1:
        raise _refusal(first, "needs a `block` of rows and columns")
    if first.is_product and math.prod(layout.block) > _MAX_RESULTS:
        raise _refusal(first, f"has a `block` of more than {_MAX_RESULTS:,} results")
    if not layout.form:
        return
    if len(products) != 1 or not (found := sides(first)):
        raise _refusal(first, "cannot be `copied`: that is for one plain product with no mask")
    if layout.swap is not None and layout.swap not in found:
        factor = "first" if layout.swap else "second"
        raise _refusal(first, f"has no columns: the {factor} factor has no axis of its own")
    if layout.tile and layout.tile[0] * layout.tile[1] // math.gcd(layout.tile[1], 8) > _MAX_SUMS:
        raise _refusal(first, f"has a `tile` of more than {_MAX_SUMS} vectors")


def _loops(nest: Nest) -> list[str | None]:
    """An axis of length 1 has no variable, but counts: a plan holds at every length."""
    loops: list[str | None] = list(nest.pieces[0].extents)
    for axis, length in enumerate(tensor_of(nest.op.result).lengths):
        if length == ONE:
            loops.insert(axis, None)
    return loops


def _split_fault(nest: Nest, depth: int) -> str | None:
    from presk.analysis.polyhedra import Conditions

    piece, loops = nest.pieces[0], _loops(nest)
    if depth >= len(loops):
        return f"splits loop {depth}, but there are {len(loops)}, from 0"
    if (label := loops[depth]) and not Conditions().is_parallel(piece.extents, piece.write, label):
        return f"splits loop {depth}, which is not parallel: that would change bits"
    return None


def _can_split(nest: Nest, layout: NestLayout) -> bool:
    return bool(layout.split) and _split_fault(nest, layout.split[0]) is None


def split(
    tiles: Tiles, nests: Sequence[Nest], layout: NestLayout, steps: Mapping[int, int] | None = None
) -> None:
    """Cuts the loop that `layout` names, if isl finds it parallel. `steps` are by axis."""
    if not layout.split:
        return
    (depth, workers), nest = layout.split, leader(nests)
    if fault := _split_fault(nest, depth):
        raise _refusal(nest, fault)
    label, tiled = _loops(nest)[depth], tiled_labels(nest)
    # Fusion may need the loop whole, and a tile that shrinks at run time is small already.
    if label and label in tiled and tiles[axis := tiled.index(label)] >= 0:
        length, step = length_of(nest.domain[label]), (steps or {}).get(axis, 1)
        size = -(-length // workers)
        tiles[axis] = min(tiles[axis] or length + step, size + -size % step)
