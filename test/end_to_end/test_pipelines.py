"""The verifier of pipelines: what it reads off kernels, and what it holds them to."""

import json
from pathlib import Path

import pytest
from xdsl.context import Context

import presk
from presk.chips import Contract, CpuShim, register_chip, registered
from presk.chips.families import load_families
from presk.dialects.kernel.instructions import ArithOp, RoundOp
from presk.dialects.kernel.program import only_host
from presk.dialects.kernel.types import type_of
from presk.driver.compilation import Compilation
from presk.driver.options import Options
from presk.driver.pipelines import stage_passes
from presk.passes.kernel.verify_pipelines import VerifyPipelinesPass

RULES = Path(__file__).parents[1] / "lit/chips/rules.psk"
MODELS = Path(presk.__file__).parent / "models"

MATVEC = """
[[family]]
id = "matvec"
kernels = ["nest"]
op = [{ op = "linear" }]
point = [{ values = { w = "f32" } }, { values = { w = "bf16" } }]

[family.pipeline.linear]
in = ["f32"]
act = "f32"
weight = "{w}->f32"
mma = "f32*f32"
accumulate = "f32"
scale = "none"
out = ["f32"]
"""


@pytest.fixture(autouse=True)
def _own_chips():
    with registered():
        yield


def chip(**members):
    register_chip("mine", type("Mine", (CpuShim,), members))
    return "mine"


def differences(action):
    try:
        action()
    except presk.PreskError as failure:
        return [diagnostic.message for diagnostic in failure.diagnostics]
    return []


def narrowed(module, op):
    """A copy in which the result of `op` is rounded to f16."""
    copy = module.clone()
    op = list(copy.walk())[list(module.walk()).index(op)]
    value, uses = op.results[0], list(op.results[0].uses)
    op.parent.insert_op_after(rounding := RoundOp.make(("f16",), [value], type_of(value)), op)
    for use in uses:
        use.operation.operands[use.index] = rounding.results[0]
    return copy


