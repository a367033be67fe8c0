"""`presk train` on a program, in one process."""

import os
import pty
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from training_runs import (
    PRESK,
    SHAPES,
    flat_weights,
    losses,
    rows,
    trained,
    weights,
    write_data,
    write_net,
)

from presk.io.pskd.header import read_header
from presk.support import keys
from presk.train.data import Pipeline

pytestmark = pytest.mark.usefixtures("net")

EXACT = ("--backend", "interp", "--bits", 96)


def test_a_run_prints_and_saves_what_the_manual_says(cli):
    done = cli("train", "net.psk", "--log-every", 4, "--threads", 1)
    figures = r"loss \d\.\d{6}  lr \d\.\d{3}e-?\d  \|g\| \d\.\d{4}e-?\d"
    assert re.fullmatch(
        f"step 4  epoch 2  {figures}\nstep 8  epoch 3  {figures}\nstep 9/9  epoch 3  {figures}\n"
        r"presk train: \d+ kernel launches a step, \d+ without fusion \(\d+% removed\)\n"
        r"presk train: \d+\.\d ms a step, median of 8 \(the first excluded\)\n",
        done.err,
    )
    assert re.fullmatch(
        r"presk train: 9 steps of Net, final loss \d\.\d{6}, weights in out/final\.psk\.d\n",
        done.out,
    )
    header = read_header("out/final.psk.d")
    assert (header.version, header.text, header.count) == (1, "params Net", 1)
    document = trained(cli, "--ckpt", "other")
    assert sorted(document) == ["checkpoints", "final", "log", "model", "step_ms", "steps", "total"]
    assert document["checkpoints"] == [f"other/step-{t}.psk.d" for t in (2, 4, 6, 8)]
    assert sorted(document["log"][0]) == ["epoch", "grad_norm", "loss", "lr", "ms", "step"]


