"""Names the first operation that made an `inf` or a `nan`, by running again with checks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from presk.dialects.core.base import Subscripts, TensorOp
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.reductions import AnyOp, CheckOp
from presk.dialects.core.types import tensor_of
from presk.dialects.syntax import origin_of
from presk.driver.compilation import Compilation
from presk.driver.executors import load, make_artifact
from presk.driver.insertion import Insertion
from presk.driver.options import OPT, Options
from presk.driver.parameters import packed_for_one_run
from presk.driver.pipelines import stage_passes
from presk.interp.evaluate import name_of
from presk.numerics.realization import parse_realization
from presk.runtime.executable import CheckFailed
from presk.support.spans import Origin

_MESSAGE = " made a number that is not finite"
_CACHING = "core-derive-cache"


def _add_checks(module: ModuleOp) -> None:
    """An op is at fault if its result is not finite while all its operands are."""
    spoiled: dict[SSAValue, SSAValue] = {}

    def is_spoiled(build: Builder, value: SSAValue) -> SSAValue:
        difference = build.map("sub", value, value)
        finite = build.map("eq", difference, difference)
        zero = build.constant(0)
        others = build.map("lt", build.map("where", finite, zero, build.constant(-1)), zero)
        return build.op(AnyOp, [others], Subscripts((labels_of(tensor_of(value)),), ""))

    for op in [each for each in module.walk() if isinstance(each, TensorOp)]:
        if op.tensor.kind != "real" or op.parent is None:
            continue
        build = Builder(op.parent, origin_of(op), op.next_op)
        spoiled[op.result] = is_spoiled(build, op.result)
        yes = build.map("le", build.constant(0), build.constant(0))
        excused = build.map("lt", spoiled[op.result], yes)
        for operand in (value for value in op.operands if tensor_of(value).kind == "real"):
            inherited = spoiled.get(operand) or is_spoiled(build, operand)
            excused = build.map("where", inherited, yes, excused)
        build.op(CheckOp, [excused], "->", message=name_of(op) + _MESSAGE)


class Blame:
    """The entry with a check after each operation, compiled once."""

    def __init__(self, path: str, options: Options, threads: int | None = None) -> None:
        cached = [t for t in options.insertions if Insertion.parse(t).anchor == _CACHING]
        whole = tuple(t for t in options.inserted if t not in cached)
        if parse_realization(options.realize).rewrites:
            # With it, Core would already be in its parts.
            whole = tuple(text for text in whole if not text.startswith(OPT))
        options = replace(options, cached=False, weights=(), watched=False, inserted=whole)
        module = Compilation(path, options).core
        passes = [*stage_passes("realize", options), *stage_passes("kernel", options)]
        if passes[0].name == "core-rewrite":  # which applies only while nothing else reads a matrix
            passes.pop(0).apply(Context(), module)
        _add_checks(module)
        for each in passes:
            each.apply(Context(), module)
        artifact = replace(make_artifact(module, options.backend), realize=options.realize)
        self._executable = load(artifact, threads)

    def culprit(
        self, arguments: Mapping[str, Any], dims: Mapping[str, int]
    ) -> tuple[str, Origin | None] | None:
        """The operation's name and origin. None if none is at fault, as when an input is."""
        try:
            self._executable.run(
                packed_for_one_run(self._executable.artifact, arguments, dims), dims
            )
        except CheckFailed as failure:
            for check in failure.failed:
                if check.name.endswith(_MESSAGE):
                    return check.name.removesuffix(_MESSAGE), check.origin
        return None


def first_non_finite(
    path: str, options: Options, arguments: Mapping[str, Any], dims: Mapping[str, int]
) -> Origin | None:
    """`arguments` are plain arrays."""
    culprit = Blame(path, options).culprit(arguments, dims)
    return culprit and culprit[1]
