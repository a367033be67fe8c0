"""Files that an earlier presk wrote still open, and mean what they meant."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from engine_models import simulated
from exports import execute
from safetensors.numpy import load_file, save_file
from training_runs import flat_weights, losses, trained

import presk
from presk.chips.families import Key, load_families
from presk.engine.build import load_build
from presk.engine.folder import open_folder
from presk.io.plans import read_plan, read_profile
from presk.io.pskd.header import read_header
from presk.io.pskd.samples import read_samples
from presk.numerics.realization import parse_realization
from presk.tune.precision.envelope import read_envelope

SAMPLES = Path(__file__).parents[1] / "samples"
NET = ("net.psk", "--entry", "net", "--dim", "B=2")


@pytest.fixture(scope="module")
def _copy(tmp_path_factory):
    return shutil.copytree(SAMPLES, tmp_path_factory.mktemp("stored") / "samples")


@pytest.fixture(autouse=True)
def _among_the_samples(_copy, monkeypatch):
    monkeypatch.chdir(_copy)


def said(cli, *arguments):
    outcome = cli(*arguments)
    assert outcome.code == 0, outcome.err
    return outcome.out


@pytest.mark.parametrize("version", [1, 2, 3])
def test_data(version):
    header = read_header(f"version{version}.psk.d")
    reals, labels = read_samples(header, 0, header.count)
    assert header.version == version
    assert (reals.tolist(), labels.tolist()) == ([[1.5, -0.25], [3, 0.125]], [2, 0])


@pytest.mark.parametrize(
    ("folder", "backend", "loss"),
    [
        ("checkpoints", "native", 0.24013246595859528),
        ("exact_checkpoints", "interp", 0.24013191527032504),
    ],
)
def test_a_stopped_run_resumes(cli, folder, backend, loss):
    resumed = trained(cli, "--resume", "--ckpt", folder, "--backend", backend)
    assert (resumed["resumed"], losses(resumed)) == (3, [loss])
    trained(cli, "--ckpt", "whole", "--backend", backend)
    assert np.array_equal(flat_weights(f"{folder}/final.psk.d"), flat_weights("whole/final.psk.d"))


TUNING = (
    *("--data", "text.txt", "--tokenizer", "vocab.json", "--seq", 4, "--batch", 2, "--steps", 3),
    *("--lr", 0.1, "--freeze", "embedding,position,blocks"),
)


def test_a_tuning_that_began_without_its_models_dropout_resumes_so(cli, monkeypatch):
    monkeypatch.chdir("tuning")
    resumed = trained(cli, *TUNING, "--resume", program="gpt2")
    assert (resumed["resumed"], losses(resumed)) == (2, [1.3562700748443604])


@pytest.mark.slow
def test_a_tuning_that_began_with_dropout_resumes_only_so(cli, monkeypatch):
    monkeypatch.chdir("tuning")
    dropping = *TUNING, "--ckpt", "dropping", "--resume"
    (first,) = losses(trained(cli, *dropping, "--stop-after", 1, program="gpt2"))
    assert first != pytest.approx(1.404710, abs=1e-4)  # as the stored run began
    assert "--no-dropout: it has dropout" in cli("train", "gpt2", *dropping, "--no-dropout").err
    assert trained(cli, *dropping, program="gpt2")["resumed"] == 1


@pytest.mark.slow
def test_a_tunings_envelope_is_solved_without_dropout_if_it_had_none(cli, monkeypatch):
    monkeypatch.chdir("tuning")
    out = said(cli, "solve", "gpt2", "--step", "--precision", "step.json", "--budget", 1e-30)
    assert "sampling noise: 1.060e0" in out  # as when it was measured


@pytest.mark.slow
def test_a_tunings_envelope_is_refused_for_a_model_of_other_sizes(cli, monkeypatch):
    monkeypatch.chdir("tuning")
    other = shutil.copytree("gpt2", Path("longer"))
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"n_layer": 2}))
    tensors = load_file(other / "model.safetensors")
    tensors |= {name.replace("h.0.", "h.1."): x.copy() for name, x in tensors.items()}
    save_file(tensors, other / "model.safetensors")
    refused = cli("solve", other, "--step", "--precision", "step.json", "--budget", 1e-30)
    assert refused.code == 2 and "it is of another program" in refused.err


def test_a_solved_realization_keeps_its_bits_and_its_certificate(cli):
    flags = "--realize", "@solved.json", "--backend", "native", "--json", "--codes"
    codes = json.loads(said(cli, "run", *NET, *flags))["result"]["codes"]
    assert " ".join(codes) == (
        "3e5c7529 3d4dd08d bf1f841f 3edc2a6d 3f7fa9f7 bf21510d be9e38c2 3f4decb5"
    )
    report = json.loads(said(cli, "verify", *NET[:3], *flags[:2], "--data", "rows.psk.d", "--json"))
    assert (report["metric"], report["budget"]) == ("rel_error", 0.3)


@pytest.mark.parametrize(("file", "bits"), [("strict.json", 8), ("scaled.json", 11)])
def test_a_typed_realization_rounds_as_it_says(file, bits):
    net = presk.compile("net.psk", "net", dims={"B": 2}, realize=f"@{file}", backend="kernel")
    theta, x = net.inputs(seed=0)
    y = net(theta, x)
    assert np.abs(y - np.tanh(x @ theta["w"])).max() < 0.02
    significands = np.frexp(y)[0] * 2**bits
    assert (significands % 1 == 0).all() and (significands % 2 == 1).any()


def test_envelopes_and_a_target(cli):
    bound = said(cli, "check", "net.psk", "--precision", "envelope.json", "--realize", "f32")
    assert "`net` with B = 2" in bound and "bound (cond): 1.199e-5" in bound
    solve = "solve", "net.psk", "--budget", 0.1, "--no-verify", "--precision"
    assert "2 in f16, 1 in int8" in said(cli, *solve, "envelope.json", "--target", "target.json")
    step = read_envelope("step_envelope.json", of_a_step=True).step
    assert (step.warmup, step.total) == (2, 4)


def test_an_engine_folder_and_its_build(cli):
    build = load_build("engine/build.toml")
    assert (build.channels, build.store_beats, build.fp) == (1, 8192, "soft")
    forward = presk.compile("lm.psk", entry="forward", dims={"B": 1, "T": 4}, backend="interp")
    ids = [3, 7, 0, 11]
    (exact,) = forward(forward.inputs(seed=0)[0], np.array([ids]))
    logits = simulated(open_folder("engine"), ids)[:, :12]
    assert np.abs(logits - exact).max() < 0.02 * np.abs(exact).max()
    tokens = json.loads(said(cli, "engine", "run", "engine", 1, *ids))["tokens"]
    assert tokens == [*ids, exact[-1].argmax()]


def test_a_plan_its_sweep_and_a_profile(cli):
    mix = presk.compile("mix.psk", "mix", plan="@tuned/plan.json")
    x, y = mix.inputs(seed=0)
    assert np.allclose(mix(x, y), np.einsum("akc,cbk->ba", x, y), atol=1e-5)
    layout = parse_realization(read_plan("tuned/plan.json")).layout["mix/%2"]
    assert (layout.tile, layout.block, layout.order) == ((6, 16), (17, 9), "JI")
    assert said(cli, "rank", "tuned").splitlines()[1].split() == ["mix/%2", "11", "0.79", "1.00"]
    profile = read_profile("profile.json")
    assert (profile.pi, profile.workers, profile.costs["copy"]) == (8e10, 4, 5e-10)


def test_a_recorded_benchmark(cli):
    compared = json.loads(said(cli, "bench", "--compare", "bench.json", "bench.json", "--json"))
    (case,) = compared["cases"]
    assert (case["case_id"], case["speedup"]) == ("mul_baseline_dense_16", 1)


def test_kernel_families():
    (family,) = load_families(Path("KERNEL_FAMILIES.toml"))
    assert (family.id, family.ops) == ("matvec", ("linear", "map", "argmax"))
    assert "bf16->f32" in str(family.resolve(Key("linear"), ["nest"], {"w": "bf16"}))


OPENS_WEIGHTS = r"""
#include <stdio.h>
#include "presk_rt.h"

