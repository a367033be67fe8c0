from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import presk
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.passes.realize_to_kernel import integers

PROGRAM = """
const WIDTH = 2
dim B
dim T <= 1000

module Affine {
  param w : ℝ[3, WIDTH]  init = xavier_uniform
  param b : ℝ[WIDTH]  init = normal(std = 1.0)
  fn apply(x : ℝ[..., 3]) -> ℝ[..., WIDTH] = x · w + b
}
module Net {
  use layer : Affine
  fn apply(x : ℝ[batch: B, 3]) -> ℝ[batch: B, WIDTH] = layer.apply(x)
}

fn loss(θ : params Net, pair : (ℝ[batch: B, 3], ℝ[batch: B, WIDTH]), scale : f64 = 0.5) -> ℝ[] =
  let (x, y) = pair
  sum((Net.apply(θ, x) - y)^2) * real(scale)
fn step(θ : params Net, pair : (ℝ[batch: B, 3], ℝ[batch: B, WIDTH])) -> (ℝ[], params Net) =
  (loss(θ, pair), grad(λ p. loss(p, pair))(θ))

fn running_mean(x : ℝ[seq: T]) -> ℝ[seq: T] =
  let flat = ein[seq, seq2](x * x) * real(0)
  ein[seq](softmax(axis seq2, flat, where = causal_mask(seq: T)) * x)
fn tail(x : ℝ[t: T + 1]) -> ℝ[t: T] = x[t: 1..T + 1]
fn ramp() -> ℝ[t: T] = real(positions(t: T))
fn logarithm(x : ℝ[n: T]) -> ℝ[n: T] = log(x)
fn pick(k : key, z : ℝ[batch: B, 4]) -> (key, idx[4][batch: B]) uses Rand =
  let (next, own) = split_key(k)
  (next, sample(own, z))
"""

BACKENDS = pytest.mark.parametrize("backend", ["interp", "native"])


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("compile") / "p.psk"
    path.write_text(PROGRAM, "utf-8")
    return path


@pytest.fixture(scope="module")
def tail(program):
    return presk.compile(program, entry="tail")


def refusal(action, *arguments, **named):
    with pytest.raises(presk.PreskError) as failure:
        action(*arguments, **named)
    return str(failure.value)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({}, np.float32), ({"realize": "f64"}, np.float64), ({"backend": "interp"}, np.float64)],
)
def test_trees_and_tuples_go_in_and_out(program, options, dtype):
    step = presk.compile(program, entry="step", dims={"B": 4}, consts={"WIDTH": 5}, **options)
    θ, (x, y) = step.inputs(seed=1)
    assert list(θ) == ["layer.w", "layer.b"] and x.dtype == θ["layer.w"].dtype == dtype
    value, slope = step(θ, (x, y))
    error, close = x @ θ["layer.w"] + θ["layer.b"] - y, {"rtol": 200 * np.finfo(dtype).eps}
    assert value.shape == () and value.dtype == slope["layer.w"].dtype == dtype
    np.testing.assert_allclose(value, (error**2).sum() / 2, **close)
    np.testing.assert_allclose(slope["layer.w"], x.T @ error, **close)
    np.testing.assert_allclose(slope["layer.b"], error.sum(0), **close)


@BACKENDS
def test_a_hyperparameter_is_a_run_time_value(program, backend):
    loss = presk.compile(program, "loss", backend=backend)
    θ, pair, scale = loss.inputs(dims={"B": 2})
    assert scale == 0.5
    assert loss(θ, pair, 2) == loss(θ, scale=2.0, pair=pair) == 4 * loss(θ, pair)


def test_a_new_length_compiles_nothing(program, monkeypatch):
    running_mean = presk.compile(program, entry="running_mean")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(Compilation, "__init__", lambda *_: pytest.fail("it compiled again"))
    for n in (1, 2, 7, 64, 65, 1000):
        assert running_mean(np.arange(1.0, n + 1))[-1] == pytest.approx((n + 1) / 2, rel=1e-5)
    message = refusal(running_mean, np.ones(1001))
    assert "[E7001]" in message and "1000" in message


@BACKENDS
def test_an_open_prefix_takes_any_rank(program, backend):
    apply = presk.compile(program, "Affine.apply", backend=backend)
    θ, x = apply.inputs(dims={"a": 2, "b": 5})
    assert x.shape == (2, 5, 3)
    for given in (x, x[0], x[0, 0], x[:, :0]):
        np.testing.assert_allclose(apply(θ, given), given @ θ["w"] + θ["b"], atol=1e-5)


def test_arrays_of_any_stride_and_float_type_are_taken(tail):
    values = np.arange(8.0)
    frozen = np.broadcast_to(values[:1], 3)
    kinds = (np.float16, ml_dtypes.bfloat16, ">f4", np.longdouble, np.int8)
    for given in (values[::-2], frozen, [1, 2.5], *(values.astype(kind) for kind in kinds)):
        assert tail(given).tolist() == [float(x) for x in given[1:]]


