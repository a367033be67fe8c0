"""A byte-level BPE tokenizer as the tables that `presk_tokenizer.c` reads."""

from __future__ import annotations

from typing import Any

import numpy as np

from presk.export.c.unicode import class_runs, nfc_tables
from presk.io.tokenizer import Tokenizer, normalized
from presk.io.vocabularies import BY_LINES, BYTE_OF

_NUMBER_RUNS = {BY_LINES % "{1,3}": 3, BY_LINES % "": 1}
_TABLE_WORDS = 32


class UnsupportedError(Exception):
    """The tokenizer does something that the C program does not."""


def tokenizer_tables(tokenizer: Tokenizer) -> np.ndarray:
    """Words of 32 bits: each table's place and length, and then the tables."""
    described = tokenizer.description()
    _check(described)
    model, settings = described["model"], _settings(described.get("pre_tokenizer"))
    added = {tokenizer.id_of(t["content"]) or 0: t for t in described.get("added_tokens", [])}
    vocabulary: dict[str, int] = model["vocab"]
    spelled = {number: _bytes(word) for word, number in vocabulary.items()}
    words = sorted(spelled, key=spelled.__getitem__) if model.get("ignore_merges") else []
    spelled |= {number: token["content"].encode() for number, token in added.items()}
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
        [vocabulary.get(letter, unknown) for letter in sorted(BYTE_OF, key=BYTE_OF.__getitem__)],
        sorted((*pair, *merge) for pair, merge in merges.items()),
        class_runs(),
        *([n for n, token in added.items() if token["normalized"] == late] for late in (0, 1)),
        words,
        *tokenizer.around,
        *(nfc_tables() if described.get("normalizer") else ()),
    ]
    arrays = [np.asarray(table, "<i4").reshape(-1) for table in tables]
    lengths = np.array(list(map(len, arrays)))
    places = np.stack([_TABLE_WORDS + lengths.cumsum() - lengths, lengths], 1).reshape(-1)
    return np.concatenate([np.pad(places, (0, _TABLE_WORDS - len(places))), *arrays]).astype("<i4")


def _check(described: dict[str, Any]) -> None:
    model, decoder = described["model"], (described.get("decoder") or {}).get("type")
    if "merges" not in model or decoder != "ByteLevel":
        raise UnsupportedError("the tokenizer is not byte-level BPE")
    if (version := described.get("version", "1.0")) != "1.0":
        raise UnsupportedError(f"the C tokenizer does not read version {version} of tokenizer.json")
    fields = "dropout continuing_subword_prefix end_of_word_suffix fuse_unk byte_fallback"
    found, added = (
        [name for name in fields.split() if model.get(name)],
        described.get("added_tokens", []),
    )
    for name in ("lstrip", "rstrip", "single_word"):
        found += [name] * any(token[name] for token in added)
    if normalizer := described.get("normalizer"):
        found += [normalizer["type"]] * (normalizer["type"] != "NFC")
        texts = "\n".join(token["content"] for token in added if token["normalized"])
        found += ["normalized"] * (normalized(texts, normalizer) != texts)
    if found:
        raise UnsupportedError(f"the C tokenizer does not implement `{found[0]}`")


def _settings(first: dict[str, Any] | None) -> list[int]:
    """How digits are split, whether a blank is added, the pattern, and its longest number."""
    match (first or {}).get("pretokenizers", [first]):
        case [{"type": "ByteLevel"} as last]:
            return [0, last["add_prefix_space"], last.get("use_regex", 1), 0]
        case [{"type": "Digits", "individual_digits": each}, {"type": "ByteLevel"} as last]:
            return [1 + each, last["add_prefix_space"], last.get("use_regex", 1), 0]
        case [
            {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ] if pattern in _NUMBER_RUNS:
            return [0, 0, 2, _NUMBER_RUNS[pattern]]
    raise UnsupportedError("the C tokenizer does not split words as this `pre_tokenizer` does")


def _bytes(word: str) -> bytes:
    try:
        return bytes(map(BYTE_OF.__getitem__, word))
    except KeyError:
        return word.encode()
