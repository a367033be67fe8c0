"""Predicts a launch's time: by the layout model for a plain product, and else by the roofline."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from xdsl.ir import SSAValue

from presk.analysis.blocking import Blocking, Geometry, length_of
from presk.analysis.layout_model import events, longest_share
from presk.analysis.nests import Nest, Product, read_behind
from presk.dialects.core.index_form import Call, walk
from presk.dialects.core.structure import FoldOp, FunctionOp, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import GroupOp, Storage, argument_behind, format_of, maker_of
from presk.numerics.grouped import Grouping
from presk.numerics.layouts import STORAGE_BYTES
from presk.numerics.pipeline import CHAIN
from presk.numerics.profiles import DEFAULT, Profile
from presk.numerics.scalars import SCALARS

Dims = Mapping[str, int]


def repeats(group: GroupOp, dims: Dims | None = None) -> int:
    """How often one run launches it."""
    count, owner = 1, group.parent_op()
    while owner is not None and not isinstance(owner, FunctionOp):
        count *= length_of(owner.length, dims) if isinstance(owner, FoldOp) else 1
        owner = owner.parent_op()
    return count


def _grouping(value: SSAValue) -> Grouping | None:
    maker = maker_of(value)
    return Grouping.parse(maker.values) if isinstance(maker, Storage) else None


def _work(nest: Nest, dims: Dims | None) -> int:
    """In float operations, or as many as would take the same time."""
    total = 0
    for piece in nest.pieces:
        calls = [node.function for node in walk(piece.value) if isinstance(node, Call)]
        each = sum(SCALARS[name].work if name in SCALARS else 1 for name in calls)
        points = math.prod(length_of(extent, dims) for extent in piece.extents.values())
        total += points * (each + (piece.reduction is not None))
    if (weights := nest.grouped_weights) and (how := _grouping(weights.source)):
        return round(total / 2 * how.arithmetic)
    return total


def work_and_traffic(group: GroupOp, dims: Dims | None = None) -> tuple[int, float]:
    """The roofline's W and Q: operations, and bytes read and written."""
    nests, moved = [Nest(op) for op in group.nests], {}
    inside = {nest.op.result for nest in nests}
    for nest in nests:
        points = sum(math.prod(length_of(n, dims) for n in p.extents.values()) for p in nest.pieces)
        touched = {read.source for read in nest.reads} - inside
        for value in touched | ({nest.op.result} & set(yielded(group.block))):
            elements = math.prod(length_of(n, dims) for n in tensor_of(value).lengths)
            how = _grouping(value)
            item = how.mean(how.group_bytes) / how.group if how else STORAGE_BYTES[format_of(value)]
            moved[value] = max(moved.get(value, 0), min(elements, points) * item)
    return sum(_work(nest, dims) for nest in nests), sum(moved.values())


def _tiles(group: GroupOp, nest: Nest, dims: Dims | None) -> dict[str, int]:
    lengths = {v: length_of(extent, dims) for v, extent in nest.domain.items()}
    cuts = zip(nest.op.schedule.data.tiled, group.tiles.data)
    return lengths | {v: min(abs(tile), lengths[v]) for v, tile in cuts if tile}


def product_events(
    group: GroupOp, profile: Profile, dims: Dims | None = None
) -> dict[str, float] | None:
    """None unless all its contractions are products of floats in register tiles."""
    total: dict[str, float] = {}
    for nest in (Nest(op) for op in group.nests):
        schedule = nest.op.schedule.data
        if nest.kind != "contract":
            continue
        product = Product.along(nest.pieces[0], schedule.lanes) if schedule.lanes else None
        if product is None or nest.grouped_weights:
            return None
        shape, tiles = Geometry.of(nest, product, dims), _tiles(group, nest, dims)
        if schedule.across:
            order = bool(schedule.columns_first), bool(schedule.copies_left)
            how = Blocking(
                tiles, schedule.rows, schedule.sweep, schedule.width, schedule.depth, *order
            )
        else:
            shape, right = replace(shape, columns=(product.lanes,)), read_behind(product.right)
            maker = right and argument_behind(right.source) and maker_of(right.source)
            packed = isinstance(maker, Storage) and bool(maker.layout.panel)
            tall = min(schedule.rows, shape.count(shape.rows))
            depth = schedule.depth or max(shape.count(shape.summed), CHAIN)
            copies = bool(schedule.depth) and product.has_columns_for_rows
            vectors = 2 * (max(schedule.sweep, 1) if tall == 1 else 1)
            how = Blocking(
                tiles, tall, vectors, schedule.width // 2, depth, False, copies, packed, True
            )
        for name, count in events(shape, how, profile).items():
            total[name] = count if name in ("launch", "spawn") else total.get(name, 0) + count
    return total or None


def predict(
    group: GroupOp, profile: Profile = DEFAULT, dims: Dims | None = None
) -> dict[str, float]:
    """The seconds of one launch of a scheduled group, by term. `dims` are the run-time ones."""
    if (counted := product_events(group, profile, dims)) is not None:
        return {name: count * profile.costs[name] for name, count in counted.items() if count}
    first = Nest(group.nests[0])
    cuts = ((length_of(first.domain[v], dims), n) for v, n in _tiles(group, first, dims).items())
    share, tasks = longest_share(cuts, profile.workers)
    work, traffic = work_and_traffic(group, dims)
    item = STORAGE_BYTES[first.op.pipeline.data.carrier]
    computing, moving = (profile.roofline(*x, item) for x in ((work, 0), (0, traffic)))
    busy = (max(computing, moving) - profile.latency) * share * profile.workers
    return {
        "launch": profile.costs["launch"],
        "spawn": profile.costs["spawn"] * (tasks > 1 and profile.workers > 1),
        "task": profile.costs["task"] * tasks * share,
        "arithmetic" if computing > moving else "memory": busy,
    }
