"""The back end on Core alone: the standard order of sums, the edges of tiles, and the runtime."""

import os
import threading
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
from core_cases import parse
from native_core import executable, lowered
from numpy_machine import NumpyMachine

from presk.driver.executors import load, make_artifact
from presk.numerics.cpus import CPUS
from presk.numerics.rounding import nearest
from presk.numerics.storage import FLOATS, convert
from presk.runtime import arena
from presk.runtime.cpu import missing_features
from presk.runtime.threads import Pool
from presk.runtime.weights import Weights
from presk.support import keys
from presk.support.diagnostics import PreskError
from presk.targets.llvm import compile_artifact

LEVELS = [name for name, cpu in CPUS.items() if not missing_features(cpu)]


def draw(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def chained_product(x, w):
    total = np.zeros((len(x), w.shape[1]), np.float32)
    for start in range(0, len(w), 128):
        chain = np.zeros_like(total)
        for k in range(start, min(start + 128, len(w))):
            factors = np.broadcast_arrays(x[:, k, None], w[k])
            chain = NumpyMachine().instruction("fma", "f32", *factors, chain)
        total += chain
    return total


def laned_sum(row):
    lanes = np.zeros(16, np.float32)
    for start in range(0, len(row), 16):
        lanes[: len(row) - start] += row[start : start + 16]
    while len(lanes) > 1:
        lanes = lanes[: len(lanes) // 2] + lanes[len(lanes) // 2 :]
    return lanes[0]


@pytest.mark.parametrize("chip", LEVELS)
@pytest.mark.parametrize("stored", [None, "f32", "bf16", "f16"])
def test_a_product_is_a_running_sum_of_fused_chains(chip, stored):
    module = parse("""x: real<N, 301>, w: real<301, 83> |
        %y = contract %x, %w "ak,kn->an" : real<N, 83>""")
    w = draw(301, 83)
    w[0, :3] = 3e-6, 0, 6e4  # a subnormal f16, and a large one
    w = convert(convert(w, FLOATS[stored or "f32"]), FLOATS["f32"])
    run = executable(module, chip=chip, weights=(("w", stored),) if stored else ())
    arguments = {"w": w} | Weights({"w": w}).packed(run.artifact)
    x = draw(151, 301, seed=1)
    expected = chained_product(x, w)
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 8, 11, 144, 145, 151):
        (y,) = run.run({**arguments, "x": x[:rows]}, {"N": rows})
        np.testing.assert_array_equal(y, expected[:rows])


def test_short_sequences_of_a_batch_share_tiles():
    module = parse("""x: real<N + 20, N, 9>, w: real<9, 200> |
        %y = contract %x, %w "abk,kn->abn" : real<N + 20, N, 200>""")
    run, w = executable(module, weights=(("w", "f32"),)), draw(9, 200)
    packed = Weights({"w": w}).packed(run.artifact)
    for length in (0, 1, 7, 50, 147):
        x = draw(length + 20, length, 9)
        (y,) = run.run({**packed, "x": x}, {"N": length})
        np.testing.assert_allclose(y, x @ w, atol=1e-5)


def test_a_mask_shared_by_all_rows_may_have_holes():
    module = parse("""x: real<9, N>, z: real<N, 20>, m: mask<N> |
        %y = contract %x, %z, %m "ak,kn,k->an" : real<9, 20>""")
    run, x, z = executable(module), draw(9, 300), draw(300, 20, seed=1)
    for dropped in (slice(0), slice(None), slice(131, None), slice(0, 7), slice(130, 280, 3)):
        mask = np.ones(300, bool)
        mask[dropped] = False
        (y,) = run.run({"x": np.where(mask, x, np.nan), "z": z, "m": mask}, {"N": 300})
        np.testing.assert_array_equal(y, chained_product(x * mask, z))


@pytest.mark.parametrize(
    ("x", "z", "y"),
    [("kja", "njk", "na"), ("akj", "kjn", "an"), ("akj", "akj", "a"), ("kj", "jk", "")],
)
def test_summed_axes_count_row_major_whatever_the_operands_order(x, z, y):
    lengths = {"a": 7, "n": 19, "k": 5, "j": 61}

    def shape(labels):
        return ", ".join("N" if label == "k" else str(lengths[label]) for label in labels)

    module = parse(f"""x: real<{shape(x)}>, z: real<{shape(z)}> |
        %y = contract %x, %z "{x},{z}->{y}" : real<{shape(y)}>""")
    left, right = draw(*map(lengths.get, x)), draw(*map(lengths.get, z), seed=1)
    (actual,) = executable(module).run({"x": left, "z": right}, {"N": 5})
    rows, columns = x.replace("kj", ""), z.replace("kj", "").replace("jk", "")
    expected = chained_product(
        np.einsum(f"{x}->{rows}kj", left).reshape(-1, 305),
        np.einsum(f"{z}->kj{columns}", right).reshape(305, -1),
    )
    expected = {"na": expected.T, "an": expected, "a": expected.diagonal(), "": expected[0, 0]}
    np.testing.assert_array_equal(actual, expected[y])


@pytest.mark.parametrize("chip", LEVELS)
def test_sums_go_by_lanes_and_a_whole_tensor_by_blocks(chip):
    module = parse("""x: real<3, N, 5> |
        %rows = sum %x "abc->ac" : real<3, 5>
        %planes = sum %x "abc->a" : real<3>
        %whole = sum %x "abc->" : real<>
        yield %rows, %planes, %whole""")
    run = executable(module, chip=chip)
    for length in (0, 1, 15, 16, 17, 700):
        x = draw(3, length, 5)
        rows, planes, whole = run.run({"x": x}, {"N": length})
        assert rows.tolist() == [[laned_sum(row) for row in plane.T] for plane in x]
        assert planes.tolist() == [laned_sum(plane.ravel()) for plane in x]
        blocks = (laned_sum(x.ravel()[n : n + 4096]) for n in range(0, x.size, 4096))
        assert whole == sum(blocks, np.float32(0))


def on_both_executors(module, arguments, dims, **options):
    """The interpreter also checks every access, and that nothing unwritten reaches a result."""
    kernel = lowered(module, **options)
    for backend in ("native", "kernel")[: 1 + (options.get("chip") == LEVELS[0])]:
        yield load(make_artifact(kernel, backend), 2).run(arguments, dims)


@pytest.mark.parametrize("chip", LEVELS)
@pytest.mark.parametrize(("x", "z"), [("ka", "kn"), ("ka", "nk")])
def test_factors_may_lie_transposed(chip, x, z):
    lengths = {"a": 15, "k": 133, "n": 19}
    open_label = "ak"[x == "ka" and z == "kn"]

    def shape(labels):
        return ", ".join("N" if label == open_label else str(lengths[label]) for label in labels)

    module = parse(f"""x: real<{shape(x)}>, z: real<{shape(z)}> |
        %y = contract %x, %z "{x},{z}->an" : real<{shape("an")}>""")
    left, right = draw(15, 133), draw(133, 19, seed=1)
    arguments = {"x": np.einsum(f"ak->{x}", left), "z": np.einsum(f"kn->{z}", right)}
    for (y,) in on_both_executors(module, arguments, {"N": lengths[open_label]}, chip=chip):
        np.testing.assert_array_equal(y, chained_product(left, right))


@pytest.mark.parametrize(("mask", "length"), [("k,a", 141), ("a,k", 141), ("a,k", 7)])
def test_a_triangle_of_terms_is_kept_on_either_side(mask, length):
    module = parse(f"""x: real<{length}, {length}>, z: real<{length}, 9> |
        %i = positions "->a" : idx<{length}><{length}>
        %m = map le %i, %i "{mask}->ak" : mask<{length}, {length}>
        %y = contract %x, %z, %m "ka,kn,ak->an" : real<{length}, 9>""")
    x, z = draw(length, length), draw(length, 9, seed=1)
    kept = (np.tril if mask == "k,a" else np.triu)(np.ones(x.shape, bool))
    (y,) = executable(module).run({"x": np.where(kept, x, np.nan).T, "z": z}, {"N": 0})
    np.testing.assert_array_equal(y, chained_product(x * kept, z))


def test_columns_are_summed_in_the_order_of_rows():
    module = parse("""x: real<N, 7, 275> |
        %y = sum %x "abc->c" : real<275>""")
    x = draw(5, 7, 275)
    for (y,) in on_both_executors(module, {"x": x}, {"N": 5}, chip=LEVELS[0]):
        assert y.tolist() == [laned_sum(column) for column in x.reshape(35, -1).T]


def test_a_mask_drawn_by_blocks_follows_the_stream_to_the_last_bit():
    module = parse("""k: key<>, r: real<> |
        %y = dropout_mask %k, %r ",->ab" : real<N, 83>""")
    run, drawn = executable(module, realize="f64"), keys.uniforms(keys.key(1), 3 * 83)
    for rate in (0.0, 0.3, 1 - drawn[70], 1 - drawn[70] - 2.0**-53):
        (y,) = run.run({"k": keys.key(1), "r": rate}, {"N": 3})
        np.testing.assert_array_equal(y.ravel(), np.where(drawn < 1 - rate, 1 / (1 - rate), 0))


def test_causal_weights_that_are_kept_are_zero_past_the_last_tile_that_computes_them():
    module = parse("""q: real<N, 3> |
        %i = positions "->a" : idx<N><N>
        %m = map le %i, %i "b,a->ab" : mask<N, N>
        %s = contract %q, %q "td,sd->ts" : real<N, N>
        %p = softmax %s, %m "ts,ts->tu" : real<N, N>
        %y = contract %p, %q "ts,sd->td" : real<N, 3>
        yield %p, %y""")
    q = draw(85, 3)
    powers = np.tril(np.exp(q @ q.T))
    for p, y in on_both_executors(module, {"q": q}, {"N": 85}, chip=LEVELS[0]):
        np.testing.assert_allclose(p, powers / powers.sum(1, keepdims=True), rtol=1e-5)
        np.testing.assert_allclose(y, p @ q, atol=1e-5)


ATTENTION = """q: real<2, N, 24>, k: real<2, N, 24>, v: real<2, N, 20> |
    %i = positions "->a" : idx<N><N>
    %m = map le %i, %i "b,a->ab" : mask<N, N>
    %s = contract %q, %k "htd,hsd->hts" : real<2, N, N>
    %p = softmax %s, %m "hts,ts->htu" : real<2, N, N>
    %y = contract %p, %v "hts,hsd->htd" : real<2, N, 20>"""


def test_attention_has_one_result_however_it_is_fused_tiled_or_threaded():
    module, length = parse(ATTENTION), 141
    q, k, v = (draw(2, length, width, seed=n) for n, width in enumerate((24, 24, 20)))
    scores = np.where(np.tri(length, dtype=bool), q.astype(float) @ k.swapaxes(1, 2), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    results = [
        executable(module, threads, chip=chip).run({"q": q, "k": k, "v": v}, {"N": length})[0]
        for threads, chip in enumerate([*LEVELS, "unfused"], 1)
    ]
    np.testing.assert_allclose(results[0], weights / weights.sum(-1, keepdims=True) @ v, atol=2e-5)
    assert len({result.tobytes() for result in results}) == 1

    k[:, 130:], v[:, 130:] = np.nan, np.nan
    (spoiled,) = executable(module).run({"q": q, "k": k, "v": v}, {"N": length})
    np.testing.assert_array_equal(spoiled[:, :130], results[0][:, :130])


def test_avx512_code_is_generated_on_any_x86_machine():
    if os.uname().machine != "x86_64":
        pytest.skip("LLVM is asked for this machine's architecture only")
    wide, shaped = (
        compile_artifact(lowered(parse(ATTENTION), chip=chip))
        for chip in ("avx512", "avx512-shaped")
    )
    assert wide.buffers == shaped.buffers
    assert len(wide.code) < len(shaped.code)


GATHER = 'w: real<4, 3>, t: idx<4><N> | %y = gather %w, %t "vd,t->td" : real<N, 3>'


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"t": np.array([0, 4])}, "index 4"),
        ({"t": np.array([0, -1])}, "index -1"),
        ({"t": np.array([0, 2**32])}, "index 4294967296"),
        ({"t": np.array([0.0, 1.0])}, "must hold integers"),
        ({"t": np.array([0])}, r"shape \[1\], not \[2\]"),
        ({"w": None}, "`w` is missing"),
    ],
)
def test_arguments_are_checked_before_machine_code_trusts_them(change, message):
    arguments = {"w": draw(4, 3), "t": np.array([0, 1])} | change
    with pytest.raises(PreskError, match=message):
        executable(parse(GATHER)).run(arguments, {"N": 2})


