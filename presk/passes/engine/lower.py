"""Runs through a realized step, layer by layer, and makes the engine's jobs for it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from presk.analysis.formats import VIEWS, reduction_kind
from presk.chips.engine import EngineShim
from presk.dialects import engine
from presk.dialects.core.base import TensorOp, without
from presk.dialects.core.builder import Builder
from presk.dialects.core.elementwise import MapOp
from presk.dialects.core.indexing import GatherOp, RememberOp
from presk.dialects.core.meaning import Evaluation
from presk.dialects.core.reductions import CheckOp, ContractOp, ReductionOp
from presk.dialects.core.structure import FoldOp, FunctionOp, only_function, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.core.views import ConcatOp
from presk.dialects.core.windows import PadOp, WindowOp
from presk.dialects.realize import GroupOp, NestOp, QuantizeOp, RoundOp, storage_of
from presk.dialects.syntax import TextAttr, origin_of
from presk.interp.floats import BINARY64, apply
from presk.io.realizations import read_realization
from presk.passes.engine.attention import Attention, Past
from presk.passes.engine.chip import engine_chip, refusal
from presk.passes.engine.constants import Constants, by_position, shape_of
from presk.passes.engine.decoder import SIGNATURE
from presk.passes.engine.elements import Elements, Ids
from presk.passes.engine.products import Products
from presk.passes.engine.recipes import RECIPES, Term
from presk.passes.engine.rows import Rows
from presk.support import step
from presk.support.diagnostics import PreskError, UsageError

MAX_CONTEXT = 1 << 20
QUANTIZERS = ("int8", "int4")

_MOVES = (*VIEWS, ConcatOp, PadOp, WindowOp)
_ONE_ROW = (step.ROWS, step.PICKED, step.SEQUENCES, step.CAPACITY, step.PAST)
_MOST_OPS = 1 << 17
_MOST_ELEMENTS = 1 << 24
"""Of one token's value. No store holds more."""

_TOKEN, _THIS_ROW, _STATE, _UNUSED = "the token", "this row", "a state", "this argument"

Value = SSAValue | Ids | Past | str
"""A constant, elements of the row, what runs along earlier positions, or one of the marks above."""


