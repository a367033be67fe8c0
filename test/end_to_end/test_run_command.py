import json
import math
import shlex
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from presk.support import keys

PROGRAM = """
dim B
dim T <= 16

module Cell {
  param w : ℝ[2, 2]  init = xavier_uniform
  fn apply(x : ℝ[..., 2]) -> ℝ[..., 2] = tanh(x · w)
}

module Net {
  use cells : stack{2}(Cell)
  param table : ℝ[5, c: 2]  init = normal(std = 0.5)
  param place : ℝ[seq: T, c: 2]  init = ones
  fn apply(ids : idx[5][batch: B, seq: T]) -> ℝ[batch: B, seq: T, c: 2] =
    cells.apply(embed(table, ids) + place)
}

fn loss(θ : params Net, pair : (idx[5][batch: B, seq: T], ℝ[c: 2, batch: B])) -> ℝ[] =
  let (ids, y) = pair
  mean((Net.apply(θ, ids) - y)^2)

fn slope(θ : params Net, pair : (idx[5][batch: B, seq: T], ℝ[c: 2, batch: B])) -> params Net =
  grad(λ p. loss(p, pair))(θ)

fn twice(x : ℝ[..., 2]) -> ℝ[..., 2] = x + x
fn image(x : ℝ[batch: B, row: 2, col: T]) -> ℝ[batch: B, row: 2] = sum(axis col, x)
fn ratio(a : ℝ[n: T], b : ℝ[n: T], scale : f64 = 0.5) -> ℝ[n: T] =
  let q = a / b
  tanh(b) + q * real(scale)
fn attend(m : bool[n: 2], x : ℝ[n: 2]) -> ℝ[n: 2] = softmax(axis n, x, where = m)
fn average(x : ℝ[n: T]) -> ℝ[] = mean(x)
fn kinds(k : key, i : idx[9][2], m : bool[n: 1], n : nat = 7, h : f64 = 0.25) = (k, i, m, n + 1, h)
fn hot(pair : (idx[T][batch: B], bool[batch: B])) =
  let (i, m) = pair
  (one_hot(i), m)
fn echo(n : nat = 7, h : f64 = 2.0) = (n, n / 2, h, real(n) * real(h))
fn over(x : ℝ[], h : f64 = 0.0) = abs(x) * real(1.0 / h + 1.0)
fn under() = real(1.0 - 1.0 / 0.0)
fn third() -> ℝ[] = real(1) / real(3)
fn lost() -> ℝ[] = (real(1e100) + real(1) / real(3)) - real(1e100)
fn nothing() -> ℝ[] = sqrt(real(2))^2 - real(2)

optimizer adamw { lr = 0.5 }
fn objective(θ : params Cell, x : ℝ[batch: B, 2]) -> ℝ[] = sum(Cell.apply(θ, x))
training run {
  model = Cell
  objective = objective
  optimizer = adamw
}
"""

BACKENDS = pytest.mark.parametrize("backend", ["interp", "native"])
IDS, TARGETS = [[0, 4, 2], [1, 1, 3]], [[0.5, 1.0], [-1.0, 2.0]]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "p.psk"
    path.write_text(PROGRAM, "utf-8")
    return path


