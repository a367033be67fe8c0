"""The samples of a run, read when they are needed, and the order in which it takes them."""

from __future__ import annotations

import hashlib
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from presk.io.arrays import suffix_of
from presk.io.mapped import HELD_BYTES
from presk.io.pskd.header import MAGIC, read_header
from presk.io.pskd.samples import decode_samples
from presk.io.pskd.types import Params, leaves_of
from presk.io.text import cut_between_words, read_pieces
from presk.io.values import convert, loaded
from presk.runtime.codes import digest_of
from presk.support import keys
from presk.support.diagnostics import PreskError, UsageError, error
from presk.support.files import open_data
from presk.support.shapes import describe, solve
from presk.support.signature import Formal, Signature, TensorSpec, leaves

if TYPE_CHECKING:
    from presk.io.tokenizer import Tokenizer

Batch = list[np.ndarray]
"""An array for each tensor of the objective's batch."""

_TEXT_PIECE = 1 << 16


@dataclass(frozen=True)
class Pipeline:
    """Shuffles `count` samples in each epoch, cuts them into batches and keeps the first `take`."""

    count: int
    batch: int
    shuffle: int | None = None
    take: int | None = None

    @property
    def batches(self) -> int:
        """In an epoch."""
        whole = self.count // self.batch
        return whole if self.take is None else min(whole, self.take)

    def samples(self, epoch: int, number: int) -> Sequence[int]:
        """Of a batch. Epochs count from 1, and the batches within one from 0."""
        order = _order(self.count, self.shuffle, epoch)
        return list(order[number * self.batch : (number + 1) * self.batch])

    def at(self, t: int) -> tuple[int, Sequence[int]]:
        """The epoch and the samples of step `t`, counted from 1."""
        passed, number = divmod(t - 1, self.batches)
        return passed + 1, self.samples(passed + 1, number)


@lru_cache(maxsize=1)
def _order(count: int, seed: int | None, epoch: int) -> Sequence[int]:
    return range(count) if seed is None else keys.shuffle(seed, epoch, count)


def batch_axis(spec: TensorSpec) -> int:
    return [name for name, _ in spec.axes].index("batch")


@dataclass(frozen=True)
class _Stored:
    """One tensor of a sample. Only some files state the `bound` of their indices."""

    is_real: bool
    shape: tuple[int, ...]
    bound: int | None = None


class Samples:
    """A file's samples, as the tensors `specs` of a batch. `dims` are those that they fix."""

    def __init__(
        self, path: str, specs: Sequence[TensorSpec], count: int, stored: Sequence[_Stored]
    ) -> None:
        self.path, self.count, self._specs = path, count, specs
        self._axes = [batch_axis(spec) for spec in specs]
        self.dims = self._bind(stored)

    def read(self, numbers: Sequence[int]) -> Batch:
        return [
            np.moveaxis(array.astype(bool) if spec.kind == "mask" else array, 0, axis)
            for spec, axis, array in zip(self._specs, self._axes, self._rows(numbers))
        ]

    @cached_property
    def digest(self) -> str:
        return digest_of(self.path)

    def _rows(self, numbers: Sequence[int]) -> Batch:
        """With the samples on the first axis."""
        raise NotImplementedError

    def _bind(self, stored: Sequence[_Stored]) -> dict[str, int]:
        wanted = [
            [length for n, (_, length) in enumerate(spec.axes) if n != axis]
            for spec, axis in zip(self._specs, self._axes)
        ]
        pairs = list(zip(self._specs, stored))
        equations = [pair for lengths, s in zip(wanted, stored) for pair in zip(lengths, s.shape)]
        equations += [(spec.bound, s.bound) for spec, s in pairs if spec.kind == "idx" and s.bound]
        dims = solve(equations, {})
        shapes = [tuple(length.substitute(dims).constant for length in each) for each in wanted]
        if shapes != [s.shape for s in stored] or any(
            (spec.kind == "real") != s.is_real for spec, s in pairs
        ):
            held = ", ".join(f"{'ℝ' if s.is_real else 'idx'}{list(s.shape)}" for s in stored)
            taken = ", ".join(describe(spec, {}) for spec in self._specs)
            message = f"a sample of {self.path} is {held}, and the objective takes batches of"
            raise error("E9005", f"{message} {taken}")
        for spec, each in pairs:
            limit = 2 if spec.kind == "mask" else spec.bound.substitute(dims).constant
            if spec.kind != "real" and each.bound and limit is not None and each.bound > limit:
                message = f"{self.path} holds indices below {each.bound}"
                raise error("E9005", f"{message}, and `{spec.name}` takes them below {limit}")
        return dims


