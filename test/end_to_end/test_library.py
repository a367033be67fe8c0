"""The standard library against PyTorch in f64, and the windows behind its convolutions."""

import numpy as np
import pytest
import torch
from programs import checked, codes, diagnostics
from torch.nn import functional

import presk
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.runtime.executable import Executable
from presk.runtime.sequence import Sequence
from presk.support.diagnostics import PreskError
from presk.support.seeded import draw_inputs
from presk.support.step import CAPACITY

torch.set_num_threads(1)

IMPORT = 'import "std/nn" as nn\n'
IMAGE, ROWS = {"batch": 2, "h": 7, "w": 6, "c": 3}, {"batch": 2, "seq": 5, "c": 3}
HEADS = {"batch": 1, "seq": 3, "head": 2, "hd": 4}
SOME = {"a": 2, "b": 3}


def spatial(function, *arguments, **options):
    return lambda x, *weights: function(x.movedim(-1, 1), *weights, *arguments, **options).movedim(
        1, -1
    )


def convolution(function, *arguments, **options):
    def run(x, w, *bias):
        kernel = w.permute(-1, -2, *range(w.ndim - 2))
        return spatial(function, *arguments, **options)(x, kernel, *bias)

    return run


def depthwise(function, **options):
    return lambda x, w, b: convolution(function, groups=3, **options)(x, w.unsqueeze(-2), b)


def attention(q, k, v, **options):
    heads = (each.transpose(1, 2) for each in (q, k, v))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*heads, **options).transpose(1, 2)


def rotated(x):
    angle = torch.arange(3.0).double()[:, None, None] * 100.0 ** -(torch.arange(2.0).double() / 2)
    turned = torch.complex(x[..., :2], x[..., 2:]) * torch.polar(torch.ones_like(angle), angle)
    return torch.cat([turned.real, turned.imag], -1)


def batch_norm(x, g, variance, b, centre):
    return (x - centre) / (variance + 1e-5).sqrt() * g + b


ANGLE = "ein[seq, hd](real(positions(seq: 3)) * nn.rotary_frequencies(100.0))"
CASES = {
    "Conv2d{3, 4, 3, 2, 1}": (IMAGE, convolution(functional.conv2d, stride=2, padding=1)),
    "Conv2dNoBias{3, 2, 2, 3, 0}": (IMAGE, convolution(functional.conv2d, stride=3)),
    "DepthwiseConv2d{3, 3, 1, 2}": (IMAGE, depthwise(functional.conv2d, padding=2)),
    "Conv1d{3, 2, 3, 2, 2}": (ROWS, convolution(functional.conv1d, stride=2, padding=2)),
    "CausalDepthwiseConv1d{3, 4}": (
        ROWS,
        lambda *all: depthwise(functional.conv1d, padding=3)(*all)[:, :5],
    ),
    "MaxPool2d{3, 2, 1}": (IMAGE, spatial(functional.max_pool2d, 3, 2, 1)),
    "AvgPool2d{3, 2, 1}": (IMAGE, spatial(functional.avg_pool2d, 3, 2, 1)),
    "BatchNorm{3}": (ROWS, batch_norm),
    "window(axis b, k: 2, stride: 2, dilation: 3, x)": (
        {"a": 2, "b": 9},
        lambda x: x.unfold(1, 4, 2)[..., ::3],
    ),
    "pad_edges(axis b, after: 2, before: 1, x)": (
        SOME,
        lambda x: functional.pad(x, (1, 2), "replicate"),
    ),
    "nn.global_average(x)": (IMAGE, lambda x: x.mean((1, 2))),
    "nn.softplus(x * real(900)) + nn.softplus(x)": (
        SOME,
        lambda x: functional.softplus(x * 900, threshold=40) + functional.softplus(x),
    ),
    "nn.leaky_relu(x) * nn.elu(x, 0.5)": (
        SOME,
        lambda x: functional.leaky_relu(x) * functional.elu(x, 0.5),
    ),
    "nn.silu(x) + nn.gelu_tanh(x)": (
        SOME,
        lambda x: functional.silu(x) + functional.gelu(x, approximate="tanh"),
    ),
    "nn.mean_squared_error(x, sin(x)) + nn.mean_absolute_error(x, cos(x))": (
        SOME,
        lambda x: functional.mse_loss(x, x.sin()) + functional.l1_loss(x, x.cos()),
    ),
    "nn.huber(x, cos(x), 0.75) + nn.binary_cross_entropy(x, cos(x)^2)": (
        SOME,
        lambda x: (
            functional.huber_loss(x, x.cos(), delta=0.75)
            + functional.binary_cross_entropy_with_logits(x, x.cos() ** 2)
        ),
    ),
    "nn.mean_cross_entropy(x, positions(a: 3))": (
        {"a": 3, "b": 3},
        lambda x: functional.cross_entropy(x, torch.arange(3)),
    ),
    "nn.attention(x, sin(x), cos(x), causal_mask(seq: 3))": (
        HEADS,
        lambda x: attention(x, x.sin(), x.cos(), is_causal=True),
    ),
    "nn.full_attention(x[seq: 0..2], sin(x), cos(x))": (
        HEADS,
        lambda x: attention(x[:, :2], x.sin(), x.cos()),
    ),
    f"nn.rotate(x, cos({ANGLE}), sin({ANGLE}))": (HEADS, rotated),
}