@pytest.fixture
def run(cli, program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda flags: cli("run", program, *shlex.split(flags))


@pytest.fixture
def document(run):
    def parsed(flags):
        done = run(f"{flags} --json --digits 17")
        assert done.code == 0, done.err
        return json.loads(done.out)

    return parsed


@pytest.fixture
def pack(cli, run):
    def write(sample, text, out="d.psk.d"):
        Path("rows.txt").write_text(text)
        assert cli("data", "pack", "--type", sample, "rows.txt", "-o", out).code == 0

    return write


def array(tensor):
    return np.array(tensor["data"], float)


def tree(value):
    return {name: array(value[name]) for name in ("table", "place")} | {
        "cells.w": array(value["cells"]["w"])
    }


def loss_in_numpy(θ, ids, y):
    x = θ["table"][np.array(ids)] + θ["place"]
    for w in θ["cells.w"]:
        x = np.tanh(x @ w)
    return ((x - np.array(y).T[:, None]) ** 2).mean()


def some_weights(length=3):
    draw = np.random.default_rng(0).normal
    return {
        "table": draw(size=(5, 2)),
        "place": draw(size=(length, 2)),
        "cells.w": draw(size=(2, 2, 2)),
    }


def save_params(path, θ):
    data = b"".join(leaf.astype("<f8").tobytes() for leaf in θ.values())
    Path(path).write_bytes(
        b"PSKD" + struct.pack("<HI", 1, 10) + b"params Net" + struct.pack("<Q", 1) + data
    )


def refused(done, code, said=""):
    return done.code == 1 and f"[{code}]" in done.err and said in done.err and not done.out


def test_each_input_comes_from_its_own_key(document):
    inputs = document("--entry loss --dim B=2 --dim T=3 --seed 5")["inputs"]
    θ, (first, second) = tree(inputs["θ"]), (keys.split(keys.key(5), n) for n in (0, 1))
    assert θ["table"].ravel().tolist() == (keys.normals(keys.split(first, 0), 10) * 0.5).tolist()
    assert (θ["place"] == 1).all()
    layer = keys.split(keys.split(keys.split(first, 2), 1), 0)
    assert (
        θ["cells.w"][1].ravel().tolist() == ((2 * keys.uniforms(layer, 4) - 1) * 1.5**0.5).tolist()
    )
    ids, y = map(array, inputs["pair"])
    assert ids.ravel().tolist() == np.floor(keys.uniforms(keys.split(second, 0), 6) * 5).tolist()
    assert y.ravel().tolist() == keys.normals(keys.split(second, 1), 4).tolist()


@pytest.mark.parametrize(
    ("flags", "error"),
    [("", 1e-14), ("--backend native", 1e-14), ("--backend llvm --realize f32 --threads 2", 1e-5)],
)
def test_the_result_is_that_of_the_inputs_shown(document, flags, error):
    shown = document(f"--entry loss --dim B=2 --dim T=3 {flags}")
    ids, y = shown["inputs"]["pair"]
    expected = loss_in_numpy(tree(shown["inputs"]["θ"]), ids["data"], array(y))
    assert array(shown["result"]) == pytest.approx(expected, rel=error)
    assert (shown["dims"], shown["entry"], shown["seed"]) == ({"B": 2, "T": 3}, "loss", 0)


@BACKENDS
def test_every_kind_of_value_prints(run, document, backend):
    key = keys.split(keys.key(0), 0)[:4].hex()
    ids = np.floor(keys.uniforms(keys.split(keys.key(0), 1), 2) * 9).astype(int).tolist()
    assert run(f"--entry kinds --backend {backend}").out == (
        "(key, idx[9][2], bool[n: 1], nat, f64)"
        f" = (key {key}…, [2] {ids}, [n: 1] [true], 8, 0.25)\n"
    )
    shown = document(f"--entry kinds --backend {backend} --result-only")
    assert "inputs" not in shown
    assert shown["result"] == [
        f"key {key}",
        {"axes": [{"len": 2, "name": None}], "bound": 9, "data": ids},
        {"axes": [{"len": 1, "name": "n"}], "data": [True]},
        *(8, 0.25),
    ]
    empty = run(f"--entry twice --dim a=2 --dim b=0 --backend {backend}")
    assert empty.out == "ℝ[a: 2, b: 0, 2] = [a: 2, b: 0, 2] [[], []]\n"


@BACKENDS
def test_a_number_made_a_real_is_still_a_number(run, document, backend):
    assert run(f"--entry echo --backend {backend}").out == "(nat, int, f64, ℝ[]) = (7, 3, 2, 14)\n"
    assert document(f"--entry echo --backend {backend}")["result"][:3] == [7, 3, 2.0]


@BACKENDS
@pytest.mark.parametrize(("entry", "printed"), [("over", "inf"), ("under", "-inf")])
def test_a_number_divided_by_zero_is_carried_and_blamed(run, backend, entry, printed):
    line = next(n for n, text in enumerate(PROGRAM.splitlines(), 1) if f"fn {entry}(" in text)
    done = run(f"--entry {entry} --backend {backend}")
    assert (done.code, done.out) == (0, f"ℝ[] = {printed}\n")
    assert "[W0005]" in done.err and "`div`" in done.err and f"p.psk:{line}:" in done.err


def test_verbose_shows_trees_by_field(run):
    lines = run("--entry Net.init --dim T=1 --digits 1 --verbose --bits 64").out.splitlines()
    assert lines[0] == "-- entry Net.init with T = 1 at 64 bits, seed 0"
    assert [line.split(" [[")[0] for line in lines[2:]] == [
        *("-- result", "params = {", "  table = [5, c: 2]", "  place = [seq: 1, c: 2]"),
        *("  cells = {", "    w = [2, 2, 2]", "  }", "}"),
    ]


def test_codes_are_the_bits_of_the_realization(run):
    for realize, form in (("f32", ">f"), ("f64", ">d")):
        shown = json.loads(run(f"--entry third --backend native --realize {realize} --codes").out)
        codes = [struct.pack(form, 1 / 3).hex()]
        assert shown["result"] == {"axes": [], "codes": codes, "format": realize}


def test_an_optimizer_step_gets_a_second_moment_that_is_not_negative(document):
    shown = document("--entry adamw.step")
    inputs = shown["inputs"]
    θ, m, v, g = (array(t["w"]) for t in (inputs["θ"], *inputs["s"], inputs["g"]))
    assert (inputs["t"], inputs["total"]) == (3, 10) and (v >= 0).all()
    m, v = (0.9 * m + 0.1 * g) / (1 - 0.9**3), (0.999 * v + 0.001 * g * g) / (1 - 0.999**3)
    assert array(shown["result"][0]["w"]) == pytest.approx(θ - 0.5 * m / (v**0.5 + 1e-8))


def test_policies_and_unrolling_change_no_digit(run):
    flags = "--entry slope --dim B=1 --dim T=2 --digits 30"
    shown = {run(f"{flags} {more}").out for more in ("", "--remat recompute", "--unroll-stack")}
    assert len(shown) == 1 and shown.pop().startswith("params = {")


def test_certify_raises_the_precision_until_the_digits_hold(run):
    assert run("--entry lost").out == "ℝ[] = 0\n"
    done = run("--entry lost --certify")
    assert done.out == "ℝ[] = 0.333333333333\n" and "is proved, at 512 bits" in done.err


def test_certify_says_what_it_cannot_prove(run, document):
    assert "not proved at 8192 bits: result lies between -" in run("--entry nothing --certify").err
    assert document("--entry nothing --certify")["certified"] is False


@BACKENDS
@pytest.mark.parametrize("weights", ["w.psk.d", "w.safetensors", "w.npz"])
def test_files_supply_the_arguments_and_their_dimensions(document, pack, backend, weights):
    θ = some_weights()
    save_params("w.psk.d", θ), save_file(θ, "w.safetensors"), np.savez("w.npz", **θ)
    pack("(idx[5][3], ℝ[2])", "3 3 3 9 9\n0 4 2 0.5 -1\n1 1 3 1 2\n3 3 3 9 9")
    flags = f"--weights {weights} --data d.psk.d --from 1 --samples 2 --backend {backend}"
    shown = document(f"--entry loss {flags}")
    assert shown["dims"] == {"B": 2, "T": 3}
    assert array(shown["result"]) == pytest.approx(loss_in_numpy(θ, IDS, TARGETS), rel=1e-14)


def test_a_file_leaves_the_other_arguments_as_they_were(document):
    np.savez("d.npz", **{"pair.0": IDS, "pair.1": TARGETS})
    given, seeded = (document(f"--entry loss {f}") for f in ("--data d.npz", "--dim B=2 --dim T=3"))
    assert given["inputs"]["θ"] == seeded["inputs"]["θ"]
    assert given["inputs"]["pair"][0]["data"] == IDS
    second = document("--entry loss --data d.npz --from 1")["inputs"]["pair"]
    assert (second[0]["data"], array(second[1]).tolist()) == ([IDS[1]], [[1], [2]])


@pytest.mark.parametrize("prefix", ["", "θ."])
def test_one_file_may_hold_every_argument(run, document, prefix):
    θ = some_weights()
    np.savez("d.npz", **{prefix + k: v for k, v in θ.items()}, **{"pair.0": IDS, "pair.1": TARGETS})
    shown = document("--entry loss --data d.npz")
    assert array(shown["result"]) == pytest.approx(loss_in_numpy(θ, IDS, TARGETS), rel=1e-14)
    assert refused(run("--entry loss --data d.npz --weights d.npz"), "E7001", "both supply `θ`")
    np.savez("d.npz", **{"pair.0": IDS, "y": TARGETS})
    assert refused(run("--entry loss --data d.npz"), "E9005", "lacks `pair.1`, and has `y`")


def test_a_sample_type_fixes_an_index_bound_and_fills_a_mask(run, pack):
    pack("(idx[3], bool[])", "1 0")
    assert run("--entry hot --data d.psk.d").out.endswith("[[0, 1, 0]], [batch: 1] [false])\n")


def test_the_length_of_a_weight_file_fixes_one_dimension(run, document):
    save_params("w.psk.d", some_weights(7))
    flags = "--entry Net.apply --dim B=1 --weights w.psk.d"
    assert document(flags)["dims"] == {"B": 1, "T": 7}
    assert refused(run(f"{flags} --dim T=8"), "E9003") and refused(
        run(f"{flags} --dim T=6"), "E9005"
    )
    Path("w.psk.d").write_bytes(Path("w.psk.d").read_bytes()[:-8])
    assert refused(run(flags), "E9005", "no value of T")


@BACKENDS
def test_data_gives_an_open_prefix_its_axes(run, pack, backend):
    for given, shown in (([1.0, 2.0], "[2] [2, 4]"), ([[[1.0, 2.0]]], "[1, 1, 2] [[[2, 4]]]")):
        np.save("x.npy", given)
        assert run(f"--entry twice --data x.npy --backend {backend}").out.endswith(f"= {shown}\n")
    pack("ℝ[2]", "1 2\n3 4")
    assert run(f"--entry twice --data d.psk.d --backend {backend}").out.endswith(
        "[[2, 4], [6, 8]]\n"
    )


def test_a_flat_sample_takes_the_shape_of_the_argument(run, pack):
    pack("ℝ[6]", "1 2 3 4 5 6")
    assert run("--entry image --data d.psk.d").out.endswith("[[6, 15]]\n")


@pytest.mark.parametrize(
    ("sample", "row", "flags", "code"),
    [
        ("ℝ[2]", "1 2", "--entry loss", "E9005"),
        ("(ℝ[1], ℝ[2])", "1 2 3", "--entry loss", "E9005"),
        ("(idx[5][1], ℝ[3])", "1 2 3 4", "--entry loss", "E9005"),
        ("idx[5][1]", "1", "--entry Net.apply --dim T=2", "E9005"),
        ("ℝ[3, 2]", "1 2 3 4 5 6", "--entry image", "E9005"),
        ("idx[5][1]", "1", "--entry Net.apply --dim B=2", "E7001"),
        ("idx[5][17]", "1 " * 17, "--entry Net.apply", "E7001"),
        ("ℝ[2]", "1 2", "--entry average", "E7001"),
        ("ℝ[2]", "1 2", "--entry third", "E7001"),
        ("idx[5][1]", "1", "--entry Net.apply --from 1", "E9003"),
        ("idx[5][1]", "1", "--entry Net.apply --samples 0", "E9003"),
    ],
)
def test_samples_that_do_not_fit_are_refused(run, pack, sample, row, flags, code):
    pack(sample, row)
    assert refused(run(f"{flags} --data d.psk.d"), code)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"table": None}, "lacks `table`"),
        ({"bias": np.ones(2)}, "has `bias`"),
        ({"table": np.ones((2, 5))}, "`θ.table` has the shape [2, 5]"),
        ({"table": np.ones((5, 2), int)}, "holds int64"),
    ],
)
def test_weights_that_do_not_fit_are_named(run, change, said):
    save_file(
        {k: v for k, v in (some_weights() | change).items() if v is not None}, "w.safetensors"
    )
    assert refused(run("--entry Net.apply --dim B=1 --weights w.safetensors"), "E9005", said)


