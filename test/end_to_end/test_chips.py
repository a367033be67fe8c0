"""Chips: what they let the pass fuse, and the numbers that come of it."""

import re
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from xdsl.context import Context

import presk
from presk.chips import (
    Activations,
    Before,
    Contract,
    CpuShim,
    Decompose,
    Kept,
    Linking,
    Native,
    Refuse,
    Rule,
    find_chip,
    register_chip,
    register_class,
    registered,
)
from presk.dialects.realize import GroupOp
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.driver.pipelines import stage_passes
from presk.passes.realize.fuse import fuse

ROOT = Path(__file__).parents[2]
RULES = ROOT / "test/lit/chips/rules.psk"
SPELLINGS = ROOT / "tools/spellings.psk"


@pytest.fixture(autouse=True)
def _own_chips():
    with registered():
        yield


@pytest.fixture
def program(tmp_path):
    def write(text):
        (path := tmp_path / "net.psk").write_text(text, "utf-8")
        return path

    return write


def chip(**members):
    register_chip("mine", type("Mine", (CpuShim,), members))
    return "mine"


def kinds(path, entry, **options):
    module = Compilation(path, Options(entry, **options)).realize
    return [op.kind.data for op in module.walk() if isinstance(op, GroupOp)]


@pytest.mark.parametrize(
    ("entry", "kind"),
    [("attend", "attention"), ("gate", "gated"), ("norm", "norm"), ("weights", "softmax")],
)
def test_a_class_is_found_whole_on_a_chip_that_has_no_other(entry, kind):
    only = dict.fromkeys(CpuShim.ANSWERS, Decompose()) | {kind: Native()}
    assert kinds(RULES, entry, chip=chip(ANSWERS=only)) == [kind]


def test_a_held_rule_leaves_its_ops_to_the_later_rules():
    assert kinds(RULES, "residual", hold=("add_norm", "rows")) == ["nest", "norm"]


def test_the_what_if_shim_changes_only_the_classes_that_it_links():
    base = find_chip("unfused")
    linking = Linking(base, ["norm", "rows"])
    assert linking.name() == f"{base.name()} linking [norm, rows]"
    assert (linking.supports("norm"), linking.supports("chain")) == (Native(), Decompose())
    assert linking.numerics() == base.numerics()


def test_the_report_changes_nothing():
    compilation = Compilation(RULES, Options("attend", chip="unfused"))
    module = compilation.core.clone()
    for each in stage_passes("realize", compilation.options):
        if each.name == "realize-fuse":
            report = fuse(module, find_chip("unfused"))
        else:
            each.apply(Context(), module)
    assert str(module) == str(compilation.realize)
    assert {"softmax", "attention"} <= {candidate.kind for candidate in report}
    assert all(candidate.outcome.endswith("runs as its parts") for candidate in report)


def test_a_chip_fuses_its_own_class_by_its_own_rule(program):
    def siblings(graph, group):
        for other in graph.groups():
            if other is not group and other.operands[0] is group.operands[0]:
                yield graph.join("siblings", [group, other])

    register_class("siblings", "of one operand", {"cpu": Decompose(), "unfused": Decompose()})
    name = chip(
        ANSWERS=CpuShim.ANSWERS | {"siblings": Native()},
        rules=lambda _: [Rule("side by side", ("siblings",), siblings, Before("epilogue"))],
    )
    path = program("fn f(x : ℝ[5, 8], u : ℝ[8, 20], v : ℝ[8, 20]) = (x · u, x · v)")
    assert kinds(path, "f", chip=name) == ["siblings"]
    mine, usual = presk.compile(path, "f", chip=name), presk.compile(path, "f")
    np.testing.assert_array_equal(mine(*usual.inputs()), usual(*usual.inputs()))


def test_a_refused_op_is_shown_in_the_source(cli, program):
    name = chip(fits=lambda _, op, graph: Refuse("it has no adder") if op.count("sum") else None)
    path = program("fn f(x : ℝ[4]) -> ℝ =\n  exp(sum(x))")
    shown = cli("run", path, "--entry", "f", "--backend", "native", "--chip", name)
    assert shown.code == 1 and "[E7005]" in shown.err
    assert "cannot run this sum: it has no adder" in shown.err and "net.psk:2:7" in shown.err


