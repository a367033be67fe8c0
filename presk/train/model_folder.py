"""Writes trained weights as a model's folder, which transformers and presk both load."""

from __future__ import annotations

import filecmp
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from presk.io.arrays import write_safetensors
from presk.io.hub import HubError, Repository, read_json
from presk.io.records import write_object
from presk.models.family import Architecture
from presk.models.model import Model
from presk.support.files import write_atomically

_COPIED = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "generation_config.json"),
)
_INDEX = "model.safetensors.index.json"
_WEIGHTS, _CONFIG = "model.safetensors", "config.json"
_HEAD = "lm_head."


def holds_model(folder: str) -> bool:
    has = set(os.listdir(folder)).__contains__
    return has(_CONFIG) and (has(_WEIGHTS) or has(_INDEX))


def replaced_files(folder: str, model: Model) -> list[str]:
    """The paths whose contents `write_model` would replace or remove."""
    paths = [Path(folder, name) for name in (_CONFIG, _WEIGHTS, _INDEX, *_COPIED)]
    present = [path for path in paths if path.is_file()]
    own = companions(model) if present else {}
    return [
        str(path)
        for path in present
        if (new := own.get(path.name)) is None or not filecmp.cmp(path, new, shallow=False)
    ]


def companions(model: Model) -> dict[str, Path | None]:
    """The files beside the weights. Offline, those that were never downloaded count as absent."""
    files, found = Repository(model.name), dict[str, Path | None]()
    fetch = files.fetch
    for name in _COPIED:
        try:
            found[name] = fetch(name)
        except HubError:
            found[name], fetch = None, files.on_disk
    return found


def write_model(folder: str, model: Model, weights: Mapping[str, np.ndarray]) -> None:
    """`weights` go by leaf path. `config.json` comes last, since it makes the folder a model."""
    tensors = _tensors(model.architecture, weights)
    write_safetensors(os.path.join(folder, _WEIGHTS), tensors, {"format": "pt"})
    for name, source in (companions(model) | {_INDEX: None}).items():
        if source is not None:
            write_atomically(os.path.join(folder, name), source.read_bytes())
            continue
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(folder, name))  # an earlier model's
    config = read_json(Repository(model.name).require(_CONFIG))
    # transformers would round the weights to the type that the old ones had.
    dtype = next(iter(tensors.values())).dtype.name
    config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    write_object(os.path.join(folder, _CONFIG), config)


def _tensors(architecture: Architecture, leaves: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The inverse of loading: layers apart, and each in the checkpoint's own arrangement."""
    tensors: dict[str, np.ndarray] = {}
    for path, weight in architecture.weights.items():
        leaf = leaves[path].astype(np.float64) if leaves[path].dtype == object else leaves[path]
        for number, layer in enumerate(leaf if weight.is_stacked else [leaf]):
            name, layer = weight.name.format(number), layer.T if weight.transposed else layer
            name = name if name.startswith(_HEAD) else architecture.prefix + name
            if weight.columns is None:
                tensors[name] = layer
                continue
            if name not in tensors:
                tensors[name] = np.zeros(weight.shape, layer.dtype)
            tensors[name][..., slice(*weight.columns)] = layer
    return tensors
