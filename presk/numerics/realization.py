"""A realization: how a machine rounds a program. It is a float's name, or a JSON record."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from presk.numerics import formats
from presk.numerics.certificates import check_certificate
from presk.numerics.formats import F32, F64, Affine, Float, Format, Integer, holds, parse_format
from presk.numerics.grouped import ACTIVATIONS, GROUPS, WIDTHS, Grouping, Runs
from presk.numerics.pipeline import ORDERS, STANDARD, Order
from presk.numerics.plans import NestLayout, parse_layouts
from presk.numerics.rewrites import BLOCKS, CodesFile, Rewrite
from presk.support.diagnostics import PreskError, UsageError, error
from presk.support.records import at, parse_record, record_of, require_version
from presk.support.wording import did_you_mean

VERSION = 1
MAX_SIZE = 2**31 - 1
"""Of an order."""


@dataclass(frozen=True)
class Quantizer:
    """Integer weights, with one `f32` scale for each run along the axis `over`."""

    bits: int
    over: int | str
    scheme: str = "absmax"

    def __str__(self) -> str:
        return f"int{self.bits}/{self.scheme}"

    def axis(self, argument: str, names: Sequence[str | None]) -> int:
        """Of a parameter whose axes have these names."""
        over = self.over
        if isinstance(over, str) and over in names:
            return names.index(over)
        if isinstance(over, int) and -len(names) <= over < len(names):
            return over % len(names)
        message = f"`{argument}`, of rank {len(names)}, has no axis `{over}` to be quantized over"
        raise error("E7001", message)


@dataclass(frozen=True)
class GroupedQuantizer(Quantizer):
    """With an `f16` scale for each group. With `runs`, `bits` is the most that any has."""

    group: int = 32
    activations: int = 8
    runs: Runs = ()

    def grouping(self, argument: str, names: Sequence[str | None]) -> Grouping:
        bits, over = self.runs or self.bits, self.axis(argument, names)
        return Grouping(bits, self.group, self.activations, over)


@dataclass(frozen=True)
class Realization:
    default: Float
    order: Order = STANDARD
    fma: bool = True
    storage: Mapping[str, Float] = field(default_factory=dict)
    functions: Mapping[str, Float] = field(default_factory=dict)
    arith: Mapping[str, Float | Integer] = field(default_factory=dict)
    product: Mapping[str, Float | Integer] = field(default_factory=dict)
    accum: Mapping[str, Float | Integer] = field(default_factory=dict)
    params: Mapping[str, Float] = field(default_factory=dict)
    quant: Mapping[str, Quantizer] = field(default_factory=dict)
    scaled: Mapping[str, Affine | None] = field(default_factory=dict)
    """None stands for a scheme whose scale is still to be found."""
    cache: Float | None = None
    """Of the second factor in each product of two computed matrices: keys and values."""
    rewrites: tuple[Rewrite, ...] = ()
    codes: CodesFile | None = None
    layout: Mapping[str, NestLayout] = field(default_factory=dict, compare=False, repr=False)
    """Those of a plan, by site."""
    certified: tuple[str, ...] | None = field(default=None, compare=False, repr=False)
    """The flags that its certificate was measured with, if that lists them."""
    certified_weights: str | None = field(default=None, compare=False, repr=False)
    """Likewise the weights' `fingerprint`."""

    @property
    def sites(self) -> list[str]:
        return [*self.storage, *self.arith, *self.product, *self.accum, *self.scaled]

    @property
    def is_uniform(self) -> bool:
        """Whether all is stored as it is computed, so that no rounding point needs to be placed."""
        named = self.sites or self.functions or self.params or self.quant or self.cache
        return self.default in (F32, F64) and not named

    def named_storage(self, site: str) -> Float | None:
        function = site.rpartition("/")[0]
        sweep = function.removesuffix(".vjp") + ".bwd" if function.endswith(".vjp") else function
        return self.storage.get(site) or self.functions.get(function) or self.functions.get(sweep)

    def arith_of(self, site: str, storage: Float) -> Format:
        return self.arith.get(site) or (F32 if holds(F32, storage) else F64)

    def at_rest(self, argument: str) -> Float | Quantizer | None:
        """What `params` or `quant` says of an argument: `θ.head` goes by its path `head` too."""
        for path in paths_of(argument):
            if found := self.params.get(path) or self.quant.get(path):
                return found
        return None

    def is_folded(self, argument: str) -> bool:
        """Whether a rewrite changes or adds this argument, whose value is then in `codes`."""
        paths = paths_of(argument.partition("$")[0])
        return any(path in rewrite.weights for rewrite in self.rewrites for path in paths)

    def require_parameters(self, entry: str, arguments: Iterable[str]) -> None:
        """`arguments` are the entry's real ones."""
        known = [path for name in arguments for path in paths_of(name)]
        for key, paths in (("params", self.params), ("quant", self.quant)):
            for path in (path for path in paths if path not in known):
                message = f"`{key}` names `{path}`, which is no parameter of `{entry}`"
                raise error("E7001", message, help=did_you_mean(path, known))

    def require_scales(self) -> None:
        if site := next((site for site, format in self.scaled.items() if format is None), None):
            advice = "write its format out, as in affine(u8/sat,scale=0.01,zero=128)"
            raise error("E7006", f"`{site}` has a scheme but no scale", help=advice)

    def require_native(self) -> None:
        """Refuses what only the interpreter of Kernel runs."""
        self.require_scales()
        wanted = [("the default", "stored", self.default, formats.NATIVE)]
        for named in (self.storage, self.functions, self.scaled):
            wanted += [(f"`{name}`", "stored", f, formats.NATIVE) for name, f in named.items()]
        for named in (self.arith, self.product, self.accum):
            wanted += [(f"`{site}`", "computed", f, (F32, F64)) for site, f in named.items()]
        for what, how, format, possible in wanted:
            if format not in possible:
                raise not_native(f"{what} is {how} in {format}")


