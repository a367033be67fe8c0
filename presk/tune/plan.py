"""From statistics to the error of each matrix, and from their widths to a realization."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from presk.driver.options import Options
from presk.numerics.quantizers import Codes
from presk.numerics.realization import VERSION
from presk.numerics.rewrites import BIAS, CENTRE, GAIN, MEAN, ROTATION
from presk.runtime.codes import Rounded, write_codes
from presk.runtime.weights import Weights
from presk.tune.folding import Change, hadamard
from presk.tune.rounding import factor, round_matrix
from presk.tune.statistics import Batch, Group, Reader, collect

Progress = Callable[[str], None]

ROTATE = 32
"""Larger blocks cost more at run time and round no better."""

_LEAST_GAIN = 2.0**-12


@dataclass(frozen=True)
class Item:
    """A parameter that can be rounded."""

    key: str
    depth: int
    layers: int
    loss: np.ndarray
    """[layers, outputs]: times `rounding.NOISE`, about what rounding an output costs."""
    by_row: bool
    """Whether its outputs are its first axis, and so may differ in width."""


@dataclass(frozen=True)
class _Layer:
    change: Change
    feedback: np.ndarray


def prepare(
    path: str,
    options: Options,
    weights: Weights,
    batches: Sequence[Batch],
    logits: bool,
    threads: int | None = None,
    progress: Progress = lambda _: None,
    group: int = 64,
    rotate: int = ROTATE,
) -> Plan:
    """The loss is on the first real result: the KL divergence of its softmax with `logits`, else
    half its squared error. `group` weights share a scale; sums that it does not divide stay out.
    """
    multiple = max(group, rotate)
    groups = collect(path, options, weights, batches, logits, multiple, threads, progress)
    return Plan(groups, weights, logits, group, rotate, progress)


class Plan:
    def __init__(
        self,
        groups: list[Group],
        weights: Weights,
        logits: bool,
        group: int,
        rotate: int,
        progress: Progress,
    ) -> None:
        self._groups, self._weights, self._logits = groups, weights, logits
        self._group, self._rotate, self._progress = group, rotate, progress
        self._layers: dict[str, list[_Layer]] = {}
        self._rounded: dict[tuple[str, int], tuple[np.ndarray, Codes]] = {}
        self.items: list[Item] = []
        for number, each in enumerate(groups, 1):
            progress(f"factoring covariances, {number} of {len(groups)}")
            self._prepare(each)

    def realize(
        self,
        bits: Mapping[str, int | np.ndarray],
        out: str | os.PathLike[str],
        activations: int = 8,
    ) -> dict[str, Any]:
        """A realization's record, whose tensors are written to `out`. What `bits` omits stays.

        An array gives the bits along a parameter's first axis: by layer, or by row.
        """
        tensors: dict[str, np.ndarray | Rounded] = {}
        quant, rewrites = {}, []
        for group in self._groups:
            if not (readers := [reader for reader in group.readers if reader.name in bits]):
                continue
            rewrite = {
                "weights": [r.name for r in readers],
                "balance": True,
                "rotate": self._rotate,
            }
            rewrites.append(rewrite | ({"centre": True} if self._is_centred(group) else {}))
            tensors |= self._folded(group, readers)
            for reader in readers:
                self._progress(f"rounding {reader.name}")
                tensors[reader.name] = rounded = self._round(reader, bits[reader.name])
                runs = [list(run) for run in rounded.runs]
                quant[reader.name] = {
                    "bits": runs if runs[1:] else runs[0][1],
                    "over": reader.over - 2,
                    "group": self._group,
                    "activations": activations,
                }
        codes = write_codes(out, tensors, {name: self._weights.leaf(name) for name in quant})
        plain = {"version": VERSION, "default": "f32", "order": {"kind": "standard"}, "fma": True}
        file = {"file": codes.path, "sha256": codes.sha256}
        return plain | {"rewrites": rewrites, "quant": quant, "codes": file}

    def _is_centred(self, group: Group) -> bool:
        return self._logits and len(group.readers) == 1 and group.readers[0].is_head

    def _matrix(self, reader: Reader, layer: int) -> np.ndarray:
        """[depth, outputs]"""
        matrix = self._weights.floats(reader.name, layer if reader.is_stack else None)
        return matrix.T if reader.over else matrix

    def _prepare(self, group: Group) -> None:
        layers, losses = [], [np.empty_like(reader.sensitivity) for reader in group.readers]
        while group.moments:
            number, (mean, covariance) = len(layers), group.moments.pop(0).result()
            matrices = [self._matrix(reader, number) for reader in group.readers]
            _regularize(covariance, group)
            change = _balance(mean, covariance, matrices, self._rotate, self._is_centred(group))
            feedback, costs = factor(change.covariance(covariance))
            # A group's weights share a scale, and so the size of their errors.
            costs = costs.reshape(-1, self._group).mean(1).repeat(self._group).astype(np.float32)
            for reader, matrix, loss in zip(group.readers, matrices, losses):
                folded = change.weights(matrix)
                variance = costs @ np.square(folded, out=folded)
                loss[number] = reader.sensitivity[number] / max(group.rows, 1) * variance / 2
            layers.append(_Layer(change, feedback))
        for reader, loss in zip(group.readers, losses):
            self._layers[reader.name] = layers
            by_row = not reader.is_stack and reader.over == 1
            self.items.append(Item(reader.name, group.depth, len(layers), loss, by_row))

    def _folded(self, group: Group, readers: list[Reader]) -> dict[str, np.ndarray]:
        """The float tensors that the rewrite of `readers` adds."""
        first = readers[0]
        changes = [layer.change for layer in self._layers[first.name]]
        by_layer = {
            first.name + MEAN: [change.mean for change in changes],
            first.name + GAIN: [change.gain for change in changes],
        }
        for reader in readers:
            biases = [change.bias(self._matrix(reader, n)) for n, change in enumerate(changes)]
            by_layer[reader.name + BIAS] = biases
        if self._is_centred(group) and first.lookup is not None:
            by_layer[first.name + CENTRE] = [changes[0].centre]
        tensors = {n: np.stack(each) if first.is_stack else each[0] for n, each in by_layer.items()}
        return tensors | (
            {first.name + ROTATION: hadamard(self._rotate)} if self._rotate > 1 else {}
        )

    def _round(self, reader: Reader, bits: int | np.ndarray) -> Rounded:
        shape = self._weights.shapes()[reader.name]
        first = np.broadcast_to(bits, shape[:1])
        layers, outputs = reader.sensitivity.shape
        if reader.is_stack or reader.over:
            widths = np.broadcast_to(
                first[:, None] if reader.is_stack else first, (layers, outputs)
            )
        else:
            (width,) = set(first.tolist())
            widths = np.full((layers, outputs), width)
        each = [self._round_layer(reader, number, row) for number, row in enumerate(widths)]
        parts = ([part.T if reader.over else part for part in parts] for parts in zip(*each))
        codes = Codes(*(np.stack(part) if reader.is_stack else part[0] for part in parts))
        runs = tuple((len(list(run)), width) for width, run in groupby(first.tolist()))
        return Rounded(codes, runs)

    def _round_layer(self, reader: Reader, number: int, widths: np.ndarray) -> Codes:
        """Only the outputs whose width has changed since the last call are rounded again."""
        layer, key = self._layers[reader.name][number], (reader.name, number)
        if key not in self._rounded:
            depth, outputs = len(layer.feedback), len(widths)
            scales = np.empty((depth // self._group, outputs), np.float16)
            self._rounded[key] = (
                np.zeros(outputs),
                Codes(np.empty((depth, outputs), np.int8), scales),
            )
        before, done = self._rounded[key]
        if (stale := widths != before).any():
            folded = layer.change.weights(self._matrix(reader, number))
            for width in np.unique(widths[stale]).tolist():
                chosen = stale & (widths == width)
                columns = slice(None) if chosen.all() else np.flatnonzero(chosen)
                rounded = round_matrix(folded[:, columns], width, self._group, layer.feedback)
                done.codes[:, columns], done.scales[:, columns] = rounded
                before[columns] = width
        return done


def _regularize(covariance: np.ndarray, group: Group) -> None:
    """Adds what errors cost the lookups, and distrusts correlations as far as rows are few."""
    for reader in group.readers:
        if reader.lookup is not None and (total := reader.sensitivity.sum()):
            covariance += reader.lookup / total
    diagonal = np.maximum(covariance.diagonal(), 0)
    floor = 0.1 * np.median(diagonal) + 1e-6 * diagonal.mean() or 1.0
    distrust = max(group.depth / (2 * max(group.rows, 1)), 0.01)
    np.fill_diagonal(covariance, diagonal + (diagonal + floor) * distrust)


def _balance(
    mean: np.ndarray, covariance: np.ndarray, matrices: list[np.ndarray], rotate: int, centred: bool
) -> Change:
    """Gains that make a channel of the input as large as its weights."""
    centre = matrices[0].mean(1) if centred else np.zeros(len(mean), np.float32)
    squares = sum(np.einsum("kn,kn->k", w, w, dtype=np.float64) for w in matrices)
    power = np.maximum(squares / sum(w.shape[1] for w in matrices) - centre**2, 0)
    gain = ((power + (1e-6 * power.mean() or 1.0)) / covariance.diagonal()) ** 0.25
    # With R, which is not normalized, this leaves the weights their size: their scales are `f16`.
    gain = np.clip(gain / np.median(gain), _LEAST_GAIN, 1 / _LEAST_GAIN) / np.sqrt(rotate)
    return Change(mean.astype(np.float32), gain.astype(np.float32), rotate, centre)