def test_dlpack_tensors_are_taken(tail):
    class Foreign:
        def __dlpack__(self, **options):
            return np.arange(3.0).__dlpack__(**options)

    assert tail(Foreign()).tolist() == [1, 2]
    torch = pytest.importorskip("torch")
    for tensor in (torch.arange(3.0, requires_grad=True), torch.arange(3.0).bfloat16()):
        assert tail(tensor).tolist() == [1, 2]


def test_a_result_belongs_to_the_caller(tail):
    given = np.arange(3, dtype=np.float32)
    first = tail(given)
    tail(given + 10)
    given[:] = 0
    assert first.tolist() == [1, 2] and first.flags.writeable


def test_several_threads_may_call_at_once(tail):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: tail(np.arange(n + 1.0)).sum(), range(200)))
    assert results == [n * (n + 1) / 2 for n in range(200)]


def test_keys_and_draws_are_the_same_on_both_backends(program):
    native, exact = (presk.compile(program, "pick", backend=b) for b in ("native", "interp"))
    inputs = native.inputs(seed=3, dims={"B": 16})
    (key, ids), (exact_key, exact_ids) = native(*inputs), exact(*inputs)
    assert key == exact_key != inputs[0] and ids.tolist() == exact_ids.tolist()


@BACKENDS
def test_a_nan_is_returned_with_a_warning(program, backend, monkeypatch):
    line = PROGRAM.splitlines().index("fn logarithm(x : ℝ[n: T]) -> ℝ[n: T] = log(x)") + 1
    logarithm = presk.compile(program, "logarithm", backend=backend)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=f"W0005.*`log`.*p.psk:{line}:"):
            result = logarithm([1.0, -1.0])
        assert result[0] == 0 and np.isnan(result[1])
        monkeypatch.setattr(Compilation, "__init__", lambda *_: pytest.fail("it compiled again"))


@pytest.mark.slow
def test_the_inputs_of_a_model_hold_its_weights(tmp_path):
    models = pytest.importorskip("hub_models")
    forward = presk.compile(models.random_model(tmp_path, "llama", models.torch.bfloat16))
    θ, ids = forward.inputs(dims={"B": 1, "T": 5})
    assert models.gap(forward(θ, ids), models.oracle_logits(models.oracle(tmp_path), ids)) < 1e-4


def test_a_dimension_that_no_argument_has_must_be_given(program):
    assert "dims=" in refusal(presk.compile(program, "ramp"))
    assert presk.compile(program, "ramp", dims={"T": np.int64(3)})().tolist() == [0, 1, 2]


def test_bad_arguments_are_named(program, tail):
    loss = presk.compile(program, "loss")
    θ, (x, y), _ = loss.inputs(dims={"B": 2})
    for arguments, said in (
        ((θ,), "lacks `pair`"),
        ((θ, (x, y), 1.0, 1.0), "was given 4"),
        ((θ, x), "`pair` must be a tuple of 2"),
        ((x, (x, y)), "a dict by leaf path"),
        (({"layer.w": θ["layer.w"], "b": 0}, (x, y)), "lacks `layer.b`, and has `b`"),
        (
            (θ, (x, y[:1])),
            "`pair.1` has the shape [1, 2], and the entry takes ℝ[batch: B, 2] with B = 2",
        ),
        ((θ, (x[0], y)), "`pair.0` has the shape [3]"),
        ((θ, (x * 1j, y)), "holds complex"),
        ((θ, ([[1.0], []], y)), "cannot be read as an array"),
        ((θ, (x, y), "big"), "`scale` must be one `f64`"),
    ):
        assert said in refusal(loss, *arguments)
    assert "has the shape [0]" in refusal(tail, [])
    assert "`B`" in refusal(loss.inputs)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "entry="),
        ({"entry": "lost"}, "[E7001]"),
        ({"entry": "tail", "consts": {"NONE": 1}}, "[E1011]"),
        ({"entry": "tail", "dims": {"T": -1}}, "dimension T"),
        ({"entry": "tail", "threads": 0}, "threads"),
        ({"entry": "tail", "realize": "f33"}, "`f33` is no format"),
        ({"entry": "tail", "plan": "p.json"}, "cannot read p.json"),
        ({"entry": "tail", "budget": 0.1, "backend": "interp"}, "no use for a budget"),
        ({"entry": "tail", "weights": "w.safetensors"}, "there is no budget"),
    ],
)
def test_bad_options_are_named(program, options, said):
    assert said in refusal(presk.compile, program, **options)


def test_the_code_does_not_depend_on_where_python_keeps_its_objects(monkeypatch):
    source = "dim A\ndim B\ndim C\nfn f(x : ℝ[A, B, C]) -> ℝ = sum(x)"
    usual = Compilation("f.psk", Options("f"), source).llvm
    monkeypatch.setattr(integers, "id", lambda value: -id(value), raising=False)
    assert Compilation("f.psk", Options("f"), source).llvm == usual
