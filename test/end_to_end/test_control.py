"""Masks, lookups, scans and loops: values, derivatives and second derivatives against PyTorch."""

import numpy as np
import pytest
import torch
from programs import checked, codes

import presk
from presk.frontend.listing import summary
from presk.support.diagnostics import PreskError

T, C = 5, 4
X = "ℝ[t: T, c: 4]"
WEIGHTS = torch.cos(torch.arange(C, dtype=torch.float64))


def recurrence(x, order):
    h, outputs = torch.zeros(C, dtype=x.dtype), {}
    for t in order:
        h = torch.tanh(h * x[t] + x[t].sum())
        outputs[t] = h * h.sum()
    return torch.stack([outputs[t] for t in range(len(x))]) + h


def nested(x):
    total, h, rows = x.new_zeros(()), x[0], []
    for row in x:
        for j in range(C):
            h = torch.sin(h + row[j])
        total = total + h.sum()
        rows.append(h * total)
    return torch.stack(rows)


def swept(x):
    for j in range(C):
        x = x.index_copy(1, torch.tensor([j]), torch.sin(x[:, [j]] * x[:, [min(j + 1, C - 1)]]))
    return x


def windowed(x):
    q, k = torch.arange(T)[:, None], torch.arange(T)
    return torch.softmax((x @ x.T).masked_fill((k > q) | (q - k >= 2), -torch.inf), 1) @ x


CASES = {
    "where": (
        "where(and(x > real(0), or(not(x^2 >= real(1)), x != x)), x^3, sin(x) * real(x <= w()))",
        lambda x: torch.where((x > 0) & (x * x < 1), x**3, x.sin() * (x <= WEIGHTS)),
    ),
    "quantifiers": (
        "where(all(axis c, x < real(1)), x^2, where(any(axis t, x > real(1)), exp(x), real(0)))",
        lambda x: torch.where((x < 1).all(1, True), x * x, x.exp() * (x > 1).any(0)),
    ),
    "extremes": (
        "x * max(axis c, x) - min(axis t, x^3) * max(x) + max(axis c, x, where = w() < real(0))^2",
        lambda x: (
            x * x.amax(1, True) - (x**3).amin(0) * x.amax() + x[:, WEIGHTS < 0].amax(1, True) ** 2
        ),
    ),
    "stop_grad": ("x^2 * stop_grad(exp(x))", lambda x: x * x * x.exp().detach()),
    "gather": (
        "x * gather(axis c, x^2, argmax(stop_grad(x))) + x[c: next(positions(c: 4))]^3",
        lambda x: x * (x * x).gather(1, x.argmax(1, True)) + x[:, [1, 2, 3, 3]] ** 3,
    ),
    "top_k": (
        "let (top, places) = top_k(axis t, k: 3, x)\n"
        "x * sum(axis k, cumsum(axis k, top) * gather(axis t, sin(x), places))",
        lambda x: x * (x.topk(3, 0)[0].cumsum(0) * x.sin().gather(0, x.topk(3, 0)[1])).sum(0),
    ),
    "scan": (
        "let (last, all) = scan(axis t, zeros(c: 4), x, λ (h, row). cell(h, row))\nall + last",
        lambda x: recurrence(x, range(T)),
    ),
    "scan_back": (
        "let (last, all) = scan_back(axis t, zeros(c: 4), x, λ (h, r). cell(h, r))\nall + last",
        lambda x: recurrence(x, reversed(range(T))),
    ),
    "nested": (
        "let step = λ ((total, h), row). inner(total, loop(j: 4, h, λ (g, j). sin(g + row[j])))\n"
        "let (_, all) = scan(axis t, (real(0), x[0]), x, step)\nall",
        nested,
    ),
    "update": (
        "loop(j: 4, x, λ (m, j). update(axis c, m, j, sin(m[c: j] * m[c: next(j)])))",
        swept,
    ),
    "window": (
        "softmax(axis t2, ein[t, t2](x * x), where = causal_mask(t: T, window: 2)) · x",
        windowed,
    ),
}

