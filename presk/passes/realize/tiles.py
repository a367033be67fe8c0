"""How much of each axis of a group one task covers."""

from __future__ import annotations

import math
from collections.abc import Collection

from presk.analysis.blocking import length_of
from presk.analysis.forms import support_bounds
from presk.analysis.nests import FEW_ROWS, Nest, Product
from presk.dialects.core.index_form import Call, walk
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import FoldOp
from presk.dialects.realize import (
    GroupOp,
    QuantizeOp,
    updated,
)
from presk.numerics.grouped import streams_of
from presk.numerics.scalars import SCALARS
from presk.support.dims import Dim

Tiles = dict[int, int]
"""By the number of each axis of a group, in the order of the loops. `TilesAttr` has the values."""

_TILE_ELEMENTS = 8192
"""Of a nest without a contraction: enough to be worth a thread, and at home in the first cache."""
_STATE_ELEMENTS = 512
"""Fewer, since a write to state waits for memory, and in panels it does for each element."""
_TURN_ELEMENTS = 1 << 16
"""Of light work in a loop. Less is done sooner than it moves between the cores' caches."""
_LINE = 64
"""A cut axis starts each tile at a multiple of this, so that vectors do not straddle panels."""
_MAX_COLUMNS = 512
"""That a tile sums down. Fewer are slower to read, and at least two threads should have some."""
MAX_SWEEP = 6
"""Their running sums fill the registers of AVX2."""
_PRODUCT_ROWS = 144
"""Rows that meet a panel while it is in the cache."""
_ROUTED_ROWS = 1024
"""More, where they are shared out among several matrices."""
_SHORT_ROWS = 16
"""The most sequences of a batch that share a tile, when they are short."""
_ATTENTION_ROWS = 24
"""Few, since a causal tile works as far as its last row does."""
_STAGED_ATTENTION_ROWS = 72
"""More, where each tile first copies its keys and values into panels."""


def tiled_labels(nest: Nest) -> str:
    return nest.op.schedule.data.tiled


def keep_groups_whole(tiles: Tiles, nests: list[Nest]) -> None:
    """A tile quantizes whole groups of activations."""
    for nest in nests:
        root, tiled = nest.op.root, nest.op.schedule.data.tiled
        if isinstance(root, QuantizeOp) and (label := root.labels.result[-1]) in tiled:
            tile = max(tiles[tiled.index(label)], 0)
            tiles[tiled.index(label)] = tile + -tile % root.group


def _sweep(columns: Dim, panel: int) -> int:
    """The panels of a task. Each is a stream from memory, and more of them read faster; but two
    threads should get equal shares.
    """
    panels = -(-length_of(columns) // panel)
    sweeps = range(1, min(panels, MAX_SWEEP) + 1)
    return min(sweeps, key=lambda sweep: -(-panels // (2 * sweep)) * (sweep + 0.5))


def _grouped_sweep(columns: Dim, panel: int) -> int:
    """One or two panels from each stream."""
    panels = -(-length_of(columns) // panel)
    streams = streams_of(panels)
    return 2 * streams if panels % (4 * streams) == 0 or panels > 32 * streams else streams


def _is_bounded(product: Product) -> bool:
    reduction = product.reduction
    return any(support_bounds(reduction.support, variable).end for variable in reduction.over)


def cut(extent: Dim, wanted: int) -> int:
    return 0 if extent.constant is not None and extent.constant <= wanted else wanted


def product_tiles(
    products: dict[Nest, Product], panel: int, row_budget: int, width: int = 0
) -> Tiles:
    """Batches, then rows, then columns."""
    nest, product = next(iter(products.items()))
    tiled = nest.op.schedule.data.tiled
    columns: dict[int, int] = {}
    for other, own in products.items():
        if own.lanes in (labels := other.op.schedule.data.tiled):
            extent = other.domain[own.lanes]
            sweep = (_grouped_sweep if other.grouped_weights else _sweep)(extent, panel)
            if width and not other.grouped_weights:
                sweep = -(-width // panel)
            columns[labels.index(own.lanes)] = cut(extent, sweep * panel)
    rows: dict[int, int] = {}
    for label in reversed(product.rows):
        if label in tiled and tiled.index(label) not in columns:
            extent = nest.domain[label]
            rows[tiled.index(label)] = tile = (
                cut(extent, row_budget) if row_budget else -_SHORT_ROWS
            )
            if tile < 0:
                row_budget = 1
            elif extent.terms and tile > 1:
                row_budget = 0  # how much of the next axis fits is known at run time
            else:
                row_budget = max(row_budget // (tile or length_of(extent)), 1)
    batches = {axis: 1 for axis in range(len(tiled)) if axis not in rows and axis not in columns}
    return {**batches, **dict(reversed(rows.items())), **columns}


def streaming_tiles(products: dict[Nest, Product], panel: int) -> Tiles:
    """For a few rows that meet a matrix as it lies."""
    columns = min(length_of(nest.domain[product.lanes]) for nest, product in products.items())
    return product_tiles(products, panel, FEW_ROWS, _half(columns))


def rows_of_a_task(products: Collection[Product], is_packed: bool) -> int:
    if any(product.is_routed for product in products):
        return _ROUTED_ROWS
    if any(map(_is_bounded, products)):
        return _ATTENTION_ROWS if is_packed else _STAGED_ATTENTION_ROWS
    return _PRODUCT_ROWS


def elements_of_a_task(group: GroupOp, nests: list[Nest]) -> int:
    if _is_a_light_turn(group, nests):
        return _TURN_ELEMENTS
    return _STATE_ELEMENTS if any(map(updated, group.results)) else _TILE_ELEMENTS


def _is_a_light_turn(group: GroupOp, nests: list[Nest]) -> bool:
    fold = group.parent_op()
    if not isinstance(fold, FoldOp) or any(map(updated, group.results)):
        return False
    nodes = walk(*(piece.value for nest in nests for piece in nest.pieces))
    rows = (SCALARS.get(node.function) for node in nodes if isinstance(node, Call))
    is_light = all(row is None or row.work == 1 for row in rows)
    return is_light and not any(isinstance(op, ContractOp) for op in fold.walk())


def _half(columns: int) -> int:
    return min(-(-columns // (2 * _LINE)) * _LINE, _MAX_COLUMNS)


def plain_tiles(nests: list[Nest], elements: int) -> Tiles:
    def elements_per_point(nest: Nest) -> int:
        tiled = nest.op.schedule.data.tiled
        inner = (
            math.prod(length_of(e) for v, e in p.extents.items() if v not in tiled)
            for p in nest.pieces
        )
        return sum(inner)

    budget = max(elements // max(map(elements_per_point, nests)), 1)
    tiled, tiles = nests[0].op.schedule.data.tiled, {}
    maps_only = all(nest.kind in ("map", "scatter", "running") for nest in nests)
    for axis, label in reversed(list(enumerate(tiled))):
        extent = nests[0].domain[label]
        if not tiles and any(nest.sums_columns for nest in nests):
            budget = _half(length_of(extent))
        if not tiles and (maps_only or budget > _LINE):
            budget = -(-budget // _LINE) * _LINE
        elif not tiles and any(nest.dots_rows for nest in nests):
            budget = max(budget // 8, 1) * 8  # whole squares
        tiles[axis] = cut(extent, budget)
        budget = max(budget // length_of(extent), 1)
    return dict(reversed(tiles.items()))
