"""Random functions of a sequence: each is refused, or its step agrees with every prefix."""

import random

import numpy as np

from presk.dialects.core.structure import only_function
from presk.dialects.core.types import tensor_of
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.interp import run_function, to_float64
from presk.support import step
from presk.support.diagnostics import NotCausalError
from presk.support.seeded import draw_inputs

LENGTH = 5

PRELUDE = """
dim T
type Rows = ℝ[seq: T, c: 2]
type Square = ℝ[seq: T, seq2: T]
fn rows(x : ℝ[T, 2]) -> Rows = x
fn unnamed(x : ℝ[T, T]) -> ℝ[T, T] = x
fn turned(x : Square) -> Square = unnamed(ein[seq2, seq](x))
fn causal(x : Square) -> Square = softmax(axis seq2, x, where = causal_mask(seq: T))
fn row(x : ℝ[c: 2]) -> ℝ[seq: 1, c: 2] = split(axis c, seq: 1, c: 2, x)
module Net {
  use first : First
  use layers : stack{2}(Layer)
  fn apply(x : Rows) = %s
}
"""

MODULE = """
module %s {
  param w : ℝ[2, c: 2]  init = normal(std = 1.0)
  param v : ℝ[c: 2]  init = normal(std = 1.0)
  param start : ℝ[seq: 2, c: 2]  init = normal(std = 1.0)
  fn apply(x : Rows) -> Rows =
    let y = x
    let s = ein[seq, seq2](x * x)
    %s
    x
}
"""

CAUSAL = [
    "let y = x",
    "let x = tanh(x · w) * y",
    "let x = x + real(positions(seq: T))",
    "let x = concat(axis seq, start, x)[seq: 0..T] - y",
    "let x = sin(concat(axis seq, start, x))[seq: 1..T + 1]",
    "let x = concat(axis seq, row(v), x)[seq: 0..T]",
    "let x = rows(embed(x, positions(seq: T)))",
    "let x = rows(embed(w, argmax(x)))",
    "let x = rows(merge(axis seq, axis u, split(axis seq, seq: T, u: 1, x)))",
    "let x = ein[seq, c](causal(s) * x)",
    "let x = x * sum(axis seq2, causal(s) * s)",
    "let x = x * v",
    "let v = x[seq: 0]",
    "let s = ein[seq, seq2](x * y)",
    "let s = turned(s) + sum(axis c, x)",
    "let s = causal(s) · causal(s)",
    "let x = ein[seq, c](softmax(axis seq2, s, where = causal_mask(seq: T, window: 2)) * x)",
    "let x = x + max(axis seq2, s, where = causal_mask(seq: T, window: 3))",
    "let x = x * sum(axis seq2, where(positions(seq: T) > positions(seq2: T), s, real(0)))",
    "let x = cumsum(axis seq, x) - cumsum(axis c, y)",
    "let (_, x) = scan(axis seq, w[0], (x, y), λ (h, a, b). (tanh(h · w + a), h * b))",
    "let x = loop(i: 2, x, λ (m, i). update(axis c, m, i, sin(m[c: next(i)])))",
    "let (x, _) = top_k(axis c, c: 2, x)",
]
RISKY = [
    "let x = rows(s · x)",
    "let x = rows(turned(causal(s)) · x)",
    "let x = concat(axis seq, x, row(v))[seq: 1..T + 1]",
    "let x = x * x[seq: -1]",
    "let x = x * x[seq: 1]",
    "let x = x - mean(axis seq, x)",
    "let (v, _) = scan(axis seq, v, x, λ (h, a). (h + a, ()))",
    "let (_, x) = scan(axis seq, v, x, λ (h, a). (h + a, h * v))",
    "let (_, x) = scan_back(axis seq, v, x, λ (h, a). (h + a, h))",
    "let x = x[seq: next(positions(seq: T))]",
]
ENDS = ["%s", "%s[seq: -1]", "%s[seq: -2] * x[seq: 0]"]


def source(seed):
    choose = random.Random(seed)

    def body():
        lines = [choose.choice(RISKY if choose.random() < 0.05 else CAUSAL) for _ in range(4)]
        return "\n    ".join(lines)

    result = choose.choice(ENDS) % "layers.apply(first.apply(x))"
    return PRELUDE % result + MODULE % ("First", body()) + MODULE % ("Layer", body())


def stepped(function, weights, x, pieces):
    """The result at the end of each piece. What the state has not been given is NaN."""
    dims = {step.SEQUENCES: 1, step.CAPACITY: 8, step.PAST: 7, step.PICKED: 1}
    state = {
        argument.name: np.full([n.evaluate(dims) for n in tensor_of(value).lengths], np.nan)
        for value, argument in function.arguments.items()
        if argument.role == "state"
    }
    for positions in pieces:
        table = {step.SLOTS: positions * 0, step.POSITIONS: positions}
        arguments = {**weights, **state, **table, step.PICKS: [len(positions) - 1]}
        at = {**dims, step.ROWS: len(positions)}
        result, *following = run_function(function, {**arguments, "x": x[positions]}, at, 64)
        state = dict(zip(state, following))
        yield to_float64(result)[0]


def test_a_step_is_derived_only_where_it_is_right(tmp_path):
    cached = refused = 0
    for seed in range(30):
        (path := tmp_path / f"{seed}.psk").write_text(source(seed), "utf-8")
        whole = Compilation(path, Options(entry="Net.apply"))
        try:
            function = only_function(whole.with_options(cached=True).core)
        except NotCausalError:
            assert any(line in source(seed) for line in RISKY), source(seed)
            refused += 1
            continue
        cached += 1
        weights = draw_inputs(whole.signature, seed, {"T": LENGTH})
        x, pieces = weights.pop("x"), np.split(np.arange(LENGTH), [2, 3])
        for positions, found in zip(pieces, stepped(function, weights, x, pieces)):
            prefix = {**weights, "x": x[: positions[-1] + 1]}
            (wanted,) = run_function(only_function(whole.core), prefix, {"T": len(prefix["x"])}, 64)
            last = to_float64(wanted).reshape(-1, 2)[-1]
            assert np.isfinite(last).all()
            np.testing.assert_allclose(found, last, rtol=1e-9, err_msg=source(seed))
    assert cached >= 15 and refused >= 3
