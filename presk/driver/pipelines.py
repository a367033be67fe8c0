"""The passes between the stages, listed once for `presk-opt` and for every command."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk import universe
from presk.driver.insertion import Insertion, weave
from presk.driver.options import OPT, Options, require_kernels
from presk.io.realizations import read_realization
from presk.numerics.realization import parse_realization
from presk.support.chip_names import is_engine
from presk.support.diagnostics import UsageError, error
from presk.support.settings import parse_settings

STAGES = ("core", "realize", "kernel")
_FIRST = "presk-to-core"


def _pass(name: str, **fields: Any) -> Any:
    return universe.resolve(universe.PASSES[name])(**fields)


def _passes(*names: str) -> list[ModulePass]:
    return [_pass(name) for name in names]


def entry_pass(options: Options) -> Any:
    """The first pass, which also knows the entry's signature."""
    return _pass(
        _FIRST,
        entry=options.entry,
        dims=tuple(f"{name}={value}" for name, value in options.dims),
        prefix_rank=options.prefix_rank,
        training=options.training,
        greedy=options.greedy,
        scores=options.scores,
        unroll=options.unroll,
        step=options.step.to_text(),
    )


def parts_passes(options: Options) -> list[ModulePass]:
    """From `entry_pass`'s result to the ops that a realization acts on."""
    return [_pass("core-differentiate", remat=options.remat), _pass("core-decompose")]


def stage_passes(stage: str, options: Options) -> list[ModulePass]:
    """The passes that make `stage` from the one before; for `core`, from `entry_pass`'s result."""
    if stage == "kernel":
        require_kernels(options.chip)
    passes = _with_insertions(stage, options)
    if stage == "kernel" and _doubts_kernels(options):
        passes.append(_pass("kernel-verify-pipelines", chip=options.chip))
    if stage == "kernel" and options.watched:
        passes.append(_pass("kernel-watch"))
    return passes


def verifies() -> bool:
    return os.environ.get("PRESK_VERIFY", "0") not in ("", "0")


def _doubts_kernels(options: Options) -> bool:
    from presk.chips.registry import BUILT_IN, find_chip

    declares = options.chip not in BUILT_IN and find_chip(options.chip).FAMILIES is not None
    return verifies() or bool(options.insertions) or declares


def _with_insertions(stage: str, options: Options) -> list[ModulePass]:
    passes = _own_passes(stage, options)
    if not (insertions := [Insertion.parse(text) for text in options.insertions]):
        return passes
    first = [i for i in insertions if stage == "core" and i.anchor == _FIRST]
    earlier = _pass_names(STAGES[: STAGES.index(stage)], options)
    return [*(p for i in first for p in i.passes()), *weave(passes, insertions, earlier)]


def check_insertions(options: Options, last: str) -> None:
    """Refuses an inserted pass that would not run on the way to the stage `last`."""
    for insertion in map(Insertion.parse, options.insertions):
        if insertion.anchor == _FIRST and insertion.side == "before":
            raise UsageError(f"cannot insert `{insertion.text}`: the first place is after={_FIRST}")
        names = _pass_names(STAGES[: STAGES.index(last) + 1], options)
        if insertion.anchor in names:
            continue
        if insertion.anchor in _pass_names(STAGES, options):
            why = f"it comes after the stage `{last}`, the last that is made here"
            why += " (the backend `interp` runs Core)" * (last == "core")
        elif insertion.anchor == "core-derive-cache":
            why = "it runs only for a cached step"
        else:
            why = f"the passes are {', '.join(_pass_names(STAGES, options))}"
        raise UsageError(f"cannot insert a pass {insertion.side} `{insertion.anchor}`: {why}")


def _pass_names(stages: Sequence[str], options: Options) -> list[str]:
    names = (each.name for stage in stages for each in _own_passes(stage, options))
    return list(dict.fromkeys([_FIRST, *names]))


