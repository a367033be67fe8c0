"""The exported train.py, serve.py and pskd.py, against `presk train` and `presk serve`."""

import json

import numpy as np
import pytest
import torch
from hub_models import oracle, oracle_greedy, random_model
from torch_exports import importing, run_conformance

from presk.io.pskd.samples import write_samples
from presk.io.pskd.types import Leaf
from presk.numerics.formats import BF16, F32, F64

PROGRAM = """
const V = 7
dim B
dim T <= 8
module Layer {
  param w : ℝ[4, 4]  init = xavier_uniform
  fn apply(x : ℝ[..., 4]) -> ℝ[..., 4] = x + tanh(x · w)
}
module LM {
  param table : ℝ[V, 4]  init = normal(std = 1.0)
  param place : ℝ[seq: T, 4]  init = normal(std = 1.0)
  param idle : ℝ[2]  init = ones
  use layers : stack{2}(Layer)
  param to : ℝ[4, V]  init = xavier_uniform
  fn apply(ids : idx[V][batch: B, seq: T]) -> ℝ[batch: B, seq: T, V] =
    layers.apply(cumsum(axis seq, embed(table, ids) * place)) · to
}
fn loss(θ : params LM, k : key, batch : (idx[V][batch: B, seq: T], ℝ[seq: T, batch: B]),
        scale : f64 = 0.5) -> ℝ uses Rand =
  let (ids, weights) = batch
  let losses = cross_entropy(dropout(0.25, k, LM.apply(θ, ids)), ids)
  mean(losses * ein[batch, seq](weights)) * real(scale)
fn choose(θ : params LM, k : key, ids : idx[V][batch: B, seq: T], temperature : f64 = 1.0)
    -> idx[V][batch: B] uses Rand =
  sample(k, LM.apply(θ, ids)[seq: -1] / real(temperature))
optimizer adamw {
  lr = 0.05
  weight_decay = 0.1
  grad_clip = 0.5
  schedule = cosine(warmup = 2)
}
training run {
  model = LM
  objective = loss
  optimizer = adamw
  data = stream "data.psk.d" |> shuffle(seed = 3) |> batch(size = 2)
  checkpoint every 2 steps to "ckpt"
}
inference serve {
  model = LM
  weights = "ckpt/final"
}
"""


@pytest.fixture
def source(tmp_path):
    random = np.random.default_rng(0)
    batch = [random.integers(0, 7, (5, 4)), random.random((5, 4), np.float32)]
    leaves, text = [Leaf("idx", (4,), 7), Leaf("real", (4,))], "(idx[7][seq: 4], ℝ[seq: 4])"
    write_samples(tmp_path / "data.psk.d", text, leaves, 5, [batch], [F64, F32])
    (tmp_path / "lm.psk").write_text(PROGRAM, "utf-8")
    return tmp_path / "lm.psk"


@pytest.fixture
def export(cli, source):
    def run(*flags, program=source):
        done = cli("export", program, "--target", "pytorch", "-o", source.parent / "out", *flags)
        assert done.code == 0, done.err
        return source.parent / "out"

    return run


@pytest.fixture
def script(capsys):
    def run(folder, name, *flags):
        capsys.readouterr()
        with importing(folder) as load:
            load(name).main(list(map(str, flags)))
        return capsys.readouterr().out

    return run


def test_training_follows_the_reference_and_notices_another_decay(export):
    folder = export("--conformance-entry", "train:5")
    assert len(run_conformance(folder)) == 3
    record = folder / "conformance/native_f32.json"
    single = json.loads(kept := record.read_text("utf-8"))
    single["to"]["data"][0][0] = str(float(single["to"]["data"][0][0]) + 0.01)
    record.write_text(json.dumps(single))
    with pytest.raises(AssertionError, match="presk ends"):
        run_conformance(folder)
    record.write_text(kept, "utf-8")
    text = (folder / "train.py").read_text("utf-8")
    (folder / "train.py").write_text(text.replace("DECAY = 0.1", "DECAY = 0.101"), "utf-8")
    with pytest.raises(AssertionError, match="not close"):
        run_conformance(folder)


@pytest.mark.parametrize("entry", ["adamw.step --dim T=2", "adamw.lr"])
def test_the_optimizer_agrees_with_the_reference(export, entry):
    assert run_conformance(export("--conformance-entry", *entry.split()))


