"""Measures a case, and compares the records of two runs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from presk.bench.cases import dataset_version
from presk.bench.checksums import Results, checksum, gap
from presk.bench.fixtures import Prepared
from presk.bench.peers import PEERS
from presk.bench.timing import Work, timed
from presk.bench.workloads import How, arguments, in_f64, workload
from presk.io.text import read_text
from presk.support.records import at, parse_record, require_version, typed

VERSION = 1
WITHOUT_OPT = "no_opt"
"""The peer of a run with `--opt`: presk without it."""

Record = dict[str, Any]
_LARGEST_GAP = {"f64": 1e-9, "f32": 1e-3}
_LEAST_CHANGE, _DEVIATIONS = 0.05, 3


def _peer(prepared: Prepared, xp: ModuleType, wide: bool = False) -> Callable[[], Any] | None:
    case = prepared.case
    if case.operation == "compile" or (peer := PEERS.get(case.entry or case.operation)) is None:
        return None
    given = [x.astype("f8") if wide and x.dtype.kind == "f" else x for x in arguments(prepared)]
    return partial(peer, xp, *(xp.asarray(x) for x in given))


def _first(result: Any) -> Results:
    return None if result is None else [np.asarray(result)]


def measure(prepared: Prepared, how: How, libraries: Mapping[str, ModuleType]) -> Record:
    """A wrong result gets a `fault`, and no time."""
    case, own = prepared.case, workload(prepared, how)
    exact = _peer(prepared, np, wide=True)
    reference = _first(exact()) if exact else in_f64(prepared, how.threads)
    results, limit = own.results(), _LARGEST_GAP[case.realization]
    total, error = str(checksum(case.operation, results)), gap(results, reference)
    record: Record = {"case_id": case.case_id, **case.labels, **case.shape, "checksum": total}
    record |= {"backend": how.backend if own.work else "engine", "realization": case.realization}
    record |= {"threads": how.threads, "opt": how.opt, "peers": {}}
    record["gap"] = error if math.isfinite(error) else None
    if error > limit:
        return record | {"fault": f"the gap is {error:.1e}, over {limit:g}"}
    if not how.inserted and case.checksum not in (None, total):
        return record | {"fault": f"the checksum is {total}, not {case.checksum}"}
    if own.work is None:
        return record | {"cycles": own.cycles}
    plain = workload(prepared, replace(how, inserted=())).work if how.opt else None
    timing, *others = timed([own.work, plain] if plain else [own.work])
    record |= timing | {"peers": dict(zip([WITHOUT_OPT], others))}
    if case.flops:
        record["gflops"] = case.flops / timing["median_s"] / 1e9
    # One library at a time: idle workers spin.
    for name, xp in libraries.items():
        if peer := _peer(prepared, xp):
            error = gap(_first(peer()), reference)
            record["peers"][name] = {"gap": error if math.isfinite(error) else None}
            record["peers"][name] |= timed([Work(peer)])[0] if error <= limit else {}
    return record


def document(records: list[Record]) -> Record:
    from presk.runtime.cpu import resolve_cpu

    head = {"version": VERSION, "dataset_version": dataset_version()}
    return head | {"cpu": resolve_cpu("cpu").name, "cases": records}


def read_run(path: str) -> Record:
    return parse_record(read_text(path), path, _checked_run)


def _checked_run(given: Any) -> Record:
    require_version(given, VERSION)
    if not isinstance(given, dict) or not {"cases", "dataset_version"} <= given.keys():
        raise ValueError("it is no run that `presk bench --out` recorded")
    for record in at("cases", lambda cases: typed(cases, list, "a list"), given["cases"]):
        name = typed(typed(record, dict, "a case").get("case_id"), str, "a `case_id`")
        at(name, _check_times, record)
    return given


def _check_times(record: Any) -> None:
    for key in typed(record, dict, "an object").keys() & {"median_s", "mad_s", "cycles"}:
        value = typed(record[key], int | float, f"a number in `{key}`")
        if not 0 <= value < 1e30 or (value < 1e-30 and key != "mad_s"):
            raise ValueError(f"`{key}` is out of range")
    for peer in typed(record.get("peers", {}), dict, "an object in `peers`").values():
        _check_times(peer)


@dataclass(frozen=True)
class Change:
    case_id: str
    verdict: str
    """`faster`, `slower`, `same`, `wrong`, `untimed`, `added` or `removed`."""
    speedup: float | None = None
    peer_speedup: float | None = None
    """The peers' own, which shows how much of `speedup` is the machine's."""
    same_bits: bool | None = None


def compare(old: Record, new: Record) -> list[Change]:
    before, after = ({each["case_id"]: each for each in run["cases"]} for run in (old, new))
    return [
        _change(name, before[name], after[name])
        if name in before and name in after
        else Change(name, "added" if name in after else "removed")
        for name in before | after
    ]


def _change(name: str, old: Record, new: Record) -> Change:
    same_bits = (
        old["checksum"] == new["checksum"] if "checksum" in old and "checksum" in new else None
    )
    if (ratio := _speedup(old, new)) is None:
        return Change(name, "wrong" if "fault" in new else "untimed", same_bits=same_bits)
    peers = ((peer, new.get("peers", {}).get(n, {})) for n, peer in old.get("peers", {}).items())
    drifts = [drift for pair in peers if (drift := _speedup(*pair))]
    noise = 0.0
    if "median_s" in old and "median_s" in new:
        spread = sum(each.get("mad_s", 0) / each["median_s"] for each in (old, new))
        noise = max(_LEAST_CHANGE, _DEVIATIONS * spread)
    verdict = "faster" if ratio > 1 + noise else "slower" if 1 / ratio > 1 + noise else "same"
    drift = statistics.geometric_mean(drifts) if drifts else None
    return Change(name, verdict, ratio, drift, same_bits)


def _speedup(old: Record, new: Record) -> float | None:
    return next((old[k] / new[k] for k in ("median_s", "cycles") if k in old and k in new), None)
