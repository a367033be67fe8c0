"""What the forms of the language compute, against NumPy."""

import random

import numpy as np
import pytest

import presk


@pytest.fixture
def compiled(tmp_path):
    def compile(text, entry="f", backend="interp", **options):
        (path := tmp_path / "program.psk").write_text(text, "utf-8")
        return presk.compile(path, entry, backend=backend, realize="f64", **options)

    return compile


def assert_close(found, wanted):
    assert np.shape(found) == np.shape(wanted)
    np.testing.assert_allclose(found, wanted, rtol=1e-12, atol=1e-13)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


HELPERS = """\
const H = 3
const HD = 2
dim T
fn square(a) = a * a
fn scaled(a, by = 0.5) = a * real(by)
fn twice(g, a) = g(g(a))
fn first(a, b) = a
fn centred(a : ℝ[..., c: 3]) -> ℝ[..., c: 3] = a - mean(axis c, a)
fn both(a, b) = (centred(a), centred(b))
fn via(a) = centred(a) * centred(a)
fn ramp() -> ℝ[t: T] = real(positions(t: T))
fn shifted(a : ℝ[t: T], by : ℝ[t: T] = real(positions(t: T))) = a + by
fn f(x : ℝ[t: T, c: 3], y : ℝ[c: 3, t: T], w : ℝ[3, d: 6], i : idx[3][t: T]) =
"""


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("x - y", lambda x, y, w, i: x - y.T),
        ("y[t: 0] / y", lambda x, y, w, i: y[:, :1] / y),
        ("x^0 + x^1 + x^6 - x^H", lambda x, y, w, i: 1 + x + x**6 - x**3),
        ("x * real(7 / 2) * real(1 - H) * real(2^3)", lambda x, y, w, i: x * 3 * -2 * 8),
        ("x / real(2 * T + 1)", lambda x, y, w, i: x / 7),
        ("clamp(x, -real(0.5), y)", lambda x, y, w, i: np.minimum(np.maximum(x, -0.5), y.T)),
        ("w[1..3, -1]", lambda x, y, w, i: w[2]),
        ("w[d: H - 1]", lambda x, y, w, i: w[:, 2]),
        ("one_hot(i) · w - embed(w, i) * real(2)", lambda x, y, w, i: -w[i]),
        ("cross_entropy(x, i)", lambda x, y, w, i: -np.log(softmax(x))[range(3), i]),
        ("concat(axis c, y[c: 2..3], y)", lambda x, y, w, i: np.concatenate([y[2:], y])),
        ("split(axis d, a: 2, b: 3, w)", lambda x, y, w, i: w.reshape(3, 2, 3)),
        ("merge(axis c, axis t, y)", lambda x, y, w, i: y.ravel()),
        ("split_heads(x · w)", lambda x, y, w, i: (x @ w).reshape(3, 3, 2).transpose(1, 0, 2)),
        ("merge_heads(split_heads(x · w))", lambda x, y, w, i: x @ w),
        (
            "ein[t, c](softmax(axis t2, ein[t, t2](x * y), where = causal_mask(t: T)) * x)",
            lambda x, y, w, i: softmax(np.where(np.tri(3), x @ y, -np.inf)) @ x,
        ),
        ("ramp() * sum(axis c, x)", lambda x, y, w, i: np.arange(3) * x.sum(1)),
        ("shifted(x[c: 0])", lambda x, y, w, i: x[:, 0] + np.arange(3)),
        (
            "square(x) + square(sum(w)) + real(square(H))",
            lambda x, y, w, i: x * x + w.sum() ** 2 + 9,
        ),
        ("scaled(x) + scaled(x, 2)", lambda x, y, w, i: 2.5 * x),
        ("twice(λ a. a * x, first(x, w))", lambda x, y, w, i: x**3),
        ("via(x)", lambda x, y, w, i: (x - x.mean(1, keepdims=True)) ** 2),
        (
            "let (a, b) = both(x, x[t: 0]); a - b",
            lambda x, y, w, i: (c := x - x.mean(1)[:, None]) - c[0],
        ),
        ("let g = λ a. centred(a) - a; g(x)", lambda x, y, w, i: -x.mean(1)[:, None] + 0 * x),
        ("let s = x; let s = y; let g = λ a. a * s; let s = w; g(y)", lambda x, y, w, i: y * y),
        ("let g = λ a. a * a; let h = λ b. g(b) + b; h(x)", lambda x, y, w, i: x * x + x),
        ("let g = λ a. λ b. a - b; g(x)(y)", lambda x, y, w, i: x - y.T),
        ("grad(λ a. sum(a * a * y))(x)", lambda x, y, w, i: 2 * x * y.T),
    ],
    ids=lambda body: body if isinstance(body, str) else "",
)
def test_expressions(compiled, body, wanted):
    f = compiled(HELPERS + body.replace("; ", "\n"), dims={"T": 3})
    inputs = f.inputs()
    assert_close(f(*inputs), wanted(*inputs))