SOURCE = f"""
dim T
fn w() -> ℝ[c: 4] = cos(real(positions(c: 4)))
fn cell(h : ℝ[c: 4], row : ℝ[c: 4]) =
  let new = tanh(h * row + sum(row))
  (new, new * sum(new))
fn inner(total : ℝ, h : ℝ[c: 4]) = ((total + sum(h), h), h * (total + sum(h)))

fn f(x : {X}) -> {X} = BODY

fn all_orders(x : {X}, u : {X}, v : {X}) =
  let pulled = λ y. vjp(λ z. f(z))(y, u)
  let curvature = grad(λ y. sum(pulled(y) * v))(x)
  (f(x), pulled(x), jvp(λ y. f(y))(x, v), curvature, jvp(pulled)(x, v))
"""


@pytest.fixture
def compiled(tmp_path):
    def make(source, entry="f", **options):
        (path := tmp_path / "control.psk").write_text(source, "utf-8")
        return presk.compile(path, entry, threads=1, **{"realize": "f64", **options})

    return make


@pytest.mark.parametrize("backend", ["interp", pytest.param("native", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives_are_those_of_pytorch(compiled, name, backend):
    (body, function), rng = CASES[name], np.random.default_rng(1)
    arrays = rng.normal(size=(3, T, C))
    x, u, v = torch.from_numpy(arrays)
    x = x.clone().requires_grad_()
    weights = u.clone().requires_grad_()
    (pulled,) = torch.autograd.grad(value := function(x), x, weights, create_graph=True)
    curvature, pushed = torch.autograd.grad(pulled, (x, weights), v)
    wanted = [each.detach() for each in (value, pulled, pushed, curvature, curvature)]
    found = compiled(SOURCE.replace("BODY", body), "all_orders", backend=backend)(*arrays)
    np.testing.assert_allclose(found, wanted, rtol=1e-10, atol=1e-12)


SPECIAL = """
dim N
fn f(x : ℝ[n: N]) =
  let (_, order) = top_k(axis n, rank: N, x)
  let (last, _) = scan(axis n, real(7), x, λ (h, a). (a, ()))
  (order, max(x), min(x), x != x, all(x > real(0)), any(x > real(0)), last, cumsum(axis n, x))
"""


@pytest.mark.parametrize("backend", ["interp", "kernel", "native"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_ties_infinities_nans_and_empty_axes(compiled, backend):
    f, inf, nan = compiled(SPECIAL, backend=backend), np.inf, np.nan
    np.testing.assert_equal(
        f(np.array([1, 3, -inf, 3, nan])),
        ([3, 1, 0, 4, 2], nan, nan, [0, 0, 0, 0, 1], False, True, nan, [1, 4, -inf, -inf, nan]),
    )
    x = np.random.default_rng(0).choice([-inf, nan, 0, 1, 2, inf], 53)
    assert f(x)[0].tolist() == np.argsort(np.fmax(x, -inf), kind="stable")[::-1].tolist()
    np.testing.assert_equal(f(np.array([2.0])), ([0], 2, 2, [False], True, True, 2, [2]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_empty_scan_keeps_its_state_and_an_empty_maximum_is_the_least(compiled):
    source = """dim N
    fn f(x : ℝ[n: N]) = (scan(axis n, real(7), x, λ (h, a). (a, h)), max(x), all(x > x))"""
    for backend in ("interp", "native"):
        np.testing.assert_equal(
            compiled(source, backend=backend)(np.zeros(0)), ((7, []), -np.inf, 1)
        )


def test_equal_maxima_share_the_gradient(compiled):
    f = compiled("fn f(x : ℝ[4]) = grad(λ y. max(y))(x)", backend="interp")
    assert f(np.array([2.0, 1, 2, 0])).tolist() == [0.5, 0, 0.5, 0]


def test_top_k_needs_enough_elements(compiled):
    with pytest.raises(PreskError, match=r"E7003.*cannot take 3"):
        compiled("dim N\nfn f(x : ℝ[n: N]) = top_k(axis n, k: 3, x)", backend="interp")(np.zeros(2))


def test_a_loop_carries_keys_indices_masks_and_trees(compiled):
    source = """
    module M { param w : ℝ[n: 3] init = ones }
    fn step(θ : params M, k : key, i : idx[3], seen : bool[n: 3]) uses Rand =
      let (_, later) = split_key(k)
      (grad(λ p. sum(p.w^3))(θ), later, next(i), update(axis n, seen, i, i == i))
    fn f(θ : params M, k : key) uses Rand =
      let start = (θ, k, positions(n: 3)[0], zeros(n: 3) > real(0))
      let (tree, _, i, seen) = loop(j: 2, start, λ (p, c, i, m, j). step(p, c, i, m))
      (tree.w, i, seen)"""
    for backend in ("interp", "native"):
        f = compiled(source, backend=backend)
        np.testing.assert_equal(f(*f.inputs()), ([27, 27, 27], 2, [True, True, False]))


def test_a_new_builtin_gives_way_to_a_programs_own_name(compiled):
    source = """
    const any = 2
    fn scan(x : ℝ) = x + real(any)
    module M {
      fn where(x : ℝ) -> ℝ = x * x
      fn erf(x : ℝ) -> ℝ = -x
      fn f(x : ℝ) -> ℝ = where(erf(x)) + erf(x)
    }
    fn f(θ : params M, loop : ℝ) = scan(M.f(θ, loop))"""
    assert compiled(source, backend="interp")({}, np.float64(3)) == 8


def test_rows_that_look_up_their_matrices_have_the_bits_of_each_row_alone(compiled):
    source = """dim T
    fn f(x : ℝ[t: T, d: 130], w : ℝ[e: 5, d: 130, h: 21], i : idx[5][t: T, k: 2]) =
      ein[t, k, h](x * w[e: i])"""
    f = compiled(source, realize="f32")
    x, w, i = f.inputs(dims={"T": 600})
    found = f(x, w, i)
    np.testing.assert_allclose(found, np.einsum("td,tkdh->tkh", x, w[i]), atol=1e-4)
    for t in (0, 17, 599):
        assert f(x[t : t + 1], w, i[t : t + 1]).tobytes() == found[t].tobytes()


def test_the_new_builtins_take_any_leading_axes(compiled):
    source = """dim T
    fn f(x : ℝ[..., t: T, c: 3], table : ℝ[e: 3, d: 2]) =
      let (_, sums) = scan(axis t, x[t: 0], x, λ (h, a). (h + a, h))
      let (_, best) = top_k(axis c, k: 1, x)
      let flattened = update(axis c, x, argmax(x), min(axis c, x))
      (sums, table[e: best[k: 0]], flattened, cumsum(axis t, x))"""
    x, table = np.sin(np.arange(48.0)).reshape(2, 2, 4, 3), np.arange(6.0).reshape(3, 2)
    flattened = np.where(x == x.max(-1, keepdims=True), x.min(-1, keepdims=True), x)
    wanted = x[..., :1, :] + x.cumsum(-2) - x, table[x.argmax(-1)], flattened, x.cumsum(-2)
    for found, each in zip(compiled(source, backend="interp")(x, table), wanted, strict=True):
        np.testing.assert_allclose(found, each, atol=1e-14)


@pytest.mark.parametrize(
    ("body", "regularity"),
    [
        ("max(x)", "C⁰⁺"),
        ("sum(where(x > real(0), x, real(0)))", "PW"),
        ("sum(real(x > real(0)))", "PW"),
        ("x[argmax(x)]", "Disc"),
        ("x[argmax(stop_grad(x))]", "C∞"),
        ("sum(cumsum(axis c, x))", "C∞"),
        ("loop(i: 3, real(0), λ (s, i). relu(s) + x[i] * real(i))", "C⁰⁺"),
        ("sum(loop(i: 3, x, λ (s, i). s * real(argmax(s))))", "Disc"),
        ("sum(jvp(λ y. abs(y * real(positions(c: 3))))(x, x))", "C⁰⁺"),
    ],
)
def test_regularity(body, regularity):
    source = f"fn f(x : ℝ[c: 3]) = {body}\n"
    assert f"f : [x {regularity}]" in summary(checked(source))
    for derivative in ("grad(λ y. f(y))(x)", "vjp(λ y. f(y))(x, x[0])", "jvp(λ y. f(y))(x, x)"):
        assert codes(f"{source}fn g(x : ℝ[c: 3]) = {derivative}") == "E3001" * (
            regularity == "Disc"
        )


def test_running_sums_add_in_order(compiled):
    source = """dim A
    dim B
    fn f(x : ℝ[a: A, b: B]) =
      let (_, back) = scan_back(axis a, zeros(b: B), x, λ (h, row). (row + h, row + h))
      (cumsum(axis a, x), cumsum(axis b, x), back)"""
    f = compiled(source, realize="f32")
    for shape in ((70, 131), (1, 1), (0, 3)):
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        np.testing.assert_array_equal(f(x), (x.cumsum(0), x.cumsum(1), x[::-1].cumsum(0)[::-1]))
