"""Envelopes, the propagated bound, sensitivities, scales and `quantize`, against NumPy."""

import json
import math

import numpy as np
import pytest
import random_programs
import random_realizations

from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.numerics.pipeline import Order
from presk.numerics.realization import parse_realization
from presk.tune.precision.bound import additions, propagate
from presk.tune.precision.calibrate import calibrate
from presk.tune.precision.inputs import Inputs
from presk.tune.precision.sensitivity import sensitivities
from presk.tune.precision.subject import Subject

SOURCE = """
import "std/nn" as nn
dim B
module Layer {
  param w : ℝ[4, 4] init = xavier_uniform
  fn apply(x : ℝ[batch: B, 4]) -> ℝ[batch: B, 4] = tanh(x · w)
}
module Net {
  use layers : stack{2}(Layer)
  fn apply(x : ℝ[batch: B, 4]) -> ℝ[batch: B, 4] = layers.apply(x)
  fn loss(x : ℝ[batch: B, 4]) -> ℝ = sum(layers.apply(x))
}
fn classes(x : ℝ[batch: B, c: 4]) -> ℝ[batch: B, c: 4] = softmax(axis c, x * x)
fn chosen(x : ℝ[batch: B, c: 4], t : ℝ[4, 2]) -> ℝ[batch: B, 2] = embed(t, argmax(x * x))
fn met(x : ℝ[batch: B, c: 4]) = ein[batch, batch2](tanh(x) * exp(x))
fn ratio(x : ℝ[batch: B, 4]) -> ℝ[batch: B, 4] = x / tanh(x)
fn surprise(x : ℝ[c: 128256]) -> ℝ = log(sum(exp(x)))
"""
DOT, TANH = "Layer.apply/%3", "Layer.apply/%4"
X = np.random.default_rng(0).normal(size=(6, 4))
W = np.random.default_rng(1).normal(size=(2, 4, 4))
FILES = ("--entry", "Net.apply", "--weights", "w.npz", "--data", "x.npz")
SEQUENTIAL = {"default": "f32", "order": {"kind": "sequential"}}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.psk").write_text(SOURCE, "utf-8")
    np.savez("x.npz", x=X)
    np.savez("w.npz", **{"layers.w": W})


def saved(path, record):
    with open(path, "w", encoding="utf-8") as file:
        json.dump(record, file)
    return path


def loaded(path):
    with open(path, encoding="utf-8") as file:
        return json.load(file)


def envelope(cli, *flags):
    done = cli("calibrate", "p.psk", "--precision", "--out", "e.json", *flags)
    assert done.code == 0, done.err
    return loaded("e.json")


def numbers(done):
    """The first number of each line `label: …`."""
    assert done.code == 0, done.err
    pairs = (line.split(": ") for line in done.out.splitlines()[1:] if ": " in line)
    return {k: float(v.split()[0].strip(",").replace("unbounded", "inf")) for k, v in pairs}


def checked(cli, realize, *flags):
    return numbers(cli("check", "p.psk", "--precision", "e.json", "--realize", realize, *flags))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_envelope_holds_what_numpy_measures(cli, monkeypatch, compiled):
    monkeypatch.setattr("presk.tune.precision.subject.INTERPRETED_OPERATIONS", 999 * (not compiled))
    found = envelope(cli, *FILES, "--from", 1, "--samples", 3, "--range", "--formats", "f16")
    inputs = np.stack([X[1:4], np.tanh(X[1:4] @ W[0])])
    sums, terms = inputs @ W, inputs[..., None] * W[:, None]
    assert (found["version"], found["samples"], found["bits"]) == (1, 3, 53 if compiled else 256)
    assert found["data"] == {"path": "x.npz", "from": 1, "samples": 3}
    assert found["sites"] == pytest.approx({DOT: abs(sums).max(), TANH: np.tanh(abs(sums).max())})
    assert found["minima"][DOT] == pytest.approx(abs(sums).min())
    assert found["range"][DOT] == pytest.approx([sums.min(), sums.max()])
    assert (found["elems"][DOT], found["per_sample"][DOT], found["ops"][TANH]) == (24, 8, "tanh")
    for name, dtype in (("f32", "f4"), ("f16", "f2")):
        assert found["rounding"][DOT][name] == pytest.approx(abs(sums.astype(dtype) - sums).max())
    assert 0 < found["rounding"][DOT]["f64"] <= 2**-53 * abs(sums).max()
    assert found["terms"][DOT] == {
        "abs": pytest.approx(abs(terms).sum(2).max()),
        "rss": pytest.approx(np.linalg.norm(terms, axis=2).max()),
        "norms": pytest.approx([abs(W).sum(1).max(), abs(inputs).sum(2).max()]),
    }


