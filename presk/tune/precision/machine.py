"""What the solver may choose from: a menu, or the formats of a target machine."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from presk.io.records import read_object
from presk.numerics.formats import Affine, Float, Format, Integer, parse_format
from presk.numerics.realization import parse_realization
from presk.support.diagnostics import UsageError
from presk.support.records import at, parse_record, record_of, require_version, typed
from presk.tune.precision.envelope import float_of

VERSION = 1
ANY = "*"
_COMMA_OUTSIDE_PARENTHESES = re.compile(r",(?![^(]*\))")

IntegerWeights = tuple[int, str]
"""Their bits and scheme."""


@dataclass(frozen=True)
class Mode:
    """A way to run a contraction. Without `operands` it multiplies integer codes."""

    name: str
    operands: tuple[Float, ...]
    product: Format
    accum: Format


@dataclass(frozen=True)
class Machine:
    storage: tuple[Float, ...]
    quant: tuple[IntegerWeights, ...] = ()
    scaled: tuple[Mapping[str, Any], ...] = ()
    arith: Mapping[str, Format] = field(default_factory=dict)
    contractions: tuple[Mode, ...] = ()
    order: Mapping[str, Any] | None = None
    name: str | None = None
    """None for a menu."""

    @property
    def default(self) -> Float:
        return max(self.storage, key=lambda format: (format.bits, format.precision))

    def arith_of(self, stored: Float | Affine) -> Format | None:
        name = str(stored.codes if isinstance(stored, Affine) else stored)
        return self.arith.get(name) or self.arith.get(ANY)


def listed(text: str) -> list[str]:
    return [item.strip() for item in _COMMA_OUTSIDE_PARENTHESES.split(text) if item.strip()]


def parse_menu(text: str, scheme: str = "absmax") -> Machine:
    """`scheme` is that of integer weights that name none."""
    items = dict.fromkeys(listed(text))
    try:
        floats = tuple(dict.fromkeys(float_of(x) for x in items if not x.startswith("int")))
        integers = tuple(_integer_weights(x, scheme) for x in items if x.startswith("int"))
    except ValueError as fault:
        raise UsageError(f"--menu: {fault}") from None
    if not floats:
        raise UsageError("--menu needs a float, for the values that are no weights")
    return Machine(floats, integers)


def _integer_weights(given: Any, scheme: str = "absmax") -> IntegerWeights:
    text = typed(given, str, "a string").strip()
    if not (found := re.fullmatch(r"int([48])(?:/(absmax|pow2))?", text)):
        raise ValueError(f"`{text[:40]}` is not int8 or int4, perhaps with /absmax or /pow2")
    return int(found[1]), found[2] or scheme


def read_target(path: str) -> Machine:
    return parse_record(read_object(path, "a target"), path, _target)


def _target(given: Any) -> Machine:
    require_version(given, VERSION)
    optional = ("version", "about", "scaled", "quant", "arith", "contractions", "order")
    record = record_of(given, ("name", "storage"), optional)

    def each(key: str, read: Callable[[Any], Any]) -> tuple[Any, ...]:
        return at(key, lambda x: tuple(map(read, typed(x, list, "a list"))), record.get(key, []))

    if not (storage := each("storage", float_of)):
        raise ValueError("`storage` names no float")
    at("about", lambda about: typed(about, str, "a string"), record.get("about", ""))
    order = record.get("order", {"kind": "sequential"})
    _check_in_a_realization(order=order)
    return Machine(
        storage,
        each("quant", _integer_weights),
        each("scaled", _scheme),
        at("arith", _arith, record.get("arith", {})),
        each("contractions", _mode),
        order,
        at("name", lambda name: typed(name, str, "a string"), record["name"]),
    )


def _check_in_a_realization(**keys: Any) -> None:
    record = {"default": "f32", "order": {"kind": "standard"}, **keys}
    try:
        parse_realization(json.dumps(record), "")
    except UsageError as fault:
        raise ValueError(str(fault).removeprefix(": ").rpartition("/%0`: ")[2]) from None


def _scheme(given: Any) -> Mapping[str, Any]:
    scheme = typed(given, dict, 'a scheme, as {"int": "u8/sat", "scheme": "minmax"}')
    _check_in_a_realization(scaled={"/%0": scheme})
    return scheme


def _operation(given: Any) -> Float | Integer:
    if isinstance(format := parse_format(typed(given, str, "a format")), Affine):
        raise ValueError("an affine format belongs under `scaled`")
    return format


def _arith(given: Any) -> dict[str, Format]:
    return {
        stored if stored == ANY else str(_operation(stored)): at(stored, _operation, format)
        for stored, format in typed(given, dict, "an object").items()
    }


def _mode(given: Any) -> Mode:
    record = record_of(given, ("name", "operands", "product", "accum"))
    product, accum = (at(key, _operation, record[key]) for key in ("product", "accum"))
    name, operands = typed(record["name"], str, "a name"), record["operands"]
    if operands in ("int", ["int", "int"]):
        if not isinstance(product, Integer) or product.fraction:
            raise ValueError(f"`{name}` multiplies codes, so its `product` must be an integer")
        return Mode(name, (), product, accum)
    if not isinstance(operands, list) or len(operands) != 2:
        raise ValueError('`operands` must be two floats, or "int"')
    return Mode(name, tuple(at("operands", float_of, each) for each in operands), product, accum)