def not_native(cause: str) -> PreskError:
    message = f"{cause}, which machine code cannot do"
    return error("E7005", message, help="--backend kernel emulates every format")


def paths_of(argument: str) -> tuple[str, ...]:
    return tuple(filter(None, (argument.partition(".")[2], argument)))


@lru_cache(maxsize=64)
def parse_realization(text: str, source: str = "the realization") -> Realization:
    """Of a float's spelling, or of the text of a record."""
    if not text.lstrip().startswith(("{", "[")):
        try:
            return Realization(_float(text))
        except ValueError as fault:
            message = f"unknown realization: {fault}"
            raise UsageError(f"{message} (a file is given as @FILE)") from None
    return parse_record(text, source, _record)


def plain_record(default: str) -> dict[str, Any]:
    """The record that means what the float's name means alone."""
    return {"version": VERSION, "default": default, "order": {"kind": "standard"}, "fma": True}


def with_layouts(realize: str, layouts: Mapping[str, Any]) -> str:
    """A plan travels as its realization's text. No `layouts` takes them out again."""
    plain = {"order": {"kind": "standard"}, "fma": True}
    is_record = realize.lstrip().startswith("{")
    record = json.loads(realize) if is_record else {"default": realize, **plain}
    if layouts:
        return json.dumps(record | {"layout": layouts})
    if record.pop("layout", None) is None:
        return realize
    is_named = record == {"default": record["default"], **plain}
    return record["default"] if is_named else json.dumps(record)


def _record(given: Any) -> Realization:
    require_version(given, VERSION)
    optional = "version", "fma", *_MAPS, "cache", "rewrites", "codes", "envelope", "certificate"
    record = record_of(given, ("default", "order"), (*optional, "layout"))
    if "certificate" in record:
        at("certificate", check_certificate, record["certificate"])
    if not isinstance(fma := record.get("fma", False), bool):
        raise ValueError("`fma` must be true or false")
    if not isinstance(record.get("envelope", ""), str):
        raise ValueError("`envelope` must be a path")
    maps: dict[str, Any] = {
        key: at(key, lambda entries, key=key: _map(key, entries), record.get(key, {}))
        for key in _MAPS
    }
    if both := maps["params"].keys() & maps["quant"].keys():
        raise error("E7001", f"the parameter `{min(both)}` is in both `params` and `quant`")
    file = at("codes", _codes_file, record["codes"]) if "codes" in record else None
    rewrites = at("rewrites", _rewrites, record.get("rewrites", []))
    if rewrites and file is None:
        raise ValueError("`rewrites` need their tensors, but the key `codes` is missing")
    default = at("default", _float, record["default"])
    order = at("order", _order, record["order"])
    cache = _float(_choice(record, "cache", ("f16", "bf16"))) if "cache" in record else None
    maps["layout"] = at("layout", parse_layouts, record.get("layout", {}))
    if (flags := record.get("certificate", {}).get("flags")) is not None:
        maps["certified"] = tuple(flags)
    maps["certified_weights"] = record.get("certificate", {}).get("weights")
    return Realization(default, order, fma, cache=cache, rewrites=rewrites, codes=file, **maps)


def _map(key: str, entries: Any) -> dict[str, Any]:
    if not isinstance(entries, dict):
        raise ValueError("expected an object")
    for name in () if key in ("functions", "params", "quant") else entries:
        if "/%" not in name:
            raise ValueError(f"`{name}` is no site, such as Linear.apply/%3")
    return {name: at(name, _MAPS[key], entry) for name, entry in entries.items()}


def _format(given: Any) -> Format:
    if not isinstance(given, str):
        raise ValueError("a format is a string")
    return parse_format(given)


def _float(given: Any) -> Float:
    if not isinstance(format := _format(given), Float):
        raise ValueError(f"{format} is no float")
    return format


