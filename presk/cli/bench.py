"""`presk bench FILE`: times one entry. The registry's flags hand over to `bench_cases`."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

import click

from presk.cli import options
from presk.cli.output import note, print_json, warn
from presk.numerics.realization import parse_realization, with_layouts
from presk.support.diagnostics import UsageError

_MODES = {
    **dict.fromkeys(("--case", "--sample", "--all", "--list"), "presk.cli.bench_cases:command"),
    "--compare": "presk.cli.bench_cases:comparing",
    "--calibrate": "presk.cli.bench:calibrating",
}
_BITS = 64
_MAX_RUNS = 1_000_000


@click.command("bench", cls=options.handing_over(_MODES))
@click.argument("program", metavar="FILE.psk|MODEL", required=False)
@options.entry
@options.dims
@options.consts
@options.seed
@options.weights
@click.option(
    "--bits",
    type=click.IntRange(2, 1 << 20),
    metavar="B",
    help="Significand bits of the reference interpreter (default 64).",
)
@options.realize
@options.chip
@options.threads
@options.remat
@click.option(
    "--repeat",
    type=click.IntRange(1, _MAX_RUNS),
    default=5,
    metavar="N",
    help="Timed runs (default 5).",
)
@click.option(
    "--warmup",
    type=click.IntRange(0, _MAX_RUNS),
    default=0,
    metavar="N",
    help="Untimed runs before those (default 0).",
)
@click.option("--native-only", is_flag=True, help="Leave out the two interpreters, as for a model.")
@click.option("--plan-only", is_flag=True, help="Time the --plan alone.")
@click.option("--llvm", is_flag=True, help="Has no effect: machine code is always timed.")
@click.option("--host-profile", is_flag=True, help="Print each kernel's share of the time.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
@options.load
@options.insert_pass
@options.planning
def command(program: str | None, **flags: Any) -> None:
    """Time a function on each backend and type, or run the benchmark registry.

    \b
    presk bench --case ID | --sample | --all | --list    the registry; add --help for its flags
    presk bench --compare OLD.json NEW.json              two recorded runs of it
    presk bench --calibrate P.json                       fits this machine's profile
    """
    if program is None:
        raise UsageError("give a program, or one of --case, --sample, --all, --list and --compare")
    rows = _measured(program, flags)
    if flags["as_json"]:
        print_json({"version": 1, "rows": rows})
    else:
        _print(rows)


@click.command("bench")
@click.argument("program", metavar="[FILE.psk]", required=False)
@click.option("--calibrate", "path", required=True, metavar="P.json", help="The profile to write.")
@click.option(
    "--space",
    type=click.Choice(["calib", "small"]),
    default="calib",
    help="All the kernels that a profile is fitted to, or a few for a rough one.",
)
@options.entry
@options.dims
@options.consts
@options.realize
@options.threads
def calibrating(path: str, space: str, threads: int | None, **of_a_program: Any) -> None:
    """Fit the cost model to this machine, by timing kernels of its own."""
    from presk.tune.machine.calibrate import calibrate

    if any(of_a_program.values()):
        note("the program and its flags are not used: a profile is fitted to kernels of its own")
    calibrate(path, threads, space == "small", note)


def _measured(program: str, flags: dict[str, Any]) -> list[dict[str, Any]]:
    from presk.api.entry import Program
    from presk.bench.program import Timed
    from presk.driver.options import Options
    from presk.models import resolve

    target = resolve(program, flags["weights"], flags["consts"])
    if (entry := flags["entry"] or target.entry) is None:
        raise UsageError("--entry is required")
    given = Options(entry, flags["dims"], consts=target.consts, remat=flags["remat"])
    given = replace(given, inserted=flags["inserted"], chip=flags["chip"] or "cpu")
    native_only, rows = flags["native_only"] or target.model is not None, []
    if native_only and flags["bits"] is not None:
        note("--bits is not used: the reference is not timed")
    bits = flags["bits"] or _BITS
    for backend, name, chosen in _variants(given, flags, native_only, target.model is not None):
        timed = Timed(
            Program(target.path, chosen, backend, flags["threads"], bits), target, flags["seed"]
        )
        if not rows and timed.entry.warnings:
            warn(timed.entry.warnings)
        median = timed.median(flags["repeat"], flags["warmup"])
        rows.append({"backend": backend, "type": name or f"{bits} bits", "median_s": median})
        rows[-1]["speedup"] = rows[0]["median_s"] / median
        if flags["host_profile"] and backend == "native":
            rows[-1]["kernels"] = [asdict(each) for each in timed.shares(flags["repeat"])]
    return rows


def _variants(
    given: Any, flags: dict[str, Any], native_only: bool, is_model: bool
) -> list[tuple[str, str, Any]]:
    """Each row's backend, the name of its type, and its options."""
    types = [flags["realize"]] if flags["realize"] else ["f32"] if is_model else ["f64", "f32"]
    planned = []
    if flags["realize"] and parse_realization(flags["realize"]).layout:
        planned = [("native", "plan", replace(given, realize=flags["realize"]))]
        types = [with_layouts(flags["realize"], {})]
    if flags["plan_only"]:
        if not planned:
            raise UsageError("--plan-only needs a --plan that has layouts")
        return planned
    found = [] if native_only else [("interp", "", replace(given, realize="f64", inserted=()))]
    for backend in ("native",) if native_only else ("kernel", "native"):
        for each in types:
            name = "realization" if each.startswith("{") else each
            found.append((backend, name, replace(given, realize=each)))
    return found + planned


def _print(rows: list[dict[str, Any]]) -> None:
    from presk.bench.timing import duration

    print(f"{'backend':9}{'type':13}{'median':>10}{'speed-up':>14}")
    for row in rows:
        times = f"{duration(row['median_s']):>10}{row['speedup']:>13,.2f}×"
        print(f"{row['backend']:9}{row['type']:13}{times}")
    for row in (row for row in rows if "kernels" in row):
        print(f"\n{'kernels in ' + row['type']:24}{'calls':>6}{'time':>8}  source")
        for each in row["kernels"]:
            print(f"{each['kernel']:24}{each['calls']:6}{each['share']:8.1%}  {each['place']}")
