"""From statistics to the error of each matrix, and from their widths to a realization."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np

from presk.driver.options import Options
from presk.numerics.quantizers import Codes
from presk.numerics.realization import plain_record
from presk.numerics.rewrites import BIAS, CENTRE, GAIN, MEAN, ROTATION
from presk.runtime.codes import Rounded, write_codes
from presk.runtime.weights import Weights
from presk.tune.calibration import digest
from presk.tune.folding import Change, hadamard
from presk.tune.memo import Memo
from presk.tune.rounding import COLUMNS, factor, round_matrix
from presk.tune.statistics import Batch, Group, Reader, collect
from presk.tune.subject import Progress, Sample
from presk.tune.triangles import Triangle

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
    feedback: Triangle


@dataclass(frozen=True)
class _Reader:
    name: str
    over: int
    is_stack: bool
    is_looked_up: bool


@dataclass(frozen=True)
class _Input:
    """The matrices that multiply one value."""

    readers: list[_Reader]
    losses: list[np.ndarray]
    """For each reader, as in `Item`."""
    layers: list[_Layer]
    is_centred: bool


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
    memo: Memo | None = None,
) -> Plan:
    """The loss is on the first real result: the KL divergence of its softmax with `logits`, else
    half its squared error. `group` weights share a scale; sums that it does not divide stay out.
    """
    samples = [Sample(dict(values), dict(dims)) for values, dims in batches]
    name = "plan", digest(samples), [sorted(s.dims.items()) for s in samples], logits, group, rotate
    if memo is not None and (arrays := memo.get(name)) is not None:
        return Plan(_from_arrays(arrays, rotate), weights, group, rotate, progress)
    multiple, inputs = max(group, rotate), []
    groups = collect(path, options, weights, batches, logits, multiple, threads, progress)
    for number, each in enumerate(groups, 1):
        tell = partial(_tell_layer, progress, f"factoring covariances, {number} of {len(groups)}")
        inputs.append(_factored(each, weights, logits, group, rotate, tell))
    if memo is not None:
        memo.put(_to_arrays(inputs), name)
    return Plan(inputs, weights, group, rotate, progress)


def _tell_layer(progress: Progress, step: str, layer: int) -> None:
    progress(step + f", layer {layer + 1}" * (layer > 0))


def _columns(
    weights: Weights, reader: Reader | _Reader, layer: int, outputs: slice | np.ndarray
) -> np.ndarray:
    """[depth, outputs]"""
    part = (outputs,) if reader.over else (slice(None), outputs)
    matrix = weights.floats(reader.name, layer if reader.is_stack else None, part)
    return matrix.T if reader.over else matrix


def _pieces(weights: Weights, reader: Reader | _Reader, layer: int) -> Iterator[np.ndarray]:
    """A matrix, some columns at a time: a head in `float32` may take gigabytes."""
    for start in range(0, weights.shapes()[reader.name][-1 - reader.over], COLUMNS):
        yield _columns(weights, reader, layer, slice(start, start + COLUMNS))


def _factored(
    group: Group,
    weights: Weights,
    logits: bool,
    size: int,
    rotate: int,
    tell: Callable[[int], None],
) -> _Input:
    """`size` weights share a scale."""
    is_centred = logits and len(group.readers) == 1 and group.readers[0].is_head
    layers, losses = [], [np.empty_like(reader.sensitivity) for reader in group.readers]
    while group.moments:
        number, (mean, covariance) = len(layers), group.moments.pop(0).result()
        tell(number)
        pieces = (piece for reader in group.readers for piece in _pieces(weights, reader, number))
        _regularize(covariance, group)
        change = _balance(mean, covariance, pieces, rotate, is_centred)
        covariance = change.covariance(covariance)
        feedback, costs = factor(covariance)
        del covariance
        # A group's weights share a scale, and so the size of their errors.
        costs = costs.reshape(-1, size).mean(1).repeat(size).astype(np.float32)
        for reader, loss in zip(group.readers, losses):
            folded = map(change.weights, _pieces(weights, reader, number))
            variance = np.concatenate([costs @ np.square(each, out=each) for each in folded])
            loss[number] = reader.sensitivity[number] / max(group.positions, 1) * variance / 2
        layers.append(_Layer(change, feedback))
    readers = [_Reader(r.name, r.over, r.is_stack, r.lookup is not None) for r in group.readers]
    return _Input(readers, losses, layers, is_centred)


def _to_arrays(inputs: list[_Input]) -> list[np.ndarray]:
    facts = [(list(map(astuple, x.readers)), len(x.layers), x.is_centred) for x in inputs]
    arrays = [np.frombuffer(json.dumps(facts).encode(), np.uint8)]
    for each in inputs:
        arrays += each.losses
        for layer in each.layers:
            change = layer.change
            arrays += [change.mean, change.gain, change.centre, layer.feedback.data]
    return arrays


def _from_arrays(arrays: list[np.ndarray], rotate: int) -> list[_Input]:
    inputs, rest = [], iter(arrays[1:])
    for readers, count, is_centred in json.loads(arrays[0].tobytes()):
        losses, layers = list(islice(rest, len(readers))), []
        for _ in range(count):
            mean, gain, centre, feedback = islice(rest, 4)
            layers.append(_Layer(Change(mean, gain, rotate, centre), Triangle(len(mean), feedback)))
        inputs.append(_Input([_Reader(*each) for each in readers], losses, layers, is_centred))
    return inputs


class Plan:
    def __init__(
        self, inputs: list[_Input], weights: Weights, group: int, rotate: int, progress: Progress
    ) -> None:
        self._inputs, self._weights = inputs, weights
        self._group, self._rotate, self._progress = group, rotate, progress
        self._layers = {reader.name: x.layers for x in inputs for reader in x.readers}
        self._rounded: dict[str, tuple[np.ndarray, Codes]] = {}
        """Each parameter's latest widths, [layers, outputs], and its codes at those."""
        self._biases: dict[str, list[np.ndarray]] = {}
        self.items = [
            Item(r.name, x.layers[0].feedback.size, len(loss), loss, r.over == 1 and not r.is_stack)
            for x in inputs
            for r, loss in zip(x.readers, x.losses)
        ]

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
        for group in self._inputs:
            if not (readers := [reader for reader in group.readers if reader.name in bits]):
                continue
            rewrite = {
                "weights": [r.name for r in readers],
                "balance": True,
                "rotate": self._rotate,
            }
            rewrites.append(rewrite | ({"centre": True} if group.is_centred else {}))
            tensors |= self._folded(group, readers)
            for reader in readers:
                tensors[reader.name] = rounded = self._round(reader, bits[reader.name])
                runs = [list(run) for run in rounded.runs]
                quant[reader.name] = {
                    "bits": runs if runs[1:] else runs[0][1],
                    "over": reader.over - 2,
                    "group": self._group,
                    "activations": activations,
                }
        codes = write_codes(out, tensors, {name: self._weights.leaf(name) for name in quant})
        file = {"file": codes.path, "sha256": codes.sha256}
        return plain_record("f32") | {"rewrites": rewrites, "quant": quant, "codes": file}

    def _folded(self, group: _Input, readers: list[_Reader]) -> dict[str, np.ndarray]:
        """The float tensors that the rewrite of `readers` adds."""
        first = readers[0]
        changes = [layer.change for layer in self._layers[first.name]]
        by_layer = {
            first.name + MEAN: [change.mean for change in changes],
            first.name + GAIN: [change.gain for change in changes],
        }
        for reader in readers:
            if reader.name not in self._biases:
                self._biases[reader.name] = [
                    np.concatenate(list(map(change.bias, _pieces(self._weights, reader, number))))
                    for number, change in enumerate(changes)
                ]
            by_layer[reader.name + BIAS] = self._biases[reader.name]
        if group.is_centred and first.is_looked_up:
            by_layer[first.name + CENTRE] = [changes[0].centre]
        tensors = {n: np.stack(each) if first.is_stack else each[0] for n, each in by_layer.items()}
        return tensors | (
            {first.name + ROTATION: hadamard(self._rotate)} if self._rotate > 1 else {}
        )

    def _round(self, reader: _Reader, bits: int | np.ndarray) -> Rounded:
        shape = self._weights.shapes()[reader.name]
        first = np.broadcast_to(bits, shape[:1])
        layers, outputs = len(self._layers[reader.name]), shape[-1 - reader.over]
        if reader.is_stack or reader.over:
            widths = np.broadcast_to(
                first[:, None] if reader.is_stack else first, (layers, outputs)
            )
        else:
            (width,) = set(first.tolist())
            widths = np.full((layers, outputs), width)
        if reader.name not in self._rounded:
            groups = list(shape)
            groups[reader.over - 2] //= self._group
            empty = Codes(np.empty(shape, np.int8), np.empty(groups, np.float16))
            self._rounded[reader.name] = np.zeros(widths.shape), empty
        for number, row in enumerate(widths):
            _tell_layer(self._progress, f"rounding {reader.name}", number)
            self._round_layer(reader, number, row)
        runs = tuple((len(list(run)), width) for width, run in groupby(first.tolist()))
        return Rounded(self._rounded[reader.name][1], runs)

    def _round_layer(self, reader: _Reader, number: int, widths: np.ndarray) -> None:
        """Only the outputs whose width has changed since the last call are rounded again."""
        layer, (before, whole) = self._layers[reader.name][number], self._rounded[reader.name]
        own = (part[number] if reader.is_stack else part for part in whole)
        codes, scales = (part.T if reader.over else part for part in own)
        stale = widths != before[number]
        for width in np.unique(widths[stale]).tolist():
            chosen = np.flatnonzero(stale & (widths == width))
            for some in np.array_split(chosen, -(-len(chosen) // COLUMNS)):
                is_run = some[-1] - some[0] < len(some)
                columns = slice(some[0], some[-1] + 1) if is_run else some
                folded = layer.change.weights(_columns(self._weights, reader, number, columns))
                rounded = round_matrix(folded, width, self._group, layer.feedback)
                codes[:, columns], scales[:, columns] = rounded
                before[number, columns] = width


def _regularize(covariance: np.ndarray, group: Group) -> None:
    """Adds what errors cost the lookups, and distrusts correlations as far as rows are few."""
    for reader in group.readers:
        if reader.lookup is not None and (total := reader.sensitivity.sum()):
            covariance += reader.lookup / total
    diagonal = np.maximum(covariance.diagonal(), 0)
    floor = 0.1 * np.median(diagonal) + 1e-6 * diagonal.mean() or 1.0
    distrust = max(group.depth / (2 * max(group.weighed, 1)), 0.01)
    np.fill_diagonal(covariance, diagonal + (diagonal + floor) * distrust)


def _balance(
    mean: np.ndarray,
    covariance: np.ndarray,
    pieces: Iterator[np.ndarray],
    rotate: int,
    centred: bool,
) -> Change:
    """Gains that make a channel of the input as large as its weights."""
    sums, squares, outputs = np.zeros(len(mean)), np.zeros(len(mean)), 0
    for piece in pieces:
        sums += piece.sum(1, np.float64) if centred else 0
        squares += np.einsum("kn,kn->k", piece, piece, dtype=np.float64)
        outputs += piece.shape[1]
    centre = (sums / outputs).astype(np.float32)
    power = np.maximum(squares / outputs - centre**2, 0)
    gain = ((power + (1e-6 * power.mean() or 1.0)) / covariance.diagonal()) ** 0.25
    # With R, which is not normalized, this leaves the weights their size: their scales are `f16`.
    gain = np.clip(gain / np.median(gain), _LEAST_GAIN, 1 / _LEAST_GAIN) / np.sqrt(rotate)
    return Change(mean.astype(np.float32), gain.astype(np.float32), rotate, centre)
