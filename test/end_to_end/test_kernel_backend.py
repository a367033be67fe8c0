"""`--backend kernel` on each command that has it, its counts, and `run --codes`."""

import json

import ml_dtypes
import numpy as np
import pytest
from agreement import runnable_cpus
from fuzz import check_executors
from test_serve_program import Program

import presk

SOURCE = """
dim N
type Row = ℝ[n: N]
fn same(x : Row) = -x
fn square(x : Row) = x * x
fn inverse(x : Row) = real(1) / x
fn logarithm(x : Row) = log(x)
fn smooth(x : Row) = (exp(-abs(x)), tanh(x), erf(x), gelu(x), sigmoid(x), sin(x), cos(x))
fn dot(x : Row, y : Row) = x · y
fn mixed(x : Row) = (-x, argmax(x), causal_mask(a: 2))
"""
NONE = {"saturations": 0, "infinities": 0, "nans": 0, "wraps": 0}


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "f.psk").write_text(SOURCE, "utf-8")
    return path


def realization(path, **maps):
    record = {"default": "f32", "order": {"kind": "sequential"}, **maps}
    (file := path.with_suffix(".json")).write_text(json.dumps(record))
    return f"@{file}"


@pytest.mark.parametrize("seed", range(105, 117))
def test_equal_bytes_on_a_random_program_under_a_random_realization(seed, tmp_path, monkeypatch):
    monkeypatch.delenv("PRESK_VERIFY")
    cpus = runnable_cpus()
    pair = [cpus[seed % len(cpus)], cpus[0]]
    assert "random realization" in check_executors(seed, tmp_path, pair, native=seed % 4 > 0)


@pytest.mark.parametrize(
    ("format", "kind"),
    [
        ("f64", np.float64),
        ("f32", np.float32),
        ("f16", np.float16),
        ("bf16", ml_dtypes.bfloat16),
        ("e4m3fn", ml_dtypes.float8_e4m3fn),
        ("e2m1", ml_dtypes.float4_e2m1fn),
    ],
)
def test_codes_are_the_formats_own_bits(cli, path, format, kind):
    x = np.array([0, -0.0, 1.5, -3, 0.3, 1e-3, 1e-7, 5.1])
    np.save(data := path.with_suffix(".npy"), x)
    flags = ("run", path, "--entry", "mixed", "--data", data, "--realize", format, "--codes")
    outcome = cli(*flags, "--backend", "kernel")
    reals, index, mask = json.loads(outcome.out)["result"]
    digits = ml_dtypes.finfo(kind).bits // 4
    codes = (-x).astype(kind).view(f"u{np.dtype(kind).itemsize}")
    assert (reals["format"], reals["codes"]) == (format, [f"{c:0{digits}x}" for c in codes])
    assert (index["codes"], mask["codes"]) == (["00000007"], ["01", "00", "01", "01"])
    assert outcome.err == "presk run: 0 saturations, 0 infinities, 0 NaNs, 0 wraps\n"
    native = cli(*flags, "--backend", "native")
    assert "E7005" in native.err if format[0] == "e" else native.out == outcome.out


@pytest.mark.filterwarnings("ignore:.W0005")
@pytest.mark.parametrize(
    ("entry", "realize", "x", "counts"),
    [
        ("square", "e2m1", [1, 2, 3, -4, 6], {"saturations": 3}),
        ("same", "e2m1", [1, 100, -100], {"saturations": 2}),
        ("square", "e4m3fn", [20, 22, np.nan], {"nans": 1}),
        ("square", "e5m2", [224, 256, np.inf], {"infinities": 1}),
        ("square", "f32", [1e19, 1e20, 1e39], {"infinities": 2}),
        ("inverse", "f32", [1, 2, 4], {}),
        ("inverse", "e2m1", [1, 2, 4], {}),
        ("inverse", "f64", [1, 0, 4], {"infinities": 1}),
        ("logarithm", "f32", [1, 0, -1, -2, np.nan], {"infinities": 1, "nans": 2}),
        ("smooth", "f32", [0, 1e-40, 1, -90, 200, 1e30, -3e38], {}),
        ("smooth", "f64", [0, 1e-310, 1, -750, 800, 1e200, -1e308], {}),
    ],
)
def test_counts(path, entry, realize, x, counts):
    function = presk.compile(path, entry, realize=realize, backend="kernel")
    function(np.array(x, float))
    assert function.counts == NONE | counts


@pytest.mark.parametrize(
    ("accum", "total", "counts"),
    [("i8", 300 - 256, {"wraps": 1}), ("i8/sat", 127, {"saturations": 2})],
)
def test_counts_of_an_integer_sum(path, accum, total, counts):
    realize = realization(path, product={"dot/%2": "i16"}, accum={"dot/%2": accum})
    function = presk.compile(path, "dot", realize=realize, backend="kernel")
    assert function(np.full(3, 10.0), np.full(3, 10.0)) == total
    assert function.counts == NONE | counts


def test_machine_code_counts_nothing(path):
    assert presk.compile(path, "same").counts is None


@pytest.mark.parametrize("flags", [(), ("--no-cache",)])
def test_serving_gives_the_tokens_of_machine_code(cli, tmp_path, flags):
    program = Program(cli, tmp_path, clause="generate = draw")
    native, kernel = (
        program.report("--tokens", 8, "--backend", backend, *flags)
        for backend in ("native", "kernel")
    )
    assert (kernel["generated"], kernel["cached"]) == (native["generated"], not flags)
    assert "0 infinities, 0 NaNs" in kernel["notes"] and "NaNs" not in native["notes"]
