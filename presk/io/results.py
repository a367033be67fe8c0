"""An entry's result as a file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from presk.io.arrays import SUFFIXES, suffix_of, write_arrays
from presk.io.pskd.codes import format_of
from presk.io.pskd.samples import write_samples
from presk.io.pskd.types import Leaf, SampleType, format_type
from presk.io.values import Atom, atoms, is_tree, paths
from presk.io.weights import RESULT
from presk.support.diagnostics import UsageError
from presk.support.files import require_destinations
from presk.support.signature import NumberSpec, Spec, StackSpec, TreeSpec, TupleSpec


def check_destination(path: str, spec: Spec) -> None:
    """Refuses, before the work is done, a file that could not take the result."""
    if not suffix_of(path) and not path.lower().endswith(".psk.d"):
        raise UsageError(f"cannot tell the format of {path}: use .psk.d, {', '.join(SUFFIXES)}")
    require_destinations(path)
    if suffix_of(path) == ".npy" and (count := len(atoms(spec))) != 1:
        raise UsageError(f"{path} can hold one tensor, and the result has {count}; use .npz")


def write_result(path: str, spec: Spec, values: Sequence[Any], dims: Mapping[str, int]) -> None:
    """`values` are those of `atoms(spec)`. In a `.psk.d` file they are one sample."""
    check_destination(path, spec)
    arrays = [np.frombuffer(v, np.uint8) if isinstance(v, bytes) else np.asarray(v) for v in values]
    if suffix_of(path):
        names = (name for name, _ in paths(spec, "" if is_tree(spec) else RESULT))
        write_arrays(path, dict(zip(names, arrays)))
        return
    layout = [_leaf(atom, array, dims) for atom, array in zip(atoms(spec), arrays)]
    text = f"params {_module(spec)}" if is_tree(spec) else format_type(_nested(spec, iter(layout)))
    batches = [[array[None] for array in arrays]] if arrays else []
    write_samples(path, text, layout, 1, batches, [format_of(array.dtype) for array in arrays])


def _leaf(atom: Atom, array: np.ndarray, dims: Mapping[str, int]) -> Leaf:
    if isinstance(atom, NumberSpec):
        return Leaf("mask", (), 2) if atom.kind == "bool" else Leaf("real")
    if atom.kind == "key":
        return Leaf("idx", array.shape, 256)
    bound = max(int(atom.bound.evaluate(dims)), 1) if atom.kind == "idx" else 2
    return Leaf(atom.kind, array.shape, bound, tuple(name for name, _ in atom.axes))


def _module(spec: Spec) -> str:
    if isinstance(spec, StackSpec):
        return _module(spec.layer)
    assert isinstance(spec, TreeSpec)
    return spec.module or "Model"


def _nested(spec: Spec, layout: Iterator[Leaf]) -> SampleType:
    if isinstance(spec, TupleSpec):
        return tuple(_nested(item, layout) for item in spec.items)
    return tuple(next(layout) for _ in atoms(spec)) if is_tree(spec) else next(layout)
