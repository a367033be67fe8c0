"""Packs grouped integer weights as `presk.numerics.grouped` describes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from presk.numerics.grouped import BLOCK, ENTRY_BYTES, ROW_STEP, Grouping, fields, streams_of
from presk.numerics.quantizers import Codes, round_to_nearest
from presk.runtime.codes import Coded
from presk.support.diagnostics import error

Source = np.ndarray | Sequence[np.ndarray] | Coded

_PIECE_ELEMENTS = 1 << 18


def packed_panels(
    name: str, leaf: Source, shape: tuple[int, ...], how: Grouping, panel: int
) -> Iterator[np.ndarray]:
    """Bytes that, end to end, are the parameter."""
    yield _directory(shape, how, panel)
    for _, matrix in groupby(_pieces(name, leaf, shape, how), lambda piece: piece[0][:-2]):
        panels = [each for _, piece, bits in matrix for each in _panels(piece, bits, how, panel)]
        streams = streams_of(len(panels))
        yield np.concatenate([each for n in range(streams) for each in panels[n::streams]])


def grouped_values(name: str, leaf: Source, shape: tuple[int, ...], how: Grouping) -> np.ndarray:
    """The numbers that the packed parameter stands for."""
    how.check(name, shape)
    values = np.empty(shape, np.float32)
    matrices = np.moveaxis(values, (how.over, how.columns(len(shape))), (-2, -1))
    for place, piece, _ in _pieces(name, leaf, shape, how):
        matrices[place] = piece.values()
    return values


def _directory(shape: tuple[int, ...], how: Grouping, panel: int) -> np.ndarray:
    counts, widths = zip(*how.panels(shape, panel))
    bits = np.repeat(widths, counts)
    sizes = shape[how.over] // how.group * panel * (2 + how.group * bits // 8)
    directory = np.zeros(how.directory_bytes(shape, panel), np.uint8)
    numbers = np.arange(len(bits)).reshape(-1, -(-shape[how.columns(len(shape))] // panel))
    streams = streams_of(numbers.shape[1])
    order = np.concatenate([numbers[:, n::streams] for n in range(streams)], 1).reshape(-1)
    starts = np.empty_like(sizes)
    starts[order] = (len(directory) + sizes[order].cumsum() - sizes[order]) // ENTRY_BYTES
    entries = np.stack([starts - np.arange(len(bits)), bits], 1)
    directory.view("<i4")[: entries.size] = entries.reshape(-1)
    return directory


def _pieces(
    name: str, leaf: Source, shape: tuple[int, ...], how: Grouping
) -> Iterator[tuple[tuple, Codes, int]]:
    """Some columns of one matrix at a time, grouped along their first axis, with their place."""
    columns = how.columns(len(shape))
    others = [n for axis, n in enumerate(shape) if axis not in (how.over, columns)]
    given = _checked(name, Codes(*leaf.read()), shape, how) if isinstance(leaf, Coded) else None
    counts, widths = zip(*how.runs(shape))
    step = max(_PIECE_ELEMENTS // shape[how.over] // ROW_STEP, 1) * ROW_STEP

    def matrix(of: np.ndarray | Sequence[np.ndarray], index: tuple[int, ...]) -> np.ndarray:
        if not isinstance(of, np.ndarray):
            return np.moveaxis(of[index[0]], (how.over - 1, columns - 1), (-2, -1))[index[1:]]
        return np.moveaxis(of, (how.over, columns), (-2, -1))[index]

    for index in np.ndindex(*others):
        runs = how.runs(shape)
        if columns != 0:
            bits = np.repeat(widths, counts)[index[0] if how.over else 0]
            runs = ((shape[columns], int(bits)),)
        end = 0
        for count, bits in runs:
            first, end = end, end + count
            for start in range(first, end, step):
                part = slice(None), slice(start, min(start + step, end))
                if isinstance(leaf, Coded):
                    assert given is not None
                    piece = Codes(*(matrix(each, index)[part] for each in given))
                else:
                    piece = round_to_nearest(matrix(leaf, index)[part], bits, how.group, 0)
                _require_range(name, piece, bits)
                yield (*index, *part), piece, bits


def _checked(name: str, given: Codes, shape: tuple[int, ...], how: Grouping) -> Codes:
    groups = tuple(n // how.group if axis == how.over else n for axis, n in enumerate(shape))
    if given.scales.shape != groups or given.scales.dtype != np.float16:
        wanted = f"groups of {how.group} along axis {how.over}"
        raise error("E9005", f"the stored codes of `{name}` have no f16 scales for {wanted}")
    return given


def _require_range(name: str, piece: Codes, bits: int) -> None:
    if not np.isfinite(piece.scales).all():
        raise error("E7007", f"`{name}` has a weight that no f16 scale reaches in {bits} bits")
    if piece.codes.min() < -(1 << bits - 1) or piece.codes.max() >= 1 << bits - 1:
        raise error("E9005", f"the stored codes of `{name}` do not fit {bits} bits")


def _panels(piece: Codes, bits: int, how: Grouping, panel: int) -> np.ndarray:
    unit, padding = how.activations, [(0, 0), (0, -piece.codes.shape[1] % panel)]
    codes, scales = (np.pad(each, padding) if padding[1][1] else each for each in piece)
    groups, columns = scales.shape
    raised = np.ascontiguousarray(codes).view(np.uint8) + np.uint8(1 << bits - 1)
    steps = raised.astype(f"<u{unit // 8}", copy=False).reshape(-1, unit, BLOCK // unit, columns)
    words = np.zeros((len(steps), bits, *steps.shape[2:]), steps.dtype)
    for step, parts in enumerate(fields(bits, unit)):
        for word, shift, width, position in parts:
            words[:, word] |= (steps[:, step] >> position & (1 << width) - 1) << shift
    joined = np.empty((len(words), bits, columns, BLOCK // unit), words.dtype)
    for place in range(BLOCK // unit):
        joined[..., place] = words[:, :, place]
    body = joined.view("<u4").reshape(groups, -1, columns // panel, panel).transpose(2, 0, 1, 3)
    heads = np.ascontiguousarray(scales, "<f2").view("<u4").reshape(groups, -1, panel // 2)
    parts = [heads.transpose(1, 0, 2), body.reshape(*body.shape[:2], -1)]
    return np.ascontiguousarray(np.concatenate(parts, 2)).view(np.uint8).reshape(len(body), -1)
