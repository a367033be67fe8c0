"""A run that is stopped, killed or out of room goes on to the same bits."""

import errno
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
from training_runs import finish, losses, rows, start, trained, wait_for_step, write_data, write_net

from presk.support.diagnostics import UsageError

pytestmark = pytest.mark.usefixtures("net")

LONG = ("net.psk", "--steps", 900, "--checkpoint-every", 25)


def ending(folder):
    """The weights, and the moments with the whole run's losses."""
    from safetensors.numpy import load_file

    state = {name: x.tobytes() for name, x in load_file(f"{folder}/final.state").items()}
    return Path(f"{folder}/final.psk.d").read_bytes(), state


@pytest.mark.parametrize("stop", [3, 4], ids=["at an epoch's end", "inside an epoch"])
@pytest.mark.pitfall
def test_a_new_process_resumes_to_the_bit(cli, stop):
    whole = trained(cli, "--ckpt", "whole")
    first = trained(cli, "--stop-after", stop)
    assert (first["steps"], first["final"]) == (stop, None)
    code, out, err = finish(start("net.psk", "--resume", "--json", "--threads", 2))
    assert code == 0 and f"resuming after step {stop}" in err
    assert losses(first) + losses(json.loads(out)) == losses(whole)
    assert ending("out") == ending("whole")


@pytest.mark.parametrize(
    "flags",
    ["--backend interp --freeze last.b", pytest.param("--realize bf16", marks=pytest.mark.slow)],
)
def test_other_numbers_resume_to_the_bit(cli, flags):
    trained(cli, *flags.split(), "--ckpt", "whole")
    trained(cli, *flags.split(), "--stop-after", 5)
    assert trained(cli, *flags.split(), "--resume")["resumed"] == 5
    assert ending("out") == ending("whole")


def test_kills_and_signals_change_no_bit(cli):
    trained(cli, *LONG[1:], "--ckpt", "whole")
    draw, reached = random.Random(0), 0
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        process = start(*LONG, "--resume")
        wait_for_step(process, reached := reached + draw.randrange(20, 90))
        time.sleep(draw.random() / 200)
        process.send_signal(number)
        code, out, _ = finish(process)
        if number != signal.SIGKILL:
            step = out.split()[5]
            assert code == 128 + number and f"--resume goes on from out/step-{step}.psk.d" in out
    assert trained(cli, *LONG[1:], "--resume")["resumed"] >= reached - 25
    assert ending("out") == ending("whole")
    assert not list(Path("out").glob(".*"))


def test_a_finished_run_outlasts_a_full_disk_at_the_end_of_a_longer_one(cli, monkeypatch):
    from presk.train import states

    flags = ("--schedule", "constant", "--checkpoint-every", 0, "--resume", "--steps")
    trained(cli, *flags, 3)
    write = states.write_state

    def filling(path, *rest):
        if path.endswith("final.state"):
            raise UsageError("No space left on device")
        write(path, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(states, "write_state", filling)
        assert "No space" in cli("train", "net.psk", "--threads", 1, *flags, 5).err
    assert trained(cli, *flags, 5)["resumed"] == 3


@pytest.mark.parametrize("writes", [3, 4], ids=["the weights", "the state"])
def test_a_full_disk_leaves_the_earlier_checkpoints(cli, monkeypatch, writes):
    trained(cli, "--ckpt", "whole")
    sync, room = os.fsync, iter(range(writes))

    def filling(descriptor):
        if os.path.isfile(descriptor) and next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        done = cli("train", "net.psk", "--threads", 1)
    assert done.code == 2 and "cannot write out/step-4." in done.err and "No space" in done.err
    assert trained(cli, "--resume")["resumed"] == 2
    assert ending("out") == ending("whole")


@pytest.mark.parametrize("name", ["step-4.state", "step-4.psk.d"])
@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-1] + b"\1", lambda b: b""])
def test_a_damaged_checkpoint_is_passed_over(cli, name, damage):
    trained(cli, "--stop-after", 4)
    (file := Path("out", name)).write_bytes(damage(file.read_bytes()))
    done = cli("train", "net.psk", "--resume", "--threads", 1)
    assert done.code == 0 and "passing over it" in done.err and "after step 2" in done.err


