"""An encoder's arguments from texts or arrays, and its entries as Python calls."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from presk.api.entry import Entry, Native
from presk.api.trees import argument_value
from presk.api.warning import warn
from presk.driver.build import Builder
from presk.driver.options import Options
from presk.models import Target
from presk.support.diagnostics import UsageError, error
from presk.support.seeded import Values
from presk.support.shapes import bind_shapes
from presk.support.signature import Signature, TensorSpec, TreeSpec

if TYPE_CHECKING:
    from presk.io.tokenizer import Tokenizer

Rows = list[list[int]]

_BATCH_TOKENS = 2048
"""Texts go in batches of about this many tokens, which changes no bit."""


class Encoder:
    """Each entry is compiled at its first use. May be used from several threads."""

    def __init__(
        self, target: Target, options: Options, threads: int | None, tokenizer: str | None
    ) -> None:
        assert target.encoder is not None and target.entry is not None
        self.name, self._model, self._forward = target.encoder.name, target.encoder, target.entry
        self._builder, self._options, self._threads = Builder(target.path), options, threads
        self._tokenizer_path = tokenizer
        self.context = int(self._model.architecture.constants["CONTEXT"])
        self._entries: dict[str, Entry] = {}
        self._lock = threading.Lock()
        first = self._described(self._forward)
        self._weights = target.weights(first.signature.formals[0])
        if tokenizer is not None:
            _ = self._tokenizer
        for warning in (*first.warnings, *self._weights.uncertified(options.realize)):
            warn(warning, UserWarning, 3)

    def states(self, ids: Any, mask: Any, types: Any) -> np.ndarray:
        return self._run(self._forward, ids, mask, types)

    def embed(self, texts: Any, mask: Any, types: Any, entry: str | None) -> np.ndarray:
        texts = _listed(texts)
        is_list = isinstance(texts, list | tuple) and all(isinstance(t, str) for t in texts)
        if not is_list and not isinstance(texts, str):
            return self._run(entry or self._pooling, texts, mask, types)
        if mask is not None or types is not None:
            raise UsageError("a mask and token types go with token ids, not with texts")
        if not is_list:
            return self.embed([texts], None, None, entry)[0]
        entry = entry or self._pooling
        return self.embed_rows(self.tokenize(texts), entry)

    def tokenize(self, texts: Sequence[str], cut: Callable[[str], None] | None = None) -> Rows:
        """`cut` is told if a text is too long; by default that is a warning."""
        return self._model.sentences.tokenize(texts, self._tokenizer, cut or _note)

    def embed_rows(self, rows: Rows, entry: str | None = None) -> np.ndarray:
        entry = entry or self._pooling
        if not rows:
            return self._run(entry, np.zeros((0, 1), np.int32), None, None)
        results = {}
        for numbers in _batches(rows):
            vectors = self._run(entry, *padded([rows[n] for n in numbers]), None)
            if vectors.ndim != 2:
                raise UsageError(f"`{entry}` does not give one vector for each text")
            results.update(zip(numbers, vectors))
        return np.stack([results[n] for n in range(len(rows))])

    @cached_property
    def _pooling(self) -> str:
        return self._model.sentences.entry(_note)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        from presk.io.tokenizer import Tokenizer

        path = self._tokenizer_path
        return self._model.require_tokenizer() if path is None else Tokenizer.from_file(path)

    def _described(self, name: str) -> Entry:
        entry = Native(self._builder, replace(self._options, entry=name), self._threads)
        _tensors(entry.signature)
        return entry

    def _run(self, name: str, ids: Any, mask: Any, types: Any) -> np.ndarray:
        with self._lock:
            if name not in self._entries:
                entry = self._described(name)
                entry.prepare(self._weights)
                self._entries[name] = entry
        entry = self._entries[name]
        values, dims = arguments(entry.signature, ids, mask, types)
        entry.admit(dims)
        outcome = entry.run(values, dims)
        if outcome.warning is not None:
            warn(outcome.warning, RuntimeWarning, 4)
        return outcome.values[0]


def _listed(texts: Any) -> Any:
    """Texts in an iterator or an array become a list."""
    if isinstance(texts, np.ndarray) and texts.dtype.kind in "UTO":
        return texts.tolist()
    return list(texts) if isinstance(texts, Iterator) else texts


def padded(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The ids and their mask. No result reads the ids behind the mask, so 0 will do."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = [token for row in rows for token in row]
    return ids, mask


def arguments(
    signature: Signature, ids: Any, mask: Any = None, types: Any = None
) -> tuple[Values, dict[str, int]]:
    """All arguments but the weights, and their dimensions. By default no token is padding."""
    specs = _tensors(signature)
    ids = argument_value(specs[0], ids)
    if ids.ndim == 2 and len(ids) and not ids.size:
        raise error("E7001", "a sentence needs at least one token")
    if types is not None and len(specs) < 3:
        raise UsageError(f"`{signature.entry}` takes no token types")
    mask = np.ones(ids.shape, bool) if mask is None else mask
    types = np.zeros(ids.shape, np.int32) if types is None else types
    values = {s.name: argument_value(s, given) for s, given in zip(specs, (ids, mask, types))}
    return values, bind_shapes([(s, values[s.name].shape) for s in specs], {}, "E7001")


def _tensors(signature: Signature) -> list[TensorSpec]:
    match [formal.spec for formal in signature.formals], signature.result:
        case [TreeSpec(), *rest], TensorSpec():
            tensors = [s for s in rest if isinstance(s, TensorSpec) and len(s.axes) == 2]
            kinds = [s.kind for s in tensors]
            if tensors == rest and kinds in (["idx", "mask"], ["idx", "mask", "idx"]):
                return tensors
    raise UsageError(
        f"`{signature.entry}` is no encoder: it must take parameters, token ids, their mask and"
        " perhaps their types, each [batch, seq], and return a tensor"
    )


def _batches(rows: Sequence[Sequence[int]]) -> Iterator[list[int]]:
    """The numbers of the rows, the longest first, so that little is padding."""
    order, start = sorted(range(len(rows)), key=lambda n: -len(rows[n])), 0
    while start < len(order):
        count = max(_BATCH_TOKENS // max(len(rows[order[start]]), 1), 1)
        yield order[start : start + count]
        start += count


def _note(text: str) -> None:
    warnings.warn(text, stacklevel=2)
