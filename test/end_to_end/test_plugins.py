"""Plug-ins in files: their ops, their passes, the disk cache, and their faults."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import presk
from presk.cli.opt import main as opt
from presk.driver.build import build
from presk.driver.options import Options
from presk.support import plugins

HEAD = """
from dataclasses import dataclass
from typing import ClassVar
from xdsl.irdl import irdl_op_definition
from xdsl.passes import ModulePass
from presk.plugin import *
"""

SCALE = """
@dataclass(frozen=True)
class Scale(ModulePass):
    name = "my-scale"
    by: int = 2

    def apply(self, ctx, op):
        end = op.ops.first.body.block.last_op
        build = Builder.replacing(end)
        end.operands[0] = build.map("mul", end.operands[0], build.constant(self.by + EXTRA))

EXTRA = 0
UNIVERSE = Universe(all_passes={"my-scale": lambda: Scale})
"""

OPS = """
@irdl_op_definition
class Steps(Op):
    name = "my.steps"
    BUILTIN: ClassVar = "steps"
    SHAPES: ClassVar = "...s->...t"

    @staticmethod
    def new_lengths(consumed):
        return [consumed[0] - 1]

    def meaning(self, at):
        old, new = self.labels.consumed, self.labels.produced
        (place,) = at.coordinates(new, self.labels.result)
        return at.reals.sub(at.operand(0, **{old: place + 1}), at.operand(0, **{old: place}))

    def index_form(self):
        old, (place,) = self.labels.consumed, self.at(self.labels.produced)
        ends = self.read(0, **{old: place + Dim.of(1)}), self.read(0, **{old: place})
        return self.everywhere(Call("sub", ends))

@irdl_op_definition
class Kept(Op):
    name = "my.kept"
    BUILTIN: ClassVar = "kept"
    SHAPES: ClassVar = "...k,...k->..."
    KINDS: ClassVar = ("real", "mask")

    def meaning(self, at):
        return at.total(at.rows(0), at.rows(1))

    def index_form(self):
        total = Reduction("sum", self.domain(self.labels.consumed), self.read(1))
        return self.everywhere(self.read(0), total)

