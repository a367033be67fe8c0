"""The one way that Core passes replace an op, so that names and origins survive."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

from xdsl.ir import Operation, SSAValue

from presk.dialects.core.builder import Builder, labels_of
from presk.dialects.core.types import tensor_of
from presk.dialects.core.views import BroadcastOp
from presk.dialects.syntax import OriginAttr, origin_of, set_within

ValueT = TypeVar("ValueT", bound=SSAValue | None)


def replace(op: Operation, values: Sequence[SSAValue]) -> None:
    """`values` were built with `Builder.replacing(op)`, or existed before it."""
    for old, new in zip(op.results, values, strict=True):
        new.name_hint = new.name_hint or old.name_hint
        old.replace_all_uses_with(new)
    op.detach()
    op.erase()


def note_rule(op: Operation, rule: str) -> None:
    """Tells `presk explain` which rule has made the op, or is about to remove it."""
    if origin := origin_of(op):
        op.attributes["origin"] = OriginAttr(dataclasses.replace(origin, rule=rule))


def as_one_nest(build: Builder, make: Callable[[], ValueT], within: str = "") -> ValueT:
    """Of the ops that `make` adds, only its result is stored: and not that either if `within`."""
    before = build.block.last_op if build.before is None else build.before.prev_op
    result, site = make(), within or (build.origin.site if build.origin else "")
    op = build.block.first_op if before is None else before.next_op
    while op is not None and op is not build.before:
        set_within(op, within if result in op.results else site)
        op = op.next_op
    return result


def move_axis(build: Builder, value: SSAValue, source: int, target: int) -> SSAValue:
    labels = labels_of(tensor_of(value))
    rest = labels.replace(labels[source], "")
    moved = rest[:target] + labels[source] + rest[target:]
    return value if moved == labels else build.op(BroadcastOp, [value], f"{labels}->{moved}")


def captured(op: Operation) -> list[SSAValue]:
    """The values from outside `op` that it or its regions read, in order."""
    if not op.regions:
        return list(dict.fromkeys(op.operands))
    inner = list(op.walk())
    own: set[SSAValue] = {value for o in inner for value in o.results}
    own.update(arg for o in inner for region in o.regions for arg in region.block.args)
    return list(dict.fromkeys(v for o in inner for v in o.operands if v not in own))
