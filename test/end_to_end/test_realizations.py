"""Realizations, bit for bit against their meaning written out in NumPy, ml_dtypes and fractions."""

import json
import warnings
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import presk
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.runtime.executable import Executable
from presk.runtime.sequence import Sequence
from presk.runtime.weights import Weights
from presk.support.diagnostics import NotCausalError

SOURCE = """
dim K
dim N

fn copy(x : ℝ[N]) -> ℝ[N] = x
fn group(x : ℝ[N], y : ℝ[N]) -> ℝ[N] = (x * y + x) * real(0.1)
fn times(x : ℝ[N], y : ℝ[N]) -> ℝ[N] = x * y
fn called(x : ℝ[N], y : ℝ[N]) -> ℝ[N] = (times(x, y) + x) * real(0.1)
fn cube(x : ℝ[N], y : ℝ[N]) -> ℝ[N] = (x * y)^3 + x
fn guarded(x : ℝ[N], eps : f64 = 1e-8) -> (ℝ[N], ℝ[N]) = (x / (x + real(1e-8)), x / (x + real(eps)))
fn product(x : ℝ[7, K], w : ℝ[K, 19]) -> ℝ[7, 19] = x · w
fn dots(x : ℝ[n: N, k: K], y : ℝ[n: N, k: K]) -> ℝ[n: N] = ein[n](x * y)
fn total(x : ℝ[N]) -> ℝ = sum(x)
fn twice(a : ℝ[i: 3, j: 4, k: 5], b : ℝ[j: 4, k: 5, n: 2]) -> ℝ[i: 3, n: 2] =
  ein[i, n](a * b)
fn coded(x : ℝ[7, K], w : ℝ[K, 19]) -> ℝ[7, 19] = relu(x) · w
fn rms(x : ℝ[d: N]) -> ℝ[d: N] = x / sqrt(mean(axis d, x^2))

module Layer {
  param w : ℝ[8, d: 8]  init = normal(std = 0.4)
  fn apply(x : ℝ[t: 3, d: 8]) -> ℝ[t: 3, d: 8] = x · w + x
}

module Net {
  param table : ℝ[v: 5, d: 8]  init = normal(std = 1.0)
  param heads : ℝ[d: 8, o: 6]  init = normal(std = 1.0)
  param parts : ℝ[h: 2, e: 3, o: 4]  init = normal(std = 1.0)
  use layers : stack{3}(Layer)

  fn apply(ids : idx[5][t: 3]) -> ℝ[t: 3, o: 4] =
    let x = layers.apply(embed(table, ids))
    let y = ein[t, h, e](x * split(axis o, h: 2, e: 3, heads))
    merge(axis h, axis e, y) · merge(axis h, axis e, parts)
}

fn slope(θ : params Net, ids : idx[5][t: 3]) -> params Net =
  grad(λ p. sum(tanh(Net.apply(p, ids))^2))(θ)
"""
SEQUENTIAL = {"kind": "sequential"}
BOTH = pytest.mark.parametrize("backend", ["native", "kernel"])
f32, f64 = np.float32, np.float64


def bf16(x):
    return np.asarray(x).astype(f32).astype(ml_dtypes.bfloat16).astype(f32)


def f16(x):
    return np.asarray(x).astype(np.float16).astype(f32)


def e8m15(x):
    exponent = np.maximum(np.frexp(x := np.asarray(x, f64))[1], -125) - 16
    return np.ldexp(np.rint(np.ldexp(x, -exponent)), exponent).astype(f32)


def e4m3fn(x):
    return np.asarray(x, f32).astype(ml_dtypes.float8_e4m3fn).astype(f32)


def draw(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=False)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("realized") / "p.psk").write_text(SOURCE)
    return path


@pytest.fixture
def make(path):
    def compiled(entry, default, backend="native", threads=2, options=None, **keys):
        realize = {"default": default, "order": SEQUENTIAL, **keys} if keys else default
        options = {"realize": realize, "backend": backend, "threads": threads, **(options or {})}
        return presk.compile(path, entry, **options)

    return compiled


