"""Decides which tensors are stored, and in what format. Each becomes a nest in its own group."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass

from presk.analysis.forms import pointwise_form
from presk.dialects.core.base import Subscripts, TensorOp
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.index_form import Call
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
from presk.dialects.realize import (
    GroupOp,
    NestOp,
    Schedule,
    Storage,
    argument_behind,
    set_storage,
    stored_format,
    updated,
)
from presk.dialects.syntax import origin_of
from presk.numerics.layouts import STORAGE_BYTES
from presk.numerics.machine import FLOAT_FORMATS
from presk.support.diagnostics import UsageError
from presk.support.dims import ONE

_MAX_NEST = 64
"""Ops that one nest absorbs."""
_MAX_FREE = 16
"""Ops that are computed again by each reader."""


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


def _copy_carried_weights(fold: FoldOp, function: FunctionOp) -> None:
    """A carried value keeps the storage that it starts in, and weights may be narrow or packed."""
    for n, value in enumerate(fold.initial):
        if (behind := argument_behind(value)) and function.arguments[behind[0]].role == "parameter":
            fold.operands[n] = _copy(Builder.replacing(fold), value)


class _Nests:
    """Finds the *roots*, whose results are stored. Any other op is computed where it is read."""

    def __init__(self, function: FunctionOp) -> None:
        self.ops = [op for op in function.body.walk() if isinstance(op, TensorOp)]
        self.roots: set[Operation] = set()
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
        if (piece := pointwise_form(op)) is None:
            return
        constant = not op.tensor.rank and self._constants.issuperset(op.operands)
        kinds = {tensor_of(value).kind for value in op.operands}
        computes = isinstance(piece.value, Call) and kinds & {"real", "key"}
        size = 1 + sum(self._free.get(v.op, 0) for v in op.operands if isinstance(v, OpResult))
        if (constant or not computes) and size <= _MAX_FREE:
            self._free[op] = size
            if constant:
                self._constants.add(op.result)

    def _place(self, op: TensorOp) -> None:
        homes: set[TensorOp] = set()
        stored = False
        for use in op.result.uses:
            reader = use.operation
            if not isinstance(reader, TensorOp):
                stored = True
                continue
            homes |= self._homes[reader]
            if reader in self._repeated or _repeats(reader, use.index):
                self._repeated.add(op)
        if op not in self._free and (stored or not self._absorbed(op, homes)):
            stored, homes = True, set()
            self._repeated.discard(op)
        if stored:
            self.roots.add(op)
            homes.add(op)
        self._homes[op] = homes
        self._sizes.update(homes)

    def _absorbed(self, op: TensorOp, homes: set[TensorOp]) -> bool:
        if len(homes) != 1 or op in self._repeated or op.tensor.kind == "key":
            return False
        (home,) = homes
        fits = self._sizes[home] < _MAX_NEST and home.parent is op.parent
        return fits and pointwise_form(op) is not None

    def body(self, root: TensorOp) -> Block:
        block, copies = Block(), dict[SSAValue, SSAValue]()

        def copy(op: TensorOp) -> SSAValue:
            made = op.rebuilt([read(value) for value in op.operands])
            made.result.name_hint = op.result.name_hint
            block.add_op(made)
            return made.result

        def read(value: SSAValue) -> SSAValue:
            op = value.owner
            if value not in copies and isinstance(op, TensorOp):
                inlined = op in self._free or op not in self.roots
                copies[value] = copy(op) if inlined else value
            return copies.get(value, value)

        block.add_op(YieldOp(copy(root)))
        return block


def _repeats(reader: TensorOp, operand: int) -> bool:
    """Whether computing an operand where it is read would compute some element many times."""
    labels, extents = reader.labels, reader.extents
    reduction = reader.index_form()[0].reduction
    if reduction is not None and reduction.kind in ("contract", "draw"):
        return True
    own = [x for x in labels.operands[operand] if extents[x] != ONE]
    if reduction is None and labels.consumed:  # it moves elements; a gather may take one twice
        return any(tensor_of(value).kind == "idx" for value in reader.operands[1:])
    loops = [x for x in labels.result + labels.consumed if extents[x] != ONE]
    # What the inner loops do not change is computed outside them.
    return set(own) != set(loops[: len(own)])


def _realize(function: FunctionOp, format: str) -> None:
    for op in list(function.walk()):
        if isinstance(op, FoldOp):
            _copy_carried_weights(op, function)
        if isinstance(op, FunctionOp | FoldOp):
            _copy_results(op.block, op)
        elif not isinstance(op, TensorOp | YieldOp):
            raise UsageError(f"{op.name} cannot be realized: core-differentiate comes first, once")
    try:
        nests = _Nests(function)
    except NotImplementedError as missing:
        raise UsageError(f"{missing}: run core-decompose first") from None
    bodies = {op: nests.body(op) for op in nests.ops if op in nests.roots}
    for root, body in bodies.items():
        nest = NestOp(format, Schedule(), body)
        group = GroupOp("nest", (), Block([nest, YieldOp(nest.result)]))
        Builder.replacing(root).insert(group).results[0].name_hint = root.result.name_hint
        root.result.replace_all_uses_with(group.results[0])
    for op in reversed(nests.ops):
        op.detach()
        op.erase()


def _store_arguments(function: FunctionOp, format: str, weights: dict[str, str]) -> None:
    """Only what `weights` names stays a parameter: the rest may change from call to call."""
    storage, arguments = [], []
    for value, argument in function.arguments.items():
        kind, narrow = tensor_of(value).kind, weights.pop(argument.name, None)
        if narrow is not None and (kind != "real" or argument.role == "state"):
            raise UsageError(f"`{argument.name}` holds no weights")
        storage.append(Storage(narrow or stored_format(kind, format)))
        role = "state" if argument.role == "state" else "parameter" if narrow else "input"
        arguments.append(replace(argument, role=role))
    if weights:
        raise UsageError(f"`{function.entry.data}` has no argument `{min(weights)}`")
    function.interface = InterfaceAttr(replace(function.interface.data, arguments=tuple(arguments)))
    set_storage(function, storage)


@dataclass(frozen=True)
class CoreToRealizePass(ModulePass):
    """Decomposed Core to Realize. Every real operation rounds to the format `realize`.

    `weights` lists the arguments that are packed once, each with the float that holds it exactly:
    `θ.w:bf16,θ.b:f32`.
    """

    name = "core-to-realize"
    realize: str = "f32"
    weights: str = ""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.realize not in FLOAT_FORMATS:
            raise UsageError(f"the realization `{self.realize}` is not implemented: use f32 or f64")
        for function in functions(op):
            _store_arguments(function, self.realize, self._weights())
            _realize(function, self.realize)

    def _weights(self) -> dict[str, str]:
        pairs = [item.strip().partition(":") for item in self.weights.split(",") if item]
        weights = {name: stored or self.realize for name, _, stored in pairs}
        widest = STORAGE_BYTES[self.realize]
        for name, stored in weights.items():
            if stored not in ("f64", "f32", "f16", "bf16") or STORAGE_BYTES[stored] > widest:
                raise UsageError(f"`{name}` cannot be stored as {stored} under {self.realize}")
        return weights