def test_train_py_ends_where_presk_train_does(export, script, source, cli):
    """With no shuffle and no dropout nothing is drawn, so the two runs can be compared whole."""
    source.write_text(PROGRAM.replace("|> shuffle(seed = 3)", "").replace("0.25", "0.0"), "utf-8")
    start, end = source.parent / "start.psk.d", source.parent / "ckpt/final.psk.d"
    assert cli("run", source, "--entry", "LM.init", "--dim", "T=4", "--out", start).code == 0
    done = cli("train", source, "--weights", start, "--steps", 5, "--realize", "f64")
    assert done.code == 0, done.err
    folder = export("--train", "--weights", start)
    lines = script(folder, "train", "--steps", 5, "--dtype", "float64").splitlines()
    assert [line.split("  loss")[0] for line in lines[1::3]] == [
        "step 2/5  epoch 1",
        "step 5/5  epoch 3",
    ]
    assert {p.name for p in (folder / "ckpt").iterdir()} == {"step-2.pt", "step-4.pt", "final.pt"}
    with importing(folder) as load:
        train = load("train")
        theirs = load("pskd").read_params(end, train.LAYOUT, train.Model(4).double())
    torch.testing.assert_close(torch.load(folder / "ckpt/final.pt"), theirs, rtol=1e-9, atol=1e-12)


def test_serve_py_makes_the_greedy_tokens_of_presk_serve(export, script, source, cli):
    (source.parent / "ckpt").mkdir()
    weights = source.parent / "ckpt/final.psk.d"
    assert cli("run", source, "--entry", "LM.init", "--dim", "T=5", "--out", weights).code == 0
    folder, flags = export("--serve"), ["--prompt", "1 6 2", "--tokens", 8]
    served = cli("serve", source, *flags, "--temperature", 0, "--backend", "interp").out
    assert len(set(served.split())) > 1
    assert script(folder, "serve", *flags, "--temperature", 0) == served
    drawn = [script(folder, "serve", *flags, "--seed", seed) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    weights.with_name("cut.psk.d").write_bytes(weights.read_bytes()[:-3])
    weights.with_name("cut.pt").write_bytes(b"PK")
    for faulty, words in {
        ("--prompt", ""): "empty",
        ("--prompt", "7"): "not below",
        (*flags, "--temperature", "nan"): "temperature",
        (*flags, "--dim", "Q=4"): "dimension Q",
        (*flags, "--dim", "T=4"): "32 bytes too long",
        (*flags, "--weights", weights.with_name("cut.psk.d")): "at no value of T",
        (*flags, "--weights", weights.with_name("cut.pt")): "no state dict",
        (*flags, "--weights", source): "no .psk.d file",
    }.items():
        with pytest.raises(SystemExit, match=words):
            script(folder, "serve", *faulty)


def test_serve_py_finds_what_train_py_saved(export, script):
    folder = export("--train", "--serve")
    script(folder, "train")
    assert len(script(folder, "serve", "--prompt", "1 2 3 4 5 6", "--tokens", 3).split()) == 3


def test_a_model_is_exported_with_its_weights(export, script, tmp_path):
    network = oracle(random_model(tmp_path / "model", "llama"))
    folder = export("--serve", program=tmp_path / "model")
    shown = script(folder, "serve", "--prompt", "5 9 2", "--tokens", 6, "--temperature", 0)
    assert list(map(int, shown.split())) == oracle_greedy(network, [5, 9, 2], 6)


def test_the_reader_takes_each_encoding_and_refuses_every_cut(export, tmp_path):
    leaves = [Leaf("real", (2,)), Leaf("idx", (1, 2), 70000), Leaf("mask", (2,), 2), Leaf("real")]
    batch = [np.array(x) for x in ([[1.5, -2]], [[[69999, 3]]], [[1, 0]], [0.1])]
    text, path = "( Real[a:2],(idx[70000][1, b: 2], bool[2]), ℝ)", tmp_path / "mixed.psk.d"
    write_samples(path, text, leaves, 1, [batch], [BF16, F64, F64, F64])
    with importing(export("--train")) as load:
        pskd, data = load("pskd"), path.read_bytes()
        ((x, (ids, mask), y),) = list(pskd.PskdDataset(path, torch.float64))
        assert [t.tolist() for t in (x, ids, mask, y)] == [
            [1.5, -2],
            [[69999, 3]],
            [True, False],
            0.1,
        ]
        for length in range(len(data)):
            path.write_bytes(data[:length])
            with pytest.raises(pskd.PskdError):
                pskd.PskdDataset(path)
        path.write_bytes(data.replace(b"70000", b"69999"))
        with pytest.raises(pskd.PskdError, match="not below 69999"):
            pskd.PskdDataset(path)[0]