@pytest.mark.parametrize(
    ("flags", "steps", "total"),
    [("--steps 11", 11, 11), ("--steps 11 --epochs 2", 6, 11), ("--epochs 1", 3, 3)],
)
def test_steps_run_further_epochs_unless_those_are_given(cli, flags, steps, total):
    document = trained(cli, *flags.split())
    assert (document["steps"], document["total"]) == (steps, total)
    assert [row["epoch"] for row in document["log"]] == [n // 3 + 1 for n in range(steps)]


def test_the_pipeline_shuffles_cuts_and_takes():
    pipeline = Pipeline(10, 3, shuffle=1234, take=2)
    batches = [(1, [2, 0, 5]), (1, [3, 8, 4]), (2, [5, 2, 9]), (2, [6, 7, 3])]
    assert [pipeline.at(t) for t in (1, 2, 3, 4)] == batches


def test_twenty_steps_in_f64_follow_pytorch(cli):
    """With dropout, clipping, a schedule, a frozen leaf and biases that do not decay."""
    import torch

    start = {name: np.random.default_rng(1).normal(size=shape) for name, shape in SHAPES.items()}
    np.savez("start.npz", **start)
    flags = "--weights start.npz --steps 20 --seed 7 --freeze first.b --no-decay *.b"
    document = trained(cli, "--realize", "f64", *flags.split())

    θ = {name: torch.tensor(x, requires_grad=name != "first.b") for name, x in start.items()}
    groups = [{"params": [θ["first.w"], θ["last.w"]]}, {"params": [θ["last.b"]], "weight_decay": 0}]
    optimizer, (x, y) = torch.optim.AdamW(groups, weight_decay=0.1), map(torch.tensor, rows())
    for t, row in enumerate(document["log"], 1):
        epoch, number = divmod(t - 1, 3)
        picked = list(keys.shuffle(5, epoch + 1, 6))[2 * number : 2 * number + 2]
        mask = torch.tensor(keys.uniforms(keys.child(keys.key(7), t), 10) < 0.5).reshape(2, 5)
        h = torch.tanh(x[picked] @ θ["first.w"] + θ["first.b"]) * mask * 2
        loss = torch.nn.functional.cross_entropy(h @ θ["last.w"] + θ["last.b"], y[picked])
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(θ.values(), 0.7)
        rate = 0.05 * min(1, t / 2) * (1 + np.cos(np.pi * max(t - 2, 0) / 18)) / 2
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        found = (row["loss"], row["grad_norm"], row["lr"])
        assert found == pytest.approx((loss.item(), norm.item(), rate), rel=1e-9, abs=1e-15)
    for name, leaf in weights("out/final.psk.d").items():
        np.testing.assert_allclose(leaf, θ[name].detach().numpy(), rtol=1e-9)


@pytest.mark.slow
def test_the_backends_agree(cli):
    for backend in ("native", "kernel"):
        trained(cli, "--backend", backend, "--ckpt", backend)
    trained(cli, *EXACT, "--ckpt", "interp")
    native, kernel, exact = (
        flat_weights(f"{b}/final.psk.d") for b in ("native", "kernel", "interp")
    )
    assert native.tobytes() == kernel.tobytes()
    np.testing.assert_allclose(native, exact, atol=1e-5)


def test_the_kernel_interpreter_trains_and_counts(cli):
    done = cli("train", "net.psk", "--backend", "kernel", "--freeze", "first,last.w", "--steps", 2)
    assert done.code == 0 and "0 saturations, 0 infinities, 0 NaNs" in done.err


@pytest.mark.pitfall
def test_the_thread_count_changes_no_bit(cli):
    wide = ("Layer{3, 5}", "Layer{56, 444}"), ("Layer{5, 2}", "Layer{444, 2}"), ("B, 3]", "B, 56]")
    write_net(*wide)
    draw = np.random.default_rng(0)
    x, y = draw.normal(size=(96, 56)), draw.integers(0, 2, 96)
    write_data("rows.psk.d", x, y, text="(ℝ[56], idx[2][])")
    finals = set()
    for threads in (1, 2, 3, 6):
        trained(cli, "--steps", 20, "--batch", 48, "--threads", threads, "--checkpoint-every", 0)
        finals.add(Path("out/final.psk.d").read_bytes())
    assert len(finals) == 1


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulated_batches_are_one_large_batch(cli, reduction):
    write_net(("mean(cross", f"{reduction}(cross"))
    write_data("held.psk.d", *rows(5, 1))
    flags = (*EXACT, "--steps", 3, "--validate", "held.psk.d")
    whole = trained(cli, *flags, "--batch", 6, "--ckpt", "whole")
    parts = trained(cli, *flags, "--accumulate", 3, "--ckpt", "parts")
    assert losses(parts) == pytest.approx(losses(whole), rel=1e-14)
    assert parts["validation"][-1] == pytest.approx(whole["validation"][-1], rel=1e-14)
    np.testing.assert_allclose(
        *(flat_weights(f"{f}/final.psk.d") for f in ("whole", "parts")), 1e-14
    )


def test_validation_takes_every_sample_without_dropout_and_is_plotted(cli):
    x, y = rows(5, 1)
    np.savez("held.npz", **{"batch.0": x, "batch.1": y})
    document = trained(cli, "--validate", "held.npz", "--plot", "loss.svg")
    assert [row["step"] for row in document["validation"]] == [0, 3, 6, 9]
    θ = weights("out/final.psk.d")
    logits = np.tanh(x @ θ["first.w"] + θ["first.b"]) @ θ["last.w"] + θ["last.b"]
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(5), y])
    assert document["validation"][-1]["loss"] == pytest.approx(expected, rel=1e-5)
    curves = ElementTree.parse("loss.svg").iterfind(".//{*}polyline")
    points = {curve.get("class"): curve.get("points").split() for curve in curves}
    heights = [-float(point.split(",")[1]) for point in points["training"]]
    assert np.corrcoef(heights, losses(document))[0, 1] > 0.999
    assert len(points["validation"]) == 4
    assert losses(document) == losses(trained(cli))


@pytest.mark.parametrize(
    "flags",
    [pytest.param((), marks=pytest.mark.slow), EXACT, (*EXACT, "--batch", 1, "--accumulate", 2)],
)
def test_a_loss_that_is_not_finite_names_its_cause_and_keeps_the_checkpoint(cli, flags):
    write_net(("tanh(x ·", "tanh(sqrt(x + real(9)) ·"), (" |> shuffle(seed = 5)", ""))
    x, y = rows()
    x[4, 1] = -10
    write_data("rows.psk.d", x, y)
    done = cli("train", "net.psk", "--threads", 1, *flags)
    assert done.code == 1 and done.out == ""
    assert "[E7020] Error: the loss of step 3 is nan, first made by `sqrt`" in done.err
    assert "net.psk:17" in done.err and "step 2, in out/step-2.psk.d" in done.err
    assert sorted(os.listdir("out")) == ["run.json", "step-2.psk.d", "step-2.state"]


def test_weights_that_overflow_are_not_saved(cli):
    done = cli(
        "train", "net.psk", "--lr", 1e300, "--weight-decay", 1e300, "--checkpoint-every", 1, *EXACT
    )
    assert done.code == 1 and "after step 1, the parameter `first.w` holds inf or nan" in done.err
    assert os.listdir("out") == ["run.json"]


def test_clauses_that_cannot_be_honoured_say_so(cli):
    clauses = "parallel = data_parallel(replicas = 4) ⊗ pipeline(stages = 2)"
    write_net(("epochs = 3", f"{clauses}\n  precision = quantize(int8)"))
    err = cli("train", "net.psk", "--ckpt", "net.psk").err  # which stops it before compiling
    assert "`pipeline(stages = 2)`: presk splits only batches" in err
    assert "mpiexec -n 4" in err and "a step has only `rel_error`; running f32" in err