@pytest.mark.parametrize(
    ("entry", "instruction", "steps"),
    [
        ("choose", "fma", {"accumulate"}),
        ("centre", "add", {"accumulate"}),
        ("both", "mul", {"compute"}),
        ("attend", "fma", {"scores", "accumulate", "softmax"}),
    ],
)
def test_a_narrowed_instruction_is_caught(entry, instruction, steps):
    module = Compilation(RULES, Options(entry, chip="portable")).kernel
    ops = [
        op
        for op in module.walk()
        if isinstance(op, ArithOp)
        and op.immediates.data == (instruction,)
        and type_of(op.results[0]).format == "f32"
    ]
    found = set()
    for op in ops[:: max(len(ops) // 4, 1)]:
        mutant = narrowed(module, op)
        (message,) = differences(lambda m=mutant: VerifyPipelinesPass().apply(Context(), m))
        assert message.endswith("the kernel has f16, the realization f32")
        found.add(message.split("`")[-2])
    assert found == steps


@pytest.mark.parametrize(
    ("entry", "options", "wanted"),
    [
        ("twice", {"weights": (("u", "bf16"),)}, None),
        ("twice", {"weights": (("u", "f16"),)}, "the point {w = f16} is not instantiated"),
        ("twice", {"realize": "f64", "weights": (("u", "f32"), ("v", "f32"))}, "step `mma`: f32*"),
        ("layer", {}, "`linear` is undeclared: no family has it in a kernel of the class `epi"),
    ],
)
def test_a_chip_is_held_to_its_declaration(tmp_path, monkeypatch, entry, options, wanted):
    monkeypatch.delenv("PRESK_VERIFY")
    (path := tmp_path / "KERNEL_FAMILIES.toml").write_text(MATVEC)
    compilation = Compilation(RULES, Options(entry, chip=chip(FAMILIES=path), **options))
    found = differences(lambda: compilation.kernel)
    assert any(wanted in message for message in found) if wanted else not found


def test_an_inserted_pass_is_verified_even_unasked(monkeypatch):
    monkeypatch.delenv("PRESK_VERIFY")
    assert stage_passes("kernel", Options())[-1].name == "kernel-lifetimes"
    options = Options(inserted=("after=kernel-lifetimes:kernel-share",))
    names = [each.name for each in stage_passes("kernel", options)]
    assert names[-2:] == ["kernel-share", "kernel-verify-pipelines"]


@pytest.mark.parametrize(("family", "gate"), [("gpt2", []), ("llama", ["gate"])])
def test_roles_are_found_by_dataflow(family, gate):
    compilation = Compilation(MODELS / f"{family}.psk", Options("forward", chip="portable"))
    arguments = next(iter(compilation.core.ops)).arguments.values()
    weights = tuple((each.name, "f32") for each in arguments if each.role == "parameter")
    launches = only_host(compilation.with_options(weights=weights).kernel).launches
    heads = [node.data.key.split()[0] for launch in launches for node in launch.nodes]
    roles = [head.partition(":")[2] for head in heads if head.startswith("linear")]
    assert roles == ["q", "k", "v", "o", "up", *gate, "down", "head"]


@pytest.mark.parametrize(
    ("length", "is_coded", "wanted"),
    [(3, True, None), (4, True, "needs 18 bits"), (3, False, "has no proven range")],
)
def test_an_integer_sum_must_fit_the_accumulators(tmp_path, length, is_coded, wanted):
    source = f"fn f(x : ℝ[2, {length}], w : ℝ[{length}, 3]) = -x · -w"
    (path := tmp_path / "net.psk").write_text(source, "utf-8")
    codes = dict.fromkeys(("f/%2", "f/%3"), "affine(i8/sat,scale=0.01,zero=0)")
    record = {
        "default": "f32",
        "order": {"kind": "sequential"},
        "accum": {"f/%4": "i32"},
        "product": {"f/%4": "i32"} if is_coded else {},
        "scaled": codes if is_coded else {},
    }
    name = chip(numerics=lambda _: Contract("narrow", accumulator_bits=17))
    compilation = Compilation(path, Options("f", realize=json.dumps(record), chip=name))
    found = differences(lambda: compilation.realize)
    assert wanted in found[0] if wanted else not found


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_the_file_may_have_a_bom_and_any_line_ends(tmp_path, newline):
    (path := tmp_path / "families.toml").write_text(MATVEC, "utf-8-sig", newline=newline)
    assert [family.id for family in load_families(path)] == ["matvec"]
    path.write_text(MATVEC, "utf-16")
    with pytest.raises(presk.PreskError, match=r"families\.toml: it is not UTF-8"):
        load_families(path)


@pytest.mark.parametrize(
    ("body", "keys"),
    [
        ("x + tanh(x * y)", {"default": "bf16", "arith": {f"f/%{n}": "bf16" for n in (2, 3, 4)}}),
        ("exp(x) * y", {"default": "e8m15"}),
        ("sum(axis n, x)", {"default": "f32", "accum": {"f/%2": "bf16"}}),
        (
            "ein[m](x * y)",
            {"default": "f32", "product": {"f/%2": "bf16"}, "accum": {"f/%2": "f16"}},
        ),
    ],
)
def test_each_rounding_that_is_left_out_is_caught(tmp_path, body, keys):
    source = f"fn f(x : ℝ[m: 2, n: 19], y : ℝ[m: 2, n: 19]) = {body}"
    realize = json.dumps({"order": {"kind": "sequential"}, **keys})
    options = Options("f", realize=realize, chip="portable", backend="kernel")
    module = Compilation(tmp_path / "f.psk", options, source).kernel
    places = [n for n, op in enumerate(module.walk()) if isinstance(op, RoundOp)]
    assert len(places) >= 2
    for place in places:
        op = list((mutant := module.clone()).walk())[place]
        op.results[0].replace_all_uses_with(op.operands[0])
        op.parent.erase_op(op)
        assert differences(lambda m=mutant: VerifyPipelinesPass().apply(Context(), m)), op
