"""Decides which tensors are stored, and in what format. Each becomes a nest in its own group."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass

from presk.analysis.causality import not_causal
from presk.analysis.formats import (
    SUMS,
    Formats,
    behind_views,
    drop_exact_rounds,
    is_real,
    reduction_kind,
)
from presk.analysis.forms import compose, is_structural, pointwise_form
from presk.analysis.overwriting import can_overwrite, starts_afresh
from presk.dialects.core.base import Subscripts, TensorOp
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.draws import DropoutMaskOp
from presk.dialects.core.elementwise import MapOp
from presk.dialects.core.index_form import Call, walk
from presk.dialects.core.indexing import GatherOp, RememberOp
from presk.dialects.core.structure import (
    FoldOp,
    FunctionOp,
    InterfaceAttr,
    YieldOp,
    functions,
    yielded,
)
from presk.dialects.core.types import tensor_of
from presk.dialects.core.views import BroadcastOp
from presk.dialects.core.windows import WindowOp
from presk.dialects.realize import (
    GroupOp,
    NestOp,
    QuantizeOp,
    RoundOp,
    Schedule,
    Storage,
    argument_behind,
    set_storage,
    stored_format,
    updated,
)
from presk.dialects.syntax import origin_of, site_of, span_of
from presk.io.realizations import read_realization
from presk.numerics.buffers import MAX_LENGTH
from presk.numerics.formats import NAMED, Format, carrier, container, holds
from presk.numerics.pipeline import CHAIN, SEQUENTIAL, STANDARD, Order, Pipeline
from presk.numerics.realization import GroupedQuantizer, Quantizer, Realization, parse_realization
from presk.numerics.storage import FLOATS
from presk.passes.core.round import given_format
from presk.passes.core.running_sums import join_running_sums
from presk.passes.integer_factors import quantize_factors
from presk.support.diagnostics import UsageError, error
from presk.support.dims import ONE
from presk.support.step import PAST

_MAX_NEST = 64
"""Ops that one nest absorbs."""
_MAX_FREE = 16
"""Ops that are computed again by each reader."""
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


class _Nests:
    """Finds the *roots*, whose results are stored. Any other op is computed where it is read."""

    def __init__(self, function: FunctionOp, formats: Formats, stores_gathers: bool) -> None:
        self._arguments, self._pipelines = function.arguments, formats.pipelines
        self.arith: dict[Operation, Format] = {}
        """What each nest computes in, once an op in it does compute."""
        self.ops = [op for op in function.body.walk() if isinstance(op, TensorOp)]
        self.roots: set[Operation] = set()
        self._kept = {op for op in self.ops if stores_gathers and _looks_up_data(op)}
        self._free: dict[Operation, int] = {}
        self._constants: set[SSAValue] = set()
        self._homes: dict[Operation, set[TensorOp]] = {}
        self._repeated: set[Operation] = set()
        self._sizes: Counter[Operation] = Counter()
        for op in self.ops:
            self._find_free(op)
        for op in reversed(self.ops):
            self._place(op)

    def _find_free(self, op: TensorOp) -> None:
        """Views, positions, their comparisons and constant scalars cost a reader nothing."""
        if (piece := pointwise_form(op)) is None or isinstance(op, QuantizeOp) or op in self._kept:
            return
        constant = not op.tensor.rank and self._constants.issuperset(op.operands)
        kinds = {tensor_of(value).kind for value in op.operands}
        computes = isinstance(piece.value, Call) and kinds & {"real", "key"}
        if isinstance(op, RoundOp) and self._is_packed(op.operands[0]):
            computes = False  # a parameter is never copied
        size = 1 + sum(self._free.get(v.op, 0) for v in op.operands if isinstance(v, OpResult))
        if (constant or not computes) and size <= _MAX_FREE:
            self._free[op] = size
            if constant:
                self._constants.add(op.result)

    def _is_packed(self, value: SSAValue) -> bool:
        while isinstance((value := behind_views(value)).owner, RoundOp):
            value = value.owner.operands[0]
        return value in self._arguments and self._arguments[value].role == "parameter"

    def _place(self, op: TensorOp) -> None:
        homes: set[TensorOp] = set()
        stored = op in self._kept
        for use in op.result.uses:
            reader = use.operation
            if not isinstance(reader, TensorOp):
                stored = True
                continue
            homes |= self._homes[reader]
            if reader in self._repeated or _repeats(reader, use.index):
                self._repeated.add(op)
        arith = self._pipelines[op].arith if op in self._pipelines else None
        if arith is not None and any(self.arith.get(home, arith) != arith for home in homes):
            self._free.pop(op, None)
            stored = True
        if op not in self._free and (stored or not self._absorbed(op, homes)):
            stored, homes = True, set()
            self._repeated.discard(op)
        if stored:
            self.roots.add(op)
            homes.add(op)
        if arith is not None:
            self.arith.update(dict.fromkeys(homes, arith))
        self._homes[op] = homes
        self._sizes.update(homes)

    def _absorbed(self, op: TensorOp, homes: set[TensorOp]) -> bool:
        # A mask is drawn fastest alone. A square costs a reader no more than reading it would.
        if op in self._repeated or op.tensor.kind == "key" or isinstance(op, DropoutMaskOp):
            return False
        is_square = isinstance(op, MapOp) and op.function.data == "mul" and len({*op.operands}) == 1
        if not 1 <= len(homes) <= 1 + is_square:
            return False
        fits = all(self._sizes[home] < _MAX_NEST and home.parent is op.parent for home in homes)
        return fits and pointwise_form(op) is not None

    def is_inlined(self, op: Operation) -> bool:
        return op in self._free or op not in self.roots

    def last_reader(self, value: SSAValue, block: Block) -> TensorOp | None:
        homes = {home for use in value.uses for home in self._homes.get(use.operation, ())}
        ops = (op for op in reversed(block.ops) if isinstance(op, TensorOp))
        return next((op for op in ops if op in homes), None)

    def body(self, root: TensorOp) -> Block:
        block, copies = Block(), dict[SSAValue, SSAValue]()

        def copy(op: TensorOp) -> SSAValue:
            made = op.rebuilt([read(value) for value in op.operands])
            made.attributes.pop("pipeline", None)
            made.result.name_hint = op.result.name_hint
            block.add_op(made)
            return made.result

        def read(value: SSAValue) -> SSAValue:
            op = value.owner
            if value not in copies and isinstance(op, TensorOp):
                copies[value] = copy(op) if self.is_inlined(op) else value
            return copies.get(value, value)

        block.add_op(YieldOp(copy(root)))
        return block


def _looks_up_data(op: TensorOp) -> bool:
    def is_position(value: SSAValue) -> bool:
        maker = value.owner
        if not isinstance(maker, TensorOp) or maker.tensor.kind != "idx":
            return False
        return all(map(is_position, maker.operands))

    return isinstance(op, GatherOp) and not is_position(op.operands[1])


def _repeats(reader: TensorOp, operand: int) -> bool:
    """Whether computing an operand where it is read would compute some element many times."""
    labels, extents = reader.labels, reader.extents
    reduction = reader.index_form()[0].reduction
    if reduction is not None and reduction.kind in ("contract", "draw"):
        return True
    own = [x for x in labels.operands[operand] if extents[x] != ONE]
    if reduction is None and labels.consumed:  # it moves elements; a gather may take one twice
        looks_up = any(tensor_of(value).kind == "idx" for value in reader.operands[1:])
        return looks_up or isinstance(reader, WindowOp)
    loops = [x for x in labels.result + labels.consumed if extents[x] != ONE]
    # What the inner loops do not change is computed outside them.
    return set(own) != set(loops[: len(own)])


def _order(op: TensorOp, order: Order) -> Order:
    """What the realization's order means for this sum."""
    summed = op.labels.consumed
    if order == STANDARD or reduction_kind(op) in ("scatter", "running"):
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


