"""A case is a random program in one random configuration. This draws cases, and checks them."""

from __future__ import annotations

import json
import math
import random
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Any

import c_library
import float_reference
import llvmlite.binding as llvm
import numpy as np
import random_realizations
import random_values
from agreement import check_same_bits, runnable_cpus
from fuzz import STAGES, check_round_trip, draw_argument, fixed_weights
from guard_pages import SIDES, GuardedExecutable
from random_bodies import Scale, count
from random_programs import ENTRY, NARROW, WIDE, Program, generate, generate_slopes
from xdsl.dialects.builtin import ModuleOp

from presk.conformance.judge import Reference, UnjudgeableError
from presk.dialects.core.structure import only_function
from presk.dialects.kernel.program import artifact_fields
from presk.driver.compilation import Compilation, after
from presk.driver.executors import load, make_artifact
from presk.driver.options import OPT, Options
from presk.driver.parameters import dequantized_values, packed_for_one_run
from presk.interp import run_function, to_float64
from presk.numerics.conversions import round_to
from presk.numerics.cpus import CPUS
from presk.numerics.formats import Float
from presk.numerics.realization import parse_realization, with_layouts
from presk.passes.core.differentiate import POLICIES
from presk.passes.kernel.verify_pipelines import VerifyPipelinesPass
from presk.runtime.artifact import Artifact
from presk.runtime.executable import CheckFailed, Executable
from presk.runtime.jit import target_machine
from presk.support.diagnostics import PreskError
from presk.targets.llvm import emit_llvm

BATCH = 50
"""So many seeds in a row have one executor, so that their C is built together."""
COMPILED = ("native", "kernel", "native", "c", "native", "kernel", "native", "kernel", "native")
_COMPILERS = (
    "gcc -O0",
    "clang -O0 -march=native",
    "gcc -O0 -DPRESK_PLAIN",
    "clang -O0",
    "gcc -O0 -march=native",
)
QUICK = "LLVM -O0"
"""The same IR, with instructions chosen in a third of the time."""
_MOST_ELEMENTS = 60_000

Dims = dict[str, int]


@dataclass(frozen=True)
class Case:
    source: str
    dims: list[Dims]
    """It runs at each of these."""
    seed: int = 0
    """Of the arguments."""
    kind: str = "plain"
    """One of `fuzz_kinds.KINDS`."""
    values: str = "ordinary"
    """Or one of `random_values.EXTREMES`."""
    causal: bool = False
    """Whether it must have a cached step."""
    executor: str = "native"
    """Or `kernel`, `c`, or `reference` for a program of `generate_slopes`."""
    chip: str = "cpu"
    compiler: str = ""
    """Of C; or for machine code `QUICK`."""
    threads: int = 1
    realize: str | dict[str, Any] = "f32"
    layouts: dict[str, Any] = field(default_factory=dict)
    band: str | None = "f32"
    """In which the reference judges it, if it does."""
    exact: bool = True
    """Whether the first run is judged at 256 bits, whatever binary64 says."""
    twin: list[str] = field(default_factory=list)
    """Another executor and chip, which must give the same bits."""
    fixed: list[str] = field(default_factory=list)
    """The dimensions that are known when compiling."""
    opt: bool = False
    packed: bool = False
    training: bool = False
    remat: str = "store"
    printed: bool = False
    """Whether each stage is printed, parsed back and verified."""
    verified: bool = False
    """Whether the kernels' formats are compared with the realization."""
    types: Mapping[str, str] = field(default_factory=dict)
    """Of the values of the source, for the shrinker."""

    def to_json(self) -> str:
        """Without what is the default, and with the source in lines."""
        plain = asdict(Case("", []))
        record = {name: value for name, value in asdict(self).items() if value != plain[name]}
        record["source"] = self.source.splitlines()
        return json.dumps(record, indent=1, ensure_ascii=False) + "\n"

    @staticmethod
    def from_json(text: str) -> Case:
        record = json.loads(text)
        return Case(**record | {"source": "\n".join(record["source"]) + "\n"})

    @property
    def realization(self) -> str:
        text = self.realize if isinstance(self.realize, str) else json.dumps(self.realize)
        return with_layouts(text, self.layouts)

    def traits(self) -> list[str]:
        """What a campaign counts it under."""
        if self.executor == "reference" and self.kind == "steps":
            return ["executor reference, in binary64", *["--opt"] * self.opt]
        if self.executor == "reference":
            return ["executor reference, against differences", "derivatives", *["--opt"] * self.opt]
        kind = self.realize if isinstance(self.realize, str) else "at random"
        kind += ", narrow" * (self.band is None) + ", grouped" * ('"group"' in self.realization)
        flags = {
            "--opt": self.opt,
            "derivatives": any(f"{name}(λ" in self.source for name in ("grad", "vjp", "jvp")),
            "scans or loops": _repeats(self.source),
            "a random plan": bool(self.layouts),
            "packed weights": self.packed,
            "several threads": self.threads > 1,
            "guard pages": self.executor != "kernel",
            "pipelines verified": self.verified,
            "printed and parsed": self.printed,
            "equal bits on a second executor or chip": bool(self.twin),
            "reference at 256 bits": self.exact and bool(self.band),
            "wide tensors": not self.exact,
        }
        return [
            *[f"values {self.values}"] * (self.values != "ordinary"),
            f"executor {self.executor}",
            f"executor {self.executor} on {self.chip}",
            *[f"executor {self.executor} by {self.compiler}"] * bool(self.compiler),
            f"realization {kind}",
            *(name for name, holds in flags.items() if holds),
        ]


