"""Chooses the blocking of a product that copies its factors, by the layout model."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from presk.analysis.blocking import SQUARE, Axes, Blocking, Geometry, events
from presk.analysis.nests import Nest, Product
from presk.dialects.core.index_form import Call
from presk.dialects.realize import Schedule
from presk.numerics.cpus import Cpu
from presk.numerics.pipeline import CHAIN
from presk.numerics.plans import COPIED, NestLayout
from presk.numerics.profiles import Profile

_RUN = 24
"""A task takes at least this many neighbouring elements of each tensor."""
_MANY_TERMS = 1024
"""With these, how the result is written does not matter."""
_FEW_TERMS = 16
"""With fewer, writing the result takes longer than computing it."""
_SIZES = (24, 64, 192, 480)
_TASK_PRODUCTS, _TASK_RESULTS = 1 << 18, 1 << 14
"""Small matrices share a task until it has one of these."""


@dataclass(frozen=True)
class Side:
    """A product, with the columns along one of its factors."""

    product: Product
    shape: Geometry


def sides(nest: Nest) -> dict[bool, Side]:
    """By `swap`. Empty unless the nest can have the form `copied`."""
    piece, found = nest.pieces[0], dict[bool, Side]()
    if not nest.is_product or not isinstance(piece.value, Call):
        return {}
    for product in filter(None, (Product.along(piece, v) for v in nest.domain)):
        if product.can_be_copied(nest) and nest.domain[product.lanes].constant != 1:
            swap = product.right is piece.value.arguments[0]
            found.setdefault(swap, Side(product, Geometry.of(nest, product)))
    return found


def is_regular(nest: Nest, product: Product, panel: int) -> bool:
    """Whether whole vectors of its factors and its result line up as they lie."""
    shape = Geometry.of(nest, product)
    lanes, last = (product.lanes,), shape.summed[-1:]
    columns = shape.lengths[product.lanes]
    is_transposed = shape.right[-1:] == last and len(shape.summed) == 1
    return (
        (columns % panel == 0 or columns > 8 * panel)
        and shape.result[-1:] == lanes
        and shape.count(shape.summed) >= _FEW_TERMS
        and (shape.right[-1:] == lanes or is_transposed)
        and (shape.left[-1:] == last or product.has_columns_for_rows)
        and (len(shape.summed) < 2 or shape.lengths[last[0]] % SQUARE == 0)
        and (len(shape.columns) == 1 or columns >= 4 * panel)
        and product.takes_chains(nest.op.pipeline.data)
    )


def _cut(shape: Geometry, axes: Axes, wanted: int, step: int) -> dict[str, int]:
    """About `wanted` points of these axes, the inner ones first. Tiles come out about equal."""
    tiles = dict.fromkeys(axes, 1)
    is_deep = shape.count(shape.summed) >= _MANY_TERMS
    for order in (shape.left, shape.right, () if is_deep else shape.result):
        lacking = _RUN
        for axis in reversed(order):
            if axis in tiles:
                tiles[axis] = max(tiles[axis], min(shape.lengths[axis], lacking))
            lacking = -(-lacking // shape.lengths[axis])
    for axis in reversed(axes):
        others, length = math.prod(n for v, n in tiles.items() if v != axis), shape.lengths[axis]
        size = -(-length // max(round(length / max(wanted // others, tiles[axis])), 1))
        unit = step // math.gcd(step, others)
        tiles[axis] = min(size + -size % unit if size >= 2 * unit or others == 1 else size, length)
    return tiles


def blocking(shape: Geometry, layout: NestLayout, cpu: Cpu) -> Blocking:
    """Of a layout that leaves nothing open."""
    (tall, wide), (height, width) = layout.tile, layout.block
    lanes = math.gcd(wide, cpu.vector_bytes // shape.item)
    tiles = _cut(shape, shape.rows, height, tall) | _cut(shape, shape.columns, width, wide)
    results = math.prod(tiles.values())
    together = min(_TASK_PRODUCTS // shape.count(shape.summed), _TASK_RESULTS) // results
    tiles |= _cut(shape, shape.batch, max(together, 1), 1)
    columns_first = layout.order == "JI"
    how = Blocking(
        tiles, tall, wide // lanes, lanes, layout.kblock, columns_first, bool(layout.pack)
    )
    return replace(how, direct=shape.ends_in_registers)


def _register_tiles(shape: Geometry, cpu: Cpu) -> list[tuple[int, int]]:
    lanes, rows = cpu.vector_bytes // shape.item, shape.count(shape.rows)
    held, most = 2 * cpu.rows, -(-shape.count(shape.columns) // lanes)
    found = []
    for vectors in (2, 3, 1, *[4] * (rows < 3)):
        if vectors <= most:
            tallest = min(held // vectors, 8 if vectors == 1 else held)
            found.append((-(-rows // -(-rows // tallest)), vectors * lanes))
    return found


def _blocks(count: int) -> list[int]:
    halves = [-(-count // 2)] * (SQUARE < count < 2 * _SIZES[0])
    cuts = [size for size in _SIZES if size < count * 3 / 4]
    return [*(halves or cuts), *[count] * (count < 2 * _SIZES[-1])]


def space(found: dict[bool, Side], cpu: Cpu, given: NestLayout) -> Iterator[NestLayout]:
    """The layouts that agree with `given` and leave nothing open."""
    for swap, side in found.items():
        if given.swap not in (None, swap):
            continue
        shape = side.shape
        blocks = itertools.product(*(_blocks(shape.count(x)) for x in (shape.rows, shape.columns)))
        choices: dict[str, Sequence] = {
            "block": list(blocks),
            "tile": _register_tiles(shape, cpu),
            "kblock": (CHAIN, 2 * CHAIN)[: 1 + (shape.count(shape.summed) > CHAIN)],
            "order": ("JI", "IJ"),
            "pack": (True, False)[: 1 + (len(shape.summed) < 2)],
        }
        for key in choices:
            if getattr(given, key) != getattr(NestLayout, key):
                choices[key] = [getattr(given, key)]
        for point in itertools.product(*choices.values()):
            yield NestLayout(COPIED, swap=swap, **dict(zip(choices, point)))


def seconds(found: dict[bool, Side], cpu: Cpu, layout: NestLayout, profile: Profile) -> float:
    shape = found[bool(layout.swap)].shape
    return profile.seconds(events(shape, blocking(shape, layout, cpu), profile))


def choose(found: dict[bool, Side], cpu: Cpu, given: NestLayout, profile: Profile) -> NestLayout:
    """The cheapest of `space`. The depth is chosen last, since it changes the least."""

    def cost(layout: NestLayout) -> float:
        return seconds(found, cpu, layout, profile)

    usual = replace(given, kblock=given.kblock or CHAIN)
    best = min(space(found, cpu, usual), key=cost)
    return min(space(found, cpu, replace(given, block=best.block, swap=best.swap)), key=cost)


def schedule_of(shape: Geometry, how: Blocking) -> Schedule:
    return Schedule(
        width=how.lanes,
        lanes=shape.columns[-1],
        rows=how.tall,
        sweep=how.vectors,
        depth=how.depth,
        down="".join(shape.rows),
        across="".join(shape.columns),
        columns_first=int(how.columns_first),
        copies_left=int(how.copies_left),
    )
