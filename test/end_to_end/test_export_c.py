"""`presk export --target c` and `--target llvm`, judged by C compilers and by the native run."""

import json
import platform
import re
import struct

import numpy as np
import pytest
from exports import Builds, execute, export, need, presk_says, slow
from fuzz_export import BUILDS, export_seed

import presk
from presk.io.pskd.header import read_header
from presk.io.pskd.samples import read_samples, write_samples
from presk.io.pskd.types import Leaf
from presk.numerics.formats import NAMED
from presk.support import keys
from presk.targets.c.names import Names, comment, identifier, string

NET = """
import "lib.psk" as lib
dim B

module Block {
  param w : ℝ[32, 32]  init = xavier_uniform
  param int : ℝ[32]  init = normal(std = 0.5)
  fn apply(x : ℝ[batch: B, 32]) -> ℝ[batch: B, 32] = gelu(x · w + int)
}

module Net {
  param table : ℝ[11, 32]  init = normal(std = 1.0)
  param blocks_w : ℝ[32, class: 5]  init = xavier_uniform
  use blocks : stack{3}(Block)
  use other : lib.Block
  fn stacked(x : ℝ[batch: B, 32]) -> ℝ[batch: B, 32] = blocks.apply(x)
}

fn main(θ : params Net, theta_table : key, 字 : idx[11][batch: B], NAN : f64 = 0.5) uses Rand =
  let x = lib.Block.apply(θ.other, Net.stacked(θ, embed(θ.table, 字)))
  let scores = (x · θ.blocks_w) * real(NAN * 3.0 + 1.0)
  (softmax(axis class, scores), sample(theta_table, scores), log(scores))

fn linear(w : ℝ[64, 40], x : ℝ[batch: B, 64]) -> ℝ[batch: B, 40] = x · w
fn key(x : ℝ[3]) -> ℝ[3] = exp(x * real(100))
fn rate(x : f64) -> f64 = x * 2.0
"""
LIB = """
dim B
module Block {
  param w : ℝ[32]  init = normal(std = 1.0)
  fn apply(x : ℝ[batch: B, 32]) -> ℝ[batch: B, 32] = x * w
}
"""
HOSTILE = 'a*∕ ??∕ "$(touch x)`\\\n#error é'
MAIN = ("--entry", "main", "--dim", "B=7", "--seed", 3, "--threads", 2)
QUICK = ("gcc-O3", "clang-O0", "plain", "sanitized", "aarch64")


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return Builds(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    (folder / "lib.psk").write_text(LIB, "utf-8")
    (path := folder / f"{HOSTILE}.psk").write_text(NET, "utf-8")
    return path


@pytest.fixture(scope="module")
def net(source):
    return export(source, source.parent / "net", *MAIN)


@pytest.fixture(scope="module")
def sanitized(net, builds):
    return builds.program(net, "sanitized")


def realization(folder, **record):
    record = {"default": "f32", "order": {"kind": "standard"}, "fma": True, **record}
    (folder / "r.json").write_text(json.dumps(record))
    return "--realize", f"@{folder / 'r.json'}"


@pytest.mark.parametrize("build", [name if name in QUICK else slow(name) for name in BUILDS])
def test_every_build_has_the_native_bytes(net, builds, build):
    builds.check(net, build)


def test_the_native_file_is_what_run_computes(net, source, tmp_path):
    native = ("--backend", "native", "--realize", "f32")
    presk_says("run", source, *MAIN, *native, "-o", tmp_path / "run.psk.d")
    files = (
        tmp_path / "run.psk.d",
        net / "conformance/native.psk.d",
        net / "conformance/exact.psk.d",
    )
    run, exported, exact = (read_samples(read_header(path), 0, 1) for path in files)
    assert np.isnan(exported[2]).any()
    for theirs, ours, real in zip(run, exported, exact, strict=True):
        np.testing.assert_array_equal(ours, theirs)
        np.testing.assert_allclose(ours, real, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("seed", [1, 3])
def test_random_programs(seed, builds, tmp_path):
    builds.check(export_seed(seed, tmp_path), ("clang-O0", "plain")[seed % 3])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 140))
def test_more_random_programs(seed, builds, tmp_path):
    if folder := export_seed(seed, tmp_path):
        builds.check(folder, list(BUILDS)[seed % len(BUILDS)])


