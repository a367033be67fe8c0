"""Cases whose arguments are not finite, or at the edges of the floats, or indices out of range."""

from __future__ import annotations

import random
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import fuzz_cases
import numpy as np
from agreement import check_same_bits, runnable_cpus
from fuzz_cases import COMPILED, Case, Dims, Trial, as_written, code_of, with_plan
from random_values import EXTREMES

from presk.api.entry import Program
from presk.dialects.core.structure import only_function
from presk.driver.compilation import Compilation
from presk.driver.parameters import packed_for_one_run
from presk.interp import run_function, to_float64
from presk.runtime.calls import Call, Recycler
from presk.support.diagnostics import PreskError

_EMPTY_ROW = "fully masked"


def draw(seed: int) -> Case:
    rng, case = random.Random(f"extremes {seed}"), fuzz_cases.draw(seed, executors=COMPILED)
    has_mask = "where = x_" in case.source
    values = rng.choice([v for v in (*EXTREMES, "nan", "mixed") if v != "empty masks" or has_mask])
    values = "empty masks" if has_mask and rng.random() < 0.3 else values
    twins = [["native", chip] for chip in (*runnable_cpus(), "unfused") if chip != case.chip]
    if case.executor != "kernel" and case.exact:
        twins += [["kernel", case.chip]] * len(twins)
    if '"group"' in case.realization and not case.opt and rng.random() < 0.6:
        case = with_plan(case)
    return replace(case, values=values, twin=case.twin or rng.choice(twins))


def _are_finite(arrays: Any) -> bool:
    return all(np.isfinite(x).all() for x in arrays if np.asarray(x).dtype.kind == "f")


class ExtremeTrial(Trial):
    def compilation(self, chip: str, **options: Any) -> Compilation | None:
        if chip != self.case.chip:  # which may refuse the plan
            options["realize"] = replace(self.case, layouts={}).realization
        return super().compilation(chip, watched=self.case.executor == "native", **options)

    def check(self) -> str:
        try:
            return super().check()
        except PreskError as refusal:
            if code_of(refusal) != "E7007" and "inf or nan" not in str(refusal):
                raise
            return "weights are refused"

    def _stopped(self, arguments: dict[str, Any], dims: Dims, failure: str) -> str:
        if _EMPTY_ROW not in failure:
            return super()._stopped(arguments, dims, failure)
        if self.case.exact and dims == self._dims[0]:
            assert self._exactly(arguments, dims) is None, "the reference has no empty row"
        return "E7001 on all"

    def _exactly(self, arguments: dict[str, Any], dims: Dims) -> list[np.ndarray] | None:
        """None if a row is fully masked."""
        try:
            results = run_function(only_function(as_written(self.case).core), arguments, dims, 64)
        except PreskError as failure:
            assert code_of(failure) == "E7001" and _EMPTY_ROW in str(failure), failure
            return None
        return list(map(to_float64, results))

    def _judged(self, arguments: dict[str, Any], dims: Dims, results: Any, is_first: bool) -> str:
        case, is_finite = self.case, _are_finite(results)
        self.seen |= set() if is_finite else {"a result holds inf or nan"}
        self._check_stray_indices(arguments, dims)
        if case.executor == "native":
            assert is_finite or self._is_suspect(arguments, dims), "no kernel noticed inf or nan"
        if not is_first:
            return "agrees"
        if not is_finite and case.executor == "native" and case.seed % 4 == 0:
            self._check_warning(arguments, dims, results)
        is_real = case.realize in ("f32", "f64") and not case.opt
        if case.exact and is_real and case.values in ("nan", "empty masks"):
            exact = self._exactly(arguments, dims)
            assert exact is not None, "the reference has an empty row"
            for n, (x, y) in enumerate(zip(results, exact)):
                if x.dtype.kind == "f":
                    assert (np.isnan(x) == np.isnan(y)).all(), f"result {n} has nan elsewhere"
            self.seen.add("nan just where the reference has it")
        return "agrees"

    def _is_suspect(self, arguments: dict[str, Any], dims: Dims) -> bool:
        artifact = self.executable.artifact
        given = packed_for_one_run(artifact, arguments, dims)
        names = [buffer.name for buffer in artifact.with_role("input", "parameter")]
        call = Call(self.executable.bind({}), {}, names, dims, Recycler())
        return call.run([given[name] for name in names])[1]

    def _check_stray_indices(self, arguments: dict[str, Any], dims: Dims) -> None:
        rng, artifact = random.Random(self.case.seed), self.executable.artifact
        for buffer in artifact.with_role("input"):
            if buffer.kind != "idx" or not np.size(arguments[buffer.name]):
                continue
            indices, bound = np.array(arguments[buffer.name]), int(buffer.bound.evaluate(dims))
            indices.flat[rng.randrange(indices.size)] = rng.choice((-1, bound, 1 << 32, -1 << 63))
            given = packed_for_one_run(artifact, arguments | {buffer.name: indices}, dims)
            try:
                self.executable.run(given, dims)
            except PreskError as refusal:
                assert code_of(refusal) == "E7001" and buffer.name in str(refusal), refusal
                self.seen.add("an index out of range is E7001")
            else:
                raise AssertionError(f"`{buffer.name}` may hold an index out of range")

    def _check_warning(self, arguments: dict[str, Any], dims: Dims, results: Any) -> None:
        """Through the entry that `presk run` and `presk.compile` use."""
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "random.psk")).write_text(self.case.source, "utf-8")
            unplanned = replace(self.case, layouts={}).realization  # a plan may need packed weights
            options = self.compilation(self.case.chip, weights=(), realize=unplanned).options
            entry = Program(str(path), options, "native", 1).entry(None)
            entry.prepare()
            outcome = entry.run(arguments, dims)
        reals = [
            [x for x in each if np.asarray(x).dtype.kind == "f"]
            for each in (results, outcome.values)
        ]
        check_same_bits(dict(zip(("the kernels", "the entry"), reals)))
        assert outcome.warning is not None and outcome.warning.code == "W0005", "no warning"
        told = " ".join([outcome.warning.message, *outcome.warning.notes])
        causes = ["first made by", "is too large for"]
        causes = causes if _are_finite(arguments.values()) else ["already holds one"]
        assert any(cause in told for cause in causes), f"the warning names no cause: {told}"
        self.seen.add("the warning names a cause")
