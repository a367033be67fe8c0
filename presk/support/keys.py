"""Keys and the draws made from them. A key is 32 bytes; its stream is ChaCha20's."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

import numpy as np

from presk.support import fdlibm

KEY_BYTES = 32
MAX_SEED = 2**64 - 1

CHACHA_CONSTANTS = (0x61707865, 0x3320646E, 0x79622D32, 0x6B206574)
CHACHA_DOUBLE_ROUNDS = 10

_WORDS_PER_BLOCK = 8
_DRAWS_PER_PIECE = 1 << 15
"""Long runs of draws are made in pieces whose temporaries stay in the cache."""


def key(seed: int) -> bytes:
    return split(expand(seed), 0)


def expand(seed: int) -> bytes:
    """The 32 bytes that PCG32 makes of a 64-bit seed."""
    state, words = seed, []
    for _ in range(8):
        state = (state * 6364136223846793005 + 11634580027462260723) % 2**64
        word, turn = (((state >> 18) ^ state) >> 27) % 2**32, state >> 59
        words.append((word >> turn | word << (32 - turn)) % 2**32)
    return b"".join(word.to_bytes(4, "little") for word in words)


def split(key: bytes, part: int) -> bytes:
    """Piece number `part` of the key's stream."""
    return _words(key, 4 * part, 4).tobytes()


def child(key: bytes, number: int) -> bytes:
    head = int.from_bytes(key[:8], "little") ^ number
    return split(head.to_bytes(8, "little") + key[8:], 0)


def children(key: bytes, first: int, count: int) -> list[bytes]:
    """`child(key, n)` for `count` numbers from `first`, at about the cost of one."""
    heads = np.tile(np.frombuffer(key, "<u8"), (count, 1))
    heads[:, 0] ^= np.arange(first, first + count, dtype="<u8")
    return [block[:8].tobytes() for block in _blocks(heads.tobytes(), np.zeros(count, "<u8"))]


def first_uniforms(keys: Sequence[bytes]) -> np.ndarray:
    """The first draw of each key."""
    blocks = _blocks(b"".join(keys), np.zeros(len(keys), "<u8"))
    return (blocks.view("<u8")[:, 0] >> 11) * 2.0**-53


def uniforms(key: bytes, count: int, start: int = 0) -> np.ndarray:
    """`count` draws from [0, 1) as `float64`, after skipping `start` of them."""
    draws = np.empty(count)
    for at in range(0, count, _DRAWS_PER_PIECE):
        piece = draws[at : at + _DRAWS_PER_PIECE]
        np.multiply(_words(key, start + at, len(piece)) >> 11, 2.0**-53, out=piece)
    return draws


def normals(key: bytes, count: int) -> np.ndarray:
    """The first `count` standard normal draws, as `float64`."""
    draws = np.empty(count)
    done = used = 0
    while done < count:
        pairs = uniforms(key, 2 * min(count - done, _DRAWS_PER_PIECE // 2), used).reshape(-1, 2)
        # A first uniform of 0 is drawn again, which shifts every later pair by one.
        zeros = np.flatnonzero(pairs[:, 0] == 0)
        u, v = np.ascontiguousarray(pairs[: zeros[0] if len(zeros) else None].T)
        draws[done : done + len(u)] = np.sqrt(-2 * fdlibm.log(u)) * fdlibm.cos(math.tau * v)
        done += len(u)
        used += 2 * len(u) + bool(len(zeros))
    return draws


def shuffle(seed: int, epoch: int, count: int) -> Sequence[int]:
    """The order of `count` samples in an epoch, counted from 1."""
    order, key = array("I" if count < 2**32 else "Q", range(count)), split(expand(seed), epoch - 1)
    for at in range(0, count - 1, _DRAWS_PER_PIECE):
        words = _words(key, at, min(_DRAWS_PER_PIECE, count - 1 - at))
        for last, word in zip(range(count - 1 - at, 0, -1), words.tolist()):
            other = word % (last + 1)
            order[last], order[other] = order[other], order[last]
    return order


def _words(key: bytes, start: int, count: int) -> np.ndarray:
    """`count` little-endian 64-bit words of the stream, from word `start`."""
    first, skip = divmod(start, _WORDS_PER_BLOCK)
    last = first + -(-(skip + count) // _WORDS_PER_BLOCK)
    blocks = _blocks(key, np.arange(first, last, dtype="<u8"))
    return blocks.view("<u8").ravel()[skip : skip + count]


def _blocks(keys: bytes, counters: np.ndarray) -> np.ndarray:
    """One block per counter, under one key or under one key each."""
    count = len(counters)
    initial = np.zeros((16, count), "<u4")
    initial[:4] = np.array(CHACHA_CONSTANTS)[:, None]
    initial[4:12] = np.frombuffer(keys, "<u4").reshape(-1, 8).T
    initial[12:14] = counters.view("<u4").reshape(count, 2).T
    a, b, c, d = initial.reshape(4, 4, count).copy()
    for _ in range(CHACHA_DOUBLE_ROUNDS):
        # Turning the rows makes the diagonals columns, and turning them back undoes it.
        for left, right in (([1, 2, 3, 0], [3, 0, 1, 2]), ([3, 0, 1, 2], [1, 2, 3, 0])):
            _mix_columns(a, b, c, d)
            b, c, d = b[left], c[[2, 3, 0, 1]], d[right]
    return np.ascontiguousarray((np.concatenate((a, b, c, d)) + initial).T)


def _mix_columns(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> None:
    for total, term, mixed, turn in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
        total += term
        mixed ^= total
        wrapped = mixed >> (32 - turn)
        mixed <<= turn
        mixed |= wrapped
