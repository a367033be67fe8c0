"""Realize to Kernel: a kernel for each group, and a host function that launches them.

`host` knows where each tensor is stored, and `group` cuts a group into tasks. A task's share of a
nest goes to `products` if it has a register tile, and else to `nests`. Both write `loops` over
`points`, which compute index forms from `places` in memory. The `emitter` makes the ops.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass

from presk.analysis.overwriting import find_overwritten, first_in_memory
from presk.dialects.core.structure import FoldOp, YieldOp, only_function, yielded
from presk.dialects.kernel.program import HostOp
from presk.dialects.realize import GroupOp, format_of, updated
from presk.dialects.syntax import TextAttr, origin_of
from presk.numerics.cpus import CPUS
from presk.numerics.machine import Number
from presk.passes.realize_to_kernel.emitter import remove_unused
from presk.passes.realize_to_kernel.group import GroupKernel
from presk.passes.realize_to_kernel.host import Host
from presk.passes.realize_to_kernel.integers import Int
from presk.support.diagnostics import UsageError


def _lower_block(host: Host, block: Block, kernels: list[Operation]) -> None:
    for op in block.ops:
        if isinstance(op, GroupOp):
            kernels.append(GroupKernel(host, op).lower())
        elif isinstance(op, FoldOp):
            _lower_fold(host, op, kernels)
        elif not isinstance(op, YieldOp):
            raise UsageError(f"{op.name} stands outside a group: run core-to-realize first")


def _lower_fold(host: Host, fold: FoldOp, kernels: list[Operation]) -> None:
    """A carried value is read from one buffer and written to another; then the two swap.

    State that is carried stays where it is, and so does a value that each turn overwrites.
    """
    emit, count, carried = host.emit, host.emit.dim(fold.length), len(fold.initial)
    for value, carry, result in zip(fold.initial, fold.carries, fold.results):
        host.stored[carry] = host.stored[result] = host.stored[value]
    results, overwritten = yielded(fold.block), find_overwritten(fold.block, host.flow.nests)
    for carry, result in zip(fold.carries, results):
        if host.stored[carry].format != format_of(result):
            overwritten.pop(result, None)
    host.overwritten |= overwritten
    firsts = [first_in_memory(result, overwritten) for result in results]
    stays = [updated(r) or first is c for r, first, c in zip(fold.results, firsts, fold.carries)]
    swapped = [n for n in range(carried) if not stays[n]]
    initial, turning = [host.stored[fold.initial[n]] for n in swapped], len(swapped)
    spares = [
        host.allocate(fold.initial[n], like.format, origin_of(fold))
        for n, like in zip(swapped * 2, initial * 2)
    ]
    stacks = [host.destination(value) for value in fold.results[carried:]]

    def layer(counter: Int, *pointers: Number) -> list[Number]:
        number = counter if fold.reverse is None else count - 1 - counter
        current, following, spare = (pointers[n * turning : (n + 1) * turning] for n in range(3))
        for n, like, reading, writing in zip(swapped, initial, current, following):
            host.stored[fold.carries[n]] = replace(like, pointer=reading.handle)
            host.stored[firsts[n]] = replace(like, pointer=writing.handle)
        for argument, stacked in zip(fold.layers, fold.stacked):
            host.stored[argument] = host.layer(host.stored[stacked], number)
        for value, stack in zip(results[carried:], stacks):
            if updated(value) is None:
                host.stored[value] = host.layer(stack, number)
        _lower_block(host, fold.block, kernels)
        return [*following, *spare, *following]

    final = emit.loop(count, layer, [emit.number(s.pointer) for s in (*initial, *spares)])
    for n, like, pointer in zip(swapped, initial, final):
        host.stored[fold.results[n]] = replace(like, pointer=pointer.handle)


@dataclass(frozen=True)
class RealizeToKernelPass(ModulePass):
    """Realize to Kernel: a kernel for each group, and a host function that launches them.

    It applies the schedules and layouts that Realize states, and decides nothing.
    """

    name = "realize-to-kernel"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        function = only_function(op)
        level = function.attributes.get("cpu")
        if not isinstance(level, TextAttr) or level.data not in CPUS:
            raise UsageError(f"`{function.entry.data}` has no schedule: run realize-layout first")
        host, kernels = Host(function, CPUS[level.data]), []
        host.overwritten = find_overwritten(function.block, host.flow.nests)
        _lower_block(host, function.block, kernels)
        remove_unused(host.block)
        op.body.block.erase_op(function)
        op.body.block.add_ops([*kernels, HostOp.make(function.entry.data, level.data, host.block)])
