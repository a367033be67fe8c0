"""Rewrites keep a program's meaning, and make its weights cheaper to round."""

import json
from dataclasses import replace

import numpy as np
import pytest
from xdsl.context import Context

import presk
from presk.dialects.core.structure import only_function
from presk.driver.blame import first_non_finite
from presk.driver.compilation import Compilation
from presk.driver.executors import load
from presk.driver.options import Options
from presk.interp import run_function, to_float64
from presk.passes.core.rewrite import RewritePass
from presk.runtime.sequence import Sequence
from presk.runtime.weights import Weights
from presk.support.diagnostics import PreskError, UsageError
from presk.tune.folding import Change, hadamard
from presk.tune.plan import prepare
from presk.tune.rounding import NOISE
from presk.tune.statistics import collect

SOURCE = """
const D = 64
const V = 96
dim T

module Block {
  param offset : ℝ[model: D]  init = normal(std = 1.0)
  param gate : ℝ[model: D, hidden: D]  init = normal(std = 1.0)
  param up : ℝ[hidden: D, model: D]  init = normal(std = 1.0)
  param down : ℝ[hidden: D, model: D]  init = normal(std = 1.0)

  fn apply(x : ℝ[seq: T, model: D]) -> ℝ[seq: T, model: D] =
    let y = x + offset
    let h = tanh(ein[seq, hidden](y * gate)) * ein[seq, hidden](up * y)
    x + ein[seq, model](h * down)
}

module Net {
  param table : ℝ[vocab: V, model: D]  init = normal(std = 1.0)
  use blocks : stack{2}(Block)

  fn apply(ids : idx[V][seq: T]) -> ℝ[seq: T, vocab: V] =
    ein[seq, vocab](blocks.apply(embed(table, ids)) * table)
}

fn forward(θ : params Net, ids : idx[V][seq: T]) -> ℝ[seq: T, vocab: V] = Net.apply(θ, ids)

fn linear(w : ℝ[64, 3], x : ℝ[T, 64]) -> ℝ[T, 3] = -(x · w * real(2))

fn choose(θ : params Net, ids : idx[V][seq: T]) -> idx[V][] =
  argmax(forward(θ, ids)[seq: 0] / real(2))

fn twice(w : ℝ[64, 64], x : ℝ[T, 64]) -> ℝ[T, 64] = x · w · w
"""
TABLE, GATE, UP, DOWN = "θ.table", "θ.blocks.gate", "θ.blocks.up", "θ.blocks.down"
PLAIN = {"default": "f32", "order": {"kind": "standard"}, "fma": True}
NO_FILE = {"codes": {"file": "none", "sha256": "0" * 64}}
IDS = np.random.default_rng(0).integers(0, 96, (5, 256))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("rewrites") / "net.psk").write_text(SOURCE)
    return str(path)


@pytest.fixture(scope="module")
def leaves():
    """Inputs have a large mean and a few large channels, as those of real models do."""
    normal = np.random.default_rng(1).standard_normal
    sizes = np.where(np.arange(64) % 16, 0.12, 0.6)
    leaves = {name: normal((2, 64, 64)) / 12 for name in (GATE, UP, DOWN)}
    leaves |= {TABLE: (normal((96, 64)) + normal(64)) * sizes, "θ.blocks.offset": normal((2, 64))}
    return {name: leaf.astype(np.float32) for name, leaf in leaves.items()}


def rewritten(path, rewrites, entry="forward"):
    record = json.dumps(PLAIN | NO_FILE | {"rewrites": rewrites})
    return Compilation(path, Options(entry, realize=record))


def exactly(module, arguments):
    arguments = arguments | {"ids": IDS[0, :2]}
    return to_float64(run_function(only_function(module), arguments, {"T": 2}, 96)[0])


