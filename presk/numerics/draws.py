"""A key's stream as a machine recipe: ChaCha20, with the bits of `presk.support.keys`."""

from __future__ import annotations

from collections.abc import Sequence

from presk.numerics.machine import Number
from presk.support.keys import CHACHA_CONSTANTS, CHACHA_DOUBLE_ROUNDS

BLOCK_DRAWS = 8

_COLUMNS = ((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15))
_DIAGONALS = ((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14))


def block(key: Sequence[Number], counter: Number) -> list[Number]:
    """The 16 `i32` words of block `counter` (an `i64`) of the stream of `key` (8 `i32` words)."""
    constants = [key[0].like(word) for word in CHACHA_CONSTANTS]
    zero = key[0].like(0)
    initial = [*constants, *key, _low_word(counter), _low_word(counter >> 32), zero, zero]
    state = zero.machine.repeat(CHACHA_DOUBLE_ROUNDS, _double_round, initial)
    return [word + start for word, start in zip(state, initial)]


def _double_round(*words: Number) -> list[Number]:
    state = list(words)
    for a, b, c, d in _COLUMNS + _DIAGONALS:
        for total, term, mixed, turn in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            state[total] += state[term]
            word = state[mixed] ^ state[total]
            state[mixed] = word << turn | word >> (32 - turn)
    return state


def uniform(key: Sequence[Number], index: Number) -> Number:
    """Draw number `index` (an `i64`) of the key's stream, as an `f64` in [0, 1)."""
    words = block(key, index >> 3)
    place = _low_word(index)
    for bit in (4, 2, 1):
        first_half = (place & bit).equals(0)
        words = [first_half.select(a, b) for a, b in zip(words[: 2 * bit], words[2 * bit :])]
    low, high = words
    # The top 53 bits, in two parts that are each a non-negative i32. The sum is exact.
    upper, lower = high >> 1, (high & 1) << 21 | low >> 11
    return upper.convert("f64").fma(2.0**-31, lower.convert("f64") * 2.0**-53)


def are_below(key: Sequence[Number], counter: Number, limit: Number) -> list[Number]:
    """For each draw of a block, whether it is below `limit`, a multiple of 2⁻⁵³ in (0, 1]."""
    is_sound = (limit > 0) & (limit <= 1)
    most = (is_sound.select(limit, 1) * 2.0**53).convert("i64") - 1
    # With its top bit turned, a word compares as if it had no sign.
    top, upper, lower = 1 << 31, _low_word(most >> 21), _low_word(most & (1 << 21) - 1)
    words = block(key, counter)
    return [
        ((high ^ top) < (upper ^ top)) | (high.equals(upper) & (low >> 11 <= lower))
        for low, high in zip(words[::2], words[1::2])
    ]


def _low_word(number: Number) -> Number:
    """`convert` keeps values, so the word is given its sign first."""
    return (number << 32).apply("sar", 32).convert("i32")
