"""The compiled step: against PyTorch, the exact interpreter, and its own other forms."""

from pathlib import Path

import numpy as np
import pytest

from presk.driver.options import Options, StepOptions
from presk.support.diagnostics import PreskError
from presk.support.keys import child, key
from presk.train.step import Step

SOURCE = """
const RATE : f64 = 0.25
dim B
module Layer {
  param w : ℝ[5, 5]  init = xavier_uniform
  param b : ℝ[5]     init = zeros
  fn apply(input : (ℝ[batch: B, seq: 3, c: 5], key)) -> (ℝ[batch: B, seq: 3, c: 5], key) uses Rand =
    let (x, k) = input
    let (own, rest) = split_key(k)
    (x + dropout(RATE, own, tanh(x · w + b)), rest)
}
module Net {
  param table : ℝ[vocab: 7, c: 5]  init = normal(std = 1.0)
  use layers : stack{2}(Layer)
  fn apply(k : key, ids : idx[7][batch: B, seq: 3]) -> ℝ[batch: B, seq: 3, vocab: 7] uses Rand =
    let (h, _) = layers.apply((embed(table, ids), k))
    ein[batch, seq, vocab](h * table)
}
fn forward(θ : params Net, k : key, ids : idx[7][batch: B, seq: 3])
    -> ℝ[batch: B, seq: 3, vocab: 7] uses Rand = Net.apply(θ, k, ids)
fn loss(θ : params Net, k : key, batch : (idx[7][batch: B, seq: 3], idx[7][batch: B, seq: 3]))
    -> ℝ[] uses Rand =
  let (ids, targets) = batch
  mean(cross_entropy(Net.apply(θ, k, ids), targets))
optimizer adamw {
  lr = 0.05
  weight_decay = 0.1
  grad_clip = 0.5
}
training run {
  model = Net
  objective = loss
  optimizer = adamw
}
"""
DRAW = np.random.default_rng(0)
SHAPES = {"θ.table": (7, 5), "θ.layers.w": (2, 5, 5), "θ.layers.b": (2, 5)}
WEIGHTS = {name: DRAW.normal(size=shape) for name, shape in SHAPES.items()}
BATCHES = DRAW.integers(7, size=(20, 2, 4, 3))


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    path = tmp_path_factory.mktemp("step") / "net.psk"
    path.write_text(SOURCE)

    def made(rows=4, threads=1, realize="f64", **options):
        step = Step(path, Options(dims=(("B", rows),), realize=realize, **options), threads)
        step.load(WEIGHTS)
        return step

    return made


def trained(step, count=3):
    return [step.run(BATCHES[t], child(key(0), t), t + 1, count) for t in range(count)]


def state(step):
    leaves = [leaf for tree in (step.weights, step.m, step.v) for leaf in tree.values()]
    return np.array([float(x) for leaf in leaves for x in leaf.flat])


