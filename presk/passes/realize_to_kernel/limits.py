"""Finds where a tile can stop early, because no support in its group reaches further."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from xdsl.ir import SSAValue

from presk.analysis.forms import support_bounds
from presk.analysis.nests import Nest
from presk.dialects.core.index_form import Index, Position, Read, Substitution, variables, walk

Limits = dict[str, Index]
"""For variables of a nest, an end past which nothing is needed; in the variables of `tile_axis`."""


def tile_axis(number: int) -> str:
    return f"#{number}"


def _own_limits(nest: Nest) -> Limits:
    reduction, tiled = nest.reduction, nest.op.schedule.data.tiled
    if reduction is None or len(reduction.over) != 1:
        return {}
    (variable,) = reduction.over
    end = support_bounds(reduction.support, variable).end
    if end is None or not variables(Position(end)) <= set(tiled):
        return {}
    renamed = Substitution({v: Index.of(tile_axis(n)) for n, v in enumerate(tiled)})
    return {variable: renamed.index(end)}


def find_limits(nests: Sequence[Nest], outputs: Collection[SSAValue]) -> dict[Nest, Limits]:
    """An axis of a tensor that stays in the group is limited if all its readers agree on how."""
    made = {nest.op.result for nest in nests}
    limits: dict[Nest, Limits] = {}
    for nest in reversed(nests):
        own = _own_limits(nest)
        limits[nest] = {} if any(read.source in made for read in _reads(own)) else own
        if nest.op.result in outputs or nest.kind == "scatter":
            continue
        for axis, variable in enumerate(nest.written):
            wanted = {
                limits[reader].get(read.indices[axis].variable or "")
                for reader in limits
                for read in reader.reads_of(nest.op.result)
            }
            end = wanted.pop() if len(wanted) == 1 else None
            if variable and end is not None and variable not in nest.op.schedule.data.tiled:
                limits[nest][variable] = end
    return limits


def _reads(limits: Limits) -> list[Read]:
    nodes = walk(*map(Position, limits.values()))
    return [node for node in nodes if isinstance(node, Read)]
