"""The passes between the stages, listed once for `presk-opt` and for every command."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk import universe
from presk.driver.options import Options
from presk.support.diagnostics import UsageError
from presk.support.settings import parse_settings

STAGES = ("core", "realize", "kernel")


def _pass(name: str, **fields: Any) -> Any:
    return universe.resolve(universe.PASSES[name])(**fields)


def _passes(*names: str) -> list[ModulePass]:
    return [_pass(name) for name in names]


def entry_pass(options: Options) -> Any:
    """The first pass, which also knows the entry's signature."""
    return _pass(
        "presk-to-core",
        entry=options.entry,
        dims=tuple(f"{name}={value}" for name, value in options.dims),
        prefix_rank=options.prefix_rank,
        training=options.training,
        greedy=options.greedy,
        scores=options.scores,
        unroll=options.unroll,
    )


def stage_passes(stage: str, options: Options) -> list[ModulePass]:
    """The passes that make `stage` from the one before it; for `core`, from `entry_pass`'s result.

    Uncached Core keeps its composite ops, so that the reference interpreter shares as little as
    possible with the compiler.
    """
    decomposition = ("core-decompose", "core-carry-support", "core-simplify")
    if stage == "core":
        derivatives = _pass("core-differentiate", remat=options.remat)
        if options.cached:
            return [derivatives, *_passes(*decomposition, "core-derive-cache", "core-simplify")]
        return [derivatives, _pass("core-carry-support")]
    if stage == "realize":
        weights = ",".join(f"{name}:{stored}" for name, stored in options.weights)
        return [
            *([] if options.cached else _passes(*decomposition)),
            _pass("core-to-realize", realize=options.realize, weights=weights),
            _pass("realize-fuse", chip=options.chip),
            _pass("realize-layout", chip=options.chip),
        ]
    return _passes("realize-to-kernel", "kernel-share", "kernel-lifetimes")


@dataclass(frozen=True)
class LowerPass(ModulePass):
    """A name for the passes from Presk to the stage `to`. The fields are those of `Options`."""

    name = "presk-lower"
    entry: str | None = None
    to: str = "kernel"
    dims: tuple[str, ...] = ()
    consts: tuple[str, ...] = ()
    prefix_rank: int | None = 1
    training: bool = False
    greedy: bool = False
    scores: bool = False
    unroll: bool = False
    remat: str = "store"
    cached: bool = False
    realize: str = "f32"
    weights: tuple[str, ...] = ()
    chip: str = "cpu"

    @property
    def options(self) -> Options:
        weights = [item.partition(":") for item in re.findall(r"[^,\s]+", ",".join(self.weights))]
        return Options(
            entry=self.entry,
            dims=parse_settings("dims", self.dims),
            prefix_rank=self.prefix_rank,
            consts=parse_settings("consts", self.consts, fractions=True),
            training=self.training,
            greedy=self.greedy,
            scores=self.scores,
            unroll=self.unroll,
            remat=self.remat,
            cached=self.cached,
            realize=self.realize,
            weights=tuple((name, stored or self.realize) for name, _, stored in weights),
            chip=self.chip,
        )

    def passes(self) -> list[ModulePass]:
        if self.to not in STAGES:
            why = "is not implemented yet" if self.to == "engine" else "is no stage"
            raise UsageError(f"to={self.to} {why}; use core, realize or kernel")
        options, stages = self.options, STAGES[: STAGES.index(self.to) + 1]
        return [entry_pass(options), *(p for s in stages for p in stage_passes(s, options))]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.consts:
            raise UsageError("consts= needs Presk source: in IR the constants are substituted")
        for each in self.passes():
            each.apply(ctx, op)
