"""`core-optimize` against the reference interpreter."""

import itertools
import random
from fractions import Fraction

import numpy as np
import pytest
import random_programs
from flint import arb, ctx
from fuzz import compilation_of, draw_arguments
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from presk.dialects.core.builder import Builder
from presk.dialects.core.reductions import ContractOp, MeanOp, SumOp
from presk.dialects.core.structure import Argument, FunctionOp, Interface, YieldOp
from presk.dialects.core.types import Axis, Tensor, tensor_of
from presk.dialects.core.views import BroadcastOp
from presk.driver.options import OPT
from presk.interp import run_function
from presk.passes.core.optimize import SUMMARY, OptimizePass
from presk.passes.core.optimize.rules import RULES, Rule, parse_pattern
from presk.support.diagnostics import PreskError
from presk.support.dims import Dim

BITS = 128


def real(*lengths):
    return Tensor("real", tuple(Axis(None, Dim.of(n)) for n in lengths))


def module_of(tensors, body):
    block = Block(arg_types=[tensor.type for tensor in tensors])
    block.add_op(YieldOp(*body(Builder(block), *block.args)))
    interface = Interface(tuple(Argument(f"x{n}") for n in range(len(tensors))))
    return ModuleOp([FunctionOp("f", interface, block)])


def optimized(module):
    OptimizePass().apply(Context(), module := module.clone())
    module.verify()
    return module


def values_of(module, arguments, dims=None):
    return run_function(module.ops.first, arguments, dims or {}, BITS)


def agree(found, wanted):
    """To 2⁻¹⁰⁰, wherever `wanted` is defined."""
    with ctx.workprec(BITS):
        return all(
            not y.is_finite() or abs(x - y).mid() <= (1 + abs(y)).mid() / 2**100
            if isinstance(y, arb)
            else x == y
            for one, other in zip(found, wanted, strict=True)
            for x, y in zip(*(a.flat for a in np.broadcast_arrays(one, other)))
        )


def built(build, pattern, names):
    if isinstance(pattern, str):
        return names[pattern]
    if isinstance(pattern, Fraction):
        return build.constant(pattern)
    head, operands = pattern[0], [built(build, each, names) for each in pattern[1]]
    if head == "dot":
        return build.op(ContractOp, operands, "ak,bk->ab")
    if head in ("sum", "mean"):
        return build.op(SumOp if head == "sum" else MeanOp, operands, "ak->a")
    return build.map(head, *operands)


def spelled(text, tensors):
    def body(build, *arguments):
        return [built(build, parse_pattern(text), dict(zip("abcs", arguments)))]

    return module_of(tensors, body)


def holds(rule, seed):
    rng, reduces = np.random.default_rng(seed), any(x in rule.left for x in ("sum", "mean", "dot"))
    tensors = [real(9, 2) if reduces or rng.random() < 0.7 else real() for _ in "abc"] + [real()]
    arguments = [rng.normal(size=[n.constant for n in each.lengths]) for each in tensors]
    left = spelled(rule.left, tensors)
    wanted = values_of(left, arguments)
    others = spelled(rule.right, tensors), optimized(left)
    return all(agree(values_of(each, arguments), wanted) for each in others)


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_each_rule_holds_over_the_reals(rule):
    assert all(holds(rule, seed) for seed in range(3))


@pytest.mark.parametrize("rule", [Rule("sqrt(a * a)", "a"), Rule("sum(a + s)", "sum(a) + s")])
def test_a_false_rule_is_caught(rule):
    assert not all(holds(rule, seed) for seed in range(3))


def random_expressions(rng):
    def body(build, *arguments):
        pool = [*arguments, *(build.constant(n, rng.choice((real(), real(3)))) for n in (0, 1, 2))]
        for _ in range(rng.randint(4, 12)):
            if rng.random() < 0.5:
                rule = rng.choice(RULES)
                names = {name: rng.choice(pool) for name in "abc"} | {"s": arguments[-1]}
                if not any(word in rule.left for word in ("dot", "sum", "mean", "/")):
                    pool.append(built(build, rule.patterns[0], names))
            else:
                operands = rng.choice(pool[-3:]), rng.choice(pool)
                pool.append(build.map(rng.choice(("add", "sub", "mul")), *operands))
            if tensor_of(pool[-1]).rank and rng.random() < 0.15:
                pool.append(build.op(rng.choice((SumOp, MeanOp)), pool[-1:], "a->"))
        return [pool[-1], *rng.sample(pool, 2)]

    return module_of([real(3), real(3), real()], body)


