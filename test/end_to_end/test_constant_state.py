"""Cached steps with scans, rings and padding, against the whole function."""

from functools import cached_property
from itertools import pairwise

import numpy as np
import pytest

import presk
from presk.dialects.core.structure import only_function
from presk.driver.compilation import Compilation
from presk.interp import run_function, to_float64
from presk.runtime.arena import aligned_zeros
from presk.runtime.executable import Executable
from presk.runtime.sequence import Sequence
from presk.support import step
from presk.support.diagnostics import NotCausalError, PreskError
from presk.support.seeded import draw_inputs

NARROW_CACHE = {"default": "f32", "order": {"kind": "standard"}, "fma": True, "cache": "f16"}
SOURCE = """
import "std/nn" as nn

dim T
type Rows = ℝ[seq: T, c: 3]

fn cell(h : ℝ[c: 3], x : ℝ[c: 3], w : ℝ[3, c: 3]) -> (ℝ[c: 3], ℝ[c: 3]) =
  (tanh(h · w + x), h * x)

module Recurrent {
  param w : ℝ[3, c: 3]  init = xavier_uniform
  param first : ℝ[c: 3]  init = normal(std = 1.0)
  fn apply(x : Rows) -> Rows =
    let smooth = mean(axis k, window(axis seq, k: 3, pad(axis seq, before: 2, x)))
    let (_, y) = scan(axis seq, first, smooth, λ (h, row). cell(h, row, w))
    x + y
}

module Sliding {
  param q, k, v : ℝ[3, c: 3]  init = xavier_uniform
  fn apply(x : Rows) -> Rows =
    let turned = x * cos(real(positions(seq: T)))
    let distance = real(positions(seq: T) > positions(seq2: T))
    let scores = ein[seq, seq2]((turned · q) * (turned · k)) - distance
    x + softmax(axis seq2, scores, where = causal_mask(seq: T, window: 150)) · (x · v)
}

module Layer {
  use recurrent : Recurrent
  use sliding : Sliding
  fn apply(x : Rows) -> Rows = sliding.apply(recurrent.apply(x))
}

module Tower {
  use layers : stack{2}(Layer)
  fn apply(x : Rows) -> Rows = layers.apply(x)
}

fn mixed(x : Rows) -> Rows =
  let (top, places) = top_k(axis c, k: 2, cumsum(axis c, x))
  let sums = cumsum(axis seq, x) * sum(axis k, top * real(places))
  softmax(axis seq2, ein[seq, seq2](x * x), where = causal_mask(seq: T)) · sums

fn latest(x : Rows) -> ℝ[c: 3] =
  let (last, _) = scan(axis seq, zeros(c: 3), x, λ (h, row). (h * real(0.5) + row, ()))
  sin(last)

fn padded(ids : idx[16][batch: 2, seq: T], keep : bool[batch: 2, seq: T]) -> ℝ[batch: 2, seq: T] =
  let p = softmax(axis seq2, zeros(batch: 2, seq: T, seq2: T), where = nn.padded_causal_mask(keep))
  ein[batch, seq](p * (real(ids) + nn.kept_positions(keep)))

fn as_keys(m : bool[T]) -> bool[seq2: T] = m
fn unguarded(x : ℝ[seq: T], is_token : bool[seq: T]) -> ℝ[seq: T] =
  let seen = and(causal_mask(seq: T), as_keys(is_token))
  softmax(axis seq2, zeros(seq: T, seq2: T), where = seen) · cumsum(axis seq, x)

fn outputs(pair : (ℝ[c: 3], Rows)) -> Rows =
  let (_, all) = pair
  all
fn backwards(x : Rows) -> Rows = outputs(scan_back(axis seq, zeros(c: 3), x, λ (h, r). (r, h)))
fn peeking(x : Rows) -> Rows = loop(i: T, x, λ (y, i). y + x[seq: i])
fn from_the_last(x : Rows) -> Rows = x - latest(x)
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("state") / "causal.psk"
    path.write_text(SOURCE, "utf-8")
    return Compilation(path)


class Both:
    """An entry whose last formal is `x`, compiled whole and as a step."""

    def __init__(self, program, entry, length, **options):
        self.whole = program.with_options(entry=entry, **options)
        self.cached = self.whole.with_options(cached=True)
        self.fixed = draw_inputs(self.whole.signature, 0, {"T": length})
        self.x, self.step = self.fixed.pop("x"), Executable(self.cached.artifact, 1)

    @cached_property
    def _uncached(self):
        return Executable(self.whole.artifact, 1)

    def uncached(self, x):
        return self._uncached.run({**self.fixed, "x": x}, {"T": len(x)})[0]

    def in_pieces(self, size):
        sequence, starts = Sequence(self.step, self.fixed), range(0, len(self.x), size)
        return np.concatenate([sequence.feed({"x": self.x[n : n + size]}, True)[0] for n in starts])


@pytest.fixture(scope="module")
def tower(program):
    return Both(program, "Tower.apply", 1700)


def test_scans_and_rings_give_the_bits_of_the_whole_function(tower):
    whole = tower.uncached(tower.x)
    assert np.isfinite(whole).all()
    for size in (1, 7, 1700):
        assert tower.in_pieces(size).tobytes() == whole.tobytes()


def test_their_memory_does_not_grow(tower):
    shapes = [length for buffer in tower.cached.artifact.buffers for length in buffer.shape]
    assert {name for length in shapes for name in length.variables} == {
        *(step.ROWS, step.PICKED, step.SEQUENCES)
    }
    sequence = Sequence(tower.step, tower.fixed)
    for _ in range(6):
        sequence.feed({"x": tower.x})
    assert sequence.length > 10_000 and not sequence._fed


def test_the_rows_of_two_sequences_share_a_table(tower):
    dims = {step.SEQUENCES: 2, step.CAPACITY: 64, step.PAST: 64, step.ROWS: 5, step.PICKED: 5}
    states = tower.cached.artifact.with_role("state")
    arguments = {b.name: aligned_zeros(b.size(dims)) for b in states} | tower.fixed
    slots, positions = np.array([1, 0, 1, 1, 0]), np.array([0, 0, 1, 2, 1])
    table = {step.SLOTS: slots, step.POSITIONS: positions, step.PICKS: np.arange(5)}
    found = tower.step.run({**arguments, **table, "x": tower.x[:5]}, dims)[0]
    for slot in (0, 1):
        assert (
            found[slots == slot].tobytes() == tower.uncached(tower.x[:5][slots == slot]).tobytes()
        )


def test_the_step_has_the_exact_meaning_of_the_whole_function(program):
    whole = program.with_options(entry="Layer.apply")
    arguments = draw_inputs(whole.signature, 0, {"T": 3})
    (wanted,) = run_function(only_function(whole.core), arguments, {"T": 3}, 80)
    function = only_function(whole.with_options(cached=True).core)
    dims = {step.SEQUENCES: 1, step.CAPACITY: 3, step.PAST: 3, step.ROWS: 3, step.PICKED: 3}
    arguments |= {step.SLOTS: [0] * 3, step.POSITIONS: range(3), step.PICKS: range(3)}
    for value, argument in function.arguments.items():
        shape = [length.evaluate(dims) for length in value.type.data.lengths]
        arguments.setdefault(argument.name, np.full(shape, np.nan))
    found = run_function(function, arguments, dims, 80)[0]
    np.testing.assert_allclose(to_float64(found), to_float64(wanted), rtol=1e-15)


@pytest.mark.parametrize(
    ("entry", "realize"),
    [("mixed", "f32"), pytest.param("Tower.apply", "bf16", marks=pytest.mark.slow)],
)
def test_other_programs_and_formats_keep_their_bits(program, entry, realize):
    both = Both(program, entry, 140, realize=realize)
    assert both.in_pieces(3).tobytes() == both.uncached(both.x).tobytes()


def test_the_last_state_of_a_scan_is_that_of_each_prefix(program):
    both = Both(program, "latest", 5)
    prefixes = np.stack([both.uncached(both.x[:n]) for n in range(1, 6)])
    assert both.in_pieces(2).tobytes() == prefixes.tobytes()


@pytest.mark.pitfall
def test_padding_on_either_side_changes_no_result(program):
    whole = program.with_options(entry="padded")
    uncached, cached = (Executable(c.artifact, 1) for c in (whole, whole.with_options(cached=True)))
    for short in ([0, 0, 3, 12], [3, 0, 0, 12]):
        ids = np.array([[3, 6, 9, 12], short])
        assert uncached.run({"ids": ids, "keep": ids > 0}, {"T": 4})[0][:, -1].tolist() == [9, 8]
        sequence = Sequence(cached, {})
        for rows in np.split(ids.T, [3]):
            (found,) = sequence.feed({"ids": rows, "keep": rows > 0})
        assert found.tolist() == [[9, 8]]


def test_a_fully_masked_row_fails_a_step_and_ends_its_sequence(program):
    artifact = program.with_options(entry="unguarded", cached=True).artifact
    sequence = Sequence(Executable(artifact, 1), {})
    with pytest.raises(PreskError, match="fully masked"):
        sequence.feed({"x": [1.0, 2.0], "is_token": [False, True]})
    with pytest.raises(PreskError, match="start a new one"):
        sequence.feed({"x": [1.0], "is_token": [True]})


@pytest.mark.parametrize(
    ("entry", "why"),
    [
        ("backwards", "a later one"),
        ("peeking", "whole sequence"),
        ("from_the_last", "last position"),
    ],
)
def test_a_scan_that_is_not_causal_is_refused(program, entry, why):
    with pytest.raises(NotCausalError, match=why):
        _ = program.with_options(entry=entry, cached=True).core


@pytest.mark.slow
@pytest.mark.parametrize("realize", ["f32", NARROW_CACHE])
def test_mistral_decodes_past_the_end_of_its_ring(tmp_path, realize):
    import torch
    import transformers
    from hub_models import VOCAB, random_model

    folder = random_model(tmp_path, "mistral", sliding_window=200, max_position_embeddings=4096)
    model, ids = presk.load(folder, realize=realize, threads=2), np.arange(1000) ** 2 % VOCAB
    whole, sequence = model(ids[None])[0], model.sequence()
    for start, end in pairwise((0, 700, 701, 895, 896, 897, 1000)):
        assert sequence.feed(ids[start:end].tolist()).tobytes() == whole[end - 1].tobytes()
    with torch.no_grad():
        peer = transformers.AutoModelForCausalLM.from_pretrained(folder)
        wanted = peer(torch.tensor(ids[None])).logits[0].numpy()
    assert abs(whole - wanted).max() < (1e-4 if realize == "f32" else 2e-2) * abs(wanted).max()
