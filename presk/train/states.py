"""The file that a run resumes from: safetensors, with one JSON record as its metadata."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from presk.io.arrays import write_safetensors
from presk.support.diagnostics import UsageError
from presk.support.records import record_of, typed

VERSION = 1
CHECKPOINT = re.compile(r"(step-\d+|final)\.(state|psk\.d)")
"""The names of a checkpoint's files."""
_RECORD = "presk.training"
_KEYS = ("version", "run", "step", "identity", "crc32", "beside")
_EXACT = "@exact"

Arrays = dict[str, np.ndarray]


class Damaged(Exception):
    """The file is not as it was written."""


@dataclass(frozen=True)
class Header:
    run: int
    """Counts the runs that have used the folder."""
    step: int
    identity: dict[str, Any]
    crc32: int
    """Of all arrays, those of the `.psk.d` file included."""
    beside: bool
    """Whether the weights are in the `.psk.d` file of the same name, and not here."""


def checksum(arrays: Mapping[str, np.ndarray]) -> int:
    total = 0
    for name in sorted(arrays):
        total = zlib.crc32(np.ascontiguousarray(arrays[name]).reshape(-1).data, total)
    return total


def write_state(path: str, header: Header, arrays: Arrays) -> None:
    write_safetensors(path, arrays, {_RECORD: json.dumps({"version": VERSION, **vars(header)})})


def read_header(path: str) -> Header:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            given = json.loads((file.metadata() or {})[_RECORD])
        if typed(given["version"], int, "a number") != VERSION:
            found = f"{path} has version {given['version']}"
            raise UsageError(f"{found}, and this presk reads {VERSION}")
        record = record_of(given, _KEYS)
        run, step, crc32 = (typed(record[key], int, "a number") for key in ("run", "step", "crc32"))
        identity = typed(record["identity"], dict, "an object")
    except (SafetensorError, OSError, ValueError, LookupError, TypeError, RecursionError):
        raise Damaged(f"{path} is damaged or cut short") from None
    return Header(run, step, identity, crc32, bool(record["beside"]))


def read_arrays(path: str) -> Arrays:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        return load_file(path)
    except (SafetensorError, OSError, ValueError, TypeError):
        raise Damaged(f"{path} is damaged or cut short") from None


def stored(arrays: Arrays) -> Arrays:
    """The interpreter's reals become text: each a significand and an exponent, in hexadecimal."""
    plain = {name: array for name, array in arrays.items() if array.dtype != object}
    for name in (name for name in arrays if name not in plain):
        from presk.interp.reals import arb

        pairs = (arb(real).mid().man_exp() for real in arrays[name].flat)
        words = [f"{int(significand):x}p{int(exponent):x}" for significand, exponent in pairs]
        text = json.dumps([arrays[name].shape, words])
        plain[name + _EXACT] = np.frombuffer(text.encode(), np.uint8)
    return plain


def restored(arrays: Arrays) -> Arrays:
    values = {name: array for name, array in arrays.items() if not name.endswith(_EXACT)}
    for name in (name for name in arrays if name not in values):
        from presk.interp.reals import arb

        shape, words = json.loads(arrays[name].tobytes())
        reals = [arb(tuple(int(part, 16) for part in word.split("p"))) for word in words]
        values[name.removesuffix(_EXACT)] = np.array(reals, object).reshape(shape)
    return values