def log_softmax(logits):
    logits = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def folded(leaves, names, balance=False, rotate=1, centre=False):
    """The tensors of a rewrite whose mean, gain and centre are random."""
    random, tensors = np.random.default_rng(2), {}
    for layer in [None] if names == [TABLE] else [0, 1]:
        mean, gain = random.normal(size=64) * balance, random.uniform(0.5, 2, 64) ** balance
        change = Change(mean, gain, rotate, random.normal(size=64) * centre)
        new = {names[0] + "$mean": mean, names[0] + "$gain": gain}
        new[names[0] + "$centre"] = change.centre
        for name in names:
            turn = np.transpose if name in (TABLE, UP) else np.asarray
            matrix = turn(leaves[name] if layer is None else leaves[name][layer])
            new |= {name: turn(change.weights(matrix)), name + "$bias": change.bias(matrix)}
        tensors = new if not layer else {n: np.stack([tensors[n], new[n]]) for n in new}
    return tensors | {names[0] + "$rotation": hadamard(rotate)}


@pytest.mark.parametrize(
    ("names", "how"),
    [
        ([GATE, UP], {"balance": True}),
        ([UP], {"rotate": 32}),
        ([DOWN], {"balance": True, "rotate": 8}),
        ([TABLE], {"rotate": 4}),
        ([TABLE], {"centre": True}),
        ([TABLE], {"balance": True, "rotate": 64, "centre": True}),
    ],
)
def test_a_rewrite_is_exact(path, leaves, names, how):
    compilation = rewritten(path, [{"weights": names, **how}])
    expected = exactly(module := compilation.core, leaves)
    RewritePass(compilation.options.realize).apply(Context(), module)
    module.verify()
    found = exactly(module, leaves | folded(leaves, names, **how))
    if how.get("centre"):
        assert np.abs(found - expected).min() > 1e-3
        found, expected = log_softmax(found), log_softmax(expected)
    np.testing.assert_allclose(found, expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("entry", "rewrite", "message"),
    [
        ("forward", {"weights": ["blocks.offset"]}, "is no matrix that one product"),
        ("forward", {"weights": ["nothing"]}, "`nothing` is no matrix"),
        ("twice", {"weights": ["w"]}, "is no matrix that one product"),
        ("forward", {"weights": [GATE, DOWN]}, "do not multiply the same input"),
        ("forward", {"weights": [GATE], "rotate": 128}, "do not divide a sum of 64"),
        ("linear", {"weights": ["w"], "centre": True}, "whose outputs are logits"),
    ],
)
def test_a_rewrite_that_does_not_apply_is_refused(path, entry, rewrite, message):
    with pytest.raises(PreskError, match=message):
        rewritten(path, [rewrite], entry).final("realize")


def test_logits_may_be_centred_where_only_a_choice_reads_them(path):
    module = rewritten(path, [{"weights": [TABLE], "centre": True}], "choose").final("realize")
    assert TABLE + "$centre" in [each.name for each in only_function(module).arguments.values()]


def test_statistics_of_a_linear_function(path):
    x = np.random.default_rng(3).normal(5, 2, (300, 64)).astype(np.float32)
    weights, batches = Weights({"w": x[:64, :3]}), [({"x": x[:100]}, {"T": 100})]
    batches.append(({"x": x[100:]}, {"T": 200}))
    (group,) = collect(path, Options("linear"), weights, batches, logits=False)
    mean, covariance = group.moments[0].result()
    assert group.readers[0].sensitivity.tolist() == [[4 * 300] * 3]
    np.testing.assert_allclose(mean, x.mean(0), rtol=1e-5)
    np.testing.assert_allclose(covariance, np.cov(x.T, ddof=0), atol=1e-4)


@pytest.fixture(scope="module")
def plan(path, leaves):
    batches = [({"ids": ids}, {"T": 256}) for ids in IDS[1:]]
    return prepare(path, Options("forward"), Weights(leaves), batches, logits=True, group=32)


