"""A budget on one update. Each gap is measured again here, through `presk train` alone."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from training_runs import flat_weights, rows, trained, write_data, write_net

SMALL = """
dim B
module Line { param w : ℝ[3]  init = normal(std = 1.0) }
fn squares(x : ℝ[batch: B]) -> ℝ = mean(x * x)
fn loss(θ : params Line, x : ℝ[batch: B, 3]) -> ℝ = squares(x · θ.w)
optimizer adamw { eps = 1.0 }
training run {
  model = Line
  objective = loss
  optimizer = adamw
  data = stream "rows.psk.d" |> batch(B = 2)
  epochs = 5
}
"""
CALIBRATE = ("calibrate", "net.psk", "--step", "--weights", "start.npy")
SOLVE = ("solve", "net.psk", "--step", "--precision", "env.json")
START = np.array([0.75, -1.25, 0.5])


@pytest.fixture(autouse=True)
def _line(net):
    write_net(source=SMALL)
    write_data("rows.psk.d", rows()[0], text="ℝ[3]")
    np.save("start.npy", START)


def first_gap(cli, realize):
    x = rows()[0][:2]
    g = 2 * (x @ START) @ x / 2
    exact = START - 1e-3 * g / (np.abs(g) + 1)
    trained(cli, "--weights", "start.npy", "--steps", 1, "--ckpt", "out", "--realize", realize)
    return np.linalg.norm(flat_weights("out/final.psk.d") - exact) / np.linalg.norm(exact - START)


def test_calibration_reports_the_gaps_of_an_update(cli):
    realizations = ("--realize", "f32", "--realize", "recipe")
    done = cli(*CALIBRATE, "--warmup", 0, *realizations, "--out", "env.json")
    assert done.code == 0 and "by the reference at 128 bits" in done.out
    table = {row.split()[0]: row.split()[1:4] for row in done.out.splitlines()[-2:]}
    (update, floor, gradient), recipe = (list(map(float, row)) for row in table.values())
    assert update == pytest.approx(first_gap(cli, "f32"), rel=2e-3)
    assert gradient < 1e-6 < floor <= update < recipe[0] < 0.05
    envelope = json.loads(Path("env.json").read_text())
    assert envelope["step"] == {"warmup": 0, "total": 15, "seed": 0, "remat": "store"}
    assert max(envelope["sites"][s] for s in envelope["sites"] if s.startswith("loss/")) >= (
        np.abs(rows()[0][:2] @ START).max() * (1 - 1e-12)
    )


@pytest.mark.parametrize(
    ("flags", "default", "key"),
    [
        ("--budget 0.03", "f32", "functions"),
        pytest.param("--budget 1e-6", "f64", "functions", marks=pytest.mark.slow),
        pytest.param("--budget 0.03 --grain value", "f32", "storage", marks=pytest.mark.slow),
    ],
)
def test_a_solved_step_is_narrower_and_within_its_budget(cli, flags, default, key):
    cli(*CALIBRATE, "--warmup", 0, "--out", "env.json")
    done = cli(*SOLVE, *flags.split(), "--out", "r.json")
    record = json.loads(Path("r.json").read_text())
    assert done.code == 0 and record["default"] == default
    assert record[key] and "adamw.step" not in record[key]
    reported = float(re.search(r"(?m)^gap: (\S+)", done.out)[1])
    assert reported == pytest.approx(first_gap(cli, "@r.json"), rel=2e-3)
    assert reported <= float(flags.split()[1])


@pytest.mark.parametrize(
    ("budget", "name", "is_single"),
    [
        (0.01, "f32", True),
        pytest.param(1e-6, "f32 with f64 weights", False, marks=pytest.mark.slow),
        pytest.param(1e-11, "f64", False, marks=pytest.mark.slow),
    ],
)
def test_training_takes_the_fastest_realization_within_a_budget(cli, budget, name, is_single):
    certificate = trained(cli, "--budget", budget, "--ckpt", "out")["certificate"]
    assert (certificate["realization"], certificate["step"]) == (name, 11)
    final = flat_weights("out/final.psk.d")
    assert (
        0 < certificate["measured"] <= budget and (final == final.astype("f4")).all() == is_single
    )


def test_a_budget_holds_the_95_percent_limit_if_there_are_batches_enough(cli):
    few = trained(cli, "--budget", 0.01)["certificate"]
    assert (few["batches"], few["upper95"]) == (3, None)
    shorter = trained(cli, "--budget", 0.01, "--steps", 15, "--epochs", 1)["certificate"]
    assert (few["step"], shorter["step"]) == (11, 2)
    write_data("rows.psk.d", rows(16)[0], text="ℝ[3]")
    loose = trained(cli, "--budget", 0.01)["certificate"]
    assert (loose["realization"], loose["batches"]) == ("f32", 8)
    assert loose["measured"] < loose["upper95"] <= 0.01
    between = (loose["measured"] + loose["upper95"]) / 2
    tight = trained(cli, "--budget", between)["certificate"]
    assert tight["realization"] != "f32" and tight["upper95"] <= between


@pytest.mark.slow
def test_a_budget_that_nothing_meets_has_its_status(cli):
    assert cli("train", "net.psk", "--budget", 1e-17).code == 3


def test_the_clause_acts_and_a_flag_overrides_it(cli):
    write_net(("epochs = 5", "precision = budget(rel_error = 0.01)"), source=SMALL)
    assert trained(cli)["certificate"]["budget"] == 0.01
    assert "certificate" not in trained(cli, "--realize", "f32")


def test_an_envelope_is_refused_for_other_weights_and_for_another_callee(cli):
    cli(*CALIBRATE, "--warmup", 0, "--out", "env.json")
    write_net(("mean(x * x)", "mean(x * tanh(x))"), source=SMALL)
    assert "has the size 1 at `squares/%2`, not 2" in cli(*SOLVE).err
    np.save("start.npy", 2 * START)
    refused = cli(*SOLVE)
    assert refused.code == 2 and "other weights or data: `θ.w` differs" in refused.err


def test_what_cannot_be_measured_is_refused(cli):
    cli(*CALIBRATE, "--warmup", 0, "--out", "env.json")
    plain = json.loads(Path("env.json").read_text()) | {"step": None}
    Path("entry.json").write_text(json.dumps(plain))
    for command, message in {
        (*CALIBRATE, "--reference", "f64", "--out", "x.json"): "excludes --out",
        (*CALIBRATE, "--steps", 10): "none follows a warm-up of 10",
        (*SOLVE, "--remat", "recompute"): "was measured with --remat store",
        (*SOLVE[:-1], "entry.json"): "the envelope of an entry",
        SOLVE[:-2]: "--precision ENV.json is required",
    }.items():
        done = cli(*command)
        assert done.code == 2 and message in done.err
