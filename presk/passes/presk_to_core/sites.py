"""The sites of one function's body. In training a dropout is two bindings, and moves later ones."""

from __future__ import annotations

from dataclasses import replace

from xdsl.ir import Block, Operation

from presk.dialects.presk.expressions import DropoutOp
from presk.dialects.syntax import origin_of, site_of
from presk.passes.presk_to_core.groups import interior_ops
from presk.support.spans import Origin


class Sites:
    def __init__(self, block: Block, training: bool) -> None:
        self._interior = interior_ops(block, training)
        self._moved: dict[Operation, Origin | None] = {}
        self._renamed: dict[str, str] = {}
        added = 0
        for op in block.ops if training else ():
            if added and (origin := later(origin_of(op), added)):
                self._moved[op], self._renamed[site_of(op)] = origin, origin.site
            added += 2 * isinstance(op, DropoutOp)

    def origin(self, op: Operation) -> Origin | None:
        return self._moved.get(op) or origin_of(op)

    def within(self, op: Operation) -> str:
        """The site of the nest that `op` stays inside of; else empty."""
        site = self._interior.get(op, "")
        return self._renamed.get(site, site)


def later(origin: Origin | None, count: int) -> Origin | None:
    """The same text, `count` sites further on."""
    if origin is None:
        return None
    function, mark, number = origin.site.rpartition("/%")
    if not (mark and number.isdecimal()):
        return origin
    return replace(origin, site=f"{function}{mark}{int(number) + count}")
