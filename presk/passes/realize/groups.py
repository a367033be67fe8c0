"""The groups of a block while they are being fused: their order, and the axes of their tiles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xdsl.ir import Block, Operation, SSAValue

from presk.analysis.nests import Nest
from presk.dialects.core.structure import YieldOp, yielded
from presk.dialects.realize import GroupOp, ScheduleAttr
from presk.passes.core.rewriting import captured

Axis = dict[Nest, str]
"""An axis of a group's tiles: the variable that it cuts in each nest."""


@dataclass(eq=False)
class Group:
    kind: str
    nests: list[Nest]
    axes: list[Axis]

    def count(self, *kinds: str) -> int:
        return sum(nest.kind in kinds for nest in self.nests)


def _shared_axes(first: Group, second: Group) -> list[Axis]:
    """The axes along which a tile of `second` reads only the same tile of `first`."""

    def agree(old: Axis, new: Axis) -> bool:
        return all(
            old[producer] in producer.written
            and producer.domain[old[producer]] == reader.domain[new[reader]]
            and read.indices[producer.written.index(old[producer])].variable == new[reader]
            for producer in first.nests
            for reader in second.nests
            for read in reader.reads_of(producer.op.result)
        )

    shared, unused = [], list(second.axes)
    for old in first.axes:
        if (new := next((new for new in unused if agree(old, new)), None)) is not None:
            shared.append({**old, **new})
            unused.remove(new)
    return shared


def joined(kind: str, groups: Sequence[Group]) -> Group:
    """Each group reads the one before it."""
    whole, *others = groups
    for group in others:
        whole = Group(kind, whole.nests + group.nests, _shared_axes(whole, group))
    return whole


class Graph:
    """Takes a block's groups apart; `rebuild` puts the new ones in their place."""

    def __init__(self, block: Block) -> None:
        self._block = block
        dissolved = [
            (op, _dissolve(op)) if isinstance(op, GroupOp) else (op, []) for op in list(block.ops)
        ]
        self.order: list[Group | Operation] = []
        self._group: dict[Operation, Group] = {}
        for op, members in dissolved:
            if not isinstance(op, GroupOp):
                self.order.append(op)
            for member in members:
                nest = Nest(member)
                self._group[member] = Group("nest", [nest], [{nest: v} for v in nest.domain])
                self.order.append(self._group[member])

    def groups(self) -> list[Group]:
        return [unit for unit in self.order if isinstance(unit, Group)]

    def is_current(self, group: Group) -> bool:
        return self._group[group.nests[0].op] is group

    def producers(self, group: Group) -> list[Group]:
        sources = (read.source.owner for nest in group.nests for read in nest.reads)
        found = (self._group.get(op) for op in sources if isinstance(op, Operation))
        return [other for other in dict.fromkeys(found) if other is not None and other is not group]

    def slot_for(self, groups: Sequence[Group]) -> Group | None:
        """One of `groups` at whose place all can run: the others move down to it, or up."""
        places = sorted(self.order.index(group) for group in groups)
        between = [unit for unit in self.order[places[0] : places[-1]] if unit not in groups]
        if not any(_reads(unit, group) for unit in between for group in groups):
            return next(group for group in groups if group is self.order[places[-1]])
        if not any(_reads(group, unit) for unit in between for group in groups):
            return next(group for group in groups if group is self.order[places[0]])
        return None

    def replace(self, groups: Sequence[Group], whole: Group, slot: Group) -> None:
        self.order[self.order.index(slot)] = whole
        for group in groups:
            if group is not slot:
                self.order.remove(group)
        self._group.update({nest.op: whole for nest in whole.nests})

    def rebuild(self) -> None:
        for unit in self.order:
            if isinstance(unit, Group):
                self._block.add_op(_wrap(unit))
            else:
                unit.detach()
                self._block.add_op(unit)


def _operations(unit: Group | Operation) -> list[Operation]:
    return [nest.op for nest in unit.nests] if isinstance(unit, Group) else [unit]


def _reads(reader: Group | Operation, producer: Group | Operation) -> bool:
    made = {value for op in _operations(producer) for value in op.results}
    if isinstance(reader, Group):
        return any(read.source in made for nest in reader.nests for read in nest.reads)
    return not made.isdisjoint(captured(reader))


def _dissolve(group: GroupOp) -> list:
    block, nests = group.parent, group.nests
    assert block is not None
    for result, value in zip(group.results, yielded(group.block)):
        value.name_hint = result.name_hint
        result.replace_all_uses_with(value)
    for nest in nests:
        nest.detach()
        block.insert_op_before(nest, group)
    block.erase_op(group)
    return nests


def _wrap(group: Group) -> GroupOp:
    body = Block()
    for nest in group.nests:
        tiled = "".join(axis[nest] for axis in group.axes)
        nest.op.schedule = ScheduleAttr(replace(nest.op.schedule.data, tiled=tiled))
        nest.op.detach()
        body.add_op(nest.op)

    def outside(op: Operation) -> bool:
        return (
            op.parent is not body
            and (nest := op.parent_op()) is not None
            and nest.parent is not body
        )

    values: list[SSAValue] = [nest.op.result for nest in group.nests]
    outputs = [v for v in values if any(outside(use.operation) for use in v.uses)]
    body.add_op(YieldOp(*outputs))
    op = GroupOp(group.kind, [0] * len(group.axes), body)
    for value, result in zip(outputs, op.results):
        result.name_hint, value.name_hint = value.name_hint, None
        value.replace_uses_with_if(result, lambda use: outside(use.operation))
    return op
