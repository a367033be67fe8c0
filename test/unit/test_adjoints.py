"""Every adjoint against central differences of the reference interpreter, at 512 bits."""

import numpy as np
import pytest
from core_cases import CASES, DIMS, context, draw_arguments, expanded, gradient, parse, weighted_sum
from flint import arb, ctx

from presk.dialects.core import CORE
from presk.dialects.core.structure import FoldOp, only_function
from presk.dialects.core.types import tensor_of
from presk.interp import run_function, to_float64
from presk.passes.core.decompose import DecomposePass

BITS = 512
STEP = arb(2) ** -120


def run(module, arguments, bits=BITS):
    return run_function(only_function(module), arguments, DIMS, bits)


def check_against_differences(module):
    loss, derivative = expanded(weighted_sum(module)), expanded(gradient(module))
    arguments, rng = draw_arguments(loss), np.random.default_rng(1)
    formals = only_function(module).arguments.items()
    names = [formal.name for value, formal in formals if tensor_of(value).kind == "real"]
    for name, slope in zip(names, run(derivative, arguments), strict=True):
        direction = rng.normal(size=slope.shape).astype(object)
        with ctx.workprec(BITS):
            point = np.asarray(arguments[name]).astype(object)
            (above,), (below,) = (
                run(loss, arguments | {name: point + direction * step}) for step in (STEP, -STEP)
            )
            expected = (above[()] - below[()]) / (2 * STEP)
            assert abs(np.sum(slope * direction) - expected) < arb(2) ** -200, name


def test_the_cases_hold_every_op():
    found = {type(op) for text in CASES.values() for op in parse(text).walk()}
    assert {op.name for op in set(CORE.operations) - found} == {"core.remember"}


@pytest.mark.parametrize("case", CASES)
def test_first_derivative(case):
    check_against_differences(parse(CASES[case]))


@pytest.mark.parametrize("case", CASES)
def test_second_derivative(case):
    check_against_differences(gradient(parse(CASES[case])))


@pytest.mark.parametrize("case", ["mean", "attention", "cross-entropy"])
def test_derivative_of_decomposed_core(case):
    module = parse(CASES[case])
    DecomposePass().apply(context(), module)
    check_against_differences(module)


def test_a_recomputing_sweep_can_be_differentiated():
    check_against_differences(expanded(gradient(parse(CASES["fold-dropout"])), "recompute"))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("case", [case for case in CASES if "fold" in case])
def test_policies_give_equal_bits(case, order):
    module = parse(CASES[case])
    for _ in range(order):
        module = gradient(module)
    arguments = draw_arguments(module)
    stored, recomputed = (
        [to_float64(x).tobytes() for x in run(expanded(module, remat), arguments, bits=24)]
        for remat in ("store", "recompute")
    )
    assert stored == recomputed


def test_recompute_stacks_only_the_carried_values():
    module = expanded(gradient(parse(CASES["fold-of-folds"])), "recompute")
    forward = next(op for op in module.walk() if isinstance(op, FoldOp))
    assert [len(op.results) for op in forward.walk() if isinstance(op, FoldOp)] == [2, 1]


def slopes(text, **arguments):
    module = expanded(gradient(parse(text)))
    ones = {name: np.ones_like(x) for name, x in draw_arguments(module).items()}
    return [to_float64(x).tolist() for x in run(module, ones | arguments)]


@pytest.mark.parametrize(("row", "expected"), [("relu", [0, 0, 1]), ("abs", [-1, 0, 1])])
def test_a_kink_has_slope_zero(row, expected):
    text = f'x: real<3> | %y = map {row} %x "a->a" : real<3>'
    assert slopes(text, x=[-2.0, 0.0, 2.0]) == [expected]


@pytest.mark.parametrize(("row", "first"), [("max", [0, 0, 1]), ("min", [1, 0, 0])])
def test_a_tie_goes_to_the_second_operand(row, first):
    text = f'x: real<3>, z: real<3> | %y = map {row} %x, %z "a,a->a" : real<3>'
    assert slopes(text, x=[0.0, 1.0, 2.0]) == [first, [1 - x for x in first]]


def test_a_nan_behind_a_mask_stays_out_of_the_gradient():
    module = expanded(gradient(parse(CASES["attention"])))
    arguments = draw_arguments(module)
    arguments["m"][:, 2] = False
    clean = [to_float64(x) for x in run(module, arguments)]
    arguments["k"][:, 2] = arguments["v"][:, 2] = np.nan
    for found, expected in zip(run(module, arguments), clean):
        assert np.array_equal(to_float64(found), expected)


def test_an_unread_carried_value_adds_no_nan():
    text = """x: real<3> |
        %y, %root = fold 2 carry(%c = %x, %d = %x) {
          %twice = map add %c, %c "a,a->a" : real<3>
          %r = map sqrt %c "a->a" : real<3>
          yield %twice, %r
        }"""
    assert slopes(text, x=np.zeros(3)) == [[4, 4, 4]]
