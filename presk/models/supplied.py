"""What a model or a file of weights supplies of an entry's arguments."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from presk.io.values import atoms, is_tree
from presk.io.weights import read_weights
from presk.models.target import Target
from presk.models.weights_file import open_weights
from presk.runtime.weights import Weights
from presk.support.diagnostics import error
from presk.support.seeded import Values
from presk.support.shapes import bind_shapes
from presk.support.signature import Signature, leaves


@dataclass(frozen=True)
class Supplied:
    weights: Weights | None
    """Those that stay in their files until they are packed."""
    values: Values
    """A file's."""
    dims: dict[str, int]
    """With those that the shapes fix."""

    @property
    def names(self) -> set[str]:
        return {*self.values, *(self.weights.shapes() if self.weights else ())}

    def arrays(self) -> Values:
        return dict(self.weights.arrays() if self.weights else self.values)


def first_argument(signature: Signature, values: Values) -> Weights:
    """As weights, however it was given or drawn."""
    first = (leaf for formal in signature.formals[:1] for leaf in leaves(formal.spec))
    return Weights(
        {leaf.name: np.asarray(values[leaf.name]) for leaf in first if leaf.kind == "real"}
    )


def supply(
    target: Target,
    signature: Signature,
    dims: Mapping[str, int],
    taken: Collection[str] = (),
    packs: bool = False,
) -> Supplied:
    """The first argument. `taken` names the arguments that data has filled already.

    If the caller only `packs` it, a file's tree too stays where it is.
    """
    first, model = next(iter(signature.formals), None), target.model
    names = {atom.name for atom in atoms(first.spec)} if first else set[str]()
    if not target.names_weights:
        # A model's other functions, which take no weights, may be run too.
        if not (model and first and is_tree(first.spec)) or names.issubset(taken):
            return Supplied(None, {}, dict(dims))
    elif first is None:
        raise error("E7001", f"`{signature.entry}` takes no argument for --weights to fill")
    elif names.intersection(taken):
        raise error("E7001", f"--weights and --data both supply `{first.name}`")
    if model is None:
        assert target.weights_file is not None
        if packs and is_tree(first.spec):
            weights, bound = open_weights(target.weights_file, first.spec, dims)
            return Supplied(weights, {}, bound)
        return Supplied(None, *read_weights(target.weights_file, first.spec, dims))
    shapes = (weights := model.weights(first)).shapes()
    pairs = [(spec, shapes[spec.name]) for spec in leaves(first.spec)]
    return Supplied(weights, {}, bind_shapes(pairs, dims, "E9005", f"{model.name}: "))