def _pipeline(
    root: TensorOp, nests: _Nests, formats: Formats, realization: Realization
) -> Pipeline:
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
                labels = labels_of(tensor_of(initial))
                copy = Builder.replacing(fold).op(BroadcastOp, [initial], f"{labels}->{labels}")
                fold.operands[n], formats.of[copy] = copy, wanted


def _copy_overwritten_carries(function: FunctionOp, nests: _Nests, formats: Formats) -> bool:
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
    storage, given, exact = _store_arguments(function, realization, weights)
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
    nests = _Nests(function, formats, stores_gathers)
    if _copy_overwritten_carries(function, nests, formats):
        nests = _Nests(function, formats, stores_gathers)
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


def _store_arguments(
    function: FunctionOp, realization: Realization, weights: dict[str, str]
) -> tuple[dict[SSAValue, Storage], dict[SSAValue, Format], dict[SSAValue, Format]]:
    """Each one's storage, its format, and the narrowest format that is known to hold it.

    Only what `weights` or the realization names stays a parameter, and is packed.
    """
    entry, old = function.entry.data, function.arguments
    if unknown := weights.keys() - {argument.name for argument in old.values()}:
        raise UsageError(f"`{entry}` has no argument `{min(unknown)}`")
    plain = (a.name for v, a in old.items() if is_real(v) and a.role in ("parameter", "input"))
    realization.require_parameters(entry, plain)
    storage, given, exact, arguments = {}, {}, {}, []
    for value, argument in old.items():
        tensor, name, role = tensor_of(value), argument.name, "parameter"
        at_rest, format = realization.at_rest(name), given_format(realization, argument)
        if name in weights and (tensor.kind != "real" or argument.role == "state"):
            raise UsageError(f"`{name}` holds no weights")
        if isinstance(at_rest, GroupedQuantizer):
            grouping = at_rest.grouping(name, [axis.name for axis in tensor.axes])
            storage[value] = Storage("i8", values=str(grouping))
        elif isinstance(at_rest, Quantizer):
            over = at_rest.axis(name, [axis.name for axis in tensor.axes])
            storage[value] = Storage("i8", values=str(at_rest), over=over)
        elif at_rest or name in weights or realization.is_folded(name):
            format = at_rest or realization.default
            storage[value] = _packed(name, format, weights.get(name) or container(format))
        else:
            role = "state" if argument.role == "state" else "input"
            storage[value] = Storage(stored_format(tensor.kind, str(format)))
        narrow = NAMED.get(storage[value].format, format)
        given[value], exact[value] = format, narrow if holds(format, narrow) else format
        arguments.append(replace(argument, role=role))
    function.interface = InterfaceAttr(replace(function.interface.data, arguments=tuple(arguments)))
    return storage, given, exact


def _packed(name: str, format: Format, stored: str) -> Storage:
    narrow = NAMED[stored] if stored in FLOATS else None
    if narrow is None or not (holds(format, narrow) or stored == container(format)):
        raise UsageError(f"`{name}` cannot be stored as {stored} under {format}")
    return Storage(stored, values="" if holds(format, narrow) else str(format))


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