def test_an_older_run_is_never_resumed(cli):
    trained(cli, "--seed", 1, "--ckpt", "whole")
    trained(cli)
    done = cli("train", "net.psk", "--seed", 1, "--stop-after", 0)
    assert "out holds an earlier run's checkpoints" in done.err
    assert trained(cli, "--seed", 1, "--resume", "--stop-after", 3)["resumed"] == 0
    assert trained(cli, "--seed", 1, "--resume")["resumed"] == 3
    assert ending("out") == ending("whole")
    again = trained(cli, "--seed", 1, "--resume")
    assert (again["steps"], again["log"], again["final"]) == (9, [], "out/final.psk.d")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--seed 1", "--seed was 0 and is 1"),
        ("--lr 0.1", "`lr` was 0.05 and is 0.1"),
        ("--steps 12", "the schedule's length (--steps, --epochs) was 9 and is 12"),
        ("--batch 1 --steps 9", "the batch size was 2 and is 1"),
        ("--accumulate 2 --steps 9", "--accumulate was 1 and is 2"),
        ("--const RATE=0.25", "--const was none and is RATE=0.25"),
        ("--data other.psk.d", "the data has changed"),
        ("--weights out/step-2.psk.d", "--weights was none and is step-2.psk.d"),
        ("--freeze last", "--freeze was none and is last.w, last.b"),
        ("--no-decay last.b", "--no-decay was none and is last.b"),
        ("--realize f64", "the realization was f32 and is f64"),
        (("tanh(", "relu("), "the program has changed"),
        (("std = 0.5", "std = 0.4"), "the program has changed"),
        (("seed = 5", "seed = 6"), "`shuffle` was 5 and is 6"),
    ],
)
def test_a_change_that_matters_is_refused_by_name(cli, change, message):
    trained(cli, "--stop-after", 2)
    write_data("other.psk.d", *rows(seed=1))
    write_net(*[change] * isinstance(change, tuple))
    before = {file: file.read_bytes() for file in Path("out").iterdir()}
    done = cli("train", "net.psk", "--resume", *(change.split() if isinstance(change, str) else ()))
    assert (done.code, done.err) == (2, f"presk train: cannot resume the run in out: {message}\n")
    assert before == {file: file.read_bytes() for file in Path("out").iterdir()}


def test_changes_that_do_not_matter_are_accepted(cli):
    """A constant schedule has no horizon, so its run can also be made longer."""
    flags = ("--schedule", "constant", "--warmup", 0, "--backend", "interp")
    trained(cli, *flags, "--ckpt", "whole")
    trained(cli, *flags, "--steps", 5)
    write_net(
        ("dim B", "-- a remark\ndim B\nfn other(x : ℝ) -> ℝ = x"), ("rows.psk.d", "moved.psk.d")
    )
    os.rename("rows.psk.d", "moved.psk.d")
    assert trained(cli, *flags, "--resume", "--remat", "recompute")["resumed"] == 5
    assert ending("out") == ending("whole")
    assert "is at step 9, and this one ends at step 4" in (
        cli("train", "net.psk", *flags, "--resume", "--steps", 4).err
    )


def test_the_starting_weights_must_stay_unless_the_run_replaces_them(cli):
    trained(cli)
    shutil.copy("out/step-2.psk.d", "start.psk.d")
    trained(cli, "--weights", "start.psk.d", "--ckpt", "whole")
    trained(cli, "--weights", "out/step-2.psk.d", "--stop-after", 3)
    assert trained(cli, "--weights", "out/step-2.psk.d", "--resume")["resumed"] == 3
    assert ending("out") == ending("whole")
    shutil.copy("out/step-2.psk.d", "start.psk.d")
    done = cli("train", "net.psk", "--weights", "start.psk.d", "--ckpt", "whole", "--resume")
    assert "--weights has changed" in done.err


def test_two_runs_cannot_share_a_folder(cli):
    process = start("net.psk", "--steps", 10**6, "--checkpoint-every", 0)
    try:
        wait_for_step(process, 1)
        assert "another run is writing to out" in cli("train", "net.psk").err
    finally:
        process.kill()
        finish(process)


def test_a_later_version_is_refused(cli):
    trained(cli, "--stop-after", 2)
    state = Path("out/step-2.state")
    state.write_bytes(state.read_bytes().replace(b'version\\": 1', b'version\\": 2'))
    assert "has version 2, and this presk reads 1" in cli("train", "net.psk", "--resume").err
