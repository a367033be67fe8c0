"""The faults that campaigns have found stay fixed, and a campaign would find them again."""

import json
import re
from dataclasses import replace
from pathlib import Path

import float_reference
import fuzz_campaign
import numpy as np
import pytest
from fuzz_cases import BATCH, Case, Trial
from fuzz_kinds import draw
from fuzz_shrink import fault_in, in_a_child, shrunk, warm_up
from guard_pages import GuardedExecutable
from random_programs import LAYERS_FROM, WIDE, generate

from presk.dialects.core.structure import only_function
from presk.dialects.kernel.instructions import LoadOp, StoreOp
from presk.dialects.kernel.types import ImmediatesAttr
from presk.driver.executors import make_artifact
from presk.driver.parameters import packed_for_one_run
from presk.support.diagnostics import PreskError

FOUND = sorted((Path(__file__).parents[1] / "fuzz").glob("*.json"))


@pytest.fixture(autouse=True, scope="module")
def _warm():
    warm_up()


@pytest.mark.parametrize("path", FOUND, ids=lambda path: path.stem)
def test_what_was_found_stays_fixed(path):
    assert fault_in(Case.from_json(path.read_text("utf-8"))) is None


@pytest.mark.parametrize(
    ("kind", "shift", "side", "packed"),
    [
        (LoadOp, 4, "end", False),
        (LoadOp, 4, "end", True),
        (LoadOp, -4, "start", False),
        (StoreOp, 4, "end", False),
    ],
)
def test_a_guard_page_stops_an_access_that_is_one_element_off(kind, shift, side, packed):
    def run(shift):
        case = Case("fn main(x : ℝ[16]) = -x", [{}], packed=packed)
        module = Trial(case).compilation("cpu").kernel.clone()
        op = next(op for op in module.walk() if isinstance(op, kind))
        op.immediates = ImmediatesAttr((op.immediates.data[0] + shift,))
        executable = GuardedExecutable(artifact := make_artifact(module))
        executable.side, given = side, packed_for_one_run(artifact, {"x": np.ones(16)}, {})
        return list(in_a_child(lambda: [executable.run(given, {})[0].tolist()]))

    assert run(0) == [[-1] * 16]
    assert run(shift) == ["SIGSEGV"]


def test_the_float_reference_doubts_one_wrong_element():
    case = Case("fn main(x : ℝ[50, 40], w : ℝ[40, 30]) = x · w", [{}])
    function, rng = only_function(Trial(case).compilation("cpu").core), np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in ((50, 40), (40, 30)))
    y = x @ w
    assert float_reference.accepts(function, {"x": x, "w": w}, {}, [y], "f32")
    y[49, 29] += 0.005
    assert not float_reference.accepts(function, {"x": x, "w": w}, {}, [y], "f32")


def test_a_campaign_names_a_crash_and_goes_on_where_it_stopped(tmp_path, monkeypatch, capsys):
    def check(trial):
        if trial.case.seed == crashing:
            np.lib.stride_tricks.as_strided(np.zeros(1), (2,), (1 << 60,)).sum()
        return "agrees"

    def run(count):
        flags = f"--first={LAYERS_FROM}", f"--count={count}", f"--log={log}"
        monkeypatch.setattr("sys.argv", ["", "run", *flags])
        return fuzz_campaign.main()

    log, crashing = tmp_path / "log", LAYERS_FROM + 2
    monkeypatch.setattr(Trial, "check", check)
    monkeypatch.setattr(fuzz_campaign, "_prepare_to_fork", lambda: None)
    assert (run(2), run(4)) == (False, True)
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    assert [entry["seed"] - LAYERS_FROM for entry in entries] == [0, 1, 2, 3]
    assert re.search(f"seed {crashing}: SIG(SEGV|BUS)", capsys.readouterr().out)
    assert Case.from_json((tmp_path / f"{crashing}.json").read_text("utf-8")) == draw(crashing)


def test_each_executor_agrees_on_drawn_cases():
    cases = {(case := draw(LAYERS_FROM + n * BATCH)).executor: case for n in (0, 1, 3, 9)}
    assert {name: fault_in(case) for name, case in cases.items()} == dict.fromkeys(
        ("native", "kernel", "c", "reference")
    )


def test_the_shrinker_keeps_only_what_fails():
    programs = map(generate, range(1000, 1200))
    program = next(p for p in programs if "cumsum" in p.source.partition("fn main")[2])
    case = Case(program.source, [dict(program.dims)], opt=True, types=program.types)

    def fails(case):
        try:
            core = Trial(replace(case, opt=False)).compilation("cpu")
        except Exception:
            return False
        return core is not None and "cumsum" in case.source

    small = shrunk(case, fails)
    assert not small.opt and small.source.count("let ") == 1 < case.source.count("let ")


def test_wide_programs_reach_the_products_that_have_kernels_of_their_own():
    sources = "".join(generate(LAYERS_FROM + n, WIDE).source for n in range(300))
    for pattern in (r"window: \d", r"erf\(", r"window\(.*pad\(.*window\(", r"\* \w+\[\w+: \w+\]\)"):
        assert re.search(pattern, sources), pattern
    assert re.search(r"ein\[(\w+, ){4}", sources)


def test_a_plan_cannot_copy_matrices_that_rows_look_up():
    formals = "x : ℝ[a: B, k: 7], i : idx[2][a: B, c: 3], w : ℝ[e: 2, k: 7, n: 9]"
    source = f"dim B\nfn main({formals}) = ein[a, c, n](x * w[e: i])"
    case = Case(source, [{"B": 2}], layouts={"main/%4": {"form": "copied"}})
    with pytest.raises(PreskError, match="cannot be `copied`"):
        Trial(case).check()
