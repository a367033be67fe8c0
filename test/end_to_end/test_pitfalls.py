"""Faults that users meet in other tools. `pytest -m pitfall` runs these, and nine more kinds."""

import json
from pathlib import Path

import numpy as np
import pytest
from hub_models import random_model
from safetensors.numpy import load_file

import presk
from presk.driver.compilation import Compilation

pytestmark = pytest.mark.pitfall

F32 = {"default": "f32", "order": {"kind": "standard"}, "fma": True}
SOURCE = """
dim B
dim T <= 1000

fn dot(w : ℝ[k: 64, n: 1], x : ℝ[batch: B, k: 64]) = relu(x) · w
fn running_mean(x : ℝ[seq: T]) -> ℝ[seq: T] =
  cumsum(axis seq, x) / (real(positions(seq: T)) + real(1))

module LM {
  param embedding : ℝ[vocab: 64, model: 64]
  param head : ℝ[vocab: 64, model: 64]
  fn apply(ids : idx[64][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 64] =
    let x = embed(embedding, ids)
    let p = softmax(axis seq2, ein[batch, seq, seq2](x * x), where = causal_mask(seq: T))
    ein[batch, seq, vocab](ein[batch, seq, model](p * x) * head)
}
fn forward(θ : params LM, ids : idx[64][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 64] =
  LM.apply(θ, ids)
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.psk").write_text(SOURCE, "utf-8")


@pytest.mark.parametrize(
    ("chip", "backend"),
    [("portable", "native"), ("cpu", "native"), ("avx2", "kernel"), ("avx512-vnni", "kernel")],
)
def test_top_codes_do_not_saturate(chip, backend):
    """Only groups reach a CPU's products of bytes, and their activations are signed."""
    w, x = np.full((64, 1), 127.0), np.full((1, 64), 255.0)
    grouped = {**F32, "quant": {"w": {"bits": 8, "group": 64, "over": "k"}}}
    dot = presk.compile("p.psk", "dot", realize=grouped, chip=chip, backend=backend)
    assert dot(w, x).item() == pytest.approx(2_072_640, rel=0.01)
    unsigned = {
        **F32,
        "scaled": {"dot/%2": "affine(u8/sat,scale=1,zero=0)"},
        "quant": {"w": {"bits": 8, "over": 0}},
        **{key: {"dot/%3": "i32"} for key in ("product", "accum")},
    }
    dot = presk.compile("p.psk", "dot", realize=unsigned, chip=chip, backend="kernel")
    assert dot(w, x).item() == 2_072_640


def divergence(exact, found):
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (exact, np.float64(found)))
    return (np.exp(p) * (p - q)).sum(-1).mean()


def test_the_reported_error_is_that_of_prefill_and_of_decoding(cli):
    sizes = {"vocab_size": 64, "n_embd": 64, "n_head": 1, "n_layer": 1}
    stored = load_file(
        random_model(Path("m"), "gpt2", tie_word_embeddings=False, **sizes) / "model.safetensors"
    )
    embedding, head = stored["transformer.wte.weight"], stored["lm_head.weight"]
    np.save("ids.npy", ids := np.random.default_rng(0).integers(0, 64, (2, 257)))
    realize = {**F32, "cache": "f16", "quant": {"head": {"bits": 4, "group": 32, "over": "model"}}}
    Path("r.json").write_text(json.dumps(realize))
    flags = "--weights m --realize @r.json --data ids.npy --context 257 --budget-kl 1 --json"
    reported = json.loads(cli("verify", "p.psk", *flags.split()).out)

    x = np.float64(embedding)[ids]
    weights = np.tril(np.exp(x @ x.transpose(0, 2, 1)))
    exact = weights / weights.sum(-1, keepdims=True) @ x @ head.T
    model = presk.load("p.psk", weights="m", realize=realize)
    sequences = [(model.sequence(), row) for row in ids.tolist()]
    decoded = np.array([[each.feed([token]) for token in row] for each, row in sequences])
    assert decoded.tobytes() == model(ids).tobytes()
    assert 1e-4 < reported["measured"] == pytest.approx(divergence(exact, decoded), rel=1e-3)


def test_no_length_needs_a_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    running_mean = presk.compile("p.psk", "running_mean")
    monkeypatch.delattr(Compilation, "artifact")
    for n in (1, 2, 7, 64, 65, 1000):
        assert running_mean(np.arange(1.0, n + 1))[-1] == (n + 1) / 2
    with pytest.raises(presk.PreskError, match=r"E7001.*T <= 1000.*1001"):
        running_mean(np.ones(1001))
