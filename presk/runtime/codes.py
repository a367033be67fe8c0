"""The file beside a realization: parameters as its rewrites need them, folded and rounded.

It is in the safetensors format. A float tensor has its argument's name. Integer weights are
`NAME$scales` and `NAME$codes`. That has, for each run of one width and each of its bits from the
lowest, that bit of every code plus 2^(bits − 1), eight to a byte.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from presk.numerics.buffers import SCALES
from presk.numerics.grouped import Runs
from presk.numerics.quantizers import Codes
from presk.numerics.realization import GroupedQuantizer, Realization
from presk.numerics.rewrites import CodesFile
from presk.numerics.storage import FLOATS, convert, safetensors_pieces
from presk.runtime.cache import DiskCache, key_of
from presk.support.diagnostics import UsageError, error
from presk.support.files import atomic_file, open_data

VERSION = 1
_CODES = "$codes"
_SAMPLED = 64
_PIECE = 1 << 18


@dataclass(frozen=True)
class Coded:
    """Weights that are integers already. They are read only if they are packed anew."""

    shape: tuple[int, ...]
    runs: Runs
    scales: tuple[int, ...]
    """Their shape."""
    read: Callable[[], Codes]


@dataclass(frozen=True)
class Rounded:
    """Integer weights to be written, with their bits along the first axis."""

    codes: Codes
    runs: Runs


def _runs_of(codes: np.ndarray, runs: Runs) -> Iterator[tuple[np.ndarray, int]]:
    start = 0
    for count, bits in runs:
        yield codes[start : start + count].reshape(-1).view(np.uint8), bits
        start += count


def _pieces(
    whole: np.ndarray, runs: Runs, stored: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some codes at a time, with their bytes in each of their planes."""
    for codes, bits in _runs_of(whole, runs):
        planes, stored = np.split(stored, [bits * -(-len(codes) // 8)])
        for start in range(0, len(codes), _PIECE):
            part = slice(start // 8, (start + _PIECE) // 8)
            yield codes[start : start + _PIECE], planes.reshape(bits, -1)[:, part]


def _planes(rounded: Rounded) -> np.ndarray:
    whole, runs = np.ascontiguousarray(rounded.codes.codes), rounded.runs
    size = sum(bits * -(-len(codes) // 8) for codes, bits in _runs_of(whole, runs))
    stored = np.empty(size, np.uint8)
    for codes, planes in _pieces(whole, runs, stored):
        raised = codes + np.uint8(1 << len(planes) - 1)
        for bit, plane in enumerate(planes):
            plane[...] = np.packbits(raised & np.uint8(1 << bit))
    return stored


def _read(file: Any, name: str, shape: tuple[int, ...], runs: Runs) -> Codes:
    whole = np.zeros(shape, np.int8)
    for codes, planes in _pieces(whole, runs, file.get_tensor(name + _CODES)):
        for plane in planes[::-1]:
            codes += codes
            codes += np.unpackbits(plane, count=len(codes))
        codes -= np.uint8(1 << len(planes) - 1)
    return Codes(whole, file.get_tensor(name + SCALES))


def write_codes(
    path: str | os.PathLike[str],
    tensors: Mapping[str, np.ndarray | Rounded],
    replaced: Mapping[str, Any],
) -> CodesFile:
    """`replaced` are the weights that `tensors` stand in for."""
    arrays, coded = dict[str, np.ndarray](), {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Rounded):
            arrays[name + _CODES], arrays[name + SCALES] = _planes(tensor), tensor.codes.scales
            coded[name] = {"shape": tensor.codes.codes.shape, "bits": tensor.runs}
        else:
            arrays[name] = tensor
    samples = {name: _sample(leaf) for name, leaf in replaced.items()}
    facts = json.dumps({"version": VERSION, "coded": coded, "replaces": samples}, sort_keys=True)
    digest = hashlib.sha256()
    with atomic_file(path, durable=False) as file:
        for piece in safetensors_pieces(dict(sorted(arrays.items())), {"presk": facts}):
            digest.update(piece)
            file.write(piece)
    return CodesFile(os.path.abspath(path), digest.hexdigest())


def with_codes(leaves: Mapping[str, Any], realization: Realization) -> dict[str, Any]:
    """`leaves`, with the file's tensors in place of the weights that they were made from."""
    from safetensors import SafetensorError, safe_open

    codes = realization.codes
    assert codes is not None
    if digest_of(codes.path) != codes.sha256:
        advice = "it is damaged, or belongs to another realization; solve again"
        raise error("E9003", f"{codes.path} is not the file that `codes` names", help=advice)
    try:
        file = safe_open(codes.path, "numpy")
        facts = json.loads(file.metadata()["presk"])
        version = facts["version"]
    except (SafetensorError, LookupError, TypeError, ValueError):
        raise error("E9003", f"{codes.path} is no file of codes") from None
    if version != VERSION:
        raise UsageError(f"{codes.path}: its version is {version}, and this presk reads {VERSION}")
    for name, sample in facts["replaces"].items():
        if name in leaves and _sample(leaves[name]) != sample:
            raise error("E9005", f"{codes.path} was made from other weights: `{name}` differs")
    found = {name: leaf for name, leaf in leaves.items() if name not in facts["replaces"]}
    for name in sorted(file.keys()):
        if not name.endswith((_CODES, SCALES)):
            found[name] = file.get_tensor(name)
    for name, coded in facts["coded"].items():
        shape, runs = tuple(coded["shape"]), tuple(map(tuple, coded["bits"]))
        scales = tuple(file.get_slice(name + SCALES).get_shape())
        found[name] = Coded(shape, runs, scales, partial(_read, file, name, shape, runs))
    for name, leaf in found.items():
        is_fresh = realization.is_folded(name) and name not in facts["replaces"] and name in leaves
        if is_fresh or not _is_as_stated(leaf, realization.at_rest(name)):
            message = f"{codes.path} does not hold `{name}` as the realization states it"
            raise error("E9005", message, help="`quant` and `rewrites` go with their file")
    return found


def _is_as_stated(leaf: Any, stated: object) -> bool:
    if not isinstance(leaf, Coded) or not isinstance(stated, GroupedQuantizer):
        return not isinstance(leaf, Coded)
    if leaf.runs != (stated.runs or ((leaf.shape[0], stated.bits),)):
        return False
    over = stated.over if isinstance(stated.over, str) else stated.over % len(leaf.shape)
    groups = {axis: n // m for axis, (n, m) in enumerate(zip(leaf.shape, leaf.scales)) if n != m}
    return list(groups.values()) == [stated.group] and (isinstance(over, str) or over in groups)


def digest_of(path: str) -> str:
    """It is kept for as long as the file is untouched, so a warm start does not read the file."""
    with open_data(path) as file:
        stat = os.fstat(file.fileno())
        key = key_of(
            "codes", os.path.realpath(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        )
        if (known := DiskCache().read("facts", key)) is not None:
            return bytes(known).decode()
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    DiskCache().write("facts", key, len(digest), [digest.encode()])
    return digest


def fingerprint(leaves: Iterable[Any]) -> str:
    """Of a sample of each, whatever their names and order."""
    return hashlib.sha256("".join(sorted(map(_sample, leaves))).encode()).hexdigest()[:16]


def _sample(leaf: Any) -> str:
    """A digest of a few weights: enough to tell a fine-tuned model from its base."""
    while not isinstance(leaf, np.ndarray) or leaf.ndim > 1:
        leaf = leaf[len(leaf) // 2] if len(leaf) else np.zeros(0)
    some = convert(np.atleast_1d(leaf)[:_SAMPLED], FLOATS["f32"])
    return hashlib.sha256(some.tobytes()).hexdigest()[:16]
