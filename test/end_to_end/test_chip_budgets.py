"""What a plug-in's chip rounds counts against a budget."""

import json
from pathlib import Path

import numpy as np
import pytest
from training_runs import trained, write_data

CHIP = """
from presk.plugin import Activations, Contract, CpuShim, Universe

class Coarse(CpuShim):
    def activation(self, consumer, operand, graph):
        *_, summed = consumer.reduction.over.values()
        return Activations() if operand == 0 and summed.constant == 32 else None

    def numerics(self):
        return Contract("int8", Activations())

UNIVERSE = Universe(chips={"coarse": Coarse})
"""
PROGRAM = """
dim B
dim T <= 2
module M {
  param table : ℝ[5, 32]  init = normal(std = 1.0)
  param w : ℝ[32, 5]  init = normal(std = 0.2)
}
fn f(θ : params M, x : ℝ[batch: B, 32]) = x · θ.w
fn loss(θ : params M, x : ℝ[batch: B, 32]) -> ℝ = mean(f(θ, x)^2)
fn next(θ : params M, ids : idx[5][batch: B, seq: 2]) -> idx[5][batch: B] =
  argmax(tanh(embed(θ.table, ids)[seq: 1]) · θ.w)
optimizer adamw { eps = 1.0 }
training run {
  model = M
  objective = loss
  optimizer = adamw
  data = stream "x.psk.d" |> batch(B = 2)
}
inference serve { model = M }
"""
ENTRY = "p.psk", "--entry", "f", "--dim", "B=1", "--load", "chip.py"
COARSE = "--chip", "coarse"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRESK_THREADS", "1")
    monkeypatch.delenv("PRESK_VERIFY")
    Path("chip.py").write_text(CHIP)
    Path("p.psk").write_text(PROGRAM, "utf-8")
    random = np.random.default_rng(0)
    write_data("x.psk.d", random.normal(size=(2, 32)), text="ℝ[32]")
    np.savez("w.npz", table=random.normal(size=(5, 32)), w=random.normal(size=(32, 5)))
    np.save("ids.npy", random.integers(0, 5, (4, 2)))


def test_verify_finds_the_error_that_runs_show(cli):
    np.save("x.npy", np.random.default_rng(1).normal(size=(1, 32)))
    flags = *ENTRY, "--data", "x.npy", "--json"
    exact, rounded = (
        np.array(json.loads(cli("run", *flags, *more).out)["result"]["data"], float)
        for more in ((), ("--backend", "native", "--realize", "f32", *COARSE))
    )
    done = cli("verify", *flags, "--realize", "f32", "--budget-abs", 1e-4, *COARSE)
    assert done.code == 1
    assert json.loads(done.out)["measured"] == pytest.approx(abs(rounded - exact).max(), rel=1e-3)


def test_a_certificate_of_the_cpu_is_not_taken_for_the_chips(cli):
    assert cli("solve", *ENTRY, "--budget", 1e-5).code == 0
    assert cli("solve", *ENTRY, "--budget", 1e-5, *COARSE).code == 3


@pytest.mark.slow
def test_a_served_program_is_measured_against_the_cpu(cli):
    flags = "--weights w.npz --load chip.py --data ids.npy --realize f32 --budget 1e-5"
    assert [cli("verify", "p.psk", *flags.split(), *more).code for more in ((), COARSE)] == [0, 1]


@pytest.mark.slow
def test_an_update_is_measured_against_the_cpu(cli):
    flags = "--load", "chip.py", "--budget", 1e-3, "--lr", 0.5
    assert trained(cli, *flags, program="p.psk")["certificate"]["realization"] == "f32"
    assert cli("train", "p.psk", *flags, *COARSE).code == 3


def test_a_run_resumes_only_on_the_chip_that_rounds_as_its_own_did(cli):
    flags = "p.psk", "--load", "chip.py", "--ckpt", "run", "--checkpoint-every", 1
    assert cli("train", *flags, "--steps", 1).code == 0
    refused = cli("train", *flags, "--steps", 2, "--resume", *COARSE)
    assert refused.code == 2
    assert "--chip was none and is coarse" in refused.err
