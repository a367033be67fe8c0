"""The cached step against the whole function, for programs that never mention a cache."""

import numpy as np
import pytest

from presk.dialects.core.structure import only_function
from presk.driver.compilation import Compilation
from presk.interp import run_function, to_float64
from presk.runtime.arena import aligned_zeros
from presk.runtime.executable import Executable
from presk.runtime.sequence import Sequence
from presk.support import step
from presk.support.diagnostics import NotCausalError, PreskError
from presk.support.seeded import draw_inputs

SOURCE = """
dim T <= 300
type Rows = ℝ[seq: T, c: 3]

fn level() -> ℝ[seq: T, seq2: T] =
  let zero = real(positions(seq: T)) * real(0)
  softmax(axis seq2, ein[seq, seq2](zero * zero), where = causal_mask(seq: T))

fn mean_of(p : ℝ[seq: T, seq2: T], x : Rows) -> Rows = ein[seq, c](p * x)
fn running_mean(x : Rows) -> Rows = mean_of(level(), x)

fn delayed(x : Rows) -> Rows = concat(axis seq, real(0) * origin(), x)[seq: 0..T]
fn origin() -> ℝ[seq: 1, c: 3] = ein[seq, c](real(positions(seq: 1)) * real(positions(c: 3)))
fn difference(x : Rows) -> Rows = x - delayed(tanh(delayed(x)))

fn valid_window(x : ℝ[seq: T + 2, c: 3]) -> Rows =
  x[seq: 0..T] + real(2) * x[seq: 1..T + 1] - exp(x)[seq: 2..T + 2]

module Convolution {
  param start : ℝ[seq: 2, c: 3]  init = normal(std = 1.0)
  param a, b, c : ℝ[3, c: 3]  init = xavier_uniform
  fn apply(x : Rows) -> Rows =
    let long = concat(axis seq, start, x)
    tanh(long[seq: 0..T] · a + long[seq: 1..T + 1] · b + long[seq: 2..T + 2] · c)
}

fn unnamed(x : ℝ[3, T]) -> ℝ[3, T] = x
fn square(x : ℝ[T, T]) -> ℝ[seq: T, seq2: T] = x

module Attention {
  param q, k, v : ℝ[3, c: 3]  init = xavier_uniform

  fn apply(x : Rows) -> Rows =
    let p = softmax(axis seq2, ein[seq, seq2]((x · q) * (x · k)), where = causal_mask(seq: T))
    x + ein[seq, c](p * (x · v))

  fn by_products(x : Rows) -> Rows =
    let scores = square((x · q) · unnamed(ein[c, seq](x · k)))
    softmax(axis seq2, scores, where = causal_mask(seq: T)) · (x · v)

  fn transposed(x : Rows) -> Rows =
    let scores = ein[seq2, seq]((x · q) * (x · k))
    let p = softmax(axis seq2, scores, where = causal_mask(seq: T))
    ein[seq, c](ein[c, seq](p * (x · v)))

  fn by_hand(x : Rows) -> Rows =
    let weights = level() * exp(ein[seq, seq2]((x · q) * (x · k)))
    mean_of(weights, x · v) / sum(axis seq2, weights)

  fn with_distance(x : Rows) -> Rows =
    let t = real(positions(seq: T))
    let one = t * real(0) + real(1)
    let distance = ein[seq, seq2](t * one) - ein[seq, seq2](one * t)
    let scores = ein[seq, seq2](x * x) - distance / real(8)
    softmax(axis seq2, scores, where = causal_mask(seq: T)) · (x · v)

  fn differential(x : Rows) -> Rows =
    let p = softmax(axis seq2, ein[seq, seq2]((x · q) * x), where = causal_mask(seq: T))
    mean_of(sqrt(p) - real(0.5) * level(), x · v)

  fn squared(x : Rows) -> Rows =
    let p = softmax(axis seq2, ein[seq, seq2](x * (x · k)), where = causal_mask(seq: T))
    mean_of(p, mean_of(p, x))
}

module Layer {
  use attention : Attention
  use convolution : Convolution
  fn apply(x : Rows) -> Rows = convolution.apply(attention.apply(x))
}

module Tower {
  use layers : stack{2}(stack{2}(Layer))
  fn apply(x : Rows) -> Rows = layers.apply(x)
}

module Pair {
  use attention : Attention
  fn apply(both : (Rows, Rows)) -> (Rows, Rows) =
    let (x, y) = both
    (y, attention.apply(x) - y)
}

module Reversible {
  use pairs : stack{3}(Pair)
  fn apply(x : Rows) -> Rows =
    let (a, b) = pairs.apply((x, sin(x)))
    a * b
}

fn newest(x : Rows) -> ℝ[c: 3] = exp(running_mean(x)[seq: -1])

fn centred(x : Rows) -> Rows = x - mean(axis seq, x)
fn unmasked(x : Rows) -> Rows = softmax(axis seq2, ein[seq, seq2](x * x)) · x
fn by_columns(x : Rows) -> Rows =
  softmax(axis seq, ein[seq, seq2](x * x), where = causal_mask(seq: T)) · x
fn both_ways(x : Rows) -> Rows = (level() + square(ein[seq2, seq](level()))) · x
fn from_the_end(x : Rows) -> Rows = x - x[seq: -1]
fn ahead(x : Rows) -> Rows = concat(axis seq, x, origin())[seq: 1..T + 1]
fn by_length(x : Rows) -> Rows = x / real(T)
fn drawn(k : key, x : Rows) -> idx[3][seq: T] uses Rand = sample(k, x)
fn shaken(k : key, x : Rows) -> Rows uses Rand =
  running_mean(x * one_hot(sample(k, real(positions(c: 3)))))

fn counted(ids : idx[16][seq: T]) -> ℝ[seq: T] =
  let value = real(ids) + real(positions(seq: T))
  ein[seq](level() * value)

fn batched(ids : idx[16][batch: 2, seq: T]) -> ℝ[batch: 2, seq: T] =
  let value = real(ids) + real(positions(seq: T))
  ein[batch, seq](level() * value)
"""

