"""The file that `--weights` names, as weights that are packed once."""

from __future__ import annotations

from collections.abc import Mapping

from presk.io.weights import map_weights, read_weights
from presk.runtime.weights import Weights, file_identity
from presk.support.signature import Spec


def open_weights(path: str, tree: Spec, dims: Mapping[str, int]) -> tuple[Weights, dict[str, int]]:
    """Also `dims`, with those that the file fixes."""
    mapped = map_weights(path, tree, dims)
    arrays, bound = read_weights(path, tree, dims) if mapped is None else mapped[0]
    identity = file_identity(path), tree, sorted(bound.items())
    return Weights(arrays, identity, mapped[1].release if mapped else lambda: None), bound