def test_twenty_steps_follow_pytorch_with_a_frozen_and_an_undecayed_leaf(make):
    import torch

    choices = StepOptions("forward", True, frozen=("θ.table",), no_decay=("θ.layers.b",))
    step = make(consts=(("RATE", 0.0),), step=choices)
    table, w, b = (torch.tensor(leaf) for leaf in WEIGHTS.values())
    groups = [{"params": [w.requires_grad_()]}, {"params": [b.requires_grad_()], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.05, weight_decay=0.1)
    for report, (ids, targets) in zip(trained(step, 20), torch.tensor(BATCHES)):
        x = table[ids]
        for layer in range(2):
            x = x + torch.tanh(x @ w[layer] + b[layer])
        loss = torch.nn.functional.cross_entropy((x @ table.T).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_([w, b], 0.5)
        optimizer.step()
        assert (report.loss, report.grad_norm) == pytest.approx((loss.item(), norm.item()), 1e-11)
    for ours, theirs in zip(step.weights.values(), (table, w, b)):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=0, atol=1e-11)


def test_the_backends_and_policies_agree_with_dropout(make):
    steps = [make(), make(threads=3, remat="recompute", backend="kernel")]
    exact = make(backend="interp")
    reports = [trained(step, 2) for step in (*steps, exact)]
    assert reports[0] == reports[1]
    assert len({state(step).tobytes() for step in steps}) == 1
    np.testing.assert_allclose(state(steps[0]), state(exact), rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("backend", [pytest.param("native", marks=pytest.mark.slow), "interp"])
def test_parts_of_a_batch_drop_what_the_whole_does(make, backend):
    whole, parts = make(), make(rows=2, backend=backend, step=StepOptions(rows="B"))
    (report,), drawn = trained(whole, 1), child(key(0), 0)
    losses = [
        parts.accumulate(BATCHES[0, :, first : first + 2], drawn, 0.5, first, 4, first == 0)
        for first in (0, 2)
    ]
    assert np.mean(losses) == pytest.approx(report.loss, 1e-13)
    assert parts.update(1, 1).grad_norm == pytest.approx(report.grad_norm, 1e-13)
    np.testing.assert_allclose(state(parts), state(whole), rtol=1e-9, atol=1e-13)


def test_evaluation_drops_nothing_and_changes_nothing(make):
    step, plain = make(), make(backend="interp", consts=(("RATE", 0.0),))
    before = state(step)
    assert step.evaluate(BATCHES[0]) == pytest.approx(trained(plain, 1)[0].loss, 1e-13)
    assert (state(step) == before).all()


def test_a_step_that_is_not_finite_leaves_the_state(make):
    step = make()
    trained(step, 1)
    step.weights["θ.table"] *= 1e200
    before = state(step)
    assert not trained(step, 1)[0].finite
    assert (state(step) == before).all()


@pytest.mark.slow
def test_the_culprit_is_the_first_operation_to_overflow(make):
    assert make(backend="interp").culprit(BATCHES[0], key(0)) is None
    step = make()
    step.weights["θ.table"] *= 1e200
    operation, origin = step.culprit(BATCHES[0], key(0))
    assert operation == "contract" and "ein[" in SOURCE.splitlines()[origin.span.line - 1]


@pytest.mark.slow
def test_a_narrow_default_keeps_the_state_in_its_format(make):
    step, wide = make(realize="bf16"), make()
    losses = [[report.loss for report in trained(each)] for each in (step, wide)]
    assert losses[0] == pytest.approx(losses[1], 0.05)
    assert not (state(step).astype(np.float32).view(np.uint32) & 0xFFFF).any()


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (StepOptions(frozen=("θ.tabel",)), "no parameter `θ.tabel`"),
        (StepOptions("forward"), "returns no scalar"),
        (StepOptions("loss", True), "returns no logits"),
        (StepOptions("los"), "no function `los`"),
    ],
)
def test_what_cannot_be_trained_is_refused(make, choices, message):
    with pytest.raises(PreskError, match=message):
        make(step=choices)


@pytest.mark.slow
def test_a_transformer_follows_pytorch_with_the_same_bits_on_any_threads(monkeypatch):
    import torch

    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    import race_training as race

    shape = race.Shape(layers=2, width=48, heads=2, tokens=150, batch=3, dropout=0.0, steps=3)
    batches = [race.draw_batch(shape) for _ in range(shape.steps)]
    steps = [race.presk_step(shape, threads) for threads in (1, 2, 5)]
    steps.append(race.presk_step(shape, 2, remat="recompute"))
    losses = [[s.run(b, key(0), t + 1, 3).loss for t, b in enumerate(batches)] for s in steps]
    assert len({state(step).tobytes() for step in steps}) == 1
    monkeypatch.setattr(torch, "compile", lambda model: model)
    train, _ = race.torch_engine(shape, torch.get_num_threads())
    assert losses[0] == pytest.approx(list(map(train, batches)), 1e-5)
