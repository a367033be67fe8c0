"""What each matrix of a program multiplies, and how much its outputs matter, on some inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from presk.analysis.matrices import Matrix, find_matrices
from presk.dialects.core.structure import only_function
from presk.driver.compilation import Compilation
from presk.driver.executors import load
from presk.driver.options import Options
from presk.driver.parameters import packed_for_one_run
from presk.runtime.weights import Weights
from presk.support.diagnostics import error
from presk.support.memory import require_memory
from presk.tune.probe import NUDGE, SIGNS, make_probe
from presk.tune.triangles import Triangle

Batch = tuple[Mapping[str, Any], Mapping[str, int]]
"""The arguments that are no weights, and the dimensions."""

_HELD_ROWS = 256
"""Rows are added to a covariance some batches at a time, since each time passes over all of it."""


class Moments:
    """The weighted mean and covariance of rows."""

    def __init__(self, depth: int) -> None:
        self._origin: np.ndarray | None = None
        """Rows are taken about the first mean, or a large mean would cancel the covariance."""
        self._weight, self._sum = 0.0, np.zeros(depth)
        self._products = Triangle(depth)
        self._held: list[np.ndarray] = []

    def add(self, rows: np.ndarray, weights: np.ndarray) -> None:
        if not (total := float(weights.sum())):
            return
        if self._origin is None:
            self._origin = weights @ rows / np.float32(total)
        rows = rows - self._origin
        self._weight += total
        self._sum += weights @ rows
        rows *= np.sqrt(weights)[:, None]
        self._held.append(rows)
        if sum(map(len, self._held)) >= _HELD_ROWS:
            self._flush()

    def result(self) -> tuple[np.ndarray, np.ndarray]:
        self._flush()
        covariance = np.zeros((len(self._sum),) * 2)
        if self._origin is None:
            return self._sum, covariance
        offset = self._sum / self._weight
        for rows, products in self._products.strips:
            strip = np.multiply.outer(offset[rows], -offset[: rows.stop])
            strip += products / np.float32(self._weight)
            covariance[rows, : rows.stop], covariance[: rows.stop, rows] = strip, strip.T
        return self._origin + offset, covariance

    def _flush(self) -> None:
        if self._held:
            rows, self._held = np.concatenate(self._held), []
            for channels, products in self._products.strips:
                products += rows[:, channels].T @ rows[:, : channels.stop]


@dataclass(frozen=True)
class Reader:
    """What is kept of a `Matrix`, whose IR is gone."""

    name: str
    over: int
    is_stack: bool
    is_head: bool
    sensitivity: np.ndarray
    """[layers, outputs]: each output's squared cotangent, summed over all rows."""
    lookup: np.ndarray | None
    """[depth, depth]: the same for the rows that are looked up, with all cross terms."""


@dataclass
class Group:
    """Matrices that multiply one input. A row of that weighs as much as its cotangent's norm."""

    depth: int
    readers: list[Reader]
    moments: list[Moments] = field(repr=False)
    """For each layer."""
    positions: int = 0
    """Of the result, over which the loss is a mean. An image is one, and has many rows."""
    weighed: int = 0
    """The rows that reach the result. Of a head that scores the last position, few do."""


@dataclass(frozen=True)
class _Axes:
    """The orders of axes that put rows first, and alike, in what a probe returns for a matrix."""

    input: tuple[int, ...]
    output: tuple[int, ...]
    lookups: tuple[int, ...]
    """The axis of each that is the matrix's summed one."""

    @staticmethod
    def of(matrix: Matrix) -> _Axes:
        labels = matrix.product.labels
        x, summed = labels.operands[1 - matrix.side], labels.consumed
        rows = x.replace(summed, "")
        lookups = (
            op.labels.result.index(op.labels.operands[0][matrix.over]) for op in matrix.lookups
        )
        output = (*map(labels.result.index, rows), matrix.output_axis)
        return _Axes(tuple(map(x.index, rows + summed)), output, tuple(lookups))


