"""Plans, the planner, the autotuner and profiles. No layout may change a bit."""

import json
import random
import shutil
import subprocess

import numpy as np
import pytest

import presk
from presk.driver.compilation import Compilation
from presk.driver.executors import load
from presk.driver.options import Options
from presk.io.plans import read_profile
from presk.numerics.profiles import COSTS, DEFAULT
from presk.numerics.realization import plain_record, with_layouts
from presk.tune.machine import sweeps
from presk.tune.machine.calibrate import fit_costs
from presk.tune.machine.einsums import Einsum, random_einsum
from presk.tune.machine.planner import groups_of

SOURCE = """
dim N
fn mix(x : ℝ[a: N, k: 9, c: 31], y : ℝ[c: 31, b: 21, k: 9, d: 3]) -> ℝ[b: 21, a: N, d: 3] =
  relu(ein[b, a, d](x * y))
fn shares(x : ℝ[a: N, b: 50]) -> ℝ[a: N, b: 50] = softmax(axis b, x)
fn dense(x : ℝ[N, 40], w : ℝ[40, 48]) -> ℝ[N, 48] = x · w
fn attend(q : ℝ[a: N, d: 8], k : ℝ[s: 12, d: 8], v : ℝ[s: 12, e: 8]) -> ℝ[a: N, e: 8] =
  ein[a, e](softmax(axis s, ein[a, s](q * k)) * v)
fn biased(x : ℝ[N, 64], w : ℝ[64, 48], b : ℝ[48]) -> ℝ[N, 48] = x · w + b
fn size(x : ℝ[N, 64], w : ℝ[64, 48], b : ℝ[48]) -> ℝ = sum(tanh(biased(x, w, b)))
fn slope(x : ℝ[N, 64], w : ℝ[64, 48], b : ℝ[48]) -> ℝ[64, 48] = grad(λ u. size(x, u, b))(w)
"""
COPIED = {"form": "copied", "tile": [3, 8], "block": [7, 20], "order": "IJ"}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    (path := tmp_path_factory.mktemp("plans") / "p.psk").write_text(SOURCE)
    return path


def plan_file(folder, layout, **more):
    (path := folder / "plan.json").write_text(
        json.dumps({"realization": "f32", "layout": layout, **more})
    )
    return path


def check_layouts(case, draw, realize="f32", open="", fused=False, **fixed):
    """Against NumPy, and bit for bit against the nest with no register tile at all.

    The lengths `open` are known only at run time.
    """
    source = case.source("f", open)
    source = source.replace("= ein", "= -ein") if fused else source
    base = Compilation("e.psk", Options("f", realize=realize), source)
    arguments, dims = dict(zip("xy", case.operands())), {v.upper(): case.lengths[v] for v in open}
    layout = {
        "form": "copied",
        "tile": [draw.randint(1, 5), draw.choice([4, 8, 24])],
        "block": [draw.randint(1, 40), draw.randint(1, 40)],
        "kblock": draw.choice([128, 256]),
        "order": draw.choice(["IJ", "JI"]),
        **{key: draw.random() < 0.5 for key in ("pack", "swap")},
        **fixed,
    }
    planned = base.with_options(realize=with_layouts(realize, {"f/%2": layout}))
    assert groups_of(planned)[0].nests[0].schedule.data.across
    nest = groups_of(base)[0].nests[0]
    nest.schedule = type(nest.schedule)(type(nest.schedule.data)(nest.schedule.data.tiled, 1))
    (plain,), (found,) = (load(x.artifact, 1).run(arguments, dims) for x in (base, planned))
    assert found.tobytes() == plain.tobytes(), (case, layout, open)
    expected = np.einsum(case.subscripts, *arguments.values())
    np.testing.assert_allclose(-found if fused else found, expected, atol=1e-4)


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 120))]
)
def test_a_copied_product_has_the_bits_of_the_plain_loops(seed):
    draw = random.Random(seed)
    case = random_einsum(draw, seed % 2 == 1, 19 if seed < 40 else 70)
    while case.flops > 4e6:
        case = random_einsum(draw, seed % 2 == 1, 70)
    open = "".join(v for v in case.lengths if seed % 3 == 0 and draw.random() < 0.5)
    check_layouts(case, draw, "f64" if seed % 5 == 4 else "f32", open, seed % 7 == 2)