@pytest.mark.parametrize(
    ("chip", "bits", "build"),
    [
        slow("avx2", 5, "gcc-O3"),
        ("avx2", 8, "sanitized"),
        ("avx512-vnni", 4, "clang-O0"),
        slow("avx2", 7, "plain"),
        slow("portable", 3, "aarch64"),
    ],
)
def test_grouped_weights_are_shipped_packed(source, builds, tmp_path, chip, bits, build):
    realize = realization(tmp_path, quant={"w": {"bits": bits, "over": 0, "group": 32}})
    flags = "--entry", "linear", "--dim", "B=9", "--chip", chip, "--no-exact"
    folder = export(source, tmp_path / "out", *flags, *realize)
    assert (folder / "weights.bin").exists() and not (folder / "conformance/exact.psk.d").exists()
    builds.check(folder, build)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the compilers are for another CPU")
@pytest.mark.parametrize(
    ("compiler", "cpu"),
    [("clang", "icelake-server"), slow("gcc", "icelake-server"), slow("gcc", "alderlake")],
)
def test_vnni_code_compiles(source, tmp_path, compiler, cpu):
    need(compiler)
    realize = realization(tmp_path, quant={"w": {"bits": 4, "over": 0, "group": 32}})
    chip, register = ("avx2-vnni", "ymm") if cpu == "alderlake" else ("avx512-vnni", "zmm")
    flags = "--entry", "linear", "--dim", "B=9", "--chip", chip, "--no-exact"
    folder = export(source, tmp_path / "out", *flags, *realize)
    strict = "-std=c11", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", "-Wno-psabi"
    said = execute(compiler, *strict, "-O1", f"-march={cpu}", "-S", "-o-", folder / "kernels.c")
    assert re.search(f"vpdpbusd.*%{register}", said.stdout)


def test_other_weights_are_rounded_and_quantized_on_loading(source, builds, tmp_path):
    quant = {"θ.blocks.w": {"bits": 4, "over": 1, "scheme": "pow2"}}
    quant["θ.blocks_w"] = {"bits": 8, "over": 0}
    params = {"θ.table": "e4m3fn", "θ.blocks.int": "f16", "θ.other.w": "bf16"}
    realize = realization(tmp_path, quant=quant, params=params)
    folder = export(source, tmp_path / "out", *MAIN, *realize, "--no-exact")
    assert "presk_q4 theta_blocks_w_2;" in (folder / "model.h").read_text("utf-8")
    weights, ours, theirs = (tmp_path / f"{name}.psk.d" for name in ("w", "ours", "theirs"))
    presk_says("run", source, "--entry", "Net.init", "--seed", 8, "-o", weights)
    presk_says(
        "run", source, *MAIN, *realize, "--backend=native", "--weights", weights, "-o", theirs
    )
    execute(*builds.program(folder, "sanitized"), weights, ours)
    assert ours.read_bytes() != (folder / "conformance/native.psk.d").read_bytes()
    np.testing.assert_equal(*(read_samples(read_header(path), 0, 1) for path in (ours, theirs)))


INTEGERS = """
module Layer {
  param w : ℝ[5, 5]  init = zeros
  fn apply(x : ℝ[batch: 2, 5]) -> ℝ[batch: 2, 5] = x · w
}
module M {
  param wide : ℝ[5, 48]  init = zeros
  param tall : ℝ[48, 3]  init = zeros
  param half : ℝ[3, 17]  init = zeros
  use layers : stack{3}(Layer)
  fn apply(x : ℝ[batch: 2, 5]) -> ℝ[batch: 2, 17] = layers.apply(x) · wide · tall · half
}
"""
OWN_INTEGERS = """
#include "model.h"
int main(void) {
  presk_arena arena;
  presk_M_apply_in in = {%s};
  presk_M_apply_out out;
  presk_arena_init(&arena, PRESK_M_APPLY_ARENA);
  if (presk_M_apply(&arena, &in, &out)) return 1;
  for (int n = 0; n < 34; n++) printf("%%a ", out.result[n]);
  presk_arena_free(&arena);
}
"""