def test_a_terminal_gets_a_progress_bar():
    reading, writing = pty.openpty()
    arguments = ["train", "net.psk", "--steps=1000000", "--log-every=0", "--checkpoint-every=0"]
    environment = os.environ | {"TERM": "xterm", "PRESK_THREADS": "1"}
    process = subprocess.Popen([*PRESK, *arguments], stderr=writing, env=environment)
    os.close(writing)
    shown = b""
    try:
        while not re.search(rb"/1000000.*[\d,]+ samples/s  \d+:\d\d:\d\d left", shown):
            shown += os.read(reading, 4096)
    finally:
        process.kill()
        process.wait()
        os.close(reading)


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--data nowhere.psk.d", 2, "[E9002]"),
        ("--data net.psk", 2, "net.psk is not a .psk.d file, and a text fills only"),
        ("--data wide.psk.d", 1, "a sample of wide.psk.d is ℝ[4], idx[], and the objective takes"),
        ("--data classes.psk.d", 1, "holds indices below 3, and `batch.1` takes them below 2"),
        ("--data stray.psk.d", 1, "stray.psk.d, sample 5: the index 7 is not from 0 to 1"),
        ("--data nan.psk.d", 1, "`batch.0` holds inf or nan in nan.psk.d"),
        ("--validate wide.psk.d", 1, "[E9005]"),
        ("--batch 7", 1, "rows.psk.d has 6 samples; one step takes 7"),
        ("--seq 8", 2, "--seq is for a text"),
        ("--freeze frist", 2, "matches `frist`; they are first.w, first.b, last.w, last.b"),
        ("--freeze first,last", 2, "leaves no parameter"),
        ("--weights rows.psk.d", 1, "[E9005]"),
        ("--lr nan", 2, "--lr must be finite"),
        ("--schedule constant --warmup 3", 2, "no warm-up"),
        ("--plot loss.png", 2, ".svg"),
        ("--plot nowhere/loss.svg", 2, "there is no folder nowhere"),
        ("--ckpt net.psk", 2, "cannot use the folder net.psk: it is a file"),
        ("--host-profile --backend interp", 2, "compiled backend"),
        ("--realize @quant.json", 1, "no `params` or `quant`"),
        ("--budget 0", 2, "above 0"),
        ("--budget-kl 0.1", 2, "a step has only --budget"),
        ("--dim B=2", 2, "--dim"),
    ],
)
def test_bad_input_is_refused_by_name(cli, flags, code, message):
    x, y = rows()
    write_data("wide.psk.d", np.zeros((6, 4)), y, text="(ℝ[4], idx[2][])")
    write_data("classes.psk.d", x, y, text="(ℝ[3], idx[3][])")
    write_data("nan.psk.d", x * np.nan, y)
    Path("stray.psk.d").write_bytes(Path("rows.psk.d").read_bytes()[:-1] + b"\7")
    Path("quant.json").write_text(
        '{"default": "f32", "order": {"kind": "standard"}, "params": {"first.w": "bf16"}}'
    )
    done = cli("train", "net.psk", "--threads", 1, *flags.split())
    assert done.code == code and message in " ".join(done.err.split())


def test_a_run_needs_its_block_and_resuming_a_folder(cli):
    write_net(('checkpoint every 2 steps to "out"', ""))
    done = cli("train", "net.psk", *EXACT, "--steps", 1)
    assert "(no checkpoint directory: give --ckpt or a `checkpoint … to` clause)" in done.out
    assert "--resume needs a folder" in cli("train", "net.psk", "--resume").err
    Path("plain.psk").write_text("fn f(x : ℝ[2]) -> ℝ[2] = x", "utf-8")
    done = cli("train", "plain.psk")
    assert done.code == 2 and "no `training run`" in done.err


def test_large_arrays_stay_mapped_and_may_not_be_overwritten(cli, monkeypatch):
    x, y = rows()
    np.savez("rows.npz", **{"batch.0": x.astype(">f8"), "batch.1": y.astype(">i4")})
    held = losses(trained(cli, "--data", "rows.npz"))
    monkeypatch.setattr("presk.train.data.HELD_BYTES", 0)
    assert losses(trained(cli, "--data", "rows.npz")) == held == losses(trained(cli))
    monkeypatch.setattr("presk.train.trainer.Trainer.compile", lambda _: os.truncate("rows.npz", 9))
    done = cli("train", "net.psk", "--data", "rows.npz")
    assert done.code == 1 and "rows.npz was overwritten while it was read" in done.err