@pytest.mark.parametrize(
    ("subscripts", "lengths", "layout"),
    [
        # Chains cross the runs of several summed axes, which a table lists or a copy follows.
        ("akc,kbc->ba", {"a": 11, "b": 13, "k": 23, "c": 13}, {"pack": False}),
        ("kac,kbc->ba", {"a": 11, "b": 13, "k": 23, "c": 13}, {"pack": True}),
        # Large enough to be fetched ahead.
        ("kbla,klc->bac", {"a": 41, "b": 13, "k": 9, "l": 30, "c": 5}, {"pack": False}),
        # Whole register tiles go straight to the result, across two axes and after two chains.
        ("ka,kbc->abc", {"a": 7, "b": 5, "k": 131, "c": 7}, {"tile": [4, 16], "block": [7, 35]}),
        # The batch lies innermost, or a summed axis that is not the last.
        ("akb,kcb->acb", {"a": 7, "b": 43, "k": 9, "c": 10}, {"pack": True}),
        ("kla,lbk->ab", {"a": 7, "b": 13, "k": 11, "l": 5}, {}),
    ],
)
def test_each_way_of_copying(subscripts, lengths, layout):
    check_layouts(Einsum(subscripts, lengths), random.Random(1), swap=False, **layout)


@pytest.mark.parametrize("backend", ["native", "kernel"])
def test_one_layout_holds_at_every_length(program, tmp_path, backend):
    plan = plan_file(tmp_path, {"mix/%2": COPIED})
    usual = presk.compile(program, "mix", threads=1)
    planned = presk.compile(program, "mix", plan=plan, backend=backend, threads=2)
    for length in (0, 1, 23) if backend == "native" else (2,):
        inputs = usual.inputs(dims={"N": length})
        assert planned(*inputs).tobytes() == usual(*inputs).tobytes()


def test_blocks_and_splits_reach_the_tiles(cli, program, tmp_path):
    def tiles(entry, layout):
        plan = plan_file(tmp_path, layout)
        flags = "--entry", entry, "--dim", "N=96", "--stage", "realize", "--plan", f"@{plan}"
        return cli("dump", program, *flags).out

    assert "tiles<6, 32>" in tiles("dense", {"dense/%2": {"block": [6, 32]}})
    assert "tiles<12" in tiles("shares", {"shares/%1": {"split": {"depth": 0, "workers": 8}}})


def test_an_existing_plan_loads_and_names_what_is_left_to_the_planner(cli, program, tmp_path):
    old = {"tile": [4, 16], "kblock": 32, "order": "JIK", "lanes": 4, "pack": True}
    layout = {"dense/%2": old | {"split": {"depth": 1, "workers": 10}}, "shares/%1": {"passes": 2}}
    run = "run", program, "--entry", "dense", "--dim", "N=4", "--backend", "native"
    planned = cli(*run, "--plan", f"@{plan_file(tmp_path, layout, profile='gone.json')}")
    assert planned.code == 0 and planned.out == cli(*run, "--realize", "f32").out
    assert all(word in planned.err for word in ("W0004", "`kblock`", "`passes`"))
    assert "`split`" not in planned.err


SPLIT = {"split": {"depth": 0, "workers": 10}}
DEEP = {"depth": 2, "workers": 4}
TILED = {"form": "tiled", "tile": [2, 8], "kblock": "none", "order": "JI", "lanes": 4, **SPLIT}
GROUPED = plain_record("f32") | {"quant": {"w": {"bits": 4, "group": 32, "over": 0}}}


