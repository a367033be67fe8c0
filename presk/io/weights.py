"""An entry's first argument from a file."""

from __future__ import annotations

import math
import os
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from presk.io.arrays import UNNAMED, map_arrays, map_floats, suffix_of
from presk.io.mapped import MappedFile
from presk.io.pskd.header import Header, read_header, width
from presk.io.pskd.samples import read_samples
from presk.io.pskd.types import Leaf, Params, leaves_of
from presk.io.values import Atom, is_tree, loaded, naming_error, paths
from presk.numerics.storage import FLOATS
from presk.support.diagnostics import error
from presk.support.dims import Rational
from presk.support.shapes import bind_shapes
from presk.support.signature import Spec, TensorSpec, leaves

Bound = tuple[dict[str, Any], dict[str, int]]
"""Values by argument name, and the dimensions given together with those that the values fix."""

RESULT = "result"
"""What `run --out` calls a result that is no tree."""


def read_weights(path: str, spec: Spec, dims: Mapping[str, int]) -> Bound:
    """The value of the formal `spec` in a `.psk.d`, `.safetensors`, `.npz` or `.npy` file."""
    if suffix_of(path):
        return bind_arrays(path, _by_name(path, map_arrays(path)[0], spec), dims)
    header, layout, dims = _layout(path, spec, dims)
    arrays = (batch[0, ...] for batch in read_samples(header, 0, 1, layout))
    return bind_arrays(path, list(zip(leaves(spec), arrays)), dims)


def map_weights(path: str, spec: Spec, dims: Mapping[str, int]) -> tuple[Bound, MappedFile] | None:
    """The same as views of the file, in any of `FLOATS`. None unless all are stored as such."""
    if not all(isinstance(atom, TensorSpec) and atom.kind == "real" for _, atom in paths(spec)):
        return None
    if suffix_of(path):
        if (mapped := map_floats(path)) is None:
            return None
        arrays, file = _by_name(path, mapped[0], spec), mapped[1]
    else:
        header, layout, dims = _layout(path, spec, dims)
        header.check_length(layout)
        formats = [str(format) for format in header.formats(layout)]
        if any(leaf.kind != "real" for leaf in layout) or not set(formats) <= FLOATS.keys():
            return None
        arrays, file, offset = [], MappedFile(path), header.offset
        for tensor, leaf, format in zip(leaves(spec), layout, formats):
            arrays.append((tensor, array := file.array(leaf.shape, FLOATS[format], offset)))
            offset += array.nbytes
    shapes = [(atom, array.shape) for atom, array in arrays if isinstance(atom, TensorSpec)]
    bound = bind_shapes(shapes, dims, "E9005", f"{path}: ")
    return ({atom.name: array for atom, array in arrays}, bound), file


def _layout(
    path: str, spec: Spec, dims: Mapping[str, int]
) -> tuple[Header, Sequence[Leaf], Mapping[str, int]]:
    header, tensors = read_header(path), leaves(spec)
    if not header.count:
        raise error("E9003", f"{path} holds no sample")
    if isinstance(header.type, Params):
        if not is_tree(spec):
            raise error("E9005", f"{path} holds `{header.type}`, and the entry takes no tree there")
        dims = _fit_by_size(header, tensors, dims)
        layout = [Leaf("real", tensor.shape(dims)) for tensor in tensors]
    elif len(layout := leaves_of(header.type)) != len(tensors):
        message = f"{path} holds {len(layout)} tensors, and the entry takes {len(tensors)} there"
        raise error("E9005", message)
    return header, layout, dims


def bind_arrays(
    path: str, arrays: Sequence[tuple[Atom, np.ndarray]], dims: Mapping[str, int]
) -> Bound:
    values = {atom.name: value for (atom, _), value in zip(arrays, loaded(path, arrays))}
    shapes = [(a, x.shape) for a, x in arrays if isinstance(a, TensorSpec) and a.kind != "key"]
    return values, bind_shapes(shapes, dims, "E9005", f"{path}: ")


def _by_name(path: str, arrays: dict[str, np.ndarray], spec: Spec) -> list[tuple[Atom, np.ndarray]]:
    wanted = {leaf_path or atom.name: atom for leaf_path, atom in paths(spec)}
    if UNNAMED in arrays and len(wanted) != 1:
        raise error("E9005", f"{path} holds one tensor, and the entry takes {len(wanted)} there")
    found, missing = [], []
    for name, atom in wanted.items():
        spellings = (name, atom.name, *(UNNAMED, RESULT) * (len(wanted) == 1))
        if (spelling := next((s for s in spellings if s in arrays), None)) is None:
            missing.append(name)
        else:
            found.append((atom, arrays.pop(spelling)))
    if not found and missing and os.path.isfile(os.path.join(os.path.dirname(path), "config.json")):
        message = f"{path} does not name its tensors by leaf path, such as `{missing[0]}`"
        raise error("E9005", message, help="if it is a model's, give the model's folder")
    if missing or arrays:
        raise naming_error("E9005", path, wanted, missing, list(arrays))
    return found


def _fit_by_size(
    header: Header, tensors: Sequence[TensorSpec], dims: Mapping[str, int]
) -> dict[str, int]:
    """The file has no shapes, so its length can fix one dimension and no more."""
    lengths = [length for tensor in tensors for _, length in tensor.axes]
    unknown = list(dict.fromkeys(v for n in lengths for v in n.variables if v not in dims))
    if not unknown:
        return dict(dims)
    name = unknown[-1]
    if len(unknown) > 1 or any(length.coefficient(name) < 0 for length in lengths):
        message = f"{header.path} stores no shapes, so it cannot fix {' and '.join(unknown)}"
        raise error("E7001", message, help=f"give --dim {name}=N")
    real = Leaf("real")
    widths = [width(real, stored_as) for stored_as in header.formats([real] * len(tensors))]

    def size(value: int) -> Rational:
        at = {**dims, name: value}
        counts = (math.prod(max(n.evaluate(at), 0) for _, n in t.axes) for t in tensors)
        return header.count * sum(count * each for count, each in zip(counts, widths))

    value = bisect_left(range(2**62), header.data_bytes, key=size)
    if size(value) != header.data_bytes or size(value + 1) == header.data_bytes:
        message = f"the {header.data_bytes:,} bytes of data in {header.path} fix no value of {name}"
        code = "E9003" if size(0) > header.data_bytes else "E9005"
        raise error(code, f"{message}: it is cut short, or was saved at other constants")
    return {**dims, name: value}