@pytest.mark.parametrize("suffix", ["psk.d", "safetensors", "npz"])
def test_a_saved_tree_is_a_weight_file(run, document, suffix):
    done = run(f"--entry Net.init --dim T=2 --out w.{suffix}")
    assert (done.out, done.err) == ("", f"presk run: wrote w.{suffix}\n")
    loaded = document(f"--entry Net.apply --dim B=1 --weights w.{suffix}")["inputs"]["θ"]
    assert loaded == document("--entry Net.init --dim T=2")["result"]


@pytest.mark.parametrize("suffix", ["psk.d", "safetensors", "npz", "npy"])
def test_a_saved_tensor_is_a_data_file(run, document, suffix):
    flags = "--entry twice --dim batch=3 --backend native --realize f32"
    saved = document(f"{flags} --out y.{suffix}")["result"]
    assert document(f"--entry twice --data y.{suffix}")["inputs"]["x"]["data"] == saved["data"]


def test_a_tuple_is_saved_by_position(cli, run):
    assert (
        run("--entry kinds --out r.safetensors").code == run("--entry kinds -o r.psk.d").code == 0
    )
    saved = load_file("r.safetensors")
    assert saved["result.0"].tobytes() == keys.split(keys.key(0), 0) and saved["result.3"] == 8
    assert "(idx[256][32], idx[9][2], bool[n: 1], ℝ[], ℝ[])" in cli("data", "info", "r.psk.d").out


