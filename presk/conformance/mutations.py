"""Faults that are put into Kernel programs on purpose, to show that the checks see them.

Each mutation makes one faulty copy of a program for each place at which it can strike.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from presk.dialects.kernel.instructions import INDEX, ArithOp, ConstantOp
from presk.dialects.kernel.program import BufferAttr, BufferOp, ForOp, HostOp, LaunchOp
from presk.dialects.kernel.types import type_of


@dataclass(frozen=True)
class Mutation:
    case: str
    """The case of the kit that it is tried on."""
    strikes: Callable[[Operation], bool]
    change: Callable[[Any], None]

    def mutants(self, module: ModuleOp) -> Iterator[ModuleOp]:
        for n, op in enumerate(module.walk()):
            if self.strikes(op):
                self.change(list((mutant := module.clone()).walk())[n])
                mutant.verify()
                yield mutant


def _before(place: Operation, new: Operation) -> SSAValue:
    assert place.parent is not None
    place.parent.insert_op_before(new, place)
    return new.results[0]


def _drop(launch: LaunchOp) -> None:
    """With no tasks, so that the other launches keep their numbers."""
    launch.operands[0] = _before(launch, ConstantOp.make((0,), (), INDEX))


def _is_loop_of_layers(op: Operation) -> bool:
    return isinstance(op, ForOp) and isinstance(op.parent_op(), HostOp)


def _shift_layers(loop: ForOp) -> None:
    """Each turn takes the layer of the turn before, which keeps every address in bounds."""
    counter, first = loop.block.args[0], loop.block.first_op
    assert first is not None
    uses = list(counter.uses)
    zero, one = (_before(first, ConstantOp.make((n,), (), INDEX)) for n in (0, 1))
    earlier = _before(first, ArithOp.make(("sub",), [counter, one], INDEX))
    shifted = _before(first, ArithOp.make(("max",), [earlier, zero], INDEX))
    for use in uses:
        use.operation.operands[use.index] = shifted


def _outlasts_a_launch(op: Operation) -> bool:
    """Of the two buffers that a loop swaps, only one holds its result: those are left alone."""
    if not isinstance(op, BufferOp) or any(isinstance(u.operation, ForOp) for u in op.result.uses):
        return False
    return len(set(op.buffer.data.lifetime)) > 1


def _free_early(op: BufferOp) -> None:
    first, last = op.buffer.data.lifetime
    op.buffer = BufferAttr(replace(op.buffer.data, lifetime=(first, last - 1)))


def _does(op: object, name: str) -> bool:
    return isinstance(op, ArithOp) and op.immediates.data == (name,)


def _picks_nibbles(op: Operation) -> bool:
    """A shift that moves a code to the top of a word, from where the next brings it down."""
    return _does(op, "shl") and any(_does(use.operation, "sar") for use in op.results[0].uses)


def _swap_nibbles(kernel: Operation) -> None:
    """Even and odd weights change places, as if each pair were unpacked the wrong way round."""
    for shift in [op for op in kernel.walk() if _picks_nibbles(op)]:
        kind = type_of(count := shift.operands[1])
        four = _before(shift, ConstantOp.make((4,), (), kind))
        shift.operands[1] = _before(shift, ArithOp.make(("xor",), [count, four], kind))


def _is_kernel_of_codes(op: Operation) -> bool:
    return isinstance(op.parent_op(), ModuleOp) and any(map(_picks_nibbles, op.walk()))


MUTATIONS = {
    "dropped_launch": Mutation("stack", lambda op: isinstance(op, LaunchOp), _drop),
    "layer_off_by_one": Mutation("stack", _is_loop_of_layers, _shift_layers),
    "early_free": Mutation("stack", _outlasts_a_launch, _free_early),
    "swapped_nibbles": Mutation("int4_weights", _is_kernel_of_codes, _swap_nibbles),
}
