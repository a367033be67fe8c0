"""Chooses the blocking of a product that copies its factors, by the layout model."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from presk.analysis.blocking import Axes, Blocking, Geometry, square_side
from presk.analysis.layout_model import events
from presk.analysis.nests import Nest, Product
from presk.dialects.core.index_form import Call
from presk.dialects.realize import Schedule
from presk.numerics.cpus import Cpu
from presk.numerics.pipeline import CHAIN
from presk.numerics.plans import COPIED, NestLayout
from presk.numerics.profiles import DEFAULT, Profile

_RUN = 32
"""A task takes at least this many neighbouring elements of the larger tensors."""
_FEW_TERMS = 16
"""With fewer, writing the result takes longer than computing it."""
_CLEARLY = 0.9
"""The model knows only warm caches, and a product in panels fetches ahead for cold ones."""
_SAMPLE = 200
_SIDES = 12, 640
"""The least and the most rows or columns of a task."""
_DEPTHS = tuple(CHAIN * n for n in (1, 2, 4, 8, 32))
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
            shape = Geometry.of(nest, product).with_guesses()
            # Any column may give the lanes, and along it the others may choose the matrix.
            if not any((other := Product.along(piece, v)) and other.runs for v in shape.columns):
                found.setdefault(swap, Side(product, shape))
    return found


def may_be_narrow(nest: Nest, product: Product) -> bool:
    """Whether a run-time length decides which of several axes can fill a panel."""
    shape = Geometry.of(nest, product)
    return len(shape.columns) > 1 and product.lanes in shape.open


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
        and (len(shape.summed) < 2 or shape.lengths[last[0]] % square_side(shape.item) == 0)
        and (len(shape.columns) == 1 or columns >= 4 * panel)
        and product.takes_chains(nest.op.pipeline.data)
    )


def _cut(shape: Geometry, axes: Axes, wanted: int, step: int) -> dict[str, int]:
    """About `wanted` points of these axes, the inner ones first. Tiles come out about equal."""
    tiles = dict.fromkeys(axes, 1)
    orders = shape.left, shape.right, shape.result
    largest = max(map(shape.count, orders))
    for order in orders:
        lacking = min(-(-2 * _RUN * shape.count(order) // largest), _RUN)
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
    return Blocking(
        tiles, tall, wide // lanes, lanes, layout.kblock, columns_first, bool(layout.pack)
    )


def _register_tiles(shape: Geometry, cpu: Cpu) -> list[tuple[int, int]]:
    lanes, rows = cpu.vector_bytes // shape.item, shape.count(shape.rows)
    held, most = 2 * cpu.rows, -(-shape.count(shape.columns) // lanes)
    found = []
    for vectors in (2, 3, 1, *[4, min(8 // rows, most)] * (rows < 3)):
        if vectors <= most:
            tallest = min(held // vectors, 8 if vectors == 1 else held)
            found.append((-(-rows // -(-rows // tallest)), vectors * lanes))
    return list(dict.fromkeys(found))


def _blocks(count: int) -> list[int]:
    """Halves, quarters and so on, which threads share evenly."""
    sizes = [-(-count // (1 << n)) for n in range(count.bit_length())]
    return [n for n in sizes if min(_SIDES[0], count // 2) <= n <= _SIDES[1]]


def _depths(terms: int) -> list[int]:
    """Up to the first that takes all terms."""
    return list(_DEPTHS[: 1 + sum(depth < terms for depth in _DEPTHS)])


def _choices(shape: Geometry, cpu: Cpu, given: NestLayout) -> dict[str, Sequence]:
    sides = (_blocks(shape.count(axes)) for axes in (shape.rows, shape.columns))
    # Without a table, which needs fixed strides, each term in place would take a division.
    divides = shape.has_uneven_terms and not shape.open.isdisjoint(shape.left)
    choices: dict[str, Sequence] = {
        "block": list(itertools.product(*sides)),
        "tile": _register_tiles(shape, cpu),
        "kblock": _depths(shape.count(shape.summed)),
        "pack": (True,) if divides else (False, True),
        "order": ("JI", "IJ"),
    }
    fixed = (key for key in choices if getattr(given, key) != getattr(NestLayout, key))
    return choices | {key: [getattr(given, key)] for key in fixed}


def space(found: dict[bool, Side], cpu: Cpu, given: NestLayout) -> Iterator[NestLayout]:
    """The layouts that agree with `given` and leave nothing open."""
    for swap in (swap for swap in found if given.swap in (None, swap)):
        choices = _choices(found[swap].shape, cpu, given)
        for point in itertools.product(*choices.values()):
            yield NestLayout(COPIED, swap=swap, **dict(zip(choices, point)))


def seconds(found: dict[bool, Side], cpu: Cpu, layout: NestLayout, profile: Profile) -> float:
    shape = found[bool(layout.swap)].shape
    return profile.seconds(events(shape, blocking(shape, layout, cpu), profile))


def _descend(
    found: dict[bool, Side], cpu: Cpu, given: NestLayout, profile: Profile
) -> dict[NestLayout, float]:
    """The seconds of the layouts on the way, changing one key at a time for as long as it helps."""
    priced = dict[NestLayout, float]()

    def cost(layout: NestLayout) -> float:
        if layout not in priced:
            priced[layout] = seconds(found, cpu, layout, profile)
        return priced[layout]

    for swap in (swap for swap in found if given.swap in (None, swap)):
        choices, before = _choices(found[swap].shape, cpu, given), None
        best = NestLayout(COPIED, swap=swap, **{key: own[0] for key, own in choices.items()})
        best = replace(best, kblock=choices["kblock"][:2][-1])
        while best != before:
            before = best
            for key, own in choices.items():
                best = min((best, *(replace(best, **{key: x}) for x in own)), key=cost)
    return priced


def choose(found: dict[bool, Side], cpu: Cpu, given: NestLayout, profile: Profile) -> NestLayout:
    """One of the cheapest of `space`."""
    priced = _descend(found, cpu, given, profile)
    return min(priced, key=priced.__getitem__)


def survey(
    found: dict[bool, Side], cpu: Cpu, profile: Profile
) -> tuple[list[NestLayout], list[NestLayout]]:
    """The layouts that a search meets, and a sample of all. In each the cheapest come first."""
    every = list(space(found, cpu, NestLayout()))
    priced = _descend(found, cpu, NestLayout(), profile)
    drawn = random.Random(0).sample(every, min(len(every), _SAMPLE))
    priced |= {layout: seconds(found, cpu, layout, profile) for layout in drawn}
    return sorted(priced, key=priced.__getitem__), sorted(drawn, key=priced.__getitem__)


def beats_panels(nest: Nest, product: Product, tiles: Mapping[str, int], cpu: Cpu) -> bool:
    """Whether copies are clearly faster than a product that takes chains, with these tiles."""
    shape, found = replace(Geometry.of(nest, product), columns=(product.lanes,)), sides(nest)
    lanes, copies = cpu.vector_bytes // shape.item, product.has_columns_for_rows
    how = Blocking(tiles, cpu.rows, 2, lanes, copies_left=copies, in_panels=True)
    own = seconds(found, cpu, choose(found, cpu, NestLayout(), DEFAULT), DEFAULT)
    return own < _CLEARLY * DEFAULT.seconds(events(shape, how, DEFAULT))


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
