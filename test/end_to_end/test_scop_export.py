"""`presk export --target c --mode scop`: the nests are built, run, and read back."""

import json
import subprocess

import pytest
from exports import need, slow
from random_programs import ENTRY, generate

from presk.export.scop.proof import read_scop

PROGRAM = """
dim T
module Layer {
  param w : ℝ[c: 6, 6]  init = xavier_uniform
  fn apply(x : ℝ[seq: T, c: 6]) -> ℝ[seq: T, c: 6] =
    let p = softmax(axis seq2, ein[seq, seq2](x * x), where = causal_mask(seq: T))
    x + gelu(ein[seq, c](p * x) · w)
}
module Net {
  param table : ℝ[9, c: 6]  init = normal(std = 1.0)
  use layers : stack{3}(Layer)
  fn apply(ids : idx[9][seq: T]) -> ℝ[seq: T, c: 6] = layers.apply(tanh(embed(table, ids)))
}
fn learn(θ : params Net, ids : idx[9][seq: T]) = grad(λ t. mean(Net.apply(t, ids)^2))(θ)
fn sums(x : ℝ[a: 3, b: 400], y : ℝ[a: 3, b: 400], z : ℝ[n: 8300], k : key) uses Rand =
  let (first, second) = split_key(k)
  let products = (ein[a](x * y), ein[](x * y), x[b: 0..130] · y[a: 0, b: 0..130])
  let edges = pad_edges(axis a, before: 1, after: 2, y[b: 0..2])
  (products, sum(z), sum(x), max(axis b, x), log(abs(y)), argmax(x), sample(first, x),
   second, edges)
fn chunks(x : ℝ[a: 3, b: 23], w : ℝ[b: 23, 2]) =
  let shares = softmax(axis b, x, where = positions(b: 23) > positions(a: 23)[a: 0..3])
  let none = x[b: 0..0]
  (sum(none), max(none), sum(axis b, none), none · w[0..0], any(none > none),
   x · w, shares · w, x[b: 0..10] · w[0..10], x[b: 0..7] · w[0..7], x[b: 0..4] · w[0..4], sum(x))
"""


@pytest.fixture
def export(cli, tmp_path):
    def run(*flags, text=PROGRAM, code=0):
        (tmp_path / "net.psk").write_text(text, "utf-8")
        out = tmp_path / "out"
        done = cli("export", tmp_path / "net.psk", "--target=c", "--mode=scop", "-o", out, *flags)
        assert done.code == code, done.err
        return done.err if code else out

    return run


def run(folder, *command):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def check(folder, *flags, compiler="gcc"):
    """Builds all as one file, which is several times faster than the Makefile's way."""
    sources = ["driver.c", "functions.c", *(f"nests/{p.name}" for p in folder.glob("nests/*.c"))]
    (folder / "all.c").write_text("".join(f'#include "{name}"\n' for name in sources))
    strict = "-std=c11 -ffp-contract=off -Wall -Wextra -Werror -Wno-unknown-pragmas -I."
    built = run(folder, compiler, *strict.split(), *flags, "all.c", "-o", "scop", "-lm")
    assert built.returncode == 0, built.stderr
    emulator = ["qemu-aarch64"] * compiler.startswith("aarch64")
    done = run(folder, *emulator, "./scop", "-c", "conformance/native.bin")
    assert done.returncode == 0, done.stdout + done.stderr


def nests_of(folder):
    return json.loads((folder / "nests.json").read_text("utf-8"))["nests"]


def test_only_gathers_and_scatters_are_not_static_control(export):
    folder = export("--entry", "learn", "--dim", "T=19")
    nests = nests_of(folder)
    reasons = {nest["operation"]: nest["reason"] for nest in nests if not nest["static_control"]}
    assert reasons.keys() == {"gather", "scatter"}
    assert all("in a subscript of" in reason for reason in reasons.values())
    assert {nest["launches"] for nest in nests} >= {1, 3}
    assert {path.stem for path in folder.glob("nests/*.c")} == {nest["name"] for nest in nests}
    check(folder, "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


REALIZATIONS = {
    "f32": "f32",
    "f64": "f64",
    "bf16": "bf16",
    "strict": {"default": "f32", "order": {"kind": "sequential"}},
    "interleaved": {"default": "f16", "order": {"kind": "interleaved", "partials": 4}},
}


MIXED = {
    "sums": {
        "default": "e8m15",
        "order": {"kind": "standard"},
        "accum": {"sums/%9": "f64"},
    },
    "learn": {
        "default": "f64",
        "order": {"kind": "standard"},
        "fma": True,
        "functions": {"Layer.apply": "f16"},
        "params": {"table": "bf16"},
    },
}


@pytest.mark.parametrize("name", REALIZATIONS)
def test_every_order_of_a_sum_has_the_bytes_of_machine_code(export, tmp_path, name):
    if not isinstance(realize := REALIZATIONS[name], str):
        (tmp_path / "r.json").write_text(json.dumps(realize))
        realize = f"@{tmp_path / 'r.json'}"
    folder = export("--entry", "sums", "--realize", realize, "--seed", 2**64 - 1)
    assert all(nest["static_control"] for nest in nests_of(folder))
    check(folder, *(["-O3"] if name == "f64" else []), compiler="clang" if name == "f64" else "gcc")


@pytest.mark.parametrize("fma", [False, True])
def test_chunks_have_the_bytes_of_machine_code(export, tmp_path, fma):
    record = {"default": "f32", "order": {"kind": "chunked", "size": 5}, "fma": fma}
    (tmp_path / "r.json").write_text(json.dumps(record))
    folder = export("--entry", "chunks", "--realize", f"@{tmp_path / 'r.json'}")
    assert all(nest["static_control"] for nest in nests_of(folder))
    check(folder)


@pytest.mark.parametrize(
    "flags",
    [
        "--entry sums",
        slow("--entry learn --dim T=5 --realize f16"),
        slow("--entry learn --dim T=5 --realize f64"),
    ],
)
def test_aarch64_has_the_same_bytes(export, flags):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    check(export(*flags.split()), "-O1", "-static", compiler="aarch64-linux-gnu-gcc")


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 60))]
)
def test_random_programs_have_the_bytes_of_machine_code(export, seed):
    program, realize = generate(seed), ("f32", "bf16", "f64")[seed % 3]
    dims = [word for name, value in program.dims.items() for word in ("--dim", f"{name}={value}")]
    check(export("--entry", ENTRY, "--realize", realize, *dims, text=program.source))


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["sums", "learn"])
def test_mixed_formats_have_the_bytes_of_machine_code(export, tmp_path, entry):
    (tmp_path / "r.json").write_text(json.dumps(MIXED[entry]))
    sizes = ["--dim", "T=5"] * (entry == "learn")
    check(export("--entry", entry, "--realize", f"@{tmp_path / 'r.json'}", *sizes))