int main(void) {
  const presk_packed packed = {90112, UINT64_C(13172422917160734838),
    "\262\141\376\024\044\242\335\241\033\234\134\330\004\150\046\300"
    "\201\134\165\223\325\302\107\213\262\253\272\301\144\274\200\333"};
  const void *weights;
  const char *problem = presk_packed_map("weights.bin", &packed, &weights);
  return puts(problem ? problem : "mapped") < 0;
}
"""


def test_the_c_runtime_maps_exported_weights():
    runtime = Path(presk.__file__).parent / "targets" / "c" / "runtime"
    Path("weights.bin").write_bytes(gzip.decompress(Path("weights.bin.gz").read_bytes()))
    Path("opens.c").write_text(OPENS_WEIGHTS)
    sources = "opens.c", runtime / "presk_rt.c", runtime / "presk_libm.c"
    execute("gcc", "-I", runtime, *sources, "-lm", "-o", "opens")
    assert execute("./opens").stdout == "mapped\n"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('    "version": 1', '    "version": 2', "its version is 2, and this presk reads 1"),
        (
            '    "version": 1',
            '    "version": "1"',
            "`version` is a number: write it without quotes",
        ),
        ('"budget": 0.3', '"budget": "0.3"', 'in `budget`: expected a number, not "0.3"'),
        ('"rel_error"', '"loss"', "`metric` must be one of kl, top1, rel_error, abs_error"),
        ('"what"', '"which"', "in `data`: the key `what` is missing"),
        ('"samples": 64', '"others": [{}]', "in `others`: the key `metric` is missing"),
    ],
)
def test_a_later_or_damaged_certificate_is_refused(cli, old, new, cause):
    text = Path("solved.json").read_text("utf-8")
    Path("edited.json").write_text(text.replace(old, new), "utf-8")
    refused = cli("run", *NET, "--backend", "native", "--realize", "@edited.json")
    assert refused.code == 2 and f"edited.json: in `certificate`: {cause}\n" in refused.err