class _DataFile(Samples):
    def __init__(self, path: str, specs: Sequence[TensorSpec]) -> None:
        self._header = header = read_header(path)
        if isinstance(header.type, Params):
            message = f"{path} holds `{header.type}`, not samples"
            raise error("E9001", message, help="give it with --weights")
        self._leaves = leaves_of(header.type)
        self._size = header.sample_bytes(self._leaves)
        stored = [_Stored(leaf.kind == "real", leaf.shape, leaf.bound) for leaf in self._leaves]
        super().__init__(path, specs, header.count, stored)
        # Held open, so that the run goes on with this file even if another takes its name.
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def _rows(self, numbers: Sequence[int]) -> Batch:
        size, start = self._size, self._header.offset
        try:
            data = b"".join([os.pread(self._file, size, start + n * size) for n in numbers])
        except OSError as failure:
            raise error("E9003", f"cannot read {self.path}: {failure.strerror}") from None
        if len(data) != size * len(numbers):
            raise error("E9003", f"{self.path} became shorter while it was read")
        rows = np.frombuffer(data, np.uint8).reshape(len(numbers), size)
        return decode_samples(self._header, rows, self._leaves, numbers)


class _Arrays(Samples):
    """`.npy`, `.npz` or `.safetensors`. A large one stays mapped."""

    def __init__(self, path: str, batch: Formal) -> None:
        from presk.io.dataset import Dataset

        named, file = Dataset(path).arrays(Signature("", (batch,), batch.spec))
        specs, arrays = leaves(batch.spec), [array for _, array in named]
        for spec, array in zip(specs, arrays):
            if array.ndim != len(spec.axes):
                message = f"{path}: `{spec.name}` has the shape {list(array.shape)}"
                raise error("E9005", f"{message}, and the objective takes {describe(spec, {})}")
            convert(spec, array[:0], "E9005", f"{path}: ")
        self._mapped = file if sum(array.nbytes for array in arrays) > HELD_BYTES else None
        arrays = arrays if self._mapped else loaded(path, list(zip(specs, arrays)))
        self._arrays = [np.moveaxis(x, batch_axis(spec), 0) for spec, x in zip(specs, arrays)]
        if len(counts := {len(array) for array in self._arrays}) > 1:
            raise error("E9005", f"the arrays of {path} have {sorted(counts)} samples")
        stored = [_Stored(s.kind == "real", a.shape[1:]) for s, a in zip(specs, self._arrays)]
        super().__init__(path, specs, counts.pop(), stored)

    def _rows(self, numbers: Sequence[int]) -> Batch:
        if self._mapped is None:
            return [array[list(numbers)] for array in self._arrays]
        self._mapped.require_unchanged()
        rows = [array[list(numbers)] for array in self._arrays]
        self._mapped.release()
        return loaded(self.path, list(zip(self._specs, rows)))


class Windows(Samples):
    """A text as runs of `length` tokens, each with the run that starts one token later."""

    def __init__(
        self, path: str, specs: Sequence[TensorSpec], tokenizer: Tokenizer, length: int
    ) -> None:
        self.length, self.tokens = length, 0
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        digest, bound = hashlib.sha256(), 0
        for piece in cut_between_words(read_pieces(path, _TEXT_PIECE)):
            ids = np.array(tokenizer.encode_piece(piece, path), "<u4")
            self._append(ids.tobytes(), path)
            digest.update(ids.data)
            self.tokens, bound = self.tokens + len(ids), max(bound, int(ids.max(initial=0)) + 1)
        self.digest = digest.hexdigest()
        if bound > (vocabulary := specs[0].bound.constant or bound):
            message = f"the tokenizer makes the id {bound - 1} of {path}"
            raise error("E9005", f"{message}, and the model knows {vocabulary} tokens")
        count = max(self.tokens - 1, 0) // length
        super().__init__(path, specs, count, [_Stored(False, (length,))] * 2)

    def _append(self, data: bytes, path: str) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as failure:
            place = f"{tempfile.gettempdir()} (TMPDIR names another folder)"
            message = f"cannot keep the tokens of {path} in {place}"
            raise UsageError(f"{message}: {failure.strerror}") from None

    def _rows(self, numbers: Sequence[int]) -> Batch:
        file, size = self._file.fileno(), 4 * self.length
        data = b"".join([os.pread(file, size + 4, n * size) for n in numbers])
        rows = np.frombuffer(data, "<u4").reshape(len(numbers), self.length + 1)
        return [rows[:, :-1], rows[:, 1:]]


def open_samples(path: str, batch: Formal, windows: Callable[[str], Samples]) -> Samples:
    """`windows` opens a file that is a text."""
    try:
        with open_data(path) as file:
            is_data = path.lower().endswith(".psk.d") or file.read(len(MAGIC)) == MAGIC
        if suffix_of(path):
            return _Arrays(path, batch)
        return _DataFile(path, leaves(batch.spec)) if is_data else windows(path)
    except PreskError as failure:
        if any(each.code == "E9002" for each in failure.diagnostics):
            failure.exit_code = UsageError.exit_code
        raise
