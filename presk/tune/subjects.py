"""Chooses the subject of a solve for what the user named, and its budget."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from presk.driver.build import describe
from presk.driver.options import Options
from presk.models import Target
from presk.serve.server import as_served, has_serve_block, serves_logits
from presk.serve.source import Settings
from presk.support.chip_names import is_engine
from presk.support.diagnostics import UsageError
from presk.support.signature import SERVED_ENTRY
from presk.support.source import MAX_SOURCE_BYTES
from presk.tune.budget import METRICS, Budget, budget_of, is_format, limits_of, objective_of

if TYPE_CHECKING:
    from presk.tune.subject import Subject


def subject_of(
    target: Target,
    settings: Settings,
    tokenizer: str | None = None,
    *,
    seed: int = 0,
    data: str | None = None,
    options: Options | None = None,
    serving: bool = False,
) -> Subject:
    """`seed` draws weights that nothing supplies, and `data` is the file that will be read.

    `options` are those of a run. Unless it is `serving`, a named entry is a plain function.
    """
    if is_engine(settings.chip) and not serving and options is None:
        from presk.tune.engine import engine_subject

        return engine_subject(target, settings, tokenizer, seed)
    if tokenizer is not None and settings.entry is None and options is None:
        target = as_served(target)
    is_served = serving or (
        settings.entry is None and _is_readable(target) and has_serve_block(target)
    )
    if is_served and target.encoder is None and not serves_logits(target):
        from presk.tune.served import ServedProgram

        return ServedProgram(target, settings, tokenizer)
    if (entry := settings.entry or target.entry) is None:
        raise UsageError(f"name a function of {target.path} with --entry")
    options = options or Options(entry, settings.dims, None, target.consts)
    options = replace(options, inserted=settings.inserted, chip=settings.chip or "cpu")
    if target.encoder is not None:
        from presk.tune.functions import Encoder

        return Encoder(target, replace(options, dims=()), settings.threads, tokenizer)
    is_language = serving or entry == target.entry
    if tokenizer is not None and (target.vision is not None or not is_language):
        settings.note(f"the tokenizer is not used: `{entry}` is measured on arrays, not on text")
    if target.vision is not None:
        from presk.tune.vision import VisionModel

        return VisionModel(target, replace(options, dims=()), settings.threads)
    if is_language:
        from presk.tune.language import LanguageModel

        kept = tuple(pair for pair in options.dims if serving and not target.is_family)
        return LanguageModel(target, replace(options, dims=kept), settings.threads, tokenizer)
    from presk.tune.functions import Function

    return Function(target, options, settings.threads, seed, data)


def serving_budget(
    target: Target, settings: Settings, given: Mapping[str, Any], as_flags: bool = True
) -> Budget | None:
    """That of the flags, or else of the block's `precision` clause. A flag overrides its part."""
    if limits_of(given, as_flags) or not _may_have_clause(target):
        return budget_of(given, as_flags)
    options = Options(settings.entry or SERVED_ENTRY, consts=target.consts, scores=True)
    serving = describe(target.path, options).signature.serving
    is_overridden = given.get("realize") is not None or settings.backend == "interp"
    if serving is None or not serving.budget or is_overridden:
        return budget_of(given, as_flags)
    values = serving.budget
    limits = tuple((name, float(value)) for name, value in values if name in METRICS.values())
    formats = tuple(str(value) for name, value in values if name == "quantize")
    path = given.get("calibration") or dict(values).get("calibration")
    if not limits:
        obstacle = "it states no budget"
    elif unknown := [name for name in formats if not is_format(name)]:
        obstacle = f"`{unknown[0]}` is no format of weights"
    elif path is None:
        obstacle = "there is no calibration data (--calibration FILE gives it)"
    elif given.get("calibration") is None and not os.path.exists(str(path)):
        obstacle = f"there is no calibration data at {path}"
    else:
        return Budget(limits, str(path), objective_of(given, as_flags), formats)
    settings.note(f"`precision = {dict(serving.clauses)['precision']}`: {obstacle}; running in f32")
    return None


def _may_have_clause(target: Target) -> bool:
    is_own = not target.is_family and _is_readable(target)
    return is_own and "precision" in target.source() and not serves_logits(target)


def _is_readable(target: Target) -> bool:
    """A pipe can be read only once, and the front end has its own words for other faults."""
    return os.path.isfile(target.path) and os.path.getsize(target.path) <= MAX_SOURCE_BYTES
