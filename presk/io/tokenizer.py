"""Text to token ids, and ids back to text as they arrive."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import tokenizers

from presk.io.hub import MAX_JSON_BYTES
from presk.support.diagnostics import UsageError

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8


class Tokenizer:
    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner

    @staticmethod
    def from_file(path: str | os.PathLike[str]) -> Tokenizer:
        """Reads a `tokenizer.json`."""
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_JSON_BYTES + 1)
        except OSError as failure:
            raise UsageError(f"cannot read {os.fspath(path)}: {failure.strerror}") from None
        if len(data) > MAX_JSON_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
        try:
            return Tokenizer(tokenizers.Tokenizer.from_str(data.decode("utf-8-sig")))
        except Exception as failure:
            raise UsageError(f"{os.fspath(path)} is not a tokenizer.json: {failure}") from None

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

    def encode(self, text: str, marked: bool = False) -> list[int]:
        """`marked`: the text has its special tokens already, as one from a chat template does."""
        try:
            text.encode()
        except UnicodeError:
            raise UsageError("the prompt is not valid UTF-8") from None
        try:
            return self._inner.encode(text, add_special_tokens=not marked).ids
        except Exception as failure:
            raise UsageError(f"the tokenizer cannot encode the prompt: {failure}") from None

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def id_of(self, token: str) -> int | None:
        return self._inner.token_to_id(token)


class TextStream:
    """Decodes tokens one at a time. A character whose bytes span tokens waits for its last byte.

    A token's text may depend on the one before (a blank, say), so each is decoded after some
    tokens whose text is known.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._before, self._waiting = list(prompt[-_CONTEXT_TOKENS:]), list[int]()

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