mix = Elementwise(
    "mix",
    lambda r, x, y, t: r.add(x, r.mul(t, r.sub(y, x))),
    lambda x, y, t: t.fma(y - x, x),
    [lambda ct, z, x, y, t: ct * (1 - t), lambda ct, z, x, y, t: ct * t,
     lambda ct, z, x, y, t: ct * (y - x)],
)
step = Elementwise(
    "step",
    lambda r, x: r.where(r.lt(x, r.number(0)), r.number(0), r.number(1)),
    lambda x: (x < 0).select(x.like(0), 1),
    [None],
    "discontinuous",
)
UNIVERSE = Universe(functions=[mix, step], ops=[Steps, Kept])
"""

SCALED = "after=core-simplify:my-scale"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PRESK_TRACEBACK")
    monkeypatch.delenv("PRESK_VERIFY")
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("a.psk").write_text("fn f(x : ℝ[3]) -> ℝ[3] = relu(x) + x", "utf-8")


def plugin(text, name="mine.py"):
    Path(name).write_text(HEAD + text, "utf-8")
    return name


def program(text):
    Path("a.psk").write_text(text, "utf-8")
    return "a.psk"


@pytest.mark.parametrize("backend", ["interp", "kernel", "native"])
def test_ops_have_their_values_and_derivatives(backend):
    source = """dim B
    fn f(x : ℝ[batch: B, seq: 19], t : ℝ[batch: B], m : bool[batch: B, seq: 19]) =
      (steps(x), steps(axis batch, x), kept(x, m), mix(real(1), x, t), step(x),
       grad(λ u. sum(mix(x, x * x, u)))(t))"""
    f = presk.compile(program(source), "f", backend=backend, realize="f64", load=plugin(OPS))
    random = np.random.default_rng(0)
    x, t, m = random.normal(size=(4, 19)), random.normal(size=4), random.random((4, 19)) < 0.5
    expected = np.diff(x), np.diff(x, axis=0), (x * m).sum(1), 1 + t[:, None] * (x - 1), x >= 0
    for found, wanted in zip(f(x, t, m), (*expected, (x * x - x).sum(1)), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-13)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("steps(real(1))", "E2003"),
        ("steps(axis z, x)", "E2008"),
        ("steps(x, x)", "E2004"),
        ("kept(x, x)", "E2002"),
        ("kept(x, causal_mask(s: 3))", "E2003"),
        ("kept(steps(x), causal_mask(s: 3)[0])", "E2006"),
        ("mix(x, steps(x), x)", "E2003"),
        ("grad(λ y. sum(step(y)))(x)", "E3001"),
        ("grad(λ y. sum(steps(y)))(x)", "E6002"),
        ("mixx(x)", "did you mean `mix`"),
    ],
)
def test_a_wrong_call_is_a_diagnostic(cli, body, code):
    outcome = cli("run", program(f"fn f(x : ℝ[3]) = {body}"), "--entry", "f", "--load", plugin(OPS))
    assert outcome.code == 1 and code in outcome.err and "a.psk:1:" in outcome.err


def test_a_program_keeps_its_own_names():
    source = """
    module M {
      param w : ℝ[] init = ones
      fn step(x : ℝ[]) -> ℝ[] = x * w
      fn apply(x : ℝ[]) -> ℝ[] = let steps = λ y. y + y
        mix(steps(step(x)))
    }
    fn mix(x : ℝ[]) -> ℝ[] = x + real(1)"""
    f = presk.compile(program(source), "M.apply", backend="interp", load=plugin(OPS))
    assert f({"w": 3.0}, 5.0) == 31


@pytest.mark.parametrize(
    ("place", "backend"),
    [
        ("after=presk-to-core", "interp"),
        ("after=core-carry-support", "native"),
        ("after=core-simplify", "interp"),
        ("before=core-to-realize", "kernel"),
    ],
)
def test_an_inserted_pass_runs_once(place, backend):
    inserted = [f"{place}:my-scale{{by=3}}", f"{place}:my-scale,cse"]
    f = presk.compile("a.psk", "f", backend=backend, load=[plugin(SCALE)], insert_pass=inserted)
    assert f([-1, 0, 1]).tolist() == [-6, 0, 12]


def test_a_pass_can_stand_after_each_of_the_compilers(cli):
    spy = """
@dataclass(frozen=True)
class Spy(ModulePass):
    name = "spy"
    at: str
    def apply(self, ctx, op):
        print("saw", self.at, op.ops.last.name)
UNIVERSE = Universe(all_passes={"spy": lambda: Spy})"""
    refusal = cli("dump", "a.psk", "--entry=f", "--stage=llvm", "--insert-pass=after=x:cse").err
    names = refusal.partition("the passes are ")[2].strip().split(", ")
    flags = [f"--insert-pass=after={name}:spy{{at={name}}}" for name in reversed(names)]
    out = cli("dump", "a.psk", "--entry=f", "--stage=kernel", "--load", plugin(spy), *flags).out
    seen = re.findall(r"saw (\S+) (\S+)", out)
    assert [name for name, _ in seen] == names and len(names) > 10
    assert (seen[0][1], seen[-1][1].partition(".")[0]) == ("core.function", "kernel")


def test_opt_inserts_into_lower_and_reads_a_plugins_ops_back(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            opt([*arguments, "--load", plugin(OPS), "--load", plugin(SCALE, "scale.py")])
        assert not stop.value.code
        return capsys.readouterr().out

    source = program("fn f(x : ℝ[3]) = step(steps(x))")
    text = run(source, "-p", "presk-lower{entry=f to=core}", "--insert-pass", SCALED + "{by=7}")
    assert "my.steps" in text and "core.map step" in text and 'value<"7">' in text
    Path("a.mlir").write_text(text, "utf-8")
    assert run("a.mlir") == text
    assert 'value<"9">' in run("a.mlir", "-p", "my-scale{by=9}")


def test_the_cache_follows_the_source_the_options_and_the_data():
    def compiles(options="", load=True):
        plugins.unload()
        plugins.load_files(["mine.py"] * load)
        return build("a.psk", Options("f", inserted=(SCALED + options,) * load)).compiled

    data = Path("extra.txt").absolute()
    data.write_text("0")
    plugin(SCALE.replace("Universe(", f"Universe(files=[{str(data)!r}], "))
    assert [compiles(load=False), compiles(), compiles()] == [True, True, False]
    assert [compiles("{by=3}"), compiles("{by=3}"), compiles(load=False)] == [True, False, False]
    data.write_text("1")
    assert [compiles(), compiles()] == [True, False]
    plugin(SCALE.replace("EXTRA = 0", "EXTRA = 1"))
    assert [compiles(), compiles()] == [True, False]


def test_a_changed_file_is_loaded_again():
    plugins.load_files([plugin(OPS, "ops.py")])
    program("fn f(x : ℝ[3]) -> ℝ[3] = step(x)")
    for extra in (0, 5, 5):
        name = plugin(SCALE.replace("EXTRA = 0", f"EXTRA = {extra}"))
        f = presk.compile("a.psk", "f", load=name, insert_pass=SCALED)
        assert f([-1, 1, 1]).tolist() == [0, 2 + extra, 2 + extra]


def test_a_chip_brings_a_class_and_the_rule_that_builds_it(cli):
    text = """