LENGTH = 21


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("cache") / "causal.psk"
    path.write_text(SOURCE, "utf-8")
    return Compilation(path)


class Both:
    """An entry whose last formal is the sequence, compiled whole and as a step."""

    def __init__(self, program, entry, length=LENGTH):
        self.whole = program.with_options(entry=entry)
        signature = self.whole.signature
        self.input = signature.formals[-1].spec
        self.lead = int(self.input.axes[0][1].offset)
        self.fixed = draw_inputs(signature, 0, {"T": length - self.lead})
        self.rows = self.fixed.pop(self.input.name)
        self._uncached = Executable(self.whole.artifact, 1)
        self._step = Executable(self.whole.with_options(cached=True).artifact, 2)

    def uncached(self, rows):
        arguments = {**self.fixed, self.input.name: rows}
        return self._uncached.run(arguments, {"T": len(rows) - self.lead})[0]

    def exact(self):
        arguments = {**self.fixed, self.input.name: self.rows}
        dims = {"T": len(self.rows) - self.lead}
        return to_float64(run_function(only_function(self.whole.core), arguments, dims, 80)[0])

    def sequence(self):
        return Sequence(self._step, self.fixed)

    def in_pieces(self, size):
        """The result at every position that has one."""
        sequence, name = self.sequence(), self.input.name
        results = [sequence.feed({name: self.rows[: self.lead + 1]})[0]]
        for start in range(self.lead + 1, len(self.rows), size):
            results.append(sequence.feed({name: self.rows[start : start + size]}, every=True)[0])
        return np.concatenate(results)


def bits(array):
    return np.ascontiguousarray(array).view(np.uint32)


@pytest.mark.parametrize(
    "entry",
    [
        "running_mean",
        "difference",
        "valid_window",
        "Convolution.apply",
        "Attention.apply",
        "Attention.by_products",
        "Attention.transposed",
        "Attention.by_hand",
        "Attention.with_distance",
        "Attention.differential",
        "Attention.squared",
        "Tower.apply",
        "Reversible.apply",
    ],
)
def test_the_step_gives_the_bits_of_the_whole_function_in_pieces_of_any_size(program, entry):
    both = Both(program, entry)
    whole = both.uncached(both.rows)
    np.testing.assert_allclose(whole, both.exact(), rtol=1e-4, atol=1e-4)
    for size in (1, 2, 7, LENGTH):
        np.testing.assert_array_equal(bits(both.in_pieces(size)), bits(whole))


