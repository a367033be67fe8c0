"""Which nests can be made in the memory of a tensor that they are the last to read."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cache

from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from presk.analysis.nests import Nest
from presk.dialects.core.index_form import Call, Expr, Index, Piece, Read, variables
from presk.dialects.core.structure import FoldOp, yielded
from presk.dialects.core.types import tensor_of
from presk.dialects.realize import GroupOp, NestOp, format_of, quantizer_of, updated

Patch = tuple[str, Expr]
"""A slice: a variable, and the one index that it has there."""

_ELEMENTS = 512
"""A smaller tensor is copied in less time than a launch takes."""
_SLICES = 4
"""For each one that is patched."""


def patches(piece: Piece, source: SSAValue) -> list[Patch] | None:
    """The few slices outside of which the piece is a copy of `source`, as an `update` is."""

    @cache
    def within(value: Expr) -> tuple[Patch, ...] | None:
        if value == Read(source, piece.write):
            return ()
        if not isinstance(value, Call) or value.function != "where":
            return None
        condition, chosen, other = value.arguments
        parts = _slice(condition) or within(chosen), within(other)
        return (
            None if parts[0] is None or parts[1] is None else (*{}.fromkeys(parts[0] + parts[1]),)
        )

    found = within(piece.value) or ()
    lengths = (piece.domain[variable].constant or math.inf for variable, _ in found)
    return list(found) if found and min(lengths) >= _SLICES * len(found) else None


def _slice(condition: Expr) -> tuple[Patch, ...]:
    if not isinstance(condition, Call) or condition.function != "eq":
        return ()
    for one, other in (condition.arguments, condition.arguments[::-1]):
        if (variable := Index.of(one).variable) and not variables(other):
            return ((variable, other),)
    return ()


def can_overwrite(pieces: Sequence[Piece], source: SSAValue) -> bool:
    """Whether a nest only patches `source`, or reads each element just where it writes one."""
    (piece, *others), tensor = pieces, tensor_of(source)
    if others or not piece.is_pointwise or tensor.kind == "key":
        return False
    if math.prod(length.constant or _ELEMENTS for length in tensor.lengths) < _ELEMENTS:
        return False
    return reads_in_step(piece, source) or patches(piece, source) is not None


def reads_in_step(piece: Piece, source: SSAValue) -> bool:
    return all(read.indices == piece.write for read in piece.reads() if read.source is source)


def starts_afresh(initial: SSAValue, fold: FoldOp) -> bool:
    """Whether a carried value starts in memory that is made for this fold alone."""
    maker = initial.owner
    is_near = isinstance(maker, Operation) and maker.parent is fold.parent
    return is_near and not isinstance(maker, FoldOp) and initial.has_one_use()


def find_overwritten(block: Block, nests: Mapping[NestOp, Nest]) -> dict[SSAValue, SSAValue]:
    """For results of the block's groups, the values whose memory they take.

    A patch takes any temporary. Other nests take only what a fold carries, so that it stays in
    the cache from turn to turn.
    """
    fold, results = block.parent_op(), yielded(block)
    carries = fold.carries if isinstance(fold, FoldOp) else ()
    places, found = {op: n for n, op in enumerate(block.ops)}, dict[SSAValue, SSAValue]()

    def is_last_reader(nest: Nest, group: GroupOp, source: SSAValue) -> bool:
        for reader in (use.operation.parent_op() for use in source.uses):
            outer = reader and block.find_ancestor_op_in_block(reader)
            is_earlier = outer is not None and places[outer] < places[group]
            if reader is not nest.op and not (isinstance(reader, NestOp) and is_earlier):
                return False
        return True

    def is_own(source: SSAValue) -> bool:
        if isinstance(fold, FoldOp) and isinstance(source, BlockArgument) and source in carries:
            is_state = updated(fold.results[source.index]) is not None
            return not is_state and starts_afresh(fold.initial[source.index], fold)
        is_made = isinstance(source.owner, GroupOp) and source.owner.parent is block
        return is_made and updated(source) is None and quantizer_of(source) is None

    def fits(result: SSAValue, nest: Nest, source: SSAValue) -> bool:
        first = first_in_memory(source, found)
        if result in results:
            number = results.index(result)
            if number >= len(carries) or (first in carries and first is not carries[number]):
                return False
        one, other = tensor_of(result), tensor_of(source)
        return (
            (one.kind, one.lengths, format_of(result))
            == (other.kind, other.lengths, format_of(source))
            and can_overwrite(nest.pieces, source)
            and (first in carries or patches(nest.pieces[0], source) is not None)
        )

    for group in (op for op in block.ops if isinstance(op, GroupOp)):
        members = [nests[op] for op in group.nests]
        if any(each.is_product or each.op.pipeline.data.is_emulated for each in members):
            continue
        for value, result in zip(yielded(group.block), group.results):
            nest = next(each for each in members if each.op.result is value)
            for source in dict.fromkeys(read.source for read in nest.reads):
                if (
                    is_own(source)
                    and quantizer_of(result) is None
                    and (len(members) == 1 or reads_in_step(nest.pieces[0], source))
                    and is_last_reader(nest, group, source)
                    and fits(result, nest, source)
                ):
                    found[result] = source
                    break
    return found


def first_in_memory(value: SSAValue, overwritten: Mapping[SSAValue, SSAValue]) -> SSAValue:
    while value in overwritten:
        value = overwritten[value]
    return value