def code_of(failure: Exception) -> str | None:
    return next((diagnostic.code for diagnostic in getattr(failure, "diagnostics", ())), None)


def executor_of(seed: int, executors: Sequence[str] = COMPILED) -> str:
    return executors[seed // BATCH % len(executors)]


def compiler_of(seed: int, rng: random.Random, executors: Sequence[str] = COMPILED) -> str:
    c = _COMPILERS[seed // BATCH // len(executors) % len(_COMPILERS)]
    return {"native": rng.choice(("", QUICK)), "kernel": "", "c": c}[executor_of(seed, executors)]


def draw(
    seed: int,
    generate: Callable[[int, Scale], Program] = generate,
    executors: Sequence[str] = (*COMPILED, "reference"),
) -> Case:
    rng, executor = random.Random(f"case {seed}"), executor_of(seed, executors)
    if executor == "reference":
        program = generate_slopes(seed)
        flags = {"training": rng.random() < 0.5, "opt": rng.random() < 0.3}
        remat = rng.choice(POLICIES)
        flags |= {"executor": executor, "remat": remat}
        return Case(program.source, [dict(program.dims)], seed, **flags)
    is_wide = executor != "kernel" and rng.random() < 0.55
    program = generate(seed, WIDE if is_wide else NARROW)
    chips = [*(runnable_cpus() if executor == "native" else CPUS), "unfused"]
    fixed = [name for name in program.dims if rng.random() < 0.3]
    runs = [dict(program.dims)]
    if executor != "kernel" and (other := _other_dims(rng, program, fixed)) not in runs:
        runs.append(other)
    compiler = compiler_of(seed, rng, executors)
    case = Case(
        program.source,
        runs,
        seed,
        executor=executor,
        chip=rng.choices(chips, [1 + 2 * (chip == "avx2") for chip in chips])[0],
        compiler=compiler,
        threads=rng.choice((1, 1, 1, 1, 1, 2, 3)) if executor != "c" else 1,
        exact=not is_wide,
        fixed=fixed,
        opt=rng.random() < 0.3,
        packed=rng.random() < 0.5,
        training=rng.random() < 0.4,
        remat=rng.choice(POLICIES),
        printed=rng.random() < 0.01,
        verified=rng.random() < 0.05,
        types=program.types,
    )
    if not _defined_dims(case):
        return case
    case = with_realization(rng, case)
    if case.band is None or rng.random() < 0.03:
        # On the same chip the twin shares the Kernel program, and costs little.
        twins = [["native", rng.choice([chip for chip in runnable_cpus() if chip != case.chip])]]
        if executor == "kernel":
            twins = [["kernel", rng.choice([chip for chip in chips if chip != case.chip])]]
        elif not is_wide:
            twins += [["kernel", case.chip]] * 3
        return replace(case, twin=rng.choice(twins))
    return with_plan(case) if not case.opt and rng.random() < 0.3 else case


def with_plan(case: Case) -> Case:
    if not (layouts := random_realizations.layouts(case.seed, as_written(case))):
        return case
    planned = replace(case, layouts=layouts)
    return case if _is_refused(planned, "the plan's layout") else planned


def _is_refused(case: Case, why: str) -> bool:
    try:
        _ = Trial(case).compilation(case.chip).realize
    except Exception as failure:  # any other fails again when the case is checked
        return isinstance(failure, PreskError) and why in str(failure)
    return False


def _repeats(source: str) -> bool:
    return any(f"{name}(" in source for name in ("scan", "scan_back", "loop"))


def _other_dims(rng: random.Random, program: Program, fixed: Sequence[str]) -> Dims:
    dims, text = dict(program.dims), program.source.partition("dim T")[2]
    longest = 30 if _repeats(text) else 1100  # the reference takes a turn at a time
    for name in (name for name in dims if name not in fixed and name in text):
        for _ in range(4):
            other = dims | {name: int(math.exp(rng.uniform(0, math.log(longest))))}
            if all(count(axes, other) <= _MOST_ELEMENTS for axes in program.shapes):
                dims = other
                break
    return dims


def with_realization(rng: random.Random, case: Case) -> Case:
    kind = rng.choices(("f32", "f64", "precise", "narrow"), (50, 12, 29, 9))[0]
    plain = replace(case, training=False)
    if rng.random() < 0.35 and (quant := random_realizations.grouped(case.seed, as_written(plain))):
        record = {"default": "f32", "order": {"kind": "standard"}, "fma": True, "quant": quant}
        grouped = replace(plain, realize=record, band=None)
        if not _is_refused(grouped, "each layer must be a matrix"):  # a scan walks its groups
            return grouped
    if kind in ("f32", "f64"):
        return replace(case, realize=kind, band=kind)
    is_precise = kind == "precise"
    is_native = is_precise or case.executor != "kernel"
    record = random_realizations.generate(case.seed, as_written(case), is_native, is_precise)
    if case.opt:  # which takes no formats by site
        by_site = ("storage", "functions", "arith", "product", "accum", "scaled")
        record = {key: value for key, value in record.items() if key not in by_site}
    record = {key: value for key, value in record.items() if value != {}}
    return replace(case, realize=record, band="f32" if is_precise else None)


def as_written(case: Case) -> Compilation:
    fixed = tuple((name, case.dims[0][name]) for name in case.fixed)
    return _compilation(case.source, Options(ENTRY, fixed, training=case.training))


@lru_cache(maxsize=2 * BATCH)
def _compilation(source: str, options: Options) -> Compilation:
    if options.dims or options.training:
        return _compilation(source, Options(ENTRY)).with_options(**vars(options))
    return Compilation("random.psk", options, source)


def _defined_dims(case: Case) -> list[Dims]:
    defined = []
    for dims in case.dims:
        try:
            as_written(case).signature.check_dims(dims)
            defined.append(dims)
        except PreskError as refusal:
            if code_of(refusal) != "E7003":
                raise
    return defined


class Trial:
    """A case on its way to being checked. Every fault is an exception, or ends the process."""

    def __init__(self, case: Case) -> None:
        self.case, self._dims = case, _defined_dims(case)
        self.executable: Executable | None = None
        """C that was built beforehand."""
        self.seen: set[str] = set()
        """Traits that only the check finds out."""

    def _arguments(self, dims: Dims, *stream: int) -> dict[str, Any]:
        """Each by its name, so that it outlasts the shrinking of the others."""
        seed, arguments = self.case.seed, {}
        for spec in as_written(self.case).signature.arguments:
            rng = np.random.default_rng([seed, zlib.crc32(spec.name.encode()), *stream])
            drawn = draw_argument(spec, dims, rng, seed)
            arguments[spec.name] = random_values.spoiled(spec, drawn, self.case.values, rng)
        return arguments

    def compilation(self, chip: str, **options: Any) -> Compilation | None:
        """None if the program is undefined at all of its dimensions."""
        if not self._dims:
            return None
        case, written = self.case, as_written(self.case)
        weights = ()
        if case.packed:
            arguments = self._arguments(self._dims[0])
            weights = fixed_weights(written.signature, arguments).formats(case.realization)
        options = {"realize": case.realization, "remat": case.remat, "weights": weights} | options
        return _variant(written, chip=chip, inserted=(OPT,) * case.opt, **options)

    def check(self) -> str:
        """`agrees`, or why the case was not compared."""
        case = self.case
        if (compilation := self.compilation(case.chip)) is None:
            return "undefined at its dimensions"
        if case.executor == "reference":
            return self._check_slopes(compilation)
        if case.verified:
            after([VerifyPipelinesPass(chip=case.chip)], compilation.kernel)
        for stage in STAGES if case.printed else ():
            check_round_trip(getattr(compilation, stage))
        executable = self.executable = self.executable or self._loaded(case.executor, compilation)
        twin = case.twin and self._loaded(case.twin[0], self.compilation(case.twin[1]))
        outcomes = []
        for n, dims in enumerate(self._dims):
            arguments = self._arguments(dims)
            runs = _runs(executable, arguments, dims, case.executor)
            if twin and (n == 0 or case.twin[0] != "kernel"):
                runs |= _runs(twin, arguments, dims, " on ".join(case.twin))
            if failures := [run for run in runs.values() if isinstance(run, str)]:
                assert failures == failures[:1] * len(runs), f"runs fail differently: {failures}"
                outcomes.append(self._stopped(arguments, dims, failures[0]))
                continue
            check_same_bits(runs)
            outcomes.append(self._judged(arguments, dims, next(iter(runs.values())), n == 0))
        return "agrees" if "agrees" in outcomes else outcomes[0]

    def _stopped(self, arguments: dict[str, Any], dims: Dims, failure: str) -> str:
        assert self.case.band is None, failure
        return "overflows alike on both"

    def _check_slopes(self, compilation: Compilation) -> str:
        (dims,), function = self._dims, only_function(compilation.core)
        slopes = [float(to_float64(x)) for x in run_function(function, self._arguments(dims), dims)]
        assert np.allclose(slopes, slopes[0], rtol=1e-12, atol=1e-20), f"the slopes are {slopes}"
        return "agrees"

    def _loaded(self, executor: str, compilation: Compilation) -> Executable:
        if executor == "c":
            return c_library.build([compilation.kernel], self.case.compiler or _COMPILERS[0])[0]
        if executor == "kernel":
            return load(make_artifact(compilation.kernel, "kernel"), self.case.threads)
        build = quick_artifact if self.case.compiler else make_artifact
        return GuardedExecutable(build(compilation.kernel), self.case.threads)

    def _judged(self, arguments: dict[str, Any], dims: Dims, results: Any, is_first: bool) -> str:
        case, written = self.case, as_written(self.case)
        if case.band is None:
            return "agrees"
        function, realization = only_function(written.core), parse_realization(case.realization)
        arguments = dequantized_values(case.realization, written.signature, arguments)
        for name, value in arguments.items():
            if isinstance(format := realization.at_rest(name), Float):
                arguments[name] = np.asarray(round_to(format, [value.astype(float)])[0], float)
        is_quick = not (case.exact and is_first)
        if is_quick and float_reference.accepts(function, arguments, dims, results, case.band):
            return "agrees"
        try:
            fault = Reference(function, arguments, dims).judge(results, case.band).fault
        except UnjudgeableError:
            return "too close to call"
        assert fault is None, f"at {dims}: {fault}"
        return "agrees"


def quick_artifact(module: ModuleOp) -> Artifact:
    target = llvm.Target.from_triple(target_machine().triple)
    machine = target.create_target_machine(opt=0, reloc="pic", codemodel="small")
    code = machine.emit_object(llvm.parse_assembly(emit_llvm(module), llvm.create_context()))
    return Artifact(code, *artifact_fields(module))


@lru_cache(maxsize=2 * BATCH)
def _variant(written: Compilation, **options: Any) -> Compilation:
    return written.with_options(**options)


def _runs(
    executable: Executable, arguments: Mapping[str, Any], dims: Dims, name: str
) -> dict[str, Any]:
    """The results, or what failed, for each way of placing the buffers."""
    given, runs = packed_for_one_run(executable.artifact, arguments, dims), {}
    sides = [None] * (not isinstance(executable, c_library.CExecutable))
    for side in sides + [*SIDES] * isinstance(executable, GuardedExecutable):
        executable.side = side
        try:
            runs[f"{name}, guarded at the {side}" if side else name] = executable.run(given, dims)
        except CheckFailed as failure:
            runs[f"{name} {side}"] = str(failure)
    return runs
