"""Checks many random programs, each in one random configuration, and can be stopped and resumed.

python tools/fuzz_campaign.py run --count 2000   # goes on where the log ends
python tools/fuzz_campaign.py run --kind steps   # or extremes, or updates
python tools/fuzz_campaign.py report             # the counts for each configuration
python tools/fuzz_campaign.py shrink 100123      # writes the smallest case that fails alike
python tools/fuzz_campaign.py check FILE.json    # or a seed; with the whole traceback
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import c_library
from fuzz_cases import BATCH, Case, Trial
from fuzz_kinds import KINDS, check, draw, kind_of, trial_of
from fuzz_shrink import MOST_SECONDS, fault_of, in_a_child, shrunk, warm_up

Entry = dict[str, Any]


def _entries(log: Path) -> dict[int, Entry]:
    """The last for each seed. A line that a killed run left unfinished does not count."""
    entries = {}
    for line in log.read_text("utf-8").splitlines() if log.exists() else ():
        with suppress(ValueError):
            entry = json.loads(line)
            entries[entry["seed"]] = entry
    return entries


def _with_c_built(seeds: Sequence[int]) -> dict[int, Trial]:
    """Whatever fails here fails again, in its own seed's turn."""
    trials, modules = {}, {}
    with suppress(Exception):
        if draw(seeds[0]).executor != "c":
            return trials
    for seed in seeds:
        with suppress(Exception):
            trials[seed] = trial = trial_of(draw(seed))
            modules[seed] = trial.compilation(trial.case.chip).kernel
    with suppress(Exception):
        built = c_library.build(list(modules.values()), trial.case.compiler)
        for seed, executable in zip(modules, built):
            trials[seed].executable = executable
    return trials


def _checked(seeds: Sequence[int]) -> Iterator[Entry]:
    def spent() -> float:
        return time.process_time() + sum(os.times()[2:4])

    start = spent()
    signal.setitimer(signal.ITIMER_VIRTUAL, 10 * MOST_SECONDS)
    trials = _with_c_built(seeds)
    shared = (spent() - start) / len(seeds)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
        start, entry = spent(), {"seed": seed}
        try:
            trial = trials.pop(seed, None) or trial_of(draw(seed))
            entry["traits"] = trial.case.traits()
            entry["outcome"] = trial.check()
            entry["traits"] += sorted(trial.seen)
        except Exception as failure:
            entry |= {"outcome": "FAILS", "fault": f"{fault_of(failure)}: {failure!s:.300}"}
        yield entry | {"seconds": round(spent() - start + shared, 3)}


def _kept(case: Case, log: Path, suffix: str) -> Path:
    log.parent.mkdir(parents=True, exist_ok=True)
    (path := log.with_name(f"{case.seed}{suffix}.json")).write_text(case.to_json(), "utf-8")
    return path


def _prepare_to_fork() -> None:
    """Children end before they need to collect garbage."""
    warm_up()
    gc.freeze()
    gc.disable()


def run(seeds: Sequence[int], log: Path) -> None:
    """Each batch is a process, so a crash costs one seed and names it."""
    log.parent.mkdir(parents=True, exist_ok=True)
    _prepare_to_fork()
    seeds = list(seeds)
    while seeds:
        batch = [seed for seed in seeds[:BATCH] if seed // BATCH == seeds[0] // BATCH]
        for entry in in_a_child(lambda batch=batch: _checked(batch)):
            if isinstance(entry, str):
                entry = {"seed": seeds[0], "outcome": "FAILS", "fault": entry}
            with log.open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry, ensure_ascii=False) + "\n")
            if "fault" in entry:
                print(f"seed {entry['seed']}: {entry['fault']}", flush=True)
                list(in_a_child(lambda seed=seeds[0]: [str(_kept(draw(seed), log, ""))]))
            del seeds[:1]


def report(kind: str, entries: Sequence[Entry]) -> None:
    outcomes = [name for name, _ in Counter(e["outcome"] for e in entries).most_common()]
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    for entry in entries:
        for trait in ("all", *entry.get("traits", ())):
            rows[trait][entry["outcome"]] += 1
    print(f"{kind:42}", *outcomes, sep="  ")
    for trait in sorted(rows, key=lambda trait: (trait != "all", trait)):
        print(f"{trait:42}", *(f"{rows[trait][name]:{len(name)}}" for name in outcomes), sep="  ")
    print(f"{len(entries)} programs in {sum(e.get('seconds', 0) for e in entries):.0f} CPU seconds")
    for entry in (entry for entry in entries if "fault" in entry):
        print(f"seed {entry['seed']}: {entry['fault'].splitlines()[0]}")


def _case(name: str) -> Case:
    return draw(int(name)) if name.isdigit() else Case.from_json(Path(name).read_text("utf-8"))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("run", "report", "shrink", "check"))
    parser.add_argument("cases", nargs="*", metavar="SEED|FILE")
    parser.add_argument("--kind", choices=list(KINDS), default="plain")
    parser.add_argument("--first", type=int, help="the first seed, in place of the kind's")
    parser.add_argument("--count", type=int, default=1000, help="of seeds, those in the log too")
    parser.add_argument("--again", action="store_true", help="run the seeds that failed, no others")
    parser.add_argument("--log", type=Path, default=Path("build/fuzz/campaign.jsonl"))
    flags = parser.parse_args()
    if flags.command in ("check", "shrink") and not flags.cases:
        parser.error(f"{flags.command} needs a seed or a file")
    for name in flags.cases:
        if flags.command == "check":
            print(name, check(_case(name)))
        elif flags.command == "shrink":
            _prepare_to_fork()
            if (case := shrunk(_case(name))) is None:
                sys.exit(f"{name} does not fail")
            print(f"{_kept(case, flags.log, '-shrunk')}:\n{case.to_json()}")
    if flags.command == "run":
        done, first = _entries(flags.log), flags.first
        first = KINDS[flags.kind].first if first is None else first
        new = [seed for seed in range(first, first + flags.count) if seed not in done]
        run(sorted(s for s in done if "fault" in done[s]) if flags.again else new, flags.log)
    if flags.command in ("run", "report"):
        entries = list(_entries(flags.log).values())
        for kind in KINDS if flags.command == "report" else [kind_of(first)]:
            if own := [entry for entry in entries if kind_of(entry["seed"]) == kind]:
                report(kind, own)
        return any("fault" in entry for entry in entries)
    return 0


if __name__ == "__main__":
    sys.exit(main())
