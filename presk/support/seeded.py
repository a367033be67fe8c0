"""An entry's inputs and a module's initial parameters, drawn from a key."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from presk.support import keys
from presk.support.diagnostics import error
from presk.support.hyperparameters import Number
from presk.support.memory import require_memory
from presk.support.signature import (
    Initializer,
    NumberSpec,
    Signature,
    Spec,
    StackSpec,
    TensorSpec,
    TreeSpec,
    TupleSpec,
    leaves,
    walk,
)

Values = dict[str, Any]
"""By the name of a `TensorSpec` or `NumberSpec`: an array, a key's 32 bytes, or a number."""


def draw_inputs(
    signature: Signature, seed: int, dims: Mapping[str, int], given: Collection[str] = ()
) -> Values:
    """The inputs that `seed` gives the entry, less the formals whose leaves are all `given`."""
    values: Values = {}
    wanted = [
        (number, formal.spec)
        for number, formal in enumerate(signature.formals)
        if any(
            isinstance(node, TensorSpec | NumberSpec) and node.name not in given
            for node in walk(formal.spec)
        )
    ]
    _check_memory([leaf for _, spec in wanted for leaf in leaves(spec)], dims)
    for number, spec in wanted:
        values |= draw(spec, keys.split(keys.key(seed), number), dims)
        if signature.kind == "optimizer" and isinstance(spec, TupleSpec):
            values |= {leaf.name: np.square(values[leaf.name]) for leaf in leaves(spec.items[1])}
    return {name: value for name, value in values.items() if name not in given}


def draw(spec: Spec, key: bytes, dims: Mapping[str, int]) -> Values:
    """The value of type `spec` that `key` gives. Of a tree, that is `M.init(key)`."""
    match spec:
        case NumberSpec():
            return {spec.name: _number(spec)}
        case TensorSpec():
            return {spec.name: _tensor(spec, key, dims)}
        case TupleSpec(items):
            drawn = (draw(item, keys.split(key, n), dims) for n, item in enumerate(items))
            return {name: value for values in drawn for name, value in values.items()}
    return dict(zip((leaf.name for leaf in leaves(spec)), initialize(spec, key, dims)))


def initialize(tree: Spec, key: bytes, dims: Mapping[str, int]) -> list[np.ndarray]:
    """The leaves of `M.init(key)`, in order."""
    _check_memory(leaves(tree), dims)
    arrays = [np.empty(leaf.shape(dims)) for leaf in leaves(tree)]
    _fill(tree, key, iter(arrays))
    return arrays


def _fill(spec: Spec, key: bytes, arrays: Iterator[np.ndarray]) -> None:
    if isinstance(spec, TreeSpec):
        for number, (_, member) in enumerate(spec.fields):
            _fill(member, keys.split(key, number), arrays)
    elif isinstance(spec, StackSpec):
        stacked = [next(arrays) for _ in leaves(spec)]
        for layer in range(spec.count if stacked else 0):
            _fill(spec.layer, keys.split(key, layer), (array[layer, ...] for array in stacked))
    else:
        assert isinstance(spec, TensorSpec)
        array = next(arrays)
        array[...] = _initial(spec.initializer or Initializer(), key, array.shape)


def _initial(initializer: Initializer, key: bytes, shape: tuple[int, ...]) -> np.ndarray | float:
    count = math.prod(shape)
    if initializer.kind in ("zeros", "ones") or not count:
        return float(initializer.kind == "ones")
    if initializer.kind == "normal":
        return (keys.normals(key, count) * initializer.std).reshape(shape)
    limit = math.sqrt(6 / (shape[0] + shape[-1] if shape else 2))
    return ((2 * keys.uniforms(key, count) - 1) * limit).reshape(shape)


def _tensor(spec: TensorSpec, key: bytes, dims: Mapping[str, int]) -> np.ndarray | bytes:
    if spec.kind == "key":
        return key
    shape = spec.shape(dims)
    if spec.kind == "mask":
        return np.ones(shape, bool)
    if spec.kind == "real":
        return keys.normals(key, math.prod(shape)).reshape(shape)
    bound = int(spec.bound.evaluate(dims))
    if bound == 0 and math.prod(shape):
        raise error("E7003", f"the input `{spec.name}` cannot be made: no index is below 0")
    if bound > 2**63:
        raise error("E7001", f"the indices of `{spec.name}` go past the limit of 2^63")
    return (keys.uniforms(key, math.prod(shape)) * bound).astype(np.int64).reshape(shape)


def _number(spec: NumberSpec) -> Number:
    if spec.kind in ("int", "bool"):
        return False if spec.kind == "bool" else 0
    value = 1 if spec.default is None else spec.default
    return int(value) if spec.kind == "nat" else float(value)


def _check_memory(tensors: list[TensorSpec], dims: Mapping[str, int]) -> None:
    # An empty tensor counts by its other axes: NumPy and the printer still pay for those.
    elements = sum(math.prod(n or 1 for n in leaf.shape(dims)) for leaf in tensors)
    require_memory(8 * elements, "drawing the inputs")