def test_sums_count_by_position_past_the_end_of_a_chain_of_128(program):
    both = Both(program, "Attention.by_hand", 270)
    for size in (1, 100):
        np.testing.assert_array_equal(bits(both.in_pieces(size)), bits(both.uncached(both.rows)))


def test_a_result_read_at_the_last_position_is_that_of_each_prefix(program):
    both = Both(program, "newest")
    prefixes = np.stack([both.uncached(both.rows[:n]) for n in range(1, LENGTH + 1)])
    np.testing.assert_array_equal(bits(both.in_pieces(4)), bits(prefixes))


def test_a_window_refuses_a_sequence_too_short_for_it(program):
    both = Both(program, "valid_window")
    with pytest.raises(PreskError, match="needs 3 positions"):
        both.sequence().feed({"x": both.rows[:2]})


@pytest.mark.pitfall
def test_two_prompts_go_on_alike_with_and_without_the_cache(program):
    both = Both(program, "counted")
    sequences = both.sequence(), both.sequence()
    prompts = np.array([3, 6, 9]), np.array([3])
    for sequence, prompt in zip(sequences, prompts):
        sequence.feed({"ids": prompt})
    assert [s.feed({"ids": np.array([12])})[0].item() for s in sequences] == [9, 8]
    assert [both.uncached(np.append(prompt, 12))[-1] for prompt in prompts] == [9, 8]


@pytest.mark.pitfall
def test_two_prompts_go_on_alike_in_one_batch(program):
    padded = np.array([[3, 6, 9, 12], [3, 12, 15, 15]])
    whole = Executable(program.with_options(entry="batched").artifact, 1)
    assert whole.run({"ids": padded}, {"T": 4})[0][[0, 1], [3, 1]].tolist() == [9, 8]

    # One table holds the rows of both sequences, in any order.
    artifact = program.with_options(entry="counted", cached=True).artifact
    dims = {step.SEQUENCES: 2, step.CAPACITY: 64, step.PAST: 64, step.PICKED: 2}
    state = {b.name: aligned_zeros(b.size(dims)) for b in artifact.with_role("state")}

    def feed(*rows):
        table = dict(zip((step.SLOTS, step.POSITIONS, "ids"), np.array(rows).T))
        arguments = {**state, **table, step.PICKS: np.array([0, 1])}
        return Executable(artifact, 2).run(arguments, {**dims, step.ROWS: len(rows)})[0]

    feed((0, 0, 3), (1, 0, 3), (0, 1, 6), (0, 2, 9))
    assert feed((0, 3, 12), (1, 1, 12)).tolist() == [9, 8]


def test_the_step_stops_at_the_declared_bound(program):
    both = Both(program, "counted")
    sequence = both.sequence()
    sequence.feed({"ids": np.zeros(300, int)})
    with pytest.raises(PreskError, match=r"E7001.*300"):
        sequence.feed({"ids": np.zeros(1, int)})


@pytest.mark.parametrize(
    ("entry", "operation", "why"),
    [
        ("centred", "mean(axis seq, x)", "sequence|later"),
        ("unmasked", "softmax(axis seq2, ein[seq, seq2](x * x))", "later"),
        ("by_columns", "softmax(axis seq, ein[seq, seq2](x * x), where", "later"),
        ("both_ways", "(level() + square", "later"),
        ("from_the_end", "x - x[seq: -1]", "last position"),
        ("ahead", "concat(axis seq, x, origin())", "later|length"),
        ("by_length", "real(T)", "length"),
        ("drawn", "sample(k, x)", "draws"),
        ("shaken", "x * one_hot(", "key"),
    ],
)
def test_a_function_that_is_not_causal_is_refused_at_the_operation(program, entry, operation, why):
    with pytest.raises(NotCausalError, match=why) as refusal:
        _ = program.with_options(entry=entry, cached=True).core
    span = refusal.value.diagnostics[0].labels[0].span
    assert SOURCE.encode()[span.start : span.end].decode().startswith(operation)