@pytest.mark.parametrize(
    ("entry", "realization", "layout", "named"),
    [
        # Fusion has given the loops of the sum, the softmax and the second product to the first.
        ("biased", "f32", {"biased/%3": {"epilogue": True}, "biased/%4": SPLIT}, "biased/%4"),
        ("attend", "f64", {"attend/%4": {"passes": 3, **SPLIT}, "attend/%5": TILED}, "attend/%5"),
        # The product's site also has the nests that round or quantize its factors.
        ("biased", "bf16", {"biased/%3": TILED}, "`tile`"),
        ("biased", GROUPED, {"biased/%3": TILED}, "`tile`"),
        # Its depth counts other loops.
        ("dense", "f32", {"dense/%2": {"kblock": 32, "order": "IKJ", "split": DEEP}}, "`split`"),
        ("dense", "f32", {"dense/%2": {"form": "row-wise", "split": DEEP}}, "`split`"),
        # These numbers are of other nests here.
        (
            "slope",
            "f32",
            {"size.vjp/%4": TILED, "biased.vjp/%3": {"passes": 2}, "biased.bwd/%9": SPLIT},
            "biased.bwd/%9",
        ),
    ],
)
def test_an_existing_plan_loads_however_its_nests_are_made_here(
    cli, program, tmp_path, entry, realization, layout, named
):
    plan = plan_file(tmp_path, layout, realization=realization)
    flags = "--entry", entry, "--dim", "N=40", "--stage", "kernel", "--plan", f"@{plan}"
    outcome = cli("dump", program, *flags)
    assert outcome.code == 0 and "W0004" in outcome.err and named in outcome.err


def test_a_split_counts_an_axis_of_length_one(program):
    def tiles(depth):
        plan = with_layouts("f32", {"dense/%2": {"split": {"depth": depth, "workers": 3}}})
        options = Options("dense", (("N", 1),), realize=plan, chip="avx2")
        return groups_of(Compilation(program, options))[0].tiles.data

    assert tiles(1) == (16,) != tiles(0)


def test_a_cached_step_passes_over_a_split_of_its_writes_to_the_cache():
    source = """dim T
    fn f(x : ℝ[seq: T, d: 8]) -> ℝ[seq: T, h: 2, e: 4] =
      let k = split(axis d, h: 2, e: 4, x)
      let scores = ein[seq, h, seq2](k * k)
      ein[seq, h, e](softmax(axis seq2, scores, where = causal_mask(seq: T)) * k)"""
    usual = Compilation("f.psk", Options("f", cached=True), source)
    planned = usual.with_options(realize=with_layouts("f32", {"f/%1": SPLIT}))
    assert [x.tiles for x in groups_of(planned)] == [x.tiles for x in groups_of(usual)]


def test_a_block_of_an_integer_product_passes_its_quantizer_by(cli, program, tmp_path):
    plan = plan_file(tmp_path, {"biased/%3": {"block": [7, 32]}}, realization=GROUPED)
    flags = "--entry", "biased", "--dim", "N=40", "--stage", "realize", "--plan", f"@{plan}"
    outcome = cli("dump", program, *flags)
    assert "tiles<7, " in outcome.out and not outcome.err


@pytest.mark.parametrize(
    ("entry", "layout", "code", "said"),
    [
        ("dense", {"dense/%9": {}}, 1, "does not have"),
        ("dense", {"dense/%2": {"split": {"depth": 2, "workers": 2}}}, 1, "not parallel"),
        ("dense", {"dense/%2": {"passes": 2}}, 1, "no softmax"),
        ("dense", {"dense/%2": COPIED | {"tile": [16, 64]}}, 1, "32 vectors"),
        ("shares", {"shares/%1": COPIED}, 1, "keys of a contraction"),
        ("dense", {"dense/%2": COPIED | {"kblock": 32}}, 2, "multiple of 128"),
        ("dense", {"dense/%2": {"tiles": [1, 1]}}, 2, "unknown key `tiles`"),
        ("dense", [], 2, "expected an object"),
    ],
)
def test_an_unusable_layout_is_refused(cli, program, tmp_path, entry, layout, code, said):
    flags = "--entry", entry, "--dim", "N=4", "--backend", "native"
    outcome = cli("run", program, *flags, "--plan", f"@{plan_file(tmp_path, layout)}")
    assert outcome.code == code and "E7002" in outcome.err and said in outcome.err


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_c_export_follows_a_plan(cli, program, tmp_path):
    plan, out = plan_file(tmp_path, {"mix/%2": COPIED}), tmp_path / "c"
    flags = "--target", "c", "--entry", "mix", "--dim", "N=10", "--no-exact", "-o"
    assert cli("export", program, *flags, out, "--plan", f"@{plan}").code == 0
    assert cli("export", program, *flags, tmp_path / "usual").code == 0
    assert (out / "kernels.c").read_text() != (tmp_path / "usual" / "kernels.c").read_text()
    subprocess.run(["make", "-s", "check"], cwd=out, check=True)


