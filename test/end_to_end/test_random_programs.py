"""A few seeds of `tools/fuzz.py`, and checks that its generator and its judge have teeth."""

import re

import numpy as np
import pytest
from agreement import Reference, runnable_cpus
from core_cases import CASES, parse
from fuzz import check_round_trip, check_seed
from native_core import lowered
from random_programs import CONTROL_FROM, generate

from presk.dialects.core.structure import only_function

SEEDS = [*range(16), 27, 33, 43]  # the last three have both a stack and a gradient
SEEDS += [CONTROL_FROM + n for n in (0, 1, 8)]
BUILTINS = """exp log sqrt sin cos tanh sigmoid gelu relu abs max min clamp sum mean softmax matmul
    real embed one_hot cross_entropy argmax sample positions causal_mask split merge concat
    split_heads merge_heads dropout split_key grad ein stack window pad pad_edges
    and or not any all where gather update next top_k zeros scan scan_back cumsum loop vjp jvp
    stop_grad"""


@pytest.mark.parametrize("seed", SEEDS)
def test_native_agrees_with_the_reference(seed, tmp_path, monkeypatch):
    monkeypatch.delenv("PRESK_VERIFY")  # each stage is verified when it is parsed back
    cpus = runnable_cpus()
    pair = [cpus[seed % len(cpus)], cpus[(seed + 1) % len(cpus)]]
    assert check_seed(seed, tmp_path, [("f32", "f64")[seed // 4 % 2]], pair) == "agrees"


def test_the_generator_uses_every_builtin_and_repeats_itself():
    sources = "".join(generate(seed).source for seed in range(CONTROL_FROM, CONTROL_FROM + 200))
    assert set(BUILTINS.split()) <= set(re.findall(r"\w+(?=[(\[{])", sources))
    assert generate(3) == generate(3) != generate(4)


def test_a_kernel_with_nothing_to_do_parses_back():
    check_round_trip(lowered(parse(CASES["slice-empty"])))


def test_a_sum_is_judged_by_its_terms():
    function = only_function(parse('x: real<3> | %y = sum %x "a->" : real<>'))
    cancelling, plain = (Reference(function, {"x": [x, 1, -x]}, {"N": 0}) for x in (1e8, 0))
    cancelling.check([np.array(0.0)], "f32")
    for reference, realize, found in ((cancelling, "f64", 0), (plain, "f32", 1.0001)):
        with pytest.raises(AssertionError, match="result 0"):
            reference.check([np.array(found)], realize)
    with pytest.raises(AssertionError, match="nan"):
        plain.check([np.array(np.nan)], "f32")