def check_expressions(seed):
    module, rng = random_expressions(random.Random(seed)), np.random.default_rng(seed)
    arguments = [rng.uniform(-1, 1, shape) for shape in (3, 3, ())]
    assert agree(values_of(optimized(module), arguments), values_of(module, arguments))


def check_chain(seed):
    """Returns whether it was regrouped."""
    rng = random.Random(seed)
    lengths = {label: rng.choice((1, 2, 6, 9)) for label in "abcde"}
    factors = ["".join(rng.sample("abcde", rng.randint(1, 3))) for _ in range(rng.randint(3, 5))]

    def body(build, scalar, value, *others):
        labels = factors[0]
        for n, (other, own) in enumerate(zip(others, factors[1:])):
            later, both = "".join(factors[n + 2 :]), list(dict.fromkeys(labels + own))
            kept = [x for x in both if x in later or x not in labels or x not in own]
            subscripts = f"{labels},{own}->{(result := ''.join(rng.sample(kept, len(kept))))}"
            if len(kept) < len(both):
                value = build.op(ContractOp, [value, other], subscripts)
            else:
                value = build.map("mul", value, other, subscripts=subscripts)
            labels, choice = result, rng.randrange(6)
            if choice < 3:
                operands = [scalar, value], [value, scalar], [value]
                value = build.map(("mul", "div", "neg")[choice], *operands[choice])
            elif choice == 3:
                value = build.op(BroadcastOp, [value], f"{labels}->{(labels := labels[::-1])}")
        return [build.op(SumOp, [value], f"{labels}->{labels[rng.randrange(3) :]}")]

    shapes = [(), *([lengths[x] for x in each] for each in factors)]
    module = module_of([real(*shape) for shape in shapes], body)
    arguments, better = list(map(np.random.default_rng(seed).random, shapes)), optimized(module)
    assert agree(values_of(better, arguments), values_of(module, arguments))
    return not better.attributes[SUMMARY].data.startswith("0 ")


def check_program(seed, folder):
    program = random_programs.generate(seed)
    plain = compilation_of(program, seed, folder)
    try:
        plain.signature.check_dims(program.dims)
    except PreskError:
        return
    arguments = draw_arguments(plain.signature, program.dims, seed)
    found = values_of(plain.with_options(inserted=(OPT,)).core, arguments, program.dims)
    assert agree(found, values_of(plain.core, arguments, program.dims))


def test_random_expressions_keep_their_values():
    for seed in range(20):
        check_expressions(seed)


def test_random_chains_keep_their_values():
    assert sum(map(check_chain, range(20))) >= 8


@pytest.mark.parametrize("seed", [0, 2, 5, 1003])
def test_random_programs_keep_their_values(seed, tmp_path):
    check_program(seed, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(20, 80), *range(1020, 1050)])
def test_more_at_random(seed, tmp_path):
    check_expressions(seed)
    check_chain(seed)
    check_program(seed, tmp_path)


def names(module):
    return sorted(op.function.data for op in module.walk() if op.name == "core.map")


def test_a_shared_term_stays_shared():
    def body(build, *arguments):
        def term(text, **given):
            return built(build, parse_pattern(text), dict(zip("abc", arguments)) | given)

        return [p := term("exp(a)"), q := term("exp(b)"), term("p * q", p=p, q=q)]

    assert names(optimized(module_of([real(8)] * 2, body))) == ["exp", "exp", "mul"]
    assert names(optimized(spelled("exp(a) * exp(b)", [real(8)] * 2))) == ["add", "exp"]


def test_a_limit_ends_the_search_and_is_reported():
    terms = (f"{x} * exp({y})" for x, y in itertools.product("abc", repeat=2))
    module = spelled(" + ".join(terms), [real(4)] * 3)
    better, arguments = optimized(module), list(np.random.default_rng(0).random((3, 4)))
    assert "stopped at its limit" in better.attributes[SUMMARY].data
    assert names(better).count("mul") < names(module).count("mul")
    assert agree(values_of(better, arguments), values_of(module, arguments))
