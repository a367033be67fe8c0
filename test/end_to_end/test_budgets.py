"""Budgets on small random models. Errors are measured again here, with NumPy."""

import json
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hub_models import (
    VOCAB,
    add_byte_tokenizer,
    python,
    random_model,
    some_ids,
)
from safetensors.numpy import load_file, save_file

import presk
from presk.io.realizations import read_realization
from presk.models import resolve
from presk.serve.source import Settings
from presk.tune.budget import Budget
from presk.tune.calibration import name_of_results
from presk.tune.judge import Judge
from presk.tune.solver import Solver
from presk.tune.solving import solve
from presk.tune.subjects import subject_of

CONTEXT, KL = 24, 0.004
TEMPLATE = "<user>{{ messages[0].content }}<end><bot>"
PROSE = (Path(__file__).parents[2] / "LICENSE").read_text("utf-8")[:6000]


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setenv("PRESK_VERIFY", "0")
    monkeypatch.setenv("PRESK_THREADS", "1")
    monkeypatch.setattr("presk.tune.calibration.MOST_SAMPLES", 64)
    monkeypatch.setattr("presk.tune.solving._LARGE", 8000)


# A whole family takes seconds to compile for each candidate, so these use two weights.
LM = """
dim B
dim T <= 24
module LM {
  param embedding : ℝ[vocab: 259, model: 32]
  param position : ℝ[seq: 24, model: 32]
  fn apply(ids : idx[259][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 259] =
    let x = embed(embedding, ids) + position[seq: 0..T]
    let p = softmax(axis seq2, ein[batch, seq, seq2](x * x) / real(8), where = causal_mask(seq: T))
    ein[batch, seq, vocab]((x + ein[batch, seq, model](p * x)) * embedding)
}
fn forward(θ : params LM, ids : idx[259][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 259] =
  LM.apply(θ, ids)
"""
ENCODER = """
dim B
dim T
module E {
  param embedding : ℝ[vocab: 259, model: 32]
  param position : ℝ[out: 150, model: 32]
  fn apply(ids : idx[259][batch: B, seq: T]) -> ℝ[batch: B, seq: T, out: 150] =
    ein[batch, seq, out](embed(embedding, ids) * position)
}
fn forward(θ : params E, ids : idx[259][batch: B, seq: T], mask : bool[batch: B, seq: T])
    -> ℝ[batch: B, seq: T, out: 150] = E.apply(θ, ids)
"""


class Tiny:
    """Unpacks to its arguments on the command line."""

    def __init__(self, folder, family, source, **fields):
        self.folder, self.path = random_model(folder / family, family, **fields), folder / "m.psk"
        add_byte_tokenizer(self.folder, chat_template=TEMPLATE)
        self.path.write_text(source, "utf-8")

    def __iter__(self):
        return iter((self.path, "--weights", self.folder))

    def load(self, **keywords):
        return presk.load(self.path, weights=self.folder, **keywords)

    def subject(self):
        return subject_of(resolve(str(self.path), str(self.folder)), Settings())

    def exact(self, ids):
        tensors = load_file(self.folder / "model.safetensors")
        table, places = (np.float64(tensors[f"transformer.{n}.weight"]) for n in ("wte", "wpe"))
        x = table[ids] + places[: ids.shape[1]]
        p = np.tril(np.exp(x @ x.mT / 8))
        return (x + p @ x / p.sum(-1, keepdims=True)) @ table.T


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": CONTEXT}
    return Tiny(tmp_path_factory.mktemp("lm"), "gpt2", LM, eos_token_id=256, **sizes)


@pytest.fixture
def solved(cli, model, tmp_path):
    outcome = cli("solve", *model, "--budget-kl", KL, "--out", tmp_path / "R.json")
    assert outcome.code == 0, outcome.err
    return tmp_path / "R.json"


def divergence(exact, realized):
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in np.float64([exact, realized]))
    return (np.exp(p) * (p - q)).sum(-1)


