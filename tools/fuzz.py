"""Compares compiled random programs with the reference, and with the interpreter of Kernel.

    python tools/fuzz.py --seeds 750..1250   # every realization, level of CPU and thread count
    python tools/fuzz.py --executors         # only `kernel` against `native`
    python tools/fuzz.py --seeds 17 --show   # print that program

A failure prints its seed and keeps its source and random realization in build/fuzz/.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import random_realizations
from agreement import BANDS, Reference, check_same_bits, runnable_cpus
from random_programs import ENTRY, Program, generate
from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.parser import Parser

from presk import universe
from presk.conformance.judge import UnjudgeableError
from presk.dialects.core.structure import only_function
from presk.driver.compilation import Compilation
from presk.driver.executors import load
from presk.driver.options import Options
from presk.driver.parameters import packed_for_one_run
from presk.passes.core.differentiate import POLICIES
from presk.runtime.executable import CheckFailed, Executable
from presk.runtime.weights import Weights
from presk.support.diagnostics import PreskError
from presk.support.signature import Signature

THREADS = (1, 2, 5)
STAGES = ("presk", "flat", "core", "realize", "kernel")


def draw_argument(spec: Any, dims: Mapping[str, int], rng: np.random.Generator, seed: int) -> Any:
    """Reals that `f32` holds exactly, and masks that keep something in every row and column."""
    shape = spec.shape(dims)
    if spec.kind == "idx":
        return rng.integers(max(int(spec.bound.evaluate(dims)), 1), size=shape)
    if spec.kind == "mask":
        return (rng.random(shape) < 0.6) | (np.indices(shape) == 0).any(0)
    if spec.kind == "key":
        return rng.bytes(32)
    drawn = np.asarray(rng.normal(size=shape), np.float32)
    if spec.initializer and seed % 2:
        drawn.view(np.uint32)[...] &= 0xFFFF0000  # as from a bf16 checkpoint
    return drawn


def draw_arguments(signature: Signature, dims: Mapping[str, int], seed: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    return {spec.name: draw_argument(spec, dims, rng, seed) for spec in signature.arguments}


def fixed_weights(signature: Signature, arguments: Mapping[str, Any]) -> Weights:
    """Any real argument of a fixed shape may be packed."""
    reals = (spec for spec in signature.arguments if spec.kind == "real")
    fixed = (spec.name for spec in reals if not any(length.terms for _, length in spec.axes))
    return Weights({name: arguments[name] for name in fixed})


def check_round_trip(module: ModuleOp) -> None:
    context = Context()
    for dialect in (Builtin, *map(universe.resolve, universe.DIALECTS.values())):
        context.load_dialect(dialect)
    parsed = Parser(context, text := str(module)).parse_module()
    parsed.verify()
    assert str(parsed) == text, "the IR prints differently after parsing"
    for old, new in zip(module.walk(), parsed.walk(), strict=True):
        assert (old.properties, old.attributes) == (new.properties, new.attributes), old.name


def compilation_of(program: Program, seed: int, folder: Path) -> Compilation:
    """The seed also decides on dropout, and on which dimensions are fixed when compiling."""
    (path := folder / f"seed{seed}.psk").write_text(program.source, encoding="utf-8")
    fixed = tuple(item for n, item in enumerate(program.dims.items()) if (seed + n) % 4 == 0)
    return Compilation(path, Options(ENTRY, dims=fixed, training=seed % 5 > 0))


def check_seed(seed: int, folder: Path, realizations: Sequence[str], cpus: Sequence[str]) -> str:
    """Raises on a fault. Returns `agrees`, or why the reference could not judge the values."""
    program = generate(seed)
    compilation, dims = compilation_of(program, seed, folder), program.dims
    try:
        signature = compilation.signature
        signature.check_dims(dims)
    except PreskError as failure:
        if failure.diagnostics[0].code != "E7003":
            raise
        return "is undefined at its dimensions"
    large = {**program.large_dims, **dict(compilation.options.dims)}
    calls = [(draw_arguments(signature, each, seed), each) for each in (dims, large)]
    try:
        reference, outcome = Reference(only_function(compilation.core), *calls[0]), "agrees"
    except UnjudgeableError as reason:
        reference, outcome = None, f"has equal bits, but {reason}"
    for realize in realizations:
        runs: list[dict[str, list[np.ndarray]]] = [{} for _ in calls]
        for n, chip in enumerate(cpus):
            options: dict[str, Any] = {"realize": realize, "chip": chip}
            options["remat"] = POLICIES[(seed + n) % 2]
            packs, fixes = n % 2 == 1, n % 3 == 2
            if packs:
                options["weights"] = fixed_weights(signature, calls[0][0]).formats(realize)
            if fixes:
                options["dims"] = tuple(large.items())
            variant = compilation.with_options(**options)
            if (realize, n) == (realizations[0], 0):
                for stage in STAGES:
                    check_round_trip(getattr(variant, stage))
            for (arguments, at), results in list(zip(calls, runs))[fixes:]:
                packed = fixed_weights(signature, arguments).packed(variant.artifact)
                for threads in THREADS:
                    executable = Executable(variant.artifact, threads)
                    results[f"{options} ×{threads}"] = executable.run(arguments | packed, at)
        if reference:
            reference.check(next(iter(runs[0].values())), realize)
        for results in runs:
            check_same_bits(results)
    return outcome


def check_executors(seed: int, folder: Path, cpus: Sequence[str], native: bool = True) -> str:
    """Under a random realization, `kernel` on the first chip against `native` on the last.

    What machine code refuses is interpreted on both.
    """
    program = generate(seed)
    compilation = compilation_of(program, seed, folder).with_options(training=seed % 3 == 0)
    try:
        compilation.signature.check_dims(program.dims)
    except PreskError:
        return "is undefined at its dimensions"
    record = random_realizations.generate(seed, compilation, native)
    (folder / f"seed{seed}.json").write_text(realize := json.dumps(record), encoding="utf-8")
    arguments = draw_arguments(compilation.signature, program.dims, seed)
    weights, runs, failures = fixed_weights(compilation.signature, arguments), {}, []
    executors = (("kernel", cpus[0], 3), ("native" if native else "kernel", cpus[-1], 2))
    for n, (backend, chip, threads) in enumerate(executors):
        artifact = compilation.with_options(
            realize=realize,
            chip=chip,
            backend=backend,
            remat=POLICIES[seed % 2],
            weights=weights.formats(realize) if (seed + n) % 2 else (),
        ).artifact
        try:
            given = packed_for_one_run(artifact, arguments, program.dims)
            runs[f"{backend} on {chip} ×{threads}"] = load(artifact, threads).run(
                given, program.dims
            )
        except CheckFailed as failure:
            failures.append(str(failure))
    if failures:
        assert failures[1:] == failures[:1], f"the executors fail differently: {failures}"
        return "overflows in the same place under a random realization"
    check_same_bits(runs)
    return "has equal bits under a random realization"


def _seeds(text: str) -> range:
    first, _, end = text.partition("..")
    return range(int(first), int(end or int(first) + 1))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    chips = [*runnable_cpus(), "unfused"]
    parser.add_argument("--seeds", type=_seeds, default=range(950, 1050), metavar="N[..END]")
    parser.add_argument("--realize", nargs="+", choices=list(BANDS), default=list(BANDS))
    parser.add_argument("--cpus", nargs="+", choices=chips, default=chips)
    parser.add_argument("--executors", action="store_true", help="leave out the reference")
    parser.add_argument("--show", action="store_true", help="print the programs and run nothing")
    options = parser.parse_args()
    if options.show:
        for program in map(generate, options.seeds):
            print(f"-- at {program.dims} and {program.large_dims}\n{program.source}")
        return 0
    (folder := Path("build/fuzz")).mkdir(parents=True, exist_ok=True)
    outcomes: Counter[str] = Counter()
    for seed in options.seeds:
        try:
            if not options.executors:
                outcomes[check_seed(seed, folder, options.realize, options.cpus)] += 1
            pair = random.Random(seed).choices(options.cpus, k=2)
            outcomes[check_executors(seed, folder, pair, native=seed % 4 > 0)] += 1
            for file in folder.glob(f"seed{seed}.*"):
                file.unlink()
        except Exception:
            outcomes["FAILS"] += 1
            print(f"seed {seed}:", traceback.format_exc(limit=-3), flush=True)
    for outcome, count in outcomes.most_common():
        print(f"{count:6} × {outcome}")
    return int("FAILS" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