def test_random_eins_agree_with_einsum(compiled):
    draw, lengths = random.Random(0), {"a": 2, "b": 3, "c": 2, "d": 4}
    for _ in range(40):
        shapes = [draw.choices("abcd", k=draw.randint(0, 3)) for _ in range(draw.randint(1, 4))]
        present = sorted({name for shape in shapes for name in shape})
        output = draw.sample(present, draw.randint(0, len(present)))
        types = (", ".join(f"{name}: {lengths[name]}" for name in shape) for shape in shapes)
        formals = ", ".join(f"x{n} : ℝ[{type}]" for n, type in enumerate(types))
        product = " * ".join(f"x{n}" for n in range(len(shapes)))
        f = compiled(f"fn f({formals}) = ein[{', '.join(output)}]({product})")
        inputs = f.inputs()
        subscripts = f"{','.join(map(''.join, shapes))}->{''.join(output)}"
        assert_close(f(*inputs), np.einsum(subscripts, *inputs))


def test_members_reach_their_siblings_fields_and_stacks(compiled):
    text = """\
dim T
module Net {
  use layers : stack{2}(Layer{3})
  use last : Layer{3}
  param table : ℝ[T]
  fn offset() -> ℝ = sum(table)
  fn apply(x : ℝ[3]) -> ℝ[3] =
    let g = λ a. last.apply(a) * last.w
    g(layers.apply(x)) + offset() + Net.offset(θ)
}
module Layer{N : dim} {
  param w : ℝ[N] init = normal(std = 1.0)
  fn apply(x : ℝ[N]) -> ℝ[N] = x * w
}
fn f(θ : params Net, x : ℝ[3]) = Net.apply(θ, x) - θ.layers.w[1]
"""
    f = compiled(text, dims={"T": 2})
    θ, x = f.inputs()
    θ["table"] = np.array([1.0, 2.0])
    assert_close(f(θ, x), x * θ["layers.w"].prod(0) * θ["last.w"] ** 2 + 6 - θ["layers.w"][1])


def test_names_may_repeat_across_files_and_scopes(compiled, tmp_path):
    library = "dim T\nmodule M { param w : ℝ[T] init = ones }\nfn f(x : ℝ[t: T]) = sum(x) * real(T)"
    (tmp_path / "lib.psk").write_text(library, "utf-8")
    text = """\
import "lib.psk" as lib
dim T
type Row = ℝ[t: T]
module M{N : dim} { fn size{N : dim}(x : ℝ[N]) -> ℝ = real(N) }
fn hidden{T : dim}(x : Row, y : ℝ[T]) -> ℝ = sum(x) * real(T)
fn f(m : M{7}, p : params m, q : params lib.M, x : Row, y : ℝ[5]) =
  (lib.f(y), hidden(x, y), m.size(p, y), sum(q.w))
"""
    f = compiled(text, dims={"T": 2})
    *_, x, y = inputs = f.inputs()
    assert_close(f(*inputs), (y.sum() * 5, x.sum() * 5, 5, 2))


def test_untyped_formals_take_their_types_from_their_uses(compiled):
    text = """\
dim B
fn rows(x : ℝ[batch: B, 2]) -> ℝ[batch: B] = x · real(positions(c: 2))
fn f(x, by = 2) = rows(x) * real(by)
"""
    x = np.arange(6.0).reshape(3, 2)
    assert_close(compiled(text)(x), 2 * x[:, 1])