def test_a_solve_spends_the_budget_and_keeps_it(model, solved):
    record = json.loads(solved.read_text("utf-8"))
    certificate = record["certificate"]
    assert KL / 4 < certificate["measured"] < certificate["upper95"] <= KL
    assert (certificate["metric"], certificate["budget"]) == ("kl", KL)
    assert (certificate["samples"], certificate["context"]) == (32, CONTEXT)
    assert certificate["data"]["what"] == "its own samples and chat turns"
    assert certificate["measured"] < certificate["p99"] < certificate["worst"]
    assert 0 < certificate["top1_changed"] < 0.3
    assert certificate["weight_bytes"] < (VOCAB + 2 * CONTEXT) * 32 * 1.1
    assert (solved.parent / record["codes"]["file"]).is_file()

    ids = some_ids(16, CONTEXT)
    loaded = model.load(budget_kl=KL)
    assert loaded.certificate == certificate
    logits = loaded(ids)
    assert KL / 4 < divergence(model.exact(ids), logits).mean() < 2 * KL
    assert np.array_equal(model.load(realize=solved, threads=2)(ids), logits)
    # What was measured is what is served, in a prefill and in decoding.
    context = loaded.sequence()
    assert np.array_equal(context.feed(ids[0, :-1]), logits[0, -2])
    assert np.array_equal(context.feed(ids[0, -1:]), logits[0, -1])


@pytest.mark.slow
def test_opt_comes_after_the_rewrites_of_a_solve(model):
    loaded, ids = model.load(budget_kl=KL, opt=True), some_ids(16, CONTEXT)
    assert loaded.certificate["weight_bytes"] < (VOCAB + 2 * CONTEXT) * 32 * 1.1
    assert KL / 4 < divergence(model.exact(ids), loaded(ids)).mean() < 2 * KL


def test_a_second_start_reads_the_cache(cli, model, solved):
    arguments = ["serve", *model, "--chat", "--prompt", "Hi", "--tokens", 4, "--budget-kl", KL]
    first = cli(*arguments, "--json")
    assert first.code == 0 and "solving" not in first.err and "95% limit" in first.err
    assert json.loads(first.out)["certificate"] == json.loads(solved.read_text())["certificate"]
    code = (
        "import sys; from presk.cli.main import presk, run; run(presk, 'presk', sys.argv[1:]);"
        " print('xdsl' in sys.modules)"
    )
    assert python(code, *arguments).endswith("False\n")


def test_an_interrupted_solve_leaves_nothing_and_threads_change_nothing(cli, monkeypatch, tmp_path):
    def solve(threads):
        monkeypatch.setenv("PRESK_CACHE", str(tmp_path / f"cache{threads}"))
        flags = "--dim", "B=3", "--budget", 0.2, "--threads", threads
        return cli("solve", *net(tmp_path, 64), *flags, "--out", tmp_path / "R.json")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Solver, "_strain", interrupt)
        assert solve(1).code == 130
    assert not [*tmp_path.rglob("*.solved"), *tmp_path.rglob(".*.tmp"), *tmp_path.glob("R.*")]
    assert solve(1).code == 0 and "codes" in (first := (tmp_path / "R.json").read_text("utf-8"))
    assert "solving" in solve(2).err and (tmp_path / "R.json").read_text("utf-8") == first
    max((tmp_path / "cache2").glob("*.solved"), key=lambda path: path.stat().st_size).unlink()
    assert "solving" in solve(2).err


def test_verify_measures_again_on_other_data(cli, model, solved, tmp_path):
    ids = some_ids(9, CONTEXT)
    np.save(tmp_path / "ids.npy", ids)
    arguments = "verify", *model, "--realize", f"@{solved}", "--data", tmp_path / "ids.npy"
    passed = cli(*arguments, "--budget-kl", 1, "--json")
    report, logits = json.loads(passed.out), model.load(realize=solved)(ids)
    exact = model.exact(ids)
    assert passed.code == 0 and report["samples"] == 9
    assert report["measured"] == pytest.approx(divergence(exact, logits).mean(), rel=1e-3)
    assert report["worst"] == pytest.approx(divergence(exact, logits).max(), rel=1e-3)
    assert report["top1_changed"] == (exact.argmax(-1) != logits.argmax(-1)).mean()
    failed = cli(*arguments, "--budget-kl", KL / 100)
    assert failed.code == 1 and "over the budget" in failed.err
    assert f"budget {KL})" in cli(*arguments).out