def program(case, axes):
    """`all` gives the value, and two derivatives, in the input and the parameters."""
    x = f"ℝ[{', '.join(f'{name}: {length}' for name, length in axes.items())}]"
    member, body = (f"use m : nn.{case}", "m.apply(x)") if "{" in case else ("", case)
    return f"""{IMPORT}
module M {{
  {member}
  fn apply(x : {x}) = {body}
}}
fn loss(θ : params M, x : {x}) -> ℝ = sum(sin(M.apply(θ, x)))
fn steepness(θ : params M, x : {x}) -> ℝ = sum(grad(λ z. loss(θ, z))(x)^2)
fn all(θ : params M, x : {x}) =
  let point = (θ, x)
  let first = grad(λ p. apply(λ (t, z). loss(t, z), p))(point)
  (M.apply(θ, x), first, grad(λ p. apply(λ (t, z). steepness(t, z), p))(point))
fn apply(f, p : (params M, {x})) -> ℝ =
  let (t, z) = p
  f(t, z)
"""


def flattened(result):
    if isinstance(result, np.ndarray | np.floating | float):
        return [np.asarray(result)]
    parts = result.values() if isinstance(result, dict) else result
    return [leaf for part in parts for leaf in flattened(part)]


def check_against_pytorch(case, folder, backend):
    axes, oracle = CASES[case]
    (path := folder / "case.psk").write_text(program(case, axes), "utf-8")
    signature = Compilation(path, Options("all")).signature
    random = np.random.default_rng(0)
    drawn = {
        spec.name: random.normal(size=[length.constant for _, length in spec.axes])
        ** (1 + spec.name.endswith("variance"))
        for spec in signature.arguments
    }
    weights = {name.removeprefix("θ."): value for name, value in drawn.items() if name != "x"}
    function = presk.compile(path, entry="all", realize="f64", backend=backend)
    actual = flattened(function(weights, drawn["x"]))

    *parameters, x = point = [torch.tensor(value, requires_grad=True) for value in drawn.values()]
    value = oracle(x, *parameters)
    first = torch.autograd.grad(value.sin().sum(), point, create_graph=True)
    second = torch.autograd.grad((first[-1] ** 2).sum(), point)
    for found, wanted in zip(actual, [value, *first, *second], strict=True):
        np.testing.assert_allclose(found, wanted.detach().numpy(), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("case", CASES)
def test_values_and_two_derivatives_are_those_of_pytorch(case, tmp_path):
    check_against_pytorch(case, tmp_path, "interp")


@pytest.mark.parametrize(
    "case",
    [
        case if case.startswith(("Conv2d{", "Max")) else pytest.param(case, marks=pytest.mark.slow)
        for case in CASES
    ],
)
def test_in_machine_code_too(case, tmp_path):
    check_against_pytorch(case, tmp_path, "native")


@pytest.mark.parametrize(
    ("length", "arguments", "count"),
    [
        ("7", "k: 3", "5"),
        ("8", "k: 3, stride: 2", "3"),
        ("2", "k: 3", "0"),
        ("T + 4", "k: 3, dilation: 2", "T"),
        ("2 * T + 2", "k: 3, stride: 2", "T"),
    ],
)
def test_the_checker_counts_windows(length, arguments, count):
    def source(count):
        call = f"window(axis a, {arguments}, x)"
        return f"dim T\nfn f(x : ℝ[a: {length}]) -> ℝ[a: {count}, k: 3] = {call}"

    assert codes(source(count)) == ""
    assert "E2006" in codes(source(f"{count} + 1"))


def test_the_checker_counts_them_through_modules():
    source = """
    module Twice{S : dim} {
      use first, second : nn.Conv2d{1, 1, 3, S, 1}
      fn apply{H Y : dim}(x : ℝ[batch: 1, h: H, w: H, c: 1]) -> ℝ[batch: 1, h: Y, w: Y, c: 1] =
        second.apply(first.apply(x))
    }
    module Net {
      use twice : Twice{2}
      fn apply(x : ℝ[batch: 1, h: 27, w: 27, c: 1]) -> ℝ[batch: 1, h: N, w: N, c: 1] =
        twice.apply(x)
    }"""
    checked(f"{IMPORT}const N = 7{source}")
    assert "E2006" in codes(f"{IMPORT}const N = 6{source}")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("window(axis a, k: 6, x)", "too wide for an axis of length 4"),
        ("window(axis a, k: 0, x)", "size of a window must be a whole number from 1"),
        ("window(axis a, k: 2, stride: 0, x)", "stride of a window"),
        ("window(axis a, k: 2, dilation: 1 / 2, x)", "dilation of a window"),
        ("window(axis a, k: 2, step: 2, x)", "takes `stride: n` and `dilation: n`"),
        ("window(axis a, stride: 2, x)", "a new name"),
        ("window(axis a, a: 2, x)", "a new name"),
        ("window(axis b, k: 2, x)", "no axis `b`"),
        ("pad(axis a, before: -1, x)", "a natural number of elements, not -1"),
        ("pad(axis a, after: 1, after: 1, x)", "each at most once"),
        ("pad(axis a, after: 1, positions(a: 2))", "needs a real tensor"),
    ],
)
def test_a_wrong_window_or_pad_is_refused(call, words):
    (found,) = diagnostics(f"fn f(x : ℝ[a: 4]) = {call}")
    assert words in found.message