def _narrow_float(given: Any) -> Float:
    if (format := _float(given)) == F64:
        raise ValueError("a parameter's own format must be narrower than f64")
    return format


def _operation(given: Any) -> Format:
    if isinstance(format := _format(given), Affine):
        raise ValueError("an affine format belongs under `scaled`")
    return format


def _choice(record: dict[str, Any], key: str, choices: tuple[Any, ...]) -> Any:
    if (value := record.get(key, choices[0])) not in choices:
        *others, last = map(str, choices)
        given = json.dumps(value, ensure_ascii=False)[:40]
        listed = f"{', '.join(others)} or {last}" if others else last
        raise ValueError(f"`{key}` must be {listed}, not {given}")
    return choices[choices.index(value)]


def _order(given: Any) -> Order:
    sizes = tuple(filter(None, ORDERS.values()))
    kind = _choice(record_of(given, ("kind",), sizes), "kind", tuple(ORDERS))
    key = ORDERS[kind]
    record = record_of(given, ("kind", key) if key else ("kind",), ())
    if key and (type(record[key]) is not int or not 1 <= record[key] <= MAX_SIZE):
        raise ValueError(f"`{key}` must be an integer from 1 to {MAX_SIZE}")
    return Order("sequential") if kind == "blocked" else Order(kind, record[key] if key else 0)


def _rewrites(given: Any) -> tuple[Rewrite, ...]:
    if not isinstance(given, list):
        raise ValueError("expected a list")
    rewrites, seen = tuple(map(_rewrite, given)), set()
    for path in (path for rewrite in rewrites for path in rewrite.weights):
        if path in seen:
            raise ValueError(f"`{path}` is rewritten twice")
        seen.add(path)
    return rewrites


def _rewrite(given: Any) -> Rewrite:
    record = record_of(given, ("weights",), ("balance", "rotate", "centre"))
    paths = record["weights"]
    if not isinstance(paths, list) or not paths or not all(isinstance(p, str) for p in paths):
        raise ValueError("`weights` must be a list of parameters")
    for key in ("balance", "centre"):
        if not isinstance(record.setdefault(key, False), bool):
            raise ValueError(f"`{key}` must be true or false")
    rotate = _choice(record, "rotate", BLOCKS)
    return Rewrite(tuple(paths), record["balance"], rotate, record["centre"])


def _codes_file(given: Any) -> CodesFile:
    record = record_of(given, ("file", "sha256"), ())
    if not isinstance(path := record["file"], str) or not path or "\0" in path:
        raise ValueError("`file` must be a path")
    if not isinstance(digest := record["sha256"], str) or not re.fullmatch("[0-9a-f]{64}", digest):
        raise ValueError("`sha256` must be 64 hexadecimal digits")
    return CodesFile(path, digest)


def _run(given: Any) -> tuple[int, int]:
    if not isinstance(given, list) or len(given) != 2 or type(given[0]) is not int or given[0] < 1:
        raise ValueError("a run in `bits` is [count, bits], with a positive count")
    return given[0], _choice({"bits": given[1]}, "bits", WIDTHS)


def _grouped(record: dict[str, Any]) -> GroupedQuantizer:
    runs = tuple(map(_run, record["bits"])) if isinstance(record["bits"], list) else ()
    return GroupedQuantizer(
        max(bits for _, bits in runs) if runs else _choice(record, "bits", WIDTHS),
        record["over"],
        _choice(record, "scheme", ("nearest",)),
        _choice(record, "group", GROUPS),
        _choice(record, "activations", ACTIVATIONS),
        runs,
    )


def _quantizer(given: Any) -> Quantizer:
    record = record_of(given, ("bits", "over"), ("scheme", "group", "activations"))
    if type(over := record["over"]) not in (int, str):
        raise ValueError("`over` must be the name or the position of an axis")
    if "group" in record:
        return _grouped(record)
    if "activations" in record:
        raise ValueError("`activations` goes with `group`")
    bits, scheme = _choice(record, "bits", (8, 4)), _choice(record, "scheme", ("absmax", "pow2"))
    return Quantizer(bits, over, scheme)


def _scaled(given: Any) -> Affine | None:
    if not isinstance(given, dict):
        if not isinstance(format := _format(given), Affine):
            raise ValueError(f"{format} is not affine(…)")
        return format
    record = record_of(given, ("int", "scheme"), tuple(formats.AFFINE_OPTIONS))
    if not isinstance(_format(record["int"]), Integer):
        raise ValueError("`int` must be an integer format")
    for key, choices in {"scheme": ("absmax", "pow2", "minmax"), **formats.AFFINE_OPTIONS}.items():
        _choice(record, key, choices)
    return None


_MAPS: dict[str, Callable[[Any], Any]] = {
    "storage": _float,
    "functions": _float,
    "arith": _operation,
    "product": _operation,
    "accum": _operation,
    "params": _narrow_float,
    "quant": _quantizer,
    "scaled": _scaled,
}
