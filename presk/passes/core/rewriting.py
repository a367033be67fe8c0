"""The one way that Core passes replace an op, so that names and origins survive."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue


def replace(op: Operation, values: Sequence[SSAValue]) -> None:
    """`values` were built with `Builder.replacing(op)`, or existed before it."""
    for old, new in zip(op.results, values, strict=True):
        new.name_hint = new.name_hint or old.name_hint
        old.replace_all_uses_with(new)
    op.detach()
    op.erase()


def captured(op: Operation) -> list[SSAValue]:
    """The values from outside `op` that it or its regions read, in order."""
    if not op.regions:
        return list(dict.fromkeys(op.operands))
    inner = list(op.walk())
    own = {value for o in inner for value in o.results}
    own.update(arg for o in inner for region in o.regions for arg in region.block.args)
    return list(dict.fromkeys(v for o in inner for v in o.operands if v not in own))
