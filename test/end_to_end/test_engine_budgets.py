"""A budget on the engine: the certificate speaks of the bits in the folder."""

import json
from dataclasses import replace

import numpy as np
import pytest
from engine_models import LLAMA, VOCAB, Decoder, simulated
from safetensors.numpy import save_file

from presk.engine.folder import open_folder
from presk.engine.tables import Table, Tensor, decode

BUDGET = 0.004
MLP = """
dim B
dim T <= 8
module M {
  param e : ℝ[vocab: 45, d: 32]  init = zeros
  param w : ℝ[32, 32]  init = zeros
  param head : ℝ[32, vocab: 45]  init = zeros
  fn apply(ids : idx[45][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 45] =
    (embed(e, ids) · w * real(4)) · head
}
fn forward(θ : params M, ids : idx[45][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 45] =
  M.apply(θ, ids)
"""
BLOCK = """
fn next(θ : params M, ids : idx[45][batch: B, seq: T]) -> idx[45][batch: B] =
  argmax(M.apply(θ, ids)[seq: -1])
inference serve {
  model = M
}
"""


def divergence(exact, realized):
    p, q = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (exact, realized.astype(float)))
    return (np.exp(p) * (p - q)).sum(-1).mean()


@pytest.fixture(
    params=["mlp", *(pytest.param(n, marks=pytest.mark.slow) for n in ("block", "llama"))]
)
def decoder(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lm.psk").write_text(MLP + BLOCK * (request.param == "block"), "utf-8")
    llama = replace(LLAMA, consts=LLAMA.consts | {"LAYERS": 1, "CONTEXT": 8})
    return llama if request.param == "llama" else Decoder(tmp_path / "lm.psk")


def test_the_folder_keeps_its_certificate(cli, decoder, tmp_path):
    save_file(weights := decoder.weights(), "w.safetensors")
    np.save("ids.npy", np.random.default_rng(0).integers(VOCAB, size=(64, 8)))
    program = [*decoder.flags, "--weights=w.safetensors"]
    budget = f"--budget-kl={BUDGET}", "--calibration=ids.npy", "--threads=1"
    exported = cli("export", *program, *budget, "--target=engine", "--build=card", "-o", "out")
    assert exported.code == 0, exported.err
    certificate = json.loads((tmp_path / "out/certificate.json").read_text())
    assert certificate["chip"] == "engine:soft:two_words" and certificate["upper95"] <= BUDGET
    folder = open_folder("out")
    assert {tensor.format for tensor in decode(Tensor, folder.tables[Table.TENSORS])} <= {1, 2}

    # On new tokens, `verify` finds in the emulation what the simulator loses against ℝ.
    ids = np.random.default_rng(1).integers(VOCAB, size=(2, 8))
    np.save("new.npy", ids)
    lost = np.mean([divergence(decoder.exact(weights, row), simulated(folder, row)) for row in ids])
    assert cli("solve", *program, *budget, "--chip=engine", "-o", "R.json").code == 0
    flags = "--realize=@R.json", "--chip=engine", "--data=new.npy", "--json", "--threads=1"
    measured = json.loads(cli("verify", *program, *flags).out)["measured"]
    assert measured == pytest.approx(lost, rel=1e-3) and lost < 2 * BUDGET

    hard = replace(folder.build, fp="hard")
    (tmp_path / "B.toml").write_text(hard.to_toml())
    flags = "--realize=@R.json", "--target=engine", "--build=B.toml"
    assert "for other bits" in cli("export", *program, *flags, "-o", "out").err
    assert json.loads((tmp_path / "out/certificate.json").read_text()) is None