def test_the_planner_follows_the_profile(cli, program, tmp_path):
    def planned(workers):
        record = {"pi": 1e11, "beta": 2e10, "lambda": 1e-6, "machine_desc": {"workers": workers}}
        (profile := tmp_path / "p.json").write_text(json.dumps(record))
        flags = "--entry", "dense", "--dim", "N=600", "--space", "small", "--profile", profile
        assert "dense/%2" in cli("plan", program, *flags, "-o", tmp_path / "plan.json").out
        return json.loads((tmp_path / "plan.json").read_text())["layout"]

    assert planned(1) != planned(64)
    assert cli("plan", program, "--entry=dense", "--dim=N=4", "--nest=dense/%7").code == 2


def test_autotune_records_what_rank_reads_and_notices_other_bits(
    cli, program, tmp_path, monkeypatch
):
    tune = "autotune", program, "--entry", "shares", "--dim", "N=200", "--threads", "1", "-o"
    assert cli(*tune, tmp_path / "a").code == 0
    assert "shares/%1" in cli("rank", tmp_path / "a").out
    presk.compile(program, "shares", plan=tmp_path / "a" / "plan.json")
    counter = iter(range(100))
    monkeypatch.setattr(sweeps, "_checksum", lambda _: next(counter))
    assert cli(*tune, tmp_path / "b").code == 1 and not (tmp_path / "b" / "plan.json").exists()


def test_the_fit_recovers_the_costs_of_a_made_up_machine():
    draw = np.random.default_rng(0)
    true = {name: cost * draw.uniform(0.5, 3) for name, cost in COSTS.items()}
    counts = [{n: draw.exponential() ** 3 / c for n, c in COSTS.items()} for _ in range(400)]
    seconds = [sum(true[name] * n for name, n in each.items()) for each in counts]
    shapes = [list(zip(counts, seconds))[n::50] for n in range(50)]
    assert fit_costs(shapes) == pytest.approx(true, rel=0.05)


@pytest.mark.slow
def test_a_calibration_writes_a_profile_that_reads_back(tmp_path):
    from presk.tune.machine.calibrate import calibrate

    record = calibrate(str(tmp_path / "p.json"), 1, small=True)
    assert read_profile(str(tmp_path / "p.json")).costs == record["layout"]["costs"]


def test_an_overflow_is_noticed_after_a_tile_that_fills_the_registers(tmp_path):
    case = Einsum("ka,kb->ab", {"a": 9, "b": 50, "k": 150})
    (path := tmp_path / "f.psk").write_text(case.source("f"), "utf-8")
    plan = plan_file(
        tmp_path, {"f/%2": COPIED | {"tile": [4, 24], "block": [9, 50], "swap": False}}
    )
    function = presk.compile(path, "f", plan=plan, threads=1)
    for row, column in ((0, 0), (8, 47), (5, 49)):
        x, y = case.operands()
        x[0, row] = y[0, column] = 1e30
        with pytest.warns(RuntimeWarning, match="inf or nan"):
            assert np.isinf(function(x, y)).sum() == 1


def test_an_integer_product_is_priced_by_its_bits_and_the_threads(cli, tmp_path):
    (path := tmp_path / "wide.psk").write_text(
        "module Net {\n  param w : ℝ[512, 512]  init = normal(std = 0.2)\n"
        "  fn apply(x : ℝ[256, 512]) -> ℝ[256, 512] = x · w\n}\n",
        "utf-8",
    )

    def operations_a_term(threads, **how):
        quant = {"θ.w": {"group": 64, "over": 0, **how}}
        (tmp_path / "R.json").write_text(json.dumps(plain_record("f32") | {"quant": quant}))
        flags = "--entry=Net.apply", f"--realize=@{tmp_path}/R.json", f"--threads={threads}"
        total = cli("plan", path, *flags, "--space=small").out.splitlines()[-1].split()[2]
        rate = DEFAULT.pi / DEFAULT.workers * threads
        return float(total.replace(",", "")) * 1e-6 * rate / (256 * 512 * 512)

    assert operations_a_term(1, bits=4) == pytest.approx(1, abs=0.15)
    assert operations_a_term(2, bits=8) == pytest.approx(1.9, abs=0.15)
    assert operations_a_term(1, bits=4, activations=16) == pytest.approx(1.9, abs=0.15)
