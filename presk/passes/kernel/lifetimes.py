"""Finds the launches between which each temporary holds something."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from presk.dialects.kernel.instructions import OffsetOp
from presk.dialects.kernel.program import BufferAttr, BufferOp, ForOp, HostOp, LaunchOp, only_host
from presk.numerics.buffers import Buffer


class _Uses:
    def __init__(self) -> None:
        self.launches: defaultdict[SSAValue, list[int]] = defaultdict(list)
        self.targets: defaultdict[SSAValue, set[SSAValue]] = defaultdict(set)
        """The buffers that a pointer may point into."""
        self._count = 0

    def visit(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, BufferOp):
                self.targets[op.result] = {op.result}
            elif isinstance(op, OffsetOp):
                self.targets[op.results[0]] = self.targets[op.operands[0]]
            elif isinstance(op, LaunchOp):
                for buffer in set[SSAValue]().union(*(self.targets[v] for v in op.operands)):
                    self.launches[buffer].append(self._count)
                self._count += 1
            elif isinstance(op, ForOp):
                self._loop(op)

    def _loop(self, loop: ForOp) -> None:
        carried = set[SSAValue]().union(*(self.targets[value] for value in loop.operands))
        for value in (*loop.block.args[1:], *loop.results):
            self.targets[value] = carried
        layered = (op.operands[0] for op in loop.walk() if isinstance(op, OffsetOp))
        lasting = carried.union(*(self.targets[value] for value in layered))
        first = self._count
        self.visit(loop.block)
        # What was made before the loop, is carried, or has a part for each turn outlasts a turn.
        for buffer, launches in self.launches.items():
            if launches[-1] >= first and (launches[0] < first or buffer in lasting):
                launches[:] = min(launches[0], first), self._count - 1


def buffers_behind(host: HostOp) -> defaultdict[SSAValue, set[SSAValue]]:
    """For each pointer of the host, the buffers that it may point into."""
    uses = _Uses()
    uses.visit(host.block)
    return uses.targets


def launches_using(host: HostOp) -> list[list[int]]:
    """For each buffer, in order, launches that use it: at least the first and the last."""
    uses = _Uses()
    uses.visit(host.block)
    return [uses.launches.get(declaration.result, []) for declaration in host.buffers]


def live_buffers(host: HostOp) -> list[Buffer]:
    """The buffers, where a result also has a lifetime: from its first write to the end."""
    last, buffers = max(len(host.launches) - 1, 0), [op.buffer.data for op in host.buffers]
    return [
        replace(buffer, lifetime=(used[0], last)) if buffer.role == "result" and used else buffer
        for buffer, used in zip(buffers, launches_using(host))
    ]


@dataclass(frozen=True)
class LifetimesPass(ModulePass):
    """Kernel to Kernel: finds the launches between which each temporary is needed.

    The runtime gives the same memory to buffers whose lifetimes are apart.
    """

    name = "kernel-lifetimes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        host = only_host(op)
        for declaration, used in zip(host.buffers, launches_using(host)):
            if (buffer := declaration.buffer.data).role not in ("temporary", "scratch"):
                continue
            if used:
                declaration.buffer = BufferAttr(replace(buffer, lifetime=(used[0], used[-1])))
            elif declaration.result.first_use is None:
                host.block.erase_op(declaration)
