"""`presk dump`, `presk-opt` and `presk-translate`: what they print, and how they refuse."""

import re
from pathlib import Path

import numpy as np
import pytest

from presk.cli import opt, translate

SOURCE = """\
const D = 4
dim B
dim T

module Mix {
  param w : ℝ[D, c: D]
  fn apply(x : ℝ[batch: B, seq: T, c: D]) -> ℝ[batch: B, seq: T, c: D] =
    let p = softmax(axis seq2, ein[batch, seq, seq2](x * x), where = causal_mask(seq: T))
    ein[batch, seq, c](p * (x · w))
}

fn energy(k : key, x : ℝ[n: D]) -> ℝ[] uses Rand = sum(dropout(0.5, k, x) * x)
fn slope(k : key, x : ℝ[n: D]) -> ℝ[n: D] uses Rand = grad(λ v. energy(k, v))(x)
"""


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "mix.psk").write_text(SOURCE, "utf-8")
    return path


@pytest.mark.parametrize(
    ("flags", "present", "absent"),
    [
        ("source", "fn energy(k : key", "core."),
        ("tokens", "causal_mask", "core."),
        ("ast", "energy", "core."),
        ("elab", "ℝ[n: 4]", "core."),
        ("elab --module Mix", "Mix.apply", "energy"),
        ("presk --const D=6", "!core.real<n: 6>", "core.function"),
        ("presk --function slope", "presk.grad", "Mix"),
        ("core", "core.gradient", "dropout_mask"),
        ("core --function energy --mode training", "dropout_mask", "slope"),
        ("core --module Mix --dim T=7", "seq: 7", "energy"),
        ("core-after-ad --entry slope --remat recompute", "core.map mul", "core.gradient"),
        ("step --entry Mix.apply", "core.remember", "core.softmax"),
        ("sched --realize f64", "f64", "f32"),
        ("kernel --entry slope", "kernel.", "core.map"),
        ("llvm --entry energy", "define ", "core.map"),
    ],
)
def test_dump_prints_each_stage(cli, source, flags, present, absent):
    outcome = cli("dump", source, "--stage", *flags.split())
    assert (outcome.code, outcome.err) == (0, "")
    assert present in outcome.out and absent not in outcome.out


def test_dump_takes_dimensions_and_floats_from_the_weights(cli, tmp_path):
    (path := tmp_path / "table.psk").write_text(
        "dim N\nmodule M {\n  param w : ℝ[N, 3]\n  fn apply(x : ℝ[N]) -> ℝ[3] = x · w\n}", "utf-8"
    )
    np.savez(weights := tmp_path / "w.npz", w=np.ones((17, 3)))
    outcome = cli("dump", path, "--stage", "realize", "--entry", "M.apply", "--weights", weights)
    assert "<17, 3>" in outcome.out and "bf16" in outcome.out


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("ast --module Mix", 2, "without --module"),
        ("kernel", 2, "needs --entry"),
        ("network", 2, "name a function with --entry"),
        ("core --format latex", 2, "--format latex goes with --stage elab or core-after-ad"),
        ("cores", 2, "unknown stage `cores`"),
        ("core --function absent", 2, "no function `absent`"),
        ("core --entry Mix.init", 2, "only draws numbers"),
        ("core --entry enerjy", 1, "did you mean `energy`"),
    ],
)
def test_dump_refuses_by_name(cli, source, flags, code, message):
    outcome = cli("dump", source, "--stage", *flags.split())
    assert (outcome.code, outcome.out) == (code, "") and message in outcome.err


def test_opt_takes_a_model_with_its_constants_and_its_entry(capsys):
    model = Path(__file__).parents[1] / "samples/tuning/gpt2"
    with pytest.raises(SystemExit) as stop:
        opt.main([str(model), "-p", "presk-lower{to=core consts=VOCAB=7}"])
    out = capsys.readouterr().out
    assert not stop.value.code and re.findall(r'core.function "(\w+)"', out) == ["forward"]
    assert re.search(r"!core.real<(\w+: )?7, (\w+: )?4>", out)