def test_a_caller_lays_out_integer_weights_itself(builds, tmp_path):
    """Row-major, with an even element in the low nibble. The second layer begins within a byte."""
    (path := tmp_path / "m.psk").write_text(INTEGERS, "utf-8")
    shapes = {"layers.w": (3, 5, 5), "wide": (5, 48), "tall": (48, 3)}
    quant = {name: {"bits": 8 if name == "tall" else 4, "over": -2} for name in shapes}
    realize = realization(tmp_path, quant=quant, params={"half": "f16"})
    folder = export(path, tmp_path / "out", "--entry", "M.apply", *realize, "--no-exact")

    def array(kind, values):
        return f"(const {kind}[]){{{', '.join(map(str, values.ravel().tolist()))}}}"

    draw = np.random.default_rng(0).integers
    x, half = draw(-9, 9, (2, 5)) / 7, (draw(-9, 9, (3, 17)) / 7).astype("f2")
    fields = [f".x = {array('float', x)}", f".theta_half = {array('uint16_t', half.view('u2'))}"]
    tree = {"half": half}
    for name, shape in shapes.items():
        top = 2 ** (quant[name]["bits"] - 1) - 1
        codes, scales = draw(-top, top + 1, shape), draw(1, 9, (*shape[:-2], 1, shape[-1])) / 64
        codes[..., 0, :] = top
        tree[name], q = codes * scales, array("int8_t", codes)
        if top == 7:
            nibbles = np.pad(codes.ravel() & 15, (0, codes.size % 2))
            q = array("uint8_t", nibbles[::2] + 16 * nibbles[1::2])
        fields.append(f".theta_{name.replace('.', '_')} = {{{q}, {array('float', scales)}}}")
    (own := tmp_path / "own.c").write_text(OWN_INTEGERS % ", ".join(fields))
    said = execute(*builds.program(folder, "sanitized", (str(own), f"-I{folder}"))).stdout
    expected = presk.compile(path, entry="M.apply")(tree, x)
    assert list(map(float.fromhex, said.split())) == expected.ravel().tolist()
    for backend in ("native", "kernel"):
        packed = presk.compile(path, entry="M.apply", realize=realize[1], backend=backend)
        np.testing.assert_array_equal(packed(tree, x), expected)


def test_make_checks_and_notices_contraction(source, tmp_path):
    folder = export(source, tmp_path / "out", "--entry", "key")
    assert "void presk_key_(" in (folder / "model.h").read_text("utf-8")
    make = "make", "-s", "check", "OPENMP="
    assert "check passed" in execute(*make, "CFLAGS=-O0", cwd=folder).stdout
    (folder / "conformance/native.psk.d").write_bytes(b"PSKD")
    assert "differs" in execute(*make, "CFLAGS=-O0", cwd=folder, status=2).stderr
    assert "fast-math" in execute(*make, "CFLAGS=-ffast-math", cwd=folder, status=2).stderr
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    arm = "CC=aarch64-linux-gnu-gcc", "LDFLAGS=-static", "RUN=qemu-aarch64"
    fused = execute(*make, *arm, "CFLAGS=-Os -ffp-contract=fast", cwd=folder, status=2)
    assert "compile with -ffp-contract=off" in fused.stderr


CALLER = """
#include <math.h>
#include "model.h"
int main(void) {
  presk_arena arena, small;
  presk_main_in in = {.NAN_ = 2.25, .theta_table_2 = presk_key_of(9)};
  presk_main_out out;
  int32_t ids[7] = {10, 0, 1, 2, 3, 4, 11};
  in.u5B57 = ids;
  if (presk_file_read("conformance/weights.psk.d", &presk_main_weights, &in)) return 1;
  presk_arena_init(&arena, PRESK_MAIN_ARENA_FOR(1));
  presk_arena_init(&small, PRESK_MAIN_ARENA_FOR(1) - 1);
  if (presk_main(&arena, &in, &out) == PRESK_INVALID) puts(arena.error);
  ids[6] = 5;
  if (presk_main(&small, &in, &out) == PRESK_INVALID) puts(small.error);
  if (presk_main(&arena, &in, &out) != PRESK_OK || (uintptr_t)out.result_0 % 64) return 1;
  for (int n = 0; n < 35; n++) printf("%a ", out.result_0[n]);
  for (int n = 0; n < 7; n++) printf("%a ", (double)out.result_1[n]);
  presk_file_release(&presk_main_weights, &in);
  presk_arena_free(&arena), presk_arena_free(&small);
}
"""


