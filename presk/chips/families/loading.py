"""Reads a KERNEL_FAMILIES.toml, and tries every entry at every point that it serves."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from presk.chips.families.family import ANY, Family, Point, spelled
from presk.chips.families.steps import format_of
from presk.chips.families.tables import Key, Table, base_of, check_name, filled, parse_entry
from presk.support.diagnostics import UsageError

VERSION = 1
MAX_BYTES = 1 << 20

_KINDS = {str: "a string", list: "a list", dict: "a table"}


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except ValueError as fault:
        raise ValueError(f"{place}: {fault}") from None


def load_families(path: Path) -> tuple[Family, ...]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it has over {MAX_BYTES} bytes")
        return parse_families(re.sub("\r\n?", "\n", data.decode("utf-8-sig")))
    except OSError as fault:
        raise UsageError(f"{path}: {fault.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as fault:
        raise UsageError(f"{path}: it is not valid TOML: {fault}") from None
    except RecursionError:
        raise UsageError(f"{path}: it is nested too deeply") from None
    except ValueError as fault:
        raise UsageError(f"{path}: {fault}") from None


def parse_families(text: str) -> tuple[Family, ...]:
    """Raises a `ValueError` that names the family, the key and the point at fault."""
    document, families = tomllib.loads(text), dict[str, Family]()
    _only(document, "version", "family")
    if document.get("version", VERSION) != VERSION:
        raise ValueError(f"it has version {document['version']!r}; this presk reads {VERSION}")
    for number, table in enumerate(_items(document, "family", dict), 1):
        with _within(f"family {number}"):
            if not (id := _field(table, "id", str).strip()):
                raise ValueError("`id` is empty")
        with _within(f"family `{id}`"):
            if id in families:
                raise ValueError("two families have this id")
            families[id] = _family(id, table)
    return tuple(families.values())


def _only(table: Mapping[str, Any], *fields: str) -> None:
    if unknown := set(table) - set(fields):
        raise ValueError(f"unknown field `{min(unknown)}`; the fields are {', '.join(fields)}")


def _field(table: Mapping[str, Any], name: str, kind: type, default: Any = None) -> Any:
    if not isinstance(value := table.get(name, default), kind):
        raise ValueError(f"`{name}` {f'must be {_KINDS[kind]}' if name in table else 'is missing'}")
    return value


def _items(table: Mapping[str, Any], name: str, kind: type, default: Any = None) -> list[Any]:
    items = _field(table, name, list, default)
    if not all(isinstance(item, kind) for item in items):
        raise ValueError(f"each item of `{name}` must be {_KINDS[kind]}")
    return items


def _family(id: str, table: Mapping[str, Any]) -> Family:
    _only(table, "id", "kernels", "op", "pipeline", "kernel_pipeline", "point")
    kernels = tuple(_items(table, "kernels", str))
    with _within("`op`"):
        ops = tuple(name for op in _items(table, "op", dict) for name in _names(op))
    points = []
    for number, point in enumerate(_items(table, "point", dict, []) or [{}], 1):
        with _within(f"point {number}"):
            values = _values(point)
        with _within(f"point {spelled(values)}"):
            points.append(Point(values, _table(point, "pipeline", ops, [values])))
    everywhere = [point.values for point in points]
    own = _table(table, "pipeline", ops, everywhere)
    for op in ops:
        if Key(op) not in own.entries and Key(base_of(op)) not in own.entries:
            raise ValueError(f"it implements `{op}`, but its `pipeline` has no plain key for that")
    by_kernel, tables = _field(table, "kernel_pipeline", dict, {}), {}
    for kernel in by_kernel:
        with _within(f"kernel_pipeline `{kernel}`"):
            if kernel == ANY or not {kernel, ANY} & set(kernels):
                raise ValueError("the family has no such kernel")
            tables[kernel] = _table(by_kernel, kernel, ops, everywhere)
    return Family(id, kernels, ops, own, tables, tuple(points))


def _names(op: Mapping[str, Any]) -> list[str]:
    _only(op, "op", "roles")
    name = _field(op, "op", str)
    return [check_name(f"{name}:{role}") for role in _items(op, "roles", str, [])] or [
        check_name(name)
    ]


def _values(point: Mapping[str, Any]) -> dict[str, str]:
    _only(point, "values", "pipeline")
    values = dict(_field(point, "values", dict, {}))
    for name in values:
        values[name] = _field(values, name, str).strip()
        with suppress(ValueError):
            values[name] = format_of(values[name])
    return values


def _table(
    owner: Mapping[str, Any], name: str, ops: Sequence[str], points: Sequence[Mapping[str, str]]
) -> Table:
    entries = {}
    for text, written in _field(owner, name, dict, {}).items():
        with _within(f"key `{text}`"):
            key = Key.parse(text)
            if key in entries:
                raise ValueError("it is given twice")
            if not {key.head, base_of(key.head)} & set(ops) and key.head not in map(base_of, ops):
                raise ValueError(f"the family does not implement `{key.head}`")
            entry = entries[key] = parse_entry(base_of(key.head), written)
            for values in points if entry else ():
                tried = {name: "f32" if value == ANY else value for name, value in values.items()}
                with _within(f"at the point {spelled(values)}"):
                    filled(entry or {}, tried, entry or ())
    return Table(entries)
