"""Transposes a square of vectors in registers."""

from __future__ import annotations

from collections.abc import Sequence

from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.emitter import Emitter


def transposed(emit: Emitter, vectors: Sequence[Number]) -> list[Number]:
    """Each round swaps the off-diagonal blocks of one size."""
    side = size = len(vectors)
    rows = [emit.spread(vector, side) for vector in vectors]
    while size := size // 2:
        upper = [n - size + side if n & size else n for n in range(side)]
        lower = [n + side if n & size else n + size for n in range(side)]
        rows = [
            emit.shuffle(lower if n & size else upper, rows[n & ~size], rows[n | size])
            for n in range(side)
        ]
    return rows
