"""Named arrays in `.safetensors`, `.npz` and `.npy` files. No pickle is ever loaded."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import IO

import numpy as np

from presk.io.mapped import STORED_FLOATS, MappedFile
from presk.numerics.storage import BF16, FLOATS, safetensors_pieces
from presk.support.diagnostics import error
from presk.support.files import atomic_file, open_data

SUFFIXES = (".safetensors", ".npz", ".npy")
UNNAMED = ""
"""The name of a `.npy` file's one array."""

Mapped = tuple[dict[str, np.ndarray], MappedFile]

_STORED_TYPES = {
    **STORED_FLOATS,
    **{f"{kind.upper()}{8 * n}": np.dtype(f"<{kind}{n}") for kind in "iu" for n in (1, 2, 4, 8)},
    "BOOL": np.dtype(bool),
}


def suffix_of(path: str) -> str | None:
    return next((suffix for suffix in SUFFIXES if path.lower().endswith(suffix)), None)


def map_arrays(path: str) -> Mapped:
    """Views of the file, which may be unaligned and in any byte order. Compressed ones are read."""
    arrays, file, in_bf16 = _mapped(path)
    if in_bf16:
        import ml_dtypes  # slow to import

        arrays |= {name: arrays[name].view(ml_dtypes.bfloat16) for name in in_bf16}
    return arrays, file


def map_floats(path: str) -> Mapped | None:
    """The same, each in one of `FLOATS`. None if the file has another type."""
    arrays, file, in_bf16 = _mapped(path)
    others = {array.dtype for name, array in arrays.items() if name not in in_bf16}
    return (arrays, file) if others <= {*FLOATS.values()} - {BF16} else None


def _mapped(path: str) -> tuple[dict[str, np.ndarray], MappedFile, set[str]]:
    """Also the names of those in `bf16`, which come as their bits."""
    from presk.io.npy import map_npy, map_npz

    with open_data(path) as file:
        size = os.fstat(file.fileno()).st_size
        if suffix_of(path) == ".npy":
            array, mapped = map_npy(file, size, path)
            return {UNNAMED: array}, mapped, set()
        if suffix_of(path) == ".npz":
            return *map_npz(file, path), set()
        return _map_safetensors(file, size, path)


def write_arrays(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    """A `.npy` file takes exactly one."""
    import zipfile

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
            file.writelines(safetensors_pieces(arrays, {}))


def write_safetensors(
    path: str, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]
) -> None:
    with atomic_file(path) as file:
        file.writelines(safetensors_pieces(arrays, metadata))


def _map_safetensors(
    file: IO[bytes], size: int, path: str
) -> tuple[dict[str, np.ndarray], MappedFile, set[str]]:
    from safetensors import SafetensorError, safe_open

    start = file.read(9)
    if start[8:].strip() not in (b"{", b""):
        raise error("E9002", f"{path} is not a .safetensors file")
    if (claimed := 8 + int.from_bytes(start[:8], "little")) > size:
        message = f"{path} is cut short: it has {size:,} bytes, and its header takes {claimed:,}"
        raise error("E9003", message)
    mapped = MappedFile(path)
    try:
        with safe_open(path, framework="numpy"):
            places = dict(mapped.tensors())
        arrays = {}
        for name, (offset, kind, shape) in places.items():
            if kind not in _STORED_TYPES:
                raise error("E9002", f"`{name}` in {path} has the unsupported type {kind}")
            arrays[name] = mapped.array(shape, _STORED_TYPES[kind], offset)
        return arrays, mapped, {name for name, place in places.items() if place.dtype == "BF16"}
    except (SafetensorError, ValueError) as failure:
        if "not fully covered" in str(failure):
            message = f"{path} is cut short or padded: its length is not what its header says"
            raise error("E9003", message) from None
        raise error("E9002", f"{path} is not a valid .safetensors file: {failure}") from None
