"""How the axes of a product lie in its tensors, and how it is cut into blocks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from presk.analysis.nests import Nest, Product, read_behind
from presk.dialects.core.index_form import Expr, Index, variables
from presk.numerics.layouts import STORAGE_BYTES
from presk.numerics.pipeline import CHAIN
from presk.support.dims import Dim

GUESSED_LENGTH = 256
_ONE_OF_SEVERAL = 24
_LARGE = 512 << 10
LINE = 64
"""The bytes of a line of the cache."""
LONG_RUN = 32
"""Elements of a loop whose start and ragged end hardly count."""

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


def square_side(item: int) -> int:
    """Of a square that is transposed in registers."""
    return 32 // item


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
    open: frozenset[str] = frozenset()
    """The axes whose lengths are guesses."""

    @staticmethod
    def of(nest: Nest, product: Product, dims: Mapping[str, int] | None = None) -> Geometry:
        """With all the axes that only the right factor has as columns."""
        lengths = {v: length_of(n, dims) for v, n in product.piece.extents.items()}
        left, right = (factor_order(each, lengths) for each in (product.left, product.right))
        result, used = memory_order(product.piece.write, lengths), variables(product.left)

        def ordered(own: list[str], guide: Axes, other: Axes) -> Axes:
            guide = guide if guide and guide[-1] in own else other
            return (*(v for v in own if v not in guide), *(v for v in guide if v in own))

        def size(order: Axes) -> int:
            return math.prod(lengths[v] for v in order)

        rows = ordered(list(product.rows), left, result)
        own = [v for v in nest.domain if v not in used and v not in rows]
        columns = ordered(own, *sorted((right, result), key=size, reverse=True))
        summed = tuple(v for v in product.reduction.over if lengths[v] > 1)
        item = STORAGE_BYTES[nest.op.pipeline.data.carrier]
        open = frozenset(v for v, n in product.piece.extents.items() if n.constant is None)
        return Geometry(lengths, rows, columns, summed, left, right, result, item, open)

    def with_guesses(self) -> Geometry:
        """If several rows or columns have run-time lengths, any may be the long one."""
        own = ([v for v in axes if v in self.open] for axes in (self.rows, self.columns))
        guesses = {v: _ONE_OF_SEVERAL for axes in own if axes[1:] for v in axes}
        return replace(self, lengths={**self.lengths, **guesses})

    def count(self, axes: Iterable[str]) -> int:
        return math.prod(self.lengths[v] for v in axes)

    def run(self, order: Axes, axes: Axes, box: Mapping[str, float]) -> float:
        """The points of `axes` in `box` that follow one another at the end of `order`."""
        found = 1.0
        for axis, own in zip(reversed(order), reversed(axes)):
            if axis != own:
                break
            found *= min(box.get(axis, math.inf), self.lengths[axis])
            if box.get(axis, math.inf) < self.lengths[axis]:
                break
        return found

    @property
    def has_uneven_terms(self) -> bool:
        """Whether no one stride leads through the terms of the left factor."""
        return len(self.summed) > 1 and self.run(self.left, self.summed, {}) < self.count(
            self.summed
        )

    @property
    def fetches_ahead(self) -> bool:
        """Whether a large left factor has each term in a line that the CPU cannot foresee."""
        is_large = self.count(self.left) * self.item > _LARGE
        return is_large and self.has_uneven_terms and self.left[-1] in self.rows

    def copy_kind(self, is_left: bool, tiles: Mapping[str, int], depth: int) -> str:
        """How a factor is copied, by the axis that lies innermost in it.

        `copy` and `along` take vectors, along the rows or columns and along the terms. `transpose`
        takes squares along the terms, and `turn` along another axis. `scalar` takes elements.
        """
        order, flat = (self.left, self.rows) if is_left else (self.right, self.columns)
        if not order or order[-1:] == flat[-1:]:
            return "copy" if order else "scalar"
        inner, enough = order[-1], square_side(self.item) / 2
        if (run := self.run(order, self.summed, {})) > 1:
            return "along" if is_left else "transpose" if run >= enough - 1 else "scalar"
        if inner in self.summed:
            has_all = self.open.isdisjoint(self.summed) and self.count(self.summed) <= depth
            return "turn" if has_all and self.lengths[inner] >= enough - 1 else "scalar"
        return "turn" if inner not in flat and tiles[inner] >= enough - 1 else "scalar"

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
    in_panels: bool = False
    """Whether it copies into panels, unlike the form `copied`."""