@pytest.mark.parametrize("cpu", ["cpu", "portable"])
@pytest.mark.parametrize("narrow", [bf16, f16, e8m15])
def test_conversions_round_once_to_even(make, narrow, cpu):
    ties = (np.arange(1, 1 << 20, 5, dtype=np.uint32) << 12).view(f32)
    ties = ties[np.abs(ties) < (65520 if narrow is f16 else 3e38)].astype(f64)
    x = np.concatenate([ties, ties + ties * 2.0**-16, ties * (1 + 2.0**-40), ties * (1 - 2.0**-22)])
    x = np.concatenate([x[np.abs(x) < np.abs(ties).max()], [np.inf, -np.inf, np.nan, -0.0]])
    with warnings.catch_warnings(action="ignore"):
        found = make("copy", narrow.__name__, options={"chip": cpu})(x)
    same(found, narrow(x))
    assert found.dtype == f32 and np.signbit(found[-1])


@pytest.mark.parametrize(
    ("narrow", "backend"),
    [(bf16, "native"), (f16, "native"), (e8m15, "native"), (e4m3fn, "kernel")],
)
def test_a_group_rounds_once_and_ends_with_its_function(make, narrow, backend):
    x, y = draw(2, 101).astype(f32)
    a, b, tenth = narrow(x), narrow(y), narrow(0.1)
    same(make("group", narrow.__name__, backend)(x, y), narrow((a * b + a) * tenth))
    same(make("called", narrow.__name__, backend)(x, y), narrow((narrow(a * b) + a) * tenth))


def test_a_higher_power_is_a_nest_of_its_own(make):
    x, y = bf16(draw(2, 101))
    base = bf16(x * y)
    same(make("cube", "bf16")(x, y), bf16(bf16(base * base * base) + x))


def test_storage_goes_by_site_then_function_then_default(make):
    x, y = draw(2, 101)
    inner = bf16(bf16(x) * bf16(y)).astype(f64)
    keys = {"functions": {"times": "f16"}, "storage": {"times/%2": "bf16"}}
    same(make("called", "f64", **keys)(x, y), (inner + x) * 0.1)
    inner = f16(f16(x) * f16(y)).astype(f64)
    same(make("called", "f64", functions={"times": "f16"})(x, y), (inner + x) * 0.1)


def test_arith_rounds_each_operation(make):
    x, y = draw(2, 101).astype(f32)
    a, b = f16(x), f16(y)
    found = make("group", "f32", "kernel", arith={"group/%6": "f16"})(x, y)
    same(found, f16(f16(f16(a * b) + a) * f16(0.1)))
    a, b = x.astype(f64), y.astype(f64)
    found = make("group", "f32", arith={"group/%6": "f64"})(x, y)
    same(found, ((a * b + a) * f32(0.1)).astype(f32))


@BOTH
def test_a_constant_that_storage_would_lose_is_read_in_arith(make, backend):
    x = f16([0, 2.0**-24, 1])
    guarded = make("guarded", "f16", backend)
    for found in guarded(x):
        same(found, f16(x / (x + f32(1e-8))))
    same(guarded(x, 0.3)[1], f16(x / (x + f16(0.3))))


def chain(x, w, terms, step):
    total = np.zeros((len(x), w.shape[1]), f32)
    for k in terms:
        total = step(total, x[:, k, None], w[k])
    return total


def strict(total, a, b):
    return total + a * b


def fused(total, a, b):
    exact = np.frompyfunc(lambda t, a, b: Fraction(t) + Fraction(a) * Fraction(b), 3, 1)
    return exact(total.astype(f64), a.astype(f64), b.astype(f64)).astype(f64).astype(f32)


ORDERS = {
    "sequential": ({}, lambda k: [range(k)]),
    "blocked": ({"width": 8}, lambda k: [range(k)]),
    "standard": ({}, lambda k: [range(n, min(n + 128, k)) for n in range(0, k, 128)]),
    "chunked": ({"size": 7}, lambda k: [range(n, min(n + 7, k)) for n in range(0, k, 7)]),
    "interleaved": (
        {"partials": 3},
        lambda k: [range(k)] if k % 3 else [range(n, k, 3) for n in range(3)],
    ),
}


@pytest.mark.parametrize("kind", ORDERS)
def test_orders_of_a_contraction(make, kind):
    sizes, chains = ORDERS[kind]
    product = make("product", "f32", order={"kind": kind, **sizes})
    for k in (0, 1, 150, 151):
        x, w = draw(7, k).astype(f32), draw(k, 19, seed=1).astype(f32)
        parts = [chain(x, w, terms, strict) for terms in chains(k)]
        same(product(x, w), sum(parts, np.zeros((7, 19), f32)))


