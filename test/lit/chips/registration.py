# RUN: python %s | filecheck %s

from xdsl.dialects.builtin import ModuleOp

from presk import PreskError
from presk.chips import (
    After,
    Before,
    CpuShim,
    Decompose,
    Native,
    Rule,
    find_chip,
    register_chip,
    register_class,
)
from presk.passes.realize.fuse import fuse
from presk.passes.realize.rules import rules_of


def attempt(action, *arguments):
    try:
        action(*arguments)
    except PreskError as failure:
        print(failure)


def chip(answers=CpuShim.ANSWERS, rules=()):
    return type("Mine", (CpuShim,), {"ANSWERS": dict(answers), "rules": lambda _: rules})


def rule(name, *position, classes=("chain",)):
    return Rule(name, classes, lambda graph, group: (), *position)


attempt(register_chip, "mine", chip({k: a for k, a in CpuShim.ANSWERS.items() if k != "norm"}))
# CHECK: the chip `mine` does not answer for the class `norm`
attempt(register_chip, "mine", chip({**CpuShim.ANSWERS, "magic": Native()}))
# CHECK: the chip `mine` answers for the unknown class `magic`
attempt(register_chip, "cpu", CpuShim)
# CHECK: there is already a chip `cpu`

own = [rule("z"), rule("b", After("gated")), rule("a", After("gated")), rule("c", Before("gated"))]
print(*(each.name for each in rules_of(chip(rules=own)())))
# CHECK: epilogue c gated b a softmax {{.*}} chain z
attempt(rules_of, chip(rules=[rule("a"), rule("b", Before("a"))])())
# CHECK: the rule `b` of the chip `cpu:portable` stands by `a`, which is no shared rule
attempt(rules_of, chip(rules=[rule("norm")])())
# CHECK: has the name of another rule
attempt(rules_of, chip(rules=[rule("a", classes=("magic",))])())
# CHECK: builds the unknown class `magic`
attempt(fuse, ModuleOp([]), CpuShim(), ["nrom"])
# CHECK: there is no rule `nrom` to hold

register_chip("early", chip())
attempt(register_class, "pair", "two nests", {"cpu": Native()})
# CHECK: the chip `unfused` does not answer for the class `pair`
register_class("pair", "two nests", {"cpu": Native(), "unfused": Decompose()})
print(*(find_chip(name).supports("pair") for name in ("avx2", "unfused", "reference")), sep=", ")
# CHECK: native, runs as its parts, native
attempt(find_chip, "early")
# CHECK: the chip `early` does not answer for the class `pair`
