"""Integer products, bit for bit against their definition in NumPy."""

import itertools
import json
import platform

import numpy as np
import pytest
from wide_cpus import emulated

import presk
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.driver.parameters import packed_for_one_run
from presk.interp.kernel.arithmetic import fma
from presk.numerics.cpus import CPUS
from presk.numerics.quantizers import round_to_nearest
from presk.runtime.codes import write_codes
from presk.runtime.cpu import missing_features
from presk.runtime.executable import Executable
from presk.runtime.sequence import Sequence
from presk.runtime.weights import Weights
from presk.support.diagnostics import PreskError, UsageError
from presk.tune.folding import hadamard

SOURCE = """
import "std/nn" as nn
dim R
dim B
dim T <= 200

fn product(x : ℝ[R, 128], w : ℝ[128, 70]) -> ℝ[R, 70] = x · w
fn square(x : ℝ[R, 64], w : ℝ[64, 64]) -> ℝ[R, 64] = x · w
fn turned(w : ℝ[n: 70, k: 128], x : ℝ[k: 128, r: R]) -> ℝ[r: R, n: 70] = ein[r, n](w * x)
fn rows(w : ℝ[n: 70, k: 128], ids : idx[70][R]) -> (ℝ[R, k: 128], ℝ[n: 70, k: 128]) =
  (embed(w, ids), w + w)
fn across(x : ℝ[R, 70], w : ℝ[70, 128]) -> ℝ[R, 128] = x · w
fn attend(q : ℝ[R, 64], v : ℝ[64, 64], w : ℝ[64, 64]) -> ℝ[R, 64] = (relu(q) · relu(v)) · w
fn few(x : ℝ[2, 64], w : ℝ[64, 40]) -> ℝ[2, 40] = x · w
fn one(x : ℝ[64], w : ℝ[64, 3]) -> ℝ[3] = x · w
fn experts(x : ℝ[r: R, e: 3, k: 64], w : ℝ[e: 3, k: 64, n: 40]) -> ℝ[r: R, e: 3, n: 40] =
  ein[r, e, n](x * w)
fn weighed(x : ℝ[r: 40, k: 32, n: 40], w : ℝ[k: 32, n: 40]) -> ℝ[r: 40] = ein[r](x * w)
fn free(x : ℝ[3, R], w : ℝ[R, 5]) -> ℝ[3, 5] = x · w

module Layer {
  param w : ℝ[64, 64]  init = normal(std = 0.1)
  param b : ℝ[64]  init = zeros
  fn apply(x : ℝ[R, 64]) -> ℝ[R, 64] = relu(x · w + b) + x
}
module Deep {
  use layers : stack{3}(Layer)
  fn apply(x : ℝ[R, 64]) -> ℝ[R, 64] = layers.apply(x)
}
fn deep(θ : params Deep, x : ℝ[R, 64]) -> ℝ[R, 64] = Deep.apply(θ, x)

fn named(x : ℝ[batch: B, seq: T, model: 64]) -> ℝ[batch: B, seq: T, model: 64] = x

module LM {
  param table : ℝ[vocab: 70, model: 64]  init = normal(std = 1.0)
  use norm : nn.RMSNorm{64}
  use key, value : nn.Projection{64, 64}

  fn apply(ids : idx[70][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 70] =
    let x = named(norm.apply(embed(table, ids)))
    let (k, v) = (named(key.apply(x)), named(value.apply(x)))
    let p = softmax(axis seq2, ein[batch, seq, seq2](x * k), where = causal_mask(seq: T))
    ein[batch, seq, vocab](ein[batch, seq, model](p * v) * table)
}
fn forward(θ : params LM, ids : idx[70][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: 70] =
  LM.apply(θ, ids)
"""
f32 = np.float32
same = np.testing.assert_array_equal


def draw(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(f32)


def record(quant, **keys):
    return {"default": "f32", "order": {"kind": "standard"}, "fma": True, "quant": quant, **keys}


def grouped(bits, group=32, over=0, **keys):
    return {"bits": bits, "over": over, "group": group, **keys}


def nearest(w, bits, group):
    """Codes by group, place and column, and scales by group and column."""
    groups = w.reshape(-1, group, w.shape[1])
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1)
    scales = (extreme / -(2 ** (bits - 1))).astype(np.float16).astype(f32)
    codes = np.rint(groups / scales).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return codes.astype(np.int64), scales[:, 0]


def dequantized(w, bits, group):
    codes, scales = nearest(w, bits, group)
    return (codes * scales[:, None]).reshape(w.shape).astype(f32)