def compiled(path, leaves, record, cached=False):
    weights, realize = Weights(leaves), json.dumps(record)
    options = Options("forward", realize=realize, cached=cached)
    artifact = Compilation(path, replace(options, weights=weights.formats(realize))).artifact
    return load(artifact), weights.packed(artifact)


def logits(path, leaves, record):
    executable, packed = compiled(path, leaves, record)
    return executable.run(packed | {"ids": IDS[0]}, {"T": 256})[0]


def test_a_plan_beats_nearest_and_foresees_its_error(path, leaves, plan, tmp_path):
    def divergence(record):
        return (np.exp(exact) * (exact - log_softmax(logits(path, leaves, record)))).sum(-1).mean()

    exact = log_softmax(logits(path, leaves, PLAIN))
    record = plan.realize({item.key: 4 for item in plan.items}, tmp_path / "codes")
    assert [each["weights"] for each in record["rewrites"]] == [[TABLE], [GATE, UP], [DOWN]]
    found, nearest = divergence(record), divergence(PLAIN | {"quant": record["quant"]})
    assert found < nearest / 4
    assert 1 / 3 < found / sum(item.loss.sum() * NOISE[4] for item in plan.items) < 3


def test_mixed_widths_have_the_same_bits_cached_and_as_arguments(path, leaves, plan, tmp_path):
    bits = {TABLE: np.repeat([8, 3, 3], 32), UP: np.array([5, 6])}
    record = plan.realize(bits, tmp_path / "codes")
    assert record["quant"][TABLE]["bits"] == [[32, 8], [64, 3]]
    whole = logits(path, leaves, record)[:9]
    sequence = Sequence(*compiled(path, leaves, record, cached=True))
    pieces = [sequence.feed({"ids": ids}, every=True)[0] for ids in (IDS[0, :8], IDS[0, 8:9])]
    assert np.array_equal(np.concatenate(pieces), whole)
    arguments = {name.removeprefix("θ."): leaf for name, leaf in leaves.items()}, IDS[0, :9]
    assert np.array_equal(presk.compile(path, "forward", realize=record)(*arguments), whole)
    with pytest.raises(UsageError, match="only the backends native and kernel"):
        presk.compile(path, "forward", realize=record, backend="interp")(*arguments)


def test_an_overflow_is_traced_to_its_source(path, leaves, plan, tmp_path):
    record = json.dumps(plan.realize({GATE: 4, UP: 4}, tmp_path / "codes"))
    arguments = leaves | {DOWN: leaves[DOWN] * np.float32(3e38), "ids": IDS[0, :9]}
    origin = first_non_finite(path, Options("forward", realize=record), arguments, {"T": 9})
    assert "h * down" in SOURCE.splitlines()[origin.span.line - 1]


def test_a_wide_matrix_is_taken_in_pieces_to_the_same_effect(path, leaves, plan, monkeypatch):
    monkeypatch.setattr("presk.tune.plan.COLUMNS", 20)
    batches = [({"ids": ids}, {"T": 256}) for ids in IDS[1:]]
    pieced = prepare(path, Options("forward"), Weights(leaves), batches, logits=True, group=32)
    for ours, theirs in zip(pieced.items, plan.items):
        np.testing.assert_allclose(ours.loss, theirs.loss, rtol=1e-4)
    record = pieced.realize({TABLE: np.repeat([8, 7, 8], 32), GATE: 8, UP: 8}, f"{path}.codes")
    found, exact = (log_softmax(logits(path, leaves, each)) for each in (record, PLAIN))
    assert (np.exp(exact) * (exact - found)).sum(-1).mean() < 0.01


def test_what_was_rounded_before_changes_nothing(plan, tmp_path):
    def digest(bits):
        return plan.realize(bits, tmp_path / "codes")["codes"]["sha256"]

    first, other = digest({TABLE: 4, DOWN: 4}), digest({TABLE: 2, DOWN: np.array([4, 8])})
    assert first == digest({TABLE: 4, DOWN: 4}) != other