def test_sites_name_the_parameters_and_lines_that_lose_the_most(cli, tmp_path):
    program = net(tmp_path, 64)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(3, 64)))
    cli("solve", *program, "--dim", "B=3", "--budget", 0.2, "--out", tmp_path / "R.json")
    record = json.loads((tmp_path / "R.json").read_text("utf-8"))
    (tmp_path / "R.json").write_text(json.dumps(record | {"functions": {"Net.apply": "f16"}}))
    files = "--realize", f"@{tmp_path / 'R.json'}", "--data", tmp_path / "x.npy"
    report = json.loads(cli("verify", *program, *files, "--sites", "--json").out)
    weights, values = report["sites"]
    assert (weights["what"], values["what"]) == ("w", "values in Net.apply")
    assert weights["place"].endswith("net.psk:5") and report["upper95"] is None
    assert weights["measured"] == pytest.approx(report["measured"], rel=0.1)
    assert 0 < values["measured"] < 0.002


@pytest.mark.slow
def test_a_models_explanation_spends_its_budget_in_lines(cli, model, tmp_path):
    flags = "--dim", "B=8", "--dim", f"T={CONTEXT}", "--format", "json", "-o", tmp_path
    outcome = cli("explain", *model, "--budget-kl", KL, *flags)
    assert outcome.code == 0, outcome.err
    record = json.loads((tmp_path / "explain.json").read_text("utf-8"))
    precision, errors = record["precision"], [row["own_error"] for row in record["lines"]]
    assert precision["sampled"]["data"] == f"{8 * CONTEXT} tokens of its own text"
    assert precision["measured"] / 2 < sum(errors) < 2 * precision["measured"]


def test_the_frontier_falls_in_size_as_the_error_rises(cli, tmp_path):
    flags = "--dim", "B=3", "--budget", 0.05, "--frontier", tmp_path / "F.svg"
    assert cli("solve", *net(tmp_path, 10), *flags).code == 0
    points = ElementTree.parse(tmp_path / "F.svg").findall(".//{*}g")[1].findall("{*}circle")
    names = [point[0].text.partition(":")[0] for point in points]
    assert names[:2] == ["f32", "f16 weights"] and "int8 weights" in names
    assert float(points[0].get("cy")) < float(points[-1].get("cy"))


def test_passing_the_certified_context_warns(cli, model, solved):
    record = json.loads(solved.read_text("utf-8"))
    record["certificate"]["context"] = 5
    solved.write_text(json.dumps(record))
    arguments = (
        "serve",
        *model,
        "--ids",
        "1 2 3",
        "--no-stop",
        "--realize",
        f"@{solved}",
        "--tokens",
    )
    assert "warning" not in cli(*arguments, 3).err
    assert "warning: the budget was measured on up to 5 tokens" in cli(*arguments, 4).err
    with pytest.warns(UserWarning, match="up to 5 tokens") as caught:
        model.load(realize=solved).generate([1, 2, 3], tokens=9, stop=False)
    assert len(caught) == 1


def test_own_samples_follow_the_model_and_hold_chat_turns(model):
    data = (subject := model.subject()).own_data(0, lambda _: None)
    ids = np.concatenate([sample.values["ids"] for sample in data.steering + data.held_out])
    assert len(np.unique(ids, axis=0)) == len(ids)
    (kept,) = subject.memo.get(name_of_results("f32", data.held_out[-1]))
    assert np.array_equal(kept, model.load()(ids[-1:]))
    assert all(row[0] == 257 and 258 in row for row in ids[::2])
    logits = model.exact(ids[1::2, :-1])
    surprise = np.logaddexp.reduce(logits, -1, keepdims=True) - logits
    drawn = np.take_along_axis(surprise, ids[1::2, 1:, None], -1).mean()
    assert drawn == pytest.approx((np.exp(-surprise) * surprise).sum(-1).mean(), rel=0.05)


def test_the_certificate_is_honest_over_twenty_seeds(model, solved):
    subject, limits = model.subject(), (("kl", KL),)
    realize, over = read_realization(f"@{solved}"), 0
    sets = [subject.own_data(seed, lambda _: None).held_out for seed in range(1, 22)]
    judge = Judge(subject, limits, sets[0])
    losses = [judge.measure(realize, each, lambda _: None).losses for each in sets]
    for certified, fresh in pairwise(losses):
        over += fresh.measured("kl") > certified.upper95("kl")
    assert over <= 2


