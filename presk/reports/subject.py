"""The entry that a report describes, with every dimension bound."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.io.values import is_tree
from presk.models import Target
from presk.models.supplied import supply
from presk.models.target import DROPPING
from presk.support import training
from presk.support.diagnostics import UsageError
from presk.support.seeded import draw_inputs
from presk.support.signature import TRAINED_ENTRY, Signature, leaves
from presk.support.training import StepOptions
from presk.train.job import TUNING

if TYPE_CHECKING:
    from presk.runtime.weights import Weights

MODEL_LENGTH = 128
"""Tokens, where a model is given no `--dim`."""


@dataclass(frozen=True)
class Reported:
    target: Target
    compilation: Compilation
    """With its dimensions fixed, as `presk run` and `presk export` compile it."""
    is_bound: bool = True

    @property
    def options(self) -> Options:
        return self.compilation.options

    @property
    def is_step(self) -> bool:
        return self.options.entry == training.STEP

    @cached_property
    def weights(self) -> Weights | None:
        """Those of a model or of a file, which are packed once."""
        formals, target = self.compilation.signature.formals, self.target
        is_given = target.model is not None or target.weights_file is not None
        if self.is_step or not (is_given and formals and is_tree(formals[0].spec)):
            return None
        return target.weights(formals[0])

    def with_options(self, **changes: Any) -> Reported:
        changed = replace(self, compilation=self.compilation.with_options(**changes))
        if changed.is_step == self.is_step:
            vars(changed)["weights"] = self.weights
        return changed

    def packed(self) -> Reported:
        """With the floats that its weights are stored in under this realization."""
        if self.weights is None:
            return self
        return self.with_options(weights=self.weights.formats(self.options.realize))


def open_entry(
    target: Target, options: Options, step: bool = False, needs_dims: bool = True
) -> Reported:
    """Dimensions that are not given come from the weights, the training run or a model's usual."""
    options = replace(options, consts=target.consts, entry=options.entry or target.entry)
    if step or options.entry == training.STEP:
        how = StepOptions()
        if (family := target.family) is not None:  # as `presk train` tunes it
            objective = DROPPING if family.architecture.has_dropout else target.entry
            how = StepOptions(objective, next_token=True, optimizer=TUNING)
        options = replace(options, entry=training.STEP, training=True, step=how)
    if options.entry is None:
        raise UsageError("name a function with --entry, or give --step")
    compilation = Compilation(target.path, options)
    if compilation.signature.kind == "initializer":
        raise UsageError(f"`{options.entry}` only draws numbers, and has no kernels")
    if found := _implied_dims(target, compilation):
        compilation = compilation.with_options(dims=(*options.dims, *found.items()))
    is_bound = not compilation.signature.run_time_dims
    if needs_dims or is_bound:
        compilation.signature.check_dims({})
    return Reported(target, compilation, is_bound)


def _implied_dims(target: Target, compilation: Compilation) -> dict[str, int]:
    signature, found = compilation.signature, dict[str, int]()
    if target.weights_file is not None:
        found |= supply(target, signature, {}, packs=True).dims
    if target.is_family:
        for dim in (dim for dim in signature.dims if dim.used):
            bound = dim.bound and dim.bound.constant
            found.setdefault(dim.name, min(bound, MODEL_LENGTH) if bound else 1)
    elif compilation.options.entry == training.STEP:
        run = compilation.with_options(entry=TRAINED_ENTRY, dims=()).signature.training
        if run is not None and run.batch is not None:
            found = dict.fromkeys(batch_dims(signature), run.batch) | found
    return {name: n for name, n in found.items() if name in signature.run_time_dims}


def arguments(reported: Reported, seed: int, given: Collection[str] = ()) -> dict[str, Any]:
    """Those of a run, less `given` and `reported.weights`: from `--weights`, or else drawn."""
    signature, target, values = reported.compilation.signature, reported.target, dict[str, Any]()
    if reported.weights is None and target.weights_file is not None:
        values |= supply(target, signature, {}).values
    elif reported.is_step and target.model is not None:
        values |= target.model.weights(signature.formals[0]).arrays()
    packed = reported.weights.shapes() if reported.weights else ()
    values |= draw_inputs(signature, seed, {}, {*values, *packed, *given})
    values |= {name: np.asarray(x, np.float64) for name, x in signature.injected(values).items()}
    for name in [name for name in values if name.startswith(f"{training.SECOND_MOMENTS}.")]:
        values[name] = np.abs(values[name])
    return values


def batch_dims(signature: Signature) -> list[str]:
    axes = (axis for formal in signature.formals for x in leaves(formal.spec) for axis in x.axes)
    names = (dim for name, length in axes if name == "batch" for dim in length.variables)
    return list(dict.fromkeys(names))


@contextmanager
def aside() -> Iterator[None]:
    """For a further compilation of the entry, of which `--opt` should say nothing."""
    logger = logging.getLogger("presk.opt")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def prefix_dims(compilation: Compilation) -> list[str]:
    return [dim.name for dim in compilation.signature.dims if dim.role == "prefix"]


def unbound(reported: Reported) -> tuple[Compilation, dict[str, int]]:
    """The entry with run-time dimensions, and the values that were given for them."""
    given = dict(reported.options.dims)
    prefix = prefix_dims(reported.compilation)
    compilation = reported.compilation.with_options(dims=(), prefix_rank=len(prefix) or None)
    names = prefix_dims(compilation)
    given |= {new: given[old] for new, old in zip(names, prefix) if old in given}
    return compilation, {n: given[n] for n in compilation.signature.run_time_dims if n in given}
