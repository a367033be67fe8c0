"""Cached steps, extreme values and updates: drawn cases agree, and a broken compiler does not."""

import pytest
from fuzz_cases import QUICK, Case
from fuzz_kinds import KINDS, check, draw
from fuzz_shrink import fault_in, in_a_child, warm_up

ATTENTION = """dim T
fn main(x : ℝ[seq: T, c: 2], v : ℝ[seq: T, c: 2]) =
    (ein[seq, c](softmax(axis seq2, ein[seq, seq2](x * x), where = %s) * v),)
"""
AHEAD = ATTENTION % "or(causal_mask(seq: T), real(positions(seq2: T)) < real(2))"
WINDOW = ATTENTION % "causal_mask(seq: T, window: 40)"
CROSSED = """fn line(x : ℝ[40]) -> ℝ[40] = x
fn main(x : ℝ[a: 40, b: 40]) =
    let y = cumsum(axis b, x)
    let z = update(axis a, y, positions(n: 40)[-1], line(y[b: 0]))
    (cumsum(axis a, z) * z,)
"""


@pytest.fixture(autouse=True, scope="module")
def _warm():
    warm_up()


def _outcome(case):
    (outcome,) = in_a_child(lambda: [check(case)])
    return outcome


@pytest.mark.parametrize(("kind", "count"), [("steps", 8), ("extremes", 2), ("updates", 3)])
def test_drawn_cases_agree(kind, count):
    cases = [draw(KINDS[kind].first + n) for n in range(count)]
    outcomes = set(map(_outcome, cases))
    assert {case.kind for case in cases} == {kind}
    assert "agrees" in outcomes and outcomes <= {"agrees", "refused"}


def _step(source, length, **fields):
    return Case(source, [{"T": length}], kind="steps", compiler=QUICK, exact=False, **fields)


_NAN = Case("fn main(x : ℝ[9]) = (log(x),)", [{}], 1, "extremes", "zeros")
_FAULTS = {
    "analysis.causality._can_be_later": (_step(AHEAD, 9, executor="reference"), lambda *_: False),
    "passes.core.cache.memory.ring_length": (_step(WINDOW, 700), lambda reach: 128),
    "passes.kernel.watch._is_real_result": (_NAN, lambda buffer: False),
    "passes.realize_to_kernel.group.reads_in_step": (
        Case(CROSSED, [{}], kind="updates", exact=False),
        lambda *_: True,
    ),
}


@pytest.mark.parametrize("name", _FAULTS)
def test_a_broken_compiler_is_noticed(name, monkeypatch):
    case, broken = _FAULTS[name]
    assert fault_in(case) is None
    monkeypatch.setattr(f"presk.{name}", broken)
    assert fault_in(case).startswith("AssertionError")
