"""A case's inputs on disk. A missing file is generated; one for another case is refused."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from presk.bench import generators
from presk.bench.cases import Case, dataset_version, find_case
from presk.io.text import read_text
from presk.runtime.cache import DiskCache
from presk.support.diagnostics import UsageError
from presk.support.files import PathName, atomic_file
from presk.support.records import parse_record

_HEADER = "$header"


@dataclass(frozen=True, eq=False)
class Prepared:
    case: Case
    inputs: dict[str, np.ndarray]
    """`data_a` and `data_b`, flat and row-major; for a program, its arguments by name."""


def fixture_path(case: Case, folder: PathName | None = None) -> Path:
    if not folder:
        (cache := DiskCache().folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = cache / f"bench-{dataset_version()}"
    return Path(folder, f"{case.case_id}.{'json' if case.is_algebra else 'npz'}")


def prepare_case(case: Case) -> Prepared:
    """Through the disk cache, if that can be written."""
    path = None
    try:
        return prepare_case_from_fixture(case, path := fixture_path(case))
    except (OSError, UsageError):
        if path is not None and os.path.lexists(path):
            raise
    return Prepared(case, _generated(case))


def _generated(case: Case) -> dict[str, np.ndarray]:
    return generators.matrices(case) if case.is_algebra else generators.tensors(case)


def find_prepared_case(case_id: str) -> Prepared | None:
    return None if (case := find_case(case_id)) is None else prepare_case(case)


def clone_prepared_case(prepared: Prepared) -> Prepared:
    return Prepared(prepared.case, {name: x.copy() for name, x in prepared.inputs.items()})


def prepare_case_from_fixture(case: Case, path: PathName) -> Prepared:
    if os.path.lexists(path):
        return Prepared(case, _read(case, os.fspath(path)))
    inputs = _generated(case)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        if case.is_algebra:
            lists = {name: array.tolist() for name, array in inputs.items()}
            file.write(json.dumps(_header(case) | {"inputs": lists}).encode())
        else:
            arrays: dict[str, Any] = {_HEADER: json.dumps(_header(case)), **inputs}
            np.savez(file, **arrays)
    return Prepared(case, inputs)


def _header(case: Case) -> dict[str, Any]:
    head = {"dataset_version": dataset_version(), "case_id": case.case_id, **case.labels}
    sizes = {} if case.is_algebra else {"dims": case.dims, "consts": case.consts}
    return head | {"shape": case.shape} | sizes


def _read(case: Case, path: str) -> dict[str, np.ndarray]:
    if case.is_algebra:
        return parse_record(read_text(path), path, partial(_matrices, case))
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
        header = str(arrays.pop(_HEADER))
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError):
        raise UsageError(f"{path}: it is no fixture, or is damaged") from None
    parse_record(header, path, partial(_check, case))
    return arrays


def _check(case: Case, found: Any) -> None:
    if not isinstance(found, dict):
        raise ValueError("expected an object")
    kinds = {"dataset_version": "version", "case_id": "id", "shape": "shape"}
    for key, wanted in _header(case).items():
        if found.get(key) != wanted:
            values = (json.dumps(x, ensure_ascii=False)[:80] for x in (found.get(key), wanted))
            difference = f"`{key}` is {', not '.join(values)}"
            what = f"its {kinds.get(key, 'metadata')} differs from the manifest's"
            raise ValueError(f"{what}: {difference}; delete the file to have it generated")


def _matrices(case: Case, found: Any) -> dict[str, np.ndarray]:
    _check(case, found)
    inputs, cols = found.get("inputs"), case.shape["cols"]
    arrays = {}
    for name, count in (("data_a", "rows"), ("data_b", "rhs_cols")):
        values = inputs.get(name, []) if isinstance(inputs, dict) else None
        if not isinstance(values, list) or not all(type(x) in (int, float) for x in values):
            raise ValueError(f"`inputs.{name}` must be a list of numbers")
        if len(values) != (wanted := cols * case.shape[count]):
            raise ValueError(f"its shape differs: `{name}` has {len(values)} numbers, not {wanted}")
        try:
            arrays[name] = np.array(values, np.float64)
        except OverflowError:
            raise ValueError(f"`inputs.{name}` holds a number that is too large") from None
    return arrays
