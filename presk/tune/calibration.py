"""Calibration data: reading a file of it, and dividing it between the search and the test."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from presk.io.images import images_in
from presk.support.diagnostics import PreskError, UsageError
from presk.tune.subject import Data, Sample

if TYPE_CHECKING:
    from presk.io.tokenizer import Tokenizer

T = TypeVar("T")

CONTEXT = 256
"""The longest sequence, in tokens."""
SHORTEST_CONTEXT = 32
FEWEST_SAMPLES = 32
USUAL_SAMPLES = 64
MOST_SAMPLES = 512
MAX_TEXT_BYTES = 16 << 20

_TOKENS = USUAL_SAMPLES * CONTEXT
_DATA_SUFFIXES = (".psk.d", ".safetensors", ".npz", ".npy")


def wanted_samples(length: float) -> int:
    """Of about `length` tokens each."""
    return min(max(int(_TOKENS / length), USUAL_SAMPLES), MOST_SAMPLES)


def file_digest(path: str) -> str:
    """A folder stands for its photographs."""
    if os.path.isdir(path) and (images := spread(images_in(path), MOST_SAMPLES)):
        return hashlib.sha256(" ".join(file_digest(str(x)) for x in images).encode()).hexdigest()
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"cannot read {path}: it is not a regular file")
    try:
        with open(path, "rb") as file:
            if not os.fstat(file.fileno()).st_size:
                raise UsageError(f"{path} is empty, so there is nothing to measure on")
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as failure:
        raise UsageError(f"cannot read {path}: {failure.strerror}") from None


def digest(samples: Iterable[Sample]) -> str:
    total = hashlib.sha256()
    for sample in samples:
        for name, value in sorted(sample.values.items()):
            data = value if isinstance(value, bytes) else np.asarray(value).tobytes()
            total.update(f"{name} {len(data)} ".encode() + data)
    return total.hexdigest()


def name_of_results(realize: str, sample: Sample) -> object:
    """In a subject's memo."""
    return "results", realize, digest([sample]), sorted(sample.dims.items())


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count`, from all parts."""
    count = min(count, len(items))
    return [items[n * len(items) // count] for n in range(count)]


def divide(path: str, samples: Sequence[Sample], seed: int) -> Data:
    """A repeated sample counts once, or the test would see what the search did."""
    distinct = list({digest([sample]): sample for sample in samples}.values())
    if len(distinct) < FEWEST_SAMPLES:
        raise UsageError(
            f"{path} is too short to calibrate on: it has {len(distinct)} different"
            f" sample{'s' * (len(distinct) != 1)}, and a budget needs {FEWEST_SAMPLES}"
        )
    order = np.random.default_rng(seed).permutation(len(distinct))
    return quartered(os.path.basename(path), enough([distinct[n] for n in order]))


def enough(samples: Sequence[Sample]) -> list[Sample]:
    lengths = [sample.length for sample in samples if sample.length]
    count = wanted_samples(sum(lengths) / len(lengths)) if lengths else 2 * USUAL_SAMPLES
    return spread(samples, count)


def quartered(what: str, samples: list[Sample]) -> Data:
    quarter = len(samples) // 4
    return Data(what, samples[:quarter], samples[quarter : 2 * quarter], samples[2 * quarter :])


def is_text(path: str) -> bool:
    return not path.lower().endswith(_DATA_SUFFIXES)


def read_prose(path: str) -> str:
    from presk.io.text import lines_of, read_text

    if os.path.getsize(path) > MAX_TEXT_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for a text")
    advice = f"give UTF-8 text, or a file that ends in {', '.join(_DATA_SUFFIXES)}"
    try:
        text = read_text(path)
    except UsageError:
        raise
    except PreskError as failure:
        place = failure.diagnostics[0].message.partition(";")[0]
        raise UsageError(f"{place}; {advice}") from None
    if "\0" in text:
        raise UsageError(f"{path} is no text; {advice}")
    if not text.strip():
        raise UsageError(f"{path} is empty but for blanks, so there is nothing to measure on")
    return "\n".join(lines_of(text))


def token_windows(
    path: str,
    tokenizer: Callable[[], Tokenizer | None],
    vocab: int,
    lengths: range,
    context: int | None,
) -> list[np.ndarray]:
    """Sequences with `lengths`. With no `context` to cut at, there must be enough for a solve."""
    marks: list[int] = []
    if not is_text(path):
        rows = _stored_ids(path)
    elif (encoder := tokenizer()) is None:
        kinds = ", ".join(_DATA_SUFFIXES)
        raise UsageError(f"there is no tokenizer to read {path} as text; give token ids in {kinds}")
    else:
        pieces = encoder.encode_long(read_prose(path), path)
        rows = np.concatenate([np.array(piece, np.int64) for piece in pieces])[None]
        marks = leading_marks(encoder)[: lengths[-1] - 1]
    if rows.size and not 0 <= rows.min() <= rows.max() < vocab:
        stray = rows.min() if rows.min() < 0 else rows.max()
        raise UsageError(f"{path} holds the token {stray}, but ids are 0 to {vocab - 1}")
    longest = min(lengths[-1], context or CONTEXT)
    if context is None:
        shortest = min(SHORTEST_CONTEXT, longest)
        longest = min(longest, max(rows.size // (FEWEST_SAMPLES * 3 // 2), shortest))
        if len(rows) == 1 and rows.size < (needed := FEWEST_SAMPLES * max(shortest, lengths[0])):
            raise UsageError(
                f"{path} is too short to calibrate on: it has {rows.size} tokens,"
                f" and a budget needs {needed}"
            )
    step = min(max(longest, lengths[0]) - len(marks), rows.shape[1])
    if not rows.size or step + len(marks) < lengths[0]:
        raise UsageError(f"{path} is too short: a sequence needs {lengths[0]} tokens")
    windows = rows[:, : rows.shape[1] // step * step].reshape(-1, step)
    chosen = spread(range(len(windows)), 4 * MOST_SAMPLES)
    return [np.array([*marks, *windows[n]], np.int32) for n in chosen]


def leading_marks(tokenizer: Tokenizer) -> list[int]:
    """The special tokens that start a prompt."""
    whole, plain = tokenizer.encode("a"), tokenizer.encode("a", marked=True)
    return whole[: whole.index(plain[0])] if plain and plain[0] in whole else []


def _stored_ids(path: str) -> np.ndarray:
    """[sequences, tokens]. Of a sample with several parts, such as inputs and labels, the first."""
    from presk.io.arrays import map_arrays, suffix_of

    if suffix_of(path):
        arrays = list(map_arrays(path)[0].values())
    else:
        from presk.io.pskd.header import read_header
        from presk.io.pskd.samples import read_samples
        from presk.io.pskd.types import Params

        if isinstance((header := read_header(path)).type, Params):
            raise UsageError(f"{path} holds `{header.type}`, not token ids")
        arrays = read_samples(header, 0, header.count)[:1]
    if len(arrays) != 1:
        raise UsageError(f"{path} holds {len(arrays)} arrays; give one, of token ids")
    if (ids := arrays[0]).dtype.kind not in "iu" or not ids.ndim:
        given = f"{ids.dtype} of the shape {list(ids.shape)}"
        raise UsageError(f"{path} must hold token ids [batch, seq] or [seq]; it holds {given}")
    if not ids.size:
        raise UsageError(f"{path} is empty, so there is nothing to measure on")
    return ids.reshape(-1, ids.shape[-1])
