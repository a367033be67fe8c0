"""The groups of a block while they are being fused: their order, and the axes of their tiles."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from xdsl.ir import Block, Operation, SSAValue

from presk.analysis.nests import Nest
from presk.dialects.core.structure import YieldOp, yielded
from presk.dialects.realize import ALONE, GroupOp, NestOp, ScheduleAttr

Axis = dict[Nest, str]
"""An axis of a group's tiles: the variable that it cuts in each nest."""


@dataclass(frozen=True, eq=False)
class Group:
    """An op as a chip sees it: one nest alone, or a fused op whose `parts` are its meaning."""

    kind: str
    nests: tuple[Nest, ...]
    axes: tuple[Axis, ...]
    parts: tuple[Group, ...] = ()

    @staticmethod
    def of(nest: Nest) -> Group:
        return Group(ALONE, (nest,), tuple({nest: variable} for variable in nest.domain))

    def count(self, *kinds: str) -> int:
        """The nests of these kinds: `map`, `contract`, `sum`, `max`, …"""
        return sum(nest.kind in kinds for nest in self.nests)

    @cached_property
    def results(self) -> frozenset[SSAValue]:
        return frozenset(nest.op.result for nest in self.nests)

    @cached_property
    def operands(self) -> tuple[SSAValue, ...]:
        sources = dict.fromkeys(read.source for nest in self.nests for read in nest.reads)
        return tuple(source for source in sources if source not in self.results)


Unit = Group | Operation
"""What stands in a block: groups, folds and the yield."""


def _reads_own_tile(reader: Nest, producer: Nest, axis: Axis) -> bool:
    return all(
        axis[producer] in producer.written
        and read.indices[producer.written.index(axis[producer])].variable == axis[reader]
        for read in reader.reads_of(producer.op.result)
    )


def _shared_axes(axes: Sequence[Axis], nests: Sequence[Nest], added: Group) -> list[Axis]:
    """The axes along which a tile on one side reads only the same tile of the other."""

    def agree(axis: Axis) -> bool:
        return len({nest.domain[variable] for nest, variable in axis.items()}) == 1 and all(
            _reads_own_tile(old, new, axis) and _reads_own_tile(new, old, axis)
            for old in nests
            for new in added.nests
        )

    shared, unused = [], list(added.axes)
    for old in axes:
        if (new := next((new for new in unused if agree(old | new)), None)) is not None:
            shared.append(old | new)
            unused.remove(new)
    return shared