@pytest.mark.filterwarnings("ignore:.*W0005")
def test_a_program_of_the_users_calls_the_entry(net, source, builds, tmp_path):
    (tmp_path / "caller.c").write_text(CALLER.replace("model.h", str(net / "model.h")))
    program = builds.program(net, "sanitized", (str(tmp_path / "caller.c"),))
    stray, small, numbers = execute(*program, cwd=net).stdout.splitlines()
    assert stray == "`字` holds an index that is out of range for 11"
    assert small == "the arena is too small"
    function = presk.compile(source, entry="main", dims={"B": 7})
    ids = np.array([10, 0, 1, 2, 3, 4, 5])
    shares, drawn, _ = function(function.inputs(seed=3)[0], keys.key(9), ids, 2.25)
    assert list(map(float.fromhex, numbers.split())) == [*shares.ravel(), *drawn]


def test_layers_are_a_loop_and_a_call_allocates_nothing(net, source, tmp_path):
    flat = export(source, tmp_path, *MAIN, "--straight-line", "--no-exact")
    looped, unrolled = ((folder / "model.c").read_text("utf-8") for folder in (net, flat))
    assert "for (" in looped and "for (" not in unrolled
    assert unrolled.count("PSK_LAUNCH") >= 3
    for name in ("model.c", "kernels.c", "presk_team.h"):
        assert "alloc" not in (net / name).read_text("utf-8")


def test_another_seed_draws_other_tokens(net, sanitized, tmp_path):
    execute(*sanitized, "-s", 4, "-r", 2, tmp_path / "out.psk.d")
    files = tmp_path / "out.psk.d", net / "conformance/native.psk.d"
    ours, exported = (read_samples(read_header(path), 0, 1) for path in files)
    assert (ours[0] == exported[0]).all() and (ours[1] != exported[1]).any()


def test_bad_files_are_refused(net, sanitized, tmp_path):
    weights, inputs = ((net / f"conformance/{n}.psk.d").read_bytes() for n in ("weights", "inputs"))
    path, out = tmp_path / "bad.psk.d", tmp_path / "out.psk.d"
    many = inputs[:6] + struct.pack("<I", 2**32 - 1) + inputs[10:]
    cases = [(weights[:n], "cut short") for n in (17, 22, 30, len(weights) - 1)]
    cases += [(inputs[:n], "cut short") for n in (0, 3, 9, len(inputs) - 1)]
    cases += [(weights + b"\0" * 8, "another model's"), (many, "cut short")]
    cases += [(inputs[:-1] + b"\x0b", "holds the index 11"), (b"text, and no data", "not a .psk.d")]
    cases += [(inputs.replace(b"7]", b"8]") + b"\0", "no tensor of the type of `字`")]
    for data, message in cases:
        path.write_bytes(data)
        assert message in execute(*sanitized, path, out, status=1).stderr, data[:40]
    assert "cannot open" in execute(*sanitized, tmp_path, out, status=1).stderr
    assert "cannot write" in execute(*sanitized, tmp_path / "no/out", status=1).stderr
    assert "usage" in execute(*sanitized, status=2).stderr
    assert not out.exists()


