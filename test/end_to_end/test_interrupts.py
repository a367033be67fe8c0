"""Ctrl-C ends any command at once, with one line and nothing left behind."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from programs import write_served

import presk
from presk.runtime.threads import Pool

SAMPLES = Path(__file__).parents[1] / "samples"
DAYS = """
dim N
fn work(x : ℝ[a: N], w : ℝ[a: N, b: N]) -> ℝ[a: N] =
  loop(i: N * 500, x, λ (h, i). ein[a](sin(w + h)))
"""
IN_ONE_TASK = """
import hashlib, os, signal, threading
from presk.cli import cache, main
signal.signal(signal.SIGINT, signal.default_int_handler)

def stuck(**_):
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    hashlib.pbkdf2_hmac("sha1", b"", b"", 2**31 - 1)

cache.command.commands["info"].callback = stuck
main.main()
"""


@pytest.fixture(autouse=True)
def _among_the_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    monkeypatch.setenv("PRESK_CACHE", "cache")
    monkeypatch.setenv("PRESK_VERIFY", "0")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt(*_, **__):
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait(60)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_run_of_hours_is_cut_short_and_the_function_works_on(threads, monkeypatch):
    Path("days.psk").write_text(DAYS, "utf-8")
    work = presk.compile("days.psk", "work", threads=threads)
    small = np.ones(3), np.eye(3)
    expected, run = work(*small), Pool.run

    def interrupted(*arguments):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        return run(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Pool, "run", interrupted)
        work(np.ones(2000), np.eye(2000))
    assert np.array_equal(work(*small), expected)


@pytest.mark.parametrize(
    ("line", "place"),
    [
        ("run net.psk --entry net --dim B=2 --backend native", "presk.runtime.cache._page_sums"),
        ("solve net.psk --entry net --dim B=2 --budget 0.3", "presk.runtime.codes._read"),
        ("train net.psk --backend interp --ckpt out", "presk.train.loop.Loop._validate"),
        ("serve served.psk --ids 1", "presk.runtime.weights._stored"),
    ],
)
def test_a_command_stops_and_leaves_no_unfinished_file(cli, monkeypatch, line, place):
    write_served(cli)
    monkeypatch.setattr(place, interrupt)
    stopped = cli(*line.split())
    assert stopped.code == 130, stopped.err
    assert stopped.err.endswith(f"presk {line.split()[0]}: interrupted\n")
    assert not list(Path().rglob("*.tmp"))


def test_a_command_ends_even_within_a_library_that_takes_no_signal():
    command = sys.executable, "-c", IN_ONE_TASK, "cache", "info"
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (130, "presk cache: interrupted\n")
