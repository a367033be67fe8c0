"""Text to token ids, and ids back to text as they arrive."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, count
from typing import Any

import tokenizers

from presk.io.hub import read_text
from presk.io.text import cut_between_words
from presk.io.vocabularies import BYTE_OF, of_bytes, of_characters
from presk.support.diagnostics import UsageError

MAX_TEXT_CHARACTERS = 1 << 20
"""Of a text that will be cut to a few hundred tokens."""

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8
_PIECE = 1 << 16
_FLAGS = ("single_word", "lstrip", "rstrip", "special")


@contextmanager
def _refusing(subject: str) -> Iterator[None]:
    """The library raises plain exceptions, and on some files a panic, which is not even one."""
    try:
        yield
    except BaseException as failure:
        if not isinstance(failure, Exception) and type(failure).__name__ != "PanicException":
            raise
        raise UsageError(f"{subject}: {failure}") from None


class Tokenizer:
    """Of the text of a `tokenizer.json`. `source` names its file, for messages."""

    def __init__(self, text: str, source: str, alphabet: frozenset[str] | None = None) -> None:
        self._text, self._source, self._alphabet = text, source, alphabet
        with _refusing(f"{source} is not a tokenizer.json"):
            inner: Any = tokenizers.Tokenizer.from_str(text)
            if hasattr(inner, "compile"):  # from 1.0
                inner.truncation = inner.padding = None
                inner = inner.compile()
            else:
                inner.no_truncation()
                inner.no_padding()
        self._inner = inner

    @staticmethod
    def from_file(path: str | os.PathLike[str]) -> Tokenizer:
        """Reads a `tokenizer.json`, or the characters that `presk data chars` lists."""
        text = read_text(path)
        if re.match(r'\s*\[\s*"', text):
            from presk.io.corpus import read_vocabulary

            characters = list(read_vocabulary(os.fspath(path)))
            text = json.dumps(of_characters(characters))
            return Tokenizer(text, os.fspath(path), frozenset(characters))
        return Tokenizer(text, os.fspath(path))

    def with_added(self, tokens: Sequence[Mapping[str, Any]]) -> Tokenizer:
        """With those that it does not yet find whole in a text. A new one takes the next id."""
        inner = self._inner
        added = getattr(inner, "added_tokens", None) or inner.get_added_tokens_decoder()
        known = {token.content for token in added.values()}
        if all(token["content"] in known for token in tokens):
            return self
        described, spare = self.description(), count(max(inner.get_vocab().values()) + 1)
        for token in tokens:
            if (content := token["content"]) not in known:
                known.add(content)
                number, flags = self.id_of(content), {f: bool(token.get(f)) for f in _FLAGS}
                flags["normalized"] = bool(token.get("normalized", not flags["special"]))
                entry = {"id": next(spare) if number is None else number, "content": content}
                described.setdefault("added_tokens", []).append(entry | flags)
        return Tokenizer(json.dumps(described), self._source)

    def encode(self, text: str, marked: bool = False) -> list[int]:
        """`marked`: the text has its special tokens already, as one from a chat template does."""
        return self._ids(text, "the prompt", special=not marked)

    def encode_piece(self, text: str, what: str) -> list[int]:
        """A part of the longer text `what`, so no special token is added."""
        return self._ids(text, what, special=False)

    def encode_long(self, text: str, what: str) -> Iterator[list[int]]:
        """Piece by piece: the library takes over a hundred bytes for each character."""
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        return (self.encode_piece(piece, what) for piece in cut_between_words(pieces))

    def is_far_over(self, text: str, tokens: int) -> bool:
        """Whether a long text has over twice so many tokens. Only its start is read for that."""
        counts = accumulate(map(len, self.encode_long(text, "the prompt")))
        return len(text) > _PIECE and any(count > 2 * tokens for count in counts)

    def encode_within(self, text: str, limit: int, side: str) -> tuple[list[int], int]:
        """The ids, cut on `side` to `limit` with the special tokens kept; and their whole count."""
        if len(text) > MAX_TEXT_CHARACTERS:
            raise UsageError(f"a text is over the limit of {MAX_TEXT_CHARACTERS} characters")
        ids, (before, after) = self._ids(text, "a text", special=False), self.around
        room = min(max(limit - len(before) - len(after), 0), len(ids))
        kept = ids[:room] if side == "right" else ids[len(ids) - room :]
        return [*before, *kept, *after], len(before) + len(ids) + len(after)

    @cached_property
    def around(self) -> tuple[list[int], list[int]]:
        """The special tokens that it puts before and after a text."""
        if not (special := self.encode("")):
            return [], []
        whole, inner = self.encode("a"), self.encode("a", marked=True)
        cuts = ((special[:n], special[n:]) for n in range(len(special), -1, -1))
        return next((cut for cut in cuts if [*cut[0], *inner, *cut[1]] == whole), (special, []))

    def _ids(self, text: str, what: str, special: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeError:
            raise UsageError(f"{what} is not valid UTF-8") from None
        if self._alphabet is not None and (unknown := set(text) - self._alphabet):
            raise UsageError(f"{what} has {min(unknown)!r}, which is not in the vocabulary")
        with _refusing(f"the tokenizer cannot encode {what}"):
            return self._inner.encode(text, add_special_tokens=special).ids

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
        return bytes(BYTE_OF.get(character, ord("?")) for character in name)

    def description(self) -> dict[str, Any]:
        """What its `tokenizer.json` holds."""
        return json.loads(self._text)

    def id_of(self, token: str) -> int | None:
        return self._inner.token_to_id(token)


def normalized(text: str, normalizer: Mapping[str, Any]) -> str:
    """As the library has it, whose Unicode need not be Python's."""
    described = json.dumps(of_bytes(dict(normalizer)))
    older: Any = tokenizers.Tokenizer.from_str(described).normalizer
    if hasattr(older, "normalize_str"):  # several times faster, but gone in 1.0
        return older.normalize_str(text)
    return bytes(Tokenizer(described, "a normalizer").encode(text)).decode()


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
