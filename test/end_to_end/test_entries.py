"""Entries with all they call inlined, against the same mathematics in NumPy and PyTorch."""

import sys

import numpy as np
import pytest

from presk.dialects.core.structure import FoldOp, only_function
from presk.dialects.syntax import origin_of, within_of
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.interp import run_function, to_float64
from presk.support.diagnostics import PreskError
from presk.support.seeded import draw_inputs
from presk.support.signature import Signature, leaves

LIBRARY = """
dim T <= 6
module Table {
  param rows : ℝ[seq: T, c: 2]  init = normal(std = 1.0)
  fn apply(x : ℝ[seq: T, c: 2]) -> ℝ[seq: T, c: 2] = x + rows
  fn total() -> ℝ[] = sum(rows)
  fn first(x : ℝ[seq: T, c: 2]) -> ℝ[seq: T, c: 2] = x + rows[seq: 0..T]
}
module Bounded {
  param unused : ℝ[]
  fn apply(x : ℝ[seq: T]) -> ℝ[seq: T] = x
}
"""

SOURCE = """
import "library.psk" as lib
dim N

module Scale{D : dim} {
  param g : ℝ[D]  init = normal(std = 1.0)
  fn apply(x : ℝ[..., D]) -> ℝ[..., D] = x * g
  fn counting(s : (ℝ[c: D], f64)) -> (ℝ[c: D], f64) =
    let (x, n) = s
    (x * g + real(n), n * 2.0)
  fn last(x : ℝ[c: D], y : ℝ[seq: N]) -> ℝ[c: D] = x * y[seq: -1]
}

module Net {
  use deep : stack{2}(stack{3}(Scale{2}))
  use flat : stack{3}(Scale{2})
  use none : stack{0}(Scale{2})
  param bias : ℝ[c: 2]  init = normal(std = 1.0)
  fn apply(x : ℝ[..., c: 2]) -> ℝ[..., c: 2] = none.apply(deep.apply(x)) + bias
  fn counting(x : ℝ[c: 2], start : f64 = 0.5) -> (ℝ[c: 2], f64) = flat.counting((x, start))
  fn unreached(x : ℝ[c: 2], y : ℝ[seq: N]) -> ℝ[c: 2] = none.last(x, y)
  fn reached(x : ℝ[c: 2], y : ℝ[seq: N]) -> ℝ[c: 2] = flat.last(x, y)
}

fn numbers(x : ℝ[], n : nat = 7, rate : f64 = 0.25) -> (ℝ[], int) =
  (x * real(rate * rate + 1.0) + real(n / 2), n - 10)

fn twice(x : ℝ[n: 2]) -> ℝ[n: 2] =
  let f = λ v. cube(v) + x
  let x = f(x)
  f(x)
fn cube(x : ℝ[n: 2]) -> ℝ[n: 2] = x^3

fn total(θ : params lib.Table) -> ℝ[] = lib.Table.total(θ)
fn table(θ : params lib.Table, x : ℝ[seq: N, c: 2]) -> ℝ[seq: N, c: 2] = lib.Table.apply(θ, x)
fn first(θ : params lib.Table, x : ℝ[seq: N, c: 2]) -> ℝ[seq: N, c: 2] = lib.Table.first(θ, x)
fn bounded(θ : params lib.Bounded, x : ℝ[seq: N]) -> ℝ[seq: N] = lib.Bounded.apply(θ, x)

fn halves{K : dim}(x : ℝ[n: 2 * K]) -> ℝ[n: K] = x[n: 0..K]
fn half(x : ℝ[n: N]) -> ℝ[] = sum(halves(x))
fn ramp() -> ℝ[t: N] = real(positions(t: N))
fn unsolved() -> ℝ[] = sum(ramp())
fn average(x : ℝ[n: N]) -> ℝ[] = mean(x)

fn loss(θ : params Net, batch : ℝ[batch: N, c: 2]) -> ℝ[] = sum(Net.apply(θ, batch))
optimizer adamw {
  lr = 0.1
  weight_decay = 0.01
  grad_clip = 0.5
  schedule = cosine(warmup = 2)
}
training run {
  model = Net
  objective = loss
  optimizer = adamw
}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("entries")
    (folder / "library.psk").write_text(LIBRARY, "utf-8")
    (folder / "main.psk").write_text(SOURCE, "utf-8")
    return Compilation(folder / "main.psk")


def run(compilation, dims=None, **numbers):
    """The drawn inputs, and the results by name."""
    signature, dims = compilation.signature, dims or {}
    signature.check_dims(dims)
    inputs = draw_inputs(signature, 0, dims) | numbers
    arguments = inputs | signature.injected(inputs)
    results = run_function(only_function(compilation.core), arguments, dims)
    names = (leaf.name for leaf in leaves(signature.result))
    return inputs, dict(zip(names, map(to_float64, results)))


def folds(compilation):
    return sum(isinstance(op, FoldOp) for op in compilation.flat.walk())


@pytest.mark.parametrize("unroll", [False, True])
def test_stacks_of_stacks_under_a_prefix(program, unroll):
    net = program.with_options(entry="Net.apply", dims=(("a", 2), ("b", 3)), unroll=unroll)
    given, results = run(net)
    assert list(given) == ["θ.bias", "θ.deep.g", "θ.flat.g", "θ.none.g", "x"]
    assert given["θ.deep.g"].shape == (2, 3, 2)
    expected = given["x"] * given["θ.deep.g"].prod((0, 1)) + given["θ.bias"]
    np.testing.assert_allclose(results["result"], expected, rtol=1e-13)
    assert [name for name, _ in net.signature.result.axes] == ["a", "b", "c"]
    assert folds(net) == (0 if unroll else 2)


def test_a_prefix_of_run_time_lengths(program):
    scale = program.with_options(entry="Scale{2}.apply", prefix_rank=2)
    given, results = run(scale, dict(zip(scale.signature.run_time_dims, (3, 4))))
    assert given["x"].shape == (3, 4, 2)
    np.testing.assert_array_equal(results["result"], given["x"] * given["θ.g"])


def test_a_stack_may_change_a_carried_hyperparameter(program):
    counting = program.with_options(entry="Net.counting")
    given, results = run(counting, start=3.0)
    expected = given["x"]
    for gain, n in zip(given["θ.flat.g"], (3, 6, 12)):
        expected = expected * gain + n
    np.testing.assert_allclose(results["result.0"], expected, rtol=1e-13)
    assert counting.signature.evaluate(given)[counting.signature.result.items[1].step] == 24


def test_the_host_computes_hyperparameters(program):
    numbers = program.with_options(entry="numbers")
    given, results = run(numbers, n=5, rate=3.0)
    assert results["result.0"] == pytest.approx(given["x"] * 10 + 2, rel=1e-15)
    assert numbers.signature.evaluate(given)[numbers.signature.result.items[1].step] == -5


def test_a_lambda_keeps_the_binding_that_it_saw(program):
    given, results = run(program.with_options(entry="twice"))
    x = given["x"]
    np.testing.assert_allclose(results["result"], (x**3 + x) ** 3 + x, rtol=1e-13)


@pytest.mark.parametrize("at_run_time", [False, True])
def test_a_dim_of_a_leaf_is_bound_by_name(program, at_run_time):
    def at(entry, **dims):
        fixed = () if at_run_time else tuple(dims.items())
        return run(program.with_options(entry=entry, dims=fixed), dims)

    given, results = at("total", T=3)
    assert results["result"] == pytest.approx(given["θ.rows"].sum())
    given, results = at("table", T=3, N=3)
    np.testing.assert_array_equal(results["result"], given["x"] + given["θ.rows"])
    given, results = at("first", T=3, N=2)
    np.testing.assert_array_equal(results["result"], given["x"] + given["θ.rows"][:2])
    for entry, length in ("table", 2), ("first", 4):
        with pytest.raises(PreskError, match="E7001"):
            at(entry, T=3, N=length)


@pytest.mark.parametrize(
    ("entry", "good", "bad", "message"),
    [
        ("bounded", 6, 7, r"E7001.*`T`.* of `Bounded.apply` exceeds its bound"),
        ("half", 4, 3, r"E7001.*`K`.* of `halves` is no natural number"),
        ("average", 1, 0, r"E7003.*`mean` is undefined on an empty axis"),
        ("Net.reached", 1, 0, r"E7003.*the index -1"),
    ],
)
def test_conditions_hold_for_fixed_and_run_time_dimensions(program, entry, good, bad, message):
    signature = program.with_options(entry=entry).signature
    assert Signature.from_json(signature.to_json()) == signature
    signature.check_dims({"N": good})
    with pytest.raises(PreskError, match=message):
        signature.check_dims({"N": bad})
    assert program.with_options(entry=entry, dims=(("N", good),)).signature.conditions == ()
    with pytest.raises(PreskError, match=message):
        _ = program.with_options(entry=entry, dims=(("N", bad),)).signature


def test_a_stack_of_no_layers_demands_nothing(program):
    given, results = run(program.with_options(entry="Net.unreached", dims=(("N", 0),)))
    np.testing.assert_array_equal(results["result"], given["x"])


@pytest.mark.parametrize(
    ("entry", "dims", "message"),
    [
        ("twine", (), "no entry `twine`"),
        ("Scale{2}.nothing", (), "no entry"),
        ("Scale{2", (), "no entry"),
        ("Scale.apply", (), "takes 1 natural number"),
        ("Scale{2, 3}.apply", (), "takes 1 natural number"),
        ("Scale{-2}.init", (), "takes 1 natural number"),
        ("Scale{2}.apply", (), "the axes of `...`"),
        ("Scale{2}.apply", (("D", 3), ("b", 1)), "D is 2"),
        ("twice", (("M", 1),), "no dimension `M`"),
        ("unsolved", (), "has no value in this use of"),
    ],
)
def test_a_bad_entry_is_named(program, entry, dims, message):
    with pytest.raises(PreskError, match=f"E7001.*{message}"):
        _ = program.with_options(entry=entry, dims=dims).signature


def test_an_initializer_lists_its_leaves_and_has_no_function(program):
    init = program.with_options(entry="Table.init", dims=(("T", 4),))
    assert [(leaf.name, leaf.shape({})) for leaf in leaves(init.signature.result)] == [
        ("result.rows", (4, 2))
    ]
    assert init.signature.kind == "initializer" and not list(init.core.ops)


def test_the_schedule_warms_up_and_decays(program):
    rate = program.with_options(entry="adamw.lr")
    rates = [run(rate, t=t, total=5)[1]["result"] for t in range(1, 7)]
    np.testing.assert_allclose(rates, [0.05, 0.1, 0.075, 0.025, 0, 0], rtol=1e-15)


def test_a_step_is_that_of_pytorch(program):
    torch = pytest.importorskip("torch")
    given, results = run(program.with_options(entry="adamw.step"))
    paths = ["bias", "deep.g", "flat.g"]
    weights = [torch.tensor(given[f"θ.{path}"], requires_grad=True) for path in paths]
    rate = 0.1 * (1 + np.cos(np.pi / 8)) / 2
    adamw = torch.optim.AdamW(weights, lr=rate, weight_decay=0.01)
    for path, weight in zip(paths, weights):
        weight.grad, m, v = (torch.tensor(given[f"{root}.{path}"]) for root in ("g", "s.0", "s.1"))
        adamw.state[weight] = {"step": torch.tensor(2.0), "exp_avg": m, "exp_avg_sq": v}
    torch.nn.utils.clip_grad_norm_(weights, 0.5)
    adamw.step()
    for path, weight in zip(paths, weights):
        np.testing.assert_allclose(results[f"result.0.{path}"], weight.detach(), rtol=1e-12)
        second = adamw.state[weight]["exp_avg_sq"]
        np.testing.assert_allclose(results[f"result.1.1.{path}"], second, rtol=1e-12)


def chain(tmp_path, length, body):
    lines = ["fn f0(x : ℝ[]) -> ℝ[] = -x"]
    lines += [f"fn f{n + 1}(x : ℝ[]) -> ℝ[] = {body.format(f'f{n}')}" for n in range(length)]
    (tmp_path / "chain.psk").write_text("\n".join(lines), "utf-8")
    return Compilation(tmp_path / "chain.psk", Options(entry=f"f{length}"))


def test_calls_may_nest_deeper_than_python_does(tmp_path):
    limit = sys.getrecursionlimit()
    given, results = run(chain(tmp_path, 1200, "{0}(x)"))
    assert results["result"] == -given["x"]
    assert sys.getrecursionlimit() == limit


def test_inlining_that_would_not_end_is_refused(tmp_path):
    with pytest.raises(PreskError, match=r"E7001.*limit of 500,000 operations"):
        _ = chain(tmp_path, 60, "{0}({0}(x))").flat


@pytest.mark.parametrize(
    ("training", "numbers"), [(False, [3, 5, 6]), (True, [3, 4, 5, 7, 8, 9, 10])], ids=["off", "on"]
)
def test_a_dropout_has_two_sites_in_training_and_none_outside(tmp_path, training, numbers):
    path = tmp_path / "p.psk"
    path.write_text(
        "fn f(k : key, x : ℝ[2]) uses Rand =\n"
        "  let y = exp(dropout(0.5, k, x))\n"
        "  -sin(dropout(0.25, k, y))\n",
        "utf-8",
    )
    function = only_function(Compilation(str(path), Options("f", training=training)).flat)
    ops = [op for op in function.body.ops if op.name in ("core.map", "core.dropout_mask")]
    assert [origin_of(op).site for op in ops] == [f"f/%{n}" for n in numbers]
    assert within_of(ops[-2]) == f"f/%{numbers[-1]}"


@pytest.mark.parametrize("entry", ["inference.serve", "training.run", "training.step"])
@pytest.mark.parametrize("formal", ["s : f64 = 1.0 / 8.0", "s : ℝ = real(2)"])
def test_a_blocks_function_cannot_lose_a_computed_default(cli, tmp_path, entry, formal):
    (path := tmp_path / "m.psk").write_text(
        f"""
module M {{ param w : ℝ[9, 9] }}
fn next(θ : params M, k : key, ids : idx[9][batch: 1, seq: 2], {formal}) -> idx[9][batch: 1] =
  argmax(embed(θ.w, ids[seq: -1]) * (s : ℝ))
fn loss(θ : params M, x : ℝ[batch: 1, 9], {formal}) -> ℝ = sum(x · θ.w) * (s : ℝ)
optimizer adamw {{ }}
training run {{
  model = M
  objective = loss
  optimizer = adamw
}}
inference serve {{ model = M }}
""",
        "utf-8",
    )
    outcome = cli("run", path, "--entry", entry)
    assert outcome.code == 1
    assert "[E7001] Error: the default of `s`" in outcome.err
