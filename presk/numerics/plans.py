"""The layouts of a plan, as data. None changes a bit."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, fields
from typing import Any

from presk.numerics.pipeline import CHAIN
from presk.support.records import at, record_of

COPIED = "copied"
MAX_BLOCK = 1 << 24
MAX_TILE = 16, 128
MAX_DEPTH = 32 * CHAIN

_ORDERS = ("IJ", "JI", "IJK", "IKJ", "JIK", "JKI", "KIJ", "KJI")
_OF_PRODUCTS = ("form", "tile", "kblock", "order", "lanes", "pack", "epilogue", "swap")


def is_derived(site: str) -> bool:
    """Whether it lies in a derivative, whose sites each compiler numbers in its own way."""
    return bool(re.search(r"\.(vjp|bwd|fwd|grad|value_vjp)/%", site))


@dataclass(frozen=True)
class NestLayout:
    """What a plan says of a nest. What it leaves empty is the compiler's to choose."""

    form: str = ""
    block: tuple[int, ...] = ()
    """One task's rows and columns of a product, or its elements of another nest."""
    split: tuple[int, ...] = ()
    """A loop, and into how many tasks it is cut at least."""
    tile: tuple[int, ...] = ()
    """The rows and columns in registers. This and the rest are of the form `copied`."""
    kblock: int = 0
    order: str = ""
    pack: bool | None = None
    """Whether the factor of the rows is copied too."""
    swap: bool | None = None
    """Whether the columns are the first factor's."""
    unused: tuple[str, ...] = ()
    """Keys that were given, and that this code generator has no use for."""

    @property
    def needs(self) -> str | None:
        """The kind of nest that its keys are for."""
        if self.form or len(self.block) == 2 or set(self.unused) & set(_OF_PRODUCTS):
            return "product"
        return "softmax" if "passes" in self.unused else None

    def to_record(self) -> dict[str, Any]:
        found = {f.name: x for f in fields(self) if (x := getattr(self, f.name)) != f.default}
        if self.split:
            found["split"] = dict(zip(("depth", "workers"), self.split))
        return {key: list(x) if isinstance(x, tuple) else x for key, x in found.items()}

    def __str__(self) -> str:
        def text(value: Any) -> str:
            if isinstance(value, list | dict):
                return "×".join(map(str, value.values() if isinstance(value, dict) else value))
            return str(value).lower() if isinstance(value, bool) else str(value)

        return " ".join(f"{key}={text(x)}" for key, x in self.to_record().items()) or "default"


def parse_layouts(given: Any) -> dict[str, NestLayout]:
    """By site. A fault is a `ValueError` that names the key."""
    if not isinstance(given, dict):
        raise ValueError("expected an object")
    layouts = {site: at(site, parse_layout, entry) for site, entry in given.items()}
    is_foreign = any(layout.unused for layout in layouts.values())
    for site, layout in layouts.items():
        # Another compiler has meant another nest by this number.
        if is_foreign and is_derived(site) and not layout.form and not layout.block:
            layouts[site] = NestLayout(unused=tuple(given[site]))
    return layouts


def parse_layout(given: Any) -> NestLayout:
    record = record_of(given, (), tuple(_KEYS))
    read = {key: at(key, _KEYS[key], value) for key, value in record.items()}
    used = {"block", "split"}
    if read.get("form") == COPIED:
        used |= {"form", "tile", "kblock", "order", "pack", "swap"}
        if read.get("kblock", CHAIN) % CHAIN or read.get("kblock") == 0:
            raise ValueError(f"the form `{COPIED}` takes a `kblock` that is a multiple of {CHAIN}")
        if read.get("order", "IJ") not in _ORDERS[:2]:
            raise ValueError(f"the form `{COPIED}` takes the `order` IJ or JI")
    elif read.get("form") == "row-wise" or "K" in read.get("order", "")[:-1]:
        used.remove("split")  # its depth counts loops among which the sum is not the last
    own = {key: value for key, value in read.items() if key in used and value != ()}
    return NestLayout(**own, unused=tuple(key for key in read if key not in own))


def _one_of(*choices: Any) -> Any:
    def read(given: Any) -> Any:
        if not any(type(given) is type(each) and given == each for each in choices):
            listed = ", ".join(map(json.dumps, choices))
            raise ValueError(f"expected one of {listed}, not {json.dumps(given)[:40]}")
        return given

    return read


def _count(given: Any, most: int, least: int = 1) -> int:
    if type(given) is not int or not least <= given <= most:
        raise ValueError(
            f"expected an integer from {least} to {most}, not {json.dumps(given)[:40]}"
        )
    return given


def _tile(given: Any) -> tuple[int, ...]:
    if not isinstance(given, list) or len(given) != 2:
        raise ValueError("expected [rows, columns]")
    return tuple(map(_count, given, MAX_TILE))


def _block(given: Any) -> tuple[int, ...]:
    if not isinstance(given, list) or len(given) not in (1, 2):
        raise ValueError("expected [rows, columns] or [elements]")
    return tuple(_count(each, MAX_BLOCK) for each in given)


def _split(given: Any) -> tuple[int, ...]:
    if given == "none":
        return ()
    record = record_of(given, ("depth", "workers"))
    depth = at("depth", lambda x: _count(x, 2, 0), record["depth"])
    return depth, at("workers", lambda x: _count(x, MAX_BLOCK), record["workers"])


_KEYS = {
    "form": _one_of(COPIED, "tiled", "row-wise"),
    "block": _block,
    "split": _split,
    "tile": _tile,
    "kblock": lambda given: 0 if given == "none" else _count(given, MAX_DEPTH),
    "order": _one_of(*_ORDERS),
    "pack": _one_of(True, False),
    "swap": _one_of(True, False),
    "lanes": _one_of(1, 2, 4),
    "epilogue": _one_of(True, False),
    "passes": _one_of(2, 3),
}
