"""An entry's values as `presk run` prints them: as text, as JSON, or as bit patterns."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from presk.io.values import Atom
from presk.support.decimals import format_float, shortest
from presk.support.memory import require_memory
from presk.support.signature import NumberSpec, Spec, StackSpec, TensorSpec, TreeSpec, TupleSpec

_MEMORY_PER_ELEMENT = 128


def require_printable(tensors: list[TensorSpec], dims: Mapping[str, int]) -> None:
    count = sum(math.prod(length or 1 for length in tensor.shape(dims)) for tensor in tensors)
    require_memory(count * _MEMORY_PER_ELEMENT, f"printing {count:,} numbers, which --out saves,")


class Printer:
    """Each method takes one value per atom of its `spec`."""

    def __init__(self, digits: int, dims: Mapping[str, int]) -> None:
        self._digits, self._dims = digits, dims

    def text(self, spec: Spec, values: list[Any]) -> str:
        """`TYPE = VALUE`."""
        head, body = self._text(spec, iter(values), "")
        return f"{head} = {body}"

    def json(self, spec: Spec, values: list[Any]) -> Any:
        return _structure(spec, iter(values), self._json)

    def codes(self, spec: Spec, values: list[Any], formats: list[str]) -> Any:
        """`formats` has one for each real tensor."""
        return _structure(spec, iter(values), partial(self._codes, iter(formats)))

    def _text(self, spec: Spec, values: Iterator[Any], indent: str) -> tuple[str, str]:
        match spec:
            case StackSpec():
                return self._text(spec.layer, values, indent)
            case TreeSpec():
                inner = indent + "  "
                lines = [
                    f"{inner}{n} = {self._text(s, values, inner)[1]}\n" for n, s in spec.fields
                ]
                return "params", f"{{\n{''.join(lines)}{indent}}}"
            case TupleSpec():
                items = [self._text(item, values, indent) for item in spec.items]
                heads, bodies = (", ".join(item[part] for item in items) for part in (0, 1))
                return f"({heads})", f"({bodies})"
        value = next(values)
        if isinstance(spec, NumberSpec):
            return spec.kind, shortest(value) if isinstance(value, float) else _plain(value)
        if spec.kind == "key":
            return "key", f"{_key(value)}…"
        names = (f"{name}: " if name else "" for name, _ in spec.axes)
        axes = f"[{', '.join(f'{name}{length}' for name, length in zip(names, value.shape))}]"
        head = {"real": "ℝ", "mask": "bool"}.get(spec.kind) or f"idx[{self._bound(spec)}]"
        words = self._elements(spec, value)
        body = _nested(
            words if spec.kind == "real" else list(map(_plain, words)), value.shape, _row
        )
        return head + axes, f"{axes} {body}" if value.ndim else body

    def _json(self, spec: TensorSpec, value: np.ndarray) -> dict[str, Any]:
        data = _nested(self._elements(spec, value), value.shape, list)
        return self._described(spec, value) | {"data": data}

    def _codes(self, formats: Iterator[str], spec: TensorSpec, value: np.ndarray) -> dict[str, Any]:
        from presk.io.pskd.codes import bit_patterns
        from presk.numerics.formats import parse_format

        format = parse_format({"idx": "i32", "mask": "i8"}.get(spec.kind) or next(formats))
        require_memory(value.size * _MEMORY_PER_ELEMENT, f"printing `{spec.name}` (--out saves it)")
        digits = -(-format.bits // 4)
        codes = [f"{code:0{digits}x}" for code in bit_patterns(value.ravel(), format).tolist()]
        return self._described(spec, value) | {"codes": codes, "format": str(format)}

    def _described(self, spec: TensorSpec, value: np.ndarray) -> dict[str, Any]:
        axes = [{"len": n, "name": name} for (name, _), n in zip(spec.axes, value.shape)]
        return {"axes": axes} | ({"bound": self._bound(spec)} if spec.kind == "idx" else {})

    def _bound(self, spec: TensorSpec) -> int:
        return int(spec.bound.evaluate(self._dims))

    def _elements(self, spec: TensorSpec, value: np.ndarray) -> list[Any]:
        """Row-major; reals as text."""
        require_printable([spec], self._dims)
        elements = value.ravel().tolist()
        if spec.kind != "real":
            return elements
        if value.dtype == object:
            from presk.interp import format_real

            return [format_real(real, self._digits) for real in elements]
        return [format_float(real, self._digits) for real in elements]


def _structure(
    spec: Spec, values: Iterator[Any], tensor: Callable[[TensorSpec, np.ndarray], Any]
) -> Any:
    match spec:
        case StackSpec():
            return _structure(spec.layer, values, tensor)
        case TreeSpec():
            return {name: _structure(member, values, tensor) for name, member in spec.fields}
        case TupleSpec():
            return [_structure(item, values, tensor) for item in spec.items]
    return _atom(spec, next(values), tensor)


def _atom(atom: Atom, value: Any, tensor: Callable[[TensorSpec, np.ndarray], Any]) -> Any:
    if isinstance(atom, NumberSpec):
        return value if math.isfinite(value) else str(value)
    return _key(value) if atom.kind == "key" else tensor(atom, value)


def _nested(elements: list[Any], shape: tuple[int, ...], row: Callable[[list[Any]], Any]) -> Any:
    for axis in reversed(range(len(shape))):
        length = shape[axis]
        rows = range(math.prod(shape[:axis]))
        elements = [row(elements[n * length : (n + 1) * length]) for n in rows]
    return elements[0]


def _row(items: list[str]) -> str:
    return f"[{', '.join(items)}]"


def _plain(value: int | bool) -> str:
    return str(value).lower()


def _key(key: bytes) -> str:
    return f"key {key[:4].hex()}"