@pytest.mark.parametrize(("terms", "backend"), [(67, "native"), (256, "kernel"), (659, "native")])
def test_dots_of_rows_take_the_chains_of_a_product(make, terms, backend):
    dots = make("dots", "f32", backend, options={"dims": {"K": terms}})
    x, y = draw(2, 11, terms).astype(f32)
    expected = np.diag(make("product", "f32")(x[:7], np.resize(y, (19, terms)).T))
    for rows in (1, 7, 11):
        same(dots(x[:rows], y[:rows])[:7], expected[:rows])
    same(dots(x, y)[4:], dots(x[4:], y[4:]))


def test_fma_is_a_key_and_the_named_realizations_have_it(make):
    x, w = draw(7, 130).astype(f32), draw(130, 19, seed=1).astype(f32)
    head = chain(x, w, range(128), fused)
    same(make("product", "f32", fma=True)(x[:, :128], w[:128]), head)
    same(make("product", "f32")(x, w), head + chain(x, w, range(128, 130), fused))


def test_several_summed_axes_are_sequential_or_refused(make):
    a, b = draw(3, 4, 5).astype(f32), draw(4, 5, 2, seed=1).astype(f32)
    found = make("twice", "f32", order={"kind": "interleaved", "partials": 2})(a, b)
    same(found, chain(a.reshape(3, 20), b.reshape(20, 2), range(20), strict))
    with pytest.raises(presk.PreskError, match=r"E7001.*twice/%2"):
        make("twice", "f32", order={"kind": "chunked", "size": 2})


@pytest.mark.parametrize(
    ("product", "accum", "backend", "step"),
    [
        ("f32", "f64", "native", lambda t, a, b: t + (a * b).astype(f64)),
        ("f64", "f64", "native", lambda t, a, b: t + a.astype(f64) * b),
        ("bf16", "f32", "kernel", lambda t, a, b: t + bf16(a.astype(f64) * b)),
        ("f32", "f16", "kernel", lambda t, a, b: f16(t + f16(a * b))),
        ("f32", "fixed(i64,frac=9)", "kernel", lambda t, a, b: t + np.rint(a * b * f64(512)) / 512),
    ],
)
def test_formats_of_products_and_of_their_sum(make, product, accum, backend, step):
    x, w = draw(7, 33).astype(f32), draw(33, 19, seed=1).astype(f32)
    keys = {"product": {"product/%2": product}, "accum": {"product/%2": accum}}
    same(make("product", "f32", backend, **keys)(x, w), chain(x, w, range(33), step).astype(f32))


@pytest.mark.pitfall
def test_a_sum_has_the_same_bits_for_any_threads_and_keeps_its_bound(make):
    x = np.tile(f32([1e8, 1, -1e8, 1]), 16384)
    totals = {float(make("total", "f32", threads=n)(x)) for n in (1, 2, 3, 6)}
    # A term passes 255 additions in its lane, 4 in the fold and 15 between blocks.
    assert len(totals) == 1 and abs(totals.pop() - 32768) <= 274 * 2.0**-24 * np.abs(x).sum()
    assert make("total", "f32", order=SEQUENTIAL)(x) == 1
    assert make("total", "f32", accum={"total/%1": "f64"})(x) == 32768
    assert make("total", "f32", "kernel", accum={"total/%1": "bf16"})(np.ones(300)) == 256


def dequantized(w, bits, over, scheme="absmax"):
    top = 2 ** (bits - 1) - 1
    scale = np.abs(w).max(over, keepdims=True) / top
    scale = (2 ** np.ceil(np.log2(scale)) if scheme == "pow2" else scale).astype(f32)
    return np.rint(w / scale).astype(f32) * scale


QUANT = {
    "table": {"bits": 8, "over": "d"},
    "heads": {"bits": 4, "over": 0, "scheme": "pow2"},
    "parts": {"bits": 8, "over": 1},
    "layers.w": {"bits": 4, "over": -2},
}


