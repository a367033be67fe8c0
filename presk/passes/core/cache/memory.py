"""The state of a step: what each slot keeps of its positions, and how a row finds it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from xdsl.ir import Block, SSAValue

from presk.dialects.core.base import Subscripts, fresh_labels
from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.indexing import BlockRangeOp, GatherOp, RememberOp, ShiftOp, WrapOp
from presk.dialects.core.types import Axis, Tensor, tensor_of
from presk.numerics.pipeline import CHAIN
from presk.support import step
from presk.support.dims import Dim

ROW = Axis("row", Dim.of(step.ROWS))
SLOT = Axis("slot", Dim.of(step.SEQUENCES))


@dataclass
class Scope:
    """A block of the step. `states` holds the newest value of each state that it has declared."""

    block: Block
    declare: Callable[[Tensor], SSAValue]
    states: list[SSAValue] = field(default_factory=list)

    def new_state(self, tensor: Tensor) -> int:
        self.states.append(self.declare(tensor))
        return len(self.states) - 1


def whole_chains(length: int) -> int:
    return -(-length // CHAIN) * CHAIN


def ring_length(reach: int) -> int:
    """A step writes all its rows before any reads, so the first one's past must outlast them."""
    return whole_chains(reach - 1 + step.PIECE)


def wrapped(build: Builder, indices: SSAValue, length: int) -> SSAValue:
    labels, result = labels_of(tensor_of(indices)), tensor_of(indices).axes
    return build.op(WrapOp, [indices], f"{labels}->{labels}", Tensor("idx", result, Dim.of(length)))


class Memory:
    """Keeps every position; or, if no sum spans more than `reach` positions, a ring of them.

    A row then sees only its *recent* positions. They start at a multiple of a chain, so that every
    sum takes its terms in the same lanes and chains as it does over the whole sequence.
    """

    def __init__(self, slots: SSAValue, positions: SSAValue, reach: int | None) -> None:
        self.slots, self.positions, self.reach = slots, positions, reach
        self.has_rings = False
        self.seen = Dim.of(step.PAST if reach is None else whole_chains(reach - 1 + CHAIN))
        """How many positions a row sees."""
        self.bound = self.seen if reach is None else self.seen + Dim.of(step.PAST)
        """Lies above them all."""

    def position(self, build: Builder, offset: int, bound: Dim) -> SSAValue:
        result = Tensor("idx", (ROW,), bound)
        return build.op(ShiftOp, [self.positions], "a->a", result, by=Dim.of(offset))

    def recent(self, build: Builder, name: str | None) -> SSAValue:
        """[row, name]"""
        assert self.reach is not None
        first = self.position(build, 1 - self.reach, Dim.of(step.PAST))
        result = Tensor("idx", (ROW, Axis(name, self.seen)), self.bound)
        return build.op(BlockRangeOp, [first], "a->ab", result, block=Dim.of(CHAIN))

    def length_for(self, back: int) -> Dim:
        """Of a state in which a row can look `back` positions behind its own."""
        if self.reach is None:
            return Dim.of(step.CAPACITY)
        return Dim.of(ring_length(max(self.reach, back + 1)))

    def remember(self, scope: Scope, build: Builder, new: SSAValue, length: Dim) -> SSAValue:
        """Keeps the rows of `new`, and gives each row its slot: [row, position, other axes…]."""
        tensor, places = tensor_of(new), self.positions
        state = scope.new_state(
            tensor.with_axes((SLOT, Axis("position", length), *tensor.axes[1:]))
        )
        if length.constant is not None:
            self.has_rings, places = True, wrapped(build, places, length.constant)
        labels = labels_of(tensor)
        row, fresh = labels[0], fresh_labels(labels)
        kept = next(fresh) + next(fresh) + labels[1:]
        operands = [scope.states[state], new, self.slots, places]
        scope.states[state] = build.op(
            RememberOp, operands, Subscripts((kept, labels, row, row), kept)
        )
        by_slot = Subscripts((kept, row), row + kept[1:])
        return build.op(GatherOp, [scope.states[state], self.slots], by_slot)

    def earlier(self, build: Builder, kept: SSAValue, back: int) -> SSAValue:
        """Of what `remember` gave, the element `back` positions before each row's own."""
        labels, length = labels_of(tensor_of(kept)), tensor_of(kept).lengths[1]
        if length.constant is None:
            places = self.position(build, -back, length)
        else:
            places = wrapped(build, self.position(build, -back, self.bound), length.constant)
        return build.op(GatherOp, [kept, places], f"{labels},{labels[0]}->{labels[0]}{labels[2:]}")

    def recall_recent(self, build: Builder, kept: SSAValue, name: str | None) -> SSAValue:
        """Of what `remember` gave, the elements at each row's recent positions."""
        labels, length = labels_of(tensor_of(kept)), tensor_of(kept).lengths[1]
        assert length.constant is not None
        places, new = wrapped(build, self.recent(build, name), length.constant), labels[0]
        new += next(fresh_labels(labels))
        return build.op(GatherOp, [kept, places], f"{labels},{new}->{new}{labels[2:]}")
