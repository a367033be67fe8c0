"""The passes from Presk to the engine's tables, listed once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk.dialects.engine import ProgramOp, only_program
from presk.dialects.syntax import TextAttr
from presk.driver.compilation import Compilation, after, tell_summary
from presk.driver.options import Options
from presk.driver.pipelines import stage_passes
from presk.engine.build import Build
from presk.passes.core.cache import DeriveCachePass
from presk.passes.engine.allocate import AllocateStorePass
from presk.passes.engine.decoder import PreskToDecoderPass
from presk.passes.engine.encode import EncodePass
from presk.passes.engine.fold_jobs import FoldJobsPass
from presk.passes.engine.layout import LayoutMemoryPass
from presk.passes.engine.lower import RealizeToEnginePass
from presk.passes.engine.verify_pipelines import VerifyPipelinesPass
from presk.support import plugins
from presk.support.diagnostics import UsageError


@dataclass(frozen=True)
class EngineOptions:
    """As the fields of `RealizeToEnginePass`. `Options.chip` names the build and the knobs."""

    quantize: str | None = None
    sequences: int | None = None
    greedy: bool = False


def decoder_pass(options: Options) -> PreskToDecoderPass:
    dims = tuple(f"{name}={value}" for name, value in options.dims)
    return PreskToDecoderPass(options.entry, dims, options.chip)


def engine_passes(options: Options, own: EngineOptions) -> list[ModulePass]:
    if options.insertions:
        raise UsageError("no pass can be inserted on the way to the engine; list them all with -p")
    step = replace(options, cached=True)
    shared = [*stage_passes("core", step), *stage_passes("realize", step)]
    # The engine has a ring of its own, and layouts of its own.
    shared = [DeriveCachePass(rings=False) if isinstance(p, DeriveCachePass) else p for p in shared]
    return [
        decoder_pass(options),
        *(each for each in shared if each.name != "realize-layout"),
        RealizeToEnginePass(options.chip, options.realize, own.quantize, own.sequences, own.greedy),
        *(FoldJobsPass(), VerifyPipelinesPass()),
        *(AllocateStorePass(), LayoutMemoryPass(), EncodePass()),
    ]


@plugins.blamed()
def compile_engine(
    compilation: Compilation, own: EngineOptions, build: Build | None = None
) -> ModuleOp:
    """With `build`, the jobs are placed for that one and not for the chip's."""
    passes = engine_passes(compilation.options, own)
    placing = passes.index(AllocateStorePass())
    module = after(passes[:placing], compilation.presk.clone())
    if summary := module.attributes.pop("core.optimized", None):
        tell_summary(cast("TextAttr", summary).data)
    if build is not None:
        only_program(module)["build"] = ProgramOp.spell(build)
    return after(passes[placing:], module)