@pytest.mark.parametrize(
    ("default", "backend"), [("f32", "native"), ("bf16", "native"), ("f64", "interp")]
)
def test_a_run_on_integer_weights_is_one_on_their_values(make, default, backend):
    on_integers = make("Net.apply", default, backend, quant=QUANT)
    θ, ids = on_integers.inputs(1)
    axes = {"table": 1, "heads": 0, "parts": 1, "layers.w": 1}
    plain = {
        name: dequantized(θ[name], how["bits"], axes[name], how.get("scheme"))
        for name, how in QUANT.items()
    }
    same(on_integers(θ, ids), make("Net.apply", default, backend, order=SEQUENTIAL)(plain, ids))


def test_parameters_are_rounded_at_rest_and_a_stack_carries_any_format(make):
    keys = {"params": {"layers.w": "e4m3fn", "table": "bf16"}, "functions": {"Layer.apply": "f16"}}
    net = make("Net.apply", "f32", **keys)
    θ, ids = net.inputs(2)
    θ = {name: leaf.astype(f32) for name, leaf in θ.items()}
    x = bf16(θ["table"])[ids]
    for w in e4m3fn(θ["layers.w"]):
        x = f16(f16(chain(f16(x), w, range(8), strict)) + f16(x))
    y = chain(x, θ["heads"], range(8), strict)
    same(net(θ, ids), chain(y, θ["parts"].reshape(6, 4), range(6), strict))


def test_narrow_gradients_do_not_depend_on_remat_or_fusion(make):
    θ, ids = make("slope", "f32").inputs(3)
    variants = ({"remat": "store"}, {"remat": "recompute"}, {"chip": "unfused"})
    first, *others = (make("slope", "bf16", options=each)(θ, ids) for each in variants)
    exact = make("slope", "f32")(θ, ids)
    for name, leaf in first.items():
        same(leaf, bf16(leaf))
        assert np.abs(leaf - exact[name]).max() < 0.25 * np.abs(exact[name]).max()
        for other in others:
            same(other[name], leaf)


@pytest.mark.parametrize("accum", ["i32", "i16/sat"])
def test_codes_are_multiplied_summed_and_rescaled_once(make, accum):
    x, w, step = draw(7, 40), draw(40, 19, seed=1), 0.0094
    keys = {
        "scaled": {"coded/%2": f"affine(u8/sat,scale={step},zero=64)"},
        "quant": {"w": {"bits": 8, "over": 0}},
        "product": {"coded/%3": "i32"},
        "accum": {"coded/%3": accum},
    }
    left = np.clip(np.rint(np.maximum(x, 0) / step) + 64, 0, 255) - 64
    scales = (np.abs(w).max(0) / 127).astype(f32).astype(f64)
    limit = 2**15 if accum == "i16/sat" else 2**31
    total = chain(
        left, np.rint(w / scales), range(40), lambda t, a, b: np.clip(t + a * b, -limit, limit - 1)
    )
    same(make("coded", "f64", "kernel", **keys)(x, w), total * (step * scales))


@BOTH
def test_a_finite_value_that_overflows_f16_fails_the_run(make, backend):
    rms = make("rms", "f16", backend)
    same(rms(f32([200, -200])), [1, -1])
    with pytest.raises(presk.PreskError, match=r"E7007.*`rms/%1` overflows f16.*p.psk:\d+"):
        rms(f32([300, -300]))
    with pytest.raises(presk.PreskError, match=r"E7007.*`x` overflows f16"):
        rms(f32([1] * 40 + [76800]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"storage": {"product/%2": "e5m2"}}, "E7005.*product/%2.*e5m2"),
        ({"accum": {"product/%2": "bf16"}}, "E7005.*computed in bf16"),
        ({"scaled": {"product/%2": {"int": "u8/sat", "scheme": "minmax"}}}, "E7006"),
        ({"params": {"ww": "bf16"}}, "E7001.*`ww`, which is no parameter"),
        ({"params": {"w": "bf16"}, "quant": {"w": {"bits": 8, "over": 0}}}, "E7001.*both"),
        ({"quant": {"w": {"bits": 8, "over": 2}}}, "E7001.*no axis `2`"),
    ],
)
def test_refusals_come_before_any_run(make, keys, message):
    with pytest.raises(presk.PreskError, match=message):
        make("product", "f32", **keys)


