"""Compares the formats that each job works in with those that the chip declares."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk.chips.engine import DECLARATIONS
from presk.chips.families import Family, Key, Unresolved, load_families
from presk.chips.families.steps import parse_value
from presk.dialects import engine
from presk.dialects.syntax import origin_of
from presk.engine.tables import TWO_WORDS
from presk.support.diagnostics import Diagnostic, Label, PreskError

_F32_EDGES = {"in": "f32", "out": "f32"}


@dataclass(frozen=True)
class _Node:
    kernel: str
    op: str
    steps: dict[str, str]
    point: dict[str, str] = field(default_factory=dict)


def _matvec(weights: str, knobs: int) -> _Node:
    if weights == "f32":
        steps = {"act": "f32", "weight": "f32->f32", "mma": "f32*f32", "scale": "none"}
        return _Node("matvec::float", "linear", steps | {"accumulate": "f32"})
    x = "int16" if knobs & TWO_WORDS else "int8"
    steps = {"act": f"{x}/g32", "weight": f"{weights}/g32->{weights}", "mma": f"{x}*{weights}"}
    steps |= {"accumulate": "f32", "scale": "f32"}
    return _Node("matvec::tile", "linear", steps, {"w": weights, "x": x})


def _node(job: engine.JobOp, knobs: int) -> _Node:
    kernel, kind = job.name.removeprefix("engine."), job["kind"]
    if isinstance(job, engine.MatvecOp):
        return _matvec(engine.entry_of(job, engine.TensorOp)["kind"], knobs)
    if isinstance(job, engine.AppendOp | engine.AttendOp):
        point = {"cache": engine.entry_of(job, engine.BlockOp)["kind"]}
        if kernel == "append":
            return _Node(kernel, "kv_write", point | {"out": point["cache"]}, point)
        sums = dict.fromkeys(("scores", "softmax", "accumulate"), "f32")
        return _Node(kernel, "attention", point | sums, point)
    if kind in (None, "copy", "swap"):
        return _Node(kernel, "copy", {"move": "f32"})
    if kind == "greedy":
        return _Node(kernel, "argmax", {"compare": "f32", "out": "i32"})
    op = "map" if kernel == "map" else "maximum" if kind == "max" else "sum"
    return _Node(kernel, op, {"compute": "f32"})


def _differences(families: Sequence[Family], node: _Node) -> Iterator[str]:
    able = (each for each in families if each.has_kernel(node.kernel) and each.implements(node.op))
    if (family := next(able, None)) is None:
        yield f"`{node.op}` is undeclared: no family has it in the kernel `{node.kernel}`"
        return
    subject = f"`{node.op}` of the family `{family.id}`"
    try:
        declared = family.resolve(Key(node.op), [node.kernel], node.point)
    except Unresolved as fault:
        yield f"{subject}: {fault}"
        return
    for step, real in (_F32_EDGES | node.steps).items():
        if parse_value(step, real) not in declared[step]:
            stated = " or ".join(declared[step])
            yield f"{subject}, step `{step}`: {stated} is declared, the job has {real}"


@dataclass(frozen=True)
class VerifyPipelinesPass(ModulePass):
    """Engine to the same. Fails, listing every difference, unless each job is a declared pipeline.

    `families` names another KERNEL_FAMILIES.toml than the chip's.
    """

    name = "engine-verify-pipelines"
    families: str | None = None

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        program = engine.only_program(op)
        families, found = load_families(Path(self.families or DECLARATIONS)), []
        for job in program.all(engine.JobOp):
            origin = origin_of(job)
            labels = (Label(origin.span, origin.site),) if origin else ()
            texts = _differences(families, _node(job, program["knobs"]))
            found += (Diagnostic("E7008", text, labels) for text in texts)
        if found:
            raise PreskError(dict.fromkeys(found))
