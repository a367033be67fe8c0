"""Ranks the parts of a realization by what each loses alone, with all else in `f32`."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from xdsl.ir import SSAValue

from presk.dialects.core.structure import FoldOp, FunctionOp, only_function
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import origin_of
from presk.driver.compilation import Compilation
from presk.numerics.realization import parse_realization, paths_of
from presk.runtime.codes import Coded, Rounded, with_codes, write_codes
from presk.runtime.weights import Weights
from presk.support.spans import Span
from presk.tune.calibration import spread
from presk.tune.judge import Judge
from presk.tune.menus import F32, Record
from presk.tune.subject import Progress, Sample, Subject

_SAMPLES = 8
_BY_SITE = ("storage", "arith", "product", "accum", "scaled")

Part = tuple[str, str, Record]
"""A place in the source, what is rounded there, and a realization that rounds only that."""


def rank_sites(
    subject: Subject,
    judge: Judge,
    realize: str,
    samples: Sequence[Sample],
    metric: str,
    progress: Progress,
) -> list[dict[str, Any]]:
    function = only_function(Compilation(subject.path, subject.options).core)
    record = json.loads(realize) if realize.startswith("{") else F32 | {"default": realize}
    samples, ranked = spread(samples, _SAMPLES), []
    with tempfile.TemporaryDirectory(prefix="presk-") as folder:
        for parts in (_weights(subject, function, record, folder), _lines(function, record)):
            for place, what, part in parts:
                progress(f"measuring {what} alone")
                losses = judge.measure(json.dumps(part), samples, lambda _: None).losses
                ranked.append({"place": place, "what": what, "measured": losses.measured(metric)})
    return sorted(ranked, key=lambda site: -site["measured"])


def _weights(subject: Subject, function: FunctionOp, record: Record, folder: str) -> Iterator[Part]:
    arguments = {each.name: value for value, each in function.arguments.items()}
    for number, names in enumerate(rounded_together(record, arguments)):
        part = only_weights(record, names, subject.weights, os.path.join(folder, str(number)))
        what = ", ".join(paths_of(name)[0] for name in names)
        yield _place(_last_reader(arguments[names[0]])), what, part


def rounded_together(
    record: Record, arguments: Iterable[str], keys: Sequence[str] = ("quant", "params")
) -> list[tuple[str, ...]]:
    """The arguments under these keys. Matrices that were rewritten together stay together."""
    by_path = {path: name for name in arguments for path in paths_of(name)}
    rewritten = [tuple(by_path[p] for p in r["weights"]) for r in record.get("rewrites") or ()]
    rounded = [by_path[path] for key in keys for path in record.get(key) or ()]
    return rewritten + [(name,) for name in rounded if not any(name in x for x in rewritten)]


def only_weights(
    record: Record, names: Sequence[str], weights: Weights | None, path: str
) -> Record:
    """A realization that rounds just these arguments. Their codes are written to `path`."""
    paths = {each for name in names for each in paths_of(name)}
    part = F32 | {
        key: {each: how for each, how in record[key].items() if each in paths}
        for key in ("quant", "params")
        if record.get(key)
    }
    if rewrites := [r for r in record.get("rewrites") or () if paths.intersection(r["weights"])]:
        part["rewrites"] = rewrites
    if record.get("codes") and weights and (codes := _codes(weights, record, names, path)):
        part["codes"] = codes
    return part


def _codes(weights: Weights, record: Record, names: Sequence[str], path: str) -> Record | None:
    """A file with the codes of these parameters, and what their rewrite adds."""
    originals = {name: weights.leaf(name) for name in weights.shapes()}
    tensors = {
        name: Rounded(leaf.read(), leaf.runs) if isinstance(leaf, Coded) else leaf
        for name, leaf in with_codes(originals, parse_realization(json.dumps(record))).items()
        if name.partition("$")[0] in names and leaf is not originals.get(name)
    }
    if not tensors:
        return None
    codes = write_codes(path, tensors, {n: originals[n] for n in tensors if n in originals})
    return {"file": codes.path, "sha256": codes.sha256}


def _last_reader(value: SSAValue) -> Span | None:
    """Of a tied table, that is the head."""
    spans = [
        _last_reader(op.block.args[use.index])
        if isinstance(op := use.operation, FoldOp)
        else (origin := origin_of(op)) and origin.span
        for use in value.uses
    ]
    return max(filter(None, spans), key=lambda span: span.start, default=None)


def _lines(function: FunctionOp, record: Record) -> Iterator[Part]:
    realization, lines = parse_realization(json.dumps(record)), dict[str, list[str]]()
    for op in function.block.walk():
        is_real = any(tensor_of(result).kind == "real" for result in op.results)
        if is_real and not isinstance(op, FoldOp) and (origin := origin_of(op)):
            sites = lines.setdefault(_place(origin.span), [])
            sites += [origin.site] * (origin.site not in sites and "/%" in origin.site)
    for place, sites in lines.items():
        part = {k: {s: v for s, v in (record.get(k) or {}).items() if s in sites} for k in _BY_SITE}
        for site in sites:
            format = str(realization.named_storage(site) or realization.default)
            if format not in ("f32", "f64") and site not in part["scaled"]:
                part["storage"][site] = format
        if any(part.values()):
            yield place, f"values in {sites[0].rpartition('/')[0]}", F32 | part
    if record.get("cache"):
        yield "", "the cache", F32 | {"cache": record["cache"]}


def _place(span: Span | None) -> str:
    return "" if span is None else f"{span.file}:{span.line}"