def test_a_changed_file_is_compiled_again_and_a_stray_site_is_named(cli, path, tmp_path):
    file, results = tmp_path / "r.json", []
    for default in ("bf16", "f16"):
        record = {"default": default, "order": SEQUENTIAL, "storage": {"tims/%2": "f32"}}
        file.write_text(json.dumps(record))
        flags = ("--dim", "N=5", "--backend", "native", "--realize", f"@{file}", "--json")
        outcome = cli("run", path, "--entry", "times", *flags)
        assert outcome.code == 0 and "W0004" in outcome.err and "times/%2" in outcome.err
        results.append(json.loads(outcome.out)["result"])
    assert results[0] != results[1]


@pytest.mark.parametrize(
    ("entry", "key", "site", "why"),
    [
        ("group", "storage", "group/%2", "within the nest `group/%6`"),
        ("group", "arith", "group/%3", "within the nest `group/%6`"),
        ("group", "accum", "group/%6", "no sum"),
        ("total", "product", "total/%1", "no contraction"),
        ("group", "storage", "group/%6", None),
        ("total", "accum", "total/%1", None),
        ("rms", "accum", "rms/%2", None),
        ("product", "product", "product/%2", None),
        ("total", "accum", "group/%6", None),
    ],
)
def test_an_entry_that_changes_nothing_is_named(path, entry, key, site, why):
    realize = json.dumps({"default": "bf16", "order": SEQUENTIAL, key: {site: "f64"}})
    found = Compilation(path, Options(entry, realize=realize)).warnings
    assert [(w.code, str(why) in w.message) for w in found] == [("W0004", True)] * bool(why)


def test_a_run_says_when_the_reference_ignores_its_realization(cli, path):
    flags = ("run", path, "--entry", "total", "--dim", "N=2", "--realize", "bf16")
    assert "add --backend native" in cli(*flags).err
    assert cli(*flags, "--backend", "interp").err == ""


MODEL = """
dim B
dim T <= 300
module Model {
  param table : ℝ[11, c: 8]
  param head : ℝ[8, vocab: 11]
}
fn attend(x : ℝ[batch: B, seq: T, c: 8]) -> ℝ[batch: B, seq: T, c: 8] =
  let p = softmax(axis seq2, ein[batch, seq, seq2](x * x) / real(3), where = causal_mask(seq: T))
  ein[batch, seq, c](p * tanh(x))
fn forward(θ : params Model, ids : idx[11][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 11] =
  attend(embed(θ.table, ids)) · θ.head
"""


def test_the_cache_changes_no_bit_or_is_refused(tmp_path):
    (path := tmp_path / "lm.psk").write_text(MODEL)
    weights = Weights({"θ.table": draw(11, 8), "θ.head": draw(8, 11, seed=1)})
    record = {"default": "e8m15", "functions": {"attend": "f16"}, "params": {"table": "e4m3fn"}}
    record["quant"] = {"head": {"bits": 8, "over": 0}}

    def compiled(order, cached):
        realize = json.dumps({**record, "order": order})
        options = {"realize": realize, "weights": weights.formats(realize), "cached": cached}
        artifact = Compilation(path, Options("forward", (("B", 1),), **options)).artifact
        return Executable(artifact, 2), weights.packed(artifact)

    ids = np.random.default_rng(0).integers(0, 11, 70)
    whole, packed = compiled({"kind": "chunked", "size": 5}, False)
    step, fixed = compiled({"kind": "chunked", "size": 5}, True)
    assert [state.format for state in step.artifact.with_role("state")] == ["bf16", "f16"]
    sequence = Sequence(step, fixed)
    pieces = [sequence.feed({"ids": piece[:, None]}, True)[0] for piece in np.split(ids, [3, 4])]
    (expected,) = whole.run({**packed, "ids": ids[None]}, {"T": 70})
    same(np.concatenate(pieces)[:, 0], expected[0])
    with pytest.raises(NotCausalError, match="interleaved"):
        compiled({"kind": "interleaved", "partials": 2}, True)


def test_a_group_has_at_most_64_nodes(tmp_path):
    (path := tmp_path / "long.psk").write_text("fn f(x : ℝ[50]) -> ℝ[50] = x" + " + x" * 40)
    x = bf16(draw(50))
    # The last 31 additions and their 32 leaves are one group, and the first 9 another.
    same(presk.compile(path, "f", realize="bf16")(x), bf16(bf16(10 * x) + 31 * x))