def test_every_command_takes_a_chip(cli):
    dumped = cli("dump", RULES, "--stage", "realize", "--entry", "choose", "--chip", "reference")
    assert "realize.group head_argmax" in dumped.out
    arguments = ("run", RULES, "--entry", "choose", "--dim", "T=2", "--chip", "z80")
    assert "there is no chip `z80`" in cli(*arguments, "--backend", "native").err
    assert "`interp` runs on no chip" in cli(*arguments).err
    assert re.search(r"(?m)^unfused +cpu:.*:unfused$", cli("chips").out)


@pytest.mark.parametrize(
    ("method", "answer", "words"),
    [
        *(("fits", answer, "`fits`.*Refuse") for answer in (True, False, "too big")),
        ("supports", Native, "`supports`.*Native"),
        ("activation", "int8", "`activation`.*Activations"),
        ("numerics", {}, "`numerics`.*Contract"),
        ("rules", None, "`rules`.*Rule"),
        ("rules", ["mine"], "`rules`.*Rule"),
        ("rules", [Rule("mine", "chain", list)], "tuple of classes"),
        ("rules", [Rule("mine", ("chain",), list, "norm")], "must stand at"),
    ],
)
def test_an_answer_of_the_wrong_type_is_an_error(program, method, answer, words):
    path = program("fn f(x : ℝ[3, 32], w : ℝ[32, 4]) = x · w")
    with pytest.raises(presk.PreskError, match=words):
        kinds(path, "f", chip=chip(**{method: lambda *_: answer}))


def test_a_chips_kernels_are_made_for_its_level(program, monkeypatch):
    monkeypatch.setenv("PRESK_CPU", "avx2")
    path = program("fn f(x : ℝ[64]) = x * x")
    register_chip("old", lambda: CpuShim("portable"))
    for name, level in (("old", "portable"), (chip(level="avx512"), "avx512")):
        made = (Compilation(path, Options("f", chip=each)).llvm for each in (name, level, "cpu"))
        assert next(made) == next(made) != next(made)
    with pytest.raises(presk.PreskError, match="has the level `z80`"):
        register_chip("odd", lambda: CpuShim("z80"))


# Contracts


@pytest.mark.parametrize("entry", ["gate", "residual", "attend", "choose", "rotate"])
def test_fused_ops_have_the_bits_of_their_parts(entry):
    runs = [presk.compile(RULES, entry, dims={"T": 37}, chip=c) for c in ("reference", "unfused")]
    fused, apart = (run(*runs[0].inputs(seed=1)) for run in runs)
    assert find_chip("reference").numerics().fields()["fused"] == "the same bits"
    assert fused.tobytes() == apart.tobytes()


def quantizing(format, declared=None):
    return chip(
        activation=lambda _, nest, operand, graph: None if operand else format,
        numerics=lambda _: Contract("integers", declared or format),
    )


def quantized(x, format):
    largest = np.maximum(np.abs(x).max(-1, keepdims=True), np.float32(2.0**-100))
    scale = largest / np.float32(127)
    if bits := format.scale_bits:
        significand, exponent = np.frexp(scale)
        scale = np.ldexp(np.ceil(np.ldexp(significand, bits)), exponent - bits)
    scale = scale / np.float32(256 ** (format.words - 1))
    return np.rint(x / scale) * scale


@pytest.mark.parametrize("format", [Activations(), Activations(2, 1), Activations(1, 5)], ids=repr)
def test_quantized_activations_stay_within_their_contract(program, format):
    path = program("dim T\nfn f(x : ℝ[t: T, 64], w : ℝ[64, 64]) = -x · w")
    random = np.random.default_rng(0)
    x = random.standard_normal((500, 2, 32)) * 10 ** random.uniform(-35, 20, (500, 2, 1))
    x = x.astype("f4")
    x[0] = 0
    run = presk.compile(path, "f", chip=quantizing(format))
    kept = run(x.reshape(-1, 64), -np.eye(64)).reshape(x.shape)
    np.testing.assert_array_equal(kept, quantized(x, format))
    share = np.abs(kept - x) / format.bound.at(x.astype("f8"), np.abs(x).max(-1, keepdims=True))
    assert 0.8 < share.max() <= 1


def test_a_quantizer_may_stand_inside_a_fused_op(program):
    path = program(
        "fn f(q : ℝ[a: 5, d: 32], k : ℝ[b: 64, d: 32], v : ℝ[b: 64, e: 8]) =\n"
        "  ein[a, e](softmax(axis b, ein[a, b](q * k)) * v)"
    )
    name = quantizing(Activations(words=2))
    assert kinds(path, "f", chip=name) == ["nest", "nest", "attention"]
    mine, exact = presk.compile(path, "f", chip=name), presk.compile(path, "f")
    assert 0 < np.abs(mine(*exact.inputs()) - exact(*exact.inputs())).max() < 1e-3


