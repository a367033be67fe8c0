"""Asks for packed panels before a register tile needs them, a share with each of its rounds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from presk.analysis.blocking import LINE
from presk.analysis.nests import Product
from presk.dialects.core.index_form import Read
from presk.numerics.layouts import STORAGE_BYTES
from presk.passes.realize_to_kernel.integers import NOUGHT, Int
from presk.passes.realize_to_kernel.points import Point

_PAGE = 4096
_AHEAD = 1024
"""Bytes along a long panel of state."""

Round = Callable[[Int], None]
"""Adds to each round of the unrolled loop, given its number."""


class PanelFetches:
    """`corner` is at a task's first column. A round takes `unroll` terms."""

    def __init__(self, corner: Point, product: Product, right: Read, unroll: int) -> None:
        self._corner, self._product, self._right, self._unroll = corner, product, right, unroll
        self._place = place = corner.around.place(right.source)
        self._round_bytes = unroll * place.layout.panel * STORAGE_BYTES[place.format]
        self.panel_bytes = place.strides[place.layout.blocked]

    def _start(self, panel: Int) -> Int:
        lanes, corner = self._product.lanes, self._corner
        column = corner.at[lanes] + panel * self._place.layout.panel
        at = corner.moved({**dict.fromkeys(self._product.reduction.over, NOUGHT), lanes: column})
        return self._place.offset([each.first for each in at.coordinates(self._right.indices)])

    def next_band(self, following: Int, tile: Int, blocks: Int, band: Int) -> Round:
        """While blocks of rows reuse a band, memory is idle: it fetches from panel `following`."""
        emit, first, summed = self._place.emit, self._start(following), self._product.reduction.over
        rounds = emit.quotient(Int.product(map(emit.dim, summed.values())), self._unroll)
        # Two fetches a round cover all of a narrow panel even under one block, as in a small batch.
        streams = 2 if self._round_bytes == 2 * LINE else 1
        share = self._round_bytes // streams
        stride = emit.least(emit.quotient(blocks + (share - 1), blocks), LINE)
        apart = rounds * share * band

        def fetch(number: Int) -> None:
            for stream in range(streams):
                self._place.prefetch(first + apart * stream + (tile * rounds + number) * stride)

        return fetch

    def beyond(self, panels: Sequence[Int]) -> Round | None:
        """What a broad tile reads later. The CPU itself sees long panels of weights coming."""
        size, share = self.panel_bytes.constant, self._round_bytes
        if size and size <= _PAGE:  # so short that all those of the tile after next are one stream
            starts, share = [self._start(panels[0] + 2 * len(panels))], share * len(panels)
        elif self._product.runs and size is None:
            starts = [self._start(panel) + _AHEAD for panel in panels]
        else:
            return None

        def fetch(number: Int) -> None:
            for start, line in itertools.product(starts, range(0, share, LINE)):
                self._place.prefetch(start + number * share + line)

        return fetch
