"""The conformance kit passes the chips of presk, and fails what is broken."""

import json

import pytest

import presk
from presk.conformance.cases import PREFIX, PRIMITIVES
from presk.conformance.judge import BANDS
from presk.conformance.mutations import MUTATIONS
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.interp.kernel import arithmetic
from presk.support import plugins

PLUGIN = """
from dataclasses import dataclass

from xdsl.passes import ModulePass

from presk.dialects.kernel.instructions import LoadOp
from presk.dialects.kernel.types import ImmediatesAttr
from presk.plugin import *


class Picky(CpuShim):
    def fits(self, op, graph):
        if any(nest.kind == "argmax" for nest in op.nests):
            return Refuse("it cannot compare")
        return super().fits(op, graph)


class Coarse(CpuShim):

    def activation(self, consumer, operand, graph):
        return Activations()

    def numerics(self):
        return Contract("int8", Activations())


@dataclass(frozen=True)
class Confuse(ModulePass):
    name = "test-confuse"

    def apply(self, ctx, module):
        for op in [op for op in module.walk() if isinstance(op, MapOp) and "sin" in str(op)]:
            replace(op, [Builder.replacing(op).map("tanh", op.operands[0])])


@dataclass(frozen=True)
class Stray(ModulePass):
    name = "test-stray"

    def apply(self, ctx, module):
        for op in module.walk():
            if isinstance(op, LoadOp):
                op.immediates = ImmediatesAttr((op.immediates.data[0] + 2**40,))


UNIVERSE = Universe(
    chips={"picky": Picky, "coarse": Coarse},
    all_passes={"test-confuse": lambda: Confuse, "test-stray": lambda: Stray},
)
"""


@pytest.fixture
def plugin(tmp_path):
    (path := tmp_path / "mine.py").write_text(PLUGIN)
    yield path
    plugins.unload()


@pytest.mark.parametrize(
    "format", [pytest.param(name, marks=[pytest.mark.slow] * (name != "f32")) for name in BANDS]
)
def test_this_machine_conforms(format, monkeypatch):
    """Each case in one of the floats; `presk conform` runs all."""
    monkeypatch.delenv("PRESK_VERIFY")
    lines = PRIMITIVES.read_text("utf-8").splitlines()
    names = [line[3 + len(PREFIX) : line.index("(")] for line in lines if f"fn {PREFIX}" in line]
    some = names[list(BANDS).index(format) :: len(BANDS)]
    findings = presk.conform(only=some, realize=format)
    assert [str(each) for each in findings if each.outcome != "passed"] == []
    assert [each.case for each in findings] == some


def test_the_primitives_hold_every_op_that_a_program_can_write():
    cases = Compilation(PRIMITIVES, Options(training=True)).each_function()
    found = {op.name.removeprefix("core.") for case in cases for op in case.core.walk()}
    written = """argmax broadcast concat contract cross_entropy dropout_mask fold gather map mean
        positions real reshape sample scatter slice softmax split_key sum"""
    assert set(written.split()) <= found


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_each_mutation_is_caught(mutation, monkeypatch):
    monkeypatch.delenv("PRESK_VERIFY")
    (finding,) = presk.conform(only=mutation, realize="f32")
    assert finding.outcome == "passed" and finding.detail.startswith("caught in"), finding


def test_a_mutation_that_changes_nothing_is_reported(monkeypatch):
    harmless = type(mutation := MUTATIONS["dropped_launch"])(
        "neg", mutation.strikes, lambda _: None
    )
    monkeypatch.setitem(MUTATIONS, "dropped_launch", harmless)
    (finding,) = presk.conform(only="dropped_launch", realize="f32")
    assert finding.outcome == "failed" and finding.detail.startswith("caught in 0 of")


def test_executors_that_differ_in_the_last_bit_fail(monkeypatch):
    monkeypatch.setattr(arithmetic, "fma32", lambda a, b, c: a * b + c)
    (finding,) = presk.conform(only="exp", realize="f32")
    assert finding.outcome == "failed" and "kernel ×1 and native ×1" in finding.detail


@pytest.mark.parametrize(
    ("inserted", "detail"),
    [
        ("after=presk-to-core:test-confuse", "result 0 at [0, 0] is"),
        ("after=realize-to-kernel:test-stray", "reads bytes"),
    ],
)
def test_a_faulty_pass_fails(cli, plugin, inserted, detail):
    flags = ("--only", "sin", "--realize", "f32", "--json")
    outcome = cli("conform", "--load", plugin, "--insert-pass", inserted, *flags)
    document = json.loads(outcome.out)
    assert (outcome.code, document["ok"]) == (1, False)
    assert detail in document["findings"][0]["detail"]


def test_a_refusal_is_skipped_with_the_chips_reason(cli, plugin):
    flags = ("conform", "--load", plugin, "--chip", "picky", "--realize", "f32", "--only", "argmax")
    alone, beside = cli(*flags), cli(*flags, "--only", "concat")
    assert (alone.code, beside.code) == (1, 0)
    assert "it cannot compare" in alone.out
    assert beside.out.endswith("picky: 1 passed, 0 failed, 1 skipped\n")


def test_a_contract_widens_what_is_allowed(plugin):
    (finding,) = presk.conform(load=plugin, chip="coarse", only="weights", realize="f32")
    assert finding.outcome == "passed" and "outside it" in finding.detail, finding


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--chip nothing", "no chip `nothing`"),
        ("--only nothing", "no case `nothing`"),
        ("--realize f16", "no band for `f16`"),
        ("--dim R=2", "name a program"),
        (f"{PRIMITIVES} --only attend --dim Q=2", "the dimension `Q`"),
    ],
)
def test_bad_flags(cli, flags, message):
    outcome = cli("conform", *flags.split())
    assert outcome.code == 2 and message in outcome.err


def test_a_files_functions_are_cases(tmp_path):
    (path := tmp_path / "own.psk").write_text(
        """dim N
module Head{D : dim} {
  param w : ℝ[D]
  fn apply(x : ℝ[D]) = x · w
}
fn third(x : ℝ[n: N]) = x[n: 2]
""",
        "utf-8",
    )
    findings = presk.conform(path, realize="f32", dims={"N": 2})
    assert {each.case: each.outcome for each in findings} == {
        "Head.apply": "skipped",
        "third": "skipped",
    }
    (head,) = presk.conform(path, only="Head{40}.apply", realize="bf16")
    # Had `w` stayed zero, there would be no error at all.
    assert head.outcome == "passed" and not head.detail.startswith("0%"), head
