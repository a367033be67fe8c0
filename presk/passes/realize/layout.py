"""Chooses tiles, vector widths and the layouts of weights and state. Nothing is timed."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from presk.analysis.blocking import length_of
from presk.analysis.forms import support_bounds
from presk.analysis.nests import FEW_ROWS, Nest, Product, lane_axis, read_behind
from presk.chips import find_chip
from presk.dialects.core.index_form import Call, Expr, Position, Read, variables, walk
from presk.dialects.core.reductions import ContractOp
from presk.dialects.core.structure import FoldOp, FunctionOp, functions
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import (
    GroupOp,
    NestOp,
    QuantizeOp,
    Schedule,
    ScheduleAttr,
    TilesAttr,
    argument_behind,
    format_of,
    maker_of,
    set_storage,
    storage_of,
    updated,
)
from presk.dialects.syntax import TextAttr
from presk.numerics.cpus import Cpu
from presk.numerics.grouped import Grouping, streams_of
from presk.numerics.layouts import ROW_MAJOR, STORAGE_BYTES, Layout
from presk.numerics.pipeline import CHAIN
from presk.numerics.plans import NestLayout
from presk.numerics.profiles import DEFAULT
from presk.numerics.realization import parse_realization
from presk.numerics.scalars import SCALARS
from presk.passes.realize import copied, planned
from presk.passes.realize.blocks import block_tiles
from presk.runtime.cpu import resolve_cpu
from presk.support.dims import Dim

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

_WORTH_COPYING = 1 << 15
"""Multiply-adds of an irregular product."""
_OPEN = NestLayout()

_MAX_SWEEP = 6
"""Their running sums fill the registers of AVX2."""
_PRODUCT_ROWS = 144
"""Rows that meet a panel while it is in the cache."""
_ROUTED_ROWS = 1024
"""More, where they are shared out among several matrices."""
_INTEGER_ROWS = 3
"""Of an integer product's register tile, if its sums take turns in 16 and 32 bits."""
_SHORT_ROWS = 16
"""The most sequences of a batch that share a tile, when they are short."""
_ATTENTION_ROWS = 24
"""Few, since a causal tile works as far as its last row does."""
_STAGED_ATTENTION_ROWS = 72
"""More, where each tile first copies its keys and values into panels."""