class _Lowering:
    def __init__(self, function: FunctionOp, shim: EngineShim, quantize: str | None) -> None:
        dims, self.context = _dimensions(function)
        self._dims = dims | dict.fromkeys(_ONE_ROW, 1)
        self.block, self.constants = Block(), Constants(dims, self.context)
        self._elements = Elements(self.constants)
        self.rows = Rows(self._elements, self.block)
        arguments = function.arguments
        storage = {arguments[value].name: how for value, how in storage_of(function).items()}
        self._products = Products(self.rows, storage, 8 * shim.activations.words, quantize)
        self._attention = Attention(self.rows, self._dims, narrow=quantize is not None)
        self._values: dict[SSAValue, Value] = {}
        self._embed: engine.EmbedOp | None = None
        given = [self._argument(value, a.name, a.role) for value, a in arguments.items()]
        logits = self._run(function.block, given)[0]
        self.rows.origin = origin_of(function)
        if not isinstance(logits, np.ndarray) or self._embed is None:
            raise self._refused("its result must be logits that depend on the token")
        self.logits = self.rows.row(logits.reshape(-1))

    def _argument(self, value: SSAValue, name: str, role: str) -> Value:
        tensor = tensor_of(value)
        if name in (step.SLOTS, step.PICKS) or role == "state":
            return _STATE if role == "state" else _THIS_ROW
        if name == step.POSITIONS:
            return self.constants.positions
        if tensor.kind == "real" and not by_position(value):
            return self.constants.parameter(name, tensor)
        return _TOKEN if tensor.kind == "idx" and self._size(value) == 1 else _UNUSED

    def _size(self, value: SSAValue) -> int:
        return int(np.prod([int(n.evaluate(self._dims)) for n in tensor_of(value).lengths]))

    def _refused(self, why: str) -> PreskError:
        return refusal(why, self.rows.origin)

    def _run(self, block: Block, arguments: Sequence[Value] = ()) -> list[Value]:
        values = self._values
        values.update(zip(block.args, arguments))
        for op in list(block.ops)[:-1]:
            self.rows.origin = origin_of(op) or self.rows.origin
            values.update(zip(op.results, self._op(op, [values[each] for each in op.operands])))
        return [values[value] for value in yielded(block)]

    def _op(self, op: Operation, operands: list[Value]) -> list[Value]:
        if isinstance(op, GroupOp | NestOp):
            return self._run(op.block)
        if isinstance(op, FoldOp):
            return self._fold(op, operands)
        assert isinstance(op, TensorOp)
        return [self._tensor(op, operands)]

    def _fold(self, fold: FoldOp, operands: list[Value]) -> list[Value]:
        carried, stacks = operands[: len(fold.initial)], operands[len(fold.initial) :]
        if (count := fold.length.substitute(self._dims).constant) is None or count > 1 << 16:
            raise self._refused("its loop has too many turns")
        made: list[list[Value]] = []
        for number in range(count)[:: 1 if fold.reverse is None else -1]:
            results = self._run(fold.block, [*carried, *(self._layer(s, number) for s in stacks)])
            if self.rows.count > _MOST_OPS:
                raise refusal(f"its layers make over {_MOST_OPS} jobs and entries", origin_of(fold))
            carried = results[: len(carried)]
            made.insert(len(made) if fold.reverse is None else 0, results[len(carried) :])
        self.rows.origin = origin_of(fold)
        return [*carried, *map(self._stacked, zip(*made))]

    def _layer(self, stack: Value, number: int) -> Value:
        if isinstance(stack, SSAValue):
            return self.constants.slice(stack, 0, number)
        return stack[number, ...] if isinstance(stack, np.ndarray) else _STATE

    def _stacked(self, layers: Sequence[Value]) -> Value:
        if any(isinstance(layer, Past | str) for layer in layers):
            return _STATE
        return np.stack([self._ids(layer) for layer in layers])

    def _ids(self, value: Value) -> Ids:
        if isinstance(value, np.ndarray):
            return value
        if isinstance(value, SSAValue) and tensor_of(value).kind == "real":
            if np.prod(shape_of(value)) > _MOST_ELEMENTS:
                raise self._refused("it takes more values for one token than a store can hold")
            return self._elements.constant(value)
        raise self._refused("indices and masks can depend only on the position, and not choose")

    def _static(self, value: Value, what: str) -> np.ndarray:
        if not isinstance(value, SSAValue) or not self.constants.is_static(value):
            raise self._refused(f"its {what} must be the same for every token")
        return self.constants.evaluate(value)

    def _tensor(self, op: TensorOp, operands: list[Value]) -> Value:
        known = [each for each in operands if isinstance(each, SSAValue)]
        if len(known) == len(operands):
            return self._constant(op, known)
        if any(isinstance(each, str) for each in operands):
            return self._of_marks(op, operands)
        if any(isinstance(each, Past) for each in operands):
            return self._attention.lower(op, [x for x in operands if not isinstance(x, str)])
        if self._is_along_time(op):
            raise self._refused("it spreads a value over earlier positions")
        if self._size(op.result) > _MOST_ELEMENTS or not self._size(op.result):
            raise self._refused(f"it makes {self._size(op.result)} values for one token")
        return np.asarray(self._of_row(op, operands))

    def _is_along_time(self, op: TensorOp) -> bool:
        return any(step.PAST in length.variables for length in op.extents.values())

    def _constant(self, op: TensorOp, operands: list[SSAValue]) -> SSAValue:
        value = self.constants.copy(op, operands)
        if isinstance(op, CheckOp) and not self.constants.reads_weights(value):
            self.constants.evaluate(value, (0, self.context - 1))
        return value

    def _of_marks(self, op: TensorOp, operands: list[Value]) -> Value:
        """The step's own arguments: with one row, its slot and its pick choose nothing."""
        marks, first = [each if isinstance(each, str) else None for each in operands], operands[0]
        shape = [int(length.evaluate(self._dims)) for length in op.tensor.lengths]
        if isinstance(op, RememberOp) and marks[1] is None and not isinstance(operands[1], Past):
            return Past("cached", self._ids(operands[1]).reshape(shape))
        if isinstance(op, VIEWS) and first == _TOKEN and self._size(op.result) == 1:
            return _TOKEN
        if isinstance(op, GatherOp) and marks[1] == _TOKEN and isinstance(first, SSAValue):
            return self._embedded(op, first).reshape(shape)
        if isinstance(op, GatherOp) and marks[1] == _THIS_ROW:
            if isinstance(first, SSAValue):
                labels = op.labels.operands[0].replace(op.labels.consumed, op.labels.operands[1])
                return self.constants.arranged(first, labels, op.labels.result)
            if isinstance(first, str):
                return first
            ids = first.ids if isinstance(first, Past) else first
            moved = apply(op, [ids, np.zeros(1, np.int64)], self._dims)
            return Past(first.stage, moved) if isinstance(first, Past) else moved
        if _TOKEN in marks:
            raise self._refused("a token can only be looked up, in a table of parameters")
        raise self._refused("only keys and values of attention can be kept from step to step")

    def _embedded(self, op: GatherOp, table: SSAValue) -> Ids:
        labels = op.labels
        order = labels.consumed + without(labels.result, labels.operands[1])
        if by_position(table) or sorted(order) != sorted(labels.operands[0]):
            raise self._refused("a token can only be looked up, in a table of parameters")
        table = self.constants.arranged(table, labels.operands[0], order)
        number, size = self.constants.numbered(table), self._size(op.result)
        if self._embed is None:
            self._embed = engine.EmbedOp((), size, origin_of(op), values=number)
            self._embed["tokens"] = shape_of(table)[0]
            Builder(self.block, before=self.block.first_op).insert(self._embed)
        if self._embed["values"] != number:
            raise self._refused("the host looks a token up in one table, and this is a second")
        return self._elements.stored(self._embed.result)

    def _of_row(self, op: TensorOp, operands: list[Value]) -> Ids:
        if isinstance(op, ContractOp) and (product := self._product(op, operands)) is not None:
            return product
        if isinstance(op, GatherOp):
            return apply(
                op, [self._ids(operands[0]), self._static(operands[1], "indices")], self._dims
            )
        if isinstance(op, MapOp) and op.function.data not in (*RECIPES, "where"):
            raise self._refused(f"it has no `{op.function.data}`; it has {', '.join(RECIPES)}")
        arrays = [
            self._static(each, "mask") if tensor_of(value).kind == "mask" else self._ids(each)
            for value, each in zip(op.operands, operands)
        ]
        if isinstance(op, _MOVES):
            return apply(op, arrays, self._dims).astype(np.int64)
        if isinstance(op, RoundOp):
            return self._rounded(op, arrays[0])
        at = Evaluation(op, arrays, self._dims, BINARY64)
        if isinstance(op, QuantizeOp):
            return self._rotated(at.operand(0), op.strides)
        if isinstance(op, MapOp):
            spread = [at.operand(n) for n in range(len(arrays))]
            if op.function.data == "where":
                return np.where(*spread)
            return RECIPES[op.function.data](*map(self._term, spread)).ids
        kind = reduction_kind(op) if isinstance(op, ReductionOp) else None
        if kind not in ("sum", "contract", "max", "greatest") or not isinstance(op, ReductionOp):
            raise self._refused(f"no job computes `{op.name.removeprefix('core.')}`")
        return self._reduced(op, at, kind)

    def _term(self, ids: Ids) -> Term:
        return Term(self._elements, self.rows.origin, ids)

    def _product(self, op: ContractOp, operands: list[Value]) -> Ids | None:
        for side, weights in enumerate(operands[:2]):
            if isinstance(weights, SSAValue) and not by_position(weights) and not operands[2:]:
                at = Evaluation(op, operands, self._dims, BINARY64)
                return self._products.lower(op, at, side, weights)
        return None

    def _rotated(self, ids: Ids, strides: list[int]) -> Ids:
        """A Matvec quantizes its own input, so of a quantizer only the butterflies are left."""
        flat, places = ids.reshape(-1), np.arange(ids.size)
        for stride in strides:
            signed = np.where(places & stride, -flat, flat)
            flat = self._elements.pending("add", self.rows.origin, signed, flat[places ^ stride])
        return flat.reshape(ids.shape)

    def _rounded(self, op: RoundOp, ids: Ids) -> Ids:
        if op.to.data == "f16":
            return self._elements.pending("narrow", self.rows.origin, ids)
        if op.to.data != "f32":
            raise self._refused(f"it rounds to {op.to.data}, and the store holds only f32")
        return ids

    def _reduced(self, op: ReductionOp, at: Evaluation, kind: str) -> Ids:
        if at.count(op.labels.labels) > _MOST_ELEMENTS or not at.count(op.labels.consumed):
            raise self._refused(f"it has {at.count(op.labels.labels)} terms for one token")
        terms, adds = at.rows(0), kind in ("sum", "contract")
        if kind == "contract":
            terms = self._elements.pending("mul", self.rows.origin, terms, at.rows(1))
        if op.support is not None and not (kept := op.kept(at)).all():
            if not kept.any(-1).all() and not adds:
                raise self._refused("it takes the largest of nothing")
            first_kept = np.take_along_axis(terms, kept.argmax(-1)[..., None], -1)
            terms = np.where(kept, terms, 0 if adds else first_kept)
        totals = self.rows.reduced("sum" if adds else "max", terms.reshape(-1, terms.shape[-1]))
        return totals.reshape(terms.shape[:-1])