def failure(capsys, tool, *arguments):
    with pytest.raises(SystemExit) as stop:
        tool.main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    assert out == "" and len(err.splitlines()) < 12
    return stop.value.code, err


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["-p", "core-simplifi"], 2, "core-simplifi"),
        (["-p", "presk-lower{"], 2, "Expected argument name"),
        (["-p", "presk-lower{entri=f}"], 2, "entri"),
        (["-p", "presk-lower{to=fpga}"], 2, "to=fpga is no stage"),
        (["-p", "presk-lower{dims=B}"], 2, "NAME=N"),
        (["-p", "presk-lower{to=kernel}"], 2, "name an entry"),
        (["-p", "presk-lower{entry=f to=core}"], 1, "[E7001]"),
        (["-p", "presk-lower{entry=slope consts=Q=1}"], 1, "[E1011]"),
        (["-p", "presk-lower{entry=slope realize=f13}"], 2, "f13"),
        (["-p", "presk-lower{entry=slope chip=z80}"], 2, "z80"),
        (["--load", "plugin.py"], 2, "`plugin.py` cannot be read"),
        (["--insert-pass", "after=core-simplify:cse"], 2, "needs presk-lower"),
    ],
)
def test_opt_refuses_by_name_and_keeps_the_old_output(capsys, source, flags, code, message):
    (output := source.with_suffix(".mlir")).write_text("old")
    status, err = failure(capsys, opt, source, "-o", output, *flags)
    assert status == code and message in err
    assert output.read_text() == "old"


@pytest.mark.parametrize("tool", [(opt,), (translate, "--to", "llvm")])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"%x = core.sum %y", "bad.mlir:1:15"),
        (b'%x = core.positions "->a" : !core.idx<3><4>', "do not address an axis of 4"),
        (b"\xff\xfe\x00", "presk-"),
        (b"builtin.module {" * 5000, "nested too deeply"),
    ],
    ids=["syntax", "verifier", "binary", "nesting"],
)
def test_bad_ir_is_reported_briefly(capsys, tmp_path, tool, text, message):
    (path := tmp_path / "bad.mlir").write_bytes(text)
    status, err = failure(capsys, *tool, path)
    assert status == 1 and message in err


def test_ir_text_may_have_a_bom_and_crlf(capsys, tmp_path):
    (path := tmp_path / "saved.txt").write_bytes(
        b'\xef\xbb\xbf// saved\r\n%x = core.positions "->a" : !core.idx<3><3>\r\n'
    )
    with pytest.raises(SystemExit) as stop:
        opt.main([str(path)])
    assert stop.value.code == 0 and "core.positions" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "message"),
    [("engine", "needs --weights"), ("js", "unknown target `js`")],
)
def test_translate_refuses_other_targets(capsys, target, message):
    status, err = failure(capsys, translate, "--to", target)
    assert status == 2 and message in err


def test_translate_wants_the_kernel_dialect(capsys, source):
    (other := source.with_suffix(".mlir")).write_text('%x = core.positions "->a" : !core.idx<3><3>')
    for path in source, other:
        status, err = failure(capsys, translate, "--to", "llvm", path)
        assert status == 2 and "to=kernel" in err


@pytest.mark.parametrize(
    ("text", "common", "flag", "words"),
    [
        ('"a.b"() : () -> ()', "", "--allow-unregistered-dialect", '  "a.b"() : () -> ()\n}'),
        ('"func.return"() : () -> ()', "", "--disable-verify", "func.return"),
        ('"test.op"() : () -> ()', "", "--no-implicit-module", None),
        ("%%", "", "--parsing-diagnostics", "%%"),
        ("fn f(x : Real) = x", "", "--frontend psk", "presk.function"),
        ("builtin.module {}", "", "--print-debuginfo", "loc(unknown)"),
        ('"test.op"() <{prop1}> : () -> ()', "", "--print-no-properties", "() {prop1}"),
        ('%a = "test.op"() : () -> i1', "", "--syntax-highlight", "\033["),
        ("builtin.module {}", "--passes dce", "--time-passes", "Pass dce took"),
        ("builtin.module {}", "--output-file out.mlir", "--shrink", "can't shrink"),
    ],
)
def test_a_flag_of_xdsl_acts(tmp_path, monkeypatch, capsys, text, common, flag, words):
    def printed(*more):
        with pytest.raises(SystemExit):
            opt.main(["in.mlir", *common.split(), *more])
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.mlir").write_text(text)
    plain, flagged = printed(), printed(*flag.split())
    assert (words in flagged and words not in plain) if words else (plain and not flagged)
