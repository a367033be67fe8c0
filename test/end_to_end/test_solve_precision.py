"""`presk solve --precision`: each realization that it saves is run again, against NumPy."""

import os

import numpy as np
import pytest
from test_precision import loaded, saved

from presk import compile as compiled

SOURCE = """
dim B
dim N
module Net {
  param up : ℝ[16, 32] init = xavier_uniform
  param head : ℝ[out: 8, hidden: 32] init = zeros
  fn apply(x : ℝ[batch: B, 16]) -> ℝ[batch: B, out: 8] =
    ein[batch, out](hidden(tanh(x * x) · up) * head)
}
fn hidden(x : ℝ[batch: B, hidden: 32]) -> ℝ[batch: B, hidden: 32] = x
fn rms(x : ℝ[batch: B, d: 2]) -> ℝ[batch: B, d: 2] = x / sqrt(mean(axis d, x^2))
fn unshifted(x : ℝ[batch: B, d: 4]) -> ℝ[batch: B, d: 4] =
  let e = exp(x)
  e / sum(axis d, e)
fn centred(x : ℝ[r: 8, d: 4]) -> ℝ[r: 8, d: 4] = x - mean(axis d, x)
fn spread(x : ℝ[r: 8, d: 4], y : ℝ[r: 8, n: 64]) -> ℝ[r: 8] =
  mean(axis d, centred(x)^2) + mean(axis n, tanh(y))
fn long(x : ℝ[r: 2, n: N]) -> ℝ[r: 2] = sum(axis n, x * x)
fn both(x : ℝ[2]) -> (ℝ[2], ℝ[2]) = (x, x)
"""
RANDOM = np.random.default_rng(0)
X, UP, HEAD = (RANDOM.normal(size=shape) for shape in ((8, 16), (16, 32), (8, 32)))
LARGEST = abs(np.tanh(X[:4] ** 2) @ UP @ HEAD.T).max()
NET = ("--entry", "Net.apply", "--weights", "w.npz", "--data", "x.npz", "--samples", 4)
SLOW_MACHINE = {"pi": 1e3, "beta": 1e12, "lambda": 0}
TARGET = {
    "name": "npu",
    "storage": ["f32", "bf16"],
    "scaled": [{"int": "i8/sat", "scheme": "absmax"}],
    "quant": ["int8/absmax"],
    "arith": {"*": "f32"},
    "contractions": [
        {"name": "half", "operands": ["bf16", "bf16"], "product": "f32", "accum": "f32"},
        {"name": "codes", "operands": "int", "product": "i32", "accum": "i32"},
    ],
    "order": {"kind": "chunked", "size": 8},
}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PRESK_VERIFY")
    (tmp_path / "p.psk").write_text(SOURCE, "utf-8")
    np.savez("x.npz", x=X)
    np.savez("w.npz", up=UP, head=HEAD)


@pytest.fixture
def solve(cli):
    """Calibrates with the flags `on`, and solves into r.json."""

    def run(flags, on=NET, code=0):
        assert cli("calibrate", "p.psk", "--precision", "-o", "e.json", *on).code == 0
        files = ("--precision", "e.json", "-o", "r.json", "--offers", "o.json")
        done = cli("solve", "p.psk", *files, *flags.split())
        assert done.code == code, done.err
        return done

    return run


def on_arrays(entry, **arrays):
    np.savez("given.npz", **arrays)
    return "--entry", entry, "--data", "given.npz"


def result(entry, *arguments, backend="native"):
    return compiled("p.psk", entry, realize="@r.json", backend=backend)(*arguments)


def relative_gap(x=X[:4], backend="native"):
    exact = np.tanh(x * x) @ UP @ HEAD.T
    found = result("Net.apply", {"up": UP, "head": HEAD}, x, backend=backend)
    return abs(found - exact).max() / abs(exact).max()


def cost(done):
    return int(done.out.partition("cost: ")[2].split()[0].replace(",", ""))


def test_a_looser_budget_costs_less_and_each_is_kept(solve):
    costs = []
    for budget in (1e-12, 1e-5, 0.1):
        costs.append(cost(solve(f"--budget {budget}")))
        assert relative_gap() <= budget
    elements = UP.size + HEAD.size + 16 + 32 + 8
    assert costs == [8 * elements, 4 * elements, 2 * elements]
    assert loaded("r.json")["envelope"] == "e.json"


