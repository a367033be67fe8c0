"""`--plan` reaches the kernels of every command that takes it, and changes no bit."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from training_runs import losses, trained

import presk
from presk.numerics.plans import NestLayout
from presk.passes.realize.layout import Layouts
from presk.tune.machine import planner

SOURCE = """
import "std/nn" as nn

dim B
dim T <= 16

module LM {
  param embedding : ℝ[vocab: 12, model: 24]  init = normal(std = 0.5)
  param mix : ℝ[model: 24, head: 1, hd: 24]  init = normal(std = 0.3)
  param head : ℝ[head: 1, hd: 24, vocab: 12]  init = normal(std = 0.3)

  fn apply(ids : idx[12][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 12] =
    let x = ein[batch, seq, head, hd](embed(embedding, ids) * mix)
    ein[batch, seq, vocab]((x + nn.attention(x, x, x, causal_mask(seq: T))) * head)
}

fn draw(θ : params LM, k : key, ids : idx[12][batch: B, seq: T]) -> idx[12][batch: B] uses Rand =
  sample(k, LM.apply(θ, ids)[seq: -1])

inference serve {
  model = LM
  generate = draw
  weights = "w.safetensors"
}
"""
SHAPES = "--entry", "LM.apply", "--dim", "B=1", "--dim", "T=16"


@pytest.fixture
def applied(monkeypatch):
    """The layouts that have reached a group."""
    found, schedule = [], Layouts.schedule

    def watched(self, group, layout=NestLayout()):  # noqa: B008
        schedule(self, group, layout)
        found.extend([layout] * (layout != NestLayout()))

    monkeypatch.setattr(Layouts, "schedule", watched)
    return found


@pytest.fixture
def unusual(cli, monkeypatch, tmp_path, applied):
    """Plans the layouts that the planner likes least, in a cache where nothing has them yet."""

    def worst(realize, rows, profile=None):
        others = {r.site: [x.layout for x in r.ranked if x != r.default] for r in rows}
        return record(realize, {site: own[-1] for site, own in others.items() if own})

    def plan(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(planner, "record", worst)
            outcome = cli("plan", *arguments, "--space", "small", "-o", tmp_path / "plan.json")
        assert outcome.code == 0, outcome.err
        applied.clear()
        return f"@{tmp_path / 'plan.json'}"

    record = planner.record
    monkeypatch.delenv("PRESK_VERIFY")
    monkeypatch.setenv("PRESK_THREADS", "1")
    monkeypatch.setenv("PRESK_CACHE", str(tmp_path / "cache"))
    return plan


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "lm.psk").write_text(SOURCE, "utf-8")
    shapes = {"embedding": (12, 24), "mix": (24, 1, 24), "head": (1, 24, 12)}
    draw = np.random.default_rng(0)
    save_file({k: draw.normal(0, 0.3, x) for k, x in shapes.items()}, tmp_path / "w.safetensors")
    return path


def test_serving(cli, model, unusual, applied):
    plan = unusual(model, *SHAPES)
    serve = "serve", model, "--ids", "1 5 2 7 3 3 9", "--tokens", 6, "--json"
    usual = json.loads(cli(*serve).out)["generated"]
    for more in ((), ("--no-cache",)):
        applied.clear()
        outcome = cli(*serve, *more, "--plan", plan)
        assert outcome.code == 0, outcome.err
        assert applied and json.loads(outcome.out)["generated"] == usual


def test_loading(model, unusual, applied):
    planned = presk.load(model, plan=unusual(model, *SHAPES)).generate([1, 5, 2], tokens=9)
    assert applied and planned == presk.load(model).generate([1, 5, 2], tokens=9)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_hub_model_keeps_its_bits(unusual, applied, tmp_path, family):
    from hub_models import random_model

    folder, ids = random_model(tmp_path / "model", family), np.arange(26).reshape(2, 13)
    planned = presk.load(folder, plan=unusual(folder, "--dim", "B=2", "--dim", "T=13"))
    assert planned(ids).tobytes() == presk.load(folder)(ids).tobytes() and applied
    if family == "llama":
        assert planned.generate([1, 5], tokens=9) == presk.load(folder).generate([1, 5], tokens=9)


def test_training(cli, net, unusual, applied, tmp_path):
    plan = unusual("net.psk", "--step")
    usual = losses(trained(cli, "--realize", "f32"))
    assert losses(trained(cli, "--plan", plan)) == usual and applied


@pytest.mark.parametrize(
    "command",
    [
        "bench --plan-only --repeat 1",
        "explain --no-exact --format json -o {out}",
        "memory",
        "export --target llvm --no-exact -o {out}",
    ],
)
def test_the_other_commands(cli, model, unusual, applied, tmp_path, command):
    name, *flags = command.format(out=tmp_path / "out").split()
    outcome = cli(name, model, *SHAPES, *flags, "--plan", unusual(model, *SHAPES))
    assert outcome.code == 0, outcome.err
    assert applied