def _optimization(options: Options) -> list[ModulePass]:
    if not options.opt:
        return []
    realization = parse_realization(options.realize)
    if realization.sites or realization.functions or realization.layout:
        message = "--opt changes the sites by which types or layouts are given"
        raise error(
            "E7002", message, help="leave out --opt, or use one type throughout and no plan"
        )
    given = next(text for text in options.inserted if text.startswith(OPT)).removeprefix(OPT)
    fields = {"balance": float(given)} if given else {}
    has_formats = realization.quant or realization.params or realization.cache
    has_formats = has_formats or realization.rewrites or is_engine(options.chip)
    return [_pass("core-optimize", contractions=not has_formats, **fields)]


def _own_passes(stage: str, options: Options) -> list[ModulePass]:
    """Uncached Core keeps its composite ops, so that the reference interpreter shares as little as
    possible with the compiler. It gives them up if a pass is inserted among their parts.
    """
    # A realization's rewrites name the sites of the source, so they come before `--opt`.
    early, late = _optimization(options), []
    if parse_realization(options.realize).rewrites:
        early, late = [], [_pass("core-rewrite", realize=options.realize), *early]
    decomposition = [
        *late,
        *_passes("core-decompose", "core-carry-support"),
        _pass("core-round", realize=options.realize),
        _pass("core-simplify"),
    ]
    anchors = {Insertion.parse(text).anchor for text in options.insertions} - {"core-carry-support"}
    in_parts = options.cached or bool(late[1:]) or any(p.name in anchors for p in decomposition)
    if stage == "core":
        derivatives = [_pass("core-differentiate", remat=options.remat), *early]
        if options.cached:
            return [*derivatives, *decomposition, *_passes("core-derive-cache", "core-simplify")]
        if options.last_position:
            derivatives.append(_pass("core-last-position", axis=None if options.scores else 1))
        return [*derivatives, _pass("core-carry-support"), *(decomposition if in_parts else ())]
    if stage == "realize":
        realization = parse_realization(options.realize)
        if options.training and (realization.params or realization.quant):
            raise error("E7001", "training keeps its weights in `default`: no `params` or `quant`")
        plan = options.realize if realization.layout else ""
        weights = ",".join(f"{name}:{stored}" for name, stored in options.weights)
        return [
            *([] if in_parts else decomposition),
            _pass("core-to-realize", realize=options.realize, weights=weights),
            _pass("realize-fuse", chip=options.chip, hold=options.hold),
            _pass("realize-layout", chip=options.chip, plan=plan, row_major=options.row_major),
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
    insert: tuple[str, ...] = ()
    hold: tuple[str, ...] = ()
    opt: bool = False
    report: bool = False
    quantize: str | None = None
    sequences: int | None = None
    """These two are for `to=engine`, where `greedy` asks for a greedy program."""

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
            realize=read_realization(self.realize),
            weights=tuple((name, stored) for name, _, stored in weights),
            chip=self.chip,
            inserted=self.insert + (OPT,) * self.opt,
            hold=self.hold,
        )

    def passes(self) -> list[ModulePass]:
        passes = self._to_engine() if self.to == "engine" else self._to_stage()
        return [replace(p, report=self.report) if p.name == "realize-fuse" else p for p in passes]

    def _to_stage(self) -> list[ModulePass]:
        if self.to not in STAGES:
            raise UsageError(f"to={self.to} is no stage; use core, realize, kernel or engine")
        if self.quantize is not None or self.sequences is not None:
            raise UsageError("quantize= and sequences= go with to=engine")
        options, stages = self.options, STAGES[: STAGES.index(self.to) + 1]
        check_insertions(options, self.to)
        return [entry_pass(options), *(p for s in stages for p in stage_passes(s, options))]

    def _to_engine(self) -> list[ModulePass]:
        from presk.driver.engine import EngineOptions, engine_passes

        for name in ("training", "scores", "unroll", "weights"):
            if getattr(self, name):
                raise UsageError(f"to=engine takes no {name}=")
        chip = "engine" if self.chip == "cpu" else self.chip
        own = EngineOptions(self.quantize, self.sequences, self.greedy)
        return engine_passes(replace(self.options, chip=chip), own)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.consts:
            raise UsageError("consts= needs Presk source: in IR the constants are substituted")
        for each in self.passes():
            each.apply(ctx, op)
