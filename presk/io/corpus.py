"""From text to characters, token ids and samples."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from array import array
from collections.abc import Iterator, Sequence

import numpy as np

from presk.io.pskd import codes
from presk.io.pskd.samples import PIECE_BYTES, Batch
from presk.io.pskd.types import Leaf
from presk.io.text import BOM, lines_of, read_text
from presk.numerics.formats import Float
from presk.support.diagnostics import PreskError, error

_REAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_NATURAL = re.compile(r"\+?[0-9]{1,20}")


def read_vocabulary(path: str) -> list[str]:
    try:
        entries = json.loads(read_text(path))
    except (ValueError, RecursionError) as failure:
        raise error("E9004", f"{path} is not valid JSON: {failure}") from None
    if not isinstance(entries, list):
        raise error("E9004", f"{path} must hold a JSON array of characters")
    seen: dict[str, int] = {}
    for number, entry in enumerate(entries):
        if not isinstance(entry, str) or len(entry) != 1 or unicodedata.category(entry) == "Cs":
            shown = json.dumps(entry)[:40]
            raise error("E9004", f"{path}: entry {number}, {shown}, is not one character")
        if seen.setdefault(entry, number) != number:
            raise error("E9004", f"{path}: entries {seen[entry]} and {number} are the same")
    return entries


def encode_text(path: str, vocabulary: Sequence[str]) -> list[int]:
    """A byte-order mark and a CR are characters only if the vocabulary has them."""
    ids = {character: number for number, character in enumerate(vocabulary)}
    text = read_text(path, keep_bom=BOM in ids)
    if "\r" not in ids:
        text = "\n".join(lines_of(text))
    try:
        return [ids[character] for character in text]
    except KeyError as failure:
        (unknown,) = failure.args
        line = text.count("\n", 0, text.index(unknown)) + 1
        message = f"the character {unknown!r} (U+{ord(unknown):04X}) is not in the vocabulary"
        raise error("E9004", f"{path}:{line}: {message}") from None


def read_tokens(path: str, bound: int) -> np.ndarray:
    """The ids in a text, each below `bound`."""
    tokens = array("Q")
    for place, line in _lines(path):
        # A corpus is often one line of millions of ids.
        for piece in re.finditer(r"(?:\S+\s*){1,4096}", line):
            tokens.extend(_indices(piece[0].split(), bound, place))
    return np.frombuffer(tokens, np.uint64)


def count_windows(tokens: int, length: int, stride: int) -> int:
    return max(-(-(tokens - length) // stride), 0)


def windows(tokens: np.ndarray, length: int, stride: int) -> Iterator[Batch]:
    """Each window of `length` tokens, paired with the one that starts a token later."""
    if len(tokens) <= length:
        return
    rows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[:: min(stride, len(tokens))]
    step = max(PIECE_BYTES // (8 * length), 1)
    for start in range(0, len(rows), step):
        yield [rows[start : start + step, :-1], rows[start : start + step, 1:]]


def read_rows(path: str, leaves: Sequence[Leaf], stored_as: Float) -> tuple[int, Batch]:
    """The samples in a text of one sample a line, and their number."""
    columns = [array("d" if leaf.kind == "real" else "Q") for leaf in leaves]
    places, wanted = [], sum(leaf.size for leaf in leaves)
    for place, line in _lines(path):
        if len(words := line.split()) != wanted:
            hint = "values are separated by blanks" if re.search("[,;]", line) else None
            message = f"{place}: a sample has {wanted} values, and this line has {len(words)}"
            raise error("E9004", message + (f"; {hint}" if hint else ""))
        at = 0
        for leaf, column in zip(leaves, columns):
            some, at = words[at : at + leaf.size], at + leaf.size
            real = leaf.kind == "real"
            column.extend(_reals(some, place) if real else _indices(some, leaf.bound, place))
        places.append(place)
    batch = [np.asarray(c).reshape(len(places), leaf.size) for leaf, c in zip(leaves, columns)]
    for leaf, rows in zip(leaves, batch):
        if leaf.kind == "real" and (lost := codes.encode(rows, stored_as)[1]).any():
            row, at = np.argwhere(lost)[0]
            message = f"{places[row]}: {stored_as} cannot hold {rows[row, at]} exactly"
            raise error("E9004", f"{message}, and writing never rounds")
    return len(places), batch


def _lines(path: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(lines_of(read_text(path)), 1):
        # Files that were joined end to end have a mark in the middle.
        if (line := line.removeprefix(BOM).strip()) and not line.startswith("--"):
            yield f"{path}:{number}", line


def _reals(words: list[str], place: str) -> list[float]:
    values = []
    for word in words:
        if not _REAL.fullmatch(word := word.replace("−", "-")):
            raise _unreadable(word, "a real number", place)
        if math.isinf(value := float(word)):
            raise error("E9004", f"{place}: `{word[:40]}` is too large for binary64")
        values.append(value)
    return values


def _indices(words: list[str], bound: int, place: str) -> list[int]:
    digits = "".join(words)
    if not (digits.isascii() and digits.isdigit() and max(map(len, words)) <= 20):
        for word in words:
            if not _NATURAL.fullmatch(word):
                raise _unreadable(word, f"an index below {bound}", place)
    values = list(map(int, words))
    if values and max(values) >= bound:
        first = next(value for value in values if value >= bound)
        raise error("E9004", f"{place}: the index {first} is not below its bound, {bound}")
    return values


def _unreadable(word: str, wanted: str, place: str) -> PreskError:
    hint = "; separate values by blanks, and write a decimal point as `.`" * ("," in word)
    return error("E9004", f"{place}: `{word[:40]}` is not {wanted}{hint}")
