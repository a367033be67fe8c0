"""Decides which tensors are stored, and in what format. Each becomes a nest in its own group."""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass

from presk.analysis.causality import not_causal
from presk.analysis.formats import (
    SUMS,
    Formats,
    drop_exact_rounds,
    is_real,
    reduction_kind,
)
from presk.analysis.forms import compose, is_structural
from presk.analysis.overwriting import can_overwrite, starts_afresh
from presk.dialects.core.base import Subscripts, TensorOp
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.index_form import Call, walk
from presk.dialects.core.indexing import RememberOp
from presk.dialects.core.structure import (
    FoldOp,
    FunctionOp,
    YieldOp,
    functions,
    yielded,
)
from presk.dialects.core.types import tensor_of
from presk.dialects.core.views import BroadcastOp
from presk.dialects.realize import (
    GroupOp,
    NestOp,
    Schedule,
    Storage,
    argument_behind,
    set_storage,
    updated,
)
from presk.dialects.syntax import origin_of, site_of, span_of
from presk.io.realizations import read_realization
from presk.numerics.buffers import MAX_LENGTH
from presk.numerics.formats import NAMED, carrier, container
from presk.numerics.pipeline import CHAIN, SEQUENTIAL, STANDARD, Order, Pipeline
from presk.numerics.realization import Realization, parse_realization
from presk.passes.core.running_sums import join_running_sums
from presk.passes.core_to_realize.arguments import store_arguments
from presk.passes.core_to_realize.integer_factors import quantize_factors
from presk.passes.core_to_realize.roots import Nests
from presk.support.diagnostics import UsageError, error
from presk.support.step import PAST

_MANY_TURNS = 8
"""Of a fold that repays a copy of its first value."""


def _copy(build: Builder, value: SSAValue) -> SSAValue:
    labels = labels_of(tensor_of(value))
    return build.op(BroadcastOp, [value], Subscripts((labels,), labels))


def _copy_results(block: Block, origin_op: Operation) -> None:
    """Gives each result of a block a tensor op of its own, which can write where it belongs."""
    end, seen = block.last_op, set()
    assert end is not None
    carried = len(origin_op.initial) if isinstance(origin_op, FoldOp) else 0
    for n, value in enumerate(yielded(block)):
        op = value.owner
        own = isinstance(op, Operation) and op.parent is block and value not in seen
        if isinstance(op, FoldOp) and isinstance(value, OpResult):
            own = own and value.index >= len(op.initial) and n >= carried
        if not own and updated(value) is None:
            build = Builder(block, origin_of(op if isinstance(op, Operation) else origin_op), end)
            end.operands[n] = _copy(build, value)
        seen.add(value)


def _order(op: TensorOp, order: Order) -> Order:
    """What the realization's order means for this sum."""
    summed = op.labels.consumed
    if reduction_kind(op) in ("scatter", "running"):
        return STANDARD
    if order == STANDARD:
        # Flattened, a term's lane and chain would follow from the length of the sequence.
        if any(PAST in length.variables for length in list(op.domain(summed).values())[1:]):
            why = "sums time inside another axis, in an order that depends on the whole length"
            raise not_causal(op, f"{why} (put time first, or sum the axes one at a time)")
        return STANDARD
    if reduction_kind(op) == "sum" or (order.kind == "interleaved" and len(summed) != 1):
        return SEQUENTIAL
    if order.kind == "chunked" and len(summed) > 1:
        message = f"the order `chunked` sums one axis, and `{site_of(op)}` sums {len(summed)}"
        raise error("E7001", message, span_of(op))
    if order.kind == "interleaved" and order.size > 1 and PAST in op.extents[summed].variables:
        raise not_causal(op, "adds in an interleaved order, which depends on the whole length")
    if order.size > 1 and (order.kind == "interleaved" or CHAIN % order.size) and _sums_a_ring(op):
        raise not_causal(op, f"adds in the order `{order}`, which a ring of positions cannot keep")
    return order


def _sums_a_ring(op: TensorOp) -> bool:
    (piece,) = compose(op, lambda producer: is_structural(producer.result))
    nodes = walk(*piece.expressions())
    return any(isinstance(node, Call) and node.function == "quotient" for node in nodes)


def _pipeline(root: TensorOp, nests: Nests, formats: Formats, realization: Realization) -> Pipeline:
    storage = formats.of[root.result]
    arith = nests.arith.get(root) or NAMED[carrier(storage)]
    if root.tensor.kind != "real":
        return Pipeline.of(arith)
    if (kind := reduction_kind(root)) not in SUMS:
        return replace(Pipeline.of(arith), storage=storage)
    stated = formats.pipelines[root]
    product = stated.product or (arith if kind == "contract" and not realization.fma else None)
    return replace(stated, storage=storage, product=product, order=_order(root, realization.order))