def _dimensions(function: FunctionOp) -> tuple[dict[str, int], int]:
    """Each of the program's own takes its bound. The context is the longest past."""
    bounds = dict(function.interface.data.dims)
    own = {name: bound and bound.constant for name, bound in bounds.items() if name not in _ONE_ROW}
    dims = {name: bound for name, bound in own.items() if bound is not None}
    past = bounds.get(step.PAST)
    if past is None or len(dims) < len(own):
        raise UsageError(
            f"`{function.entry.data}` is no bounded step: use presk-lower{{to=engine}}"
        )
    if (context := int(past.evaluate(dims))) > MAX_CONTEXT:
        raise UsageError(f"a context has at most {MAX_CONTEXT} positions, not {context}")
    return dims, context


@dataclass(frozen=True)
class RealizeToEnginePass(ModulePass):
    """A realized cached step to an `engine.program`, and the function of its constants.

    Layers are unrolled, sums take the engine's order, and scalar functions its recipes, so bits
    change. `quantize` rounds the matrices that `realize` leaves as floats to `int8` or `int4`, and
    the cache to `f16`. A `greedy` program gives the arg-max in place of the logits.
    """

    name = "realize-to-engine"
    chip: str = "engine"
    realize: str = "f32"
    quantize: str | None = None
    sequences: int | None = None
    """By default, one for each context."""
    greedy: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function, shim = only_function(op), engine_chip(self.chip)
        contexts = shim.build.contexts
        sequences = contexts if self.sequences is None else self.sequences
        if sequences < 1 or sequences % contexts:
            raise UsageError(f"the build's {contexts} contexts cannot share {sequences} sequences")
        if self.quantize not in (None, *QUANTIZERS):
            raise UsageError(f"matrices can be rounded to int8 or int4, not to `{self.quantize}`")
        lowering = _Lowering(function, shim, self.quantize)
        rows, result, vocab = lowering.rows, lowering.logits, engine.size_of(lowering.logits)
        if self.greedy:
            result = rows.emit(engine.ReduceOp, [result], 2, kind="greedy")
        rows.add(engine.OutputOp([result], kind="greedy" if self.greedy else "logits", vocab=vocab))
        signature = function.attributes.get(SIGNATURE)
        realize = read_realization(self.realize)
        if realize.startswith("{"):
            realize = json.dumps(json.loads(realize), ensure_ascii=False)
        program = engine.ProgramOp(
            build=engine.ProgramOp.spell(shim.build),
            knobs=shim.knobs,
            sequences=sequences,
            ctx=lowering.context,
            realize=None if realize == "f32" else realize,
            signature=signature.data if isinstance(signature, TextAttr) else None,
        )
        program.body.erase_block(0)
        program.body.add_block(lowering.block)
        op.body.block.erase_op(function)
        op.body.block.add_ops([lowering.constants.function(), program])
