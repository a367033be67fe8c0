"""The parameters as a realization has them: rounded, or as integers with their scales."""

from __future__ import annotations

import numpy as np

from presk.dialects.engine import CODES
from presk.numerics.buffers import SCALES
from presk.numerics.conversions import round_to
from presk.numerics.quantizers import Codes, quantize, round_to_nearest
from presk.numerics.realization import GroupedQuantizer, Quantizer, parse_realization
from presk.numerics.storage import FLOATS, convert
from presk.runtime.codes import Coded, with_codes
from presk.runtime.weights import Weights, shape_of
from presk.support.diagnostics import error


class Parameters:
    def __init__(self, weights: Weights, realize: str) -> None:
        self._realization = parse_realization(realize)
        self._leaves = {name: weights.leaf(name) for name in weights.shapes()}
        if self._realization.codes is not None:
            self._leaves = with_codes(self._leaves, self._realization)
        self._codes: dict[str, Codes] = {}

    def read(
        self, name: str, shape: tuple[int, ...], axes: list[str | None], layer: tuple[int, ...]
    ) -> np.ndarray:
        """`NAME$codes` and `NAME$scales` have the shape of `NAME`."""
        base = name.removesuffix(CODES).removesuffix(SCALES)
        if base not in self._leaves:
            raise error("E9005", f"the weights have no `{base}`")
        if (found := shape_of(self._leaves[base])) != shape:
            raise error("E9005", f"`{base}` has the shape {list(found)}, not {list(shape)}")
        how = self._realization.at_rest(base)
        if not isinstance(how, Quantizer):
            floats = self._floats(base, layer)
            return floats if how is None else round_to(how, [floats.astype(np.float64)])[0]
        if base not in self._codes:
            self._codes[base] = self._quantized(base, how, how.axis(base, axes))
        codes, scales = self._codes[base]
        if name.endswith(CODES):
            return codes[layer]
        scales = scales[tuple(min(index, size - 1) for index, size in zip(layer, scales.shape))]
        for axis, (length, groups) in enumerate(zip(codes[layer].shape, scales.shape)):
            scales = scales if groups in (1, length) else scales.repeat(length // groups, axis)
        scales = np.broadcast_to(scales, codes[layer].shape)
        return scales if name != base else codes[layer] * scales.astype(np.float32)

    def _floats(self, name: str, layer: tuple[int, ...] = ()) -> np.ndarray:
        leaf = self._leaves[name]
        for index in layer:
            leaf = leaf[index]
        return convert(np.asarray(leaf), FLOATS["f32"])

    def _quantized(self, name: str, how: Quantizer, over: int) -> Codes:
        if isinstance(leaf := self._leaves[name], Coded):
            return Codes(*leaf.read())
        floats = self._floats(name)
        if not isinstance(how, GroupedQuantizer):
            return Codes(*quantize(floats, how.bits, how.scheme, over))
        counts, widths = zip(*(how.runs or ((len(floats), how.bits),)))
        parts = zip(np.split(floats, np.cumsum(counts)[:-1]), widths)
        rounded = [round_to_nearest(part, bits, how.group, over) for part, bits in parts]
        return Codes(*map(np.concatenate, zip(*rounded)))
