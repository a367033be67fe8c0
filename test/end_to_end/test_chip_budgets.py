"""What a plug-in's chip rounds, or an inserted pass changes, counts against a budget."""

import json
from pathlib import Path

import numpy as np
import pytest
from training_runs import trained, write_data

import presk

CHIP = """
from presk.plugin import Activations, Contract, CpuShim, Universe

class Coarse(CpuShim):
    def activation(self, consumer, operand, graph):
        *_, summed = consumer.reduction.over.values()
        return Activations() if operand == 0 and summed.constant == 32 else None

    def numerics(self):
        return Contract("int8", Activations())

class Coarser(Coarse):
    def activation(self, consumer, operand, graph):
        return Activations()

UNIVERSE = Universe(chips={"coarse": Coarse, "coarser": Coarser})
"""
PASSES = """
from dataclasses import dataclass
from typing import ClassVar
from xdsl.irdl import irdl_op_definition
from xdsl.passes import ModulePass
from presk.plugin import Builder, Op, Universe, replace

@irdl_op_definition
class Twice(Op):
    name = "my.twice"
    BUILTIN: ClassVar = "twice"
    SHAPES: ClassVar = "...->..."

    def meaning(self, at):
        return at.reals.add(at.operands[0], at.operands[0])

@dataclass(frozen=True)
class Lower(ModulePass):
    name = "my-lower"

    def apply(self, ctx, op):
        for each in [x for x in op.walk() if isinstance(x, Twice)]:
            replace(each, [Builder.replacing(each).map("add", *each.operands, *each.operands)])

@dataclass(frozen=True)
class Lossy(ModulePass):
    name = "my-lossy"

    def apply(self, ctx, op):
        each = next(x for x in op.walk() if x.name == "core.contract")
        build = Builder.replacing(each)
        each.operands[0] = build.map("mul", each.operands[0], build.constant(1.25))

passes = {"my-lower": lambda: Lower, "my-lossy": lambda: Lossy}
UNIVERSE = Universe(all_passes=passes, ops=[Twice])
"""
PROGRAM = """
dim B
dim T <= 2
module M {
  param table : ℝ[5, 32]  init = normal(std = 1.0)
  param w : ℝ[32, 5]  init = normal(std = 0.2)
}
fn f(θ : params M, x : ℝ[batch: B, 32]) = x · θ.w
fn g(w : ℝ[32, 5], x : ℝ[batch: B, 32]) = x · w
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
LOSSY = "--load", "passes.py", "--insert-pass", "after=presk-to-core:my-lossy"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRESK_THREADS", "1")
    monkeypatch.delenv("PRESK_VERIFY")
    Path("chip.py").write_text(CHIP)
    Path("passes.py").write_text(PASSES)
    Path("p.psk").write_text(PROGRAM, "utf-8")
    random = np.random.default_rng(0)
    write_data("x.psk.d", random.normal(size=(2, 32)), text="ℝ[32]")
    np.savez("w.npz", table=random.normal(size=(5, 32)), w=random.normal(size=(32, 5)))
    np.save("ids.npy", random.integers(0, 5, (4, 2)))


@pytest.mark.parametrize(
    ("lossy", "given"),
    [
        (COARSE, ()),
        (LOSSY, ()),
        (("--chip", "coarser"), ()),
        (("--chip", "coarser"), ("--entry", "g", "--weights", "matrix.npy")),
    ],
    ids=["chip", "pass", "drawn weights", "weights that are no tree"],
)
def test_verify_finds_the_error_that_runs_show(cli, lossy, given):
    np.save("x.npy", np.random.default_rng(1).normal(size=(1, 32)))
    np.save("matrix.npy", np.random.default_rng(2).normal(size=(32, 5)))
    flags = *ENTRY, "--data", "x.npy", "--json", *given
    exact, rounded = (
        np.array(json.loads(cli("run", *flags, *more).out)["result"]["data"], float)
        for more in ((), ("--backend", "native", "--realize", "f32", *lossy))
    )
    done = cli("verify", *flags, "--realize", "f32", "--budget-abs", 1e-4, *lossy)
    assert done.code == 1
    assert json.loads(done.out)["measured"] == pytest.approx(abs(rounded - exact).max(), rel=1e-3)


def test_a_certificate_of_the_cpu_is_not_taken_for_the_chips(cli):
    assert cli("solve", *ENTRY, "--budget", 1e-5).code == 0
    assert cli("solve", *ENTRY, "--budget", 1e-5, *COARSE).code == 3


def test_the_reference_keeps_only_a_pass_that_an_op_needs(cli):
    Path("own.psk").write_text("dim B\nfn f(x : ℝ[batch: B, 32]) = twice(x) · x[batch: 0]", "utf-8")
    np.save("x.npy", np.ones((2, 32)))
    flags = "own.psk", "--entry=f", "--data=x.npy", "--realize=f64", "--budget=0.1", "--json"
    done = cli("verify", *flags, *LOSSY, "--insert-pass", "after=presk-to-core:my-lower")
    assert (done.code, json.loads(done.out)["measured"]) == (1, 0.25)


@pytest.mark.parametrize(
    "flags",
    [
        (*ENTRY, *LOSSY),
        pytest.param((*ENTRY, *COARSE), marks=pytest.mark.slow),
        pytest.param(("p.psk", "--step", *LOSSY), marks=pytest.mark.slow),
        pytest.param(("p.psk", "--step", "--opt", *LOSSY), marks=pytest.mark.slow),
    ],
)
def test_explain_samples_the_error_against_the_same_reference(cli, monkeypatch, flags):
    monkeypatch.setattr("presk.reports.errors.MOST_NUMBERS", 0)
    done = cli("explain", *flags, "--out", "out", "--format", "json")
    assert done.code == 0, done.err
    record = json.loads(Path("out/explain.json").read_text("utf-8"))
    measured = record["precision"]["sampled"]["measured"]
    factor = 1.25**2 if "--step" in flags else 1.25
    assert measured > 1e-4 if "coarse" in flags else measured == pytest.approx(factor - 1, 1e-4)


def test_a_certificate_is_not_silently_used_with_other_weights(cli):
    def warns(*arguments):
        done = cli(*arguments, "--realize", "@r.json")
        assert done.code == 0, done.err
        return "[W0007]" in done.err and "measured on other weights" in done.err

    with np.load("w.npz") as own:
        np.savez("tuned.npz", table=own["table"], w=own["w"] * 1.001)
    run, same = ("run", *ENTRY, "--backend", "native"), ("--weights", "w.npz")
    assert cli("solve", *ENTRY, *same, "--budget", 1e-5, "--out", "r.json").code == 0
    record = json.loads(Path("r.json").read_text())
    assert "codes" not in record
    for command in (
        run,
        ("verify", *ENTRY, "--data", "x.psk.d"),
        ("export", *ENTRY, "--target", "c", "--out", "c"),
        ("memory", *ENTRY),
        ("serve", "p.psk", "--ids", "1 2", "--tokens", 0),
    ):
        assert warns(*command, "--weights", "tuned.npz"), command
    assert warns(*run) and not warns(*run, *same)
    function = presk.compile("p.psk", "f", dims={"B": 1}, realize=record)
    with pytest.warns(UserWarning, match="other weights"):
        function(*function.inputs())
    del record["certificate"]["weights"]
    Path("r.json").write_text(json.dumps(record))
    assert not warns(*run)
    assert cli("solve", *ENTRY, "--budget", 1e-5, "--out", "r.json").code == 0
    assert not warns(*run) and warns(*run, "--seed", 1)


def test_a_certificate_is_not_silently_used_with_other_flags(cli):
    def warnings(*arguments):
        done = cli(*arguments, "--realize", "@r.json")
        assert done.code == 0, done.err
        return [line for line in done.err.splitlines() if "W0007" in line and "bits" in line]

    run, verify = ("run", *ENTRY, "--backend", "native"), ("verify", *ENTRY, "--data", "x.psk.d")
    assert cli("solve", *ENTRY, "--budget", 1e-5, "--opt", "--out", "r.json").code == 0
    assert not warnings(*run, "--opt", "--chip", "unfused")
    for command in (run, verify, ("export", *ENTRY, "--target", "c", "--out", "c")):
        (line,) = warnings(*command)
        assert "measured with --opt, and does not hold for the bits without --opt" in line
    assert cli("solve", *ENTRY, "--budget", 1e-5, "--out", "r.json").code == 0
    assert not warnings(*verify)
    (line,) = warnings(*run, *COARSE)
    assert "measured without --chip coarse" in line
    (line,) = warnings("serve", "p.psk", "--weights", "w.npz", "--ids", "1 2", "--opt")
    assert "measured without --opt" in line


@pytest.mark.slow
@pytest.mark.parametrize("lossy", [COARSE, LOSSY])
def test_a_served_program_is_measured_against_the_cpu(cli, lossy):
    flags = "--weights w.npz --load chip.py --data ids.npy --realize f32 --budget 1e-5"
    assert [cli("verify", "p.psk", *flags.split(), *more).code for more in ((), lossy)] == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("lossy", [COARSE, LOSSY])
def test_an_update_is_measured_against_the_cpu(cli, lossy):
    flags = "--load", "chip.py", "--budget", 1e-3, "--lr", 0.5
    assert trained(cli, *flags, program="p.psk")["certificate"]["realization"] == "f32"
    assert cli("train", "p.psk", *flags, *lossy).code == 3


def test_a_run_resumes_only_on_the_chip_that_rounds_as_its_own_did(cli):
    flags = "p.psk", "--load", "chip.py", "--ckpt", "run", "--checkpoint-every", 1
    assert cli("train", *flags, "--steps", 1).code == 0
    refused = cli("train", *flags, "--steps", 2, "--resume", *COARSE)
    assert refused.code == 2
    assert "--chip was none and is coarse" in refused.err