def test_inputs_may_have_any_encoding_and_an_overflow_fails(source, builds, tmp_path):
    folder = export(source, tmp_path / "out", "--entry", "key", "--realize", "f16", "--no-exact")
    program, given, out = (
        builds.program(folder, "plain"),
        tmp_path / "x.psk.d",
        tmp_path / "y.psk.d",
    )
    x = np.array([[-0.03125, 2.0**-9, 0.09375]])
    for format in ("bf16", "f16", "e4m3fn"):
        write_samples(given, "Real[ n : 3 ]", [Leaf("real", (3,))], 1, [[x]], [NAMED[format]])
        execute(*program, given, out)
        np.testing.assert_allclose(read_samples(read_header(out), 0, 1)[0], np.exp(100 * x), 1e-2)
    write_samples(given, "ℝ[3]", [Leaf("real", (3,))], 1, [[x * 2]])
    assert "overflows f16" in execute(*program, given, out, status=1).stderr


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (("--entry", "main"), 1, "[E8003]"),
        (("--entry", "Net.init"), 1, "[E8004]"),
        (("--entry", "rate"), 1, "[E8008]"),
        ((), 2, "--entry"),
        (("--serve",), 2, "inference serve"),
        (("--entry", "key", "--triple", "x"), 2, "--target c takes no --triple"),
        (("--entry", "key", "--tokenizer", "x"), 2, "--tokenizer"),
        (("--entry", "key", "--mode", "graph"), 2, "no mode `graph`"),
        (("--entry", "key", "--target", "go"), 2, "unknown target `go`"),
        (("--entry", "key", "--realize", "e5m2"), 1, "e5m2"),
        (("--entry", "key", "--target=llvm", "--triple=z80"), 2, "no target for the triple"),
        (("--entry", "key", "--target=llvm", "--cpu=pentium9"), 2, "the CPU `pentium9`"),
        (("--entry", "key", "--target=llvm", '--cpu=a"b'), 2, "LLVM's names"),
        (("--entry", "key", "-o", __file__), 2, "is not a folder"),
    ],
)
def test_refusals(cli, source, tmp_path, flags, status, message):
    outcome = cli("export", source, "--target", "c", "-o", tmp_path / "out", *flags)
    assert (outcome.code, message in outcome.err) == (status, True), outcome.err
    assert not (tmp_path / "out").exists()


def test_text_never_becomes_code(tmp_path):
    texts = [HOSTILE, "*/ int x; /*", "a??/", "end\\", '\0001"', "θ.λ", "e\u0301", "9", "_X"]
    texts += ["int", "int_", "errno", "a.b", "a_b", "INT32_MAX", "size_t", "ℝ", "\u202e"]
    names = Names()
    fields = "".join(f"int {names.new(text)}; {comment(text)}\n" for text in texts)
    writes = "".join(f"fwrite({string(t)}, 1, {len(t.encode())}, stdout);" for t in texts)
    includes = "".join(f"#include <{name}.h>\n" for name in ("errno", "stdint", "stdio", "math"))
    source = f"{includes}struct s {{ {fields} }};\nint main(void) {{ {writes} }}\n"
    (tmp_path / "a.c").write_text(source, "utf-8")
    execute("gcc", "-std=c11", "-Wall", "-Wextra", "-Werror", "a.c", cwd=tmp_path)
    assert execute(tmp_path / "a.out").stdout == "".join(texts)
    assert identifier("LayerNorm{8}.apply") == "LayerNorm_8_apply"
    assert identifier("θ.λ") == "theta_lambda"


def test_an_object_for_this_machine(source, builds, tmp_path):
    folder = export(source, tmp_path, *MAIN, "--no-exact", target="llvm")
    assert "define void @psk_main_host(" in (folder / "model.ll").read_text()
    builds.check(folder, "clang-O0")


def test_an_object_for_another_machine(source, builds, tmp_path):
    named = "--triple", "aarch64-linux-gnu", "--cpu", "cortex-a72"
    folder = export(source, tmp_path, *MAIN, "--no-exact", *named, target="llvm")
    assert '"target-cpu"="cortex-a72"' in (folder / "model.ll").read_text()
    builds.check(folder, "aarch64")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the CPU must be of this architecture")
def test_a_cpu_decides_the_level_and_a_header_is_enough_to_call(source, tmp_path):
    folder = export(source, tmp_path, "--entry", "key", "--cpu", "icelake-server", target="llvm")
    assert re.search(r"Tiles for \| avx512-vnni", (folder / "README.md").read_text("utf-8"))
    call = "presk_arena a; presk_key__out o; presk_key__in i = {0}; presk_key_(&a, &i, &o);"
    (folder / "own.c").write_text(f'#include "model.h"\nint main(void) {{ {call} }}\n')
    execute("gcc", "own.c", "model.o", "-lm", cwd=folder)


@pytest.mark.slow
def test_an_entry_under_a_budget(source, builds, tmp_path):
    flags = "--entry", "linear", "--dim", "B=9", "--budget", 0.05
    builds.check(export(source, tmp_path, *flags), "gcc-O3")
    assert "a realization on" in (tmp_path / "README.md").read_text("utf-8")


@pytest.mark.slow
def test_an_encoder_from_the_hub(builds, tmp_path):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    builds.check(export(model, tmp_path, "--dim", "B=2", "--dim", "T=5"), "clang-O0")
    assert (tmp_path / "weights.bin").stat().st_size > 4e7