class Graph:
    """A block's ops. The block's groups are taken apart until `rebuild` puts them back."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self._slots: list[Unit | None] = []
        self._read: dict[Operation, set[SSAValue]] = {}
        found = [(op, _dissolve(op) if isinstance(op, GroupOp) else []) for op in list(block.ops)]
        for op, members in found:
            if isinstance(op, GroupOp):
                self._slots.append(_as_group(op, members))
            else:
                self._slots.append(Group.of(Nest(op)) if isinstance(op, NestOp) else op)
        self._number()

    def _number(self) -> None:
        self._place = {unit: n for n, unit in enumerate(self._slots) if unit is not None}
        self._owner = {nest.op: group for group in self.groups() for nest in group.nests}

    def copy(self) -> Graph:
        """For trying a rule out: joining groups leaves the IR as it is."""
        other = copy.copy(self)
        other._slots = list(self._slots)
        other._number()
        return other

    # What rules and chips ask

    def groups(self) -> list[Group]:
        return [unit for unit in self._slots if isinstance(unit, Group)]

    def is_current(self, group: Group) -> bool:
        return group in self._place

    def group_of(self, value: SSAValue) -> Group | None:
        """None for an argument, a fold's result or a value from outside the block."""
        return self._owner.get(value.owner) if isinstance(value.owner, NestOp) else None

    def nest_of(self, value: SSAValue) -> Nest | None:
        group = self.group_of(value)
        return group and next(nest for nest in group.nests if nest.op.result is value)

    def producers(self, group: Group) -> list[Group]:
        return list(dict.fromkeys(filter(None, map(self.group_of, group.operands))))

    def readers(self, group: Group) -> list[Group]:
        owners = (use.operation.parent_op() for value in group.results for use in value.uses)
        found = {self._owner[op] for op in owners if isinstance(op, NestOp) and op in self._owner}
        return self.ordered(found - {group, *group.parts})

    def ordered(self, groups: Iterable[Group]) -> list[Group]:
        return sorted(set(groups), key=self._at)

    def join(self, kind: str, groups: Iterable[Group]) -> Group:
        """The op of the class `kind` that these groups would make. Nothing changes yet."""
        parts = self.ordered(groups)
        nests, waiting, axes = list(parts[0].nests), parts[1:], parts[0].axes
        made, read = set(parts[0].results), set(parts[0].operands)
        while waiting and axes:
            near = (
                g
                for g in waiting
                if not (made.isdisjoint(g.operands) and read.isdisjoint(g.results))
            )
            waiting.remove(added := next(near, waiting[0]))
            axes = _shared_axes(axes, nests, added)
            nests += added.nests
            made.update(added.results)
            read.update(added.operands)
        return Group(kind, tuple(n for part in parts for n in part.nests), tuple(axes), (*parts,))

    def is_legal(self, whole: Group) -> bool:
        """Whether dataflow lets the parts of `whole` run as one kernel."""
        # A nest that writes where indices say is complete only when all tiles are.
        scattered = {nest.op.result for nest in whole.nests if nest.writes_at_indices}
        if any(read.source in scattered for nest in whole.nests for read in nest.reads):
            return False
        return self._arranged(whole) is not None

    def _at(self, unit: Unit) -> int:
        return self._place[unit]

    def _span(self, whole: Group) -> slice:
        return slice(self._at(whole.parts[0]), self._at(whole.parts[-1]) + 1)

    def _operands(self, unit: Unit) -> Iterable[SSAValue]:
        if isinstance(unit, Group):
            return unit.operands
        if unit not in self._read:
            self._read[unit] = {value for op in unit.walk() for value in op.operands}
        return self._read[unit]

    def _arranged(self, whole: Group) -> list[Unit] | None:
        """What stands between the parts, around `whole`; None if it both needs and feeds them."""
        before, after, later = list[Unit](), list[Unit](), set[SSAValue]()
        for unit in self._slots[self._span(whole)]:
            if unit is None or unit in whole.parts:
                continue
            operands = self._operands(unit)
            if not (later.isdisjoint(operands) and whole.results.isdisjoint(operands)):
                after.append(unit)
                later.update(unit.results)
            else:
                before.append(unit)
        return [*before, whole, *after] if later.isdisjoint(whole.operands) else None

    # What the pass does

    def commit(self, whole: Group) -> None:
        span, units = self._span(whole), self._arranged(whole)
        assert units is not None
        first = span.stop - len(units)
        self._slots[span] = [*[None] * (first - span.start), *units]
        for part in whole.parts:
            del self._place[part]
        self._place.update({unit: first + n for n, unit in enumerate(units)})
        self._owner.update({nest.op: whole for nest in whole.nests})

    def substitute(self, group: Group, groups: Sequence[Group]) -> None:
        place = self._at(group)
        self._slots[place : place + 1] = groups
        self._number()

    def rebuild(self) -> None:
        for unit in self._slots:
            if isinstance(unit, Group):
                self.block.add_op(_wrap(unit))
            elif unit is not None:
                unit.detach()
                self.block.add_op(unit)


def _dissolve(group: GroupOp) -> list[NestOp]:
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


def _as_group(op: GroupOp, members: Sequence[NestOp]) -> Group:
    nests = tuple(map(Nest, members))
    parts = tuple(map(Group.of, nests))
    if op.kind.data == ALONE:
        return parts[0]
    labels = zip(*(nest.op.schedule.data.tiled for nest in nests))
    return Group(op.kind.data, nests, tuple(dict(zip(nests, axis)) for axis in labels), parts)


def _wrap(group: Group) -> GroupOp:
    body = Block()
    for nest in group.nests:
        tiled = "".join(axis[nest] for axis in group.axes)
        nest.op.schedule = ScheduleAttr(replace(nest.op.schedule.data, tiled=tiled))
        nest.op.detach()
        body.add_op(nest.op)

    def outside(op: Operation) -> bool:
        return (nest := op.parent_op()) is not None and body not in (op.parent, nest.parent)

    values: list[SSAValue] = [nest.op.result for nest in group.nests]
    outputs = [v for v in values if any(outside(use.operation) for use in v.uses)]
    body.add_op(YieldOp(*outputs))
    op = GroupOp(group.kind, [0] * len(group.axes), body)
    for value, result in zip(outputs, op.results):
        result.name_hint, value.name_hint = value.name_hint, None
        value.replace_uses_with_if(result, lambda use: outside(use.operation))
    return op
