"""Tiles for a contraction whose factors are copied into panels as it goes.

Large tiles copy less; small ones stay in the cache, and can be shared among more threads.
"""

from __future__ import annotations

import itertools
import math

from presk.analysis.nests import Nest, Product

_MAX_PANELS = 12
_MAX_ROWS = 288
_MAX_RESULTS = 2400
"""Rows times panels of a tile's running sums."""
_THREADS = (2, 8)
"""The tiles are those that take the least time on these together."""
_COPY = 12
"""Fetching a row or a column of a factor costs as much as this many products with it."""


def _sizes(length: int, step: int, most: int) -> list[int]:
    """Multiples of `step` that cut `length` about evenly; the largest first."""
    fewest = -(-length // most)
    sizes = (-(-length // (parts * step)) * step for parts in range(fewest, fewest + 12))
    return list(dict.fromkeys(min(size, length) for size in sizes))


def _row_tiles(lengths: list[int], tall: int) -> list[list[int]]:
    """For each axis of rows. An outer axis is cut only if those within it are whole."""
    options, within = [], 1
    for axis, length in reversed(list(enumerate(lengths))):
        if within <= _MAX_ROWS:
            sizes = _sizes(length, tall if within == 1 else 1, _MAX_ROWS // within)
            options += [[*[1] * axis, size, *lengths[axis + 1 :]] for size in sizes]
        within *= length
    return options


def _time(tiles: list[float], threads: int) -> float:
    """Each thread takes the next tile when it is free."""
    if len(tiles) > 16 * threads:
        return sum(tiles) / threads + max(tiles) / 2
    busy = [0.0] * threads
    for tile in tiles:
        busy[busy.index(min(busy))] += tile
    return max(busy)


def block_tiles(products: dict[Nest, Product], tall: int, panel: int) -> dict[int, int] | None:
    """By the axis's old number, in the new order. None if a length is open or uncut."""
    ((nest, product),) = products.items()
    tiled, own = nest.op.schedule.data.tiled, (*product.rows, product.lanes)
    lengths = [nest.domain[v].constant or 0 for v in own]
    if not all(lengths) or not set(own) <= set(tiled):
        return None
    batches = min(math.prod(nest.domain[v].constant or 16 for v in product.batch), 64)

    def cost(tile: list[int]) -> float:
        *rows, columns = tile
        height, width = math.prod(rows), columns + -columns % panel
        if height * width > _MAX_RESULTS * panel:
            return math.inf
        whole = (height + -height % tall + _COPY) * (width + _COPY)
        shares = [[1.0] * (n // t) + [n % t / t] * bool(n % t) for n, t in zip(lengths, tile)]
        if math.prod(map(len, shares)) > 4096:
            return whole * math.prod(map(sum, shares)) * batches * sum(1 / n for n in _THREADS)
        times = [whole * math.prod(each) for each in itertools.product(*shares)] * batches
        return sum(_time(times, threads) for threads in _THREADS)

    widths = _sizes(lengths[-1], panel, _MAX_PANELS * panel)
    best = min(([*rows, w] for rows in _row_tiles(lengths[:-1], tall) for w in widths), key=cost)
    cut = {tiled.index(v): size * (size < length) for v, size, length in zip(own, best, lengths)}
    return {axis: 1 for axis in range(len(tiled)) if axis not in cut} | cut
