"""A model's safetensors files, mapped: no tensor is read until it is used."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from presk.io.hub import Repository, read_json
from presk.io.mapped import STORED_FLOATS, MappedFile, Place
from presk.support.diagnostics import UsageError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    """The tensors of one file, or of all the shards that an index names."""

    def __init__(self, repository: Repository) -> None:
        self.paths = _paths(repository)
        self._files: list[MappedFile] = []
        self._places: dict[str, tuple[MappedFile, Place]] = {}
        for path in self.paths:
            self._open(path)

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def tensor(self, name: str) -> np.ndarray:
        file, (offset, dtype, shape) = self._places[name]
        if dtype not in STORED_FLOATS:
            path, known = file.path, ", ".join(STORED_FLOATS)
            raise UsageError(f"{path}: the tensor `{name}` is stored as {dtype}; presk has {known}")
        return file.array(shape, STORED_FLOATS[dtype], offset)

    def require_unchanged(self) -> None:
        for file in self._files:
            file.require_unchanged()

    def release(self) -> None:
        for file in self._files:
            file.release()

    def _open(self, path: Path) -> None:
        _validate(path)
        self._files.append(file := MappedFile(path))
        for name, place in file.tensors():
            if name in self._places:
                other = self._places[name][0].path
                raise UsageError(f"the tensor `{name}` is in {other} and in {path}")
            self._places[name] = file, place


def _paths(repository: Repository) -> list[Path]:
    """As in transformers, the single file comes before an index that a folder has too."""
    find = repository.on_disk if repository.on_disk(_INDEX) else repository.fetch
    if single := find(_SINGLE):
        return [single]
    if (index := repository.fetch(_INDEX)) is None:
        raise UsageError(
            f"{repository.name} has no {_SINGLE} and no {_INDEX}; presk never loads a pickle"
        )
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(map(_is_file_name, shards.values())):
        raise UsageError(f"{index}: `weight_map` must map each tensor to the name of a file")
    return [repository.require(shard) for shard in sorted(set(shards.values()))]


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name == Path(name).name and name.isprintable()


def _validate(path: Path) -> None:
    """The library checks that the header is well formed and accounts for every byte."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):
            return
    except SafetensorError as failure:
        reason = _cut_tensor(path) or str(failure).removeprefix("Error while deserializing ")
        raise UsageError(f"{path} is damaged or cut short: {reason}") from None
    except OSError as failure:
        raise UsageError(f"cannot read {path}: {failure.strerror or failure}") from None


def _cut_tensor(path: Path) -> str | None:
    """Names the tensor in which the file ends, if its header can say."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > min(size, 100 << 20):
            return None
        text = file.read(length)
    try:
        ends = [
            (8 + length + tensor["data_offsets"][1], name)
            for name, tensor in json.loads(text).items()
            if name != "__metadata__"
        ]
        _, name = min(end for end in ends if end[0] > size)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    return f"it has {size} of {max(ends)[0]} bytes, and ends within the tensor `{name}`"
