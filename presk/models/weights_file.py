"""The file that `--weights` names, as weights that are packed once."""

from __future__ import annotations

import os
from collections.abc import Mapping

from presk.io.arrays import suffix_of
from presk.io.mapped import HELD_BYTES
from presk.io.weights import map_weights, read_weights
from presk.runtime.weights import Weights, file_identity
from presk.support.signature import Spec


def open_weights(path: str, tree: Spec, dims: Mapping[str, int]) -> tuple[Weights, dict[str, int]]:
    """Also `dims`, with those that the file fixes."""
    # An archive is read for its checksums in any case, and `np.savez` overwrites it in place.
    is_held = suffix_of(path) == ".npz" and os.path.isfile(path)
    is_held = is_held and os.path.getsize(path) <= HELD_BYTES
    mapped = None if is_held else map_weights(path, tree, dims)
    arrays, bound = read_weights(path, tree, dims) if mapped is None else mapped[0]
    identity = file_identity(path), tree, sorted(bound.items())
    return Weights(arrays, identity, mapped and mapped[1]), bound