def _widen_carries(function: FunctionOp, formats: Formats) -> None:
    """All values of a carry lie in memory as its first does, so that one must be wide enough."""
    arguments = function.arguments
    for fold in [op for op in function.walk() if isinstance(op, FoldOp)]:
        for n, (initial, carry) in enumerate(zip(fold.initial, fold.carries)):
            if updated(fold.results[n]) is not None:
                continue
            behind, wanted = argument_behind(initial), formats.of[carry]
            is_packed = behind is not None and arguments[behind[0]].role == "parameter"
            if is_packed or container(formats.of[initial]) != container(wanted):
                copy = _copy(Builder.replacing(fold), initial)
                fold.operands[n], formats.of[copy] = copy, wanted


def _copy_overwritten_carries(function: FunctionOp, nests: Nests, formats: Formats) -> bool:
    """A fold can change its carried value in place only if that starts in memory of its own."""
    count = len(formats.of)
    for fold in [op for op in function.walk() if isinstance(op, FoldOp)]:
        if (fold.length.constant or _MANY_TURNS) < _MANY_TURNS:
            continue
        for n, (initial, carry) in enumerate(zip(fold.initial, fold.carries)):
            if updated(fold.results[n]) is not None or starts_afresh(initial, fold):
                continue
            last = nests.last_reader(carry, fold.block)
            if last is None or last.tensor.lengths != tensor_of(carry).lengths:
                continue
            if can_overwrite(compose(last, nests.is_inlined), carry):
                copy = _copy(Builder.replacing(fold), initial)
                fold.operands[n], formats.of[copy] = copy, formats.of[initial]
    return len(formats.of) > count


def _require_short_indices(op: Operation) -> None:
    """A run checks only what is stored. Half the range is left to the lengths that it brings."""
    for tensor in map(tensor_of, op.results):
        for length in (*tensor.lengths, tensor.bound):
            limit = MAX_LENGTH // 2 if length.terms else MAX_LENGTH
            if length.offset > limit:
                shown = length if length.terms else f"{length.offset:,}"
                message = f"the length {shown} is over the limit of {limit:,}"
                raise error("E7001", message, span_of(op))


def _realize(
    function: FunctionOp, realization: Realization, weights: dict[str, str], stores_gathers: bool
) -> None:
    for op in function.body.walk():
        if not isinstance(op, TensorOp | FoldOp | YieldOp):
            raise UsageError(f"{op.name} cannot be realized: core-differentiate comes first, once")
        _require_short_indices(op)
    if realization.is_uniform:
        join_running_sums(function.block)
    storage, given, exact = store_arguments(function, realization, weights)
    arith = realization.arith_of("", realization.default)
    drop_exact_rounds(function.block, exact, arith)
    quantize_factors(function, storage)
    for op in list(function.walk()):
        if isinstance(op, FunctionOp | FoldOp):
            _copy_results(op.block, op)
    formats = Formats(function.block, given, arith)
    _widen_carries(function, formats)
    for op in function.walk():
        behind = argument_behind(op.operands[0]) if isinstance(op, RememberOp) else None
        if behind is not None and is_real(behind[0]):
            storage[behind[0]] = Storage(container(formats.of[op.results[0]]))
    set_storage(function, list(storage.values()))
    nests = Nests(function, formats, stores_gathers)
    if _copy_overwritten_carries(function, nests, formats):
        nests = Nests(function, formats, stores_gathers)
    made = {
        op: NestOp(_pipeline(op, nests, formats, realization), Schedule(), nests.body(op))
        for op in nests.ops
        if op in nests.roots
    }
    for root, nest in made.items():
        group = GroupOp("nest", (), Block([nest, YieldOp(nest.result)]))
        Builder.replacing(root).insert(group).results[0].name_hint = root.result.name_hint
        root.result.replace_all_uses_with(group.results[0])
    for op in reversed(nests.ops):
        op.detach()
        op.erase()


@dataclass(frozen=True)
class CoreToRealizePass(ModulePass):
    """Decomposed Core, with the rounding points of `realize` placed by `core-round`, to Realize.

    `weights` lists the arguments that are packed once, each perhaps with a narrower float that
    holds it exactly: `θ.w:bf16,θ.b`. With `store_gathers`, a look-up by data is a nest of its own.
    """

    name = "core-to-realize"
    realize: str = "f32"
    weights: str = ""
    store_gathers: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        realization = parse_realization(read_realization(self.realize))
        pairs = [item.strip().partition(":") for item in self.weights.split(",") if item]
        for function in functions(op):
            is_rounded = function.attributes.pop("pipeline", None) is not None
            if is_rounded == realization.is_uniform:
                raise UsageError("core-round comes before core-to-realize, with the same realize=")
            try:
                weights = {name: stored for name, _, stored in pairs}
                _realize(function, realization, weights, self.store_gathers)
            except NotImplementedError as missing:
                raise UsageError(f"{missing}: run core-decompose first") from None
