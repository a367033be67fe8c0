"""The entries of `presk.support.training`: an objective, its gradient and AdamW in one function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from xdsl.ir import Block, SSAValue

from presk.dialects.core.base import Subscripts
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.draws import DropoutMaskOp
from presk.dialects.core.reductions import CrossEntropyOp, MeanOp
from presk.dialects.core.structure import GradientOp, YieldOp
from presk.dialects.core.types import tensor_of
from presk.dialects.presk.declarations import FunctionDefinitionOp
from presk.dialects.syntax import DimAttr, TextAttr, origin_of, span_of
from presk.passes.presk_to_core.entries import Lowered, Request, objective_of, open_entry
from presk.passes.presk_to_core.groups import mark_interior_ops
from presk.passes.presk_to_core.inline import Inliner
from presk.passes.presk_to_core.optimizer import AdamW
from presk.passes.presk_to_core.program import Program
from presk.passes.presk_to_core.values import Hyperparameter, Value, mapped, tensors
from presk.support import training
from presk.support.diagnostics import UsageError, error
from presk.support.signature import (
    Formal,
    NumberSpec,
    Spec,
    TreeSpec,
    TupleSpec,
    leaves,
)
from presk.support.spans import Origin
from presk.support.training import StepOptions

_OPTIMIZER_SITES = "adamw.step"


def lower_training(program: Program, name: str, request: Request, step: StepOptions) -> Lowered:
    entry = _Training(program, name, request, step)
    parts = {
        training.STEP: entry.step,
        training.GRADIENT: entry.gradient,
        training.UPDATE: entry.update,
        training.LOSS: entry.loss,
    }
    return entry.finish(parts[name]())


def _objective(program: Program, step: StepOptions) -> FunctionDefinitionOp:
    if step.objective is None:
        return objective_of(program)
    if (function := program.function_named(step.objective)) is None:
        raise error("E7001", f"there is no function `{step.objective}` to train")
    return function


class _Training:
    def __init__(self, program: Program, name: str, request: Request, step: StepOptions) -> None:
        self._program, self._request, self._step = program, request, step
        self._function = _objective(program, step)
        self._entry, declared = open_entry(program, name, self._function, request)
        self._block, self._formals = self._entry.block, list[Formal]()
        if len(declared) < 2 or not isinstance(declared[0].spec, TreeSpec):
            raise self._unfit("it takes no parameter tree and batch")
        self._others, specs = declared[1:], leaves(declared[0].spec)
        if unknown := {*step.frozen, *step.no_decay} - {spec.name for spec in specs}:
            raise UsageError(f"there is no parameter `{min(unknown)}`")
        self._tree = self._formal(declared[0].name, declared[0].spec)
        pairs = zip(specs, tensors(self._tree))
        self._trained = {spec: value for spec, value in pairs if spec.name not in step.frozen}

    def _unfit(self, reason: str) -> Exception:
        message = f"`{self._function.header.data.name}` cannot be trained: {reason}"
        return error("E7001", message, span_of(self._function))

    def _formal(self, name: str, spec: Spec) -> Any:
        self._formals.append(Formal(name, spec))
        return self._entry.argument(spec)

    def _like_weights(self, prefix: str) -> TupleSpec:
        return TupleSpec(tuple(replace(s, name=f"{prefix}.{s.name}") for s in self._trained))

    def _moments(self) -> list[Any]:
        names = training.FIRST_MOMENTS, training.SECOND_MOMENTS
        return [self._formal(name, self._like_weights(name)) for name in names]

    def _numbers(self, kind: str, **defaults: int) -> list[SSAValue]:
        """They follow all tensor arguments."""
        numbers = [self._formal(name, NumberSpec(name, kind, x)) for name, x in defaults.items()]
        return [self._entry.numbers.real(number, Builder(self._block)) for number in numbers]

    def _inputs(self) -> list[Value]:
        """The objective's other arguments; for the next token, then the targets."""
        inputs: list[Value] = []
        for formal in self._others:
            if not isinstance(spec := formal.spec, NumberSpec):
                inputs.append(self._formal(formal.name, spec))
            elif spec.default is None:
                raise self._unfit(f"its formal `{formal.name}` has no default")
            else:
                inputs.append(Hyperparameter(spec.kind, spec.default))
        if self._step.next_token:
            specs = (leaf for formal in self._others for leaf in leaves(formal.spec))
            if (ids := next((spec for spec in specs if spec.kind == "idx"), None)) is None:
                raise self._unfit("it takes no token ids")
            inputs.append(self._formal(training.TARGETS, replace(ids, name=training.TARGETS)))
        return inputs

    def _loss(self, tree: Value, inputs: Sequence[Any], block: Block) -> SSAValue:
        entry, count = self._entry, len(self._others)
        inliner = Inliner(self._program, entry.frame, entry.numbers, self._request.mode)
        result = inliner.run(self._function, [tree, *inputs[:count]], block)
        if not isinstance(result, SSAValue) or tensor_of(result).kind != "real":
            raise self._unfit("it returns no real tensor")
        if self._step.next_token:
            return self._cross_entropy(result, inputs[count], block)
        if tensor_of(result).rank:
            raise self._unfit("it returns no scalar")
        return result

    def _cross_entropy(self, logits: SSAValue, targets: SSAValue, block: Block) -> SSAValue:
        wanted, labels = tensor_of(targets), labels_of(tensor_of(logits))
        if tensor_of(logits).lengths != (*wanted.lengths, wanted.bound):
            raise self._unfit("it returns no logits for each of its ids")
        rows, span = labels[:-1], span_of(self._function)
        each, mean = (Builder(block, span and Origin(f"next_token/%{n}", span)) for n in (0, 1))
        losses = each.op(CrossEntropyOp, [logits, targets], Subscripts((labels, rows), rows))
        return mean.op(MeanOp, [losses], Subscripts((rows,), ""))

    def _differentiated(self, inputs: Sequence[Value]) -> tuple[SSAValue, list[SSAValue]]:
        point = list(self._trained.values())
        body = Block(arg_types=[value.type for value in point])
        inner = dict[SSAValue, SSAValue](zip(point, body.args))
        tree = mapped(self._tree, lambda value: inner.get(value, value))
        body.add_op(YieldOp(self._loss(tree, inputs, body)))
        self._block.add_op(op := GradientOp(point, body, origin_of(self._function), valued=True))
        *gradients, loss = op.results
        return loss, list[SSAValue](gradients)

    def _optimizer(self, block: Block) -> AdamW:
        runs = self._program.configs("training")
        title = runs[0].fields["optimizer"] if runs else None
        blocks = [c for c in self._program.configs("optimizer") if c.title.data == title]
        fields = blocks[0].fields if blocks else training.ADAMW | {"schedule": "constant"}
        origin = origin_of(blocks[0] if blocks else self._function)
        fields = {"warmup": 0, **fields, **dict(self._step.optimizer)}
        return AdamW(fields, origin, _OPTIMIZER_SITES, block)

    def _append(self, block: Block, results: Sequence[SSAValue]) -> tuple[SSAValue, ...]:
        """The optimizer's ops, whose rounding points are found apart from the objective's."""
        mark_interior_ops(block, results)
        self._block.add_ops([block.detach_op(op) for op in list(block.ops)])
        return tuple(results)

    def _updated(
        self,
        moments: Sequence[Any],
        gradients: Sequence[SSAValue],
        times: Sequence[SSAValue],
        loss: SSAValue | None = None,
    ) -> tuple[Value, ...]:
        """Every new value waits for the norm and the loss, and so for all readers of the old ones.

        It reads only the old element of its own place, and may therefore overwrite it.
        """
        adamw = self._optimizer(block := Block())
        rate, norm = adamw.lr(*times), adamw.norm(gradients, by_rows=True)
        is_sound = adamw.is_finite(norm if loss is None else adamw.add(norm, adamw.mul(loss, 0)))
        decays = [spec.name not in self._step.no_decay for spec in self._trained]
        state = zip(self._trained.values(), *moments, adamw.clipped(gradients, norm), decays)
        weights, first, second = adamw.updated(state, times[0], rate, is_sound)
        self._append(block, [norm, rate, *weights, *first, *second])
        return norm, rate, tuple(weights), tuple(first), tuple(second)

    def _times(self) -> list[SSAValue]:
        return self._numbers("nat", **{training.TIME: 3, training.TOTAL: 10})

    def step(self) -> Value:
        moments, inputs, times = self._moments(), self._inputs(), self._times()
        loss, gradients = self._differentiated(inputs)
        return loss, *self._updated(moments, gradients, times, loss)

    def gradient(self) -> Value:
        sums = self._formal(training.SUMS, self._like_weights(training.SUMS))
        inputs = self._inputs()
        share, kept = self._numbers("f64", **{training.SHARE: 1, training.KEPT: 0})
        loss, gradients = self._differentiated(inputs)
        on = self._optimizer(block := Block())
        is_kept = on.lt(0, kept)
        added = [on.add(on.where(is_kept, x, 0), on.mul(g, share)) for x, g in zip(sums, gradients)]
        return loss, self._append(block, added)

    def update(self) -> Value:
        moments = self._moments()
        sums = self._formal(training.SUMS, self._like_weights(training.SUMS))
        return self._updated(moments, sums, self._times())

    def loss(self) -> Value:
        return self._loss(self._tree, self._inputs(), self._block)

    def finish(self, result: Value) -> Lowered:
        if self._step.rows is not None and self._masks():
            self._draw_by_global_row(self._step.rows)
        return self._entry.finish("function", self._formals, result)

    def _masks(self) -> list[DropoutMaskOp]:
        return [op for op in self._block.walk() if isinstance(op, DropoutMaskOp)]

    def _draw_by_global_row(self, rows: str) -> None:
        """The axes that hold rows are those whose lengths grow with them, whatever their names."""
        dims = {name: value for name, value in self._request.dims.items() if name != rows}
        request, name = replace(self._request, dims=dims), self._entry.frame.name
        twin = _Training(self._program, name, request, self._step)
        twin.loss()
        first, every = map(self._entry.dimensions.declare, (training.FIRST_ROW, training.ALL_ROWS))
        for mask, symbolic in zip(self._masks(), twin._masks(), strict=True):
            for label, length in symbolic.extents.items():
                if each := length.coefficient(rows):
                    mask.along, mask.first = TextAttr(label), DimAttr(first * each)
                    mask.of = DimAttr(every * each)
                    break
