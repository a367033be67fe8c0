"""The layout model: counts what a product does under one blocking, from its lengths alone."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from presk.analysis.nests import Nest, Product, read_behind
from presk.dialects.core.index_form import Expr, Index, variables
from presk.numerics.layouts import STORAGE_BYTES
from presk.numerics.pipeline import CHAIN
from presk.numerics.profiles import Profile
from presk.support.dims import Dim

GUESSED_LENGTH = 256
SQUARE = 8
"""The side of a square that is transposed in registers."""
_LINE = 64
_IN_FLIGHT = 10
"""Independent multiply-adds that keep a core busy."""

Axes = tuple[str, ...]


def length_of(extent: Dim, dims: Mapping[str, int] | None = None) -> int:
    """A guess, if it is known only at run time."""
    if dims and extent.variables and all(name in dims for name in extent.variables):
        return max(int(extent.evaluate(dims)), 1)
    return GUESSED_LENGTH if extent.constant is None else max(extent.constant, 1)


def memory_order(indices: Iterable[Index], lengths: Mapping[str, int]) -> Axes:
    """The variables that move through a row-major tensor, from the longest step to the shortest."""
    found = [
        term
        for index in indices
        for term, _ in sorted(index.terms, key=lambda pair: -abs(pair[1].constant or 1 << 30))
        if isinstance(term, str) and lengths.get(term, 1) > 1
    ]
    return tuple(reversed(dict.fromkeys(reversed(found))))


def factor_order(factor: Expr, lengths: Mapping[str, int]) -> Axes:
    read = read_behind(factor)
    known = memory_order(read.indices, lengths) if read else ()
    used = variables(factor)
    return (*(v for v, n in lengths.items() if n > 1 and v in used and v not in known), *known)


def copy_kind(order: Axes, flat: Axes, summed: Axes, lengths: Mapping[str, int]) -> str:
    """How a factor that lies in `order` is copied, so that `flat` comes last."""
    if order[-1:] == flat[-1:]:
        return "copy"
    is_long = bool(summed) and lengths[summed[-1]] >= SQUARE // 2
    return "transpose" if is_long and order[-1:] == summed[-1:] else "scalar"


@dataclass(frozen=True)
class Geometry:
    """A batch of matrix products. Each tuple of axes is outermost first."""

    lengths: Mapping[str, int]
    rows: Axes
    columns: Axes
    summed: Axes
    left: Axes
    right: Axes
    result: Axes
    item: int

    @staticmethod
    def of(nest: Nest, product: Product, dims: Mapping[str, int] | None = None) -> Geometry:
        """With all the axes that only the right factor has as columns."""
        lengths = {v: length_of(n, dims) for v, n in product.piece.extents.items()}
        left, right = (factor_order(each, lengths) for each in (product.left, product.right))
        result, used = memory_order(product.piece.write, lengths), variables(product.left)

        def ordered(own: list[str], factor: Axes) -> Axes:
            guide = factor if factor and factor[-1] in own else result
            return (*(v for v in own if v not in guide), *(v for v in guide if v in own))

        rows = ordered(list(product.rows), left)
        columns = ordered([v for v in nest.domain if v not in used and v not in rows], right)
        summed = tuple(v for v in product.reduction.over if lengths[v] > 1)
        item = STORAGE_BYTES[nest.op.pipeline.data.carrier]
        return Geometry(lengths, rows, columns, summed, left, right, result, item)

    def count(self, axes: Iterable[str]) -> int:
        return math.prod(self.lengths[v] for v in axes)

    @property
    def ends_in_registers(self) -> bool:
        """Whether a register tile holds whole sums, of results that are neighbours."""
        return self.count(self.summed) <= CHAIN and self.columns == self.result[-1:]

    @property
    def batch(self) -> Axes:
        return tuple(v for v in self.result if v not in self.rows + self.columns)


@dataclass(frozen=True)
class Blocking:
    tiles: Mapping[str, int]
    """One task's share of each axis of the result."""
    tall: int
    vectors: int
    lanes: int
    depth: int = CHAIN
    columns_first: bool = False
    copies_left: bool = False
    packed: bool = False
    """Whether the right factor lies in panels already."""
    direct: bool = False
    """Whether whole register tiles go straight to the result."""


