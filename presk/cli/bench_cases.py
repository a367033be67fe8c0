"""`presk bench --case`, `--sample`, `--all` and `--list` run the registry; `--compare` its runs."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import click

from presk.cli import options
from presk.cli.output import note
from presk.support.diagnostics import PreskError, UsageError
from presk.support.wording import did_you_mean

if TYPE_CHECKING:
    from presk.bench import Case, Prepared
    from presk.bench.records import Record
    from presk.bench.workloads import How

_JSON = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


@click.command("bench")
@click.option(
    "--case",
    "patterns",
    multiple=True,
    metavar="ID",
    help="A case's id, or a pattern such as 'mul_*'. Repeats.",
)
@click.option("--sample", is_flag=True, help="One case of each operation.")
@click.option("--all", "every", is_flag=True, help="Every case. Some download a model.")
@click.option("--list", "listing", is_flag=True, help="Print the ids, and run nothing.")
@click.option("--checksums", is_flag=True, help="Print each case's diagnostic line, untimed.")
@click.option("--no-peers", is_flag=True, help="Leave out NumPy and PyTorch.")
@click.option("--fixtures", metavar="DIR", help="Where inputs are kept (default: the disk cache).")
@click.option(
    "--backend",
    type=click.Choice(["native", "kernel"]),
    default="native",
    help="What runs the cases (default native).",
)
@click.option("-o", "--out", metavar="RUN.json", help="Record the run, for --compare.")
@_JSON
@options.threads
@options.load
@options.insert_pass
@options.optimizing
def command(**flags: Any) -> None:
    """Run cases of the benchmark registry, beside NumPy and PyTorch where they are installed.

    A wrong result gets no time, and exits with 1. With --opt, presk without it is a peer too.
    """
    if flags["threads"] or os.environ.get("PRESK_THREADS"):
        count = flags["threads"] or os.environ["PRESK_THREADS"]
        os.environ["OPENBLAS_NUM_THREADS"] = str(count)
    from presk.bench.workloads import How
    from presk.runtime.threads import default_threads

    cases = _chosen(flags)
    how = How(flags["backend"], flags["threads"] or default_threads(), flags["inserted"])
    untimed = "--list" if flags["listing"] else "--checksums" if flags["checksums"] else None
    if untimed and (flags["as_json"] or flags["out"]):
        raise UsageError(f"{untimed} times nothing, and takes neither --json nor --out")
    if flags["listing"]:
        print("\n".join(case.case_id for case in cases))
    elif not (_print_checksums if untimed else _time)(cases, how, flags):
        raise click.exceptions.Exit(1)


def _chosen(flags: dict[str, Any]) -> list[Case]:

    from presk.bench import case_names, find_case, sample_case_names

    if bool(flags["patterns"]) + flags["sample"] + flags["every"] > 1:
        raise UsageError("give one of --case, --sample and --all")
    known = case_names()
    names = sample_case_names() if flags["sample"] else [] if flags["patterns"] else known
    for pattern in flags["patterns"]:
        if not (found := [name for name in known if fnmatchcase(name, pattern)]):
            advice = did_you_mean(pattern, known) or "--list prints the ids"
            raise UsageError(f"no case is `{pattern}`; {advice}")
        names += found
    return [case for case in map(find_case, dict.fromkeys(names)) if case]


def _prepared(case: Case, flags: dict[str, Any]) -> Prepared | None:
    """Under --all, a model that cannot be had is passed over."""
    from presk.bench.fixtures import fixture_path, prepare_case, prepare_case_from_fixture
    from presk.io.hub import Repository

    if flags["every"] and "model" in case.weights:
        try:
            Repository(case.weights["model"]).require("model.safetensors")
        except PreskError as failure:
            note(f"{case.case_id} is left out: {failure}")
            return None
    if not flags["fixtures"]:
        return prepare_case(case)
    return prepare_case_from_fixture(case, fixture_path(case, flags["fixtures"]))


def _print_checksums(cases: list[Case], how: How, flags: dict[str, Any]) -> bool:
    from presk.bench import case_diagnostic_payload
    from presk.bench.checksums import checksum
    from presk.bench.workloads import workload

    is_right = True
    for prepared in filter(None, (_prepared(case, flags) for case in cases)):
        case = prepared.case
        total = checksum(case.operation, workload(prepared, how).results())
        print(case_diagnostic_payload(case, total), flush=True)
        if not how.inserted and case.checksum not in (None, str(total)):
            note(f"{case.case_id}: the checksum should be {case.checksum}")
            is_right = False
    return is_right


def _time(cases: list[Case], how: How, flags: dict[str, Any]) -> bool:
    from presk.bench import peers, records
    from presk.support.files import require_destinations, write_atomically

    require_destinations(out := flags["out"])
    libraries = {} if flags["no_peers"] else peers.libraries(how.threads or 1)
    columns = [records.WITHOUT_OPT] * how.opt + list(libraries)
    width, measured = max(len(case.case_id) for case in cases), []
    if not flags["as_json"]:
        ratios = "".join(f"{'× ' + name:>11}" for name in columns)
        print(f"{'case':{width}}{'median':>11}{'p90':>11}{'MAD':>7}{'gap':>9}{ratios}", flush=True)
    for prepared in filter(None, (_prepared(case, flags) for case in cases)):
        measured.append(record := records.measure(prepared, how, libraries))
        if not flags["as_json"]:
            print(f"{record['case_id']:{width}}{_cells(record, columns)}".rstrip(), flush=True)
    text = _as_json(records.document(measured))
    if flags["as_json"]:
        print(text)
    if out:
        write_atomically(out, f"{text}\n")
        note(f"wrote {out}")
    return not any("fault" in record for record in measured)


def _cells(record: Record, columns: list[str]) -> str:
    from presk.bench.timing import duration

    if "fault" in record:
        return f"  wrong: {record['fault']}"
    if "cycles" in record:
        return f"{record['cycles']:>13,} cycles, modelled{record['gap']:8.0e}"
    median = record["median_s"]
    cells = f"{duration(median):>11}{duration(record['p90_s']):>11}"
    cells += f"{record['mad_s'] / median:7.1%}{record['gap']:9.0e}"
    for peer in map(record["peers"].get, columns):
        ratio = f"{peer['median_s'] / median:.2f}" if peer and "median_s" in peer else "wrong"
        cells += f"{ratio if peer else '':>11}"
    return cells


@click.command("bench")
@click.option("--compare", "paths", nargs=2, metavar="OLD.json NEW.json", help="Two recorded runs.")
@_JSON
def comparing(paths: tuple[str, str], as_json: bool) -> None:
    """Compare two runs that --out recorded. A case that is slower or wrong exits with 1."""
    from presk.bench.records import VERSION, compare, read_run

    old, new = map(read_run, paths)
    if old["dataset_version"] != new["dataset_version"]:
        raise UsageError("the runs are of different versions of the cases")
    firsts = [next(iter(run["cases"]), {}) | run for run in (old, new)]
    for key in ("cpu", "threads", "backend", "opt"):
        if (then := firsts[0].get(key)) != (now := firsts[1].get(key)):
            note(f"the runs differ in `{key}`: {json.dumps(then)} and {json.dumps(now)}")
    changes = compare(old, new)
    if as_json:
        print(_as_json({"version": VERSION, "cases": [asdict(change) for change in changes]}))
    else:
        width = max((len(change.case_id) for change in changes), default=4)
        print(f"{'case':{width}}{'speed-up':>10}{'of peers':>10}")
        for each in changes:
            ratios = "".join(
                f"{x:10.2f}" if x else " " * 10 for x in (each.speedup, each.peer_speedup)
            )
            bits = ", other bits" * (each.same_bits is False)
            print(f"{each.case_id:{width}}{ratios}  {each.verdict}{bits}")
    if any(change.verdict in ("slower", "wrong") for change in changes):
        raise click.exceptions.Exit(1)


def _as_json(document: Any) -> str:
    return json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False)