def product(x, w, bits, group=32, activations=8):
    top, total = f32(2 ** (activations - 1) - 1), np.zeros((len(x), w.shape[1]), f32)
    for part, codes, scales in zip(np.split(x, len(w) // group, 1), *nearest(w, bits, group)):
        largest = np.abs(part).max(1, keepdims=True)
        sums = np.rint(part * (top / np.maximum(largest, f32(2**-100)))).astype(np.int64) @ codes
        total = fma(sums.astype(f32), largest / top * scales, total)
    return total


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("grouped") / "p.psk").write_text(SOURCE)
    return path


@pytest.fixture
def make(path):
    def compiled(entry, how, **options):
        return presk.compile(path, entry, realize=record({"w": how}), **{"threads": 2, **options})

    return compiled


@pytest.mark.parametrize(
    ("bits", "group", "activations", "options"),
    [
        *((bits, 64 >> bits % 2, 8, {}) for bits in range(2, 9)),
        (4, 32, 8, {"chip": "portable"}),
        (8, 32, 8, {"chip": "portable"}),
        (6, 64, 8, {"chip": "avx512-shaped"}),
        (8, 32, 8, {"chip": "avx512-shaped"}),
        (5, 32, 8, {"backend": "kernel"}),
        (8, 32, 8, {"backend": "kernel"}),
        (3, 32, 8, {"backend": "kernel", "chip": "avx2-vnni"}),
        (8, 32, 16, {}),
        (5, 32, 16, {"chip": "portable"}),
    ],
)
def test_a_product_has_the_bits_of_its_definition(make, bits, group, activations, options):
    run = make("product", grouped(bits, group, activations=activations), **options)
    x, w = draw(3 if "backend" in options else 151, 128), draw(128, 70, seed=1)
    x[1, :64] = 0
    expected = product(x, w, bits, group, activations)
    same(run(x, w), expected)
    same(run(x[:1], w), expected[:1])
    assert np.abs(expected - x @ w).mean() < 30 / 2**bits


@pytest.mark.parametrize(
    ("widths", "options"),
    [
        ((8, 7, 4), {}),
        ((6, 5, 3), {}),
        ((8, 8, 8), {"chip": "portable"}),
        ((8, 8, 8), {"chip": "avx512-vnni", "backend": "kernel"}),
    ],
)
@pytest.mark.pitfall
def test_the_largest_codes_saturate_no_sum(make, widths, options):
    """Each pair of columns has the lowest codes, and then but for one the highest."""
    runs = [[count, bits] for count, bits in zip((32, 32, 6), widths)]
    w = np.full((70, 128), -1.0, f32)
    w[1::2, 1:64] = w[1::2, 65:] = 1
    x = np.full((128, 3), 127, f32) * f32([1, -1, 1])
    tops = np.repeat([1 - 2.0 ** (1 - bits) for _, bits in runs], [count for count, _ in runs])
    sums = np.where(np.arange(70) % 2, 126 * tops - 2, -128)
    same(make("turned", grouped(runs, 64, "k"), **options)(w, x), np.outer(x[0], sums))


@pytest.mark.filterwarnings("ignore:.*W0005")
@pytest.mark.parametrize(("block", "options"), [(32, {}), (4, {"backend": "kernel"})])
def test_a_quantizer_rotates_in_butterflies(path, tmp_path, block, options):
    x, w = draw(2, 64), draw(64, 40, seed=1)
    codes = write_codes(tmp_path / "c", {"w": w, "w$rotation": hadamard(block)}, {"w": w})
    rewrites, file = (
        [{"weights": ["w"], "rotate": block}],
        {"file": codes.path, "sha256": codes.sha256},
    )
    realize = record({"w": grouped(4)}, rewrites=rewrites, codes=file)
    turned = x
    for stride in 2 ** np.arange(block.bit_length() - 1):
        low, high = turned.reshape(-1, 2, stride).swapaxes(0, 1)
        turned = np.stack([low + high, low - high], 1).reshape(x.shape)
    np.testing.assert_allclose(
        turned.reshape(-1, block), x.reshape(-1, block) @ hadamard(block), atol=1e-5
    )
    same(presk.compile(path, "few", realize=realize, **options)(x, w), product(turned, w, 4))


@pytest.mark.pitfall
def test_a_row_has_the_same_bits_among_any_others(make):
    run, w = make("square", grouped(8)), np.eye(64, dtype=f32)
    w[w == 0] = 1e-9
    x = np.zeros((3, 64), f32)
    x[:, :2] = [[0.01, 0.02], [1000, -1000], [np.nan, np.inf]]
    alone, together = run(x[:1], w), run(x, w)
    same(alone[0], together[0])
    np.testing.assert_allclose(alone[0, :2], [0.01, 0.02], rtol=0.01)
    assert np.isnan(together[2]).all()
    x, w = draw(1, 64), draw(64, 64, seed=1)
    for copies in (1, 2, 127, 128, 129, 257):
        same(run(x.repeat(copies, 0), w), product(x, w, 8).repeat(copies, 0))


def test_fixed_shapes_and_batches_of_weights(make):
    x, w = draw(2, 3, 64), draw(3, 64, 40, seed=1)
    expected = np.stack([product(x[:, e], w[e], 4) for e in range(3)], 1)
    same(make("experts", grouped(4, over="k"))(x, w), expected)
    same(make("few", grouped(4))(x[:, 0], w[0]), expected[:, 0])
    same(make("one", grouped(4))(x[0, 0], w[0, :, :3]), expected[0, 0, :3])


RUNS = [[32, 5], [32, 8], [6, 7]]


def by_runs(function, w):
    parts = np.split(w, np.cumsum([count for count, _ in RUNS])[:-1])
    return np.concatenate([function(p.T, bits) for p, (_, bits) in zip(parts, RUNS)], 1)


def test_rows_of_a_head_have_their_own_widths(make):
    w, x = draw(70, 128), draw(128, 5, seed=1)
    expected = by_runs(lambda part, bits: product(x.T, part, bits), w)
    same(make("turned", grouped(RUNS, over=-1))(w, x), expected)


@pytest.mark.parametrize(
    ("activations", "options"), [(8, {}), (16, {"chip": "portable"}), (8, {"backend": "interp"})]
)
def test_other_readers_get_codes_times_scales(make, activations, options):
    w, ids = draw(70, 128), np.array([69, 0, 33, 64])
    values = by_runs(lambda part, bits: dequantized(part, bits, 32), w).T
    found = make("rows", grouped(RUNS, over="k", activations=activations), **options)(w, ids)
    same(np.asarray(found[0], f32), values[ids])
    same(np.asarray(found[1], f32), 2 * values)


def test_a_sum_along_another_axis_is_one_of_floats(path, make):
    x, w = draw(7, 70), draw(70, 128, seed=1)
    expected = presk.compile(path, "across")(x, dequantized(w.T, 6, 64).T)
    same(make("across", grouped(6, 64, 1))(x, w), expected)


def test_a_copied_product_reads_grouped_weights_within_their_axes(make):
    x, w = draw(40, 32, 40), draw(32, 40, seed=1)
    expected = np.einsum("rkn,kn->r", x, dequantized(w, 8, 32))
    np.testing.assert_allclose(make("weighed", grouped(8))(x, w), expected, atol=1e-3)


def compiled(path, entry, leaves, realization, threads=2, **options):
    realize, weights = json.dumps(realization), Weights(leaves)
    options = Options(entry, realize=realize, weights=weights.formats(realize), **options)
    artifact = Compilation(path, options).artifact
    return Executable(artifact, threads), weights.packed(artifact)


@pytest.mark.parametrize("unroll", [False, True])
def test_layers_of_a_stack_have_their_own_widths(path, unroll):
    w, x = draw(3, 64, 64) / 8, draw(5, 64, seed=1)
    how = record({"layers.w": grouped([[1, 8], [2, 3]], over=-2)})
    leaves = {"θ.layers.w": list(w), "θ.layers.b": draw(3, 64)}
    executable, packed = compiled(path, "deep", leaves, how, unroll=unroll)
    (found,) = executable.run({**packed, "x": x}, {"R": 5})
    for layer, bias, bits in zip(w, leaves["θ.layers.b"], (8, 3, 3)):
        x = np.maximum(product(x, layer, bits) + bias, 0) + x
    same(found, x)
    assert packed["θ.layers.w"].nbytes <= 64 * 64 * (8 + 3 + 3 + 3 / 2) / 8 + 256


def language_model(path, **options):
    leaves = {"θ.table": draw(70, 64), "θ.norm.g": draw(64, seed=1) / 4}
    leaves |= {f"θ.{name}.w": draw(64, 64, seed=len(name)) / 8 for name in ("key", "value")}
    quant = {"table": grouped(6, over=-1), "key.w": grouped(4, 64), "value.w": grouped(8)}
    return compiled(path, "forward", leaves, record(quant, cache="f16"), **options)


def test_threads_batches_pieces_and_the_cache_change_no_bit(path):
    ids = np.random.default_rng(0).integers(0, 70, (2, 150))
    whole, packed = language_model(path, threads=1, chip="unfused")
    (expected,) = whole.run({**packed, "ids": ids}, {"B": 2, "T": 150})
    step, fixed = language_model(path, threads=3, dims=(("B", 1),), cached=True)
    assert [state.format for state in step.artifact.with_role("state")] == ["f16", "f16"]
    sequence = Sequence(step, fixed)
    pieces = [sequence.feed({"ids": p[:, None]}, True)[0] for p in np.split(ids[1], [146, 147])]
    same(np.concatenate(pieces)[:, 0], expected[1])


def test_a_narrow_cache_rounds_the_second_of_two_computed_factors(path):
    q, v, w = np.abs(draw(3, 64, 64))
    narrow = presk.compile(path, "attend", realize=record({}, cache="f16"))
    same(narrow(q, v, w), presk.compile(path, "attend")(q, v.astype(np.float16).astype(f32), w))
    with pytest.raises(PreskError, match="overflows f16"):
        narrow(q, v * 1e5, w)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instructions are x86's")
@pytest.mark.parametrize(
    ("chip", "bits", "intrinsic"),
    [
        ("avx512-vnni", 4, "vpdpbusd.512"),
        ("avx2-vnni", 8, "vpdpbusd.256"),
        ("avx512", 8, "pmaddubs.w.512"),
    ],
)
def test_every_level_compiles_on_any_x86_machine(path, chip, bits, intrinsic):
    realize = json.dumps(record({"w": grouped(bits)}))
    compilation = Compilation(path, Options("square", realize=realize, chip=chip))
    assert intrinsic in compilation.llvm and compilation.artifact.code


@pytest.mark.skipif(bool(missing_features(CPUS["avx2"])), reason="needs AVX2")
@pytest.mark.parametrize(
    ("chip", "bits", "activations"),
    [
        pytest.param(*case, marks=() if case == ("avx512-vnni", 8, 8) else pytest.mark.slow)
        for case in itertools.product(("avx512-vnni", "avx512", "avx2-vnni"), range(2, 9), (8, 16))
    ],
)
def test_the_instructions_of_wider_cpus_give_the_same_bits(path, chip, bits, activations):
    realize = json.dumps(record({"w": grouped(bits, activations=activations)}))
    artifact = emulated(Compilation(path, Options("product", realize=realize, chip=chip)).kernel)
    x, w = draw(11, 128), draw(128, 70, seed=1)
    for rows in (x, x[:1]):
        dims = {"R": len(rows)}
        given = packed_for_one_run(artifact, {"x": rows, "w": w}, dims)
        same(Executable(artifact, 1).run(given, dims)[0], product(rows, w, bits, 32, activations))


def test_rounding_to_nearest():
    w = draw(3, 128, 5)
    w[0, :64, 0] = 0
    found = round_to_nearest(w, 3, 64, -2)
    assert found.scales.shape == (3, 2, 5) and not found.values()[0, :64, 0].any()
    same(found.values()[1], dequantized(w[1], 3, 64))


@pytest.mark.parametrize(
    ("entry", "shapes", "how", "message"),
    [
        ("product", (2, 128, 70), grouped(4, over=1), "its axis 1 has the length 70"),
        ("product", (2, 128, 70), grouped([[64, 4], [64, 8]]), "along the axis of its groups"),
        ("across", (2, 70, 128), grouped([[64, 4]], over=1), "cover 64 indices"),
        ("across", (2, 70, 128), grouped([[8, 4], [62, 8]], over=1), "no multiple of 32"),
        ("free", (3, 32, 5), grouped(4), "its shape is not fixed"),
        ("product", (2, 128, 70), grouped(1), "`bits` must be 8, 7, 6, 5, 4, 3 or 2, not 1"),
        ("product", (2, 128, 70), grouped([[0, 4]]), "with a positive count"),
        ("product", (2, 128, 70), grouped(4, 16), "`group` must be 32 or 64"),
        ("product", (2, 128, 70), grouped(4, scheme="pow2"), "must be nearest, not"),
        ("product", (2, 128, 70), {"bits": 8, "over": 0, "activations": 8}, "goes with `group`"),
    ],
)
def test_what_cannot_be_grouped_is_refused(make, entry, shapes, how, message):
    with pytest.raises((PreskError, UsageError), match=message):
        make(entry, how)(draw(*shapes[:2]), draw(*shapes[1:]))


def test_stacks_of_vectors_other_formats_and_huge_weights_are_refused(path, make):
    leaves = {"θ.layers.w": draw(3, 64, 64), "θ.layers.b": draw(3, 64)}
    with pytest.raises(PreskError, match="each layer must be a matrix"):
        compiled(path, "deep", leaves, record({"layers.b": grouped(4, over=-1)}))
    with pytest.raises(PreskError, match="scaled and added in f32"):
        compiled(path, "deep", leaves, record({"layers.w": grouped(4, over=1)}, default="f64"))
    with pytest.raises(PreskError, match="no f16 scale reaches"):
        make("square", grouped(8))(draw(1, 64), draw(64, 64) * 1e9)