def test_the_makefile_checks_and_times_and_notices_another_order(export):
    text = "module int { fn é(x : ℝ[2, 40], w : ℝ[40, 3]) = exp(x · w) }"
    folder = export("--entry", "int.é", text=text)
    product, other = (nest["name"] for nest in nests_of(folder))
    made = run(folder, "make", "-s", "check", "time", "CFLAGS=-Wall -Wextra -Werror")
    assert made.returncode == 0 and "2 of 2 nests" in made.stdout and product in made.stdout
    source = folder / f"nests/{product}.c"
    source.write_text(source.read_text("utf-8").replace("[k]", "[39 - k]"), "utf-8")
    made = run(folder, "make", "-s", "check", "CFLAGS=")
    assert made.returncode != 0 and f"{product}: " in made.stdout and "1 of 2" in made.stdout
    assert run(folder, "./scop", "-c", "conformance/native.bin", other).returncode == 0
    (folder / "cut.bin").write_bytes((folder / "conformance/native.bin").read_bytes()[:-1])
    for words, reason in {
        "-c cut.bin": "cut short",
        "-c nests.json": "no results",
        "-c absent": "No such file",
        "-r 0": "usage",
        "-s": "usage",
        "-r -1": "no natural",
        "nothing": "no such nest",
    }.items():
        done = run(folder, "./scop", *words.split())
        assert done.returncode == 2 and reason in done.stderr


def read(body):
    head = "void f(const float x[4][4], const int ids[4], float y[4])"
    loops = f"for (long i = 0; i < 4; i++) {{ {body} }}"
    return read_scop(f"{head} {{\n#pragma scop\n{loops}\n#pragma endscop\n}}", ["pure"])


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("for (long j = 0; j < i + 1; j++) y[i] = x[i][i - j] < 0 ? pure(y[j]) : 1;", None),
        ("y[i] = x[0][i - 1 > 0 ? i - 1 : 0];", None),
        ("y[i] = x[ids[i]][0];", "`ids[i]` is data"),
        ("const int n = ids[i]; y[n] = 0;", "`n` is data"),
        ("for (long j = 0; j < 2; j++) y[i * j] = 0;", "`i * j` is not affine"),
        ("for (long j = 0; j < ids[i]; j++) y[i] = 0;", "`ids[i]` is data"),
        ("for (long j = 0; j < 4; j += 2) y[j] = 0;", "count up by one"),
        ("if (x[i][i] < 0) y[i] = 0;", "neither a loop nor"),
        ("i = 2;", "neither a loop nor"),
        ("y[i] = i++;", "has an effect"),
        ("y[i] = other(1);", "`other` is not declared const"),
    ],
)
def test_the_reader_tells_what_is_not_static_control(body, reason):
    reasons = read(body).reasons
    assert not reasons if reason is None else reason in reasons[0]


@pytest.mark.parametrize("body", ["y[i + 1] = 0;", "y[i] = x[i][i - 1];", "y[i] = x[i];"])
def test_the_reader_finds_an_access_outside_its_array(body):
    with pytest.raises(IndexError):
        read(body)


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ("", 2, "needs --entry"),
        ("--entry learn", 1, "[E8003]"),
        ("--entry Net.init", 1, "[E8004]"),
        ("--entry sums --threads 2", 2, "takes no --threads"),
        ("--entry learn --dim T=2 --realize @quant.json", 2, "quantizes"),
    ],
)
def test_a_refusal_names_its_cause(export, tmp_path, monkeypatch, flags, code, words):
    monkeypatch.chdir(tmp_path)
    quantizing = REALIZATIONS["strict"] | {"quant": {"table": {"bits": 8, "over": 0}}}
    (tmp_path / "quant.json").write_text(json.dumps(quantizing))
    assert words in export(*flags.split(), code=code)
