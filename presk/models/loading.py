"""Finds each leaf of a parameter tree in a checkpoint, and accounts for every tensor."""

from __future__ import annotations

import re

import numpy as np

from presk.io.checkpoint import Checkpoint
from presk.models.family import Architecture, Weight
from presk.numerics.storage import FLOATS, convert
from presk.runtime.weights import Leaf, Weights, file_identity, shape_of
from presk.support.diagnostics import UsageError
from presk.support.signature import Formal, TreeSpec, leaves

_COMPARED_ROWS = 1024


def load_weights(
    model: str, architecture: Architecture, checkpoint: Checkpoint, formal: Formal
) -> Weights:
    """A changed copy of the family's source may leave out leaves, but not add or reshape them."""
    if not isinstance(formal.spec, TreeSpec):
        raise UsageError(
            f"{model} holds a parameter tree, and the argument `{formal.name}` is none"
        )
    stored = _Tensors(model, architecture, checkpoint).leaves()
    found = {}
    for spec in leaves(formal.spec):
        path = spec.name.removeprefix(f"{formal.name}.")
        if path not in stored:
            raise UsageError(f"{model} has no parameter `{path}`; it has {', '.join(stored)}")
        shape, wanted = shape_of(stored[path]), [length for _, length in spec.axes]
        if len(shape) != len(wanted) or any(
            length.constant not in (None, actual) for length, actual in zip(wanted, shape)
        ):
            raise UsageError(
                f"the parameter `{path}` is [{', '.join(map(str, wanted))}] in the program,"
                f" but {list(shape)} in {model}"
            )
        found[spec.name] = stored[path]
    identity = ([file_identity(path) for path in checkpoint.paths], architecture.weights)
    return Weights(found, identity, checkpoint)


def _arranged(tensor: np.ndarray, weight: Weight) -> np.ndarray:
    if weight.axes is not None:
        dropped = [axis for axis in range(tensor.ndim) if axis not in weight.axes]
        return tensor.transpose(*dropped, *weight.axes)[(0,) * len(dropped)]
    tensor = tensor[..., slice(*weight.columns)] if weight.columns else tensor
    return tensor.T if weight.transposed else tensor


class _Tensors:
    def __init__(self, model: str, architecture: Architecture, checkpoint: Checkpoint) -> None:
        self._model, self._architecture, self._checkpoint = model, architecture, checkpoint
        self._stored_names: dict[str, str] = {}
        for stored in checkpoint.names:
            twin = self._stored_names.setdefault(architecture.plain_name(stored), stored)
            if twin != stored:
                raise UsageError(f"{model} has both `{twin}` and `{stored}`")
        self._used: set[str] = set()

    def leaves(self) -> dict[str, Leaf]:
        found: dict[str, Leaf] = {
            path: self._stack(weight) if weight.is_stacked else self._view(weight, weight.name)
            for path, weight in self._architecture.weights.items()
        }
        for name, stored in self._stored_names.items():
            if name not in self._used and not re.fullmatch(self._architecture.unused, name):
                raise UsageError(
                    f"{self._model}: the tensor `{stored}` is no part of the model"
                    " that config.json describes"
                )
        return found

    def _stack(self, weight: Weight) -> Leaf:
        layers = range(self._architecture.layers) if weight.layers is None else weight.layers
        if not layers:
            shape = _arranged(np.broadcast_to(np.float32(0), weight.shape), weight).shape
            return np.zeros((0, *shape), np.float32)
        return [self._view(weight, weight.name.format(n)) for n in layers]

    def _view(self, weight: Weight, name: str) -> np.ndarray:
        names = [each for each in (name, weight.alias) if each in self._stored_names]
        if not names:
            tied = f" (and so is `{weight.alias}`, to which it is tied)" if weight.alias else ""
            raise UsageError(f"{self._model}: the tensor `{name}` is missing{tied}")
        tensor, *twins = (self._tensor(each, weight.shape) for each in names if each)
        if twins and not self._are_equal(tensor, twins[0]):
            raise UsageError(
                f"{self._model}: the tensors `{name}` and `{weight.alias}` differ, though"
                " `tie_word_embeddings` says that they are one"
            )
        return _arranged(tensor, weight)

    def _tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        self._used.add(name)
        tensor = self._checkpoint.tensor(self._stored_names[name])
        if tensor.shape != shape:
            raise UsageError(
                f"{self._model}: the tensor `{self._stored_names[name]}` has the shape"
                f" {list(tensor.shape)}, but config.json calls for {list(shape)}"
            )
        return tensor

    def _are_equal(self, first: np.ndarray, second: np.ndarray) -> bool:
        for start in range(0, len(first), _COMPARED_ROWS):
            a, b = (tensor[start : start + _COMPARED_ROWS] for tensor in (first, second))
            if a.dtype != b.dtype:
                a, b = convert(a, FLOATS["f64"]), convert(b, FLOATS["f64"])
            equal = a.tobytes() == b.tobytes()
            self._checkpoint.release()
            if not equal:
                return False
        return True
