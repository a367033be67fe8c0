"""The text of an answer, as far as it can be shown after each token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from presk.io.tokenizer import Tokenizer


class ShownText:
    """Whole characters, up to the first stop text. What may be the start of one is held back."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: Sequence[str]) -> None:
        from presk.io.tokenizer import TextStream

        self._stream, self._stops, self._held = TextStream(tokenizer, prompt), stops, ""
        self.is_stopped = False

    def push(self, token: int) -> str:
        return self._pass_on(self._stream.push(token))

    def finish(self) -> str:
        return "" if self.is_stopped else self._pass_on(self._stream.finish()) + self._held

    def _pass_on(self, piece: str) -> str:
        text, self._held = self._held + piece, ""
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.is_stopped = True
            return text[: min(places)]
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start]
        return text
