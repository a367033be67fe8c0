"""What the C tokenizer knows of Unicode.

It is asked of the `tokenizers` library and not of `unicodedata`. Their versions of Unicode differ,
and the ids must be the library's.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

import numpy as np

from presk.io.tokenizer import normalized

_CLASSES = {1: r"\p{L}", 2: r"\p{N}", 3: r"\s"}
_END_OF_LETTERS = 0x40000
"""The planes from here on hold only tags, selectors and private characters."""
_FIRST_ACCENTED = 0xC0
_END_OF_MARKS = 0x20000
_LOWEST_MARK, _HIGHEST_MARK = "\u0334", "\u0345"
_LONGEST_DECOMPOSITION = 4


def _characters(first: int, end: int) -> str:
    return "".join(map(chr, (*range(first, 0xD800), *range(0xE000, end))))


def _each(form: str, texts: Sequence[str]) -> list[str]:
    return normalized("\n".join(texts), {"type": form}).split("\n")


def _runs(values: np.ndarray) -> np.ndarray:
    """Rows of a first code and a value."""
    starts = np.flatnonzero(np.diff(values, prepend=-1))
    return np.stack([starts, values[starts]], 1)


@cache
def class_runs() -> np.ndarray:
    """Letters, numbers and blanks."""
    every, classes = _characters(0, _END_OF_LETTERS), np.zeros(_END_OF_LETTERS + 1, np.int32)
    for number, pattern in _CLASSES.items():
        others = {"type": "Replace", "pattern": {"Regex": f"[^{pattern}]+"}, "content": ""}
        classes[list(map(ord, normalized(every, others)))] = number
    return _runs(classes)


@cache
def nfc_tables() -> tuple[np.ndarray, list[list[int]], list[list[int]]]:
    """The ranks of marks; each character with its parts; and each pair with what it composes."""
    every = _characters(_FIRST_ACCENTED, _END_OF_LETTERS)
    parts = {c: text for c, text in zip(every, _each("NFD", every)) if c != text}
    rows = [[*map(ord, c + text.ljust(_LONGEST_DECOMPOSITION, "\0"))] for c, text in parts.items()]
    assert all(len(row) == 1 + _LONGEST_DECOMPOSITION for row in rows)
    composed = [c for c, same in zip(parts, _each("NFC", list(parts))) if c == same]
    firsts = _each("NFC", [parts[c][:-1] for c in composed])
    pairs = sorted([ord(first), ord(parts[c][-1]), ord(c)] for first, c in zip(firsts, composed))
    plain = [c for c in _characters(_FIRST_ACCENTED, _END_OF_MARKS) if c not in parts]
    return _runs(_ranks(plain)), rows, pairs


def _ranks(characters: Sequence[str]) -> np.ndarray:
    """Numbers that order as the combining classes do. A starter has 0, and lets no mark pass."""
    probes = [_HIGHEST_MARK + c + _LOWEST_MARK for c in characters]
    marks = (probe[1] for probe, text in zip(probes, _each("NFD", probes)) if probe != text)
    (ordered,) = _each("NFD", ["".join(marks)])
    swapped = [second + first for first, second in pairwise(ordered)]
    rises = (pair != text for pair, text in zip(swapped, _each("NFD", swapped)))
    ranks = np.zeros(_END_OF_MARKS + 1, np.int32)
    ranks[list(map(ord, ordered))] = list(accumulate(rises, initial=1))
    return ranks