@BACKENDS
def test_the_first_inf_or_nan_is_blamed_on_its_operation(run, backend):
    line = PROGRAM.splitlines().index("  let q = a / b") + 1
    np.savez("d.npz", a=[1.0, 0.0, 1.0], b=[0.0, 0.0, 1e300], scale=2.0)
    done = run(f"--entry ratio --data d.npz --backend {backend}")
    assert done.code == 0 and done.out.endswith("[inf, nan, 1]\n")
    assert "[W0005]" in done.err and "`div`" in done.err and f"p.psk:{line}:" in done.err
    np.savez("d.npz", a=[math.nan])
    assert "`a` already holds one" in run(f"--entry ratio --data d.npz --backend {backend}").err


def test_an_argument_that_overflows_its_format_is_named(run):
    np.savez("d.npz", a=[1.0, -1e300, 1.0], b=[1.0, 1.0, 1.0], scale=2.0)
    done = run("--entry ratio --data d.npz --backend native --realize f32")
    assert "[W0005]" in done.err and "the argument `a` is too large for f32" in done.err


@BACKENDS
def test_a_run_without_a_meaning_is_refused(run, backend):
    np.savez("mask.npz", m=[False, False])
    assert refused(run(f"--entry attend --data mask.npz --backend {backend}"), "E7001")
    for index in (5, -1, 2**32):
        np.save("ids.npy", [[0, index]])
        assert refused(run(f"--entry Net.apply --data ids.npy --backend {backend}"), "E7001")
    np.save("empty.npy", np.zeros(0))
    for flags in ("--dim T=0", "--data empty.npy"):
        assert refused(run(f"--entry average {flags} --backend {backend}"), "E7003")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--entry averag", "did you mean `average`"),
        ("--entry average", "`T`"),
        ("--entry average --dim T=17", "16"),
        ("--entry average --dim T=1 --dim X=1", "`X`"),
        ("--entry twice", "`...`"),
        ("--entry twice --dim a=100000000 --dim b=100000000", "this machine has"),
        ("--entry twice --dim a=100000000000", "the reference interpreter needs"),
        ("--entry twice --dim a=3000000000 --backend native", "limit"),
        ("--entry third --weights w.npy", "takes no argument"),
    ],
)
def test_an_entry_that_cannot_run_is_refused(run, flags, said):
    assert refused(run(flags), "E7001", said)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "--entry is required; functions: Cell.apply, "),
        ("--entry third --codes", "--backend native"),
        ("--entry third --certify --backend native", "--backend interp"),
        ("--entry third --samples 2", "--data"),
        ("--entry third --out r.txt", "format of r.txt"),
        ("--entry third --out no/r.npy", "no folder"),
        ("--entry kinds --out r.npy", "one tensor"),
        ("--entry third --digits 0", "--digits"),
        ("--entry third --const N=1_0", "--const takes NAME=N"),
        ("--entry third --plan @p.json --realize f32", "give --plan or --realize"),
    ],
)
def test_a_usage_error_is_one_line(run, flags, said):
    done = run(flags)
    assert done.code == 2 and said in done.err and done.err.count("\n") == 1


def test_a_model_runs_on_its_own_weights(cli, tmp_path, monkeypatch):
    models = pytest.importorskip("hub_models")
    monkeypatch.chdir(tmp_path)
    folder, ids = models.random_model(tmp_path / "tiny", "gpt2"), models.some_ids(2, 3)
    expected = models.oracle_logits(models.oracle(folder), ids)
    np.save("ids.npy", ids)
    done = cli("run", folder, "--data", "ids.npy", "--out", "logits.npy", "--json")
    assert list(json.loads(done.out)["inputs"]) == ["ids"]
    assert np.load("logits.npy").dtype == np.float32
    assert models.gap(np.load("logits.npy"), expected) < 1e-4
    Path("copy.psk").write_text(cli("dump", folder, "--stage", "source").out, "utf-8")
    flags = ("--weights", folder, "--data", "ids.npy", "--samples", 1, "--bits", 80)
    assert cli("run", "copy.psk", *flags, "--out", "exact.npy").code == 0
    assert models.gap(np.load("exact.npy"), expected[:1]) < 1e-4