class Layouts:
    def __init__(self, function: FunctionOp, cpu: Cpu, row_major: Collection[str] = ()) -> None:
        self._cpu, arguments = cpu, function.arguments.items()
        self._fixed = {v for v, a in arguments if a.role == "input" or a.name in row_major}
        self.storage = storage_of(function)
        layers = (x for op in function.walk() if isinstance(op, FoldOp) for x in op.layers)
        self._walked = {behind for layer in layers if (behind := argument_behind(layer))}
        """Each argument that folds take apart, with how many of its leading axes."""
        for value, storage in self.storage.items():
            if grouping := Grouping.parse(storage.values):
                rank, panel = tensor_of(value).rank, 2 * cpu.vector_bytes // STORAGE_BYTES["f32"]
                layout = Layout(tuple(range(rank)), grouping.columns(rank), panel)
                self.storage[value] = replace(storage, layout=layout)

    def _packable(self, product: Product, panel: int) -> tuple[SSAValue, Layout] | None:
        """The argument that `product` would like in panels, and that layout."""
        right = read_behind(product.right)
        behind = argument_behind(right.source) if isinstance(right, Read) else None
        if not isinstance(right, Read) or not behind or behind[0] in self._fixed:
            return None
        if (blocked := lane_axis(right.indices, product.lanes, panel)) is None:
            return None
        over = set(product.reduction.over)

        def place(axis: int) -> int:
            return (
                1 if axis == blocked else 2 * bool(over & variables(Position(right.indices[axis])))
            )

        layout = Layout(tuple(sorted(range(len(right.indices)), key=place)), blocked, panel)
        for _ in range(behind[1]):
            layout = layout.stacked()
        if not all(layout.has_layers(n) for value, n in self._walked if value is behind[0]):
            return None
        return behind[0], layout

    def _product(self, nest: Nest, panel: int) -> Product | None:
        """Lanes lie along a stored factor if they can, else along a long and late axis."""
        if nest.op.pipeline.data.is_emulated:
            return None  # a register tile repeats rows, whose events would be counted twice
        if (weights := nest.grouped_weights) and (behind := argument_behind(weights.source)):
            columns = weights.indices[self.storage[behind[0]].layout.blocked - behind[1]]
            return Product.along(nest.pieces[0], columns.variable or "")
        found = filter(None, (Product.along(nest.pieces[0], v) for v in reversed(nest.domain)))

        def merit(product: Product) -> tuple[bool, int]:
            filled = min(length_of(nest.domain[product.lanes]), panel)
            return self._packable(product, panel) is not None, filled

        product = max(found, key=merit, default=None)
        if product and (wanted := self._packable(product, panel)):
            argument, layout = wanted
            if self.storage[argument].layout == ROW_MAJOR:
                self.storage[argument] = replace(self.storage[argument], layout=layout)
        elif product and nest.dots_rows and nest.written[-1] == product.lanes:
            # A matrix that meets one vector is read once, so a copy into panels gains nothing.
            return product if any(nest.domain[v].constant != 1 for v in product.rows) else None
        return product

    def _is_blocked(self, nest: Nest, product: Product, panel: int) -> bool:
        """A few rows are better served by broad register tiles."""
        rows = math.prod(length_of(nest.domain[v]) for v in product.rows)
        return (
            rows > self._cpu.rows
            and not nest.grouped_weights
            and not self._packable(product, panel)
            and product.takes_chains(nest.op.pipeline.data)
        )

    def _streams(self, nest: Nest, product: Product, panel: int) -> bool:
        rows = math.prod(length_of(nest.domain[v]) for v in product.rows)
        is_packed = nest.grouped_weights or self._packable(product, panel)
        return rows <= FEW_ROWS and not is_packed and product.streams(nest.op.pipeline.data)

    def packs(self, nest: Nest) -> bool:
        """Whether a factor of the contraction is weights or state that can lie in panels."""
        panel = 2 * self._cpu.vector_bytes // STORAGE_BYTES[nest.op.pipeline.data.carrier]
        found = filter(None, (Product.along(nest.pieces[0], v) for v in nest.domain))
        return any(self._packable(product, panel) for product in found)

    def _wants_copies(self, nests: list[Nest], panel: int, layout: NestLayout) -> bool:
        """For a lone product with no weights to pack, unless panels suit it about as well."""
        nest, *others = [nest for nest in nests if nest.kind == "contract"] or [None]
        if nest is None or others or not copied.sides(nest):
            return False
        lengths = map(length_of, nest.pieces[0].extents.values())
        if math.prod(lengths) < _WORTH_COPYING or not set(nest.domain) <= set(_tiled(nest)):
            return False
        if self.packs(nest):
            return False
        product = self._product(nest, panel)
        if product and copied.may_be_narrow(nest, product):
            return True
        if product and product.streams(nest.op.pipeline.data) and product.may_have_few_rows():
            return False
        if product is None or not copied.is_regular(nest, product, panel):
            return product is not None
        cuts = block_tiles({nest: product}, self._cpu.rows, panel)
        if cuts is None or nests[1:] or layout.block:
            return False
        tiles = {_tiled(nest)[axis]: size for axis, size in cuts.items() if size}
        return copied.beats_panels(nest, product, tiles, self._cpu)

    def _copy(self, group: GroupOp, nests: list[Nest], layout: NestLayout) -> None:
        (leader,), cpu = (nest for nest in nests if nest.kind == "contract"), self._cpu
        sides = copied.sides(leader)
        chosen = copied.choose(sides, cpu, layout, DEFAULT)
        side = sides[bool(chosen.swap)]
        how = copied.blocking(side.shape, chosen, cpu)
        tiles = {}
        for label in sorted(_tiled(leader), key=list(leader.domain).index):
            size = how.tiles.get(label, 1)
            tiles[_tiled(leader).index(label)] = _cut(leader.domain[label], size)
        planned.split(tiles, nests, layout)
        _keep_groups_whole(tiles, nests)
        for nest in nests:
            own = Schedule(width=min(2 * cpu.vector_bytes // side.shape.item, 16))
            own = copied.schedule_of(side.shape, how) if nest is leader else own
            tiled = "".join(_tiled(nest)[axis] for axis in tiles)
            nest.op.schedule = ScheduleAttr(replace(own, tiled=tiled))
        group.tiles = TilesAttr(tuple(tiles.values()))
        _keep_wide(side.product.left)

    def schedule(self, group: GroupOp, layout: NestLayout = _OPEN) -> None:
        """A group may be scheduled again, with another layout."""
        nests, cpu = [Nest(op) for op in group.nests], self._cpu
        planned.check(nests, layout)
        leader = next((nest for nest in nests if nest.kind == "contract"), nests[0])
        leader = next((nest for nest in nests if nest.grouped_weights), leader)
        vector = cpu.vector_bytes // STORAGE_BYTES[leader.op.pipeline.data.carrier]
        panel = 2 * vector
        if layout.form or self._wants_copies(nests, panel, layout):
            self._copy(group, nests, layout)
            return
        products = {n: p for n in nests if n.kind == "contract" and (p := self._product(n, panel))}
        blocked = {n for n, product in products.items() if self._is_blocked(n, product, panel)}
        tiles = None
        if products and layout.block:
            tiles = _product_tiles(products, panel, *layout.block)
        elif products and all(self._streams(n, product, panel) for n, product in products.items()):
            columns = min(length_of(n.domain[product.lanes]) for n, product in products.items())
            tiles = _product_tiles(products, panel, FEW_ROWS, _half(columns))
        elif len(blocked) == len(products) == 1:
            tiles = block_tiles(products, cpu.rows, panel)
        if tiles is None and products:
            stops_early = any(_is_bounded(product) for product in products.values())
            is_packed = all(self._packable(product, panel) for product in products.values())
            few = _ATTENTION_ROWS if is_packed else _STAGED_ATTENTION_ROWS
            row_budget = few if stops_early else _PRODUCT_ROWS
            if any(product.is_routed for product in products.values()):
                row_budget = _ROUTED_ROWS
            tiles = _product_tiles(products, panel, row_budget)
        elif tiles is None:
            usual = _STATE_ELEMENTS if any(map(updated, group.results)) else _TILE_ELEMENTS
            usual = _TURN_ELEMENTS if _is_a_light_turn(group, nests) else usual
            tiles = _plain_tiles(nests, math.prod(layout.block or [usual]))
        planned.split(tiles, nests, layout, {p.lanes: panel for p in products.values()})
        _keep_groups_whole(tiles, nests)
        for nest in nests:
            tiled = "".join(nest.op.schedule.data.tiled[axis] for axis in tiles)
            schedule = Schedule(tiled, min(2 * vector, 16))
            if product := products.get(nest):
                tile = (
                    list(tiles.values())[tiled.index(product.lanes)]
                    if product.lanes in tiled
                    else 0
                )
                panels = -(-(tile or length_of(nest.domain[product.lanes])) // panel)
                sweep = panels if panels <= _MAX_SWEEP else 4
                schedule = Schedule(tiled, panel, product.lanes, cpu.rows, sweep)
                if nest in blocked:
                    schedule = replace(schedule, sweep=0, depth=CHAIN)
                if nest.grouped_weights:
                    rows = cpu.rows if cpu.sums_quads else _INTEGER_ROWS
                    streams = streams_of(-(-length_of(nest.domain[product.lanes]) // panel))
                    schedule = replace(schedule, rows=rows, sweep=streams)
            nest.op.schedule = ScheduleAttr(schedule)
        group.tiles = TilesAttr(tuple(tiles.values()))
        for product in products.values():
            _keep_wide(product.left)


def _tiled(nest: Nest) -> str:
    return nest.op.schedule.data.tiled


def _keep_groups_whole(tiles: dict[int, int], nests: list[Nest]) -> None:
    """A tile quantizes whole groups of activations."""
    for nest in nests:
        root, tiled = nest.op.root, nest.op.schedule.data.tiled
        if isinstance(root, QuantizeOp) and (label := root.labels.result[-1]) in tiled:
            tile = max(tiles[tiled.index(label)], 0)
            tiles[tiled.index(label)] = tile + -tile % root.group


def _keep_wide(factor: Expr) -> None:
    """A left factor is read one element at a time, for each panel: too often to be widened."""
    nest = maker_of(factor.source) if isinstance(factor, Read) else None
    if isinstance(nest, NestOp) and updated(nest.result) is None:
        wide = STORAGE_BYTES[format_of(nest.result)] < 4 or nest.schedule.data.wide
        nest.schedule = ScheduleAttr(replace(nest.schedule.data, wide=int(wide)))


def _sweep(columns: Dim, panel: int) -> int:
    """The panels of a task. Each is a stream from memory, and more of them read faster; but two
    threads should get equal shares.
    """
    panels = -(-length_of(columns) // panel)
    sweeps = range(1, min(panels, _MAX_SWEEP) + 1)
    return min(sweeps, key=lambda sweep: -(-panels // (2 * sweep)) * (sweep + 0.5))


def _grouped_sweep(columns: Dim, panel: int) -> int:
    """One or two panels from each stream."""
    panels = -(-length_of(columns) // panel)
    streams = streams_of(panels)
    return 2 * streams if panels % (4 * streams) == 0 or panels > 32 * streams else streams


def _is_bounded(product: Product) -> bool:
    reduction = product.reduction
    return any(support_bounds(reduction.support, variable).end for variable in reduction.over)


def _cut(extent: Dim, wanted: int) -> int:
    return 0 if extent.constant is not None and extent.constant <= wanted else wanted


def _product_tiles(
    products: dict[Nest, Product], panel: int, row_budget: int, width: int = 0
) -> dict[int, int]:
    """By the axis's old number, in the new order: batches, then rows, then columns."""
    nest, product = next(iter(products.items()))
    tiled = nest.op.schedule.data.tiled
    columns: dict[int, int] = {}
    for other, own in products.items():
        if own.lanes in (labels := other.op.schedule.data.tiled):
            extent = other.domain[own.lanes]
            sweep = (_grouped_sweep if other.grouped_weights else _sweep)(extent, panel)
            if width and not other.grouped_weights:
                sweep = -(-width // panel)
            columns[labels.index(own.lanes)] = _cut(extent, sweep * panel)
    rows: dict[int, int] = {}
    for label in reversed(product.rows):
        if label in tiled and tiled.index(label) not in columns:
            extent = nest.domain[label]
            rows[tiled.index(label)] = tile = (
                _cut(extent, row_budget) if row_budget else -_SHORT_ROWS
            )
            if tile < 0:
                row_budget = 1
            elif extent.terms and tile > 1:
                row_budget = 0  # how much of the next axis fits is known at run time
            else:
                row_budget = max(row_budget // (tile or length_of(extent)), 1)
    batches = {axis: 1 for axis in range(len(tiled)) if axis not in rows and axis not in columns}
    return {**batches, **dict(reversed(rows.items())), **columns}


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


def _plain_tiles(nests: list[Nest], elements: int) -> dict[int, int]:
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
        tiles[axis] = _cut(extent, budget)
        budget = max(budget // length_of(extent), 1)
    return dict(reversed(tiles.items()))


@dataclass(frozen=True)
class LayoutPass(ModulePass):
    """Realize to Realize: schedules each group for a level of CPU. Changes no bit.

    `plan` is a realization's text, whose `layout` overrides the pass's own choices. The
    parameters named in `row_major` are not cut into panels.
    """

    name = "realize-layout"
    chip: str = "cpu"
    plan: str = ""
    row_major: tuple[str, ...] = ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        cpu = resolve_cpu(find_chip(self.chip).level)
        plan = parse_realization(self.plan).layout if self.plan else {}
        for function in functions(op):
            layouts = Layouts(function, cpu, self.row_major)
            for group in function.walk():
                if isinstance(group, GroupOp):
                    layouts.schedule(group, planned.layout_of(group, plan))
            set_storage(function, list(layouts.storage.values()))
            function.attributes["cpu"] = TextAttr(cpu.name)
