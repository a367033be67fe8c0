"""What the user named, as a decoder for the engine: its source, its dimensions and its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from presk.driver.compilation import Compilation
from presk.driver.engine import decoder_pass
from presk.driver.options import Options
from presk.models.target import Target, resolve
from presk.models.weights_file import open_weights
from presk.runtime.weights import Weights
from presk.support import keys, seeded
from presk.support.diagnostics import UsageError
from presk.support.signature import Formal

_WEIGHT_SUFFIXES = (".psk.d", ".safetensors", ".npz", ".npy")


def open_decoder(
    target: Target, options: Options, seed: int, note: Callable[[str], None]
) -> tuple[Compilation, Weights]:
    """Dimensions that a file of weights fixes are bound. `seed` draws what nothing supplies."""
    if target.encoder is not None:
        raise UsageError(f"{target.encoder.name} is an encoder, and the engine runs decoders")
    compilation = Compilation(target.path, replace(options, consts=target.consts))
    signature, _ = decoder_pass(compilation.options).describe(compilation.presk)
    dims, path, serving = dict(options.dims), target.weights_file, signature.serving
    if target.model is None and path is None and serving and serving.weights:
        path = serving.weights + ".psk.d" * (not serving.weights.endswith(_WEIGHT_SUFFIXES))
    weights = None
    if path is not None:
        weights, dims = open_weights(path, signature.formals[0].spec, dims)
    compilation = compilation.with_options(entry=signature.entry, dims=tuple(dims.items()))
    _, signature, dims = decoder_pass(compilation.options).lower(compilation.presk)
    tree = signature.formals[0]
    if target.model is not None:
        weights = target.model.weights(tree)
    elif weights is None:
        note(f"no --weights, so they are drawn from the seed {seed}")
        drawn = seeded.draw(tree.spec, keys.split(keys.key(seed), 0), dims)
        weights = Weights(drawn, (seed, tree.spec, sorted(dims.items())))
    return compilation, weights


def named_weights(name: str, tree: Formal, dims: Mapping[str, int]) -> Weights:
    """`name` is a file or a model."""
    target = resolve("decoder.psk", name)
    return target.model.weights(tree) if target.model else open_weights(name, tree.spec, dims)[0]
