"""Fusion: an ordered table of rules, each legal by dataflow alone, and a chip that may say no."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from presk.analysis.nests import Nest, factor_sources
from presk.chips.cpu import find_shim
from presk.chips.shim import Fused, Native, Shim, allows
from presk.dialects.core.structure import FoldOp, FunctionOp, functions
from presk.dialects.realize import argument_behind, storage_of
from presk.passes.realize.groups import Graph, Group, joined

_ROW_REDUCTIONS = ("sum", "max", "any", "argmax", "draw")

Candidates = Iterator[list[Group]]
"""Lists of groups, each of which reads the one before it."""


def _is_maps(group: Group) -> bool:
    return group.count("map") == len(group.nests)


def _keeps_axes(*groups: Group) -> bool:
    return len(joined("", groups).axes) == max(len(group.axes) for group in groups)


def _contractions(group: Group) -> list[Nest]:
    return [nest for nest in group.nests if nest.kind == "contract"]


def _reads_weights(nest: Nest) -> bool:
    for source in factor_sources(nest):
        if behind := argument_behind(source):
            function = behind[0].owner.parent_op()
            assert isinstance(function, FunctionOp)
            if function.arguments[behind[0]].role == "parameter":
                return True
    return False


def _epilogue(graph: Graph, group: Group) -> Candidates:
    if _is_maps(group):
        for producer in graph.producers(group):
            if producer.count("contract") == 1 and _keeps_axes(producer, group):
                yield [producer, group]


def _gated(graph: Graph, group: Group) -> Candidates:
    inputs = {source for nest in _contractions(group) for source in factor_sources(nest)}
    for producer in graph.producers(group):
        shares = any(inputs & factor_sources(nest) for nest in _contractions(producer))
        made = {nest.op.result for nest in producer.nests}
        if shares and inputs.isdisjoint(made) and _keeps_axes(producer, group):
            yield [producer, group]


def _rows(graph: Graph, group: Group) -> Candidates:
    for producer in graph.producers(group):
        whole = joined("rows", [producer, group])
        reductions = [nest for nest in whole.nests if nest.kind in _ROW_REDUCTIONS]
        if not reductions or whole.count("map") + len(reductions) < len(whole.nests):
            continue
        # Without an axis all of it runs on one thread, which suits only a single row.
        one_row = all(len(nest.domain) <= 1 for nest in whole.nests)
        if all(len(nest.domain) == len(whole.axes) for nest in reductions) and (
            whole.axes or one_row
        ):
            yield [producer, group]


def _attention(graph: Graph, group: Group) -> Candidates:
    def is_product(candidate: Group) -> bool:
        found = _contractions(candidate)
        return candidate.kind != "attention" and len(found) == 1 and not _reads_weights(found[0])

    if is_product(group):
        for rows in (each for each in graph.producers(group) if each.kind == "rows"):
            for scores in filter(is_product, graph.producers(rows)):
                if len(joined("", [scores, rows, group]).axes) == len(rows.axes):
                    yield [scores, rows, group]


def _chain(graph: Graph, group: Group) -> Candidates:
    if _is_maps(group):
        for producer in filter(_is_maps, graph.producers(group)):
            if _keeps_axes(producer, group):
                yield [producer, group]


RULES: dict[str, Callable[[Graph, Group], Candidates]] = {
    "epilogue": _epilogue,
    "gated": _gated,
    "rows": _rows,
    "attention": _attention,
    "chain": _chain,
}
"""In order. Each builds the class of its name."""


def _can_share_a_tile(whole: Group) -> bool:
    """A nest that writes where indices say is complete only when all tiles are."""
    scattered = {nest.op.result for nest in whole.nests if nest.writes_at_indices}
    return not any(read.source in scattered for nest in whole.nests for read in nest.reads)


def _fuse_once(graph: Graph, shim: Shim, kind: str, group: Group) -> Group | None:
    for groups in RULES[kind](graph, group):
        whole = joined(kind, groups)
        if not _can_share_a_tile(whole) or allows(shim, Fused(kind, whole.nests)) != Native():
            continue
        if (slot := graph.slot_for(groups)) is not None:
            graph.replace(groups, whole, slot)
            return whole
    return None


@dataclass(frozen=True)
class FusePass(ModulePass):
    """Realize to Realize: joins nests into groups that the chip runs whole. Changes no bit."""

    name = "realize-fuse"
    chip: str = "cpu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        shim = find_shim(self.chip)
        for function in functions(op):
            storage_of(function)
            for owner in [
                each for each in function.walk() if isinstance(each, FunctionOp | FoldOp)
            ]:
                graph = Graph(owner.block)
                for kind in RULES:
                    for group in graph.groups():
                        while group is not None and graph.is_current(group):
                            group = _fuse_once(graph, shim, kind, group)
                graph.rebuild()
