"""Every op of Core and every adjoint, as machine code, against the reference interpreter."""

import numpy as np
import pytest
from agreement import BANDS, Reference, check_same_bits
from core_cases import CASES, DIMS, draw_arguments, expanded, gradient, parse
from native_core import executable as native

from presk.dialects.core.structure import only_function
from presk.interp import run_function, to_float64
from presk.numerics.scalars import SCALARS
from presk.runtime.weights import Weights
from presk.support.diagnostics import PreskError


@pytest.mark.parametrize("realize", BANDS)
@pytest.mark.parametrize("case", CASES)
def test_value_and_adjoint_agree_with_the_reference(case, realize):
    module = expanded(gradient(parse(CASES[case])))
    block = only_function(module).block
    values = [value for op in block.ops for value in op.results if value.name_hint == "y"]
    assert values or case == "identity"
    block.last_op.operands = [*block.last_op.operands, *values]
    executable = native(module, realize=realize)
    for dims in (DIMS, {"N": 1}, {"N": 19}):
        arguments = draw_arguments(module, dims=dims)
        reference = Reference(only_function(module), arguments, dims)
        reference.check(executable.run(arguments, dims), realize)


@pytest.mark.parametrize("case", ["fold-dropout", "fold-attention", "fold-of-folds"])
def test_remat_policies_give_equal_bits(case):
    module, dims = gradient(parse(CASES[case])), {"N": 150}
    arguments = draw_arguments(module, dims=dims)
    policies = ("store", "recompute")
    check_same_bits({r: native(expanded(module, r)).run(arguments, dims) for r in policies})


@pytest.mark.parametrize("case", ["identity", "embed", "ein", "fold", "fold-of-folds"])
def test_narrow_packed_weights_give_equal_bits(case):
    module = expanded(parse(CASES[case].replace("N", "5")))
    arguments = draw_arguments(module)
    reals = {name: x for name, x in arguments.items() if np.asarray(x).dtype == float}
    coarse = {name: np.asarray(np.round(x * 16) / 16, np.float32) for name, x in reals.items()}
    weights = Weights(coarse)
    packing = native(module, weights=weights.formats("f32"))
    plain = native(module).run(arguments | coarse, DIMS)
    packed = packing.run(arguments | weights.packed(packing.artifact), DIMS)
    check_same_bits({"plain": plain, "packed": packed})


SPECIAL = np.array([-np.inf, -1, 0, 1, np.inf, np.nan])


@pytest.mark.parametrize("row", SCALARS)
def test_infinities_and_nans_are_carried_as_in_the_reference(row):
    module, dims = parse(CASES[f"map-{row}"]), {"N": len(SPECIAL)}
    x, executable = np.repeat(SPECIAL, 3).reshape(-1, 3), native(module, realize="f64")
    for z in SPECIAL.reshape(-1, 3):
        arguments = {"x": x, "p": x, "z": z}
        (exact,) = run_function(only_function(module), arguments, dims)
        np.testing.assert_allclose(executable.run(arguments, dims)[0], to_float64(exact), 1e-12)


@pytest.mark.parametrize(
    "text",
    [
        'x: real<N, 3> | %y = argmax %x "ab->a" : idx<3><N>',
        'x: real<N, 3>, k: key<> | %y = sample %k, %x ",ab->a" : idx<3><N>',
        'x: real<N, 3> | %y = maximum %x "ab->a" : real<N>',
        'x: real<N, 3> | %y = softmax %x "ab->ac" : real<N, 3>',
    ],
)
def test_rows_with_ties_infinities_and_nans(text):
    module = parse(text)
    x = np.stack(np.meshgrid(*[SPECIAL] * 3), -1).reshape(-1, 3)
    arguments, dims = {"x": x, "k": bytes(range(32))}, {"N": len(x)}
    (exact,) = run_function(only_function(module), arguments, dims)
    found = native(module, realize="f64").run(arguments, dims)[0]
    np.testing.assert_allclose(found, to_float64(exact), 1e-12)


@pytest.mark.parametrize("adjoint", [False, True], ids=["value", "adjoint"])
def test_a_nan_behind_a_mask_does_not_leak(adjoint):
    module = parse(CASES["attention"])
    module = expanded(gradient(module) if adjoint else module)
    arguments, executable = draw_arguments(module), native(module)
    arguments["m"][:, 2] = False
    clean = executable.run(arguments, DIMS)
    arguments["k"][:, 2] = arguments["v"][:, 2] = np.nan
    check_same_bits({"clean": clean, "poisoned": executable.run(arguments, DIMS)})


RATE = 'k: key<>, r: real<> | %y = dropout_mask %k, %r ",->a" : real<3>'


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (CASES["attention"], {"m": np.tri(5, k=-1, dtype=bool)}, "fully masked"),
        (CASES["pick"], {"t": np.arange(5)}, "4"),
        (RATE, {"r": 1.0}, "rate"),
        (RATE, {"r": -0.5}, "rate"),
    ],
    ids=["masked-row", "index", "rate-1", "negative-rate"],
)
def test_failures(text, arguments, message):
    module = parse(text)
    with pytest.raises(PreskError, match=f"E7001.*{message}"):
        native(module).run(draw_arguments(module) | arguments, DIMS)