def _pieces(length: int, tile: int) -> list[tuple[int, int]]:
    """Sizes, each with how often it occurs."""
    return [(tile, length // tile), *[(length % tile, 1)] * bool(length % tile)]


def _covering(shape: Geometry, tiles: Mapping[str, int], axes: Axes, step: int) -> tuple[int, int]:
    """The steps that cover these axes, task by task, and the number of those tasks."""
    steps = tasks = 0
    for each in itertools.product(*(_pieces(shape.lengths[v], tiles[v]) for v in axes)):
        times = math.prod(n for _, n in each)
        steps, tasks = steps + times * -(-math.prod(n for n, _ in each) // step), tasks + times
    return steps, tasks


def longest_share(cuts: Iterable[tuple[int, int]], workers: int) -> tuple[float, int]:
    """Of the busiest worker, and the number of tasks. Each cut is a length and its tile."""
    shares = [_pieces(length, min(tile, length)) for length, tile in cuts]
    tasks = math.prod(sum(n for _, n in axis) for axis in shares)
    whole = math.prod(sum(size * n for size, n in axis) for axis in shares)
    if tasks > 16 * workers:
        return 1 / workers + math.prod(axis[0][0] for axis in shares) / whole / 2, tasks
    busy = [0.0] * min(workers, tasks)
    for each in itertools.product(*([s for s, n in axis for _ in range(n)] for axis in shares)):
        busy[busy.index(min(busy))] += math.prod(each) / whole
    return max(busy), tasks


def _traffic(shape: Geometry, order: Axes, box: Mapping[str, float]) -> tuple[float, float]:
    """The lines and the runs of memory in one pass over a tensor, a box at a time."""
    run = 1.0
    for axis in reversed(order):
        run *= box[axis]
        if box[axis] < shape.lengths[axis]:
            break
    runs = shape.count(order) / run
    return runs * (run * shape.item / _LINE + 1 - shape.item / _LINE), runs


def events(shape: Geometry, how: Blocking, profile: Profile) -> dict[str, float]:
    """How often the busiest worker meets each of `presk.numerics.profiles.COSTS`."""
    lengths, wide = shape.lengths, how.vectors * how.lanes
    box: dict[str, float] = {v: min(how.tiles.get(v, n), n) for v, n in lengths.items()}
    tiles = {v: int(n) for v, n in box.items()}
    terms, batch = shape.count(shape.summed), shape.count(shape.batch)
    room = depth = min(how.depth, terms)
    for axis in reversed(shape.summed):
        box[axis], room = min(lengths[axis], room), max(room / lengths[axis], 1)
    blocks, row_tasks = _covering(shape, tiles, shape.rows, how.tall)
    panels, column_tasks = _covering(shape, tiles, shape.columns, wide)
    held, visits = how.tall * how.vectors, batch * blocks * panels
    steps, chains = visits * terms, visits * -(-terms // CHAIN)
    found = dict.fromkeys(profile.costs, 0.0)
    found |= {"multiply": steps * held, "load": steps * (how.tall + how.vectors)}
    found |= {"wait": steps * max(_IN_FLIGHT - held, 0), "tile": chains, "total": chains * held}

    def copy(order: Axes, flat: Axes, padded: int, passes: int) -> None:
        kind, times = copy_kind(order, flat, shape.summed, lengths), batch * passes * terms
        if kind == "copy":
            last = flat[-1:]
            vectors = _covering(shape, tiles, last, how.lanes)[0] * shape.count(flat[:-1])
            found[kind] += times * vectors
        elif kind == "transpose":
            run = lengths[shape.summed[-1]]
            found[kind] += times * padded / SQUARE * -(-run // SQUARE) / run
        else:
            found[kind] += times * padded

    if not how.packed:
        copy(shape.right, shape.columns, panels * wide, row_tasks)
    if how.copies_left:
        copy(shape.left, shape.rows, blocks * how.tall, column_tasks)
    elif len(shape.summed) > 1:
        found["divide"] = steps * (len(shape.summed) - 1) / math.gcd(lengths[shape.summed[-1]], 4)
    results = shape.count(shape.result)
    run = tiles[shape.result[-1]] if shape.result else 1
    rest = run % wide if how.direct else run
    found["write"] = results / run * (rest // SQUARE + rest % SQUARE // 4 + rest % 4)
    found["row"] = results / run * bool(rest)
    found["gather"] = results * (shape.result[-1:] != shape.columns[-1:])
    found["spill"] = steps * max(how.tall - 6, 0) + chains * how.tall * (len(shape.rows) > 1)

    first, second, third = profile.caches
    height, width = (math.prod(tiles[v] for v in axes) for axes in (shape.rows, shape.columns))
    is_scattered = not how.copies_left and shape.left[-1:] not in (
        shape.summed[-1:],
        shape.rows[-1:],
    )
    left_lines = how.tall * (1 if is_scattered else shape.item / _LINE)
    right_lines = wide * shape.item / _LINE
    left_bytes = height * depth * left_lines / how.tall * _LINE
    if (left_bytes + width * depth * shape.item) > first * 3 / 4:
        passing, staying = (left_lines, right_lines)[:: 1 if how.columns_first else -1]
        reuse = height / how.tall if how.columns_first else width / wide
        is_evicted = (left_lines + right_lines) * depth * _LINE > first * 3 / 4
        found["l2"] = steps * (passing + staying / (1 if is_evicted else max(reuse, 1)))
    passes = (shape.left, column_tasks), (shape.right, row_tasks), (shape.result, 1)
    for order, times in passes:
        is_in_panels = how.packed and order is shape.right
        lines, runs = _traffic(shape, order, lengths if is_in_panels else box)
        found["l3"] += lines * times
        found["run"] += runs * times
    found["scatter"] = _traffic(shape, shape.result, box)[1]
    if how.direct and how.columns_first:
        found["run"] += chains * how.tall
    sums = math.prod(tiles[v] for v in shape.result) * shape.item * (not how.direct)
    if (excess := 1 - second * 3 / 4 / (sums + left_bytes + width * depth * shape.item)) > 0:
        found["l3"] += excess * results * shape.item / _LINE * 2 * (1 + -(-terms // how.depth))
    footprint = sum(shape.count(order) for order, _ in passes) * shape.item
    found["memory"] = found["l3"] * max(1 - third / 2 / footprint, 0)

    share, tasks = longest_share(((lengths[v], tiles[v]) for v in shape.result), profile.workers)
    found["task"] = tasks
    found = {name: count * share for name, count in found.items()}
    return found | {"launch": 1, "spawn": float(tasks > 1 and profile.workers > 1)}