def test_the_cost_does_not_depend_on_the_number_of_samples(solve):
    assert cost(solve("--no-verify")) == cost(solve("--no-verify", (*NET[:-1], 2)))


def test_a_value_whose_time_is_arithmetic_is_not_narrowed_to_save_time(solve):
    machine = f"--budget 0.1 --no-verify --profile {saved('m.json', SLOW_MACHINE)}"
    assert "s on the roofline, 2.00 times less" in solve(machine).out
    assert set(loaded("r.json")["storage"].values()) == {"f32"}
    assert cost(solve(f"{machine} --minimize bytes")) == 2 * (UP.size + HEAD.size + 16 + 32 + 8)
    assert "s on the roofline" in solve("--no-verify --minimize time").out


def test_an_envelope_is_refused_once_its_program_or_its_files_have_changed(solve, cli, tmp_path):
    def refusals():
        both = (cli(name, "p.psk", "--precision", "e.json") for name in ("solve", "check"))
        return [done.err for done in both if done.code == 2]

    solve("--no-verify")
    np.savez("w.npz", up=UP, head=2 * HEAD)
    assert ["other weights or data: `θ.head` differs" in each for each in refusals()] == [True] * 2
    (tmp_path / "p.psk").write_text(SOURCE.replace("tanh(x * x)", "exp(x * x)"), "utf-8")
    assert ["has `tanh` at `Net.apply/" in each for each in refusals()] == [True] * 2


def test_each_way_to_spend_more_saves_more_within_the_budget(solve):
    narrowest = solve("--budget 1 --no-verify --rounding unit").out
    budget = 0.9 * float(narrowest.partition("estimate: ")[2].split()[0])
    given = f"--budget-abs {budget} --rounding unit"
    plain = cost(solve(given))
    for flags in ("--estimate rss --margin 1", "--narrow measured --margin 1", "--quant"):
        assert cost(solve(f"{given} {flags} --sweep exact")) < plain
        assert relative_gap() * LARGEST <= budget


def test_narrowing_is_undone_until_held_out_samples_fit(solve):
    # A saturated tanh is exact in any format, so these samples overstate what may be narrowed.
    np.savez("x.npz", x=np.concatenate([np.full((4, 16), 30), X[4:]]))
    solve("--budget 1e-4 --narrow measured --margin 1")
    assert relative_gap(X[4:]) > 1e-4
    solve("--budget 1e-4 --narrow heldout --margin 1 --rounding unit")
    assert relative_gap(X[4:]) <= 1e-4
    assert "the held-out gap was over" in [move["reason"] for move in loaded("o.json")["moves"]]


def test_integer_weights_are_scaled_along_the_summed_axis(solve):
    solve("--budget 0.5 --menu f32,int8 --scheme pow2")
    assert loaded("r.json")["quant"] == {
        "up": {"bits": 8, "over": -2, "scheme": "pow2"},
        "head": {"bits": 8, "over": -1, "scheme": "pow2"},
    }


@pytest.mark.parametrize(("budget", "product"), [(0.02, "f32"), (0.9, "i32")])
def test_every_contraction_is_in_a_mode_of_the_target(solve, budget, product):
    solve(f"--budget {budget} --target {saved('t.json', TARGET)}")
    record = loaded("r.json")
    assert list(record["product"].values()) == list(record["accum"].values()) == [product] * 2
    assert (record["default"], record["order"]) == ("f32", TARGET["order"])
    assert 1e-4 < relative_gap(backend="kernel") <= budget


def test_a_target_that_cannot_meet_the_budget_saves_only_what_was_refused(solve):
    done = solve(f"--budget 1e-6 --target {saved('t.json', TARGET)} --refused no.json", code=3)
    assert not os.path.exists("r.json")
    os.rename("no.json", "r.json")
    least = float(done.err.split()[-1])
    assert least == pytest.approx(relative_gap(backend="kernel") * LARGEST, rel=1e-3)


