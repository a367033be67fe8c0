"""The type of a sample, as a file's header spells it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from presk.support.diagnostics import PreskError, error

MAX_NESTING = 64
MAX_RANK = 32
MAX_ELEMENTS = 2**56

_TOKEN = re.compile(r"--[^\n]*|(\.\.\.|ℝ|\w+|\S)")


@dataclass(frozen=True)
class Leaf:
    """A tensor of `kind` `real`, `idx` (below `bound`) or `mask`."""

    kind: str
    shape: tuple[int, ...] = ()
    bound: int = 0
    names: tuple[str | None, ...] = field(default=(), compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def index_bytes(self) -> int:
        return next((n for n in (1, 2, 4) if self.bound <= 1 << 8 * n), 8)

    def __str__(self) -> str:
        names = self.names or (None,) * len(self.shape)
        axes = ", ".join(f"{name}: {n}" if name else str(n) for name, n in zip(names, self.shape))
        head = {"real": "ℝ", "mask": "bool", "idx": f"idx[{self.bound}]"}[self.kind]
        return f"{head}[{axes}]"


@dataclass(frozen=True)
class Params:
    """A module's tree. Only the program knows its leaves."""

    module: str

    def __str__(self) -> str:
        return f"params {self.module}"


SampleType = Leaf | Params | tuple["SampleType", ...]


def leaves_of(sample: SampleType) -> list[Leaf]:
    if isinstance(sample, Params):
        raise error("E9001", f"the leaves of `{sample}` are known only to its program")
    if isinstance(sample, Leaf):
        return [sample]
    return [leaf for item in sample for leaf in leaves_of(item)]


def nest(sample: SampleType, values: Iterator[Any]) -> Any:
    """One value per leaf, arranged in the tuples of `sample`."""
    if isinstance(sample, tuple):
        return tuple(nest(item, values) for item in sample)
    return next(values)


def format_type(sample: SampleType) -> str:
    return f"({', '.join(map(format_type, sample))})" if isinstance(sample, tuple) else str(sample)


def parse_type(text: str, place: str = "") -> SampleType:
    """Raises E9001, with `place` before the message, unless `text` is a sample type."""
    return _Parser(text, place).whole()


class _Parser:
    def __init__(self, text: str, place: str) -> None:
        self._text, self._place = text, place
        self._tokens = ["", "", *reversed([token for token in _TOKEN.findall(text) if token])]

    def whole(self) -> SampleType:
        sample = self._params() if self._take("params") else self._type(0)
        if self._tokens[-1]:
            raise self._unexpected("the end")
        return sample

    def _params(self) -> Params:
        if not self._tokens[-1].isidentifier():
            raise self._unexpected("a module's name")
        return Params(self._tokens.pop())

    def _type(self, depth: int) -> SampleType:
        if depth > MAX_NESTING:
            raise self._refusal(f"tuples nest deeper than the limit of {MAX_NESTING}")
        if self._take("("):
            return tuple(self._type(depth + 1) for _ in self._items(")"))
        if self._take("ℝ") or self._take("Real"):
            return self._leaf("real", 0)
        if self._take("bool"):
            if self._tokens[-1] != "[":
                raise self._unexpected("the axes of a mask")
            return self._leaf("mask", 2)
        if not self._take("idx"):
            raise self._unexpected("`ℝ`, `idx`, `bool` or a tuple")
        self._expect("[")
        if (bound := self._natural()) == 0:
            raise self._refusal("no index is below 0")
        self._expect("]")
        return self._leaf("idx", bound)

    def _leaf(self, kind: str, bound: int) -> Leaf:
        axes = [self._axis() for _ in self._items("]")] if self._take("[") else []
        if len(axes) > MAX_RANK:
            raise self._refusal(f"a tensor has more axes than the limit of {MAX_RANK}")
        if math.prod(length or 1 for _, length in axes) > MAX_ELEMENTS:
            raise self._refusal("a tensor has more elements than the limit of 2^56")
        return Leaf(kind, tuple(n for _, n in axes), bound, tuple(name for name, _ in axes))

    def _axis(self) -> tuple[str | None, int]:
        name = None
        if self._tokens[-2] == ":" and self._tokens[-1].isidentifier():
            name = self._tokens.pop()
            self._tokens.pop()
        return name, self._natural()

    def _natural(self) -> int:
        token = self._tokens[-1]
        if not (token.isascii() and token.isdigit()):
            raise self._unexpected("a size in digits")
        if len(token) > 20 or int(token) >= 2**64:
            raise self._refusal("a size does not fit 64 bits")
        return int(self._tokens.pop())

    def _items(self, closing: str) -> Iterator[None]:
        while not self._take(closing):
            yield
            if not self._take(",") and self._tokens[-1] != closing:
                raise self._unexpected(f"`,` or `{closing}`")

    def _take(self, token: str) -> bool:
        return self._tokens[-1] == token and bool(self._tokens.pop())

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise self._unexpected(f"`{token}`")

    def _unexpected(self, wanted: str) -> PreskError:
        found = f"`{self._tokens[-1][:40]}`" if self._tokens[-1] else "the end"
        return self._refusal(f"expected {wanted}, found {found}")

    def _refusal(self, reason: str) -> PreskError:
        text = self._text if len(self._text) <= 80 else self._text[:79] + "…"
        return error("E9001", f"{self._place}`{text}` is not a sample type: {reason}")
