"""A byte-level BPE tokenizer as the tables that `presk_tokenizer.c` reads."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from presk.io.tokenizer import Tokenizer

_BY_LINES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NUMBER_RUNS = {_BY_LINES % "{1,3}": 3, _BY_LINES % "": 1}
"""Llama 3's pattern and Qwen's. GPT-2's is the one that `ByteLevel` has built in."""
_CLASSES = {1: r"\p{L}", 2: r"\p{N}", 3: r"\s"}
_MAY_CHANGE = 8
_END_OF_LETTERS = 0x40000
"""The planes from here on hold only tags, selectors and private characters."""
_TABLE_WORDS = 32


class UnsupportedError(Exception):
    """The tokenizer does something that the C program does not."""


def tokenizer_tables(tokenizer: Tokenizer) -> np.ndarray:
    """Words of 32 bits: each table's place and length, and then the tables."""
    described = tokenizer.description()
    model, added = described["model"], described["added_tokens"]
    _check(described)
    settings, alphabet = _settings(described["pre_tokenizer"]), _alphabet()
    vocabulary: dict[str, int] = model["vocab"]
    spelled = {number: _bytes(word, alphabet) for word, number in vocabulary.items()}
    words = sorted(spelled, key=spelled.__getitem__) if model.get("ignore_merges") else []
    spelled |= {each["id"]: each["content"].encode() for each in added}
    pieces = [spelled.get(number, b"") for number in range(max(spelled, default=-1) + 1)]
    text, unknown = b"".join(pieces), vocabulary.get(model.get("unk_token"), -1)
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
    merges = {
        (vocabulary[a], vocabulary[b]): (rank, vocabulary[a + b])
        for rank, (a, b) in enumerate(pairs)
    }
    tables: list[Any] = [
        settings,
        np.cumsum([0, *map(len, pieces)]),
        np.frombuffer(text + bytes(-len(text) % 4), "<i4"),
        [vocabulary.get(letter, unknown) for letter in alphabet],
        sorted((*pair, *merge) for pair, merge in merges.items()),
        _class_runs(described["normalizer"] is not None),
        [each["id"] for each in added],
        words,
        *_around(tokenizer),
    ]
    arrays = [np.asarray(table, "<i4").reshape(-1) for table in tables]
    lengths = np.array(list(map(len, arrays)))
    places = np.stack([_TABLE_WORDS + lengths.cumsum() - lengths, lengths], 1).reshape(-1)
    return np.concatenate([np.pad(places, (0, _TABLE_WORDS - len(places))), *arrays]).astype("<i4")


def _check(described: dict[str, Any]) -> None:
    model, decoder = described["model"], (described["decoder"] or {}).get("type")
    if model["type"] != "BPE" or decoder != "ByteLevel":
        raise UnsupportedError("the tokenizer is not byte-level BPE")
    fields = "dropout continuing_subword_prefix end_of_word_suffix fuse_unk byte_fallback"
    found = [name for name in fields.split() if model.get(name)]
    for name in ("lstrip", "rstrip", "single_word"):
        found += [name] * any(token[name] for token in described["added_tokens"])
    if (described["normalizer"] or {"type": "NFC"})["type"] != "NFC":
        found.append(described["normalizer"]["type"])
    if found:
        raise UnsupportedError(f"the C tokenizer does not implement `{found[0]}`")


def _settings(first: dict[str, Any] | None) -> list[int]:
    """How digits are split, whether a blank is added, the pattern, and its longest number."""
    match (first or {}).get("pretokenizers", [first]):
        case [{"type": "ByteLevel"} as last]:
            return [0, last["add_prefix_space"], last["use_regex"], 0]
        case [{"type": "Digits"} as digits, {"type": "ByteLevel"} as last]:
            return [1 + digits["individual_digits"], last["add_prefix_space"], last["use_regex"], 0]
        case [
            {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ] if pattern in _NUMBER_RUNS:
            return [0, 0, 2, _NUMBER_RUNS[pattern]]
    raise UnsupportedError("the C tokenizer does not split words as this `pre_tokenizer` does")


def _alphabet() -> dict[str, int]:
    """The letter of each byte, in order: itself if it is visible, else the next from U+0100."""
    is_visible = [chr(byte).isprintable() and byte != 32 for byte in range(256)]
    spare = iter(range(256, 512))
    return {chr(byte if is_visible[byte] else next(spare)): byte for byte in range(256)}


def _bytes(word: str, alphabet: dict[str, int]) -> bytes:
    try:
        return bytes(map(alphabet.__getitem__, word))
    except KeyError:
        return word.encode()


def _class_runs(normalizes: bool) -> np.ndarray:
    """Asks the tokenizer's own regular expressions, whose Unicode may be newer than Python's."""
    codes = [*range(0xD800), *range(0xE000, _END_OF_LETTERS)]
    every, classes = "".join(map(chr, codes)), np.zeros(_END_OF_LETTERS + 1, np.int32)
    for number, pattern in _CLASSES.items():
        others = tokenizers.normalizers.Replace(tokenizers.Regex(f"[^{pattern}]+"), "")
        classes[list(map(ord, others.normalize_str(every)))] = number
    if normalizes:
        classes[_changed_by_nfc(every)] = _MAY_CHANGE
    starts = np.flatnonzero(np.diff(classes, prepend=-1))
    return np.stack([starts, classes[starts]], 1)


def _changed_by_nfc(characters: Sequence[str]) -> list[int]:
    """Those that NFC replaces, reorders, or joins to the character before."""
    changed = set[str]()
    for character in characters:
        if unicodedata.combining(character) or not unicodedata.is_normalized("NFC", character):
            changed.add(character)
        else:
            changed.update(unicodedata.normalize("NFD", character)[1:])
    return list(map(ord, changed))


def _around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that it puts before and after a text."""
    inner, whole = tokenizer.encode("a", marked=True), tokenizer.encode("a")
    start = next(n for n in range(len(whole) + 1) if whole[n : n + len(inner)] == inner)
    return whole[:start], whole[start + len(inner) :]