def test_a_run_past_the_machines_memory_is_refused_with_both_numbers():
    module = parse('x: real<> | %y = broadcast %x "->ab" : real<N, N>')
    with pytest.raises(PreskError, match=r"needs 400,000,000,000,\d+ bytes .* this machine has"):
        executable(module).run({"x": 1.0}, {"N": 10**7})


def test_python_threads_and_a_forked_child_share_an_executable():
    run = executable(parse('x: real<N> | %y = map add %x, %x "a,a->a" : real<N>'), threads=3)
    wrong = []

    def doubles(length):
        x = draw(length, seed=length)
        return np.array_equal(run.run({"x": x}, {"N": length})[0], x + x)

    def work(first):
        wrong.extend(n for n in range(first, 90_000, 3001) if not doubles(n))

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
    if (child := os.fork()) == 0:
        os._exit(0 if doubles(50_000) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_buffers_share_memory_only_while_their_lifetimes_are_apart():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 5000, 60).tolist()
    lifetimes = [(first, first + int(rng.integers(6))) for first in rng.integers(0, 40, 60)]
    offsets, total = arena.place(sizes, lifetimes)
    assert max(map(sum, zip(offsets, sizes))) <= total < sum(sizes) / 2
    for moment in range(46):
        alive = sorted(
            (o, s) for o, s, (a, b) in zip(offsets, sizes, lifetimes) if a <= moment <= b
        )
        assert all(o + s <= following for (o, s), (following, _) in pairwise(alive))


def test_a_constant_is_rounded_once():
    tie = 1 + Fraction(1, 2**24)
    assert nearest(tie, "f32") == 1
    assert nearest(tie + Fraction(1, 2**80), "f32") == 1 + 2.0**-23
    assert nearest(Fraction(10**39), "f32") == np.inf == -nearest(Fraction(-(10**400)), "f64")


def test_a_pool_that_cannot_start_its_threads_says_so_and_leaves_none(monkeypatch):
    start, started = threading.Thread.start, []

    def at_most_two(thread):
        if len(started) == 2:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", at_most_two)
    with pytest.raises(PreskError, match="allows 3 of the 9 threads"):
        Pool(9, None)
    assert not any(thread.is_alive() for thread in started)
