"""Names the calls that an op was written in."""

from __future__ import annotations

from collections import Counter, defaultdict

from xdsl.ir import BlockArgument, Operation, SSAValue

from presk.dialects.core.base import TensorOp
from presk.dialects.core.structure import FoldOp, FunctionOp, GradientOp
from presk.dialects.syntax import origin_of
from presk.support.spans import Inlined, Origin

MAX_DEPTH = 24
"""Deeper calls count as part of their caller."""
OPTIMIZER = "adamw.step"
UNWRITTEN = {OPTIMIZER: "the optimizer's update", "next_token": "the loss on the next token"}
"""The functions that a training step adds. Each has the line of what asked for it."""

Path = tuple[str, ...]


def is_adjoint(origin: Origin | None) -> bool:
    return origin is not None and ".vjp" in origin.site


def is_update(origin: Origin | None) -> bool:
    return origin is not None and origin.call is None and origin.site.startswith(OPTIMIZER + "/")


def source_of(value: SSAValue) -> SSAValue:
    """The result of a tensor op, or the argument, that a value is behind any folds or `grad`."""
    while True:
        owner = value.block.parent_op() if isinstance(value, BlockArgument) else value.owner
        if isinstance(owner, GradientOp) and isinstance(value, BlockArgument):
            value = owner.operands[value.index]
            continue
        if not isinstance(owner, FoldOp) or owner.block.last_op is None:
            return value
        if isinstance(value, BlockArgument):
            value = owner.operands[value.index]
        else:
            value = owner.block.last_op.operands[owner.results.index(value)]


class Calls:
    """Calls with one label in one caller are `heads`, `heads#2`, … in the order of the program."""

    def __init__(self, flat: Operation) -> None:
        self._chains: dict[Inlined | None, tuple[Inlined, ...]] = {None: ()}
        self._paths: dict[Inlined | None, Path] = {None: ()}
        self._taken = Counter[Path]()
        self.by_path: dict[Path, Inlined] = {}
        for op in flat.walk():
            self.chain(origin_of(op))

    def chain(self, origin: Origin | None) -> tuple[Inlined, ...]:
        """Outermost first."""
        call, unnamed = origin and origin.call, list[Inlined]()
        while call is not None and call not in self._chains:
            unnamed.append(call)
            call = call.origin.call
        for inner in reversed(unnamed):
            chain, path = self._chains[call], self._paths[call]
            if len(chain) < MAX_DEPTH:
                self._taken[*path, inner.label] += 1
                count = self._taken[*path, inner.label]
                chain, path = (*chain, inner), (*path, inner.label + f"#{count}" * (count > 1))
                self.by_path[path] = inner
            self._chains[inner], self._paths[inner], call = chain, path, inner
        return self._chains[call]

    def path(self, origin: Origin | None) -> Path:
        chain = self.chain(origin)
        return (OPTIMIZER,) if is_update(origin) else self._paths[chain[-1] if chain else None]

    def arguments_read(self, function: FunctionOp) -> defaultdict[Path, set[str]]:
        """By each call, and by the calls in it."""
        read, arguments = defaultdict[Path, set[str]](set), function.arguments
        for op in (op for op in function.walk() if isinstance(op, TensorOp)):
            names = [arguments[x].name for x in map(source_of, op.operands) if x in arguments]
            path = self.path(origin_of(op))
            for depth in range(len(path)):
                read[path[: depth + 1]].update(names)
        return read

    def runs(self, path: Path) -> int:
        runs = 1
        for depth in range(len(path)):
            call = self.by_path.get(path[: depth + 1])
            runs *= 1 if call is None or call.layers is None else call.layers
        return runs