def pairs(graph, group):
    if group.count("contract") == len(group.nests) == 1:
        yield from filter(None, (graph.join("pair", [group, r]) for r in graph.readers(group)))

class Mine(CpuShim):
    ANSWERS = {**CpuShim.ANSWERS, "pair": Native()}
    def rules(self):
        return [Rule("pair", ("pair",), pairs, Before("epilogue"))]

pair = FusedClass("pair", "two nests", {"cpu": Decompose(), "unfused": Decompose()})
UNIVERSE = Universe(chips={"mine": Mine}, classes=[pair])"""
    source = program("fn f(x : ℝ[3, 4], w : ℝ[4, 5]) = relu(x · w)")
    dump = ("dump", source, "--entry=f", "--stage=realize", "--load", plugin(text))
    assert "realize.group pair" in cli(*dump, "--chip=mine").out
    assert "realize.group epilogue" in cli(*dump).out


def a_pass(body, name="my-scale"):
    text = f"class P(ModulePass):\n name = {name!r}\n def apply(self, ctx, op):\n"
    text += f"  block = op.ops.first.body.block\n  {body}\n"
    return text + f"UNIVERSE = Universe(all_passes={{{name!r}: lambda: P}})"


def a_function(name="own", value="x", recipe="x", slope="ct"):
    parts = f"lambda r, x: {value}, lambda x: {recipe}, [lambda ct, y, x: {slope}]"
    return f"UNIVERSE = Universe(functions=[Elementwise({name!r}, {parts})])"


def an_op(old, new):
    return OPS.replace(old, new, 1)


NOT_VALID = "`my-scale` of the plug-in `mine.py` left IR that is not valid: "


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def f(:", "cannot be loaded: SyntaxError"),
        ("import absent", "No module named 'absent' ("),
        ("raise SystemExit(0)", "SystemExit"),
        ("", "must set `UNIVERSE"),
        ("UNIVERSE = {}", "dict in place of a `Universe`"),
        (a_pass("pass", "core-simplify"), "pass `core-simplify` is taken by presk"),
        (a_pass("pass", "cse"), "pass `cse` is taken by xDSL"),
        (a_function("gelu"), "builtin `gelu` is taken by presk"),
        (a_function("add"), "builtin `add` is taken by presk"),
        (a_function("my-own"), "cannot name a builtin"),
        (an_op('"my.steps"', '"core.steps"'), "dialect `core` is taken by presk"),
        (an_op('"my.steps"', '"steps"'), "needs a prefix"),
        (an_op('"kept"', '"mix"'), "two builtins named `mix`"),
        (an_op("...s->...t", "...s->t"), "Steps.SHAPES must be like"),
        (an_op("@irdl_op_definition", ""), "needs the decorator"),
        (an_op("def meaning", "def other"), "needs `SHAPES` and a `meaning`"),
        ("UNIVERSE = Universe(chips={'avx2': CpuShim})", "chip `avx2` is taken by presk"),
        ("class C(CpuShim): ANSWERS = {}\nUNIVERSE = Universe(chips={'c': C})", "does not answer"),
        (SCALE.replace("lambda: Scale", "Scale"), "as `lambda: Scale`"),
        (SCALE.replace("lambda: Scale", "lambda: 3"), "no subclass of `ModulePass`"),
        (SCALE.replace("by: int = 2", "by: int"), 'requires argument "by"'),
        (a_pass("1 / 0"), "failed: ZeroDivisionError: division by zero ("),
        (a_pass("block.last_op.detach()"), NOT_VALID),
        (a_pass("block.erase_op(block.first_op, safe_erase=False)"), NOT_VALID),
        (
            a_pass("o = block.first_op; o.detach(); block.insert_op_before(o, block.last_op)"),
            "defined",
        ),
        (a_pass("block.last_op.operands = []"), "arguments or results have changed"),
        (a_pass("op.ops.first.detach()"), "arguments or results have changed"),
    ],
    ids=lambda value: "" if "UNIVERSE" in value else value[:30],
)
def test_a_faulty_plugin_is_named(cli, text, message):
    outcome = cli("run", "a.psk", "--entry=f", "--load", plugin(text), "--insert-pass", SCALED)
    assert (outcome.code, outcome.out) == (2, "") and len(outcome.err.splitlines()) <= 2
    assert message in outcome.err and "plug-in `mine.py`" in outcome.err
    assert cli("run", "a.psk", "--entry=f", "--load", plugin(OPS)).code == 0


@pytest.mark.parametrize(
    ("text", "call", "backend", "message"),
    [
        (a_function(value="x.absent"), "own(x)", "interp", "raised AttributeError"),
        (a_function(recipe="x ** 2"), "own(x)", "native", "raised TypeError"),
        (a_function(recipe="1.0"), "own(x)", "native", "must give a Number"),
        (a_function(recipe="x < 0"), "own(x)", "native", "in the format of its operands"),
        (a_function(slope="1"), "grad(λ y. sum(own(y)))(x)", "interp", "must give a real Term"),
        (a_function(slope="x < 0"), "grad(λ y. sum(own(y)))(x)", "interp", "perhaps through"),
        (an_op("consumed[0] - 1", "consumed[1]"), "steps(x)", "interp", "raised IndexError"),
        (an_op('Call("sub"', 'Call("absent"'), "steps(x)", "native", "'absent'"),
        (an_op("def index_form", "def other"), "steps(x)", "native", "has no index form"),
    ],
    ids=lambda value: "" if "UNIVERSE" in value else value,
)
def test_a_faulty_op_is_named(text, call, backend, message):
    source = program(f"fn f(x : ℝ[3]) = {call}")
    with pytest.raises(presk.PreskError) as failure:
        presk.compile(source, "f", backend=backend, load=plugin(text))([1, 2, 3])
    assert message in str(failure.value) and "plug-in `mine.py`" in str(failure.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --load absent.py", "the plug-in `absent.py` cannot be read"),
        ("run --load mine.py --load twin.py", "`my-scale` is taken by the plug-in `mine.py`"),
        (f"run --insert-pass {SCALED}", "neither presk nor a plug-in has a pass `my-scale`"),
        (f"run --load mine.py --insert-pass {SCALED}{{bye=1}}", '"bye"'),
        ("run --insert-pass my-scale", "after=PASS:NAME"),
        ("run --insert-pass before=presk-to-core:cse", "the first place is"),
        ("run --insert-pass after=realize-fuse:cse", "the backend `interp` runs Core"),
        ("run --backend native --insert-pass after=core-derive-cache:cse", "a cached step"),
        ("dump --stage realize --insert-pass after=kernel-share:cse", "after the stage `realize`"),
        ("dump --stage presk --insert-pass after=core-simplify:cse", "cannot act"),
    ],
)
def test_a_flag_that_cannot_act_is_refused(cli, arguments, message):
    plugin(SCALE), plugin(SCALE, "twin.py")
    outcome = cli(*arguments.split(), "a.psk", "--entry=f")
    assert (outcome.code, outcome.out) == (2, "") and message in outcome.err


def test_the_traceback_is_shown_on_request(cli, monkeypatch):
    monkeypatch.setenv("PRESK_TRACEBACK", "1")
    outcome = cli("check", "a.psk", "--load", plugin("1 / 0"))
    assert outcome.code == 2 and 'mine.py", line 7' in outcome.err
