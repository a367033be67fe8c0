"""Chooses each product's form, and the layouts of weights and state. Nothing is timed."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from presk.analysis.blocking import length_of
from presk.analysis.nests import FEW_ROWS, Nest, Product, lane_axis, read_behind
from presk.chips import find_chip
from presk.dialects.core.index_form import Expr, Position, Read, variables
from presk.dialects.core.structure import FoldOp, FunctionOp, functions
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import (
    GroupOp,
    NestOp,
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
from presk.passes.realize import copied, planned
from presk.passes.realize.blocks import block_tiles
from presk.passes.realize.tiles import (
    MAX_SWEEP,
    Tiles,
    cut,
    elements_of_a_task,
    keep_groups_whole,
    plain_tiles,
    product_tiles,
    rows_of_a_task,
    streaming_tiles,
    tiled_labels,
)
from presk.runtime.cpu import resolve_cpu

_WORTH_COPYING = 1 << 15
"""Multiply-adds of an irregular product."""
_OPEN = NestLayout()

_INTEGER_ROWS = 3
"""Of an integer product's register tile, if its sums take turns in 16 and 32 bits."""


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

    def _panel(self, nest: Nest) -> int:
        return 2 * self._cpu.vector_bytes // STORAGE_BYTES[nest.op.pipeline.data.carrier]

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
        found = filter(None, (Product.along(nest.pieces[0], v) for v in nest.domain))
        return any(self._packable(product, self._panel(nest)) for product in found)

    def _wants_copies(self, nests: list[Nest], panel: int, layout: NestLayout) -> bool:
        """For a lone product with no weights to pack, unless panels suit it about as well."""
        nest, *others = [nest for nest in nests if nest.kind == "contract"] or [None]
        if nest is None or others or not copied.sides(nest):
            return False
        lengths = map(length_of, nest.pieces[0].extents.values())
        if math.prod(lengths) < _WORTH_COPYING or not set(nest.domain) <= set(tiled_labels(nest)):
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
        tiles = {tiled_labels(nest)[axis]: size for axis, size in cuts.items() if size}
        return copied.beats_panels(nest, product, tiles, self._cpu)

    def schedule(self, group: GroupOp, layout: NestLayout = _OPEN) -> None:
        """A group may be scheduled again, with another layout."""
        nests = [Nest(op) for op in group.nests]
        planned.check(nests, layout)
        leader = next((nest for nest in nests if nest.kind == "contract"), nests[0])
        leader = next((nest for nest in nests if nest.grouped_weights), leader)
        panel = self._panel(leader)
        if layout.form or self._wants_copies(nests, panel, layout):
            self._copy(group, nests, leader, layout)
            return
        products = {n: p for n in nests if n.kind == "contract" and (p := self._product(n, panel))}
        if products:
            tiles = self._product_tiles(products, panel, layout)
        else:
            tiles = plain_tiles(
                nests, math.prod(layout.block or [elements_of_a_task(group, nests)])
            )
        steps = {tiled_labels(n).find(product.lanes): panel for n, product in products.items()}
        planned.split(tiles, nests, layout, steps)
        keep_groups_whole(tiles, nests)
        own = {n: self._in_panels(n, product, panel, tiles) for n, product in products.items()}
        _state(group, nests, tiles, own, panel)
        for product in products.values():
            _keep_wide(product.left)

    def _product_tiles(
        self, products: dict[Nest, Product], panel: int, layout: NestLayout
    ) -> Tiles:
        if layout.block:
            return product_tiles(products, panel, *layout.block)
        if all(self._streams(*each, panel) for each in products.items()):
            return streaming_tiles(products, panel)
        first, *others = products.items()
        is_blocked = not others and self._is_blocked(*first, panel)
        if is_blocked and (tiles := block_tiles(products, self._cpu.rows, panel)) is not None:
            return tiles
        is_packed = all(self._packable(product, panel) for product in products.values())
        return product_tiles(products, panel, rows_of_a_task(products.values(), is_packed))

    def _in_panels(self, nest: Nest, product: Product, panel: int, tiles: Tiles) -> Schedule:
        cpu, columns = self._cpu, length_of(nest.domain[product.lanes])
        schedule = Schedule(width=panel, lanes=product.lanes, rows=cpu.rows)
        if nest.grouped_weights:
            rows = cpu.rows if cpu.sums_quads else _INTEGER_ROWS
            return replace(schedule, rows=rows, sweep=streams_of(-(-columns // panel)))
        if self._is_blocked(nest, product, panel):
            return replace(schedule, depth=CHAIN)
        panels = -(-(tiles.get(tiled_labels(nest).find(product.lanes)) or columns) // panel)
        return replace(schedule, sweep=panels if panels <= MAX_SWEEP else 4)

    def _copy(self, group: GroupOp, nests: list[Nest], leader: Nest, layout: NestLayout) -> None:
        sides, tiled = copied.sides(leader), tiled_labels(leader)
        chosen = copied.choose(sides, self._cpu, layout, DEFAULT)
        side = sides[bool(chosen.swap)]
        how = copied.blocking(side.shape, chosen, self._cpu)
        tiles = {
            tiled.index(label): cut(extent, how.tiles.get(label, 1))
            for label, extent in leader.domain.items()
            if label in tiled
        }
        planned.split(tiles, nests, layout)
        keep_groups_whole(tiles, nests)
        own = {leader: copied.schedule_of(side.shape, how)}
        _state(group, nests, tiles, own, self._panel(leader))
        _keep_wide(side.product.left)


def _state(
    group: GroupOp, nests: list[Nest], tiles: Tiles, products: dict[Nest, Schedule], panel: int
) -> None:
    """Writes the choices into the group."""
    for nest in nests:
        own = products.get(nest) or Schedule(width=min(panel, 16))
        tiled = "".join(tiled_labels(nest)[axis] for axis in tiles)
        nest.op.schedule = ScheduleAttr(replace(own, tiled=tiled))
    group.tiles = TilesAttr(tuple(tiles.values()))


def _keep_wide(factor: Expr) -> None:
    """A left factor is read one element at a time, for each panel: too often to be widened."""
    nest = maker_of(factor.source) if isinstance(factor, Read) else None
    if isinstance(nest, NestOp) and updated(nest.result) is None:
        wide = STORAGE_BYTES[format_of(nest.result)] < 4 or nest.schedule.data.wide
        nest.schedule = ScheduleAttr(replace(nest.schedule.data, wide=int(wide)))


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
            layouts, given = Layouts(function, cpu, self.row_major), planned.assign(function, plan)
            for group in function.walk():
                if isinstance(group, GroupOp):
                    layouts.schedule(group, given.get(group, _OPEN))
            set_storage(function, list(layouts.storage.values()))
            function.attributes["cpu"] = TextAttr(cpu.name)
