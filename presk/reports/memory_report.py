"""What `presk memory` reports: a record, and its lines."""

from __future__ import annotations

from typing import Any

from presk.passes.core.differentiate import POLICIES
from presk.reports.memory import Count
from presk.reports.subject import Reported
from presk.reports.words import bound_dims, columns, scaled, share
from presk.support import training
from presk.support.wording import counted

Record = dict[str, Any]
USUAL_DEPTH = 2

_TERMS = {
    "params": "parameters",
    "moments": "moments",
    "others": "batch",
    "gradients": "gradient",
    "kept": "kept for the backward",
    "temporaries": "temporaries",
}


def steps_of(reported: Reported, threads: int, known: Count | None = None) -> list[Record]:
    """A training step under each policy. `known` has been counted already."""
    found = []
    for remat in POLICIES:
        count = known if known and known.compilation.options.remat == remat else None
        changes = {"entry": training.STEP, "training": True, "remat": remat, "weights": ()}
        count = count or Count(reported.compilation.with_options(**changes), {}, threads)
        found.append(count.of_a_step())
    return found


def title(reported: Reported) -> str:
    options = reported.options
    dims = bound_dims(dict(options.dims))
    format = "its realization" if options.realize.startswith("{") else options.realize
    return f"`{options.entry}`{dims and f' with {dims}'}, in {format}"


def _place(record: Record) -> str:
    parts = [record["site"], record["call"] and f"in {record['call']}"]
    return " ".join(filter(None, [*parts, record["line"] and f"({record['line']})"]))


def entry_lines(record: Record, depth: int = USUAL_DEPTH) -> list[str]:
    params, arena = record["params"], record["arena"]
    types = ", ".join(params["types"])
    threads = counted(arena["threads"], "thread")
    peak = f"at launch {record['at']} of {record['launches']}: {_place(record)}"
    rows = [
        ("parameters", params["bytes"], f"{params['count']:,} numbers{types and f' in {types}'}"),
        ("inputs", record["inputs"], "the parameters and the other arguments"),
        ("peak", record["peak"], peak),
        ("outputs", record["outputs"], ""),
        ("needs", record["needs"], "inputs + peak"),
        ("C arena", arena["total"], f"with {arena['scratch']:,} of scratch a thread, {threads}"),
        ("placed", record["placed"], "the buffers in one block, by their lifetimes"),
        ("native arena", arena["native"], "temporaries and scratch; the outputs lie apart"),
    ]
    lines = columns(((a, f"{n:,}", "bytes", scaled(n, "B"), b) for a, n, b in rows), "<><><")
    if cache := record.get("cache"):
        lines += ["", *cache_lines(cache)]
    if calls := [call for call in record["calls"] if call["path"].count("/") < depth]:
        table = [("call", "runs", "parameters", "share of the peak", "", "own peak")]
        table.append(("(the entry)", "1", "", *_shares(record["own"], record["peak"]), ""))
        for call in calls:
            *outer, name = call["path"].split("/")
            numbers = (f"{call['runs']:,}", f"{call['params']:,}")
            shares = _shares(call["share"], record["peak"])
            table.append(("  " * len(outer) + name, *numbers, *shares, f"{call['own']:,}"))
        lines += ["", *columns(table, "<>>>>>")]
    return lines


def _shares(part: int, whole: int) -> tuple[str, str]:
    return f"{part:,}", share(part, whole)


def cache_lines(cache: Record) -> list[str]:
    if "refused" in cache:
        return [f"KV cache  none: {cache['refused']}"]
    if not cache["states"]:
        return ["KV cache  none: no position reads an earlier one"]
    each = f"{cache['per_position']:,} a position"
    each += f" and {cache['fixed']:,} a sequence" * bool(cache["fixed"])
    extent = f"{cache['sequences']} × {cache['length']} positions"
    if cache["per_position"] and cache["length"] % cache["granule"]:
        extent += f", rounded up to a multiple of {cache['granule']}"
    return [f"KV cache  {cache['bytes']:,} bytes  {scaled(cache['bytes'], 'B')}  {each}; {extent}"]


def symbolic_lines(symbolic: Record) -> list[str]:
    lines = [f"{name} = {text}" for name, text in symbolic["text"].items()]
    peaks = symbolic["peaks"]
    if len(peaks) == 1:
        return [*lines, f"peak = {peaks[0]['text']}  at {_place(peaks[0])}"]
    rows = (("", peak["text"], f"at {_place(peak)}") for peak in peaks)
    return [*lines, "peak = the largest of", *columns(rows, "<<<")]


def step_lines(steps: list[Record]) -> list[str]:
    def row(name: str, values: Any) -> tuple[str, ...]:
        return name, *(f"{x:,}" if isinstance(x, int) else x for x in values)

    rows = [row("bytes", (step["remat"] for step in steps))]
    rows += [row(name, (s[key] for s in steps)) for key, name in _TERMS.items() if key in steps[0]]
    rows += [row(f"most in {x}", (s["phases"][x] for s in steps)) for x in steps[0]["phases"]]
    rows.append(row("peak", (step["peak"] for step in steps)))
    rows += [row(f"  {name}", (s["terms"][key] for s in steps)) for key, name in _TERMS.items()]
    places = (f"under {s['remat']}: in the {s['peak_phase']}, at {s['peak_call']}" for s in steps)
    return [*columns(rows, "<>>"), "", *(f"the peak {x}".removesuffix(", at ") for x in places)]
