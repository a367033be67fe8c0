"""How the values of an entry are named and typed outside it: in files and in Python."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from presk.support.diagnostics import PreskError, error
from presk.support.hyperparameters import Number
from presk.support.keys import KEY_BYTES
from presk.support.memory import require_memory
from presk.support.signature import NumberSpec, Spec, StackSpec, TensorSpec, TreeSpec, TupleSpec

Atom = TensorSpec | NumberSpec

_KINDS = {"real": "reals", "idx": "indices", "mask": "a mask"}


def paths(spec: Spec, path: str = "") -> Iterator[tuple[str, Atom]]:
    """Each tensor and hyperparameter of `spec` in order, with its path: `blocks.w`, `1.0`."""
    match spec:
        case TupleSpec(items):
            members = [(str(number), item) for number, item in enumerate(items)]
        case TreeSpec():
            members = spec.fields
        case StackSpec():
            yield from paths(spec.layer, path)
            return
        case _:
            yield path, spec
            return
    for name, member in members:
        yield from paths(member, f"{path}.{name}" if path else name)


def atoms(spec: Spec) -> list[Atom]:
    return [atom for _, atom in paths(spec)]


def is_tree(spec: Spec) -> bool:
    return isinstance(spec, TreeSpec | StackSpec)


def convert(atom: Atom, array: np.ndarray, code: str, place: str = "") -> Any:
    """What the backends take for `atom`. An array of another kind is the error `code`."""
    if isinstance(atom, NumberSpec):
        return _number(atom, array, code, place)
    if atom.kind == "key":
        if array.dtype != np.uint8 or array.shape != (KEY_BYTES,):
            raise error(code, f"{place}`{atom.name}` must be a key of {KEY_BYTES} bytes")
        return array.tobytes()
    kind = array.dtype.kind
    if atom.kind == "real" and is_float(array.dtype):
        if kind == "f" and array.itemsize in (4, 8) and array.dtype.isnative:
            return array
        return array.astype(np.float64 if array.itemsize > 4 else np.float32)
    if (atom.kind, kind) in (("idx", "i"), ("idx", "u"), ("mask", "b")):
        return array
    if atom.kind == "mask" and kind in "iu" and _has_only_bits(array):
        return array.astype(bool)
    message = f"{place}`{atom.name}` holds {array.dtype.name}, and the entry takes"
    raise error(code, f"{message} {_KINDS[atom.kind]}")


def _has_only_bits(array: np.ndarray) -> bool:
    return array.min(initial=0) >= 0 and array.max(initial=0) <= 1


def loaded(path: str, arrays: Sequence[tuple[Atom, np.ndarray]]) -> list[Any]:
    """`convert` for the arrays of a file. No result is a view of a mapped one."""
    sizes = (x.size * max(x.itemsize, 4 * is_float(x.dtype)) for _, x in arrays)
    require_memory(sum(sizes), f"reading {path}")
    values = (convert(atom, array, "E9005", f"{path}: ") for atom, array in arrays)
    return [
        np.require(x, x.dtype.newbyteorder("="), ["A", "W"]) if isinstance(x, np.ndarray) else x
        for x in values
    ]


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name.startswith(("bfloat", "float"))


def _number(atom: NumberSpec, array: np.ndarray, code: str, place: str) -> Number:
    value: Any = array.item() if array.ndim == 0 else array
    if atom.kind in ("f64", "rat") and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if (atom.kind, type(value)) in (("bool", bool), ("int", int)):
        return value
    if atom.kind == "nat" and type(value) is int and value >= 0:
        return value
    raise error(code, f"{place}`{atom.name}` must be one `{atom.kind}`")


def naming_error(
    code: str, place: str, wanted: Mapping[str, Atom], missing: Sequence[str], extra: Sequence[str]
) -> PreskError:
    """For a set of named tensors that lacks the names `missing` and has the names `extra`."""
    faults = [f"lacks {_listed(missing)}"] * bool(missing)
    faults += [f"has {_listed(extra)}, which the entry does not take"] * bool(extra)
    return error(code, f"{place} {', and '.join(faults)}; the names are {_listed(list(wanted), 8)}")


def _listed(names: Sequence[str], limit: int = 3) -> str:
    shown = ", ".join(f"`{name}`" for name in names[:limit]) or "none"
    return shown + f" and {len(names) - limit} more" * (len(names) > limit)
