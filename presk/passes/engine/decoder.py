"""Finds the decoder in a program: the logits of one sequence of tokens, up to some length."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from fractions import Fraction

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk.analysis.formats import is_real
from presk.dialects.core.builder import Builder
from presk.dialects.core.structure import FunctionOp, InterfaceAttr, yielded
from presk.dialects.syntax import TextAttr, span_of
from presk.passes.core.liveness import remove_unused
from presk.passes.engine.chip import engine_chip
from presk.passes.presk_to_core import PreskToCorePass
from presk.passes.presk_to_core.program import Program
from presk.support.diagnostics import PreskError, UsageError, error
from presk.support.dims import Dim
from presk.support.settings import parse_settings
from presk.support.signature import (
    SERVED_ENTRY,
    NumberSpec,
    Signature,
    TensorSpec,
    TreeSpec,
    leaves,
)

SIGNATURE = "signature"
"""The attribute of a decoder's function that says how to read its weights."""

_FORM = (
    "(θ : params M, ids : idx[V][batch: B, seq: T]) -> ℝ[batch: B, seq: T, vocab: V],"
    " or that of an `inference serve` block"
)


@dataclass(frozen=True)
class Form:
    """What a decoder's signature says of its tokens."""

    time: str
    fixed: dict[str, int]
    """The dimensions of a batch of one."""

    @staticmethod
    def of(signature: Signature) -> Form | None:
        tree, *others = [formal.spec for formal in signature.formals] or [None]
        tensors = [s for s in others if not isinstance(s, NumberSpec) and not _is_key(s)]
        reals = [leaf for leaf in leaves(signature.result) if leaf.kind == "real"]
        match tree, tensors, reals:
            case TreeSpec(), [TensorSpec(kind="idx", axes=axes)], [logits] if axes:
                time, lengths = axes[-1][1], [n for _, n in axes[:-1] if n.constant != 1]
                are_names = all(
                    n.variables and n == Dim.of(n.variables[0]) for n in [*lengths, time]
                )
                if are_names and time not in lengths and logits.axes:
                    return Form(time.variables[0], {n.variables[0]: 1 for n in lengths})
        return None


def _is_key(spec: object) -> bool:
    return isinstance(spec, TensorSpec) and spec.kind == "key"


@dataclass(frozen=True)
class PreskToDecoderPass(ModulePass):
    """Presk to Core: a decoder, for one sequence, with its context as the bound of its length.

    The entry is by default `forward`, or that of the `inference serve` block; it comes to return
    the logits that it would choose by, at temperature 1. `dims` gives the context as the length;
    by default it is the longest that the program and the chip's ring allow.
    """

    name = "presk-to-decoder"
    entry: str | None = None
    dims: tuple[str, ...] = ()
    chip: str = "engine"

    def lower(self, module: ModuleOp) -> tuple[FunctionOp, Signature, dict[str, int]]:
        """With the value of each dimension that is left. `module` stays as it is."""
        signature, form = self.describe(module)
        given = dict(parse_settings("dims", self.dims))
        for name, value in given.items():
            if form.fixed.get(name, value) != value:
                raise UsageError(f"a step takes one row of each sequence, so `{name}` is 1")
        context = given.pop(form.time, None)
        function, signature = self._lowered(module, signature.entry, given | form.fixed)
        if missing := [name for name in signature.run_time_dims if name != form.time]:
            raise _unbound(missing[0])
        dims = {form.time: self._longest(signature, form.time) if context is None else context}
        if context == 0:
            raise error("E7001", "a context of 0 tokens holds nothing")
        signature.check_dims(dims)
        _return_logits(function, signature)
        bounds = ((form.time, Dim.of(dims[form.time])),)
        function.interface = InterfaceAttr(replace(function.interface.data, dims=bounds))
        facts = {"signature": signature.to_json(), "dims": dims}
        function.attributes[SIGNATURE] = TextAttr(json.dumps(facts, ensure_ascii=False))
        return function, signature, dims

    def describe(self, module: ModuleOp) -> tuple[Signature, Form]:
        """With no dimension bound."""
        function, signature = self._lowered(module, self.entry or _default_entry(module), {})
        if (form := Form.of(signature)) is None:
            message = f"`{signature.entry}` is no decoder"
            raise error("E7001", message, span_of(function), help=f"its form must be {_FORM}")
        return signature, form

    def _lowered(
        self, module: ModuleOp, entry: str, dims: dict[str, int]
    ) -> tuple[FunctionOp, Signature]:
        settings = tuple(f"{name}={value}" for name, value in dims.items())
        first = PreskToCorePass(entry, settings, greedy=True, scores=True)
        ((function, signature),) = first.lower(module)
        if function is None:
            raise UsageError(f"`{signature.entry}` only draws numbers, and is no decoder")
        return function, signature

    def _longest(self, signature: Signature, time: str) -> int:
        tree = signature.formals[0].spec
        if any(length.variables for leaf in leaves(tree) for _, length in leaf.axes):
            raise _unbound(time)
        naturals = (condition.natural for condition in signature.conditions)
        limits = [n.offset // -n.coefficient(time) for n in naturals if n.coefficient(time) < 0]
        return int(min([engine_chip(self.chip).build.max_ring_rows, *limits]))

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if written := [each for each in op.ops if each.dialect_name() == "presk"]:
            op.body.block.add_op(self.lower(op)[0])
        for each in written:
            op.body.block.erase_op(each)


def _unbound(name: str) -> PreskError:
    return error("E7001", f"the dimension `{name}` has no value", help=f"give --dim {name}=N")


def _default_entry(module: ModuleOp) -> str:
    return "forward" if Program(module).serving is None else SERVED_ENTRY


def _return_logits(function: FunctionOp, signature: Signature) -> None:
    """Hyperparameters become their defaults."""
    block, specs = function.block, [formal.spec for formal in signature.formals]
    numbers = [spec for spec in specs if isinstance(spec, NumberSpec)]
    floats = [number for number in numbers if number.kind == "f64"]
    defaults = {number.name: 1 if number.default is None else number.default for number in numbers}
    if floats and len(yielded(block)) > 1:
        defaults[next((n for n in floats if n.name == "temperature"), floats[0]).name] = 1.0
    assert block.first_op is not None and block.last_op is not None
    injected, build = signature.injected(defaults), Builder.replacing(block.first_op)
    for value, argument in function.arguments.items():
        if argument.role == "number":
            value.replace_all_uses_with(build.constant(Fraction(injected[argument.name])))
    block.last_op.operands = list(filter(is_real, yielded(block)))
    remove_unused(block)
