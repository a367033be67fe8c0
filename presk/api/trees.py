"""Between Python's nested values and an entry's flat ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from presk.io.values import Atom, convert, naming_error, paths
from presk.support.diagnostics import error
from presk.support.seeded import Values
from presk.support.signature import NumberSpec, Signature, Spec, TensorSpec, TupleSpec


def bind_call(signature: Signature, arguments: Sequence[Any], named: Mapping[str, Any]) -> Values:
    """The flat values of a call. Only their shapes are left to check."""
    names = [formal.name for formal in signature.formals]
    given = dict(zip(names, arguments)) | dict(named)
    fault = f"was given {len(arguments)}" if len(arguments) > len(names) else None
    for name in named:
        if name not in names[len(arguments) :]:
            fault = f"was given `{name}`" + " twice" * (name in names)
    values: Values = {}
    for formal in signature.formals:
        if fault is None and formal.name in given:
            _flatten(formal.spec, given[formal.name], formal.name, values)
        elif isinstance(formal.spec, NumberSpec) and formal.spec.default is not None:
            values[formal.name] = formal.spec.default
        else:
            fault = fault or f"lacks `{formal.name}`"
    if fault:
        takes = f"`{signature.entry}` takes the arguments ({', '.join(names)})"
        raise error("E7001", f"{takes}, and {fault}")
    return values


def tensors_of(specs: Sequence[Spec]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Lists what arguments have for their atoms. It raises `LookupError` if they have no such."""
    parts: list[Any] = []
    for spec in specs:
        if isinstance(spec, TupleSpec):
            parts.append(tensors_of(spec.items))
        else:
            parts.append(None if isinstance(spec, Atom) else [path for path, _ in paths(spec)])

    def tensors(arguments: Sequence[Any]) -> Sequence[Any]:
        if type(arguments) is not tuple or len(arguments) != len(parts):
            raise LookupError
        flat = []
        for part, given in zip(parts, arguments):
            if part is None:
                flat.append(given)
            elif not isinstance(part, list):
                flat += part(given)
            elif type(given) is dict and len(given) == len(part):
                flat += [given[path] for path in part]
            else:
                raise LookupError
        return flat

    return tensors


def python_value(spec: Spec, values: Iterator[Any]) -> Any:
    """One value per atom of `spec`, in tuples and dicts. Exact reals are rounded to binary64."""
    if isinstance(spec, TupleSpec):
        return tuple(python_value(item, values) for item in spec.items)
    if not isinstance(spec, TensorSpec | NumberSpec):
        return {path: python_value(atom, values) for path, atom in paths(spec)}
    if isinstance(value := next(values), np.ndarray) and value.dtype == object:
        from presk.interp import to_float64

        return to_float64(value)
    return value


def argument_value(atom: Atom, value: Any) -> Any:
    """What the backends take for one tensor or hyperparameter that Python gave."""
    return convert(atom, _array(atom, value), "E7001")


def _flatten(spec: Spec, value: Any, name: str, values: Values) -> None:
    if isinstance(spec, TensorSpec | NumberSpec):
        values[spec.name] = argument_value(spec, value)
    elif isinstance(spec, TupleSpec):
        if not isinstance(value, tuple | list) or len(value) != len(spec.items):
            raise error("E7001", f"`{name}` must be a tuple of {len(spec.items)}")
        for number, (item, member) in enumerate(zip(spec.items, value)):
            _flatten(item, member, f"{name}.{number}", values)
    elif not isinstance(value, Mapping):
        raise error("E7001", f"`{name}` is a parameter tree: give a dict by leaf path")
    else:
        wanted = dict(paths(spec))
        if value.keys() != wanted.keys():
            missing = [path for path in wanted if path not in value]
            extra = [str(path) for path in value if path not in wanted]
            raise naming_error("E7001", f"`{name}`", wanted, missing, extra)
        for path, atom in wanted.items():
            _flatten(atom, value[path], atom.name, values)


def _array(atom: Atom, value: Any) -> np.ndarray:
    if type(value) is not np.ndarray:
        try:
            value = _foreign(value)
        except (TypeError, ValueError, RuntimeError, BufferError, OverflowError) as failure:
            raise error("E7001", f"`{atom.name}` cannot be read as an array: {failure}") from None
    if atom.kind == "real" and value.dtype.kind in "iu":
        return value.astype(np.float64)
    if atom.kind in ("idx", "mask") and not value.size:
        # NumPy reads an empty list as floats.
        return value.astype(np.int64)
    return value


def _foreign(value: Any) -> np.ndarray:
    if isinstance(value, bytes | bytearray):
        return np.frombuffer(value, np.uint8)
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    # PyTorch will not export a tensor that needs a gradient, and NumPy imports no bfloat16.
    if hasattr(value, "detach"):
        value = value.detach()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()
    return np.from_dlpack(value)
