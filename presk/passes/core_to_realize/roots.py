"""Which ops are stored, and which nests compute each of the others."""

from __future__ import annotations

from collections import Counter

from xdsl.ir import Block, Operation, OpResult, SSAValue

from presk.analysis.formats import (
    Formats,
    behind_views,
)
from presk.analysis.forms import pointwise_form
from presk.dialects.core.base import TensorOp
from presk.dialects.core.draws import DropoutMaskOp
from presk.dialects.core.elementwise import MapOp
from presk.dialects.core.index_form import Call
from presk.dialects.core.indexing import GatherOp
from presk.dialects.core.structure import (
    FunctionOp,
    YieldOp,
)
from presk.dialects.core.types import tensor_of
from presk.dialects.core.windows import WindowOp
from presk.dialects.realize import (
    QuantizeOp,
    RoundOp,
)
from presk.numerics.formats import Format
from presk.support.dims import ONE

_MAX_NEST = 64
"""Ops that one nest absorbs."""
_MAX_FREE = 16
"""Ops that are computed again by each reader."""


class Nests:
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
