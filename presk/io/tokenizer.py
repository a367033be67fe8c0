"""Text to token ids, and ids back to text as they arrive."""

from __future__ import annotations

import codecs
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from presk.io.hub import MAX_JSON_BYTES
from presk.support.diagnostics import UsageError

MAX_TEXT_CHARACTERS = 1 << 20
"""Of a text that will be cut to a few hundred tokens."""

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
"""The alphabet of a byte-level tokenizer."""


class Tokenizer:
    def __init__(self, inner: tokenizers.Tokenizer, alphabet: frozenset[str] | None = None) -> None:
        inner.no_truncation()
        inner.no_padding()
        self._inner, self._alphabet = inner, alphabet

    @staticmethod
    def from_file(path: str | os.PathLike[str]) -> Tokenizer:
        """Reads a `tokenizer.json`, or the characters that `presk data chars` lists."""
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_JSON_BYTES + 1)
        except OSError as failure:
            raise UsageError(f"cannot read {os.fspath(path)}: {failure.strerror}") from None
        if len(data) > MAX_JSON_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
        if re.match(rb'\s*\[\s*"', data.removeprefix(codecs.BOM_UTF8)):
            return Tokenizer._from_characters(os.fspath(path))
        try:
            return Tokenizer(tokenizers.Tokenizer.from_str(data.decode("utf-8-sig")))
        except Exception as failure:
            raise UsageError(f"{os.fspath(path)} is not a tokenizer.json: {failure}") from None

    @staticmethod
    def _from_characters(path: str) -> Tokenizer:
        from presk.io.corpus import read_vocabulary

        ids = {character: number for number, character in enumerate(read_vocabulary(path))}
        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Split(
            tokenizers.Regex(r"[\s\S]"), "isolated"
        )
        inner.decoder = tokenizers.decoders.Fuse()
        return Tokenizer(inner, frozenset(ids))

    @staticmethod
    def from_merges(vocabulary: Path, merges: Path, special: Sequence[str]) -> Tokenizer:
        """Reads the older form of a byte-level tokenizer: `vocab.json` and `merges.txt`."""
        try:
            model = tokenizers.models.BPE.from_file(str(vocabulary), str(merges))
        except Exception as failure:
            raise UsageError(f"{vocabulary} and {merges} are no tokenizer: {failure}") from None
        inner = tokenizers.Tokenizer(model)
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens(list(special))
        return Tokenizer(inner)

    @staticmethod
    def from_word_pieces(vocabulary: Path, settings: Mapping[str, Any]) -> Tokenizer:
        """Reads the older form of BERT's tokenizer: `vocab.txt` and `tokenizer_config.json`."""
        from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

        try:
            pieces = BertWordPieceTokenizer(
                str(vocabulary),
                lowercase=settings.get("do_lower_case", True),
                strip_accents=settings.get("strip_accents"),
                handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            )
            return Tokenizer(tokenizers.Tokenizer.from_str(pieces.to_str()))
        except Exception as failure:
            raise UsageError(f"{vocabulary} is no tokenizer: {failure}") from None

    def encode(self, text: str, marked: bool = False) -> list[int]:
        """`marked`: the text has its special tokens already, as one from a chat template does."""
        return self._encoding(text, "the prompt", special=not marked).ids

    def encode_piece(self, text: str, what: str) -> list[int]:
        """A part of the longer text `what`, so no special token is added."""
        return self._encoding(text, what, special=False).ids

    def encode_within(self, text: str, limit: int, side: str) -> tuple[list[int], int]:
        """The ids, cut on `side` to `limit` with the special tokens kept; and their whole count."""
        if len(text) > MAX_TEXT_CHARACTERS:
            raise UsageError(f"a text is over the limit of {MAX_TEXT_CHARACTERS} characters")
        encoding = self._encoding(text, "a text", special=False)
        special = self._inner.num_special_tokens_to_add(False)
        length = len(encoding) + special
        encoding.truncate(max(limit - special, 0), direction=side)
        return self._inner.post_process(encoding).ids, length

    def _encoding(self, text: str, what: str, special: bool) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeError:
            raise UsageError(f"{what} is not valid UTF-8") from None
        if self._alphabet is not None and (unknown := set(text) - self._alphabet):
            raise UsageError(f"{what} has {min(unknown)!r}, which is not in the vocabulary")
        try:
            return self._inner.encode(text, add_special_tokens=special)
        except Exception as failure:
            raise UsageError(f"the tokenizer cannot encode {what}: {failure}") from None

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def bytes_of(self, token: int) -> bytes:
        """Of one token, which may be a part of a character."""
        name = self._inner.id_to_token(token) or ""
        if _UNFINISHED not in (text := self.decode([token])) or _UNFINISHED in name:
            # Some decoders drop the blank that starts a text.
            return (self.decode([token, token]).removeprefix(text) or text).encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        return bytes(_BYTE_OF.get(character, ord("?")) for character in name)

    def description(self) -> dict[str, Any]:
        """What its `tokenizer.json` holds, with every default written out."""
        return json.loads(self._inner.to_str())


class TextStream:
    """Decodes tokens one at a time. A character whose bytes span tokens waits for its last byte.

    A token's text may depend on the one before (a blank, say), so each is decoded after some
    tokens whose text is known.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._before, self._waiting = list(prompt[-_CONTEXT_TOKENS:]), list[int]()
        # Some decoders spoil a whole run of byte tokens if it starts within a character.
        while self._before and self._decode(self._before).startswith(_UNFINISHED):
            del self._before[0]

    def push(self, token: int) -> str:
        """The text that `token` completes."""
        self._waiting.append(token)
        text = self._pending()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._before, self._waiting = self._waiting, []
        return text

    def finish(self) -> str:
        """What is left, with U+FFFD for a character that was cut."""
        text, self._waiting = self._pending(), []
        return text

    def _pending(self) -> str:
        known, text = self._decode(self._before), self._decode(self._before + self._waiting)
        return text[len(known) :] if text.startswith(known) else self._decode(self._waiting)
