"""A small decoder for the tests of reports, with text in it that must stay text."""

import os
from contextlib import chdir
from functools import cache

from presk.cli.main import presk, run

HOSTILE = r"""</script><img src=x onerror="alert('1')"> ``` \input{x} $& /*@data*/ <!-- |"""
NAME = """a<b>'"&$x_{1}.psk"""
SOURCE = f"""\
-- {HOSTILE}
import "std/nn" as nn

const D = 8
dim B
dim T <= 64
static assert D % 2 == 0

module Block {{
  use norm : nn.RMSNorm{{D}}
  use mix : nn.Projection{{D, D}}

  fn apply(x : ℝ[batch: B, seq: T, model: D]) -> ℝ[batch: B, seq: T, model: D] =
    let σ_1 = norm.apply(x)
    let scores = ein[batch, seq, seq2](σ_1 * σ_1)
    let p = softmax(axis seq2, scores, where = causal_mask(seq: T))
    x + tanh( -- {HOSTILE}
      mix.apply(ein[batch, seq, model](p * x)))
}}

module Net {{
  param table : ℝ[vocab: 11, model: D]  init = normal(std = 0.5)
  use blocks : stack{{2}}(Block)

  fn apply(ids : idx[11][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 11] =
    ein[batch, seq, vocab](blocks.apply(embed(table, ids)) * table)
}}

fn forward(θ : params Net, ids : idx[11][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 11] =
  Net.apply(θ, ids)

fn loss(θ : params Net, batch : (idx[11][batch: B, seq: T], idx[11][batch: B, seq: T])) -> ℝ =
  let (ids, following) = batch
  mean(cross_entropy(Net.apply(θ, ids), following))

optimizer adamw {{
  lr = 1e-3
}}

training run {{
  model = Net
  objective = loss
  optimizer = adamw
}}
"""
ENTRY = ["--entry", "forward", "--dim", "B=2", "--dim", "T=5"]
FLAGS = [*ENTRY, "--threads", "1", "--format", "html", "--target", "native,c"]


def line_of(text):
    return next(n for n, line in enumerate(SOURCE.split("\n"), 1) if text in line)


def write_source(folder):
    (folder / NAME).write_text(SOURCE, "utf-8")
    return folder / NAME


@cache
def explained(base):
    """The folder with the source, and its explanation in `out`."""
    (folder := base / "explained").mkdir()
    with chdir(folder):
        path = os.fspath(write_source(folder))
        assert run(presk, "presk", ["explain", path, *FLAGS, "--out", "out"]) == 0
    return folder