def test_envelopes_are_compared_by_their_worst_ratio(cli):
    found = envelope(cli, *FILES)
    found["sites"][TANH] /= 3
    done = cli("calibrate", "p.psk", "--precision", *FILES, "--compare", saved("o.json", found))
    assert f"worst ratio to o.json: 3, at {TANH}" in done.out


@pytest.mark.parametrize("realize", ["f64", "f32", "bf16"])
def test_the_bound_on_a_layer_norm_is_within_100_times_the_gap(cli, realize):
    envelope(cli, "--entry", "LayerNorm{256}.apply", "--dim", "batch=2")
    found = checked(cli, realize, "--model", "all", "--measure")
    assert 0 < found["gap"] <= found["bound (cond)"] <= 100 * found["gap"]
    assert found["estimate (rss)"] <= found["bound (cond)"] <= found["bound (normwise)"]
    assert found["bound (normwise)"] <= found["bound (k)"]


@pytest.mark.parametrize("seed", [0, 2, 5, 27])
def test_the_bound_is_never_below_the_gap(seed, tmp_path, monkeypatch):
    monkeypatch.delenv("PRESK_VERIFY")
    program = random_programs.generate(seed)
    (tmp_path / "r.psk").write_text(program.source, "utf-8")
    used = {d.name for d in Compilation("r.psk", Options("main")).signature.dims}
    subject = Subject(
        "r.psk", Inputs("main", tuple(x for x in program.dims.items() if x[0] in used))
    )
    measured = calibrate(subject)
    for realize in (
        "f32",
        json.dumps(random_realizations.generate(seed, subject.compilation, True)),
    ):
        gap = subject.gap(subject.realized(realize)).size
        for model in ("k", "normwise", "cond"):
            assert propagate(subject, measured, parse_realization(realize), model).error >= gap


def test_the_bound_covers_a_choice_that_rounding_turns(cli):
    np.savez("tie.npz", x=[[1.001, 1, 0, 0]], t=np.arange(8.0).reshape(4, 2))
    envelope(cli, "--entry", "chosen", "--data", "tie.npz")
    found = checked(cli, "bf16", "--measure")
    assert found["bound (cond)"] >= found["gap"] == 2


def test_a_divisor_without_a_floor_is_unbounded_and_the_optional_maps_may_be_missing(cli):
    whole = envelope(cli, "--entry", "ratio", "--data", "x.npz")
    assert checked(cli, "f32")["bound (cond)"] < 1e-5
    kept = ("program", "entry", "samples", "measured", "bits", "sites", "data")
    saved("e.json", {key: whole[key] for key in kept})
    assert checked(cli, "f32")["bound (cond)"] == math.inf


def test_one_f32_accumulator_loses_a_long_tail_and_the_bound_says_so(cli):
    np.savez("tail.npz", x=np.array([0] + [-19.6] * 128255))
    envelope(cli, "--entry", "surprise", "--data", "tail.npz")
    found = checked(cli, "@" + saved("r.json", SEQUENTIAL), "--measure")
    assert found["bound (cond)"] >= found["gap"] == pytest.approx(4e-4, rel=0.05)
    assert checked(cli, "f32", "--measure")["gap"] < found["gap"] / 10


def test_additions_are_counted_by_the_order():
    orders = [Order("sequential"), Order("interleaved", 8), Order("interleaved", 7)]
    orders += [Order("chunked", 100), Order()]
    assert [additions(order, 1024, True) for order in orders] == [1023, 134, 1023, 109, 134]


@pytest.mark.parametrize("bits", [None, 128])
def test_sensitivities_are_those_of_a_sweep_by_hand(bits):
    first = np.tanh(X @ W[0])
    late = 1 - np.tanh(first @ W[1]) ** 2
    early = (late @ W[1].T) * (1 - first**2)
    expected = {
        DOT: abs(late).sum() + abs(early).sum(),
        "Net.loss/%4": 1,
        TANH: X.size + abs(late @ W[1].T).sum(),
        "θ.layers.w": abs(first.T @ late).sum() + abs(X.T @ early).sum(),
    }
    subject = Subject("p.psk", Inputs("Net.loss", weights="w.npz", data="x.npz"))
    assert sensitivities(subject, bits).norms == pytest.approx(expected)


def test_results_of_a_constant_sum_still_rank_their_sites():
    found = sensitivities(Subject("p.psk", Inputs("classes", data="x.npz")), 128).norms
    assert min(found.values()) > 0.01