def collect(
    path: str,
    options: Options,
    weights: Weights,
    batches: Sequence[Batch],
    logits: bool,
    multiple: int = 1,
    threads: int | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> list[Group]:
    """One compiled pass forward and back for each batch, for the sums that `multiple` divides."""
    formats = weights.formats("f32")
    # Rewrites name the sites of the source, which `--opt` would not keep.
    options = replace(options, realize="f32", cached=False, inserted=options.insertions)
    compilation = Compilation(path, replace(options, weights=formats))
    module = compilation.core
    found = find_matrices(only_function(module), dict(formats))
    found = [matrices for matrices in found if matrices[0].depth % multiple == 0]
    if not found:
        return []
    require_memory(weights.size("f32") + _size_of_moments(found), "collecting statistics")
    groups, axes = list(map(_empty_group, found)), [list(map(_Axes.of, each)) for each in found]
    make_probe(module, found, logits)
    progress("compiling the gradient")
    executable = load(compilation.artifact, threads)
    random, positions = np.random.default_rng(0), 1
    for number, (arguments, dims) in enumerate(batches, 1):
        progress(f"collecting statistics, batch {number} of {len(batches)}")
        given = packed_for_one_run(executable.artifact, arguments, dims)
        given |= weights.packed(executable.artifact, dims)
        for buffer in executable.artifact.with_role("input"):
            if buffer.name.startswith(NUDGE):
                given[buffer.name] = np.zeros(buffer.lengths(dims), np.float32)
            elif buffer.name == SIGNS:
                signs = random.integers(0, 2, buffer.lengths(dims), np.int8) * 2 - 1
                given[SIGNS], positions = signs.astype(np.float32), math.prod(signs.shape[:-1])
        results = executable.run(given, dims)
        cotangents = iter(results[len(groups) :])
        for group, orders, x in zip(groups, axes, results):
            _add(group, orders, x, cotangents)
            group.positions += positions
        del results, cotangents
    return groups


def _size_of_moments(found: Sequence[Sequence[Matrix]]) -> int:
    """With the whole copies, in `f64`, that factoring the largest of them takes."""
    halves = sum(first.layers * Triangle.elements(first.depth) for first, *_ in found)
    return 4 * halves + 4 * 8 * max(first.depth for first, *_ in found) ** 2


def _empty_group(matrices: list[Matrix]) -> Group:
    depth, layers = matrices[0].depth, matrices[0].layers
    readers = [
        Reader(
            matrix.name,
            matrix.over,
            matrix.fold is not None,
            matrix.is_head,
            np.zeros((layers, matrix.outputs)),
            np.zeros((depth, depth)) if matrix.lookups else None,
        )
        for matrix in matrices
    ]
    return Group(depth, readers, [Moments(depth) for _ in range(layers)])


def _add(group: Group, axes: list[_Axes], x: np.ndarray, cotangents: Iterator[np.ndarray]) -> None:
    def rows(array: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
        """[layers, rows, length]"""
        array = array if group.readers[0].is_stack else array[None]
        array = array.transpose(0, *(axis + 1 for axis in order))
        return array.reshape(len(array), -1, array.shape[-1])

    x = rows(x, axes[0].input)
    squares = np.zeros(x.shape[:2], np.float32)
    for reader, order in zip(group.readers, axes):
        cotangent = rows(next(cotangents), order.output)
        reader.sensitivity[...] += np.einsum("lrn,lrn->ln", cotangent, cotangent)
        squares += np.einsum("lrn,lrn->lr", cotangent, cotangent)
        for axis in order.lookups:
            assert reader.lookup is not None
            looked_up = np.moveaxis(next(cotangents), axis, -1).reshape(-1, group.depth)
            reader.lookup[...] += looked_up.T @ looked_up
    if not (np.isfinite(squares).all() and np.isfinite(x).all()):
        name = group.readers[0].name
        raise error("E7001", f"on the calibration data, inf or nan reaches the product of `{name}`")
    group.weighed += int(np.count_nonzero(squares.any(axis=0)))
    for moments, layer, weights in zip(group.moments, x, np.sqrt(squares)):
        moments.add(layer, weights)
