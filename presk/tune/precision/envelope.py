"""An envelope: the magnitudes that an entry's values had on given inputs, and its file."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from presk.io.records import read_object
from presk.numerics.formats import Float, parse_format
from presk.support.diagnostics import UsageError
from presk.support.records import at, parse_record, record_of, require_version, typed
from presk.support.settings import parse_settings
from presk.support.wording import counted
from presk.tune.precision.inputs import Inputs

VERSION = 1
HUGE = sys.float_info.max
"""Stands for a magnitude that is not finite, which JSON cannot hold."""


@dataclass(frozen=True)
class Terms:
    """Of a sum, each the largest over its outputs."""

    abs: float
    rss: float
    norms: tuple[float, ...]
    """For each operand, Σ|the other one|."""


@dataclass(frozen=True)
class Measured:
    largest: float
    least: float | None = None
    """Of the magnitudes that are not 0."""
    range: tuple[float, float] | None = None
    rounding: Mapping[str, float] = field(default_factory=dict)
    elems: int | None = None
    per_sample: int | None = None
    op: str | None = None
    terms: Terms | None = None


@dataclass(frozen=True)
class OfAStep:
    """The step of training that follows `warmup` others, in a schedule of `total`."""

    warmup: int
    total: int
    seed: int
    remat: str


@dataclass(frozen=True)
class Envelope:
    program: str
    inputs: Inputs
    samples: int
    measured: str
    bits: int
    sites: Mapping[str, Measured]
    others: Mapping[str, Measured]
    """The values that have no site: arguments, and the parts of one binding."""
    step: OfAStep | None = None

    def __getitem__(self, name: str) -> Measured:
        return self.sites.get(name) or self.others[name]

    def __str__(self) -> str:
        inputs = self.inputs
        dims = ", ".join(f"{name} = {length}" for name, length in inputs.dims)
        data = f"{counted(self.samples, 'sample')} of {inputs.data}"
        sources = [data if inputs.data else f"inputs of seed {inputs.seed}"]
        sources += [f"the weights {inputs.weights}"] * bool(inputs.weights)
        return f"`{inputs.entry}`{dims and f' with {dims}'}, on {' and '.join(sources)}"

    def conditions(self) -> dict[str, float]:
        """Of each sum: by how much its terms cancel."""
        return {
            site: each.terms.abs / each.largest if each.largest else math.inf
            for site, each in self.sites.items()
            if each.terms and each.terms.abs
        }

    def ratios(self, other: Envelope) -> dict[str, float]:
        """For each site of both, the larger magnitude over the smaller."""
        pairs = {
            site: sorted((each.largest, other.sites[site].largest))
            for site, each in self.sites.items()
            if site in other.sites
        }
        return {s: b / a if a else math.inf if b else 1.0 for s, (a, b) in pairs.items()}

    def to_record(self) -> dict[str, Any]:
        inputs = self.inputs
        data = {"path": inputs.data, "from": inputs.start, "samples": inputs.samples}
        record = {
            "version": VERSION,
            "program": self.program,
            "entry": inputs.entry,
            "samples": self.samples,
            "measured": self.measured,
            "bits": self.bits,
            "seed": inputs.seed,
            "dims": inputs.dims or None,
            "consts": [f"{name}={value}" for name, value in inputs.consts] or None,
            "weights": inputs.weights,
            "data": inputs.data and _present(data),
            "step": self.step and vars(self.step),
            "others": _maps_of(self.others),
            **_maps_of(self.sites),
        }
        return _present(record)


def _present(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value is not None}


def _maps_of(values: Mapping[str, Measured]) -> dict[str, Any]:
    maps: dict[str, Any] = {"sites": {}}
    for key, (attribute, _) in _MAPS.items():
        for name, each in values.items():
            if (found := getattr(each, attribute)) is not None:
                maps.setdefault(key, {})[name] = vars(found) if key == "terms" else found
    return maps


def read_envelope(path: str, of_a_step: bool = False) -> Envelope:
    """A file that it names is looked for from the current folder, then beside it."""
    envelope = parse_record(read_object(path, "an envelope"), path, _envelope)
    if of_a_step and envelope.step is None:
        raise UsageError(f"{path} is the envelope of an entry; `calibrate --step` makes a step's")
    if envelope.step and not of_a_step:
        raise UsageError(f"{path} is the envelope of a training step, which `solve --step` reads")

    def found(name: str | None) -> str | None:
        beside = os.path.join(os.path.dirname(path), name or "")
        return beside if name and not os.path.exists(name) and os.path.exists(beside) else name

    inputs = envelope.inputs
    inputs = replace(inputs, weights=found(inputs.weights), data=found(inputs.data))
    return replace(envelope, inputs=inputs)


def _envelope(given: Any) -> Envelope:
    require_version(given, VERSION)
    required = ("program", "entry", "samples", "measured", "bits", "sites")
    optional = ("version", "seed", "dims", "consts", "weights", "data", "step", "others")
    record = record_of(given, required, (*optional, *list(_MAPS)[1:]))

    def get(key: str, read: Callable[[Any], Any], default: Any = None) -> Any:
        return at(key, read, record[key]) if key in record else default

    inputs = Inputs(
        get("entry", _text),
        get("dims", _dims, ()),
        get("consts", _consts, ()),
        get("weights", _text),
        *get("data", _data, (None, 0, None)),
        seed=get("seed", _natural, 0),
    )
    others = get("others", lambda maps: _values(record_of(maps, (), tuple(_MAPS))), {})
    facts = get("samples", _natural), get("measured", _text), get("bits", _natural)
    step = get("step", _step)
    return Envelope(get("program", _text), inputs, *facts, _values(record), others, step)


def _step(given: Any) -> OfAStep:
    record = record_of(given, ("warmup", "total"), ("seed", "remat"))
    if (remat := record.get("remat", "store")) not in ("store", "recompute"):
        raise ValueError("`remat` must be store or recompute")
    numbers = (at(key, _natural, record.get(key, 0)) for key in ("warmup", "total", "seed"))
    return OfAStep(next(numbers), next(numbers), next(numbers), remat)


def _values(record: dict[str, Any]) -> dict[str, Measured]:
    fields: dict[str, dict[str, Any]] = {}
    for key, (attribute, read) in _MAPS.items():
        for name, entry in at(key, _object, record.get(key, {})).items():
            if entry is not None and (key == "sites" or name in fields):
                fields.setdefault(name, {})[attribute] = at(f"{key}: {name}", read, entry)
    return {name: Measured(**found) for name, found in fields.items()}


def _object(given: Any) -> dict[str, Any]:
    return typed(given, dict, "an object")


def _text(given: Any) -> str:
    return typed(given, str, "a string")


def _natural(given: Any) -> int:
    if not 0 <= typed(given, int, "a natural number") < 2**64:
        raise ValueError(f"expected a natural number below 2^64, not {str(given)[:40]}")
    return given


def _number(given: Any) -> float:
    if not -HUGE <= typed(given, int | float, "a number") <= HUGE:
        raise ValueError("expected a finite number")
    return float(given)


def _magnitude(given: Any) -> float:
    if (number := _number(given)) < 0:
        raise ValueError(f"a magnitude cannot be {given}")
    return number


def _pair(given: Any, form: str) -> list[Any]:
    if len(typed(given, list, form)) != 2:
        raise ValueError(f"expected {form}")
    return given


def _range(given: Any) -> tuple[float, float]:
    low, high = map(_number, _pair(given, "[lo, hi]"))
    if low > high:
        raise ValueError("expected [lo, hi], the lesser first")
    return low, high


def _rounding(given: Any) -> dict[str, float]:
    return {str(float_of(name)): _magnitude(error) for name, error in _object(given).items()}


def float_of(given: Any) -> Float:
    if not isinstance(format := parse_format(_text(given)), Float):
        raise ValueError(f"{format} is no float")
    return format


def _terms(given: Any) -> Terms:
    record = record_of(given, ("abs", "rss", "norms"))
    if not (norms := tuple(map(_magnitude, typed(record["norms"], list, "a list of norms")))):
        raise ValueError("`norms` is empty")
    return Terms(_magnitude(record["abs"]), _magnitude(record["rss"]), norms)


def _dims(given: Any) -> tuple[tuple[str, int], ...]:
    pairs = (_pair(pair, "[name, length]") for pair in typed(given, list, "a list of pairs"))
    return tuple((_text(name), _natural(length)) for name, length in pairs)


def _consts(given: Any) -> Any:
    texts = tuple(map(_text, typed(given, list, "a list of NAME=N")))
    try:
        return parse_settings("consts", texts, fractions=True)
    except UsageError:
        raise ValueError("expected a list of NAME=N") from None


def _data(given: Any) -> tuple[str, int, int | None]:
    record = record_of(given, ("path",), ("from", "samples"))
    samples = _natural(record["samples"]) if "samples" in record else None
    return _text(record["path"]), _natural(record.get("from", 0)), samples


_MAPS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "sites": ("largest", _magnitude),
    "minima": ("least", _magnitude),
    "range": ("range", _range),
    "rounding": ("rounding", _rounding),
    "elems": ("elems", _natural),
    "per_sample": ("per_sample", _natural),
    "ops": ("op", _text),
    "terms": ("terms", _terms),
}
"""For each key of the file, the field of `Measured` and how an entry is read."""
