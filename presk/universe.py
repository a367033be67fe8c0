"""The dialects and passes of presk, by name. Each is imported when it is first asked for."""

from __future__ import annotations

from importlib import import_module
from typing import Any

DIALECTS = {
    "presk": "presk.dialects.presk:PRESK",
    "core": "presk.dialects.core:CORE",
    "realize": "presk.dialects.realize:REALIZE",
    "kernel": "presk.dialects.kernel:KERNEL",
    "engine": "presk.dialects.engine:ENGINE",
}

PASSES = {
    "presk-lower": "presk.driver.pipelines:LowerPass",
    "presk-to-core": "presk.passes.presk_to_core:PreskToCorePass",
    "core-differentiate": "presk.passes.core.differentiate:DifferentiatePass",
    "core-optimize": "presk.passes.core.optimize:OptimizePass",
    "core-last-position": "presk.passes.core.last_position:LastPositionPass",
    "core-rewrite": "presk.passes.core.rewrite:RewritePass",
    "core-decompose": "presk.passes.core.decompose:DecomposePass",
    "core-simplify": "presk.passes.core.simplify:SimplifyPass",
    "core-carry-support": "presk.passes.core.support:CarrySupportPass",
    "core-round": "presk.passes.core.round:RoundPass",
    "core-derive-cache": "presk.passes.core.cache:DeriveCachePass",
    "core-to-realize": "presk.passes.core_to_realize:CoreToRealizePass",
    "realize-fuse": "presk.passes.realize.fuse:FusePass",
    "realize-layout": "presk.passes.realize.layout:LayoutPass",
    "realize-to-kernel": "presk.passes.realize_to_kernel:RealizeToKernelPass",
    "kernel-share": "presk.passes.kernel.share:SharePass",
    "kernel-lifetimes": "presk.passes.kernel.lifetimes:LifetimesPass",
    "kernel-verify-pipelines": "presk.passes.kernel.verify_pipelines:VerifyPipelinesPass",
    "kernel-watch": "presk.passes.kernel.watch:WatchPass",
    "presk-to-decoder": "presk.passes.engine.decoder:PreskToDecoderPass",
    "realize-to-engine": "presk.passes.engine.lower:RealizeToEnginePass",
    "engine-fold-jobs": "presk.passes.engine.fold_jobs:FoldJobsPass",
    "engine-verify-pipelines": "presk.passes.engine.verify_pipelines:VerifyPipelinesPass",
    "engine-allocate-store": "presk.passes.engine.allocate:AllocateStorePass",
    "engine-layout-memory": "presk.passes.engine.layout:LayoutMemoryPass",
    "engine-encode": "presk.passes.engine.encode:EncodePass",
}


def resolve(place: str) -> Any:
    module, _, name = place.partition(":")
    return getattr(import_module(module), name)