@pytest.mark.parametrize(
    ("length", "declared", "why"),
    [(40, None, "E7005.*no fixed number of blocks"), (32, Activations(2), "E7008.*not declare")],
)
def test_activations_that_cannot_be_quantized_are_refused(program, length, declared, why):
    path = program(f"fn f(x : ℝ[3, {length}], w : ℝ[{length}, 4]) = x · w")
    with pytest.raises(presk.PreskError, match=f"{why}.*net.psk:1"):
        kinds(path, "f", chip=quantizing(Activations(), declared))


def test_the_kit_fails_a_chip_that_breaks_its_contract():
    name = quantizing(Activations(), Activations(2))
    (finding,) = presk.conform(chip=name, only="weights", realize="f32")
    assert finding.outcome == "failed" and "E7008" in finding.detail


def as_int8(x, hadamard):
    turn = np.ones((1, 1))
    while len(turn) < hadamard:
        turn = np.block([[turn, turn], [turn, -turn]]) / np.sqrt(2)
    turn = turn if hadamard else np.eye(x.shape[-1])
    scale = (np.abs(x @ turn).max(-1, keepdims=True) / 127).astype("f2").astype("f8")
    codes = np.rint(x @ turn / np.where(scale, scale, 1)).clip(-127, 127)
    return codes * scale @ turn.T


@pytest.mark.parametrize(
    ("kept", "keep"),
    [
        (Kept("f32"), lambda x: x.astype("f4")),
        (Kept("f16"), lambda x: x.astype("f2")),
        (Kept("bf16"), lambda x: x.astype(ml_dtypes.bfloat16)),
        (Kept("e4m3"), lambda x: x.astype(ml_dtypes.float8_e4m3fn)),
        (Kept("int8"), lambda x: as_int8(x, 0)),
        (Kept("int8", 64), lambda x: as_int8(x, 64)),
    ],
)
def test_kept_values_stay_within_their_bound(kept, keep):
    random = np.random.default_rng(0)
    x = random.standard_normal((300, 64)) * 10 ** random.uniform(-9, 1.5, (300, 1))
    assert np.all(np.abs(keep(x) - x) <= kept.bound.at(x, np.abs(x).max(-1, keepdims=True)))


# Spellings and masks


@pytest.mark.parametrize("kind", ["norm", "attention", "causal"])
def test_each_spelling_is_one_kernel_and_gives_the_same_numbers(kind):
    entries = re.findall(rf"(?m)^fn ({kind}_\w+)", SPELLINGS.read_text("utf-8"))
    assert len(entries) >= 3 and {len(kinds(SPELLINGS, entry)) for entry in entries} == {1}
    small = {"dims": {"T": 7}, "consts": {"H": 2}}
    exact = presk.compile(SPELLINGS, entries[0], backend="interp", **small)
    wanted = exact(*(inputs := exact.inputs()))
    for entry in entries:
        found = presk.compile(SPELLINGS, entry, **small)(*inputs)
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"backend": "interp"}, {}, {"chip": "unfused"}], ids=["interp", "fused", "apart"]
)
@pytest.mark.pitfall
def test_a_mask_lets_no_nan_through_and_hides_no_whole_row(program, options):
    path = program(
        "dim N\n"
        "fn f(q : ℝ[a: N, d: 2], k : ℝ[b: 2, d: 2], v : ℝ[b: 2], keep : bool[a: N, b: 2]) =\n"
        "  ein[a](softmax(axis b, ein[a, b](q * k), where = keep) * v)"
    )
    run, zeros = presk.compile(path, "f", **options), np.zeros((3, 2))
    keep = np.array([[True, False], [True, True], [False, False]])
    assert run(zeros[:2], zeros[:2], [1.0, 3.0], keep[:2]).tolist() == [1, 2]
    with pytest.raises(presk.PreskError, match=r"E7001.*fully masked"):
        run(zeros, zeros[:2], [1.0, 3.0], keep)
    with pytest.warns(RuntimeWarning, match="W0005"):
        first, second = run(zeros[:2], [[0, 0], [np.nan, np.nan]], [1, np.nan], keep[:2])
    assert first == 1 and np.isnan(second)
