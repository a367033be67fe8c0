"""Transposes a square of vectors in registers."""

from __future__ import annotations

from collections.abc import Sequence

from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.emitter import Emitter


def transposed(emit: Emitter, vectors: Sequence[Number]) -> list[Number]:
    """Each round swaps the off-diagonal blocks of one size."""
    side = len(vectors)
    rows = [emit.spread(vector, side) for vector in vectors]
    # No one instruction swaps single floats, but one interleaves them. That trades two rows.
    interleaves = side >= 4 and rows[0].format == "f32"
    for size in (1 << n for n in range(side.bit_length() - 1)):
        upper = [n - size + side if n & size else n for n in range(side)]
        lower = [n + side if n & size else n + size for n in range(side)]
        if interleaves and size == 1:
            upper = [(n & ~3) + (n & 3) // 2 + side * (n & 1) for n in range(side)]
            lower = [n + 2 for n in upper]
        rows = [
            emit.shuffle(lower if n & size else upper, rows[n & ~size], rows[n | size])
            for n in range(side)
        ]
    return [rows[n ^ 3 if n & 3 in (1, 2) else n] for n in range(side)] if interleaves else rows
