"""Where things lie in the card's memory: the mapped space, matrices, and the caches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from presk.engine.tables import LANES, LINE, Block, CacheFormat, Tensor, TensorFormat, beats

TILE = 64
"""The columns of a tile."""
GROUP = 32
"""The columns that share a scale, and the activations that share one."""
MAX_HEAD_WIDTH = 256
TILE_LINES: dict[int, int] = {TensorFormat.F32: 64, TensorFormat.INT8: 17, TensorFormat.INT4: 9}


@dataclass(frozen=True)
class Config:
    """What the host's `configure` tells the engine."""

    channel_lines: tuple[int, ...]
    """A line at or past its channel's number is out of range."""
    knobs: int = 12
    space: int = 0
    base: int = 0
    granule_log2: int = 0
    ring_rows: int = 1

    def place(self, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The channel of each logical line, and its line there."""
        granules, within = np.divmod(lines - self.space, 1 << self.granule_log2)
        turns, channels = np.divmod(granules, len(self.channel_lines))
        return channels, self.base + (turns << self.granule_log2) + within


def tiles(columns: int) -> int:
    return -(-columns // TILE)


def group_lines(tensor: Tensor) -> int:
    """The lines of 16 rows."""
    return tiles(tensor.k) * TILE_LINES[tensor.format]


def tensor_lines(tensor: Tensor, channels: int) -> int:
    """The lines that it takes on the fullest channel."""
    return -(-beats(tensor.n) // channels) * group_lines(tensor)


def row_lines(block: Block) -> int:
    """The lines of one head's key at one position."""
    return -(-block.width * (2 if block.format == CacheFormat.F16 else 4) // LINE)


def block_lines(block: Block, ring_rows: int) -> int:
    return 2 * block.heads * ring_rows * row_lines(block)


def pack_floats(matrix: np.ndarray) -> np.ndarray:
    """An [N, K] matrix as bytes [row group, line, 64]."""
    padded = _padded(matrix, TILE, "<f4")
    columns = padded.reshape(-1, LANES, padded.shape[1]).transpose(0, 2, 1)
    return np.ascontiguousarray(columns).view(np.uint8)


def pack_codes(codes: np.ndarray, scales: np.ndarray, format: int) -> np.ndarray:
    """Signed codes [N, K] and their scales [N, ⌈K/32⌉], as bytes [row group, line, 64]."""
    padded = _padded(codes, TILE, "i1").view(np.uint8)
    groups, count = len(padded) // LANES, padded.shape[1] // TILE
    if format == TensorFormat.INT4:
        padded = (padded[:, 0::2] & 15) | (padded[:, 1::2] << 4)
    parts = [
        part.reshape(groups, LANES, count, -1).transpose(0, 2, 1, 3).reshape(groups, count, -1)
        for part in (_padded(scales, TILE // GROUP, "<f2").view(np.uint8), padded)
    ]
    return np.concatenate(parts, axis=2).reshape(groups, -1, LINE)


def unpack_codes(groups: np.ndarray, format: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes [row group, tile, row, block, 32] and scales [row group, tile, row, block]."""
    tiled = groups.reshape(len(groups), -1, TILE_LINES[format], LINE)
    shape = (*tiled.shape[:2], LANES, TILE // GROUP)
    codes = tiled[:, :, 1:].view(np.int8)
    if format == TensorFormat.INT4:
        codes = np.stack([(codes << 4) >> 4, codes >> 4], axis=-1)
    return codes.reshape(*shape, GROUP), tiled[:, :, 0].view("<f2").reshape(shape)


def deal(groups: np.ndarray, channels: int) -> list[np.ndarray]:
    """A packed matrix as each channel's lines."""
    return [groups[channel::channels].reshape(-1, LINE) for channel in range(channels)]


def _padded(matrix: np.ndarray, columns: int, dtype: str) -> np.ndarray:
    n, k = matrix.shape
    padded = np.zeros((beats(n) * LANES, -(-k // columns) * columns), dtype)
    padded[:n, :k] = matrix
    return padded
