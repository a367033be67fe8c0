"""Computes a program's constants, and packs them into the images of its channels."""

from __future__ import annotations

import math

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from presk.dialects import engine
from presk.dialects.core.structure import only_function, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import span_of
from presk.engine import arithmetic, layout
from presk.engine.layout import GROUP
from presk.engine.program import EngineProgram
from presk.engine.tables import LANES, LINE, TensorFormat
from presk.interp.floats import ConstantFolder
from presk.runtime.weights import Weights
from presk.support import step
from presk.support.diagnostics import UsageError, error
from presk.support.memory import require_memory
from presk.targets.engine.parameters import Parameters

_TOP_CODES = {TensorFormat.INT8: 127, TensorFormat.INT4: 7}
_PIECE_ROWS = 1024


class Images:
    def __init__(self, module: ModuleOp, program: EngineProgram, weights: Weights) -> None:
        self._op, self._program = engine.only_program(module), program
        function = only_function(module)
        self._arguments, self._results = function.arguments, yielded(function.block)
        self._parameters = Parameters(weights, self._op["realize"] or "f32")
        self._dims = {step.ROWS: program.ctx}
        self._fold = ConstantFolder(self._argument, self._dims)

    def _argument(self, value: SSAValue, layer: tuple[int, ...]) -> np.ndarray:
        name, axes = self._arguments[value].name, tensor_of(value).axes
        if name == step.POSITIONS:
            return np.arange(self._program.ctx)[layer]
        shape = tuple(int(axis.length.evaluate(self._dims)) for axis in axes)
        return self._parameters.read(name, shape, [axis.name for axis in axes], layer)

    def _constant(self, number: int, *shape: int) -> np.ndarray:
        """In a `shape` whose first length is free."""
        if not 0 <= number < len(self._results):
            raise UsageError(f"the program names the constant {number}, which is not defined")
        array = self._fold(self._results[number])
        if array.size % math.prod(shape):
            raise UsageError(f"the constant {number} does not have the size that its reader says")
        return array.reshape(-1, *shape)

    def embedding(self) -> np.ndarray:
        table = self._constant(self._op.ops[0]["values"], self._program.hidden)
        return np.ascontiguousarray(table, "<f4")

    def channels(self) -> list[np.ndarray]:
        sizes = self._program.channel_lines
        require_memory(LINE * sum(sizes), "the images of the channels")
        images = [np.zeros((size, LINE), np.uint8) for size in sizes]
        for tensor in self._op.all(engine.TensorOp):
            for image, lines in zip(images, layout.deal(self._tensor(tensor), len(images))):
                image[tensor["line"] : tensor["line"] + len(lines)] = lines
        for vector in self._op.all(engine.VectorOp):
            lines = self._vector(vector)
            channels, within = self._program.config.place(vector["line"] + np.arange(len(lines)))
            for channel, image in enumerate(images):
                image[within[channels == channel]] = lines[channels == channel]
        return images

    def _vector(self, vector: engine.VectorOp) -> np.ndarray:
        parts, positions = [], vector["positions"] or 1
        for run in engine.runs_of(vector["runs"]):
            constant = self._constant(run.constant)
            moves = any(n.variables for n in tensor_of(self._results[run.constant]).lengths)
            part = constant.reshape(positions if moves else 1, -1)[:, _indices(run)]
            parts.append(np.broadcast_to(part, (positions, run.length)))
        with np.errstate(over="ignore"):
            values = np.concatenate(parts, axis=1).astype("<f4", order="C")
        return arithmetic.padded(values, LANES).view(np.uint8).reshape(-1, LINE)

    def _tensor(self, tensor: engine.TensorOp) -> np.ndarray:
        format, _, n, k = tensor.entry

        def matrix(field: str) -> np.ndarray:
            return self._constant(tensor[field], n, k)[tensor["part"] or 0]

        if tensor["codes"] is not None:
            has_scales = tensor["scales"] is not None
            scales = matrix("scales")[:, ::GROUP] if has_scales else np.ones((n, -(-k // GROUP)))
            return layout.pack_codes(matrix("codes"), scales, format)
        values = matrix("values") if tensor["picks"] is None else _picking(tensor)
        if format == TensorFormat.F32:
            return layout.pack_floats(values)
        pieces = np.split(values, range(_PIECE_ROWS, n, _PIECE_ROWS))
        rounded = [_rounded(piece, _TOP_CODES[TensorFormat(format)]) for piece in pieces]
        if not all(np.isfinite(scales).all() for _, scales in rounded):
            message = "these weights hold inf or nan, or are too large for a scale in f16"
            raise error("E7007", message, span_of(tensor))
        return np.concatenate([layout.pack_codes(*each, format) for each in rounded])


def _indices(run: engine.Run) -> np.ndarray:
    return run.start + run.step * np.arange(run.length)


def _picking(tensor: engine.TensorOp) -> np.ndarray:
    matrix, row = np.zeros((tensor["n"], tensor["k"]), np.float32), 0
    for run in engine.runs_of(tensor["picks"]):
        matrix[row + np.arange(run.length), _indices(run)] = run.constant >= 0
        row += run.length
    return matrix


@np.errstate(all="ignore")
def _rounded(matrix: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    """To nearest, with each block's largest magnitude over `top` as its scale."""
    blocks = arithmetic.padded(matrix.astype(np.float32), GROUP).reshape(len(matrix), -1, GROUP)
    scales = (np.abs(blocks).max(axis=2) / np.float32(top)).astype(np.float16)
    steps = np.where(scales == 0, np.inf, scales).astype(np.float32)[..., None]
    codes = np.rint(blocks / steps).clip(-top, top).astype(np.int8)
    return codes.reshape(len(matrix), -1)[:, : matrix.shape[1]], scales
