"""Named arrays in `.safetensors`, `.npz` and `.npy` files. No pickle is ever loaded."""

from __future__ import annotations

import math
import os
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO

import numpy as np

from presk.io.mapped import STORED_FLOATS, MappedFile
from presk.numerics.storage import FLOATS, safetensors_pieces
from presk.support.diagnostics import error
from presk.support.files import atomic_file, open_data
from presk.support.memory import require_memory

SUFFIXES = (".safetensors", ".npz", ".npy")
UNNAMED = ""
"""The name of a `.npy` file's one array."""

_SAFETENSORS_TYPES = (
    *("F64", "F32", "F16", "BF16", "BOOL"),
    *("I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8"),
)
_READ_BYTES = 1 << 24
_MAX_NPY_HEADER = 10_000
"""NumPy's own limit, which it checks only after reading the header."""


def suffix_of(path: str) -> str | None:
    return next((suffix for suffix in SUFFIXES if path.lower().endswith(suffix)), None)


def read_arrays(path: str) -> dict[str, np.ndarray]:
    with open_data(path) as file:
        size = os.fstat(file.fileno()).st_size
        if suffix_of(path) == ".npy":
            return {UNNAMED: _read_npy(file, size, path)}
        if suffix_of(path) == ".npz":
            return _read_npz(file, path)
        return _read_safetensors(file, size, path)


def map_floats(path: str) -> tuple[dict[str, np.ndarray], MappedFile] | None:
    """The arrays, in any of `FLOATS`. None if only `read_arrays` can give them, or refuse them."""
    from safetensors import SafetensorError, safe_open

    with open_data(path) as file:
        size = os.fstat(file.fileno()).st_size
        if suffix_of(path) == ".npy":
            shape, fortran_order, dtype = _npy_header(file, size, path)
            is_whole = 0 < math.prod(shape) * dtype.itemsize <= size - file.tell()
            if fortran_order or dtype.kind != "f" or dtype not in FLOATS.values() or not is_whole:
                return None
            return {UNNAMED: (mapped := MappedFile(path)).array(shape, dtype, file.tell())}, mapped
    try:
        with safe_open(path, "numpy"):
            places = dict((mapped := MappedFile(path)).tensors())
        return {
            n: mapped.array(p.shape, STORED_FLOATS[p.dtype], p.offset) for n, p in places.items()
        }, mapped
    except (SafetensorError, KeyError, ValueError):
        return None


def write_arrays(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    """A `.npy` file takes exactly one."""
    with atomic_file(path) as file:
        if suffix_of(path) == ".npy":
            (array,) = arrays.values()
            np.lib.format.write_array(file, array, allow_pickle=False)
        elif suffix_of(path) == ".npz":
            # `np.savez` would take a leaf named `file` for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
        else:
            from safetensors.numpy import save

            file.write(save({name: np.asarray(a, order="C") for name, a in arrays.items()}))


def write_safetensors(
    path: str, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]
) -> None:
    with atomic_file(path) as file:
        file.writelines(safetensors_pieces(arrays, metadata))


def _read_npy(file: IO[bytes], size: int, place: str) -> np.ndarray:
    shape, fortran_order, dtype = _npy_header(file, size, place)
    if dtype.kind not in "fiub":
        held = "Python objects, which need a pickle" if dtype.hasobject else f"elements of {dtype}"
        raise error("E9002", f"{place} holds {held}; save floats, integers or booleans")
    needed, rest = math.prod(shape) * dtype.itemsize, size - file.tell()
    data = bytearray()
    if needed <= rest:
        require_memory(needed, f"reading {place}")
        # In pieces, because an archive may lie about `size` too.
        while piece := file.read(min(needed - len(data), _READ_BYTES)):
            data += piece
        rest = len(data)
    if rest < needed:
        message = f"{place} is cut short: it has {rest:,} bytes of data"
        raise error("E9003", f"{message}, and the shape {list(shape)} takes {needed:,}")
    try:
        array = np.ndarray(shape, dtype, data, order="F" if fortran_order else "C")
    except ValueError as failure:
        raise error("E9002", f"{place} has the impossible shape {list(shape)}: {failure}") from None
    return array.astype(dtype.newbyteorder("="), copy=False)


def _npy_header(file: IO[bytes], size: int, place: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    start = file.read(12)
    if not start or not start.startswith(np.lib.format.MAGIC_PREFIX[: len(start)]):
        raise error("E9002", f"{place} is not a .npy file")
    old = start[6:7] == b"\x01"
    length = int.from_bytes(start[8 : 10 if old else 12], "little")
    if len(start) < 12 or length + 10 > size:
        raise error("E9003", f"{place} is cut short: it ends in its header")
    if start[6] not in (1, 2, 3):
        raise error("E9002", f"{place} has the unknown .npy version {start[6]}")
    if length > _MAX_NPY_HEADER:
        raise error("E9002", f"{place} has a bad header: it is over {_MAX_NPY_HEADER:,} bytes")
    file.seek(8)
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, fortran_order, dtype = read(file)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as failure:
        raise error("E9002", f"{place} has a bad header: {str(failure)[:100]}") from None
    if any(length < 0 for length in shape):
        raise error("E9002", f"{place} has the impossible shape {list(shape)}")
    return shape, fortran_order, dtype


def _read_npz(file: IO[bytes], path: str) -> dict[str, np.ndarray]:
    if file.read(2) != b"PK":
        raise error("E9002", f"{path} is not a .npz file")
    arrays = {}
    try:
        with zipfile.ZipFile(file) as archive:
            for info in archive.infolist():
                with archive.open(info) as member:
                    array = _read_npy(member, info.file_size, f"`{info.filename}` in {path}")
                arrays[info.filename.removesuffix(".npy")] = array
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as failure:
        raise error("E9003", f"{path} is cut short or damaged: {failure}") from None
    return arrays


def _read_safetensors(file: IO[bytes], size: int, path: str) -> dict[str, np.ndarray]:
    from safetensors import SafetensorError, safe_open

    start = file.read(9)
    if start[8:].strip() not in (b"{", b""):
        raise error("E9002", f"{path} is not a .safetensors file")
    if (claimed := 8 + int.from_bytes(start[:8], "little")) > size:
        message = f"{path} is cut short: it has {size:,} bytes, and its header takes {claimed:,}"
        raise error("E9003", message)
    require_memory(size, f"reading {path}")
    try:
        with safe_open(path, framework="numpy") as tensors:
            names = tensors.keys()
            for name in names:
                if (kind := tensors.get_slice(name).get_dtype()) not in _SAFETENSORS_TYPES:
                    raise error("E9002", f"`{name}` in {path} has the unsupported type {kind}")
                if kind == "BF16":
                    import ml_dtypes  # noqa: F401  (teaches NumPy the type; slow to import)
            return {name: tensors.get_tensor(name) for name in names}
    except (SafetensorError, ValueError) as failure:
        if "not fully covered" in str(failure):
            message = f"{path} is cut short or padded: its length is not what its header says"
            raise error("E9003", message) from None
        raise error("E9002", f"{path} is not a valid .safetensors file: {failure}") from None
