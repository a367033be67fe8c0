"""The older files of a tokenizer, and lists of characters, as what a `tokenizer.json` holds.

That text is all that both interfaces of the `tokenizers` library, before and from 1.0, share.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from presk.io.hub import read_json, read_text
from presk.support.diagnostics import UsageError

Description = dict[str, Any]

BY_LINES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""Qwen's words, and with `{1,3}` Llama 3's. GPT-2's pattern is built into `ByteLevel`."""

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
"""The alphabet of a byte-level tokenizer."""

_PARTS = "truncation padding normalizer pre_tokenizer post_processor decoder"


def _described(model: Description, **parts: Any) -> Description:
    empty = dict.fromkeys(_PARTS.split())
    return {"version": "1.0", "added_tokens": [], **empty, **parts, "model": model}


def _split(pattern: str) -> Description:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _byte_level(adds_space: bool = False, splits: bool = True) -> Description:
    flags = {"add_prefix_space": adds_space, "trim_offsets": True, "use_regex": splits}
    return {"type": "ByteLevel", **flags}


def template(before: Mapping[str, int], after: Mapping[str, int]) -> Description:
    """A post-processor that puts these tokens around a text."""
    first, last = ([{"SpecialToken": {"id": t, "type_id": 0}} for t in x] for x in (before, after))
    one, other = ([*first, {"Sequence": {"id": name, "type_id": 0}}, *last] for name in "AB")
    tokens = {t: {"id": t, "ids": [n], "tokens": [t]} for t, n in {**before, **after}.items()}
    parts = {"single": one, "pair": one + other, "special_tokens": tokens}
    return {"type": "TemplateProcessing", **parts}


def of_characters(characters: Sequence[str]) -> Description:
    ids = {character: number for number, character in enumerate(characters)}
    model = {"type": "WordLevel", "vocab": ids, "unk_token": "<unk>"}
    return _described(model, pre_tokenizer=_split(r"[\s\S]"), decoder={"type": "Fuse"})


def of_bytes(normalizer: Description) -> Description:
    """A token for each byte of the normalised text."""
    model, letters = {"type": "BPE", "vocab": BYTE_OF, "merges": []}, _byte_level(splits=False)
    return _described(model, normalizer=normalizer, pre_tokenizer=letters)


def of_merges(words: Path, merges: Path, adds_space: bool, is_qwen: bool) -> Description:
    """Of `vocab.json` and `merges.txt`."""
    lines = [line.strip(" \t") for line in _lines(merges)]
    if not any(lines):
        raise UsageError(f"{merges} is empty")
    pairs = [line for line in lines if line and not line.startswith("#version")]
    if fault := next((pair for pair in pairs if pair.count(" ") != 1), None):
        raise UsageError(f"{merges} must hold two tokens on a line, not `{fault[:40]}`")
    model = {"type": "BPE", "vocab": read_json(words), "merges": pairs}
    parts = {"pre_tokenizer": _byte_level(adds_space), "decoder": _byte_level()}
    if is_qwen:
        steps = [_split(BY_LINES % ""), _byte_level(adds_space, splits=False)]
        parts["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        parts["normalizer"] = {"type": "NFC"}
    return _described(model, **parts)


def of_word_pieces(words: Path, settings: Mapping[str, Any], unknown: str) -> Description:
    """Of BERT's `vocab.txt`, with the `settings` of its `tokenizer_config.json`."""
    ids = {word: number for number, word in enumerate(_lines(words)) if word}
    model = {"type": "WordPiece", "vocab": ids, "unk_token": unknown}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
        "strip_accents": settings.get("strip_accents"),
        "lowercase": settings.get("do_lower_case", True),
    }
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    splitter = {"type": "BertPreTokenizer"}
    return _described(model, normalizer=normalizer, pre_tokenizer=splitter, decoder=decoder)


def _lines(path: Path) -> list[str]:
    """A token may be a character at which `splitlines` would cut."""
    return [line.rstrip() for line in read_text(path).split("\n")]