def _saved(name, contents):
    def save(folder):
        path = folder / name
        np.save(path, contents) if name.endswith(".npy") else path.write_bytes(contents)
        return path

    return save


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: folder / "none.txt", "cannot read"),
        (lambda folder: folder, "not a regular file"),
        (_saved("c.txt", b""), "is empty"),
        (_saved("c.txt", b" \r\n\n"), "is empty"),
        (_saved("c.txt", b"Hello."), "too short to calibrate on: it has 6 tokens"),
        (_saved("c.txt", b"ab" * 4000), "it has 1 different sample,"),
        (_saved("c.png", b"\x89PNG\xff\xfe"), "give UTF-8 text"),
        (_saved("c.bin", b"a\0b"), "is no text"),
        (_saved("c.npy", np.ones((40, 40))), "must hold token ids"),
        (_saved("c.npy", np.zeros((0, 40), int)), "is empty"),
        (_saved("c.npy", np.full((40, 40), VOCAB)), f"holds the token {VOCAB}"),
        (_saved("c.npy", some_ids(3, 40)), "too short"),
    ],
)
def test_bad_calibration_data_is_refused(cli, model, tmp_path, make, message):
    outcome = cli("solve", *model, "--budget-kl", 1, "--calibration", make(tmp_path))
    assert outcome.code == 2 and message in outcome.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give a budget"),
        (["--budget-kl", "0"], "above 0"),
        (["--budget", "nan"], "above 0"),
        (["--budget-top1", "5"], "a share of positions"),
        (["--budget", "1", "--budget-kl", "1"], "give one budget"),
        (["--minimize", "bytes"], "--minimize needs a budget"),
        (["--budget", "1", "--out", "nowhere/R.json"], "no folder nowhere"),
    ],
)
def test_bad_flags_are_refused(cli, model, flags, message):
    outcome = cli("solve", *model, *flags)
    assert outcome.code == 2 and message in outcome.err