def test_dump_prints_the_largest_sensitivities(cli):
    flags = ("--stage", "sensitivity", "--dim", "B=2", "--entry")
    rows = cli("dump", "p.psk", *flags, "Net.loss", "--sites", 2).out.splitlines()[1:]
    assert len(rows) == 2 and float(rows[0].split()[1]) >= float(rows[1].split()[1]) > 0
    refused = cli("dump", "p.psk", *flags, "Net.apply")
    assert refused.code == 2 and "not a scalar" in refused.err


def test_scales_follow_their_schemes(cli):
    found = envelope(cli, *FILES)
    found["sites"] = {"f/%1": 2.54, "f/%2": 2.54, "f/%3": 4.1, "f/%4": 127 / 8}
    schemes = zip(
        found["sites"], ("absmax", "pow2", "minmax", "pow2"), ("i8", "i8", "u8/sat", "i8")
    )
    scaled = {site: {"int": codes, "scheme": scheme} for site, scheme, codes in schemes}
    scaled["f/%2"]["tie"] = "away"
    flags = ("--realize", "@" + saved("r.json", SEQUENTIAL | {"scaled": scaled}), "--out", "s.json")
    lacking = cli("scales", "--precision", saved("e.json", found), *flags)
    assert lacking.code == 1 and "E7006" in lacking.err and "--range" in lacking.err
    found["range"] = {"f/%3": [-1, 4.1]}
    assert cli("scales", "--precision", saved("e.json", found), *flags).code == 0
    assert loaded("s.json")["scaled"] == {
        "f/%1": f"affine(i8,scale={float(np.float32(0.02))},zero=0)",
        "f/%2": "affine(i8,scale=0.03125,zero=0,tie=away)",
        "f/%3": f"affine(u8/sat,scale={5.1 / 255},zero=50)",
        "f/%4": "affine(i8,scale=0.125,zero=0)",
    }


def test_quantize_splits_the_gap(cli):
    scales = (abs(W).max(1, keepdims=True) / 7).astype("f4")
    rounded = np.rint(W / scales).astype("f4") * scales
    exact, coded = (np.tanh(np.tanh(X @ w[0]) @ w[1]) for w in (W, rounded))
    record = SEQUENTIAL | {"quant": {"layers.w": {"bits": 4, "over": -2}}}
    found = numbers(cli("quantize", "p.psk", *FILES, "--realize", "@" + saved("r.json", record)))
    assert found["representation"] == pytest.approx(abs(coded - exact).max(), rel=1e-3)
    assert 0 < found["arithmetic"] < 1e-6
    assert found["total"] == pytest.approx(found["representation"], rel=1e-3)
    assert "layers.w   [2, 4, 4]" in cli("quantize", "p.psk", *FILES, "--list").out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("calibrate p.psk --entry ratio", "--precision"),
        ("calibrate p.psk --precision --warmup 3", "--warmup goes with --step"),
        ("calibrate p.psk --precision", "--entry is required"),
        ("calibrate p.psk --precision --entry ratio --samples 2", "--data"),
        ("calibrate p.psk --precision --entry ratio --formats i8", "i8 is no float"),
        ("calibrate p.psk --precision --entry ratio -o none/e.json", "there is no folder none"),
        ("check p.psk --precision e.json --model best", "best"),
        ("check p.psk --measure", "--measure goes with --precision"),
        ("scales --precision e.json --realize f32 --out s.json", "no `scaled` map"),
        ("quantize p.psk --entry ratio --dim B=1", "no parameter tree"),
    ],
)
def test_misuse_is_refused(cli, command, message):
    envelope(cli, *FILES)
    done = cli(*command.split())
    assert done.code == 2 and message in done.err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version is 2"),
        ({"sites": None}, "`sites` is missing"),
        ({"sites": {DOT: "3"}}, f'in `sites: {DOT}`: expected a number, not "3"'),
        ({"sites": {DOT: -1}}, "cannot be -1"),
        ({"sites": {DOT: math.nan}}, "finite"),
        ({"sites": {DOT: 1}}, f"no site `{TANH}`"),
        ({"dims": {"B": 2}}, "in `dims`"),
        ({"step": {"warmup": 10, "total": 20}}, "which `solve --step` reads"),
    ],
)
def test_a_faulty_envelope_is_refused(cli, change, message):
    done = cli("check", "p.psk", "--precision", saved("e.json", envelope(cli, *FILES) | change))
    assert done.code == 2 and message in done.err


def test_the_bound_counts_a_narrow_cache(cli):
    envelope(cli, "--entry", "met", "--data", "x.npz")
    cached = "@" + saved("r.json", SEQUENTIAL | {"cache": "bf16"})
    found = checked(cli, cached, "--measure")
    assert checked(cli, "f32")["bound (cond)"] < found["gap"] <= found["bound (cond)"]