@pytest.mark.parametrize(
    ("body", "times"),
    [
        ("let y = x\n" + "let y = y + x\n" * 2999 + "y", 3000),
        (" + ".join(["x"] * 3000), 3000),
        ("x + (" * 190 + "x" + ")" * 190, 191),
        ("abs(-" * 95 + "x" + ")" * 95, 1),
    ],
    ids=["3000 lets", "3000 terms", "nested sums", "nested calls"],
)
def test_long_functions(compiled, body, times):
    x = np.array([1.0, 2.0])
    assert_close(compiled(f"fn f(x : ℝ[2]) -> ℝ[2] =\n{body}")(x), times * x)


@pytest.mark.parametrize(
    ("predicted", "target", "axes"),
    [
        ("n: 3, out: 1", "n: 3", ()),
        ("3, 1", "3", ("1", "3")),
        ("row: 3", "column: 3", ("row: 3", "column: 3")),
    ],
)
@pytest.mark.pitfall
def test_a_loss_never_broadcasts_to_a_square(compiled, predicted, target, axes):
    text = f"fn f(y : ℝ[{predicted}], t : ℝ[{target}]) -> ℝ = mean((y - t)^2)"
    y, t = np.array([[1.0], [2.0], [3.0]]), np.array([1.0, 2.0, 3.0])
    if not axes:
        # Named alike, the two axes pair up.
        assert compiled(text)(y, t) == 0
        return
    with pytest.raises(presk.PreskError) as failure:
        compiled(text)
    (error,) = failure.value.diagnostics
    assert error.code == "E2003" and "the axes `{}` and `{}` differ".format(*axes) in error.message


@pytest.mark.pitfall
def test_the_loss_is_zero_once_the_unit_axis_is_removed(compiled):
    f = compiled("fn f(y : ℝ[3, out: 1], t : ℝ[3]) -> ℝ = mean((y[out: 0] - t)^2)")
    assert f(np.array([[1.0], [2.0], [3.0]]), np.array([1.0, 2.0, 3.0])) == 0


@pytest.mark.parametrize("backend", ["interp", "native"])
def test_an_empty_softmax_has_no_row_to_be_fully_masked(tmp_path, backend):
    (path := tmp_path / "f.psk").write_text(
        "dim B\ndim N\ndim S\n"
        "fn f(x : ℝ[b: B, n: N, s: S], m : bool[n: N, s: S]) = softmax(axis s, x, where = m)",
        "utf-8",
    )
    for fixed in (False, True):
        for shape in ((2, 3, 0), (0, 3, 2), (2, 3, 2)):
            f = presk.compile(path, "f", backend=backend, dims=dict(zip("BNS" * fixed, shape)))
            if 0 in shape:
                assert f(np.zeros(shape), np.zeros(shape[1:], bool)).shape == shape
                continue
            with pytest.raises(presk.PreskError, match="fully masked"):
                f(np.zeros(shape), np.zeros(shape[1:], bool))


@pytest.mark.parametrize("bounds", ["1/2..3/2", "0..1/2", "1/2..T"])
def test_a_fractional_slice_is_refused_by_check(compiled, bounds):
    with pytest.raises(presk.PreskError, match=r"E1007.*whole number, which 1/2 is not"):
        compiled(f"dim T\nfn f(x : ℝ[2]) = x\nfn g(x : ℝ[T + 2]) = x[{bounds}]")


@pytest.mark.parametrize("backend", ["interp", "native"])
def test_a_slice_starts_at_a_quotient_only_where_that_is_whole(compiled, backend):
    f = compiled("dim T\nfn f(x : ℝ[T + 1]) = x[T/2..T/2 + 1]", backend=backend)
    assert f(np.arange(5.0)).tolist() == [2]
    with pytest.raises(presk.PreskError, match="starts at T/2, which is no natural number"):
        f(np.arange(4.0))


@pytest.mark.parametrize(
    ("body", "whole", "broken"),
    [
        ("pad_edges(axis a, before: T/2, after: T/2, x)", 2, "T/2 .* at T = 3"),
        ("pad_edges(axis a, before: 0, after: T - 4, x)", 5, "T - 4 .* at T = 3"),
        ("where(causal_mask(a: T, window: T - 4)[a2: 0], x, real(0))", 5, "T - 4 .* at T = 3"),
    ],
)
def test_a_count_that_is_no_length_must_be_natural_too(compiled, body, whole, broken):
    f = compiled(f"dim T\nfn f(x : ℝ[a: T]) = {body}")
    assert f(np.ones(whole))[0] == 1
    with pytest.raises(presk.PreskError, match=f"E7001.*{broken}"):
        f(np.ones(3))