def test_an_encoder_is_calibrated_on_lines_of_text(tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    bert = Tiny(tmp_path, "bert", ENCODER, num_hidden_layers=1, **sizes)
    (tmp_path / "texts.txt").write_text(PROSE, "utf-8")
    with pytest.raises(presk.PreskError, match="give --calibration"):
        bert.load(budget=0.1)
    with pytest.raises(presk.PreskError, match="is an encoder"):
        bert.load(budget_kl=0.1)
    encoder = bert.load(budget=0.1, calibration=tmp_path / "texts.txt", minimize="bytes")
    assert encoder.certificate["data"]["what"] == "texts.txt"
    assert encoder.certificate["weight_bytes"] < (VOCAB + 150) * 32 * 1.4
    ids = some_ids(4, 30)
    exact = bert.load()(ids)
    assert 0.003 < np.abs(encoder(ids) - exact).max() / np.abs(exact).max() < 0.1


NET = """
dim B
module Net {
  param w : ℝ[WIDTH, 7]  init = xavier_uniform
  fn apply(x : ℝ[batch: B, WIDTH]) -> ℝ[batch: B, 7] = tanh(x · w)
}
fn net(θ : params Net, x : ℝ[batch: B, WIDTH]) -> ℝ[batch: B, 7] = Net.apply(θ, x)
"""


def net(folder, width):
    (folder / "net.psk").write_text(NET.replace("WIDTH", str(width)), "utf-8")
    return folder / "net.psk", "--entry", "net"


@pytest.mark.parametrize(
    ("width", "flag", "budget", "least"),
    [(10, "--budget", 0.05, 5e-4), (10, "--budget-abs", 5e-3, 1e-5), (64, "--budget", 0.2, 5e-3)],
)
def test_a_function_runs_within_its_budget(cli, tmp_path, width, flag, budget, least):
    arguments = "run", *net(tmp_path, width), "--dim", "B=3", "--seed", 4, "--out"
    assert cli(*arguments, tmp_path / "exact.npy").code == 0
    outcome = cli(*arguments, tmp_path / "y.npy", flag, budget)
    assert outcome.code == 0 and "seeded inputs" in outcome.err
    assert (
        least < np.abs(np.load(tmp_path / "y.npy") - np.load(tmp_path / "exact.npy")).max() < budget
    )


def test_a_weight_that_overflows_f16_is_not_stored_in_it(cli, tmp_path):
    random = np.random.default_rng(0)
    save_file({"w": random.normal(size=(10, 7)) * 1e6}, tmp_path / "w.safetensors")
    np.save(tmp_path / "x.npy", random.normal(size=(64, 10)) * 1e-7)
    files = "--weights", tmp_path / "w.safetensors", "--calibration", tmp_path / "x.npy"
    outcome = cli("solve", *net(tmp_path, 10), *files, "--budget", 1e-4, "--json")
    certificate = json.loads(outcome.out)
    assert (certificate["weight_bytes"] >= 280, certificate["reference"]) == (True, "f64")
    assert 0 < certificate["measured"] < 1e-6 and certificate["samples"] == 32


def test_a_budget_that_nothing_meets_exits_3(cli, tmp_path):
    out = tmp_path / "R.json"
    outcome = cli("solve", *net(tmp_path, 10), "--dim", "B=3", "--budget", 1e-12, "--out", out)
    assert outcome.code == 3 and not out.exists()
    assert "the least error reached is relative error" in outcome.err and "with f32" in outcome.err


SERVED = """
const V = 11
dim B
dim T <= 6
module Model {
  param table : ℝ[V, c: 4]
  param head : ℝ[4, vocab: V]
  fn apply(ids : idx[V][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: V] =
    embed(table, ids) · head
}
fn draw(θ : params Model, k : key, ids : idx[V][batch: B, seq: T]) -> idx[V][batch: B] uses Rand =
  sample(k, Model.apply(θ, ids)[seq: -1])
inference serve {
  model = Model
  weights = "w.safetensors"
  precision = budget(kl = 0.01, abs_error = 0.5) | quantize(f16, calibration = "ids.npy")
}
"""


def test_the_precision_clause_acts_and_a_flag_overrides_it(cli, tmp_path):
    random = np.random.default_rng(0)
    weights = {"table": random.normal(size=(11, 4)), "head": random.normal(size=(4, 11))}
    save_file(weights, tmp_path / "w.safetensors")
    (tmp_path / "lm.psk").write_text(SERVED, "utf-8")

    def serve(*flags):
        outcome = cli(
            "serve", tmp_path / "lm.psk", "--prompt", "1", "--tokens", 3, "--json", *flags
        )
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out).get("certificate"), outcome.err

    certificate, notes = serve()
    assert certificate is None and "no calibration data" in notes and "running in f32" in notes
    np.save(tmp_path / "ids.npy", some_ids(64, 6, vocab=11))
    certificate, _ = serve()
    halves = {name: np.float64(np.float16(array)) for name, array in weights.items()}
    gap = np.abs(halves["table"] @ halves["head"] - weights["table"] @ weights["head"]).max()
    assert certificate["metric"] == "abs_error" and certificate["others"][0]["metric"] == "kl"
    assert certificate["measured"] == pytest.approx(gap, rel=0.01)
    assert serve("--realize", "f32") == (None, "")
    certificate, _ = serve("--budget-top1", 0.5)
    assert (certificate["metric"], certificate["data"]["what"]) == ("top1", "its own samples")


WINDOWED = """
dim B
dim T
module Model {
  param table : ℝ[vocab: 96, c: 32]
  param position : ℝ[seq: T, c: 32]
  fn apply(ids : idx[96][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 96] =
    ein[batch, seq, vocab](tanh(embed(table, ids) + position) * table)
}
fn draw(θ : params Model, k : key, ids : idx[96][batch: B, seq: T], heat : f64 = 1.0)
    -> idx[96][batch: B] uses Rand =
  sample(k, Model.apply(θ, ids)[seq: -1] / real(heat))
inference serve {
  model = Model
  weights = "w.safetensors"
  precision = budget(kl = 0.01) | quantize(int8, calibration = "ids.npy")
}
"""


def test_a_served_program_gets_integer_products(cli, tmp_path):
    random = np.random.default_rng(0)
    weights = {"table": random.normal(size=(96, 32)) / 3, "position": random.normal(size=(4, 32))}
    save_file(weights, tmp_path / "w.safetensors")
    np.save(tmp_path / "ids.npy", some_ids(64, 4, vocab=96))
    (path := tmp_path / "lm.psk").write_text(WINDOWED, "utf-8")
    assert cli("solve", path, "--out", tmp_path / "R.json").code == 0
    record = json.loads((tmp_path / "R.json").read_text("utf-8"))
    ((name, how),) = record["quant"].items()
    assert name.endswith("table") and (how["bits"], how["group"]) == (8, 32)
    assert 0 < record["certificate"]["measured"] < 1e-3
    arguments = "serve", path, "--prompt", "1 2", "--tokens", 2, "--temperature", 0
    assert cli(*arguments).out == cli(*arguments, "--realize", "f32").out != ""


