"""Finds a group's layout in a plan, and refuses one that the group cannot have."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from presk.analysis.blocking import length_of
from presk.analysis.nests import Nest
from presk.dialects.realize import GroupOp, NestOp
from presk.dialects.syntax import site_of, span_of
from presk.numerics.plans import NestLayout
from presk.passes.realize.copied import sides
from presk.support.diagnostics import PreskError, error

_MAX_RESULTS = 1 << 22
"""Of a product's task, which wait in a worker's scratch."""
_MAX_SUMS = 32
"""Vectors of a register tile."""


def leader(nests: Sequence[Nest]) -> Nest:
    """The nest that a group is named by."""
    return max(nests, key=lambda nest: (nest.is_product, nest.kind != "map"))


def name_of(group: GroupOp) -> str:
    return site_of(leader([Nest(op) for op in group.nests]).op.root)


def layout_of(group: GroupOp, plan: Mapping[str, NestLayout]) -> NestLayout:
    """A plan may name nests that have since been fused: then the leader's layout holds."""
    if not plan:
        return NestLayout()
    for nest in (Nest(op) for op in group.nests):
        _check_kind(nest, group.nests, plan.get(site_of(nest.op.root)))
    return plan.get(name_of(group), NestLayout())


def _refusal(nest: Nest, why: str) -> PreskError:
    root = nest.op.root
    return error("E7002", f"the plan's layout of `{site_of(root)}` {why}", span_of(root))


def _check_kind(nest: Nest, group: Sequence[NestOp], layout: NestLayout | None) -> None:
    site = site_of(nest.op.root)
    kinds = {Nest(op).kind for op in group if site_of(op.root) == site}
    if layout and layout.needs == "product" and "contract" not in kinds:
        raise _refusal(nest, "has keys of a contraction, which it is not")
    if layout and layout.needs == "softmax" and "contract" in kinds:
        raise _refusal(nest, "has `passes`, but it is no softmax")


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


def split(
    tiles: dict[int, int],
    nests: Sequence[Nest],
    layout: NestLayout,
    steps: Mapping[str, int] | None = None,
) -> None:
    """Cuts the loop that `layout` names, at multiples of `steps`, if isl finds it parallel."""
    if not layout.split:
        return
    from presk.analysis.polyhedra import Conditions

    (depth, workers), nest = layout.split, leader(nests)
    piece, tiled = nest.pieces[0], nest.op.schedule.data.tiled
    if depth >= len(piece.extents):
        raise _refusal(nest, f"splits loop {depth}, but there are {len(piece.extents)}, from 0")
    label, extent = list(piece.extents.items())[depth]
    if not Conditions().is_parallel(piece.extents, piece.write, label):
        raise _refusal(nest, f"splits loop {depth}, which is not parallel: that would change bits")
    # Fusion may need the loop whole, and a tile that shrinks at run time is small already.
    if label in tiled and tiles[axis := tiled.index(label)] >= 0:
        size, step = -(-length_of(extent) // workers), (steps or {}).get(label, 1)
        tiles[axis] = min(tiles[axis] or length_of(extent) + step, size + -size % step)
