"""A small program with a training run, and its data."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from presk.io.pskd.header import read_header
from presk.io.pskd.samples import write_samples
from presk.io.pskd.types import leaves_of, parse_type

NET = """
const RATE : f64 = 0.5
dim B

module Layer{I O : dim} {
  param w : ℝ[I, O]  init = xavier_uniform
  param b : ℝ[O]     init = normal(std = 0.5)
}

module Net {
  use first : Layer{3, 5}
  use last : Layer{5, 2}
}

fn loss(θ : params Net, k : key, batch : (ℝ[batch: B, 3], idx[2][batch: B])) -> ℝ uses Rand =
  let (x, y) = batch
  let h = dropout(RATE, k, tanh(x · θ.first.w + θ.first.b))
  mean(cross_entropy(h · θ.last.w + θ.last.b, y))

optimizer adamw {
  lr = 0.05
  weight_decay = 0.1
  grad_clip = 0.7
  schedule = cosine(warmup = 2)
}

training run {
  model = Net
  objective = loss
  optimizer = adamw
  data = stream "rows.psk.d" |> shuffle(seed = 5) |> batch(B = 2)
  epochs = 3
  checkpoint every 2 steps to "out"
}
"""
SHAPES = {"first.w": (3, 5), "first.b": (5,), "last.w": (5, 2), "last.b": (2,)}
PRESK = [sys.executable, "-m", "presk"]


def rows(count=6, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 3))
    return x, (x[:, 0] > x[:, 1]).astype(np.int64)


def write_data(path, *arrays, text="(ℝ[3], idx[2][])"):
    write_samples(path, text, leaves_of(parse_type(text)), len(arrays[0]), [list(arrays)])


def write_net(*edits, name="net.psk", source=NET):
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    Path(name).write_text(source, "utf-8")


def flat_weights(path):
    return np.fromfile(path, "<f8", offset=read_header(path).offset)


def weights(path):
    parts = np.split(flat_weights(path), np.cumsum([np.prod(s) for s in SHAPES.values()])[:-1])
    return {name: part.reshape(shape) for (name, shape), part in zip(SHAPES.items(), parts)}


def trained(cli, *arguments, program="net.psk"):
    done = cli("train", program, "--json", "--threads", 1, *arguments)
    assert done.code == 0, done.err
    return json.loads(done.out)


def losses(document):
    return [row["loss"] for row in document["log"]]


def start(*arguments, before=(), script=None):
    """`presk train` in a process of its own."""
    return subprocess.Popen(
        [*before, *([sys.executable, script] if script else PRESK), "train", *map(str, arguments)],
        env=os.environ | {"PRESK_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def finish(process):
    out, err = process.communicate(timeout=120)
    return process.returncode, out, err


def wait_for_step(process, step):
    for line in process.stderr:
        if line.startswith("step ") and int(line.split()[1].partition("/")[0]) >= step:
            return
    raise AssertionError(f"the run ended before step {step}")