@pytest.mark.parametrize("size", [300, 256 * 300])
@pytest.mark.pitfall
def test_f16_holds_no_value_past_its_range(solve, cli, size):
    x = np.array([[size, -size]], float)
    flags = on_arrays("rms", x=x)
    solve("--budget 0.1 --menu f32,f16", flags)
    assert result("rms", x).tolist() == [[1, -1]]
    square = next(iter(loaded("o.json")["decisions"].items()))
    assert square[1]["withheld"] == {"f16": f"it reaches {size**2:g}"}
    forced = cli("run", "p.psk", *flags, "--backend", "native", "--realize", "f16")
    assert forced.code == 1 and "E7007" in forced.err
    assert (square[0] if size == 300 else "`x`") in forced.err


def test_an_unshifted_exp_keeps_the_range_that_it_needs(solve):
    x = np.array([[100.0, 101, 99, 100]])
    solve("--budget 0.1", on_arrays("unshifted", x=x))
    np.testing.assert_allclose(result("unshifted", x), np.exp(x) / np.exp(x).sum(), atol=0.05)


def test_a_culprit_without_a_cotangent_does_not_cost_the_whole_saving(solve):
    x, y = 1000 + RANDOM.normal(size=(8, 4)), RANDOM.normal(size=(8, 64))
    solve("--budget 0.05", on_arrays("spread", x=x, y=y))
    exact = x.var(1) + np.tanh(y).mean(1)
    assert abs(result("spread", x, y) - exact).max() <= 0.05 * abs(exact).max()
    decisions, storage = loaded("o.json")["decisions"], loaded("r.json")["storage"]
    assert decisions["centred/%1"]["sensitivity"] < 1e-12
    narrow = {site for site, format in storage.items() if format == "bf16"}
    assert narrow == {site for site in decisions if site.startswith("spread/")}


def test_thousands_of_equal_terms_are_caught_by_measuring(solve):
    x, target = np.full((2, 8192), 0.1), saved("t.json", {"name": "t", "storage": ["f64", "f32"]})
    flags, on = f"--budget 1e-6 --min-gain 0 --target {target}", on_arrays("long", x=x)
    solve(f"{flags} --no-verify", on)
    assert abs(result("long", x) - 81.92).max() > 81.92e-6
    solve(flags, on)
    assert abs(result("long", x) - 81.92).max() <= 81.92e-6
    assert list(loaded("r.json")["storage"].values()) == ["f32"]


def test_an_untrained_head_is_pointed_out_and_other_weights_are_measured_again(solve):
    seeded = ("--entry", "Net.apply", "--data", "x.npz", "--samples", 4)
    assert "sensitivities are 0" in solve("--no-verify", seeded).err
    done = solve("--weights w.npz --budget 1e-5", seeded)
    assert "measured again" in done.err and "are 0" not in done.err
    assert relative_gap() <= 1e-5
    np.savez("other.npz", up=UP[:8], head=HEAD)
    assert "E9005" in solve("--weights other.npz", code=1).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grain value", "--grain goes with --step"),
        ("--profile p.json", "cannot read p.json"),
        ("--margin 0.5", "at least 1"),
        ("--range-margin 0.5", "at least 1"),
        ("--budget nan", "finite"),
        ("--budget 1 --budget-abs 1", "either"),
        ("--quant --menu f32,int8", "either"),
        ("--menu int8", "needs a float"),
        ("--menu f32,int3", "`int3` is not"),
        ("--target t.json --menu f32", "excludes"),
        ("--narrow heldout --heldout 5", "has 4 samples to hold out"),
    ],
)
def test_misuse_is_refused(solve, flags, message):
    assert message in solve(flags, code=2).err


def test_only_a_real_tensor_has_a_budget(solve):
    assert "not a real tensor" in solve("", ("--entry", "both"), code=2).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"storage": []}, "names no float"),
        ({"storage": "f32"}, "expected a list"),
        ({"order": {"kind": "any"}}, "in `order`"),
        ({"scaled": [{"int": "f32", "scheme": "pow2"}]}, "in `scaled`: `int` must be an integer"),
        ({"contractions": [TARGET["contractions"][1] | {"product": "f32"}]}, "must be an integer"),
    ],
)
def test_a_faulty_target_is_refused(solve, change, message):
    assert message in solve(f"--target {saved('t.json', TARGET | change)}", code=2).err