def test_a_compiled_function_takes_a_budget(tmp_path):
    random = np.random.default_rng(0)
    w, x = random.normal(size=(10, 7)) / 3, random.uniform(-1, 1, (3, 10))
    save_file({"w": w}, tmp_path / "w.safetensors")
    options = {"entry": "net", "dims": {"B": 3}, "budget_abs": 0.005}
    with pytest.raises(presk.PreskError, match="give their file as weights="):
        presk.compile(net(tmp_path, 10)[0], **options)
    function = presk.compile(tmp_path / "net.psk", weights=tmp_path / "w.safetensors", **options)
    assert 1e-5 < np.abs(function({"w": w}, x) - np.tanh(x @ w)).max() < 0.005
    assert function.certificate["upper95"] <= 0.005


@pytest.mark.pitfall
def test_a_loose_budget_holds_no_large_value_in_f16(cli, tmp_path):
    source = (
        "dim B\nfn rms(x : ℝ[batch: B, c: 2]) -> ℝ[batch: B, c: 2] = x / sqrt(mean(axis c, x^2))"
    )
    (tmp_path / "rms.psk").write_text(source, "utf-8")
    np.save(tmp_path / "c.npy", np.random.default_rng(0).normal(size=(64, 2)))
    function = presk.compile(
        tmp_path / "rms.psk", "rms", budget=0.5, calibration=tmp_path / "c.npy"
    )
    assert function(np.array([[300.0, -300], [76800, -76800]])).tolist() == [[1, -1]] * 2


def test_fastest_means_on_the_machine_of_the_profile(model, solved, monkeypatch, tmp_path):
    def saving(pi):
        """The predicted time of a weight of 2 bits, over that of 5."""
        (path := tmp_path / "p.json").write_text(json.dumps({"pi": pi, "beta": 1e10, "lambda": 0}))
        with pytest.raises(ZeroDivisionError):
            model.load(budget_kl=KL, profile=path)
        cost = dict(zip(widths[-1].widths, (x.cost for x in widths[-1].choices(8)[0])))
        return cost[2] / cost[5]

    widths = []
    monkeypatch.setattr(Solver, "solve", lambda self: widths.append(self._widths) or 1 / 0)
    # Fewer bits save time only where memory is slower than arithmetic.
    assert saving(1e13) < 0.5 and saving(1e9) > 0.99


def test_another_budget_neither_samples_nor_collects_again(model, solved, monkeypatch):
    monkeypatch.delattr("presk.tune.plan.collect")
    monkeypatch.delattr("presk.tune.language._written")
    monkeypatch.setattr(Solver, "solve", lambda self: {"widths": self._widths.widths})
    assert solve(model.subject(), Budget((("kl", 0.77),)), lambda _: None).record["widths"]


@pytest.mark.slow
def test_a_solve_from_kept_calibration_gives_the_same_result(model, monkeypatch, tmp_path):
    alone = model.load(budget_kl=KL).certificate
    monkeypatch.setenv("PRESK_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr(Solver, "solve", lambda self: self._widths and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model.load(budget_kl=2 * KL)
    monkeypatch.delattr("presk.tune.plan.collect")
    monkeypatch.delattr("presk.tune.language._written")
    assert model.load(budget_kl=KL).certificate == alone


@pytest.mark.slow
def test_fresh_data_is_over_the_budget_after_at_most_two_of_twenty_solves(model):
    errors = []
    for seed in range(20):
        subject = model.subject()
        realize = solve(subject, Budget((("kl", KL),), seed=seed), lambda _: None).realize
        fresh = subject.own_data(100 + seed, lambda _: None).held_out
        ids = np.concatenate([sample.values["ids"] for sample in fresh])
        realized = model.load(realize=json.loads(realize))(ids)
        errors.append(divergence(model.exact(ids), realized).mean() / KL)
    print(np.round(sorted(errors), 2))
    assert sum(error > 1 for error in errors) <= 2 and np.median(errors) > 0.4


def test_a_budget_and_a_realization_exclude_each_other(model):
    with pytest.raises(presk.PreskError, match="give it or realize="):
        model.load(budget_kl=1, realize="bf16")
    assert model.load().certificate is None
