"""Keeps one of each set of equal kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from presk.dialects.kernel.program import FunctionOp, LaunchAttr, only_host


def _outline(block: Block) -> Hashable:
    """Cheap, and enough to tell most kernels apart."""
    return tuple(_outline(op.regions[0].block) if op.regions else op.name for op in block.ops)


def _structure(kernel: FunctionOp) -> Hashable:
    numbers: dict[SSAValue, int] = {}
    parts: list[Hashable] = []
    for op in kernel.walk():
        operands = tuple(numbers[value] for value in op.operands)
        defined = (*op.results, *(a for region in op.regions for a in region.block.args))
        numbers.update({value: len(numbers) + n for n, value in enumerate(defined)})
        held = () if op is kernel else tuple(op.properties.values())
        parts.append((op.name, operands, held, tuple(value.type for value in defined)))
    return tuple(parts)


@dataclass(frozen=True)
class SharePass(ModulePass):
    """Kernel to Kernel: keeps one of each set of equal kernels. Each launch keeps its origins."""

    name = "kernel-share"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        first: dict[Hashable, str] = {}
        kept: dict[str, str] = {}
        outlines = {each: _outline(each.block) for each in op.ops if isinstance(each, FunctionOp)}
        alike = Counter(outlines.values())
        for kernel, outline in outlines.items():
            name = kernel.kernel.data
            kept[name] = first.setdefault(_structure(kernel), name) if alike[outline] > 1 else name
            if kept[name] != name:
                op.body.block.erase_op(kernel, safe_erase=False)
        for launch in only_host(op).launches:
            launch.launch = LaunchAttr(
                replace(launch.launch.data, kernel=kept[launch.launch.data.kernel])
            )