RUN_TIME = f"""{IMPORT}
dim T
dim U
module Causal {{
  use first, second : nn.CausalDepthwiseConv1d{{3, 4}}
  fn apply(x : ℝ[seq: T, c: 3]) -> ℝ[seq: T, 3] =
    let batch = ein[batch, seq, c](x * (real(positions(batch: 1)) + real(1)))
    second.apply(tanh(first.apply(batch)))[batch: 0]
}}
fn last_mean(ids : idx[16][batch: 2, seq: T], keep : bool[batch: 2, seq: T]) =
  let mask = nn.padded_causal_mask(keep)
  let shares = softmax(axis seq2, zeros(batch: 2, seq: T, seq2: T), where = mask)
  ein[batch, seq](shares * (real(ids) + nn.kept_positions(keep)))
fn padded(x : ℝ[a: T]) = pad(axis a, before: 1, after: 2, x)
fn halved(x : ℝ[a: T]) -> ℝ = sum(window(axis a, k: 2, stride: 2, x))
fn counted(x : ℝ[a: T], like : ℝ[a: U]) -> ℝ[a: U] =
  like + sum(axis k, window(axis a, k: 2, stride: 2, x))
"""


@pytest.fixture(scope="module")
def run_time(tmp_path_factory):
    path = tmp_path_factory.mktemp("windows") / "run_time.psk"
    path.write_text(RUN_TIME, "utf-8")
    return path


def test_an_empty_axis_is_padded(run_time):
    padded = presk.compile(run_time, entry="padded", backend="kernel")
    assert padded(np.zeros(0)).tolist() == [0, 0, 0]
    assert padded(np.array([5.0, 6.0])).tolist() == [0, 5, 6, 0, 0]


def test_a_count_that_is_no_linear_form_is_given_or_refused(run_time):
    with pytest.raises(PreskError, match="no linear form"):
        _ = Compilation(run_time, Options("halved")).core
    assert presk.compile(run_time, entry="halved", dims={"T": 5})(np.arange(5.0)) == 6
    counted = presk.compile(run_time, entry="counted")
    assert counted(np.arange(5.0), np.zeros(2)).tolist() == [1, 5]
    for wrong in (1, 3):
        with pytest.raises(PreskError, match="does not hold exactly"):
            counted(np.arange(5.0), np.zeros(wrong))


def test_a_causal_convolution_decodes_with_the_bits_of_the_whole_run(run_time):
    whole = Compilation(run_time, Options("Causal.apply"))
    weights = draw_inputs(whole.signature, 0, {"T": 11})
    rows = weights.pop("x")
    (expected,) = Executable(whole.artifact, 1).run({**weights, "x": rows}, {"T": 11})
    step = Executable(whole.with_options(cached=True).artifact, 1)
    assert all(CAPACITY not in map(str, each.shape) for each in step.artifact.with_role("state"))
    for size in (1, 4):
        feed = Sequence(step, weights).feed
        pieces = [feed({"x": rows[n : n + size]}, every=True)[0] for n in range(0, 11, size)]
        assert np.concatenate(pieces).tobytes() == expected.tobytes()


def test_a_batch_padded_on_either_side_goes_on_alike_with_and_without_the_cache(run_time):
    whole = Compilation(run_time, Options("last_mean"))
    uncached, step = (Executable(c.artifact, 1) for c in (whole, whole.with_options(cached=True)))
    for short in ([0, 0, 3], [3, 0, 0]):
        ids = np.array([[3, 6, 9, 12], [*short, 12]])
        assert uncached.run({"ids": ids, "keep": ids > 0}, {"T": 4})[0][:, -1].tolist() == [9, 8]
        sequence = Sequence(step, {})
        for piece in (ids.T[:3], ids.T[3:]):
            (last,) = sequence.feed({"ids": piece, "keep": piece > 0})
        assert last.tolist() == [[9, 8]]


def test_a_pooling_has_the_bits_of_the_same_sums_along_rows(tmp_path):
    (path := tmp_path / "sums.psk").write_text(
        "fn both(x : ℝ[k: 37, c: 19], t : ℝ[c: 19, k: 37]) = (sum(axis k, x), sum(axis k, t))",
        "utf-8",
    )
    x = np.random.default_rng(0).normal(size=(37, 19)).astype(np.float32)
    across, along = presk.compile(path, entry="both")(x, x.T.copy())
    assert across.tobytes() == along.tobytes()
